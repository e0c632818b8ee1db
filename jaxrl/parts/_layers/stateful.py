"""Networks with statistics and dropout.

A network's statistics lie beside its params, in one dict of variables. So they are saved, copied
and followed by a target network as weights are. A network is in train mode where a loss applies the
very variables whose `gradient` is being taken, and in eval mode everywhere else.
"""

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._utils.errors import ConfigError
from jaxrl.parts import replicas

_STREAM = 2**30  # folded into a key, far from the numbers that splitting it uses


class Statistics(dict[str, Any]):
    """A collection other than "params", which no gradient moves."""


class _Updated(Statistics):
    """Stands among gradients for the values that a collection is to take."""


def _register(kind: type[Statistics]) -> None:
    def flatten(node: Statistics) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(node))
        return [(jax.tree_util.DictKey(name), node[name]) for name in names], names

    jax.tree_util.register_pytree_with_keys(
        kind, flatten, lambda names, values: kind(zip(names, values, strict=True))
    )


_register(Statistics)
_register(_Updated)


@dataclasses.dataclass
class _Step:
    """The gradient that is being taken."""

    key: Callable[[], jax.Array]
    variables: list[dict[str, Any]]  # of each network in its params
    calls: int = 0


_step: contextvars.ContextVar[_Step | None] = contextvars.ContextVar("step", default=None)
_is_training = contextvars.ContextVar("is_training", default=False)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Network(nn.Module):
    """The base of a module around torsos, which it calls through `features_of`.

    Its `apply` is in train mode for the variables that `updates.gradient` hands to a loss. Torsos
    then get `train=True` and keys for dropout, and their new statistics are kept.

    >>> class Reward(networks.Network):
    ...     torso: nn.Module
    ...     @nn.compact
    ...     def __call__(self, obs):
    ...         return nn.Dense(1)(networks.features_of(self.torso, obs))[:, 0]
    >>> params = networks.init(Reward(networks.MLP()), key, spec)
    """

    @nn.nowrap
    def apply(self, variables: Any, *args: Any, **options: Any) -> Any:
        step = _step.get()
        trains = step is not None and any(variables is each for each in step.variables)
        with _setting(_is_training, trains), nn.intercept_methods(_without_initializers):
            if step is None or not trains or options.keys() & {"rngs", "mutable"}:
                return super().apply(variables, *args, **options)
            step.calls += 1
            # Flax takes any stream that it lacks from "params".
            rngs = dict.fromkeys(("params", "dropout"), jax.random.fold_in(step.key(), step.calls))
            kept = [name for name, each in variables.items() if _is_statistics(each)]
            outputs, new = super().apply(variables, *args, rngs=rngs, mutable=kept, **options)
        variables.update({name: Statistics(new[name]) for name in kept})
        return outputs

    @nn.nowrap
    def apply_in_train_mode(self, variables: Any, key: jax.Array, *args: Any) -> Any:
        """For variables that get no gradient, such as a target's. New statistics are dropped."""
        copy = dict(variables)
        with _setting(_step, _Step(lambda: key, [copy])):
            return self.apply(copy, *args)


def _without_initializers(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """Flax traces a kernel's initialiser at each call, only to check its shape."""
    layer = context.module  # the copy that `apply` has bound, not the user's
    is_plain = type(layer) in (nn.Dense, nn.Conv) and layer.scope is not None
    if is_plain and layer.has_variable("params", "kernel"):
        object.__setattr__(layer, "kernel_init", nn.initializers.zeros)
    return method(*args, **kwargs)


def features_of(torso: nn.Module, *inputs: Any) -> Any:
    """`torso(*inputs)` within a `Network`, with `train=` if its `__call__` takes that.

    >>> class Head(networks.Network):
    ...     @nn.compact
    ...     def __call__(self, obs):
    ...         return networks.features_of(networks.MLP(), obs)
    """
    try:
        return call(torso, *inputs, train=_is_training.get())
    except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError) as error:
        raise ConfigError(
            f"{type(torso).__name__} draws random numbers or changes its statistics while it acts. "
            "Give its __call__ the argument train, and its layers deterministic=not train or "
            "use_running_average=not train."
        ) from error
    except ValueError as error:
        if "must be an integer" not in str(error):  # as `nn.Embed` says
            raise
        raise ConfigError(
            f"{type(torso).__name__} embeds an input that it gets as floats. Discrete entries come "
            "one-hot, and images scaled. To get ids, declare them as a Box of int32: one with no "
            "bounds, if it has three axes or more."
        ) from error


