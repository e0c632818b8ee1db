import typing

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from helpers import assert_close

import jaxrl
from jaxrl import Box, Discrete, MultiDiscrete
from jaxrl._compile import scans
from jaxrl.parts import (
    actors,
    batches,
    losses,
    networks,
    normalizers,
    optimizers,
    schedules,
    updates,
)
from jaxrl.parts._layers.distributions import categorical

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(0, 1, [5.4, 8, 1.6]), (1, 0, [1.35, -1, 1.6]), (1, 1, [1.35, -1, 1.6])],
)
def test_advantages_stop_at_an_episode_end(terminated, truncated, expected):
    flags = jnp.array([0, terminated, 0], bool), jnp.array([0, truncated, 0], bool)
    values = jnp.array([1.0, 2, 3]), jnp.array([2.0, 10, 4])
    np.testing.assert_allclose(losses.gae(jnp.ones(3), *values, *flags, 0.9, 0.5), expected, 1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_losses_agree_with_rlax(seed):
    reward, value, other = (
        normal(50, seed=seed),
        normal(51, seed=seed + 10),
        normal(50, seed=seed + 20),
    )
    ended = other > 1
    advantage = losses.gae(reward, value[:-1], value[1:], ended, jnp.zeros(50, bool), 0.97, 0.9)
    assert_close(
        advantage,
        rlax.truncated_generalized_advantage_estimation(reward, 0.97 * ~ended, 0.9, value),
    )

    ours, theirs = losses.clipped_surrogate, rlax.clipped_surrogate_pg_loss
    inputs = jnp.exp(0.3 * other), advantage, 0.2
    assert_close(jax.value_and_grad(ours)(*inputs), jax.value_and_grad(theirs)(*inputs))
    assert_close(losses.value_loss(reward, other), rlax.l2_loss(reward, other).mean())


def test_diagnostics():
    target = jnp.array([1.0, 2, 3, 4])
    assert losses.explained_variance(target + 5, target) == 1
    assert losses.explained_variance(target / 2, target) == pytest.approx(0.75)
    assert losses.explained_variance(target, jnp.ones(4)) == 0
    # Samples in the proportions of (0.5, 0.5), against (0.25, 0.75).
    assert losses.approx_kl(jnp.log(jnp.array([0.5, 1.5]))) == pytest.approx(0.143841, rel=1e-4)


def test_losses_refuse_shapes_that_would_broadcast():
    with pytest.raises(AssertionError):
        losses.value_loss(jnp.ones((3, 1)), jnp.ones(3))


def test_moments_hold_in_float32():
    values = jnp.array([10000.0, 10001, 10002])
    one_by_one = normalizers.Moments.init()
    for value in values:
        one_by_one = one_by_one.update(value)
    for moments in one_by_one, normalizers.Moments.init().update(values):
        assert moments.mean == 10001
        assert moments.std == pytest.approx(0.8165, rel=1e-4)


def test_the_observation_normaliser_leaves_images_and_discrete_entries():
    space = {"vector": Box(shape=(2,)), "image": Box(shape=(3, 3, 1)), "cue": Discrete(2)}
    obs = {"vector": 5 + 3 * normal(40, 2), "image": normal(40, 3, 3, 1), "cue": jnp.ones(40, int)}
    result = normalizers.ObsNormalizer.init(space).update(obs)(obs)
    assert_close((result["vector"].mean(0), result["vector"].std(0)), (np.zeros(2), np.ones(2)))
    assert result["image"] is obs["image"]
    assert result["cue"] is obs["cue"]


def test_the_reward_scaler_restarts_with_each_episode():
    done = jnp.array([[False], [True], [False]])
    scaler = normalizers.RewardScaler.init(1).update(jnp.ones((3, 1)), done, 0.5)
    assert scaler(jnp.float32(1)) == pytest.approx(1 / np.std([1, 1.5, 1]), rel=1e-4)
    assert scaler.discounted[0] == 1


def test_clipping_is_by_the_global_norm():
    grads = {"a": jnp.array([3.0]), "b": jnp.array([4.0])}
    optimizer = optimizers.build("sgd", 1.0, max_grad_norm=1.0)
    assert_close(
        optimizer.update(grads, optimizer.init(grads))[0], [np.array([-0.6]), np.array([-0.8])]
    )


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (2.0, 1.75),
        (schedules.Linear(start=1, end=0.2, fraction=0.5), 0.6),
        (schedules.Linear(start=1, end=0.2, fraction=0.1), 0.2),
        (schedules.Cosine(start=1), 0.853553),
        (optax.linear_schedule(1, 0, 100), 0.9),
    ],
)
def test_schedules(setting, expected):
    assert schedules.value(setting, 0.25, jnp.int32(10), decay=0.5) == pytest.approx(expected)


