"""The errors, and checks that raise them."""

import difflib
import importlib
import inspect
import math
import numbers
import traceback
import warnings
from collections.abc import Iterable
from typing import Any

import jax

from jaxrl._utils import limits

# Other libraries' names for hyperparameters, whose nearest spelling here would mislead.
_SYNONYMS = {
    "learning_starts": "warmup_steps",
    "n_steps": "rollout_length",
    "num_steps": "rollout_length",
    "gradient_steps": "updates_per_step",
    "lr": "learning_rate",
    "discounting": "gamma",
    "clip_coef": "clip",
    "clip_range": "clip",
    "clip_eps": "clip",
    "policy_noise": "target_noise",
}


class ConfigError(ValueError):
    """Bad input, found before compilation. The message says what to change.

    >>> agents.PPO(gamma=2)
    Traceback (most recent call last):
    jaxrl._utils.errors.ConfigError: gamma=2.0 must be in [0, 1].
    """


class NonFiniteError(FloatingPointError):
    """A loss, reward or weight became NaN or infinite. The message says which, and when.

    >>> jaxrl.train(agent.replace(learning_rate=1e30), env, steps=10_000)
    Traceback (most recent call last):
    jaxrl._utils.errors.NonFiniteError: PPO on CartPole-v1 has stopped: ...
    """


class CheckpointError(OSError):
    """Training has ended, but its last checkpoint could not be written to `out`.

    `result` is what the call would have returned.

    >>> try:
    ...     stored = jaxrl.train(agent, env, steps=10_000, out="runs/full")
    ... except jaxrl.CheckpointError as error:
    ...     stored = error.result
    """

    result: Any = None


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name}={value!r} must be True or False.")
    return value


def no_value() -> float:
    """For a result that does not exist: NaN, unless JAX has been told to stop at each NaN."""
    return -math.inf if getattr(jax.config, "jax_debug_nans") else math.nan  # noqa: B009


def warn(message: str) -> None:
    """A warning that points at the user's line, however deep it is raised."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), start=1)
    inside = ("jaxrl.", "functools", "contextlib")
    outside = (n for n, (f, _) in frames if not f.f_globals.get("__name__", "").startswith(inside))
    warnings.warn(message, stacklevel=next(outside, 1))


def unknown(kind: str, name: object, known: Iterable[str]) -> ConfigError:
    """An error for a name that is not among `known`, suggesting the nearest one."""
    names = {option.lower(): option for option in known}
    typed = str(name).lower()
    near = [_SYNONYMS[typed]] if _SYNONYMS.get(typed) in names else []
    near = near or difflib.get_close_matches(typed, names, n=1, cutoff=0.6)
    near = near or [option for option in names if typed and typed in option]
    if near:
        return ConfigError(f"Unknown {kind} {name!r}. Did you mean {names[near[0]]!r}?")
    choices = f"Choose from: {', '.join(names.values())}." if names else "There are none."
    return ConfigError(f"Unknown {kind} {name!r}. {choices}")


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """A module that comes with an extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"{purpose}: {module} is missing. Run pip install 'jaxrl[{extra}]'."
        ) from error


def whole(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int. Whole floats pass, so that a budget can be written 1e6."""
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, bool) or not isinstance(number, numbers.Integral) or number < minimum:
        raise ConfigError(
            f"{name}={limits.shown(value)} must be a whole number, {minimum} or more."
        )
    return within_limit(name, int(number))


def within_limit(name: str, number: int, what: str = "") -> int:
    if number > (most := limits.MOST.get(name, number)):
        raise ConfigError(
            f"{what or f'{name}={number:,}'} is over the limit of {most:,}. Use fewer."
        )
    return number


def shallow(name: str, value: Any) -> Any:
    if limits.is_deeper(value):
        raise ConfigError(f"{name} is nested over the limit of {limits.NESTING} deep. Flatten it.")
    return value
