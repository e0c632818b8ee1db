"""Reads LeRobot's tables, which versions 2 and 3 split into files differently but fill alike."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._data import rows
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows
from jaxrl._data.tables import words

INFO = "meta/info.json"


def described(table: Any, folder: Path, origin: Origin) -> tuple[Any, Origin]:
    """Without the observations that a data set's folder declares as pictures or text."""
    info = json.loads((folder / INFO).read_bytes())
    features = info["features"]
    observed = {
        key: each["dtype"] for key, each in features.items() if key.startswith("observation")
    }
    lost = [key for key, dtype in observed.items() if dtype in ("video", "image", "string")]
    if lost and len(lost) == len(observed):
        raise origin.error(
            f"its only observations are {words.listed(lost)}, and jaxrl reads no video, pictures "
            "or text from LeRobot. Decode them with LeRobot, and use Dataset.from_arrays."
        )
    origin = origin.noting(
        f"Video, pictures and text are left out: {words.listed(lost)}." if lost else "",
        f"{INFO} declares {info.get('total_episodes')} episodes, of which a download may be part.",
    )
    return dataclasses.replace(table, header=[n for n in table.header if n not in lost]), origin


def mend(found: Rows, table: Any) -> None:
    """Only `episode_index` ends an episode, although `done` may be set before its last frame."""
    columns = found.columns
    origin = found.origin
    if "final" in columns or not {"done", "last"} <= columns.keys():
        return
    last = columns["last"] == 1
    early = (columns["done"] == 1) & ~last
    if early.any() and last[np.roll(early, 1)].all():
        columns["final"] = np.roll(early, 1)
        found.origin = origin.noting(
            f"A last frame that follows {origin.key('done')} is padding, and gives only the final "
            f"observation: {early.sum():,}."
        )
    elif early.any():
        done = rows.as_flags(columns.pop("done"), "done", origin)
        columns.setdefault("terminated", done & (columns.get("truncated", 0) == 0))
        found.terminals_reset = False
        found.origin = origin.noting(
            f"{origin.key('done')} is set within episodes, so it stops bootstrapping but ends "
            "none. If it should not, pass endings='truncated' (--endings)."
        )
