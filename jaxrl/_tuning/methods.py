"""Ways to search. Each is a pure function from the rounds so far to the next, so it resumes."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxrl._core import Struct, field
from jaxrl._tuning import ranges
from jaxrl._tuning.ranges import Choice, LogUniform, Point, Ranges
from jaxrl._tuning.rounds import Round, best_rows
from jaxrl._utils.errors import ConfigError, import_extra, unknown


class SearchProblem(NamedTuple):
    space: Ranges
    trials: int
    seeds: int  # how many each trial runs with
    steps: int
    shortest: int  # the fewest steps in which every trial learns something
    seed: int  # of the method's own draws
    on_cpu: bool

    def random(self, rounds: list[Round]) -> np.random.Generator:
        return np.random.default_rng([self.seed, len(rounds)])

    def share_of_steps(self, share: float) -> int:
        return min(max(round(self.steps * share), self.shortest), self.steps)


class Method(Struct):
    def _check(self, space: Ranges) -> None:
        """Raise a `ConfigError` if it cannot search this space."""

    def _next(self, problem: SearchProblem, rounds: list[Round]) -> Round | None:
        raise NotImplementedError


class Random(Method):
    """Independent draws, each trained for the whole budget.

    >>> method = tuning.Random()  # for `jaxrl.tune`
    """

    def _next(self, problem: SearchProblem, rounds: list[Round]) -> Round | None:
        shares = problem.random(rounds).random((problem.trials, len(problem.space)))
        return None if rounds else _first(_points(problem.space, shares), [problem.steps])


class Sobol(Method):
    """A scrambled Sobol sequence, which covers the space more evenly. Best with 2**n trials.

    >>> method = tuning.Sobol()  # for `jaxrl.tune`
    """

    def _next(self, problem: SearchProblem, rounds: list[Round]) -> Round | None:
        return None if rounds else _first(_sobol(problem, problem.space), [problem.steps])


class Halving(Method):
    """Successive halving: all trials start, and only the best of each round train on.

    >>> method = tuning.Halving(factor=4)  # for `jaxrl.tune`
    """

    factor: int = field(default=4, static=True, min=2, help="One trial in this many goes on.")
    rounds: int = field(default=3, static=True, min=2, help="Each ends `factor` times as late.")

    def _next(self, problem: SearchProblem, rounds: list[Round]) -> Round | None:
        if len(rounds) == self.rounds:
            return None
        end = problem.share_of_steps(float(self.factor) ** (len(rounds) + 1 - self.rounds))
        if rounds:
            last = rounds[-1]
            rows = best_rows(last)[: math.ceil(len(last.points) / self.factor)]
            trials = [last.trials[i] for i in rows]
            points = [last.points[i] for i in rows]
            return Round(trials, points, [*last.budgets, end], rows, last.width)
        # On CPU a wide batch is no faster per member, so every round uses the last one's program.
        finalists = math.ceil(problem.trials / self.factor ** (self.rounds - 1))
        width = finalists * problem.seeds if problem.on_cpu else None
        return _first(_sobol(problem, problem.space), [problem.steps, end], width)


class PBT(Method):
    """Population-based training (Jaderberg et al., 2017, arXiv:1711.09846).

    After each generation, the worst trials take the whole state of one of the best, with its values
    nudged. Only traced fields can be searched. The winner is a schedule of values.

    >>> method = tuning.PBT(generations=10)  # for `jaxrl.tune`
    """

    generations: int = field(default=10, static=True, min=2, help="Equal parts of the budget.")
    fraction: float = field(default=0.25, static=True, min=0, max=0.5, help="Replaced each time.")
    start: Mapping[str, Any] | None = field(
        default=None, static=True, help="Narrower ranges within the space, for the first values."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.start is not None:
            object.__setattr__(self, "start", ranges.checked(self.start, "start"))

    def _check(self, space: Ranges) -> None:
        for name, first in (self.start or {}).items():
            if name not in space:
                raise unknown("range to start in", name, space)
            whole = space[name]
            is_choice = isinstance(whole, Choice) or isinstance(first, Choice)
            if is_choice or not all(
                whole._extremes()[0] <= x <= whole._extremes()[1] for x in first._extremes()
            ):
                raise ConfigError(f"start[{name!r}] must be a range of numbers within {whole}.")

    def _next(self, problem: SearchProblem, rounds: list[Round]) -> Round | None:
        if len(rounds) == self.generations:
            return None
        end = problem.share_of_steps((len(rounds) + 1) / self.generations)
        if not rounds:
            points = _sobol(problem, {**problem.space, **(self.start or {})})
            return _first(points, [problem.steps, end], problem.trials * problem.seeds)
        last = rounds[-1]
        random = problem.random(rounds)
        order = best_rows(last)
        count = min(math.ceil(self.fraction * problem.trials), problem.trials // 2)
        parents = list(range(problem.trials))
        points = list(last.points)
        for loser in order[problem.trials - count :]:
            parents[loser] = int(random.choice(order[:count]))
            copied = last.points[parents[loser]]
            points[loser] = {
                # Where all are about as bad, small steps alone would wander.
                name: each._at(random.random())
                if random.random() < 0.25
                else each._nudged(copied[name], random)
                for name, each in problem.space.items()
            }
        return Round(last.trials, points, [*last.budgets, end], parents, last.width)


class Optuna(Method):
    """Optuna's TPE sampler, asked for a batch of trials at a time. It needs the extra `optuna`.

    >>> method = tuning.Optuna(batch=8)  # for `jaxrl.tune`
    """

    batch: int = field(default=8, static=True, min=1, help="Trials that train at once.")

    def _check(self, space: Ranges) -> None:
        import_extra("optuna", "optuna", "Searching with Optuna")

    def _next(self, problem: SearchProblem, rounds: list[Round]) -> Round | None:
        import optuna

        done = sum(len(each.points) for each in rounds)
        if done == problem.trials:
            return None
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            points = self._ask(problem, rounds, min(self.batch, problem.trials - done))
        finally:
            optuna.logging.set_verbosity(verbosity)
        width = min(self.batch, problem.trials) * problem.seeds
        return Round(list(range(done, done + len(points))), points, [problem.steps], width=width)

    def _ask(self, problem: SearchProblem, rounds: list[Round], count: int) -> list[Point]:
        """From a new study that is told the rounds so far, so that Optuna need store nothing."""
        from optuna import create_study, distributions, samplers

        def distribution(each: Any) -> Any:
            if isinstance(each, Choice):
                return distributions.CategoricalDistribution(each._extremes())
            kind = (
                distributions.IntDistribution if each.integer else distributions.FloatDistribution
            )
            low, high = map(each._value, each._extremes())
            return kind(low, high, log=isinstance(each, LogUniform))

        with warnings.catch_warnings(action="ignore"):  # that an option is experimental
            # The liar keeps the trials of one batch apart.
            seed = int(problem.random(rounds).integers(2**31))
            sampler = samplers.TPESampler(
                seed=seed, n_startup_trials=self.batch, constant_liar=True
            )
        study = create_study(direction="maximize", sampler=sampler)
        space = {name: distribution(each) for name, each in problem.space.items()}
        for each in rounds:
            for point, score in zip(
                each.points, each.objective.filled(-np.inf).mean(1), strict=True
            ):
                study.enqueue_trial(point)
                study.tell(study.ask(space), float(score))
        return [study.ask(space).params for _ in range(count)]


BY_NAME = {kind.__name__.lower(): kind for kind in (Sobol, Random, Halving, PBT, Optuna)}


def checked(method: Any) -> Method:
    if isinstance(method, Method):
        return method
    if not isinstance(method, str) or method.lower() not in BY_NAME:
        raise unknown("method", method, BY_NAME)
    return BY_NAME[method.lower()]()


def _first(points: list[Point], budgets: list[int], width: int | None = None) -> Round:
    return Round(list(range(len(points))), points, budgets, width=width)


def _sobol(problem: SearchProblem, space: Ranges) -> list[Point]:
    from scipy.stats import qmc

    sequence = qmc.Sobol(len(space), rng=problem.random([]))
    return _points(
        space, sequence.random_base2((problem.trials - 1).bit_length())[: problem.trials]
    )


def _points(space: Ranges, shares: np.ndarray) -> list[Point]:
    return [
        {name: each._at(share) for (name, each), share in zip(space.items(), row, strict=True)}
        for row in shares.tolist()
    ]
