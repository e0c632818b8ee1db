"""Stopping early, the best policy, earlier checkpoints, and evaluation in several envs."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, same_result, stop_at

import jaxrl
from jaxrl import ConfigError, plots, sources, stats
from jaxrl.envs import probes

KEY = jax.random.key(0)
OBS = np.zeros(1, np.float32)


class Hill(jaxrl.Env):
    """One step, which pays most for the action `top`."""

    top: float = 4.0
    observation_space = jaxrl.Box(shape=(1,))
    action_space = jaxrl.Box(shape=(1,))

    def reset(self, key):
        return jnp.zeros(1), 0

    def step(self, key, state, action):
        return jnp.zeros(1), 0, -jnp.abs(action[0] - self.top), True, False


class Walker(jaxrl.Agent):
    """Its action grows by `pace` at each iteration, which takes two steps."""

    pace: float = 1.0

    def source(self):
        return sources.Rollouts(num_envs=2, rollout_length=1)

    def init(self, key, spec):
        return {"params": jnp.zeros(1)}

    def act(self, state, memory, obs, key):
        noise = 0 if key is None else jax.random.normal(key, obs.shape)
        return jnp.broadcast_to(state["params"], obs.shape) + noise, memory, ()

    def update(self, state, batch, key, clock):
        return {"params": state["params"] + self.pace}, {"place": state["params"][0]}


OWN = {"agent": Walker(), "env": Hill()}


def test_stop_at_finishes_a_run(tmp_path):
    run = jaxrl.train(**OWN, steps=20, stop_at=-1, num_logs=2, out=tmp_path)
    assert (run.finished, run.returns.tolist(), run.state.steps) == (True, [-3, -2, -1], 6)
    assert run.log_steps.tolist() == [6]
    assert same_result(jaxrl.resume(tmp_path, **OWN), run)
    assert jaxrl.load(tmp_path, **OWN).finished
    assert jaxrl.sweep(**OWN, steps=20, stop_at=-1).scores() == -1
    assert "unfinished" not in str(plots.curves(tmp_path).get_legend_handles_labels())
    with pytest.warns(UserWarning, match="has reached stop_at=-1.0"):
        jaxrl.resume(tmp_path, **OWN, steps=40)
    assert jaxrl.resume(tmp_path, **OWN, stop_at=np.inf).steps[-1] == 40


def test_each_member_of_a_sweep_stops_once_it_has_reached_it():
    options = {"steps": 40, "num_evals": 20, "stop_at": 0, "grid": {"pace": [2.0, 0.5]}, "seeds": 2}
    sweep = jaxrl.sweep(**OWN, **options)
    assert sweep.finished
    assert sweep.steps.max(axis=1).tolist() == [4, 16]
    assert sweep.scores().tolist() == [[0, 0]] * 2
    assert [sweep.run(row, 1).best_policy(OBS) for row in range(2)] == [4, 4]


def test_seeds_that_stop_in_different_batches_all_have_a_score():
    class Seeded(Walker):
        def init(self, key, spec):
            return {"params": jax.random.randint(key, (1,), -5, 3) * 1.0}

    options = {"steps": 20, "stop_at": 0, "seeds": 4, "devices": 1}
    sweep = jaxrl.sweep(Seeded(), Hill(), **options, max_memory=200)
    assert len({sweep.run(0, seed).steps[-1] for seed in range(4)}) > 1
    assert (sweep.scores() == 0).all()
    assert [sweep.run(0, seed).best_policy(OBS) for seed in range(4)] == [4] * 4


@pytest.mark.parametrize("devices", [1, 2])
def test_the_best_policy_outlives_checkpoints_and_resumes(tmp_path, devices):
    class Shared(Walker):
        weights = ("params",)

    own = {"agent": Shared(), "env": Hill()}
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.train(**own, steps=20, out=tmp_path, keep=1, callback=stop_at(12), devices=devices)
    run = jaxrl.resume(tmp_path, **own)
    assert (run.best_policy(OBS), run.policy(OBS)) == (4, 10)
    assert jaxrl.load(tmp_path, **own).best_policy(OBS) == 4
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["20"]


def test_an_earlier_checkpoint(tmp_path):
    jaxrl.train(**OWN, steps=20, out=tmp_path, keep="all", checkpoint_every=4)
    earlier = jaxrl.load(tmp_path, step=4, **OWN)
    assert (earlier.policy(OBS), earlier.steps[-1], earlier.finished) == (2, 4, False)
    with pytest.raises(ConfigError, match=r"no checkpoint of step 5, but .* 0, 4, 8, 12, 16, 20"):
        jaxrl.load(tmp_path, step=5, **OWN)


def test_a_report_has_the_policy_of_its_step():
    seen, reports = {}, []

    def read(report):
        reports.append(report)
        if report.step in (4, 6):
            seen[report.config["pace"], report.step] = report.policy

    jaxrl.sweep(**OWN, steps=20, grid={"pace": [1.0, 2.0]}, callback=read)
    assert {key: x(OBS) for key, x in seen.items()} == {(1, 4): 2, (1, 6): 3, (2, 4): 4, (2, 6): 6}
    with pytest.raises(ConfigError, match="Read its policy within the callback"):
        _ = reports[0].policy
    assert pickle.loads(pickle.dumps(reports[0])) == reports[0]
    assert len(reports[0]) == 7
    kept = []
    jaxrl.train(**OWN, steps=20, callback=lambda report: kept.append(report.policy))
    assert [policy(OBS) for policy in kept] == list(range(1, 11))


def test_several_evaluation_envs_and_the_start(tmp_path):
    places = {"train": Hill(), "another": Hill(top=0)}
    options = {"steps": 12, "num_evals": 2, "eval_env": places, "eval_at_start": True}
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.train(**OWN, **options, out=tmp_path, callback=stop_at(8))
    run = jaxrl.resume(tmp_path, **OWN, eval_env=dict(reversed(places.items())))
    pure = jaxrl.make_train(Hill(), **options)(Walker(), KEY)
    for result in run, pure:
        assert result.steps.tolist() == [0, 6, 12]
        assert result.returns.tolist() == result.returns_by_env["train"].tolist() == [-4, -1, -2]
        assert result.returns_by_env["another"].tolist() == [0, -3, -6]
        assert result.best_policy(OBS) == 3
    assert run.to_frame()["return_another"].tolist() == [0, -3, -6]
    assert plots.curves(tmp_path, metric="return_another").lines[0].get_ydata().tolist() == [
        0,
        -3,
        -6,
    ]
    sweep = jaxrl.sweep(**OWN, **options, grid={"pace": [0.1, 0.7]})
    assert (sweep.best().agent.pace, sweep.best("return_another").agent.pace) == (0.7, 0.1)
    assert sweep.to_frame()["step"].tolist() == [0, 6, 12] * 2


def test_a_pure_function_stops_too():
    train = jaxrl.make_train(Hill(), steps=20, stop_at=0)
    result = jax.vmap(lambda pace: train(Walker(pace=pace), KEY))(jnp.array([1.0, 2.0]))
    assert result.state.steps.tolist() == [8, 4]
    assert (result.returns[:, 3:] == 0).all()


def test_sampled_evaluation():
    policy = jaxrl.Policy.of(Walker(), {"params": jnp.full(1, 4.0)}, Hill())
    assert (jaxrl.evaluate(policy, Hill()) == 0).all()
    sampled = jaxrl.evaluate(policy, Hill(), episodes=4000, greedy=False)
    assert sampled.mean() == pytest.approx(-np.sqrt(2 / np.pi), abs=0.03)


def test_curves_are_smoothed_and_take_the_iqm():
    runs = [jaxrl.train(Walker(pace=x), Hill(top=0), steps=8, seed=x) for x in (0, 1, 2, 3, 9, 50)]
    ax = plots.curves({"all": runs}, statistic="iqm")
    wanted = stats.iqm([run.returns[0] for run in runs]) * np.arange(1, 5)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), wanted)
    assert "IQM and bootstrap 95% interval, 6 seeds" in ax.get_ylabel()
    np.testing.assert_allclose(runs[1].plot(smooth=3).lines[0].get_ydata(), [-1.5, -2, -3, -3.5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_at": "high"}, "stop_at='high' must be a number"),
        ({"keep": 2}, "keep=2 needs a folder"),
        ({"keep": 0, "out": "unused"}, "keep=0 must be a whole number"),
        ({"eval_env": {}}, "envs by name"),
        ({"eval_env": {"a": Hill(), "b": "Hill"}}, "Expected a jaxrl.Env"),
    ],
)
def test_bad_options(options, message, no_compiling):
    with no_compiling(), pytest.raises(ConfigError, match=message):
        jaxrl.train(**OWN, steps=20, **options)


def test_a_resume_keeps_the_matmul_precision_unless_another_is_set(tmp_path):
    class Telling(Fixed):
        def update(self, state, batch, key, clock):
            return state, {"exact": 1.0 * (jax.config.jax_default_matmul_precision == "highest")}

    def recorded():
        starts = json.loads((tmp_path / "run.json").read_text())["starts"]
        return [start["settings"]["jax_default_matmul_precision"] for start in starts]

    with jax.default_matmul_precision("highest"):
        jaxrl.train(Telling(), probes.Constant(), steps=8, out=tmp_path)
    assert jaxrl.resume(tmp_path, steps=16, agent=Telling()).metrics["exact"][-1] == 1
    with jax.default_matmul_precision("high"), pytest.warns(UserWarning, match="'highest'.*'high'"):
        assert jaxrl.resume(tmp_path, steps=24, agent=Telling()).metrics["exact"][-1] == 0
    assert recorded() == ["highest", "highest", "high"]
    with pytest.raises(jaxrl.ConfigError, match="Did you mean 'highest'"):
        jaxrl.setup(matmul_precision="hihgest")
