"""Turns a sweep's `grid`, `configs` and `seeds` into checked tasks."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._core.errors import ConfigError, whole
from jaxrl._core.spaces import Spec
from jaxrl._training import inputs
from jaxrl._training.task import Task

Config = dict[str, Any]
_ENV = "env."


def expand(
    grid: Mapping[str, Sequence[Any]] | None, configs: Sequence[Mapping[str, Any]] | None
) -> list[Config]:
    """Each of `configs` with each point of `grid`, whose last axis varies fastest."""
    if grid is not None and not isinstance(grid, Mapping):
        raise ConfigError(
            f"grid={grid!r} must be a dict such as {{'learning_rate': [1e-4, 1e-3]}}."
        )
    axes = {name: _values(f"grid[{name!r}]", values) for name, values in (grid or {}).items()}
    bases = [{}] if configs is None else _values("configs", configs)
    for base in bases:
        if not isinstance(base, Mapping):
            raise ConfigError(f"configs must hold dicts of field values, but holds {base!r}.")
        if both := sorted(base.keys() & axes.keys()):
            raise ConfigError(f"{both[0]} is in both grid and configs. Keep it in one.")
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return [{**base, **point} for base in bases for point in points]


def seed_list(seeds: Any) -> list[int]:
    if np.ndim(seeds) == 0:
        return list(range(whole("seeds", seeds)))
    checked = [inputs.check_seed(seed) for seed in _values("seeds", seeds)]
    if len(set(checked)) < len(checked):
        raise ConfigError(f"seeds={checked} repeats a seed, which would count one run twice.")
    return checked


def tasks(base: Task, configs: list[Config]) -> list[Task]:
    """One task per config. They must all fit one compiled program."""
    result = [_configured(base, config) for config in configs]
    first = _program_of(result[0])
    for config, task in zip(configs, result, strict=True):
        if _program_of(task) != first:
            names = [n for n in {**configs[0], **config} if config.get(n) is not configs[0].get(n)]
            static = [n for n in names if _needs_own_program(base, configs[0], config, n)] or names
            raise ConfigError(
                f"The values of {static[0]} need different compiled programs, but a sweep varies "
                "only traced numbers. Run one sweep per value."
            )
    return result


def _configured(base: Task, config: Config) -> Task:
    of_env = {name.removeprefix(_ENV): v for name, v in config.items() if name.startswith(_ENV)}
    of_agent = {name: value for name, value in config.items() if not name.startswith(_ENV)}
    if of_env and base.simulator is None:
        raise ConfigError(f"{_ENV}{next(iter(of_env))} is an axis, but there is no env.")
    env = base.env.replace(**of_env) if of_env else base.env
    task = base.replace(agent=base.agent.replace(**of_agent), env=env)
    inputs.check_agent(task.agent, env)
    if of_env and task.eval_env is not None:
        inputs.check_same_spec(Spec.of(env), Spec.of(task.eval_env), env.name, "eval_env")
    return task


def _program_of(task: Task) -> Any:
    leaves, structure = jax.tree.flatten(task)
    return structure, [np.shape(leaf) for leaf in leaves]


def _needs_own_program(base: Task, first: Config, second: Config, name: str) -> bool:
    mixed = {n: v for n, v in first.items() if n != name} | {
        n: second[n] for n in {name} & second.keys()
    }
    try:
        return bool(_program_of(_configured(base, mixed)) != _program_of(_configured(base, first)))
    except ConfigError:  # valid only beside another change, as shapes are
        return True


def _values(name: str, values: Any) -> list[Any]:
    if isinstance(values, np.ndarray | jax.Array) and values.ndim:
        values = np.asarray(values)
        values = values.tolist() if values.ndim == 1 else list(values)
    if isinstance(values, str) or not isinstance(values, Sequence) or len(values) == 0:
        raise ConfigError(f"{name}={values!r} must be a list of one value or more.")
    return list(values)
