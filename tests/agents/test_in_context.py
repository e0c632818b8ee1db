"""The transformer as a memory, and several trials of one task."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Steps, assert_close, batches_of, collect, counter_through
from scipy.special import expit, softmax

import jaxrl
from jaxrl import Box, ConfigError, envs, sources
from jaxrl._describe.description import describe
from jaxrl._loading.objects import build
from jaxrl.agents import RecurrentDQN, RecurrentPPO
from jaxrl.envs import probes
from jaxrl.parts.transformers import GTrXL

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(13, 3, 4)).astype("f")
START = np.zeros((13, 3), bool)
START[[0, 7, 8, 2, 12], [0, 0, 0, 1, 1]] = True
SMALL = {"memory": GTrXL(3, 1, 2), "memory_size": 4, "hidden_sizes": (4,)}


def weights(layer):
    """Random ones, biases included, and a blank memory."""
    blank = np.zeros((3, layer.cache_size(4)), "f")
    shapes = jax.eval_shape(layer.init, KEY, blank, X, START)
    return jax.tree.map(lambda x: RNG.normal(0, 0.5, x.shape).astype("f"), shapes), blank


def test_steps_and_windows_agree_past_the_context_and_across_episodes():
    layer = GTrXL(context_length=4, num_heads=2)
    (params, blank), apply = weights(layer), jax.jit(layer.apply)
    memory, outputs, memories = blank, [], []
    for x, start in zip(X, START, strict=True):
        memory = np.where(start[:, None], 0, memory)
        output, memory = apply(params, memory, x[None], np.zeros((1, 3), bool))
        outputs.append(np.asarray(output[0]))
        memories.append(memory)
    assert_close(apply(params, blank, X, START), (np.array(outputs), memory))
    middle = apply(params, memories[5], X[6:9], START[6:9])
    assert_close(middle, (np.array(outputs[6:9]), memories[8]))


def test_a_layer_follows_its_equations():
    def linear(name, x):
        return x @ w[name]["kernel"] + w[name]["bias"]

    def normed(x):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)

    def gate(name, x, y):
        given = np.split(linear(f"{name}_given", np.maximum(y, 0)), 3)
        held = np.split(linear(f"{name}_held", x), 2)
        r, z = expit(given[0] + held[0]), expit(given[1] + held[1] - 2)
        return (1 - z) * x + z * np.tanh(given[2] + linear(f"{name}_reset", r * x))

    layer = GTrXL(context_length=3, num_layers=1, num_heads=2)
    params, blank = weights(layer)
    w, seen = params["params"]["block_0"], normed(X[-4:, 2])  # and none of the nine before
    query = linear("query", seen[-1]).reshape(2, 2)
    key, value = ((seen @ w[name]).reshape(4, 2, 2) for name in ("key", "value"))
    attention = softmax(np.einsum("hd,shd->hs", query, key) / 2**0.5 + w["bias"], axis=1)
    mixed = np.einsum("hs,shd->hd", attention, value).ravel()
    x = gate("attention", X[-1, 2], linear("projection", mixed))
    x = gate("mlp", x, linear("down", np.asarray(jax.nn.gelu(linear("up", normed(x))))))
    found = jax.jit(layer.apply)(params, blank, X, START)[0][-1, 2]
    np.testing.assert_allclose(found, x, atol=1e-5)


def test_ppo_keeps_no_cache_for_each_step_and_values_a_final_observation_by_its_own_episode():
    agent = RecurrentPPO(**SMALL, num_envs=4, rollout_length=7, num_minibatches=2, gamma=0.5)
    env, agent = probes.Counter(), agent.replace(gae_lambda=0, normalize_obs=False)
    rollout, _ = collect(env, 7, num_envs=4, agent=agent)
    assert {x.shape for x in jax.tree.leaves(rollout.extras)} == {(7, 4)}

    @jax.jit
    def both(key):
        state = agent.init(jax.random.split(key, 3)[0], jaxrl.Spec.of(env))  # as `collect` has it
        step = lambda memory, count: agent.step(state, memory, count)[:0:-1]  # noqa: E731
        counts = jnp.arange(4.0).reshape(4, 1, 1)
        values = jax.lax.scan(step, agent.init_memory(state, 1), counts)[1]
        sample = agent.samples(state, rollout)[0]
        policy = agent.predict(state.params, state.spec, sample.obs)[0]
        return sample.target, values[:, 0], policy.log_prob(rollout.action.ravel())

    targets, values, log_prob = jax.device_get(both(KEY))
    assert_close(targets, np.tile(1 + 0.5 * values[[1, 2, 3, 1, 2, 3, 1]], (4, 1)))
    assert_close(log_prob, np.ravel(rollout.extras[0]))


def test_a_sequence_looks_back_no_further_than_its_episode_or_the_oldest_step():
    sizes = {"num_envs": 2, "buffer_size": 32, "batch_size": 32, "warmup_steps": 4}
    source = sources.Replay(**sizes, sequence_length=2, sequence_lookback=3)
    firsts = set()
    for taken, batch in enumerate(batches_of(source, Steps(length=7), 80), 3):
        first, count = batch.obs[0, :, 0], batch.valid.sum(axis=0)
        wanted = first[None] + np.minimum(np.arange(5)[:, None], count[None] - 1)
        np.testing.assert_array_equal(batch.obs[..., 0], wanted)
        assert not first[batch.is_first].any()
        assert set(first) <= {0, 1, 2, 3, max(taken - 16, 0) % 7}
        firsts |= set(zip(first, batch.is_first, strict=True))
    assert firsts >= {(0, True), (0, False), (1, False), (3, False), (6, False)}


def test_dqn_stores_no_cache():
    source = RecurrentDQN(memory="transformer", context_length=5).source()
    assert (source.store, source.sequence_lookback) == (("info",), 5)


@pytest.mark.parametrize("adapter", ["own", "gymnax"])
def test_trials_join_episodes_and_show_the_last_step(adapter):
    env = envs.trials(counter_through(adapter, limit=2, space=jaxrl.Discrete(2)), 2)
    rollout, metrics = jax.device_get(collect(env, 5))
    assert rollout.obs["state"].ravel().tolist() == [0, 1, 0, 1, 0]
    assert rollout.obs["last_reward"].ravel().tolist() == [0, 1, 1, 1, 0]
    assert rollout.obs["last_action"].sum(axis=2).ravel().tolist() == [0, 1, 1, 1, 0]
    assert rollout.obs["trial"][:, 0].tolist() == [[1, 0], [0, 0], [1, 0.5], [0, 0.5], [1, 0]]
    assert rollout.next_obs["state"].ravel().tolist() == [1, 0, 1, 2, 1]
    assert rollout.truncated.ravel().tolist() == [0, 0, 0, 1, 0]
    assert not rollout.terminated.any()
    assert (env.max_episode_steps, metrics["episode_return"].total) == (4, 4)


def test_each_trials_info_is_of_its_own_steps():
    rollout, _ = collect(envs.trials(Steps(length=2), 2), 4)
    assert rollout.info["cost"].ravel().tolist() == [10, 20, 10, 20]
    assert rollout.terminated.ravel().tolist() == [0, 0, 0, 1]


def test_a_bandits_means_last_for_its_trials_and_are_then_drawn_again():
    env = envs.make("MultiArmedBandit", trials=200)
    paid = np.asarray(collect(env, 400, num_envs=256)[0].reward)
    early, late, next_task = paid[:100].mean(0), paid[100:200].mean(0), paid[200:].mean(0)
    assert np.corrcoef(early, late)[0, 1] > 0.95
    assert abs(np.corrcoef(late, next_task)[0, 1]) < 0.2
    assert (next_task.mean(), next_task.std()) == pytest.approx((0.5, 12**-0.5), abs=0.04)


@pytest.mark.parametrize("name", ["Pendulum-v1", "MultiArmedBandit"])
def test_trials_pass_the_checks_and_are_stored(name):
    env = envs.make(name, trials=3)
    envs.check(env)
    assert describe(build(describe(env))) == describe(env)
    assert env.replace(trials=5).max_episode_steps == 5 * env.env.max_episode_steps
    assert env.observation_space["last_action"] == Box(shape=(1 if name == "Pendulum-v1" else 5,))


@pytest.mark.full
@pytest.mark.parametrize(("kind", "steps"), [(RecurrentPPO, 40_000), (RecurrentDQN, 20_000)])
def test_the_transformer_solves_recall(kind, steps):
    agent = kind(memory="transformer", memory_size=16, hidden_sizes=(16,), context_length=4)
    agent = agent.replace(sequence_length=2) if kind is RecurrentDQN else agent
    run = jaxrl.train(agent, envs.make("Recall", delay=4), steps=steps, num_evals=1)
    assert run.returns[-1] == 1


def test_bad_input_is_refused(no_compiling):
    twice = envs.make("CartPole-v1", trials=2)
    calls = {
        "does not divide memory_size=6. Try 8": lambda: RecurrentPPO(
            memory="transformer", memory_size=6
        ),
        "only for memory='transformer'": lambda: RecurrentDQN(context_length=8),
        "num_layers": lambda: RecurrentPPO(memory=GTrXL(num_layers=0)),
        "hindsight=False": lambda: RecurrentDQN(memory="transformer", hindsight=True).source(),
        "already has": lambda: envs.trials(twice, 2),
        "trials=0": lambda: twice.replace(trials=0),
        "not written in JAX": lambda: envs.trials(envs.make("gymnasium/CartPole-v1"), 2),
    }
    for message, call in calls.items():
        with no_compiling(), pytest.raises(ConfigError, match=message):
            call()
