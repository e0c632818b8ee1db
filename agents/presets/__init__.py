"""Tuned settings, from one TOML file per agent.

A table is named by an env, or by patterns for kinds of env with "|" between them. The first that
matches applies, so exact names come first and "*" last. It holds `steps` and the fields that differ
from the defaults. DPO, MDPO and MAPPO have no file, and take PPO's.

`<agent>.accelerator.toml` has the sizes that others have published for GPUs and TPUs. There,
a table `like` another holds only what differs, and `critic_sizes` stands for an MLP.
"""

import fnmatch
import re
import tomllib
from importlib import resources
from typing import Any, NamedTuple

import jax

from jaxrl import Agent, ConfigError, Env
from jaxrl._core.errors import unknown, warn
from jaxrl.agents.bc import BC
from jaxrl.agents.cql import CQL
from jaxrl.agents.dpo import DPO
from jaxrl.agents.dqn import DQN
from jaxrl.agents.grpo import GRPO
from jaxrl.agents.iql import IQL
from jaxrl.agents.mappo import MAPPO
from jaxrl.agents.mdpo import MDPO
from jaxrl.agents.ppo import PPO
from jaxrl.agents.pqn import PQN
from jaxrl.agents.recurrent_dqn import RecurrentDQN
from jaxrl.agents.recurrent_ppo import RecurrentPPO
from jaxrl.agents.rlpd import RLPD
from jaxrl.agents.sac import SAC
from jaxrl.agents.td3 import TD3
from jaxrl.agents.td3bc import TD3BC
from jaxrl.parts import networks

__all__ = ["Preset", "names", "preset"]

_HARDWARE = "cpu", "accelerator", "auto"
_AGENTS: dict[str, type[Agent]] = {
    kind.__module__.rpartition(".")[2]: kind
    for kind in (
        *(PPO, RecurrentPPO, MAPPO, DPO, MDPO, GRPO),
        *(SAC, TD3, DQN, RecurrentDQN, PQN),
        *(IQL, CQL, TD3BC, BC, RLPD),
    )
}


class Preset(NamedTuple):
    """An agent, and the budget that it was tuned for.

    >>> agents.preset("ppo", "CartPole-v1").steps
    200000
    """

    agent: Any
    steps: int


def names() -> list[str]:
    """Every agent name that `preset` and the command line take.

    >>> "sac" in agents.names()
    True
    """
    return list(_AGENTS)


def preset(agent: str, env: str | Env | None = None, *, hardware: str | None = None) -> Preset:
    """Tuned settings for an env or its name; with no entry for it, the defaults for its kind.

    They are for a few CPU cores. With `hardware="accelerator"`, PPO and SAC get the sizes and
    budgets that Brax and MuJoCo Playground publish for their envs, whose scores are unmeasured
    here. "auto" chooses by JAX's backend, which it starts.

    >>> agent, steps = agents.preset("ppo", "CartPole-v1")
    >>> agents.preset("ppo", "playground/Go1Handstand", hardware="accelerator").agent.num_envs
    8192
    """
    kind = next((name for name in _AGENTS if _letters(name) == _letters(agent)), None)
    if kind is None:
        raise unknown("agent", agent, _AGENTS)
    name = env.name if isinstance(env, Env) else str(env)
    if hardware is not None and hardware not in _HARDWARE:
        raise ConfigError(f"hardware={hardware!r} must be 'cpu', 'accelerator' or 'auto'.")
    if hardware == "auto":
        hardware = "cpu" if jax.default_backend() == "cpu" else "accelerator"
    values, large = _entry(_tables(kind), name), _entry(_tables(kind, ".accelerator"), name)
    # To have made such an env is to have started the backend.
    if large and hardware is None and isinstance(env, Env) and jax.default_backend() != "cpu":
        warn(
            f"This preset for {name} is sized for a CPU. Pass hardware='accelerator' (--hardware) "
            f"for {large['num_envs']:,} envs and {large['steps']:,} steps, or 'cpu' to keep it."
        )
    values = large if large and hardware == "accelerator" else values
    steps = values.pop("steps")
    if kind in ("dpo", "mdpo"):  # which have objectives of their own
        values.pop("clip", None)
    if "critic_sizes" in values:
        sizes, activation = tuple(values.pop("critic_sizes")), values["activation"]
        values["critic_network"] = networks.MLP(sizes, activation)
    return Preset(_AGENTS[kind](**values), steps)


def _entry(tables: dict[str, dict[str, Any]], name: str) -> dict[str, Any]:
    for patterns, table in tables.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split("|")):
            while "like" in table:
                like = tables[table.pop("like")]
                table = like | table
            return table
    return {}


def _letters(name: Any) -> str:
    return re.sub(r"[-+_]", "", str(name).lower())  # as in TD3+BC


def _tables(agent: str, suffix: str = "") -> dict[str, dict[str, Any]]:
    agent = "ppo" if agent in ("dpo", "mdpo", "mappo") else agent
    file = resources.files(__name__) / f"{agent}{suffix}.toml"
    return tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}
