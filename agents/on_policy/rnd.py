"""Random Network Distillation (Burda et al., 2019, arXiv:1810.12894), on top of PPO."""

from jaxrl import field
from jaxrl.agents.ppo import PPO
from jaxrl.extensions import Extension, Novelty
from jaxrl.parts.schedules import Scheduled

__all__ = ["RND"]


class RND(PPO):
    """PPO with the extension `Novelty`, and the paper's settings.

    >>> run = jaxrl.train(agents.RND(), envs.make("DeepSea-bsuite"), steps=50_000)
    """

    intrinsic_coef: float = field(default=0.5, min=0, help="Weight of the intrinsic advantage.")
    intrinsic_gamma: float = field(default=0.99, min=0, max=1, help="Intrinsic discount factor.")
    predictor_share: float = field(
        default=0.25, static=True, min=1e-3, max=1, help="Fraction of samples for the predictor."
    )
    gamma: float = 0.999
    entropy_coef: float | Scheduled = 0.001

    @property
    def all_extensions(self) -> tuple[Extension, ...]:
        novelty = Novelty(
            scale=self.intrinsic_coef,
            gamma=self.intrinsic_gamma,
            predictor_share=self.predictor_share,
        )
        return novelty, *super().all_extensions
