"""The work that each side of a race does. It imports neither library."""

from typing import NamedTuple


class Workload(NamedTuple):
    """PPO with separate 2x64 tanh networks, a constant rate and no normalisers."""

    seeds: int
    iterations: int
    env: str = "CartPole-v1"
    num_envs: int = 4
    rollout_length: int = 128
    epochs: int = 4
    num_minibatches: int = 4
    learning_rate: float = 3e-4

    @property
    def steps(self) -> int:
        """Per seed. Whole iterations, because the two sides round in different directions."""
        return self.iterations * self.num_envs * self.rollout_length


WORKLOADS = {
    "ppo": Workload(seeds=1, iterations=976),
    "ppo-32-seeds": Workload(seeds=32, iterations=195),
}
