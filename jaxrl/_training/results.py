"""How the outcomes of a job become a `Run` or a `Sweep`."""

import functools

import numpy as np

from jaxrl._plots.traces import RETURN
from jaxrl._training import ragged
from jaxrl._training.history import Curves, Timing
from jaxrl._training.job import Job
from jaxrl._training.outcome import Outcome
from jaxrl._training.run import Run, run_of
from jaxrl._training.sweep import Sweep


def of(job: Job, outcomes: list[Outcome]) -> Run | Sweep:
    timing = functools.reduce(Timing._plus, (outcome.history.timing for outcome in outcomes))
    if not job.is_sweep:
        return run_of(outcomes[0], 0, timing)
    places = {m.number: (each, i) for each in outcomes for i, m in enumerate(each.members)}
    nothing = Curves(np.zeros(0), np.zeros(0, np.int64), {}, np.zeros(0, np.int64), None)
    found = {number: each.history.curves(i) for number, (each, i) in places.items()}
    members, seeds = (
        [found.get(number, nothing) for number in range(len(job.members))],
        len(job.seeds),
    )
    steps, returns = ragged.table([(each.steps, {RETURN: each.returns}) for each in members], seeds)
    log_steps, metrics = ragged.table([(each.log_steps, each.metrics) for each in members], seeds)
    return Sweep(
        configs=job.configs or [],
        seeds=job.seeds,
        returns=returns[RETURN],
        steps=steps,
        metrics=metrics,
        log_steps=log_steps,
        timing=timing,
        failed=np.reshape([each.failure is not None for each in members], (-1, seeds)),
        finished=len(places) == len(job.members) and all(each.finished for each in outcomes),
        _job=job,
        _places=places,
    )
