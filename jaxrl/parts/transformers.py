"""Attention layers, and a causal language model made of them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._utils.errors import ConfigError
from jaxrl.parts import networks

__all__ = ["Block", "Transformer", "attend"]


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


def _norm(name: str, x: jax.Array) -> jax.Array:
    return nn.LayerNorm(epsilon=1e-5, name=name)(x)
