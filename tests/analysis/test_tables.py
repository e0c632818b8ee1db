"""Results merged by config, from memory and from folders, and their tables."""

import dataclasses
import json
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import scipy.stats
from helpers import Fixed, stop_at
from markdown_it import MarkdownIt
from stored_files import STORED

import jaxrl
from jaxrl import ConfigError, envs, plots, stats
from jaxrl._cli import main
from jaxrl._describe.description import describe
from jaxrl._loading import objects
from jaxrl._results import settings
from jaxrl._training import checkpointing, experiment
from jaxrl._training import sweep as sweeps
from jaxrl._training.grid import expand
from jaxrl._training.run import curve
from jaxrl.envs import probes

BRIEF = {"steps": 16, "num_evals": 2, "num_logs": 4, "eval_episodes": 4}
GRID = {"action": [0.3, -0.5], "env.best": [5.0, 3.0]}
EARLIER = {"type": "Fixed", "own": True, "static": {}, "traced": {"action": 1}}


class Noisy(probes.Bandit):
    def step(self, key, state, action):
        obs, state, reward, *ends = super().step(key, state, action)
        return obs, state, reward + jax.random.normal(key), *ends


class Fragile(Fixed):
    """Its state stops being finite in the seeds that draw under `risk`."""

    risk: float = 0.0

    def init(self, key, spec):
        return jnp.full(spec.action.shape, jax.random.uniform(key))

    def update(self, state, batch, key, clock):
        state = jnp.where((state < self.risk) & (clock.progress > 0.3), jnp.nan, state)
        return state, {"loss": state.sum(), "progress": clock.progress}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "sweep"


@pytest.fixture(scope="module")
def sweep(folder):
    return jaxrl.sweep(Fixed(), Noisy(), grid=GRID, seeds=3, out=folder, **BRIEF)


def copy(source, target, rows=None, checkpoints=False, **changes):
    """With these keys of run.json, and what `rows` makes of metrics.csv."""
    ignored = ["tensorboard"] + ["checkpoints"] * (not checkpoints)
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(*ignored))
    record = json.loads((target / "run.json").read_text()) | changes
    (target / "run.json").write_text(json.dumps(record))
    if rows is not None:
        table = rows(pandas.read_csv(target / "metrics.csv"))
        table.to_csv(target / "metrics.csv", index=False)
    return target


def shard(folder, index, count, seeds=3):
    options = {"grid": GRID, "seeds": seeds, "shard": (index, count), "out": folder}
    return jaxrl.sweep(Fixed(), Noisy(), **options, **BRIEF)


