"""One process's part in a job on four CPU devices. test_devices.py starts it."""

import re
import shutil
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl._storage.checkpoints import Series
from jaxrl.agents import IQL, PPO, SAC
from jaxrl.envs import probes

SMALL = {"hidden_sizes": (8,), "learning_rate": 1e-2}
AGENTS = {
    "ppo": (PPO(**SMALL, num_envs=8, rollout_length=8, num_minibatches=2, epochs=2), 100),
    "sac": (SAC(**SMALL, num_envs=4, batch_size=32, buffer_size=999, warmup_steps=7), 500),
    "iql": (IQL(**SMALL, batch_size=32, tau=0.2), 500),
}
ENV = probes.Match()


def data(name):
    return jaxrl.data.collect("random", ENV, steps=300) if name == "iql" else None


def sweep(name, **options):
    agent, grid = AGENTS[name][0], {"learning_rate": [1e-3, 2e-3, 3e-3]}
    steps = 4 * agent.source().steps_per_iteration
    return jaxrl.sweep(agent, ENV, data=data(name), steps=steps, grid=grid, seeds=2, **options)


def assert_replicas_agree(folder):
    stored = Series(Path(folder) / "checkpoints").latest().arrays
    shared = [x for name, x in stored.items() if re.match("state/agent/(par|opt|obs|tar)", name)]
    assert len(shared) > 10
    assert all(len(x) == 4 and (x == x[:1]).all() for x in shared)
    assert len(np.unique(stored["state/key"], axis=0)) == 4


def main(name, processes, index, port):
    jax.config.update("jax_num_cpu_devices", 4 // processes)
    if processes > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, processes, index, coordinator_bind_address=address)
    swept = sweep(name, out="sweep")

    agent, iterations = AGENTS[name]
    steps = iterations * agent.source().steps_per_iteration
    options = {"data": data(name), "steps": steps, "devices": "all", "num_logs": 5}
    whole = jaxrl.train(agent, ENV, **options, out="run")
    assert_replicas_agree("run")
    with pytest.raises(jaxrl.ConfigError, match="already holds a run"):
        jaxrl.train(agent, ENV, **options, out="run")

    # Only the first process has callbacks, so the others must hear of this from it.
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.train(
            agent, ENV, **options, out="part", callback=lambda _: signal.raise_signal(signal.SIGINT)
        )
    if index == 0:
        shutil.copytree("part", "half")
    resumed = jaxrl.resume("part", data=data(name))
    pairs = zip(*(jax.tree.leaves(run.state.agent) for run in (whole, resumed)), strict=True)
    assert all(np.array_equal(*pair) for pair in pairs)
    obs = {"cue": [0, 1], "noise": np.zeros((2, 2))}
    print(
        swept.scores().tolist(), swept.run(2, 1).policy(obs), whole.returns[-1], whole.policy(obs)
    )


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
