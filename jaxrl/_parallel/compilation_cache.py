"""Keeps JAX's compilation cache whole, and of a bounded size."""

import contextlib
import importlib
import json
import sys
import time
import zlib
from pathlib import Path

from jaxrl._utils import files
from jaxrl._utils.errors import ConfigError

_ENTRIES = "*-" + "[0-9a-f]" * 64 + "-cache"
_CHECKED = ".jaxrl-checked.json"
_SECONDS = 1  # In a large cache, the older entries wait for the next process.
MOST_BYTES = 2**31
_ZSTD = b"\x28\xb5\x2f\xfd"


def remove_damaged(folder: Path) -> None:
    """Of entries that were cut off, as by a kill or a full disk.

    JAX writes an entry in place and never replaces one, so every later process would warn of it and
    compile again. Each is read once: a file in `folder` lists those that were found whole.
    """
    checked: set[str] = set()
    with contextlib.suppress(OSError, ValueError, TypeError):
        checked = set(json.loads((folder / _CHECKED).read_text()))
    # The cache may be read-only, or another process may be removing the same entry.
    with contextlib.suppress(OSError, ConfigError):
        folder.mkdir(parents=True, exist_ok=True)  # or the second process would add that file
        found = {path: path.stat() for path in folder.glob(_ENTRIES)}
        whole = set()
        end = time.monotonic() + _SECONDS
        for path in sorted(found, key=lambda path: -found[path].st_mtime):
            stamp = f"{path.name} {found[path].st_size} {found[path].st_mtime_ns}"
            if stamp not in checked and time.monotonic() > end:
                continue
            if stamp in checked or _is_whole(path.read_bytes()):
                whole.add(stamp)
            else:
                path.unlink()
        if whole != checked or not (folder / _CHECKED).exists():
            with files.replacing(folder / _CHECKED) as partial:
                partial.write_text(json.dumps(sorted(whole)))


def prune(folder: Path, most: int = MOST_BYTES) -> None:
    """Remove the entries that were used longest ago, until the rest take at most `most` bytes.

    JAX's own bound takes a lock and reads a file for every entry at each write, which would slow
    down every start.
    """
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        found = {path: path.stat() for path in folder.glob(_ENTRIES)}
        for path in sorted(found, key=lambda x: -max(found[x].st_atime, found[x].st_mtime)):
            if (most := most - found[path].st_size) < 0:
                path.unlink(missing_ok=True)


def _is_whole(entry: bytes) -> bool:
    """JAX compresses with Zstandard if it has that, and otherwise with zlib."""
    zstd = "compression.zstd" if sys.version_info >= (3, 14) else "zstandard"
    try:
        (importlib.import_module(zstd) if entry.startswith(_ZSTD) else zlib).decompress(entry)
    except ImportError:  # It is another environment's.
        return True
    except Exception:  # Each library has an error of its own.
        return False
    return True
