"""`results`, and what it returns."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl._describe import labels
from jaxrl._describe.labels import ESTIMATE, RETURN
from jaxrl._plots import curves, traces
from jaxrl._results import figures, markup, tables
from jaxrl._results.members import STATUSES, Curves, Part
from jaxrl._results.merging import merged
from jaxrl._results.naming import Names
from jaxrl._results.sources import Reader
from jaxrl._utils.errors import ConfigError, unknown, warn, whole
from jaxrl._utils.files import PathLike

_SHOWN = 20  # rows and notes in a summary


def results(*sources: Any) -> "Results":
    """Merge runs, sweeps, searches, folders and globs by config. It needs none of your classes.

    >>> more = jaxrl.train(agent.replace(gamma=0.9), env, steps=10_000, seed=10, out="runs/more")
    >>> merged = jaxrl.results(sweep, "runs/*")
    >>> text = merged.table(format="latex")

    A folder is searched for the runs below it. A search gives its winner's test. A source may also
    be a `Results`, a list, or a dict that names its sources. Runs have one config if all that
    decides what they learn is equal, and a seed that appears twice counts once. A folder that
    cannot be read is left out, with a warning and a note under the table.
    """
    reader = Reader(estimates=True).read(sources)
    merged = Results(reader.parts, reader.faults)
    for note in [*reader.faults, *tables.conflicts(merged._rows)]:
        warn(note)
    return merged


class Results:
    """Configs with all their seeds, as `results` has merged them.

    Each seed is finished, failed, unfinished, or missing if it is in a shard that was not given.

    >>> merged = jaxrl.results(sweep)
    >>> merged.configs[0]
    {'agent': 'PPO', 'env': 'CartPole-v1', 'learning_rate': 0.0003, 'gamma': 0.9}
    >>> merged.scores().shape
    (10, 4)
    """

    def __init__(self, _parts: list[Part], _faults: list[str]) -> None:
        self._parts = _parts
        self._faults = _faults
        self._rows = merged(_parts)

    @functools.cached_property
    def configs(self) -> list[dict[str, Any]]:
        """For each column of `scores`, its agent, its env and what tells it from the others."""
        return Names(self._rows, by_env_name=True).configs

    def scores(self, by: str | None = None, *, metric: str | None = None) -> Any:
        """Final returns, or final values of a metric, shaped (seed, config) for `stats`.

        With a key of `configs`, a dict of those for each of its values: `scores(by="agent")["PPO"]`
        is shaped (seed, env). A seed that has not finished has NaN. If some configs have fewer
        seeds than others, the rest is masked. With no env, the score is `estimated_return`.
        """
        quantity = self._quantity(metric) or self._score()
        sizes = np.array([len(row.members) for row in self._rows])
        table = np.full((sizes.max(), len(sizes)), np.nan, np.float32)
        for column, row in zip(table.T, self._rows, strict=True):
            column[: len(row.members)] = [each.final(quantity) for each in row.members.values()]
        unused = np.arange(len(table))[:, None] >= sizes
        table = np.ma.masked_array(table, unused) if unused.any() else table
        return table if by is None else traces.split(table, self.configs, by)

    def to_frame(self, metrics: bool = False) -> Any:
        """A row per evaluation, with `config`, its keys, `seed`, `status`, `step` and `return`.

        With `metrics` it has a row per log and a column for each metric. A seed with no values has
        one row, with no step.
        """
        import pandas

        known = figures.quantities(self._rows)
        metrics = metrics or not (ESTIMATE in known or any(row.has_env for row in self._rows))
        keys = []
        found: list[Curves] = []
        for number, (row, config) in enumerate(zip(self._rows, self.configs, strict=True)):
            for seed, member in row.members.items():
                keys.append({"config": number, **config, "seed": seed, "status": member.status})
                found.append(member.logs if metrics else member.evaluations)
        axes = {name: None for config in self.configs for name in config}
        sizes = [max(len(each.steps), 1) for each in found]
        frame = pandas.DataFrame(keys, columns=["config", *axes, "seed", "status"])
        frame = frame.loc[frame.index.repeat(sizes)].reset_index(drop=True)

        def joined(parts: Any) -> np.ndarray:
            return np.concatenate([x if len(x) else np.full(1, np.nan, np.float32) for x in parts])

        frame["step"] = pandas.array(joined(each.steps for each in found), "Int64")
        for name in {name: None for each in found for name in each.columns}:
            values = joined(each.get(name) for each in found)
            if name != RETURN or any(row.has_env for row in self._rows):
                frame[labels.metric_column(name, [*axes, "status"])] = values
        return frame

    def plot(
        self,
        path: PathLike | None = None,
        *,
        metric: str | Sequence[str] | None = None,
        smooth: int = 1,
        statistic: str = "mean",
        ax: Any = None,
    ) -> Any:
        """Draw each config's learning curve, as `plots.curves` does."""
        each = list(map(self._figure.traces, curves.listed(metric)))
        return curves.draw_all(each, path, ax, smooth, statistic)

    def table(
        self,
        format: str = "markdown",
        *,
        metric: str | None = None,
        statistic: str = "mean",
        digits: int | None = None,
    ) -> str:
        """Final scores with their intervals: a row for each config, and a column for each env.

        A cell says how many of its seeds have no score, and why.

        Args:
            format: "markdown" or "latex".
            metric: What to show, if not the return or, with no env, `estimated_return`.
            statistic: "mean", with Student's 95% interval, or "iqm", with `stats.interval`.
            digits: After the decimal point. By default, a column's largest score has four digits.
        """
        statistic = getattr(statistic, "__name__", statistic)
        if format not in list(markup.FORMATS):
            raise unknown("format", format, markup.FORMATS)
        if statistic not in list(tables.STATISTICS):
            raise unknown("statistic", statistic, tables.STATISTICS)
        digits = None if digits is None else whole("digits", digits, minimum=0)
        return markup.FORMATS[format](self._table(self._quantity(metric), statistic, digits))

    def __repr__(self) -> str:
        return f"Results({self._title})\n{markup.plain(self._summary())}"

    def _repr_html_(self) -> str:
        return markup.notebook(f"Results: {self._title}", self._summary())

    @functools.cached_property
    def _figure(self) -> figures.Figure:
        return figures.Figure(self._parts, self._rows)

    @property
    def _title(self) -> str:
        counts = collections.Counter(x.status for row in self._rows for x in row.members.values())
        runs = ", ".join(f"{counts[status]:,} {status}" for status in STATUSES if counts[status])
        return f"{len(self._rows):,} config{'s' * (len(self._rows) > 1)}; runs: {runs}"

    def _table(self, metric: str | None, statistic: str, digits: int | None) -> markup.Table:
        table = tables.table(self._rows, metric, statistic, digits)
        return table._replace(notes=[*table.notes, *self._faults])

    def _summary(self) -> markup.Table:
        header, rows, notes = self._table(None, "mean", None)
        is_cut = max(len(rows), len(notes)) > _SHOWN
        more = [f"These are the first {_SHOWN} rows and notes: .table() has all."] * is_cut
        return markup.Table(header, rows[:_SHOWN], notes[:_SHOWN] + more)

    def _quantity(self, metric: str | None) -> str | None:
        return None if metric is None else figures.quantity_of(self._rows, metric)

    def _score(self) -> str:
        if len(names := set(map(tables.score_of, self._rows))) > 1:
            raise ConfigError(
                f"Some of these runs have returns, and those with no env only an {ESTIMATE}, which "
                f"does not compare. Pass metric={RETURN!r} or metric={ESTIMATE!r}."
            )
        if names == {ESTIMATE} and ESTIMATE not in figures.quantities(self._rows):
            raise ConfigError(
                f"These runs have no env, and have stored no {ESTIMATE}. Name a metric, or use "
                "jaxrl.estimate_return."
            )
        return names.pop()
