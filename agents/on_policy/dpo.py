"""Discovered Policy Optimisation (Lu et al., 2022, arXiv:2210.05639)."""

from typing import ClassVar

import jax

from jaxrl import field
from jaxrl.agents.ppo import PPO
from jaxrl.parts import losses
from jaxrl.parts.updates import Metrics

__all__ = ["DPO"]


class DPO(PPO):
    """PPO with a smooth drift, found by meta-learning, in place of the clip.

    This is Discovered Policy Optimisation, and not Direct Preference Optimisation.

    >>> run = jaxrl.train(agents.DPO(), envs.make("CartPole-v1"), steps=100_000)
    """

    alpha: float = field(default=2.0, min=1e-6, help="Drift's alpha, for positive advantages.")
    beta: float = field(default=0.6, min=1e-6, help="Drift's beta, for negative advantages.")

    clip: ClassVar[None] = None  # type: ignore[misc]
    surrogate: ClassVar[None] = None  # type: ignore[misc]

    def actor_loss(
        self, ratio: jax.Array, advantage: jax.Array, now: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, Metrics]:
        return losses.drift_surrogate(ratio, advantage, self.alpha, self.beta), {}
