"""The records of TensorBoard's event files, for many runs at once.

tensorboardX's own writer keeps a thread and an open file for each run, and sums bytes in Python.
"""

import functools
from typing import Any

import numpy as np


@functools.lru_cache(1)
def of_start(now: float, step: int) -> bytes:
    from tensorboardX.proto.event_pb2 import Event, SessionLog

    version = Event(wall_time=now, file_version="brain.Event:2")
    # This tells TensorBoard to drop what a killed run wrote after its checkpoint.
    start = Event(wall_time=now, step=step, session_log=SessionLog(status=SessionLog.START))
    return b"".join(_records(_as_row(event))[0] for event in (version, start))


def of_scalars(now: float, step: int, tags: list[str], values: np.ndarray) -> list[bytes]:
    """A record for each row of `values`, which is shaped (run, tag). NaN is left out."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.proto.summary_pb2 import Summary

    found = np.empty(len(values), object)
    is_defined = ~np.isnan(values)
    left = np.arange(len(values))
    while len(left):  # Runs with the same tags have the same bytes but for their values.
        columns = np.flatnonzero(is_defined[left[0]])
        is_alike = (is_defined[left] == is_defined[left[0]]).all(axis=1)
        rows = left[is_alike]
        left = left[~is_alike]
        entries = [Summary.Value(tag=tags[i], simple_value=0) for i in columns]
        event = Event(wall_time=now, step=step, summary=Summary(value=entries))
        data = np.repeat(_as_row(event), len(rows), axis=0)
        # The entries end the event, and a value ends its entry.
        sizes = np.array([Summary(value=[each]).ByteSize() for each in entries], int)
        ends = data.shape[1] - sizes.sum() + sizes.cumsum()
        floats = np.ascontiguousarray(values[np.ix_(rows, columns)], "<f4")
        data[:, (ends[:, None] - [4, 3, 2, 1]).ravel()] = floats.view(np.uint8)
        found[rows] = np.array(_records(data), object)
    return found.tolist()  # type: ignore[no-any-return]


def _as_row(event: Any) -> np.ndarray:
    return np.frombuffer(event.SerializeToString(), np.uint8)[None]


def _records(data: np.ndarray) -> list[bytes]:
    """Each row after its length, and each of the two before its checksum."""
    length = _checked(np.array([[data.shape[1]]], "<u8").view(np.uint8))
    return _split(np.hstack([np.repeat(length, len(data), axis=0), _checked(data)]))


def _checked(data: np.ndarray) -> np.ndarray:
    import google_crc32c

    crc = np.array(list(map(google_crc32c.value, _split(data))), np.uint32)[:, None]
    masked = (crc >> 15 | crc << 17) + np.uint32(0xA282EAD8)
    return np.hstack([data, masked.astype("<u4").view(np.uint8)])


def _split(data: np.ndarray) -> list[bytes]:
    return np.ascontiguousarray(data).view(f"V{data.shape[1]}")[:, 0].tolist()  # type: ignore[no-any-return]
