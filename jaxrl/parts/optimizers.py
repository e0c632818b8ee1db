"""Builds optax optimisers from traced hyperparameters."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxrl._kernels import adam, choice
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.parts import _norms, replicas
from jaxrl.parts._layers import stateful
from jaxrl.parts._layers.matrices import muon, unit_norm

__all__ = ["Optimizer", "build", "check", "step", "unit_norm"]

#: A name, a function from a learning rate to an optimiser, or an instantiated optimiser, as in
#: `PPO(optimizer=optax.adamw)`.
Optimizer: TypeAlias = (
    str | Callable[..., optax.GradientTransformation] | optax.GradientTransformation
)

_TINY = 1e-24  # under a square root, whose slope at zero would make a meta-gradient NaN
_ADAM = {"b1": 0.9, "b2": 0.999, "eps_root": _TINY}
_epsilon = jax.make_user_context(1e-8)  # Adam's, unless an agent gives its own
_NAMED: dict[str, Callable[..., optax.GradientTransformation]] = {
    "adam": functools.partial(optax.adam, **_ADAM),
    "adamw": functools.partial(optax.adamw, **_ADAM),
    "muon": muon,
    "radam": functools.partial(optax.radam, eps_root=_TINY),
    "rmsprop": optax.rmsprop,
    "sgd": optax.sgd,
}
_SMALL = 2048  # numbers in an array. It shapes the state, so stored checkpoints depend on it.


def build(
    optimizer: Optimizer,
    learning_rate: ArrayLike,
    max_grad_norm: ArrayLike | None = None,
    **options: Any,
) -> optax.GradientTransformation:
    """The optimiser at this rate, after clipping the gradients' global norm.

    Call it inside `update`. Its state does not depend on the two numbers, so a changed value acts
    at once and compiles nothing. In a data-parallel run, it first averages the replicas' gradients.
    `options`, such as `b1`, go to an optimiser that is a name or a function. The defaults are
    optax's.

    >>> optimizer = optimizers.build("adam", learning_rate=3e-4, max_grad_norm=0.5)
    >>> opt_state = optimizer.init({"weight": jnp.ones(3)})
    """
    if optimizer in ("adam", "adamw"):
        options = {"eps": _epsilon.value} | options
    chained = _chained(optimizer, learning_rate, max_grad_norm, **options)

    def update(grads: Any, state: Any, params: Any = None, **more: Any) -> Any:
        change, state = chained.update(replicas.mean(grads), state, params, **more)
        if _norms.are_wanted():
            change = _norms.noted(change, grads, params, change)
        return change, state

    def init(params: Any) -> Any:
        return chained.init(stateful.weights_of(params))

    built = _Built(init, update)
    if optimizer == "adam" and not callable(learning_rate):
        built.fused_step = functools.partial(_fused_adam, learning_rate, max_grad_norm, options)
    return built


class _Built(optax.GradientTransformationExtraArgs):
    #: `step` as one kernel, on weights without statistics. It gives None if it has no kernel.
    fused_step: Callable[..., Any] | None = None


def _chained(
    optimizer: Optimizer, learning_rate: ArrayLike, max_norm: ArrayLike | None, **options: Any
) -> optax.GradientTransformationExtraArgs:
    clip = optax.identity() if max_norm is None else _clip(max_norm)
    if isinstance(optimizer, str):
        named = optax.chain(clip, _NAMED[optimizer](learning_rate, **options))
        return named if optimizer == "muon" else _packed(named)  # Muon is not elementwise.
    if isinstance(optimizer, optax.GradientTransformation):
        return optax.chain(clip, optimizer)
    return optax.chain(clip, optimizer(learning_rate, **options))


def _fused_adam(
    rate: Any, max_norm: Any, options: dict[str, Any], params: Any, grads: Any, state: Any
) -> Any:
    if (card := choice.card()) is None:
        return None
    arrays = jax.tree.leaves(params)
    options = _ADAM | options
    is_plain = options.keys() == {*_ADAM, "eps"} and all(type(x) is float for x in options.values())
    is_plain &= all(x.size and x.dtype == jnp.float32 for x in map(jax.typeof, arrays))
    packed = tuple(map(_is_small, arrays))
    if not is_plain or sum(packed) < 2:  # XLA has no copies to make then.
        return None
    shapes = tuple(map(jnp.shape, arrays))
    operation = adam.Adam(shapes, packed, max_norm is not None, **options, step=_adam_step)
    scalars = jnp.float32(rate), jnp.float32(0 if max_norm is None else max_norm)
    given = jax.tree.leaves((scalars, replicas.mean(grads), params, state))
    results = adam.apply(operation, card, given)
    return results and jax.tree.unflatten(jax.tree.structure((params, state)), results)


def _adam_step(op: adam.Adam, rate: Any, max_norm: Any, grads: Any, params: Any, state: Any) -> Any:
    """What the kernel stands for, on lists of arrays."""
    options = {name: getattr(op, name) for name in (*_ADAM, "eps")}
    optimizer = _chained("adam", rate, max_norm if op.clips else None, **options)
    state = jax.tree.unflatten(jax.tree.structure(optimizer.init(params)), state)
    return step(optimizer, params, grads, state)


def _clip(max_norm: ArrayLike) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm` without its division of each array, which XLA will not fuse."""

    def scaled(grads: Any, _: Any) -> Any:
        norm = jnp.sqrt(optax.tree.norm(grads, squared=True) + _TINY)
        return optax.tree.scale(jnp.where(norm < max_norm, 1, max_norm / norm), grads)

    return optax.stateless(scaled)


