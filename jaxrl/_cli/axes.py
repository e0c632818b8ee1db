"""The axes of `jaxrl sweep` and the ranges of `jaxrl tune`, from a flag or from a TOML file."""

import argparse
import re
from typing import Any

from jaxrl import tuning
from jaxrl._cli import agent_flags, flags, names
from jaxrl._utils.errors import ConfigError

_RANGES = {"linear": tuning.Uniform, "log": tuning.LogUniform}


def add_grid(parser: argparse.ArgumentParser, text: str) -> None:
    flags.add_pairs(parser, "--grid", axis, "NAME=A,B", text)


def axis(text: str) -> tuple[str, list[Any]]:
    """NAME=A,B,C. Layer widths are written 64x64."""
    name, equals, values = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE,VALUE")
    name = name.replace("-", "_")
    if name in ("agent", "env"):
        return name, [each.strip() for each in names.split(values) if each.strip()]
    return name, [
        _value(name, each.strip()) for each in re.split(r",(?![^(]*\))", values) if each.strip()
    ]


def span(text: str) -> tuple[str, Any]:
    """NAME=LOW:HIGH, with `log:` or `int:` or both before the bounds, or else as for `axis`."""
    name, _, bounds = text.partition("=")
    if ":" not in bounds:
        return axis(text)
    try:
        *words, low, high = bounds.split(":")
        if set(words) - {"linear", "log", "int"}:
            raise ValueError
        numbers = float(low), float(high)
    except ValueError:
        message = f"{text!r} is not of the form NAME=LOW:HIGH or NAME=log:LOW:HIGH"
        raise argparse.ArgumentTypeError(message) from None
    kind = "log" if "log" in words else "linear"
    return name.replace("-", "_"), {kind: numbers, "integer": "int" in words}


def as_range(name: str, given: Any) -> Any:
    """A list stays one. A table is as in {log = [1e-4, 1e-2], integer = false}."""
    if not isinstance(given, dict):
        return given
    kinds = given.keys() - {"integer"}
    bounds = given[kind := min(kinds)] if len(kinds) == 1 and kinds <= _RANGES.keys() else None
    integer = given.get("integer", False)
    if not isinstance(bounds, list | tuple) or len(bounds) != 2 or not isinstance(integer, bool):
        raise ConfigError(f"{name} must be a list, {{linear = [0, 1]}} or {{log = [1e-4, 1e-2]}}.")
    try:
        return _RANGES[kind](bounds[0], bounds[1], integer)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from error


def _value(name: str, text: str) -> Any:
    if name == "extensions":
        return agent_flags.stack(text)
    if name.endswith("sizes") and re.fullmatch(r"\d+(x\d+)*", text):
        return tuple(map(int, text.split("x")))
    if re.fullmatch(r"[\d.]+[kKmMB]", text):
        return flags.count(text)
    return flags.literal(text)
