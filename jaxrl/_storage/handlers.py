"""Tells Orbax how to write each process's shards of an array, and how to read some of its rows.

Orbax's own handlers refuse the arrays of a run that one process of a job has for itself, would
store the copies that fill up the last device, and cannot read one member. The files are the same.
Importing this imports Orbax, which is slow.
"""

import asyncio
import contextlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from orbax.checkpoint.path import atomicity

from jaxrl._parallel.multihost import Hosts
from jaxrl._storage import checksums
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.lazy import LazyArray, Shards

SECONDS = 24 * 3600  # that a save may take. JAX itself notices a process that has died.
# On replay buffers it takes 0.6 of the CPU time of Orbax's Zstandard, and no more room.
_COMPRESSOR = {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1}
_CHUNK_BYTES = 2**23
_LAZY_BYTES = 2**18


class Stored(LazyArray):
    def __init__(self, store: Any, path: Path) -> None:
        super().__init__(store.shape, store.dtype.numpy_dtype)
        self._store = store
        self._path = path
        self._written = self._time_of_writing()

    def rows(self, start: int, stop: int) -> np.ndarray:
        with contextlib.suppress(ValueError, OSError):
            rows = np.asarray(self._store[start:stop].read().result())
            if self._time_of_writing() == self._written:  # and not another in its place
                return rows
        raise ConfigError(
            f"A large state is read from its checkpoint when needed, but {self._path} has been "
            "moved or removed since. Open the folder again with jaxrl.load."
        )

    def _time_of_writing(self) -> int:
        return (self._path / checksums.CONTENTS).stat().st_mtime_ns


class TemporaryPath(atomicity.AtomicRenameTemporaryPath):
    async def create(self) -> Any:
        """The others would wait for a primary that raised here. The writes that follow fail too."""
        with contextlib.suppress(OSError):
            await super().create()
        return self.get()


class Arrays(ocp.type_handlers.NumpyHandler):
    """The primary writes what all processes have, and learns the checksums of their files."""

    def __init__(self, hosts: Hosts) -> None:
        super().__init__()
        self._hosts = hosts
        self.sums: dict[str, int] = {}

    async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        return [ocp.future.CommitFutureAwaitingContractedSignals(self._write_all(values, infos))]

    async def deserialize(self, infos: Any, args: Any = None) -> list[Any]:
        async def read(info: Any) -> Any:
            spec = ocp.type_handlers.get_json_tspec_read(info, info.is_ocdbt_checkpoint)
            store = await tensorstore.open(spec, open=True, context=info.ts_context)
            array = Stored(store, Path(info.parent_dir).parent)
            return array if array.nbytes > _LAZY_BYTES else await store.read()

        return await asyncio.gather(*map(read, infos))

    async def _write_all(self, values: Any, infos: Any) -> None:
        """Every process comes to the barrier, even one whose disk has refused."""
        root = Path(infos[0].parent_dir)
        receipts = [root / f"written-{index}.json" for index in range(self._hosts.count)]
        try:
            # Else the first error would abandon the other writes, and each print a traceback.
            writes = map(self._write, values, infos)
            for error in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
                raise error
            self.sums = checksums.of_files(root, root / f"ocdbt.process_{jax.process_index()}")
            if not self._hosts.is_primary:
                receipts[self._hosts.index].write_text(json.dumps(self.sums))
        finally:
            ocp.multihost.sync_global_processes(
                "jaxrl:written", timeout=SECONDS, processes=options_of(self._hosts).active_processes
            )
        for receipt in receipts[1:] if self._hosts.is_primary else ():
            self.sums |= json.loads(receipt.read_text())
            receipt.unlink()

    async def _write(self, value: Any, info: Any) -> None:
        is_primary = self._hosts.is_primary
        packed = info.is_ocdbt_checkpoint
        parts: list[tuple[Any, np.ndarray]]
        if isinstance(value, Shards):
            shape = min(value.share, len(value)), *value.shape[1:]
            parts = [(slice(first, first + len(x)), x) for first, x in value.pieces.items()]
        else:
            shape = value.shape
            parts = [(slice(None) if value.ndim else (), value)] * is_primary
        spec = ocp.type_handlers.get_json_tspec_write(
            info, packed, value.shape, shape, value.dtype, jax.process_index() if packed else None
        )
        spec["metadata"]["chunks"] = _chunk_shape(shape, value.dtype.itemsize)
        spec["metadata"]["compressor"] = _COMPRESSOR
        store = await tensorstore.open(
            spec,
            open=True,
            create=is_primary,
            assume_metadata=not is_primary,
            context=info.ts_context,
        )
        for rows, part in parts:
            await store[rows].write(part, can_reference_source_data_indefinitely=True)


def of_trees(arrays: Arrays, hosts: Hosts, packed: bool = True) -> Any:
    unused = jax.Array, ocp.type_handlers.get_type_handler(jax.Array)  # it warns if there is none
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, arrays), (Shards, arrays), unused
    )
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=packed, multiprocessing_options=options_of(hosts), type_handler_registry=registry
    )


def options_of(hosts: Hosts) -> Any:
    """A process that trains alone must not wait for the others of its job."""
    processes = set(range(hosts.count)) if hosts.several else {jax.process_index()}
    return ocp.options.MultiprocessingOptions(
        primary_host=min(processes), active_processes=processes, barrier_sync_key_prefix="jaxrl"
    )


def _chunk_shape(shard: Sequence[int], itemsize: int) -> list[int]:
    """Its rows divide the shard's, so that no two processes write one chunk."""
    shape = list(shard)
    if shape:
        most = min(shape[0], max(_CHUNK_BYTES // (math.prod(shape[1:]) * itemsize), 1))
        shape[0] = next(rows for rows in range(most, 0, -1) if shape[0] % rows == 0)
    while math.prod(shape) * itemsize > _CHUNK_BYTES:
        longest = shape.index(max(shape))
        shape[longest] = -(-shape[longest] // 2)
    return shape
