"""jaxrl's side of a race: `run_jaxrl.py WORKLOAD FIRST_SEED` prints one line of JSON.

A third argument, in JSON, replaces entries of the workload.
"""

import json
import sys
import time
from typing import Any

import jax
import old_triton
from machine import usage
from workloads import WORKLOADS, Workload, random_pendulum

import jaxrl
from jaxrl import agents, envs
from jaxrl.parts.networks import MLP

# Defaults that the peers do not share.
ONLINE = {"hidden_sizes": (64, 64), "learning_rate_decay": 0}
PLAIN = {
    "ppo": ONLINE | {"normalize_reward": False, "network": "mlp"},
    "sac": ONLINE | {"temperature": 1.0},
    "td3": ONLINE,
    "dqn": ONLINE | {"n_step": 1},
    "iql": {"reward_unit": "raw", "actor_rate_decay": 0},
    "cql": {"reward_unit": "raw", "temperature": 1.0, "learning_rate_decay": 0},
}


def agent_of(work: Workload) -> jaxrl.Agent:
    fields = {} if work.has_defaults else {"normalize_obs": False} | PLAIN[work.agent]
    fields |= work.fields
    if "critic_sizes" in fields and not work.has_defaults:
        fields["critic_network"] = MLP(fields.pop("critic_sizes"), fields["activation"])
    return type(agents.preset(work.agent).agent)(**fields)


def env_and_data(work: Workload) -> tuple[jaxrl.Env, Any]:
    params = {"backend": "spring"} if work.env.startswith("brax/") else dict(work.params)
    tasks = params.pop("tasks", 0)
    env = envs.make(work.env, **params)
    if work.agent == "hiql":
        return env, jaxrl.data.collect("random", env, steps=100_000)
    offline = work.agent in ("iql", "cql")
    data = jaxrl.data.Dataset.from_arrays(**random_pendulum()) if offline else None
    return envs.multi_task([env] * tasks) if tasks else env, data


def measure(work: Workload, seed: int) -> dict[str, Any]:
    env, data = env_and_data(work)
    began = time.perf_counter()  # on every side, once the env's library is imported
    result: Any
    if work.seeds == 1:
        result = jaxrl.train(agent_of(work), env, data=data, steps=work.steps, seed=seed)
    else:
        seeds = range(seed, seed + work.seeds)
        result = jaxrl.sweep(agent_of(work), env, steps=work.steps, seeds=seeds)
    timing = result.timing
    return {
        "compile_s": time.perf_counter() - began - timing.train_s - timing.eval_s,
        "train_s": timing.train_s,
        "eval_s": timing.eval_s,
        "return": float(result.returns[..., -1].mean()),
        **usage(),
    }


if __name__ == "__main__":
    chosen = WORKLOADS[sys.argv[1]]._replace(**json.loads(sys.argv[3]) if sys.argv[3:] else {})
    jaxrl.setup(kernels=chosen.kernels)
    if jax.default_backend() == "gpu":
        old_triton.allow()
    print(json.dumps(measure(chosen, int(sys.argv[2]))))
