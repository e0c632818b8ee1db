"""The tasks of the race to a score. It imports none of the libraries that race."""

from typing import NamedTuple

NUM_EVALS, EPISODES = 25, 32  # over each side's own budget; greedy, and in each evaluation


class Goal(NamedTuple):
    label: str
    agent: str
    env: str
    score: float
    limit_s: float = 45  # from the start of the process


GOALS = {
    "goal-ppo-cartpole": Goal("PPO on CartPole", "ppo", "CartPole-v1", 475),
    "goal-ppo-acrobot": Goal("PPO on Acrobot", "ppo", "Acrobot-v1", -100),
    "goal-ppo-pendulum": Goal("PPO on Pendulum", "ppo", "Pendulum-v1", -200),
    "goal-sac-pendulum": Goal("SAC on Pendulum", "sac", "Pendulum-v1", -200),
    "goal-dqn-cartpole": Goal("DQN on CartPole", "dqn", "CartPole-v1", 475),
    # Twice the score at which PPO can stall, and about 70% of gymnax's published one.
    "goal-ppo-breakout": Goal("PPO on MinAtar Breakout", "ppo", "Breakout-MinAtar", 20, 90),
    # What staying up for a whole episode earns. Every side has Brax's `generalized` backend.
    "goal-ppo-hopper": Goal("PPO on Brax hopper", "ppo", "brax/hopper", 1000, 200),
}
