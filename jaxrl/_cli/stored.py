"""`jaxrl resume`, `jaxrl eval` and `jaxrl export`."""

import argparse
from pathlib import Path

import numpy as np

import jaxrl
from jaxrl._cli import axes, data, flags, importing, lending, names, report
from jaxrl._core import Env, checks
from jaxrl._data import scores
from jaxrl._describe import labels
from jaxrl._describe.description import KEYWORDS, changes, describe
from jaxrl._evaluation import render
from jaxrl._training import ragged
from jaxrl._utils.errors import ConfigError, warn
from jaxrl.tuning import Search


def add_resume_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="The --out of an earlier command.")
    add("--steps", type=flags.count, metavar="N", help="A new total, to extend the run.")
    add("--seeds", type=int, metavar="N", help="A new total, to add seeds to a sweep.")
    axes.add_grid(parser, "Values to add to the axes of a sweep: learning_rate=3e-3")
    lending.add_flags(parser)
    flags.add_debugging(parser)
    flags.add_running(parser, devices="all")
    data.add_data_flags(parser, "The same data, if its file has moved.")


def resume(options: argparse.Namespace) -> None:
    """Finish or extend a stored run."""
    flags.setup(options)
    given = {"steps": options.steps, "data": data.read(options), **flags.running(options)}
    given |= flags.those_given(options, "seeds", "debug", "profile")
    given |= {"grid": dict(options.grid)} if options.grid else {}
    if added := sorted({"agent", "env"} & given.get("grid", {}).keys()):
        raise ConfigError(
            f"--grid cannot add an {added[0]}, which would need its own preset and budget. Train "
            "it in a new folder, and join the two with `jaxrl table`."
        )
    with lending.named(options, options.folder) as loan:
        lending.check_all_serve(options, options.folder, loan)
        result = jaxrl.resume(options.folder, **given)
    report.result(result)


def _add_policy_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--step", type=flags.count, metavar="N", help="Use the checkpoint of this step.")
    add("--best", action="store_true", help="The policy of the best evaluation, not the last.")
    add("--metric", metavar="NAME", help="What picks a sweep's best config, if not the return.")


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="A run's folder, or a policy's file.")
    lending.add_flags(parser, " One that the run does not have is where to play.")
    flags.add_env_params(parser)
    add("--episodes", type=flags.count, default=100, metavar="N", help="(default: 100)")
    add("--seed", type=int, default=0, metavar="S", help="Of the episodes. (default: 0)")
    _add_policy_flags(parser)
    text = "Record an episode as .gif or .mp4, or for Brax also as .html. (default: episode.gif)"
    add("--render", nargs="?", const="", metavar="FILE", help=text)


def evaluate(options: argparse.Namespace) -> None:
    """Score a stored policy: in a sweep or a search, every seed of the best config."""
    jaxrl.setup()
    found, used = lending.opened(options, options.path)
    if isinstance(found, jaxrl.Policy):
        title = str(options.path)
        policies = {"policy": found}
        stored = []
    else:
        runs = _runs(found, options.metric)
        title = f"{type(runs[0].agent).__name__} after {runs[0].state.steps:,} steps"
        title += ", at its best" if options.best else ""
        policies = {f"seed {x.seed}": x.best_policy if options.best else x.policy for x in runs}
        stored = checks.eval_envs(runs[0].eval_env or runs[0].env)
    env = _where_to_play(options, stored, used)
    means = [
        float(jaxrl.evaluate(policy, env, episodes=options.episodes, seed=options.seed).mean())
        for policy in policies.values()
    ]
    print(f"{title}: greedy return in {options.episodes} episodes of {env.name}")
    report.returns(list(policies), means, scores.references(env.name))
    if options.render is not None:
        name, policy = list(policies.items())[np.argsort(means)[(len(means) - 1) // 2]]
        path = options.render or f"episode{render.suffix_for(env)}"
        episode = jaxrl.render(policy, env, path, seed=options.seed)
        print(f"An episode of {name}, with a return of {episode.episode_return:.4g}: {path}")


def _where_to_play(options: argparse.Namespace, stored: list[Env], used: set[str]) -> Env:
    params = dict(options.env_params)
    given = names.split(options.env)
    if len(others := [name for name in given if name not in used]) > 1:
        raise ConfigError(f"The run has neither {others[0]} nor {others[1]}. Name one to play in.")
    if others:
        return names.env(others[0], params)
    if not stored:
        raise ConfigError(f"{options.path} names no env to play in. Pass --env.")
    if len(given) != 1 or not importing.is_reference(given[0]):
        return stored[0].replace(**params)
    found = names.own(given[0], Env)
    if not isinstance(found, type) and names.keywords_of(found, params):
        return names.env(given[0], vars(stored[0]).get(KEYWORDS, {}) | params)
    if isinstance(found, Env) and any(changes(describe(stored[0]), describe(found), ())):
        warn(f"{given[0]} has the run's stored values here. To change one, use --env-params.")
    return stored[0].replace(**params)


def _runs(found: jaxrl.Run | jaxrl.Sweep | Search, metric: str | None) -> list[jaxrl.Run]:
    if isinstance(found, jaxrl.Run):
        return [found]
    sweep = found.test if isinstance(found, Search) else found
    row = 0
    if len(sweep.configs) > 1:
        row = sweep._best(metric)[0]
        print(f"The best config is {row}: {labels.text(sweep._experiment.plain_configs[row])}")
    else:
        ragged.warn_of_shard(sweep._experiment.shard)
    seeds = [seed for seed in sweep.seeds if sweep._number(row, seed) in sweep._places]
    runs = [sweep.run(row, seed) for seed in seeds]
    return [run for run in runs if run.failure is None] or runs


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="A run's folder, or a policy's file.")
    text = "Ends in .onnx, .h (a C header), .jax (for jax.export) or .npz (for jaxrl.load_policy)."
    add("file", type=Path, metavar="FILE", help=text)
    lending.add_flags(parser)
    _add_policy_flags(parser)


def export(options: argparse.Namespace) -> None:
    """Write a stored policy as ONNX, C or JAX: in a sweep, the best config's median seed."""
    if (suffix := options.file.suffix.lower()) not in (".onnx", ".h", ".jax", ".npz"):
        raise ConfigError(f"{options.file} must end in .onnx, .h, .jax or .npz.")
    flags.check_writable("FILE", options.file)
    jaxrl.setup()
    policy = found = lending.opened(options, options.path)[0]
    if not isinstance(found, jaxrl.Policy):
        found = found.test if isinstance(found, Search) else found
        run = found if isinstance(found, jaxrl.Run) else found.best(options.metric)
        print(f"{type(run.agent).__name__}, seed {run.seed}, after {run.state.steps:,} steps")
        policy = run.best_policy if options.best else run.policy
    (policy.save if suffix == ".npz" else policy.export)(options.file)
    print(f"Policy: {options.file}")
