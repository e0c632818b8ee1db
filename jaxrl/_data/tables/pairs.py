"""Pairs the columns of an observation with those of the next one."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._data.origin import Origin
from jaxrl._data.tables import words
from jaxrl._utils.errors import ConfigError

LATER = ("next", "nxt", "new", "prime", "tp1", "t1", "after")
EARLIER = ("prev", "previous", "last", "old")
_NOW = ("t", "cur", "curr", "current", "now", "before")
_STEMS = ("obs", "observation", "observations", "state", "states", "s", "o")
HOW = (
    "List both, in one order, with columns={'obs': [...], 'next_obs': [...]} (--columns "
    "obs=NAME,NAME next_obs=NAME,NAME). If there are no next observations, pass None (next_obs=)."
)


def twins(header: Sequence[str], marks: Sequence[str]) -> dict[str, list[str]]:
    """For each name, those that add one of `marks` to it, as obs_x_next does to obs_x."""
    known = {"".join(w for w in words.split(name) if w not in _NOW): name for name in header}
    known |= {words.plain(name): name for name in header}
    found: dict[str, list[str]] = {}
    for name in header:
        parts = words.split(name)
        rests = ("".join(parts[:i] + parts[i + 1 :]) for i, w in enumerate(parts) if w in marks)
        if twin := next((known[rest] for rest in rests if rest and rest in known), None):
            found.setdefault(twin, []).append(name)
    return found


def subject(name: str) -> str:
    """What a column holds, whether now or next: "x" for obs.x and for next_state_x."""
    parts = [word for word in words.split(name) if word not in (*LATER, "t")]
    return "".join(parts[1:] if parts and parts[0] in _STEMS else parts)


def aligned(obs: list[str], later: list[str], listed: set[str], origin: Origin) -> list[str]:
    """`later` in the order of `obs`. `listed` has the roles whose columns the user spelled out."""
    subjects = [subject(name) for name in obs], [subject(name) for name in later]
    both = {"obs", "next_obs"} <= listed
    attempts = [subjects] if both or len(obs) == 1 else [(_unlike(obs), _unlike(later)), subjects]
    for ours, theirs in attempts:
        where = dict(zip(theirs, later, strict=True))
        distinct = len(where) == len(later) and len(set(ours)) == len(obs)
        fits = len(obs) == len(later) or (listed == {"obs"} and "" not in ours)
        if distinct and fits and where.keys() >= set(ours):
            return [where[each] for each in ours]

    # Without names in common, each side must have an order of its own.
    ordered = all(
        role in listed or len(names) == 1 or words.are_numbered(names)
        for role, names in (("obs", obs), ("next_obs", later))
    )
    rivals = len(obs) == len(later) == 1 and all(subjects[0] + subjects[1]) and not listed
    if both or (ordered and not rivals and set(subjects[0]).isdisjoint(subjects[1])):
        return later
    raise unpaired(obs, later, origin)


def unpaired(obs: list[str], later: list[str], origin: Origin) -> ConfigError:
    return origin.error(
        f"the next observation's {words.listed(later)} and the observation's "
        f"{words.listed(obs)} do not pair up by name. {HOW}"
    )


def _unlike(names: list[str]) -> list[str]:
    """Each name without the start and the end that all share."""
    start = len(os.path.commonprefix(names))  # noqa: RUF071
    end = len(os.path.commonprefix([name[start:][::-1] for name in names]))  # noqa: RUF071
    return [name[start : len(name) - end] for name in names]


def require_no_successors(names: Sequence[str], parts: list[Any], origin: Origin) -> None:
    """Raise if half of an observation's columns hold what the other half hold a row later."""
    if len(names) > 2 and words.are_numbered(names):  # a vector, such as a stack of frames
        return
    heads = [jax.tree.leaves(part)[0][:100] for part in parts]
    x = np.column_stack([head.reshape(len(head), -1).sum(axis=1, dtype=float) for head in heads])
    # Flags and counters match by chance.
    telling = [i for i in range(min(len(names), 16)) if len(np.unique(np.diff(x[:, i]))) > 3]
    pairs = []
    for i in telling:
        moved = x[1:, i] != x[:-1, i]
        before, after = x[:-1][moved], x[1:][moved]
        ahead, behind = (
            (a == b[:, [i]]).mean(axis=0) > 0.6 for a, b in [(before, after), (after, before)]
        )
        if ahead.any() == behind.any():
            return
        pairs.append((ahead.argmax(), i) if ahead.any() else (i, behind.argmax()))
    if pairs:
        later, now = (names[i] for i in pairs[0])
        raise origin.error(
            f"{later!r} holds what {now!r} holds a row later, so it may be the next observation "
            f"and no part of this one. {HOW}"
        )
