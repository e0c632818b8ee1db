import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, identical

import jaxrl
from jaxrl import Box, ConfigError, Discrete, envs
from jaxrl._training import trainer
from jaxrl.agents import PPO
from jaxrl.envs import probes

SMALL = PPO(num_envs=4, rollout_length=8, num_minibatches=2, hidden_sizes=(8,))
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def run():
    return jaxrl.train(SMALL, probes.Match(), steps=640)


@pytest.fixture(scope="module")
def sweep():
    grid = {"action": [-1, 0, 0.5], "env.best": [5.0, 6.0]}
    return jaxrl.sweep(Fixed(), probes.Bandit(), steps=12, seeds=[4, 2, 7], grid=grid)


def test_the_true_step_count_is_reported():
    run = jaxrl.train(Fixed(), probes.Constant(), steps=43.0, num_evals=3, num_logs=4)
    assert run.steps.tolist() == [12, 24, 40]
    assert run.log_steps.tolist() == [8, 20, 28, 40]
    assert run.state.steps == 40
    assert run.to_frame().to_dict("list") == {
        "seed": [0] * 3,
        "step": [12, 24, 40],
        "return": [5] * 3,
    }
    assert repr(run) == "Run(Fixed on Constant, seed 0, 40 steps, return 5)"
    assert min(run.timing) > 0


@pytest.mark.parametrize("pure", [False, True])
def test_each_log_is_the_mean_since_the_one_before(pure):
    options = {"steps": 40, "num_evals": 3, "num_logs": 5}
    if pure:
        result = jaxrl.make_train(probes.Constant(max_episode_steps=9), **options)(Fixed(), KEY)
    else:
        result = jaxrl.train(Fixed(), probes.Constant(max_episode_steps=9), **options)
    np.testing.assert_allclose(result.metrics["progress"], [0.05, 0.25, 0.45, 0.65, 0.85], 1e-6)
    np.testing.assert_array_equal(result.metrics["episode_return"], [np.nan, np.nan, 9, 9, 9])


