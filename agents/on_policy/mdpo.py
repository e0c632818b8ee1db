"""Mirror Descent Policy Optimisation, on-policy (Tomar et al., 2022, arXiv:2005.09814)."""

from typing import ClassVar

import jax

from jaxrl import field
from jaxrl.agents.ppo import PPO
from jaxrl.parts import losses, schedules
from jaxrl.parts.schedules import Scheduled
from jaxrl.parts.updates import Metrics

__all__ = ["MDPO"]


class MDPO(PPO):
    """PPO with a penalty on KL(new || old), which tightens over training, in place of the clip.

    >>> run = jaxrl.train(agents.MDPO(), envs.make("CartPole-v1"), steps=100_000)
    """

    step_size: float | Scheduled = field(default=0.2, min=0, help="Inverse of the KL's weight.")
    step_size_decay: float = field(
        default=1.0,
        min=0,
        max=1,
        help="Linear annealing: the fraction of step_size lost by the end.",
    )

    clip: ClassVar[None] = None  # type: ignore[misc]
    surrogate: ClassVar[None] = None  # type: ignore[misc]

    def actor_loss(
        self, ratio: jax.Array, advantage: jax.Array, now: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, Metrics]:
        # It stays above zero, at which a run that goes on past its horizon would divide by it.
        step_size = schedules.value(self.step_size, *now, decay=self.step_size_decay).clip(min=1e-3)
        return losses.mirror_surrogate(ratio, advantage, step_size), {"step_size": step_size}
