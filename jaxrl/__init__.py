"""Reinforcement learning in JAX, compiled end to end.

Importing this package changes no JAX setting, starts no backend and imports no simulator.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jaxrl._utils import garbage as _garbage

with _garbage.importing():
    from jaxrl._core import (
        Agent,
        Box,
        Clock,
        Discrete,
        Env,
        Mean,
        MultiDiscrete,
        Source,
        Spec,
        Struct,
        field,
    )
    from jaxrl._evaluation.evaluate import evaluate
    from jaxrl._evaluation.fitted_q import estimate_return
    from jaxrl._loop.loop import TrainState
    from jaxrl._loop.make_train import make_train
    from jaxrl._parallel.setup import setup
    from jaxrl._policy.policy import Policy
    from jaxrl._training.api import sweep, train
    from jaxrl._training.run import Run
    from jaxrl._training.sweep import Sweep
    from jaxrl._utils.errors import CheckpointError, ConfigError, NonFiniteError
    from jaxrl._utils.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxrl import agents, data, envs, extensions, loggers, parts, plots, sources, stats, tuning
    from jaxrl._evaluation.front import pareto_front
    from jaxrl._evaluation.render import render
    from jaxrl._loading.policies import load_policy
    from jaxrl._loading.runs import load, resume
    from jaxrl._loading.weights import _read_weights as _read_weights
    from jaxrl._results.api import Results, results
    from jaxrl._tuning.api import tune

__all__ = [
    "Agent",
    "Box",
    "CheckpointError",
    "Clock",
    "ConfigError",
    "Discrete",
    "Env",
    "Mean",
    "MultiDiscrete",
    "NonFiniteError",
    "Policy",
    "Results",
    "Run",
    "Source",
    "Spec",
    "Struct",
    "Sweep",
    "TrainState",
    "agents",
    "data",
    "envs",
    "estimate_return",
    "evaluate",
    "extensions",
    "field",
    "load",
    "load_policy",
    "loggers",
    "make_train",
    "pareto_front",
    "parts",
    "plots",
    "render",
    "results",
    "resume",
    "setup",
    "sources",
    "stats",
    "sweep",
    "train",
    "tune",
    "tuning",
]
_LATE = {
    "_read_weights": "_loading.weights",  # for `init=`, in the layers below it
    "Results": "_results.api",
    "load": "_loading.runs",
    "load_policy": "_loading.policies",
    "pareto_front": "_evaluation.front",
    "render": "_evaluation.render",
    "results": "_results.api",
    "resume": "_loading.runs",
    "tune": "_tuning.api",
}


def __getattr__(name: str) -> Any:
    # Subpackages load on first use: agents and envs import this module, not the other way round.
    if name not in __all__ and name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _garbage.importing():
        module = importlib.import_module(f"{__name__}.{_LATE.get(name, name)}")
    return globals().setdefault(name, getattr(module, name) if name in _LATE else module)


def __dir__() -> list[str]:
    return [*globals().keys() | __all__]
