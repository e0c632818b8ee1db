"""Trains presets on seeds that were not used in tuning (those were 0 to 7), and prints a table."""

import argparse

import numpy as np

import jaxrl
from jaxrl import agents, envs

FIRST_SEED = 1000
SEEDS = {
    "CartPole-v1": 5,
    "Acrobot-v1": 5,
    "Pendulum-v1": 5,
    "Catch-bsuite": 5,
    "DiscountingChain-bsuite": 5,
    "UmbrellaChain-bsuite": 5,
    "Breakout-MinAtar": 3,
    "brax/inverted_pendulum": 3,
    "brax/hopper": 3,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(SEEDS))
    parser.add_argument("--agent", default="ppo")
    options = parser.parse_args()
    jaxrl.setup()

    print(
        "| Env | Steps | Seeds | Median return | Range | Training s per seed |\n" + "|---" * 6 + "|"
    )
    for name in options.envs:
        env, (agent, steps) = envs.make(name), agents.preset(options.agent, name)
        # One at a time, so that the time is what a single run takes.
        seeds = range(FIRST_SEED, FIRST_SEED + SEEDS.get(name, 3))
        runs = [
            jaxrl.train(agent, env, steps=steps, seed=s, num_evals=1, eval_episodes=100)
            for s in seeds
        ]
        scores = [run.returns[-1] for run in runs]
        print(
            f"| {name} | {runs[0].steps[-1]:,} | {len(runs)} | {np.median(scores):.4g} "
            f"| {min(scores):.4g} to {max(scores):.4g} "
            f"| {max(run.timing.train_s for run in runs):.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
