"""Default torsos and layers, as Flax modules.

A torso maps a batch of observations to features, to which `actors` and `critics` add their
heads. Any Flax module that takes a batch can be the torso, with statistics and dropout or without.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._compile import platforms
from jaxrl._core import Box, Spec, images, is_space, masks
from jaxrl._core.spaces import unprivileged
from jaxrl._core.spec import encode
from jaxrl._utils.errors import ConfigError, unknown, warn
from jaxrl._xla_cpu.layers import convolve, convolve_batch_last, dense_dot, prefers_batch_last
from jaxrl.parts._layers.nnx import from_nnx
from jaxrl.parts._layers.renorm import BatchRenorm
from jaxrl.parts._layers.stateful import Network, Statistics, features_of

__all__ = [
    "CNN",
    "MLP",
    "MOORE",
    "Activation",
    "BatchRenorm",
    "InvertedResidual",
    "Network",
    "Simba",
    "Torso",
    "check",
    "check_variables",
    "dense",
    "encode",
    "features_of",
    "flat",
    "from_nnx",
    "init",
    "orthogonal",
    "torso",
    "unprivileged",
]

#: A name or a function, as in `PPO(activation="relu")` or `PPO(activation=jnp.sin)`.
Activation = str | Callable[[jax.Array], jax.Array]
#: "auto", "mlp", "cnn", "simba", "pointer", "moore" or a module: `PPO(network=networks.MLP())`.
Torso = str | nn.Module


def _mish(x: jax.Array) -> jax.Array:
    """x tanh(softplus(x)), from one exponential."""
    e = jnp.exp(jnp.minimum(x, 20))
    return x * (e * (e + 2) / (e * (e + 2) + 2))


_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    name: getattr(nn, name)
    for name in ("tanh", "relu", "elu", "gelu", "leaky_relu", "silu", "swish")
} | {"mish": _mish}
_TORSOS = ("auto", "mlp", "cnn", "simba", "pointer", "moore")
_DTYPES = ("float32", "bfloat16")


def orthogonal(scale: float = math.sqrt(2)) -> nn.initializers.Initializer:
    """An orthogonal initialiser that is safe under `vmap`.

    Batched QR can deadlock on CPU in jax 0.10.2, so there members take their turns. On an
    accelerator it is a loop over the members, so there they share one Gram-Schmidt process.

    >>> layer = nn.Dense(64, kernel_init=networks.orthogonal(1.0))
    """

    def init(key: jax.Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Any:
        @jax.custom_batching.sequential_vmap
        def draw(bits: jax.Array) -> jax.Array:  # Under two vmaps, a key would seem to be reused.
            key = jax.random.wrap_key_data(bits, impl=impl)
            return nn.initializers.orthogonal(scale)(key, shape, jnp.float32)

        def in_turn(key: jax.Array) -> Any:
            return draw(jax.random.key_data(key))

        def in_one_batch(key: jax.Array) -> jax.Array:
            rows, columns = math.prod(shape[:-1]), shape[-1]
            tall = jax.random.normal(key, (max(rows, columns), min(rows, columns)), jnp.float32)
            basis = _gram_schmidt(tall.T)
            return scale * (basis if rows < columns else basis.T).reshape(shape)

        impl = jax.random.key_impl(key)
        return platforms.choose(key, cpu=in_turn, accelerator=in_one_batch).astype(dtype)

    return init


def _gram_schmidt(vectors: jax.Array) -> jax.Array:
    """Orthonormal rows: the transposed Q of a QR factorisation whose R has a positive diagonal."""

    def add(i: jax.Array, basis: jax.Array) -> jax.Array:
        vector = vectors[i]
        for _ in range(2):  # The second pass removes what rounding left.
            overlap = jnp.matmul(basis, vector, precision="highest")
            vector -= jnp.matmul(overlap, basis, precision="highest")
        return basis.at[i].set(vector / jnp.linalg.norm(vector))

    # Flax traces an initialiser at each `apply`, where an export would unroll this loop.
    with jax.disable_jit(False):
        return jax.lax.fori_loop(0, len(vectors), add, jnp.zeros_like(vectors))


def dense(size: int, scale: float = math.sqrt(2), **options: Any) -> nn.Dense:
    """An orthogonally initialised layer, whose gradient is fast on CPU.

    >>> model = nn.Sequential([networks.dense(64), nn.tanh, networks.dense(1, scale=0.1)])
    """
    return nn.Dense(size, kernel_init=orthogonal(scale), dot_general=dense_dot, **options)


class _Items(NamedTuple):
    """Features for each action, shaped (batch, action, feature)."""

    features: jax.Array


def per_action(
    features: Any, count: int, scale: float, name: str | None = None, atoms: int | None = None
) -> jax.Array:
    """A head's logits or values, shaped (batch, action) or (batch, action, atom)."""
    shape = (-1, count, atoms) if atoms else (-1, count)
    each = atoms or 1
    if not isinstance(features, _Items):
        return dense(count * each, scale, name=name)(flat(features)).reshape(shape)
    rows = features.features.reshape(-1, features.features.shape[2])
    return dense(each, scale, name=name)(rows).reshape(shape)


