"""Distributional critics: what a head's `atoms` stand for, and their losses.

`critics.QNetwork` and `critics.Ensemble` make such a head if they are given `atoms`. Its outputs
are on the last axis: either quantiles of the return, or logits over bins of its value.
"""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl._utils.errors import ConfigError
from jaxrl.parts import critics
from jaxrl.parts.updates import Metrics

__all__ = [
    "HLGaussHead",
    "QuantileHead",
    "SymlogHead",
    "chosen_atoms",
    "histogram_mean",
    "hl_gauss",
    "projected",
    "quantile_loss",
    "truncated",
    "two_hot",
]

_MARGIN = 3  # bins, which are four of HL-Gauss's standard deviations


def quantile_loss(quantiles: jax.Array, target: jax.Array, delta: ArrayLike = 1.0) -> jax.Array:
    """The quantile Huber loss (Dabney et al., 2018) of each row, averaged over all pairs:

        |tau[i] - 1(u < 0)| Huber(u) / delta,  u = target[j] - quantiles[i],  tau[i] = (i + 1/2) / N

    `quantiles` is shaped (..., batch, N) and `target` (batch, M). Errors within `delta` are
    squared, which draws the quantiles towards the mean.

    >>> print(distributional.quantile_loss(jnp.zeros((1, 1)), target=jnp.array([[2.5]])))
    [1.]
    """
    chex.assert_shape(target, (quantiles.shape[-2], None))
    target = jnp.broadcast_to(target, (*quantiles.shape[:-1], target.shape[1]))
    return _over_pairs(quantiles, target, jnp.asarray(delta, quantiles.dtype))


def _pairs(quantiles: jax.Array, target: jax.Array, delta: jax.Array) -> tuple[jax.Array, ...]:
    """Each pair's error, Huber's slope there and its weight, shaped (..., target, quantile)."""
    error = target[..., :, None] - quantiles[..., None, :]
    count = quantiles.shape[-1]
    tau = jnp.broadcast_to((jnp.arange(count, dtype=error.dtype) + 0.5) / count, error.shape)
    return error, jnp.clip(error / delta, -1, 1), jnp.where(error < 0, 1 - tau, tau)


@jax.custom_jvp
def _over_pairs(quantiles: jax.Array, target: jax.Array, delta: jax.Array) -> jax.Array:
    error, slope, weight = _pairs(quantiles, target, delta)
    return (weight * slope * (error - 0.5 * delta * slope)).mean(axis=(-2, -1))


