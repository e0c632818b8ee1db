"""The numbers under which a folder stores the members of a sweep, and those of one shard."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

Place = tuple[int, int]  # the index of a config, and that of a seed


def in_order(configs: int, seeds: int, grown_from: Sequence[Sequence[int]] = ()) -> list[Place]:
    """Members are numbered config by config, and those that a resume has added come after.

    `grown_from` has the counts of configs and seeds before each such resume.

    >>> in_order(2, 2, grown_from=[(2, 1)])
    [(0, 0), (1, 0), (0, 1), (1, 1)]
    """
    sizes = [*grown_from, (configs, seeds)]
    grids = (itertools.product(range(rows), range(columns)) for rows, columns in sizes)
    return list(dict.fromkeys(itertools.chain(*grids)))


def of_shard(
    configs: int, seeds: int, grown_from: Sequence[Sequence[int]], shard: Sequence[int] | None
) -> list[int]:
    """The numbers in shard I of N. They are neighbours, so that a shard compiles few programs.

    >>> of_shard(2, 3, (), shard=(1, 2))
    [3, 4, 5]
    """
    index, count = shard or (0, 1)
    ends = [0, *(rows * columns for rows, columns in grown_from), configs * seeds]
    return [
        start + i
        for start, end in itertools.pairwise(ends)
        for i in range((end - start) * index // count, (end - start) * (index + 1) // count)
    ]


def held(record: Mapping[str, Any]) -> dict[int, Place]:
    """By number, the members that the folder of this `run.json` trains."""
    sizes = len(record["configs"] or [{}]), len(record["seeds"]), record.get("grown_from", ())
    places = in_order(*sizes)
    return {number: places[number] for number in of_shard(*sizes, record.get("shard"))}