def each_step(module: nn.Module, x: jax.Array) -> jax.Array:
    """A layer for batches, on the steps of sequences, in one matmul."""
    return module(x.reshape(-1, x.shape[2])).reshape(*x.shape[:2], -1)


def flat(batch: Any) -> jax.Array:
    """A row for each entry of the batch.

    >>> networks.flat(jnp.zeros((8, 2, 3))).shape
    (8, 6)
    """
    if isinstance(batch, _Items):
        return batch.features.mean(axis=1)
    return batch.reshape(len(batch), -1)


def init(model: nn.Module, key: jax.Array, spec: Spec, *more: Any) -> Any:
    """The variables of a model that takes a batch of `encode`d observations, and maybe `more`.

    >>> params = networks.init(critics.StateValue(networks.MLP()), key, spec)
    """
    variables = model.init(key, encode(spec.observation, spec.zeros()), *more)
    if not isinstance(model, Network) and (others := sorted(variables.keys() - {"params"})):
        raise ConfigError(
            f"{type(model).__name__} keeps {others[0]!r} beside its params, which nothing would "
            "update. Derive it from networks.Network, in place of nn.Module."
        )
    return check_variables(variables, spec)


def check_variables(variables: Any, spec: Spec) -> Any:
    """`variables`, ready for gradient steps. For a `Network` that `init` cannot call.

    >>> params = networks.check_variables(networks.MLP().init(key, obs), spec)
    """
    if others := {name: Statistics(x) for name, x in variables.items() if name != "params"}:
        variables = {**variables, **others}
    inputs = {x.shape[2] for x in jax.tree.leaves(variables) if jnp.ndim(x) == 4}
    for shape in (s.shape for s in _images(spec.observation) if len(s.shape) == 3):
        if images.channels_of(shape) == "first" and shape[2] in inputs and shape[0] not in inputs:
            warn(
                f"Images of shape {shape} have their channels first, but a convolution reads "
                f"{shape[2]} channels. Begin your network with jnp.moveaxis(obs, 1, -1)."
            )
    return variables


def _joined(obs: Any) -> jax.Array:
    return jnp.concatenate([flat(leaf) for leaf in jax.tree.leaves(obs)], axis=1)


class MLP(nn.Module):
    """Dense layers over the flattened observation. The entries of a dict are concatenated.

    `dtype` is that of the arithmetic. Weights, and the features that it returns, are float32.
    `batch_renorm` normalises the input and each layer's output, as in CrossQ. `rms_norm` puts
    RMSNorm before each activation, as in REPPO. `dropout` follows each activation.

    >>> model = networks.MLP(hidden_sizes=(32, 16), activation="relu")
    >>> model.apply(model.init(key, obs), obs).shape
    (8, 16)
    """

    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    layer_norm: bool = False
    dtype: str = "float32"
    batch_renorm: bool = dataclasses.field(default=False, kw_only=True)
    rms_norm: bool = dataclasses.field(default=False, kw_only=True)
    dropout: float = dataclasses.field(default=0.0, kw_only=True)

    @nn.compact
    def __call__(self, obs: Any, train: bool = False) -> jax.Array:
        x = BatchRenorm()(_joined(obs), train) if self.batch_renorm else _joined(obs)
        # With biases of zero, LayerNorm would hide an input's scale, and pass no gradient at zero.
        is_normed = self.layer_norm or self.rms_norm
        bias = nn.initializers.normal(0.1) if is_normed else nn.initializers.zeros
        for size in self.hidden_sizes:
            x = dense(size, bias_init=bias, dtype=self.dtype)(x)
            x = _activate(nn.RMSNorm()(x) if self.rms_norm else x, self.activation, self.layer_norm)
            x = BatchRenorm()(x, train) if self.batch_renorm else x
            x = nn.Dropout(self.dropout)(x, not train) if self.dropout else x
        return x.astype(jnp.float32)


