"""Plots, summaries in notebooks, and recorded episodes."""

import base64
import dataclasses
import io
import json
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from helpers import Fixed
from PIL import Image

import jaxrl
from jaxrl import ConfigError, envs, plots, stats
from jaxrl._plots.traces import mean_and_band
from jaxrl.envs import probes


class Noisy(probes.Bandit):
    name = "<b>$^$</b>"

    def step(self, key, state, action):
        obs, state, reward, *ends = super().step(key, state, action)
        return obs, state, reward + jax.random.normal(key), *ends


@pytest.fixture(scope="module")
def sweep():
    grid = {"action": [-1, -0.5, 0, 0.5], "env.best": [3.0, 5.0, 6.0]}
    return jaxrl.sweep(Fixed(), Noisy(), steps=12, seeds=10, grid=grid)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "figure.png"


def test_curves_have_intervals_and_a_crowd_is_grey(sweep, path):
    ax = plots.curves(sweep, path=path)
    best = int(sweep.scores().mean(axis=0).argmax())
    assert ax.lines[0].get_ydata()[-1] == pytest.approx(sweep.scores()[:, best].mean())
    band = ax.collections[0].get_paths()[0].vertices
    expected = scipy.stats.ttest_1samp(sweep.scores()[:, best], 0).confidence_interval()
    assert np.unique(band[band[:, 0] == 12, 1]) == pytest.approx(expected, abs=1e-5)
    assert (len(ax.lines), len(ax.collections)) == (12, 3)
    assert "95% interval, 10 seeds" in ax.get_ylabel()
    two = plots.curves(sweep.run(0, 0), sweep.run(1, 0), metric="progress", path=path)
    assert [line.get_label() for line in two.lines] == ["env.best=3", "env.best=5"]


def test_a_band_called_95_percent_covers_that_often_at_five_seeds():
    bands = np.array([mean_and_band(x) for x in np.random.default_rng(0).normal(size=(5000, 5))])
    assert np.mean((bands[:, 1] <= 0) & (bands[:, 2] >= 0)) == pytest.approx(0.95, abs=0.007)


def test_other_bands_are_not_called_95_percent(sweep, path):
    returns = sweep.returns.copy()
    returns[:, 3:] = np.nan
    label = plots.curves(dataclasses.replace(sweep, returns=returns), path=path).get_ylabel()
    assert "mean and range, 3 seeds" in label
    scores = {"ours": np.ma.masked_equal(np.arange(11), 0)}
    assert "bootstrap percentiles" in plots.aggregates(scores, path=path)[0].get_title()
    assert "bootstrap percentiles" in plots.profiles(scores, path=path).get_ylabel()


def test_sensitivity_and_heat_maps_show_the_final_means(sweep, path):
    means = sweep.scores().mean(axis=0).reshape(4, 3)
    by_action, by_best = plots.sensitivity(sweep, path=path)
    np.testing.assert_allclose(by_action.lines[0].get_ydata().astype(float), means.max(1), 1e-4)
    assert by_best.lines[0].get_xdata().tolist() == [3, 5, 6]
    ax = plots.heatmap(sweep, x="env.best", path=path)
    np.testing.assert_allclose(ax.images[0].get_array(), means, 1e-4)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("env.best", "action")


def test_aggregates_and_profiles_show_the_statistics(sweep, path):
    scores = sweep.scores(by="action")
    iqm, _, _, gap = plots.aggregates(scores, target=0, path=path)
    _, low, high = stats.interval(scores[0.5])
    assert tuple(iqm.patches[3].get_bbox().intervalx) == pytest.approx((low, high))
    assert gap.collections[0].get_segments()[0][0, 0] == stats.optimality_gap(scores[-1], 0)
    x, y = plots.profiles(scores, path=path).lines[0].get_data()
    assert y.tolist() == stats.performance_profile(scores[-1], x).tolist()


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda sweep: plots.curves(), "nothing to plot"),
        (lambda sweep: plots.curves(sweep.returns), "Expected a run"),
        (lambda sweep: plots.curves("no such folder"), "holds no run"),
        (lambda sweep: sweep.plot(metric="progres"), "Did you mean 'progress'"),
        (lambda sweep: plots.heatmap(sweep, x="acton"), "Did you mean 'action'"),
        (lambda sweep: plots.sensitivity(sweep.best()), "needs a sweep"),
        (lambda sweep: sweep.plot("no such folder/a.png"), "in a folder that exists"),
        (lambda sweep: sweep.scores(by="agent"), "Unknown axis"),
    ],
)
def test_a_figure_that_cannot_be_drawn_is_named(sweep, draw, message):
    with pytest.raises(ConfigError, match=message):
        draw(sweep)


