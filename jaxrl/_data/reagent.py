"""Reads ReAgent's tables, from before or after its timeline operator."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxrl._data import names, rows, tables, words
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows

NAME = "ReAgent"
_NEXT = "next_state_features"


def wrote(table: tables.Table) -> bool:
    return {"mdp_id", "sequence_number", "state_features"} <= set(table.header)


def read(table: tables.Table, given: names.Columns, decimal: str | None, origin: Origin) -> Rows:
    if not names.offers(table.header, "episode"):
        given = {"episode": ["mdp_id"], "step": ["sequence_number"]} | given
    numbers: dict[str, int] = {}

    def pieces(columns: list[str]) -> Iterator[Any]:
        for frame in table.pieces([*columns, "possible_actions", "not_terminal"]):
            if _NEXT in frame and "not_terminal" in frame:  # dense, with zeros for no next state
                frame = frame.assign(**{_NEXT: frame[_NEXT].where(frame["not_terminal"] != 0)})
            if "action" in frame and (numbers or _is_name(frame["action"].iloc[0])):
                offered = frame["possible_actions"].explode() if "possible_actions" in frame else []
                for name in filter(_is_text, [*offered, *frame["action"]]):
                    numbers.setdefault(name, len(numbers))
                frame = frame.assign(action=frame["action"].map(numbers))
            yield frame

    found = tables.read_table(dataclasses.replace(table, pieces=pieces), given, decimal, origin)
    if numbers and found.origin.keys["action"] == ["action"]:
        order = words.listed(list(numbers))
        found.origin = found.origin.noting(f"Actions are numbered from 0 in the order {order}.")
    return _with_empty_successors(found)


def _is_text(action: Any) -> bool:
    return isinstance(action, str) and bool(action)


def _is_name(action: Any) -> bool:
    return _is_text(action) and not re.fullmatch(r"[-+\d\s.,eE()[\]]+", action)


def _with_empty_successors(found: Rows) -> Rows:
    """The timeline leaves the next state of an episode's last row empty."""
    columns = found.columns
    now, then = (jax.tree.map(np.shape, columns.get(role)) for role in ("obs", "next_obs"))
    if now == then and "last" in columns:
        found.no_successor = empty = rows.blank(columns["next_obs"]) & (columns["last"] == 1)
        columns["next_obs"] = jax.tree.map(
            lambda now, then: np.where(empty, now.T, then.T).T, columns["obs"], columns["next_obs"]
        )
    return found
