"""How good a data set is, and how wide (Schweighofer et al., 2022, arXiv:2111.04714)."""

from typing import Any

import jax
import numpy as np

from jaxrl._data import needs, scores
from jaxrl._data.arrays import rows_per_chunk
from jaxrl._data.dataset import Dataset
from jaxrl._utils.errors import whole


def quality(
    data: Dataset, reference: Dataset | None = None, *, reference_scores: Any = None, bins: int = 10
) -> dict[str, Any]:
    """Trajectory quality "tq", state-action coverage "saco", and the count of "unique_pairs".

    Cloning needs a high TQ, and Q-learning a high SACo. TQ is the mean return, where a random
    policy's is 0 and an expert's 1, or None if those are unknown. SACo is the number of distinct
    state-action pairs, divided by that of `reference`, or else by the number of transitions.

    >>> found = jaxrl.data.quality(data, reference_scores=(-1230, -150))
    >>> abs(found["tq"]) < 0.2, 0 < found["saco"] <= 1
    (True, True)

    Args:
        reference: In the paper, all that an online agent saw while it learned.
        reference_scores: As for `normalized_score`. By default the data's own.
        bins: Into which each float's range in `reference`, or else in `data`, is cut.
    """
    needs.require_dataset(data)
    if reference is not None:
        needs.require_dataset(reference, "reference")
        needs.require_alike(data, reference, "reference")
    bins = whole("bins", bins)
    ranges = data if reference is None else reference
    pairs = _unique_pairs(data, ranges, bins)
    tq = None
    ends = data.reference_scores if reference_scores is None else reference_scores
    if ends is not None:
        tq = float(scores.normalized_score(data.episode_returns.mean(dtype=float), ends)) / 100
    most = len(data) if reference is None else _unique_pairs(reference, ranges, bins)
    return {"tq": tq, "saco": pairs / most, "unique_pairs": pairs}


def _unique_pairs(data: Dataset, ranges: Dataset, bins: int) -> int:
    """Counted by a 64-bit hash of each row, which needs no second copy of the data."""
    hashes = np.zeros(len(data), np.uint64)
    rng = np.random.default_rng(0)
    leaves = (jax.tree.leaves((each.obs, each.action)) for each in (data, ranges))
    for x, known in zip(*leaves, strict=True):
        x = x.reshape(len(x), -1)
        known = known.reshape(len(known), -1)
        factors = rng.integers(2**64, size=x.shape[1], dtype=np.uint64) | np.uint64(1)
        low, high = known.min(axis=0).astype(float), known.max(axis=0).astype(float)
        for start in range(0, len(x), rows := rows_per_chunk(x)):
            cells = x[start : start + rows]
            if np.issubdtype(x.dtype, np.floating):
                place = np.floor((cells - low) * bins / np.where(high > low, high - low, 1))
                cells = np.where(cells == high, bins - 1, place)
            hashes[start : start + rows] += cells.astype(np.int64).view(np.uint64) @ factors
    return len(np.unique(hashes))
