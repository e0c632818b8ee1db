"""Standard operations, rewritten in the forms that XLA's CPU backend runs fast."""

import contextlib
import functools
import itertools
from typing import Any

import distrax
import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._core import platforms

_FEW = 8  # an axis this short, or shorter, does not fill a vector register


def fast_layers() -> contextlib.AbstractContextManager[Any]:
    """Inside it, Flax's own `Dense` and `Conv` use the forms below, in whoever's network."""

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module  # the copy that `apply` has bound, not the user's
        if type(layer) in _HOOKS and context.method_name == "__call__":
            hook, function = _HOOKS[type(layer)]
            if getattr(layer, hook) is None:
                object.__setattr__(layer, hook, function)
        return method(*args, **kwargs)

    return nn.intercept_methods(intercept)


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any
) -> jax.Array:
    """`lax.conv_general_dilated`, for `nn.Conv`.

    On CPU a plain 2-D one is a product over image patches: inside a loop, the gradient of a real
    convolution falls back to a kernel that is several times slower.
    """

    def over_patches(x: jax.Array, kernel: jax.Array) -> jax.Array:
        (height, width), pads = kernel.shape[:2], padding
        if isinstance(pads, str):
            pads = jax.lax.padtype_to_pads(x.shape[1:3], (height, width), strides, pads)
        edges = [(before, after, 0) for before, after in [(0, 0), *pads, (0, 0)]]
        x = jax.lax.pad(x, x.dtype.type(0), edges)
        rows, columns = x.shape[1] - height + 1, x.shape[2] - width + 1
        windows = [
            x[:, i : i + rows : strides[0], j : j + columns : strides[1]]
            for i in range(height)
            for j in range(width)
        ]
        patches = jnp.concatenate(windows, axis=-1)
        flat = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(patches.shape[-1], -1)
        return flat.reshape(*patches.shape[:3], -1)

    def native(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)

    factors = *options["lhs_dilation"], *options["rhs_dilation"], options["feature_group_count"]
    if x.ndim != 4 or set(factors) != {1}:
        return native(x, kernel)
    return platforms.choose(x, kernel, cpu=over_patches, accelerator=native)


def categorical(logits: jax.Array) -> distrax.Categorical:
    if logits.shape[-1] <= _FEW:
        return _FewCategorical(logits)
    return distrax.Categorical(logits, dtype=jnp.int32)


class _FewCategorical(distrax.Categorical):
    """Keeps an array per class, since reducing a short last axis does not vectorise."""

    def __init__(self, logits: jax.Array) -> None:
        columns = jnp.unstack(logits, axis=-1)
        top = jax.lax.stop_gradient(functools.reduce(jnp.maximum, columns))
        log_total = jnp.log(sum(jnp.exp(column - top) for column in columns))
        self._columns = [column - top - log_total for column in columns]
        # distrax's own constructor would normalise them again.
        self._logits, self._probs, self._dtype = jnp.stack(self._columns, axis=-1), None, jnp.int32

    def log_prob(self, value: jax.Array) -> jax.Array:
        result = jnp.float32(-jnp.inf)
        for i, column in enumerate(self._columns):
            result = jnp.where(value == i, column, result)
        return result

    def entropy(self) -> jax.Array:
        finite = [jnp.maximum(column, -1e9) for column in self._columns]
        return -functools.reduce(jnp.add, [jnp.exp(column) * column for column in finite])

    def _sample_n(self, key: jax.Array, n: int) -> jax.Array:
        # The draw is scaled by the rounded total, so that a class of probability 0 is never drawn.
        *bounds, total = itertools.accumulate(jnp.exp(column)[None] for column in self._columns)
        draw = total * jax.random.uniform(key, (n, *total.shape[1:]))
        return sum((draw >= bound for bound in bounds), jnp.zeros(draw.shape, jnp.int32))


def dense_dot(x: jax.Array, kernel: jax.Array, axes: Any, precision: Any = None) -> jax.Array:
    """`lax.dot_general`, for `nn.Dense`.

    The kernel's gradient is `x.T @ g`, for which XLA has only a slow CPU routine if `x` or `g` is
    narrow. Writing the narrow one out transposed is nearly free, and gets the fast routine.
    """
    if x.ndim != 2 or precision is not None:
        return jax.lax.dot_general(x, kernel, axes, precision)
    return platforms.choose(x, kernel, cpu=_matmul, accelerator=jnp.matmul)


@jax.custom_jvp
def _matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _kernel_tangent(tangent: jax.Array, _: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    stored = jax.lax.optimization_barrier  # or XLA folds the transpose back into the product
    inputs, outputs = kernel.shape
    if 1 < outputs <= _FEW:
        return stored(jnp.einsum("oi,bi->ob", stored(tangent.T), x)).T
    if inputs <= _FEW:
        return jnp.einsum("ib,io->bo", stored(x.T), tangent)
    return x @ tangent


_matmul.defjvps(lambda tangent, _, x, kernel: tangent @ kernel, _kernel_tangent)

_HOOKS: dict[type, tuple[str, Any]] = {
    nn.Dense: ("dot_general", dense_dot),
    nn.Conv: ("conv_general_dilated", convolve),
}
