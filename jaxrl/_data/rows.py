"""Turns rows, as any reader finds them, into checked transitions."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import jax
import numpy as np

from jaxrl._core import Box, Space, map_spaces
from jaxrl._core.spaces import is_bounded, narrow
from jaxrl._data import episodes, spaces
from jaxrl._data.arrays import copy_rows
from jaxrl._data.episodes import FLAGS
from jaxrl._data.origin import Origin

COLUMNS = "obs", "action", "reward", "next_obs", "terminated", "truncated"

OTHER_IDS = "other ids"  # in `Rows.columns`: by name, ids that should not change within an episode
NO_SUCCESSOR = "no successor"  # there too: marks last rows whose next_obs is only a stand-in
NO_REWARDS = "It has no rewards, so every reward is 0."
_LARGEST = np.finfo(np.float32).max

Values = dict[str, list[Any]]  # by role, the array of each of its keys


class Source(Protocol):
    """A file that is yet to be read, in any container."""

    format: str
    header: list[str]
    layout: str | None  # if its structure shows that

    def shape(self, key: str) -> tuple[int, ...] | None: ...

    def read(
        self,
        found: dict[str, list[str]],
        given: dict[str, list[str]],
        decimal: str | None,
        origin: Origin,
    ) -> tuple[dict[str, Values], Origin]:
        """By the name of each episode or file that it keeps apart, or else under ""."""


@dataclasses.dataclass
class Rows:
    """A row for each step. `columns` holds obs, action, and maybe reward, next_obs and flags."""

    columns: dict[str, Any]
    origin: Origin
    finals: tuple[np.ndarray, Any] | None = None  # some last rows, and the observations after them
    observation_space: Any = None
    action_space: Space | None = None
    discrete: bool | None = None  # whether actions are, for a file that says no more of them
    terminals_reset: bool | None = None
    reference_scores: tuple[float, float] | None = None
    endings: str | None = None  # what they are, unless the user says otherwise
    done_at_limits: bool = False  # whether the file's tool is known to set `done` at time limits
    normalized_actions: bool | None = False  # as `Dataset` has it

    def keep(self, index: np.ndarray, note: str = "") -> None:
        for role in self.columns:  # one at a time, so that each is freed once it is copied
            self.columns[role] = jax.tree.map(lambda x: x[index], self.columns[role])
        self.origin = self.origin.select(index).noting(note)


def length(values: Any) -> int:
    return len(np.atleast_1d(jax.tree.leaves(values)[0]))


def mark(columns: dict[str, Any], role: str, where: np.ndarray) -> None:
    """Sets a flag in some rows. Its other values stay, to be checked."""
    columns.setdefault(role, np.zeros(length(columns["action"]), bool))[where] = True


def as_numbers(values: Any, role: str, origin: Origin) -> Any:
    """An array of numbers with a row per step, or for observations a dict or tuple of them."""
    if role == "info":
        if not isinstance(values, Mapping):
            raise origin.error("info must be a dict of arrays by name.")
        return {
            str(key): as_numbers(each, f"info[{key!r}]", origin) for key, each in values.items()
        }
    if role in ("obs", "next_obs") and isinstance(values, Mapping) and values:
        return {str(key): as_numbers(each, role, origin) for key, each in values.items()}
    if role in ("obs", "next_obs") and isinstance(values, tuple) and values:
        return tuple(as_numbers(each, role, origin) for each in values)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise origin.error(f"the rows of {origin.key(role)} differ in shape.") from error
    if array.dtype.kind not in "buif" or array.ndim == 0 or 0 in array.shape[1:]:
        raise origin.error(
            f"{origin.key(role)} must hold a row of numbers per step, but has type {array.dtype} "
            f"and shape {array.shape}."
        )
    return array


def as_column(values: Any, role: str, origin: Origin) -> np.ndarray:
    """One number per row."""
    array = as_numbers(values, role, origin)
    if array.size != len(array):
        raise origin.error(
            f"{origin.key(role)} has shape {array.shape}: one value per row is needed. If it holds "
            "several envs or episodes, load it with env_axis=1 for [time, env], or env_axis=0 for "
            "[env, time] (--env-axis)."
        )
    return array.reshape(-1)


def as_flags(values: Any, role: str, origin: Origin) -> np.ndarray:
    array = as_column(values, role, origin)
    origin.require(role, array, lambda x: (x == 0) | (x == 1), "is neither 0 nor 1.")
    return array.astype(bool)


def blank(values: Any) -> np.ndarray:
    """The rows that hold nothing but NaN."""
    leaves = [x.reshape(len(x), -1) for x in jax.tree.leaves(values)]
    found = np.isnan(leaves[0][:, 0])
    found[found] = np.all([np.isnan(x[found]).all(axis=1) for x in leaves], axis=0)
    return found


def require_finite(values: Any, role: str, origin: Origin) -> None:
    for leaf in jax.tree.leaves(values):
        if leaf.dtype.kind == "f":
            origin.require(
                role,
                leaf,
                lambda x: np.abs(x) <= _LARGEST,
                "is not a finite float32. Mend it, or remove that episode.",
            )


def require_one_length(columns: dict[str, Any], origin: Origin) -> int:
    base = "obs" if "obs" in columns else next(iter(columns))
    count = length(columns[base])
    for role, values in columns.items():
        for size in (len(x) if x.ndim else 0 for x in jax.tree.leaves(values)):
            if size != count:
                raise origin.error(
                    f"{origin.key(role)} has {size:,} rows, but {origin.key(base)} has {count:,}, "
                    f"so row {min(size, count)} is incomplete. Each needs a row per step."
                )
    return count


def checked(columns: dict[str, Any], origin: Origin) -> dict[str, Any]:
    """`columns` as arrays of one length, with finite values."""
    checks = {"reward": as_column} | dict.fromkeys(FLAGS, as_flags)
    result = {role: checks.get(role, as_numbers)(x, role, origin) for role, x in columns.items()}
    count = require_one_length(result, origin)
    if not 0 < count < 2**31:
        raise origin.error("it holds no steps." if count == 0 else "it has 2**31 rows or more.")
    for role, values in result.items():
        if role != "info":  # where infinity may well mean something
            require_finite(values, role, origin)
    return result


def assemble(
    rows: Rows, rules: episodes.Rules, observation_space: Any, action_space: Any
) -> dict[str, Any]:
    """The fields of a `Dataset`. `rows` is emptied, so that each array is freed once copied."""
    other_ids = rows.columns.pop(OTHER_IDS, {})
    no_successor = rows.columns.pop(NO_SUCCESSOR, None)
    columns = checked(rows.columns, rows.origin)
    rows.columns.clear()
    observation_space, action_space, origin = _spaces(
        rows, columns, observation_space, action_space
    )

    resets = rows.terminals_reset if rules.terminals_reset is None else rules.terminals_reset
    rules = dataclasses.replace(
        rules, endings=rules.endings or rows.endings, terminals_reset=resets
    )
    flags = {role: columns[role] for role in FLAGS if role in columns}
    terminated, last, notes = episodes.find(
        flags, columns["obs"], columns.get("next_obs"), rules, origin.name, rows.done_at_limits
    )
    if "reward" not in columns:
        columns["reward"] = np.zeros(len(last), np.float32)
        notes.append(NO_REWARDS)
    _require_one_env(other_ids, last, origin)
    starts = np.flatnonzero(np.roll(last, 1))
    returns = np.add.reduceat(columns["reward"], starts, dtype=np.float64).astype(np.float32)
    truncated = last & (~terminated | flags.get("truncated", False))

    # After a termination the next observation is never used, but a time limit needs it.
    lost = np.zeros_like(last) if "next_obs" in columns else last & ~terminated
    if rows.finals is not None:
        lost[rows.finals[0]] = False
    if no_successor is not None:
        lost = no_successor & ~terminated
    if lost.all():
        raise origin.error("no row has a next observation or a termination, so none can be used.")
    if lost.any():
        notes.append(
            f"Rows at time limits with no next observation are left out: {lost.sum():,}. Their "
            "rewards count in the returns."
        )
    kept = np.flatnonzero(~lost).astype(np.int32)
    new_last = np.roll(lost, -1) & ~last

    def take(spaces: Any, values: Any, index: np.ndarray = kept) -> Any:
        return map_spaces(
            lambda s, x: copy_rows(x, s.dtype, index).reshape(-1, *s.shape), spaces, values
        )

    info = sorted(columns.pop("info", {}).items())
    for name, x in info:
        spaces.require_exact(x, narrow(x.dtype), f"info[{name!r}]", origin, "Make it floats.")
    fields = {
        "action": take(action_space, columns.pop("action")),
        "reward": copy_rows(columns.pop("reward"), np.float32, kept),
        "terminated": copy_rows(terminated, bool, kept),
        "truncated": copy_rows(truncated | new_last, bool, kept),
        "_last": copy_rows(last | new_last, bool, kept),
        "episode_returns": copy_rows(returns, np.float32),
        "info": {name: copy_rows(x, narrow(x.dtype), kept) for name, x in info},
    }
    if "next_obs" in columns:
        fields["next_obs"] = take(observation_space, columns.pop("next_obs"))
    else:
        fields["next_obs"] = take(observation_space, columns["obs"], kept + ~last[kept])
        if rows.finals is not None:
            where = np.searchsorted(kept, rows.finals[0])
            for leaf, final in zip(
                *map(jax.tree.leaves, (fields["next_obs"], rows.finals[1])), strict=True
            ):
                leaf[where] = final.reshape(-1, *leaf.shape[1:])
    return fields | {
        "obs": take(observation_space, columns.pop("obs")),
        "observation_space": observation_space,
        "action_space": action_space,
        "_origin": origin.noting(*notes).select(kept),
    }


def _require_one_env(other_ids: dict[str, np.ndarray], last: np.ndarray, origin: Origin) -> None:
    for name, ids in other_ids.items():
        if (changes := (np.abs(np.diff(ids)) > 0) & ~last[:-1]).any():
            episode = list(origin.keys.get("episode", []))
            both = [name, *episode]
            raise origin.bad_row(
                repr(name),
                int(changes.argmax()) + 1,
                "changes within an episode. If it tells envs or episodes apart, pass "
                f"columns={{'episode': {both}}} (--columns episode={','.join(both)}). If not, pass "
                f"{{'episode': {episode or None}}} (episode={','.join(episode)}).",
            )


def _spaces(
    rows: Rows, columns: dict[str, Any], observation_space: Any, action_space: Any
) -> tuple[Any, Space, Origin]:
    """The user's, else the file's, else inferred. They are checked against the values."""
    origin = rows.origin
    whose = "observation_space" if observation_space else "its description"
    observation_space = (
        observation_space
        or rows.observation_space
        or spaces.infer_observation(columns["obs"], origin)
    )
    for role in "obs", "next_obs":
        if role in columns:
            columns[role] = spaces.arranged(observation_space, columns[role])
            spaces.check_fit(observation_space, columns[role], role, origin, whose)

    whose = "action_space" if action_space else "its description"
    stated = rows.action_space
    unbounded = isinstance(stated, Box) and not np.all(is_bounded(stated))
    action_space = action_space or (None if unbounded else stated)
    if action_space is None:
        discrete = False if unbounded else rows.discrete
        action_space, note = spaces.infer_action(columns["action"], discrete, origin)
        origin = origin.noting(note)
    action_space = spaces.for_actions(action_space, columns["action"])
    spaces.check_fit(action_space, columns["action"], "action", origin, whose)
    return observation_space, action_space, origin
