"""PPO-Lagrangian (Ray et al., 2019), and ReLOAD (Moskovitz et al., 2023, arXiv:2302.01275)."""

from jaxrl import field
from jaxrl.agents.ppo import PPO
from jaxrl.extensions import CostLimit, Extension

__all__ = ["PPOLagrangian"]


class PPOLagrangian(PPO):
    """PPO with the extension `CostLimit`, which keeps an episode's cost under `cost_limit`.

    >>> agent = agents.PPOLagrangian(cost_limit=10)
    >>> run = jaxrl.train(agent, envs.make("SafeCartPole"), steps=50_000)
    """

    cost_limit: float = field(default=0.0, help="Limit on the mean undiscounted episode cost.")
    multiplier_rate: float = field(default=0.05, min=0, help="Lagrange multiplier's step size.")
    optimistic: bool = field(default=False, static=True, help="ReLOAD: step by 2 g(t) - g(t - 1).")

    @property
    def all_extensions(self) -> tuple[Extension, ...]:
        constraint = CostLimit(
            limit=self.cost_limit, multiplier_rate=self.multiplier_rate, optimistic=self.optimistic
        )
        return constraint, *super().all_extensions
