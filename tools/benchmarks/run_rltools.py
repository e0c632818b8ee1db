"""RLtools' side of a race: `run_rltools.py WORKLOAD SEED` prints one line of JSON.

It trains on its own C++ Pendulum, which is its fastest way, and has Gymnasium's equations.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import rltools
from goals import EPISODES
from machine import host_mb
from workloads import WORKLOADS, Workload

HEADER = """
#include <rl_tools/rl/environments/pendulum/operations_generic.h>
namespace envs = rl_tools::rl::environments;
template <typename T, typename TI>
using ENVIRONMENT_FACTORY = envs::Pendulum<envs::pendulum::Specification<T, TI>>;
"""


def compiled_state(agent: str, seed: int, **settings: Any) -> Any:
    """Its `step()` is a step of each env for SAC, and a rollout for PPO."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "environment.h").write_text(HEADER)
        env = {"path": folder, "observation_dim": 3, "action_dim": 1}
        return getattr(rltools, agent.upper())(env, enable_evaluation=False, **settings).State(seed)


def greedy_return(state: Any, rng: np.random.Generator) -> float:
    """Its own evaluation only prints. Gymnasium's, an env at a time, would cost it far more."""
    angle, speed, cost = rng.uniform(-np.pi, np.pi, EPISODES), rng.uniform(-1, 1, EPISODES), 0.0
    for _ in range(200):
        obs = np.stack([np.cos(angle), np.sin(angle), speed], 1, dtype=np.float32)
        torque = 2 * np.concatenate([state.action(each) for each in obs]).clip(-1, 1)
        from_upright = (angle + np.pi) % (2 * np.pi) - np.pi
        cost += np.mean(from_upright**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = np.clip(speed + 0.05 * (15 * np.sin(angle) + 3 * torque), -8, 8)
        angle = angle + 0.05 * speed
    return -float(cost)


def measure(work: Workload, seed: int) -> dict[str, Any]:
    fields, began = work.fields, time.perf_counter()
    state = compiled_state(  # Its networks are 2x64 with ReLU, and it updates once a step.
        work.agent,
        seed,
        STEP_LIMIT=work.steps,
        REPLAY_BUFFER_CAP=fields["buffer_size"],
        N_WARMUP_STEPS=fields["warmup_steps"],
        OPTIMIZER_ALPHA=fields["learning_rate"],
        ALPHA=1.0,
        **dict.fromkeys(("ACTOR_BATCH_SIZE", "CRITIC_BATCH_SIZE"), fields["batch_size"]),
        CRITIC_POLYAK=1 - fields["tau"],
    )
    ready = time.perf_counter()
    for _ in range(work.steps):
        state.step()
    timing = {"compile_s": ready - began, "train_s": time.perf_counter() - ready}
    score = greedy_return(state, np.random.default_rng(0))
    return {**timing, "return": score, "backend": "cpu", "peak_mb": host_mb()}


if __name__ == "__main__":
    print(json.dumps(measure(WORKLOADS[sys.argv[1]], int(sys.argv[2]))))
