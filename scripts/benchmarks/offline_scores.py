"""Trains offline presets on seeds that were not used in tuning (those were 0 to 7).

Each of the files below that is anywhere in FOLDER gets its rows. With --collect, the data comes
from one of jaxrl's own agents.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np

import jaxrl
from jaxrl import agents, envs

SEEDS, EPISODES = [1000, 1001, 1002], 100
BOX, DISCRETE = ["iql", "cql", "td3bc", "bc"], ["iql", "cql", "bc"]
FILES = {
    "pendulum_random_v1.1.0.h5": ("Pendulum-v1", BOX),
    "pendulum_v1.1.0.h5": ("Pendulum-v1", BOX),
    "cartpole_random_v1.1.0.h5": ("CartPole-v1", DISCRETE),
    "expert_cartpole.npz": ("CartPole-v1", DISCRETE),
    "acrobot_dataset.csv": ("Acrobot-v1", DISCRETE),
}
COLLECTED = {  # the agent, its env and budget, the steps collected, and whether greedily
    "hopper-medium": ("ppo", "brax/hopper", 200_000, 200_000, False),
    "hopper-good": ("ppo", "brax/hopper", 400_000, 200_000, False),
    "pendulum-expert": ("sac", "Pendulum-v1", 20_000, 50_000, True),
}


def row(label: str, data: jaxrl.data.Dataset, env: jaxrl.Env, name: str) -> str:
    agent, steps = agents.preset(name, env)
    options = {"data": data, "steps": steps, "num_evals": 1, "eval_episodes": EPISODES}
    runs = [jaxrl.train(agent, env, seed=seed, **options) for seed in SEEDS]
    scores = [run.returns[-1] for run in runs]
    return (
        f"| {label} | {data.episode_returns.mean():.0f} | {type(agent).__name__} | {steps:,} "
        f"| {np.median(scores):.0f} | {min(scores):.0f} to {max(scores):.0f} "
        f"| {max(run.timing.train_s for run in runs):.0f} |"
    )


def collected(label: str) -> tuple[jaxrl.data.Dataset, jaxrl.Env]:
    name, env_name, training, size, greedy = COLLECTED[label]
    env = envs.make(env_name)
    options = {"seed": SEEDS[0], "num_evals": 1, "eval_episodes": EPISODES}
    run = jaxrl.train(agents.preset(name, env).agent, env, steps=training, **options)
    print(f"The collecting policy returns {run.returns[-1]:.0f} when greedy.\n")
    return jaxrl.data.collect(run.policy, env, steps=size, seed=SEEDS[0], greedy=greedy), env


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("folder", nargs="?", type=Path, metavar="FOLDER")
    which.add_argument("--collect", choices=list(COLLECTED))
    parser.add_argument("--agents", nargs="+", choices=BOX, default=BOX)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*does not say why")
    jaxrl.setup()

    if options.collect:
        cases = [(options.collect, *collected(options.collect), BOX)]
    else:
        cases = [
            (path.name, jaxrl.data.load(path), envs.make(env), names)
            for file, (env, names) in FILES.items()
            for path in options.folder.rglob(file)
        ]
    print("| Data | Its return | Agent | Updates | Median return | Range | Seconds |")
    print("|---" * 7 + "|")
    for label, data, env, names in cases:
        for name in names:
            if name in options.agents:
                print(row(label, data, env, name), flush=True)


if __name__ == "__main__":
    main()
