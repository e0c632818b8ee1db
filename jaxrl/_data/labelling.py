"""Rewards for data that has none, from how closely it follows a demonstration."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl._core import Box, is_space
from jaxrl._core.spaces import like
from jaxrl._core.spec import encode
from jaxrl._data import needs, rows
from jaxrl._data.arrays import copy_rows
from jaxrl._data.dataset import Dataset
from jaxrl._utils.errors import ConfigError, unknown

_EPSILON = 0.01  # Sinkhorn's
_ITERATIONS = 100  # Sinkhorn's
_LARGEST_PLAN = 10**8  # entries


def label_rewards(data: Dataset, expert: Dataset, method: str = "seabo") -> Dataset:
    """A copy of `data` whose rewards say how like `expert` it is. Its own rewards are not read.

    >>> expert = jaxrl.data.collect(lambda obs: -obs[2:], pendulum, steps=200)
    >>> labelled = jaxrl.data.label_rewards(data, expert, method="otr")

    Args:
        expert: One demonstration or more, with the observations and actions of `data`.
        method: "seabo" (Lyu et al., 2024) gives exp(-0.5 distance / action size), by the distance
            from `(obs, action, next_obs)` to the expert's nearest. "otr" (Luo et al., 2023) aligns
            each episode's observations with the expert's by optimal transport. It reads no actions,
            and needs whole episodes.
    """
    needs.require_dataset(data)
    needs.require_dataset(expert, "expert")
    if method not in ("seabo", "otr"):
        raise unknown("method", method, ("seabo", "otr"))
    needs.require_alike(data, expert, "expert", actions=method == "seabo")
    reward = (_seabo if method == "seabo" else _otr)(data, expert)
    note = f"Rewards are labels by {method.upper()}, from {len(expert):,} steps of an expert."
    kept = [each for each in data.notes if each != rows.NO_REWARDS]
    return dataclasses.replace(
        data,
        reward=copy_rows(reward, np.float32),
        episode_returns=copy_rows(np.add.reduceat(reward, needs.starts(data)), np.float32),
        reference_scores=None,
        _origin=data._origin.replace(notes=(*kept, note), loaded_with=None),
    )


def _seabo(data: Dataset, expert: Dataset) -> np.ndarray:
    from scipy.spatial import KDTree

    def points(each: Dataset) -> np.ndarray:
        now, then = (_vectors(data.observation_space, x) for x in (each.obs, each.next_obs))
        return np.hstack([now, _vectors(data.action_space, each.action), then])

    distance = KDTree(points(expert)).query(points(data), workers=-1)[0]
    return np.exp(-0.5 * distance / data.action[0].size)


def _otr(data: Dataset, expert: Dataset) -> np.ndarray:
    def episodes(each: Dataset, name: str) -> list[np.ndarray]:
        needs.require_episodes(each, f"OTR needs whole episodes in {name}")
        obs = _vectors(data.observation_space, each.obs)
        obs /= np.maximum(np.linalg.norm(obs, axis=1, keepdims=True), 1e-12)
        return np.split(obs, needs.starts(each)[1:])

    unlabelled = episodes(data, "data")
    demos = episodes(expert, "expert")
    if (longest := max(map(len, unlabelled))) * max(map(len, demos)) > _LARGEST_PLAN:
        raise ConfigError(
            f"Episodes of {longest:,} and {max(map(len, demos)):,} steps are too long for OTR to "
            "align. Load them with max_episode_steps=, or use method='seabo'."
        )
    # Of several demonstrations, an episode is scored by the one that gives it the highest return.
    return np.concatenate([max((_aligned(x, y) for y in demos), key=np.sum) for x in unlabelled])


def _aligned(episode: np.ndarray, expert: np.ndarray) -> np.ndarray:
    """The rewards of one episode. Both have rows of length 1, so that a product is a cosine."""
    cost = 1 - episode @ expert.T
    kernel = np.exp(-cost / _EPSILON)
    share = np.ones(len(episode))
    for _ in range(_ITERATIONS):
        demand = len(episode) / len(expert) / (share @ kernel)
        share = 1 / (kernel @ demand)
    # Each step sends a mass of 1, so a cost does not depend on the episode's length.
    moved = share * ((kernel * cost) @ demand)
    return 5 * np.exp(-5 * moved / episode.shape[1])


def _vectors(spaces: Any, values: Any) -> np.ndarray:
    """A row of float64 for each step, in which choices are one-hot."""
    pairs = zip(
        jax.tree.leaves(spaces, is_space), jax.tree.leaves(like(spaces, values)), strict=True
    )
    columns = [np.asarray(x if isinstance(space, Box) else encode(space, x)) for space, x in pairs]
    return np.hstack([x.reshape(len(x), -1) for x in columns], dtype=np.float64)
