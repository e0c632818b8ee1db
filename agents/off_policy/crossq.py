"""CrossQ (Bhatt et al., 2024, arXiv:1902.05605): SAC with no target network."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl import Box, Clock, ConfigError, Spec
from jaxrl.agents.sac import SAC, SACState
from jaxrl.parts import critics, networks, optimizers
from jaxrl.parts.updates import Metrics, Obs, Params
from jaxrl.sources import Transitions

__all__ = ["CrossQ"]


class CrossQ(SAC):
    """SAC whose critics have batch renormalisation in place of target networks.

    Only the torsos "auto", "mlp" and "cnn" get it. Give your own `networks.BatchRenorm` layers.

    >>> run = jaxrl.train(agents.CrossQ(), envs.make("Pendulum-v1"), steps=5_000)
    """

    policy_delay: int = 3
    tau: ClassVar[float] = 1.0  # type: ignore[misc]

    action_spaces: ClassVar[Any] = (Box,)
    weights: ClassVar[Any] = ("params", "obs_normalizer", "reward_unit")

    def make_torso(
        self, spec: Spec, network: networks.Torso | None = None, layer_norm: bool = False
    ) -> nn.Module:
        torso = super().make_torso(spec, network, layer_norm)
        is_named = isinstance(network or self.network, str)
        is_plain = is_named and isinstance(torso, networks.MLP | networks.CNN)
        return torso.clone(batch_renorm=True) if is_plain else torso

    def critic(self, spec: Spec) -> critics.Ensemble:
        critic = super().critic(spec)
        return critic.clone(joint=critic.joint.clone(batch_renorm=True))

    def optimizer_of(self, part: str, rate: ArrayLike) -> optax.GradientTransformation:
        if part == "temperature" or self.optimizer != "adam":
            return super().optimizer_of(part, rate)
        return optimizers.build("adam", rate, self.max_grad_norm, b1=0.5)

    def init(self, key: jax.Array, spec: Spec) -> SACState:
        state = super().init(key, spec)
        if state.params["critic"].keys() == {"params"}:
            raise ConfigError(
                "CrossQ has no target network, so its critics need batch normalisation. Use "
                "critic_network='auto', or a module with networks.BatchRenorm layers."
            )
        return state.replace(target_params=())

    def move_targets(self, state: SACState, clock: Clock) -> SACState:
        return state

    def critic_loss(
        self, params: Params, state: SACState, batch: Transitions, keys: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        obs, next_obs = self.inputs(state, batch.obs), self.inputs(state, batch.next_obs)
        policy = self.actor(state.spec).apply(state.params["actor"], next_obs)
        next_action, log_prob = policy.sample_and_log_prob(seed=keys[0])
        q, next_q = self.both_values(params, state, (obs, batch.action), (next_obs, next_action))
        next_q = critics.pessimistic(jax.lax.stop_gradient(next_q), keys[1], self.num_min_critics)
        next_value = next_q - self.backup_temperature(state) * log_prob
        target = self.scaled_td_target(state, batch, next_value)
        return self.squared_td_loss(state, batch, q, target)

    def both_values(
        self,
        params: Params,
        state: SACState,
        now: tuple[Obs, jax.Array],
        after: tuple[Obs, jax.Array],
    ) -> list[jax.Array]:
        """Q(s, a) and Q(s', a') from one batch, so that both are normalised alike."""
        both = jax.tree.map(lambda *halves: jnp.concatenate(halves), now, after)
        return jnp.split(self.critic(state.spec).apply(params["critic"], *both), 2, axis=1)
