"""Reads episodes out of ids and step numbers, and puts their rows in order."""

from typing import Any

import jax
import numpy as np

from jaxrl._data import rows
from jaxrl._data.origin import Origin


def by_episode(columns: dict[str, Any], origin: Origin) -> tuple[dict[str, Any], Origin]:
    """`columns` with ids, steps and starts turned into `last`, and with their rows sorted.

    Steps may be NaN, as they can be in a row that holds only a final state.
    """
    ids = columns.pop("episode", None)
    step = columns.pop("step", None)
    time = columns.pop("time", None)
    if ids is not None:
        rows.require_finite(ids, "episode", origin)
        ids = _combined(ids) if ids.ndim > 1 else ids
        for name, envs in columns.get(rows.OTHER_IDS, {}).items():
            if step is not None and _share_ids(envs, ids, step):
                ids = _combined(ids, envs)
                episode = [*origin.keys["episode"], name]
                origin = origin.replace(keys={**origin.keys, "episode": episode})
    if time is not None and _falls(time, ids, ending_rows(columns)):
        step = time
        origin = origin.replace(keys={**origin.keys, "step": origin.keys["time"]})
    order = _one_episode(step, ending_rows(columns)) if ids is None else _order(ids, step)
    if order is not None:
        columns, ids, step = jax.tree.map(lambda x: x[order], (columns, ids, step))
        how = (
            "sorted by " + origin.key("step")
            if ids is None
            else "grouped by " + origin.key("episode")
        )
        origin = origin.select(order).noting(f"Rows were out of order, and are {how}.")
    marks = [] if ids is None else [ids[1:] != ids[:-1]]
    if (first := columns.pop("first", None)) is not None:
        marks.append(rows.as_flags(first, "first", origin)[1:])
    if step is not None:
        step = np.where(np.isnan(step.astype(float)), np.inf, step)
        _require_one_sequence(step, np.any([ending_rows(columns)[:-1], *marks], axis=0), origin)
        if (restarts := step[1:] < step[:-1]).any():
            marks.append(restarts)
    if marks:
        rows.mark(columns, "last", np.append(np.any(marks, axis=0), True))
        _require_oldest_first(columns, origin)
    if step is not None and "next_obs" not in columns:
        _require_every_step(step, columns.get("last", 0) + columns.get("cut", 0), origin)
    return columns, origin


def ending_rows(columns: dict[str, Any]) -> np.ndarray:
    """The rows that are flagged, or hold only a final state."""
    flags = [columns[role] == 1 for role in rows.FLAGS if role in columns]
    return np.any([rows.blank(columns["action"]), *flags], axis=0)


def codes(ids: np.ndarray) -> np.ndarray:
    """Small numbers in the order of `ids`, which may be text or too large for floats."""
    found = np.unique(ids, return_inverse=True)[1].reshape(ids.shape)
    return np.where(np.isfinite(ids), found, ids) if ids.dtype.kind == "f" else found


def as_steps(step: Any, is_alone: bool) -> Any:
    """Times as numbers. With no ids beside them they are of one sequence, and so are counted."""
    if not isinstance(step, np.ndarray) or step.dtype.kind not in "mM":
        return step
    since = (step - np.nanmin(step)) / np.timedelta64(1, "us")
    return codes(since) if is_alone else since


def _falls(time: np.ndarray, ids: np.ndarray | None, ends: np.ndarray) -> bool:
    """Whether it does within an episode."""
    ids = np.zeros(len(time), bool) if ids is None else ids
    order = np.argsort(ids, kind="stable")
    time, ids, ends = (x[order] for x in (time, ids, ends))
    return bool(((time[1:] < time[:-1]) & (ids[1:] == ids[:-1]) & ~ends[:-1]).any())


def _combined(*ids: np.ndarray) -> np.ndarray:
    return np.unique(np.column_stack(ids), axis=0, return_inverse=True)[1].reshape(-1)


def _together(ids: np.ndarray) -> bool:
    return bool(np.count_nonzero(ids[1:] != ids[:-1]) + 1 == len(np.unique(ids)))


def _share_ids(envs: np.ndarray, ids: np.ndarray, step: np.ndarray) -> bool:
    """Whether an episode's steps come twice, interleaved, and once for each of `envs`."""
    if np.isnan(envs).any() or not np.ptp(envs):
        return False
    both = _combined(ids, envs)
    if _together(both[np.argsort(ids, kind="stable")]):
        return False
    return _repeats(ids, step) and not _repeats(both, step)