def test_the_step_count_does_not_wrap():
    train = jaxrl.make_train(probes.Constant(), steps=2**32)
    state = train.init(Fixed(), KEY)
    state = state.replace(clock=state.clock._replace(iteration=jnp.int32((2**31 - 100) // 4)))
    progress = []
    for _ in range(64):
        state, metrics = train.advance(Fixed(), state, 1)
        progress.append(metrics["progress"])
    assert state.steps == 2_147_483_804
    assert (np.diff(progress) >= 0).all()
    assert progress[0] == pytest.approx(0.5)


def test_chunk_size_changes_nothing(monkeypatch):
    def train():
        run = jaxrl.train(SMALL, probes.Match(), steps=640, num_evals=1, num_logs=1)
        return run.state, run.metrics

    usual = train()
    monkeypatch.setattr(trainer, "_CHUNK_SECONDS", 0)
    assert identical(train(), usual)


def test_evaluation_is_skipped_between_evaluations_under_vmap():
    calls = []

    class Watched(probes.Bandit):
        def step(self, key, state, action):
            jax.debug.callback(lambda: calls.append(1))
            return super().step(key, state, action)

    train = jaxrl.make_train(probes.Bandit(), steps=400, num_evals=2, eval_env=Watched())
    jax.vmap(lambda key: train(Fixed(), key).returns)(jax.random.split(KEY, 3)).block_until_ready()
    jax.effects_barrier()
    assert len(calls) == 2


def test_eval_env_is_where_returns_come_from():
    run = jaxrl.train(Fixed(), probes.Bandit(), steps=4, eval_env=probes.Bandit(best=1.0))
    assert (run.metrics["episode_return"][-1], run.returns[-1]) == (-1, -9)


def test_evaluation_counts_long_and_short_episodes_alike():
    class ShortOrLong(probes.Constant):
        def reset(self, key):
            return jnp.ones(1), jnp.where(jax.random.bernoulli(key), 10, 100)

        def step(self, key, left, action):
            return jnp.ones(1), left - 1, jnp.where(left > 0, 1.0, jnp.nan), left == 1, False

    returns = jaxrl.evaluate(lambda obs: 0, ShortOrLong(max_episode_steps=None), episodes=2000)
    assert set(np.unique(returns)) == {10, 100}
    assert returns.mean() == pytest.approx(55, abs=3)


def test_evaluation_follows_its_seed(run):
    returns = [jaxrl.evaluate(lambda obs: 0, probes.Match(), seed=seed) for seed in (0, KEY, 1)]
    assert identical(returns[0], returns[1])
    assert not identical(returns[0], returns[2])


def test_init_takes_weights_but_not_counters(run):
    agent = SMALL.replace(num_envs=8)
    state = jaxrl.make_train(probes.Match(), steps=64).init(agent, KEY, init=run)
    old = run.state.agent
    assert identical(
        (state.agent.params, state.agent.obs_normalizer), (old.params, old.obs_normalizer)
    )
    assert identical(state.agent.reward_scaler.moments, old.reward_scaler.moments)
    assert state.steps == state.agent.updates == 0
    assert not any(leaf.any() for leaf in jax.tree.leaves(state.agent.opt_state))


def test_a_sweep_starts_from_a_run_and_a_run_from_a_sweep(run):
    frozen = SMALL.replace(learning_rate=0)
    sweep = jaxrl.sweep(frozen, probes.Match(), steps=32, seeds=2, init=run)
    again = jaxrl.train(frozen, probes.Match(), steps=32, init=sweep.run(0, 1))
    assert identical(again.state.agent.params, run.state.agent.params)


def test_data_is_one_argument_of_the_program():
    class Table(jaxrl.Source):
        steps_per_iteration = 1

        def init(self, agent, agent_state, env, data, key):
            return ()

        def iterate(self, agent, agent_state, source_state, env, data, key, clock):
            return agent_state, source_state, {"row": data[clock.iteration]}

    class Offline(Fixed):
        def source(self):
            return Table()

    sweep = jaxrl.sweep(Offline(), probes.Constant(), steps=3, seeds=4, data=np.arange(5.0) * 2)
    assert sweep.metrics["row"].tolist() == [[[0, 2, 4]] * 4]
    train = jax.jit(jaxrl.make_train(probes.Constant(), steps=3))
    small, large = (
        len(train.lower(Offline(), KEY, np.arange(n, dtype="f")).as_text())
        for n in (10**4, 9 * 10**4)
    )
    assert small == large


def test_action_bounds_may_follow_a_swept_parameter():
    class Reach(jaxrl.Env):
        limit: float = 1.0
        observation_space = Discrete(1)

        @property
        def action_space(self):
            return Box(-self.limit, self.limit, ())

        def reset(self, key):
            return 0, ()

        def step(self, key, state, action):
            return 0, state, action, True, False

    sweep = jaxrl.sweep(Fixed(action=0.5), Reach(), steps=4, grid={"env.limit": jnp.array([2, 8])})
    assert sweep.scores().tolist() == [[1, 4]]
    assert sweep.best().policy(0) == 4


def test_a_sweep_carries_arrays_of_size_zero():
    constant = jnp.zeros((0, 3))

    class Hollow(probes.Bandit):
        unused: Any = None

        def reset(self, key):
            return jnp.ones(1) + constant.sum(), jnp.zeros((0, 3)) + self.unused.sum()

    sweep = jaxrl.sweep(Fixed(), Hollow(unused=np.zeros(0)), steps=8, seeds=2)
    assert sweep.scores().tolist() == [[-1], [-1]]
    assert sweep.best().state.source.env_state.shape == (2, 0, 3)


def test_a_sweep_keeps_its_axes_in_order(sweep):
    assert sweep.configs[1] == {"action": -1, "env.best": 6.0}
    assert sweep.returns.shape == sweep.metrics["progress"].shape == (6, 3, 3)
    assert sweep.steps.tolist() == [[4, 8, 12]] * 6
    assert sweep.scores().tolist() == [[-9, -16, -1, -4, 0, -1]] * 3
    assert len(sweep._places[0][0].state.key.devices()) == 2
    frame = sweep.to_frame()
    assert list(frame) == ["config", "action", "env.best", "seed", "step", "return"]
    assert frame.iloc[-1].tolist() == [5, 0.5, 6, 7, 12, -1]
    assert repr(sweep).splitlines()[1].split() == ["-9", "action=-1,", "env.best=5"]


def test_another_grid_of_the_same_size_compiles_nothing(sweep, no_compiling):
    configs = [{"env.best": 3.0}, {"env.best": 4.0, "action": 1}]
    with no_compiling():
        other = jaxrl.sweep(Fixed(), probes.Bandit(), steps=40, seeds=9, configs=configs)
    assert other.scores()[0].tolist() == [-1, -4]


def test_best_is_the_median_seed_of_the_best_mean(sweep):
    assert sweep.best().policy(np.ones(1)) == 5
    assert sweep.best("episode_return").agent.action == 0.5
    assert sweep.best(lambda run: -run.returns[-1]).env.best == 6
    returns = np.zeros((6, 3, 3))
    returns[:3, :, -1] = [[0, 0, 50], [30, 10, 20], [99, np.nan, 99]]
    in_one_env = dataclasses.replace(sweep._experiment, eval_env=sweep._experiment.env)
    best = dataclasses.replace(sweep, returns=returns, _experiment=in_one_env).best()
    assert (best.agent.action, best.env.best, best.seed) == (-1, 6, 7)


def test_plots(sweep, run, tmp_path):
    ax = sweep.plot(tmp_path / "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    assert [line.get_ydata()[-1] for line in ax.lines] == [-9, -16, -1, -4, 0, -1]
    assert list(run.plot(ax=ax).lines[-1].get_xdata()) == list(run.steps)


def test_progress_tells_compiling_from_training(capsys):
    jaxrl.train(Fixed(), probes.Constant(), steps=40)
    assert capsys.readouterr() == ("", "")
    jaxrl.train(Fixed(), probes.Constant(), steps=40, progress=True)
    shown = capsys.readouterr().err
    assert shown.index("compiling") < shown.index("training 100%") < shown.rindex("return 5")


class DiscreteOnly(Fixed):
    action_spaces = (Discrete,)


@pytest.mark.parametrize("function", [jaxrl.train, jaxrl.sweep])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 31}, "less than the 32 steps of one iteration"),
        ({"steps": 0}, "1 or more"),
        ({"steps": "500k"}, "whole number"),
        ({"steps": 2**40}, "count only to"),
        ({"num_evals": 0}, "num_evals"),
        ({"eval_episodes": -1}, "eval_episodes"),
        ({"agent": "ppo"}, "Expected an agent"),
        ({"agent": PPO}, "Expected an agent"),
        ({"agent": SMALL.replace(gamma=np.array([0.9, 0.99]))}, "one run takes one value"),
        ({"agent": SMALL.replace(network="cnn")}, "needs an observation shaped"),
        ({"agent": DiscreteOnly(), "env": probes.Bandit()}, "needs Discrete actions, but .* Box"),
        ({"env": None}, "needs an env"),
        ({"eval_env": probes.Constant()}, "must match"),
        ({"data": np.ones(3)}, "leave out data"),
        ({"init": "runs/old"}, "earlier Run"),
    ],
)
def test_bad_input_is_refused_before_compiling(function, changes, message, no_compiling):
    with no_compiling(), pytest.raises(ConfigError, match=message):
        function(**{"agent": SMALL, "env": probes.Match(), "steps": 64, **changes})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"gama": [0.9]}}, "Did you mean 'gamma'"),
        ({"grid": {"env.lenght": [1]}}, "Did you mean 'length'"),
        ({"grid": {"gamma": [0.9, 2]}}, "must be in"),
        ({"grid": {"gamma": []}}, "one value or more"),
        ({"grid": {"gamma": 0.9}}, "must be a list"),
        ({"grid": {"stps": [64]}}, "Did you mean 'steps'"),
        ({"grid": {"steps": [64, 1]}}, "less than the 32 steps"),
        ({"grid": {"seed": [1, 2]}}, "Pass seeds"),
        ({"grid": {"agent": ["ppo"]}}, "Expected an agent"),
        ({"grid": {"env": ["Acrobot-v1"]}}, "Use envs.make"),
        ({"grid": {"network": ["mlp", "cnn"]}}, "needs an observation shaped"),
        ({"configs": [{"gamma": 0.5}], "grid": {"gamma": [0.9]}}, "in both"),
        ({"seeds": 0}, "1 or more"),
        ({"seeds": [1, 1]}, "repeats a seed"),
        ({"seeds": [2**32]}, "below 2"),
    ],
)
def test_a_bad_sweep_is_refused_before_compiling(options, message, no_compiling):
    env = envs.make("CartPole-v1")
    envs.check(env)  # gymnax computes its bounds with JAX
    with no_compiling(), pytest.raises(ConfigError, match=message):
        jaxrl.sweep(SMALL, env, steps=64, **options)


def test_misfits_are_named(run, sweep):
    with pytest.raises(ConfigError, match=r"Dense_0/bias is \(8,\) in the earlier run, but \(4,\)"):
        jaxrl.train(SMALL.replace(hidden_sizes=[4]), probes.Match(), steps=64, init=run)
    with pytest.raises(ConfigError, match="must match"):
        jaxrl.evaluate(run.policy, probes.Constant())
    with pytest.raises(ConfigError, match="observations of shape"):
        run.policy({"cue": 0, "noise": np.ones(3)})
    with pytest.raises(ConfigError, match="does not fit"):
        run.policy(np.ones(3))
    with pytest.raises(ConfigError, match="use make_train"):
        jaxrl.train(SMALL, probes.Match(), steps=64, seed=KEY)
    with pytest.raises(ConfigError, match=r"\[4, 2, 7\]"):
        sweep.run(0, 0)
