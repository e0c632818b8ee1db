"""Figures, with matplotlib.

A source is a `Run`, a `Sweep`, a `Search`, a `Results`, a folder or a glob. Sources are merged by
config, as `jaxrl.results` does. A dict names them, and pools those that it lists under one name as
seeds. Each function returns its axes, or an array of them if there are several panels. With `path`
it saves the figure, and needs no display. With `ax` it uses yours.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxrl._plots import curves as _curves
from jaxrl._plots import fronts as _fronts
from jaxrl._plots import scores as _scores
from jaxrl._plots import sensitivity as _sensitivity
from jaxrl._plots.traces import Traces
from jaxrl._results import figures
from jaxrl._results.sources import is_source
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import PathLike

__all__ = ["aggregates", "curves", "front", "heatmap", "profiles", "sensitivity"]


def curves(
    *sources: Any,
    metric: str | Sequence[str] | None = None,
    smooth: int = 1,
    statistic: str = "mean",
    path: PathLike | None = None,
    ax: Any = None,
) -> Any:
    """Learning curves, with a panel per env: the mean over seeds, and its 95% interval.

    With fewer than five seeds the band is their range. Of over ten configs, the best are coloured.
    `smooth` averages each seed's curve over that many points first. `statistic="iqm"` draws the
    interquartile mean, with a bootstrap interval. A list of metrics gives each its own panels.

    >>> ax = plots.curves(sweep, run, metric="episode_return", path="curves.pdf")
    >>> axes = plots.curves(sweep, metric=["return", "entropy"], path="curves.pdf")
    """
    each = figures.traces(sources, _curves.listed(metric))
    return _curves.draw_all(each, path, ax, smooth, statistic)


def sensitivity(
    *sources: Any, metric: str | None = None, path: PathLike | None = None, ax: Any = None
) -> Any:
    """The final score against each axis in turn. The line follows the best config at each value.

    >>> axes = plots.sensitivity(sweep, path="sensitivity.png")
    """
    return _sensitivity.by_axis(_finals(sources, metric, trials=True), path, ax)


def heatmap(
    *sources: Any,
    x: str | None = None,
    y: str | None = None,
    metric: str | None = None,
    path: PathLike | None = None,
    ax: Any = None,
) -> Any:
    """The mean final score over two axes, by default the first two.

    >>> ax = plots.heatmap(sweep, x="learning_rate", y="gamma", path="heatmap.png")
    """
    return _sensitivity.heatmap(_finals(sources, metric, trials=True), x, y, path, ax)


def aggregates(
    *sources: Any,
    metric: str | None = None,
    target: float | None = None,
    path: PathLike | None = None,
    ax: Any = None,
) -> Any:
    """Each method's IQM, mean and median with their intervals, and its gap to a `target`.

    The source may also be a dict of (seed, task) scores by method. Otherwise each env is a task,
    and if there are several, each is scaled from its worst run to its best.

    >>> ours, theirs = np.random.default_rng(0).uniform(size=(2, 10, 3))
    >>> axes = plots.aggregates({"ours": ours, "theirs": theirs}, target=1, path="scores.png")
    """
    return _scores.aggregates(_by_method(sources, metric), target, path, ax)


def profiles(
    *sources: Any, metric: str | None = None, path: PathLike | None = None, ax: Any = None
) -> Any:
    """The fraction of each method's runs that pass each score. Sources are as for `aggregates`.

    >>> ax = plots.profiles(sweep, path="profiles.png")
    """
    return _scores.profiles(_by_method(sources, metric), path, ax)


def front(
    fronts: Any,
    *,
    labels: Sequence[str] | None = None,
    path: PathLike | None = None,
    ax: Any = None,
) -> Any:
    """A Pareto front, or a dict of them by name, with a panel for each pair of objectives.

    A front is from `jaxrl.pareto_front`, or is an array shaped (point, objective).

    >>> ax = plots.front([[1, -1], [8, -3]], labels=["treasure", "time"], path="front.png")
    """
    return _fronts.draw(fronts if isinstance(fronts, Mapping) else {"": fronts}, labels, path, ax)


def _by_method(sources: tuple[Any, ...], metric: str | None) -> _scores.Scores:
    named = sources[0] if len(sources) == 1 and isinstance(sources[0], Mapping) else {}
    if named and not any(is_source(each) for value in named.values() for each in _listed(value)):
        return _scores.Scores(named, metric or "score")
    return _scores.Scores.of(_finals(sources, metric))


def _listed(sources: Any) -> tuple[Any, ...]:
    return tuple(sources) if isinstance(sources, list | tuple) else (sources,)


def _finals(sources: tuple[Any, ...], metric: str | None, trials: bool = False) -> Traces:
    if not (metric is None or isinstance(metric, str)):
        raise ConfigError(f"metric={metric!r} must be one name. Only curves take several.")
    return figures.traces(sources, [metric], finals=True, trials=trials)[0]
