"""`jaxrl train`."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import numpy as np

import jaxrl
from jaxrl import agents, envs
from jaxrl._cli import data, flags
from jaxrl._core.errors import ConfigError
from jaxrl._core.struct import fields
from jaxrl._data import scores


def add_flags(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    add = parser.add_argument
    add("agent", help=f"One of: {', '.join(agents.names())}.")
    add("env", nargs="?", help="A name from `jaxrl list`. An offline agent can do without.")
    add("--steps", type=flags.count, metavar="N", help="Env steps, or offline updates: 500k, 2M.")
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--seed", type=int, metavar="S", help="Train this seed. (default: 0)")
    seeds.add_argument("--seeds", type=int, metavar="N", help="Train seeds 0 to N-1 at once.")
    add("--preset", metavar="NAME", help="Another env's preset, d4rl/locomotion or d4rl/antmaze.")
    add("--num-evals", type=int, default=10, metavar="N", help="Evaluations. (default: 10)")
    add("--eval-episodes", type=int, default=32, metavar="N", help="Episodes each. (default: 32)")
    flags.add_env_params(parser)
    add("--plot", type=Path, metavar="FILE", help="Save the learning curve, as FILE.png say.")
    add("--progress", action=argparse.BooleanOptionalAction, default=True, help="Show the bar.")
    reading = parser.add_argument_group("Offline data")
    reading.add_argument("--data", metavar="FILE", help=data.FILE_HELP)
    data.add_reading_flags(reading)
    flags.add_agent_fields(parser, _agent_type(arguments))


def _agent_type(arguments: list[str]) -> type:
    """The flags depend on the agent. `jaxrl train --help` shows those of the first."""
    for word in arguments:
        with contextlib.suppress(ConfigError):
            return type(agents.preset(word).agent)
    return type(agents.preset(agents.names()[0]).agent)


def run(options: argparse.Namespace) -> None:
    """Train an agent, starting from its preset."""
    agent, steps = agents.preset(options.agent, options.preset or options.env)
    given = vars(options)
    agent = agent.replace(**{f.name: given[f.name] for f in fields(agent) if f.name in given})
    if options.plot is not None:
        if options.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ConfigError(f"--plot {options.plot} must end in .png, .pdf or .svg.")
        flags.check_writable("--plot", options.plot)
    if options.env is None and options.env_params:
        raise ConfigError("--env-params needs an env.")
    jaxrl.setup()
    env = None if options.env is None else envs.make(options.env, **dict(options.env_params))
    dataset = data.read(options, env)
    if dataset is not None:
        print(dataset)
    common = {
        "steps": steps if options.steps is None else options.steps,
        "data": dataset,
        "num_evals": options.num_evals,
        "eval_episodes": options.eval_episodes,
        "progress": options.progress,
    }
    result: Any
    if options.seeds is None:
        result = jaxrl.train(agent, env, seed=options.seed or 0, **common)
        seeds = [result.seed]
    else:
        result = jaxrl.sweep(agent, env, seeds=options.seeds, **common)
        seeds = result.seeds

    if env is None:
        _report_metrics(result)
    else:
        _report_returns(seeds, result, scores.references(dataset) or scores.references(env.name))
    timing = result.timing
    print(
        f"Compiled in {timing.compile_s:.1f} s, trained in {timing.train_s:.1f} s "
        f"({result.steps.max() * len(seeds) / timing.train_s:,.0f} steps/s), evaluated in "
        f"{timing.eval_s:.1f} s"
    )
    if options.plot is not None:
        result.plot(options.plot)
        print(f"Learning curve: {options.plot}")


def _report_returns(seeds: list[int], result: Any, references: tuple[float, float] | None) -> None:
    finals = result.returns[..., -1].reshape(-1)
    lines = {f"seed {seed}": final for seed, final in zip(seeds, finals, strict=True)}
    if len(seeds) > 1:
        lines["median"] = np.median(finals)
    print(f"Greedy return after {result.steps.max():,} steps")
    for name, final in lines.items():
        score = references and f"  (normalised {scores.normalized_score(final, references):.1f})"
        print(f"  {name:<8} {final:10.2f}{score or ''}")


def _report_metrics(result: Any) -> None:
    last = {name: f"{values[..., -1].mean():.4g}" for name, values in result.metrics.items()}
    print(f"{f'After {result.steps.max():,} steps':<24}{'trained on':>12}{'held out':>12}")
    for name, value in last.items():
        if not name.startswith("held_out_"):
            print(f"  {name:<22}{value:>12}{last.get(f'held_out_{name}', ''):>12}")
