"""Statistics for a handful of runs (Agarwal et al., 2021, arXiv:2108.13264).

`scores` are shaped (seed, task), or (seed,) for one task. Tasks must be independent, as envs
are and like configs are not. Where their returns differ in size, `normalize` them first.
"""

import inspect
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxrl import _scores
from jaxrl._utils.errors import ConfigError, warn, whole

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

# With fewer, a 95% interval misses over twice as often as it says: see docs/intervals.md.
_FEWEST_SEEDS = 5
_FEWEST_RUNS = 10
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


def iqm(scores: Any) -> Any:
    """The interquartile mean: that of the middle half of all runs.

    >>> print(stats.iqm([0, 1, 2, 100]))
    1.5
    """
    from scipy.stats import trim_mean

    return trim_mean(_runs(scores), 0.25, axis=-1)


def mean(scores: Any) -> Any:
    """The mean of all runs.

    >>> print(stats.mean([[0, 1], [2, 5]]))
    2.0
    """
    return _runs(scores).mean(axis=-1)


def median(scores: Any) -> Any:
    """The median of the tasks' means. With one task, that is its mean.

    >>> print(stats.median([[0, 1, 9], [0, 3, 9]]))
    2.0
    """
    return np.median(np.nanmean(_scores.checked(scores)[0], axis=-2), axis=-1)


def optimality_gap(scores: Any, target: float = 1.0) -> Any:
    """How far runs fall short of `target`, on average. Passing it earns nothing.

    >>> print(stats.optimality_gap([0.5, 2.0]))
    0.25
    """
    table, tasks = _scores.checked(scores, pooled=isinstance(target, numbers.Real))
    (targets,) = _scores.per_task(table, tasks, target=target)
    return np.nanmean(np.maximum(targets - table, 0), axis=(-2, -1))


def performance_profile(scores: Any, thresholds: Any) -> np.ndarray:
    """The fraction of runs that score above each threshold.

    >>> print(stats.performance_profile([1, 2, 3, 4], thresholds=[0, 3]))
    [1.   0.25]
    """
    runs = _runs(scores)
    levels = _scores.numbers(thresholds, "thresholds").ravel()
    return np.stack([(runs > each).mean(axis=-1) for each in levels], axis=-1)


def probability_of_improvement(scores: Any, baseline: Any) -> Any:
    """The chance that a run beats one of the baseline's on a random task. A tie counts half.

    >>> print(stats.probability_of_improvement([2, 4], baseline=[1, 3]))
    0.75
    """
    from scipy.stats import rankdata

    ours, theirs, _ = _scores.paired(scores, baseline)
    present = ~np.isnan(ours)
    n, m = present.sum(axis=-2), (~np.isnan(theirs)).sum(axis=-2)
    both = np.nan_to_num(np.concatenate([ours, theirs], axis=-2), nan=np.inf)  # masked runs go last
    ranks = rankdata(both, axis=-2)[..., : ours.shape[-2], :] * present
    return ((ranks.sum(axis=-2) - n * (n + 1) / 2) / (n * m)).mean(axis=-1)  # Mann and Whitney's U


def normalize(scores: Any, low: Any, high: Any) -> np.ndarray:
    """Scores in which `low` is 0 and `high` is 1. Each is a number, or has one per task.

    >>> print(stats.normalize([[250, -200]], low=[0, -1000], high=[500, 0]))
    [[0.5 0.8]]
    """
    table, tasks = _scores.checked(scores)
    low, high = _scores.per_task(table, tasks, low=low, high=high)
    if not np.all(np.isfinite(high - low) & (high > low)):
        raise ConfigError(f"high={high} must be above low={low} in every task, and both finite.")
    scaled = (table - low) / (high - low)
    return _scores.public(scaled if np.ndim(scores) > 1 else scaled[:, 0], tasks)


