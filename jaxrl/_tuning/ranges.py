"""The values that a search may try.

A trial is a point: a number for each range, which for a `Choice` is an index. So it is plain JSON.
"""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl._training.grid import Config, listed
from jaxrl._utils.containers import tupled
from jaxrl._utils.errors import ConfigError

Point = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Numbers from `low` to `high`, evenly.

    >>> space = {"gamma": tuning.Uniform(0.9, 1), "epochs": tuning.Uniform(1, 8, integer=True)}
    """

    low: float
    high: float
    integer: bool = False

    def __post_init__(self) -> None:
        for name in "low", "high":
            bound = getattr(self, name)
            if not isinstance(bound, numbers.Real) or not math.isfinite(bound):
                raise ConfigError(f"{self} needs finite numbers as its bounds.")
            if self.integer and bound != int(float(bound)):
                raise ConfigError(f"{self} needs whole numbers as its bounds.")
            object.__setattr__(self, name, float(bound))
        if self.low >= self.high:
            raise ConfigError(f"{self} needs low below high.")

    def _at(self, share: float) -> float:
        """The value that has this fraction of the range below it."""
        low, high = map(self._to_scale, (self.low, self.high + self.integer))
        value = self._from_scale(low + share * (high - low))
        return self._within(math.floor(value) if self.integer else value)

    def _nudged(self, value: float, random: np.random.Generator) -> float:
        low, high = map(self._to_scale, (self.low, self.high))
        step = random.choice([-1, 1]) * random.uniform(0.05, 0.25) * (high - low)
        moved = self._from_scale(self._to_scale(value) + step)
        return self._within(
            (math.ceil if step > 0 else math.floor)(moved) if self.integer else moved
        )

    def _within(self, value: float) -> float:
        return float(min(max(value, self.low), self.high))

    def _to_scale(self, value: float) -> float:
        return value

    def _from_scale(self, value: float) -> float:
        return value

    def _value(self, number: float) -> Any:
        return int(number) if self.integer else number

    def _extremes(self) -> list[float]:
        return [self.low, self.high]


@dataclasses.dataclass(frozen=True)
class LogUniform(Uniform):
    """Positive numbers, evenly in their logarithm.

    >>> space = {"learning_rate": tuning.LogUniform(1e-5, 1e-2)}
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low <= 0:
            raise ConfigError(
                f"{self} includes zero, which has no logarithm. Raise low above 0, or use Uniform."
            )

    def _to_scale(self, value: float) -> float:
        return math.log(value)

    def _from_scale(self, value: float) -> float:
        return math.exp(value)


@dataclasses.dataclass(frozen=True)
class Choice:
    """One of these values. In a space, a plain list means the same.

    >>> space = {"activation": tuning.Choice(["tanh", "relu"])}
    """

    values: Sequence[Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", tupled(tuple(listed("Choice's values", self.values))))

    def _at(self, share: float) -> float:
        return min(int(share * len(self.values)), len(self.values) - 1)

    def _nudged(self, value: float, random: np.random.Generator) -> float:
        return value

    def _value(self, number: float) -> Any:
        return self.values[int(number)]

    def _extremes(self) -> list[float]:
        return list(range(len(self.values)))


Ranges = dict[str, Uniform | Choice]


def checked(space: Any, name: str = "space") -> Ranges:
    if not isinstance(space, Mapping) or not space:
        raise ConfigError(
            f"{name}={space!r} must be a dict such as {{'learning_rate': LogUniform(1e-4, 1e-2)}}."
        )
    ranges: Ranges = {}
    for axis, given in space.items():
        if isinstance(given, tuple):
            raise ConfigError(
                f"{name}[{axis!r}]={given} could be bounds or choices. Write Uniform(low, high), "
                "LogUniform(low, high) or a list."
            )
        is_range = isinstance(given, Uniform | Choice)
        ranges[axis] = given if is_range else Choice(listed(f"{name}[{axis!r}]", given))
    return ranges


def config(ranges: Ranges, point: Point) -> Config:
    return {name: each._value(point[name]) for name, each in ranges.items()}


def extremes(ranges: Ranges) -> list[Point]:
    """Points that hold, between them, every bound and every choice."""
    ends = {name: each._extremes() for name, each in ranges.items()}
    return [
        {n: x[i % len(x)] for n, x in ends.items()} for i in range(max(map(len, ends.values())))
    ]
