"""Sampling from a causal language model, scoring its completions, and low-rank adapters (LoRA).

A model is a Flax module that maps `tokens`, shaped (batch, time), to the logits of the next ones.
Prompts are padded at their end with -1, and a completion follows its prompt at once. So a causal
model never sees padding, and needs no mask. Its `__call__` may also take:

- `decode`: if True, it keeps its keys and values in the collection "cache", as Flax's attention
  does, and gets one token a call.
- `positions`, shaped like `tokens`: where in the cache each belongs. A prompt then takes one call.
- `logits_to_keep`, shaped (batch, count): the only places whose logits are wanted.
"""

import contextlib
import inspect
import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError

__all__ = ["LanguageModel", "until_eos"]


def until_eos(completion: jax.Array, eos_token: ArrayLike) -> jax.Array:
    """Which tokens of a completion, or a batch of them, count: those up to and with the first EOS.

    >>> print(tokens.until_eos(jnp.array([4, 0, 7, 0]), eos_token=0))
    [ True  True False False]
    """
    ends = completion == jnp.asarray(eos_token)[..., None]
    return jnp.cumsum(ends, axis=-1) - ends == 0


class LanguageModel(NamedTuple):
    """A module with its weights, and maybe with `adapters` from `init_adapters`.

    >>> module, prompt = transformers.Transformer(13, 8), jnp.array([[3, 1, -1], [4, 1, 5]])
    >>> model = tokens.LanguageModel.of(module, None, key, vocab_size=13)
    >>> completion = model.generate(prompt, length=4, key=key)
    >>> model.log_probs(prompt, completion).shape
    (2, 4)
    """

    module: nn.Module
    params: Any
    adapters: Any = None

    @classmethod
    def of(cls, module: nn.Module, params: Any, key: jax.Array, vocab_size: int) -> "LanguageModel":
        """With `params`, which must fit the module, or with new ones if they are None."""

        def init() -> Any:
            options = cls(module, None)._options(token, False)
            return module.init_with_output(key, token, **options)

        token = jnp.zeros((1, 1), jnp.int32)
        name = type(module).__name__
        logits, variables = jax.eval_shape(init)
        if logits.shape != (1, 1, vocab_size):
            raise ConfigError(
                f"{name} maps one token to shape {logits.shape}, but for the env's vocabulary it "
                f"must give logits of shape (1, 1, {vocab_size})."
            )
        if params is None:
            return cls(module, init()[1]["params"])
        try:
            leaves.check_shapes(leaves.named(params), leaves.named(variables["params"]), "them")
        except leaves.ShapeMismatch as error:
            raise ConfigError(f"The pretrained params do not fit {name}: {error.fault}") from None
        return cls(module, params)

    def init_adapters(self, key: jax.Array, rank: int) -> dict[str, Any]:
        """A pair of matrices for each `Dense` and `DenseGeneral` layer. They start as no change."""
        sizes = {}

        def measure(layer: Any, name: str, x: jax.Array, y: jax.Array) -> jax.Array:
            outputs = math.prod(jax.tree.leaves(layer.features))
            sizes[name] = x.size * outputs // y.size, outputs
            return y

        with _after_each_layer(measure):
            jax.eval_shape(lambda: self._apply(jnp.zeros((1, 1), jnp.int32)))
        if not sizes:
            raise ConfigError(f"{type(self.module).__name__} has no Dense layer for adapters.")
        return {
            name: {
                "down": nn.initializers.lecun_normal()(each, (inputs, rank), jnp.float32),
                "up": jnp.zeros((rank, outputs), jnp.float32),
            }
            for (name, (inputs, outputs)), each in zip(
                sizes.items(), jax.random.split(key, len(sizes)), strict=True
            )
        }

    def log_probs(
        self, prompt: jax.Array, completion: jax.Array, temperature: ArrayLike = 1.0
    ) -> jax.Array:
        """Of each token of the completions."""
        tokens, places = _laid_out(prompt, completion.shape[1])
        tokens = tokens.at[jnp.arange(len(tokens))[:, None], places].set(completion)
        logits = self._logits_at(tokens[:, :-1], places - 1) / temperature
        chosen = jnp.take_along_axis(logits, completion[:, :, None], axis=2)[:, :, 0]
        return chosen - jax.nn.logsumexp(logits, axis=2)

    def generate(
        self,
        prompt: jax.Array,
        length: int,
        key: jax.Array | None = None,
        temperature: ArrayLike = 1.0,
        use_cache: bool = True,
    ) -> jax.Array:
        """`length` tokens after each prompt: greedy ones if `key` is None.

        A key gives the same tokens with the cache and without it, and with any padding.
        """

        def step(carry: Any, time: jax.Array) -> tuple[Any, None]:
            tokens, cache = carry
            place = start + time
            if cache is None:
                logits = self._logits_at(tokens[:, :-1], place[:, None])[:, 0]
            else:
                last = tokens[rows, place][:, None]
                logits, cache = self._apply(last, cache, positions=place[:, None])
                logits = logits[:, 0].astype(jnp.float32)
            count = place + 1 - places[:, 0]  # which is negative while a prompt is being read
            if keys is None:
                token = logits.argmax(axis=1)
            else:
                now = jax.vmap(jax.random.fold_in)(keys, count.clip(0))
                token = jax.vmap(jax.random.categorical)(now, logits / temperature)
            token = jnp.where(count < 0, tokens[rows, place + 1], token).astype(tokens.dtype)
            return (tokens.at[rows, place + 1].set(token), cache), None

        tokens, places = _laid_out(prompt, length)
        rows = jnp.arange(len(prompt))
        keys = None if key is None else jax.random.split(key, len(prompt))
        start = places[:, 0] - 1
        steps = length
        cache = None
        if use_cache and self._takes("decode"):
            shapes = jax.eval_shape(lambda: self._apply(tokens[:, :-1], {})[1])
            cache = jax.tree.map(jnp.zeros_like, shapes)
            if self._takes("positions"):
                cache = self._apply(prompt.clip(0), cache)[1]
            else:
                start = 0 * start
                steps = tokens.shape[1] - 1
        (tokens, _), _ = jax.lax.scan(step, (tokens, cache), jnp.arange(steps))
        return jnp.take_along_axis(tokens, places, axis=1)

    def _takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.module.__call__).parameters

    def _options(self, tokens: jax.Array, decode: bool, **more: Any) -> dict[str, Any]:
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        options = {"decode": decode, "train": False, "positions": positions} | more
        return {name: x for name, x in options.items() if self._takes(name)}

    def _logits_at(self, tokens: jax.Array, places: jax.Array) -> jax.Array:
        if self._takes("logits_to_keep"):
            return self._apply(tokens, logits_to_keep=places)[0].astype(jnp.float32)
        logits = self._apply(tokens)[0].astype(jnp.float32)
        return jnp.take_along_axis(logits, places[:, :, None], axis=1)

    def _apply(self, tokens: jax.Array, cache: Any = None, **options: Any) -> tuple[Any, Any]:
        """The logits and the new cache."""

        def adapt(_: Any, name: str, x: jax.Array, y: jax.Array) -> jax.Array:
            down, up = (self.adapters[name][part].astype(y.dtype) for part in ("down", "up"))
            return y + (x.reshape(-1, len(down)).astype(y.dtype) @ down @ up).reshape(y.shape)

        options = self._options(tokens, cache is not None, **options)
        variables = {"params": self.params, "cache": cache or {}}
        with contextlib.nullcontext() if self.adapters is None else _after_each_layer(adapt):
            logits, kept = self.module.apply(variables, tokens, mutable=["cache"], **options)
        return logits, kept.get("cache", {})


def _after_each_layer(change: Any) -> Any:
    """Within it, a dense layer's output is `change(layer, name, input, output)`."""

    def intercept(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        y = call(*args, **kwargs)
        layer = context.module
        if context.method_name == "__call__" and isinstance(layer, nn.Dense | nn.DenseGeneral):
            return change(layer, ".".join(layer.path), *args, *kwargs.values(), y)
        return y

    return nn.intercept_methods(intercept)


def _laid_out(prompt: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
    """Rows with room for a completion after each prompt, and the places of its tokens."""
    places = (prompt >= 0).sum(axis=1, keepdims=True) + jnp.arange(length)[None]
    return jnp.pad(prompt.clip(0), ((0, 0), (0, length))), places
