"""Flags that several commands share, and the types of their values."""

import argparse
import ast
import dataclasses
import os
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from jaxrl._core.errors import ConfigError
from jaxrl._core.struct import fields, type_names


def add_env_params(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-params",
        nargs="+",
        action="extend",
        type=assignment,
        default=[],
        metavar="NAME=VALUE",
        help="Keywords of envs.make, such as backend=spring.",
    )


def add_agent_fields(parser: argparse.ArgumentParser, agent_type: Any) -> None:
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
        (float, "X") if "float" in types else (count, "N") if "int" in types else (str, "NAME")
    )

    def convert(text: str) -> Any:
        return None if text.lower() == "none" and "None" in types else kind(text)

    convert.__name__ = "number"  # argparse names the type in its message
    return {"type": convert, "metavar": metavar}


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
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (SyntaxError, ValueError):
        return name, value


def check_writable(flag: str, path: Path) -> None:
    """Now, because after training it would be too late."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"{flag} {path} must be a file in a folder that exists and is writable.")
