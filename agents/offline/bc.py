"""Behaviour cloning: the policy that makes a data set's actions most likely."""

from typing import TYPE_CHECKING, Any

import jax

from jaxrl import Clock, Spec
from jaxrl.agents.base import ActOutput, AgentState, GradientAgent, shared
from jaxrl.data import Dataset
from jaxrl.parts import actors, losses, networks
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Offline, Transitions

if TYPE_CHECKING:
    import distrax

__all__ = ["BC"]


class BC(GradientAgent):
    """Behaviour cloning, offline. It ignores rewards.

    >>> run = jaxrl.train(agents.BC(), pendulum, data=data, steps=1_000)
    """

    batch_size: int = shared("batch_size", 256)
    held_out: float = shared("held_out", 0.1)
    learning_rate_decay: float = 1.0

    needs_bounds = True
    extension_hooks = ("loss", "update")

    def source(self) -> Offline:
        return Offline.of(self, gamma=getattr(self, "gamma", 0.99))  # Cloning reads no discount.

    def actor(self, spec: Spec) -> actors.BoundedActor:
        return actors.BoundedActor(spec.action, self.make_torso(spec))

    def policy(self, params: Params, state: AgentState, obs: Obs) -> "distrax.Distribution":
        """The distribution over actions, for a batch of raw observations."""
        return self.actor(state.spec).apply(params, self.inputs(state, obs))

    def init(self, key: jax.Array, spec: Spec) -> AgentState:
        params = networks.init(self.actor(spec), key, spec)
        return AgentState.init(self, key, spec, params, obs_epsilon=1e-3)

    def observe_data(self, state: AgentState, data: Dataset) -> AgentState:
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs))

    def act(self, state: AgentState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        policy = self.policy(state.params, state, obs)
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def learn(
        self, state: AgentState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[AgentState, Metrics]:
        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        return minimize(optimizer, self.loss, state, batch, key=key)

    def loss(
        self, params: Params, state: AgentState, batch: Transitions
    ) -> tuple[jax.Array, Metrics]:
        policy = self.policy(params, state, batch.obs)
        loss = -policy.log_prob(batch.action).mean()
        error = losses.action_error(policy.mode(), batch.action)
        metrics = {"actor_loss": loss, "action_error": error}
        return self.with_extension_loss(loss, metrics, lambda: policy, batch.obs)