@pytest.mark.parametrize("size", [1, 12, 512, 2**16, 2**16 + 4])
def test_each_epoch_is_a_new_shuffle_of_every_row(size):
    epochs = np.asarray(batches.minibatch_indices(KEY, size, min(size, 4), 2)).reshape(2, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size == 1 or (epochs[0] != epochs[1]).mean() > 0.5


def test_shuffles_are_uniform():
    first = np.asarray(batches.minibatch_indices(KEY, 6, 1, 6000))[:, 0]
    np.testing.assert_allclose(np.bincount(first) / 6000, 1 / 6, atol=0.02)


@pytest.mark.parametrize("classes", [1, 2, 5, 8])
def test_the_unrolled_categorical_is_distraxs(classes):
    logits, action = 2 * normal(6, classes), jnp.arange(6) % classes

    def summary(make):
        def scalar(logits):
            return (make(logits).log_prob(action) + make(logits).entropy()).sum()

        return jax.value_and_grad(scalar)(logits), make(logits).mode(), make(logits).probs

    assert_close(summary(categorical), summary(distrax.Categorical))
    draws = categorical(logits).sample(seed=KEY, sample_shape=20_000)
    assert_close(jax.nn.one_hot(draws, classes).mean(0), jax.nn.softmax(logits), atol=0.015)


def test_a_masked_class_is_never_drawn():
    masked = categorical(jnp.array([[-jnp.inf, 0, 0, -jnp.inf]]))
    assert set(np.unique(masked.sample(seed=KEY, sample_shape=5000))) == {1, 2}
    assert masked.entropy()[0] == pytest.approx(np.log(2))


@pytest.mark.parametrize("name", optimizers._NAMED)
def test_a_named_optimizer_steps_as_optaxs_does(name):
    def trained(optimizer):
        params = {"a": normal(3, 2), "b": normal(50, 50), "c": jnp.float32(1), "d": normal(4)}
        state = optimizer.init(params)
        for _ in range(3):
            params, state = optimizers.step(optimizer, params, jax.tree.map(jnp.sin, params), state)
        return params

    plain = optax.chain(optax.clip_by_global_norm(0.5), optimizers._NAMED[name](0.1))
    assert_close(*jax.jit(lambda: (trained(optimizers.build(name, 0.1, 0.5)), trained(plain)))())


@pytest.mark.parametrize(("size", "in_pieces"), [(40, True), (8, False), (41, False)])
def test_a_mean_in_pieces_has_the_wholes_value_and_gradient(size, in_pieces):
    def mean(params, batch):
        return jnp.square(jnp.tanh(batch["x"] @ params["w"]) - batch["y"]).mean()

    def pieced(params, batch):
        return 3 * batches.mean_in_pieces(mean, params, batch, inputs_per_row=100)

    inputs = {"w": normal(2, 3)}, {"x": normal(2, size, 3, seed=1), "y": normal(2, size, seed=2)}
    found = jax.jit(jax.vmap(jax.value_and_grad(pieced)))
    assert_close(found(*inputs), jax.vmap(jax.value_and_grad(lambda *x: 3 * mean(*x)))(*inputs))
    assert ("while" in found.lower(*inputs).as_text()) == in_pieces


def test_an_annotation_given_as_text_is_resolved():
    class Settings(jaxrl.Struct):
        cap: "typing.Optional[float]" = jaxrl.field(default=None, min=0)  # noqa: UP045

    assert (Settings().cap, type(Settings(cap=1).cap)) == (None, float)


def test_a_shared_field_keeps_its_range_and_an_unknown_one_is_refused():
    class Discounting(jaxrl.agents.BC):
        gamma: float = jaxrl.agents.base.shared("gamma", 0.5)

    with pytest.raises(jaxrl.ConfigError, match=r"gamma=2.0 must be in \[0, 1\]"):
        Discounting(gamma=2)
    with pytest.raises(jaxrl.ConfigError, match=r"'discount' is none of gamma.*jaxrl\.field"):
        jaxrl.agents.base.shared("discount", 0.5)


def test_a_delayed_update_acts_and_reports_only_when_due():
    def step(count):
        return count + 1, {"loss": count * 2.0, "hits": jaxrl.Mean(3, 4)}

    @jax.jit
    def at(update):
        return updates.every(jaxrl.Clock(0, 10, update), 3, step, jnp.int32(5))

    assert jax.tree.map(float, at(2)) == (6, {"loss": (10, 1), "hits": (3, 4)})
    assert jax.tree.map(float, at(3)) == (5, {"loss": (0, 0), "hits": (0, 0)})


@pytest.mark.parametrize(("part", "counted"), [("actor", 0), ("critic", 1), (None, 1)])
def test_a_gradient_step_moves_its_part_alone(part, counted):
    def loss(params, state, slope):
        return slope * sum(jax.tree.leaves(params)), {"slope": slope}

    sgd, params = optax.sgd(0.5), {"actor": jnp.float32(1), "critic": jnp.float32(2)}
    opt_state = sgd.init(params) if part is None else {n: sgd.init(x) for n, x in params.items()}
    spec = jaxrl.Spec(Box(shape=(1,)), Discrete(2))
    state = jaxrl.agents.base.AgentState.create(jaxrl.agents.BC(), spec, params, opt_state)
    state, metrics = updates.minimize(sgd, loss, state, 4.0, part=part)
    assert state.params == {n: x - 2 if part in (n, None) else x for n, x in params.items()}
    assert (state.updates, metrics) == (counted, {"slope": 4})


def test_a_recurrence_is_unrolled_on_accelerators_only():
    def steps_in(platform):
        scan = jax.jit(lambda x: scans.recurrence(lambda a, b: (a * b, a), x[0], x))
        text = jax.export.export(scan, platforms=[platform])(jnp.ones((64, 2))).mlir_module()
        return text.count("call @closed_call") + text.count("stablehlo.multiply")

    assert steps_in("cpu") <= 3 < 16 <= min(steps_in("cuda"), steps_in("tpu"))


def test_orthogonal_weights_are_the_same_under_vmap():
    keys = jax.random.split(KEY, 3)
    weights = jax.vmap(lambda key: networks.orthogonal(2.0)(key, (8, 5)))(keys)
    assert_close(weights[1].T @ weights[1], 4 * np.eye(5))
    assert_close(weights[1], networks.orthogonal(2.0)(keys[1], (8, 5)))


def test_encoding():
    space = (
        Discrete(3),
        MultiDiscrete([2, 2]),
        Box(0, 255, (1, 1, 1), np.uint8),
        Box(0, 255, (1,), np.uint8),
    )
    obs = (
        jnp.array([2]),
        jnp.array([[1, 0]]),
        jnp.full((1, 1, 1, 1), 51, jnp.uint8),
        jnp.full((1, 1), 51, jnp.uint8),
    )
    encoded = [x.ravel().tolist() for x in networks.encode(space, obs)]
    assert encoded == [[0, 0, 1], [0, 1, 1, 0], [pytest.approx(0.2)], [51]]


@pytest.mark.parametrize(
    ("space", "convolutions"),
    [
        (Box(shape=(10, 5)), 0),
        (Box(shape=(10, 10, 4)), 1),
        (Box(shape=(2, 30, 1)), 1),
        ({"camera": Box(0, 255, (84, 84, 3), np.uint8), "joints": Box(shape=(7,))}, 3),
    ],
)
def test_the_default_torso_follows_the_observation(space, convolutions):
    torso, spec = networks.torso("auto", space, (32,), "relu"), jaxrl.Spec(space, Discrete(2))
    params = jax.eval_shape(lambda: networks.init(torso, KEY, spec))
    assert sum(leaf.ndim == 4 for leaf in jax.tree.leaves(params)) == convolutions
    assert jax.eval_shape(torso.apply, params, networks.encode(space, spec.zeros(2))).shape == (
        2,
        32,
    )


def test_a_multi_discrete_head_keeps_to_each_size():
    head = actors.PolicyHead(MultiDiscrete([2, 4]))
    policy, _ = head.init_with_output(KEY, jnp.zeros((500, 3)))
    assert policy.sample(seed=KEY).max(axis=0).tolist() == [1, 3]
    assert policy.entropy()[0] == pytest.approx(np.log(8))
