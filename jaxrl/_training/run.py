"""What `train` returns."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl._core import Agent, Env, checks
from jaxrl._describe import labels
from jaxrl._describe.description import describe
from jaxrl._describe.labels import RETURN
from jaxrl._loop import loop
from jaxrl._loop.loop import TrainState
from jaxrl._loop.problem import label, place
from jaxrl._plots import curves, traces
from jaxrl._plots.traces import Trace, Traces, last
from jaxrl._policy import policy_file
from jaxrl._policy.policy import Policy
from jaxrl._storage import identity, provenance
from jaxrl._training.checkpointing import OPTIONS
from jaxrl._training.experiment import Experiment
from jaxrl._training.history import Timing
from jaxrl._training.snapshot import Snapshot
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import PathLike


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """One run, as far as it came.

    >>> run.returns.shape, run.finished
    ((9,), True)
    >>> frame, actions = run.to_frame(), run.policy(obs)
    """

    returns: np.ndarray  # the mean return of each evaluation; NaN if there was no env
    steps: np.ndarray  # where each evaluation was taken; the last is the true length of the run
    metrics: dict[str, np.ndarray]  # one value per log
    log_steps: np.ndarray  # where each log was taken
    policy: Policy
    state: TrainState
    timing: Timing
    agent: Agent
    env: Env | None
    eval_env: checks.EvalEnv
    seed: int
    finished: bool = True  # False if it was interrupted, or failed
    failure: str | None = None  # what stopped being finite, and when
    #: Like `returns`, for each env of a dict `eval_env`. As a metric, one is "return_<name>".
    returns_by_env: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _best: tuple[int, dict[str, Any]] | None = None  # its step, and the agent's arrays then
    _record: dict[str, Any]  # by which `results` merges it

    @functools.cached_property
    def best_policy(self) -> Policy:
        """The policy of the highest of `returns`, or the first of them if they tie.

        That return is biased upwards, having been picked as the highest. Evaluate it again.
        """
        if not np.isfinite(self.returns).any():
            raise ConfigError("This run has no evaluation, so no policy of it is best.")
        step = self.steps[np.nanargmax(self.returns)]
        if step == self.state.steps:
            return self.policy
        if self._best is None or self._best[0] != step:
            raise ConfigError(
                f"The best evaluation was at step {step:,}, whose policy this run has not stored. "
                "Use .policy, which is the last."
            )
        return policy_file.with_unused(self.policy, self._best[1], "the best evaluation")

    def to_frame(self, metrics: bool = False) -> Any:
        """A pandas frame with a row per evaluation: `seed`, `step` and `return`.

        With `metrics`, or with no env, it has a row per log and a column for each metric.
        """
        import pandas

        steps, columns = reported(self, metrics or self.env is None)
        columns = {labels.metric_column(name): x for name, x in columns.items()}
        return pandas.DataFrame({"seed": self.seed, "step": steps, **columns})

    def plot(
        self,
        path: PathLike | None = None,
        *,
        metric: str | Sequence[str] | None = None,
        metrics: bool = False,
        smooth: int = 1,
        ax: Any = None,
    ) -> Any:
        """Draw the learning curve, as `plots.curves` does. With `path`, save it there.

        A list of names gives each a panel, and `metrics` gives one to all that were logged.
        """
        names = self.metrics if metrics else curves.listed(metric)
        return curves.draw_all(list(map(self._traces, names)), path, ax, smooth)

    def __repr__(self) -> str:
        name, _, values = curve(self, None, self.env is not None)
        parts = [self._title, f"seed {self.seed}", f"{self.state.steps:,} steps"]
        parts += [f"{name} {value:.4g}" for value in values[-1:]]
        parts += [] if self.finished else [self.failure or "unfinished"]
        return f"Run({', '.join(parts)})"

    def _repr_html_(self) -> str:
        rows: list[Any] = [("seed", self.seed), ("steps", f"{self.state.steps:,}")]
        rows += [] if self.finished else [("unfinished", self.failure or "interrupted")]
        finals = {RETURN: self.returns} if self.env is not None else {}
        rows += [(name, float(last(x))) for name, x in (finals | self.metrics).items()]
        return labels.table(f"Run: {self._title}", [*rows, ("time", self.timing)])

    @property
    def _title(self) -> str:
        return label([self.agent], [self.env])

    def _traces(self, metric: str | None) -> Traces:
        name, steps, values = curve(self, metric, self.env is not None)
        agent = type(self.agent).__name__
        trace = Trace(agent, place(self.env), {}, steps, values[None], self.finished)
        return Traces(name, [trace])


def record_in_memory(experiment: Experiment) -> dict[str, Any]:
    """What `results` needs of `run.json`, but for the objects. It holds no data or weights."""
    earlier = experiment.record
    starts = [{"settings": {name: getattr(jax.config, name) for name in provenance._SETTINGS}}]
    given = None
    if earlier:  # whose agent and env a resume may have replaced
        given = {name: describe(getattr(experiment, name)) for name in ("agent", "env")}
        latest = earlier["starts"][-1] | {"replaced": {name: earlier[name] for name in given}}
        starts = [*earlier["starts"], latest]
    return {
        **{name: getattr(experiment, name) for name in OPTIONS},
        **identity.of(experiment, earlier),
        "version": experiment.conventions.begun_in,
        "reading": experiment.conventions.reading,
        "ends": experiment.ends,
        "budgets": [each.get("steps", experiment.steps) for each in experiment.configs or [{}]],
        "starts": starts,
        "given": given,
    }


def run_of(snapshot: Snapshot, index: int, timing: Timing, record: dict[str, Any]) -> Run:
    member = snapshot.members[index]
    state = snapshot.state_of(index)
    problem = member.problem
    history = snapshot.history
    logged = history.curves(index)
    by_name = dict(zip(problem.eval_names, problem.evaluation_envs, strict=False))
    own = {name: [record[name][member.config]] for name in ("ends", "env_names")}
    return Run(
        **logged._asdict(),
        policy=loop.policy(problem, state),
        state=state,
        timing=timing,
        agent=problem.agent,
        env=problem.simulator,
        eval_env=by_name or problem.eval_env,
        seed=member.seed,
        finished=(snapshot.finished or index in history.stops) and logged.failure is None,
        _best=history.best_of(index),
        _record=record | own | {"steps": record["budgets"][member.config]},
    )


def reported(result: Any, logs: bool) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The steps and columns of a run's or a sweep's logs, or else of its evaluations."""
    if logs and result.metrics:
        return result.log_steps, result.metrics
    return result.steps, {RETURN: result.returns} | labels.by_env(result.returns_by_env)


def curve(result: Any, metric: str | None, has_returns: bool) -> tuple[str, np.ndarray, np.ndarray]:
    """The name, steps and values of one quantity."""
    evaluated = reported(result, False)[1]
    metrics = {} if has_returns or metric else result.metrics
    runs = {name: np.isfinite(x).any(axis=-1).sum() for name, x in metrics.items()}
    name = traces.choose(metric, [*result.metrics, *list(evaluated)[1:]], has_returns, runs)
    steps, columns = reported(result, name not in evaluated)
    return name, steps, columns[name]
