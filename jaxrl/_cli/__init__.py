"""The command line."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import jaxrl
from jaxrl import agents, envs
from jaxrl._cli import data, flags, results, stored, train
from jaxrl._cli.settings import Settings
from jaxrl._parallel import compiled
from jaxrl._utils.errors import CheckpointError, ConfigError, NonFiniteError, unknown, warn
from jaxrl.agents._catalog import agent_class


class _Parser(argparse.ArgumentParser):
    """Raises its errors, and lists its `flags`, which argparse keeps to itself."""

    commands: Any = None

    def __init__(self, **options: Any) -> None:
        self.flags: list[argparse.Action] = []
        self._recording(self)
        super().__init__(**options, allow_abbrev=False)
        self.set_defaults(parser=self)

    def add_argument_group(self, *args: Any, **options: Any) -> Any:
        return self._recording(super().add_argument_group(*args, **options))

    def add_mutually_exclusive_group(self, **options: Any) -> Any:
        return self._recording(super().add_mutually_exclusive_group(**options))

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")

    def _recording(self, group: Any) -> Any:
        add = group.add_argument

        def add_argument(*args: Any, **options: Any) -> argparse.Action:
            self.flags.append(add(*args, **options))
            return self.flags[-1]

        group.add_argument = add_argument
        return group


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(f"jaxrl: {text}", file=sys.stderr)
            options = _parse(arguments)
            options.run(options)
        sys.stdout.flush()
    except ConfigError as error:
        print(f"jaxrl: {error}", file=sys.stderr)
        return 2
    except (CheckpointError, NonFiniteError) as error:
        if isinstance(error, CheckpointError) and error.result is not None:
            print(error.result)
        print(f"jaxrl: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jaxrl: interrupted.", file=sys.stderr)
        if argv is None and compiled.is_compiling():  # which Python would wait for
            sys.stdout.flush()
            os._exit(130)
        return 130
    except BrokenPipeError:  # as in `jaxrl list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    settings = None
    files = [word for word in arguments if word.lower().endswith(".toml")]
    if arguments[:1] in (["sweep"], ["tune"]) and files:
        settings = Settings.read(Path(files[0]))
        arguments.remove(files[0])
        arguments[1:1] = settings.positionals
    parser = _parser(arguments)
    level = parser
    for word in arguments:
        if level.commands is None or word.startswith("-"):
            break
        if word not in level.commands.choices:
            raise unknown("command", word, level.commands.choices)
        level = level.commands.choices[word]
    if settings is not None:  # so that a flag overrides the file
        level.set_defaults(**settings.defaults(level.flags))
    options, extra = parser.parse_known_args(arguments)
    if extra:
        known = [name for action in options.parser.flags for name in action.option_strings]
        raise unknown("option", extra[0].partition("=")[0], known)
    _warn_of_repeats(options.parser, arguments)
    options.arguments = arguments
    return options


def _warn_of_repeats(parser: _Parser, arguments: list[str]) -> None:
    """They are allowed, since a script may override its usual flags by adding others."""
    given = [word.partition("=")[0] for word in arguments]
    for action in parser.flags:
        count = sum(word in action.option_strings for word in given)
        if count > 1 and not isinstance(action, flags.Pairs):
            warn(f"{action.option_strings[0]} is given {count} times. Only the last counts.")


def _parser(arguments: list[str]) -> _Parser:
    """The flags of a command that trains depend on the agents among `arguments`."""
    parser = _Parser(prog="jaxrl", description="Reinforcement learning, compiled end to end.")
    parser.add_argument("--version", action="version", version=jaxrl.__version__)
    commands = parser.commands = parser.add_subparsers(dest="command", required=True)

    def add(group: Any, name: str, run: Any) -> argparse.ArgumentParser:
        command = group.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        return command

    train.add_train_flags(add(commands, "train", train.train), arguments)
    train.add_sweep_flags(add(commands, "sweep", train.sweep), arguments)
    train.add_tune_flags(add(commands, "tune", train.tune), arguments)
    stored.add_resume_flags(add(commands, "resume", stored.resume))
    stored.add_eval_flags(add(commands, "eval", stored.evaluate))
    stored.add_export_flags(add(commands, "export", stored.export))
    for name, (run, add_flags) in results.COMMANDS.items():
        add_flags(add(commands, name, run))
    text = "Describe or collect a data set."
    on_data = commands.add_parser("data", help=text, description=text)
    data_commands = on_data.commands = on_data.add_subparsers(dest="command", required=True)
    data.add_info_flags(add(data_commands, "info", data.info))
    data.add_collect_flags(add(data_commands, "collect", data.collect))
    add(commands, "list", _list)
    return parser


def _list(options: argparse.Namespace) -> None:
    """List agents and envs."""
    print("Agents")
    for name in agents.names():
        summary = agent_class(name).__doc__ or ""
        print(f"  {name:<15}{summary.splitlines()[0]}")
    print("Environments")
    for name in envs.names():
        print(f"  {name}")
    for extra in "playground", "gymnasium", "envpool", *envs._SUITES:
        print(f"  {extra + '/<name>':<20}with the extra {extra}")
