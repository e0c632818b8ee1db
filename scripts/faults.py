"""Kills a training process at random moments, and checks that each folder resumes exactly.

python scripts/faults.py --kills 50
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrl
from jaxrl.agents import DQN


def train(kind: str, out: Path | None = None) -> Any:
    agent = DQN(buffer_size=20_000, prioritized=True)
    options: dict[str, Any] = {"steps": 30_000, "out": out, "checkpoint_every": out and "0.1s"}
    if kind == "run":
        return jaxrl.train(agent, jaxrl.envs.make("CartPole-v1"), **options)
    return jaxrl.sweep(agent, jaxrl.envs.make("CartPole-v1"), seeds=3, **options)


def everything(result: Any) -> list[bytes]:
    runs = [result] if isinstance(result, jaxrl.Run) else [result.run(0, s) for s in result.seeds]
    parts = [(r.state.replace(key=None), r.returns, r.steps, r.metrics, r.log_steps) for r in runs]
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(parts)]


def start(kind: str, out: Path) -> subprocess.Popen[bytes]:
    """A training process, once its folder holds a run."""
    child = subprocess.Popen([sys.executable, __file__, "--child", kind, str(out)])
    while not (out / "run.json").exists() and child.poll() is None:
        time.sleep(0.005)
    return child


def is_saving(out: Path) -> bool:
    return any(any(out.glob(pattern)) for pattern in ("checkpoints/.*", "checkpoints/*/.*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    jaxrl.setup()
    if options.child:
        train(options.child[0], Path(options.child[1]))
        return

    draw, same, in_saves = random.Random(options.seed), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        expected, seconds = {}, {}
        for kind in "run", "sweep":
            expected[kind] = everything(train(kind))
            child, began = start(kind, Path(scratch, kind)), time.monotonic()
            child.wait()
            seconds[kind] = time.monotonic() - began
        for number in range(options.kills):
            kind, out = ("run", "sweep")[number % 2], Path(scratch, str(number))
            child = start(kind, out)
            time.sleep(draw.uniform(0, 0.75 * seconds[kind]))
            if number % 4 >= 2:  # half of them wait for a save
                while not is_saving(out) and child.poll() is None:
                    time.sleep(0.002)
                time.sleep(draw.uniform(0, 0.1))
            child.kill()
            killed = child.wait() < 0
            saving = is_saving(out)
            identical = everything(jaxrl.resume(out)) == expected[kind]
            same, in_saves = same + identical, in_saves + saving
            moment = "in a save" if saving else "between saves" if killed else "too late"
            print(f"{kind:<6} killed {moment:<14} {'identical' if identical else 'DIFFERENT'}")
    print(f"{same} of {options.kills} identical; {in_saves} were killed in a save")
    sys.exit(same < options.kills)


if __name__ == "__main__":
    main()
