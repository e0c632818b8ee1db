"""What the members of one program have reported so far."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxrl._core.labels import RETURN
from jaxrl._core.leaves import Arrays
from jaxrl._loop.eval_schedule import EvalSchedule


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


@dataclasses.dataclass
class History:
    """By step, values with an entry per member. Those of a member that has failed are NaN."""

    members: int
    names: list[str]  # of the metrics
    logs: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # (name, member)
    returns: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    failures: dict[int, str] = dataclasses.field(default_factory=dict)  # by member
    timing: Timing = dataclasses.field(default_factory=Timing)

    def log(self, step: int, totals: Arrays) -> None:
        """`totals` are shaped (member, 2). With nothing to average, a metric repeats itself.

        One that the agent no longer reports is NaN.
        """
        gone = np.tile([np.nan, 1], (self.members, 1))
        sums = np.array([totals.get(name, gone) for name in self.names], np.float32)
        total, weight = np.moveaxis(sums.reshape(-1, self.members, 2), -1, 0)
        means = self.logs[max(self.logs)].copy() if self.logs else np.full_like(total, np.nan)
        with np.errstate(invalid="ignore"):
            self.logs[step] = self._masked(np.divide(total, weight, out=means, where=weight > 0))

    def evaluated(self, step: int, returns: np.ndarray) -> None:
        self.returns[step] = self._masked(np.array(returns, np.float32))

    @property
    def all_failed(self) -> bool:
        return len(self.failures) == self.members

    def give_up(self, schedule: EvalSchedule) -> None:
        """Fill the rest of the schedule with NaN."""
        for step in schedule.log_steps.tolist():
            self.logs.setdefault(step, np.full((len(self.names), self.members), np.nan, "f"))
        for step in schedule.eval_steps.tolist():
            self.returns.setdefault(step, np.full(self.members, np.nan, "f"))

    def at(self, step: int, member: int) -> dict[str, float]:
        """The metrics logged at `step`, and the return if there was an evaluation."""
        values = {}
        if step in self.logs:
            values = dict(zip(self.names, self.logs[step][:, member].tolist(), strict=True))
        if step in self.returns:
            values[RETURN] = float(self.returns[step][member])
        return values

    def curves(self, member: int) -> Curves:
        logs = np.array([log[:, member] for log in self.logs.values()], np.float32)
        return Curves(
            returns=np.array([row[member] for row in self.returns.values()], np.float32),
            steps=np.array(list(self.returns), np.int64),
            metrics=dict(zip(self.names, logs.reshape(len(logs), len(self.names)).T, strict=True)),
            log_steps=np.array(list(self.logs), np.int64),
            failure=self.failures.get(member),
        )

    def continued(self, schedule: EvalSchedule, names: list[str]) -> "History":
        """Without what only an interruption added, and with the metrics `names` before its own."""
        names = list(dict.fromkeys([*names, *self.names]))
        logs, evaluations = set(schedule.log_steps), set(schedule.eval_steps)
        return dataclasses.replace(
            self,
            names=names,
            logs={step: x for step, x in self._logs_of(names).items() if step in logs},
            returns={step: x for step, x in self.returns.items() if step in evaluations},
            failures=dict(self.failures),
        )

    @classmethod
    def gathered(cls, places: list[tuple["History", int]]) -> "History":
        """Members of several histories with the same steps, as one."""
        first = places[0][0]
        names = list(dict.fromkeys(name for each, _ in places for name in each.names))
        logs = {key: h._logs_of(names) for key, h in {id(h): h for h, _ in places}.items()}
        return cls(
            members=len(places),
            names=names,
            logs={s: np.stack([logs[id(h)][s][:, i] for h, i in places], 1) for s in first.logs},
            returns={s: np.array([h.returns[s][i] for h, i in places]) for s in first.returns},
            failures={n: h.failures[i] for n, (h, i) in enumerate(places) if i in h.failures},
        )

    def stored(self) -> tuple[Arrays, dict[str, Any]]:
        """As arrays, and notes for JSON."""
        arrays = {"logs": list(self.logs.values()), "returns": list(self.returns.values())}
        notes = {
            "members": self.members,
            "metrics": self.names,
            "log_steps": list(self.logs),
            "eval_steps": list(self.returns),
            "failures": list(self.failures.items()),
            "timing": self.timing._asdict(),
        }
        return {name: np.array(rows) for name, rows in arrays.items() if np.size(rows)}, notes

    @classmethod
    def from_stored(cls, arrays: Arrays, notes: dict[str, Any]) -> "History":
        no_logs = np.zeros((len(notes["log_steps"]), 0, notes["members"]), np.float32)
        return cls(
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
