"""A flag for each field of an agent."""

import argparse
import ast
import dataclasses
import re
import typing
from collections.abc import Callable
from typing import Any

from jaxrl import extensions
from jaxrl._cli.flags import count
from jaxrl._core import fields
from jaxrl._core.struct import field_types
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.extensions import Extension


def add(parser: argparse.ArgumentParser, agent_types: list[type]) -> None:
    title = f"{', '.join(kind.__name__ for kind in agent_types)} fields"
    group = parser.add_argument_group(title, "The env's preset overrides these defaults.")
    for spec in {spec.name: spec for kind in agent_types for spec in fields(kind)}.values():
        kinds = {typing.get_origin(kind) or kind for kind in field_types(spec)}
        if kinds & {Callable, dict} and str not in kinds and spec.default is None:
            continue  # only Python can give it
        text = f"{spec.metadata.get('help', '')} (default: {spec.default})".replace("%", "%%")
        flag = "--" + spec.name.replace("_", "-")
        group.add_argument(flag, help=text, default=argparse.SUPPRESS, **_parsing(spec))


def _parsing(spec: dataclasses.Field[Any]) -> dict[str, Any]:
    """How argparse is to read a field, going by its annotation."""
    types = field_types(spec)
    if bool in types:
        return {"action": argparse.BooleanOptionalAction}
    if spec.name == "extensions":
        return {"type": extension, "nargs": "*", "metavar": "NAME"}
    if tuple[int, ...] in types:
        return {"type": int, "nargs": "*", "metavar": "N"}
    kind, metavar = (
        (float, "X") if float in types else (count, "N") if int in types else (str, "NAME")
    )

    def convert(text: str) -> Any:
        return None if text.lower() == "none" and type(None) in types else kind(text)

    convert.__name__ = "number"  # argparse names the type in its message
    return {"type": convert, "metavar": metavar}


def stack(text: str) -> tuple[Extension, ...]:
    """One value of an axis: `none`, `Novelty` or `Novelty+CostLimit(limit=10)`."""
    return () if text.lower() == "none" else tuple(map(extension, re.split(r"\+(?![^(]*\))", text)))


def extension(text: str) -> Extension:
    """As in Python, with plain values: `Novelty`, `CostLimit(limit=10)`, `Teacher('a.npz')`."""
    name, bracket, rest = text.partition("(")
    kinds = {
        each.lower(): getattr(extensions, each) for each in set(extensions.__all__) - {"Extension"}
    }
    try:
        if (kind := kinds.get(name.strip().replace("_", "").lower())) is None:
            raise unknown("extension", name, sorted(each.__name__ for each in kinds.values()))
        call: Any = ast.parse(f"f({rest if bracket else ')'}", mode="eval").body
        values = {each.arg: ast.literal_eval(each.value) for each in call.keywords}
        return kind(*map(ast.literal_eval, call.args), **values)  # type: ignore[no-any-return]
    except ConfigError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    except (AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not of the form Novelty, CostLimit(limit=10) or Teacher('policy.npz')"
        ) from error
