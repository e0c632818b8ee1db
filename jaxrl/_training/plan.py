"""Turns a budget of steps into iterations, and places the logs and evaluations among them."""

import dataclasses
import warnings
from typing import Any, NamedTuple

import numpy as np

from jaxrl._core.agent import Source
from jaxrl._core.errors import ConfigError, whole


class Stop(NamedTuple):
    """An iteration after which the loop logs, evaluates, or both."""

    iteration: int
    log: bool
    evaluate: bool


@dataclasses.dataclass(frozen=True)
class Plan:
    steps_per_iteration: int
    iterations: int
    stops: tuple[Stop, ...]

    @classmethod
    def make(cls, source: Source, steps: Any, num_evals: Any, num_logs: Any) -> "Plan":
        """Rounds down, so that a budget is never overspent."""
        size = source.steps_per_iteration
        iterations = whole("steps", steps) // size
        if iterations == 0:
            raise ConfigError(
                f"steps={steps} is less than the {size} steps of one iteration. "
                f"Use at least {size} steps, or lower num_envs."
            )
        if iterations >= 2**31:
            raise ConfigError(
                f"steps={steps} takes {iterations} iterations, but a run can count "
                "only to 2**31 - 1. Use fewer steps, or a larger iteration."
            )
        if iterations <= source.idle_iterations:
            warnings.warn(
                f"steps={steps} ends within the warm-up of {source.idle_iterations * size} steps, "
                "so nothing will be learned. Use more steps, or lower warmup_steps.",
                stacklevel=3,
            )
        evals = _spread(whole("num_evals", num_evals), iterations)
        logs = _spread(whole("num_logs", num_logs), iterations)
        return cls(
            size, iterations, tuple(Stop(i, i in logs, i in evals) for i in sorted(evals | logs))
        )

    @property
    def steps(self) -> int:
        return self.iterations * self.steps_per_iteration

    @property
    def eval_steps(self) -> np.ndarray:
        return self._steps([stop.iteration for stop in self.stops if stop.evaluate])

    @property
    def log_steps(self) -> np.ndarray:
        return self._steps([stop.iteration for stop in self.stops if stop.log])

    def _steps(self, iterations: list[int]) -> np.ndarray:
        return np.array(iterations, np.int64) * self.steps_per_iteration


def _spread(count: int, iterations: int) -> set[int]:
    count = min(count, iterations)
    return {iterations * (i + 1) // count for i in range(count)}