def call(module: Any, *inputs: Any, train: bool) -> Any:
    takes_train = "train" in inspect.signature(module.__call__).parameters
    return module(*inputs, train=train) if takes_train else module(*inputs)


def gradient(
    loss: Callable[..., tuple[jax.Array, Any]], key: jax.Array | None = None, count: Any = 0
) -> Callable[..., tuple[Any, Any]]:
    """`jax.grad(loss, has_aux=True)`, with the networks of its first argument in train mode.

    Dropout draws from `key` and the `count` of steps so far. The gradients carry the networks' new
    statistics, for `optimizers.step`. A loss must apply such a network outside any `vmap` or `scan`
    of its own. To apply one in eval mode, and still get its gradient, pass `dict(variables)`.

    >>> grads, metrics = updates.gradient(lambda weight: (weight**2, {}), key)(3.0)
    """

    def dropout_key() -> jax.Array:
        base = jax.random.fold_in(jax.random.key(0) if key is None else key, _STREAM)
        return jax.random.fold_in(base, count)

    def grad(params: Any, *args: Any) -> tuple[Any, Any]:
        def in_train_mode(weights: Any) -> tuple[jax.Array, Any]:
            whole = _each_collection(lambda old, _: old, params, weights)
            with _setting(_step, _Step(dropout_key, _networks(whole))):
                value, metrics = loss(whole, *args)
            return value, (metrics, list(filter(_is_statistics, _nodes(whole))))

        grads, (metrics, new) = jax.grad(in_train_mode, has_aux=True)(weights_of(params))
        return _each_collection(lambda *_: _Updated(new.pop(0)), params, grads), metrics

    return grad


def weights_of(params: Any) -> Any:
    """With None in place of statistics."""
    return _each_collection(lambda *_: None, params, params)


def after_step(weights: Any, grads: Any) -> Any:
    """`weights`, with the statistics that `grads` carry, averaged over the replicas."""

    def averaged(new: Statistics, _: None) -> Statistics:
        if not isinstance(new, _Updated):
            raise ConfigError(
                "The network keeps statistics, which jax.grad leaves as they were. Take its "
                "gradients with parts.updates.gradient or minimize."
            )
        return jax.tree.map(mean, Statistics(new))

    def mean(x: jax.Array) -> jax.Array:
        return replicas.mean(x) if jnp.issubdtype(x.dtype, jnp.floating) else x

    return _each_collection(averaged, grads, weights)


def _is_statistics(node: Any) -> bool:
    return isinstance(node, Statistics)


def _nodes(tree: Any) -> list[Any]:
    return jax.tree.leaves(tree, _is_statistics)


def _each_collection(function: Callable[[Any, Any], Any], marked: Any, tree: Any) -> Any:
    """`tree`, with `function` of both trees' nodes wherever `marked` has statistics."""

    def node(mark: Any, value: Any) -> Any:
        return function(mark, value) if _is_statistics(mark) else value

    if not any(map(_is_statistics, _nodes(marked))):
        return tree
    return jax.tree.map(node, marked, tree, is_leaf=_is_statistics)


def _networks(params: Any) -> list[dict[str, Any]]:
    def is_variables(node: Any) -> bool:
        return isinstance(node, dict) and "params" in node

    return list(filter(is_variables, jax.tree.leaves(params, is_variables)))
