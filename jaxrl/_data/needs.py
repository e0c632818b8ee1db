"""What a method may need of a data set, checked before any work."""

from typing import Any

import jax
import numpy as np

from jaxrl._data import rows
from jaxrl._data.arrays import rows_differ
from jaxrl._data.dataset import Dataset
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError

_SAMPLE = 4096  # rows, so that the check costs little for each config of a sweep


def require_dataset(data: Any, name: str = "data") -> None:
    if not isinstance(data, Dataset):
        raise ConfigError(
            f"{name} must be a Dataset, from jaxrl.data.load or Dataset.from_arrays, but got "
            f"{type(data).__name__}."
        )


def lacks_rewards(data: Dataset) -> bool:
    return rows.NO_REWARDS in data.notes


def require_alike(data: Dataset, other: Dataset, name: str, actions: bool = True) -> None:
    """The same entries, of the same shapes."""

    def shapes(each: Dataset) -> dict[str, Any]:
        columns = {"obs": each.obs} | ({"action": each.action} if actions else {})
        return {entry: x.shape[1:] for entry, x in leaves.named(columns).items()}

    if shapes(data) != shapes(other):
        raise ConfigError(f"{name} has {shapes(other)}, but the data has {shapes(data)}.")


def require_episodes(data: Dataset, need: str) -> None:
    """Raise a `ConfigError` that begins with `need`, if the rows are shuffled or stand alone."""
    sample = np.random.default_rng(0).integers(len(data), size=_SAMPLE)
    sample = sample[~np.asarray(data.terminated)[sample] & (sample < len(data) - 1)]
    inside = sample[~np.asarray(data._last)[sample]]
    pairs = zip(jax.tree.leaves(data.obs), jax.tree.leaves(data.next_obs), strict=True)
    jumps = [rows_differ(np.asarray(x[inside + 1]), np.asarray(y[inside])) for x, y in pairs]
    broken = np.any(jumps, axis=0).sum()
    if broken > 0.02 * len(inside) or len(inside) < 0.4 * len(sample):
        raise ConfigError(
            f"{need}, but {1 - (len(inside) - broken) / len(sample):.0%} of the data's transitions "
            "are not followed by the next step of their episode. Keep the rows in the order in "
            "which they happened, and mark the episodes' ends."
        )


def starts(data: Dataset) -> np.ndarray:
    """Each episode's first row."""
    return np.flatnonzero(np.roll(data._last, 1))
