"""Trains presets on seeds that were not used in tuning (those were 0 to 7), and prints a table."""

import argparse

import numpy as np

import jaxrl
from jaxrl import agents, envs

FIRST_SEED = 1000
BSUITE = ["Catch-bsuite", "DiscountingChain-bsuite", "UmbrellaChain-bsuite"]
DISCRETE = ["CartPole-v1", "Acrobot-v1", *BSUITE, "Breakout-MinAtar"]
ENVS = {
    "ppo": [*DISCRETE, "Pendulum-v1", "brax/inverted_pendulum", "brax/hopper"],
    "sac": ["CartPole-v1", "Catch-bsuite", "Pendulum-v1", "brax/inverted_pendulum"],
    "td3": ["Pendulum-v1"],
    "dqn": DISCRETE,
    "pqn": DISCRETE,
}


def row(agent_name: str, env_name: str) -> str:
    env, (agent, steps) = envs.make(env_name), agents.preset(agent_name, env_name)
    count = 3 if "brax/" in env_name or "MinAtar" in env_name else 5
    episodes = 10_000 if "Umbrella" in env_name else 100  # its distractors' rewards are noise
    # One at a time, so that the time is what a single run takes.
    runs = [
        jaxrl.train(agent, env, steps=steps, seed=seed, num_evals=1, eval_episodes=episodes)
        for seed in range(FIRST_SEED, FIRST_SEED + count)
    ]
    scores = [round(run.returns[-1].item(), 2) for run in runs]
    return (
        f"| {type(agent).__name__} | {env_name} | {runs[0].steps[-1]:,} | {count} "
        f"| {np.median(scores):.4g} | {min(scores):.4g} to {max(scores):.4g} "
        f"| {max(run.timing.train_s for run in runs):.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", choices=list(ENVS), default=list(ENVS))
    parser.add_argument("--envs", nargs="+", help="If not each agent's usual ones.")
    options = parser.parse_args()
    jaxrl.setup()

    print("| Agent | Env | Steps | Seeds | Median return | Range | Seconds |\n" + "|---" * 7 + "|")
    for agent in options.agents:
        for env in options.envs or ENVS[agent]:
            print(row(agent, env), flush=True)


if __name__ == "__main__":
    main()
