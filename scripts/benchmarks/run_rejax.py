"""Rejax's side of a race, run in its own venv. It is one jit, with a vmap over seeds."""

import json
import sys
import time

import jax
import jax.numpy as jnp
import rejax
from rejax.evaluate import evaluate
from workloads import WORKLOADS

RENAMED = {
    "rollout_length": "num_steps",
    "epochs": "num_epochs",
    "updates_per_step": "num_epochs",
    "entropy_coef": "ent_coef",
    "warmup_steps": "fill_buffer",
    "double": "ddqn",
    "epsilon_fraction": "exploration_fraction",
}

work, seed = WORKLOADS[sys.argv[1]], int(sys.argv[2])
config = {RENAMED.get(name, name): value for name, value in work.fields.items()}
if "tau" in config:
    config["polyak"] = 1 - config.pop("tau")
    config["target_update_freq"] = config.pop("target_period", 1) * config["num_envs"]
algorithm = getattr(rejax, work.agent.upper()).create(
    env=work.env,
    agent_kwargs={"activation": config.pop("activation")},  # its networks are 2x64 by default
    total_timesteps=work.steps,
    eval_freq=work.steps,
    skip_initial_evaluation=True,
    **config,
)
algorithm = algorithm.replace(eval_callback=lambda *_: ())  # evaluation is timed on neither side


def train(key):
    state = algorithm.train(key)[0]
    return (state.q_ts if work.agent == "dqn" else state.actor_ts).params


def greedy_return(params):
    def act(obs, key):
        if work.agent == "dqn":
            return algorithm.agent.apply(params, obs[None])[0].argmax()
        policy = algorithm.actor.apply(params, obs[None], method="_action_dist")
        if work.agent == "sac":
            return jnp.tanh(policy.mode()[0]) * algorithm.action_space.high
        return policy.mode()[0]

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
