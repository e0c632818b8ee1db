"""What `train` and `sweep` return."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl._core.agent import Agent
from jaxrl._core.env import Env
from jaxrl._core.errors import ConfigError, unknown
from jaxrl._core.policy import Policy
from jaxrl._training import loop, plots
from jaxrl._training.driver import Timing
from jaxrl._training.loop import TrainState
from jaxrl._training.population import member_state
from jaxrl._training.task import Task, label

Path = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """One finished run."""

    returns: np.ndarray  # the mean return of each evaluation; NaN if there was no env
    steps: np.ndarray  # where each evaluation was taken; the last is the true length of the run
    metrics: dict[str, np.ndarray]  # one value per log
    log_steps: np.ndarray  # where each log was taken
    policy: Policy
    state: TrainState
    timing: Timing
    agent: Agent
    env: Env | None
    seed: int

    def to_frame(self) -> Any:
        """A pandas frame with a row per evaluation: `seed`, `step` and `return`.

        With no env, it has a row per log, and a column for each metric in place of `return`.
        """
        import pandas

        steps, columns = _reported(self, self.env)
        return pandas.DataFrame({"seed": self.seed, "step": steps, **columns})

    def plot(self, path: Path | None = None, *, ax: Any = None) -> Any:
        """Draw the learning curve and return its matplotlib axes. With `path`, save it there."""
        name, steps, values = headline(self, self.env)
        curve = plots.Curve("", steps, values[None])
        return plots.learning_curves([curve], label(self.agent, self.env), name, path, ax)

    def __repr__(self) -> str:
        name, _, values = headline(self, self.env)
        return (
            f"Run({label(self.agent, self.env)}, seed {self.seed}, {self.steps[-1]:,} steps, "
            f"{name} {values[-1]:.4g})"
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sweep:
    """Finished runs of every config with every seed."""

    configs: list[dict[str, Any]]
    seeds: list[int]
    returns: np.ndarray  # (config, seed, evaluation)
    steps: np.ndarray  # (config, evaluation)
    metrics: dict[str, np.ndarray]  # (config, seed, log)
    log_steps: np.ndarray  # (config, log)
    timing: Timing  # of the whole population
    _tasks: list[Task]
    _state: TrainState

    def run(self, config: int | dict[str, Any], seed: int) -> Run:
        """One member. `config` is an entry of `configs` or its index; `seed` is one of `seeds`."""
        if isinstance(config, dict) and config in self.configs:
            config = self.configs.index(config)
        count = len(self.configs)
        if not isinstance(config, int | np.integer) or not -count <= config < count:
            raise ConfigError(
                f"config={config!r} must be one of .configs, or an index below {count}."
            )
        if seed not in self.seeds:
            raise ConfigError(f"seed={seed!r} is not among the sweep's seeds, {self.seeds}.")
        row, column = int(config) % count, self.seeds.index(seed)
        task, state = self._tasks[row], member_state(self._state, row * len(self.seeds) + column)
        return Run(
            returns=self.returns[row, column],
            steps=self.steps[row],
            metrics={name: values[row, column] for name, values in self.metrics.items()},
            log_steps=self.log_steps[row],
            policy=loop.policy(task, state),
            state=state,
            timing=self.timing,
            agent=task.agent,
            env=task.simulator,
            seed=self.seeds[column],
        )

    def best(self, metric: str | Callable[[Run], float] | None = None) -> Run:
        """The median seed (the lower of two) of the config with the best mean over seeds.

        Runs are ranked by their final return, by the last value of the metric named, or by a
        function of the `Run`. Higher is better, but for a name that ends in "loss" or "error". A
        config with a non-finite value is passed over.
        """
        if metric is None and self._tasks[0].simulator is None:
            raise ConfigError(
                "With no env there are no returns to rank by. Name a metric, as in "
                f"best({headline(self, None)[0]!r}), but know that a low loss is no high return."
            )
        if metric is None:
            values = self.returns[..., -1]
        elif callable(metric):
            rows = range(len(self.configs))
            values = np.array(
                [[metric(self.run(row, seed)) for seed in self.seeds] for row in rows]
            )
        elif metric in self.metrics:
            values = _sign(metric) * self.metrics[metric][..., -1]
        else:
            raise unknown("metric", metric, self.metrics)
        finite = np.isfinite(values).all(axis=1)
        if not finite.any():
            raise ValueError("Every config has a seed with a non-finite value, so none is best.")
        row = int(np.flatnonzero(finite)[values[finite].mean(axis=1).argmax()])
        median = np.argsort(values[row], kind="stable")[(len(self.seeds) - 1) // 2]
        return self.run(row, self.seeds[median])

    def scores(self) -> np.ndarray:
        """Final returns, shaped (seed, config)."""
        return self.returns[..., -1].T

    def to_frame(self) -> Any:
        """A frame with a row per evaluation: `config`, the axes, `seed`, `step`, `return`.

        With no env, it has a row per log, and a column for each metric in place of `return`.
        """
        import pandas

        steps, columns = _reported(self, self._tasks[0].simulator)
        return pandas.DataFrame(
            {"config": row, **config, "seed": seed, "step": step}
            | {f"mean_{n}" if n in config else n: x[row, column, i] for n, x in columns.items()}
            for row, config in enumerate(self.configs)
            for column, seed in enumerate(self.seeds)
            for i, step in enumerate(steps[row])
        )

    def plot(self, path: Path | None = None, *, ax: Any = None) -> Any:
        """Draw each config's mean and range over seeds. Otherwise as `Run.plot`."""
        name, steps, values = headline(self, self._tasks[0].simulator)
        curves = list(map(plots.Curve, map(_describe, self.configs), steps, values))
        return plots.learning_curves(curves, self._tasks[0].label, name, path, ax)

    def __repr__(self) -> str:
        name, _, values = headline(self, self._tasks[0].simulator)
        means = values[..., -1].mean(axis=1)
        ranked = np.argsort(-_sign(name) * means, kind="stable")
        lines = [
            f"  {means[row]:10.4g}  {_describe(self.configs[row])}".rstrip() for row in ranked[:10]
        ]
        return "\n".join(
            [
                f"Sweep({self._tasks[0].label}, {len(self.configs)} configs x {len(self.seeds)} "
                f"seeds, {self.steps.max():,} steps). Mean final {name}:",
                *lines,
                *([f"  and {len(ranked) - 10} more"] if len(ranked) > 10 else []),
            ]
        )


def _reported(result: Run | Sweep, env: Env | None) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The steps and values that say how training went."""
    if env is None and result.metrics:
        return result.log_steps, result.metrics
    return result.steps, {"return": result.returns}


def headline(result: Run | Sweep, env: Env | None) -> tuple[str, np.ndarray, np.ndarray]:
    """The name, steps and values of one curve: the return, or with no env a held-out loss."""
    steps, columns = _reported(result, env)
    name = max(
        columns, key=lambda n: (n.startswith("held_out_"), n.endswith("loss"), "critic" in n)
    )
    return name, steps, columns[name]


def _sign(name: str) -> int:
    return -1 if name.endswith(("loss", "error")) else 1


def _describe(config: dict[str, Any]) -> str:
    return ", ".join(
        f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in config.items()
    )
