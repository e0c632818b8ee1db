"""Stores a tiny, half-finished run and a policy of every agent, for later releases to open.

    python tools/store_fixtures.py agents-3 [NAME ...]

Run it for each new format version, and with their names for new agents. Then add the folder to
tests/stored/format-N.tar.xz.
A folder that has been released is never made again.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxrl
from jaxrl import agents, envs, extensions
from jaxrl._storage import checkpoints
from jaxrl.sources import Mixed, Offline, Preferences

ITERATIONS = 24  # of which half are done
SIZES = {
    "hidden_sizes": (4,),
    "num_envs": 2,
    "group_size": 2,
    "rollout_length": 4,
    "num_minibatches": 2,
    "memory_size": 4,
    "batch_size": 8,
    "buffer_size": 16,
    "warmup_steps": 8,
    "num_actions": 2,
    "num_critics": 2,
    "num_atoms": 4,
    "num_models": 2,
    "num_simulations": 2,
    "num_plans": 4,
    "subgoal_steps": 2,
    "model_sizes": (4,),
    "embedding_size": 4,
    "horizon": 2,
    "sequence_length": 3,
    "burn_in": 1,
    "target_period": 2,
}
#: The env of an agent that takes neither Pendulum nor CartPole.
TASKS: dict[str, tuple[str, dict[str, Any]]] = {
    "cat": ("SafeCartPole", {"max_episode_steps": 5}),
    "ppo_lagrangian": ("SafeCartPole", {"max_episode_steps": 5}),
    "hiql": ("PointMaze", {"max_episode_steps": 5}),
    "pdmorl": ("DeepSeaTreasure", {"max_episode_steps": 5}),
    "poppy": ("jumanji/TSP-v1", {"num_cities": 4}),
    "token_grpo": ("tokens/add", {"digits": 1}),
}
#: Beside each agent's defaults: the settings that add arrays to a state.
VARIANTS: dict[str, dict[str, Any]] = {
    "dqn-prioritized": {"prioritized": True, "dueling": True, "normalize_obs": True},
    "recurrent_ppo-s5": {"memory": "s5", "share_network": True},
    "recurrent_ppo-mingru": {"memory": "mingru", "optimizer": "muon", "squash": True},
    "recurrent_ppo-transformer": {"memory": "transformer", "share_network": True},
    "recurrent_dqn-transformer": {"memory": "transformer"},
    "iql-online": {"online": True},
    "ppo-wide": {"hidden_sizes": (48, 48)},  # the optimiser keeps large arrays apart
    "ppo_lagrangian-reload": {"optimistic": True},
    "sac-pink": {"noise": "pink", "network": "simba"},
    "dqn-quantile": {"distribution": "quantile"},
    "token_grpo": {"cloning_until": 1},
    "ppo_lagrangian-novelty": {"extensions": (extensions.Novelty(),), "optimistic": True},
    "gail-novelty": {"extensions": (extensions.Novelty(),)},
    "tdmpc2": {"embedding_size": 8, "rounds": 1, "learning_rate": 0.03},
    "ppo-moore": {"network": "moore"},
    **{name: {} for name in ("ppo-plr", "ppo-space", "gumbel-self")},
}
#: The variants whose envs add arrays to a state, each from the usual env.
WRAPPED: dict[str, Any] = {
    "ppo-moore": lambda env: envs.multi_task([env, env.replace(g=5.0)]),
    "ppo-plr": lambda env: envs.curriculum(env, buffer_size=4),
    "ppo-space": lambda env: envs.curriculum(env, "space", levels={"g": [5, 10]}, round_steps=8),
    "gumbel-self": lambda env: envs.make("pgx/tic_tac_toe", opponent="self"),
}


def stop_half_way(report: Any) -> None:
    raise KeyboardInterrupt


def store(name: str, folder: Path, data: Any) -> dict[str, Any]:
    kind = type(agents.preset(name.partition("-")[0]).agent)
    sizes = {field: size for field, size in SIZES.items() if field in vars(kind())}
    agent = kind(**sizes | VARIANTS.get(name, {}))
    task = "Pendulum-v1" if jaxrl.Box in agent.action_spaces else "CartPole-v1"
    task, params = TASKS.get(name.partition("-")[0], (task, {"max_episode_steps": 5}))
    env = WRAPPED.get(name, lambda env: env)(envs.make(task, **params))
    source = agent.source()
    if name == "hiql":
        data = jaxrl.data.collect("random", env, steps=40)
        data.save(folder / "hiql.h5")
    if isinstance(source, Preferences):
        data = jaxrl.data.with_preferences(data, [0, 11], [5, 22], length=2)
    run = jaxrl.train(
        agent,
        env,
        data=data if isinstance(source, Offline | Mixed) else None,
        steps=ITERATIONS * source.for_env(env).steps_per_iteration,
        num_evals=2,
        num_logs=2,
        eval_episodes=2,
        out=folder / name,
        callback=stop_half_way,
    )
    run.policy.save(folder / f"{name}.npz")
    tidy(folder / name)
    if not isinstance(space := env.observation_space, jaxrl.Box):
        obs = jax.device_get(jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 8))[0])
    else:
        obs = np.random.default_rng(0).normal(size=(8, *space.shape)).astype("f")
    action, memory = run.policy.step(run.policy.init_memory(8), obs)
    found = {"obs": obs, "actions": np.stack([action, run.policy.step(memory, obs)[0]])}
    return {"steps": int(run.state.steps)} | jax.tree.map(np.ndarray.tolist, found)


def tidy(run: Path) -> None:
    """Keeps the newest checkpoint."""
    series = checkpoints.Series(run / "checkpoints")
    older = [series.path / str(step) for step in series.steps()[:-1]]
    for path in *older, run / "tensorboard":
        checkpoints._remove(path)


def main(folder: Path, names: list[str]) -> None:
    warnings.filterwarnings("ignore", ".*was interrupted")
    folder.mkdir(parents=True)
    data = jaxrl.data.collect("random", envs.make("Pendulum-v1", max_episode_steps=5), steps=40)
    data.save(folder / "data.h5")
    expected = {name: store(name, folder, data) for name in names}
    rows = ",\n".join(f" {json.dumps(name)}: {json.dumps(x)}" for name, x in expected.items())
    (folder / "expected.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or list(dict.fromkeys([*agents.names(), *VARIANTS])))
