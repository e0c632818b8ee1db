"""Rejax's side of a race, run in its own venv. It is one jit, with a vmap over seeds."""

import json
import sys
import time

import jax
import jax.numpy as jnp
import rejax
from rejax.evaluate import evaluate
from workloads import WORKLOADS

work, seed = WORKLOADS[sys.argv[1]], int(sys.argv[2])
algorithm = rejax.PPO.create(
    env=work.env,
    agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
    learning_rate=work.learning_rate,
    num_envs=work.num_envs,
    num_steps=work.rollout_length,
    num_epochs=work.epochs,
    num_minibatches=work.num_minibatches,
    ent_coef=0.01,
    max_grad_norm=0.5,
    total_timesteps=work.steps,
    eval_freq=work.steps,
    skip_initial_evaluation=True,
).replace(eval_callback=lambda *_: ())  # evaluation is not timed on either side


def train(key):
    return algorithm.train(key)[0].actor_ts.params


def greedy_return(params):
    def act(obs, key):
        return algorithm.actor.apply(params, obs[None], method="_action_dist").mode()[0]

    return evaluate(act, jax.random.PRNGKey(0), algorithm.env, algorithm.env_params, 32)[1].mean()


keys = jnp.stack([jax.random.PRNGKey(seed + i) for i in range(work.seeds)])
if work.seeds == 1:
    keys = keys[0]
else:
    train, greedy_return = jax.vmap(train), jax.vmap(greedy_return)

began = time.perf_counter()
compiled = jax.jit(train).lower(keys).compile()
ready = time.perf_counter()
params = jax.block_until_ready(compiled(keys))
timing = {"compile_s": ready - began, "train_s": time.perf_counter() - ready}
print(json.dumps({**timing, "return": float(jax.jit(greedy_return)(params).mean())}))
