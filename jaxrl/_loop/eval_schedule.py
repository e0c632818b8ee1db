"""Turns a budget of steps into iterations, and places the logs and evaluations among them."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl._core import Source
from jaxrl._utils.errors import ConfigError, warn


class Stop(NamedTuple):
    """An iteration after which the loop logs, evaluates, or both."""

    iteration: int
    log: bool
    evaluate: bool


@dataclasses.dataclass(frozen=True)
class EvalSchedule:
    steps_per_iteration: int
    horizon: int  # the iteration at which schedules end
    stops: tuple[Stop, ...]
    stop_at: float | None = None  # the return at which to end early

    @classmethod
    def make(
        cls,
        source: Source,
        budgets: Sequence[int],
        num_evals: int,
        num_logs: int,
        eval_at_start: bool = False,
        stop_at: float | None = None,
    ) -> "EvalSchedule":
        """The longest budget sets the horizon, and the last the end. All keep their stops."""
        size = source.steps_per_iteration
        ends = [_iterations(steps, size) for steps in budgets]
        if ends[-1] <= source.idle_iterations:
            warn(
                f"steps={budgets[-1]} ends within the warm-up of {source.idle_iterations * size} "
                "steps, so nothing will be learned. Use more steps, or lower warmup_steps."
            )
        evals = _evenly(num_evals, ends)
        logs = _evenly(num_logs, ends)
        evals |= {0} if eval_at_start else set()
        stops = (Stop(i, i in logs, i in evals) for i in sorted(evals | logs) if i <= ends[-1])
        return cls(size, max(ends), tuple(stops), stop_at)

    @property
    def steps(self) -> int:
        return self.stops[-1].iteration * self.steps_per_iteration

    @property
    def eval_steps(self) -> np.ndarray:
        return self._steps([stop.iteration for stop in self.stops if stop.evaluate])

    @property
    def log_steps(self) -> np.ndarray:
        return self._steps([stop.iteration for stop in self.stops if stop.log])

    def _steps(self, iterations: list[int]) -> np.ndarray:
        return np.array(iterations, np.int64) * self.steps_per_iteration


def _iterations(steps: int, size: int) -> int:
    """Rounds down, so that a budget is never overspent."""
    if size > 2**31 - 1:
        raise ConfigError(
            f"An iteration of {size:,} steps is over the limit of 2**31 - 1. Lower num_envs or "
            "rollout_length."
        )
    iterations = steps // size
    if iterations == 0:
        raise ConfigError(
            f"steps={steps} is less than the {size} steps of one iteration. "
            f"Use at least {size} steps, or lower num_envs."
        )
    if iterations >= 2**31 - 1:
        raise ConfigError(
            f"steps={steps} takes {iterations} iterations, but a run can count "
            "only to 2**31 - 2. Use fewer steps, or a larger iteration."
        )
    return iterations


def _evenly(count: int, ends: list[int]) -> set[int]:
    """Evenly over the first budget, and over what each longer one adds at that one's spacing."""
    places = set(ends)
    reached = 0
    for end in ends:
        parts = min(count, end)
        places |= {i for part in range(parts) if (i := end * (part + 1) // parts) > reached}
        reached = max(reached, end)
    return places
