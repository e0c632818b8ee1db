"""Frozen pytree dataclasses whose fields carry help and a valid range."""

import contextlib
import dataclasses
import functools
import inspect
import math
import sys
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

from jaxrl._utils import containers, limits
from jaxrl._utils.errors import ConfigError, shallow, unknown, whole


def field(
    default: Any = dataclasses.MISSING,
    *,
    help: str = "",
    static: bool = False,
    min: float | None = None,
    max: float | None = None,
) -> Any:
    """Declare a field of an `Agent`, an `Env` or another `Struct`.

    A field is traced (a pytree leaf) unless `static`. Make static whatever sets a shape or a loop
    length, or gates computation: changing it compiles a new program. `min` and `max` are inclusive.

    >>> class Settings(jaxrl.Struct):
    ...     gamma: float = jaxrl.field(default=0.99, min=0, max=1, help="Discount factor.")
    ...     epochs: int = jaxrl.field(default=4, static=True)
    >>> jax.tree.leaves(Settings())
    [0.99]
    """
    # "pytree_node" is also the key of `flax.struct.field`, so either function declares a field.
    metadata = {"help": help, "pytree_node": not static, "min": min, "max": max}
    return dataclasses.field(default=default, metadata=metadata)


def is_static(spec: dataclasses.Field[Any]) -> bool:
    return not spec.metadata.get("pytree_node", True)


def field_types(spec: dataclasses.Field[Any]) -> set[Any]:
    """The alternatives of a field's annotation, as in {float, NoneType}."""
    is_union = typing.get_origin(spec.type) in (typing.Union, types.UnionType)
    return set(typing.get_args(spec.type) if is_union else [spec.type])


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field,))
class Struct:
    """Base class that makes a subclass a frozen, keyword-only dataclass and a pytree.

    Values are checked on construction and by `replace`, never when JAX rebuilds the tree.

    >>> class Spring(jaxrl.Struct):
    ...     stiffness: float = jaxrl.field(default=1.0, min=0)
    >>> jax.tree.leaves(Spring().replace(stiffness=2))
    [2.0]
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _inherit_declarations(cls)
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        _resolve_annotations(cls)
        cls.__init__ = _refusing_unknown(cls.__init__)  # type: ignore[method-assign]
        _register(cls)

    def __post_init__(self) -> None:
        for spec in fields(self):
            object.__setattr__(self, spec.name, _checked(spec, getattr(self, spec.name)))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def fields(struct: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(struct)


def field_values(struct: Any) -> dict[str, Any]:
    return {spec.name: getattr(struct, spec.name) for spec in fields(struct)}


def every_field(struct: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """The name, declaration and value of each field. An extension's are "extensions.0.scale"."""
    for spec in fields(struct):
        value = getattr(struct, spec.name)
        yield prefix + spec.name, spec, value
        for i, item in enumerate(value if isinstance(value, tuple) else ()):
            if isinstance(item, Struct):
                yield from every_field(item, f"{prefix}{spec.name}.{i}.")


def replace_at(node: Any, changes: Mapping[str, Any]) -> Any:
    """`replace` for a `Struct` or a tuple, where dots reach inside, as in "extensions.0.scale"."""
    if isinstance(node, tuple | list):
        values = {str(i): item for i, item in enumerate(node)}
    else:
        values = field_values(node)
    inner: dict[str, dict[str, Any]] = {}
    for path, value in changes.items():
        name, _, rest = path.partition(".")
        if name not in values and isinstance(node, tuple | list):
            raise ConfigError(f"There is no entry {name} among {len(node)}, which count from 0.")
        if name not in values:
            raise unknown(f"{type(node).__name__} field", name, values)
        if rest:
            inner.setdefault(name, {})[rest] = value
        else:
            values[name] = value
    for name, more in inner.items():
        if not isinstance(values[name], Struct | tuple | list):
            raise ConfigError(f"{name}={limits.shown(values[name])} has no field {min(more)}.")
        try:
            values[name] = replace_at(values[name], more)
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from error
    if isinstance(node, tuple | list):
        return tuple(values.values())
    changed = {path.partition(".")[0] for path in changes}
    return node.replace(**{name: values[name] for name in changed})


def with_attributes(instance: Any, **values: Any) -> Any:
    """A shallow copy. `copy.copy` would recurse in a wrapper that passes attributes on."""
    other = object.__new__(type(instance))
    vars(other).update(vars(instance), **values)
    return other


def _inherit_declarations(cls: type) -> None:
    """A subclass that only gives a field a new default keeps its help, range and staticness.

    One that makes it a property, a method or a `ClassVar` no longer has it as a field.
    """
    annotations = dict(inspect.get_annotations(cls))
    for name, spec in getattr(cls, "__dataclass_fields__", {}).items():
        value = vars(cls).get(name, dataclasses.MISSING)
        if value is dataclasses.MISSING or isinstance(value, dataclasses.Field):
            continue
        is_method = inspect.isfunction(value) and value.__code__.co_varnames[:1] == ("self",)
        if is_method or isinstance(value, property):
            annotations[name] = typing.ClassVar[Any]
        elif spec in dataclasses.fields(cls):
            annotations.setdefault(name, spec.type)
            setattr(cls, name, dataclasses.field(default=value, metadata=spec.metadata))
    cls.__annotations__ = annotations


