"""ReBRAC (Tarasov et al., 2023, arXiv:2305.09836): TD3+BC with a penalty in the target too."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl import field
from jaxrl.agents.offline.td3bc import TD3BC
from jaxrl.parts import losses, networks, replicas
from jaxrl.sources import Offline, Transitions

__all__ = ["ReBRAC"]


class ReBRAC(TD3BC):
    """ReBRAC, offline: the actor and the TD target both pay for leaving the data's actions.

    >>> run = jaxrl.train(agents.ReBRAC(), pendulum, data=data, steps=1_000)
    """

    actor_penalty: float = field(default=0.01, min=0, help="Beta 1: cloning, beside Q / mean|Q|.")
    critic_penalty: float = field(default=0.01, min=0, help="Beta 2: on the next action's error.")
    layer_norm: bool = True

    alpha: ClassVar[float] = 1.0  # type: ignore[misc]
    adaptive_alpha: ClassVar[bool] = False  # type: ignore[misc]

    def source(self) -> Offline:
        return Offline.of(self, with_extras=("next_action",))

    def critic_loss(self, params: Any, state: Any, batch: Transitions, key: jax.Array) -> Any:
        actor = self.actor(state.spec).apply
        critic = self.critic(state.spec).apply
        next_obs = self.inputs(state, batch.next_obs)
        next_action = self.noisy(actor(state.target_params["actor"], next_obs), key)
        next_q = critic(state.target_params["critic"], next_obs, next_action).min(axis=0)
        distance = _squared_distance(next_action, batch.extras["next_action"])
        next_q -= self.critic_penalty * jnp.where(batch.extras["has_next_action"], distance, 0)
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        q = critic(params, self.inputs(state, batch.obs), batch.action)
        loss = losses.td_loss(q - (reward + batch.discount * next_q)[None], batch.weight)
        return loss, {"critic_loss": loss, "q_value": q.mean()}

    def actor_loss(self, params: Any, state: Any, batch: Transitions) -> Any:
        def q_of(action: jax.Array) -> jax.Array:
            return self.critic(state.spec).apply(state.params["critic"], obs, action).min(axis=0)

        obs = self.inputs(state, batch.obs)
        actor = self.actor(state.spec).apply
        action = actor(params, obs)
        fixed = actor(state.params["actor"], obs)
        size = replicas.mean(jnp.abs(q_of(fixed)).mean()) + 1e-6
        distance = _squared_distance(action, batch.action)
        loss = (self.actor_penalty * distance - q_of(action) / size).mean()
        return self.with_extension_loss(
            loss,
            {"actor_loss": loss, "action_error": losses.action_error(action, batch.action)},
            lambda: action,
            batch.obs,
        )


def _squared_distance(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.square(networks.flat(first - second)).sum(axis=1)
