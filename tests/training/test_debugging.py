"""`debug=`, `diagnostics=` and `profile=`."""

import gzip
import json
import re
from pathlib import Path

import flax.linen as nn
import gymnasium
import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import as_on_an_accelerator, data_for, env_for, identical, matrix, small
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxrl
from jaxrl import ConfigError, NonFiniteError, agents, envs
from jaxrl._compile import frames, harvest, non_finite
from jaxrl.parts import optimizers

LINES = Path(__file__).read_text().splitlines()
full = pytest.mark.full


def names_line(text, mark):
    """Whether the first traceback in the text ends at the line with this comment."""
    line = next(i for i, each in enumerate(LINES, 1) if each.endswith(f"# {mark}"))
    places = re.findall(r'File "(.*)", line (\d+)', str(text).partition("From that")[0])
    return places[-1] == (__file__, str(line))


class Walk(jaxrl.Env):
    """Its fault appears at its 13th step, and it always computes a NaN that it then drops."""

    fault: str = jaxrl.field(default="", static=True)
    when: float = 12.0
    max_episode_steps = 20
    observation_space = jaxrl.Box(shape=(2,))
    action_space = jaxrl.Box(-1, 1, (1,))

    def reset(self, key):
        return jnp.zeros(2), jnp.float32(0)

    def step(self, key, time, action):
        left = self.when - time - 0.5
        reward = jnp.where(time < 0, jnp.sqrt(-1 - time), action[0])
        obs = jnp.stack([time / 20, action[0]])
        if self.fault == "reward":
            reward += jnp.log(left)  # reward
        if self.fault in ("obs", "last obs"):
            obs = jnp.where(left < 0, jnp.nan, obs)  # obs
        return obs, time + 1, reward, (self.fault == "last obs") & (left < 0), False


class Rooted(nn.Module):
    @nn.compact
    def __call__(self, x):
        scale = jnp.sqrt(0.5 - x[..., :1])  # network
        return nn.Dense(8)(x) * scale


class Kinked(agents.PPO):
    def loss(self, params, *args):
        loss, metrics = super().loss(params, *args)
        zero = 0 * params["params"]["value"]["bias"].sum()
        kink = jnp.sqrt(zero)  # loss
        return loss + kink, metrics


