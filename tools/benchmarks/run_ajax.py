"""Ajax's side of a race: `run_ajax.py WORKLOAD FIRST_SEED` prints one line of JSON.

Its `train` traces anew at each call. So what that runs is compiled here, and timed apart.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import ajax
import jax
import jax.numpy as jnp
from ajax.evaluate import evaluate
from goals import EPISODES
from machine import usage
from workloads import WORKLOADS, Workload

PARTS = "env_args", "actor_optimizer_args", "critic_optimizer_args", "network_args", "agent_config"


def agent_of(work: Workload) -> Any:
    fields = work.fields
    layers, rate = ("64", fields["activation"]) * 2, fields["learning_rate"]
    shared = {"actor_learning_rate": rate, "critic_learning_rate": rate}
    shared |= {"actor_architecture": layers, "critic_architecture": layers}
    if work.agent == "ppo":
        return ajax.PPO(
            work.env,
            n_envs=fields["num_envs"],
            n_steps=fields["rollout_length"],
            n_epochs=fields["epochs"],
            num_minibatches=fields["num_minibatches"],
            ent_coef=fields["entropy_coef"],
            max_grad_norm=fields["max_grad_norm"],
            **shared,
        )
    starts = "learning_starts", "policy_update_start", "alpha_update_start"
    return ajax.SAC(
        work.env,
        n_envs=fields["num_envs"],
        alpha_learning_rate=rate,
        **dict.fromkeys(starts, fields["warmup_steps"]),
        **{name: fields[name] for name in ("buffer_size", "batch_size", "tau")},
        **shared,
    )


def compiled_train(
    agent: Any, steps: int, seeds: Sequence[int], logging: Any = None
) -> Callable[[], Any]:
    """It returns the seeds' actors. Without `logging`, it does not evaluate."""
    train = agent.get_make_train()(
        **{name: getattr(agent, name) for name in PARTS},
        total_timesteps=steps,
        num_episode_test=EPISODES,
        run_ids=[],
        logging_config=logging,
    )
    inputs = jax.vmap(jax.random.PRNGKey)(jnp.array(seeds)), jnp.arange(len(seeds))

    def actors(keys: jax.Array, indices: jax.Array) -> Any:
        if len(seeds) > 1:
            return jax.vmap(train)(keys, indices)[0].actor_state
        # Ajax's own `train` maps over one seed too, which only makes it start later.
        return jax.tree.map(lambda x: x[None], train(keys[0], indices[0])[0].actor_state)

    compiled = jax.jit(actors).lower(*inputs).compile()
    return lambda: compiled(*inputs)


def measure(work: Workload, seed: int) -> dict[str, Any]:
    agent, began = agent_of(work), time.perf_counter()
    train = compiled_train(agent, work.steps, range(seed, seed + work.seeds))
    ready = time.perf_counter()
    actors = jax.block_until_ready(train())
    timing = {"compile_s": ready - began, "train_s": time.perf_counter() - ready}

    def greedy_return(actor: Any) -> jax.Array:
        env = agent.env_args
        return evaluate(env.env, actor, EPISODES, jax.random.PRNGKey(0), env.env_params)[0].mean()

    return {**timing, "return": float(jax.vmap(greedy_return)(actors).mean()), **usage()}


if __name__ == "__main__":
    print(json.dumps(measure(WORKLOADS[sys.argv[1]], int(sys.argv[2]))))
