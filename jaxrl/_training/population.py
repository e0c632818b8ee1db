"""Lays a population out on devices: each device runs a `vmap` over an equal share of it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl._core.struct import Struct, field
from jaxrl._training.loop import TrainState
from jaxrl._training.task import Task

_AXIS = "members"


class Population(Struct):
    """The tasks and seeds of runs that share one program. One run alone has no `mesh`."""

    seeds: Any
    own: list[Any]  # the task's leaves that have a member axis, and None for the others
    shared: list[Any]  # the reverse
    structure: Any = field(static=True)
    mesh: Mesh | None = field(static=True)

    @classmethod
    def single(cls, task: Task, seed: int) -> "Population":
        leaves, structure = jax.tree.flatten(task)
        own, shared = [None] * len(leaves), [_strong(leaf) for leaf in leaves]
        return cls(seeds=np.uint32(seed), own=own, shared=shared, structure=structure, mesh=None)

    @classmethod
    def of(
        cls, tasks: Sequence[Task], seeds: Sequence[int], devices: Sequence[Any]
    ) -> "Population":
        """Members in order. Copies of the last fill up the final device's share."""
        share = -(-len(tasks) // len(devices))
        devices = devices[: -(-len(tasks) // share)]
        order = np.minimum(np.arange(share * len(devices)), len(tasks) - 1)
        agent_leaves = len(jax.tree.leaves(tasks[0].agent))
        own, shared = [], []
        for i, column in enumerate(zip(*map(jax.tree.leaves, tasks), strict=True)):
            # Hyperparameters always get the axis, so that every grid of one size is one program.
            # An env's arrays and the data are never copied per member unless they differ.
            varies = i < agent_leaves or any(leaf is not column[0] for leaf in column)
            own.append(np.stack(column)[order] if varies else None)
            shared.append(None if varies else _strong(column[0]))
        return cls(
            seeds=np.array(seeds, np.uint32)[order],
            own=own,
            shared=shared,
            structure=jax.tree.structure(tasks[0]),
            mesh=Mesh(np.array(devices), (_AXIS,)),
        )

    @property
    def devices(self) -> list[Any]:
        return jax.local_devices()[:1] if self.mesh is None else list(self.mesh.devices.flat)

    def put(self, own: Any, shared: Any) -> tuple[Any, Any]:
        """Place per-member and shared arrays, or `ShapeDtypeStruct`s, on the devices."""
        mesh = self.mesh

        def place(leaf: Any, *axes: str) -> Any:
            sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec(*axes))
            if isinstance(leaf, jax.ShapeDtypeStruct):
                return leaf if mesh is None else leaf.update(sharding=sharding)
            return jax.device_put(leaf, sharding)

        return jax.tree.map(lambda leaf: place(leaf, _AXIS), own), jax.tree.map(place, shared)

    def on_devices(self) -> "Population":
        (seeds, own), shared = self.put((self.seeds, self.own), self.shared)
        return self.replace(seeds=seeds, own=own, shared=shared)

    def map(self, function: Callable[..., Any], own: Any, shared: Any) -> tuple[Any, Any]:
        """Apply `function(task, own, shared) -> (own, shared)` to every member."""

        def member(own: Any, shared: Any) -> Any:
            own, shared = _unpack((own, shared))
            leaves = [b if a is None else a for a, b in zip(own[0], shared[0], strict=True)]
            result = function(self.structure.unflatten(leaves), own[1], shared[1])
            return result if self.mesh is None else _pack(result)

        if self.mesh is not None:
            specs = PartitionSpec(_AXIS), PartitionSpec()
            # gymnax inside a scan fails the varying-axes check, and members never communicate.
            # Without the jit, an env's constants would be inputs, and some have size zero.
            member = jax.shard_map(
                jax.jit(jax.vmap(member, (0, None), (0, None))),
                mesh=self.mesh,
                in_specs=specs,
                out_specs=specs,
                check_vma=False,
            )
        return member((self.own, own), _pack((self.shared, shared)))


def split(state: TrainState) -> tuple[TrainState, Any]:
    """What each member has for itself, and the clock that they share."""
    return state.replace(clock=None), state.clock


def join(own: TrainState, clock: Any) -> TrainState:
    return own.replace(clock=clock)


def member_state(state: TrainState, index: int) -> TrainState:
    """One member's state out of a population's, free of the population's devices."""

    def fetch(leaf: jax.Array, index: int | None) -> jax.Array:
        if _is_key(leaf):
            data = fetch(jax.random.key_data(leaf), index)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        if index is None:
            return jax.device_put(np.array(leaf))
        # From its own shard: gathering them all would copy every member's replay buffer.
        start, shard = max(
            (
                (s.index[0].start or 0, s)
                for s in leaf.addressable_shards
                if (s.index[0].start or 0) <= index
            ),
            key=lambda pair: pair[0],
        )
        on_host = shard.device.platform == "cpu"  # where NumPy gets a view, and nothing compiles
        return jax.device_put(
            np.array((np.asarray(shard.data) if on_host else shard.data)[index - start])
        )

    own, clock = split(state)
    own = jax.tree.map(lambda leaf: fetch(leaf, index), own)
    return join(_unpack(own), jax.tree.map(lambda leaf: fetch(leaf, None), clock))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Empty:
    """Stands for an array of size zero, such as Brax's contacts where there are none.

    XLA's partitioner crashes the process when `shard_map` is given a real one (jax 0.11.2).
    """

    shape: tuple[int, ...]
    dtype: Any


def _pack(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if x.size else _Empty(x.shape, x.dtype), tree)


def _unpack(tree: Any) -> Any:
    def is_empty(node: Any) -> bool:
        return isinstance(node, _Empty)

    return jax.tree.map(
        lambda x: jnp.zeros(x.shape, x.dtype) if is_empty(x) else x, tree, is_leaf=is_empty
    )


def _strong(leaf: Any) -> Any:
    """Python, NumPy and JAX scalars of one value must be one argument type to one program."""
    return np.asarray(leaf) if np.ndim(leaf) == 0 and not _is_key(leaf) else leaf


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