class Simba(nn.Module):
    """SimBa (Lee et al., 2025): a linear layer, residual blocks that normalise first, a LayerNorm.

    Each of `hidden_sizes` is the width of a block, which is four times as wide within. The paper
    pairs it with `normalize_obs`.

    >>> model = networks.Simba(hidden_sizes=(32, 32))
    >>> model.apply(model.init(key, obs), obs).shape
    (8, 32)
    """

    hidden_sizes: tuple[int, ...] = (128,)
    activation: Activation = "relu"
    dtype: str = "float32"

    @nn.compact
    def __call__(self, obs: Any) -> jax.Array:
        x = _joined(obs)
        # With biases of zero, LayerNorm would hide an input's scale.
        for before, size in zip((None, *self.hidden_sizes), self.hidden_sizes, strict=False):
            if size != before:
                x = dense(size, 1.0, bias_init=nn.initializers.normal(0.1), dtype=self.dtype)(x)
            wide = dense(4 * size, dtype=self.dtype)(nn.LayerNorm()(x))
            x += dense(size, 1.0, dtype=self.dtype)(_activate(wide, self.activation, False))
        return nn.LayerNorm()(x).astype(jnp.float32)


class InvertedResidual(nn.Module):
    """FlashSAC's torso: BatchNorm, a linear layer, residual blocks with BatchNorm, an RMSNorm.

    Each of `hidden_sizes` is the width of a block, which is four times as wide within. No linear
    layer has a bias.

    >>> model = networks.InvertedResidual(hidden_sizes=(32, 32))
    >>> model.apply(model.init(key, obs), obs).shape
    (8, 32)
    """

    hidden_sizes: tuple[int, ...] = (128, 128)
    activation: Activation = "relu"
    dtype: str = "float32"

    @nn.compact
    def __call__(self, obs: Any, train: bool = False) -> jax.Array:
        def linear(x: jax.Array, size: int) -> jax.Array:
            return dense(size, 1.0, use_bias=False, dtype=self.dtype)(x)

        def normed(x: jax.Array) -> jax.Array:
            return nn.BatchNorm(not train, use_fast_variance=False)(x)

        activate = _function_of(self.activation)
        x = normed(_joined(obs))
        for before, size in zip((None, *self.hidden_sizes), self.hidden_sizes, strict=False):
            x = x if size == before else linear(x, size)
            wide = activate(normed(linear(x, 4 * size)))
            x += activate(normed(linear(wide, size)))
        return nn.RMSNorm()(x).astype(jnp.float32)


class Pointer(nn.Module):
    """For a choice among items, such as cities: one network for all of them, as in Deep Sets.

    An entry describes the items if it has a row for each action. It may have one more in front, as
    the one-hot of a choice has that may be -1. Each layer also sees the maximum over the items, and
    the other entries.
    """

    hidden_sizes: tuple[int, ...]
    activation: Activation
    dtype: str

    @nn.compact
    def __call__(self, obs: Any) -> _Items:
        size, count = masks.entry(obs).shape
        entries = jax.tree.leaves(obs)
        is_per_item = [x.shape[1:2] in ((count,), (count + 1,)) for x in entries]
        per_item = [x[:, -count:] for x in itertools.compress(entries, is_per_item)]
        others = [x for x, is_so in zip(entries, is_per_item, strict=True) if not is_so]
        x = _joined([each.reshape(size * count, -1) for each in per_item])
        for layer, width in enumerate(self.hidden_sizes):
            context = [x.reshape(size, count, -1).max(axis=1)] * (layer > 0) + others
            x = dense(width, dtype=self.dtype)(x)
            if context:
                x += jnp.repeat(
                    dense(width, 1.0, dtype=self.dtype)(_joined(context)), count, axis=0
                )
            x = _activate(x, self.activation, False)
        return _Items(x.reshape(size, count, -1).astype(jnp.float32))


