"""What `out=` costs a run of about a minute, with default logs and checkpoints.

Two runs of a minute differ by more than that cost, so it is the share of one run's wall time that
is spent in the code for folders, checkpoints and events, imports included.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl._training.callbacks import Reporter
from jaxrl._training.checkpointing import RunWriter
from jaxrl._training.trainer import Trainer
from jaxrl.agents import DQN, PPO

WORKLOADS = {
    "ppo": (PPO(), 1),
    "ppo-32-seeds": (PPO(), 32),
    "dqn-8-seeds": (DQN(), 8),
    "dqn-8-seeds-1m-buffers": (DQN(buffer_size=1_000_000), 8),
}


def measure(name: str) -> None:
    jaxrl.setup()
    (agent, seeds), env = WORKLOADS[name], jaxrl.envs.make("CartPole-v1")
    train = jaxrl.train if seeds == 1 else functools.partial(jaxrl.sweep, seeds=seeds)
    trial = train(agent, env, steps=200_000, num_evals=1, num_logs=1)
    steps, spent = int(200_000 * 60 / trial.timing.train_s), []

    def timed(method: Any) -> Any:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            method(*args)
            spent.append(time.perf_counter() - start)

        return call

    RunWriter.begin, Trainer._save = timed(RunWriter.begin), timed(Trainer._save)
    Reporter.report, Reporter.close = timed(Reporter.report), timed(Reporter.close)
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        train(agent, env, steps=steps, out=out)
        total = time.perf_counter() - start
        size = sum(path.stat().st_size for path in Path(out).rglob("*")) / 1e6
    print(f"| `{name}` | {total:.0f} | {sum(spent):.1f} | {sum(spent) / total:.1%} | {size:.1f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=WORKLOADS)
    if only := parser.parse_args().only:
        measure(only)
    else:
        print(
            "| Workload | Seconds | Of which saving | Share | Folder, MB |\n|---|---|---|---|---|"
        )
        sys.stdout.flush()
        for workload in WORKLOADS:
            subprocess.run([sys.executable, __file__, "--only", workload], check=True)
