"""Lays a population out on devices: each device runs a `vmap` over an equal share of it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl._compile import platforms
from jaxrl._core import Struct, field
from jaxrl._loop.loop import TrainState
from jaxrl._loop.problem import Problem
from jaxrl._parallel import ordering
from jaxrl._parallel.multihost import Hosts, fetch
from jaxrl._utils import leaves
from jaxrl._utils.lazy import LazyArray, Shards, Stacked
from jaxrl.parts import replicas

_DEVICES, _REPLICAS = replicas._AXES
_BLOCK = 2**20  # bytes


class Population(Struct):
    """The problems and seeds of runs that share one program, or the replicas of one run.

    One run on one device has no `mesh`, and its arrays have no member axis.
    """

    seeds: Any
    replica: Any  # the number of each, if they are replicas
    count: Any  # of members, without the copies that fill up. A leaf, so that it compiles nothing.
    batched: list[Any]  # the problem's leaves that have a member axis, and None for the others
    replicated: list[Any]  # the reverse
    structure: Any = field(static=True)
    mesh: Mesh | None = field(static=True)

    @classmethod
    def single(cls, problem: Problem, seed: int) -> "Population":
        values, structure = jax.tree.flatten(problem)
        return cls(
            seeds=np.uint32(seed),
            replica=None,
            count=np.int32(1),
            batched=[None] * len(values),
            replicated=[_strong(leaf) for leaf in values],
            structure=structure,
            mesh=None,
        )

    @classmethod
    def of(
        cls,
        problems: Sequence[Problem],
        seeds: Sequence[int],
        devices: Sequence[Any],
        size: int | None = None,
        peers: Sequence[Problem] = (),
    ) -> "Population":
        """Members in order. Copies of the last fill up to `size`, and the last device's share.

        `peers` are the problems of other batches, which are to be served by the same program.
        """
        size = size or len(problems)
        share = -(-size // len(devices))
        if not Hosts.of(devices).several:  # where every process must take part
            devices = devices[: -(-size // share)]
        order = np.minimum(np.arange(share * len(devices)), len(problems) - 1)
        agent_leaves = len(jax.tree.leaves(problems[0].agent))
        batched = []
        replicated = []
        for i, column in enumerate(zip(*map(jax.tree.leaves, [*problems, *peers]), strict=True)):
            # Hyperparameters always get the axis, so that every grid of one size is one program.
            # Frozen weights, an env's arrays and the data are shared, unless they differ.
            varies = i < agent_leaves and np.ndim(column[0]) == 0
            varies |= any(leaf is not column[0] for leaf in column)
            batched.append(np.stack(column[: len(problems)])[order] if varies else None)
            replicated.append(None if varies else _strong(column[0]))
        return cls(
            seeds=np.array(seeds, np.uint32)[order],
            replica=order.astype(np.int32) if problems[0].replicas > 1 else None,
            count=np.int32(len(problems)),
            batched=batched,
            replicated=replicated,
            structure=jax.tree.structure(problems[0]),
            mesh=Mesh(np.array(devices), (_DEVICES,)),
        )

    @property
    def devices(self) -> list[Any]:
        return jax.local_devices()[:1] if self.mesh is None else list(self.mesh.devices.flat)

    @property
    def first_problem(self) -> Problem:
        pairs = zip(self.batched, self.replicated, strict=True)
        return self.structure.unflatten([b if a is None else a[0] for a, b in pairs])

    def put(self, batched: Any, replicated: Any) -> tuple[Any, Any]:
        """Place per-member and replicated arrays, or `ShapeDtypeStruct`s, on the devices."""

        def place(leaf: Any, *axes: str) -> Any:
            sharding = None if self.mesh is None else NamedSharding(self.mesh, PartitionSpec(*axes))
            if isinstance(leaf, jax.ShapeDtypeStruct):
                return leaf if sharding is None else leaf.update(sharding=sharding)
            if isinstance(leaf, LazyArray):
                if sharding is None:
                    return jax.device_put(np.asarray(leaf))
                return jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__)
            if sharding is None or sharding.is_fully_addressable:
                return jax.device_put(leaf, sharding)
            return by_bits(
                lambda x: jax.make_array_from_callback(
                    np.shape(x), sharding, np.asarray(x).__getitem__
                ),
                leaf,
            )

        batched = jax.tree.map(lambda leaf: place(leaf, _DEVICES), batched)
        return batched, jax.tree.map(place, replicated)

    def on_devices(self) -> "Population":
        per_member = self.seeds, self.replica, self.batched
        (seeds, replica, batched), replicated = self.put(per_member, self.replicated)
        return self.replace(seeds=seeds, replica=replica, batched=batched, replicated=replicated)

    def by_member(self, array: jax.Array, merge: Callable[..., Any]) -> np.ndarray:
        """A result on the host, with an entry per run. `merge` makes one of the replicas'."""
        # A copy: on CPU a view would pin a buffer that the next chunk is to reuse.
        values = np.array(fetch(array))
        if self.replica is not None:
            return np.asarray(merge(values, axis=0, keepdims=True))
        return values[None] if self.mesh is None else values[: self.count]

    @property
    def rows(self) -> dict[Any, range]:
        """The members or replicas on each of this process's devices, without those that fill up."""
        share = np.size(self.seeds) // len(self.devices)
        return {
            device: range(i * share, min((i + 1) * share, int(self.count)))
            for i, device in enumerate(self.devices)
            if device.process_index == jax.process_index()
        }

    def shards(self, array: Any, copy: bool = False, count: int | None = None) -> Shards:
        """On the host, this process's share of the first `count` rows of an array.

        On CPU it is a view unless `copy`, and would pin a buffer that the next chunk is to reuse.
        """
        count = count or int(self.count)
        share = np.size(self.seeds) // len(self.devices)
        is_placed = isinstance(array, jax.Array) and self.mesh is not None
        pieces = {}
        placed = {each.device: each.data for each in array.addressable_shards} if is_placed else {}
        for each in placed.values():
            each.copy_to_host_async()
        for device, rows in self.rows.items():
            if (length := min(rows.stop, count) - rows.start) > 0:
                piece = np.asarray(placed[device]) if placed else array[rows.start : rows.stop]
                pieces[rows.start] = _copied(piece[:length]) if copy else piece[:length]
        return Shards((count, *array.shape[1:]), array.dtype, share, pieces)

    def arrays(self, state: TrainState, copy: bool) -> dict[str, Any]:
        """This process's share of a state, in a form that does not depend on the devices."""
        copy &= self.devices[0].platform == "cpu"
        return {
            name: (_copied(np.asarray(x)) if copy else np.asarray(x))
            if self.mesh is None or _is_shared(name)
            else self.shards(x, copy)
            for name, x in leaves.plain(state, lambda x: x).items()
        }

    def padded(self, arrays: dict[str, Any]) -> dict[str, Any]:
        if self.mesh is None or len(self.seeds) == self.count:
            return arrays
        order = np.minimum(np.arange(len(self.seeds)), self.count - 1).tolist()
        return {
            name: x if _is_shared(name) else Stacked([(x, i) for i in order])
            for name, x in arrays.items()
        }

    def map(
        self, function: Callable[..., Any], batched: Any, replicated: Any, together: bool = True
    ) -> tuple[Any, Any]:
        """Apply `function(problem, batched, replicated) -> (batched, replicated)` to every member.

        `parts.replicas` reaches across the replicas of a run, if they are `together`.
        """

        def member(batched: Any, replicated: Any) -> Any:
            batched, replicated = _unpack((batched, replicated))
            values = [b if a is None else a for a, b in zip(batched[0], replicated[0], strict=True)]
            result = function(self.structure.unflatten(values), batched[1], replicated[1])
            return result if self.mesh is None else _pack(result)

        if self.mesh is not None:
            specs = PartitionSpec(_DEVICES), PartitionSpec()
            name = _REPLICAS if together and self.replica is not None else None
            share = jax.vmap(member, (0, None), (0, None), name)
            if name and len(self.devices) > 1 and platforms.default() == "cpu":
                share = ordering.in_order(share, _DEVICES)
            # gymnax inside a scan fails the varying-axes check.
            # Without the jit, an env's constants would be inputs, and some have size zero.
            member = jax.shard_map(
                jax.jit(share),
                mesh=self.mesh,
                in_specs=specs,
                out_specs=specs,
                check_vma=False,
            )
        return member((self.batched, batched), _pack((self.replicated, replicated)))


