"""Merged configs in the form that figures are drawn from."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl._describe import labels
from jaxrl._describe.labels import ESTIMATE, RETURN
from jaxrl._plots.traces import Trace, Traces, choose
from jaxrl._results.members import FAILED, FINISHED, Member, Part
from jaxrl._results.merging import Row, merged
from jaxrl._results.naming import Names
from jaxrl._results.sources import Reader
from jaxrl._utils.errors import ConfigError, warn

_OVER = FINISHED, FAILED


class Figure:
    def __init__(self, parts: list[Part], rows: list[Row]) -> None:
        self._rows = rows
        self._names = Names(rows, by_env_name=True)
        searched = {part.metric for part in parts}
        self._default = searched.pop() if len(searched) == 1 else None

    def traces(self, metric: str | None, finals: bool = False) -> Traces:
        """For a figure of `finals`, the default with no env is the estimate, if there is one."""
        known = quantities(self._rows)
        if not known:
            raise ConfigError("These runs have no metrics yet.")
        has_returns = any(row.has_env for row in self._rows)
        metric = self._default if metric is None else metric
        if metric is None and not has_returns:
            metric = ESTIMATE if finals and ESTIMATE in known else None
        quantity = quantity_of(self._rows, metric)
        agents: dict[str, set[Any]] = {}
        for row, config in zip(self._rows, self._names.configs, strict=True):
            agents.setdefault(row.name, set()).add(config["agent"])
        items = []
        for row, config in zip(self._rows, self._names.configs, strict=True):
            is_axis = len(agents[row.name]) > 1
            source = row.name or ("" if is_axis else config["agent"])
            hidden = ("name", "env") if is_axis else ("name", "env", "agent")
            axes = {name: x for name, x in config.items() if name not in hidden}
            members = list(row.members.values())
            complete = all(member.status in _OVER for member in members)
            steps, values = _aligned(members, quantity)
            is_blank = any(x.status == FINISHED for x in members) and np.isnan(values).all()
            items.append(Trace(source, config["env"], axes, steps, values, complete, is_blank))
        return Traces(quantity, items)


def traces(
    sources: Sequence[Any], metrics: list[Any], finals: bool = False, trials: bool = False
) -> list[Traces]:
    """For each metric. `trials` asks a search for all that it tried, not for its winner's test."""
    if len(sources) == 1 and hasattr(sources[0], "_figure"):
        return [sources[0]._figure.traces(metric, finals) for metric in metrics]
    reader = Reader(metrics[0], trials, estimates=ESTIMATE in metrics).read(sources)
    for fault in reader.faults:
        warn(fault)
    figure = Figure(reader.parts, merged(reader.parts, for_figure=True))
    if not reader.trials:
        return [figure.traces(metric, finals) for metric in metrics]
    quantity = reader.trials[0].quantity
    found = [*reader.trials, *([figure.traces(quantity)] if reader.parts else [])]
    if others := {each.quantity for each in found} - {quantity}:
        raise ConfigError(f"These searches ranked by {quantity} and by {min(others)}. Plot one.")
    return [Traces(quantity, [trace for each in found for trace in each.items])]


def quantities(rows: list[Row]) -> list[str]:
    """The names of the returns and the metrics. An estimate counts only if there is one."""
    members = [member for row in rows for member in row.members.values()]
    curves = [each for member in members for each in (member.evaluations, member.logs)]
    columns = {id(each.columns): each.columns for each in curves if len(each.steps)}
    return list({name: None for each in columns.values() for name in each})


def quantity_of(rows: list[Row], metric: str | None) -> str:
    has_returns = any(row.has_env for row in rows)
    known = [name for name in quantities(rows) if name != RETURN]
    runs = None
    if metric is None and not has_returns:
        logs = [member.logs for row in rows for member in row.members.values()]
        runs = {name: sum(np.isfinite(x.get(name)).any() for x in logs) for name in known}
    return choose(metric and labels.metric_column(metric), known, has_returns, runs)


def _aligned(members: list[Member], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and (seed, step) values. A step counts if every seed that came so far has it.

    One that has ended at `stop_at` keeps its last value.
    """
    curves = [member.curves(name) for member in members]
    grids = list({each.steps.tobytes(): each.steps for each in curves}.values())
    every = np.concatenate(grids)
    ends = [grid[-1] for grid in grids if len(grid)]
    steps, having = np.unique(every, return_counts=True)
    steps = steps[having == len(ends) - np.searchsorted(np.sort(ends), steps)]
    # The last step is the final one, though every seed may have failed before it.
    end = max((member.end for member in members if member.status in _OVER), default=0)
    steps = np.append(steps, end) if end > steps.max(initial=0) else steps
    values = np.full((len(members), len(steps)), np.nan, np.float32)
    for row, member, each in zip(values, members, curves, strict=True):
        reached = steps <= each.steps.max(initial=-1)
        row[reached] = each.get(name)[each.steps.searchsorted(steps[reached])]
        row[~reached] = member.final(name)
    return steps, values