_RANGES: dict[Any, tuple[float, float]] = {
    optimality_gap: (0, np.inf),
    performance_profile: (0, 1),
    probability_of_improvement: (0, 1),
}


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

    With under five seeds a task, or ten runs in all, it is widened as Student's interval is.

    >>> ours, theirs = sweep.scores()[:, 0], sweep.scores()[:, 1]
    >>> of_the_iqm = stats.interval(ours)
    >>> chance = stats.interval(ours, stats.probability_of_improvement, baseline=theirs)

    Args:
        statistic: One of this module, or your own function of (seed, task) scores.
        baseline: A second argument for it, which is resampled too.
        options: Its further keywords, such as `target` or `thresholds`.
    """
    *tables, tasks = (
        _scores.checked(scores) if baseline is None else _scores.paired(scores, baseline)
    )
    if not 0 < _scores.numbers(confidence, "confidence") < 1:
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
    try:
        random = np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ConfigError(f"seed={seed!r} must be a whole number, 0 or more.") from None
    resamples = whole("resamples", resamples)
    estimate = statistic(*(_scores.public(table, tasks) for table in tables), **options)
    for table in tables:
        _check_seeds(table)

    values = []
    chunk = max(1, _AT_ONCE // sum(table.size for table in tables))
    for start in range(0, resamples, chunk):
        drawn = [_resampled(table, min(chunk, resamples - start), random) for table in tables]
        if _is_ours(statistic):
            batches = (_scores.tagged(each, _scores.Resampled, tasks) for each in drawn)
            values.append(statistic(*batches, **options))
        else:
            each = zip(*([_scores.public(x, tasks) for x in batch] for batch in drawn), strict=True)
            values.append([statistic(*arguments, **options) for arguments in each])
    tail = (1 - confidence) / 2
    low, high = np.quantile(np.concatenate(values), [tail, 1 - tail], axis=0)
    if any(_seeds(table).min() == 1 for table in tables):  # one run says nothing of the spread
        low, high = low * np.nan, high * np.nan
    elif (factor := max(_widening(table, tail) for table in tables)) > 1:
        low, high = (estimate + factor * (end - estimate) for end in (low, high))
        low, high = np.clip([low, high], *_RANGES.get(statistic, (-np.inf, np.inf)))
    return Interval(estimate, low, high)


def _widening(table: np.ndarray, tail: float) -> float:
    """Of few runs, a bootstrap misses the factors by which Student's interval is the wider."""
    seeds = _seeds(table)
    if seeds.min() >= _FEWEST_SEEDS and seeds.sum() >= _FEWEST_RUNS:
        return 1.0
    from scipy.stats import norm, t

    freedom = (seeds - 1).sum()
    return float(t.isf(tail, freedom) / norm.isf(tail) * np.sqrt(seeds.sum() / freedom))


def _resampled(table: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """`count` tables in which each task has as many runs as before, drawn from its own."""
    seeds = _seeds(table)
    packed = np.take_along_axis(table, np.argsort(np.isnan(table), axis=0, stable=True), axis=0)
    rows = random.integers(seeds if np.ptp(seeds) else seeds[0], size=(count, *table.shape))
    return np.where(np.isnan(packed), np.nan, packed[rows, range(table.shape[1])])


def _is_ours(statistic: Any) -> bool:
    return getattr(statistic, "__module__", None) == __name__


def _seeds(table: np.ndarray) -> np.ndarray:
    """How many runs of each task are not masked."""
    return (~np.isnan(table)).sum(axis=0)


def _check_seeds(table: np.ndarray) -> None:
    if len(table) == 1 and table.shape[1] > 1:
        raise ConfigError(
            f"Scores of shape {table.shape} have one seed, which gives no interval. Are the axes "
            "swapped? They must be (seed, task)."
        )
    complete = table[~np.isnan(table).any(axis=1)]
    if min(complete.shape) > 1 and _rows_look_like_tasks(complete):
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


def _runs(scores: Any) -> np.ndarray:
    """The runs of all tasks on one axis, without those that are masked."""
    table, _ = _scores.checked(scores, pooled=True)
    runs = table.reshape(*table.shape[:-2], -1)
    return runs.compress(~np.isnan(np.atleast_2d(runs)[0]), axis=-1)  # alike in every resample
