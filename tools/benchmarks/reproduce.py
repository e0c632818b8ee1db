"""Trains presets on seeds that were not used in tuning, and writes docs/results.md.

Each row runs in a fresh process with an empty compilation cache, and is written as it ends.
"""

import argparse
import fnmatch
import json
import multiprocessing
import subprocess
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import locomotion
import numpy as np
import peers
import results_page
import studies
import tasks
from machine import hardware
from results_rows import (
    COLLECTED,
    CRAFTAX,
    D4RL,
    GPT2,
    LOCOMOTION,
    OBJECTIVES,
    POLICIES,
    ROWS,
    SCRIPTED,
    TABLES,
    Row,
)

import jaxrl
from jaxrl import agents, envs, extensions
from jaxrl.parts.schedules import Linear

FIRST_SEED = 1000  # tuning used lower ones


def measure(row: Row, file: Path | None, scratch: Path) -> dict[str, Any]:
    """By the names of rows: this one, or all those of its sweep."""
    jax.config.update("jax_compilation_cache_dir", tempfile.mkdtemp(dir=scratch))
    jaxrl.setup()
    if row.env == GPT2:
        runs = studies.language_model(GPT2, seeds_of(row), row.episodes)
        return {row.name: plain(summary([runs]) | {"start": [run.returns[0] for run in runs]})}
    env, eval_env = tasks.env_of(row)
    data = None
    if row in OBJECTIVES:
        names = [each.fields["objective"] for each in OBJECTIVES]
        sweep = studies.objectives(env, names, seeds_of(row), row.episodes)
        whole = summary([[sweep]]) | {"seconds": sum(sweep.timing) / len(names)}
        return {
            each.name: plain(whole | {"start": x[:, 0], "early": x[:, 1], "scores": x[:, -1]})
            for each, x in zip(OBJECTIVES, sweep.returns, strict=True)
        }
    if row.data is not None:
        warnings.filterwarnings("ignore", ".*does not say why")
        data = jaxrl.data.load(data_file(row, file, scratch))
    if row.peer is not None:
        found = by_d3rlpy(row, env, data, Path(tempfile.mkdtemp(dir=scratch)))
    else:
        results = trained(row, env, eval_env, labelled(row, data))
        found = summary(results) | beside(row, env, results[-1][0])
        if row.has_curve:
            curves = np.vstack([np.reshape(x.returns, (-1, 5)) for x in results[-1]])
            found["curve"] = curves.mean(axis=0)
    if data is not None and row.data != "walks":  # whose episodes have many goals
        found["baseline"] = data.episode_returns.mean()
        if (row.env, row.data) in LOCOMOTION:
            found["best_fifth"] = locomotion.best_fifth(data)
    if row.data in D4RL:
        found |= {n: jaxrl.data.normalized_score(found[n], row.env) for n in ("scores", "baseline")}
    return {row.name: plain(found)}


def seeds_of(row: Row) -> list[int]:
    return list(range(FIRST_SEED, FIRST_SEED + row.seeds))


def summary(phases: list[list[Any]]) -> dict[str, Any]:
    return {
        "scores": np.concatenate([np.ravel(each.returns[..., -1]) for each in phases[-1]]),
        "steps": phases[-1][0].steps.max(),
        "seconds": sum(sum(each.timing) for phase in phases for each in phase),
    }


def plain(found: dict[str, Any]) -> dict[str, Any]:
    return {name: np.round(np.float64(x), 3).tolist() for name, x in found.items()} | {
        "steps": int(found["steps"]),
        "seconds": round(found["seconds"]),
        "machine": f"{hardware()}, with jax {jax.__version__}",
    }


def labelled(row: Row, data: Any) -> Any:
    if row.labels is not None:
        return jaxrl.data.label_rewards(data, locomotion.best_episode(data), row.labels)
    return studies.compared(data, row.comparisons, FIRST_SEED) if row.comparisons else data


def beside(row: Row, env: jaxrl.Env, sweep: Any) -> dict[str, Any]:
    """The columns that only some tables have."""
    runs = (sweep.run(0, seed) for seed in seeds_of(row))
    if row in TABLES["defaults"]:
        return {"baseline": unskilled(env, row.episodes)}
    if row in TABLES["suites"] + TABLES["goals"]:
        return in_depth(row, env, list(runs))
    if row in TABLES["constraints"]:
        options = {"episodes": row.episodes, "seed": FIRST_SEED, "greedy": False, "info": True}
        played = [jaxrl.evaluate(run.policy, env, **options) for run in runs]
        columns = {"sampled": "return", "cost": "total_cost"}
        return {name: [each[key].mean() for each in played] for name, key in columns.items()}
    if row.goal is not None:
        return {"to_goal": [min(x.steps[x.returns >= row.goal], default=np.nan) for x in runs]}
    if row.env == "pgx/connect_four" and row.agent == "gumbel":
        return {"simulator_steps": sweep.steps.max() * next(runs).agent.num_simulations}
    if row.agent == "poppy":
        return studies.gaps(env, list(runs), FIRST_SEED)
    return tasks.columns(row, runs, FIRST_SEED)


