"""Learning curves in the form that figures are drawn from."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl._describe import labels
from jaxrl._describe.labels import ESTIMATE, RETURN
from jaxrl._utils.errors import ConfigError, unknown

FEWEST_SEEDS = 5  # for an interval


class Trace(NamedTuple):
    """One config, with all its seeds."""

    source: str  # the run, sweep or folder that it is from
    env: str
    config: dict[str, Any]  # as `labels.plain` gives it
    steps: np.ndarray
    values: np.ndarray  # (seed, point)
    complete: bool  # False if it was dropped or interrupted before the end of its budget
    is_blank: bool = False  # has no values, and not by failing: it does not log the quantity, say

    @property
    def finals(self) -> np.ndarray:
        return last(self.values) if self.complete else np.full(len(self.values), np.nan)

    @property
    def lost(self) -> int:
        """How many seeds have no final value."""
        return int(np.isnan(self.finals).sum())


class Traces(NamedTuple):
    quantity: str
    items: list[Trace]

    def by_env(self) -> dict[str, list[Trace]]:
        envs = dict.fromkeys(trace.env for trace in self.items)
        return {env: [trace for trace in self.items if trace.env == env] for env in envs}

    def names(self) -> list[str]:
        """What tells each trace from the others in its env."""
        several = len({trace.source for trace in self.items}) > 1

        def name(trace: Trace, *omitted: str) -> str:
            config = {axis: x for axis, x in trace.config.items() if axis not in omitted}
            return ", ".join(filter(None, [trace.source * several, labels.text(config)]))

        def clash(names: list[str]) -> bool:
            return len({(t.env, n) for t, n in zip(self.items, names, strict=True)}) < len(names)

        for omitted in ("env", "steps"), ("env",):
            if not clash(names := [name(trace, *omitted) for trace in self.items]):
                return names
        return [f"{each} #{number}".strip() for number, each in enumerate(names, start=1)]

    def ranked(self, items: list[Trace]) -> list[Trace]:
        """Best first, as in `Sweep.best`."""

        def rank(trace: Trace) -> tuple[float, float]:
            mean = sign(self.quantity) * mean_and_band(last(trace.values))[0]
            return trace.lost / len(trace.values), -np.nan_to_num(mean, nan=-np.inf)

        return sorted(items, key=rank)


def choose(
    metric: str | None,
    names: Iterable[str],
    has_returns: bool,
    runs: Mapping[str, int] | None = None,
) -> str:
    """`metric`, if it is among `names`. By default the return, or with no env a held-out loss.

    `runs` says how many log each, so that the default is one that all have.
    """
    known = [RETURN, *names] if has_returns else list(names)
    if metric is not None and metric not in known:
        raise unknown("metric", metric, known)
    if metric is not None or has_returns or not known:
        return metric or RETURN

    def rank(name: str) -> tuple[int, ...]:
        count = runs[name] if runs and name != ESTIMATE else 0  # An estimate has no curve.
        return count, name.startswith("held_out_"), name.endswith("loss"), "critic" in name

    return max(known, key=rank)


def split(table: Any, configs: list[dict[str, Any]], by: str) -> dict[Any, Any]:
    """(seed, config) scores as (seed, task) scores for each value of the axis `by`."""
    if not all(by in config for config in configs):
        raise unknown("axis", by, [n for n in configs[0] if all(n in c for c in configs)])
    # Each agent may have a budget of its own, and still face the same tasks.
    for ignored in {by}, {by, "steps"}:
        columns: dict[Any, dict[str, int]] = {config[by]: {} for config in configs}
        for row, config in enumerate(configs):
            columns[config[by]][repr([x for x in config.items() if x[0] not in ignored])] = row
        tasks = columns[configs[0][by]].keys()
        is_grid = len(tasks) * len(columns) == len(configs)
        if is_grid and all(each.keys() == tasks for each in columns.values()):
            return {x: table[:, [each[task] for task in tasks]] for x, each in columns.items()}
    raise ConfigError(f"The values of {by} did not all face the same tasks. Use scores().")


def sign(quantity: str) -> int:
    """1 if higher is better."""
    return -1 if quantity.endswith(("loss", "error")) else 1


def last(values: np.ndarray) -> np.ndarray:
    return values[..., -1] if values.shape[-1] else np.full(values.shape[:-1], np.nan)


def mean_and_band(values: np.ndarray) -> np.ndarray:
    """The mean of the seeds that have a value, and the band that `band_name` names."""
    finite = values[np.isfinite(values)].astype(float)
    if len(finite) == 0:
        return np.full(3, np.nan)
    if len(finite) >= FEWEST_SEEDS:
        return student(finite)
    mean = np.clip(finite.mean(), finite.min(), finite.max())
    return np.array([mean, finite.min(), finite.max()])


def student(values: np.ndarray) -> np.ndarray:
    """The mean of two values or more, and Student's 95% interval."""
    from scipy.special import stdtrit

    # With so few, Student's interval is truer than a bootstrap. It may pass the seeds' range,
    # and must: five seeds all fall on one side of the true mean one time in sixteen.
    reach = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))
    return values.mean() + np.array([0, -reach, reach])


def band_name(drawn: Iterable[np.ndarray]) -> str:
    """What `mean_and_band` gives for these values, which have seeds on their first axis."""
    seeds = sorted({int(n) for x in drawn for n in np.ravel(np.isfinite(x).sum(axis=0)) if n})
    kinds = {
        "range" if n < FEWEST_SEEDS else "Student's 95% interval": None for n in seeds if n > 1
    }
    count = " to ".join(map(str, dict.fromkeys(seeds[:1] + seeds[-1:])))
    return f"\n(mean and {' or '.join(kinds)}, {count} seeds)" if kinds else ""
