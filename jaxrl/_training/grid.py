"""Turns a sweep's `grid`, `configs` and `seeds` into checked problems."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._core import Agent, Spec, checks, fields
from jaxrl._core.conventions import Conventions
from jaxrl._core.struct import replace_at
from jaxrl._loop.problem import Problem
from jaxrl._utils import containers, limits
from jaxrl._utils.errors import ConfigError, shallow, unknown, whole, within_limit

Config = dict[str, Any]
ENV = "env."
_WHOLE = ("agent", "env", "steps")  # the axes that are no field


def expand(
    grid: Mapping[str, Sequence[Any]] | None, configs: Sequence[Mapping[str, Any]] | None
) -> list[Config]:
    """Each of `configs` with each point of `grid`, whose last axis varies fastest."""
    if grid is not None and not isinstance(grid, Mapping):
        raise ConfigError(
            f"grid={grid!r} must be a dict such as {{'learning_rate': [1e-4, 1e-3]}}."
        )
    axes = {name: listed(f"grid[{name!r}]", values) for name, values in (grid or {}).items()}
    bases = [{}] if configs is None else listed("configs", configs)
    for base in bases:
        if not isinstance(base, Mapping):
            raise ConfigError(f"configs must hold dicts of field values, but holds {base!r}.")
        for name, value in base.items():
            shallow(name, value)
        if both := sorted(base.keys() & axes.keys()):
            raise ConfigError(f"{both[0]} is in both grid and configs. Keep it in one.")
    count = len(bases) * math.prod(map(len, axes.values()))
    within_limit("configs", count, f"A grid of {count:,} configs")
    for name, values in axes.items():
        shallow(f"grid[{name!r}]", values)
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    return [containers.tupled({**base, **point}) for base in bases for point in points]


def seed_list(seeds: Any, name: str = "seeds", first: int = 0) -> list[int]:
    if not isinstance(seeds, Sequence) and np.ndim(seeds) == 0:
        return list(range(first, first + whole(name, seeds)))
    checked = [checks.check_seed(seed) for seed in listed(name, seeds)]
    if len(set(checked)) < len(checked):
        raise ConfigError(f"{name}={checked} repeats a seed, which would count one run twice.")
    return checked


def checked_shard(shard: Any) -> tuple[int, int] | None:
    if shard is None:
        return None
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    found = re.fullmatch("([0-9]{1,9})/([0-9]{1,9})", text)
    if not found or int(found[1]) >= int(found[2]):
        raise ConfigError(
            f"shard={limits.shown(shard)} must be I/N, the I-th of N parts, where I counts from 0 "
            "to N - 1. Four shards are 0/4, 1/4, 2/4 and 3/4."
        )
    return int(found[1]), int(found[2])


def listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, np.ndarray | jax.Array) and values.ndim:
        values = np.asarray(values)
        values = values.tolist() if values.ndim == 1 else list(values)
    if isinstance(values, str) or not isinstance(values, Sequence) or len(values) == 0:
        raise ConfigError(f"{name}={limits.shown(values)} must be a list of one value or more.")
    kind = name if name in limits.MOST else "configs"
    within_limit(kind, len(values), f"{name}, with {len(values):,} values,")
    return list(values)


def problems(
    agent: Any,
    env: Any,
    eval_env: Any,
    data: Any,
    configs: list[Config],
    conventions: Conventions,
    replicas: int = 1,
) -> list[Problem]:
    """One problem per config. Those that can share one prepared copy of the data do."""
    pairs = [(_agent(agent, config), config.get("env", env)) for config in configs]
    for each in {id(each): each for _, each in pairs}.values():
        checks.check_envs(each, eval_env)
    # In a comparison of online and offline agents, the data is for the latter.
    takers = [_takes(learner, base, data) for learner, base in pairs]
    prepared: list[tuple[Any, Any]] = []
    result = []
    for config, (learner, base), takes in zip(configs, pairs, takers, strict=True):
        its_data = data if takes or not any(takers) else None
        problem = Problem.unprepared(learner, base, eval_env, its_data, conventions, replicas)
        use = (
            jax.tree.structure(learner.source()),
            problem.env.observation_space,
            problem.env.action_space,
        )
        if not (
            ready := [each for other, each in prepared if its_data is not None and other == use]
        ):
            ready = [problem.prepared(its_data).data]
            prepared += [] if its_data is None else [(use, ready[0])]
        result.append(_with_env_parameters(problem.replace(data=ready[0]), config))
    return result


def applied(agent: Any, env: Any, steps: int | None, config: Config) -> dict[str, Any]:
    """The agent, env and budget that a config comes to."""
    env = config.get("env", env)
    changes = _env_parameters(config, env)
    env = env.replace(**changes) if changes else env
    return {"agent": _agent(agent, config), "env": env, "steps": config.get("steps", steps)}


def _agent(base: Any, config: Config) -> Agent:
    agent = checks.check_is_agent(config.get("agent", base))
    names = [spec.name for spec in fields(agent)]
    changes = {}
    for name, value in config.items():
        if str(name).partition(".")[0] in names and name not in _WHOLE:
            changes[name] = value
        elif name in ("seed", "seeds"):
            raise ConfigError(f"{name} is no axis. Pass seeds=[...], which every config runs with.")
        elif name not in _WHOLE and not str(name).startswith(ENV):
            raise unknown(f"{type(agent).__name__} field or axis", name, [*names, *_WHOLE])
    return replace_at(agent, changes) if changes else agent


def _takes(agent: Agent, env: Any, data: Any) -> bool:
    try:
        agent.source().check(env, data)
    except ConfigError:
        return False
    return True


def _env_parameters(config: Config, env: Any) -> dict[str, Any]:
    changes = {name.removeprefix(ENV): v for name, v in config.items() if name.startswith(ENV)}
    if changes and env is None:
        raise ConfigError(f"{ENV}{next(iter(changes))} is an axis, but there is no env.")
    return changes


def _with_env_parameters(problem: Problem, config: Config) -> Problem:
    if not (changes := _env_parameters(config, problem.simulator)):
        return problem
    env = problem.env.replace(**changes)
    env, spec = checks.checked_spec(problem.agent, env, problem.conventions)
    if problem.eval_env is not None:  # which the others match
        checks.check_same_spec(Spec.of(env), Spec.of(problem.eval_env), env.name, "eval_env")
    return problem.replace(env=env, spec=spec)
