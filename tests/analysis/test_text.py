"""A user's names stay text in HTML, in CSV, in figures and in paths."""

import csv
import html
import shlex

import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from helpers import Fixed, identical

import jaxrl
from jaxrl import ConfigError, plots
from jaxrl.data import Dataset, load
from jaxrl.envs import probes

TAG = "<img src=x>&amp;"
NAMES = ["=1+1", "+1", "-x", "@a", "\t=2", "'quoted", 'a,"b"\nc', "../../up", "/root", "$^$", TAG]


class Wordy(Fixed):
    label: str = jaxrl.field(default="", static=True)

    def update(self, state, batch, key, clock):
        return state, {name: jnp.float32(i) for i, name in enumerate(NAMES)}


class Named(probes.Constant):
    name = f"../{TAG}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("text") / "_my run; $(x)"


@pytest.fixture(scope="module")
def sweep(folder):
    return jaxrl.sweep(Wordy(), Named(), steps=8, grid={"label": [TAG]}, out=folder)


def test_names_are_escaped_in_html(sweep, tmp_path):
    search = jaxrl.tune(Wordy(), Named(), steps=8, space={"label": [TAG]}, trials=1, seeds=1)
    walk({"x": np.eye(3)}).save(tmp_path / TAG)
    for result in sweep, sweep.best(), search, walk({TAG: np.eye(3)}), load(tmp_path / TAG):
        assert html.escape(TAG) in result._repr_html_()
        assert "<img" not in result._repr_html_()


def test_no_cell_of_the_csv_is_a_formula_and_names_come_back(sweep, folder, tmp_path):
    with (folder / "metrics.csv").open(newline="") as file:
        header = next(csv.reader(file))
    assert {name.removeprefix("'") for name in header} > set(NAMES)
    assert not [name for name in header if name.lstrip().startswith(tuple("=+-@"))]
    for value in 0, 5, 6, 9:
        ax = plots.curves(folder, metric=NAMES[value], path=tmp_path / "figure.png")
        assert ax.lines[0].get_ydata()[-1] == value


def test_names_make_no_paths(sweep, folder):
    assert list(folder.parent.iterdir()) == [folder]
    assert [path.name for path in folder.glob("tensorboard/*/*")] == ["seed-0"]
    assert identical(jaxrl.load(folder, agent=Wordy(), env=Named()).metrics, sweep.metrics)
    with pytest.raises(ConfigError) as refusal:
        jaxrl.train(Wordy(), Named(), steps=8, out=folder)
    assert shlex.split(str(refusal.value).split("`")[1]) == ["jaxrl", "resume", str(folder)]


def test_a_legend_shows_any_name(sweep, tmp_path):
    ax = plots.curves({"_mine": sweep, "$^$": sweep}, path=tmp_path / "figure.png")
    texts = [text.get_text() for text in ax.get_legend().get_texts()]
    assert len(texts) == 2
    assert "_mine" in texts[0]


def test_a_metric_cannot_pass_for_the_evaluation():
    class Boastful(Fixed):
        def update(self, state, batch, key, clock):
            return state, {"return": 1.0}

    with pytest.raises(ConfigError, match="cannot be named 'return'"):
        jaxrl.train(Boastful(), Named(), steps=8)


def test_a_metric_does_not_replace_a_frames_own_column():
    class Stepping(Fixed):
        def update(self, state, batch, key, clock):
            return state, {"step": -1.0}

    for train in jaxrl.train, jaxrl.sweep:
        frame = train(Stepping(), Named(), steps=4).to_frame(metrics=True)
        assert (frame.step.tolist(), frame.mean_step.tolist()) == ([4], [-1])


def walk(obs):
    return Dataset.from_arrays(obs, np.zeros(3, int), np.ones(3), terminated=np.arange(3) == 2)


def test_the_keys_of_an_observation_are_kept_or_refused(tmp_path):
    keys = [*NAMES, "", ".", "a_b", "a/b", "_index_0"]
    data = walk({key: np.full((3, 1), i) for i, key in enumerate(keys)})
    data.save(tmp_path / "data.h5")
    assert {key: x[0, 0] for key, x in load(tmp_path / "data.h5").obs.items()} == {
        key: i for i, key in enumerate(keys)
    }
    assert sorted(data.to_frame().filter(regex="^obs").iloc[0]) == list(range(len(keys)))
    for key in "a/b", "", ".", "_index_0":
        with pytest.raises(ConfigError, match="Minari cannot store"):
            walk({"x": {key: np.eye(3)}}).save(tmp_path / "walk-v0", format="minari")
    assert [path.name for path in tmp_path.iterdir()] == ["data.h5"]


def test_a_tables_column_names_are_only_names(tmp_path):
    table = pandas.DataFrame(
        {TAG: [1.0, 2, 3], "=x": [0, 1, 0], "../r": 1.0, "terminal": [0, 0, 1]}
    )
    table.to_csv(tmp_path / "log.csv", index=False)
    data = load(tmp_path / "log.csv", columns={"obs": [TAG], "action": "=x", "reward": "../r"})
    assert (data.obs.ravel().tolist(), data.episode_returns.tolist()) == ([1, 2, 3], [3])
    assert "<img" not in data._repr_html_()


def test_keys_that_are_no_text_cannot_be_collected():
    class Numbered(probes.Constant):
        observation_space = {2: jaxrl.Box(shape=(1,))}  # noqa: RUF012

        def reset(self, key):
            return {2: jnp.ones(1)}, 0

        def step(self, key, state, action):
            return {2: jnp.ones(1)}, 0, 1.0, True, False

    with pytest.raises(ConfigError, match="keys are text"):
        jaxrl.data.collect("random", Numbered(), steps=4)
