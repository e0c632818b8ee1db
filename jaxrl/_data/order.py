"""Reads episodes out of ids and step numbers, and puts their rows in order."""

from typing import Any

import jax
import numpy as np

from jaxrl._data import rows
from jaxrl._data.origin import Origin

MARKS = ("episode", "step", "first")


def by_episode(columns: dict[str, Any], origin: Origin) -> tuple[dict[str, Any], Origin]:
    """`columns` with `MARKS` turned into `last`. Interleaved or shuffled rows are sorted.

    Steps may be NaN, as they can be in a row that holds only a final state.
    """
    columns = dict(columns)
    ids, step = columns.pop("episode", None), columns.pop("step", None)
    if ids is not None:
        rows.require_finite(ids, "episode", origin)
        order = _order(ids, step)
        if order is not None:
            columns, ids, step = jax.tree.map(lambda x: x[order], (columns, ids, step))
            origin = origin.select(order).noting(
                f"Rows were out of order, and are grouped by {origin.key('episode')}."
            )
    marks = [] if ids is None else [ids[1:] != ids[:-1]]
    if (first := columns.pop("first", None)) is not None:
        origin.require("first", first, lambda x: (x == 0) | (x == 1), "is neither 0 nor 1.")
        marks.append(first[1:] != 0)
    if step is not None:
        step = np.where(np.isnan(step.astype(float)), np.inf, step)
        if (restarts := step[1:] < step[:-1]).any():
            marks.append(restarts)
    if marks:
        last = np.append(np.any(marks, axis=0), True)
        columns["last"] = np.where(last, 1, columns["last"]) if "last" in columns else last
    if step is not None and "next_obs" not in columns:
        _require_every_step(step, columns.get("last"), origin)
    return columns, origin


def _order(ids: np.ndarray, step: np.ndarray | None) -> np.ndarray | None:
    """The rows by episode and step, or None if each episode's are together and in order."""
    together = np.count_nonzero(ids[1:] != ids[:-1]) + 1 == len(np.unique(ids))
    if step is not None and not (
        together and not ((step[1:] < step[:-1]) & (ids[1:] == ids[:-1])).any()
    ):
        order = np.lexsort((step, ids))
        repeats = (np.diff(ids[order]) == 0) & (np.diff(step[order]) == 0)
        if not repeats.any():  # if they do, an id serves several episodes
            return order
    return None if together else np.argsort(ids, kind="stable")


def _require_every_step(step: np.ndarray, last: np.ndarray | None, origin: Origin) -> None:
    """A row's successor is the next row only if none is missing or repeated."""
    with np.errstate(invalid="ignore"):
        strides = np.diff(step)
    within = np.isfinite(strides) & (True if last is None else last[:-1] == 0)
    odd = within & (strides != 1)
    if 0 < odd.sum() < within.sum() / 2:
        row = int(odd.argmax()) + 1
        raise origin.bad_row(
            origin.key("step"),
            row,
            f"holds {step[row]:g} after {step[row - 1]:g}, so a row is missing or repeated. If "
            "not, pass columns={'step': None} (--columns step=).",
        )
