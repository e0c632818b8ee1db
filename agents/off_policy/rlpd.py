"""Reinforcement Learning with Prior Data (Ball et al., 2023, arXiv:2302.02948)."""

from jax.typing import ArrayLike

from jaxrl import field
from jaxrl.agents.base import shared
from jaxrl.agents.sac import SAC, SACState
from jaxrl.sources import Mixed

__all__ = ["RLPD"]


class RLPD(SAC):
    """SAC whose batches are half from a data set, with many LayerNorm critics and no pretraining.

    >>> run = jaxrl.train(agents.RLPD(), pendulum, data=data, steps=300)
    """

    offline_share: float = shared("offline_share", 0.5)
    backup_entropy: bool = field(default=True, static=True, help="Entropy in the TD target.")

    target_entropy_scale: float = 0.5
    num_critics: int = 10
    layer_norm: bool = True
    updates_per_step: float = 4.0
    policy_delay: int = 4
    warmup_steps: int = 200

    def source(self) -> Mixed:
        return self.extension_source(Mixed.of(self))

    def backup_temperature(self, state: SACState) -> ArrayLike:
        return super().backup_temperature(state) if self.backup_entropy else 0.0