def _repeats(ids: np.ndarray, step: np.ndarray) -> bool:
    order = np.lexsort((step, ids))
    return bool(((np.diff(ids[order]) == 0) & (np.diff(step[order]) == 0)).any())


def _one_episode(step: np.ndarray | None, ends: np.ndarray) -> np.ndarray | None:
    """The rows by step, if they are one episode that is reversed or shuffled."""
    if step is None or not (falls := step[1:] < step[:-1]).any():
        return None
    if ends[np.append(falls, True)].all():  # whole episodes, in any order
        return None
    order = np.argsort(step)
    # A single fall, with no leap, may as well be the end of an episode and the start of another.
    leaps = step[1:] > step[:-1] + 1
    shuffled = (np.diff(step[order]) == 1).all() and (falls.sum() > 1 or leaps.any())
    return order if shuffled or falls.all() else None


def _order(ids: np.ndarray, step: np.ndarray | None) -> np.ndarray | None:
    """The rows by episode and step, or None if each episode's are together and in order."""
    together = _together(ids)
    if step is not None:
        in_order = together and not ((step[1:] < step[:-1]) & (ids[1:] == ids[:-1])).any()
        if not in_order and not _repeats(ids, step):  # if they do, an id serves several episodes
            return np.lexsort((step, ids))
    return None if together else np.argsort(ids, kind="stable")


def _require_one_sequence(step: np.ndarray, ends: np.ndarray, origin: Origin) -> None:
    """Steps must rise, unless all falls are where an episode `ends`, or all are to the start."""
    with np.errstate(invalid="ignore"):
        strides = np.diff(step)
    known = np.isfinite(strides)
    rises = known & (strides > 0)
    falls = known & (strides < 0)
    odd = known & ~ends & (strides == 0) & (rises & ~ends).any()
    if (falls & ~ends).any():
        # A clock starts near its least value, and a counter at it.
        tick = np.median(strides[rises]) if rises.any() else 0
        slack = tick / 2 if tick != 1 and (step[np.isfinite(step)] % 1).any() else 0
        odd |= falls & (step[1:] > step.min() + slack)
    if odd.any():
        row = int(odd.argmax()) + 1
        raise origin.bad_row(
            origin.key("step"),
            row,
            f"holds {step[row]:g} after {step[row - 1]:g} in one episode, so a row is repeated or "
            "the order is unclear. If several envs were logged, list all that identifies an "
            "episode, as in columns={'episode': ['env', 'episode']} (--columns "
            "episode=env,episode). If it does not order the rows, pass columns={'step': None} "
            "(--columns step=).",
        )


def _require_oldest_first(columns: dict[str, Any], origin: Origin) -> None:
    last = columns["last"] == 1
    first = np.roll(last, 1)
    early = first & ~last & ~np.roll(rows.blank(columns["action"]), -1)  # with a step to follow
    flags = {r: columns[r] == 1 for r in ("terminated", "truncated", "done") if r in columns}
    if any((flag & ~first).any() for flag in flags.values()):
        return
    for role, flag in flags.items():
        if (flag & early).any():
            raise origin.bad_row(
                origin.key(role),
                int((flag & early).argmax()),
                "marks an episode's first row, and it marks no later one. If rows are newest "
                "first, reverse them or name what orders them with columns={'step': ...}. If it "
                f"marks starts, pass {{'first': {origin.key(role)}, {role!r}: None}}.",
            )


def _require_every_step(step: np.ndarray, last: Any, origin: Origin) -> None:
    """A row's successor is the next row only if none is missing or repeated."""
    with np.errstate(invalid="ignore"):
        strides = np.diff(step)
    within = np.isfinite(strides) & (np.broadcast_to(last, step.shape)[:-1] == 0)
    odd = within & (strides != 1)
    if 0 < odd.sum() < within.sum() / 2:
        row = int(odd.argmax()) + 1
        raise origin.bad_row(
            origin.key("step"),
            row,
            f"holds {step[row]:g} after {step[row - 1]:g}, so a row is missing or repeated. If "
            "not, pass columns={'step': None} (--columns step=).",
        )
