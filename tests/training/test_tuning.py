"""Sweeps over anything, and searches."""

import json
import shutil
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, identical, same_result, stop_at

import jaxrl
from jaxrl import Box, ConfigError, field, plots
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl.agents import BC, PPO
from jaxrl.envs import probes
from jaxrl.tuning import PBT, Choice, Halving, LogUniform, Optuna, Uniform

pytestmark = pytest.mark.filterwarnings("ignore:.*was interrupted")
ENV = probes.Bandit(best=0.5, action_space=Box(-1, 1, (1,)))


class Climber(Fixed):
    """Its action moves toward `goal` at `rate`, so the best goal is 0.5."""

    goal: float = field(default=0.5, min=-1, max=1)
    rate: float = field(default=0.2, min=0, max=1)
    noise: float = 0.0
    ballast: int = field(default=1, static=True, min=1)

    def init(self, key, spec):
        return {"params": jnp.float32(-1), "ballast": jax.random.normal(key, (self.ballast,))}

    def act(self, state, memory, obs, key):
        return jnp.full((len(obs), 1), state["params"]), memory, ()

    def update(self, state, batch, key, clock):
        step = self.rate * (self.goal - state["params"]) + self.noise * jax.random.normal(key)
        metrics = {"progress": clock.progress, "goal_error": jnp.abs(self.goal + 0.5)}
        return state | {"params": state["params"] + step}, metrics


def tune(agent=None, **options):
    defaults = {"steps": 256, "space": {"goal": Uniform(-1, 1)}, "trials": 16, "num_logs": 4}
    return jaxrl.tune(agent or Climber(), ENV, **defaults | options)


@pytest.fixture
def programs(monkeypatch):
    """The size of the population of each distinct training program, and of each batch."""
    compiled, batches, original = {}, [], CompiledLoop.init

    def watch(method):
        def call(self, *args):
            compiled[str(jax.tree.structure(self.population)), str(self._shapes)] = self.size
            batches.append(int(self.population.count))
            return method(self, *args)

        return call

    monkeypatch.setattr(CompiledLoop, "init", watch(original))
    monkeypatch.setattr(CompiledLoop, "restore", watch(CompiledLoop.restore))
    return compiled, batches


def test_static_and_traced_axes_mix_with_a_program_per_static_group(programs):
    grid = {"goal": [0, 0.5, 1], "num_envs": [2, 8]}
    sweep = jaxrl.sweep(Climber(noise=0.01), ENV, steps=64, seeds=[4, 9], grid=grid)
    assert list(programs[0].values()) == programs[1] == [6, 6]
    assert sweep.steps[:2].tolist() == [
        [4, 12, 16, 24, 32, 36, 44, 48, 56, 64],
        [16, 32, 48, *[64] * 7],
    ]
    assert len(sweep.to_frame()) == 3 * 2 * (10 + 4)
    for config in sweep.configs[2:4]:
        solo = jaxrl.train(Climber(noise=0.01, **config), ENV, steps=64, seed=9)
        np.testing.assert_allclose(sweep.run(config, 9).returns, solo.returns, 1e-4)
        assert sweep.scores()[1, sweep.configs.index(config)] == sweep.run(config, 9).returns[-1]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    grid = {
        "agent": [Climber(), Fixed(action=0.25)],
        "env": [ENV, ENV.replace(best=0.0)],
        "steps": [16, 256],
    }
    out = tmp_path_factory.mktemp("comparison")
    jaxrl.sweep(grid=grid, seeds=5, out=out, callback=stop_at(100))
    return jaxrl.resume(out, grid=grid), out, grid


def test_agents_envs_and_budgets_are_axes(comparison):
    sweep, out, grid = comparison
    assert same_result(sweep, jaxrl.sweep(grid=grid, seeds=5))
    assert same_result(sweep, jaxrl.load(out, grid=grid))
    assert sweep.steps[:, -1].tolist() == [16, 256] * 4
    by_agent = sweep.scores(by="agent")
    assert by_agent["Fixed"].tolist() == [[-1 / 16] * 4] * 5
    np.testing.assert_allclose(by_agent["Climber"][0, 1::2], [0, -0.25], atol=1e-5)
    assert np.isnan(sweep.metrics["goal_error"][4:]).all()
    assert "goal_error" not in sweep.run(4, 0).metrics
    frame = sweep.to_frame()
    assert list(frame) == ["config", "agent", "env", "steps", "seed", "step", "return"]
    assert frame.iloc[-1].tolist()[:4] == [7, "Fixed", "Bandit(best=0)", 256]
    with pytest.raises(ConfigError, match="configs="):
        jaxrl.load(out)


