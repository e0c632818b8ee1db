"""Loops whose best form depends on the backend."""

import functools
from collections.abc import Callable
from typing import Any

import jax

_ACCELERATOR_UNROLL = 16


def recurrence(step: Callable[..., Any], start: Any, rows: Any, reverse: bool = False) -> Any:
    """`lax.scan`, for a step of a few elementwise operations.

    An accelerator launches kernels for every turn of a loop, so there the steps are unrolled to
    share them. On CPU a small loop is one kernel already, and unrolling only slows compiling.
    """
    scan = functools.partial(jax.lax.scan, step, reverse=reverse)
    unrolled = functools.partial(scan, unroll=_ACCELERATOR_UNROLL)
    return jax.lax.platform_dependent(start, rows, cpu=scan, default=unrolled)
