"""The command line."""

import argparse
import ast
import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import jaxrl
from jaxrl import agents, envs
from jaxrl._core.errors import ConfigError, unknown
from jaxrl._core.struct import fields, type_names

_COMMANDS = {"train": "Train an agent, starting from its preset.", "list": "List agents and envs."}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        options, agent_type = _parse(arguments)
        if options.command == "train":
            _train(options, agent_type)
        else:
            _list()
        sys.stdout.flush()
    except ConfigError as error:
        print(f"jaxrl: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("jaxrl: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `jaxrl list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parse(arguments: list[str]) -> tuple[argparse.Namespace, Any]:
    parser = _Parser(prog="jaxrl", description="Reinforcement learning, compiled end to end.")
    parser.add_argument("--version", action="version", version=jaxrl.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    subparsers = {
        name: commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        for name, text in _COMMANDS.items()
    }
    if arguments and not arguments[0].startswith("-") and arguments[0] not in _COMMANDS:
        raise unknown("command", arguments[0], _COMMANDS)

    # The flags depend on the agent. `jaxrl train --help` shows those of the first.
    named = [word for word in arguments if word.lower() in agents.names()]
    agent_type = type(agents.preset((named or agents.names())[0]).agent)
    _add_train_flags(subparsers["train"])
    _add_agent_flags(subparsers["train"], agent_type)

    options, extra = parser.parse_known_args(arguments)
    if extra:
        flags = subparsers[options.command]._option_string_actions
        raise unknown("option", extra[0].partition("=")[0], flags)
    return options, agent_type


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("agent", help=f"One of: {', '.join(agents.names())}.")
    add("env", help="A name from `jaxrl list`.")
    add("--steps", type=_count, metavar="N", help="Env steps per run, such as 500k or 2M.")
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--seed", type=int, metavar="S", help="Train this seed. (default: 0)")
    seeds.add_argument("--seeds", type=int, metavar="N", help="Train seeds 0 to N-1 at once.")
    add("--num-evals", type=int, default=10, metavar="N", help="Evaluations. (default: 10)")
    add("--eval-episodes", type=int, default=32, metavar="N", help="Episodes each. (default: 32)")
    add(
        "--env-params",
        nargs="+",
        action="extend",
        type=_assignment,
        default=[],
        metavar="NAME=VALUE",
        help="Keywords of envs.make, such as backend=spring.",
    )
    add("--plot", type=Path, metavar="FILE", help="Save the learning curve, as FILE.png say.")
    add("--progress", action=argparse.BooleanOptionalAction, default=True, help="Show the bar.")


def _add_agent_flags(parser: argparse.ArgumentParser, agent_type: Any) -> None:
    group = parser.add_argument_group(
        f"{agent_type.__name__} fields", "The env's preset overrides these defaults."
    )
    for spec in fields(agent_type):
        text = f"{spec.metadata.get('help', '')} (default: {spec.default})".replace("%", "%%")
        flag = "--" + spec.name.replace("_", "-")
        group.add_argument(flag, help=text, default=argparse.SUPPRESS, **_parsing(spec))


def _parsing(spec: dataclasses.Field[Any]) -> dict[str, Any]:
    """How argparse is to read a field, going by its annotation."""
    types = type_names(spec)
    if "bool" in types:
        return {"action": argparse.BooleanOptionalAction}
    if "tuple[int, ...]" in types:
        return {"type": int, "nargs": "*", "metavar": "N"}
    kind, metavar = (
        (float, "X") if "float" in types else (_count, "N") if "int" in types else (str, "NAME")
    )

    def convert(text: str) -> Any:
        return None if text.lower() == "none" and "None" in types else kind(text)

    convert.__name__ = "number"  # argparse names the type in its message
    return {"type": convert, "metavar": metavar}


def _count(text: str) -> int:
    match = re.fullmatch(r"(-?\d+(?:_\d+)*(?:\.\d+)?(?:e\d{1,2})?)([kmb]?)", text.lower())
    value = Decimal(match[1]) * 1000 ** " kmb".index(match[2] or " ") if match else None
    if value is None or value != int(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 20000, 500k or 1.5M")
    return int(value)


def _assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (SyntaxError, ValueError):
        return name, value


def _train(options: argparse.Namespace, agent_type: Any) -> None:
    agent, steps = agents.preset(options.agent, options.env)
    given = vars(options)
    agent = agent.replace(**{f.name: given[f.name] for f in fields(agent_type) if f.name in given})
    if options.plot is not None:
        _check_plot_path(options.plot)
    jaxrl.setup()
    env = envs.make(options.env, **dict(options.env_params))
    common = {
        "steps": steps if options.steps is None else options.steps,
        "num_evals": options.num_evals,
        "eval_episodes": options.eval_episodes,
        "progress": options.progress,
    }
    result: Any
    if options.seeds is None:
        result = jaxrl.train(agent, env, seed=options.seed or 0, **common)
        _report([result.seed], result)
    else:
        result = jaxrl.sweep(agent, env, seeds=options.seeds, **common)
        _report(result.seeds, result)
    if options.plot is not None:
        result.plot(options.plot)
        print(f"Learning curve: {options.plot}")


def _check_plot_path(path: Path) -> None:
    """Now, because after training it would be too late."""
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ConfigError(f"--plot {path} must end in .png, .pdf or .svg.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"--plot {path} must be a file in a folder that exists and is writable.")


def _report(seeds: list[int], result: Any) -> None:
    finals, steps, timing = result.returns[..., -1].reshape(-1), result.steps.max(), result.timing
    print(f"Greedy return after {steps:,} steps")
    for seed, final in zip(seeds, finals, strict=True):
        print(f"  {f'seed {seed}':<8} {final:10.2f}")
    if len(seeds) > 1:
        print(f"  {'median':<8} {np.median(finals):10.2f}")
    print(
        f"Compiled in {timing.compile_s:.1f} s, trained in {timing.train_s:.1f} s "
        f"({steps * len(seeds) / timing.train_s:,.0f} steps/s), evaluated in {timing.eval_s:.1f} s"
    )


def _list() -> None:
    print("Agents")
    for name in agents.names():
        summary = type(agents.preset(name).agent).__doc__ or ""
        print(f"  {name:<8}{summary.splitlines()[0]}")
    print("Environments")
    for name in envs.names():
        print(f"  {name}")
