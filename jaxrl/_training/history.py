"""What the members of one program have reported so far."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxrl._core.host_env import REPORTED
from jaxrl._describe import labels
from jaxrl._describe.labels import RETURN
from jaxrl._loop.eval_schedule import EvalSchedule
from jaxrl._utils.lazy import Shards, Stacked
from jaxrl._utils.leaves import Arrays

_BEST = "best/"  # how the stored names of those arrays begin
_AT_STOP = "@stop/"  # and among them, the names of the whole state of an agent at its stop


class Timing(NamedTuple):
    """Wall time in seconds. Compiling includes tracing; training includes initialisation."""

    compile_s: float = 0.0
    train_s: float = 0.0
    eval_s: float = 0.0

    def _plus(self, other: "Timing") -> "Timing":
        return Timing(*(a + b for a, b in zip(self, other, strict=True)))

    def __str__(self) -> str:
        return "compiled in {:.1f} s, trained in {:.1f} s, evaluated in {:.1f} s".format(*self)


class Curves(NamedTuple):
    """One member's share of a `History`, under the names that a `Run` gives them."""

    returns: np.ndarray
    steps: np.ndarray
    metrics: dict[str, np.ndarray]
    log_steps: np.ndarray
    failure: str | None
    returns_by_env: dict[str, np.ndarray]


