import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, collect
from scipy.special import expit

import jaxrl
from jaxrl import ConfigError, envs
from jaxrl.agents import PPO, RecurrentPPO
from jaxrl.envs import probes
from jaxrl.parts import recurrent

RNG = np.random.default_rng(0)
X, MEMORY = RNG.normal(size=(13, 3, 5)).astype("f"), RNG.normal(size=(3, 8)).astype("f")
START = RNG.random((13, 3)) < 0.25
START[0] = True, False, False
SMALL = RecurrentPPO(
    num_envs=4, rollout_length=7, num_minibatches=2, hidden_sizes=(8,), memory_size=8
)
kinds = pytest.mark.parametrize("kind", ["gru", "mingru", "s5"])


def test_the_parallel_scan_is_its_recurrence_across_resets():
    drive, decay = X + 1j * X[::-1], (0.9 * np.exp(1j * np.arange(5))).astype("complex64")
    h = first = drive[3]
    expected = [
        h := decay * np.where(s[:, None], 0, h) + d for s, d in zip(START, drive, strict=True)
    ]
    assert_close(jax.jit(recurrent.linear_scan)(first, decay, drive, START), np.array(expected))


@kinds
def test_a_sequence_equals_its_steps_with_blank_memory_at_each_start(kind):
    layer = recurrent.layer(kind)
    params = jax.jit(layer.init)(jax.random.key(0), MEMORY, X, START)
    apply, memory, outputs = jax.jit(layer.apply), MEMORY, []
    for x, start in zip(X, START, strict=True):
        memory = np.where(start[:, None], 0, memory)
        output, memory = apply(params, memory, x[None], np.zeros((1, 3), bool))
        outputs.append(np.asarray(output[0]))
    assert_close(apply(params, MEMORY, X, START), (np.array(outputs), memory))
    assert not np.allclose(apply(params, 0 * MEMORY, X, START)[0][0, 1], outputs[0][1])


def test_the_gru_is_flaxs():
    layer, never = recurrent.GRU(), np.zeros((1, 3), bool)
    ours = jax.jit(layer.init)(jax.random.key(0), MEMORY, X[:1], never)
    given, held = (
        np.split(k, 3, 1) for k in (ours["params"]["inputs"]["kernel"], ours["params"]["kernel"])
    )
    theirs = {
        f"i{g}": {"kernel": k, "bias": np.zeros(8, "f")} for g, k in zip("rzn", given, strict=True)
    }
    theirs |= {f"h{g}": {"kernel": k} for g, k in zip("rzn", held, strict=True)}
    theirs["hn"]["bias"] = np.zeros(8, "f")
    expected = jax.jit(nn.GRUCell(8).apply)({"params": theirs}, MEMORY, X[0])[0]
    assert_close(jax.jit(layer.apply)(ours, MEMORY, X[:1], never)[1], expected)


def test_each_mingru_layer_follows_its_equations():
    layer, never = recurrent.MinGRU(num_layers=2), np.zeros((1, 3), bool)
    x = X[0, :, :4]
    params = jax.jit(layer.init)(jax.random.key(0), MEMORY, x[None], never)
    found, after = jax.jit(layer.apply)(params, MEMORY, x[None], never), []
    for h, weights in zip(np.split(MEMORY, 2, 1), params["params"].values(), strict=True):
        u, f, p = np.split(x @ weights["kernel"], 3, 1)
        update = expit(f - np.array([[0, 4, 8, 12]]) / 3)
        h = (1 - update) * h + update * np.where(u >= 0, u + 0.5, expit(u))
        x = expit(p) * h + (1 - expit(p)) * x
        after.append(h)
    assert_close(found, (x[None], np.hstack(after)))
    with pytest.raises(ConfigError, match="divisor of memory_size=8"):
        recurrent.MinGRU(num_layers=3).init(jax.random.key(0), MEMORY, X, START)


def test_s5_starts_from_the_poles_of_hippo():
    n = np.arange(8)
    root = np.sqrt(2 * n + 1)
    legs = -np.tril(np.outer(root, root), -1) - np.diag(n + 1)
    poles = np.linalg.eigvals(legs + np.outer(root, root) / 2)
    assert_close(poles.real, np.full(8, -0.5))
    assert_close(recurrent._hippo_frequencies(8), np.sort(poles.imag)[4:])


@pytest.mark.parametrize("kind", ["s5", pytest.param("gru", marks=pytest.mark.full)])
def test_the_ratio_is_one_before_any_update_across_episode_ends(kind):
    env = envs.make("Pendulum-v1", max_episode_steps=5)
    agent = SMALL.replace(memory=kind, learning_rate=0, clip=1e-5)
    run = jaxrl.train(agent, env, steps=6 * 28)
    assert run.metrics["clip_fraction"].tolist() == [0] * 6
    with pytest.raises(ConfigError, match=r"recurrent.*init_memory"):
        run.policy(np.zeros(3))
    with pytest.raises(ConfigError, match=r"shape \(3, 2, 8\).*init_memory\(5\)"):
        run.policy.step(run.policy.init_memory(3), np.zeros((5, 3)))


def test_a_final_observation_is_valued_with_its_own_episodes_memory():
    env, agent = probes.Counter(), SMALL.replace(gae_lambda=0, gamma=0.5, normalize_obs=False)
    rollout, _ = collect(env, 7, num_envs=4, agent=agent)

    @jax.jit
    def both(key):
        state = agent.init(jax.random.split(key, 3)[0], jaxrl.Spec.of(env))  # as `collect` has it
        memory, values = agent.init_memory(state, 1), []
        for count in range(4):
            _, value, memory = agent.step(state, memory, jnp.full((1, 1), float(count)))
            values.append(value[0])
        return agent.samples(state, rollout)[0].target[0], jnp.array(values)

    targets, values = both(jax.random.key(0))
    assert_close(targets, 1 + 0.5 * np.asarray(values)[[1, 2, 3, 1, 2, 3, 1]])


def test_recall_pays_only_for_the_first_cue():
    rollout, _ = collect(envs.make("Recall", cues=3, delay=2), 3, num_envs=64)
    obs = np.asarray(rollout.obs)
    assert obs[0, :, :3].sum(0).min() > 10
    assert (obs[1].any(), np.unique(obs[2], axis=0).tolist()) == (False, [[0, 0, 0, 1]])
    assert np.array_equal(rollout.reward, [[0] * 64, [0] * 64, obs[0, :, 0]])
    assert np.asarray(rollout.terminated).all(axis=1).tolist() == [False, False, True]


@pytest.mark.full
@kinds
def test_memory_solves_recall_where_ppo_guesses(kind):
    env = envs.make("Recall", delay=4)
    options = {"steps": 60_000, "eval_episodes": 400, "num_evals": 1}
    assert jaxrl.train(RecurrentPPO(memory=kind), env, **options).returns[-1] == 1
    assert jaxrl.train(PPO(), env, **options).returns[-1] == pytest.approx(0.25, abs=0.08)


def test_bad_input_is_refused(no_compiling):
    calls = {
        "Unknown memory 'lstm'": lambda: RecurrentPPO(memory="lstm"),
        "takes whole envs": lambda: RecurrentPPO(num_envs=4, num_minibatches=8),
        "must be even": lambda: jaxrl.train(
            RecurrentPPO(memory="s5", memory_size=7), probes.Counter(), steps=10**4
        ),
    }
    for message, call in calls.items():
        with no_compiling(), pytest.raises(ConfigError, match=message):
            call()
