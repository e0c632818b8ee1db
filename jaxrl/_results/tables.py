"""A paper's table: a row for each method, a column for each task, and an interval in each cell."""

import collections
import os
from typing import Any

import numpy as np

from jaxrl import stats
from jaxrl._describe import labels
from jaxrl._describe.labels import ESTIMATE, RETURN
from jaxrl._loop.problem import place
from jaxrl._plots.traces import student
from jaxrl._results.markup import Cell, Table
from jaxrl._results.members import FINISHED, STATUSES, Member
from jaxrl._results.merging import Row, sortable
from jaxrl._results.naming import Names

STATISTICS = {
    "mean": "mean and Student's 95% interval",
    "iqm": "IQM and bootstrap interval",  # which can cover less than 95%: see docs/intervals.md
}
_NO_VALUE = "without a value"
_PLAIN = range(-3, 7)  # the powers of ten that are written without an exponent
_LISTED = 5  # seeds or sources in a note


def score_of(row: Row) -> str:
    return RETURN if row.has_env else ESTIMATE


def table(rows: list[Row], metric: str | None, statistic: str, digits: int | None) -> Table:
    names = Names(rows, by_env_name=False)
    counts = {len(row.members) for row in rows}
    lines: dict[Any, dict[str, Cell]] = {}
    by_column = collections.defaultdict(list)
    for i, column in enumerate(_columns(rows, names, metric)):
        by_column[column].append(i)
    for column, indices in by_column.items():
        found = [_score(rows[i], metric, statistic, len(counts) > 1) for i in indices]
        decimals = _decimals([values for values, _ in found]) if digits is None else digits
        for i, (values, text) in zip(indices, found, strict=True):
            cells = lines.setdefault(_method(names.configs[i]), {})
            cells[column] = Cell(_numbers(values, decimals, digits is None), text)
    ranks = {name: i for i, name in enumerate(dict.fromkeys(row.name for row in rows))}
    methods = sorted(lines, key=lambda method: (ranks[method[0]], sortable(method)))
    columns = sorted(by_column)
    agents = collections.Counter(name for name, _ in {method[:2] for method in methods})
    body = [
        [
            Cell(text=_label(method, agents[method[0]] > 1)),
            *(lines[method].get(column, Cell(text="-")) for column in columns),
        ]
        for method in methods
    ]
    notes = [_caption(rows, metric, statistic, counts), *_caveats(rows, names, metric)]
    return Table(["", *columns], body, notes + conflicts(rows))


def conflicts(rows: list[Row]) -> list[str]:
    """One note for the sources that disagree in the same way."""
    seeds = collections.defaultdict(set)
    for row in rows:
        for seed, sources in row.conflicts.items():
            seeds[tuple(sources)].add(seed)
    return [
        f"Two copies of seed {_some(sorted(some))} disagree: that of {first} counts, and not that "
        f"of {_some(others)}. If they are different methods, give them names with a dict."
        for (first, *others), some in sorted(seeds.items())
    ]


def _some(items: list[Any]) -> str:
    more = f" and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(map(str, items[:_LISTED])) + more


def _columns(rows: list[Row], names: Names, metric: str | None) -> list[str]:
    """A budget that only the task decides is shown with it."""
    is_shown = len({row.settings["steps"] for row in rows}) == 1 or "steps" in names.configs[0]
    titles = [
        task if metric or row.has_env else f"Estimated return {task.removeprefix(place(None))}"
        for row, task in zip(rows, names.tasks, strict=True)
    ]
    keys = [(title.strip(), row.settings["steps"]) for row, title in zip(rows, titles, strict=True)]
    ends = collections.defaultdict(set)
    for key, row in zip(keys, rows, strict=True):
        ends[key].add(row.end)
    return [key[0] + ("" if is_shown else f", {_steps(ends[key])}") for key in keys]


def _steps(ends: set[int]) -> str:
    """Each agent rounds a budget to its own iterations."""
    return " to ".join(f"{end:,}" for end in sorted({min(ends), max(ends)})) + " steps"


def _method(config: dict[str, Any]) -> tuple[Any, ...]:
    others = sorted(item for item in config.items() if item[0] not in ("name", "agent", "env"))
    return config.get("name", ""), config["agent"], tuple(others)


