"""Chooses XLA's options by the sizes of a program's operations."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from jaxrl._compile import jaxprs
from jaxrl._utils import resources

_SPLIT_AMONG_THREADS = "cpu-parallel-task-assigner"
_SPLIT_SUMS = "tree_reduction_rewriter"
_SMALL = 2**16  # numbers in a layer's output. Up to here, waking a thread costs more than it saves.
_ON_ONE_THREAD = 2**19  # multiplications. XLA's libraries split a larger matmul among threads.
_LITTLE_WORK = 2**24  # numbers, which machine code that is not optimised computes in about 50 ms


class _Matmul(NamedTuple):
    outputs: int
    multiplications: int
    repeats: int  # in the loops around it whose length is known


def choose(jaxpr: Any, local_devices: int, members: int) -> dict[str, Any]:
    found = list(_matmuls(jaxpr))
    widest = max((each.outputs for each in found), default=math.inf)
    no_core_is_free = local_devices >= resources.cores()
    skip = {
        _SPLIT_AMONG_THREADS: no_core_is_free or widest <= _SMALL,
        _SPLIT_SUMS: widest <= _SMALL * (members if no_core_is_free else 1),
    }
    chosen: dict[str, Any] = {
        "xla_disable_hlo_passes": ",".join(name for name in skip if skip[name]),
        "xla_cpu_prefer_vector_width": 512,  # where the processor has it
    }
    if no_core_is_free or not _keep_threads_awake(found):
        # The default schedule hands independent operations to other threads, which costs more than
        # they take if those must first wake. This one keeps them in line.
        chosen["xla_cpu_scheduler_type"] = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
    elif widest > _SMALL * members:  # Without matmuls in this list, Eigen shares them out, better.
        chosen["xla_cpu_experimental_ynn_fusion_type"] = (
            "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
        )
    return chosen


def for_one_call(jaxpr: Any) -> dict[str, Any]:
    """A program that does little work takes far longer to optimise than to run."""
    return {"xla_backend_optimization_level": 0} if jaxprs.work(jaxpr) < _LITTLE_WORK else {}


def _keep_threads_awake(found: list[_Matmul]) -> bool:
    """Whether most of the arithmetic is in matmuls that are split among threads."""
    work = [(p.multiplications * p.repeats, p.multiplications > _ON_ONE_THREAD) for p in found]
    return sum(amount if is_split else -amount for amount, is_split in work) > 0


def _matmuls(jaxpr: Any, repeats: int = 1) -> Iterator[_Matmul]:
    for equation in jaxpr.eqns:
        params = equation.params
        if equation.primitive in (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p):
            shape = equation.invars[1].aval.shape
            axes = params["dimension_numbers"]
            summed = axes[0][1] if equation.primitive is jax.lax.dot_general_p else axes[1][1:]
            outputs = equation.outvars[0].aval.size
            yield _Matmul(outputs, outputs * math.prod(shape[i] for i in summed), repeats)
        turns = params["length"] if equation.primitive is jax.lax.scan_p else 1
        for inner in jaxprs_in_params(params):
            yield from _matmuls(inner, repeats * turns)
