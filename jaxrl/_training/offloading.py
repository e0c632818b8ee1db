"""Where a batch's state stays once it is off the devices: in memory, or else on disk."""

import dataclasses
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrl._parallel.multihost import ALONE, Hosts
from jaxrl._parallel.population import Population, by_bits, join, split
from jaxrl._training.experiment import Experiment
from jaxrl._training.snapshot import Snapshot
from jaxrl._utils import leaves
from jaxrl._utils.lazy import LazyArray, Shards
from jaxrl._utils.resources import free_on_host

# Shares of free memory, for all the members' states together.
_FOR_BATCHES = 0.2
_FOR_ONE = 0.5
_IN_A_JOB = 2**25  # bytes, on each of several hosts
_LEAST_FILE = 2**16  # bytes
_PIECE = 2**22  # bytes


def host_budget(experiment: Experiment) -> float:
    """The bytes that a member may keep while other batches train."""
    free = min(free_on_host(), experiment.max_memory or 2**62)
    return _FOR_BATCHES * free / len(experiment.own_members)


def after_reading(
    experiment: Experiment, snapshot: Snapshot, budget: float, hosts: Hosts
) -> Snapshot:
    """Envs and buffers with no room stay in the checkpoint. Weights must outlast that."""
    if hosts.several and not snapshot.finished:
        return snapshot  # Each process is about to read its own members.
    room = budget * len(snapshot.members)
    if jax.process_count() > 1:
        room = min(room, _share_in_a_job(experiment, snapshot))
    elif len(snapshot.members) == len(experiment.own_members):
        room = _FOR_ONE * free_on_host()

    def read(tree: Any, on_disk: bool = False) -> Any:
        keep = (lambda x: _OnDisk(x, _pieces_in_turn(x))) if on_disk else np.asarray
        return jax.tree.map(lambda x: keep(x) if isinstance(x, LazyArray) else x, tree)

    state = snapshot.state
    history = snapshot.history
    fits = leaves.size_in_bytes((state, history.best)) <= room
    weights = state.replace(source=None), history.best
    rest, history.best = read(weights, on_disk=leaves.size_in_bytes(weights) > room)
    state = rest.replace(source=read(state.source) if fits else state.source)
    return dataclasses.replace(snapshot, state=state)


def after_training(
    experiment: Experiment,
    snapshot: Snapshot,
    population: Population,
    budget: float,
    saved: Callable[[int], Snapshot | None] | None,
) -> Snapshot:
    """A state that each process can read for itself, and that leaves the devices to the next batch.

    Envs and buffers that have no room are read from the checkpoint, if there is one.
    """
    hosts = Hosts.of(population.devices)
    history = snapshot.history
    if len(snapshot.members) == len(experiment.own_members) and not hosts.several:
        return snapshot
    room = budget * len(snapshot.members)
    batched, clock = split(snapshot.state)
    room = min(room, _share_in_a_job(experiment, snapshot)) if hosts.several else room

    def exceeds(tree: Any, limit: float) -> bool:
        return bool(hosts.all_max(leaves.size_in_bytes((tree, history.best)) > limit)[0])

    source = None
    if exceeds(batched, room):
        is_copied = experiment.continues and not hosts.several
        if stored := None if saved is None or is_copied else saved(snapshot.members[0].stored):
            source = stored.state.source
        fits_on_disk = hosts.several and not exceeds(batched, _FOR_ONE * _free_on_disk())
        if stored or not (fits_on_disk or experiment.continues):
            batched = batched.replace(source=None)
    on_disk = exceeds(batched, room)

    def keep(leaf: Any) -> Any:
        if leaves.is_key(leaf):
            return by_bits(lambda x: _whole(population.shards(x), hosts, False), leaf)
        return _whole(leaf if isinstance(leaf, Shards) else population.shards(leaf), hosts, on_disk)

    batched, history.best = jax.tree.map(keep, (batched, history.best))
    batched = batched if source is None else batched.replace(source=source)
    return dataclasses.replace(snapshot, state=join(batched, jax.tree.map(np.array, clock)))


def _share_in_a_job(experiment: Experiment, snapshot: Snapshot) -> float:
    return _IN_A_JOB * len(snapshot.members) / len(experiment.own_members)


def _free_on_disk() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


def _whole(shards: Shards, hosts: Hosts, on_disk: bool) -> Any:
    if on_disk and shards.nbytes >= _LEAST_FILE:
        return _OnDisk(shards, _pieces(shards, hosts))
    flat = np.empty(shards.nbytes, np.uint8)
    for offset, piece in _pieces(shards, hosts):
        flat[offset : offset + len(piece)] = piece
    return flat.view(shards.dtype).reshape(shards.shape)


def _pieces(shards: Shards, hosts: Hosts) -> Iterator[tuple[int, np.ndarray]]:
    """All the bytes of an array, with their offsets. Several hosts pass them a few MB at a time."""
    row = shards.nbytes // len(shards)
    local = {
        n * row: np.ascontiguousarray(x).ravel().view(np.uint8) for n, x in shards.pieces.items()
    }
    if hosts == ALONE:
        yield from local.items()
        return
    size = _PIECE if shards.share * row > _LEAST_FILE else _LEAST_FILE  # Each size is a program.
    mine = [(n + i, x[i : i + size]) for n, x in local.items() for i in range(0, len(x), size)]
    mine += [(0, np.empty(0, np.uint8))] * (hosts.all_max(len(mine))[0] - len(mine))
    for offset, piece in mine:
        message = np.zeros(16 + size, np.uint8)
        message[:16] = np.array([offset, len(piece)], np.int64).view(np.uint8)
        message[16 : 16 + len(piece)] = piece
        for heard in hosts.gather(message):
            start, length = heard[:16].view(np.int64)
            yield int(start), heard[16 : 16 + length]


def _pieces_in_turn(array: LazyArray) -> Iterator[tuple[int, np.ndarray]]:
    row = array.nbytes // len(array)
    for first in range(0, len(array), rows := max(4 * _PIECE // row, 1)):
        yield first * row, array[first : first + rows].ravel().view(np.uint8)


class _OnDisk(LazyArray):
    """In a temporary file, which is open only while rows are read."""

    def __init__(self, like: LazyArray, pieces: Iterator[tuple[int, np.ndarray]]) -> None:
        super().__init__(like.shape, like.dtype)
        self._folder = tempfile.TemporaryDirectory(prefix="jaxrl-")
        self._path = f"{self._folder.name}/0"
        with open(self._path, "wb") as file:
            for offset, piece in pieces:
                file.seek(offset)
                file.write(piece.data)

    def rows(self, start: int, stop: int) -> np.ndarray:
        row = self.nbytes // len(self)
        flat = np.fromfile(self._path, np.uint8, (stop - start) * row, offset=start * row)
        return flat.view(self.dtype).reshape(-1, *self.shape[1:])
