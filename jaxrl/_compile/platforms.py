"""Chooses the CPU's form of a computation or an accelerator's, by what it is compiled for."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

# Part of the key of every `jit`, so that a trace for one platform never serves another.
_platform = jax.make_user_context(None)


def tracing_for(platform: str | None) -> contextlib.AbstractContextManager[Any]:
    """Inside it, `choose` traces only the form of this platform. None leaves that open."""
    return _platform(platform)


def tracing_where(*trees: Any) -> contextlib.AbstractContextManager[Any]:
    """`tracing_for` the platform that holds these arrays, unless the caller decides."""
    arrays = [x for x in jax.tree.leaves(trees) if isinstance(x, jax.Array)]
    if _platform.value or any(isinstance(x, jax.core.Tracer) for x in arrays):
        return contextlib.nullcontext()
    found = {device.platform for x in arrays for device in x.devices()}
    return tracing_for(found.pop()) if len(found) == 1 else contextlib.nullcontext()


def default() -> str:
    """The platform of an enclosing `tracing_for`, or else that of JAX's devices."""
    return _platform.value or jax.default_backend()


def is_cpu() -> bool:
    """Whether only the CPU's forms are being traced."""
    return bool(_platform.value == "cpu")


def choose(*args: Any, cpu: Callable[..., Any], accelerator: Callable[..., Any]) -> Any:
    """`cpu(*args)` or `accelerator(*args)`. If it is open which, lowering decides."""
    if _platform.value is not None:
        return (cpu if _platform.value == "cpu" else accelerator)(*args)

    def within(platform: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def traced(*args: Any) -> Any:
            with tracing_for(platform):
                return function(*args)

        return traced

    forms = {"cpu": within("cpu", cpu), "default": within("gpu", accelerator)}
    return jax.lax.platform_dependent(*args, **forms)
