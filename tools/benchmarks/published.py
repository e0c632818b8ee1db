"""Each peer's published settings for the race to a score, by its own names.

An entry is a budget in steps, and what differs from the peer's defaults. A peer runs the tasks that
it has an entry for.
"""

from typing import Any

Settings = dict[str, tuple[int, dict[str, Any]]]

_TANH, _SWISH = ({"agent_kwargs": {"activation": name}} for name in ("tanh", "swish"))
_NORMALIZED = {"normalize_observations": True}
_SMALL = _TANH | {
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 7.5e-4,
    "max_grad_norm": 0.5,
}
_LARGE = _TANH | {
    "num_envs": 32,
    "num_steps": 32,
    "learning_rate": 0.00025674088686342003,
    "max_grad_norm": 1,
    "gamma": 0.995,
}
#: From configs/gymnax/ in keraJLi/rejax, unless noted.
REJAX: Settings = {
    "goal-ppo-cartpole": (100_000, _SMALL),
    "goal-ppo-acrobot": (100_000, _SMALL | _NORMALIZED),
    # The file says 150,000 steps, but Rejax rounds each of its 75 intervals up to a whole rollout.
    "goal-ppo-pendulum": (
        750_000,
        {
            **_SWISH,
            **_NORMALIZED,
            "num_envs": 100,
            "num_steps": 100,
            "num_epochs": 10,
            "num_minibatches": 10,
            "learning_rate": 1e-3,
            "max_grad_norm": 10,
            "gamma": 0.995,
            "ent_coef": 0.0,
        },
    ),
    "goal-sac-pendulum": (
        10_000,
        {
            **_SWISH,
            **_NORMALIZED,
            "buffer_size": 10_000,
            "fill_buffer": 256,
            "learning_rate": 0.01,
            "polyak": 0.98,
        },
    ),
    "goal-dqn-cartpole": (
        100_000,
        {
            **_SWISH,
            "agent": "DuelingQNetwork",
            "num_envs": 10,
            "buffer_size": 50_000,
            "fill_buffer": 5000,
            "batch_size": 100,
            "max_grad_norm": 10,
            "learning_rate": 1e-3,
            "num_epochs": 5,
            "polyak": 0.98,
            "exploration_fraction": 0.5,
        },
    ),
    # benchmark/breakout_1m.yaml, as configs/ has nothing for MinAtar
    "goal-ppo-breakout": (1_000_000, _LARGE | {"num_epochs": 4, "num_minibatches": 4}),
    # configs/brax/hopper.yaml
    "goal-ppo-hopper": (5_242_880, _LARGE | _NORMALIZED | {"num_epochs": 9, "num_minibatches": 2}),
}

_ZOO_ACROBOT = {"n_envs": 16, "n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}
_ZOO_PENDULUM = {"n_envs": 4, "n_steps": 1024, "gamma": 0.9}
#: From hyperparams/ in DLR-RM/rl-baselines3-zoo, to which SBX's README points. The schedules are
#: functions of the share of the budget that is left.
SBX: Settings = {
    "goal-ppo-cartpole": (
        100_000,
        {
            "n_envs": 8,
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": lambda left: 1e-3 * left,
            "clip_range": lambda left: 0.2 * left,
        },
    ),
    "goal-ppo-acrobot": (1_000_000, _ZOO_ACROBOT | {"normalize": True}),
    "goal-ppo-pendulum": (
        100_000,
        _ZOO_PENDULUM | {"learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4},
    ),
    "goal-sac-pendulum": (20_000, {"learning_rate": 1e-3}),
    "goal-dqn-cartpole": (
        50_000,
        {
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
        },
    ),
}

_NARROW = dict.fromkeys(("actor_architecture", "critic_architecture"), ("64", "tanh") * 2)
_VEC_NORMALIZE = _NORMALIZED | {"normalize_rewards": True, "reward_normalization_gamma": 0.99}
_RATES = dict.fromkeys(("actor_learning_rate", "critic_learning_rate"), 1e-3)
#: From docs/reproduction/specs.md in YannBerthelot/Ajax, unless noted. Budgets are whole rollouts.
AJAX: Settings = {
    "goal-ppo-cartpole": (200_704, _NARROW | {"n_envs": 8, "n_steps": 256, "num_minibatches": 8}),
    # These two are from hyperparams/ppo.yml, its copy of the Zoo's.
    "goal-ppo-acrobot": (1_003_520, _ZOO_ACROBOT | _VEC_NORMALIZE),
    "goal-ppo-pendulum": (102_400, _ZOO_PENDULUM | _RATES),
    "goal-sac-pendulum": (
        20_000,
        {
            **_RATES,
            "alpha_learning_rate": 1e-3,
            "buffer_size": 20_000,
            "learning_starts": 100,
            "policy_update_start": 0,
            "alpha_update_start": 0,
        },
    ),
    "goal-dqn-cartpole": (
        100_000,
        {"learning_rate": 1e-3, "epsilon_decay_frac": 0.2, "max_grad_norm": 10.0},
    ),
    "goal-ppo-breakout": (5_242_880, {"n_envs": 8}),  # benchmarks/suite/agent_suite.py
    "goal-ppo-hopper": (1_007_616, {}),  # It publishes none, so these are its defaults.
}

#: From examples/ in rl-tools/python-interface. It has no discrete actions.
RLTOOLS: Settings = {
    "goal-ppo-pendulum": (
        74 * 4096,
        {
            "N_ENVIRONMENTS": 4,
            "ON_POLICY_RUNNER_STEPS_PER_ENV": 1024,
            "BATCH_SIZE": 256,
            "N_EPOCHS": 2,
            "GAMMA": 0.9,
            "ACTION_ENTROPY_COEFFICIENT": 0.0,
        },
    ),
    "goal-sac-pendulum": (10_000, {}),
}

PUBLISHED = {"rejax": REJAX, "sbx": SBX, "ajax": AJAX, "rltools": RLTOOLS}