class Spoiled(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("scale", lambda key: jnp.log(-jnp.ones((1, 2))))  # init


def ppo(kind=agents.PPO, **changes):
    sizes = {"num_envs": 2, "rollout_length": 4, "epochs": 1, "num_minibatches": 2}
    return kind(**sizes, hidden_sizes=(8,), normalize_obs=False, **changes)


def sac(**changes):
    sizes = {"num_envs": 1, "batch_size": 4, "buffer_size": 100, "hidden_sizes": (8,)}
    return agents.SAC(**sizes, warmup_steps=30, normalize_obs=False, **changes)


def failure(agent, env, **options):
    with pytest.raises(NonFiniteError) as caught:
        jaxrl.train(agent, env, steps=200, num_evals=1, num_logs=3, debug=True, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("mark", "agent", "env", "operation"),
    [
        pytest.param("reward", ppo(), Walk(fault="reward"), "`log` gave nan from -", marks=full),
        pytest.param("obs", ppo(), Walk(fault="obs"), "`where` gave nan", marks=full),
        pytest.param("network", ppo(network=Rooted()), Walk(), "`sqrt` gave nan", marks=full),
        ("loss", ppo(Kinked), Walk(), "gradient, gave inf from 0.5 and 0"),
        pytest.param("init", ppo(network=Spoiled()), Walk(), "initialisation, `log`", marks=full),
        pytest.param("reward", sac(), Walk(fault="reward"), "step 12, `log`", marks=full),
        pytest.param("obs", sac(), Walk(fault="obs"), "step 12, `where`", marks=full),
    ],
)
@pytest.mark.filterwarnings("ignore:The env of")
def test_a_planted_nan_is_traced_to_its_line(mark, agent, env, operation):
    message = failure(agent, env)
    assert names_line(message, mark), message
    assert operation in message


@full
@pytest.mark.parametrize("agent", [ppo(), sac()])
def test_a_nan_is_traced_in_an_accelerator_s_form_of_the_loop(agent):
    with as_on_an_accelerator():
        assert names_line(failure(agent, Walk(fault="reward")), "reward")


@full
def test_in_a_sweep_the_failed_member_is_traced_and_the_others_learn_as_without_debug(tmp_path):
    options = {"steps": 200, "num_evals": 1, "grid": {"env.when": [99.0, 12.0, 98.0]}}
    with pytest.warns(UserWarning, match="config-1/seed-0 has failed") as caught:
        found = jaxrl.sweep(ppo(), Walk(fault="reward"), **options, debug=True, out=tmp_path)
    assert any("failed" in str(x.message) and names_line(x.message, "reward") for x in caught)
    with pytest.warns(UserWarning, match="has failed"):
        plain = jaxrl.sweep(ppo(), Walk(fault="reward"), **options)
    assert found.failed.ravel().tolist() == [False, True, False]
    assert identical(found.run(2, 0).state, plain.run(2, 0).state)
    assert __file__ not in "".join(x.read_text() for x in tmp_path.rglob("*.json"))


@full
def test_what_stops_no_run_is_traced_in_a_warning():
    with pytest.warns(UserWarning, match="an observation that is not finite") as caught:
        assert jaxrl.train(ppo(), Walk(fault="last obs"), steps=200, debug=True).finished
    assert names_line(caught[0].message, "obs")
    with pytest.warns(UserWarning, match="an evaluation a return of nan") as caught:
        jaxrl.train(ppo(), Walk(), eval_env=Walk(fault="reward"), steps=200, debug=True)
    assert names_line(caught[0].message, "reward")


@full
def test_a_failed_run_is_traced_from_its_folder(tmp_path):
    given = {"agent": ppo(), "env": Walk(fault="reward")}
    with pytest.raises(NonFiniteError, match="debug=True"):
        jaxrl.train(**given, steps=200, num_evals=1, out=tmp_path)
    with pytest.raises(NonFiniteError) as caught:
        jaxrl.resume(tmp_path, **given, debug=True)
    assert names_line(caught.value, "reward")


class Logged(Walk):
    def step(self, key, time, action):
        jax.experimental.io_callback(lambda _: None, None, time)
        return super().step(key, time, action)


@full
def test_neither_a_callback_nor_a_failed_replay_hides_the_failure(monkeypatch):
    assert names_line(failure(ppo(), Logged(fault="reward")), "reward")
    monkeypatch.setattr(non_finite, "Run", None)
    assert "could not replay" in failure(ppo(), Logged(fault="reward"))


@full
def test_divergence_is_traced_to_the_agent_s_line():
    message = failure(sac(learning_rate=1e20), Walk())
    assert "sac.py" in message
    assert "_xla_cpu" not in message


@full
def test_a_parameter_that_is_not_finite_is_named():
    assert "it came from env.when" in failure(ppo(), Walk(fault="reward", when=np.inf))


class InPython(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, pays):
        self.pays = pays

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        reward = self.pays if self.time == 13 else 0.0
        return np.full(2, self.time / 20, np.float32), reward, False, self.time == 20, {}


def in_python(pays):
    return envs.from_gymnasium(
        lambda n: gymnasium.vector.SyncVectorEnv([lambda: InPython(pays)] * n)
    )


@full
def test_the_steps_of_an_env_in_python_are_replayed():
    message = failure(ppo(), in_python(np.nan))
    assert re.search("the reward that .* returned from Python was nan", message)
    message = failure(ppo(network=Rooted()), in_python(0.0))
    assert names_line(message, "network")


def followed(function, *arguments):
    closed, _ = frames.traced(function, *arguments)
    run = non_finite.Run(closed, arguments)
    trail = []
    entry = non_finite.first_entry(run.results[0], np.isnan)
    return run.follow(non_finite.Place(0, entry), trail), trail


def test_the_value_that_came_out_is_followed_and_not_the_first():
    def function(x):
        def step(carry, row):
            dropped = jnp.log(row)
            kept = jnp.arccos(row)  # kept
            return carry, jnp.concatenate([dropped, kept])

        rows = jax.lax.scan(step, 0, x, reverse=True)[1]
        rows = jax.lax.while_loop(lambda y: y[0, 1] < 9, lambda y: 2 * y, rows)
        return jax.lax.cond(x[0, 0] < 0, lambda: rows.T[1], lambda: rows.T[0])

    source, trail = followed(function, jnp.array([[-0.5], [0.5], [3.0]]))
    assert source is None
    assert names_line(frames.explanation(trail), "kept")
    assert "`acos` gave nan from 3" in frames.explanation(trail)


def test_a_sum_is_followed_only_into_what_it_adds():
    def function(x):
        dropped = jnp.log(x[:1])
        summed = jnp.sqrt(x[1:])  # summed
        return (jnp.concatenate([dropped, summed]) @ jnp.ones((2, 3))).sum(axis=1)[1:]

    _, trail = followed(function, jnp.array([[-1.0, 1], [1, 1], [1, -4]]))
    assert names_line(frames.explanation(trail), "summed")


def test_an_infinity_that_was_meant_is_not_blamed_for_a_later_nan():
    def function(x):
        def step(i, least):
            distance = jnp.sqrt(x - i)  # distance
            return jnp.where(i > 2, jnp.minimum(least, distance), least)

        return jax.lax.fori_loop(0, 6, step, jnp.inf)

    assert names_line(frames.explanation(followed(function, jnp.float32(1))[1]), "distance")


def test_an_index_out_of_bounds_is_the_origin_and_an_input_is_located():
    _, trail = followed(lambda x: jnp.take(x, jnp.array([1, 7])), jnp.ones(3))
    assert "`take` gave nan" in frames.explanation(trail)
    source, _ = followed(lambda x, y: (x + y)[::-1], jnp.ones(3), jnp.array([1, 1, np.nan]))
    assert source == (1, 2)


@pytest.mark.parametrize("option", [{"debug": "yes"}, {"diagnostics": 1}, {"profile": True}])
def test_a_bad_option_is_refused(option, no_compiling):
    with no_compiling(), pytest.raises(ConfigError, match=next(iter(option))):
        jaxrl.train(ppo(), Walk(), steps=8, **option)


def test_a_profile_needs_a_folder(no_compiling):
    with no_compiling(), pytest.raises(ConfigError, match="no folder"):
        jaxrl.train(ppo(), Walk(), steps=8, profile=Path(__file__) / "below")


def test_sown_values_are_summed_through_loops_branches_and_vmap():
    def function():
        def step(i, total):
            def sown(x):
                return harvest.sow({"x": x}, x)

            harvest.sow({"dropped": total}, total)
            return total + jax.lax.cond(i > 0, jax.vmap(sown), lambda x: x, i * jnp.ones(2)).sum()

        return jax.lax.fori_loop(0, jnp.asarray(2) + 1, step, jax.lax.fori_loop(0, 2, step, 0.0))

    total, sums = jax.jit(lambda: harvest.reap(function))()
    assert total == 8
    assert {name: x.tolist() for name, x in sums.items()} == {"x": [8, 6]}


class Descent(jaxrl.Agent):
    """Its gradients are always [3, 4] and [0, 2], and it takes two steps an iteration."""

    def source(self):
        return jaxrl.sources.Rollouts(num_envs=1, rollout_length=1)

    def init(self, key, spec):
        params = {"left": jnp.array([6.0, 8.0]), "right": jnp.zeros((1, 2))}
        return {"params": params, "opt_state": optimizers.build("sgd", 0).init(params["left"])}

    def act(self, state, memory, obs, key=None):
        return jnp.zeros((len(obs), 1)), memory, ()

    def update(self, state, batch, key, clock):
        def step(_, params):
            optimizer = optimizers.build("sgd", 1.0, max_grad_norm=2.5)
            grads = jnp.array([3.0, 4.0]), jnp.array([[0.0, 2.0]])
            left, _ = optimizers.step(optimizer, params["left"], grads[0], state["opt_state"])
            change, _ = optimizer.update(grads[1], state["opt_state"], params["right"])
            return {"left": left, "right": optax.apply_updates(params["right"], change)}

        return state | {"params": jax.lax.fori_loop(0, 2, step, state["params"])}, {}


def test_norms_have_their_values_and_weights_their_histograms(tmp_path):
    run = jaxrl.train(Descent(), Walk(), steps=1, diagnostics=True, out=tmp_path)
    norms = {name: x.item() for name, x in run.metrics.items() if "_norm" in name}
    left = {"grad_norm/left": 5, "update_norm/left": 2.5, "param_norm/left": 8.75}
    right = {"grad_norm/right": 2, "update_norm/right": 2, "param_norm/right": 1}
    assert norms == pytest.approx(left | right)
    events = EventAccumulator(str(tmp_path / "tensorboard" / "seed-0")).Reload()
    weights = events.Histograms("left")[-1].histogram_value
    assert (weights.min, weights.max, sum(weights.bucket)) == pytest.approx((3, 4, 2))
    longer = jaxrl.resume(tmp_path, agent=Descent(), env=Walk(), steps=2)
    assert longer.metrics["grad_norm/left"].tolist() == [5, 5]


NETWORKS = {
    "ppo": {"actor", "critic"},
    "recurrent_ppo": {"actor", "critic"},
    "dqn": {""},
    "sac": {"actor", "critic", "temperature"},
    "iql": {"actor", "critic", "value"},
    "rnd": {"actor", "critic", "extensions.0/predictor", "extensions.0/intrinsic_critic"},
}


@pytest.mark.parametrize("name", matrix(agents.names(), ["sac"]))
def test_each_network_has_its_norms(name):
    agent = small(name)
    is_discrete = jaxrl.Discrete in agent.action_spaces
    env = "tokens/add" if name == "token_grpo" else "CartPole-v1" if is_discrete else "Pendulum-v1"
    env = env_for(agent, envs.make(env))
    experiment = jaxrl._training.experiment.Experiment(
        agent=agent,
        env=env,
        eval_env=None,
        data=data_for(agent, env),
        configs=None,
        seeds=[0],
        steps=10_000,
        num_evals=1,
        num_logs=1,
        eval_episodes=1,
        diagnostics=True,
    )
    metrics = experiment.trace(experiment.members, jax.devices()[:1], 1).metric_names
    found = {x.partition("/")[2] for x in metrics if x.startswith("grad_norm")}
    assert found
    assert found == NETWORKS.get(name, found)
    assert not any("+" in each for each in found)


@full
def test_norms_count_only_the_steps_that_are_taken():
    agent = small("td3", policy_delay=2)
    options = {"env": envs.make("Pendulum-v1"), "steps": 300, "num_logs": 2, "num_evals": 1}
    run = jaxrl.train(agent, **options, diagnostics=True)
    with as_on_an_accelerator():
        in_phases = jaxrl.train(agent, **options, diagnostics=True)
    for name in "grad_norm/actor", "update_norm/critic":
        assert run.metrics[name][-1] > 0
        np.testing.assert_allclose(run.metrics[name], in_phases.metrics[name], rtol=0.05)
    plain = jaxrl.train(agent, **options)
    assert not any("_norm" in name for name in plain.metrics)
    np.testing.assert_allclose(run.returns, plain.returns, rtol=1e-3)


def test_a_profile_has_the_scopes_and_changes_no_result(tmp_path):
    options = {"steps": 200, "num_evals": 1, "num_logs": 3}
    run = jaxrl.train(ppo(), Walk(fault="reward", when=99.0), **options, profile=tmp_path)
    plain = jaxrl.train(ppo(), Walk(fault="reward", when=99.0), **options)
    assert identical((run.state, run.metrics), (plain.state, plain.metrics))
    (file,) = tmp_path.rglob("*.trace.json.gz")
    names = [
        each.get("name") for each in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    ]
    assert {"rollout", "update", "evaluate"} <= set(names)
    assert b"env_step" in next(tmp_path.rglob("*.xplane.pb")).read_bytes()
