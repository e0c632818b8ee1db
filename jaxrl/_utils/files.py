"""Writing files so that a crash leaves the old one or the new one, and reading their versions."""

import contextlib
import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl._utils import limits
from jaxrl._utils.errors import ConfigError

PathLike = str | os.PathLike[str]


def as_path(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise ConfigError(f"{name}={path!r} must be a path.")
    if "://" in os.fspath(path):
        raise ConfigError(f"{name}={path!r} must be on a local or mounted disk, not an address.")
    expanded = Path(path).expanduser()
    if is_too_long(expanded):
        raise ConfigError(
            f"{name}={os.fspath(path)!r} is too long for the file system. Shorten it: most take "
            "255 bytes for the name of a file or a folder."
        )
    return expanded


def check_can_hold(name: str, folder: Path, shown: str | None = None) -> None:
    """Raise a `ConfigError` unless files can be written in a folder, which need not exist yet."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        shown = shown or str(folder)
        raise ConfigError(f"{name}={shown!r}: {nearest} is no folder that can be written to.")


def is_too_long(path: Path) -> bool:
    """Whether the file system refuses it, or a name in it that does not exist yet."""
    nearest = next((each for each in path.parents if os.path.isdir(each)), Path())
    for each in path, *(nearest / name for name in path.parts):
        try:
            each.lstat()
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return True
    return False


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path` at once, with its permissions."""
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"{path} must name a file in a folder that exists.")
    path = path.resolve()  # A link stays one.
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch(0o600 if path.exists() else 0o666)
        yield partial
        sync(partial)
        if path.exists():
            shutil.copymode(path, partial)
        os.replace(partial, path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def not_ours(path: Path, kind: str) -> ConfigError:
    return ConfigError(
        f"{path} exists, and is no {kind} of jaxrl's. Remove it, or choose another name."
    )


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    with contextlib.suppress(OSError) if path.is_dir() else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def parsed(text: str) -> Any:
    """JSON. It raises a `ValueError` for any that the code which reads it would not get through."""
    with contextlib.suppress(RecursionError):
        if not limits.is_deeper(node := json.loads(text), limits.NESTING_OF_FILES):
            return node
    raise ValueError(f"it is nested over {limits.NESTING_OF_FILES} deep")


def check_version(path: Path, header: Any, kind: str, newest: int) -> None:
    """Raise a `ConfigError` unless `header` names a version of the format that is known."""
    version = header.get("version") if isinstance(header, dict) else None
    if type(version) is not int or version < 1 or header.get("format") != f"jaxrl.{kind}":
        raise ConfigError(f"{path} is no {kind} that jaxrl stored.")
    if version > newest:
        raise ConfigError(
            f"{path} has format version {version}, but this jaxrl reads up to {newest}. "
            "Upgrade jaxrl."
        )
