"""jaxrl's side of a race: `run_jaxrl.py WORKLOAD FIRST_SEED` prints one line of JSON."""

import json
import sys

from workloads import WORKLOADS, random_pendulum

import jaxrl
from jaxrl import agents, envs

# Defaults that the peers do not share.
ONLINE = {"hidden_sizes": (64, 64), "learning_rate_decay": 0}
PLAIN = {
    "ppo": ONLINE | {"normalize_reward": False},
    "sac": ONLINE | {"temperature": 1.0},
    "dqn": ONLINE | {"n_step": 1},
    "iql": {"reward_unit": "raw", "actor_rate_decay": 0},
    "cql": {"reward_unit": "raw", "temperature": 1.0, "learning_rate_decay": 0},
}

jaxrl.setup()
work, seed = WORKLOADS[sys.argv[1]], int(sys.argv[2])
agent = getattr(agents, work.agent.upper())(normalize_obs=False, **PLAIN[work.agent], **work.fields)
env = envs.make(work.env)
data = jaxrl.data.Dataset.from_arrays(**random_pendulum()) if work.peer == "d3rlpy" else None
if work.seeds == 1:
    result = jaxrl.train(agent, env, data=data, steps=work.steps, seed=seed)
else:
    result = jaxrl.sweep(agent, env, steps=work.steps, seeds=range(seed, seed + work.seeds))
print(json.dumps({**result.timing._asdict(), "return": float(result.returns[..., -1].mean())}))
