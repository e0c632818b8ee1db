"""Reads any source by its layout: which rows are in use, their order, and how they align."""

from typing import Any, NamedTuple

import numpy as np

from jaxrl._data import rows, spaces
from jaxrl._data.formats import alignments, layouts, stretches, unused
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows, Source, Values
from jaxrl._data.tables import names, order, pairs, words


class Options(NamedTuple):
    """What the user says of a file. `data.load` describes them."""

    columns: names.Columns
    decimal: str | None = None
    layout: str | None = None
    env_axis: int | None = None
    max_episode_steps: int | None = None


def read(source: Source, options: Options, origin: Origin) -> Rows:
    known = source.layout or options.layout
    candidates = [known] if known else layouts.candidates(source, options.columns)
    layout = layouts.LAYOUTS[candidates[0]]
    given = layout.given(source.header, options.columns)
    by_file = origin.episodes is not None and not source.layout and names.FILE not in source.header
    # A single number, such as a discount, has a role only if it is given one.
    named = set().union(*given.values())
    header = [n for n in source.header if source.shape(n) != () or source.layout or n in named]
    found = names.assign(header + [names.FILE] * (by_file and names.FILE in named), given, origin)
    settled = {"valid": layout.valid, "max_episode_steps": options.max_episode_steps}
    others = unused.of_account(source, found, given, {r for r, x in settled.items() if x}, origin)
    if by_file and "episode" not in given and not found.keys() & {"next_obs", "step"}:
        others.setdefault("ids", []).append(names.FILE)  # Nothing shows if an episode runs on.
    parts, origin = source.read(
        found | others, given, options.decimal, origin.replace(keys=found | others)
    )

    is_whole = "" in parts
    if is_whole:
        values, ends, origin = stretches.in_use(
            parts.pop(""), source, layout, options.env_axis, origin
        )
    else:
        values, ends, origin = stretches.joined(parts, "next_obs" in given, origin)
    if len(ends) > 1 and "episode" in values:  # Each env or file may count its own.
        values["episode"].append(np.searchsorted(ends, np.arange(ends[-1] + 1)))
    columns = _columns(values, given, origin)
    if not known:
        layout = layouts.settled(candidates, columns, np.append(0, ends[:-1] + 1), origin)
    if "valid" not in given and layout.valid is None:
        stretches.require_filled(columns, ends, origin)
    if len(ends) > 1 or not is_whole:
        rows.mark(columns, "cut" if is_whole or "done" in columns else "last", ends)

    alignment = alignments.ALIGNMENTS[layout.alignment]
    roles = "; ".join(f"{role} is {origin.key(role)}" for role in found)
    rest = words.listed(names.rest(source.header, found))
    origin = origin.replace(format=", ".join(filter(None, [layout.title, source.format]))).noting(
        f"Columns: {roles}." + (f" Unused: {rest}." if rest else ""),
        f"As in {layout.title}, {alignment.description}." if alignment.dummies else "",
        layout.note,
    )
    result = Rows(
        *order.by_episode(columns, origin),
        terminals_reset=layout.terminals_reset,
        done_at_limits=layout.done_at_limits,
        normalized_actions=layout.normalized_actions,
    )
    del columns  # so that each array is freed once it is copied
    alignments.mark_lone_states(result.columns)
    layout.mend(result, source)
    stretches.leave_out_invalid(result)
    alignments.to_steps(result, alignment)
    _mark_terminations(result)
    stretches.cut_at_gaps(result)
    result.endings = None if "terminated" in result.columns else layout.endings
    return result


def _columns(values: Values, given: names.Columns, origin: Origin) -> dict[str, Any]:
    """One array for each role, or for observations maybe a dict. `values` is emptied."""
    keys = origin.keys
    ids = dict(zip(keys.get("ids", []), values.pop("ids", []), strict=True))
    columns: dict[str, Any] = {rows.OTHER_IDS: ids}
    for role in list(values):
        parts = values.pop(role)
        if role in ("step", "time"):
            parts = [order.as_steps(parts[0], is_alone="episode" not in keys)]
        if role == "action":
            parts[0] = spaces.by_feature_id(parts[0])
        if role == "action" and isinstance(parts[0], dict):
            raise origin.error(
                f"{origin.key(role)} holds dicts of {words.listed(list(parts[0]))}, but an action "
                "is one array. Write it as a list, or as a column for each number."
            )
        parts = [rows.as_numbers(part, role, origin) for part in parts]
        if role == "obs" and names.may_hold_successors(keys, given):
            pairs.require_no_successors(keys[role], parts, origin)
        if role in ("obs", "next_obs"):
            named = keys["obs"] if len(parts) == len(keys["obs"]) else keys[role]
            columns[role] = spaces.side_by_side(named, parts)
        elif role in ("action", "info"):
            columns[role] = parts[0] if len(parts) == 1 else spaces.flattened(parts)
        else:
            parts = [rows.as_column(part, role, origin) for part in parts]
            columns[role] = parts[0] if len(parts) == 1 else np.column_stack(parts)
    if not rows.length(columns["obs"]):
        raise origin.error("it holds no steps.")
    # Gym's wrapper writes this at a time limit alone, where `done` is set too.
    if not np.isnan(limit := columns.pop("limit", np.nan)).all():
        columns["truncated"] = limit == 1
        if "terminated" in columns:
            columns["terminated"] = np.where(limit == 1, 0, columns["terminated"])
    return columns


def _mark_terminations(found: Rows) -> None:
    """From a flag or a discount that is 0 at them."""
    columns = found.columns
    origin = found.origin
    if (goes_on := columns.pop("continues", None)) is None:
        return
    origin.require("continues", goes_on, lambda x: (x >= 0) & (x <= 1), "is not from 0 to 1.")
    stops = (goes_on == 0) & (columns.get("truncated", 0) == 0)
    # OGBench's masks are 0 wherever the task is done, and its episodes go on.
    flags = ("terminated",) if found.terminals_reset is False else ("terminated", "done", "last")
    flag = next((role for role in flags if role in columns), "terminated")
    columns.setdefault("terminated", stops)
    if (unflagged := stops & (columns[flag] == 0)).any():
        raise origin.bad_row(
            origin.key("continues"),
            int(unflagged.argmax()),
            "is 0, as at a termination, but no other key ends an episode there. If it says nothing "
            "of endings, pass columns={'continues': None} (--columns continues=). If the others "
            f"do not, pass {{{flag!r}: None}}.",
        )
