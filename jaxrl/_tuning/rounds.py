"""One round of a search, in the form in which it is stored."""

import dataclasses
from typing import Any

import numpy as np

from jaxrl._describe import labels
from jaxrl._plots.traces import Trace, Traces, sign
from jaxrl._training import ragged
from jaxrl._tuning.ranges import Point


@dataclasses.dataclass(frozen=True)
class Round:
    """A sweep over `points`. A higher score is better, and that of a failed run is None."""

    trials: list[int]  # the number of each point
    points: list[Point]
    #: As for an `EvalSchedule`: the search's, and then where it has paused and will.
    budgets: list[int]
    parents: list[int] | None = None  # for each, the row of the round before that it goes on from
    width: int | None = None  # members in a batch
    is_test: bool = False
    scores: list[list[float | None]] | None = None  # by point and seed, once it has run
    areas: list[float] | None = None  # the mean of each point's curves, which breaks ties

    @property
    def objective(self) -> np.ma.MaskedArray:
        return np.ma.masked_invalid(np.array(self.scores, float))

    def scored(self, curves: np.ndarray) -> "Round":
        """With the results in `curves`, shaped (point, seed, step)."""
        valid: Any = np.ma.masked_invalid(curves.astype(float))
        areas = valid.reshape(len(valid), -1).mean(axis=1).filled(0).tolist()
        return dataclasses.replace(self, scores=valid[..., -1].tolist(), areas=areas)


def ranked(rounds: list[Round]) -> list[tuple[int, int]]:
    """The index of each round and row, best first."""
    places = [(i, row) for i, each in enumerate(rounds) for row in range(len(each.points))]
    scores = np.ma.concatenate([each.objective for each in rounds])
    areas = np.concatenate([each.areas or [] for each in rounds])
    return [places[i] for i in ragged.ranked(scores, areas)]


def best_rows(one: Round) -> list[int]:
    return [row for _, row in ranked([one])]


def winner(rounds: list[Round]) -> list[tuple[Round, int]]:
    """The best trial that had the whole budget: its round and row, after those of its ancestors."""
    complete = [i for i, each in enumerate(rounds) if each.budgets[-1] == each.budgets[0]]
    complete = [i for i in complete if i + 1 == len(rounds) or rounds[i + 1].parents is None]
    which, row = ranked([rounds[i] for i in complete])[0]
    line = [(rounds[index := complete[which]], row)]
    while (parents := line[0][0].parents) is not None:
        line.insert(0, (rounds[index := index - 1], parents[line[0][1]]))
    return line


def schedule(line: list[tuple[Round, int]]) -> list[tuple[Point, int, int]]:
    """The points along a `winner`'s line, each with the steps at which it starts and ends."""
    parts: list[tuple[Point, int, int]] = []
    for each, row in line:
        start = parts[-1][2] if parts else 0
        if parts and parts[-1][0] == each.points[row]:
            start = parts.pop()[1]
        parts.append((each.points[row], start, each.budgets[-1]))
    return parts


def name(rounds: list[Round], index: int) -> str:
    """That of its folder."""
    count = sum(each.is_test == rounds[index].is_test for each in rounds[: index + 1])
    return f"{'test' if rounds[index].is_test else 'round'}-{count}"


def traces(tuning: list[Round], space: Any, source: str, env: str, quantity: str) -> Traces:
    """Each trial's last scores. `space` is a description, so a stored search needs no objects."""
    latest = {n: (each, row) for each in tuning for row, n in enumerate(each.trials)}.values()

    def value(name: str, number: float) -> Any:
        static = space["dict"][name]["static"]
        return static["values"][int(number)] if "values" in static else number

    points = [each.points[row] for each, row in latest]
    configs = labels.plain([{"dict": {n: value(n, x) for n, x in p.items()}} for p in points])
    items = [
        Trace(
            source,
            env,
            config,
            np.array(each.budgets[-1:]),
            sign(quantity) * each.objective[row].filled(np.nan)[:, None],
            complete=each.budgets[-1] == each.budgets[0],
        )
        for config, (each, row) in zip(configs, latest, strict=True)
    ]
    return Traces(quantity, items)
