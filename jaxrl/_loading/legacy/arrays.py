"""Brings the arrays that an earlier release stored to the names and shapes of today's states.

A resumed run has checkpoints of both kinds, so a migration follows from the arrays, and not from a
version.
"""

import collections
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl._core import sums
from jaxrl.parts.optimizers import _SMALL

Arrays = dict[str, Any]
_EXTENSION = "extensions/0/"
#: Where a checkpoint holds an agent's arrays. Those of a policy and of `init=` have no prefix.
_AGENT_PREFIXES = "state/agent/", "history/best/@stop/", "history/best/", ""
#: What each of these agents held itself up to format 2, and its extension holds now.
_OF_EXTENSION = {
    "RND": ("params/predictor/", "target_params/", "novelty_moments/", "bonus_scaler/"),
    "PPOLagrangian": ("params/cost/", "cost_scaler/", "episode_cost", "dual/"),
    "GAIL": ("params/discriminator/",),
}


def migrated(agent: Any, arrays: Arrays, env: Any = None) -> Arrays:
    """Those of a checkpoint in `env`, of a policy or of `init=`."""
    for source in "state/source/", "state/source/collector/":
        # Format 3 added the rounding error of long episodes' returns.
        if f"{source}episode_return" in arrays and sums.is_long(env.max_episode_steps):
            zeros = np.zeros(arrays[f"{source}episode_return"].shape, np.float32)
            arrays = {f"{source}return_error": zeros} | arrays
    ours = {kind.__name__ for kind in type(agent).__mro__ if kind.__module__.startswith("jaxrl.")}
    for kind in ours & _OF_EXTENSION.keys():
        for prefix in _AGENT_PREFIXES:
            state = {n.removeprefix(prefix): x for n, x in arrays.items() if n.startswith(prefix)}
            if any(n.startswith(("params/policy/", "params/discriminator/")) for n in state):
                arrays = {n: x for n, x in arrays.items() if not n.startswith(prefix)}
                arrays |= {prefix + n: x for n, x in _with_extension(agent, kind, state).items()}
    return arrays


def _with_extension(agent: Any, kind: str, state: Arrays) -> Arrays:
    def moved(name: str, x: Any) -> Arrays:
        """An array of the state, or a moment of one, under its new names."""
        critic = f"{_EXTENSION}params/intrinsic_critic"
        if match := re.fullmatch(r"params/policy/params/values/(\w+)", name):  # RND's two columns
            halves = np.split(np.asarray(x), 2, axis=-1)
            names = (f"{root}/params/value/{match[1]}" for root in ("params", critic))
            return dict(zip(names, halves, strict=True))
        if match := re.fullmatch(r"params/policy/(\w+)/(\w+)/(.+)", name):
            copy = {f"{critic}/{match[1]}/torso/{match[3]}": x} if match[2] == torso else {}
            return {f"params/{match[1]}/{match[2]}/{match[3]}": x} | copy
        if name.startswith("previous/"):  # ReLOAD's critics, and its multiplier
            return {f"{_EXTENSION}previous": x} if name == "previous/1" else {}
        if is_whole and name.startswith(("obs_normalizer/", "updates")):
            return {name: x, _EXTENSION + name: x}
        return {_EXTENSION + name if name.startswith(_OF_EXTENSION[kind]) else name: x}

    is_whole = any(name.startswith(_OF_EXTENSION[kind]) for name in state)  # unlike a policy
    torso = None  # that RND's two values shared, of which each now has a copy
    if kind == "RND" and is_whole:
        torso = "actor" if agent.share_network else "critic"
    part = "discriminator/" if kind == "GAIL" else ""
    optimizer = {n: x for n, x in state.items() if n.startswith(f"opt_state/{part}")}
    rest = {name: x for name, x in state.items() if name not in optimizer}
    found = {new: y for name, x in rest.items() for new, y in moved(name, x).items()}
    return found | _split_optimizer(optimizer, state, part, moved) if optimizer else found


def _split_optimizer(
    optimizer: Arrays, state: Arrays, part: str, moved: Callable[[str, Any], Arrays]
) -> Arrays:
    """The state of the optimiser of `params/<part>`, as the agent's and the extension's."""
    members = state["updates"].shape
    root = f"params/{part}"
    weights = {n: x for n, x in state.items() if re.match(r"params/\w+/params/", n)}
    weights = {n: x for n, x in weights.items() if n.startswith(root)}
    owners = [_EXTENSION] if part else ["", _EXTENSION]
    found: Arrays = {}
    packed: dict[str, Arrays] = collections.defaultdict(dict)
    for name, x in optimizer.items():
        name = name.removeprefix(f"opt_state/{part}")
        weight = next((n for n in weights if name.endswith("/" + n.removeprefix(root))), None)
        if match := re.fullmatch(r"(.*/)(small|large/\d+)", name):  # as a named optimiser has it
            packed[match[1]][match[2]] = np.asarray(x)
        elif weight is None:  # such as a count
            found |= {f"{owner}opt_state/{name}": x for owner in owners}
        else:
            slot = "opt_state/" + name.removesuffix(weight.removeprefix(root))
            found |= {n.replace("params/", slot, 1): y for n, y in moved(weight, x).items()}
    for slot, arrays in packed.items():
        moments = _unpacked(arrays, weights, members)
        moments = {new: y for name, x in moments.items() for new, y in moved(name, x).items()}
        for owner in owners:
            held = [x for name, x in moments.items() if name.startswith(f"{owner}params/")]
            found |= {f"{owner}opt_state/{slot}{n}": x for n, x in _packed(held, members).items()}
    return found


def _is_small(x: Any, members: tuple[int, ...]) -> bool:
    return bool(x.size <= _SMALL * math.prod(members) and x.dtype == np.float32)


def _unpacked(packed: Arrays, weights: Arrays, members: tuple[int, ...]) -> Arrays:
    small = {name: x for name, x in weights.items() if _is_small(x, members)}
    ends = np.cumsum([x.size // math.prod(members) for x in small.values()])
    pieces = dict(zip(small, np.split(packed["small"], ends[:-1], axis=-1), strict=True))
    large = [name for name in weights if name not in small]
    pieces |= {name: packed[f"large/{i}"] for i, name in enumerate(large)}
    return {name: pieces[name].reshape(x.shape) for name, x in weights.items()}


def _packed(arrays: list[Any], members: tuple[int, ...]) -> Arrays:
    small = [x.reshape(*members, -1) for x in arrays if _is_small(x, members)]
    large = [x for x in arrays if not _is_small(x, members)]
    return {"small": np.concatenate(small, -1)} | {f"large/{i}": x for i, x in enumerate(large)}
