"""The numbers under which a folder stores the members of a sweep."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

Place = tuple[int, int]  # the index of a config, and that of a seed


def in_order(configs: int, seeds: int, grown_from: Sequence[Sequence[int]]) -> list[Place]:
    """Members are numbered config by config, and those that a resume has added come after.

    `grown_from` has the counts of configs and seeds before each such resume.
    """
    sizes = [*grown_from, (configs, seeds)]
    grids = (itertools.product(range(rows), range(columns)) for rows, columns in sizes)
    return list(dict.fromkeys(itertools.chain(*grids)))


def held(record: Mapping[str, Any]) -> dict[int, Place]:
    """By number, the members that the folder of this `run.json` trains."""
    configs = len(record["configs"]["list"]) if record["configs"] else 1
    places = in_order(configs, len(record["seeds"]), record.get("grown_from") or ())
    numbers = itertools.chain(*record["held"]) if record.get("shard") else range(len(places))
    return {number: places[number] for number in numbers}