def _is_small(array: Any) -> bool:
    return bool(jnp.size(array) <= _SMALL and jnp.result_type(array) == jnp.float32)


def _packed(inner: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """Shows an elementwise optimiser all the small arrays as one.

    Each array costs several kernels to compile and to launch. Copying a large one would cost more.
    """

    def pack(tree: Any) -> tuple[Any, Callable[[Any], Any]]:
        arrays = jax.tree.leaves(tree)
        is_small = list(map(_is_small, arrays))
        small, unravel = ravel_pytree(list(itertools.compress(arrays, is_small)))
        large = [x for x, joined in zip(arrays, is_small, strict=True) if not joined]

        def unpack(packed: Any) -> Any:
            small, large = iter(unravel(packed["small"])), iter(packed["large"])
            in_order = [next(small if joined else large) for joined in is_small]
            return jax.tree.unflatten(jax.tree.structure(tree), in_order)

        return {"small": small, "large": large}, unpack

    def update(grads: Any, state: Any, params: Any = None, **more: Any) -> Any:
        grads, unpack = pack(grads)
        params = None if params is None else pack(params)[0]
        change, state = inner.update(grads, state, params, **more)
        return unpack(change), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(pack(params)[0]), update)


def step(
    optimizer: optax.GradientTransformation, params: Any, grads: Any, opt_state: optax.OptState
) -> tuple[Any, optax.OptState]:
    """One gradient step. Returns the new `(params, opt_state)`.

    A network's statistics take the new values that `updates.gradient` has put among `grads`.

    >>> optimizer, params = optimizers.build("sgd", 0.5), jnp.ones(1)
    >>> params, opt_state = optimizers.step(optimizer, params, jnp.ones(1), optimizer.init(params))
    >>> print(params)
    [0.5]
    """
    weights, slopes = stateful.weights_of((params, grads))
    if _norms.are_wanted():
        with _norms.ignored():
            after, opt_state = step(optimizer, params, grads, opt_state)
        change = optax.tree.sub(stateful.weights_of(after), weights)
        return _norms.noted(after, slopes, weights, change), opt_state
    fused_step = getattr(optimizer, "fused_step", None)
    if fused_step and (stepped := fused_step(weights, slopes, opt_state)):
        weights, opt_state = stepped
    else:
        change, opt_state = optimizer.update(slopes, opt_state, weights)
        weights = optax.apply_updates(weights, change)
    return stateful.after_step(weights, grads), opt_state


def check(optimizer: Any, learning_rate: Any, default: Any) -> None:
    """Raise a `ConfigError` if `optimizer` is none, or would ignore a changed learning rate.

    >>> optimizers.check(optax.adamw, learning_rate=3e-4, default=1e-3)
    """
    if isinstance(optimizer, optax.GradientTransformation):
        if isinstance(learning_rate, jax.Array) or learning_rate != default:
            raise ConfigError(
                "An instantiated optimizer has its own rate, so learning_rate would do nothing. "
                "Pass a function of the rate instead, such as optimizer=optax.adamw."
            )
    elif isinstance(optimizer, str):
        if optimizer not in _NAMED:
            raise unknown("optimizer", optimizer, _NAMED)
    elif not callable(optimizer):
        raise ConfigError(f"optimizer={optimizer!r} must be a name or an optax optimiser.")
