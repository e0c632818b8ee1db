"""jaxrl's side of a race: `run_jaxrl.py WORKLOAD FIRST_SEED` prints one line of JSON."""

import json
import sys

from workloads import WORKLOADS

import jaxrl
from jaxrl import envs
from jaxrl.agents import PPO

jaxrl.setup()
work, seed = WORKLOADS[sys.argv[1]], int(sys.argv[2])
agent = PPO(
    learning_rate=work.learning_rate,
    learning_rate_decay=0,
    num_envs=work.num_envs,
    rollout_length=work.rollout_length,
    epochs=work.epochs,
    num_minibatches=work.num_minibatches,
    hidden_sizes=(64, 64),
    activation="tanh",
    entropy_coef=0.01,
    normalize_obs=False,
    normalize_reward=False,
)
env = envs.make(work.env)
if work.seeds == 1:
    result = jaxrl.train(agent, env, steps=work.steps, seed=seed)
else:
    result = jaxrl.sweep(agent, env, steps=work.steps, seeds=range(seed, seed + work.seeds))
print(json.dumps({**result.timing._asdict(), "return": float(result.returns[..., -1].mean())}))
