"""ReBRAC (Tarasov et al., 2023, arXiv:2305.09836): TD3+BC with a penalty in the target too."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxrl import field
from jaxrl.agents.td3bc import TD3BC, TD3BCState
from jaxrl.parts import losses, networks
from jaxrl.parts.updates import Metrics, Obs, Params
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

    def penalized(self, next_q: jax.Array, next_action: jax.Array, batch: Transitions) -> jax.Array:
        distance = _squared_distance(next_action, batch.extras["next_action"])
        return next_q - self.critic_penalty * jnp.where(
            batch.extras["has_next_action"], distance, 0
        )

    def actor_loss(
        self, params: Params, state: TD3BCState, batch: Transitions
    ) -> tuple[jax.Array, Metrics]:
        obs = self.inputs(state, batch.obs)
        action = self.actor(state.spec).apply(params, obs)
        penalty = self.actor_penalty * _squared_distance(action, batch.action)
        loss = (penalty - self.actor_q(state, obs, action) / self.q_scale(state, obs)).mean()
        metrics = {"actor_loss": loss, "action_error": losses.action_error(action, batch.action)}
        return self.with_extension_loss(loss, metrics, lambda: action, batch.obs)

    def actor_q(self, state: TD3BCState, obs: Obs, action: jax.Array) -> jax.Array:
        """The minimum over the critics."""
        return self.critic(state.spec).apply(state.params["critic"], obs, action).min(axis=0)


def _squared_distance(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.square(networks.flat(first - second)).sum(axis=1)