def split(state: TrainState) -> tuple[TrainState, Any]:
    """What each member has for itself, and the clock that they share."""
    return state.replace(clock=None), state.clock


def join(batched: TrainState, clock: Any) -> TrainState:
    return batched.replace(clock=clock)


def member_state(state: TrainState, index: int) -> TrainState:
    """One member's state out of a population's, free of the population's devices. A copy."""
    if state.key.ndim == 0:
        return jax.tree.map(lambda x: by_bits(lambda x: jax.device_put(np.array(x)), x), state)

    def take(leaf: Any) -> jax.Array:
        if not isinstance(leaf, jax.Array):
            return jax.device_put(np.array(leaf[index]))
        # From its own shard: gathering them all would copy every member's replay buffer.
        shard = next(s for s in leaf.addressable_shards if index in range(len(leaf))[s.index[0]])
        # On CPU NumPy gets a view, and nothing compiles.
        rows = np.asarray(shard.data) if shard.device.platform == "cpu" else shard.data
        return jax.device_put(np.array(rows[index - (shard.index[0].start or 0)]))

    batched, clock = split(state)
    batched = jax.tree.map(lambda leaf: by_bits(take, leaf), batched)
    return join(_unpack(batched), jax.tree.map(lambda leaf: jax.device_put(np.array(leaf)), clock))


def _copied(array: np.ndarray) -> np.ndarray:
    """The empty part of a buffer stays in pages of zeros, which cost no time and no memory."""
    copy = np.zeros(array.shape, array.dtype)
    source, target = (np.ravel(x).view(np.uint8) for x in (array, copy))
    for start in range(0, len(source), _BLOCK):
        if (block := source[start : start + _BLOCK]).max():
            target[start : start + _BLOCK] = block
    return copy


def _is_shared(name: str) -> bool:
    """Whether this array of a state has no axis of members."""
    return name.startswith("clock/")


def by_bits(function: Callable[[Any], Any], leaf: Any) -> Any:
    """`function(leaf)`, where a key goes as its bits."""
    if not leaves.is_key(leaf):
        return function(leaf)
    return jax.random.wrap_key_data(function(jax.random.key_data(leaf)), dtype=leaf.dtype)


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
    return np.asarray(leaf) if np.ndim(leaf) == 0 and not leaves.is_key(leaf) else leaf
