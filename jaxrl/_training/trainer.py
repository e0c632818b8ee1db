"""Drives the compiled loop from the host, in chunks short enough to report, save and stop."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._core import HostEnv, NoEnv, masks
from jaxrl._describe.labels import ESTIMATE
from jaxrl._evaluation import python_env
from jaxrl._evaluation.evaluate import scored
from jaxrl._loop import health, loop, metrics
from jaxrl._loop.eval_schedule import Stop
from jaxrl._loop.health import Health
from jaxrl._parallel import profiling
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl._parallel.multihost import Hosts
from jaxrl._parallel.population import member_state
from jaxrl._policy import spot_checks
from jaxrl._policy.policy import Policy
from jaxrl._storage.cadence import Cadence
from jaxrl._training import estimates
from jaxrl._training.callbacks import Reporter
from jaxrl._training.checkpointing import RunWriter
from jaxrl._training.debugging import Debugger, have_bad_observations
from jaxrl._training.experiment import Experiment, Member
from jaxrl._training.history import History, Timing
from jaxrl._training.inspection import Inspection
from jaxrl._training.signals import Signals
from jaxrl._training.snapshot import Snapshot
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError, NonFiniteError, warn
from jaxrl._utils.lazy import Shards, on_host
from jaxrl.sources._collecting.faults import NON_FINITE
from jaxrl.sources._collecting.python_env import Recording, serving

_CHUNK_SECONDS = 0.5


class _Segment(NamedTuple):
    """Iterations that the devices have been given, and the arrays in which they will report."""

    iterations: int
    stop: Stop | None  # that it reaches
    health: Health
    sums: jax.Array  # of the metrics since the last log


class Trainer:
    """Trains one batch of an experiment's members, afresh or from the snapshot `start`."""

    def __init__(
        self,
        experiment: Experiment,
        members: list[Member],
        compiled: CompiledLoop,
        start: Snapshot | None,
        writer: RunWriter | None,
        reporter: Reporter,
        signals: Signals,
    ) -> None:
        self._experiment = experiment
        self._members = members
        self._compiled = compiled
        self._writer = writer
        self._reporter = reporter
        self._signals = signals
        self._population = compiled.population
        self._schedule = members[0].schedule
        self._problem = members[0].problem
        self._hosts = Hosts.of(self._population.devices)
        self._since = time.perf_counter()
        names = compiled.metric_names
        if start is None:
            self._state = compiled.init()
            self._history = History(len(members), names, envs=self._problem.eval_names)
        else:
            horizon = {"clock/horizon": np.int32(self._schedule.horizon)}  # later, if extended
            self._state = compiled.restore(leaves.plain(start.state, on_host) | horizon)
            self._history = start.history.continued(self._schedule, names)
            self._history.best = {n: self._local_rows(x) for n, x in self._history.best.items()}
        self._done = 0 if start is None else int(start.state.clock.iteration)
        self._stops = [stop for stop in self._schedule.stops if stop.iteration >= self._done]
        self._is_saved = start is not None
        self._is_at_log = False
        self._no_losses = health.of_info(self._problem.env, names)
        self._has_own_code = writer is not None and spot_checks.is_own(self._problem.agent)
        self._idle = self._problem.source.idle_iterations
        self._chunk = 1  # iterations
        self._debugger: Debugger | None = None
        self._pace = 1.0  # iterations a second
        self._error: BaseException | None = None  # a callback's, held back until the run is saved
        # Only the first of several hosts has the callbacks, and all must cut their chunks alike.
        self._waits_at_logs = reporter.may_interrupt or self._hosts.several
        self._cadence = Cadence(
            writer.every if writer else None, self._schedule.steps_per_iteration
        )

    @property
    def _steps(self) -> int:
        return self._done * self._schedule.steps_per_iteration

    @property
    def _live(self) -> list[int]:
        """The members that this process holds, and that have not failed."""
        local = [
            i for rows in self._population.rows.values() for i in rows if i < len(self._members)
        ]
        return [i for i in local if i not in self._history.failures]

    def run(self, compile_s: float, inspection: Inspection) -> Snapshot:
        """Train to the end of the schedule, or until asked to stop."""
        problem = self._problem
        history = self._history
        signals = self._signals
        history.timing = history.timing._plus(Timing(compile_s=compile_s))
        self._reporter.progress.skip(self._steps * len(self._members))
        self._reporter.progress.start_training()
        jax.block_until_ready(self._state)  # Initialising is no part of what a save costs.
        self._save()
        if problem.acts_on_host and 0 < self._steps < self._schedule.steps:
            warn(f"{problem.env.name} steps in Python, so the resumed run begins new episodes.")
        recording = Recording() if inspection.debug else None
        if recording is not None:
            self._debugger = Debugger(self._experiment, self._members, self._compiled, recording)
        profile = inspection.profile
        with serving(problem.env, recording) if problem.acts_on_host else contextlib.nullcontext():
            if self._stops and self._stops[0].iteration == self._done:
                self._reach(self._stops.pop(0))  # It was saved there, maybe before its log.
            while self._stops and self._may_go_on():
                if profile is not None and self._is_warm:
                    self._profile(profile)
                    profile = None
                else:
                    self.step()
        (heard,) = self._hosts.all_max(signals.received)
        if history.all_failed:
            history.give_up(self._schedule)
            self._is_saved = False
        elif heard == signal.SIGINT and self._done:
            self._record(Stop(self._done, log=True, evaluate=True))  # so that it has a score
        is_scored = problem.simulator or self._experiment.stage or history.all_failed
        if self._writer is not None and not (self._stops or is_scored):
            self._estimate_returns()
        self._save(is_last=True)
        self._count_time()
        heard, failed = self._hosts.all_max(signals.received, self._error is not None)
        signals.note(heard)
        if failed:
            raise self._error or RuntimeError(
                "A callback or an evaluation has failed in another process."
            )
        return Snapshot(self._members, history, self._state)

    def step(self) -> None:
        """One chunk. It ends where the state is needed: to evaluate, to save, or for a callback.

        Its segments, from log to log, are all queued, so the devices work while the host reports.
        """
        began = time.perf_counter()
        if self._debugger is not None:
            self._debugger.keep(self._state)
        segments = list[_Segment]()
        done = self._done
        new_log = self._is_at_log
        end = int(min(done + self._chunk, self._cadence.next_stop(done)))
        end = min(end, self._idle) if done < self._idle else end
        for stop in self._stops:
            count = min(end, stop.iteration) - done
            if segments and done + count < stop.iteration:
                break  # The next chunk can take this segment whole.
            self._state, found, sums = self._compiled.advance(self._state, count, new_log, done)
            done = done + count
            new_log = stop.log
            segments.append(_Segment(count, stop if done == stop.iteration else None, found, sums))
            if done == end or stop.evaluate or self._waits_at_logs:
                break
        iterations = done - self._done
        for segment in segments:
            self._finish(segment)
            if segment is segments[-1]:  # before an evaluation, which is no part of the pace
                self._set_pace(iterations / (time.perf_counter() - began))
            if segment.stop is not None:
                self._reach(self._stops.pop(0), segment.sums)

    @property
    def _is_warm(self) -> bool:
        """Whether an iteration has learned, unless the run is too short to wait for that."""
        end = self._schedule.stops[-1].iteration
        return self._done > self._idle or end <= self._idle + 1

    def _profile(self, folder: Path) -> None:
        """Trains on for a few iterations, and evaluates once more than the schedule says."""
        compiled = self._compiled
        compiled.wait_for_evaluation()
        end = self._done + max(profiling.ITERATIONS, compiled.block_length)
        with profiling.trace(folder, compiled.texts):
            while self._stops and self._done < end and not self._history.all_failed:
                self._chunk = end - self._done
                self.step()
            compiled.evaluate(self._state).block_until_ready()

    def _estimate_returns(self) -> None:
        """Until they are stored the run lacks its last evaluation, so a resume comes here again."""
        history = self._history
        last = history.returns.pop(self._steps), history.by_env.pop(self._steps)
        self._is_saved = False
        self._save()
        data = self._experiment.data
        found = estimates.of_members(self._members, self._live, self._state, data, self._signals)
        self._count_time("eval_s")
        if self._hosts.all_max(self._signals.received)[0]:
            return
        history.returns[self._steps], history.by_env[self._steps] = last
        if np.isfinite(found := np.fmax.reduce(self._hosts.gather(found))).any():
            history.log_more(self._steps, ESTIMATE, found)
        self._is_saved = False

    def _may_go_on(self) -> bool:
        """Between chunks: agree with the other hosts, and save if it is time."""
        left = (self._schedule.stops[-1].iteration - self._done) / self._pace
        heard, failed, due, is_busy, self._chunk = self._hosts.all_max(
            self._signals.received,
            self._error is not None,
            self._cadence.due(self._done, left),
            self._writer is not None and self._writer.is_busy,
            self._chunk,
        )
        if heard or failed or self._history.all_failed:
            return False
        if self._writer is not None and not is_busy:
            self._writer.settle()
        if due and not (is_busy and self._cadence.adapts):
            self._save()
        return True

    def _set_pace(self, pace: float) -> None:
        self._pace = pace
        self._chunk = self._compiled.in_blocks(pace * min(_CHUNK_SECONDS, self._cadence.seconds))
        if self._done == self._idle:  # The pace of a warm-up says nothing of what follows.
            self._chunk = 1

    def _finish(self, segment: _Segment) -> None:
        size = self._schedule.steps_per_iteration
        found = self._compiled.by_member(segment.health)
        self._done += segment.iterations
        self._is_saved = self._is_at_log = False
        self._reporter.progress.advance(segment.iterations * size * len(self._members))
        for index, text in health.failures(found, size, self._no_losses).items():
            if index not in self._history.failures:
                guess = "" if self._debugger else self._about_observations(index, segment.sums)
                self._fail(index, text + guess)
        if self._debugger is not None:
            self._debugger.check_observations(self._live, self._state, segment.sums)
        if found.replicas_diverged.any():
            raise ConfigError(
                f"The replicas of {self._problem.label} have different weights at step "
                f"{self._steps:,}. Step with optimizers.build, or pass the gradients and any other "
                "statistic of a batch through jaxrl.parts.replicas.mean."
            )

    def _about_observations(self, index: int, sums: jax.Array) -> str:
        logged = self._history.curves(index).metrics.get(NON_FINITE, np.zeros(0))
        if not ((logged > 0).any() or have_bad_observations(self._compiled, sums)[index]):
            return ""
        return ", after the env gave an observation with NaN or infinity in it"

    def _fail(self, index: int, text: str) -> None:
        writer = self._writer
        member = self._members[index]
        origin = ""
        is_mask = text.startswith(health.EMPTY_MASK)
        if self._debugger is not None and not (is_mask or index in self._history.stops):
            origin = f"\n{self._debugger.of_failure(index, self._state, self._no_losses)}"
            self._debugger = None  # Only a batch's first is traced, as that takes seconds.
        if self._experiment.is_sweep:
            self._history.failures[index] = text
            if index not in self._history.stops:
                warn(f"{self._experiment.name_of(member)} has failed: {text}.{origin}")
            return
        message = f"{member.problem.label} has stopped: {text}."
        if writer is not None:
            writer.settle()
        if writer is not None and self._hosts.is_primary:
            writer.record_failure(text)
            if (step := writer.furthest(member)) is not None:
                folder = writer.folder.name
                message += f" {folder} keeps its last good checkpoint, of step {step:,}."
        if is_mask:
            raise ConfigError(f"{message} {masks.EMPTY_ADVICE}")
        if origin:
            raise NonFiniteError(message + origin)
        advice = "Check the env's rewards, or lower the learning rate."
        if "observation" in text:
            advice = f"Fix those, or end the episode at them. If they all end one: {advice.lower()}"
        raise NonFiniteError(
            f"{message} {advice} debug=True (--debug) finds the line that made it."
        )

    def _reach(self, stop: Stop, sums: jax.Array | None = None) -> None:
        self._is_at_log = stop.log
        has_news = self._record(stop, sums)
        if stop.evaluate:
            self._keep_best()
            if self._history.has_reached(self._schedule):
                has_news |= self._record(stop._replace(log=True), sums)
                self._stops.clear()
            elif self._schedule.stop_at is not None:
                self._stop_members(sums)
        if stop.evaluate and has_news and self._experiment.diagnostics:
            self._call_back(self._reporter.histograms, self._members, self._steps, self._weights())
        if has_news:
            if self._writer is not None and self._reporter.may_interrupt:
                self._writer.wait()  # The user's code may open or copy the folder.
            report = self._reporter.report
            self._call_back(report, self._members, self._history, self._steps, self._policies())

    def _weights(self) -> dict[str, np.ndarray]:
        """The networks' arrays, with an axis of members."""
        arrays = leaves.named(leaves.without_optimizers(self._state.agent))
        names = leaves.under(arrays, health.weight_fields(self._problem.agent))
        by_member = self._population.by_member
        return {n: by_member(x, np.mean) for n, x in names.items() if "params/" in n and x.size}

    def _keep_best(self) -> None:
        if improved := self._history.improved(self._steps):
            state = leaves.without_optimizers(self._state.agent)
            if self._population.mesh is None:
                state = leaves.plain(state, lambda x: Shards.whole(np.array(x)[None]))
            else:
                state = leaves.plain(state, self._local_rows)
            self._history.keep_best(self._steps, improved, state)
            self._is_saved = False

    def _stop_members(self, sums: jax.Array | None) -> None:
        """Keep the state of those that have reached `stop_at`, since the others take them on."""
        history = self._history
        reached = np.flatnonzero(history.reached(self._schedule)).tolist()
        if members := [i for i in reached if i not in history.stops and i not in history.failures]:
            state = leaves.plain(self._state.agent, self._local_rows)
            history.stop(self._steps, members, state, self._totals(sums))
            self._is_saved = False

    def _totals(self, sums: jax.Array | None) -> dict[str, np.ndarray]:
        by_member = self._population.by_member
        if sums is not None and self._history.names:  # The state may be segments further on.
            return metrics.unstacked(self._state.totals, by_member(sums, np.sum))
        return {name: by_member(x, np.sum) for name, x in self._state.totals.items()}

    def _local_rows(self, array: Any) -> Shards:
        """A copy of those of this process's members. Of replicas, the first stands for all."""
        return self._population.shards(array, copy=True, count=len(self._members))

    def _policies(self) -> Callable[[int], Policy]:
        """From a member's index to its policy as it is now, until the state is donated."""
        state = self._state.replace(source=(), totals={})
        members = self._members
        is_elsewhere = self._hosts.several and self._experiment.is_sweep

        def policy(index: int) -> Policy:
            if is_elsewhere:
                raise ConfigError("In a sweep on several hosts, a report has no policy. Use load.")
            if any(leaf.is_deleted() for leaf in jax.tree.leaves(state)):
                raise ConfigError(
                    "Training has gone on since this report. Read its policy within the callback."
                )
            return loop.policy(members[index].problem, member_state(state, index))

        return policy

    def _record(self, stop: Stop, sums: jax.Array | None = None) -> bool:
        """Log and evaluate, unless a resumed run has. Returns whether there is news."""
        history = self._history
        step = self._steps
        by_member = self._population.by_member
        log = stop.log and step not in history.logs
        evaluate = stop.evaluate and step not in history.returns
        if log:
            history.log(step, self._totals(sums))
        if evaluate:
            self._count_time()
            self._compiled.wait_for_evaluation()
            self._count_time("compile_s")
            returns = by_member(self._compiled.evaluate(self._state), np.mean)
            for column, env in enumerate(self._problem.evaluation_envs):
                if isinstance(env, HostEnv):
                    returns[:, column] = self._evaluate_in_python(env)
                elif env.max_episode_steps is None and not isinstance(env, NoEnv):
                    self._explain(np.isnan(returns[:, column]), column)
            if self._debugger is not None and self._error is None:
                self._debugger.check_returns(self._live, self._state, returns)
            history.evaluated(step, returns)
            self._count_time("eval_s")
            self._reporter.progress.show_return(history.returns[step])
        self._is_saved &= not (log or evaluate)
        return log or evaluate

    def _explain(self, has_no_return: np.ndarray, column: int) -> None:
        """Play such a member's episodes again, for the error that says why."""
        for i in [i for i in self._live if has_no_return[i] and i not in self._history.stops][:1]:
            state = member_state(self._state.replace(source=()), i)
            problem = self._members[i].problem
            with self._holding_errors():
                scored(
                    loop.policy(problem, state),
                    problem.evaluation_envs[column],
                    episodes=-(-self._experiment.eval_episodes // problem.replicas),
                    seed=loop.evaluation_key(state),
                )

    @contextlib.contextmanager
    def _holding_errors(self) -> Iterator[None]:
        """What an evaluation refuses waits until the run is saved."""
        try:
            yield
        except ConfigError as error:
            self._error = self._error or error

    def _call_back(self, action: Callable[..., None], *args: Any) -> None:
        """Whatever the user's code raises waits until the run is saved."""
        try:
            action(*args)
        except KeyboardInterrupt:
            if self._signals.received == signal.SIGINT:  # the second
                raise
            self._signals.note(signal.SIGINT)
        except BaseException as error:
            self._error = self._error or error

    def _save(self, is_last: bool = False) -> None:
        """Training waits only for a copy on the host, unless the save before has not ended."""
        if (writer := self._writer) is None:
            return
        if not self._is_saved or (is_last and writer.has_failed):
            began = time.monotonic()
            writer.settle()
            self._count_time()
            self._call_back(self._reporter.flush)
            arrays = self._population.arrays(self._state, copy=not is_last)
            writer.save(self._members, self._steps, arrays, self._history, self._actions())
            self._cadence.saved(time.monotonic() - began)
            self._is_saved = True
        if is_last:
            writer.settle(is_last=True)

    def _actions(self) -> tuple[int, Any] | None:
        """Of one member, by which `load` can tell that the user's code has been edited."""
        if not ((live := self._live) and self._has_own_code):
            return None
        state = member_state(self._state.replace(source=()), live[0])
        return live[0], spot_checks.recorded(loop.policy(self._members[live[0]].problem, state))

    def _count_time(self, kind: str = "train_s") -> None:
        before = self._since
        self._since = time.perf_counter()
        self._history.timing = self._history.timing._plus(Timing(**{kind: self._since - before}))

    def _evaluate_in_python(self, env: HostEnv) -> np.ndarray:
        """Each process plays the members that it holds."""
        state = self._state.replace(source=())  # without a buffer
        count = len(self._members)
        live = self._live
        states = [member_state(state, i) for i in live]
        policies = [
            loop.policy(self._members[i].problem, x) for i, x in zip(live, states, strict=True)
        ]
        keys = list(map(loop.evaluation_key, states))
        returns = np.full(count, np.nan, np.float32)
        if live:
            episodes = self._experiment.eval_episodes
            env = self._problem.for_scoring(env)
            cut_at = self._problem.conventions.evaluation_limit
            with self._holding_errors():
                returns[live] = python_env.mean_returns(policies, env, keys, episodes, cut_at)
        return np.fmax.reduce(self._hosts.gather(returns))
