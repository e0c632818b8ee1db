"""Reads ReAgent's tables, from before or after its timeline operator."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxrl._data import rows
from jaxrl._data.rows import Rows
from jaxrl._data.tables import words

KEYS = "mdp_id sequence_number state_features"
_NEXT = "next_state_features"


def of_table(table: Any) -> Any:
    """With its actions' names as numbers. Any other table is left as it is."""
    if not set(KEYS.split()) <= set(table.header):
        return table
    numbers: dict[str, int] = {}

    def pieces(columns: dict[str, str]) -> Iterator[Any]:
        for frame in table.pieces({"possible_actions": "", "not_terminal": ""} | columns):
            if _NEXT in frame and "not_terminal" in frame:  # dense, with zeros for no next state
                frame = frame.assign(**{_NEXT: frame[_NEXT].where(frame["not_terminal"] != 0)})
            if "action" in frame and (numbers or _is_name(frame["action"].iloc[0])):
                offered = frame["possible_actions"].explode() if "possible_actions" in frame else []
                for name in filter(_is_text, [*offered, *frame["action"]]):
                    numbers.setdefault(name, len(numbers))
                frame = frame.assign(action=frame["action"].map(numbers))
            yield frame

    return dataclasses.replace(table, pieces=pieces, actions=numbers)


def _is_text(action: Any) -> bool:
    return isinstance(action, str) and bool(action)


def _is_name(action: Any) -> bool:
    return _is_text(action) and not re.fullmatch(r"[-+\d\s.,eE()[\]]+", action)


def mend(found: Rows, table: Any) -> None:
    """The timeline leaves the next state of an episode's last row empty."""
    columns = found.columns
    now, then = (jax.tree.map(np.shape, columns.get(role)) for role in ("obs", "next_obs"))
    if now == then and "last" in columns:
        empty = rows.blank(columns["next_obs"]) & (columns["last"] == 1)
        columns[rows.NO_SUCCESSOR] = empty
        columns["next_obs"] = jax.tree.map(
            lambda now, then: np.where(empty, now.T, then.T).T, columns["obs"], columns["next_obs"]
        )
    if getattr(table, "actions", None):
        order = words.listed(list(table.actions))
        found.origin = found.origin.noting(f"Actions are numbered from 0 in the order {order}.")
