"""Runs one compiled program from the host, in chunks short enough to report, save and stop."""

import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._core.errors import ConfigError, NonFiniteError, warn
from jaxrl._core.host_env import HostEnv
from jaxrl._storage.cadence import Cadence
from jaxrl._training import health, hosted, loop, metrics
from jaxrl._training.health import Health
from jaxrl._training.history import History, Timing
from jaxrl._training.hosts import Hosts
from jaxrl._training.job import Job, Member
from jaxrl._training.keeper import Keeper
from jaxrl._training.outcome import Outcome, Saved
from jaxrl._training.plan import Stop
from jaxrl._training.population import member_state
from jaxrl._training.programs import Programs
from jaxrl._training.progress import Progress
from jaxrl._training.reporting import Reporter
from jaxrl._training.signals import Signals
from jaxrl.sources._hosted import serving
from jaxrl.sources._non_finite import NON_FINITE

_CHUNK_SECONDS = 0.5


@dataclasses.dataclass(frozen=True)
class Surroundings:
    """What all the programs of a job have in common."""

    job: Job
    hosts: Hosts
    signals: Signals
    progress: Progress
    reporter: Reporter
    keeper: Keeper | None


class _Leg(NamedTuple):
    """Iterations that the devices have been given, and the arrays in which they will report."""

    iterations: int
    stop: Stop | None  # that it reaches
    health: Health
    sums: jax.Array  # of the metrics since the last log


