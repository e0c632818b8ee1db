"""Finds imitation's episodes. Each has an observation more than it has steps, and one flag."""

from typing import Any

import numpy as np

from jaxrl._data.formats import keyed
from jaxrl._data.origin import Origin
from jaxrl._data.tables import names

KEYS = {"obs", "acts", "terminal"}


def of_npz(file: keyed.Arrays, origin: Origin) -> keyed.Arrays:
    """Before 1.0, `indices` split the steps into episodes."""
    steps = {key: file.get(key) for key in ("acts", "rews") if key in file.header}
    obs, indices, terminal = map(file.get, ("obs", "indices", "terminal"))
    count = len(steps["acts"])
    ends = np.append(indices, count).astype(int)
    if (ends[:-1] != indices).any() or np.diff(ends, prepend=0).min() < 1:
        raise origin.error(
            f"'indices' must be rising row numbers from 1 to {count - 1}, but holds {indices}."
        )
    if len(terminal) != len(ends) or len(obs) != count + len(ends):
        raise origin.error(
            f"{count:,} steps in {len(ends):,} episodes need {count + len(ends):,} rows of 'obs' "
            f"and {len(ends):,} of 'terminal', but it has {len(obs):,} and {len(terminal):,}."
        )
    columns = {key: np.split(x, ends[:-1]) for key, x in steps.items()} | {"terminal": terminal}
    columns["obs"] = np.split(obs, ends[:-1] + np.arange(1, len(ends)))
    return _episodes(columns, "npz", origin)


def of_table(table: Any, origin: Origin) -> Any:
    """From 1.0 on, a row is an episode. Any other table is left as it is."""
    import pandas

    from jaxrl._data.tables import cells

    keys = dict.fromkeys({*KEYS, "rews", "infos"} & set(table.header), "")
    if not (table.count and keys.keys() >= KEYS | {"infos"}):
        return table
    if not isinstance(next(table.pieces(keys))["infos"].iloc[0], list | np.ndarray):
        return table
    frame = pandas.concat(table.pieces(keys))
    columns: dict[str, Any] = {k: list(map(cells.array, frame[k])) for k in keys if k != "infos"}
    if not np.isnan(limits := cells.time_limits(frame["infos"].str[-1])).all():
        columns[names.TIME_LIMIT] = limits
    return _episodes(columns, table.format, origin)


def _episodes(columns: dict[str, Any], form: str, origin: Origin) -> keyed.Arrays:
    rows = enumerate(zip(*columns.values(), strict=True))
    episodes = {f"episode {i}": dict(zip(columns, row, strict=True)) for i, row in rows}
    return keyed.of_episodes(episodes, form, "imitation", origin)
