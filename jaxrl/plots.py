"""Figures, with matplotlib.

A source is a `Run`, a `Sweep`, a `Search` or a stored folder. A dict names sources, and pools those
that it lists under one name as seeds. Each function returns its axes, or an array of them if there
are several panels. With `path` it saves the figure, and needs no display. With `ax` it uses yours.
"""

import itertools
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._loading import tables
from jaxrl._plots import curves as _curves
from jaxrl._plots import scores as _scores
from jaxrl._plots import sensitivity as _sensitivity
from jaxrl._plots.traces import Trace, Traces
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import PathLike, as_path

__all__ = ["aggregates", "curves", "heatmap", "profiles", "sensitivity"]


def curves(
    *sources: Any,
    metric: str | None = None,
    smooth: int = 1,
    statistic: str = "mean",
    path: PathLike | None = None,
    ax: Any = None,
) -> Any:
    """Learning curves, with a panel per env: the mean over seeds, and its 95% interval.

    With fewer than five seeds the band is their range. Of over ten configs, the best are coloured.
    `smooth` averages each seed's curve over that many points first. `statistic="iqm"` draws the
    interquartile mean, with a bootstrap interval.

    >>> ax = plots.curves(sweep, run, metric="episode_return", path="curves.pdf")
    """
    return _curves.draw(_traces(sources, metric), path, ax, smooth, statistic)


def sensitivity(
    *sources: Any, metric: str | None = None, path: PathLike | None = None, ax: Any = None
) -> Any:
    """The final score against each axis in turn. The line follows the best config at each value.

    >>> axes = plots.sensitivity(sweep, path="sensitivity.png")
    """
    return _sensitivity.by_axis(_traces(sources, metric, trials=True), path, ax)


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
    return _sensitivity.heatmap(_traces(sources, metric, trials=True), x, y, path, ax)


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


def _by_method(sources: tuple[Any, ...], metric: str | None) -> _scores.Scores:
    named = sources[0] if len(sources) == 1 and isinstance(sources[0], Mapping) else {}
    if named and not any(_is_source(each) for value in named.values() for each in _listed(value)):
        return _scores.Scores(named, metric or "score")
    return _scores.Scores.of(_traces(sources, metric))


def _is_source(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or hasattr(source, "_traces")


def _listed(sources: Any) -> tuple[Any, ...]:
    return tuple(sources) if isinstance(sources, list | tuple) else (sources,)


def _pooled(named: Mapping[str, Any], metric: str | None, trials: bool) -> Traces:
    """Under one name, runs of the same env and config are further seeds. Each counts once."""
    pools: dict[Any, list[Trace]] = {}
    for name, sources in named.items():
        metric, items = _traces(_listed(sources), metric, trials)
        for trace in items:
            pools.setdefault((str(name), trace.env, repr(trace.config)), []).append(trace)
    pooled = []
    for (name, env, _), pool in pools.items():
        if not all(np.array_equal(trace.steps, pool[0].steps) for trace in pool):
            raise ConfigError(f"The runs of {name} in {env} need the same steps to be pooled.")
        rows: dict[Any, np.ndarray] = {}
        for trace in pool:
            for seed, row in zip(trace.seeds or itertools.count(-len(rows) - 1, -1), trace.values):  # noqa: B905
                if not np.array_equal(rows.setdefault(seed, row), row, equal_nan=True):
                    raise ConfigError(
                        f"{name} has two different runs of seed {seed} in {env}, which are not "
                        "independent. Give them a name each, or train them with other seeds."
                    )
        values = np.stack(list(rows.values()))
        complete = all(trace.complete for trace in pool)
        pooled.append(pool[0]._replace(source=name, values=values, complete=complete))
    return Traces(str(metric), pooled)


def _traces(sources: tuple[Any, ...], metric: str | None, trials: bool = False) -> Traces:
    """`trials` asks a search for all that it tried, and not for its winner's test."""
    if len(sources) == 1 and isinstance(sources[0], Mapping) and sources[0]:
        return _pooled(sources[0], metric, trials)
    if not sources:
        raise ConfigError("There is nothing to plot. Pass a run, a sweep, a search or a folder.")
    found = []
    for source in sources:
        if isinstance(source, str | os.PathLike):
            found.append(tables.traces(as_path("folder", source), metric, trials))
        elif hasattr(source, "_traces"):
            found.append(source._traces(metric, trials))
        else:
            raise ConfigError(f"Expected a run, a sweep, a search or a folder, but got {source!r}.")
        metric = found[0].quantity
    # Sources of one name are told apart by their order, if they meet in a panel.
    seen = [{(trace.source, trace.env) for trace in each.items} for each in found]
    clash = len(set().union(*seen)) < sum(map(len, seen))
    items = [
        trace._replace(source=f"{trace.source} #{number}") if clash else trace
        for number, each in enumerate(found, start=1)
        for trace in each.items
    ]
    return Traces(found[0].quantity, items)
