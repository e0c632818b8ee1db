"""Works out where episodes end and why, from whichever marks a file has."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl._data.arrays import rows_differ
from jaxrl._utils.errors import ConfigError, unknown, warn, whole

FLAGS = ("terminated", "truncated", "done", "last", "cut")
ENDINGS = ("terminated", "truncated", "by_length")


@dataclasses.dataclass(frozen=True)
class Rules:
    """What the user says of a file's episodes. `data.load` describes the fields."""

    endings: str | None = None
    max_episode_steps: int | None = None
    terminals_reset: bool | None = None

    def __post_init__(self) -> None:
        if self.endings not in (None, *ENDINGS):
            raise unknown("endings", self.endings, ENDINGS)
        if self.max_episode_steps is not None:
            limit = whole("max_episode_steps", self.max_episode_steps)
            object.__setattr__(self, "max_episode_steps", limit)
        if self.terminals_reset not in (None, True, False):
            raise ConfigError(f"terminals_reset={self.terminals_reset!r} must be True or False.")


def find(
    flags: dict[str, np.ndarray],
    obs: Any,
    next_obs: Any,
    rules: Rules,
    name: str,
    done_at_limits: bool,
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Returns `(terminated, last, notes)`, where `last` marks each episode's last row.

    `flags` may hold `terminated`, `truncated`, and `done` and `last`, which give no reason. `cut`
    marks where only the recording stops.
    """
    nowhere = np.zeros(len(jax.tree.leaves(obs)[0]), bool)
    terminated, truncated, done, marked, cut = (flags.get(role, nowhere) for role in FLAGS)
    last = truncated | done | marked | cut
    notes = []

    resets = rules.terminals_reset
    if resets is None and _runs_on(terminated, last, obs):
        resets = False
        notes.append(
            "Terminal flags come in runs with no reset, as in antmaze, so they stop bootstrapping "
            "but end no episode. If they do end one, pass terminals_reset=True (--terminals-reset)."
        )
    if resets is not False:
        last |= terminated

    if not flags.keys() & {"truncated", "last"}:
        jumps = None if next_obs is None else jumps_after(obs, next_obs)
        if jumps is not None and jumps.mean() <= 0.5:
            if (jumps & ~last).any():
                notes.append("An episode is taken to end wherever the next row does not follow on.")
            last |= jumps
        elif "done" not in flags and rules.max_episode_steps is None:
            notes.append(
                "Nothing marks time limits, so rows are taken to follow on until a termination. If "
                "there was a limit, pass max_episode_steps= (--max-episode-steps)."
            )
    if rules.max_episode_steps is not None:
        last |= _steps_taken(last) % rules.max_episode_steps == 0

    # Without a terminal flag, an ending that is no marked time limit is all there is to go by.
    ended = (
        terminated if "terminated" in flags else (done if "done" in flags else marked) & ~truncated
    )
    tells_why = flags.keys() & {"terminated", "truncated"} or (
        "done" in flags and not done_at_limits and (last & ~done & ~cut)[:-1].any()
    )
    if rules.endings == "terminated":
        ended = ended | (last & ~truncated & ~cut)
    last[-1] = True
    lengths = np.diff(np.flatnonzero(last), prepend=-1)
    longest = lengths.max()
    common = longest > 1 and (lengths == longest).sum() > 1
    limit = rules.max_episode_steps or (longest if common else 0)

    if rules.endings == "truncated":
        ended = nowhere
    elif rules.endings == "by_length" or (rules.endings is None and not tells_why and ended.any()):
        ended = ended.copy()
        ended[np.flatnonzero(last)[lengths == limit]] = False
        limits = f"the {(lengths == limit).sum():,} of {limit:,} steps for time limits, and "
        notes.append(
            f"The file does not say why episodes ended. Of {len(lengths):,}, jaxrl takes "
            f"{limits if limit else ''}{ended.sum():,} for terminations. If that is wrong, pass "
            "endings='terminated' or 'truncated' (--endings)."
        )
        if rules.endings is None and rules.max_episode_steps is None:
            warn(f"{name}: {notes[-1]}")
    elif rules.endings is None and common and lengths.min() == longest and ended[last].all():
        notes.append(
            f"Every episode is marked as terminating after exactly {longest:,} steps. If that is "
            "a time limit, pass endings='truncated' (--endings)."
        )
    return ended, last, notes


def jumps_after(obs: Any, next_obs: Any) -> np.ndarray:
    """The rows whose next observation is not the next row's."""
    jumps = jax.tree.map(lambda now, then: rows_differ(now[1:], then[:-1]), obs, next_obs)
    return np.append(np.any(jax.tree.leaves(jumps), axis=0), False)


def _steps_taken(last: np.ndarray) -> np.ndarray:
    """For each row, its number within its episode, from 1."""
    count = np.arange(1, len(last) + 1)
    return count - np.maximum.accumulate(np.where(np.roll(last, 1), count - 1, 0))


def _runs_on(terminated: np.ndarray, last: np.ndarray, obs: Any) -> bool:
    """Whether most terminal flags have a neighbour, and the state moves on from them as usual."""
    inside = np.flatnonzero((terminated & ~last)[:-1])
    paired = terminated[inside + 1] | terminated[inside - 1]
    if not last.any() or not len(inside) or paired.mean() <= 0.5:
        return False
    ordinary = np.flatnonzero(~(terminated | last)[:-1])

    def stride(rows: np.ndarray) -> float:
        rows = rows[:: len(rows) // 1000 + 1]
        moves = [np.abs(x[rows + 1].astype(float) - x[rows]) for x in jax.tree.leaves(obs)]
        return float(np.median(sum(move.reshape(len(rows), -1).sum(axis=1) for move in moves)))

    return len(ordinary) > 0 and stride(inside) <= 3 * stride(ordinary)