class CNN(nn.Module):
    """Convolutions over each image (height, width, channels) in the observation, then an `MLP`.

    Images of 36 pixels a side or more get the three layers of Mnih et al. (2015). Smaller ones get
    one 3x3 layer of 16 channels, as in MinAtar, with stride 2 if a side is over 16.

    >>> model, images = networks.CNN(), jnp.zeros((8, 10, 10, 4))
    >>> model.apply(model.init(key, images), images).shape
    (8, 128)
    """

    hidden_sizes: tuple[int, ...] = (128,)
    activation: Activation = "relu"
    layer_norm: bool = False
    dtype: str = "float32"
    batch_renorm: bool = dataclasses.field(default=False, kw_only=True)  # of the `MLP`

    @nn.compact
    def __call__(self, obs: Any, train: bool = False) -> jax.Array:
        features = [self._convolve(x) if x.ndim == 4 else x for x in jax.tree.leaves(obs)]
        layers = self.hidden_sizes, self.activation, self.layer_norm, self.dtype
        return MLP(*layers, batch_renorm=self.batch_renorm)(features, train)

    @nn.nowrap
    def _convolve(self, x: jax.Array) -> jax.Array:
        short, long = sorted(x.shape[1:3])
        small = [(16, min(3, short), 2 if long > 16 else 1)]
        for channels, kernel, stride in (
            [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if short >= 36 else small
        ):
            conv = nn.Conv(
                channels,
                (kernel, kernel),
                stride,
                "VALID",
                dtype=self.dtype,
                kernel_init=orthogonal(),
                conv_general_dilated=convolve,
            )
            # A function of the user's may treat the last axis as the channels.
            is_plain = isinstance(self.activation, str) and self.dtype == x.dtype == "float32"
            if short < 36 and is_plain and prefers_batch_last(x):
                return self._with_batch_last(conv, x, stride)
            x = _activate(conv(x), self.activation, self.layer_norm)
        return x

    @nn.nowrap
    def _with_batch_last(self, conv: nn.Conv, x: jax.Array, stride: int) -> jax.Array:
        conv(x[:1])  # which makes the weights, or checks them
        x = convolve_batch_last(x, **conv.variables["params"], stride=stride)
        x = nn.LayerNorm(reduction_axes=1, feature_axes=1)(x) if self.layer_norm else x
        return _function_of(self.activation)(x).reshape(-1, x.shape[2]).T


class _AnyLayoutCNN(CNN):
    """Also for images whose channels come first, and for stacks of frames."""

    def __call__(self, obs: Any, train: bool = False) -> jax.Array:
        return super().__call__(jax.tree.map(images.channels_last, obs), train)


class _Expert(MLP):
    """Its last layer is linear."""

    @nn.compact
    def __call__(self, obs: Any, train: bool = False) -> jax.Array:
        *sizes, last = self.hidden_sizes
        torso = _AnyLayoutCNN(
            tuple(sizes), self.activation, self.layer_norm, self.dtype, name="torso"
        )
        return dense(last, 1.0, bias_init=nn.initializers.normal(0.1))(torso(obs))


class MOORE(nn.Module):
    """A mixture of orthogonal experts (Hendawy et al., 2024), for an observation with a "task".

    The experts' outputs are made orthonormal for each sample, and each task mixes them by weights
    of its own. Each task's features have their own place, so the next layer is a head for each.

    >>> model, seen = networks.MOORE((32, 16)), {"state": obs, "task": jnp.eye(3)[:1].repeat(8, 0)}
    >>> model.apply(model.init(key, seen), seen).shape
    (8, 51)
    """

    hidden_sizes: tuple[int, ...] = (64, 64)
    activation: Activation = "tanh"
    layer_norm: bool = False
    dtype: str = "float32"
    num_experts: int = dataclasses.field(default=4, kw_only=True)

    @nn.compact
    def __call__(self, obs: Any) -> jax.Array:
        entries, *more = obs if isinstance(obs, tuple) else (obs,)  # A critic's has an action.
        if not isinstance(entries, dict) or jnp.ndim(task := entries.get("task", 0)) != 2:
            raise ConfigError("MOORE needs an observation with a 'task', as from envs.multi_task.")
        if not 1 <= self.num_experts <= (width := (0, *self.hidden_sizes)[-1]):
            raise ConfigError(
                f"{self.num_experts} experts cannot be orthogonal in a last layer of {width}."
            )
        layers = self.hidden_sizes, self.activation, self.layer_norm, self.dtype
        options: Any = {"variable_axes": {True: 0}, "split_rngs": {True: True}}
        inputs = [x for name, x in entries.items() if name != "task"], more
        experts = nn.vmap(_Expert, in_axes=None, axis_size=self.num_experts, **options)
        outputs = experts(*layers, name="experts")(inputs)
        basis: list[jax.Array] = []
        for x in outputs:
            for earlier in basis:
                x -= (x * earlier).sum(axis=1, keepdims=True) * earlier
            basis.append(x * jax.lax.rsqrt(jnp.square(x).sum(axis=1, keepdims=True) + 1e-8))
        shape = task.shape[1], self.num_experts
        mix = task @ self.param("mix", nn.initializers.normal(1.0), shape, jnp.float32)
        mixed = (mix.T[:, :, None] * jnp.stack(basis)).sum(axis=0)
        features = jnp.tanh(mixed * (width / self.num_experts) ** 0.5)
        return flat(
            task[:, :, None] * jnp.pad(features, ((0, 0), (0, 1)), constant_values=1)[:, None]
        )


def _images(observation_space: Any) -> list[Box]:
    return list(filter(images.has_channels, jax.tree.leaves(observation_space, is_space)))


def torso(
    network: Torso,
    observation_space: Any,
    hidden_sizes: tuple[int, ...],
    activation: Activation,
    layer_norm: bool = False,
    dtype: str = "float32",
) -> nn.Module:
    """The torso that `network` names. "auto" is a `CNN` if there is an image, else an `MLP`.

    A `CNN` from here also takes images with their channels first, and stacks of frames.

    >>> type(networks.torso("auto", spec.observation, (64, 64), "tanh")).__name__
    'MLP'
    """
    found = _images(observation_space)
    turns = any(len(s.shape) == 4 or images.channels_of(s.shape) == "first" for s in found)
    if isinstance(network, nn.Module):
        if type(network) is CNN and turns:
            layers = network.hidden_sizes, network.activation, network.layer_norm, network.dtype
            return _AnyLayoutCNN(*layers, batch_renorm=network.batch_renorm)
        return network.clone(name=None)
    if network == "simba":
        return Simba(hidden_sizes, activation, dtype)
    if network == "moore":
        return MOORE(hidden_sizes, activation, layer_norm, dtype)
    if network == "pointer":
        if len(getattr(masks.entry(observation_space), "shape", ())) != 1:
            raise ConfigError("network='pointer' needs Discrete actions, with an action_mask.")
        return Pointer(hidden_sizes, activation, dtype)
    boxes = [s for s in jax.tree.leaves(observation_space, is_space) if isinstance(s, Box)]
    has_image = bool(found) or any(len(s.shape) == 3 for s in boxes)
    if network == "cnn" and not has_image:
        raise ConfigError(
            "network='cnn' needs an observation shaped (height, width, channels), but the env has "
            f"{observation_space!r}. Use 'mlp'."
        )
    for space in found if network == "auto" else ():
        is_minatar = space.dtype == bool and space.shape == (10, 10, 10)
        if images.channels_of(space.shape) is None and not is_minatar:
            warn(
                f"The shape {space.shape} is ambiguous, so its last axis is read as channels. "
                "If that is right, say network='cnn'. Otherwise move the channels there in the env."
            )
    kind = MLP if network == "mlp" or not has_image else _AnyLayoutCNN if turns else CNN
    return kind(hidden_sizes, activation, layer_norm, dtype)


def check(network: Any, activation: Any, dtype: Any = "float32") -> None:
    """Raise a `ConfigError` unless these are a `Torso`, an `Activation` and a dtype for it.

    >>> networks.check("mlp", "relu")
    """
    if not isinstance(dtype, str) or dtype not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    if isinstance(network, str):
        if network not in _TORSOS:
            raise unknown("network", network, _TORSOS)
    elif not isinstance(network, nn.Module):
        raise ConfigError(
            f"A network must be one of {_TORSOS} or a flax.linen module instance, but got "
            f"{type(network).__name__}. For an NNX module, use parts.networks.from_nnx."
        )
    elif dtype != "float32":
        raise ConfigError(
            f"dtype={dtype!r} is for the default torsos, and would do nothing to your own "
            f"{type(network).__name__}. Give that module's layers the dtype instead."
        )
    if not callable(activation) and activation not in tuple(_ACTIVATIONS):
        raise unknown("activation", activation, _ACTIVATIONS)


def _activate(x: jax.Array, activation: Activation, layer_norm: bool) -> jax.Array:
    return _function_of(activation)(nn.LayerNorm()(x) if layer_norm else x)


def _function_of(activation: Activation) -> Callable[[jax.Array], jax.Array]:
    return _ACTIVATIONS[activation] if isinstance(activation, str) else activation
