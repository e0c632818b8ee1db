"""Attention layers, and a causal language model and a memory made of them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._utils.errors import ConfigError, whole
from jaxrl.parts import networks

__all__ = ["Block", "GTrXL", "Transformer", "attend"]

_HIDDEN = -1e30  # the logit of what may not be seen


def attend(query: jax.Array, key: jax.Array, value: jax.Array, heads: int, mask: Any) -> jax.Array:
    """Multi-head attention on arrays shaped (batch, item, width).

    `mask` is None, or shaped (batch, query, key) and True where one may see the other.

    >>> x = jnp.ones((8, 5, 16))
    >>> transformers.attend(x[:, :2], x, x, heads=4, mask=None).shape
    (8, 2, 16)
    """
    if query.shape[2] % heads:
        raise ConfigError(f"num_heads={heads} does not divide the width, {query.shape[2]}.")
    q, k, v = (x.reshape(*x.shape[:2], heads, -1) for x in (query, key, value))
    mixed = jax.nn.dot_product_attention(q, k, v, mask=None if mask is None else mask[:, None])
    return mixed.reshape(query.shape)


class Block(nn.Module):
    """Self-attention and an MLP, each after a LayerNorm and with a residual connection.

    Given `positions`, an item sees none after its own. With `decode`, keys and values are kept at
    those positions in the collection "cache", which is as long as the first call's input.

    >>> model, x = transformers.Block(num_heads=4), jnp.ones((8, 5, 16))
    >>> model.apply(model.init(key, x), x).shape
    (8, 5, 16)
    """

    num_heads: int = 4
    activation: networks.Activation = "gelu"
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: jax.Array, positions: Any = None, decode: bool = False) -> jax.Array:
        def layer(name: str, factor: int, x: jax.Array) -> jax.Array:
            return nn.Dense(factor * width, dtype=self.dtype, name=name)(x)

        def remembered(name: str, new: jax.Array) -> jax.Array:
            cache = self.variable("cache", name, jnp.zeros_like, new)
            cache.value = cache.value.at[jnp.arange(len(new))[:, None], positions].set(new)
            return cache.value

        width = x.shape[2]
        mask = None
        query, key, value = jnp.split(layer("qkv", 3, _norm("attention_norm", x)), 3, axis=2)
        if decode:
            key = remembered("key", key)
            value = remembered("value", value)
        if positions is not None:
            mask = jnp.arange(key.shape[1])[None, None] <= positions[:, :, None]
        x += layer("projection", 1, attend(query, key, value, self.num_heads, mask))
        wide = networks._activate(layer("up", 4, _norm("mlp_norm", x)), self.activation, False)
        return x + layer("down", 1, wide)


class Transformer(nn.Module):
    """A causal language model in GPT-2's form: maps tokens (batch, time) to next tokens' logits.

    It takes each of the optional arguments that `parts.tokens` describes.

    >>> model = transformers.Transformer(vocab_size=13, context_length=8)
    >>> ids = jnp.ones((2, 8), int)
    >>> model.apply(model.init(key, ids), ids).shape
    (2, 8, 13)
    """

    vocab_size: int
    context_length: int
    width: int = 64
    num_layers: int = 2
    num_heads: int = 4
    activation: networks.Activation = "gelu"
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self,
        tokens: jax.Array,
        positions: jax.Array | None = None,
        decode: bool = False,
        logits_to_keep: jax.Array | None = None,
    ) -> jax.Array:
        if positions is None:
            positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        embed = nn.Embed(self.vocab_size, self.width, name="tokens")
        x = embed(tokens) + nn.Embed(self.context_length, self.width, name="positions")(positions)
        for i in range(self.num_layers):
            block = Block(self.num_heads, self.activation, self.dtype, name=f"block_{i}")
            x = block(x, positions, decode)
        if logits_to_keep is not None:
            x = jnp.take_along_axis(x, logits_to_keep[:, :, None], axis=1)
        x, table = (each.astype(self.dtype) for each in (_norm("norm", x), embed.embedding))
        return jnp.einsum("btw,vw->btv", x, table, preferred_element_type=jnp.float32)


class GTrXL(nn.Module):
    """A gated Transformer-XL (Parisotto et al., 2020), called as the layers of `recurrent` are.

    Each layer attends to the present step, and to up to `context_length` earlier ones of the same
    episode. `memory` caches the layers' normalised inputs at those steps, and has `cache_size`
    numbers for each episode. Positions are relative: each head learns a bias for each distance.

    >>> layer = transformers.GTrXL(context_length=4)
    >>> inputs = jnp.zeros((2, layer.cache_size(16))), jnp.ones((5, 2, 8)), jnp.zeros((5, 2), bool)
    >>> outputs, memory = layer.apply(layer.init(key, *inputs), *inputs)
    """

    context_length: int = 64
    num_layers: int = 2
    num_heads: int = 4

    def cache_size(self, width: int) -> int:
        """For each cached step, a row for each layer and a 1, which a blank slot lacks."""
        for name in "context_length", "num_layers", "num_heads":
            whole(name, getattr(self, name))
        if width % self.num_heads:
            raise ConfigError(
                f"The transformer's num_heads={self.num_heads} does not divide memory_size="
                f"{width}. Try {width + -width % self.num_heads}."
            )
        return self.context_length * (self.num_layers * width + 1)

    @nn.compact
    def __call__(self, memory: jax.Array, x: jax.Array, start: jax.Array) -> tuple[Any, Any]:
        time = len(x)
        cache = memory.reshape(len(memory), self.context_length, -1)
        width = (cache.shape[2] - 1) // self.num_layers
        x = x.swapaxes(0, 1)
        if x.shape[2] != width:
            x = _linear(width, "inputs", x)
        # The cached steps are of episode 0, and blank slots of none.
        episode = jnp.cumsum(start.T, axis=1, dtype=jnp.float32)
        owner = jnp.concatenate([cache[:, :, -1] - 1, episode], axis=1)
        same = episode[:, :, None] == owner[:, None]
        rows = []
        for i, cached in enumerate(jnp.split(cache[:, :, :-1], self.num_layers, axis=2)):
            x, row = _GatedBlock(self.num_heads, name=f"block_{i}")(x, cached, same)
            rows.append(row)
        new = jnp.concatenate([*rows, jnp.ones_like(episode)[:, :, None]], axis=2)
        kept = jnp.concatenate([cache[:, time:], new[:, -self.context_length :]], axis=1)
        kept = jnp.where(same[:, -1, time:, None], kept, 0)
        return x.swapaxes(0, 1), kept.reshape(memory.shape)


class _GatedBlock(nn.Module):
    """Maps (batch, time, width) to the same, and to the rows that the cache is to keep."""

    num_heads: int

    @nn.compact
    def __call__(self, x: jax.Array, cached: jax.Array, same: jax.Array) -> tuple[Any, Any]:
        def projection(name: str) -> jax.Array:
            kernel = self.param(name, networks.orthogonal(1.0), (width, width), jnp.float32)
            return kernel.reshape(width, self.num_heads, -1)

        width = x.shape[2]
        normed = nn.standardize(x)  # The projections would absorb a LayerNorm's scale.
        seen = jnp.concatenate([cached, normed], axis=1)
        query = _linear(width, "query", normed).reshape(*x.shape[:2], self.num_heads, -1)
        # For a single step, `einsum` projects the query, and not each step that it sees.
        logits = jnp.einsum("bthd,whd,bsw->bhts", query, projection("key"), seen)
        bias = self.param("bias", lambda _: _alibi(self.num_heads, cached.shape[1]))
        logits = logits / query.shape[3] ** 0.5 + _banded(bias, x.shape[1])[None]
        weights = nn.softmax(jnp.where(same[:, None], logits, _HIDDEN))
        mixed = jnp.einsum("bhts,bsw,whd->bthd", weights, seen, projection("value"))
        x = _gate("attention", x, _linear(width, "projection", mixed.reshape(x.shape)))
        hidden = nn.gelu(_linear(width, "up", nn.standardize(x)))
        return _gate("mlp", x, _linear(width, "down", hidden)), normed


def _gate(name: str, x: jax.Array, output: jax.Array) -> jax.Array:
    """A GRU's update in place of a residual sum. It starts near the identity."""
    width = x.shape[2]
    given = jnp.split(_linear(3 * width, f"{name}_given", nn.relu(output)), 3, axis=2)
    held = jnp.split(_linear(2 * width, f"{name}_held", x), 2, axis=2)
    reset = nn.sigmoid(given[0] + held[0])
    update = nn.sigmoid(given[1] + held[1] - 2)
    return x + update * (jnp.tanh(given[2] + _linear(width, f"{name}_reset", reset * x)) - x)


def _alibi(heads: int, context: int) -> jax.Array:
    """Biases that fall with distance, at ALiBi's slopes (Press et al., 2022). Oldest first."""
    slopes = 2 ** (-8 * np.arange(1, heads + 1) / heads)
    return jnp.asarray(np.outer(slopes, np.arange(-context, 1)), jnp.float32)


def _banded(bias: jax.Array, time: int) -> jax.Array:
    """(head, query, key), where each query's row is `bias`, one key further on. No gather."""
    keys = bias.shape[1] - 1 + time
    row = jnp.pad(bias, ((0, 0), (0, time)), constant_values=_HIDDEN)
    return jnp.tile(row, (1, time))[:, : time * keys].reshape(-1, time, keys)


def _linear(size: int, name: str, x: jax.Array) -> jax.Array:
    return networks.each_step(networks.dense(size, 1.0, name=name), x)


def _norm(name: str, x: jax.Array) -> jax.Array:
    return nn.LayerNorm(epsilon=1e-5, name=name)(x)
