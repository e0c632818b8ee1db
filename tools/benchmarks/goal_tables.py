"""The heads and rows of the tables of the race to a score."""

import math
import statistics
from typing import Any

from goals import GOALS, Goal
from peers import PEERS
from published import PUBLISHED

Runs = list[dict[str, Any]]
Table = tuple[list[str], list[list[str]]]


def median(runs: Runs, key: str = "total_s") -> float:
    """A run that missed the goal took for ever."""
    return statistics.median(run[key] if run["reached"] else math.inf for run in runs)


def in_full(title: str, rows: dict[str, dict[str, Runs]]) -> Table:
    head = ["Library", "Start + train, s", "In all, s", "Ratio in all", "Ratio of training"]
    lines = [
        [
            _task(goal) if side == "jaxrl" else "",
            _library(side),
            _parts(runs),
            _total(runs) + _range(runs),
            *(
                _ratio(runs, rows[name]["jaxrl"], key, "**{:.2f}**")
                for key in ("total_s", "train_s")
            ),
            f"{sum(run['reached'] for run in runs)} of {len(runs)}",
        ]
        for name, goal in GOALS.items()
        for side, runs in rows.get(name, {}).items()
    ]
    return [title, *head, "Seeds that reach it"], lines


def in_short(title: str, rows: dict[str, dict[str, Runs]]) -> Table:
    def cell(results: dict[str, Runs], side: str) -> str:
        runs = results.get(side)
        return (
            _total(runs) + _ratio(runs, results["jaxrl"], "total_s", " ({:.1f}x)") if runs else ""
        )

    raced = [name for name in GOALS if name in rows]
    sides = [side for side in ("jaxrl", *PUBLISHED) if any(side in rows[name] for name in raced)]
    lines = [[_task(GOALS[name]), *(cell(rows[name], side) for side in sides)] for name in raced]
    return [f"Seconds, on {title}", *map(_library, sides)], lines


def _task(goal: Goal) -> str:
    return f"{goal.label}, to {goal.score:,g}"


def _library(side: str) -> str:
    return PEERS[side][0] if side in PEERS else side


def _total(runs: Runs) -> str:
    if math.isfinite(seconds := median(runs)):
        return f"{seconds:.1f}"
    limits = [run.get("limit_s") for run in runs if not run["reached"]]
    if all(limits):
        return f"not reached in {min(limits):g} s"
    return "not reached" if any(limits) else "not reached in its budget"


def _range(runs: Runs) -> str:
    totals = [run["total_s"] for run in runs if run["reached"]]
    is_shown = len(totals) > 1 and math.isfinite(median(runs))
    return f" ({min(totals):.1f} to {max(totals):.1f})" if is_shown else ""


def _parts(runs: Runs) -> str:
    if math.isinf(train_s := median(runs, "train_s")):
        return ""
    start_s = statistics.median(run["start_s"] for run in runs if "start_s" in run)
    return f"{start_s:.1f} + {train_s:.{2 if train_s < 10 else 1}f}"


def _ratio(runs: Runs, ours: Runs, key: str, form: str) -> str:
    both = median(runs, key), median(ours, key)
    return form.format(both[0] / both[1]) if runs is not ours and max(both) < math.inf else ""
