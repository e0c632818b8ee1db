"""How a traced program becomes machine code. No other program in the process is affected."""

import inspect
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters import mlir

from jaxrl._training import products, runtime, threefry

_ON_CPU = {
    # The default schedule hands independent operations to other threads, which costs more than a
    # small network's operations take. This one keeps them in line; large ones still use every core.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_copy_insertion_use_region_analysis": True,  # a loop then copies less of its state
}
_SPLIT_AMONG_THREADS, _SPLIT_SUMS = "cpu-parallel-task-assigner", "tree_reduction_rewriter"
_SMALL = 2**16  # numbers in a layer's output. Up to here, waking a thread costs more than it saves.


def lower(traced: Any) -> Any:
    """`traced.lower()`, with our rules on CPU."""
    can = "_private_parameters" in inspect.signature(traced.lower).parameters
    if not can or jax.default_backend() != "cpu":
        return traced.lower()
    rules: Any = threefry.RULES + products.RULES
    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=rules))


def options(traced: Any, local_devices: int) -> dict[str, Any] | None:
    """For `compile`. The program is to run on `local_devices` devices of this process at once."""
    if jax.default_backend() != "cpu":
        return None
    if 0 < max(_sizes_of_products(traced.jaxpr.jaxpr), default=0) <= _SMALL:
        return _ON_CPU | {"xla_disable_hlo_passes": f"{_SPLIT_AMONG_THREADS},{_SPLIT_SUMS}"}
    if local_devices >= runtime.cores():  # no thread is free to help
        return _ON_CPU | {"xla_disable_hlo_passes": _SPLIT_AMONG_THREADS}
    return _ON_CPU


def _sizes_of_products(jaxpr: Any) -> Iterator[int]:
    for equation in jaxpr.eqns:
        if equation.primitive in (jax.lax.dot_general_p, jax.lax.conv_general_dilated_p):
            yield equation.outvars[0].aval.size
        for inner in jaxprs_in_params(equation.params):
            yield from _sizes_of_products(inner)
