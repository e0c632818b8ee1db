"""Hierarchical Implicit Q-Learning (Park et al., 2023, arXiv:2307.11949)."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Discrete, Spec, field
from jaxrl.agents.base import ActorCriticState, ActOutput, GradientAgent, shared
from jaxrl.data import Dataset
from jaxrl.parts import actors, critics, losses, networks, targets
from jaxrl.parts.updates import Metrics, Obs, Params, apply_gradients, gradient
from jaxrl.sources import Goals, Transitions

__all__ = ["HIQL"]

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class Vector(networks.Network):
    """Maps observations, and a vector to go with each if there is one, to `size` numbers."""

    torso: nn.Module
    joint: nn.Module
    size: int

    @nn.compact
    def __call__(self, obs: Obs, given: jax.Array | None = None) -> jax.Array:
        obs = networks.unprivileged(obs)  # since it acts
        if given is None:
            features = networks.flat(networks.features_of(self.torso, obs))
        else:
            features = critics.joint_features(self.torso, self.joint, obs, given)
        return networks.dense(self.size, 0.1)(features)


class HIQL(GradientAgent):
    """Learns to reach any goal, from data with no rewards: by subgoals, and actions towards those.

    >>> maze = envs.make("PointMaze")
    >>> walks = jaxrl.data.collect("random", maze, steps=10_000)
    >>> run = jaxrl.train(agents.HIQL(subgoal_steps=5), maze, data=walks, steps=1_000)
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.005)
    expectile: float = field(default=0.7, min=0, max=1, help="Expectile that V fits.")
    inverse_temperature: float = shared("inverse_temperature", 3.0)
    max_weight: float = shared("max_weight", 100.0)
    subgoal_steps: int = field(default=25, static=True, min=1, help="How far a subgoal lies ahead.")
    embedding_size: int = field(default=10, static=True, min=1, help="Size of a subgoal.")
    actor_trains_encoder: bool = field(
        default=True, static=True, help="The low actor's gradient also shapes the subgoals."
    )
    current_share: float = field(default=0.2, min=0, max=1, help="Of V's goals: the state itself.")
    random_share: float = field(default=0.3, min=0, max=1, help="Of V's goals: any in the data.")

    batch_size: int = shared("batch_size", 256)
    held_out: float = shared("held_out", 0.1)
    layer_norm: bool = shared("layer_norm", True)
    activation: networks.Activation = "gelu"

    action_spaces = (Box, Discrete)
    needs_bounds = True
    learns_reward = True
    extension_hooks = ("loss", "update")
    weights = ("params", "target_params", "obs_normalizer")

    def source(self) -> Goals:
        return Goals.of(self)

    def models(self, spec: Spec) -> dict[str, networks.Network]:
        """The encoder and the high actor see the goal. The other two see its embedding."""
        torso = self.make_torso(spec, layer_norm=self.layer_norm)
        joint = networks.MLP(self.hidden_sizes, self.activation, self.layer_norm, self.dtype)
        return {
            "encoder": Vector(torso, joint, self.embedding_size),
            "critic": critics.Ensemble(Box(shape=(self.embedding_size,)), 2, torso, joint),
            "high_actor": Vector(self.make_torso(spec), joint, self.embedding_size),
            "actor": Vector(self.make_torso(spec), joint, action_size(spec)),
        }

    def init(self, key: jax.Array, spec: Spec) -> ActorCriticState:
        obs = networks.encode(spec.observation, spec.zeros())
        embedded = without_goal(obs), jnp.zeros((1, self.embedding_size), jnp.float32)
        params = {}
        for (name, model), each in zip(
            self.models(spec).items(), jax.random.split(key, 4), strict=True
        ):
            inputs = embedded if name in ("critic", "actor") else (obs,)
            params[name] = networks.check_variables(model.init(each, *inputs), spec)
        value = {name: params.pop(name) for name in ("encoder", "critic")}
        return ActorCriticState.init(self, key, spec, params | {"critic": value})

    def observe_data(self, state: ActorCriticState, data: Dataset) -> ActorCriticState:
        obs = data.obs | {DESIRED: data.obs[ACHIEVED]}
        return state.replace(obs_normalizer=state.obs_normalizer.update(obs))

    def embed(self, params: Params, state: ActorCriticState, obs: Obs) -> jax.Array:
        """Each raw observation's goal, as seen from there."""
        encoder = self.models(state.spec)["encoder"]
        return on_sphere(encoder.apply(params["encoder"], self.inputs(state, obs)))

    def values(self, params: Params, state: ActorCriticState, obs: Obs) -> jax.Array:
        """Both critics': minus the discounted steps to each raw observation's goal."""
        inputs = without_goal(self.inputs(state, obs)), self.embed(params, state, obs)
        return self.models(state.spec)["critic"].apply(params["critic"], *inputs)

    def outputs(self, params: Params, state: ActorCriticState, obs: Obs, to: jax.Array) -> Any:
        """The low actor's mean action, or its logits, on the way `to` embedded subgoals."""
        spec = state.spec
        found = self.models(spec)["actor"].apply(params, without_goal(self.inputs(state, obs)), to)
        if isinstance(spec.action, Box):
            return found.reshape(-1, *spec.action.shape)
        return actors.masked(found, spec.allowed(obs))

    def act(
        self, state: ActorCriticState, memory: Any, obs: Obs, key: jax.Array | None
    ) -> ActOutput:
        high_actor = self.models(state.spec)["high_actor"]
        subgoal: Any = high_actor.apply(state.params["high_actor"], self.inputs(state, obs))
        if key is not None:
            subgoal += jax.random.normal(key, subgoal.shape, subgoal.dtype)
        outputs = self.outputs(state.params["actor"], state, obs, on_sphere(subgoal))
        return greedy(state.spec, outputs), memory, ()

    def learn(
        self, state: ActorCriticState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[ActorCriticState, Metrics]:
        grads, metrics = gradient(self.loss, key)(state.params, state, batch)
        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        for part in state.params:
            state = apply_gradients(optimizer, state, grads[part], part)
        target = targets.follow(state.target_params, state.params["critic"], self.tau, clock)
        return state.replace(target_params=target), metrics

    def loss(
        self, params: Params, state: ActorCriticState, batch: Transitions
    ) -> tuple[jax.Array, Metrics]:
        def weighted(errors: jax.Array, *ends: Obs) -> jax.Array:
            old, new = (self.values(state.params["critic"], state, x).mean(axis=0) for x in ends)
            weight = losses.advantage_weight(new - old, self.inverse_temperature, self.max_weight)
            return (weight * errors).mean()

        near = {DESIRED: batch.extras["subgoal"][ACHIEVED]}
        subgoal = self.embed(params["critic"], state, batch.obs | near)
        fixed = jax.lax.stop_gradient(subgoal)
        high_actor = self.models(state.spec)["high_actor"]
        mean = high_actor.apply(params["high_actor"], self.inputs(state, batch.obs))
        errors = jnp.square(mean - fixed).sum(axis=1) / 2
        high_loss = weighted(errors, batch.obs, batch.extras["subgoal"])

        subgoal = subgoal if self.actor_trains_encoder else fixed
        outputs = self.outputs(params["actor"], state, batch.obs, subgoal)
        if isinstance(state.spec.action, Box):
            errors = networks.flat(jnp.square(outputs - batch.action)).sum(axis=1) / 2
        else:
            errors = -critics.chosen(jax.nn.log_softmax(outputs), batch.action)
        low_loss = weighted(errors, batch.obs | near, batch.next_obs | near)

        value_loss, metrics = self.value_loss(params["critic"], state, batch)
        metrics |= {"high_actor_loss": high_loss, "actor_loss": low_loss}
        metrics["action_error"] = losses.action_error(greedy(state.spec, outputs), batch.action)
        loss = value_loss + high_loss + low_loss
        return self.with_extension_loss(loss, metrics, lambda: outputs, batch.obs | near)

    def value_loss(
        self, params: Params, state: ActorCriticState, batch: Transitions
    ) -> tuple[jax.Array, Metrics]:
        """The target networks alone decide on which side of the expectile a sample lies."""
        goal = {DESIRED: batch.extras["value_goal"]}
        next_value = self.values(state.target_params, state, batch.next_obs | goal)
        target = batch.reward[None] + batch.discount[None] * next_value
        old = self.values(state.target_params, state, batch.obs | goal).mean(axis=0)
        weight = jnp.where(target.min(axis=0) >= old, self.expectile, 1 - self.expectile)
        value = self.values(params, state, batch.obs | goal)
        loss = losses.td_loss(value - target, 2 * weight)
        return loss, {"value_loss": loss, "value": value.mean()}


def without_goal(obs: Obs) -> Obs:
    return {name: x for name, x in obs.items() if name != DESIRED}


def on_sphere(x: jax.Array) -> jax.Array:
    """With a norm of the square root of its size."""
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=1, keepdims=True) + 1e-8)


def action_size(spec: Spec) -> int:
    return spec.action.n if isinstance(spec.action, Discrete) else critics.dummy_action(spec).size


def greedy(spec: Spec, outputs: jax.Array) -> jax.Array:
    is_box = isinstance(spec.action, Box)
    return outputs.clip(-1, 1) if is_box else actors.epsilon_greedy(outputs, 0, None)
