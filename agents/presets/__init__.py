"""Tuned settings, from one TOML file per agent.

A table is named by an env, or by patterns for kinds of env with "|" between them. The first that
matches applies, so exact names come first and "*" last. "mujoco" stands for those envs in Gymnasium
or EnvPool, "dm_control" for Playground's control suite, and "atari" for games with four 84x84
frames. "d4rl/<task>" and "d4rl/locomotion" stand for the names of D4RL's and Minari's data sets,
and for their envs in Gymnasium. A table holds `steps` and the fields that differ from the
defaults. If it is `like` another, it holds only what differs from that. "none" stands for None,
and an inline table for a `Linear` schedule.
DPO, MDPO and MAPPO have no file, and take PPO's, less the fields that they lack.

`<agent>.accelerator.toml` has the settings that others have published, for GPUs and TPUs. There,
PPO's `critic_sizes` stands for an MLP. A CPU's table may be like "accelerator:<title>".
"""

import fnmatch
import inspect
import re
import tomllib
from importlib import resources
from typing import Any, NamedTuple

import jax

from jaxrl import Agent, ConfigError, Env
from jaxrl._utils.errors import unknown
from jaxrl.agents._catalog import PATHS, agent_class
from jaxrl.parts import networks, schedules

__all__ = ["Preset", "names", "preset"]

_HARDWARE = "cpu", "accelerator", "auto"
_MUJOCO = "Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted.+|Pusher|Reacher|Swimmer|Walker2d"
_CONTROL = (
    "Acrobot|Ball|Cartpole|Cheetah|Finger|Fish|Hopper|Humanoid|Pendulum|Point|Reacher|Swimmer|"
    "Walker"
)
_FAMILIES = {
    "dm_control": rf"playground/({_CONTROL})\w*",
    "mujoco": rf"(gymnasium|envpool)/({_MUJOCO})-v[2-9]",
    "atari": r"envpool/\w+-v5",
}
_ATARI = r"gymnasium/(ale_py:)?(ALE/\w+-v5|\w+NoFrameskip-v4)|envpool/\w+-v5|AtariVectorEnv"
_TASK = r"(?:gymnasium/|d4rl/|mujoco/)?(antmaze|hopper|halfcheetah|walker2d|ant)(?:[-_/].*)?"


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
    return list(PATHS)


def preset(
    agent: str | type[Agent], env: str | Env | None = None, *, hardware: str = "auto"
) -> Preset:
    """Tuned settings for an env or its name; with no entry for it, the defaults for its kind.

    Brax, Playground, MuJoCo, Atari and D4RL have two. `hardware="cpu"` is sized for an hour at most
    on two cores, and "accelerator" has the published settings, whose scores are unmeasured here.
    "auto" chooses between such a pair by JAX's backend, which it then starts.

    `agent` may also be your subclass of a built-in agent. It gets that agent's preset, but for the
    fields to which it gives a default of its own.

    >>> agent, steps = agents.preset("ppo", "CartPole-v1")
    >>> agents.preset("ppo", "playground/Go1Handstand", hardware="accelerator").agent.num_envs
    8192
    """
    learner = _class_of(agent)
    values, steps = _settings(learner, env, hardware)
    if steps is None:
        raise ConfigError(
            f"{learner.__name__} is no subclass of a built-in agent, so has no preset."
        )
    return Preset(learner(**values), steps)


def _class_of(agent: str | type[Agent]) -> type[Agent]:
    if isinstance(agent, type) and issubclass(agent, Agent):
        return agent
    kind = next((name for name in PATHS if _letters(name) == _letters(agent)), None)
    if kind is None:
        raise unknown("agent", agent, PATHS)
    return agent_class(kind)


def _kind(learner: type) -> str | None:
    """The name of the nearest built-in agent among its bases."""
    kinds = {f"jaxrl.agents.{path}": kind for kind, path in PATHS.items()}
    paths = (f"{base.__module__}.{base.__name__}" for base in learner.__mro__)
    return next((kinds[path] for path in paths if path in kinds), None)


def _settings(
    learner: type, env: str | Env | None, hardware: str
) -> tuple[dict[str, Any], int | None]:
    """The preset's fields and its budget, or none of either."""
    if hardware not in _HARDWARE:
        raise ConfigError(f"hardware={hardware!r} must be 'cpu', 'accelerator' or 'auto'.")
    if (kind := _kind(learner)) is None:
        return {}, None
    name = _name_of(env)
    tables = _tables_for(kind, name, hardware)
    values = tables.get(_title(tables, name) or "", {})
    steps = values.pop("steps")
    values.pop({"dpo": "clip", "mdpo": "clip", "mappo": "share_network"}.get(kind, ""), None)
    if "critic_sizes" in values and not hasattr(agent_class(kind), "critic_sizes"):
        sizes = tuple(values.pop("critic_sizes"))
        values["critic_network"] = networks.MLP(sizes, values["activation"])
    own = [base for base in learner.__mro__ if not base.__module__.startswith("jaxrl.")]
    declared = {field for base in own for field in (*vars(base), *inspect.get_annotations(base))}
    return {field: value for field, value in values.items() if field not in declared}, steps


def _name_of(env: str | Env | None) -> str:
    """Atari's presets go by the observation, since a game's name does not say if it is raw."""
    if not isinstance(env, Env):
        return str(env)
    if not re.fullmatch(_ATARI, env.name) or re.fullmatch(_FAMILIES["mujoco"], env.name):
        return env.name
    is_preprocessed = sorted(getattr(env.observation_space, "shape", ())) == [4, 84, 84]
    return "atari" if is_preprocessed else "raw frames"


def _tables_for(kind: str, env: str, hardware: str) -> dict[str, dict[str, Any]]:
    large = _tables(kind, ".accelerator")
    if hardware == "cpu" or _title(large, env) is None:
        return _tables(kind)
    return large if hardware == "accelerator" or jax.default_backend() != "cpu" else _tables(kind)


def _is_general(kind: str, env: str | Env, hardware: str = "auto") -> bool:
    """Whether `preset` has only the defaults, which are meant for no env in particular."""
    name = _name_of(env)
    return _title(_tables_for(kind, name, hardware), name) in (None, "*")


def _title(tables: dict[str, dict[str, Any]], name: str) -> str | None:
    family = next((each for each, form in _FAMILIES.items() if re.fullmatch(form, name)), None)
    kinds = [family]
    if (task := re.fullmatch(_TASK, name.lower())) and name.lower() != task[1]:
        kinds += [f"d4rl/{task[1]}", *["d4rl/locomotion"] * (task[1] != "antmaze")]
    for title in tables:
        if any(each in kinds or fnmatch.fnmatchcase(name, each) for each in title.split("|")):
            return title
    return None


def _letters(name: Any) -> str:
    return re.sub(r"[-+_]", "", str(name).lower())  # as in TD3+BC


def _value(written: Any) -> Any:
    if isinstance(written, dict):
        return schedules.Linear(**written)
    return None if written == "none" else written


def _tables(agent: str, suffix: str = "") -> dict[str, dict[str, Any]]:
    """By title, each with what it takes from others."""

    def whole(title: str) -> dict[str, Any]:
        if title.startswith("accelerator:"):
            return _tables(agent, ".accelerator")[title.removeprefix("accelerator:")]
        own = {name: _value(x) for name, x in tables[title].items()}
        return (whole(like) if (like := own.pop("like", None)) else {}) | own

    agent = "ppo" if agent in ("dpo", "mdpo", "mappo") else agent
    file = resources.files(__name__) / f"{agent}{suffix}.toml"
    tables = tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}
    return {title: whole(title) for title in tables}
