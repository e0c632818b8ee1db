"""Checks scores for `stats`, and keeps their tasks' labels and their masks."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._utils.errors import ConfigError

Tasks = list[Any] | None  # the labels of the columns, if they have any


class Resampled(np.ndarray):
    """Checked scores with a leading axis of resamples, which our statistics take at once."""

    tasks: Tasks = None


class Labelled(np.ndarray):
    """Scores that know their tasks. What is derived from them may be in any order, so does not."""

    tasks: Tasks = None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)


def checked(scores: Any, name: str = "scores", pooled: bool = False) -> tuple[np.ndarray, Tasks]:
    """A (seed, task) table with NaN for masked runs, and its labels.

    `pooled` says that it does not matter which task a run belongs to.
    """
    if isinstance(scores, Resampled):
        return np.asarray(scores), scores.tasks
    if isinstance(scores, list | tuple) and scores and all(map(_is_series, scores)):
        import pandas

        scores = pandas.DataFrame(scores)  # which aligns the rows
    tasks = _tasks(scores, name, pooled)
    try:
        values: Any = np.ma.asarray(scores, float)
    except (TypeError, ValueError, OverflowError):
        values = np.ma.zeros(0)
    if values.ndim not in (1, 2) or values.size == 0:
        seen = f"has shape {values.shape}" if values.size else f"is {type(scores).__name__}"
        hint = (
            " For a dict by task, pass pandas.DataFrame(it)." if isinstance(scores, Mapping) else ""
        )
        raise ConfigError(
            f"{name} must be numbers shaped (seed, task) or (seed,), but {seen}"
            f"{'' if values.size else ', with none'}.{hint}"
        )
    values = values.reshape(len(values), -1)
    labels = tasks or range(values.shape[1])
    if len(bad := np.argwhere(~np.isfinite(values.filled(0)))):
        seed, task = bad[0]
        raise ConfigError(
            f"{name} has {values[seed, task]} at seed {seed}, task {labels[task]!r}. Give a run "
            "that failed the task's worst score: to leave it out would flatter the rest."
        )
    if not (counts := values.count(axis=0)).all():
        raise ConfigError(f"{name} has every seed of task {counts.argmin()} masked. Leave it out.")
    return np.asarray(values.filled(np.nan)), tasks


def paired(scores: Any, baseline: Any) -> tuple[np.ndarray, np.ndarray, Tasks]:
    """Both tables, with their tasks in one order."""
    ours, tasks = checked(scores)
    theirs, others = checked(baseline, "baseline")
    if ours.shape[-1] != theirs.shape[-1]:
        _columns(others, tasks, "baseline")
        swapped = len(ours) in theirs.shape or len(theirs) in ours.shape
        raise _misfit(f"baseline has shape {theirs.shape}", ours, swapped)
    return ours, theirs[..., _columns(others, tasks, "baseline")], tasks


def per_task(table: np.ndarray, tasks: Tasks, **given: Any) -> list[np.ndarray]:
    """Each of `given` as one number, or as one for each column of `table`."""
    named = {
        n: list(x.items()) for n, x in given.items() if isinstance(x, Mapping) or _is_series(x)
    }
    orders = {tuple(label for label, _ in items) for items in named.values()}
    if tasks is None and (len(orders) > 1 or any(isinstance(given[n], Mapping) for n in named)):
        raise ConfigError(
            f"The tasks of {' and '.join(named)} go by name, but scores do not name theirs. Pass "
            "the scores as a frame, or lists in the order of their columns."
        )
    result = []
    for name, value in given.items():
        if name in named:
            columns = _columns([label for label, _ in named[name]], tasks, name)
            value = np.array([x for _, x in named[name]], object)[columns].tolist()
        array = numbers(value, name)
        if array.shape not in ((), table.shape[-1:]):
            swapped = array.shape == table.shape[-2:-1]
            raise _misfit(f"{name} has shape {array.shape}", table, swapped)
        result.append(array)
    return result


def numbers(value: Any, name: str) -> np.ndarray:
    try:
        array: np.ndarray = np.asarray(np.ma.asarray(value, float).filled(np.nan))
    except (TypeError, ValueError, OverflowError):
        array = np.zeros(0)
    if array.size == 0 or np.isnan(array).any():
        raise ConfigError(f"{name}={value!r} must be one or more numbers, none NaN or masked.")
    return array


def public(table: np.ndarray, tasks: Tasks) -> np.ndarray:
    """A checked table as the user's code should see it, and as `checked` takes it back."""
    if np.isnan(table).any():
        return np.ma.masked_invalid(table)
    return table if tasks is None else tagged(table, Labelled, tasks)


def tagged(table: np.ndarray, kind: type[Resampled | Labelled], tasks: Tasks) -> np.ndarray:
    view: Any = table.view(kind)
    view.tasks = tasks
    return view


def _is_series(value: Any) -> bool:
    return hasattr(value, "iloc") and value.ndim == 1


def _tasks(scores: Any, name: str, pooled: bool) -> Tasks:
    if isinstance(scores, Labelled):
        return scores.tasks
    levels = getattr(getattr(scores, "index", None), "names", ())
    if not pooled and {str(each).lower() for each in levels} & {"task", "env", "game"}:
        raise ConfigError(
            f"{name} has tasks in its index, {list(levels)}, but they must be the columns. Pass "
            ".T or .unstack()."
        )
    if not hasattr(scores, "columns"):
        return None
    if str(getattr(scores.columns, "name", "")).lower() in ("seed", "run"):
        raise ConfigError(f"{name} has seeds as its columns, but they must be the rows. Pass .T.")
    if "seed" in (tasks := list(scores.columns)):
        raise ConfigError(f"{name} has a column 'seed', which is no task. Pass .set_index('seed').")
    return tasks


def _columns(labels: Tasks, tasks: Tasks, name: str) -> list[int] | slice:
    """Where each of `tasks` is among `labels`. Without labels on both sides, order decides."""
    if labels is None or tasks is None or labels == tasks:
        return slice(None)
    where = {label: i for i, label in enumerate(labels)}
    missing = [task for task in tasks if task not in where]
    if missing and any(each == list(range(len(each))) for each in (labels, tasks)):
        return slice(None)  # pandas's default labels
    if missing or len(where) < len(labels) or len(set(tasks)) < len(tasks):
        raise ConfigError(
            f"{name} has the tasks {labels}, which do not pair with {tasks}. Give each task one "
            "name in both, or pass an array to pair them by position."
        )
    return [where[task] for task in tasks]


def _misfit(other: str, table: np.ndarray, swapped: bool) -> ConfigError:
    return ConfigError(
        f"{other}, but scores of shape {table.shape} have {table.shape[-1]} tasks."
        + (" Are the axes swapped? They must be (seed, task)." if swapped else "")
    )