def trained(row: Row, env: jaxrl.Env, eval_env: Any, data: Any) -> list[list[Any]]:
    """The runs or sweeps of each phase."""
    seeds = seeds_of(row)
    hardware = "accelerator" if row.data in D4RL else "cpu"
    kind = tasks.GCBC if row.agent == "gcbc" else row.agent
    agent, steps = agents.preset(kind, row.preset or env, hardware=hardware)
    evals = (
        (100 if row.agent == "token_grpo" else 300)
        if row.goal is not None
        else 5
        if row.has_curve
        else 1
    )
    shared = {"num_evals": evals, "eval_episodes": row.episodes, "eval_env": eval_env}
    shared["diagnostics"] = row.agent == "sac_flow"
    fields = dict(row.fields)
    if fields.get("extensions") == "Teacher":  # which is the preset, trained on another seed
        teacher = jaxrl.train(agent, env, steps=steps, seed=FIRST_SEED - 1).policy
        fields["extensions"] = [extensions.Teacher(teacher, weight=Linear(start=1.0, fraction=0.5))]
    elif "extensions" in fields:
        fields["extensions"] = [getattr(extensions, fields["extensions"])()]
    agent = agent.replace(**fields)
    options = {"steps": row.steps or steps, **shared}
    if row.after is not None:
        earlier, updates = agents.preset(row.after, row.preset)
        first = jaxrl.sweep(earlier, env, steps=updates, seeds=seeds, data=data, **shared)
        runs = [jaxrl.train(agent, env, seed=s, init=first.run(0, s), **options) for s in seeds]
        return [[first], runs]
    if len(seeds) == 1 or row.env.startswith(("gymnasium/", "envpool/")):
        return [[jaxrl.train(agent, env, seed=seed, data=data, **options) for seed in seeds]]
    return [[jaxrl.sweep(agent, env, seeds=seeds, data=data, **options)]]


def by_d3rlpy(row: Row, env: jaxrl.Env, data: Any, folder: Path) -> dict[str, Any]:
    """Its policies are evaluated here, as ours are."""
    (agent, steps), python = agents.preset(row.agent, row.preset), peers.setting_of("d3rlpy")[0]
    (folder / "settings.json").write_text(json.dumps(vars(agent) | {"steps": steps}))
    columns = "obs", "action", "reward", "terminated", "truncated"
    np.savez(folder / "data.npz", **{name: getattr(data, name) for name in columns})
    script, scores, start = Path(__file__).with_name("fit_d3rlpy.py"), [], time.perf_counter()
    for seed in seeds_of(row):
        subprocess.run([python, script, folder, str(seed)], check=True, stdout=subprocess.DEVNULL)
        stored = dict(np.load(folder / "policy.npz"))

        def policy(obs: Any, stored: Any = stored) -> jax.Array:
            x = (obs - stored["mean"]) / stored["std"]
            for i in range(0, 2 * len(agent.hidden_sizes) + 2, 2):
                x = (jax.nn.relu(x) if i else x) @ stored[f"arr_{i}"] + stored[f"arr_{i + 1}"]
            return jnp.tanh(x)

        np.testing.assert_allclose(policy(data.obs[:100]), stored["actions"], atol=1e-4)
        scores.append(jaxrl.evaluate(policy, env, episodes=row.episodes, seed=seed).mean())
    return {"scores": scores, "steps": steps, "seconds": time.perf_counter() - start}


def data_file(row: Row, given: Path | None, scratch: Path) -> Path:
    """`given` is a file of others: a data set, or the policies that collect one."""
    if (iterations := LOCOMOTION.get((row.env, row.data))) is None:
        return given or collected(row.data, scratch)
    if not (file := scratch / f"{given.stem}-{row.data}.h5").exists():
        locomotion.played(row.env, given, iterations, FIRST_SEED).save(file)
    return file


def collected(name: str, scratch: Path) -> Path:
    if not (file := scratch / f"{name}.h5").exists() and name in SCRIPTED:
        script, size = SCRIPTED[name]
        getattr(tasks, script)(size, FIRST_SEED).save(file)
    elif not file.exists():
        env_name, agent, training, steps, greedy = COLLECTED[name]
        env, policy = envs.make(env_name), "random"
        if agent is not None:
            options = {"steps": training, "seed": FIRST_SEED, "num_evals": 1}
            policy = jaxrl.train(agents.preset(agent, env).agent, env, **options).policy
        jaxrl.data.collect(policy, env, steps=steps, seed=FIRST_SEED, greedy=greedy).save(file)
    return file