@_over_pairs.defjvp
def _with_tangent(inputs: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Written out, so that the backward pass makes no array of all the pairs."""
    _, slope, weight = _pairs(*inputs)
    by_quantile, by_target = ((weight * slope).mean(axis) for axis in (-2, -1))
    change = (by_target * tangents[1]).mean(-1) - (by_quantile * tangents[0]).mean(-1)
    return _over_pairs(*inputs), change - (weight * slope**2).mean((-2, -1)) / 2 * tangents[2]


def truncated(quantiles: jax.Array, drop: int) -> jax.Array:
    """All critics' atoms, sorted, without the highest `drop` for each (Kuznetsov et al., 2020).

    `quantiles` is shaped (critic, batch, atom), and the result (batch, kept).

    >>> print(distributional.truncated(jnp.array([[[1.0, 9.0]], [[2.0, 3.0]]]), drop=1))
    [[1. 2.]]
    """
    num_critics, size, count = quantiles.shape
    pooled = jnp.moveaxis(quantiles, 0, 1).reshape(size, -1)
    return -jax.lax.top_k(-pooled, num_critics * (count - drop))[0]  # on CPU, faster than a sort


def hl_gauss(target: jax.Array, edges: jax.Array, sigma: ArrayLike = 0.75) -> jax.Array:
    """HL-Gauss (Farebrother et al., 2024): the mass of a Gaussian around each target, by bin.

    The `edges` are evenly spaced, and `sigma` is in bins. A target beyond them is clipped.
    Fit logits to the result by cross-entropy.

    >>> print(distributional.hl_gauss(jnp.array([1.0]), edges=jnp.array([0.0, 1.0, 2.0])))
    [[0.5 0.5]]
    """
    target = jnp.clip(target, edges[0], edges[-1])[..., None]
    offset = jnp.broadcast_to(edges, (*target.shape[:-1], len(edges))) - target
    below = jax.scipy.special.erf(offset / (2**0.5 * sigma * (edges[1] - edges[0])))
    return jnp.diff(below) / (below[..., -1:] - below[..., :1])


def histogram_mean(logits: jax.Array, edges: jax.Array) -> jax.Array:
    """The value that logits over bins stand for: the mean of the bins' centres.

    >>> print(distributional.histogram_mean(jnp.zeros((1, 2)), edges=jnp.array([0.0, 1.0, 2.0])))
    [1.]
    """
    centres = jnp.broadcast_to((edges[1:] + edges[:-1]) / 2, logits.shape)
    return (jax.nn.softmax(logits) * centres).sum(axis=-1)


def two_hot(target: jax.Array, atoms: jax.Array) -> jax.Array:
    """Each target as weights on its two neighbours among the rising `atoms`, whose mean it is.

    >>> print(distributional.two_hot(jnp.array([2.0]), atoms=jnp.array([0.0, 1.0, 5.0])))
    [[0.   0.75 0.25]]
    """
    shape = (*target.shape, len(atoms) - 1)
    lower, width = (jnp.broadcast_to(x, shape) for x in (atoms[:-1], jnp.diff(atoms)))
    passed = jnp.clip((target[..., None] - lower) / width, 0, 1)  # of each gap between atoms
    return jnp.diff(1 - passed, prepend=0, append=1)


def projected(probs: jax.Array, values: jax.Array, atoms: jax.Array) -> jax.Array:
    """C51's projection (Bellemare et al., 2017) of masses at `values` onto evenly spaced `atoms`.

    Each is shared between its two neighbours, or goes to the nearest end. `probs` and `values` are
    shaped (batch, mass), and the result (batch, atom).

    >>> probs, values = jnp.array([[0.5, 0.5]]), jnp.array([[0.5, 9.0]])
    >>> print(distributional.projected(probs, values, atoms=jnp.arange(3.0)))
    [[0.25 0.25 0.5 ]]
    """
    chex.assert_equal_shape([probs, values])
    place = jnp.clip((values - atoms[0]) / (atoms[1] - atoms[0]), 0, len(atoms) - 1)
    # All pairs, since an accelerator would add the masses of a scatter in no fixed order.
    index = jnp.arange(len(atoms), dtype=place.dtype)[None, None]
    return jnp.einsum("bm,bma->ba", probs, jnp.maximum(1 - jnp.abs(place[..., None] - index), 0))


def chosen_atoms(atoms: jax.Array, action: jax.Array) -> jax.Array:
    """Of `atoms` shaped (batch, action, atom), those of a batch of discrete actions.

    >>> print(distributional.chosen_atoms(jnp.array([[[1.0, 2.0], [3.0, 4.0]]]), jnp.array([1])))
    [[3. 4.]]
    """
    return critics.chosen(jnp.moveaxis(atoms, 2, 0), action).T


class QuantileHead(NamedTuple):
    """QR-DQN's atoms: quantiles of the return. `huber_delta` is 1 if None.

    >>> print(distributional.QuantileHead().mean(jnp.array([[1.0, 3.0]])))
    [2.]
    """

    huber_delta: ArrayLike | None = None

    def mean(self, atoms: jax.Array) -> jax.Array:
        """The value that the atoms stand for."""
        return atoms.mean(axis=-1)

    def loss(
        self, atoms: jax.Array, target: jax.Array, target_atoms: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Each row's, against the TD target of each of the next state's atoms."""
        delta = 1.0 if self.huber_delta is None else self.huber_delta
        return quantile_loss(atoms, target_atoms, delta), {}


class HLGaussHead(NamedTuple):
    """HL-Gauss's atoms: logits over even bins, for values from `v_min` to `v_max`.

    Three of the bins lie beyond each end. A Gaussian that the support cut short would have its mean
    drawn inwards, and bootstrapping would multiply that error by the horizon.

    >>> print(distributional.HLGaussHead(0.0, 2.0, num_bins=2).mean(jnp.zeros((1, 2))))
    [1.]
    """

    v_min: float
    v_max: float
    num_bins: int

    def edges(self) -> jax.Array:
        """Of the bins."""
        within = max(self.num_bins - 2 * _MARGIN, 1)
        margin = (self.v_max - self.v_min) * (self.num_bins - within) / (2 * within)
        ends = self.v_min - margin, self.v_max + margin
        return jnp.linspace(*ends, self.num_bins + 1, dtype=jnp.float32)

    def check(self) -> None:
        """Raise a `ConfigError` if the range is empty."""
        if isinstance(width := self.v_max - self.v_min, float) and width <= 0:
            raise ConfigError(f"v_min={self.v_min} must be below v_max={self.v_max}.")

    def mean(self, atoms: jax.Array) -> jax.Array:
        """The value that the atoms stand for."""
        return histogram_mean(atoms, self.edges())

    def loss(
        self, atoms: jax.Array, target: jax.Array, target_atoms: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Each row's, against the scalar TD `target`."""
        loss = optax.softmax_cross_entropy(atoms, hl_gauss(target, self.edges()))
        return loss, {"clipped_targets": ((target < self.v_min) | (target > self.v_max)).mean()}


class SymlogHead(NamedTuple):
    """Logits over atoms that are evenly spaced after symlog, within ±`limit`, as in DreamerV3.

    >>> print(distributional.SymlogHead().mean(jnp.array([[0.0, 9.0, 0.0]])))
    [0.]
    """

    limit: float = 10.0

    def mean(self, logits: jax.Array) -> jax.Array:
        """The value that the logits stand for: symexp of the mean of the atoms."""
        atoms = jnp.broadcast_to(self._atoms(logits), logits.shape)
        mean = (jax.nn.softmax(logits) * atoms).sum(axis=-1)
        return jnp.sign(mean) * jnp.expm1(jnp.abs(mean))

    def loss(self, logits: jax.Array, target: jax.Array) -> jax.Array:
        """The cross-entropy to each `two_hot` target. Logits may have more axes in front."""
        wanted = two_hot(jnp.sign(target) * jnp.log1p(jnp.abs(target)), self._atoms(logits))
        return -(jnp.broadcast_to(wanted, logits.shape) * jax.nn.log_softmax(logits)).sum(axis=-1)

    def _atoms(self, logits: jax.Array) -> jax.Array:
        return jnp.linspace(-self.limit, self.limit, logits.shape[-1], dtype=jnp.float32)
