"""The norms of each network's gradients, weights and updates, for `diagnostics=True`."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from jaxrl._compile import harvest
from jaxrl._utils import leaves
from jaxrl.parts import replicas
from jaxrl.parts._layers import stateful

_Tree = TypeVar("_Tree")
#: The path and the form of each part of the agent's state, while its steps are measured.
_parts = jax.make_user_context(None)
_hint = jax.make_user_context(None)
#: The network that each layer of an `ActorCritic`, recurrent or not, belongs to.
_SIDES = dict.fromkeys(("policy", "torsos_0", "layers_0"), "actor")
_SIDES |= dict.fromkeys(("value", "torsos_1", "layers_1"), "critic")


def measured(function: Callable[[], _Tree], state: Any) -> tuple[_Tree, harvest.Sums]:
    """`function()`, and the sums of the norms at its gradient steps on parts of `state`."""
    with _parts(tuple(_subtrees(leaves.without_optimizers(state)))):
        return harvest.reap(function)


def are_wanted() -> bool:
    return _parts.value is not None


def ignored() -> contextlib.AbstractContextManager[Any]:
    return _parts(None)


def of_part(name: str | None) -> contextlib.AbstractContextManager[Any]:
    """Tells networks of one form apart."""
    return _hint(name) if are_wanted() else contextlib.nullcontext()


def noted(result: _Tree, grads: Any, weights: Any, change: Any) -> _Tree:
    """`result` of the step that has made this `change` to the `weights`, which may be None."""
    base = _name(grads)
    trees = {"grad_norm": replicas.mean(grads), "param_norm": weights, "update_norm": change}
    norms = {
        "/".join(filter(None, [kind, base, name])): optax.tree.norm(arrays)
        for kind, tree in trees.items()
        for name, arrays in _networks(tree).items()
    }
    return harvest.sow(norms, result)


def _subtrees(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Hashable]]:
    yield path, _form(stateful.weights_of(tree))
    if not (isinstance(tree, Mapping) and "params" in tree and path):  # a network's variables
        for keys, child in jax.tree.leaves_with_path(tree, lambda node: node is not tree):
            if keys:
                yield from _subtrees(child, (*path, jax.tree_util.keystr(keys, simple=True)))


def _form(tree: Any) -> Hashable:
    return tuple((name, jnp.shape(x)) for name, x in leaves.named(tree).items())


def _name(tree: Any) -> str:
    """Where the state holds these weights. Networks that cannot be told apart share a name."""
    form = _form(tree)
    paths = [path for path, other in _parts.value if other == form]
    paths = [path for path in paths if not any("target" in key for key in path)] or paths
    paths = [path for path in paths if path[-1:] == (_hint.value,)] or paths
    paths = [path for path in paths if "params" in path] or paths
    names = (".".join(key for key in path if key != "params") for path in paths)
    return "+".join(names) if paths else _hint.value or ""


def _networks(tree: Any) -> dict[str, list[Any]]:
    """The arrays of each network: in a dict of them, or in one module with a policy and a value."""
    arrays = {tuple(name.split("/")): x for name, x in leaves.named(tree).items()}
    is_dict = any(path[1:2] == ("params",) for path in arrays)
    layers = {path[1] for path in arrays if path[0] == "params" and path[1:]}
    has_both = "value" in layers and not layers.isdisjoint(("actor", "policy"))
    found: dict[str, list[Any]] = {}
    for path, array in arrays.items():
        name = path[0] if is_dict else _SIDES.get(path[1], path[1]) if has_both else ""
        found.setdefault(name, []).append(array)
    return found
