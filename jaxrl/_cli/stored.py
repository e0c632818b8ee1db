"""`jaxrl resume`, `jaxrl eval` and `jaxrl export`."""

import argparse
from pathlib import Path

import numpy as np

import jaxrl
from jaxrl import envs
from jaxrl._cli import data, flags, report
from jaxrl._core import checks
from jaxrl._data import scores
from jaxrl._describe import labels
from jaxrl._evaluation import render
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import as_path
from jaxrl.tuning import Search


def add_resume_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="The --out of an earlier command.")
    add("--steps", type=flags.count, metavar="N", help="A new total, to extend the run.")
    flags.add_running(parser, devices="all")
    data.add_data_flags(parser, "The same data, if its file has moved.")


def resume(options: argparse.Namespace) -> None:
    """Finish or extend a stored run."""
    flags.setup(options)
    given = {"steps": options.steps, "data": data.read(options), **flags.running(options)}
    report.result(jaxrl.resume(options.folder, **given))


def _add_policy_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--step", type=flags.count, metavar="N", help="Use the checkpoint of this step.")
    add("--best", action="store_true", help="The policy of the best evaluation, not the last.")
    add("--metric", metavar="NAME", help="What picks a sweep's best config, if not the return.")


def _policy_file(options: argparse.Namespace) -> jaxrl.Policy | None:
    if not as_path("path", options.path).is_file():
        return None
    if options.best or options.step is not None:
        raise ConfigError("--best and --step need a run's folder, not a policy's file.")
    return jaxrl.load_policy(options.path)


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="A run's folder, or a policy's file.")
    add("--env", help="Where to play, if not where the run was evaluated.")
    flags.add_env_params(parser)
    add("--episodes", type=flags.count, default=100, metavar="N", help="(default: 100)")
    add("--seed", type=int, default=0, metavar="S", help="Of the episodes. (default: 0)")
    _add_policy_flags(parser)
    text = "Record an episode, as a GIF or for Brax as HTML. (default: episode.gif)"
    add("--render", nargs="?", const="", metavar="FILE", help=text)


def evaluate(options: argparse.Namespace) -> None:
    """Score a stored policy: in a sweep or a search, every seed of the best config."""
    jaxrl.setup()
    params = dict(options.env_params)
    env = None if options.env is None else envs.make(options.env, **params)
    if (alone := _policy_file(options)) is not None:
        title = str(options.path)
        policies = {"policy": alone}
    else:
        runs = _runs(jaxrl.load(options.path, step=options.step), options.metric)
        title = f"{type(runs[0].agent).__name__} after {runs[0].state.steps:,} steps"
        title += ", at its best" if options.best else ""
        policies = {f"seed {x.seed}": x.best_policy if options.best else x.policy for x in runs}
        if env is None and (stored := checks.eval_envs(runs[0].eval_env or runs[0].env)):
            env = stored[0].replace(**params)
    if env is None:
        raise ConfigError(f"{options.path} names no env to play in. Pass --env.")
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


def _runs(found: jaxrl.Run | jaxrl.Sweep | Search, metric: str | None) -> list[jaxrl.Run]:
    if isinstance(found, jaxrl.Run):
        return [found]
    sweep = found.test if isinstance(found, Search) else found
    row = 0
    if len(sweep.configs) > 1:
        row = sweep._best(metric)[0]
        print(f"The best config is {row}: {labels.text(sweep._experiment.plain_configs[row])}")
    seeds = [seed for seed in sweep.seeds if sweep._number(row, seed) in sweep._places]
    runs = [sweep.run(row, seed) for seed in seeds]
    return [run for run in runs if run.failure is None] or runs


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="A run's folder, or a policy's file.")
    text = "Ends in .onnx, .h (a C header), .jax (for jax.export) or .npz (for jaxrl.load_policy)."
    add("file", type=Path, metavar="FILE", help=text)
    _add_policy_flags(parser)


def export(options: argparse.Namespace) -> None:
    """Write a stored policy as ONNX, C or JAX: in a sweep, the best config's median seed."""
    if (suffix := options.file.suffix.lower()) not in (".onnx", ".h", ".jax", ".npz"):
        raise ConfigError(f"{options.file} must end in .onnx, .h, .jax or .npz.")
    flags.check_writable("FILE", options.file)
    jaxrl.setup()
    if (policy := _policy_file(options)) is None:
        found = jaxrl.load(options.path, step=options.step)
        found = found.test if isinstance(found, Search) else found
        run = found if isinstance(found, jaxrl.Run) else found.best(options.metric)
        print(f"{type(run.agent).__name__}, seed {run.seed}, after {run.state.steps:,} steps")
        policy = run.best_policy if options.best else run.policy
    (policy.save if suffix == ".npz" else policy.export)(options.file)
    print(f"Policy: {options.file}")
