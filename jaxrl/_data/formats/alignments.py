"""How a file's rows relate to steps.

An alignment is named as in RLDS, by the order in time of a row's state, action and reward. In all
but "steps", an episode's last row is no step, and an ending is flagged in that row.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._data import rows
from jaxrl._data.rows import Rows
from jaxrl._data.tables import order


class Alignment(NamedTuple):
    description: str
    late: tuple[str, ...] = ()  # the roles that a step has in the next row
    dummies: tuple[tuple[str, str], ...] = ()  # the rows and roles that its writers leave at zero


ALIGNMENTS = {
    "steps": Alignment("each row is a step"),
    "sar": Alignment(
        "an episode's last row holds only the final observation",
        dummies=(("last", "action"), ("last", "reward")),
    ),
    "rsa": Alignment(
        "a row holds the reward of the previous step",
        ("reward", "continues"),
        (("first", "reward"), ("last", "action")),
    ),
    "ars": Alignment(
        "a row holds the action and reward of the previous step",
        ("action", "reward", "continues"),
        (("first", "action"), ("first", "reward")),
    ),
}


def mark_lone_states(columns: dict[str, Any]) -> None:
    """A row with a state alone, after an episode's last step, is that step's next observation."""
    alone = rows.blank([columns[role] for role in ("action", "reward") if role in columns])
    if not alone.any():
        return
    alone &= ~rows.blank(columns["obs"])
    flags = {role: columns[role] == 1 for role in rows.FLAGS if role in columns}
    ends = np.any([np.arange(len(alone)) == len(alone) - 1, *flags.values()], axis=0)
    if "last" in flags:
        final = alone & flags["last"] & ~np.roll(flags["last"], 1)
    else:
        final = alone & (ends | np.roll(ends, 1))
    final[0] = False
    rows.mark(columns, "final", final & ~np.roll(alone, 1))  # Other gaps are reported as NaN.


def _shift(columns: dict[str, Any], late: tuple[str, ...]) -> None:
    """Makes steps of rows that each describe an observation."""
    if "last" in columns:
        final = (columns["last"] == 1) | (columns.get("cut", 0) == 1)
    else:
        final = order.ending_rows(columns) | (columns.get("continues", 1) == 0)
    final[-1:] = True
    for role in columns.keys() & {*late, "terminated", "truncated", "done"}:
        columns[role] = np.roll(columns[role], -1, axis=0)
        columns[role][final] = 0
    columns["final"] = final


def to_steps(found: Rows, alignment: Alignment) -> None:
    """Leaves a row for each step. A `final` row gives only the observation after the last."""
    columns = found.columns
    if alignment.dummies:
        _shift(columns, alignment.late)
    if not np.any(final := columns.pop("final", False)):
        return
    steps = np.flatnonzero(~final)
    before = np.append(final[1:], False) & ~final
    states = jax.tree.map(lambda x: x[np.roll(before, 1)], columns["obs"])
    rows.require_finite(states, "obs", found.origin.select(np.flatnonzero(before) + 1))
    for role in columns.keys() & rows.FLAGS:  # which may stand in either row
        rows.mark(columns, role, before & np.roll(columns[role] == 1, -1))
    rows.mark(columns, "last", before & (columns.get("cut", 0) == 0))
    found.keep(steps)
    found.finals = None if "next_obs" in columns else (np.flatnonzero(before[steps]), states)
