"""Rules that treat a layer's weights as a matrix: Muon, and weight normalisation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl.parts._layers.stateful import Statistics

_TINY = 1e-16  # under a square root
_NEWTON_SCHULZ = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)


def muon(learning_rate: ArrayLike, momentum: float = 0.95) -> optax.GradientTransformation:
    """Muon (Jordan et al., 2024), as in PufferLib: a vector takes the plain Nesterov step."""

    def each(path: Any, change: jax.Array) -> jax.Array:
        # An ensemble's vectors have two axes as well.
        name = jax.tree_util.keystr(path[-1:], simple=True)
        is_vector = jnp.ndim(change) < 2 or name in ("bias", "scale")
        return change if is_vector else _orthogonalized(_matrices(change)).reshape(change.shape)

    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda changes, _: jax.tree.map_with_path(each, changes)),
        optax.scale_by_learning_rate(learning_rate),
    )


def _matrices(kernel: jax.Array) -> jax.Array:
    """As (..., inputs, outputs). A convolution has four axes, and an ensemble one more in front."""
    return kernel.reshape(*kernel.shape[: -4 if kernel.ndim > 3 else -2], -1, kernel.shape[-1])


def _orthogonalized(x: jax.Array) -> jax.Array:
    """With singular values near 1, or near sqrt(outputs / inputs) if that is more."""
    inputs, outputs = x.shape[-2:]
    x = x.mT if inputs > outputs else x  # for the smaller Gram matrix
    x *= jax.lax.rsqrt(jnp.square(x).sum(axis=(-2, -1), keepdims=True) + _TINY)
    for a, b, c in _NEWTON_SCHULZ:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return (x.mT if inputs > outputs else x) * math.sqrt(max(1, outputs / inputs))


def unit_norm(variables: Any) -> Any:
    """Weight normalisation, as in FlashSAC: each unit's incoming weights get a norm of 1.

    A normalising layer's scale and bias together get a norm of sqrt(width). Other biases stay.
    `variables` are of one network, so map it over an ensemble.

    >>> print(optimizers.unit_norm({"kernel": jnp.array([[3.0], [4.0]])})["kernel"].ravel())
    [0.6 0.8]
    """
    if not isinstance(variables, dict) or isinstance(variables, Statistics):
        return variables
    layer = {name: unit_norm(each) for name, each in variables.items()}
    if isinstance(kernel := layer.get("kernel"), jax.Array):
        squares = jnp.square(kernel).sum(axis=range(kernel.ndim - 1), keepdims=True)
        return layer | {"kernel": kernel * _factor(squares)}
    if isinstance(scale := layer.get("scale"), jax.Array) and layer.keys() <= {"scale", "bias"}:
        return optax.tree.scale(_factor(optax.tree.norm(layer, squared=True) / scale.size), layer)
    return layer


def _factor(squared_norm: jax.Array) -> jax.Array:
    """Exactly 1 where only rounding is amiss, so that weights which took no step stay."""
    return jnp.where(jnp.abs(squared_norm - 1) < 4e-6, 1, jax.lax.rsqrt(squared_norm + _TINY))
