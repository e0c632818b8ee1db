"""Finds the stretches of rows that follow one another: each env's, episode's or file's."""

from typing import Any

import jax
import numpy as np

from jaxrl._data import episodes, rows
from jaxrl._data.formats.layouts import Layout
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows, Source, Values
from jaxrl._data.tables import order


def in_use(
    values: Values, source: Source, layout: Layout, axis: int | None, origin: Origin
) -> tuple[Values, np.ndarray, Origin]:
    """The rows that have been filled, oldest first and env by env, and where each env's end."""
    stretches: list[Any] = layout.valid(source) if layout.valid else []
    if "valid" in values and np.ndim(values["valid"][0]) == 0:
        stretches = [np.arange(int(values.pop("valid")[0]))]
    count = rows.require_one_length(values, origin)
    if axis is None and min(map(np.ndim, jax.tree.leaves(values))) > 1:
        axis = layout.env_axis
    if any(each.max(initial=0) >= count for each in stretches):
        raise origin.error(f"it has {count:,} rows, but says that more are in use.")
    if axis is not None:
        shapes = {x.shape[:2] for x in jax.tree.leaves(values)}
        if len(shapes) > 1 or len(shape := shapes.pop()) < 2:
            raise origin.error(f"with env_axis={axis}, all arrays must share their first two axes.")
        grid = np.moveaxis(np.arange(np.prod(shape)).reshape(shape), axis, 0)
        stretches = [env[times] for env in grid for times in stretches or [slice(None)]]
        values = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), values)
    if stretches:
        index = np.concatenate(stretches)
        values = jax.tree.map(lambda x: x[index], values)
        origin = origin.select(index)
    return values, np.cumsum([len(x) for x in stretches if len(x)] or [count]) - 1, origin


def joined(
    parts: dict[str, Values], may_lack_finals: bool, origin: Origin
) -> tuple[Values, np.ndarray, Origin]:
    """Parts end to end, and where each ends. An observation more than steps gets a `final` row."""
    steps = {label: rows.length(part["action"]) for label, part in parts.items()}
    if not (labels := [label for label in parts if steps[label]]):
        raise origin.error("it holds no steps.")
    finals = [rows.length(parts[label]["obs"]) == steps[label] + 1 for label in labels]
    is_needed = any(finals) and not may_lack_finals
    for label, has_final in zip(labels, finals, strict=True):
        part = parts[label]
        here = origin.within(label)
        is_last = np.arange(steps[label]) == steps[label] - 1

        def padded(x: np.ndarray, is_last: Any = is_last, has_final: bool = has_final) -> Any:
            x = x if x.ndim else np.where(is_last, x, 0)  # an episode's one flag
            return np.concatenate([x, x[-1:]]) if has_final else x

        part |= jax.tree.map(padded, {role: x for role, x in part.items() if role != "obs"})
        rows.require_one_length(part, here)
        shapes = jax.tree.map(lambda x: x.shape[1:], (parts[labels[0]], part))
        if shapes[0] != shapes[1]:
            raise here.error(f"its arrays are shaped unlike those of {labels[0]}.")
        terminates = np.any(part.get("terminated", [[False]])[0][-1])
        if is_needed and not (has_final or terminates):
            raise here.error(
                "it lacks the final observation that others have, so its last step has no "
                "successor. To leave such steps out, pass columns={'next_obs': None}."
            )

    values = {
        role: jax.tree.map(lambda *x: np.concatenate(x), *(parts[n].pop(role) for n in labels))
        for role in list(parts[labels[0]])
    }
    lengths = np.array([steps[label] for label in labels])
    ends = np.cumsum(lengths + finals) - 1
    values["final"] = [np.isin(np.arange(ends[-1] + 1), ends[finals])]
    origin = origin.select(np.cumsum(~values["final"][0]) - 1)
    return values, ends, origin.replace(episodes=(np.cumsum(lengths) - lengths, labels))


def require_filled(columns: dict[str, Any], ends: np.ndarray, origin: Origin) -> None:
    """Raise at the zeros that a buffer or padding leaves, at an end or where `continues` is 0."""
    ends = np.union1d(ends, np.flatnonzero(np.equal(columns.get("continues", 1), 0)))
    ends = ends[ends > 0]
    arrays = jax.tree.leaves([columns.get(r) for r in ("obs", "next_obs", "action", "reward")])
    if arrays[0].dtype.kind != "f" and arrays[0][0].size == 1:
        return  # State 0 is as likely as any.
    for x in arrays:
        ends = ends[~np.any([x[ends], x[ends - 1]], axis=(0, *range(2, x.ndim + 1)))]
    if len(ends):
        raise origin.bad_row(
            origin.key("obs"),
            ends[0],
            "and the row before are all zeros, so they may never have been filled. Name the key "
            "that marks or counts the rows in use with columns={'valid': ...}. If they are steps, "
            "pass {'valid': None} (--columns valid=).",
        )


def leave_out_invalid(found: Rows) -> None:
    if (valid := found.columns.pop("valid", None)) is not None:
        valid = rows.as_flags(valid, "valid", found.origin)
        rows.mark(found.columns, "cut", np.roll(~valid, -1))
        found.keep(
            np.flatnonzero(valid), f"Rows that are not valid are left out: {np.sum(~valid):,}."
        )


def cut_at_gaps(found: Rows) -> None:
    """An episode runs on in another file only if its next observation is the first one there."""
    columns = found.columns
    origin = found.origin
    marked = columns.keys() & {"last", "truncated"}  # without these, any gap ends an episode
    if origin.episodes is None or origin.numbers is None or not marked:
        return
    now, then = (jax.tree.map(np.shape, columns.get(role)) for role in ("obs", "next_obs"))
    if now != then:
        return  # to be reported with the spaces
    gaps = episodes.jumps_after(columns["obs"], columns["next_obs"]) & ~order.ending_rows(columns)
    gaps[:-1] &= np.diff(np.searchsorted(origin.episodes[0], origin.places, side="right")) != 0
    if gaps.any():
        rows.mark(columns, "last", gaps)
        found.origin = origin.noting(
            f"Episodes are cut where the next file does not follow on: {gaps.sum():,}. If a file "
            "is missing or out of order, list them all in order."
        )
