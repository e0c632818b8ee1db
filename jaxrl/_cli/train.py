"""`jaxrl train`, `jaxrl sweep` and `jaxrl tune`."""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl import agents
from jaxrl._cli import agent_flags, axes, data, flags, importing, names, report
from jaxrl._training import grid
from jaxrl._tuning import methods
from jaxrl._utils.errors import ConfigError

_OWN = "Or your own, as file.py:Name or package.module:Name."
_FILE = " Or a .toml file of these settings, in place of both names."


def add_train_flags(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--seed", type=int, metavar="S", help="Train this seed. (default: 0)")
    seeds.add_argument("--seeds", type=int, metavar="N", help="Train seeds 0 to N-1 at once.")
    _add_run_flags(parser)
    _add_flags(parser, arguments, "")


def add_sweep_flags(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    axes.add_grid(parser, "Axes to cross: learning_rate=1e-4,1e-3 hidden_sizes=32,64x64 env.g=5,9")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="(default: 1)")
    _add_run_flags(parser)
    _add_flags(parser, arguments, " Commas join several agents or envs." + _FILE)


def add_tune_flags(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    text = "Ranges: learning_rate=log:1e-4:1e-2 gamma=0.9:1 epochs=int:2:8 activation=tanh,relu"
    flags.add_pairs(parser, "--space", axes.span, "NAME=RANGE", text)
    add = parser.add_argument
    add("--method", default="sobol", metavar="NAME", help=f"{', '.join(methods.BY_NAME)}.")
    add("--trials", type=int, default=32, metavar="N", help="Configs to try. (default: 32)")
    add("--seeds", type=int, default=2, metavar="N", help="For each trial. (default: 2)")
    add("--test-seeds", type=int, default=10, metavar="N", help="For the winner. (default: 10)")
    add(
        "--metric",
        metavar="NAME",
        help="What to rank by, such as estimated_return. (default: return)",
    )
    add("--search-seed", type=int, default=0, metavar="S", help="Of the draws. (default: 0)")
    _add_flags(parser, arguments, _FILE)


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--stop-at", type=float, metavar="X", help="Finish once an evaluation has this return.")
    add("--eval-at-start", action=argparse.BooleanOptionalAction, help="Also evaluate at step 0.")
    add("--keep", type=flags.count_or_all, metavar="N", help="Checkpoints, or all. (default: 3)")
    text = "Also log each network's gradient, weight and update norms."
    add("--diagnostics", action=argparse.BooleanOptionalAction, help=text)
    add("--shard", metavar="I/N", help="Train only the I-th of N parts of the runs, from 0.")
    flags.add_debugging(parser)


def _add_flags(parser: argparse.ArgumentParser, arguments: list[str], note: str) -> None:
    add = parser.add_argument
    add("agent", help=f"One of: {', '.join(agents.names())}. {_OWN}{note}")
    add("env", nargs="?", help=f"A name from `jaxrl list`. {_OWN} An offline agent can do without.")
    add("--steps", type=flags.count, metavar="N", help="Env steps, or offline updates: 500k, 2M.")
    add("--preset", metavar="NAME", help="Another env's preset, or d4rl/locomotion, wsrl, ...")
    hardware = "Whose sizes the preset has, for Brax, Playground and MuJoCo. (default: auto)"
    add("--hardware", choices=["cpu", "accelerator", "auto"], default="auto", help=hardware)
    add("--init", type=Path, metavar="PATH", help="A run, sweep or policy file to start from.")
    add("--num-evals", type=int, default=10, metavar="N", help="Evaluations. (default: 10)")
    add("--eval-episodes", type=int, default=32, metavar="N", help="Episodes each. (default: 32)")
    flags.add_env_params(parser)
    add("--plot", type=Path, metavar="FILE", help="Save a figure, as FILE.png say.")
    add("--out", type=Path, metavar="DIR", help="A new folder for metrics and checkpoints.")
    add("--max-memory", metavar="SIZE", help="For the runs that train at once, such as 8GB.")
    flags.add_running(parser, devices="one for a run, all for several")
    data.add_data_flags(parser)
    is_chosen = parser.prog.split()[-1:] == arguments[:1]  # No other is to import anything.
    agent_flags.add(parser, _learners(parser, arguments if is_chosen else []))


def _learners(parser: Any, arguments: list[str]) -> list[Any]:
    """The flags depend on the agents. `jaxrl train --help` shows those of the first."""
    with_values = {flag for each in parser.flags if each.nargs != 0 for flag in each.option_strings}
    for before, word in itertools.pairwise(arguments):
        is_first = before == arguments[0]
        if word.startswith("-") or before in with_values or ("=" in word and not is_first):
            continue
        if any(map(importing.is_reference, names.split(word))):
            jaxrl.setup()  # before the user's code can make an array
            return list(map(names.agent, names.split(word)))
        with contextlib.suppress(ConfigError):
            return list(map(names.agent, names.split(word)))
        if is_first:
            break  # It is the agent, and is refused later.
    return [names.agent(agents.names()[0])]


def train(options: argparse.Namespace) -> None:
    """Train an agent, starting from its preset."""
    if options.seeds is not None:
        _run(options, jaxrl.sweep, seeds=options.seeds, max_memory=options.max_memory)
    elif options.max_memory is not None:
        raise ConfigError("--max-memory splits several runs into batches, so needs --seeds.")
    elif options.shard is not None:
        raise ConfigError("--shard splits several runs among jobs, so needs --seeds.")
    else:
        _run(options, jaxrl.train, seed=options.seed or 0)


def tune(options: argparse.Namespace) -> None:
    """Search for good values, and test the winner on fresh seeds."""
    if not options.space:
        raise ConfigError("Give the ranges to search, as in --space learning_rate=log:1e-4:1e-2.")
    space = {name: axes.as_range(name, given) for name, given in options.space}
    _check_axes(options, space)
    passed = "method", "trials", "seeds", "test_seeds", "metric", "search_seed", "max_memory"
    _run(options, jaxrl.tune, space=space, **{name: getattr(options, name) for name in passed})


def sweep(options: argparse.Namespace) -> None:
    """Train a grid of settings, or compare agents and envs, each from its preset."""
    chosen = {"agent": names.split(options.agent), "env": names.split(options.env)}
    given: dict[str, Any] = {
        "grid": dict(options.grid),
        "configs": getattr(options, "configs", None),
    }
    joined = {name: values for name, values in chosen.items() if len(values) > 1}
    _check_axes(options, given["grid"], [*joined, *(grid.ENV + n for n, _ in options.env_params)])
    configs = grid.expand(joined | given["grid"], given["configs"])
    common = {"seeds": options.seeds, "max_memory": options.max_memory}
    named = sorted({"agent", "env"} & set(itertools.chain(*configs)))
    if not named:
        return _run(options, jaxrl.sweep, **given, **common)

    _start(options)
    make = functools.cache(functools.partial(_env, options))
    find = functools.cache(names.agent)
    say_once = functools.cache(report.note)
    for config in configs:
        env = config.get("env", next(iter(chosen["env"]), None))
        name = config.get("agent", chosen["agent"][0])
        report.general_preset(find(name), options.preset or make(env), options.hardware, say_once)
        agent, steps = _preset(options, find(name), make(env), options.hardware, [config])
        config |= {"agent": agent} | ({"env": make(env)} if "env" in named else {})
        config |= {"steps": config.get("steps", steps)} if options.steps is None else {}
    env = None if "env" in named else make(options.env)
    _finish(options, jaxrl.sweep, env=env, steps=options.steps, configs=configs, **common)


def _check_axes(
    options: argparse.Namespace, varied: Iterable[str], taken: Iterable[str] = ()
) -> None:
    flags_of = {"steps": "steps"} | options._destinations
    fixed = {name for name, flag in flags_of.items() if flag in vars(options)}
    fixed -= {"steps"} if options.steps is None else set()
    if clash := sorted({*varied} & {*fixed, *taken}):
        raise ConfigError(f"{clash[0]} is both set and varied. Keep one of the two.")


def _run(options: argparse.Namespace, function: Any, **more: Any) -> None:
    learner = names.agent(options.agent)
    configs = grid.expand(more.get("grid"), more.get("configs"))
    _preset(options, learner, options.env, "cpu", configs)  # An env can take long to make.
    _start(options)
    env = _env(options, options.env)
    agent, steps = _preset(options, learner, env, options.hardware, configs)
    report.general_preset(learner, options.preset or env, options.hardware)
    _finish(options, function, agent=agent, env=env, steps=steps, **more)


def _preset(
    options: argparse.Namespace, learner: Any, env: Any, hardware: str, configs: list[grid.Config]
) -> tuple[jaxrl.Agent, int | None]:
    changes = agent_flags.given(options, learner)
    agent, steps = names.preset(learner, options.preset or env, hardware, changes)
    name = type(agent).__name__
    if options.preset and (steps is None or learner is not type(agent)):
        raise ConfigError(f"--preset needs a built-in agent or a subclass of one, not this {name}.")
    steps = steps if options.steps is None else options.steps
    if steps is None and not all("steps" in config for config in configs):
        raise ConfigError(f"{name} has no preset to take a budget from. Give --steps.")
    return agent, steps


def _env(options: argparse.Namespace, name: str | None) -> Any:
    if name is None and options.env_params:
        raise ConfigError("--env-params needs an env.")
    return None if name is None else names.env(name, dict(options.env_params))


def _start(options: argparse.Namespace) -> None:
    if options.plot is not None:
        flags.check_figure("--plot", options.plot)
    flags.setup(options)


def _finish(options: argparse.Namespace, function: Any, **given: Any) -> None:
    dataset = data.read(options, given["env"])
    if dataset is not None:
        print(dataset)
    common = {name: getattr(options, name) for name in ("num_evals", "eval_episodes", "out")}
    common |= {n: x for n, x in vars(options).items() if n in ("stop_at", "eval_at_start", "keep")}
    common |= flags.those_given(options, "init", "diagnostics", "shard", "debug", "profile")
    result = function(**given, **common, **flags.running(options), data=dataset)
    report.result(result, dataset)
    if options.plot is not None:
        result.plot(options.plot)
        print(f"Figure: {options.plot}")
