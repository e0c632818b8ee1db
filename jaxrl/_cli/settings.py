"""A TOML file in place of the arguments of `jaxrl sweep` or `jaxrl tune`."""

import argparse
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl._cli import agent_flags, flags, importing
from jaxrl._utils.errors import ConfigError, shallow, unknown

_TABLES = ("grid", "space", "env_params")
_RANGE_KEYS = {"linear", "log", "integer"}


class Settings(NamedTuple):
    path: Path
    values: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "Settings":
        try:
            values = tomllib.loads(path.read_text("utf-8-sig"))
        except OSError as error:
            raise ConfigError(f"{path} cannot be read ({error.strerror}).") from error
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not valid TOML: {error}.") from error
        shallow(str(path), values)
        for name in "agent", "env":
            if name == "env" and name not in values:  # An offline agent needs none.
                continue
            names = _each(values.get(name))
            if not names or not all(each and isinstance(each, str) for each in names):
                raise ConfigError(f"{path}: {name} must be a name, or a list of names.")
        tables = [values, values.get("grid"), *_each(values.get("configs"))]
        for table in (each for each in tables if isinstance(each, dict)):
            table |= {n: _from(path, table[n]) for n in ("agent", "env") if n in table}
        return cls(path, values)

    @property
    def positionals(self) -> list[str]:
        given = [self.values[name] for name in ("agent", "env") if name in self.values]
        return [each if isinstance(each, str) else ",".join(each) for each in given]

    def defaults(self, actions: list[argparse.Action]) -> dict[str, Any]:
        """The file's values, checked as the flags of the same names are."""
        options = {action.dest: action for action in actions if action.option_strings}
        options.pop("help")
        found: dict[str, Any] = {}
        flags.check_distinct(str(self.path), [key.replace("-", "_") for key in self.values])
        for key, value in self.values.items():
            name = key.replace("-", "_")
            try:
                if name == "configs" and "grid" in options:
                    if not isinstance(value, list) or not all(isinstance(x, dict) for x in value):
                        raise ConfigError("configs must be [[configs]] tables.")
                    found[name] = [dict(_flat(each, is_axis=False)) for each in value]
                elif name in options:
                    found[name] = _checked(options[name], value)
                elif name not in ("agent", "env"):
                    raise unknown("key", key, [*options, "agent", "env"])
            except ConfigError as error:
                raise ConfigError(f"{self.path}: {error}") from error
        return found


def _from(file: Path, names: Any) -> Any:
    """A path in a name is relative to the file."""
    if isinstance(names, list):
        return [_from(file, each) for each in names]
    if not isinstance(names, str):
        return names
    return ",".join(importing.beside(file, each) for each in names.split(","))


def _checked(action: argparse.Action, value: Any) -> Any:
    name = action.dest
    if name in _TABLES:
        if not isinstance(value, dict):
            raise ConfigError(f"{name} must be a table, as in [{name}].")
        return _flat(value)
    if isinstance(action, argparse.BooleanOptionalAction) != isinstance(value, bool):
        raise ConfigError(f"{name} = {value!r} has the wrong type. See --help.")
    if isinstance(value, bool) or (name.endswith("seeds") and isinstance(value, list)):
        return value
    if isinstance(value, dict) or isinstance(value, list) != (action.nargs is not None):
        raise ConfigError(f"{name} must be {'a list' if action.nargs else 'one value'}.")
    convert: Any = action.type or str
    try:
        return [convert(str(x)) for x in value] if action.nargs else convert(str(value))
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise ConfigError(f"{name} = {value!r} is not valid: {error}") from error


def _flat(table: dict[str, Any], is_axis: bool = True) -> list[tuple[str, Any]]:
    """To TOML an unquoted `env.length` or `extensions.0.scale` is a table within a table."""
    pairs: list[tuple[str, Any]] = []
    for name, value in table.items():
        if isinstance(value, dict) and (
            name == "env" or (name.startswith("extensions") and not value.keys() & _RANGE_KEYS)
        ):
            inner = {f"{name}.{key}": each for key, each in value.items()}
            pairs += inner.items() if name == "env" else _flat(inner)
        elif name in ("agent", "env") and not all(isinstance(x, str) for x in _each(value)):
            raise ConfigError(f"{name} = {value!r} must hold names.")
        elif name == "extensions":
            pairs.append((name, _extensions(value, is_axis)))
        elif name == "steps":
            counts = [_count(x) if isinstance(x, str) else x for x in _each(value)]
            pairs.append((name, counts if isinstance(value, list) else counts[0]))
        else:
            pairs.append((name.replace("-", "_"), value))
    flags.check_distinct("a table", [name for name, _ in pairs])
    return pairs


def _each(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _extensions(value: Any, is_axis: bool) -> Any:
    """A config has a list of them, or one text as on the command line. An axis lists those."""
    if is_axis:
        return [_extensions(each, False) for each in _each(value)]
    try:
        return tuple(x for text in _each(value) for x in agent_flags.stack(str(text)))
    except argparse.ArgumentTypeError as error:
        raise ConfigError(f"extensions: {error}") from error


def _count(text: str) -> int:
    try:
        return flags.count(text)
    except argparse.ArgumentTypeError as error:
        raise ConfigError(f"{error}.") from error
