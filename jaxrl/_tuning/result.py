"""What `tune` returns."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl import stats
from jaxrl._core import Agent
from jaxrl._describe import labels
from jaxrl._describe.description import describe
from jaxrl._describe.labels import RETURN
from jaxrl._loop.problem import place
from jaxrl._plots import sensitivity, traces
from jaxrl._plots.traces import Traces
from jaxrl._training import ragged
from jaxrl._training.grid import Config
from jaxrl._training.history import Timing
from jaxrl._training.run import Run
from jaxrl._training.sweep import Sweep
from jaxrl._tuning import ranges, rounds
from jaxrl._tuning.rounds import Round
from jaxrl._tuning.study import Study
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import PathLike


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Search:
    """A search, and its winner's test on seeds that had no part in choosing it.

    Of one that is not `finished`, only `to_frame` and `plot` work.

    >>> search = jaxrl.tune(agent, env, steps=10_000, space={"gamma": [0.9, 0.99]}, trials=4)
    >>> policy, frame = search.best().policy, search.to_frame()
    """

    finished: bool
    timing: Timing  # of the rounds that have ended
    _study: Study
    _rounds: list[Round]  # that have ended
    _last: Sweep | None

    @property
    def config(self) -> Config:
        """The winner's values. Those of PBT are the last of its `schedule`."""
        return self.schedule[-1][1]

    @property
    def schedule(self) -> list[tuple[int, Config]]:
        """Each step at which the winner's values change, with the new ones. PBT has several."""
        parts = rounds.schedule(self._line)
        return [(start, ranges.config(self._study.space, point)) for point, start, _ in parts]

    @property
    def agent(self) -> Agent:
        """The agent with `config`."""
        return self.test._experiment.members[0].problem.agent

    @property
    def test(self) -> Sweep:
        """The winner, trained afresh on the test seeds."""
        if self._last is None or not self.finished:
            raise ConfigError("This search was interrupted before its winner had been tested.")
        return self._last

    @property
    def score(self) -> stats.Interval:
        """The mean of the test and its `stats.interval`: what to report. NaN if a seed failed."""
        finals = self._finals(self._rounds[-1])[0]
        if np.isnan(finals).any():
            return stats.Interval(np.nan, np.nan, np.nan)
        return stats.interval(finals, stats.mean)

    @property
    def tuning_score(self) -> float:
        """The winner's mean on the tuning seeds, which selection biases upwards."""
        final, row = self._line[-1]
        return float(np.nanmean(self._finals(final)[row]))

    def best(self) -> Run:
        """The median run of the test."""
        scores = self._rounds[-1].objective[0]  # as stored, since an estimate is costly
        return self.test.run(0, self.test.seeds[ragged.median(scores)])

    def to_frame(self) -> Any:
        """A pandas frame with a row for each tuning seed of each trial in each round.

        Its columns are `round`, `trial`, `parent` (the trial that it went on from), the axes,
        `seed`, `step` and the score.
        """
        import pandas

        return pandas.DataFrame(
            {"round": i + 1, "trial": each.trials[row]}
            | {"parent": self._rounds[i - 1].trials[each.parents[row]] if each.parents else None}
            | config
            | {"seed": seed, "step": each.budgets[-1], self._quantity: final}
            for i, each in enumerate(self._tuning)
            for row, config in enumerate(self._plain(each.points))
            for seed, final in zip(self._study.base.seeds, self._finals(each)[row], strict=True)
        )

    def plot(
        self,
        path: PathLike | None = None,
        *,
        metric: str | Sequence[str] | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw each trial's last score against each axis, as `plots.sensitivity` does.

        With a `metric`, or a list of them, draw the learning curves of the winner's test.
        """
        if metric is not None:
            return self.test.plot(path, metric=metric, ax=ax)
        return sensitivity.by_axis(self._trials(None), path, ax)

    def __repr__(self) -> str:
        lines = [f"  {name:<14}{text}" for name, text in self._summary()]
        return "\n".join([f"Search({self._title})", *lines])

    def _repr_html_(self) -> str:
        return labels.table(f"Search: {self._title}", self._summary())

    @property
    def _title(self) -> str:
        study = self._study
        return (
            f"{study.extremes.label}, {type(study.method).__name__}, {study.trials} trials x "
            f"{len(study.base.seeds)} seeds, {study.base.steps:,} steps"
        )

    def _summary(self) -> list[tuple[str, str]]:
        if not self.finished:
            return [("unfinished", f"{len(self._rounds)} rounds have ended")]
        parts = rounds.schedule(self._line)
        names = [f"from {start:,}" if start else "winner" for _, start, _ in parts]
        configs = map(labels.text, self._plain([point for point, _, _ in parts]))
        test = f"{self.score} (mean and bootstrap interval, {len(self.test.seeds)} fresh seeds)"
        if failures := int(self.test.failed.sum()):
            test = f"unknown: {failures} of {len(self.test.seeds)} seeds failed"
        return [
            *zip(names, configs, strict=True),
            ("test", f"{self._quantity} {test}"),
            ("in tuning", f"{self.tuning_score:.4g}, which selection biases upwards"),
        ]

    @property
    def _tuning(self) -> list[Round]:
        return [each for each in self._rounds if not each.is_test]

    @functools.cached_property
    def _line(self) -> list[tuple[Round, int]]:
        if not self.finished:
            raise ConfigError("This search was interrupted, so it has no winner yet.")
        return rounds.winner(self._tuning)

    @property
    def _quantity(self) -> str:
        return "score" if callable(self._study.metric) else self._study.metric or RETURN

    def _finals(self, each: Round) -> np.ndarray:
        return traces.sign(self._quantity) * np.array(each.scores, float)

    def _plain(self, points: list[ranges.Point]) -> list[Config]:
        return labels.plain([describe(ranges.config(self._study.space, p)) for p in points])

    def _trials(self, metric: str | None) -> Traces:
        traces.choose(metric, [self._quantity], has_returns=False)
        problem = self._study.extremes.members[0].problem
        names = type(problem.agent).__name__, place(problem.simulator)
        return rounds.traces(self._tuning, describe(self._study.space), *names, self._quantity)
