"""Flags that several commands share, and the types of their values."""

import argparse
import ast
import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl._kernels.choice import SETTINGS
from jaxrl._parallel.setup import PRECISIONS
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import as_path
from jaxrl.loggers import WandB


class Pairs(argparse.Action):
    """Gathers (name, value) pairs. They override those of a file, but not one another."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        pairs = [*(getattr(options, self.dest) or []), *values]
        check_distinct(str(flag), [name for name, _ in pairs[len(self.default or []) :]])
        setattr(options, self.dest, pairs)


def check_distinct(where: str, names: list[str]) -> None:
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(
            f"{where} gives {repeated[0]} twice, and only the last would count. Give it once, "
            "with all its values if it takes several."
        )


def add_pairs(parser: argparse.ArgumentParser, flag: str, kind: Any, form: str, text: str) -> None:
    parser.add_argument(
        flag, nargs="+", action=Pairs, type=kind, default=[], metavar=form, help=text
    )


def add_env_params(parser: argparse.ArgumentParser) -> None:
    text = "Keywords of envs.make, such as backend=spring, or of your own class or function."
    add_pairs(parser, "--env-params", assignment, "NAME=VALUE", text)


def add_running(parser: argparse.ArgumentParser, devices: str) -> None:
    """Flags that bear on how a job runs, and not on what it is."""
    add = parser.add_argument
    add(
        "--checkpoint-every",
        type=_period,
        metavar="T",
        help="A time (30s, 10m, 2h) or steps (100k, 1M). (default: 60s, or less often if slow)",
    )
    add("--devices", type=count_or_all, metavar="N", help=f"A count, or all. (default: {devices})")
    add("--kernels", choices=SETTINGS, default="auto", help="Fused GPU kernels. (default: auto)")
    add("--matmul-precision", choices=PRECISIONS, help="JAX's. Only highest is full float32.")
    add("--tensorboard", action=argparse.BooleanOptionalAction, help="Write events in the folder.")
    add("--wandb", metavar="PROJECT", help="Also log to this Weights & Biases project.")
    add("--progress", action=argparse.BooleanOptionalAction, default=True, help="Show the bar.")


def add_debugging(parser: argparse.ArgumentParser) -> None:
    text = "At the first NaN, name the operation and the line that made it."
    parser.add_argument("--debug", action=argparse.BooleanOptionalAction, help=text)
    text = "Write a JAX profiler trace of a few iterations there."
    parser.add_argument("--profile", type=Path, metavar="DIR", help=text)


def those_given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """As keywords, those of these flags that the command has and the user gave."""
    found = {name: getattr(options, name, None) for name in names}
    return {name: value for name, value in found.items() if value is not None}


def setup(options: argparse.Namespace) -> None:
    """With those of the flags that bear on the whole process."""
    jaxrl.setup(kernels=options.kernels, matmul_precision=options.matmul_precision)


def running(options: argparse.Namespace) -> dict[str, Any]:
    """The others, as keywords of `train` and its kin."""
    given = those_given(options, "checkpoint_every", "devices", "tensorboard", "progress")
    return given | ({} if options.wandb is None else {"callback": WandB(project=options.wandb)})


def _period(text: str) -> int | str:
    return count(text) if re.fullmatch(r"[\d_.e]+[kKMB]?", text) else text


def count_or_all(text: str) -> int | str:
    return text if text == "all" else count(text)


def count(text: str) -> int:
    match = re.fullmatch(r"(-?\d+(?:_\d+)*(?:\.\d+)?(?:e\d{1,2})?)([kmb]?)", text.lower())
    value = Decimal(match[1]) * 1000 ** " kmb".index(match[2] or " ") if match else None
    if value is None or value != int(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count such as 20000, 500k or 1.5M")
    return int(value)


def assignment(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, literal(value)


def literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
    except (SyntaxError, ValueError):
        return text


def check_figure(flag: str, path: Path) -> None:
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ConfigError(f"{flag} {path} must end in .png, .pdf or .svg.")
    check_writable(flag, path)


def check_writable(flag: str, path: Path) -> None:
    """Now, because after training it would be too late."""
    as_path(flag, path)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"{flag} {path} must be a file in a folder that exists and is writable.")
