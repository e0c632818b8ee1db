"""Methods compared over tasks: aggregate intervals and performance profiles."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl import stats
from jaxrl._plots import canvas
from jaxrl._plots.traces import Traces, sign
from jaxrl._utils.errors import ConfigError, warn

# Not "95% interval": with few seeds it holds the true value less often. See docs/intervals.md.
_BAND = "bootstrap percentiles 2.5 to 97.5"


class Scores(NamedTuple):
    by_method: Mapping[str, Any]  # each (seed, task)
    quantity: str

    @classmethod
    def of(cls, traces: Traces) -> "Scores":
        """Each env is a task. Several are made comparable by the range of the runs in each."""
        envs = traces.by_env()
        found: dict[str, dict[str, np.ndarray]] = {}
        for name, trace in zip(traces.names(), traces.items, strict=True):
            found.setdefault(name or trace.source, {})[trace.env] = trace.finals
        for name, finals in found.items():
            if finals.keys() != envs.keys() or len({len(each) for each in finals.values()}) > 1:
                raise ConfigError(f"{name} needs the same number of seeds in each of {list(envs)}.")
        tables = {name: np.stack([x[env] for env in envs], axis=1) for name, x in found.items()}
        every = sign(traces.quantity) * np.ma.masked_invalid(np.concatenate([*tables.values()]))
        if not all(trace.complete for trace in traces.items) or 0 in every.count(axis=0):
            raise ConfigError("Some runs have not finished, or all in an env have failed.")
        worst, best = every.min(axis=0).data, every.max(axis=0).data
        if failures := int(np.ma.count_masked(every)):
            warn(f"{failures} runs have failed, and count as the worst in their env.")
        for env, items in envs.items():
            budgets = [trace.steps[-1] for trace in items]
            if max(budgets) > 1.1 * min(budgets):
                warn(f"In {env}, the budgets differ: from {min(budgets):,} to {max(budgets):,}.")
        for name, table in tables.items():
            signed = np.where(np.isfinite(table), sign(traces.quantity) * table, worst)
            scaled = stats.normalize(signed, worst, np.where(best > worst, best, worst + 1))
            tables[name] = scaled if len(envs) > 1 else sign(traces.quantity) * signed
        if len(envs) == 1:
            return cls(tables, f"final {traces.quantity}")
        return cls(tables, f"{traces.quantity}: worst 0, best 1")


def aggregates(scores: Scores, target: float | None, path: Any, ax: Any) -> Any:
    kinds: dict[str, Any] = {"IQM": (stats.iqm, {}), "Mean": (stats.mean, {})}
    if any(np.size(table) > len(table) for table in scores.by_method.values()):
        kinds["Median of tasks"] = stats.median, {}
    if target is not None:
        kinds[f"Gap to {target:g}"] = stats.optimality_gap, {"target": target}
    names = list(scores.by_method)
    axes = canvas.panels(len(kinds), path, ax, size=(3.8, 1.2 + 0.4 * len(names)))
    for panel, (title, (statistic, options)) in zip(axes, kinds.items(), strict=True):
        panel.use_sticky_edges = False
        for row, table in enumerate(scores.by_method.values()):
            estimate, low, high = stats.interval(table, statistic, **options)
            panel.barh(row, high - low, 0.6, low, color=f"C{row}", alpha=0.7)
            panel.vlines(estimate, row - 0.3, row + 0.3, color="black")
        first = panel.get_subplotspec() is None or panel.get_subplotspec().is_first_col()
        panel.set_yticks(range(len(names)), [canvas.words(str(name)) * first for name in names])
        panel.set(title=f"{title}\n({_BAND})", xlabel=canvas.title(scores.quantity))
        panel.invert_yaxis()
        panel.grid(axis="x", alpha=0.3)
    return canvas.finish(axes, path)


def profiles(scores: Scores, path: Any, ax: Any) -> Any:
    every = np.concatenate([stats._runs(table) for table in scores.by_method.values()])
    margin = 0.02 * (np.ptp(every) or 1)
    thresholds = np.linspace(every.min() - margin, every.max() + margin, 200)
    (panel,) = canvas.panels(1, path, ax)
    for name, table in scores.by_method.items():
        share, low, high = stats.interval(
            table, stats.performance_profile, resamples=2000, thresholds=thresholds
        )
        (line,) = panel.plot(thresholds, share, label=canvas.words(str(name)))
        panel.fill_between(thresholds, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    panel.set(xlabel=canvas.title(scores.quantity), ylabel=f"Fraction of runs above it\n({_BAND})")
    panel.legend(fontsize="small")
    panel.grid(alpha=0.3)
    return canvas.finish([panel], path)
