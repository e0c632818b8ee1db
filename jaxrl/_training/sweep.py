"""What `sweep` returns."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxrl._compile import tracing
from jaxrl._core import HostEnv, Spec
from jaxrl._core.spec import fits
from jaxrl._data.dataset import Dataset
from jaxrl._describe import labels
from jaxrl._describe.description import describe
from jaxrl._describe.labels import ESTIMATE, RETURN
from jaxrl._evaluation.evaluate import scored
from jaxrl._evaluation.fitted_q import estimate_returns
from jaxrl._loop.problem import place
from jaxrl._plots import curves, traces
from jaxrl._plots.traces import Trace, Traces, last
from jaxrl._training import ragged
from jaxrl._training.experiment import Experiment
from jaxrl._training.grid import ENV
from jaxrl._training.history import History, Timing
from jaxrl._training.run import Run, curve, record_in_memory, reported, run_of
from jaxrl._training.snapshot import Snapshot
from jaxrl._utils import containers
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import PathLike

_SHOWN = 10  # configs in a summary
Ranking = str | Callable[[Run], float] | None


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Sweep:
    """Runs of every config with every seed.

    Values are NaN where a member has failed, has not come so far, or has no such metric. A config
    with fewer evaluations or logs than the others repeats its last.

    >>> sweep.returns.shape
    (4, 10, 9)
    >>> best, frame = sweep.best(), sweep.to_frame()
    """

    configs: list[dict[str, Any]]
    seeds: list[int]
    returns: np.ndarray  # (config, seed, evaluation)
    steps: np.ndarray  # (config, evaluation)
    metrics: dict[str, np.ndarray]  # (config, seed, log)
    log_steps: np.ndarray  # (config, log)
    timing: Timing  # of the whole population
    failed: np.ndarray  # (config, seed): whether it stopped being finite
    finished: bool  # False if it was interrupted
    #: Like `returns`, for each env of a dict `eval_env`.
    returns_by_env: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _experiment: Experiment
    _places: dict[int, tuple[Snapshot, int]]  # by the number of each member that has begun

    def run(self, config: int | dict[str, Any], seed: int) -> Run:
        """One member. `config` is an entry of `configs` or its index; `seed` is one of `seeds`."""
        if (number := self._number(config, seed)) not in self._places:
            raise ConfigError(
                f"Config {config}, seed {seed} is in another shard, or the sweep stopped before it "
                "had begun."
            )
        return self._run(number)

    def best(self, metric: Ranking = None) -> Run:
        """The median seed (the lower of two) of the config with the best mean over seeds.

        Runs are ranked by their final return, by the last value of the metric named, or by a
        function of the `Run`. Higher is better, but for a name that ends in "loss" or "error".
        A member that has failed, or has a non-finite value, is ignored. So that a lucky survivor
        cannot win, only the configs with the fewest of those compete.

        Returns that were earned in different envs do not compare, so if the configs vary the env
        and there is no `eval_env`, their final policies are evaluated in the sweep's own `env`.
        With no env, "estimated_return" ranks them by `estimate_return` on the sweep's data.
        """
        return self.run(*self._best(metric))

    def scores(self, by: str | None = None, *, metric: str | None = None) -> Any:
        """Final returns, or final values of a metric, shaped (seed, config) for `stats`.

        With the name of an axis, a dict of those for each of its values: in a sweep over agents
        and envs, `scores(by="agent")["PPO"]` is shaped (seed, env). An unfinished run has NaN.
        """
        table = np.stack([trace.finals for trace in self._traces(metric).items], axis=1)
        return table if by is None else traces.split(table, self._experiment.plain_configs, by)

    def to_frame(self, metrics: bool = False) -> Any:
        """A frame with a row per evaluation: `config`, the axes, `seed`, `step` and `return`.

        With `metrics`, or with no env, it has a row per log and a column for each metric.
        """
        import pandas

        steps, columns = reported(self, metrics or not self._has_returns)
        axes = {name: None for config in self.configs for name in config}
        some = next(iter(columns.values()))
        return pandas.DataFrame(
            {"config": row, **axes, **config, "seed": seed, "step": step}
            | {labels.metric_column(n, axes): x[row, column, i] for n, x in columns.items()}
            for row, config in enumerate(self._experiment.plain_configs)
            for column, seed in enumerate(self.seeds)
            for i, step in enumerate(steps[row, : ragged.length(steps[row], some[row])])
        )

    def plot(
        self,
        path: PathLike | None = None,
        *,
        metric: str | Sequence[str] | None = None,
        metrics: bool = False,
        smooth: int = 1,
        statistic: str = "mean",
        ax: Any = None,
    ) -> Any:
        """Draw each config's learning curve, as `plots.curves` does, or else all the `metrics`."""
        names = self.metrics if metrics else curves.listed(metric)
        return curves.draw_all(list(map(self._traces, names)), path, ax, smooth, statistic)

    def __repr__(self) -> str:
        name, rows = self._summary()
        lines = [f"  {mean:10.4g}  {config}  {note}".rstrip() for mean, _, config, note in rows]
        more = [f"  and {len(rows) - _SHOWN} more"] if len(rows) > _SHOWN else []
        return "\n".join([f"Sweep({self._title}). Mean final {name}:", *lines[:_SHOWN], *more])

    def _repr_html_(self) -> str:
        name, rows = self._summary()
        title = f"Sweep: {self._title}"
        some = "best" if self._returns_compare else "first"
        title += f". The {some} {_SHOWN}:" if len(rows) > _SHOWN else ""
        header = [f"mean final {name}", "range over seeds", "config", ""]
        return labels.table(title, rows[:_SHOWN], header)

    @property
    def _title(self) -> str:
        return (
            f"{self._experiment.label}, {len(self.configs)} configs x {len(self.seeds)} seeds, "
            f"{self.steps.max(initial=0):,} steps{'' if self.finished else ', unfinished'}"
            f"{self._shard}"
        )

    @property
    def _shard(self) -> str:
        """The end of a title."""
        return ", shard {}/{}".format(*self._experiment.shard) if self._experiment.shard else ""

    @functools.cached_property
    def _own(self) -> np.ndarray:
        """(config, seed): False for the members of other shards."""
        numbers = [member.number for member in self._experiment.own_members.values()]
        return np.isin(np.arange(self.failed.size), numbers).reshape(self.failed.shape)

    @property
    def _has_returns(self) -> bool:
        return any(group[0].problem.simulator is not None for group in self._experiment.groups)

    @property
    def _returns_compare(self) -> bool:
        """Whether all the configs were evaluated in one env."""
        if not self._has_returns or self._experiment.eval_env is not None:
            return self._has_returns
        envs = [
            {name: x for name, x in config.items() if name == "env" or name.startswith(ENV)}
            for config in self.configs
        ]
        return all(_same(envs[0], each) for each in envs)

    @functools.cached_property
    def _record(self) -> dict[str, Any]:
        return record_in_memory(self._experiment)

    @property
    def _ends(self) -> dict[int, int]:
        """By number, the step at which each member has ended, if it has."""
        ended = _ended(self._places, self.failed.size)
        histories = ((n, each.history, i) for n, (each, i) in self._places.items() if ended[n])
        return {n: history.stops.get(i, max(history.returns)) for n, history, i in histories}

    @property
    def _has_ended(self) -> np.ndarray:
        """(config, seed)"""
        return np.reshape(_ended(self._places, self.failed.size), self.failed.shape)

    def _summary(self) -> tuple[str, list[tuple[float, str, str, str]]]:
        """For its own configs, best first: the mean, the range, the name and the failures.

        Unless one return ranks them, they keep their order: a low loss is no high return.
        """
        name, _, values = curve(self, None, self._has_returns)
        finals = np.ma.masked_invalid(last(values))
        rows = []
        order = ragged.ranked(finals) if self._returns_compare else np.arange(len(finals))
        for row in order[self._own[order].any(axis=1)]:
            sound = finals[row].compressed()
            failures = self.failed[row].sum()
            absent = self._own[row].sum() - len(sound) - failures
            counts = {"failed": failures, "without a result": absent}
            note = ", ".join(f"{count} {what}" for what, count in counts.items() if count > 0)
            rows.append(
                (
                    float(sound.mean()) if len(sound) else np.nan,
                    f"{sound.min():.4g} to {sound.max():.4g}" if len(sound) > 1 else "",
                    labels.text(self._experiment.plain_configs[row]),
                    f"({note})" if note else "",
                )
            )
        return name, rows

    def _traces(self, metric: str | None) -> Traces:
        name, steps, values = curve(self, metric, self._has_returns)
        items = []
        ended = self._has_ended
        for row, config in enumerate(self._experiment.plain_configs):
            problem = self._experiment.members[row * len(self.seeds)].problem
            end = ragged.length(steps[row], values[row])
            source = "" if "agent" in config else type(problem.agent).__name__
            env = config.get("env") or place(problem.simulator)
            points = steps[row, :end], values[row, :, :end]
            is_sound = (ended[row] & ~self.failed[row]).any()
            is_blank = (is_sound or not self._own[row].any()) and np.isnan(values[row]).all()
            items.append(Trace(source, env, config, *points, ended[row].any(), is_blank))
        return Traces(name, items)

    def _run(self, number: int) -> Run:
        return run_of(*self._places[number], self.timing, self._record)

    def _number(self, config: int | dict[str, Any], seed: int) -> int:
        if isinstance(config, dict):
            rows = [row for row, each in enumerate(self.configs) if each is config]
            given = containers.tupled(config)
            rows = rows or [row for row, each in enumerate(self.configs) if _same(each, given)]
            config = rows[0] if rows else config
        count = len(self.configs)
        if not isinstance(config, int | np.integer) or not -count <= config < count:
            raise ConfigError(
                f"config={config!r} must be one of .configs, or an index below {count}."
            )
        if seed not in self.seeds:
            raise ConfigError(f"seed={seed!r} is not among the sweep's seeds, {self.seeds}.")
        return int(config) % count * len(self.seeds) + self.seeds.index(seed)

    def _objective(self, metric: Ranking) -> np.ndarray:
        """Curves shaped (config, seed, step), in which higher is better."""
        if metric == ESTIMATE:
            return self._estimates
        if not callable(metric):
            name, _, values = curve(self, metric, self._has_returns)
            return traces.sign(name) * values
        objective = np.full((*self.failed.shape, 1), np.nan)
        for number in self._places:
            if not self.failed.flat[number]:
                objective.flat[number] = metric(self._run(number))
        return objective

    @functools.cached_property
    def _estimates(self) -> np.ndarray:
        """Those that are stored, and for the other members that compete, new ones."""
        stored = self.metrics.get(ESTIMATE, np.zeros((*self.failed.shape, 0)))
        estimates = np.array(last(stored))
        is_missing = np.isnan(estimates) & ~self.failed & ragged.competing(self._has_ended)
        if missing := [number for number in self._places if is_missing.flat[number]]:
            if not isinstance(data := self._experiment.data, Dataset):
                raise ConfigError(
                    f"{ESTIMATE!r} needs a data set, as {len(missing):,} of the runs have stored "
                    "none. Pass data= to sweep or to load."
                )
            tracing.afresh()
            policies = (self._run(number).policy for number in missing)
            estimates.flat[missing] = list(estimate_returns(policies, data))
        return estimates[..., None]

    @functools.cached_property
    def _returns_in_one_env(self) -> np.ndarray:
        env = self._experiment.env
        episodes = self._experiment.eval_episodes
        specs = [group[0].problem.spec for group in self._experiment.groups]
        if env is None or not all(fits(spec, Spec.of(env)) for spec in specs):
            raise ConfigError(
                "The configs were evaluated in different envs, whose returns do not compare. Give "
                "sweep an eval_env, rank by a function of the Run, or pick one with .run()."
            )
        tracing.afresh()
        return self._objective(lambda run: scored(run.policy, env, episodes=episodes).mean())

    def _best(self, metric: Ranking) -> tuple[int, int]:
        """A config's index, and a seed."""
        if metric is None and not self._has_returns:
            raise ConfigError(
                f"With no env there are no returns to rank by. Use best({ESTIMATE!r}) (--metric), "
                f"or name a metric, as in best({curve(self, None, False)[0]!r}), though a low loss "
                "is no high return."
            )
        is_mixed = metric in (None, RETURN) and not self._returns_compare and self._has_returns
        objective = last(self._returns_in_one_env if is_mixed else self._objective(metric))
        row, column = ragged.best(objective, self.failed, self._has_ended)
        ragged.warn_of_shard(self._experiment.shard)
        return row, self.seeds[column]


