"""Dense and convolutional layers, in the forms that XLA's CPU backend runs fast."""

import contextlib
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import _xla_cpu
from jaxrl._compile import platforms

_FEW = 8  # an axis this short, or shorter, does not fill a vector register
_LONG = 32  # one this long fills several


def fast_layers() -> contextlib.AbstractContextManager[Any]:
    """Inside it, Flax's own `Dense` and `Conv` use the forms below, in whoever's network."""

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module  # the copy that `apply` has bound, not the user's
        if type(layer) in _HOOKS and context.method_name == "__call__":
            hook, function = _HOOKS[type(layer)]
            if getattr(layer, hook, function) is None:
                object.__setattr__(layer, hook, function)
        return method(*args, **kwargs)

    is_enabled = _xla_cpu.is_on() and platforms.default() == "cpu"
    return nn.intercept_methods(intercept) if is_enabled else contextlib.nullcontext()


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Any, padding: Any, **options: Any
) -> jax.Array:
    """`lax.conv_general_dilated`, for `nn.Conv`.

    On CPU a plain 2-D one is a matmul over image patches: inside a loop, the gradient of a real
    convolution falls back to a kernel that is several times slower.
    """

    def over_patches(x: jax.Array, kernel: jax.Array) -> jax.Array:
        height, width = kernel.shape[:2]
        pads = padding
        if isinstance(pads, str):
            pads = jax.lax.padtype_to_pads(x.shape[1:3], (height, width), strides, pads)
        edges = [(before, after, 0) for before, after in [(0, 0), *pads, (0, 0)]]
        x = jax.lax.pad(x, x.dtype.type(0), edges)
        patches = _patches(x, (height, width), strides, axis=1)
        flat = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(patches.shape[-1], -1)
        return flat.reshape(*patches.shape[:3], -1)

    def native(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, **options)

    factors = *options["lhs_dilation"], *options["rhs_dilation"], options["feature_group_count"]
    if x.ndim != 4 or set(factors) != {1} or not _xla_cpu.is_on():
        return native(x, kernel)
    return platforms.choose(x, kernel, cpu=over_patches, accelerator=native)


def _patches(x: jax.Array, size: Any, strides: Any, axis: int) -> jax.Array:
    """Each patch in place of the channels. Height, width and channels begin at `axis`."""
    rows = x.shape[axis] - size[0] + 1
    columns = x.shape[axis + 1] - size[1] + 1
    before = (slice(None),) * axis
    windows = [
        x[*before, i : i + rows : strides[0], j : j + columns : strides[1]]
        for i in range(size[0])
        for j in range(size[1])
    ]
    return jnp.concatenate(windows, axis=axis + 2)


def prefers_batch_last(images: jax.Array) -> bool:
    return _xla_cpu.is_on() and platforms.is_cpu() and len(images) >= _LONG


def convolve_batch_last(x: jax.Array, kernel: jax.Array, bias: jax.Array, stride: int) -> jax.Array:
    """An unpadded convolution of (batch, height, width, channel), as (pixel, channel, batch).

    A few channels fill no vector register, and a batch does. The dense layer that follows also
    gets XLA's fast matmul for its gradient.
    """
    stored = jax.lax.optimization_barrier(x.reshape(len(x), -1).T).reshape(*x.shape[1:], len(x))
    patches = _patches(stored, kernel.shape[:2], (stride, stride), axis=0)
    patches = patches.reshape(-1, *patches.shape[2:])
    weights = jax.lax.broadcast(kernel.reshape(-1, len(bias)).T, [len(patches)])
    return weights @ patches + bias[None, :, None]


def dense_dot(x: jax.Array, kernel: jax.Array, axes: Any, precision: Any = None) -> jax.Array:
    """`lax.dot_general`, for `nn.Dense`.

    The kernel's gradient is `x.T @ g`, for which XLA has only a slow CPU routine if `x` or `g` is
    narrow. Writing the narrow one out transposed is nearly free, and gets the fast routine.
    """
    if x.ndim != 2 or precision is not None or not _xla_cpu.is_on():
        return jax.lax.dot_general(x, kernel, axes, precision)
    return platforms.choose(x, kernel, cpu=_matmul, accelerator=jnp.matmul)


@jax.custom_jvp
def _matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _kernel_tangent(tangent: jax.Array, _: Any, x: jax.Array, kernel: jax.Array) -> jax.Array:
    stored = jax.lax.optimization_barrier  # or XLA folds the transpose back into the matmul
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
