"""Rejax's side of a race, with a gymnax of its own. It is one jit, with a vmap over seeds."""

import json
import sys
import time
from typing import Any

import jax
import jax.numpy as jnp
import rejax
from goals import EPISODES
from machine import usage
from rejax.evaluate import evaluate
from workloads import WORKLOADS, Workload

RENAMED = {
    "rollout_length": "num_steps",
    "epochs": "num_epochs",
    "updates_per_step": "num_epochs",
    "entropy_coef": "ent_coef",
    "warmup_steps": "fill_buffer",
    "double": "ddqn",
    "epsilon_fraction": "exploration_fraction",
    "normalize_obs": "normalize_observations",
}


def algorithm_of(work: Workload) -> Any:
    config = {RENAMED.get(name, name): value for name, value in work.fields.items()}
    if "tau" in config:
        config["polyak"] = 1 - config.pop("tau")
        config["target_update_freq"] = config.pop("target_period", 1) * config["num_envs"]
    sizes = config.pop("hidden_sizes", None), config.pop("critic_sizes", None)
    algorithm = getattr(rejax, work.agent.upper()).create(
        env=work.env,
        env_params={"backend": "spring"} if work.env.startswith("brax/") else {},
        agent_kwargs={"activation": config.pop("activation")},  # its networks are 2x64 by default
        total_timesteps=work.steps,
        eval_freq=work.steps,
        skip_initial_evaluation=True,
        **config,
    )
    if sizes[0]:
        algorithm = algorithm.replace(
            actor=algorithm.actor.clone(hidden_layer_sizes=sizes[0]),
            critic=algorithm.critic.clone(hidden_layer_sizes=sizes[1]),
        )
    return algorithm.replace(eval_callback=lambda *_: ())  # evaluation is timed on neither side


def params_of(state: Any) -> Any:
    return (state.q_ts if hasattr(state, "q_ts") else state.actor_ts).params


def greedy_return(algorithm: Any, params: Any, key: jax.Array, statistics: Any = None) -> jax.Array:
    """Rejax's own evaluation samples its actions. `statistics` are those of its normaliser."""

    def act(obs: jax.Array, key: jax.Array) -> jax.Array:
        if algorithm.normalize_observations:
            obs = algorithm.normalize_obs(statistics, obs)
        if isinstance(algorithm, rejax.DQN):
            return algorithm.agent.apply(params, obs[None])[0].argmax()
        mode = algorithm.actor.apply(params, obs[None], method="_action_dist").mode()[0]
        if algorithm.discrete:
            return mode
        high = algorithm.action_space.high
        return jnp.tanh(mode) * high if isinstance(algorithm, rejax.SAC) else mode.clip(-high, high)

    return evaluate(act, key, algorithm.env, algorithm.env_params, EPISODES)[1].mean()


def measure(work: Workload, seed: int) -> dict[str, Any]:
    algorithm = algorithm_of(work)

    def train(key):
        return params_of(algorithm.train(key)[0])

    def score(params):
        return greedy_return(algorithm, params, jax.random.PRNGKey(0))

    keys = jnp.stack([jax.random.PRNGKey(seed + i) for i in range(work.seeds)])
    if work.seeds == 1:
        keys = keys[0]
    else:
        train, score = jax.vmap(train), jax.vmap(score)

    began = time.perf_counter()
    compiled = jax.jit(train).lower(keys).compile()
    ready = time.perf_counter()
    params = jax.block_until_ready(compiled(keys))
    timing = {"compile_s": ready - began, "train_s": time.perf_counter() - ready}
    return {**timing, "return": float(jax.jit(score)(params).mean()), **usage()}


if __name__ == "__main__":
    print(json.dumps(measure(WORKLOADS[sys.argv[1]], int(sys.argv[2]))))
