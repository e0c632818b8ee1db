"""Splits rows that hold many steps: RLlib's sample batches, and RLDS's episodes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl._data.origin import Origin
from jaxrl._data.tables import cells, tables

# These have a value for each step. Others, such as seq_lens, need not.
_PER_STEP = "rewards actions eps_id t dones terminateds truncateds obs new_obs"


def by_step(table: tables.Table, origin: Origin) -> tables.Table:
    """`table` with a row for each step of its batches, if it holds any. They keep its numbers."""
    if table.header == ["item"]:
        raise origin.error(
            "its one column, 'item', is how RLlib stores episodes packed by msgpack, which jaxrl "
            "does not read. Record with output_write_episodes=False and output_compress_columns=[]."
        )
    if not _has_batches(table):
        return table
    policies: set[str] = set()

    def steps(frame: Any) -> Any:
        records: list[dict[str, Any]] = []
        numbers: list[int] = []
        for number, batch in zip(frame.index, frame.to_dict("records"), strict=True):
            here = origin.within(f"row {number}")
            if isinstance(batch.get("policy_batches"), dict):
                batch = _only_policy(batch["policy_batches"], policies, here)
            records += _listed(batch.get("steps")) or _records(batch, here)
            numbers += [number] * (len(records) - len(numbers))
        return cells.frame_of(records, numbers)

    def pieces(_: Any) -> Iterator[Any]:
        return map(steps, table.pieces(dict.fromkeys(table.header, "")))

    first = steps(next(table.pieces(dict.fromkeys(table.header, ""))).iloc[:1])
    return tables.Table(table.format, list(first), table.count * max(len(first), 1), pieces)


def _has_batches(table: tables.Table) -> bool:
    """Ray Data can split batches into steps, which keep their type."""
    telling = {key: "" for key in table.header if key in ("type", "eps_id", "rewards", "steps")}
    if not table.count or table.format == "CSV" or telling.keys() <= {"rewards"}:
        return False
    row = next(table.pieces(telling)).iloc[0]
    kind = str(row.get("type"))
    keys = ["eps_id", "rewards"] if kind == "SampleBatch" else ["eps_id", "steps"]
    return kind == "MultiAgentBatch" or any(_listed(row.get(key)) for key in keys)


def _only_policy(batches: dict[str, Any], policies: set[str], origin: Origin) -> dict[str, Any]:
    policies.update(name for name, batch in batches.items() if batch)
    if len(policies) > 1:
        raise origin.error(
            f"it holds the steps of several policies, {sorted(policies)}, and a data set is of "
            "one. Write each policy's batches to files of their own."
        )
    return next((batch for batch in batches.values() if batch), {})


def _records(batch: dict[str, Any], origin: Origin) -> list[dict[str, Any]]:
    columns = {key: x for key, values in batch.items() if (x := _listed(values)) is not None}
    if (base := next((key for key in _PER_STEP.split() if key in columns), None)) is None:
        raise origin.error(f"its batch has no list of rewards or actions, but {list(batch)}.")
    count = len(columns[base])
    for key in _PER_STEP.split():
        if isinstance(batch.get(key), str):  # compressed, and refused if it is used
            columns[key] = [batch[key]] * count
        elif key in columns and len(columns[key]) != count:
            raise origin.error(
                f"{key!r} has {len(columns[key]):,} values, but {base!r} has {count:,}. Each needs "
                "one per step."
            )
    return _listed({key: x for key, x in columns.items() if len(x) == count}) or []


def _listed(values: Any) -> list[Any] | None:
    """A column's values by step. A dict of lists, as for a Dict space, gives a dict for each."""
    if not isinstance(values, dict):
        return list(values) if isinstance(values, list | np.ndarray) else None
    parts = [_listed(each) or [] for each in values.values()]
    return [dict(zip(values, step, strict=True)) for step in zip(*parts, strict=False)]
