"""jaxrl's side of a race: `run_jaxrl.py WORKLOAD FIRST_SEED` prints one line of JSON."""

import json
import sys

from workloads import WORKLOADS

import jaxrl
from jaxrl import agents, envs

# Defaults that Rejax does not share.
PLAIN = {"ppo": {"normalize_reward": False}, "sac": {"temperature": 1.0}, "dqn": {"n_step": 1}}

jaxrl.setup()
work, seed = WORKLOADS[sys.argv[1]], int(sys.argv[2])
agent = getattr(agents, work.agent.upper())(
    hidden_sizes=(64, 64),
    learning_rate_decay=0,
    normalize_obs=False,
    **PLAIN[work.agent],
    **work.fields,
)
env = envs.make(work.env)
if work.seeds == 1:
    result = jaxrl.train(agent, env, steps=work.steps, seed=seed)
else:
    result = jaxrl.sweep(agent, env, steps=work.steps, seeds=range(seed, seed + work.seeds))
print(json.dumps({**result.timing._asdict(), "return": float(result.returns[..., -1].mean())}))
