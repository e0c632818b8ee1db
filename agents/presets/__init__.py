"""Tuned settings, from one TOML file per agent.

A table is named by an env, or by patterns for kinds of env with "|" between them. The first that
matches applies, so exact names come first and "*" last. It holds `steps` and the fields that differ
from the defaults.
"""

import fnmatch
import re
import tomllib
from importlib import resources
from typing import Any, NamedTuple

from jaxrl import Agent, Env
from jaxrl._core.errors import unknown
from jaxrl.agents.bc import BC
from jaxrl.agents.cql import CQL
from jaxrl.agents.dqn import DQN
from jaxrl.agents.iql import IQL
from jaxrl.agents.ppo import PPO
from jaxrl.agents.pqn import PQN
from jaxrl.agents.sac import SAC
from jaxrl.agents.td3 import TD3
from jaxrl.agents.td3bc import TD3BC

_AGENTS: dict[str, type[Agent]] = {
    kind.__name__.lower(): kind for kind in (PPO, SAC, TD3, DQN, PQN, IQL, CQL, TD3BC, BC)
}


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
    kind = re.sub(r"[-+_]", "", str(agent).lower())  # as in TD3+BC
    if kind not in _AGENTS:
        raise unknown("agent", agent, _AGENTS)
    name = env.name if isinstance(env, Env) else str(env)
    values = next(
        table
        for patterns, table in _tables(kind).items()
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split("|"))
    )
    steps = values.pop("steps")
    return Preset(_AGENTS[kind](**values), steps)


def _tables(agent: str) -> dict[str, dict[str, Any]]:
    return tomllib.loads((resources.files(__name__) / f"{agent}.toml").read_text("utf-8"))
