"""Hands each member's metrics to the callbacks, and holds the progress bar."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl._core import NoEnv
from jaxrl._describe.labels import RETURN
from jaxrl._training.experiment import Experiment, Member
from jaxrl._training.history import History
from jaxrl._training.progress import Progress
from jaxrl._utils.errors import ConfigError
from jaxrl.loggers import Logger, Report, TensorBoard, WandB

Callback = Callable[[Report], object]
_FLUSH_SECONDS = 1
_FLUSH_COST = 0.02  # of the time, at most. Thousands of members have a file each.


def as_callbacks(callback: Any) -> list[Callback]:
    if callback is None:
        return []
    given = callback if isinstance(callback, list | tuple) else [callback]
    if not all(callable(each) and not isinstance(each, type) for each in given):
        raise ConfigError(f"callback={callback!r} must be a function of a Report, or a list.")
    return list(given)


class Reporter:
    def __init__(
        self, experiment: Experiment, callbacks: Sequence[Callback], progress: bool | None
    ) -> None:
        self._configs = experiment.configs
        self._callbacks = callbacks
        self._next_flush = time.monotonic() + _FLUSH_SECONDS
        self._loggers = [each for each in callbacks if isinstance(each, Logger)]
        self._names = [experiment.name_of(member) for member in experiment.members]
        #: Whether a callback may end the run at its report, which must then find the state there.
        self.may_interrupt = any(type(each) not in (TensorBoard, WandB) for each in callbacks)
        members = experiment.own_members.values()
        label = experiment.label + (f" x{len(members)}" if experiment.is_sweep else "")
        label += f", {experiment.stage}" if experiment.stage else ""
        self.progress = Progress(progress, label, sum(m.schedule.steps for m in members))

    def report(
        self, members: list[Member], history: History, step: int, policies: Callable[[int], Any]
    ) -> None:
        names, values = history.at(step)
        if isinstance(members[0].problem.evaluation_env, NoEnv) and RETURN in names:
            values = np.delete(values, names.index(RETURN), axis=1)
            names.remove(RETURN)
        live = [i for i in range(len(members)) if i not in history.failures]
        live = [i for i in live if history.shows(i, step)]
        for callback in self._callbacks:
            if type(callback) is TensorBoard:  # which takes thousands at once
                runs = [self._names[members[i].number] for i in live]
                callback._add(runs, step, names, values[live])
                continue
            for i in live:
                metrics = dict(zip(names, values[i].tolist(), strict=True))
                report = self._report(members[i], step, metrics)
                report._fetch = functools.partial(policies, i)
                callback(report)
        if time.monotonic() > self._next_flush:
            self.flush()

    def histograms(self, members: list[Member], step: int, arrays: dict[str, np.ndarray]) -> None:
        """Of arrays with a row for each of the members."""
        runs = [self._names[member.number] for member in members]
        for logger in self._loggers:
            if isinstance(logger, TensorBoard):
                logger._add_histograms(runs, step, arrays)

    def flush(self) -> None:
        began = time.monotonic()
        for logger in self._loggers:
            logger.flush()
        self._next_flush = began + max(_FLUSH_SECONDS, (time.monotonic() - began) / _FLUSH_COST)

    def close(self) -> None:
        for logger in self._loggers:
            logger.close()

    def _report(self, member: Member, step: int, metrics: dict[str, float]) -> Report:
        config = dict(self._configs[member.config]) if self._configs else {}
        name = self._names[member.number]
        problem = member.problem
        return Report(name, config, member.seed, step, metrics, problem.agent, problem.simulator)
