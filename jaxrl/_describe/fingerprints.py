"""Tells whether a function is still the one that a run was trained with.

It is known by its jaxpr: what it computes, wherever its numbers come from. One that none of the
trial arguments suit is known by its name alone. Nothing is compiled.
"""

import contextlib
import hashlib
import inspect
import re
import types
import warnings
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl._compile import jaxprs
from jaxrl._core import Env, map_spaces

_COUNT = jax.ShapeDtypeStruct((), np.int32)
_NUMBER = jax.ShapeDtypeStruct((), np.float32)
_VECTOR = jax.ShapeDtypeStruct((64,), np.float32)
_TOKENS = jax.ShapeDtypeStruct((64,), np.int32)
_TRIALS = (
    (_COUNT,),  # a schedule, or a function from a learning rate to an optimiser
    (_VECTOR,),  # an activation, or a termination rule
    (_VECTOR, _VECTOR),  # a loss
    (_TOKENS, _TOKENS),  # the reward of a completion
    (_VECTOR, _VECTOR, _NUMBER),  # a surrogate
)


def of(function: Any, env: Env | None = None) -> dict[str, Any]:
    """Of a function or an optimiser. One that an `env` holds is also tried on its observation."""
    trials: list[tuple[Any, ...]] = [()] if is_optimizer(function) else list(_TRIALS)
    if env is not None:
        obs = map_spaces(lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), env.observation_space)
        trials.insert(0, (obs,))
    versions = {module.__name__: module.__version__ for module in (jax, flax, optax)}
    versions["float"] = jnp.result_type(float).name
    for arguments in trials:
        with contextlib.suppress(Exception):  # It is a function of something else.
            return {"sha256": _digest(_trace(function, arguments)), "versions": versions}
    return {"sha256": None, "versions": versions}


def differ(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Other versions may trace one function to another jaxpr, so nothing is known then."""
    return bool(old["versions"] == new["versions"] and old["sha256"] != new["sha256"])


def is_optimizer(node: Any) -> bool:
    return isinstance(node, optax.GradientTransformation | optax.MultiSteps)


def optax_closure(function: Any) -> dict[str, Any]:
    """What one of optax's functions was made with. Of anything else, nothing."""
    if not (inspect.isfunction(function) and str(function.__module__).startswith("optax.")):
        return {}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != types.CellType()}


def _trace(function: Any, arguments: tuple[Any, ...]) -> Any:
    def call(*arguments: Any) -> Any:  # JAX would remember a trace of `function` itself
        result = function if is_optimizer(function) else function(*arguments)
        return _first_update(result) if is_optimizer(result) else result

    # The precision is in a jaxpr, and a resume may change it.
    with warnings.catch_warnings(action="ignore"), jax.default_matmul_precision("highest"):
        return jax.make_jaxpr(call)(*arguments)


def _first_update(node: Any) -> Any:
    """On trial weights. A mask may need the real ones: then that of each optimiser within."""
    if is_optimizer(node):
        params = {"kernel": jnp.ones((128, 128)), "bias": jnp.ones(128)}
        with contextlib.suppress(Exception):
            return node.update(params, node.init(params), params)
        node = node.update
    return list(map(_first_update, jax.tree.leaves(optax_closure(node), is_optimizer)))


def _digest(jaxpr: Any) -> str:
    """Not of its text, which leaves out the constants, and varies with what JAX has cached."""
    structure, objects = jaxprs.key(jaxpr)
    text = repr((structure, sorted((number, repr(value)) for value, number in objects)))
    return hashlib.sha256(re.sub(" at 0x[0-9a-f]+", "", text).encode()).hexdigest()[:16]
