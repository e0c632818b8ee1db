"""Tuned settings, from one TOML file per agent.

A table is named by an env, or by a pattern for a kind of env. The first that matches applies, so
exact names come first and "*" last. It holds `steps` and the fields that differ from the defaults.
"""

import fnmatch
import tomllib
from importlib import resources
from typing import Any, NamedTuple

from jaxrl import Agent, Env
from jaxrl._core.errors import unknown
from jaxrl.agents.dqn import DQN
from jaxrl.agents.ppo import PPO
from jaxrl.agents.pqn import PQN
from jaxrl.agents.sac import SAC
from jaxrl.agents.td3 import TD3

_AGENTS: dict[str, type[Agent]] = {"ppo": PPO, "sac": SAC, "td3": TD3, "dqn": DQN, "pqn": PQN}


class Preset(NamedTuple):
    """An agent, and the budget that it was tuned for."""

    agent: Any
    steps: int


def names() -> list[str]:
    """Every agent name that `preset` and the command line take."""
    return list(_AGENTS)


def preset(agent: str, env: str | Env | None = None) -> Preset:
    """Tuned settings for an env or its name; with no entry for it, the defaults for its kind.

    agent, steps = agents.preset("ppo", "CartPole-v1")
    """
    if str(agent).lower() not in _AGENTS:
        raise unknown("agent", agent, _AGENTS)
    name = env.name if isinstance(env, Env) else str(env)
    tables = _tables(agent.lower())
    values = next(table for key, table in tables.items() if fnmatch.fnmatchcase(name, key))
    steps = values.pop("steps")
    return Preset(_AGENTS[agent.lower()](**values), steps)


def _tables(agent: str) -> dict[str, dict[str, Any]]:
    return tomllib.loads((resources.files(__name__) / f"{agent}.toml").read_text("utf-8"))
