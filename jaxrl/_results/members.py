"""One seed's curves and how far it came, in the form that memory and folders both give."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl._results.settings import Config

#: Of two copies of a seed, the one whose status is first here counts.
FINISHED, FAILED, UNFINISHED, MISSING = STATUSES = "finished", "failed", "unfinished", "missing"


class Curves(NamedTuple):
    steps: np.ndarray
    columns: Mapping[str, int]
    values: np.ndarray  # (step, column)

    @classmethod
    def of(cls, steps: np.ndarray, columns: Mapping[str, int], values: np.ndarray) -> "Curves":
        """Without the steps at which there is no value."""
        kept = ~np.isnan(values).all(axis=1)
        return cls(steps[kept], columns, values[kept])

    @classmethod
    def by_name(cls, steps: np.ndarray, curves: Mapping[str, np.ndarray]) -> "Curves":
        values = np.array(list(curves.values()), np.float32).reshape(len(curves), len(steps))
        return cls.of(steps, {name: i for i, name in enumerate(curves)}, values.T)

    def get(self, name: str) -> np.ndarray:
        if name not in self.columns:
            return np.full(len(self.steps), np.nan, np.float32)
        return self.values[:, self.columns[name]]


NO_CURVES = Curves.by_name(np.zeros(0, np.int64), {})


class Member(NamedTuple):
    status: str
    end: int = 0  # the last step of its budget, unless it has finished sooner at `stop_at`
    evaluations: Curves = NO_CURVES  # returns, or with no env the estimate of one
    logs: Curves = NO_CURVES

    def curves(self, name: str) -> Curves:
        return self.evaluations if name in self.evaluations.columns else self.logs

    def final(self, name: str) -> float:
        """NaN unless it has finished."""
        curves = self.curves(name)
        has_ended = self.status == FINISHED and len(curves.steps) and curves.steps[-1] == self.end
        return float(curves.get(name)[-1]) if has_ended else np.nan


class Part(NamedTuple):
    """What one run, sweep or folder has of one config."""

    source: str  # for messages
    config: Config
    seeds: Sequence[int]  # all that its sweep has
    members: dict[int, Member]  # by seed, without those of other shards
    place: tuple[int, int]  # the index of the config in its sweep, and the count of those
    eval_episodes: int
    metric: str | None = None  # that a search has ranked by
    name: str = ""  # that the user has given it
    is_stored: bool = False  # whether `source` is a folder
