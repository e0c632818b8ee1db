"""Lays the curves of a sweep's members side by side, though some are shorter or missing."""

from collections.abc import Sequence

import numpy as np

from jaxrl._utils.errors import ConfigError, warn
from jaxrl._utils.leaves import Arrays


def table(
    members: list[tuple[np.ndarray, Arrays]], seeds: int, ended: list[bool]
) -> tuple[np.ndarray, Arrays]:
    """Each member's steps and curves, as (config, point) steps and (config, seed, point) values.

    A config with fewer points than the others repeats its last, so that index -1 is always final.
    So does a member that has `ended` sooner than the other seeds.
    """
    furthest = [
        max((steps for steps, _ in members[i : i + seeds]), key=lambda x: x.max(initial=-1))
        for i in range(0, len(members), seeds)
    ]
    steps = np.zeros((len(furthest), max(map(len, furthest))), np.int64)
    for row, config_steps in zip(steps, furthest, strict=True):
        row[:] = config_steps.max(initial=0)
        row[: len(config_steps)] = config_steps
    shape = len(steps), seeds, steps.shape[1]
    names = {name: None for _, curves in members for name in curves}
    values = {name: np.full(shape, np.nan, np.float32) for name in names}
    for number, (taken, curves) in enumerate(members):
        config, seed = divmod(number, seeds)
        points = np.minimum(steps[config], taken[-1]) if ended[number] else steps[config]
        reached = np.isin(points, taken)
        for name, curve in curves.items():
            values[name][config, seed, reached] = curve[taken.searchsorted(points[reached])]
    return steps, values


def length(steps: np.ndarray, values: np.ndarray) -> int:
    """Of a row of the `table`, without its repeats. Step 0 counts if it has values."""
    return int(np.count_nonzero(np.diff(steps, prepend=-np.isfinite(values).any().astype(int))))


def ranked(scores: np.ma.MaskedArray, ties: np.ndarray | None = None) -> np.ndarray:
    """Rows of (config, seed), best first: by how many seeds have a value, then by their mean."""
    keys = [-np.ma.filled(scores.mean(axis=1), -np.inf), -scores.count(axis=1)]
    return np.lexsort(keys if ties is None else [-ties, *keys])


def competing(ended: np.ndarray) -> np.ndarray:
    """Shaped (config, 1). A config of which a seed has ended is not compared with one half-way."""
    return np.asarray(ended.any(axis=1, keepdims=True) | ~ended.any())


def best(finals: np.ndarray, failed: np.ndarray, ended: np.ndarray) -> tuple[int, int]:
    """The index of the best config, and of its median seed. All are shaped (config, seed)."""
    valid = np.ma.masked_array(finals, failed | ~competing(ended) | ~np.isfinite(finals))
    row = int(ranked(valid)[0])
    return row, median(valid[row])


def warn_of_shard(shard: Sequence[int] | None) -> None:
    """Where the best of a shard might be taken for that of its sweep."""
    if shard and shard[1] > 1:
        warn(
            f"This is the best of shard {shard[0]}/{shard[1]} only. `jaxrl table` or jaxrl.results "
            "compares all the shards."
        )


def median(scores: np.ma.MaskedArray) -> int:
    """The index of the median of those that are not masked: the lower of two."""
    if scores.count() == 0:
        raise ConfigError("Every member has failed or has no finite value, so none is best.")
    return int(scores.argsort(kind="stable")[(scores.count() - 1) // 2])