def test_a_folder_plots_as_its_sweep_does_without_its_objects(comparison, tmp_path):
    sweep, out, _ = comparison
    drawn, stored = (plots.curves(source, path=tmp_path / "a.png") for source in (sweep, out))
    assert [panel.get_title() for panel in stored] == ["Bandit(best=0.5)", "Bandit(best=0)"]
    for ours, theirs in zip(drawn, stored, strict=True):
        assert [line.get_label() for line in ours.lines][-1] == "Fixed, steps=256"
        assert identical(*([line.get_xydata() for line in p.lines] for p in (ours, theirs)))
    with pytest.warns(UserWarning, match="budgets differ: from 16 to 256"):
        iqm, *_ = plots.aggregates(out, path=tmp_path / "a.png")
    assert len(iqm.get_yticklabels()) == 4


def test_configs_that_look_alike_stay_apart(tmp_path):
    class Following(Fixed):
        rule: Any = field(default=abs, static=True)

        def act(self, state, memory, obs, key):
            return jnp.full((len(obs), 1), self.rule(self.action)), memory, ()

    rules = [lambda x: x, lambda x: -x]
    sweep = jaxrl.sweep(Following(action=0.5), ENV, steps=4, grid={"rule": rules})
    assert sweep.run({"rule": rules[1]}, 0).returns[-1] == -1
    assert list(sweep.scores(by="rule")) == ["<lambda> #1", "<lambda> #2"]
    sweep = jaxrl.sweep(Fixed(), ENV, steps=4, configs=[{}, {"action": 0.99999}, {"action": 1}])
    names = [line.get_label() for line in sweep.plot(tmp_path / "a.png").lines]
    assert names == ["action=0", "action=0.99999", "action=1"]


def test_scores_line_up_their_tasks_and_leave_out_the_unfinished():
    configs = [{"action": a, "env.best": b} for a, b in [(0, 0.0), (0, 1.0), (1, 1.0), (1, 0.0)]]
    scores = jaxrl.sweep(Fixed(), ENV, steps=4, configs=configs).scores(by="action")
    assert (scores[0].tolist(), scores[1].tolist()) == ([[0, -1]], [[-1, 0]])
    with pytest.raises(ConfigError, match="same tasks"):
        jaxrl.sweep(Fixed(), ENV, steps=4, configs=configs[1:] + configs[1:2]).scores(by="action")
    partial = jaxrl.sweep(Climber(), ENV, grid={"steps": [16, 400]}, callback=stop_at(200))
    assert np.isnan(partial.scores()).tolist() == [[False, True]]
    assert partial.best().state.steps == 16


def test_trials_that_change_the_env_are_judged_in_the_same_one():
    search = tune(Climber(goal=0), space={"env.best": Uniform(-1, 1)})
    assert search.score.estimate == pytest.approx(-0.25, abs=1e-4)


def test_data_goes_to_the_agents_that_take_it_and_is_shared():
    data = jaxrl.data.collect("random", ENV, steps=50)
    agents = [Fixed(), *(BC(hidden_sizes=(), batch_size=4, learning_rate=x) for x in (0.1, 0.2))]
    sweep = jaxrl.sweep(None, ENV, steps=8, data=data, grid={"agent": agents})
    assert [len(group) for group in sweep._experiment.groups] == [1, 2]
    assert sweep.to_frame().agent.unique().tolist()[2] == "BC(learning_rate=0.2)"


def test_a_sweep_too_large_for_memory_trains_in_batches_with_the_same_keys(programs, tmp_path):
    agent = Climber(noise=0.1, ballast=25_000)  # 100 kB each
    options = {"steps": 32, "seeds": 13, "grid": {"env.best": [0.0, 0.5, 1.0]}, "num_logs": 2}
    split = jaxrl.sweep(agent, ENV, **options, max_memory="0.9MB")
    (size,) = programs[0].values()
    assert size <= 8
    assert sum(programs[1]) == 39
    assert split.run(2, 12).state.source is None
    whole = jaxrl.sweep(agent, ENV, **options)
    np.testing.assert_allclose(split.returns, whole.returns, 1e-5)
    for member in (0, 0), (1, 5), (2, 12):
        ours, theirs = split.run(*member).state, whole.run(*member).state
        assert identical((ours.key, ours.agent["ballast"]), (theirs.key, theirs.agent["ballast"]))

    def stop(report):
        if report.seed == 9 and report.step == 16:
            raise KeyboardInterrupt

    partial = jaxrl.sweep(agent, ENV, **options, max_memory="2.5MB", out=tmp_path, callback=stop)
    assert np.isnan(partial.returns[2]).all()
    assert partial.best().seed < 9
    with pytest.raises(ConfigError, match="had begun"):
        partial.run(2, 0)
    sizes = set(programs[0].values())
    np.testing.assert_allclose(jaxrl.resume(tmp_path, agent=agent).returns, whole.returns, 1e-5)
    assert set(programs[0].values()) == sizes
    assert len((tmp_path / "metrics.csv").read_text().splitlines()) == 1 + 39 * 8


