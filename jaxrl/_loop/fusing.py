"""Runs a `networks.MLP` and the dense layer that reads it as one fused kernel.

Both layers are still called, so their weights, checks and other readers are as ever. The head's
result is then replaced, and XLA drops whatever no longer has a reader.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._kernels import choice, mlp
from jaxrl._kernels.launch import Card
from jaxrl._xla_cpu.layers import dense_dot
from jaxrl.parts import networks

# An MLP with any other field off its default is left to XLA.
_UNDERSTOOD = "hidden_sizes", "activation", "layer_norm", "dtype", "parent", "name"


@contextlib.contextmanager
def fused_kernels() -> Iterator[None]:
    """Inside it, networks and optimisers are fused where the setting and the card allow."""
    with choice.fusing():
        if (card := choice.card()) is None:
            yield
            return
        with nn.intercept_methods(interceptor := _Interceptor(card)):
            yield
        if not interceptor.has_seen_a_head:
            choice.explain("the networks run on XLA, as none is a networks.MLP with a dense head")


class _Interceptor:
    def __init__(self, card: Card) -> None:
        self._card = card
        self.has_seen_a_head = False
        self._torsos: dict[int, tuple[networks.MLP, Any, Any]] = {}  # by the id of their features

    def __call__(self, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        outputs = method(*args, **kwargs)
        if context.method_name != "__call__" or not args or module.is_initializing():
            return outputs
        if type(module) is networks.MLP and module.hidden_sizes:
            self._torsos[id(outputs)] = module, module.variables["params"], args[0]
            weakref.finalize(outputs, self._torsos.pop, id(outputs), None)
        elif type(module) is nn.Dense and id(args[0]) in self._torsos:
            self.has_seen_a_head = True
            fused = self._fused(*self._torsos[id(args[0])], module)
            return outputs if fused is None else fused
        return outputs

    def _fused(self, torso: networks.MLP, params: Any, obs: Any, head: nn.Dense) -> Any:
        function = networks._function_of(torso.activation)
        activation = next((n for n, each in mlp.ACTIVATIONS.items() if each is function), None)
        if reason := _obstacle(torso, activation, head):
            return choice.explain(
                f"the MLP of hidden_sizes={torso.hidden_sizes} runs on XLA, as {reason}"
            )
        weights: list[Any] = []
        for i in range(len(torso.hidden_sizes)):
            weights += params[f"Dense_{i}"]["kernel"], params[f"Dense_{i}"]["bias"]
            if torso.layer_norm:
                weights += params[f"LayerNorm_{i}"]["scale"], params[f"LayerNorm_{i}"]["bias"]
        weights += head.variables["params"]["kernel"], head.variables["params"]["bias"]
        x = networks._joined(obs).astype(jnp.float32)
        if len(x) == 0 or any(getattr(each, "dtype", None) != jnp.float32 for each in weights):
            return None
        widths = x.shape[1], *torso.hidden_sizes, head.features
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        layout = mlp.Layout(widths, str(activation), bool(torso.layer_norm), precision)
        return mlp.apply(layout, self._card, x, weights)


def _obstacle(torso: networks.MLP, activation: str | None, head: nn.Dense) -> str | None:
    if activation is None:
        return f"its activation is none of {', '.join(mlp.ACTIVATIONS)}"
    for field in dataclasses.fields(torso):
        if field.name not in _UNDERSTOOD and getattr(torso, field.name) != field.default:
            return f"it has {field.name}"
    if any(jnp.dtype(each) != jnp.float32 for each in (torso.dtype, head.dtype or "float32")):
        return "its dtype is not float32"
    is_plain = head.dot_general in (None, dense_dot) and head.dot_general_cls is None
    if not (is_plain and head.use_bias and head.precision is None):
        return "its head has no bias, or a matmul of its own"
    return None
