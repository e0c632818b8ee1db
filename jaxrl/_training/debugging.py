"""`debug=True`: replays the iterations before a failure, to find where its NaN was made.

Training runs the same program as without it, and only keeps a copy of an earlier state.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._compile import frames, non_finite, platforms, tracing
from jaxrl._compile.non_finite import Place, Step
from jaxrl._core import HostEnv, NoEnv
from jaxrl._kernels import choice
from jaxrl._loop import health, loop, metrics
from jaxrl._loop.loop import TrainState
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl._parallel.population import member_state
from jaxrl._training.experiment import Experiment, Member
from jaxrl._utils import leaves
from jaxrl._utils.errors import warn
from jaxrl.parts import replicas
from jaxrl.sources._collecting import faults, python_env
from jaxrl.sources._collecting.python_env import Recording

#: Of a state after some iterations, its health and the sums of their metrics.
Test = Callable[[TrainState, health.Health, Any], bool]
_NOT_REPEATED = (
    "debug=True replayed those steps, but all stayed finite, as rounding differed. On a GPU, "
    "XLA_FLAGS=--xla_gpu_deterministic_ops=true makes a replay more exact."
)


class _Copy(NamedTuple):
    """A batch's state on the host."""

    iteration: int
    arrays: leaves.Arrays
    steps: dict[int, int]  # that each device's simulators in Python had taken


