"""Builds optax optimisers from traced hyperparameters."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax
from jax.typing import ArrayLike

from jaxrl._core.errors import ConfigError, unknown
from jaxrl.parts import replicas

__all__ = ["Optimizer", "build", "check", "step"]

#: A name, a function from a learning rate to an optimiser (`optax.adamw`), or a finished optimiser.
Optimizer: TypeAlias = (
    str | Callable[..., optax.GradientTransformation] | optax.GradientTransformation
)

_NAMED: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adam": functools.partial(optax.adam, eps=1e-5),
    "adamw": functools.partial(optax.adamw, eps=1e-5),
    "radam": optax.radam,
    "rmsprop": optax.rmsprop,
    "sgd": optax.sgd,
}


def build(
    optimizer: Optimizer, learning_rate: ArrayLike, max_grad_norm: ArrayLike | None = None
) -> optax.GradientTransformation:
    """The optimiser at this rate, after clipping the gradients' global norm.

    Call it inside `update`. Its state does not depend on the two numbers, so a changed value acts
    at once and compiles nothing. In a data-parallel run, it first averages the replicas' gradients.
    """
    if isinstance(optimizer, str):
        optimizer = _NAMED[optimizer]
    if not isinstance(optimizer, optax.GradientTransformation):
        optimizer = optimizer(learning_rate)
    clip = optax.identity() if max_grad_norm is None else optax.clip_by_global_norm(max_grad_norm)
    chained = optax.chain(clip, optimizer)

    def update(grads: Any, *args: Any, **kwargs: Any) -> Any:
        return chained.update(replicas.mean(grads), *args, **kwargs)

    return optax.GradientTransformationExtraArgs(chained.init, update)


def step(
    optimizer: optax.GradientTransformation, params: Any, grads: Any, opt_state: optax.OptState
) -> tuple[Any, optax.OptState]:
    """One gradient step. Returns the new `(params, opt_state)`."""
    change, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, change), opt_state


def check(optimizer: Any, learning_rate: Any, default: Any) -> None:
    """Raise a `ConfigError` if `optimizer` is none, or would ignore a changed learning rate."""
    if isinstance(optimizer, optax.GradientTransformation):
        if isinstance(learning_rate, jax.Array) or learning_rate != default:
            raise ConfigError(
                "A finished optimizer has its own rate, so learning_rate would do nothing. Pass a "
                "function of the rate instead, such as optimizer=optax.adamw."
            )
    elif isinstance(optimizer, str):
        if optimizer not in _NAMED:
            raise unknown("optimizer", optimizer, _NAMED)
    elif not callable(optimizer):
        raise ConfigError(f"optimizer={optimizer!r} must be a name or an optax optimiser.")
