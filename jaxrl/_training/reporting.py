"""Hands each member's metrics to the callbacks."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl._core.env import NoEnv
from jaxrl._core.errors import ConfigError
from jaxrl._plots.traces import RETURN
from jaxrl._training.history import History
from jaxrl._training.job import Job, Member
from jaxrl.loggers import Logger, Report, TensorBoard, WandB

Callback = Callable[[Report], object]
_FLUSH_SECONDS = 1


def checked(callback: Any) -> list[Callback]:
    given = callback if isinstance(callback, list | tuple) else [callback] * (callback is not None)
    if not all(callable(each) and not isinstance(each, type) for each in given):
        raise ConfigError(f"callback={callback!r} must be a function of a Report, or a list.")
    return list(given)


class Reporter:
    def __init__(self, job: Job, callbacks: Sequence[Callback]) -> None:
        self._job, self._callbacks, self._flushed = job, callbacks, time.monotonic()
        self._loggers = [each for each in callbacks if isinstance(each, Logger)]
        #: Whether a callback may end the run at its report, which must then find the state there.
        self.may_interrupt = any(type(each) not in (TensorBoard, WandB) for each in callbacks)

    def report(self, members: list[Member], history: History, step: int) -> None:
        for callback in self._callbacks:
            for i, member in enumerate(members):
                if i not in history.failures:
                    callback(self._report(member, step, history.at(step, i)))
        if time.monotonic() - self._flushed > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        for logger in self._loggers:
            logger.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        for logger in self._loggers:
            logger.close()

    def _report(self, member: Member, step: int, metrics: dict[str, float]) -> Report:
        job, task = self._job, member.task
        if isinstance(task.judge, NoEnv):
            metrics.pop(RETURN, None)
        config = dict(job.configs[member.config]) if job.configs else {}
        name = job.name_of(member)
        return Report(name, config, member.seed, step, metrics, task.agent, task.simulator)