def test_a_lucky_survivor_wins_no_figure(sweep, path):
    returns = sweep.returns.copy()
    returns[0, 0], returns[0, 1:] = 99, np.nan
    lucky = dataclasses.replace(sweep, returns=returns)
    assert np.ma.getmask(plots.heatmap(lucky, path=path).images[0].get_array())[0, 0]
    panel, _ = plots.sensitivity(lucky, path=path)
    assert max(panel.lines[0].get_ydata()) < 1
    assert "some seeds failed" in panel.get_legend_handles_labels()[1]
    assert plots.curves(lucky, path=path).lines[0].get_ydata()[-1] < 1
    with pytest.warns(UserWarning, match="9 runs have failed, and count as the worst"):
        iqm, _ = plots.aggregates(lucky, path=path)
    assert iqm.collections[0].get_segments()[0][0, 0] == pytest.approx(np.nanmin(lucky.scores()))


def test_runs_under_one_name_are_pooled_as_seeds(sweep, path):
    named = {f"row {row}": [sweep.run(row, seed) for seed in range(5)] for row in (0, 5)}
    ax = plots.curves(named, path=path)
    assert [line.get_label() for line in ax.lines] == list(named)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), sweep.returns[5, :5].mean(axis=0), 1e-5)


def test_summaries_are_short_and_keep_names_as_text(sweep):
    data = jaxrl.data.collect("random", probes.Match(), steps=500)
    for result in sweep, sweep.best(), data:
        page = result._repr_html_()
        assert 100 < len(page) < 3000
        assert len(repr(result)) < 800
        assert "$^$</b>" not in page
    assert "&lt;b&gt;" in sweep._repr_html_()
    frame = data.to_frame()
    assert list(frame)[:5] == ["episode", "obs_cue", "obs_noise_0", "obs_noise_1", "action"]
    assert frame.groupby("episode").reward.sum().tolist() == data.episode_returns.tolist()
    assert sweep.to_frame(metrics=True).progress.tolist()[:3] == pytest.approx([0, 1 / 3, 2 / 3])


@pytest.mark.parametrize(
    "name",
    [
        "CartPole-v1",
        "Breakout-MinAtar",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in envs.names()
            if re.match("Pend|Acro|Mount|Catch|Aste|Free|Space", name)
        ),
    ],
)
def test_a_gif_shows_the_episode_that_evaluation_plays(name, tmp_path):
    env = envs.make(name, max_episode_steps=25)

    def policy(obs):
        return jnp.ones(env.action_space.shape, env.action_space.dtype)

    episode = jaxrl.render(policy, env, tmp_path / "a.gif", seed=3)
    assert episode.episode_return == pytest.approx(
        jaxrl.evaluate(policy, env, episodes=1, seed=3)[0]
    )
    with Image.open(tmp_path / "a.gif") as gif:
        assert 2 < gif.n_frames <= episode.steps + 1
    data = base64.b64decode(re.search('base64,(.*)"', episode._repr_html_())[1])
    assert data == (tmp_path / "a.gif").read_bytes()


def test_your_own_env_draws_itself(tmp_path):
    class Drawn(probes.Counter):
        def render(self, obs, state):
            return np.full((2, 2, 3), 64 * state, np.uint8)

    with Image.open(io.BytesIO(jaxrl.render(lambda obs: 0, Drawn())._content)) as gif:
        gif.seek(3)
        assert gif.convert("RGB").getpixel((0, 0)) == (192, 192, 192)
    with pytest.raises(ConfigError, match=r"render\(obs, state\)"):
        jaxrl.render(lambda obs: 0, probes.Counter())
    with pytest.raises(ConfigError, match=r"must end in \.gif"):
        jaxrl.render(lambda obs: 0, Drawn(), tmp_path / "a.avi")


@pytest.mark.full
def test_brax_gives_its_viewer(tmp_path):
    env = envs.make("brax/inverted_pendulum", backend="spring")
    episode = jaxrl.render(lambda obs: jnp.ones(1), env, tmp_path / "a.html")
    packed = re.search('var system = "(.*)"', (tmp_path / "a.html").read_text())[1]
    system = json.loads(zlib.decompress(base64.b64decode(packed)))
    assert len(system["states"]["x"]) == episode.steps + 1
    assert system["opt"]["timestep"] == pytest.approx(float(env.unwrapped.dt))