class Driver:
    def __init__(
        self,
        around: Surroundings,
        members: list[Member],
        programs: Programs,
        saved: Saved | None,
        compile_s: float,
    ) -> None:
        self._around, self._members, self._programs = around, members, programs
        self._population, self._plan = programs.population, members[0].plan
        self._since, names = time.perf_counter(), programs.metric_names
        if saved is None:
            self._state, self._history = programs.init(), History(len(members), names)
        else:
            self._state = programs.restore(saved.arrays)
            self._history = saved.history.continued(self._plan, names)
        self._history.timing = self._history.timing._plus(Timing(compile_s=compile_s))
        self._done = 0 if saved is None else saved.iteration
        self._is_saved = saved is not None
        self._idle = members[0].task.source.idle_iterations
        self._chunk, self._pace = 1, 1.0  # iterations, and iterations a second
        self._error: BaseException | None = None  # a callback's, held back until the run is saved
        # Only the first of several hosts has the callbacks, and all must cut their chunks alike.
        self._waits_at_logs = around.reporter.may_interrupt or around.hosts.several
        every = None if around.keeper is None else around.keeper.every
        self._cadence = Cadence(every, self._plan.steps_per_iteration)

    @property
    def _step(self) -> int:
        return self._done * self._plan.steps_per_iteration

    def run(self) -> Outcome:
        """Train to the end of the plan, or until asked to stop."""
        around = self._around
        around.progress.skip(self._step * len(self._members))
        around.progress.start_training()
        self._save()
        task = self._members[0].task
        if task.acts_on_host and 0 < self._step < self._plan.steps:
            warn(f"{task.env.name} steps in Python, so the resumed run begins new episodes.")
        with serving(task.env) if task.acts_on_host else contextlib.nullcontext():
            self._train()
        (heard,) = around.hosts.highest(around.signals.received)
        if self._history.all_failed:
            self._history.give_up(self._plan)
            self._is_saved = False
        elif heard == signal.SIGINT and self._done:
            self._record(Stop(self._done, log=True, evaluate=True))  # so that it has a score
        self._save()
        self._count_time()
        around.signals.note(*around.hosts.highest(around.signals.received))
        if self._error is not None:
            raise self._error
        return Outcome(self._members, self._history, self._population.local(self._state))

    def _train(self) -> None:
        stops = [stop for stop in self._plan.stops if stop.iteration >= self._done]
        new_log = False
        if stops and stops[0].iteration == self._done:  # It was saved there, maybe before its log.
            new_log = stops[0].log
            self._reach(stops.pop(0))
        while stops and self._may_go_on():
            start, legs = time.perf_counter(), self._start_chunk(stops, new_log)
            new_log = legs[-1].stop is not None and legs[-1].stop.log
            del stops[: sum(leg.stop is not None for leg in legs)]
            iterations = sum(leg.iterations for leg in legs)
            for leg in legs:
                self._finish(leg)
                if leg is legs[-1]:  # before an evaluation, which is no part of the pace
                    self._set_pace(iterations / (time.perf_counter() - start))
                if leg.stop is not None:
                    self._reach(leg.stop, leg.sums)

    def _may_go_on(self) -> bool:
        """Between chunks: agree with the other hosts, and save if it is time."""
        left = (self._plan.stops[-1].iteration - self._done) / self._pace
        heard, failed, due, self._chunk = self._around.hosts.highest(
            self._around.signals.received,
            self._error is not None,
            self._cadence.due(self._done, left),
            self._chunk,
        )
        if heard or failed or self._history.all_failed:
            return False
        if due:
            self._save()
        return True

    def _start_chunk(self, stops: list[Stop], new_log: bool) -> list[_Leg]:
        """Queues its legs, from log to log, so that the devices work while the host reports.

        It ends where the state is needed: to evaluate, to save, or for a callback to stop at.
        """
        legs: list[_Leg] = []
        done = self._done
        end = int(min(done + self._chunk, self._cadence.next_stop(done)))
        end = min(end, self._idle) if done < self._idle else end
        for stop in stops:
            count = min(end, stop.iteration) - done
            if legs and done + count < stop.iteration:
                break  # The next chunk can take this leg whole.
            self._state, found, sums = self._programs.advance(self._state, count, new_log, done)
            done, new_log = done + count, stop.log
            legs.append(_Leg(count, stop if done == stop.iteration else None, found, sums))
            if done == end or stop.evaluate or self._waits_at_logs:
                break
        return legs

    def _set_pace(self, pace: float) -> None:
        self._pace = pace
        self._chunk = self._programs.in_blocks(pace * min(_CHUNK_SECONDS, self._cadence.seconds))
        if self._done == self._idle:  # The pace of a warm-up says nothing of what follows.
            self._chunk = 1

    def _finish(self, leg: _Leg) -> None:
        by_member, size = self._population.by_member, self._plan.steps_per_iteration
        found = jax.tree.map(
            lambda x: by_member(x, np.max if x.dtype == bool else np.min), leg.health
        )
        self._done, self._is_saved = self._done + leg.iterations, False
        self._around.progress.advance(leg.iterations * size * len(self._members))
        for index, text in health.failures(found, size).items():
            if index not in self._history.failures:
                self._fail(index, text + self._about_observations(index, leg))
        if found.apart.any():
            raise ConfigError(
                f"The replicas of {self._members[0].task.label} have different weights at step "
                f"{self._step:,}. Step with optimizers.build, or pass the gradients and any other "
                "statistic of a batch through jaxrl.parts.replicas.mean."
            )

    def _about_observations(self, index: int, leg: _Leg) -> str:
        sums = metrics.unstacked(self._state.totals, self._population.by_member(leg.sums, np.sum))
        logged = self._history.curves(index).metrics.get(NON_FINITE, np.zeros(0))
        if not ((logged > 0).any() or (NON_FINITE in sums and sums[NON_FINITE][index, 0] > 0)):
            return ""
        return ", after the env gave an observation with NaN or infinity in it"

    def _fail(self, index: int, text: str) -> None:
        job, keeper, member = self._around.job, self._around.keeper, self._members[index]
        if job.is_sweep:
            self._history.failures[index] = text
            warn(f"{job.name_of(member)} has failed: {text}.")
            return
        message = f"{member.task.label} has stopped: {text}."
        if keeper is not None and self._around.hosts.leads:
            keeper.record_failure(text)
            if (step := keeper.furthest(member)) is not None:
                message += (
                    f" {keeper.folder.name} keeps its last good checkpoint, of step {step:,}."
                )
        advice = "Check the env's rewards, or lower the learning rate."
        if "observation" in text:
            advice = (
                f"Mend those, or end the episode at them. If they all end one: {advice.lower()}"
            )
        raise NonFiniteError(f"{message} {advice}")

    def _reach(self, stop: Stop, sums: jax.Array | None = None) -> None:
        if self._record(stop, sums):
            self._call_back(self._around.reporter.report, self._members, self._history, self._step)

    def _record(self, stop: Stop, sums: jax.Array | None = None) -> bool:
        """Log and evaluate, unless a resumed run has. Returns whether there is news."""
        history, step, by_member = self._history, self._step, self._population.by_member
        log = stop.log and step not in history.logs
        evaluate = stop.evaluate and step not in history.returns
        if log and sums is not None and history.names:  # The state may be some legs further on.
            history.log(step, metrics.unstacked(self._state.totals, by_member(sums, np.sum)))
        elif log:
            history.log(step, {n: by_member(x, np.sum) for n, x in self._state.totals.items()})
        if evaluate:
            self._count_time()
            if isinstance(self._members[0].task.judge, HostEnv):
                history.evaluated(step, self._score_on_host())
            else:
                history.evaluated(step, by_member(self._programs.score(self._state), np.mean))
            self._count_time("eval_s")
            self._around.progress.show_return(history.returns[step])
        self._is_saved &= not (log or evaluate)
        return log or evaluate

    def _call_back(self, action: Callable[..., None], *args: Any) -> None:
        """Whatever the user's code raises waits until the run is saved."""
        try:
            action(*args)
        except KeyboardInterrupt:
            if self._around.signals.received == signal.SIGINT:  # the second
                raise
            self._around.signals.note_ctrl_c()
        except BaseException as error:
            self._error = self._error or error

    def _save(self) -> None:
        keeper, start = self._around.keeper, time.monotonic()
        if keeper is None or self._is_saved:
            return
        self._count_time()
        numbers = [member.number for member in self._members]
        saved = Saved(self._population.arrays(self._state), self._history, numbers)
        if self._around.hosts.leads:
            self._call_back(self._around.reporter.flush)
            keeper.save(self._members, self._step, saved)
        self._cadence.saved(time.monotonic() - start)
        self._is_saved = True

    def _count_time(self, kind: str = "train_s") -> None:
        before, self._since = self._since, time.perf_counter()
        self._history.timing = self._history.timing._plus(Timing(**{kind: self._since - before}))

    def _score_on_host(self) -> np.ndarray:
        state = self._population.local(self._state.replace(source=()))  # without a replay buffer

        def score(index: int, task: Any) -> float:
            if index in self._history.failures:
                return math.nan
            own = member_state(state, index) if state.key.ndim else state
            policy, key = loop.policy(task, own), loop.evaluation_key(own)
            return hosted.play(policy, task.judge, key, self._around.job.eval_episodes).mean()

        return np.array([score(i, member.task) for i, member in enumerate(self._members)])