def _label(method: tuple[Any, ...], has_rivals: bool) -> str:
    name, agent, others = method
    parts = [name, agent if has_rivals or not name else "", labels.text(dict(others))]
    return ", ".join(filter(None, parts))


def _score(row: Row, metric: str | None, statistic: str, counted: bool) -> tuple[Any, str]:
    """The numbers of a cell, which are none, one, or one with its interval, and its text."""
    quantity = metric or score_of(row)
    members = [row.members[seed] for seed in sorted(row.members)]
    finals = np.array([member.final(quantity) for member in members])
    sound = finals[np.isfinite(finals)]
    absent = _absent(members, finals)
    if not len(sound):
        return (), "no estimate" if quantity == ESTIMATE and _NO_VALUE in absent else absent
    values: Any = sound
    if len(sound) > 1:
        values = student(sound) if statistic == "mean" else stats.interval(sound)
    if absent:
        return values, f"{len(sound)} of {_seeds(len(members))}: {absent}"
    return values, _seeds(len(members)) if counted else ""


def _absent(members: list[Member], finals: np.ndarray) -> str:
    lost = (member for member, x in zip(members, finals, strict=True) if not np.isfinite(x))
    counts = collections.Counter(member.status for member in lost)
    words = {status: _NO_VALUE if status == FINISHED else status for status in STATUSES}
    return ", ".join(f"{counts[status]} {word}" for status, word in words.items() if counts[status])


def _magnitude(values: Any) -> int:
    """The power of ten of the largest."""
    return int(np.floor(np.log10(np.abs(values).max() or 1)))


def _decimals(column: list[Any]) -> int:
    """Those that give its largest cell four digits, and its smallest at least two."""
    powers = [n for x in column if np.any(x) and (n := _magnitude(x)) in _PLAIN]
    return max(0, 3 - max(powers), 1 - min(powers)) if powers else 0


def _numbers(values: Any, decimals: int, may_scale: bool) -> str:
    if not len(values):
        return ""
    form = ".3e" if may_scale and _magnitude(values) not in _PLAIN else f"z.{decimals}f"
    score, *interval = (format(x, form) for x in values)
    return f"{score} [{', '.join(interval)}]" if interval else score


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count != 1)}"


def _caption(rows: list[Row], metric: str | None, statistic: str, counts: set[int]) -> str:
    quantities = " or ".join(sorted({metric or score_of(row) for row in rows}, reverse=True))
    budgets = {row.settings["steps"] for row in rows}
    after = f" after {_steps({row.end for row in rows})}" if len(budgets) == 1 else ""
    if all(row.settings["stop_at"] is not None for row in rows):
        after += ", or at stop_at" if after else " at stop_at or the budget's end"
    if counts == {1}:
        return f"Final {quantities}{after}, of 1 seed."
    over = _seeds(min(counts)) if len(counts) == 1 else "seeds"
    return f"Final {quantities}{after}: {STATISTICS[statistic]} over {over}."


def _caveats(rows: list[Row], names: Names, metric: str | None) -> list[str]:
    notes = []
    if tuned := names.tuned:
        notes.append(f"These settings differ between the columns: {', '.join(tuned)}.")
    if numbered := names.numbered:
        # A table goes into a paper, so it has no more of a path than tells the folders apart.
        top = os.path.commonpath([os.path.dirname(os.path.abspath(x)) for x in numbered.values()])
        keys = (f"{text} is in {os.path.relpath(x, top)}" for text, x in sorted(numbered.items()))
        notes.append(f"By folder: {'; '.join(keys)}.")
    offline = [row for row in rows if (metric or score_of(row)) == ESTIMATE]
    members = [x for row in offline for x in row.members.values() if x.status == FINISHED]
    has_estimate = [bool(np.isfinite(member.final(ESTIMATE))) for member in members]
    if any(has_estimate):
        notes.append(f"An {ESTIMATE} is by fitted Q evaluation, and does not compare with returns.")
    if not all(has_estimate):
        notes.append("For a run that has stored no estimate, use jaxrl.estimate_return.")
    return notes
