"""The work that each side of a race does. It imports neither library.

Every workload has 2x64 networks, a constant learning rate and no normalisers.
"""

from typing import Any, NamedTuple


class Workload(NamedTuple):
    agent: str
    env: str
    steps: int  # per seed, in whole iterations, because the sides round in different directions
    fields: dict[str, Any]  # by jaxrl's names
    seeds: int = 1


PPO = {
    "activation": "tanh",
    "learning_rate": 3e-4,
    "num_envs": 4,
    "rollout_length": 128,
    "epochs": 4,
    "num_minibatches": 4,
    "entropy_coef": 0.01,
    "max_grad_norm": 0.5,
}
SAC = {
    "activation": "relu",
    "learning_rate": 1e-3,
    "num_envs": 1,
    "buffer_size": 10_000,
    "batch_size": 100,
    "warmup_steps": 100,
    "updates_per_step": 1,
    "tau": 0.005,
}
DQN = {
    "activation": "relu",
    "learning_rate": 1e-3,
    "num_envs": 10,
    "buffer_size": 10_000,
    "batch_size": 128,
    "warmup_steps": 1000,
    "updates_per_step": 1,
    "tau": 1.0,
    "target_period": 100,
    "double": True,
    "epsilon_fraction": 0.1,
    "max_grad_norm": 10.0,
}

WORKLOADS = {
    "ppo": Workload("ppo", "CartPole-v1", 976 * 512, PPO),
    "ppo-32-seeds": Workload("ppo", "CartPole-v1", 195 * 512, PPO, seeds=32),
    "sac": Workload("sac", "Pendulum-v1", 10_000, SAC),
    "sac-16-seeds": Workload("sac", "Pendulum-v1", 10_000, SAC, seeds=16),
    "sac-1m-buffer": Workload("sac", "Pendulum-v1", 10_000, SAC | {"buffer_size": 1_000_000}),
    "dqn-16-seeds": Workload("dqn", "CartPole-v1", 100_000, DQN, seeds=16),
}
