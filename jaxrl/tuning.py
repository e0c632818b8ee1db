"""Ranges and methods for `jaxrl.tune`, and its result."""

from jaxrl._tuning.methods import PBT, Halving, Optuna, Random, Sobol
from jaxrl._tuning.ranges import Choice, LogUniform, Uniform
from jaxrl._tuning.result import Search

__all__ = [
    "PBT",
    "Choice",
    "Halving",
    "LogUniform",
    "Optuna",
    "Random",
    "Search",
    "Sobol",
    "Uniform",
]
