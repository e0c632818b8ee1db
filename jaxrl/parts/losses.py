"""Advantages, losses and diagnostics, as free functions of arrays."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl._compile import scans
from jaxrl._utils.errors import unknown

__all__ = [
    "BASELINES",
    "Surrogate",
    "action_error",
    "advantage_weight",
    "approx_kl",
    "clipped_surrogate",
    "cql_gap",
    "drift_surrogate",
    "dual_value_loss",
    "expectile_loss",
    "explained_variance",
    "gae",
    "group_advantage",
    "mirror_surrogate",
    "q_lambda",
    "step_advantage",
    "td_loss",
    "tied_groups",
    "value_loss",
]

#: A policy loss, from `(ratio, advantage, clip)` to a scalar: `PPO(surrogate=clipped_surrogate)`.
Surrogate = Callable[[jax.Array, jax.Array, ArrayLike], jax.Array]
#: What `group_advantage` takes, as in `GRPO(baseline="rloo")`.
BASELINES = ("grpo", "rloo", "remax", "dr_grpo")
_ROUNDING = 1e-6  # relative: eight times the spacing of float32


def gae(
    reward: jax.Array,
    value: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: ArrayLike,
    gae_lambda: ArrayLike,
) -> jax.Array:
    """Generalised advantage estimates (Schulman et al., 2016) for arrays shaped (time, ...).

    `next_value` is the value of the true next observation. It is bootstrapped from unless the
    episode terminated, and either flag cuts the trace:

        delta[t] = reward[t] + gamma * (1 - terminated[t]) * next_value[t] - value[t]
        A[t] = delta[t] + gamma * gae_lambda * (1 - done[t]) * A[t + 1]

    >>> ones, no = jnp.ones(2), jnp.zeros(2, bool)
    >>> print(losses.gae(ones, ones, ones, no, no, gamma=0.5, gae_lambda=1.0))
    [0.75 0.5 ]
    """
    chex.assert_equal_shape([reward, value, next_value, terminated, truncated])
    delta = reward + gamma * jnp.where(terminated, 0, next_value) - value
    decay = jnp.where(jnp.logical_or(terminated, truncated), 0, gamma * gae_lambda)

    def step(later: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        advantage = now[0] + now[1] * later
        return advantage, advantage

    return scans.recurrence(step, jnp.zeros_like(delta[0]), (delta, decay), reverse=True)[1]


def q_lambda(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: ArrayLike,
    trace_decay: ArrayLike,
) -> jax.Array:
    """Peng's Q(lambda) targets for arrays shaped (time, ...).

    `next_value` is the highest Q of the true next observation. Where an episode or the rollout
    ends, it stands in for G[t + 1], and after a termination both are 0:

        G[t] = reward[t] + gamma * ((1 - lambda) * next_value[t] + lambda * G[t + 1])

    >>> ones, no = jnp.ones(2), jnp.zeros(2, bool)
    >>> print(losses.q_lambda(ones, ones, no, no, gamma=0.5, trace_decay=1.0))
    [1.75 1.5 ]
    """
    value = jnp.roll(next_value, 1, axis=0)  # it cancels wherever it is not the step before's
    value = jnp.where(jnp.roll(terminated, 1, axis=0), 0, value)
    return value + gae(reward, value, next_value, terminated, truncated, gamma, trace_decay)


def tied_groups(returns: jax.Array, magnitude: jax.Array | None = None) -> jax.Array:
    """Which groups of `returns`, shaped (group, episode), differ only by float32 rounding.

    That grows with each return's `magnitude`: the sum of the sizes of its rewards, if it is known.

    >>> print(losses.tied_groups(jnp.array([[100.0, 100.00001], [0.0, 0.00001]])))
    [ True False]
    """
    magnitude = jnp.abs(returns) if magnitude is None else magnitude
    return jnp.ptp(returns, axis=1) <= _ROUNDING * magnitude.max(axis=1)


def group_advantage(
    returns: jax.Array, baseline: str = "grpo", magnitude: jax.Array | None = None
) -> jax.Array:
    """The advantage of each episode, from `returns` shaped (group, episode).

    "grpo" standardises within a group (Shao et al., 2024), and "dr_grpo" only subtracts the mean
    (Liu et al., 2025). "rloo" subtracts that of the others (Ahmadian et al., 2024), and "remax" the
    first, which was greedy (Li et al., 2023). `tied_groups` have no advantage.

    >>> print(losses.group_advantage(jnp.array([[1.0, 3.0]]), "rloo"))
    [[-2.  2.]]
    """
    chex.assert_rank(returns, 2)
    size = returns.shape[1]
    gain = jnp.where(tied_groups(returns, magnitude)[:, None], 0, returns - returns[:, :1])
    centred = gain - gain.mean(axis=1, keepdims=True)
    if baseline == "grpo":
        return centred / (gain.std(axis=1, keepdims=True) + 1e-8)
    if baseline == "dr_grpo":
        return centred
    if baseline == "rloo":
        return centred * size / (size - 1)
    if baseline == "remax":
        return gain
    raise unknown("baseline", baseline, BASELINES)


def step_advantage(
    returns: jax.Array, anchor: jax.Array, running: jax.Array, baseline: str = "dr_grpo"
) -> jax.Array:
    """GiGPO's (Feng et al., 2025): each step against those of its group with the same `anchor`.

    `returns`, which are returns-to-go, and `running` are shaped (group, step), and `anchor` (group,
    step, ...). `baseline` is "grpo", "dr_grpo" or "rloo", as for `group_advantage`.

    >>> returns, anchor = jnp.array([[1.0, 3.0, 9.0]]), jnp.array([[7, 7, 4]])
    >>> print(losses.step_advantage(returns, anchor, running=jnp.ones((1, 3), bool)))
    [[-1.  1.  0.]]
    """
    if baseline not in ("grpo", "dr_grpo", "rloo"):
        raise unknown("baseline", baseline, ("grpo", "dr_grpo", "rloo"))
    anchor = anchor.reshape(*returns.shape, -1)
    is_peer = (anchor[:, :, None] == anchor[:, None]).all(axis=3) & running[:, None]
    count = is_peer.sum(axis=2).clip(1)
    gaps = returns[:, :, None] - returns[:, None]
    gaps = jnp.where(is_peer & (jnp.abs(gaps) > _ROUNDING * jnp.abs(returns[:, None])), gaps, 0)
    centred = jnp.where(running, gaps.sum(axis=2) / count, 0)
    if baseline == "grpo":
        variance = jnp.where(is_peer, jnp.square(centred[:, None]), 0).sum(axis=2) / count
        return centred / (jnp.sqrt(variance) + 1e-6)
    return centred * count / (count - 1).clip(1) if baseline == "rloo" else centred


def td_loss(error: jax.Array, weight: jax.Array, huber_delta: ArrayLike | None = None) -> jax.Array:
    """The weighted mean of half the squared errors, which turn linear beyond `huber_delta`.

    `error` is shaped (batch,), or (critic, batch), and then the critics' losses are summed.

    >>> print(losses.td_loss(jnp.array([2.0, 0.0]), weight=jnp.ones(2)))
    1.0
    """
    chex.assert_equal_shape_suffix([error, weight], 1)
    each = (
        optax.l2_loss(error) if huber_delta is None else optax.huber_loss(error, delta=huber_delta)
    )
    return (each * jnp.broadcast_to(weight, each.shape)).sum() / len(weight)


def clipped_surrogate(ratio: jax.Array, advantage: jax.Array, clip: ArrayLike) -> jax.Array:
    """PPO's policy loss (Schulman et al., 2017): -mean(min(r A, clip(r, 1 ± clip) A)).

    >>> print(losses.clipped_surrogate(jnp.array([2.0]), jnp.array([1.0]), clip=0.25))
    -1.25
    """
    chex.assert_equal_shape([ratio, advantage])
    clipped = jnp.clip(ratio, 1 - clip, 1 + clip)
    return -jnp.minimum(ratio * advantage, clipped * advantage).mean()


def drift_surrogate(
    ratio: jax.Array, advantage: jax.Array, alpha: ArrayLike = 2.0, beta: ArrayLike = 0.6
) -> jax.Array:
    """DPO's policy loss (Lu et al., 2022): -mean(r A - drift), where the drift is

    relu((r - 1) A - alpha tanh((r - 1) A / alpha))  if A >= 0
    relu(A log r - beta tanh(A log r / beta))        if A < 0

    >>> print(losses.drift_surrogate(ratio=jnp.ones(2), advantage=jnp.array([3.0, -1.0])))
    -1.0
    """
    chex.assert_equal_shape([ratio, advantage])
    gain = advantage * jnp.where(advantage >= 0, ratio - 1, _log(ratio))
    width = jnp.where(advantage >= 0, alpha, beta)
    return -(ratio * advantage - jax.nn.relu(gain - width * jnp.tanh(gain / width))).mean()


def mirror_surrogate(ratio: jax.Array, advantage: jax.Array, step_size: ArrayLike) -> jax.Array:
    """MDPO's policy loss (Tomar et al., 2022): -mean(r A) + KL(new || old) / step_size.

    The divergence is mean(r log r - r + 1), which is unbiased for the old policy's samples.

    >>> print(losses.mirror_surrogate(jnp.ones(1), advantage=jnp.ones(1), step_size=0.2))
    -1.0
    """
    chex.assert_equal_shape([ratio, advantage])
    return ((ratio * _log(ratio) - ratio + 1) / step_size - ratio * advantage).mean()


def _log(ratio: jax.Array) -> jax.Array:
    return jnp.log(jnp.maximum(ratio, 1e-12))  # a ratio can round to 0


def value_loss(value: jax.Array, target: jax.Array) -> jax.Array:
    """Half the mean squared error. No gradient flows into `target`.

    >>> print(losses.value_loss(jnp.array([1.0]), target=jnp.array([3.0])))
    2.0
    """
    chex.assert_equal_shape([value, target])
    return 0.5 * jnp.square(value - jax.lax.stop_gradient(target)).mean()


def expectile_loss(error: jax.Array, expectile: ArrayLike) -> jax.Array:
    """mean(|expectile - 1(error < 0)| error^2), where `error` is the target minus the estimate.

    >>> print(losses.expectile_loss(jnp.array([-2.0]), expectile=0.75))
    1.0
    """
    return (jnp.where(error < 0, 1 - expectile, expectile) * jnp.square(error)).mean()


def dual_value_loss(error: jax.Array, weight: ArrayLike, divergence: str = "chi2") -> jax.Array:
    """f-DVL's mean(weight g(error) - (1 - weight) error), where `error` is Q minus V.

    g is the divergence's convex conjugate, over density ratios of 0 or more. For "chi2" that is
    u + u^2 / 4 down to u = -2, and -1 below. For "total_variation" it is max(u, 0).

    >>> print(losses.dual_value_loss(jnp.array([2.0]), weight=0.75))
    1.75
    """
    if divergence not in ("chi2", "total_variation"):
        raise unknown("divergence", divergence, ("chi2", "total_variation"))
    ratio = jax.nn.relu(1 + error / 2)  # the density ratio at which the chi-square's is attained
    conjugate = jnp.square(ratio) - 1 if divergence == "chi2" else jax.nn.relu(error)
    return (weight * conjugate - (1 - weight) * error).mean()


def advantage_weight(
    advantage: jax.Array, inverse_temperature: ArrayLike, cap: ArrayLike = 100.0
) -> jax.Array:
    """min(exp(inverse_temperature x advantage), cap), with no gradient.

    >>> print(losses.advantage_weight(jnp.array([0.0, 9.0]), inverse_temperature=3))
    [  1. 100.]
    """
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(inverse_temperature * advantage), cap))


def cql_gap(
    values: jax.Array, data_value: jax.Array, min_gap: ArrayLike | None = None
) -> jax.Array:
    """CQL's penalty: the mean of logsumexp(values) over the last axis, minus `data_value`.

    Sampled continuous actions each give their Q minus their log density. `min_gap` clips each
    state's penalty from below.

    >>> print(losses.cql_gap(jnp.array([[1.0, 2.0, 3.0]]), jnp.array([1.0])))
    2.4076...
    """
    soft_maximum = jax.nn.logsumexp(values, axis=-1)
    chex.assert_equal_shape([soft_maximum, data_value])
    return jnp.clip(soft_maximum - data_value, min_gap).mean()


def action_error(action: jax.Array, target: jax.Array) -> jax.Array:
    """The mean squared difference of box actions, or the fraction of discrete ones that differ.

    >>> print(losses.action_error(jnp.array([0, 1]), jnp.array([0, 0])))
    0.5
    """
    chex.assert_equal_shape([action, target])
    is_box = jnp.issubdtype(action.dtype, jnp.floating)
    return (jnp.square(action - target) if is_box else action != target).mean(dtype=jnp.float32)


def approx_kl(log_ratio: jax.Array) -> jax.Array:
    """KL(old || new) from the old policy's samples: mean(r - 1 - log r), with r = new / old.

    >>> print(losses.approx_kl(jnp.zeros(8)))
    0.0
    """
    return (jnp.expm1(log_ratio) - log_ratio).mean()


def explained_variance(value: jax.Array, target: jax.Array) -> jax.Array:
    """1 - Var(target - value) / Var(target): 1 for a perfect critic, 0 for constant targets.

    >>> print(losses.explained_variance(jnp.array([0.0, 1.0]), jnp.array([0.0, 2.0])))
    0.75
    """
    chex.assert_equal_shape([value, target])
    varies = target.var() > 1e-12
    return jnp.where(varies, 1 - (target - value).var() / jnp.where(varies, target.var(), 1), 0)
