"""The work that each side of a race does. It imports neither library.

Online workloads have 2x64 networks and offline ones 2x256. None has normalisers.
"""

from typing import Any, NamedTuple

import gymnasium
import numpy as np


class Workload(NamedTuple):
    agent: str
    env: str
    steps: int  # per seed, in whole iterations, because the sides round in different directions
    fields: dict[str, Any]  # by jaxrl's names
    seeds: int = 1
    peer: str = "rejax"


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
OFFLINE = {"hidden_sizes": (256, 256), "learning_rate": 3e-4, "batch_size": 256}
CQL = OFFLINE | {"cql_weight": 5.0, "num_actions": 10, "actor_rate_factor": 1 / 3}

WORKLOADS = {
    "ppo": Workload("ppo", "CartPole-v1", 976 * 512, PPO),
    "ppo-32-seeds": Workload("ppo", "CartPole-v1", 195 * 512, PPO, seeds=32),
    "sac": Workload("sac", "Pendulum-v1", 10_000, SAC),
    "sac-16-seeds": Workload("sac", "Pendulum-v1", 10_000, SAC, seeds=16),
    "sac-1m-buffer": Workload("sac", "Pendulum-v1", 10_000, SAC | {"buffer_size": 1_000_000}),
    "dqn-16-seeds": Workload("dqn", "CartPole-v1", 100_000, DQN, seeds=16),
    "iql": Workload("iql", "Pendulum-v1", 3000, OFFLINE, peer="d3rlpy"),
    "cql": Workload("cql", "Pendulum-v1", 300, CQL, peer="d3rlpy"),
}


def random_pendulum(episodes: int = 500) -> dict[str, np.ndarray]:
    """The offline workloads' data."""
    env, rows = gymnasium.make("Pendulum-v1"), []
    env.action_space.seed(0)
    for episode in range(episodes):
        obs, truncated = env.reset(seed=episode)[0], False
        while not truncated:
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((obs, action, reward, terminated, truncated))
            obs = next_obs
    names = "obs", "action", "reward", "terminated", "truncated"
    return {n: np.array(x, np.float32) for n, x in zip(names, zip(*rows, strict=True), strict=True)}
