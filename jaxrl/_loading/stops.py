"""Whether a stored member has ended at `stop_at`, by its record and its curves alone."""

import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._loop.eval_schedule import EvalSchedule


def has_stopped(
    record: Mapping[str, Any], row: int, steps: np.ndarray, returns: np.ndarray, logs: np.ndarray
) -> bool:
    """As `History.reached`, with no agent to take the schedule from. `logs` are steps too.

    The evaluation that an interruption adds does not stop a run.
    """
    if (goal := record.get("stop_at")) is None:
        return False
    config = record["configs"]["list"][row]["dict"] if record["configs"] else {}
    budgets = config.get("steps", record["steps"]), *record["later_steps"]
    size = int(np.gcd.reduce([record["ends"][row], *steps, *logs]))  # a multiple of an iteration
    source: Any = types.SimpleNamespace(steps_per_iteration=size, idle_iterations=0)
    totals = [max(int(budget), size) for budget in budgets]
    schedule = EvalSchedule.make(source, totals, record["num_evals"], 1, True)
    return bool(np.isin(steps[returns >= np.float32(goal)], schedule.eval_steps).any())