def _resolve_annotations(cls: type) -> None:
    """Under `from __future__ import annotations` they are text. What cannot resolve stays so."""
    for spec in (spec for spec in fields(cls) if isinstance(spec.type, str)):
        alone = types.SimpleNamespace(__annotations__={spec.name: spec.type})
        with contextlib.suppress(Exception):  # Evaluating one may raise anything.
            spec.type = typing.get_type_hints(alone, vars(sys.modules[cls.__module__]))[spec.name]


def _refusing_unknown(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def checked(self: Any, *args: Any, **values: Any) -> None:
        names = [spec.name for spec in fields(self)]
        for name in values:
            if name not in names:
                raise unknown(f"{type(self).__name__} field", name, names)
        init(self, *args, **values)

    return checked


def _register(cls: type) -> None:
    traced = [spec.name for spec in fields(cls) if not is_static(spec)]
    static = [spec.name for spec in fields(cls) if is_static(spec)]
    keys = [jax.tree_util.GetAttrKey(name) for name in traced]

    def flatten(struct: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(struct, n) for n in traced], tuple(getattr(struct, n) for n in static)

    def flatten_with_keys(struct: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, constants = flatten(struct)
        return list(zip(keys, children, strict=True)), constants

    def unflatten(constants: tuple[Any, ...], children: Any) -> Any:
        struct: Any = object.__new__(cls)
        vars(struct).update(zip(static + traced, (*constants, *children), strict=True))
        return struct

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


def _checked(spec: dataclasses.Field[Any], value: Any) -> Any:
    """`value` in its normal form, so that equal settings share one compiled program."""
    name = spec.name
    kinds = field_types(spec)
    if isinstance(value, jax.core.Tracer):
        if is_static(spec):
            raise ConfigError(
                f"{name} is static (it sets a shape or gates computation), so it cannot be "
                "traced by jit or vmap. Loop over its values in Python."
            )
        return value
    if is_static(spec) or kinds & {float, int}:
        shallow(name, value)
    if not isinstance(value, str | dict) and isinstance(value, Sequence | Mapping):
        value = _as_declared(spec, value)
    elif is_static(spec):
        value = containers.hashable_module(value)
    if value is None and types.NoneType in kinds:
        return None
    kinds -= {types.NoneType}
    low, high = spec.metadata.get("min"), spec.metadata.get("max")
    if is_static(spec):
        if kinds == {tuple[int, ...]}:
            if not isinstance(value, list | tuple):
                raise ConfigError(f"{name}={value!r} must be a list of whole numbers.")
            if len(value) > limits.LAYERS and name in limits.MOST:
                raise ConfigError(f"{name} has over the limit of {limits.LAYERS:,} layers.")
            return tuple(whole(name, item, low or 0) for item in value)
        if kinds == {bool}:
            if not isinstance(value, bool | np.bool_):
                raise ConfigError(f"{name}={value!r} must be True or False.")
            return bool(value)
        if kinds == {int} and low is not None:
            value = whole(name, value, low)
    if callable(value) and kinds not in ({float}, {int}):
        # A plain function, such as an optax schedule, is no valid leaf.
        is_leaf = jax.tree_util.all_leaves([value])
        return jax.tree_util.Partial(value) if is_leaf and not is_static(spec) else value
    if float in kinds:
        if isinstance(value, int | np.integer) and not isinstance(value, bool):
            value = float(value)
        if kinds == {float} and not isinstance(value, float | np.floating | np.ndarray | jax.Array):
            raise ConfigError(f"{name}={value!r} must be a number.")
    if low is not None or high is not None:
        _check_range(name, value, low, high)
    return value


def _as_declared(spec: dataclasses.Field[Any], value: Any) -> Any:
    """A list of settings as a tuple, or if the field is declared a list, as that."""
    kinds = {typing.get_origin(kind) or kind for kind in field_types(spec)}
    is_foreign = containers.is_foreign_list(value) or containers.is_foreign_dict(value)
    if is_foreign and type(value) in kinds:
        return value
    if list in kinds and tuple not in kinds:
        value = containers.native(shallow(spec.name, value))
        return containers.listed(value) if containers.are_settings(value) else value
    if is_foreign or is_static(spec) or kinds & {tuple, Sequence}:
        return containers.tupled(shallow(spec.name, value))
    return value


def _check_range(name: str, value: Any, low: float | None, high: float | None) -> None:
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    if not isinstance(value, int | float | np.number | np.ndarray | jax.Array):
        raise ConfigError(f"{name}={value!r} must be a number.")
    numbers = np.asarray(value)
    if not np.all((low <= numbers) & (numbers <= high)):
        allowed = f"{low} or more" if high == math.inf else f"in [{low}, {high}]"
        raise ConfigError(f"{name}={value} must be {allowed}.")
