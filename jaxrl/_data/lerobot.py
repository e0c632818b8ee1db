"""Reads LeRobot's tables, which versions 2 and 3 split into files differently but fill alike."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from jaxrl._core.errors import warn
from jaxrl._data import names, rows, tables, words
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows

NAME = "LeRobot"
INFO = "meta/info.json"


def described(table: tables.Table, folder: Path, origin: Origin) -> tuple[tables.Table, Origin]:
    """Without the observations that a data set's folder declares as pictures or text."""
    features = json.loads((folder / INFO).read_bytes())["features"]
    observed = {
        key: each["dtype"] for key, each in features.items() if key.startswith("observation")
    }
    lost = [key for key, dtype in observed.items() if dtype in ("video", "image", "string")]
    if lost and len(lost) == len(observed):
        raise origin.error(
            f"its only observations are {words.listed(lost)}, and jaxrl reads no video, pictures "
            "or text from LeRobot. Decode them with LeRobot, and use Dataset.from_arrays."
        )
    if lost:
        origin = origin.noting(f"Video, pictures and text are left out: {words.listed(lost)}.")
    return dataclasses.replace(table, header=[n for n in table.header if n not in lost]), origin


def noting_missing(found: Rows, folder: Path) -> Rows:
    """LeRobot can download some episodes of a set, so fewer are no fault."""
    declared = json.loads((folder / INFO).read_bytes()).get("total_episodes", 0)
    if (count := int(np.sum(found.columns.get("last", declared)))) < declared:
        note = f"It holds {count:,} episodes of the {declared:,} that {INFO} declares."
        warn(f"{found.origin.name}: {note}")
        found.origin = found.origin.noting(note)
    return found


def wrote(table: tables.Table) -> bool:
    observed = any(name.startswith("observation.") for name in table.header)
    return observed and {"episode_index", "frame_index"} <= set(table.header)


def read(table: tables.Table, given: names.Columns, decimal: str | None, origin: Origin) -> Rows:
    usual: names.Columns = {} if names.offers(table.header, "reward") else {"reward": []}
    for role in "terminated", "truncated":
        if f"next.{role}" in table.header:
            usual[role] = [f"next.{role}"]
    found = tables.read_table(table, usual | given, decimal, origin)
    if found.finals is None and {"done", "last"} <= found.columns.keys():
        found = _within_episodes(found)
    return dataclasses.replace(found, done_at_limits=True)


def _within_episodes(found: Rows) -> Rows:
    """Only `episode_index` ends an episode, although `done` may be set before its last frame."""
    columns, origin = found.columns, found.origin
    last = columns["last"] == 1
    early = (columns["done"] == 1) & ~last
    if not early.any():
        return found
    if last[np.roll(early, 1)].all():
        note = (
            f"A last frame that follows {origin.key('done')} is padding, and gives only the final "
            f"observation: {early.sum():,}."
        )
        return rows.with_final_states(columns, np.roll(early, 1), origin.noting(note))
    done = rows.as_column(columns.pop("done"), "done", origin)
    columns.setdefault("terminated", done & (columns.get("truncated", 0) == 0))
    note = (
        f"{origin.key('done')} is set within episodes, so it stops bootstrapping but ends none. If "
        "it should not, pass endings='truncated' (--endings)."
    )
    return Rows(columns, origin.noting(note), terminals_reset=False)