def unskilled(env: jaxrl.Env, episodes: int) -> float:
    """The return of random actions, or with box actions that of doing nothing if it is higher."""
    episode = len(jaxrl.data.collect("random", env, steps=2_000).episode_returns)
    steps = min(2_000 * 10 * episodes // episode, 10**8 // np.prod(env.observation_space.shape))
    returns = [jaxrl.data.collect("random", env, steps=int(steps)).episode_returns[:-1].mean()]
    if isinstance(space := env.action_space, jaxrl.Box):
        idle = jaxrl.evaluate(lambda obs: jnp.zeros(space.shape), env, episodes=1000)
        returns.append(idle.mean())
    return float(max(returns))


def in_depth(row: Row, env: jaxrl.Env, runs: list[jaxrl.Run]) -> dict[str, Any]:
    """The returns of sampled actions and of random legal ones, and what else the env reports."""
    spec = jaxrl.Spec.of(env)

    def at_random(obs: Any, key: jax.Array) -> jax.Array:
        allowed = obs["action_mask"] if spec.has_mask else jnp.ones(spec.action.n, bool)
        return jax.random.categorical(key, jnp.where(allowed, 0, -jnp.inf))

    def nearest(obs: Any) -> jax.Array:
        offsets = obs["coordinates"] - obs["coordinates"][obs["position"]]
        return jnp.where(obs["action_mask"], (offsets**2).sum(axis=1), jnp.inf).argmin()

    def played(policy: Any, greedy: bool = False, episodes: int = row.episodes) -> dict[str, Any]:
        options = {"episodes": episodes, "seed": FIRST_SEED, "greedy": greedy, "info": True}
        return jax.tree.map(np.mean, jaxrl.evaluate(policy, env, **options))

    sampled, random = [played(run.policy) for run in runs], played(at_random, episodes=500)
    found = {"sampled": [each["return"] for each in sampled], "baseline": random["return"]}
    if "TSP" in row.env:
        found["nearest_neighbour"] = played(nearest, episodes=10_000)["return"]
    if "final_is_success" in random:
        found["success"] = [played(run.policy, greedy=True)["final_is_success"] for run in runs]
    for name in random if row.env == CRAFTAX else ():
        if name.startswith("final_Achievements/"):  # as logged, in the last tenth of training
            logged = np.mean([run.metrics[name][-10:] for run in runs])
            found[name.removeprefix("final_")] = [logged, random[name]]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    text = f"Rows, patterns such as 'ppo:*', or tables: {', '.join(TABLES)}. (default: all)"
    parser.add_argument("rows", nargs="*", default=["*"], help=text)
    parser.add_argument(
        "--data", type=Path, help="A folder that holds others' data sets and policies."
    )
    parser.add_argument("--missing", action="store_true", help="Only rows that are unmeasured.")
    parser.add_argument("--docs", type=Path, default=Path(__file__).resolve().parents[2] / "docs")
    options, chosen = parser.parse_args(), {}
    for pattern in options.rows:
        rows = TABLES.get(pattern) or [ROWS[name] for name in fnmatch.filter(ROWS, pattern)]
        if not rows:
            parser.error(f"{pattern} matches no row of docs/results.md")
        chosen |= {row.name: row for row in rows}

    with tempfile.TemporaryDirectory() as scratch:
        found: dict[str, Any] = {}
        for name, row in chosen.items():
            if name in found or (options.missing and name in results_page.read(options.docs)):
                continue
            file = None
            if row.data is not None and row.data not in COLLECTED | SCRIPTED:
                wanted = POLICIES[row.env] if (row.env, row.data) in LOCOMOTION else row.data
                file = options.data and next(options.data.rglob(wanted), None)
                if file is None:
                    print(f"{name}: skipped, as --data does not hold {wanted}.")
                    continue
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    found = fresh.submit(measure, row, file, Path(scratch)).result()
            except (jaxrl.ConfigError, jaxrl.NonFiniteError, peers.Unavailable) as error:
                print(f"{name}: skipped. {error}")
                continue
            results_page.write(options.docs, results_page.read(options.docs) | found)
            for each, new in found.items():
                print(f"{each}: {new['scores']} in {new['seconds']} s", flush=True)
    results_page.write(options.docs, results_page.read(options.docs))


if __name__ == "__main__":
    main()
