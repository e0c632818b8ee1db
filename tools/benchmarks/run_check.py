"""What only a real device can show: `run_check.py NAME` prints one line of JSON."""

import json
import sys
import tempfile
import warnings
from typing import Any

import jax
import numpy as np
import old_triton
from jax.flatten_util import ravel_pytree

import jaxrl
from jaxrl import agents, envs
from jaxrl._kernels import choice


def kernels(agent: jaxrl.Agent, task: str, steps: int) -> tuple[bool, str]:
    """Each kernel is checked as it is first traced. A short sweep goes both ways, in float32."""
    keys = jax.random.split(jax.random.key(0))
    train = jaxrl.make_train(envs.make(task), steps=steps)

    def trained(key: jax.Array) -> jax.Array:
        start = train.init(agent, key)
        end = train.advance(agent, start, start.clock.horizon)[0]
        return ravel_pytree(end.agent.params)[0] - ravel_pytree(start.agent.params)[0]

    changes = []
    for setting in "fused", "xla":
        with choice.setting(setting), jax.default_matmul_precision("highest"):
            changes.append(np.asarray(jax.jit(jax.vmap(trained))(keys)))
    with choice.setting("fused"):
        jax.eval_shape(trained, keys[0])  # which checks those of the default precision
    error = np.linalg.norm(changes[0] - changes[1]) / np.linalg.norm(changes[1])
    return error < 0.02, f"The weights' changes differ from XLA's by {error:.2g} of their norm."


def learns(name: str, task: str, floor: float) -> tuple[bool, str]:
    agent, steps = agents.preset(name, task)
    sweep = jaxrl.sweep(agent, envs.make(task), steps=steps, seeds=range(1000, 1004), num_evals=1)
    score = np.median(sweep.returns[..., -1])
    return score >= floor, f"The median of 4 seeds on {task} is {score:.0f}, of at least {floor}."


def resumes() -> tuple[bool, str]:
    """The second run stops at other places than the first, inside blocks and between delays."""

    def stop(report: Any) -> None:
        if report.step >= 400:
            raise KeyboardInterrupt

    agent, env = agents.TD3(warmup_steps=130), envs.make("Pendulum-v1")
    whole = jaxrl.train(agent, env, steps=1000, num_evals=1, num_logs=1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        jaxrl.train(agent, env, steps=1000, num_evals=1, num_logs=7, out=folder, callback=stop)
        resumed = jaxrl.resume(folder)
    apart = _distance(whole.state.agent.params, resumed.state.agent.params)
    return apart == 0, f"TD3's weights after a resume differ by {apart:.2g}."


def physics() -> tuple[bool, str]:
    """Products in TensorFloat-32 would be off by 1e-3 in every one."""
    env = envs.make("brax/inverted_double_pendulum", backend="generalized")

    def played(keys: jax.Array) -> jax.Array:
        def episode(key: jax.Array) -> jax.Array:
            def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array]:
                obs, state = env.step(key, state, action)[:2]
                return state, obs

            actions = jax.random.uniform(key, (4, *env.action_space.shape), minval=-0.2, maxval=0.2)
            return jax.lax.scan(step, env.reset(key)[1], actions)[1]

        return jax.vmap(episode)(keys)

    keys, devices = jax.random.split(jax.random.key(0), 256), (jax.devices(), jax.devices("cpu"))
    apart = _distance(*(jax.jit(played)(jax.device_put(keys, each[0])) for each in devices))
    return apart < 1e-3, f"After 4 steps of Brax, observations differ from a CPU's by {apart:.2g}."


def _distance(first: Any, second: Any) -> float:
    pairs = zip(*map(jax.tree.leaves, jax.device_get((first, second))), strict=True)
    return float(np.max([np.abs(a - b).max() for a, b in pairs]))


_REPLAY = {"buffer_size": 1000, "warmup_steps": 64, "hidden_sizes": (64, 64)}
CHECKS = {
    "ppo-kernels": lambda: kernels(agents.PPO(num_envs=4, epochs=2), "CartPole-v1", 512),
    "sac-kernels": lambda: kernels(agents.SAC(**_REPLAY, layer_norm=True), "Pendulum-v1", 68),
    "dqn-kernels": lambda: kernels(agents.DQN(**_REPLAY), "CartPole-v1", 96),
    "ppo-learns": lambda: learns("ppo", "CartPole-v1", 475),
    "sac-learns": lambda: learns("sac", "Pendulum-v1", -250),
    "resume": resumes,
    "physics": physics,
}

if __name__ == "__main__":
    jaxrl.setup()
    old_triton.allow()
    passed, found = CHECKS[sys.argv[1]]()
    print(json.dumps({"passed": bool(passed), "found": found}))
