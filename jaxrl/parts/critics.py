"""Value networks, as Flax modules around a torso."""

import dataclasses
import inspect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._core import Discrete, Space, Spec, masks
from jaxrl.parts import actors, networks
from jaxrl.parts.networks import Network, features_of
from jaxrl.parts.updates import Params

__all__ = [
    "Ensemble",
    "QNetwork",
    "StateValue",
    "chosen",
    "dummy_action",
    "init",
    "joint_features",
    "pessimistic",
]

_DEFAULT_TORSOS = (
    networks.MLP,
    networks.CNN,
    networks.Simba,
    networks.InvertedResidual,
    networks.MOORE,
)
_VECTORS = 2  # axes of a batch of them


class StateValue(Network):
    """Maps a batch to the value of each state.

    >>> model = critics.StateValue(networks.MLP())
    >>> model.apply(model.init(key, obs), obs).shape
    (8,)
    """

    torso: nn.Module

    @nn.compact
    def __call__(self, obs: Any) -> jax.Array:
        features = networks.flat(features_of(self.torso, obs))
        return networks.dense(1, 0.1, name="value")(features)[:, 0]


class QNetwork(Network):
    """Maps a batch to a value for each discrete action, shaped (batch, action).

    With `dueling` (Wang et al., 2016), that is a state's value plus centred advantages. An action
    that the observation's "action_mask" forbids gets a very low value.

    With `atoms`, it is a distributional head shaped (batch, action, atom), and masks nothing.

    >>> model = critics.QNetwork(spec.action, networks.MLP(), dueling=True)
    >>> model.apply(model.init(key, obs), obs).shape
    (8, 2)
    """

    action_space: Any  # a `Discrete`
    torso: nn.Module
    dueling: bool = False
    atoms: int | None = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, obs: Any) -> jax.Array:
        features = features_of(self.torso, networks.unprivileged(obs))  # since it acts
        values = networks.per_action(features, self.action_space.n, 0.1, "values", self.atoms)
        if self.dueling:
            centred = values - values.mean(axis=1, keepdims=True)
            state = networks.per_action(networks.flat(features), 1, 0.1, "state_value", self.atoms)
            values = state + centred
        allowed = None if self.atoms else masks.of_inputs(self.action_space, obs)
        return actors.masked(values, allowed)


class Ensemble(Network):
    """`size` critics with weights of their own.

    For a `Box` it maps `(obs, action)` to values shaped (critic, batch). For `Discrete` actions it
    maps `obs` to values shaped (critic, batch, action). `atoms` adds a last axis of that size.

    A box action goes into the default torsos beside the observation, and into a torso of your own
    if that takes `(obs, action)`. Otherwise it goes into `joint`, beside that torso's features.

    >>> model = critics.Ensemble(jaxrl.Box(-1, 1, (3,)), 2, networks.MLP())
    >>> action = jnp.zeros((8, 3))
    >>> model.apply(model.init(key, obs, action), obs, action).shape
    (2, 8)
    """

    action_space: Space
    size: int
    torso: nn.Module
    joint: nn.Module = networks.MLP()
    atoms: int | None = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, obs: Any, action: jax.Array | None = None) -> jax.Array:
        def critic(ensemble: Ensemble, obs: Any, action: Any) -> jax.Array:
            space = ensemble.action_space
            torso = ensemble.torso
            atoms = ensemble.atoms
            if isinstance(space, Discrete):
                return networks.per_action(features_of(torso, obs), space.n, 0.1, "values", atoms)
            features = joint_features(torso, ensemble.joint, obs, action)
            return networks.per_action(features, 1, 0.1, "values", atoms)[:, 0]

        options: Any = {"variable_axes": {True: 0}, "split_rngs": {True: True}}  # every collection
        # Shared inputs make the first layers one matmul, whose result must then be transposed.
        # That pays for images, while vectors are cheaper to copy.
        inputs = (obs, action)
        axis = None
        if all(x.ndim <= _VECTORS for x in jax.tree.leaves(obs)):
            inputs = jax.tree.map(lambda x: jax.lax.broadcast(x, [self.size]), inputs)
            axis = 0
        return nn.vmap(critic, in_axes=axis, axis_size=self.size, **options)(self, *inputs)


def dummy_action(spec: Spec) -> jax.Array:
    """A batch of one action of zeros, for initialising a network that takes actions.

    >>> critics.dummy_action(jaxrl.Spec.of(pendulum)).shape
    (1, 1)
    """
    return jnp.zeros((1, *spec.action.shape), spec.action.dtype)


def init(model: nn.Module, key: jax.Array, spec: Spec) -> Params:
    """`networks.init`, for a model that takes observations and actions.

    >>> params = critics.init(critics.Ensemble(spec.action, 2, networks.MLP()), key, spec)
    """
    return networks.init(model, key, spec, dummy_action(spec))


def joint_features(torso: nn.Module, joint: nn.Module, obs: Any, action: jax.Array) -> jax.Array:
    """A row of features for each observation and box action, as `Ensemble` describes. It is for
    use within a module.

    >>> class Gain(networks.Network):
    ...     @nn.compact
    ...     def __call__(self, obs, action):
    ...         return critics.joint_features(networks.MLP(), networks.MLP(), obs, action)
    """
    if isinstance(torso, _DEFAULT_TORSOS):
        return networks.flat(features_of(torso, (obs, networks.flat(action))))
    if _takes_two(torso):
        return networks.flat(features_of(torso, obs, action))
    return networks.flat(features_of(joint, (features_of(torso, obs), action)))


def _takes_two(module: nn.Module) -> bool:
    parameters = [
        p for n, p in inspect.signature(module.__call__).parameters.items() if n != "train"
    ]
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters) == 2


def chosen(values: jax.Array, action: jax.Array) -> jax.Array:
    """Of `values` shaped (..., batch, action), those of a batch of discrete actions.

    >>> print(critics.chosen(jnp.array([[1.0, 2.0], [3.0, 4.0]]), jnp.array([1, 0])))
    [2. 3.]
    """
    # The gradient of indexing is a scatter, which costs more than this.
    is_chosen = jax.nn.one_hot(action, values.shape[-1], dtype=bool)
    return jnp.where(jnp.broadcast_to(is_chosen, values.shape), values, 0).sum(axis=-1)


def pessimistic(values: jax.Array, key: jax.Array, count: int = 2) -> jax.Array:
    """The minimum over `count` critics, drawn at random if there are more (Chen et al., 2021).

    >>> print(critics.pessimistic(jnp.array([[1.0, 4.0], [3.0, 2.0]]), key))
    [1. 2.]
    """
    if len(values) > count:
        values = values[jax.random.choice(key, len(values), (count,), replace=False)]
    return values.min(axis=0)
