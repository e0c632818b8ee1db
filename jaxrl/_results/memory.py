"""Reads a `Run` or a `Sweep`, into what its folder would give."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._describe import labels
from jaxrl._describe.description import describe
from jaxrl._describe.labels import ESTIMATE
from jaxrl._results import folders, settings
from jaxrl._results.members import FAILED, FINISHED, UNFINISHED, Curves, Member, Part
from jaxrl._training.checkpointing import OBJECTS
from jaxrl._training.run import Run, reported
from jaxrl._training.sweep import Sweep
from jaxrl._utils.errors import ConfigError


def of_run(run: Run) -> list[Part]:
    objects = {name: describe(getattr(run, name)) for name in ("agent", "env", "eval_env")}
    record: dict[str, Any] = run._record | objects | {"configs": None}
    status = FINISHED if run.finished else FAILED if run.failure else UNFINISHED
    end = int(run.steps[-1]) if run.finished else record["ends"][0]
    member = _member(status, end, reported(run, False), (run.log_steps, run.metrics))
    configs = settings.configs(record)
    return folders.parts("a Run", record | {"seeds": [run.seed]}, configs, {(0, 0): member})


def of_sweep(sweep: Sweep, estimates: bool, **more: Any) -> list[Part]:
    """With `estimates`, fitted Q evaluation gives those that a sweep with no env has not stored."""
    experiment = sweep._experiment
    record = sweep._record | {name: describe(getattr(experiment, name)) for name in OBJECTS} | more
    metrics = dict(sweep.metrics)
    if estimates and not sweep._has_returns:
        with contextlib.suppress(ConfigError):  # There is no data to estimate from.
            is_last = sweep.log_steps == sweep.log_steps[:, -1:]
            metrics[ESTIMATE] = np.where(is_last[:, None], sweep._estimates, np.nan)
    kinds = reported(sweep, False), (sweep.log_steps, metrics)
    ends = sweep._ends
    members = {}
    for member in experiment.own_members.values():
        row, column = divmod(member.number, len(sweep.seeds))
        end = ends.get(member.number)
        status = FAILED if sweep.failed[row, column] else UNFINISHED if end is None else FINISHED
        own = [(x[row], {n: y[row, column] for n, y in curves.items()}) for x, curves in kinds]
        members[row, column] = _member(status, record["ends"][row] if end is None else end, *own)
    return folders.parts("a Sweep", record, settings.configs(record), members)


def _member(status: str, end: int, *kinds: tuple[np.ndarray, Mapping[str, np.ndarray]]) -> Member:
    (steps, returns), (log_steps, metrics) = (_until(end, *each) for each in kinds)
    if ESTIMATE in metrics and np.isnan(list(returns.values())).all():
        steps = log_steps
        returns = {ESTIMATE: metrics[ESTIMATE]}
    logged = {labels.metric_column(name): x for name, x in metrics.items() if name != ESTIMATE}
    return Member(status, end, Curves.by_name(steps, returns), Curves.by_name(log_steps, logged))


def _until(
    end: int, steps: np.ndarray, curves: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Without the repeats of its last point, with which a sweep fills its arrays."""
    steps, firsts = np.unique(np.minimum(steps, end), return_index=True)
    return steps, {name: x[firsts] for name, x in curves.items()}