def result_of(experiment: Experiment, snapshots: list[Snapshot]) -> Run | Sweep:
    timing = functools.reduce(Timing._plus, (each.history.timing for each in snapshots))
    if not experiment.is_sweep:
        return run_of(snapshots[0], 0, timing, record_in_memory(experiment))
    places = {m.number: (each, i) for each in snapshots for i, m in enumerate(each.members)}
    found = {number: each.history.curves(i) for number, (each, i) in places.items()}
    nothing = History(1, []).curves(0)
    seeds = len(experiment.seeds)
    members = [found.get(member.number, nothing) for member in experiment.members]
    evaluations = [reported(each, logs=False) for each in members]
    ended = _ended(places, len(members))
    steps, returns = ragged.table(evaluations, seeds, ended)
    log_steps, metrics = ragged.table([(x.log_steps, x.metrics) for x in members], seeds, ended)
    envs = snapshots[0].history.envs
    return Sweep(
        configs=experiment.configs or [],
        seeds=experiment.seeds,
        returns=returns.pop(RETURN),
        returns_by_env=dict(zip(envs, returns.values(), strict=True)),
        steps=steps,
        metrics=metrics,
        log_steps=log_steps,
        timing=timing,
        failed=np.reshape([each.failure is not None for each in members], (-1, seeds)),
        finished=len(places) == len(experiment.own_members) and all(x.finished for x in snapshots),
        _experiment=experiment,
        _places=places,
    )


def _ended(places: dict[int, tuple[Snapshot, int]], members: int) -> list[bool]:
    finished = {key: x.finished for key, x in {id(x): x for x, _ in places.values()}.items()}
    ended = {n: finished[id(each)] or i in each.history.stops for n, (each, i) in places.items()}
    return [ended.get(number, False) for number in range(members)]


def _same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """`==` would be ambiguous on an env's arrays, and a description cannot tell lambdas apart."""

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, HostEnv) and isinstance(b, HostEnv):  # whose data may not be described
            return a.identity == b.identity
        return a is b or bool(a == b if inspect.isfunction(a) else describe(a) == describe(b))

    return first.keys() == second.keys() and all(same(first[n], second[n]) for n in first)
