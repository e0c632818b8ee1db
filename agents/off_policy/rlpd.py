"""Reinforcement Learning with Prior Data (Ball et al., 2023, arXiv:2302.02948)."""

import math

import jax

from jaxrl import Box, Spec, field
from jaxrl.agents.base import shared
from jaxrl.agents.sac import SAC, SACState
from jaxrl.data import Dataset
from jaxrl.parts.updates import Obs, Params
from jaxrl.sources import Mixed

__all__ = ["RLPD"]


class RLPD(SAC):
    """SAC whose batches are half from a data set, with many LayerNorm critics and no pretraining.

    >>> run = jaxrl.train(agents.RLPD(), pendulum, data=data, steps=300)
    """

    offline_share: float = shared("offline_share", 0.5)
    target_entropy: float | None = field(default=None, help="If None: -dim(A) / 2, or 0.5 log|A|.")
    backup_entropy: bool = field(default=True, static=True, help="Entropy in the TD target.")

    num_critics: int = 10
    layer_norm: bool = True
    updates_per_step: float = 4.0
    policy_delay: int = 4
    warmup_steps: int = 200

    def source(self) -> Mixed:
        return Mixed.of(self)

    def observe_data(self, state: SACState, data: Dataset) -> SACState:
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs))

    def value_with_bonus(
        self, state: SACState, actor: Params, critic: Params, obs: Obs, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        if len(keys) > 1 and not self.backup_entropy:  # Only a target has a second key.
            return self.q_and_entropy(state.spec, actor, critic, obs, keys)
        return super().value_with_bonus(state, actor, critic, obs, keys)

    def entropy_target(self, spec: Spec) -> float:
        if self.target_entropy is None and isinstance(spec.action, Box):
            return -math.prod(spec.action.shape) / 2
        return super().entropy_target(spec)
