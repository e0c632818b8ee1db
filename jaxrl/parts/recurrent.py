"""Memory: layers that run over sequences, and forget where an episode starts.

A layer maps `(memory, x, start)` to `(outputs, memory after the last step)`. `memory` is shaped
(batch, size) and is zero when blank, `x` is (time, batch, features), and `start` (time, batch).
"""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Space, masks
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.parts import batches
from jaxrl.parts.actors import PolicyHead, masked
from jaxrl.parts.critics import QNetwork
from jaxrl.parts.networks import (
    MLP,
    Network,
    dense,
    each_step,
    features_of,
    flat,
    orthogonal,
    unprivileged,
)
from jaxrl.parts.transformers import GTrXL

if TYPE_CHECKING:
    import distrax

__all__ = [
    "GRU",
    "S5",
    "Memory",
    "MinGRU",
    "RecurrentActorCritic",
    "RecurrentQNetwork",
    "layer",
    "linear_scan",
    "state_size",
]

#: "gru", "mingru", "s5", "transformer" or a Flax module, as in `RecurrentPPO(memory="s5")`.
Memory = str | nn.Module


class GRU(nn.Module):
    """A gated recurrent unit (Cho et al., 2014). All steps' inputs go through one matmul.

    >>> inputs = jnp.zeros((2, 16)), jnp.ones((5, 2, 8)), jnp.zeros((5, 2), bool)
    >>> outputs, memory = recurrent.GRU().apply(recurrent.GRU().init(key, *inputs), *inputs)
    """

    @nn.compact
    def __call__(self, memory: jax.Array, x: jax.Array, start: jax.Array) -> tuple[Any, Any]:
        size = memory.shape[1]
        inputs = each_step(dense(3 * size, 1.0, name="inputs"), x)
        kernel = self.param("kernel", orthogonal(1.0), (size, 3 * size), jnp.float32)

        def step(memory: jax.Array, now: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
            memory = jnp.where(now[1][:, None], 0, memory)
            given = jnp.split(now[0], 3, axis=1)
            held = jnp.split(memory @ kernel, 3, axis=1)
            reset = nn.sigmoid(given[0] + held[0])
            keep = nn.sigmoid(given[1] + held[1])
            memory = keep * memory + (1 - keep) * jnp.tanh(given[2] + reset * held[2])
            return memory, memory

        memory, outputs = jax.lax.scan(step, memory, (inputs, start))
        return outputs, memory


class MinGRU(nn.Module):
    """Minimal GRUs (Feng et al., 2024) with highway outputs, as in PufferLib.

    The gates see only the input, so a sequence takes one matmul and a parallel scan:

        u, f, p = W x;   h <- lerp(h, g(u), sigmoid(f - b));   y = lerp(x, h, sigmoid(p))

    where g(u) is u + 1/2 if u >= 0, else sigmoid(u). The constants b run from 0 to 4, so that units
    start by remembering for 2 to 55 steps. `num_layers` of them share out the memory. An input of
    another width goes through a linear layer first.

    >>> inputs = jnp.zeros((2, 16)), jnp.ones((5, 2, 8)), jnp.zeros((5, 2), bool)
    >>> layer = recurrent.MinGRU(num_layers=2)
    >>> outputs, memory = layer.apply(layer.init(key, *inputs), *inputs)
    """

    num_layers: int = 1

    @nn.compact
    def __call__(self, memory: jax.Array, x: jax.Array, start: jax.Array) -> tuple[Any, Any]:
        if self.num_layers < 1 or memory.shape[1] % self.num_layers:
            raise ConfigError(
                f"MinGRU's num_layers={self.num_layers} must be a positive divisor of "
                f"memory_size={memory.shape[1]}."
            )
        size = memory.shape[1] // self.num_layers
        if x.shape[2] != size:
            x = each_step(dense(size, 1.0, name="inputs"), x)
        after = []
        for first in jnp.split(memory, self.num_layers, axis=1):
            u, f, p = jnp.split(each_step(dense(3 * size, 1.0, use_bias=False), x), 3, axis=2)
            candidate = jnp.where(u >= 0, u + 0.5, nn.sigmoid(u))
            update = nn.sigmoid(f - jnp.linspace(0, 4, size, dtype=f.dtype)[None, None])
            states = linear_scan(first, 1 - update, update * candidate, start)
            x += nn.sigmoid(p) * (states - x)
            after.append(states[-1])
        return x, jnp.concatenate(after, axis=1)


class S5(nn.Module):
    """A diagonal state-space layer (Smith et al., 2023), resettable as in Lu et al. (2023).

    It is a residual block: LayerNorm, the linear system, GELU and a gate. Its memory holds the real
    and the imaginary parts of half as many complex states.

    >>> inputs = jnp.zeros((2, 16)), jnp.ones((5, 2, 8)), jnp.zeros((5, 2), bool)
    >>> outputs, memory = recurrent.S5().apply(recurrent.S5().init(key, *inputs), *inputs)
    """

    @nn.compact
    def __call__(self, memory: jax.Array, x: jax.Array, start: jax.Array) -> tuple[Any, Any]:
        size = memory.shape[1]
        width = x.shape[2]
        if size % 2:
            raise ConfigError(f"memory_size={size} must be even for S5. Try {size + 1}.")

        def param(name: str, first: np.ndarray) -> jax.Array:
            return self.param(name, lambda _: jnp.asarray(first, jnp.float32))

        rate = jnp.exp(param("log_rate", np.full(size // 2, math.log(0.5))))
        pole = jax.lax.complex(-rate, param("frequency", _hippo_frequencies(size)))
        bounds = math.log(1e-3), math.log(1e-1)
        log_step = self.param("log_step", jax.random.uniform, (size // 2,), jnp.float32, *bounds)
        decay = jnp.exp(pole * jnp.exp(log_step))  # a zero-order hold

        normed = nn.LayerNorm()(x)
        drive = _complex(each_step(dense(size, 1.0, use_bias=False, name="inputs"), normed))
        drive *= ((decay - 1) / pole)[None, None]
        states = linear_scan(_complex(memory), decay, drive, start)
        states = jnp.concatenate([states.real, states.imag], axis=-1)
        y = each_step(dense(width, 2.0, name="outputs"), states)
        y = nn.gelu(y + param("skip", np.ones(width))[None, None] * normed)
        return x + y * nn.sigmoid(each_step(dense(width, 1.0, name="gate"), y)), states[-1]


def linear_scan(
    first: jax.Array, decay: jax.Array, drive: jax.Array, start: jax.Array
) -> jax.Array:
    """Every h[t] = decay * (0 if start[t] else h[t - 1]) + drive[t], by a parallel scan.

    `first` is h[-1]. `decay` is one vector, or shaped as `drive`. A start is a decay of zero, which
    the operator carries along in its product.

    >>> first, start = jnp.zeros((1, 1)), jnp.array([[False], [False], [True]])
    >>> print(recurrent.linear_scan(first, jnp.array([0.5]), jnp.ones((3, 1, 1)), start).ravel())
    [1.  1.5 1. ]
    """

    def join(early: tuple[Any, Any], late: tuple[Any, Any]) -> tuple[Any, Any]:
        return late[0] * early[0], late[0] * early[1] + late[1]

    decay = jnp.where(start[:, :, None], 0, jnp.broadcast_to(decay, drive.shape))
    drive = jnp.concatenate([(decay[0] * first + drive[0])[None], drive[1:]])
    return jax.lax.associative_scan(join, (decay, drive))[1]


def layer(memory: Memory, context_length: int = 64) -> nn.Module:
    """The layer that `memory` names. "transformer" is a `GTrXL` with this `context_length`.

    >>> type(recurrent.layer("s5")).__name__
    'S5'
    """
    if isinstance(memory, nn.Module):
        return memory.clone(name=None)
    kinds: dict[str, Any] = {
        "gru": GRU,
        "mingru": MinGRU,
        "s5": S5,
        "transformer": lambda: GTrXL(context_length),
    }
    if not isinstance(memory, str) or memory not in kinds:
        raise unknown("memory", memory, kinds)
    return kinds[memory]()  # type: ignore[no-any-return]


def state_size(layer: nn.Module, width: int) -> int:
    """How many numbers a layer of this width keeps for each episode.

    >>> recurrent.state_size(recurrent.layer("transformer", context_length=10), 32)
    650
    """
    return layer.cache_size(width) if isinstance(layer, GTrXL) else width


class RecurrentActorCritic(Network):
    """Maps `(memory, obs, start)` to `(distribution, value, memory)`.

    `obs` and `start` are shaped (time, batch, ...), and the first two results have a row for each
    of their steps. Each of `torsos` has one of `layers`, and a slice of `memory`, which is shaped
    (batch, torso, size). The first serves the actor, and the last the critic.

    >>> model = recurrent.RecurrentActorCritic(spec.action, (networks.MLP(),), (recurrent.GRU(),))
    >>> inputs = jnp.zeros((8, 1, 16)), obs[None], jnp.ones((1, 8), bool)
    >>> policy, value, memory = model.apply(model.init(key, *inputs), *inputs)
    """

    action_space: Space
    torsos: tuple[nn.Module, ...]
    layers: tuple[nn.Module, ...]
    squash: bool = dataclasses.field(default=False, kw_only=True)

    @nn.compact
    def __call__(
        self, memory: jax.Array, obs: Any, start: jax.Array
    ) -> tuple["distrax.Distribution", jax.Array, jax.Array]:
        obs = batches.flatten(obs)
        features = []
        memories = []
        for i, (torso, remember) in enumerate(zip(self.torsos, self.layers, strict=True)):
            x = flat(features_of(torso, obs if i else unprivileged(obs))).reshape(*start.shape, -1)
            outputs, after = features_of(remember, memory[:, i], x, start)
            features.append(batches.flatten(outputs))
            memories.append(after)
        mask = masks.of_inputs(self.action_space, obs)
        policy = PolicyHead(self.action_space, squash=self.squash, name="policy")(features[0], mask)
        return policy, dense(1, 1.0, name="value")(features[-1])[:, 0], jnp.stack(memories, axis=1)


class RecurrentQNetwork(Network):
    """Maps `(memory, obs)` to `(values, memory)`, for consecutive steps of a batch of episodes.

    `obs` is shaped (time, batch, ...), and the values (time, batch, action). They are masked, and
    maybe dueling, as those of `critics.QNetwork` are. A hidden layer between `layer` and the values
    also sees the torso's features.

    >>> model = recurrent.RecurrentQNetwork(spec.action, networks.MLP(), recurrent.GRU())
    >>> inputs = jnp.zeros((8, 16)), obs[None]
    >>> values, memory = model.apply(model.init(key, *inputs), *inputs)
    """

    action_space: Any  # a `Discrete`
    torso: nn.Module
    layer: nn.Module
    dueling: bool = False

    @nn.compact
    def __call__(self, memory: jax.Array, obs: Any) -> tuple[jax.Array, jax.Array]:
        shape = jax.tree.leaves(obs)[0].shape[:2]
        obs = batches.flatten(obs)
        x = flat(features_of(self.torso, unprivileged(obs))).reshape(*shape, -1)
        outputs, memory = features_of(self.layer, memory, x, jnp.zeros(shape, bool))
        # A linear head would reach large values by saturating the memory, which stops its learning.
        hidden = MLP((outputs.shape[-1],), "relu", layer_norm=True)
        head = QNetwork(self.action_space, hidden, self.dueling, name="head")
        values = head(batches.flatten(jnp.concatenate([outputs, x], axis=-1)))
        values = masked(values, masks.of_inputs(self.action_space, obs))
        return values.reshape(*shape, -1), memory


def _complex(parts: jax.Array) -> jax.Array:
    return jax.lax.complex(*jnp.split(parts, 2, axis=-1))


def _hippo_frequencies(size: int) -> np.ndarray:
    """Of the HiPPO-N matrix's eigenvalues, which are -1/2 ± i w, each positive w."""
    root = np.sqrt(2 * np.arange(size) + 1)
    lower = np.tril(np.outer(root, root), -1) / 2
    return np.linalg.eigvalsh(1j * (lower - lower.T))[size // 2 :]
