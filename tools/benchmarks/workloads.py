"""The work that each side of a race does. It imports none of the libraries that race.

Unless their fields say otherwise, networks are 2x64, and there are no normalisers.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np


class Workload(NamedTuple):
    agent: str
    env: str
    steps: int  # per seed, in whole iterations, because the sides round in different directions
    fields: dict[str, Any]  # by jaxrl's names
    seeds: int = 1
    peers: tuple[str, ...] = ("rejax",)
    beside: str | None = None  # a workload of equal steps and arithmetic, which jaxrl also runs
    has_defaults: bool = False  # jaxrl's own for all other fields, and not those of the peers
    kernels: str = "auto"
    params: Any = ()  # of the env. "tasks" is a number of copies for `multi_task`.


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

MINATAR = PPO | {"num_envs": 32, "rollout_length": 32}
BRAX = PPO | {
    "activation": "swish",
    "hidden_sizes": (32,) * 4,
    "critic_sizes": (256,) * 5,
    "normalize_obs": True,
    "num_envs": 256,
    "rollout_length": 80,
    "num_minibatches": 8,
    "gamma": 0.97,
    "entropy_coef": 0.001,
}

WORKLOADS = {
    "ppo": Workload("ppo", "CartPole-v1", 976 * 512, PPO, peers=("rejax", "ajax")),
    "ppo-32-seeds": Workload("ppo", "CartPole-v1", 195 * 512, PPO, 32, ("rejax", "ajax")),
    "sac": Workload("sac", "Pendulum-v1", 10_000, SAC, peers=("rejax", "ajax", "sbx", "rltools")),
    "sac-16-seeds": Workload("sac", "Pendulum-v1", 10_000, SAC, seeds=16),
    "dqn-16-seeds": Workload("dqn", "CartPole-v1", 100_000, DQN, seeds=16),
    "sac-1m-buffer": Workload(
        "sac", "Pendulum-v1", 10_000, SAC | {"buffer_size": 1_000_000}, beside="sac"
    ),
    "ppo-breakout": Workload("ppo", "Breakout-MinAtar", 488 * 1024, MINATAR),
    "ppo-hopper": Workload("ppo", "brax/hopper", 98 * 20_480, BRAX, peers=("brax",)),
    "iql": Workload("iql", "Pendulum-v1", 3000, OFFLINE, peers=("d3rlpy",)),
    "cql": Workload("cql", "Pendulum-v1", 300, CQL, peers=("d3rlpy",)),
}
ANT = BRAX | {"num_envs": 4096, "rollout_length": 20}
#: Left out on CPU, unless asked for by name.
LARGE = {
    "ppo-2048-seeds": WORKLOADS["ppo"]._replace(seeds=2048, peers=("rejax",)),
    "ppo-ant": Workload("ppo", "brax/ant", 245 * 81_920, ANT, peers=("brax",)),
    "sac-256-seeds": WORKLOADS["sac-16-seeds"]._replace(seeds=256),
    "dqn-256-seeds": WORKLOADS["dqn-16-seeds"]._replace(seeds=256),
    "td3-256-seeds": Workload("td3", "Pendulum-v1", 10_000, SAC, seeds=256, peers=()),
    "iql-1m-updates": WORKLOADS["iql"]._replace(steps=1_000_000, peers=()),
}
WORKLOADS |= LARGE
_WIDE = {"hidden_sizes": (128, 128), "batch_size": 256, "layer_norm": True}
#: Counted, and not raced.
UNRACED = {
    name: Workload(name[:3], env, steps, fields, seeds, has_defaults=True)
    for name, env, steps, fields, seeds in [
        ("ppo-defaults", "Acrobot-v1", 500 * 1024, {}, 1000),
        ("pqn-defaults", "MountainCar-v0", 500 * 1024, {}, 500),
        ("td3-defaults", "MountainCarContinuous-v0", 20_000, {}, 300),
        ("td3-2x128-layer-norm", "Reacher-misc", 20_000, _WIDE, 100),
    ]
}
_MANY_ENVS = {"num_envs": 1024, "learning_rate": 3e-4}
_FLASHSAC = _MANY_ENVS | {
    "hidden_sizes": (128, 128),
    "critic_sizes": (256, 256),
    "batch_size": 2048,
}
_FLASHSAC |= {"buffer_size": 10**7, "warmup_steps": 100_000, "updates_per_step": 2}
_REPPO = _MANY_ENVS | {"hidden_sizes": (512, 512), "rollout_length": 128, "num_minibatches": 64}
_PUFFER = {"memory": "mingru", "optimizer": "muon", "num_envs": 4096, "rollout_length": 64}
_GTRXL = {"memory": "transformer", "memory_size": 256, "num_envs": 1024, "rollout_length": 128}
#: One run each, at the authors' sizes. No kernel fuses their networks.
_UNFUSED = {
    name: Workload(agent, "Reacher-misc", 400 * 2**17, fields, has_defaults=True)
    for name, agent, fields in [
        ("flashsac-1024-envs", "flashsac", _FLASHSAC),
        ("reppo-1024-envs", "reppo", _REPPO | {"epochs": 8}),
        ("mingru-muon-4096-envs", "recurrent_ppo", _PUFFER | {"epochs": 1, "num_minibatches": 32}),
        ("transformer-1024-envs", "recurrent_ppo", _GTRXL | {"num_minibatches": 8}),
    ]
}
_LATENT = {"hidden_sizes": (512, 512), "embedding_size": 512, "num_plans": 512, "rounds": 6}
_GAME = {"num_envs": 1024, "num_simulations": 32, "network": "mlp", "hidden_sizes": (256, 256)}
_UNFUSED |= {
    name: Workload(agent, env, steps, fields, has_defaults=True, params=params)
    for name, agent, env, steps, fields, params in [
        ("plr-1024-envs", "ppo", "MetaMaze-misc", 2**26, _MANY_ENVS, {"curriculum": "plr"}),
        ("space-1024-envs", "ppo", "MetaMaze-misc", 2**26, _MANY_ENVS, {"curriculum": "space"}),
        ("moore-10-tasks", "sac", "Reacher-misc", 10**6, {"network": "moore"}, {"tasks": 10}),
        ("pdmorl", "pdmorl", "DeepSeaTreasure", 10**6, {"hidden_sizes": (256,) * 3}, {}),
        ("hiql", "hiql", "PointMaze", 10**6, {"hidden_sizes": (512,) * 3, "batch_size": 1024}, {}),
        ("self-play-1024-envs", "gumbel", "pgx/connect_four", 2**24, _GAME, {"opponent": "self"}),
        ("tdmpc2", "tdmpc2", "Reacher-misc", 10**6, _LATENT | {"batch_size": 256}, {}),
        ("gigpo", "token_grpo", "tokens/maze", 10**6, {"objective": "gigpo"}, {}),
        ("sac-flow", "sac_flow", "Reacher-misc", 10**6, {"critic_sizes": (1024, 1024)}, {}),
    ]
}
_OURS = "sweep", "make_train", "xla", "registers"
#: The programs of which `make bench-compile` counts the kernels. "xla" is a sweep with none fused.
COUNTED = {
    "ppo-2048-seeds": (*_OURS, "rejax"),
    "sac-256-seeds": (*_OURS, "rejax"),
    "dqn-256-seeds": (*_OURS, "rejax"),
    "td3-256-seeds": _OURS,
    **dict.fromkeys(UNRACED, _OURS),
    "iql-1m-updates": ("sweep", "make_train"),
    "ppo-ant": ("sweep", "make_train", "rejax"),
    **dict.fromkeys(_UNFUSED, ("sweep",)),
}
UNRACED |= _UNFUSED

_INPUTS_AND_ACTIONS = {
    "CartPole-v1": (4, 2),
    "Pendulum-v1": (3, 1),
    "Breakout-MinAtar": (400, 3),
    "brax/hopper": (11, 3),
    "brax/ant": (27, 8),
}


def flops_per_step(work: Workload) -> float:
    """The matrix arithmetic of the textbook algorithm. A gradient costs three forward passes."""
    fields, (inputs, actions) = work.fields, _INPUTS_AND_ACTIONS[work.env]
    hidden = fields.get("hidden_sizes", (64, 64))

    def forward(*sizes: int) -> int:
        return sum(2 * a * b for a, b in itertools.pairwise(sizes))

    actor, q = forward(inputs, *hidden, actions), forward(inputs + actions, *hidden, 1)
    value = forward(inputs, *fields.get("critic_sizes", hidden), 1)
    if work.agent == "ppo":
        return (actor + value) * (1 + 3 * fields["epochs"])
    per_sample = {
        "dqn": 5 * actor,
        "sac": 4 * actor + 12 * q,
        "td3": 2.5 * actor + 9 * q,
        "iql": 3 * actor + 4 * value + 8 * q,
        "cql": 4 * actor + (12 + 18 * fields.get("num_actions", 0)) * q,
    }[work.agent]
    return per_sample * fields["batch_size"] / fields.get("num_envs", 1)


def random_pendulum(episodes: int = 500) -> dict[str, np.ndarray]:
    """The offline workloads' data."""
    import gymnasium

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