@dataclasses.dataclass
class History:
    """By step, values with an entry per member. Those of a member that has failed are NaN."""

    members: int
    names: list[str]  # of the metrics
    logs: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # (name, member)
    returns: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    failures: dict[int, str] = dataclasses.field(default_factory=dict)  # by member
    timing: Timing = dataclasses.field(default_factory=Timing)
    envs: tuple[str, ...] = ()  # the names of the evaluation envs, if they have any
    by_env: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # (env, member)
    #: The arrays of each member's agent at its best evaluation, and the steps of those.
    best: dict[str, Any] = dataclasses.field(default_factory=dict)
    best_steps: dict[int, int] = dataclasses.field(default_factory=dict)  # by member
    #: The step at which a member has reached `stop_at`, while others trained on. It trains on with
    #: them, in case a resume raises `stop_at`, but nothing after this step is shown.
    stops: dict[int, int] = dataclasses.field(default_factory=dict)
    last_logs: dict[int, dict[str, float]] = dataclasses.field(default_factory=dict)  # at the stops

    def log(self, step: int, totals: Arrays) -> None:
        """`totals` are shaped (member, 2). With nothing to average, a metric repeats itself.

        One that the agent no longer reports is NaN.
        """
        self.logs[step] = self._means(totals)

    def log_more(self, step: int, name: str, values: np.ndarray) -> None:
        """Adds a metric to the log at `step`. In the others it is NaN."""
        names = list(dict.fromkeys([*self.names, name]))
        self.logs = self._logs_of(names)
        self.names = names
        self.logs[step][names.index(name)] = values

    def _means(self, totals: Arrays) -> np.ndarray:
        gone = np.tile([np.nan, 1], (self.members, 1))
        sums = np.array([totals.get(name, gone) for name in self.names], np.float32)
        total, weight = np.moveaxis(sums.reshape(-1, self.members, 2), -1, 0)
        means = (
            next(reversed(self.logs.values())).copy() if self.logs else np.full_like(total, np.nan)
        )
        with np.errstate(invalid="ignore"):
            return self._masked(np.divide(total, weight, out=means, where=weight > 0))

    def evaluated(self, step: int, returns: np.ndarray) -> None:
        """`returns` are shaped (member, env)."""
        by_env = self._masked(np.array(returns, np.float32).T)
        self.returns[step] = by_env[0]
        self.by_env[step] = by_env[: len(self.envs)]

    def improved(self, step: int) -> list[int]:
        """The members whose evaluation at `step` is their best yet."""
        before = [-np.inf] * self.members
        for member, best in self.best_steps.items():
            before[member] = self.returns[best][member]
        return np.flatnonzero(self.returns[step] > before).tolist()

    def keep_best(self, step: int, members: list[int], arrays: dict[str, Shards]) -> None:
        self._keep(np.setdiff1d(list(self.best_steps), members), arrays)
        self.best_steps = self.best_steps | dict.fromkeys(members, step)

    def stop(
        self, step: int, members: list[int], arrays: dict[str, Shards], totals: Arrays
    ) -> None:
        """These members end here, with this state of their agents, and a log of these `totals`."""
        self._keep(list(self.stops), {_AT_STOP + name: x for name, x in arrays.items()})
        self.stops = self.stops | dict.fromkeys(members, step)
        means = self.logs[step] if step in self.logs else self._means(totals)
        logs = {i: dict(zip(self.names, means[:, i].tolist(), strict=True)) for i in members}
        self.last_logs = self.last_logs | logs

    def state_at_stop(self, member: int) -> Arrays:
        found = {name: x for name, x in self.best.items() if name.startswith(_AT_STOP)}
        return {name.removeprefix(_AT_STOP): np.asarray(x[member]) for name, x in found.items()}

    def best_of(self, member: int) -> tuple[int, Arrays] | None:
        """The step of its best evaluation, and what its agent was then."""
        if member in self.stops or member not in self.best_steps:
            return None
        found = {n: x[member] for n, x in self.best.items() if not n.startswith(_AT_STOP)}
        return self.best_steps[member], found

    def shows(self, member: int, step: int) -> bool:
        return step <= self.stops.get(member, step)

    def _keep(self, kept: Any, arrays: dict[str, Shards]) -> None:
        """`arrays`, but for the rows of the members whose earlier ones are `kept`."""
        others = np.array(kept, int)
        for name in arrays.keys() & self.best.keys():
            for first, piece in arrays[name].pieces.items():
                rows = others[(first <= others) & (others < first + len(piece))] - first
                piece[rows] = self.best[name][first : first + len(piece)][rows]
        is_stop = any(name.startswith(_AT_STOP) for name in arrays)
        other_kind = {n: x for n, x in self.best.items() if n.startswith(_AT_STOP) != is_stop}
        self.best = other_kind | arrays

    def reached(self, schedule: EvalSchedule, until: float = np.inf) -> np.ndarray:
        """For each member, whether it has had the return at which to stop."""
        steps = [step for step in schedule.eval_steps if step in self.returns and step <= until]
        returns = np.reshape([self.returns[step] for step in steps], (-1, self.members))
        goal = np.inf if schedule.stop_at is None else schedule.stop_at
        return np.asarray((returns >= np.float32(goal)).any(axis=0))

    def under(self, schedule: EvalSchedule) -> "History":
        """Without the stops that a higher `stop_at` has lifted."""
        reached = {step: self.reached(schedule, step) for step in set(self.stops.values())}
        stops = {member: step for member, step in self.stops.items() if reached[step][member]}
        return dataclasses.replace(self, stops=stops)

    def has_reached(self, schedule: EvalSchedule) -> bool:
        """Whether each member that has not failed has had the return at which to stop."""
        if schedule.stop_at is None or self.all_failed:
            return False
        return bool(np.delete(self.reached(schedule), list(self.failures)).all())

    @property
    def columns(self) -> list[str]:
        """The names that `at` may give beside the return."""
        return [*labels.by_env(dict.fromkeys(self.envs)), *self._shown]

    @property
    def _shown(self) -> list[str]:
        """The metrics, but for what a simulator in Python might have reported, and never has."""
        hidden = {f"final_{name}" for name in REPORTED if f"total_{name}" not in self.names}
        latest = None if self.failures else next(reversed(self.logs.values()), None)
        logs = list(self.logs.values()) if latest is None else [latest]
        return [
            name
            for row, name in enumerate(self.names)
            if name not in hidden or not all(np.isnan(log[row]).all() for log in logs)
        ]

    @property
    def all_failed(self) -> bool:
        return len(self.failures) == self.members

    def give_up(self, schedule: EvalSchedule) -> None:
        """Fill the rest of the schedule with NaN."""
        for step in schedule.log_steps.tolist():
            self.logs.setdefault(step, np.full((len(self.names), self.members), np.nan, "f"))
        for step in schedule.eval_steps.tolist():
            if step not in self.returns:
                self.evaluated(step, np.full((self.members, max(len(self.envs), 1)), np.nan))

    def at(self, step: int) -> tuple[list[str], np.ndarray]:
        """The metrics logged at `step`, and the returns if there was an evaluation.

        Those are their names, and their values shaped (member, name).
        """
        values = {}
        if step in self.logs:
            logged = dict(zip(self.names, self.logs[step], strict=True))
            values = {name: logged[name] for name in self._shown}
        if step in self.returns:
            values[RETURN] = self.returns[step]
            values |= labels.by_env(dict(zip(self.envs, self.by_env[step], strict=True)))
        return list(values), np.reshape(list(values.values()), (-1, self.members)).T

    def curves(self, member: int) -> Curves:
        logs = {step: x[:, member] for step, x in self.logs.items() if self.shows(member, step)}
        if member in self.stops:
            last = [self.last_logs[member].get(name, np.nan) for name in self.names]
            logs[self.stops[member]] = np.array(last)
        values = np.array(list(logs.values()), np.float32).reshape(len(logs), len(self.names))
        metrics = dict(zip(self.names, values.T, strict=True))
        steps = [step for step in self.returns if self.shows(member, step)]
        return Curves(
            returns=np.array([self.returns[step][member] for step in steps], np.float32),
            steps=np.array(steps, np.int64),
            metrics={name: metrics[name] for name in self._shown},
            log_steps=np.array(list(logs), np.int64),
            failure=None if member in self.stops else self.failures.get(member),
            returns_by_env={
                name: np.array([self.by_env[step][row, member] for step in steps], np.float32)
                for row, name in enumerate(self.envs)
            },
        )

    def continued(self, schedule: EvalSchedule, names: list[str]) -> "History":
        """Without what only an interruption added, and with the metrics `names` before its own."""
        names = list(dict.fromkeys([*names, *self.names]))
        logs = set(schedule.log_steps)
        evaluations = set(schedule.eval_steps)
        return dataclasses.replace(
            self,
            names=names,
            logs={step: x for step, x in self._logs_of(names).items() if step in logs},
            returns={step: x for step, x in self.returns.items() if step in evaluations},
            by_env={step: x for step, x in self.by_env.items() if step in evaluations},
            failures=dict(self.failures),
        )

    @classmethod
    def gathered(cls, places: list[tuple["History", int]]) -> "History":
        """Members of several histories with the same steps, as one."""
        first = places[0][0]
        names = list(dict.fromkeys(name for each, _ in places for name in each.names))
        logs = {key: h._logs_of(names) for key, h in {id(h): h for h, _ in places}.items()}
        kept = {n: (h, i) for n, (h, i) in enumerate(places) if i in h.best_steps}
        some = [kept.get(n, next(iter(kept.values()))) for n in range(len(places))] if kept else []
        return cls(
            envs=first.envs,
            by_env={s: np.stack([h.by_env[s][:, i] for h, i in places], 1) for s in first.by_env},
            best={
                n: Stacked([(h.best[n], i) for h, i in some])
                for n in (some[0][0].best if some else ())
            },
            best_steps={n: h.best_steps[i] for n, (h, i) in kept.items()},
            members=len(places),
            names=names,
            logs={s: np.stack([logs[id(h)][s][:, i] for h, i in places], 1) for s in first.logs},
            returns={s: np.array([h.returns[s][i] for h, i in places]) for s in first.returns},
            failures={n: h.failures[i] for n, (h, i) in enumerate(places) if i in h.failures},
        )

    def stored(self) -> tuple[Arrays, dict[str, Any]]:
        """As arrays, and notes for JSON."""
        curves = {"logs": self.logs, "returns": self.returns, "by_env": self.by_env}
        arrays = {name: np.array(list(by_step.values())) for name, by_step in curves.items()}
        notes = {
            "envs": self.envs,
            "best_steps": list(self.best_steps.items()),
            "stops": [[i, step, self.last_logs[i]] for i, step in self.stops.items()],
            "members": self.members,
            "metrics": self.names,
            "log_steps": list(self.logs),
            "eval_steps": list(self.returns),
            "failures": list(self.failures.items()),
            "timing": self.timing._asdict(),
        }
        best = {_BEST + name: x for name, x in self.best.items()}
        return {name: x for name, x in arrays.items() if x.size} | best, notes

    @classmethod
    def from_stored(cls, arrays: Arrays, notes: dict[str, Any]) -> "History":
        arrays = {n: x if n.startswith(_BEST) else np.asarray(x) for n, x in arrays.items()}
        no_logs = np.zeros((len(notes["log_steps"]), 0, notes["members"]), np.float32)
        no_envs = np.zeros((len(notes["eval_steps"]), 0, notes["members"]), np.float32)
        return cls(
            envs=tuple(notes.get("envs", ())),
            by_env=dict(zip(notes["eval_steps"], arrays.get("by_env", no_envs), strict=True)),
            best={n.removeprefix(_BEST): x for n, x in arrays.items() if n.startswith(_BEST)},
            best_steps=dict(notes.get("best_steps", ())),
            stops={member: step for member, step, _ in notes.get("stops", ())},
            last_logs={member: log for member, _, log in notes.get("stops", ())},
            members=notes["members"],
            names=notes["metrics"],
            logs=dict(zip(notes["log_steps"], arrays.get("logs", no_logs), strict=True)),
            returns=dict(zip(notes["eval_steps"], arrays.get("returns", []), strict=True)),
            failures=dict(notes["failures"]),
            timing=Timing(**notes["timing"]),
        )

    def _logs_of(self, names: list[str]) -> dict[int, np.ndarray]:
        rows = [self.names.index(name) if name in self.names else -1 for name in names]
        absent = np.full((1, self.members), np.nan, np.float32)
        return {step: np.concatenate([x, absent])[rows] for step, x in self.logs.items()}

    def _masked(self, values: np.ndarray) -> np.ndarray:
        values[..., list(self.failures)] = np.nan
        return values
