"""The losses of FlashSAC and REPPO, and the parts that they bring."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from helpers import assert_close, identical, small
from scipy import stats
from test_exploration import Bare
from test_off_policy import BOX, KEY, batch_for, normal, update

import jaxrl
from jaxrl import Box, ConfigError
from jaxrl.agents import REPPO, FlashSAC
from jaxrl.envs import probes
from jaxrl.parts import actors, distributional, updates
from jaxrl.parts._layers.stateful import weights_of
from jaxrl.parts.normalizers import ReturnScaler
from jaxrl.sources import Replay, Rollout
from jaxrl.sources._exploration import RepeatedNoise

FLASH = FlashSAC(hidden_sizes=(4,), num_atoms=11, temperature=0.3, tau=0.25, policy_delay=1)


@pytest.fixture(scope="module")
def flash():
    state = jax.jit(lambda: FLASH.init(KEY, BOX))()
    other = jax.tree.map(lambda x: x + 0.3 * normal(*x.shape), state.target_params["params"])
    return state.replace(
        target_params=state.target_params | {"params": other},
        return_scaler=state.return_scaler.replace(largest=jnp.float32(10)),
    )


def test_the_projection_is_rlaxs():
    probs, values, atoms = jax.nn.softmax(normal(5, 7)), 3 * normal(5, 7), jnp.linspace(-2, 2, 9)
    expected = jax.vmap(rlax.categorical_l2_project, (0, 0, None))(values, probs, atoms)
    assert_close(distributional.projected(probs, values, atoms), expected)


def test_flashsacs_target_is_the_lower_target_critics_in_train_mode(flash):
    b, keys = batch_for(BOX), jax.random.split(KEY)

    @jax.jit
    def both(state):
        policy = FLASH.actor(BOX).apply(state.params["actor"], b.next_obs)
        action, log_prob = policy.sample_and_log_prob(seed=keys[0])
        inputs = jnp.vstack([b.obs, b.next_obs]), jnp.vstack([b.action, action])
        online, target = (
            FLASH.critic(BOX).apply_in_train_mode(each, KEY, *inputs)
            for each in (state.params["critic"], state.target_params)
        )
        atoms, probs = jnp.linspace(-5, 5, 11), jax.nn.softmax(target[:, 16:])
        lower = (probs @ atoms).argmin(axis=0)
        soft = atoms[None] - 0.3 * log_prob[:, None]
        moved = b.reward[:, None] / 2 + b.discount[:, None] * soft
        project = jax.vmap(rlax.categorical_l2_project, (0, 0, None))
        mass = project(moved, probs[lower, jnp.arange(16)], atoms)
        errors = -(mass[None] * jax.nn.log_softmax(online[:, :16])).sum(axis=2)
        grads, metrics = updates.gradient(FLASH.critic_loss, KEY)(state.params, state, b, keys)
        mean = grads["critic"]["batch_stats"]["torso"]["BatchNorm_0"]["mean"][0, :3]
        return (metrics["critic_loss"], mean), (errors * b.weight[None]).mean(), lower

    found, loss, lower = both(flash)
    assert_close(found, (loss, 0.01 * (b.obs + b.next_obs).mean(axis=0) / 2))
    assert set(lower.tolist()) == {0, 1}


def test_only_train_mode_normalises_by_the_batch(flash):
    model, obs, variables = FLASH.actor(BOX), normal(16, 3), flash.params["actor"]
    before = jax.tree.map(np.array, variables)
    training = jax.jit(lambda x: model.apply_in_train_mode(variables, KEY, x).mode())
    acting = jax.jit(lambda x: model.apply(variables, x).mode())
    assert_close(training(obs + 5), training(obs), atol=1e-4)
    assert not np.allclose(acting(obs + 5), acting(obs), atol=0.01)
    assert identical(variables, before)


def test_flashsacs_weights_keep_their_norms_and_its_target_is_their_plain_average(flash):
    after = update(FLASH.replace(learning_rate=0.1), flash)[0]
    for state in flash, after:
        for part in "actor", "critic":
            weights = jax.tree.map(np.asarray, state.params[part]["params"])
            kernels = [x for path, x in jax.tree.leaves_with_path(weights) if "kernel" in str(path)]
            assert len(kernels) == 4
            assert all(np.allclose(np.linalg.norm(x, axis=-2), 1, atol=1e-5) for x in kernels)
            for name, width in ("BatchNorm_1", 16), ("RMSNorm_0", 4):
                squares = sum((x**2).sum(axis=-1) for x in weights["torso"][name].values())
                np.testing.assert_allclose(squares, width, rtol=1e-4)
    assert np.abs(after.params["critic"]["params"]["values"]["bias"]).max() == pytest.approx(
        0.1, 0.01
    )
    average = optax.incremental_update(after.params["critic"], flash.target_params, 0.25)
    assert_close(*weights_of((after.target_params, average)))


def test_flashsacs_entropy_and_rate():
    assert FlashSAC().wanted_entropy(BOX) == pytest.approx(2 * stats.norm(0, 0.15).entropy(), 1e-3)
    rate = FlashSAC(learning_rate=4.0).learning_rate_at(None, jaxrl.Clock(1, 3))
    assert rate == pytest.approx(3.5)


def test_repeated_noise_is_held_for_a_zeta_distributed_time():
    repeated = RepeatedNoise(agent=Bare(), spec=BOX)

    def step(memory, key):
        return repeated.act(None, memory, None, key)[1::-1]

    start = repeated.init_memory(None, 200)
    noise = np.array(jax.lax.scan(step, start, jax.random.split(KEY, 1000))[1])
    assert noise.std() == pytest.approx(1, abs=0.02)
    lengths = np.hstack([np.diff(np.flatnonzero(np.diff(x))) for x in noise[..., 0].T])
    zeta = np.arange(1, 17) ** -2.0
    np.testing.assert_allclose(
        np.bincount(lengths)[1:] / len(lengths), zeta / zeta.sum(), atol=5e-3
    )
    assert FlashSAC().source().repeated_noise


@pytest.mark.parametrize(
    ("rewards", "gamma", "divisor"),
    [([1, 1, 1, 1], 0.0, 1), ([-1, -1, 1, 1], 0.0, 5), ([0] * 99 + [-8], 0.5, 8)],
)
def test_returns_are_scaled_by_their_largest_or_by_five_deviations(rewards, gamma, divisor):
    reward = jnp.array(rewards, jnp.float32)[:, None]
    scaler = ReturnScaler.init(1).update(reward, jnp.zeros(reward.shape, bool), gamma)
    assert 1 / scaler(1.0) == pytest.approx(divisor)


def test_the_kl_of_squashed_normals_is_that_of_their_samples():
    first = actors.SquashedNormal(jnp.array([[0.3, -1.0]]), jnp.array([[-1.0, -0.5]]))
    second = actors.SquashedNormal(jnp.array([[0.0, -0.5]]), jnp.array([[-0.5, -0.8]]))

    def log_ratio(key):
        action, log_prob = first.sample_and_log_prob(seed=key)
        return log_prob - second.log_prob(action)

    sampled = jax.jit(jax.vmap(log_ratio))(jax.random.split(KEY, 100_000)).mean()
    assert first.kl_divergence(second)[0] == pytest.approx(float(sampled), abs=0.02)


SMALL = REPPO(hidden_sizes=(8,), num_envs=2, rollout_length=3, num_minibatches=1)
ROLLOUT = Rollout(
    obs=normal(3, 2, 3),
    action=jnp.tanh(normal(3, 2, 2)),
    reward=jnp.ones((3, 2)),
    next_obs=normal(3, 2, 3, seed=1),
    terminated=jnp.array([[False, False], [True, False], [False, False]]),
    truncated=jnp.array([[False, False], [False, True], [False, False]]),
)


@pytest.fixture(scope="module")
def reppo():
    return jax.jit(lambda: SMALL.init(KEY, BOX))()


def test_reppos_q_starts_near_zero_even_at_the_end_of_its_support():
    agent = SMALL.replace(v_min=0)

    @jax.jit
    def q():
        state = agent.init(KEY, BOX)
        logits = agent.outputs(state.params["critic"], state, normal(16, 3), normal(16, 2))[0]
        return agent.head().mean(logits)

    assert np.abs(q()).max() < 0.6  # of 150


def test_reppos_targets_are_soft_lambda_returns(reppo):
    agent = SMALL.replace(gamma=0.9, q_lambda=0.5, temperature=0.2)
    critic = reppo.params["critic"]["params"] | {"offset": jnp.zeros(151).at[90].set(1)}
    state = reppo.replace(params=reppo.params | {"critic": {"params": critic}})

    @jax.jit
    def both():
        def log_prob(obs, key):
            policy = agent.policy(state.params["actor"], state, obs)
            return policy.sample_and_log_prob(seed=key)[1]

        found = agent.samples(state, ROLLOUT, KEY).target.reshape(3, 2)
        return found, jax.vmap(log_prob)(ROLLOUT.next_obs, jax.random.split(KEY, 3))

    found, log_prob = map(np.asarray, both())
    q, bonus = 15 * 300 / 145, -0.2 * log_prob
    last = 1 + 0.9 * (bonus[2] + q)
    middle = np.array([1, 1 + 0.9 * (bonus[1, 1] + q)])
    first = 1 + 0.9 * (bonus[0] + (q + middle) / 2)
    np.testing.assert_allclose(found, [first, middle, last], rtol=1e-4)


@pytest.mark.parametrize(("shift", "is_within"), [(0.01, True), (3.0, False)])
def test_past_the_kl_bound_reppos_actor_only_returns(reppo, shift, is_within):
    @jax.jit
    def step(agent):
        sample = agent.samples(reppo, ROLLOUT, KEY)
        sample = sample._replace(policy=jax.tree.map(lambda x: x - shift, sample.policy))
        return jax.grad(agent.actor_loss, has_aux=True)(reppo.params["actor"], reppo, sample, KEY)

    grads, metrics = step(SMALL)
    assert (metrics["kl"] < 0.1) == is_within
    assert np.isclose(metrics["actor_loss"], 0.01 * metrics["kl"]) != is_within
    expected = 0.01 * np.array([metrics["entropy"] + 1, 0.1 - metrics["kl"]])
    assert_close(grads["log_factors"], expected)


class Endless(probes.Bandit):
    def step(self, key, state, action):
        return jnp.ones(1), state, 1.0, False, False


class Scaled(probes.Bandit):
    """Its observation is noise, since BatchNorm needs some variance."""

    factor: float = 1.0

    def reset(self, key):
        return 1 + jax.random.normal(key, (1,)), ()

    def step(self, key, state, action):
        obs, state, reward, *ends = super().step(key, state, action)
        return obs, state, self.factor * reward, *ends


@pytest.mark.full
@pytest.mark.parametrize(("name", "steps"), [("flashsac", 12_000), ("reppo", 20_000)])
@pytest.mark.parametrize("factor", [1e-2, 1e4])
def test_the_default_support_suits_rewards_of_any_size(name, steps, factor):
    env = Scaled(action_space=Box(2, 6, (1,)), factor=factor)
    agent = small(name, learning_rate=3e-3, learning_rate_decay=1)
    assert jaxrl.train(agent, env, steps=steps).policy(np.ones(1)).item() == pytest.approx(
        5, abs=0.2
    )


@pytest.mark.parametrize("name", ["flashsac", "reppo"])
def test_the_scale_allows_for_values_beyond_a_time_limit(name):
    agent, env = small(name, gamma=0.5), Endless(action_space=Box(2, 6, (1,)))
    run = jaxrl.train(agent, env, steps=256, num_evals=1)
    assert run.state.agent.return_scaler.largest == pytest.approx(2)


def test_bad_settings_are_refused():
    calls = {
        "must be below v_max": lambda: REPPO(v_min=200),
        "does not divide": lambda: REPPO(num_minibatches=7),
        "num_atoms": lambda: FlashSAC(num_atoms=1),
        "only one of": lambda: Replay.of(FlashSAC(), pink_noise=True),
    }
    for message, call in calls.items():
        with pytest.raises(ConfigError, match=message):
            call()
