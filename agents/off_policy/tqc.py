"""Truncated Quantile Critics (Kuznetsov et al., 2020, arXiv:2005.04269)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl import Box, ConfigError, Spec, field
from jaxrl.agents.base import shared
from jaxrl.agents.sac import SAC, SACState
from jaxrl.parts import critics, distributional
from jaxrl.parts.updates import Metrics, Obs, Params
from jaxrl.sources import Transitions

__all__ = ["TQC"]


class TQC(SAC):
    """SAC with quantile critics. It curbs overestimation by dropping the target's highest atoms.

    >>> run = jaxrl.train(agents.TQC(), envs.make("Pendulum-v1"), steps=5_000)
    """

    num_atoms: int = shared("num_atoms", 25, "Quantiles of each critic.")
    dropped_atoms: int = field(
        default=2, static=True, min=0, help="Top quantiles dropped from the target, per critic."
    )
    num_min_critics: ClassVar[int] = 2  # type: ignore[misc]

    action_spaces: ClassVar[Any] = (Box,)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dropped_atoms >= self.num_atoms:
            raise ConfigError(
                f"dropped_atoms={self.dropped_atoms} leaves none of num_atoms={self.num_atoms}. "
                f"Try {self.num_atoms // 12}."
            )

    def critic(self, spec: Spec) -> critics.Ensemble:
        return super().critic(spec).clone(atoms=self.num_atoms)

    def critic_loss(
        self, params: Params, state: SACState, batch: Transitions, keys: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        critic = self.critic(state.spec).apply
        next_obs = self.inputs(state, batch.next_obs)
        policy = self.actor(state.spec).apply(state.params["actor"], next_obs)
        next_action, log_prob = policy.sample_and_log_prob(seed=keys[0])
        atoms = critic(state.target_params, next_obs, next_action)  # (critic, batch, atom)
        atoms = distributional.truncated(atoms, self.dropped_atoms)
        target = self.scaled_td_target(state, batch, -log_prob * self.backup_temperature(state))
        target = target[:, None] + batch.discount[:, None] * atoms
        quantiles = critic(params["critic"], self.inputs(state, batch.obs), batch.action)
        loss = (distributional.quantile_loss(quantiles, target).sum(axis=0) * batch.weight).mean()
        q = quantiles.mean(axis=2)
        return loss, {
            "critic_loss": loss,
            "q_value": q.mean(),
            "temperature": self.tuned_temperature(state),
            "td_error": jnp.abs(q - target.mean(axis=1)[None]).mean(axis=0),
        }

    def q_and_entropy(
        self, spec: Spec, actor: Params, critic: Params, obs: Obs, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The actor maximises the mean of all the atoms."""
        action, log_prob = self.actor(spec).apply(actor, obs).sample_and_log_prob(seed=keys[0])
        return self.critic(spec).apply(critic, obs, action).mean(axis=(0, 2)), -log_prob
