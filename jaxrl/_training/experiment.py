"""Everything that decides what a run or a sweep learns."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._core import Agent, Env, checks
from jaxrl._core.conventions import DEFAULT, Conventions
from jaxrl._describe import labels
from jaxrl._describe.description import describe
from jaxrl._loop import warm_start
from jaxrl._loop.eval_schedule import EvalSchedule
from jaxrl._loop.problem import Problem, label
from jaxrl._loop.warm_start import Weights
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl._parallel.population import Population
from jaxrl._storage import numbering
from jaxrl._training import grid
from jaxrl._training.grid import Config
from jaxrl._utils.errors import ConfigError, flag, whole, within_limit
from jaxrl._utils.leaves import Arrays


class StoredWeights(NamedTuple):
    weights: Weights


class Member(NamedTuple):
    """One config with one seed. Members are numbered config by config."""

    number: int
    config: int
    seed: int
    problem: Problem
    schedule: EvalSchedule
    stored: int  # its number in a folder, which stays when the sweep grows


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Experiment:
    """The names of its fields are keys of `run.json`."""

    agent: Agent | None
    env: Env | None
    eval_env: checks.EvalEnv
    data: Any
    configs: list[Config] | None  # None for one run
    seeds: list[int]
    steps: int | None
    num_evals: int
    num_logs: int
    eval_episodes: int
    eval_at_start: bool = False
    stop_at: float | None = None
    later_steps: tuple[int, ...] = ()  # the budgets that it was resumed with
    replicas: int = 1
    init: Any = None  # what `warm_start.opened` takes, or `StoredWeights`
    max_memory: int | None = None
    diagnostics: bool = False
    grown_from: Sequence[Sequence[int]] = ()  # the counts of configs and seeds before each growth
    shard: Sequence[int] | None = None  # the I-th of N parts
    #: The stored numbers of a shard's members: the first ones, and those of each growth so far.
    held: Sequence[Sequence[int]] = ()
    conventions: Conventions = DEFAULT
    #: From an agent, stored arrays and an env to today's arrays, in a run that has been opened.
    migrated: Callable[[Agent, Arrays, Env], Arrays] = lambda agent, arrays, env: arrays
    record: Mapping[str, Any] | None = None  # the `run.json` that it was opened from
    # For a round of a search:
    stage: str = ""  # its name
    width: int | None = None  # of every batch, so that rounds share a program
    starts: Mapping[int, Any] | None = None  # by member, the (snapshot, index) that it goes on from
    continues: bool = False  # whether a later round may go on from this one

    def __post_init__(self) -> None:
        budget = [] if self.steps is None else ["steps"]
        for name in ["num_evals", "num_logs", "eval_episodes", *budget]:
            object.__setattr__(self, name, whole(name, getattr(self, name)))
        object.__setattr__(self, "init", warm_start.opened(self.init, self.agent, self.env))
        if self.conventions == DEFAULT:
            object.__setattr__(self, "conventions", warm_start.conventions_of(self.init))
        object.__setattr__(self, "eval_at_start", bool(self.eval_at_start))
        flag("diagnostics", self.diagnostics)
        has_env = self.env or self.eval_env or any("env" in each for each in self.configs or [])
        object.__setattr__(self, "stop_at", checks.check_stop_at(self.stop_at, bool(has_env)))
        if isinstance(self.eval_env, Mapping):
            object.__setattr__(self, "eval_env", dict(self.eval_env))

    @property
    def is_sweep(self) -> bool:
        return self.configs is not None

    @functools.cached_property
    def members(self) -> list[Member]:
        """The first look checks the experiment."""
        configs = self.configs or [{}]
        count = len(configs) * len(self.seeds)
        within_limit("members", count, f"{len(configs):,} configs x {len(self.seeds):,} seeds")
        self._check_generator(count)
        if self.shard and self.shard[1] > count:
            raise ConfigError(
                f"The sweep has {count:,} members, too few for {self.shard[1]:,} shards. Use fewer."
            )
        places = numbering.in_order(len(configs), len(self.seeds), self.grown_from)
        stored = {place: number for number, place in enumerate(places)}
        given = self.agent, self.env, self.eval_env, self.data
        problems = grid.problems(*given, configs, self.conventions, self.replicas)
        members: list[Member] = []
        for row, problem in enumerate(problems):
            is_lent = problem.acts_on_host and getattr(problem.env, "width", None) is not None
            if is_lent and (self.is_sweep or self.replicas > 1):
                raise ConfigError(
                    f"{problem.env.name} is one vector env, which cannot serve a sweep or several "
                    "devices. Pass from_gymnasium a function from a count to one."
                )
            budgets = whole("steps", configs[row].get("steps", self.steps)), *self.later_steps
            schedule = EvalSchedule.make(
                problem.source,
                budgets,
                self.num_evals,
                self.num_logs,
                self.eval_at_start,
                self.stop_at,
            )
            problem = problem.replace(diagnostics=self.diagnostics)
            for i, seed in enumerate(self.seeds):
                members.append(Member(len(members), row, seed, problem, schedule, stored[row, i]))
        return members

    def _check_generator(self, members: int) -> None:
        kind = getattr(jax.config, "jax_default_prng_impl")  # noqa: B009
        if "rbg" in kind and members * self.replicas > 1 and self.conventions.is_checked:
            raise ConfigError(
                f"Under vmap, jax_default_prng_impl={kind!r} draws for all members from the first "
                "one's key, so a seed's result would depend on its neighbours. Use threefry2x32, "
                "or train one run at a time on one device."
            )

    @functools.cached_property
    def groups(self) -> list[list[Member]]:
        """Members that can train as one program."""
        groups: dict[Any, list[Member]] = {}
        for member in self.members:
            leaves, structure = jax.tree.flatten(member.problem)
            program = structure, tuple(map(np.shape, leaves)), id(member.problem.data)
            groups.setdefault((program, member.schedule), []).append(member)
        return list(groups.values())

    @functools.cached_property
    def numbers_held(self) -> list[Sequence[int]]:
        """`held`, up to date. A shard gets neighbours in `groups`, so it compiles few programs."""
        index, count = self.shard or (0, 1)
        ends = [0, *(rows * columns for rows, columns in self.grown_from), len(self.members)]
        held = list(self.held)
        for start, end in list(itertools.pairwise(ends))[len(held) :]:
            new = [m.stored for group in self.groups for m in group if start <= m.stored < end]
            held.append(new[len(new) * index // count : len(new) * (index + 1) // count])
        return held

    @functools.cached_property
    def own_groups(self) -> list[list[Member]]:
        """Of the members that it trains, which in a shard are not all. Added ones are apart."""
        found = (
            [member for member in group if member.stored in numbers]
            for numbers in map(set, self.numbers_held)
            for group in self.groups
        )
        return list(filter(None, found))

    @functools.cached_property
    def own_members(self) -> dict[int, Member]:
        """Those members, by their stored numbers."""
        return {member.stored: member for group in self.own_groups for member in group}

    @functools.cached_property
    def weights(self) -> Weights | None:
        if isinstance(self.init, StoredWeights):
            return self.init.weights
        return warm_start.weights_for(self.init, [group[0].problem for group in self.groups])

    def trace(self, members: list[Member], devices: list[Any], size: int) -> CompiledLoop:
        """The loop of these members of one group, padded to `size`."""
        problems = [each.problem for each in members]
        seeds = [each.seed for each in members]
        if self.is_sweep:
            group = next(group for group in self.groups if any(m is members[0] for m in group))
            peers = [member.problem for member in group if member.seed == self.seeds[0]]
            population = Population.of(problems, seeds, devices, size, peers)
        elif self.replicas > 1:
            population = Population.of(problems * self.replicas, seeds * self.replicas, devices)
        else:
            population = Population.single(problems[0], seeds[0])
        horizon = members[0].schedule.horizon
        return CompiledLoop(population, horizon, self.weights, self.eval_episodes)

    @property
    def label(self) -> str:
        problems = [group[0].problem for group in self.groups]
        return label(
            [problem.agent for problem in problems], [problem.simulator for problem in problems]
        )

    @functools.cached_property
    def plain_configs(self) -> list[Config]:
        base = {name: describe(getattr(self, name)) for name in ("agent", "env", "steps")}
        return labels.plain([describe(config) for config in self.configs or [{}]], base)

    @property
    def ends(self) -> list[int]:
        """The step at which each config ends."""
        return [member.schedule.steps for member in self.members[:: len(self.seeds)]]

    def name_of(self, member: Member) -> str:
        config = f"config-{member.config}" if any(self.configs or []) else ""
        return "/".join(filter(None, [self.stage, config, f"seed-{member.seed}"]))
