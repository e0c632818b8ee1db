"""Multi-Agent PPO (Yu et al., 2022, arXiv:2103.01955): PPO with a central critic."""

from typing import TYPE_CHECKING, Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl import Spec
from jaxrl.agents.base import ActOutput
from jaxrl.agents.ppo import PPO, PPOState, Sample
from jaxrl.parts import actors, networks
from jaxrl.parts.updates import Obs, Params
from jaxrl.sources import Rollout

if TYPE_CHECKING:
    import distrax

__all__ = ["MAPPO"]


class CentralActorCritic(networks.Network):
    """Takes observations shaped (batch, agent, ...), of which the actor sees only the first."""

    actor: actors.Actor
    critic: nn.Module

    @nn.compact
    def __call__(self, joint_obs: Obs) -> tuple["distrax.Distribution", jax.Array]:
        def concatenate(x: jax.Array) -> jax.Array:  # as more features, or more channels
            return x if x.ndim == 2 else jnp.concatenate(jnp.unstack(x, axis=1), axis=-1)

        features = networks.features_of(self.critic, jax.tree.map(concatenate, joint_obs))
        value = networks.dense(1, 1.0, name="value")(networks.flat(features))[:, 0]
        return self.actor(jax.tree.map(lambda x: x[:, 0], joint_obs)), value


class MAPPO(PPO):
    """PPO for several agents, whose critic sees all their observations. They share one actor.

    >>> agent, steps = agents.preset("mappo", "jaxmarl/MPE_simple_spread_v3")
    """

    share_network: ClassVar[bool] = False  # type: ignore[misc]

    def model(self, spec: Spec) -> CentralActorCritic:  # type: ignore[override]
        actor = actors.Actor(spec.action, self.make_torso(spec), squash=self.squash)
        return CentralActorCritic(actor, self.make_torso(spec, self.critic_network))

    def init_params(self, key: jax.Array, spec: Spec) -> Params:
        joint_obs = networks.encode(spec.observation, alone(spec, spec.zeros()))
        return networks.check_variables(self.model(spec).init(key, joint_obs), spec)

    def act(self, state: PPOState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        return super().act(state, memory, alone(state.spec, obs), key)

    def samples(self, state: PPOState, rollout: Rollout) -> tuple[Sample, jax.Array]:
        def joint(x: jax.Array) -> jax.Array:  # each agent's own first, the rest in turn
            count = state.spec.num_agents
            order = (jnp.arange(count)[:, None] + jnp.arange(count)[None]) % count
            by_env = x.reshape(len(x), -1, count, *x.shape[2:])
            return by_env[:, :, order].reshape(*x.shape[:2], count, *x.shape[2:])

        obs, next_obs = jax.tree.map(joint, (rollout.obs, rollout.next_obs))
        return super().samples(state, rollout.replace(obs=obs, next_obs=next_obs))


def alone(spec: Spec, obs: Obs) -> Obs:
    """With copies in place of the other agents' observations, on which no action depends."""
    return jax.tree.map(lambda x: jnp.repeat(x[:, None], spec.num_agents, axis=1), obs)
