"""Everything that decides a search, and the sweeps that its rounds stand for."""

import dataclasses
import functools
from typing import Any

import jax

from jaxrl._training.experiment import Experiment
from jaxrl._training.sweep import Ranking, Sweep
from jaxrl._tuning import ranges, rounds
from jaxrl._tuning.methods import PBT, Method, SearchProblem
from jaxrl._tuning.ranges import Ranges
from jaxrl._tuning.rounds import Round
from jaxrl._utils.errors import ConfigError, whole

OPTIONS = ("trials", "test_seeds", "metric", "search_seed")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Study:
    base: Experiment  # with the tuning seeds, and no configs
    space: Ranges
    method: Method
    trials: int
    test_seeds: list[int]
    metric: Ranking
    search_seed: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "trials", whole("trials", self.trials))
        object.__setattr__(self, "search_seed", whole("search_seed", self.search_seed, minimum=0))
        if both := sorted(set(self.base.seeds) & set(self.test_seeds)):
            raise ConfigError(
                f"The seeds {both} are both tuning and test seeds. A winner is partly lucky on the "
                "seeds that chose it, so test on others."
            )
        if fixed := sorted(self.space.keys() & {"steps", "env"}):
            raise ConfigError(f"{fixed[0]} cannot be searched: trials must face the same task.")

    @functools.cached_property
    def extremes(self) -> Experiment:
        """With every bound and choice, so that a bad one is found before any training."""
        configs = [ranges.config(self.space, point) for point in ranges.extremes(self.space)]
        experiment = dataclasses.replace(self.base, configs=configs)
        if len(experiment.groups) > 1 and isinstance(self.method, PBT):
            static = next(filter(self._is_static, self.space), "the space")
            raise ConfigError(
                f"The values of {static} need different programs, but PBT copies states between "
                "trials. Search only traced fields with it."
            )
        return experiment

    def next_round(self, done: list[Round]) -> Round | None:
        """The method's rounds, and then the winner's test."""
        tuning = [each for each in done if not each.is_test]
        if len(tuning) == len(done) and (proposed := self.method._next(self._problem, done)):
            return proposed
        return next(iter(self._tests(tuning)[len(done) - len(tuning) :]), None)

    def experiment(self, known: list[Round], index: int, before: Sweep | None = None) -> Experiment:
        """The sweep of one round. `before` is that of the round before, if it goes on from it."""
        now = known[index]
        starts = None
        seeds = self.test_seeds if now.is_test else self.base.seeds
        if now.parents is not None and before is not None:
            numbers = [row * len(seeds) + i for row in now.parents for i in range(len(seeds))]
            starts = {child: before._places[number] for child, number in enumerate(numbers)}
        return dataclasses.replace(
            self.base,
            configs=[ranges.config(self.space, point) for point in now.points],
            seeds=seeds,
            later_steps=tuple(now.budgets[1:]),
            stage=rounds.name(known, index),
            width=now.width,
            starts=starts,
            continues=now.budgets[-1] < now.budgets[0],
        )

    @property
    def _problem(self) -> SearchProblem:
        self.method._check(self.space)
        sources = [member.problem.source for member in self.extremes.members]
        return SearchProblem(
            space=self.space,
            trials=self.trials,
            seeds=len(self.base.seeds),
            steps=whole("steps", self.base.steps),
            shortest=max((2 * s.idle_iterations + 1) * s.steps_per_iteration for s in sources),
            seed=self.search_seed,
            on_cpu=jax.default_backend() == "cpu",
        )

    def _tests(self, tuning: list[Round]) -> list[Round]:
        """The winner afresh on the test seeds, with a round for each change of its values."""
        line = rounds.winner(tuning)
        final, row = line[-1]
        if final.objective[row].count() == 0:
            raise ConfigError("Every trial has failed, so there is no winner. Narrow the space.")
        # The search's own program, unless that would be mostly padding.
        width = final.width if (final.width or 0) <= 2 * len(self.test_seeds) else None
        tests: list[Round] = []
        for point, _, end in rounds.schedule(line):
            budgets = [*(tests[-1].budgets if tests else final.budgets[:1]), end]
            parents = [0] if tests else None
            tests.append(Round([final.trials[row]], [point], budgets, parents, width, is_test=True))
        return tests

    def _is_static(self, name: Any) -> bool:
        alone = {name: self.space[name]}
        configs = [ranges.config(alone, point) for point in ranges.extremes(alone)]
        return len(dataclasses.replace(self.base, configs=configs).groups) > 1
