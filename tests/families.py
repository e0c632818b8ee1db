"""Small cases of the methods that are an env and an agent together."""

from helpers import small

import jaxrl
from jaxrl import envs

CARTPOLE = envs.make("CartPole-v1", max_episode_steps=6)
LENGTHS = {"length": [0.5, 1, 2]}
FAMILIES = {
    "plr": lambda: (small("ppo"), envs.curriculum(CARTPOLE, buffer_size=8)),
    "plr-recurrent": lambda: (
        small("recurrent_ppo"),
        envs.curriculum(CARTPOLE, levels=LENGTHS, score="positive_value_loss"),
    ),
    "space": lambda: (small("dqn"), envs.curriculum(CARTPOLE, "space", levels=5, round_steps=16)),
    "moore": lambda: (
        small("sac", network="moore"),
        envs.multi_task([CARTPOLE, envs.make("SafeCartPole", max_episode_steps=4)]),
    ),
    "self-play": lambda: (small("gumbel"), envs.make("pgx/tic_tac_toe", opponent="self")),
    "modem": lambda: (
        small("tdmpc2", cloning_steps=4, num_plans=8),
        envs.make("Pendulum-v1", max_episode_steps=6),
    ),
    "gigpo": lambda: (
        small("token_grpo", objective="gigpo", optimizer="rmsprop", num_envs=32),
        envs.make("tokens/maze"),
    ),
}


def family(name):
    agent, env = FAMILIES[name]()
    data = jaxrl.data.collect("random", env, steps=60) if name == "modem" else None
    return agent, env, data, 16 * agent.source().for_env(env).steps_per_iteration
