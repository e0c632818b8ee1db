"""Builds each simulator once. JAX compares simulators by identity, so a second would recompile."""

from collections.abc import Callable
from typing import Any

import jax

from jaxrl._utils.errors import ConfigError

_built: dict[tuple[str, Any], Any] = {}


def options_of(simulator: Any, name: str) -> dict[str, Any] | None:
    """What `build_once` built it with, or None if it came from elsewhere."""
    found = (dict(options) for (n, options), x in _built.items() if x is simulator and n == name)
    return next(found, None)


def build_once(name: str, constructor: Callable[..., Any], options: dict[str, Any]) -> Any:
    options = {key: tuple(v) if isinstance(v, list) else v for key, v in sorted(options.items())}
    for key, value in options.items():
        if isinstance(value, jax.core.Tracer):
            raise ConfigError(f"{key} is fixed when {name} is built, so it cannot be traced.")

    def build() -> Any:
        try:
            # Under a trace, the simulator's arrays would otherwise be tracers that outlive it.
            with jax.ensure_compile_time_eval(), jax.numpy_rank_promotion("allow"):
                return constructor(**options)
        except (AssertionError, TypeError, ValueError, NotImplementedError) as error:
            raise ConfigError(f"{name} cannot be built with {options}: {error}") from error

    identity = name, tuple(options.items())
    try:
        hash(identity)
    except TypeError:
        return build()
    if identity not in _built:
        _built[identity] = build()
    return _built[identity]