def test_what_an_iteration_needs_counts_toward_memory(programs):
    class Hungry(jaxrl.Source):
        steps_per_iteration = 1

        def init(self, agent, agent_state, env, data, key):
            return ()

        def iterate(self, agent, agent_state, source_state, env, data, key, clock):
            return agent_state, (), {"x": jnp.sort(jax.random.normal(key, (50_000,)))[7]}

    class Eater(Fixed):
        def source(self):
            return Hungry()

    jaxrl.sweep(Eater(), ENV, steps=1, seeds=20, max_memory="2MB")
    assert max(programs[1]) <= 10


@pytest.mark.parametrize("method", ["sobol", "random", "halving", "pbt", Optuna(batch=4)])
def test_each_method_finds_the_best_and_reports_it_on_fresh_seeds(method):
    reports = []
    search = tune(Climber(noise=0.01), method=method, callback=reports.append)
    assert search.config["goal"] == pytest.approx(0.5, abs=0.12)
    assert search.agent.goal == search.config["goal"]
    assert {r.seed for r in reports if r.name.startswith("round")} == {0, 1}
    assert search.test.seeds == list(range(1000, 1010))
    assert search.score.estimate == pytest.approx(search.test.scores().mean())
    assert search.score.low < search.score.estimate < search.score.high
    assert search.test.steps[0, -1] == search.best().state.steps == 256
    assert search.to_frame().trial.nunique() == 16
    assert "fresh seeds" in repr(search)


def test_sobol_puts_one_trial_in_each_part_of_every_range():
    space = {"rate": LogUniform(1e-4, 1), "goal": Uniform(0, 1), "noise": Choice([0, 1e-9])}
    frame = tune(space=space, seeds=1).to_frame()
    assert sorted((16 * frame.goal).astype(int)) == list(range(16))
    assert sorted((4 * np.log10(frame.rate * 1e4)).astype(int)) == list(range(16))
    assert (frame.noise == 0).sum() == 8
    assert [Uniform(1, 3, integer=True)._at(x) for x in (0, 0.3, 0.4, 0.7, 1)] == [1, 1, 2, 3, 3]


def test_halving_drops_losers_and_its_winner_goes_on_as_if_left_alone(programs, tmp_path):
    agent = Climber(noise=0.01)
    search = tune(agent, method=Halving(factor=2, rounds=3))
    assert (list(programs[0].values()), programs[1]) == ([8], [8] * (4 + 2 + 1) + [8, 2])
    frame = search.to_frame()
    assert frame.groupby("step").trial.nunique().to_dict() == {64: 16, 128: 8, 256: 4}
    ax = search.plot(tmp_path / "a.png")
    assert (len(ax.collections[0].get_offsets()), len(ax.lines[0].get_xdata())) == (12, 4)
    first = frame[frame.step == 64].groupby("trial")["return"].mean()
    assert set(first.nlargest(8).index) == set(frame[frame.step == 128].trial)
    alone = jaxrl.sweep(agent.replace(**search.config), ENV, steps=256, seeds=2)
    assert search.tuning_score == pytest.approx(alone.scores().mean(), rel=1e-3)


def test_pbt_escapes_poor_rates_with_one_program_and_replays_its_schedule(programs):
    poor = {"rate": LogUniform(1e-4, 1e-3)}
    options = {"seeds": 1, "trials": 10, "steps": 400}
    search = tune(space={"rate": LogUniform(1e-4, 1)}, method=PBT(start=poor), **options)
    assert list(programs[0].values()) == [10]
    alone = tune(space=poor, **options)
    frame = search.to_frame()
    assert frame[frame["round"] == 1].rate.tolist() == alone.to_frame().rate.tolist()
    assert search.score.estimate > alone.score.estimate + 1
    assert len(search.schedule) > 1
    assert search.score.estimate == pytest.approx(search.tuning_score, rel=1e-4, abs=1e-7)
    second = frame[frame["round"] == 2]
    worst = frame[frame["round"] == 1].nsmallest(3, "return").trial
    assert set(second[second.parent != second.trial].trial) == set(worst)