def cells(results, **options):
    """As a reader of the Markdown sees them, by row and column."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse
    rows = []
    for token in tokens(results.table(**options)):
        if token.type == "table_close":
            break
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text"}
            rows[-1].append("".join(child.content for child in token.children))
    return {row[0]: dict(zip(rows[0][1:], row[1:], strict=True)) for row in rows[1:]}


def numbers(cell):
    return [float(x) for x in re.findall(r"-?\d+\.\d+", cell)]


def test_a_table_has_configs_in_rows_envs_in_columns_and_intervals(sweep):
    results = jaxrl.results(sweep)
    table = cells(results, digits=4)
    assert list(table) == ["Fixed, action=-0.5", "Fixed, action=0.3"]
    assert list(table["Fixed, action=0.3"]) == ["Noisy(best=3)", "Noisy(best=5)"]
    finals = sweep.scores()[:, 0]
    interval = scipy.stats.ttest_1samp(finals, 0).confidence_interval()
    cell = table["Fixed, action=0.3"]["Noisy(best=5)"]
    assert numbers(cell) == pytest.approx([finals.mean(), *interval], abs=1e-4)
    cell = cells(results, statistic="iqm", digits=4)["Fixed, action=0.3"]["Noisy(best=5)"]
    assert numbers(cell) == pytest.approx(stats.interval(finals), abs=1e-4)
    assert (
        numbers(cells(results, metric="progress")["Fixed, action=0.3"]["Noisy(best=5)"])[0] == 0.75
    )
    assert "after 16 steps: mean and Student's 95% interval over 3 seeds" in results.table()
    assert "4 configs; runs: 12 finished" in repr(results)


def test_a_folder_gives_what_its_sweep_does(sweep, folder, no_compiling):
    with no_compiling():
        ours, stored = jaxrl.results(sweep), jaxrl.results(folder.parent)
    for kind in "markdown", "latex":
        assert ours.table(kind) == stored.table(kind) == jaxrl.results(stored, sweep).table(kind)
    for metrics in False, True:
        assert ours.to_frame(metrics).equals(stored.to_frame(metrics))
        wanted = sweep.to_frame(metrics)
        assert (stored.to_frame(metrics)[list(wanted)] == wanted).all(axis=None)
    assert stored.scores().tolist() == sweep.scores().tolist()
    for by in GRID:
        ours, theirs = ({n: x.tolist() for n, x in s.scores(by).items()} for s in (stored, sweep))
        assert ours == theirs


def test_shards_merge_in_a_process_that_has_none_of_the_classes(sweep, tmp_path, python):
    for index in range(4):
        shard(tmp_path / "shards" / f"part-{3 - index}", index, 4)
    printed = python("-m", "jaxrl", "table", "shards/part-*", "--format", "latex")
    assert printed.stdout == jaxrl.results(sweep).table("latex") + "\n"
    drawn = (plots.curves(x, path=tmp_path / "a.png") for x in (tmp_path / "shards", sweep))
    ours, theirs = ([(x.get_label(), x.get_ydata().tolist()) for x in ax.lines] for ax in drawn)
    assert ours == theirs


@pytest.mark.parametrize(
    ("seeds", "held"), [(3, [0, 1, 2, 3]), (2, [0, 1, 2])], ids=["whole", "grown"]
)
def test_the_members_of_absent_shards_are_missing(sweep, tmp_path, seeds, held):
    shard(tmp_path / "part", 0, 3, seeds)
    part = jaxrl.resume(tmp_path / "part", agent=Fixed(), env=Noisy(), seeds=3)
    results = jaxrl.results(tmp_path)
    assert results.table() == jaxrl.results(part).table()
    assert "shard 0/3" in repr(part)
    assert len(repr(part).splitlines()) == 1 + len({number // 3 for number in held})
    assert not re.search("nan|without", repr(part))
    with pytest.warns(UserWarning, match="best of shard 0/3 only"):
        part.best()
    wanted = np.where(np.isin(np.arange(12), held).reshape(4, 3).T, sweep.scores(), np.nan)
    np.testing.assert_array_equal(results.scores(), wanted)
    cell = cells(results)["Fixed, action=0.3"]["Noisy(best=3)"]
    assert cell.endswith("(1 of 3 seeds: 2 missing)" if 3 in held else "3 missing")
    assert cells(results)["Fixed, action=-0.5"]["Noisy(best=3)"] == "3 missing"
    assert (results.to_frame().status == "missing").sum() == 12 - len(held)
    with pytest.raises(ConfigError, match="have not finished"):
        plots.aggregates(results, path=tmp_path / "a.png")


def test_a_solo_run_is_a_further_seed_however_it_is_spelled(sweep, folder, tmp_path):
    agent = Fixed(action=np.float32(0.3))
    options = {"steps": 17, "num_evals": 4, "eval_episodes": 4, "eval_env": Noisy(best=3)}
    run = jaxrl.train(agent, Noisy(best=3), seed=7, out=tmp_path / "solo", **options)
    configs = [{"agent": Fixed(action=0.3), "env": Noisy(best=3.0), "steps": 16}]
    other = jaxrl.sweep(configs=configs, seeds=[8], eval_episodes=4)
    results = jaxrl.results(run, [sweep, other], sweep.run(1, 0))
    assert results.table() == jaxrl.results(other, tmp_path, folder).table()
    scores = results.scores()
    assert scores.count(axis=0).tolist() == [3, 5, 3, 3]
    assert scores[:, 1].tolist() == [*sweep.scores()[:, 1], run.returns[-1], other.scores().item()]
    assert stats.mean(scores) == pytest.approx(scores.mean())
    assert cells(results)["Fixed, action=0.3"]["Noisy(best=3)"].endswith("(5 seeds)")
    # Only the steps at which all were evaluated.
    assert results.plot(tmp_path / "a.png").lines[1].get_xdata().tolist() == [8, 16]


def described(agent, env, grid=None, **changes):
    """The configs of an experiment, which is not trained."""

    options = dict(BRIEF, steps=4096, seeds=[0], eval_env=None, data=None) | changes
    configs = grid and expand(grid, None)
    given = experiment.Experiment(agent=agent, env=env, configs=configs, **options)
    record = checkpointing.record_of(given, None, jax.devices(), None) | {"version": 3}
    return [config.settings for config in settings.configs(json.loads(json.dumps(record)))]


def test_axes_reach_into_extensions_wrappers_and_functions():
    def rate(step):
        return 1e-3 / (1 + step)

    def pole(length, gravity):
        env = envs.randomize(envs.make("CartPole-v1", length=length), gravity=gravity)
        return envs.frame_stack(env, 2)

    novelty = jaxrl.extensions.Novelty
    agent = jaxrl.agents.PPO(extensions=(novelty(),))
    grid = {
        "extensions.0.scale": [2],
        "learning_rate": [rate],
        "hidden_sizes": [[8, 8]],
        "env.length": [1],
        "env.gravity": [9.0],
    }
    alone = agent.replace(extensions=(novelty(scale=2.0),), learning_rate=rate, hidden_sizes=(8, 8))
    wanted = described(alone, pole(1.0, (9.0, 9.0)))
    assert described(agent, pole(0.5, (5.0, 10.0)), grid) == wanted
    assert described(alone.replace(learning_rate=lambda step: 1e-3), pole(1.0, (9, 9))) != wanted


@pytest.mark.parametrize(
    "changes",
    [
        {"steps": 32, "ends": [32] * 4},
        {"steps": 8, "later_steps": [16]},
        {"stop_at": 100.0},
        {"replicas": 2},
        {"init": "sha256:1"},
        {"init": True},
        {"begun_in": 2},
        {"data": {"fingerprint": "sha256:1"}},
        {"eval_env": {"env": "Other-v0", "traced": {}, "static": {}}},
        {"env": {"env": "Other-v0", "traced": {"best": 1.0}, "static": {}}},
        {"starts": [{"settings": {"jax_enable_x64": True}}]},
        {"starts": [{"replaced": {"agent": EARLIER}}]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_runs_that_learn_something_else_are_not_pooled(sweep, folder, tmp_path, changes):
    def rows(table):
        return table.assign(seed=table.seed + 3)

    results = jaxrl.results(folder, copy(folder, tmp_path / "b", rows, seeds=[3, 4, 5], **changes))
    assert results.scores().shape == (3, 8)
    assert sum(cell != "-" for row in cells(results).values() for cell in row.values()) == 8
    assert "variant" not in results.table()


def test_an_agent_that_is_tuned_for_each_env_has_one_row(sweep):
    results = jaxrl.results(sweep.run(0, 0), sweep.run(3, 0))
    assert list(cells(results)) == ["Fixed"]
    assert "These settings differ between the columns: action." in results.table()


def test_namesakes_are_told_apart_by_their_code_and_their_init(tmp_path):
    def make(sign):
        class Mine(Fixed):
            steps: float = 1.0  # a field may have any name
            weights = ("params",)

            def init(self, key, spec):
                return {"params": jax.random.uniform(key, spec.action.shape)}

            def act(self, state, memory, obs, key):
                return jnp.full((len(obs), 1), sign * 0.5), memory, ()

        return Mine()

    first, again, other = (
        jaxrl.train(make(sign), Noisy(), seed=seed, **BRIEF) for seed, sign in enumerate([1, 1, -1])
    )
    results = jaxrl.results(first, again, other)
    assert list(cells(results)) == ["Mine #1", "Mine #2"]
    assert sorted(results.scores().count(axis=0)) == [1, 2]
    assert results.table() == jaxrl.results(other, again, first).table()
    longer = dataclasses.replace(again, agent=again.agent.replace(steps=2))
    assert list(cells(jaxrl.results(first, longer)))[1] == "Mine, agent.steps=2"
    tuned = [jaxrl.train(x.agent, Noisy(), seed=x.seed, init=x, **BRIEF) for x in (first, again)]
    assert jaxrl.results(tuned).scores().shape == (1, 2)
    for seed, sign in (5, 1), (6, -1):
        jaxrl.train(make(sign), Noisy(), seed=seed, init=first, out=tmp_path / f"{seed}", **BRIEF)
    loaded = jaxrl.load(tmp_path / "5", agent=make(1), env=Noisy())
    assert sorted(jaxrl.results(tmp_path, loaded, tuned[0]).scores().count(axis=0)) == [1, 2]
    assert list(cells(jaxrl.results({"ours": tuned, "before": first}))) == ["ours", "before"]


def test_a_seed_counts_once_and_a_disagreement_is_told(sweep, folder, tmp_path):
    half = copy(folder, tmp_path / "half", lambda table: table[table.step <= 8])
    assert cells(jaxrl.results(half))["Fixed, action=0.3"]["Noisy(best=3)"] == "3 unfinished"
    assert jaxrl.results(half, folder, sweep, half).table() == jaxrl.results(sweep).table()
    other = copy(folder, tmp_path / "other", lambda x: x.assign(**{"return": x["return"] + x.seed}))
    with pytest.warns(UserWarning, match="Two copies of seed 1, 2 disagree"):
        first, second = jaxrl.results(folder, other), jaxrl.results(other, folder)
    assert first.table() == second.table()
    assert "disagree" in first.table()
    assert first.scores().shape == (3, 4)
    # As after an edit of the code, which a figure is to show.
    assert len(plots.curves(folder, other, path=tmp_path / "a.png").lines) == 8


def test_failed_and_unfinished_members_are_shown_and_enter_no_mean(tmp_path):
    options = {"grid": {"risk": [0.0, 0.5, 1.0]}, "seeds": 4, "out": tmp_path, **BRIEF}
    given = {"agent": Fragile(), "env": Noisy()}
    with pytest.warns(UserWarning, match="has failed|interrupted"):
        half = jaxrl.sweep(**given, **options, callback=stop_at(12))
    lost = half.failed[1].sum()
    assert 0 < lost < 4
    stored = jaxrl.results(tmp_path)
    assert stored.table() == jaxrl.results(half).table()
    wanted = ["4 unfinished", f"{lost} failed, {4 - lost} unfinished", "4 failed"]
    assert [row["Noisy"] for row in cells(stored).values()] == wanted
    assert np.isnan(stored.scores()).all()
    whole = jaxrl.resume(tmp_path, **given)
    table = jaxrl.results(whole).table(digits=4)
    assert table == jaxrl.results(tmp_path).table(digits=4)
    shutil.rmtree(tmp_path / "checkpoints")
    assert table == jaxrl.results(tmp_path).table(digits=4)
    cell = cells(jaxrl.results(tmp_path), digits=4)["Fragile, risk=0.5"]["Noisy"]
    assert cell.endswith(f"({4 - lost} of 4 seeds: {lost} failed)")
    assert numbers(cell)[0] == pytest.approx(np.nanmean(whole.scores()[:, 1]), abs=1e-4)
    # What a member had before it failed is not its final value.
    with pytest.warns(UserWarning, match=f"{4 + lost} runs have failed"):
        plots.aggregates(tmp_path, metric="progress", path=tmp_path / "a.png")


def test_a_member_ends_at_stop_at_but_not_at_an_interruption(tmp_path):
    options = {"steps": 32, "num_evals": 4, "num_logs": 2, "eval_episodes": 4, "stop_at": -1.0}
    sweep = jaxrl.sweep(Fixed(), Noisy(), grid=GRID, seeds=3, out=tmp_path / "a", **options)
    ours, stored = jaxrl.results(sweep), jaxrl.results(tmp_path / "a")
    assert {8, 32} <= set(stored.to_frame().groupby(["config", "seed"]).step.max())
    for metric in None, "progress":
        assert stored.scores(metric=metric).tolist() == sweep.scores(metric=metric).tolist()
        assert stored.table(metric=metric) == ours.table(metric=metric)
    assert stored.to_frame(metrics=True).equals(ours.to_frame(metrics=True))
    options |= {"num_logs": 8, "out": tmp_path / "b", "callback": stop_at(4)}
    with pytest.warns(UserWarning, match="interrupted"):
        run = jaxrl.train(Fixed(action=0.5), Noisy(), **options)
    assert run.returns[-1] > -1
    assert "runs: 1 unfinished" in repr(jaxrl.results(tmp_path / "b", run))


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("run.json", '{"format": "jaxrl.run", "ver'),
        ("run.json", '{"format": "jaxrl.run", "version": 3, "kind": "sweep"}'),
        ("run.json", None),
        ("metrics.csv", ""),
        ("metrics.csv", "a,b\n1,2\n"),
        ("metrics.csv", "config,seed,step,return\n0,0,16,high\n"),
        ("metrics.csv", "config,seed,step,return,progress\n0,0,16,-1"),
        ("metrics.csv", "config,seed,step,return\n0,77,16,-1\n"),
        ("metrics.csv", None),
    ],
)
def test_a_damaged_folder_is_named_and_hides_no_other(sweep, folder, tmp_path, file, text):
    broken = copy(folder, tmp_path / "broken", checkpoints=True)
    (broken / file).unlink() if text is None else (broken / file).write_text(text)
    with pytest.warns(UserWarning, match="broken is left out"):
        results = jaxrl.results(tmp_path, folder)
    assert results.scores().tolist() == sweep.scores().tolist()
    assert "broken is left out" in results.table()
    with pytest.raises(ConfigError, match="broken is left out"):
        jaxrl.results(broken)


def test_what_a_shell_lists_beside_the_runs_hides_none(sweep, folder, tmp_path, capsys):
    log = tmp_path / "slurm-1.out"
    log.touch()
    assert main(["table", str(folder), str(log)]) == 0
    assert capsys.readouterr().out == jaxrl.results(sweep).table() + "\n"
    with pytest.warns(UserWarning, match="holds no run"):
        assert jaxrl.results(tmp_path, folder).scores().shape == (3, 4)
    with pytest.raises(ConfigError, match=r"slurm-1\.out holds no run"):
        jaxrl.results(log)


def test_an_estimate_is_the_score_with_no_env_and_is_never_a_return(sweep, folder, tmp_path):
    def rows(table):
        estimate = table["return"].where(table.step == 16)
        return table.assign(**{"return": np.nan, "estimated_return": estimate})

    offline = {"env": None, "env_names": None, "data": {"fingerprint": "sha256:1"}}
    offline["configs"] = {"list": [{"dict": {"action": x}} for x in range(4)]}
    stored = jaxrl.results(copy(folder, tmp_path / "new", rows, **offline))
    assert stored.scores().tolist() == sweep.scores().tolist()
    assert list(cells(stored)["Fixed, action=0"]) == ["Estimated return"]
    assert stored.to_frame().estimated_return.tolist() == sweep.scores().T.ravel().tolist()
    both = jaxrl.results(stored, sweep)
    assert "does not compare with returns" in both.table()
    assert cells(both)["Fixed, action=0"]["Noisy(best=3)"] == "-"
    with pytest.raises(ConfigError, match="does not compare"):
        both.scores()
    old = copy(tmp_path / "new", tmp_path / "old", lambda x: x.drop(columns="estimated_return"))
    assert cells(jaxrl.results(old))["Fixed, action=0"].popitem()[1] == "no estimate"
    with pytest.raises(ConfigError, match="stored no estimated_return"):
        jaxrl.results(old).scores()


@pytest.mark.full
def test_a_sweep_with_no_env_estimates_unless_it_has_stored_estimates(tmp_path):
    data = jaxrl.data.collect("random", probes.Bandit(), steps=200)
    agent = jaxrl.agents.BC(hidden_sizes=(4,), batch_size=8)
    sweep = jaxrl.sweep(agent, data=data, steps=8, num_evals=1, num_logs=2, out=tmp_path)
    estimate = jaxrl.estimate_return(sweep.run(0, 0).policy, data)
    assert jaxrl.results(sweep).scores().item() == pytest.approx(estimate)
    loaded = jaxrl.load(tmp_path)
    assert jaxrl.results(tmp_path).table() == jaxrl.results(sweep, loaded).table()
    unsaved = jaxrl.sweep(agent, data=data, steps=8, num_evals=1, num_logs=2)
    assert jaxrl.results(unsaved).table() == jaxrl.results(tmp_path).table()
    metrics = {n: x for n, x in loaded.metrics.items() if n != "estimated_return"}
    assert "no estimate" in jaxrl.results(dataclasses.replace(loaded, metrics=metrics)).table()
    metrics["estimated_return"] = np.float32([[[np.nan, 7]]])
    stored = dataclasses.replace(loaded, metrics=metrics)
    assert stored.best("estimated_return").seed == 0
    assert jaxrl.results(stored).scores().tolist() == [[7]]
    run = dataclasses.replace(loaded.run(0, 0), metrics={n: x[0, 0] for n, x in metrics.items()})
    assert jaxrl.results(run).scores().tolist() == [[7]]


def test_members_with_no_stored_estimate_get_one(sweep, monkeypatch):
    stored = np.full((4, 3, 1), 1, np.float32)
    stored[2] = np.nan
    some = dataclasses.replace(sweep, metrics={"estimated_return": stored})
    with pytest.raises(ConfigError, match="3 of the runs have stored none"):
        some.best("estimated_return")
    data = jaxrl.data.collect("random", probes.Bandit(), steps=8)
    monkeypatch.setitem(vars(sweep._experiment), "data", data)
    monkeypatch.setattr(sweeps, "estimate_returns", lambda policies, _: (2 for _ in policies))
    assert some._best("estimated_return")[0] == 2
    assert some._estimates.sum() == 9 + 3 * 2


def test_a_caption_has_the_steps_trained_and_a_column_one_precision(folder, tmp_path):
    def rows(table):
        return table.assign(**{"return": table["return"] / 10 ** (table.config // 2)})

    results = jaxrl.results(copy(folder, tmp_path / "a", rows, steps=17))
    assert "after 16 steps" in results.table()
    column = " ".join(row["Noisy(best=3)"] for row in cells(results).values())
    assert len({len(x) for x in re.findall(r"\.(\d+)", column)}) == 1


def test_a_note_names_a_folder_for_each_numbered_label(folder, tmp_path):
    for name in "12":
        copy(folder, tmp_path / f"from-{name}", init=f"sha256:{name}")
    results = jaxrl.results(tmp_path)
    note = repr(results).splitlines()[-1]
    assert re.fullmatch(r"By folder: init=#1 is in from-\d; init=#2 is in from-\d\.", note)
    (tmp_path / "from-2" / "metrics.csv").write_text("config,seed,step,return\n")
    number = re.search(r"#(\d) is in from-2", note)[1]
    row = cells(jaxrl.results(tmp_path))[f"Fixed, action=0.3, init=#{number}"]
    assert row["Noisy(best=3)"] == "3 unfinished"


@pytest.mark.parametrize("name", ["sweep-1", "sweep-2"])
def test_a_field_that_was_added_since_counts_as_its_default(name, tmp_path):
    agent = json.loads((STORED / name / "run.json").read_text())["agent"]
    today = describe(objects.build(agent))
    assert today != agent
    both = jaxrl.results(STORED / name, copy(STORED / name, tmp_path / "a", agent=today))
    assert both.table() == jaxrl.results(STORED / name).table()


def test_a_panel_has_the_runs_that_log_its_metric_and_a_figure_one_legend(tmp_path):
    configs = [{"agent": Fixed()}, {"agent": Fragile()}]
    sweep = jaxrl.sweep(env=Noisy(), configs=configs, out=tmp_path / "a", **BRIEF)
    for source in sweep, jaxrl.results(tmp_path):
        panels = source.plot(tmp_path / "a.png", metric=["loss", "progress", "return"])
        assert [line.get_label() for line in panels[0].lines] == ["Fragile"]
        assert panels[0].lines[0].get_color() == panels[1].lines[1].get_color()
        assert [panel.get_legend() is not None for panel in panels] == [False, True, False]
    assert curve(sweep, None, has_returns=False)[0] != "loss"  # which only one logs
    offline = copy(tmp_path / "a", tmp_path / "b", env=None, env_names=None)
    assert plots.curves(offline, path=tmp_path / "a.png").get_ylabel() != "Loss"


def test_a_search_gives_its_winners_test(tmp_path):
    space = {"action": [0.0, 0.5]}
    options = {"trials": 2, "seeds": 1, "test_seeds": 3, "out": tmp_path / "search", **BRIEF}
    search = jaxrl.tune(Fixed(), Noisy(), space=space, **options)
    for source in search, tmp_path, f"{tmp_path}/**":
        assert jaxrl.results(source).scores().tolist() == search.test.scores().tolist()
    assert jaxrl.results(tmp_path / "search" / "round-1").scores().shape == (1, 2)
    assert len(search.plot(tmp_path / "a.png", metric=["return", "progress"])) == 2
    copy(tmp_path / "search", tmp_path / "begun", finished=False)
    with pytest.warns(UserWarning, match="begun is a search whose winner has not been tested"):
        jaxrl.results(tmp_path)


def test_every_stored_format_opens():
    results = jaxrl.results(STORED)
    assert "left out" not in results.table()
    assert {1, 2, 3} <= set(results.to_frame().begun_in)
    for name in "sweep-1", "sweep-2", "run-1":
        frame = pandas.read_csv(STORED / name / "metrics.csv")
        found = jaxrl.results(STORED / name).to_frame()
        assert found["return"].tolist() == frame["return"].astype(np.float32).tolist()


NAMES = ["a_b", "_a_", "50%", "a&amp;b", "a|b", r"a\|b", "#$x$", "{~~x~~^}", "*a*", "[a](b)"]
NAMES += ["<b>", "`a`", "a\nb", "a--b\\"]


def test_names_stay_text(sweep):
    results = jaxrl.results({name: sweep.run(0, 0) for name in NAMES})
    assert list(cells(results)) == [name.replace("\n", " ") for name in NAMES]
    assert "<b><" not in results._repr_html_()
    lines = results.table("latex").splitlines()[4 : 4 + len(NAMES)]
    assert [line.split(" & ")[0].strip() for line in lines] == [
        r"a\_b",
        r"\_a\_",
        r"50\%",
        r"a\&amp;b",
        r"a\textbar{}b",
        r"a\textbackslash{}\textbar{}b",
        r"\#\$x\$",
        r"\{\textasciitilde{}\textasciitilde{}x\textasciitilde{}\textasciitilde{}"
        r"\textasciicircum{}\}",
        "{*}a{*}",
        "{[}a](b)",
        r"\textless{}b\textgreater{}",
        r"\textasciigrave{}a\textasciigrave{}",
        "a b",
        r"a-{}-b\textbackslash{}",
    ]
    assert re.fullmatch(r".* & \$-?[\d.]+\$ *\\\\", lines[0])


def test_several_metrics_get_a_panel_each(sweep, folder, tmp_path):
    metrics = ["progress", "return"]
    for source in sweep, sweep.run(0, 0), jaxrl.results(folder):
        panels = source.plot(tmp_path / "a.svg", metric=metrics)
        assert [panel.get_ylabel().split()[0] for panel in panels] == ["Progress", "Return"]
        assert panels[0].lines[0].get_ydata().tolist() == [0, 0.25, 0.5, 0.75]
    out = ["--out", str(tmp_path / "b.svg")]
    for words in [folder, "--metric", *metrics], ["--metric", *metrics, folder, folder]:
        assert main(["plot", *map(str, words), *out]) == 0
        assert all(name.title() in (tmp_path / "b.svg").read_text() for name in metrics)
    assert main(["plot", "--metric", "progress", str(folder), *out]) == 0
    assert "Return" not in (tmp_path / "b.svg").read_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda sweep: jaxrl.results(), "nothing to plot or merge"),
        (lambda sweep: jaxrl.results(sweep, "no/such/folder"), "holds no run"),
        (lambda sweep: jaxrl.results("no/such/*"), "holds no run"),
        (lambda sweep: jaxrl.results([sweep, 3]), "Expected a run"),
        (lambda sweep: jaxrl.results(sweep).table("tex"), "Did you mean 'latex'"),
        (lambda sweep: jaxrl.results(sweep).table(metric="progres"), "Did you mean 'progress'"),
        (lambda sweep: jaxrl.results(sweep).table(statistic="mode"), "Unknown statistic"),
        (lambda sweep: jaxrl.results(sweep).table(digits=-1), "digits=-1"),
        (lambda sweep: jaxrl.results(sweep).scores(by="gamma"), "Unknown axis"),
        (lambda sweep: sweep.plot(metric=[]), "a list of one name or more"),
        (lambda sweep: plots.heatmap(sweep, metric=["return"]), "Only curves take several"),
    ],
)
def test_bad_input_is_named(sweep, call, message):
    with pytest.raises(ConfigError, match=message):
        call(sweep)
