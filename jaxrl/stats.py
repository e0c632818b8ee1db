"""Statistics for a handful of runs (Agarwal et al., 2021, arXiv:2108.13264).

`scores` are shaped (seed, task), or (seed,) for one task. Tasks must be independent, as envs
are and like configs are not. Where their returns differ in size, `normalize` them first.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrl._core.errors import ConfigError, warn, whole

__all__ = [
    "Interval",
    "interval",
    "iqm",
    "mean",
    "median",
    "normalize",
    "optimality_gap",
    "performance_profile",
    "probability_of_improvement",
]

# With fewer, a 95% interval misses over twice as often as it says: see docs/statistics.md.
_FEWEST_SEEDS, _FEWEST_RUNS = 5, 10
_AT_ONCE = 2**22  # resampled scores in memory


class Interval(NamedTuple):
    """A statistic and its confidence interval. For a profile, each is an array.

    >>> estimate, low, high = stats.interval(np.arange(10), stats.mean)
    """

    estimate: Any
    low: Any
    high: Any

    def __repr__(self) -> str:
        if np.ndim(self.estimate):
            return f"Interval(at {np.size(self.estimate)} points)"
        return f"{self.estimate:.4g} [{self.low:.4g}, {self.high:.4g}]"


class _Resampled(np.ndarray):
    """Checked scores with a leading axis of resamples, which the statistics here take at once."""


def iqm(scores: Any) -> Any:
    """The interquartile mean: that of the middle half of all runs.

    >>> print(stats.iqm([0, 1, 2, 100]))
    1.5
    """
    from scipy.stats import trim_mean

    return trim_mean(_runs(_checked(scores)), 0.25, axis=-1)


def mean(scores: Any) -> Any:
    """The mean of all runs.

    >>> print(stats.mean([[0, 1], [2, 5]]))
    2.0
    """
    return _runs(_checked(scores)).mean(axis=-1)


def median(scores: Any) -> Any:
    """The median of the tasks' means. With one task, that is its mean.

    >>> print(stats.median([[0, 1, 9], [0, 3, 9]]))
    2.0
    """
    return np.median(_checked(scores).mean(axis=-2), axis=-1)


def optimality_gap(scores: Any, target: float = 1.0) -> Any:
    """How far runs fall short of `target`, on average. Passing it earns nothing.

    >>> print(stats.optimality_gap([0.5, 2.0]))
    0.25
    """
    return np.maximum(target - _runs(_checked(scores)), 0).mean(axis=-1)


def performance_profile(scores: Any, thresholds: Any) -> np.ndarray:
    """The share of runs that score above each threshold.

    >>> print(stats.performance_profile([1, 2, 3, 4], thresholds=[0, 3]))
    [1.   0.25]
    """
    runs = _runs(_checked(scores))
    return np.stack([(runs > each).mean(axis=-1) for each in np.ravel(thresholds)], axis=-1)


def probability_of_improvement(scores: Any, baseline: Any) -> Any:
    """The chance that a run beats one of the baseline's on a random task. A tie counts half.

    >>> print(stats.probability_of_improvement([2, 4], baseline=[1, 3]))
    0.75
    """
    from scipy.stats import rankdata

    ours, theirs = _pair(scores, baseline)
    n, m = ours.shape[-2], theirs.shape[-2]
    ranks = rankdata(np.concatenate([ours, theirs], axis=-2), axis=-2)[..., :n, :]
    return ((ranks.sum(axis=-2) - n * (n + 1) / 2) / (n * m)).mean(axis=-1)  # Mann and Whitney's U


def normalize(scores: Any, low: Any, high: Any) -> np.ndarray:
    """Scores in which `low` is 0 and `high` is 1. Each is a number, or has one per task.

    >>> print(stats.normalize([[250, -200]], low=[0, -1000], high=[500, 0]))
    [[0.5 0.8]]
    """
    table = _checked(scores)
    low, high = np.asarray(low, float), np.asarray(high, float)
    for name, bound in ("low", low), ("high", high):
        if bound.shape not in ((), table.shape[1:]):
            raise _misfit(f"{name} has shape {bound.shape}", table, bound.shape == table.shape[:1])
    if not np.all(np.isfinite(high - low) & (high > low)):
        raise ConfigError(f"high={high} must be above low={low} in every task, and both finite.")
    return ((table - low) / (high - low)).reshape(np.shape(scores))


def interval(
    scores: Any,
    statistic: Callable[..., Any] = iqm,
    *,
    baseline: Any = None,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
    **options: Any,
) -> Interval:
    """A percentile bootstrap interval, in which each task's seeds are resampled apart.

    >>> ours, theirs = sweep.scores()[:, 0], sweep.scores()[:, 1]
    >>> of_the_iqm = stats.interval(ours)
    >>> chance = stats.interval(ours, stats.probability_of_improvement, baseline=theirs)

    Args:
        statistic: One of this module, or your own function of (seed, task) scores.
        baseline: A second argument for it, which is resampled too.
        options: Its further keywords, such as `target` or `thresholds`.
    """
    tables = [_checked(scores)] if baseline is None else list(_pair(scores, baseline))
    if not 0 < confidence < 1:
        raise ConfigError(f"confidence={confidence} must be between 0 and 1, such as 0.95.")
    if not callable(statistic):
        raise ConfigError(f"statistic={statistic!r} must be a function, such as stats.iqm.")
    if _is_ours(statistic):
        try:
            inspect.signature(statistic).bind(*tables, **options)
        except TypeError as error:
            raise ConfigError(f"{statistic.__name__} does not fit its keywords: {error}.") from None
    if baseline is not None and statistic is optimality_gap:
        raise ConfigError("optimality_gap takes target=, and no baseline.")
    for table in tables:
        _check_seeds(table)
    return _bootstrap(tables, statistic, confidence, whole("resamples", resamples), seed, **options)


def _bootstrap(
    tables: list[np.ndarray],
    statistic: Callable[..., Any],
    confidence: float,
    resamples: int,
    seed: int,
    **options: Any,
) -> Interval:
    random, values = np.random.default_rng(seed), []
    chunk = max(1, _AT_ONCE // sum(table.size for table in tables))
    for start in range(0, resamples, chunk):
        count = min(chunk, resamples - start)
        drawn = [
            t[random.integers(len(t), size=(count, *t.shape)), range(t.shape[1])] for t in tables
        ]
        if _is_ours(statistic):
            values.append(statistic(*(each.view(_Resampled) for each in drawn), **options))
        else:
            values.append([statistic(*each, **options) for each in zip(*drawn, strict=True)])
    tail = (1 - confidence) / 2
    low, high = np.quantile(np.concatenate(values), [tail, 1 - tail], axis=0)
    if any(len(table) == 1 for table in tables):  # one run says nothing of the spread
        low, high = low * np.nan, high * np.nan
    return Interval(statistic(*tables, **options), low, high)


def _is_ours(statistic: Any) -> bool:
    return getattr(statistic, "__module__", None) == __name__


def _checked(scores: Any, name: str = "scores") -> np.ndarray:
    if isinstance(scores, _Resampled):
        return np.asarray(scores)
    if str(getattr(getattr(scores, "columns", None), "name", "")).lower() in ("seed", "run"):
        raise ConfigError(f"{name} has seeds as its columns, but they must be the rows. Pass .T.")
    try:
        table = np.asarray(scores, float)
    except (TypeError, ValueError):
        table = np.zeros(0)
    if table.ndim not in (1, 2) or table.size == 0:
        seen = (
            f"has shape {table.shape}" if table.size else f"is {type(scores).__name__}, with none"
        )
        raise ConfigError(f"{name} must be numbers shaped (seed, task) or (seed,), but {seen}.")
    table = table.reshape(len(table), -1)
    if len(bad := np.argwhere(~np.isfinite(table))):
        raise ConfigError(
            f"{name} has {table[tuple(bad[0])]} at seed {bad[0][0]}, task {bad[0][1]}. Give a run "
            "that failed the task's worst score: to leave it out would flatter the rest."
        )
    return table


def _pair(scores: Any, baseline: Any) -> tuple[np.ndarray, np.ndarray]:
    ours, theirs = _checked(scores), _checked(baseline, "baseline")
    if ours.shape[-1] != theirs.shape[-1]:
        swapped = len(ours) in theirs.shape or len(theirs) in ours.shape
        raise _misfit(f"baseline has shape {theirs.shape}", ours, swapped)
    return ours, theirs


def _misfit(other: str, table: np.ndarray, swapped: bool) -> ConfigError:
    return ConfigError(
        f"{other}, but scores of shape {table.shape} have {table.shape[1]} tasks."
        + " Are the axes swapped? They must be (seed, task)." * swapped
    )


def _check_seeds(table: np.ndarray) -> None:
    seeds, tasks = table.shape
    if seeds == 1 and tasks > 1:
        raise ConfigError(
            f"Scores of shape {table.shape} have one seed, which gives no interval. Are the axes "
            "swapped? They must be (seed, task)."
        )
    if seeds < _FEWEST_SEEDS or table.size < _FEWEST_RUNS:
        warn(
            f"Too few seeds: with {seeds}, the interval is narrower than it should be. Use at "
            f"least {max(_FEWEST_SEEDS, -(-_FEWEST_RUNS // tasks))}."
        )
    if min(seeds, tasks) > 1 and _rows_look_like_tasks(table):
        warn(
            f"The rows of these {table.shape} scores differ far more than their columns, as tasks "
            "do and seeds do not. Are the axes swapped? They must be (seed, task). If the columns "
            "are like configs that share seeds, they are no independent tasks: take one at a time."
        )


def _rows_look_like_tasks(table: np.ndarray) -> bool:
    """Seeds are interchangeable, so an analysis of variance should find no effect of the row."""
    from scipy.stats import f as fisher

    seeds, tasks = table.shape
    between, within = tasks * table.mean(axis=1).var(ddof=1), table.var(axis=1, ddof=1).mean()
    return bool(between > max(50, fisher.isf(1e-6, seeds - 1, seeds * (tasks - 1))) * within > 0)


def _runs(table: np.ndarray) -> np.ndarray:
    return table.reshape(*table.shape[:-2], -1)
