"""Tuning for XLA's CPU backend. It bears on speed and rounding alone, and on no other program.

The lowering rules and options lean on private names of JAX and XLA. So they are imported on first
use, only for the CPU, and left out with one warning if they fail. `JAXRL_CPU_TUNING=0` leaves out
the whole package.
"""

import os
from collections.abc import Callable
from typing import Any

import jax

from jaxrl._utils.errors import warn

SWITCH = "JAXRL_CPU_TUNING"
_has_warned = False


def is_on() -> bool:
    return os.environ.get(SWITCH) != "0"


def lower(traced: Any) -> Any:
    """`traced.lower()`, with our rules, and with its small operations outlined."""

    def tuned() -> Any:
        from jax.interpreters.mlir import LoweringParameters

        from jaxrl._xla_cpu import outlining, small_matmul, threefry

        rules: Any = threefry.RULES + small_matmul.RULES
        parameters = LoweringParameters(override_lowering_rules=rules)
        lowered = traced.lower(_private_parameters=parameters)
        outlining.outline(lowered.compiler_ir())
        return lowered

    return _attempt(tuned, traced.lower)


def compiler_options(traced: Any, local_devices: int, members: int) -> dict[str, Any] | None:
    """For `build`. Each of `local_devices` devices of this process is to run `members` runs."""

    def tuned() -> Any:
        from jaxrl._xla_cpu.options import choose

        return choose(traced.jaxpr.jaxpr, local_devices, members)

    return _attempt(tuned, lambda: None)


def options_to_run_once(traced: Any) -> dict[str, Any] | None:
    """For `build`, of a program such as `init`."""

    def tuned() -> Any:
        from jaxrl._xla_cpu.options import for_one_call

        return for_one_call(traced.jaxpr.jaxpr)

    return _attempt(tuned, lambda: None)


def build(traced: Any, lowered: Any, options: dict[str, Any] | None) -> Any:
    """`lowered.compile(options)`, or if XLA refuses that, `traced` as JAX would compile it."""
    if not _applies():
        return lowered.compile()
    return _attempt(lambda: lowered.compile(options), lambda: traced.lower().compile())


def _applies() -> bool:
    return is_on() and jax.default_backend() == "cpu"


def _attempt(tuned: Callable[[], Any], plain: Callable[[], Any]) -> Any:
    global _has_warned
    if not _applies():
        return plain()
    try:
        return tuned()
    except Exception as error:
        fault = repr(error)[:200]
    result = plain()  # which raises, if the fault is the program's own
    if not _has_warned:
        _has_warned = True
        warn(
            f"Some of jaxrl's CPU tuning does not work with jax {jax.__version__} ({fault}), so "
            f"training may be slower. Upgrade jaxrl, or set {SWITCH}=0 to do without it."
        )
    return result