class Debugger:
    """For one batch. A run's first copy is that of its start."""

    def __init__(
        self,
        experiment: Experiment,
        members: list[Member],
        compiled: CompiledLoop,
        recording: Recording,
    ) -> None:
        self._compiled = compiled
        self._members = members
        self._experiment = experiment
        self._has_warned = False
        self._recording = recording
        self._harmless: set[Any] | None = None  # what has not been finite from the start
        self._copies: list[_Copy] = []  # the last with no other such array, and the last of all

    def keep(self, state: TrainState) -> None:
        """Before each chunk."""
        copy = self._copy(state)
        found = {
            (name, test)
            for name, x in leaves.under(copy.arrays, ["agent", "source"]).items()
            for test in (np.isnan, np.isinf)
            if non_finite.is_float(x) and test(x).any()
        }
        self._harmless = found if self._harmless is None else self._harmless
        self._copies = [copy] if found <= self._harmless else [self._copies[0], copy]
        self._recording.forget_before(self._copies[0].steps)

    def of_failure(self, index: int, now: TrainState, ignored: set[str]) -> str:
        """What has made a loss, a return or a weight of this member non-finite."""

        def has_failed(_: TrainState, found: health.Health, __: Any) -> bool:
            return index in health.failures(self._compiled.by_member(found), 1, ignored)

        def culprits(results: Any) -> list[tuple[str, Any]]:
            state, _, totals = results
            names = [f"2/{name}" for name in health.watched(totals) if name not in ignored]
            parts = [f"0/{name}" for name in leaves.named(state)]
            weights = health.weight_fields(self._members[index].problem.agent)
            names += leaves.under(dict.fromkeys(parts), [f"0.{field}" for field in weights])
            return [(name, _is_bad) for name in names] + [(name, np.isnan) for name in parts]

        return _attempt(lambda: self._explained(index, now, has_failed, culprits))

    def check_observations(self, live: list[int], now: TrainState, sums: jax.Array) -> None:
        """Warn of the first that is not finite. One that ends its episode does not stop a run."""

        def has_one(_: TrainState, __: health.Health, sums: Any) -> bool:
            return bool(have_bad_observations(self._compiled, sums)[index])

        found = have_bad_observations(self._compiled, sums)
        if (index := next((i for i in live if found[i]), None)) is not None:
            origin = functools.partial(self._explained, index, now, has_one, _sum_of_observations)
            self._warn(index, "gave an observation that is not finite", origin)

    def check_returns(self, live: list[int], now: TrainState, returns: np.ndarray) -> None:
        """Warn of the first evaluation that is not finite. `returns` are shaped (member, env)."""
        envs = self._members[0].problem.evaluation_envs
        for index, column in np.argwhere(~np.isfinite(returns)).tolist():
            if index in live and not isinstance(envs[column], HostEnv | NoEnv):
                origin = functools.partial(self._of_evaluation, index, now, column)
                self._warn(
                    index, f"gave an evaluation a return of {returns[index, column]}", origin
                )

    def _warn(self, index: int, fault: str, origin: Callable[[], str]) -> None:
        if not self._has_warned:
            self._has_warned = True
            name = self._experiment.name_of(self._members[index])
            warn(f"The env of {name} {fault}.\n{_attempt(origin)}")

    def _of_evaluation(self, index: int, state: TrainState, column: int) -> str:
        problem = self._members[index].problem
        arguments = problem, member_state(state.replace(source=()), index)
        episodes = -(-self._compiled.episodes // problem.replicas)
        run, _ = self._run(functools.partial(loop.evaluate, episodes=episodes), arguments)
        trail: list[Step] = []
        source = run.follow(Place(0, column), trail)
        return f"In it, {self._text(trail, source and self._input(arguments, source))}"

    def _explained(self, index: int, now: TrainState, test: Test, culprits: Any) -> str:
        end = int(np.asarray(jax.block_until_ready(now).clock.iteration))
        with self._recording.replaying():
            before = self._last_before(self._copies[-1], end, test)
            run, shapes, arguments = self._iteration(index, before)
            results = dict(zip(leaves.named(shapes), run.results, strict=True))
            for name, is_culprit in culprits(shapes):
                if (entry := non_finite.first_entry(results[name], is_culprit)) is not None:
                    place = Place(list(results).index(name), entry)
                    return self._traced_back(index, before, run, arguments, place)
        return _NOT_REPEATED

    def _traced_back(
        self, index: int, before: _Copy, run: non_finite.Run, arguments: Any, place: Place
    ) -> str:
        """A replay buffer, say, may have held the value for many iterations."""
        trail: list[Step] = []
        of_problem = len(jax.tree.leaves(arguments[0]))
        while (source := run.follow(place, trail)) is not None:
            if source.array < of_problem:
                return self._text(trail, self._input(arguments, source))
            place = Place(source.array - of_problem, source.entry)
            value = non_finite.entry_of(run.inputs[source.array], source.entry)
            has_it = functools.partial(self._holds, index, place, value)
            earlier = [each for each in self._copies if each.iteration < before.iteration]
            earlier = [x for x in earlier if not has_it(self._compiled.restore(x.arrays))]
            if not earlier:
                return self._from_the_start(index, arguments, place, trail)
            before = self._last_before(earlier[-1], before.iteration, has_it)
            run, _, arguments = self._iteration(index, before)
        steps = before.iteration * self._members[index].schedule.steps_per_iteration
        return f"In the iteration from step {steps:,}, {self._text(trail, None, index)}"

    def _from_the_start(self, index: int, arguments: Any, place: Place, trail: list[Step]) -> str:
        name = list(leaves.named({"agent": arguments[1], "source": arguments[2]}))[place.array]
        member = self._members[index]

        def init(problem: Any, weights: Any) -> Any:
            state = loop.init(
                problem, jax.random.key(member.seed), member.schedule.horizon, weights
            )
            return state.agent, state.source

        if self._copies[0].iteration == 0 and member.problem.replicas == 1:
            given = member.problem, self._experiment.weights
            source = self._run(init, given)[0].follow(place, trail)
            text = self._text(trail, source and self._input(given, source))
            return f"At initialisation, {text}"
        return self._text(trail, f"the state's {name}, which had held it for some time")

    def _last_before(self, start: _Copy, end: int, test: Test) -> _Copy:
        """The state before the iteration at which `test` turns true, by bisection."""
        while end - start.iteration > 1:
            count = (end - start.iteration) // 2
            self._recording.go_to(start.steps)
            state = self._compiled.restore(jax.tree.map(np.array, start.arrays))
            after = self._compiled.advance(state, count, True, start.iteration)
            if test(*jax.block_until_ready(after)):
                end = start.iteration + count
            else:
                start = self._copy(after[0])
        return start

    def _copy(self, state: TrainState) -> _Copy:
        arrays = leaves.plain(jax.block_until_ready(state), np.array)
        return _Copy(int(arrays["clock/iteration"]), arrays, self._recording.position())

    def _holds(self, index: int, place: Place, value: float, state: TrainState, *_: Any) -> bool:
        array = jax.tree.leaves(self._of_member(index, state))[place.array]
        return non_finite.is_alike(non_finite.entry_of(array, place.entry), value)

    def _of_member(self, index: int, state: TrainState) -> tuple[Any, ...]:
        """The arguments of its iteration. Replicas keep their axis."""
        if self._members[index].problem.replicas == 1:
            state = member_state(state, index)
        else:
            state = jax.device_put(state, jax.devices()[0])
        return state.agent, state.source, state.key, state.clock

    def _iteration(self, index: int, before: _Copy) -> tuple[non_finite.Run, Any, Any]:
        problem = self._members[index].problem
        arguments = problem, *self._of_member(index, self._compiled.restore(before.arrays))
        iterate = functools.partial(loop.iterate, None)
        if problem.replicas > 1:
            devices, name = replicas._AXES
            of_replicas = jax.vmap(iterate, (None, 0, 0, 0, None), axis_name=name)
            on_device = jax.vmap(of_replicas, None, axis_size=1, axis_name=devices)
            iterate = on_device  # type: ignore[assignment]
        share = len(self._members) if problem.replicas > 1 else self._compiled.members_per_device
        steps = self._recording.of_member(before.steps, *divmod(index, share))
        return *self._run(iterate, arguments, steps if problem.acts_on_host else None), arguments

    def _run(
        self, function: Any, arguments: Any, steps: non_finite.Answers = None
    ) -> tuple[non_finite.Run, Any]:
        with (
            tracing.current(),
            platforms.tracing_for(platforms.default()),
            choice.setting("xla"),
            faults.summing(True),
        ):
            closed, shapes = frames.traced(function, *arguments)
        return non_finite.Run(closed, jax.tree.leaves(arguments), steps), shapes

    def _input(self, arguments: Any, source: Place) -> str:
        name = list(leaves.named(arguments))[source.array].partition("/")[2]
        array = jax.tree.leaves(arguments)[source.array]
        entry = list(map(int, np.unravel_index(source.entry, np.shape(array))))
        return f"{name.replace('/', '.')}{entry or ''}"

    def _text(self, trail: list[Step], source: str | None, index: int = 0) -> str:
        if source is not None:
            used = f". {frames.explanation(trail, is_made=False)}" if trail else ""
            return f"it came from {source}{used}"
        problem = self._members[index].problem
        if trail and problem.acts_on_host and trail[-1].stack[-1].primitive.name == "io_callback":
            return f"{python_env.culprit(problem.env, trail[-1].result)} was {trail[-1].value}."
        return frames.explanation(trail) if trail else "it was a constant in the state."


def _attempt(explain: Callable[[], str]) -> str:
    """Whatever goes wrong in a replay is not to hide the failure, or to end a sweep."""
    try:
        return explain()
    except non_finite.NotRepeated:
        return _NOT_REPEATED
    except Exception as error:
        return f"debug=True could not replay those steps ({type(error).__name__}: {error})."


def have_bad_observations(compiled: CompiledLoop, sums: jax.Array) -> np.ndarray:
    """For each member, whether these sums of metrics count one that is not finite."""
    by_member = compiled.population.by_member(sums, np.sum)
    totals = metrics.unstacked(compiled.metric_names, by_member)
    return totals.get(faults.NON_FINITE, np.zeros((len(by_member), 2)))[:, 0] > 0


def _sum_of_observations(_: Any) -> list[tuple[str, Any]]:
    return [(f"2/{faults.SUM}", _is_bad)]


def _is_bad(array: np.ndarray) -> Any:
    return ~np.isfinite(array)