def test_a_search_takes_static_fields_a_metric_and_failures():
    space = {"goal": Uniform(-1, 1), "num_envs": [2, 4], "noise": [0.0, np.inf]}
    with pytest.warns(UserWarning, match="has failed"):
        search = tune(space=space, method=Halving(rounds=2), metric="goal_error")
    assert search.config["noise"] == 0
    assert search.config["goal"] == pytest.approx(-0.5, abs=0.25)
    assert search.score.estimate == pytest.approx(abs(search.config["goal"] + 0.5), abs=1e-5)


@pytest.mark.parametrize("method", ["halving", PBT(generations=3), Optuna(batch=8)])
def test_a_search_resumes(method, tmp_path):
    agent = Climber(noise=0.01)
    whole, out = tune(agent, method=method), tmp_path / "search"

    def stop_in(stage):
        def callback(report):
            if report.name.startswith(stage):
                raise KeyboardInterrupt

        return callback

    partial = tune(agent, method=method, out=out, callback=stop_in("round-2"))
    assert not partial.finished
    assert "unfinished" in repr(jaxrl.load(out, agent=agent))
    with pytest.raises(ConfigError, match="no winner yet"):
        _ = partial.config
    for folder, options in (out, {"steps": 999}), (out / "round-1", {}):
        with pytest.raises(ConfigError, match="only as a whole"):
            jaxrl.resume(folder, agent=agent, **options)
    assert not jaxrl.resume(out, agent=agent, callback=stop_in("test")).finished
    for search in jaxrl.resume(out, agent=agent), jaxrl.load(out, agent=agent):
        assert search.to_frame().equals(whole.to_frame())
        assert search.schedule == whole.schedule
        assert same_result(search.test, whole.test)
    json.loads((out / "run.json").read_text(), parse_constant=pytest.fail)
    shutil.rmtree(out / "round-1")
    dots = [
        plots.sensitivity(x, path=tmp_path / "a.png").lines[0].get_xydata() for x in (whole, out)
    ]
    assert identical(*dots)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"space": {}}, "must be a dict"),
        (lambda: {"space": {"gaol": [0]}}, "Did you mean 'goal'"),
        (lambda: {"space": {"goal": []}}, "one value or more"),
        (lambda: {"space": {"goal": (0, 1)}}, "bounds or choices"),
        (lambda: {"space": {"goal": Uniform(0, 1.001)}}, "goal=1.001 must be in"),
        (lambda: {"space": {"rate": LogUniform(0, 1)}}, "includes zero"),
        (lambda: {"space": {"rate": Uniform(1, 0)}}, "low below high"),
        (lambda: {"space": {"ballast": Uniform(1, 4)}}, "whole number"),
        (lambda: {"space": {"steps": [8, 16]}}, "cannot be searched"),
        (lambda: {"space": {"goal": [0, 1], "num_envs": [2, 4]}, "method": "pbt"}, "of num_envs"),
        (lambda: {"method": PBT(start={"goal": Uniform(0, 2)})}, "within"),
        (lambda: {"method": "hyperband"}, "Choose from: sobol"),
        (lambda: {"seeds": 3, "test_seeds": [2, 3]}, r"\[2\] are both tuning and test"),
        (lambda: {"test_seeds": 0}, "test_seeds=0"),
        (lambda: {"trials": 0}, "trials=0"),
        (lambda: {"metric": "goal_eror"}, "Did you mean 'goal_error'"),
        (lambda: {"max_memory": "lots"}, "such as"),
        (lambda: {"max_memory": 10}, "more than max_memory"),
        (lambda: {"agent": PPO(), "steps": 2048, "space": {"network": ["mlp", "cnn"]}}, "cnn"),
    ],
)
def test_a_bad_search_is_refused_before_any_training(options, message, tmp_path, no_compiling):
    with no_compiling(), pytest.raises(ConfigError, match=message):
        tune(**options(), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_optuna_is_an_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ConfigError, match=r"jaxrl\[optuna\]"):
        tune(method="optuna")


def test_test_seeds_stay_in_range_after_the_largest_seed():
    options = {"steps": 4, "space": {"action": [0.0]}, "trials": 1, "test_seeds": 2}
    search = jaxrl.tune(Fixed(), probes.Constant(), **options, seeds=[1000, 2**32 - 1])
    assert search.test.seeds == [1001, 1002]
