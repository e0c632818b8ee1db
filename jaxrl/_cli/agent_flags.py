"""A flag for each field of an agent."""

import argparse
import ast
import dataclasses
import re
import typing
from collections.abc import Callable, Sequence
from typing import Any

from jaxrl import extensions
from jaxrl._cli.flags import count, literal
from jaxrl._core import fields
from jaxrl._core.struct import field_types
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl.extensions import Extension

_NOT_FLAGS = "agent", "env", "configs", "arguments", "command", "parser", "run"  # but in use


def add(parser: Any, learners: list[Any]) -> None:
    """For classes or instances. A field that is named like a flag of the command is `--agent-X`."""
    classes = (each if isinstance(each, type) else type(each) for each in learners)
    title = f"{', '.join(kind.__name__ for kind in classes)} fields"
    group = parser.add_argument_group(title, "The env's preset, if any, overrides these defaults.")
    flags = [flag for action in parser.flags for flag in action.option_strings]
    taken = {*_NOT_FLAGS, *(flag.lstrip("-").replace("-", "_") for flag in flags)}
    declared = {spec.name: (spec, each) for each in learners for spec in fields(each)}
    destinations = {}
    for name, (spec, learner) in declared.items():
        kinds = {typing.get_origin(kind) or kind for kind in field_types(spec)}
        is_code = kinds & {Callable, dict} and str not in kinds and spec.default is None
        if is_code or name.startswith("_") or not spec.init:
            continue  # only Python can give it
        default = f" (default: {getattr(learner, name)})" if hasattr(learner, name) else ""
        text = f"{spec.metadata.get('help', '')}{default}".replace("%", "%%")
        destinations[name] = f"agent_{name}" if name in taken else name
        flag = "--" + destinations[name].replace("_", "-")
        group.add_argument(flag, help=text, default=argparse.SUPPRESS, **_parsing(spec))
    parser.set_defaults(_destinations=destinations)


def given(options: argparse.Namespace, learner: Any) -> dict[str, Any]:
    """The values that the flags give to fields of this class or instance."""
    found = {spec.name: options._destinations.get(spec.name) for spec in fields(learner)}
    return {name: vars(options)[flag] for name, flag in found.items() if flag in vars(options)}


def _parsing(spec: dataclasses.Field[Any]) -> dict[str, Any]:
    """How argparse is to read a field, going by its annotation."""
    types = field_types(spec)
    if bool in types:
        return {"action": argparse.BooleanOptionalAction}
    if spec.name == "extensions":
        return {"type": extension, "nargs": "*", "metavar": "NAME"}
    if tuple[int, ...] in types:
        return {"type": int, "nargs": "*", "metavar": "N"}
    if {typing.get_origin(kind) or kind for kind in types} & {tuple, list, Sequence}:
        return {"type": literal, "nargs": "*", "metavar": "X"}
    readers: dict[type, Any] = {float: (float, "X"), int: (count, "N"), str: (str, "NAME")}
    kind, metavar = next((readers[each] for each in readers if each in types), (literal, "VALUE"))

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
