"""The records of TensorBoard's event files, for many runs at once.

tensorboardX's writer keeps a thread and an open file for each run, and sums bytes in Python.
"""

import functools
import itertools
import struct
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np

_BINS = 30


def of_start(now: float, step: int) -> bytes:
    from tensorboardX.proto.event_pb2 import Event, SessionLog

    version = Event(wall_time=now, file_version="brain.Event:2")
    # This tells TensorBoard to drop what a killed run wrote after its checkpoint.
    start = Event(wall_time=now, step=step, session_log=SessionLog(status=SessionLog.START))
    return _record(version) + _record(start)


def of_scalars(now: float, step: int, tags: list[str], values: np.ndarray) -> Iterator[bytes]:
    """A record for each row of `values`, which is shaped (run, tag). NaN is left out."""
    from tensorboardX.proto.event_pb2 import Event

    @functools.cache  # Filling in an event takes a fraction of the time of building one.
    def blank(is_defined: tuple[bool, ...]) -> tuple[Any, list[Any]]:
        event = Event(wall_time=now, step=step)
        entries = [event.summary.value.add(tag=tag) for tag in itertools.compress(tags, is_defined)]
        return event, entries

    for row, is_defined in zip(values.tolist(), (~np.isnan(values)).tolist(), strict=True):
        event, entries = blank(tuple(is_defined))
        for entry, value in zip(entries, itertools.compress(row, is_defined), strict=True):
            entry.simple_value = value
        yield _record(event)


def of_histograms(
    now: float, step: int, runs: int, arrays: dict[str, np.ndarray]
) -> Iterator[bytes]:
    """A record for each run, which has a row in each array. One that is not finite is left out."""
    from tensorboardX.proto.event_pb2 import Event

    for run in range(runs):
        event = Event(wall_time=now, step=step)
        for name, rows in arrays.items():
            values = np.ravel(rows[run]).astype(np.float64)
            if np.isfinite(values).all():
                counts, edges = np.histogram(values, _BINS)
                histogram = {"min": values.min(), "max": values.max(), "num": values.size}
                histogram |= {"sum": values.sum(), "sum_squares": np.square(values).sum()}
                histogram |= {"bucket_limit": edges[1:].tolist(), "bucket": counts.tolist()}
                event.summary.value.add(tag=name.replace("params/", ""), histo=histogram)
        yield _record(event)


def _record(event: Any) -> bytes:
    """TFRecord's framing: the length and then the data, each followed by its checksum."""
    data: bytes = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
