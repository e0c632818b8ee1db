"""The folder of a run: its layout, its version and its lock."""

import csv
import errno
import json
import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxrl._core import files
from jaxrl._core.errors import ConfigError, warn
from jaxrl._storage.checkpoints import Series, check_path

VERSION = 2


class Folder:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.path = path.absolute()  # a callback may change the working directory
        self.record_file = self.path / "run.json"
        self.metrics_file = self.path / "metrics.csv"
        self.init = self.path / "init"
        self.tensorboard = self.path / "tensorboard"
        self._checkpoints = self.path / "checkpoints"
        self._lock_file = self.path / ".lock"
        self._lock: int | None = None

    @property
    def holds_a_run(self) -> bool:
        return self.record_file.exists()

    def below(self, name: str) -> "Folder":
        """That of one round of a search."""
        inner = Folder(self.path / name)
        inner.name = os.path.join(self.name, name)
        return inner

    def series(self, first_member: int | None) -> Series:
        """The checkpoints of a run, or of the members of a sweep that train together."""
        below = "" if first_member is None else f"from-{first_member}"
        return Series(self._checkpoints / below)

    def first_members(self) -> list[int]:
        """Of each series of a sweep."""
        names = [path.name.removeprefix("from-") for path in self._checkpoints.glob("from-*")]
        return sorted(int(name) for name in names if name.isdecimal())

    def check_unused(self) -> None:
        """Raise a `ConfigError` unless a new run can go here. It changes nothing."""
        check_path(self.path)
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ConfigError(f"out={self.name!r}: {nearest} is no folder that can be written to.")
        if self.holds_a_run:
            if self._lock is None and self._lock_file.exists():
                self.lock()
                self.unlock()
            raise ConfigError(
                f"{self.name} already holds a run. Go on with jaxrl.resume({self.name!r}) or "
                f"`jaxrl resume {shlex.quote(self.name)}`, or choose another folder."
            )
        # Beside a lock, `init` is what a run left that was killed before it had begun.
        ours = [self.metrics_file, self._checkpoints, self.tensorboard, self.path / "round-1"]
        for path in ours + [self.init] * (not self._lock_file.exists()):
            if path.exists():
                raise ConfigError(f"A run would overwrite {path}. Choose another folder.")

    def lock(self) -> None:
        """Make the folder this process's own, until `unlock` or its death."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise ConfigError(f"{self.name} cannot be written to ({error.strerror}).") from error
        try:
            import fcntl

            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (ImportError, OSError) as error:
            if getattr(error, "errno", None) in (errno.EAGAIN, errno.EACCES):
                self.unlock()
                raise ConfigError(
                    f"{self.name} is in use by another process that is training. Stop that one "
                    "before you resume, or choose another folder."
                ) from None
            warn(f"{self.name} cannot be locked ({error}). Run only one process on it.")

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def read(self) -> dict[str, Any]:
        try:
            record = json.loads(self.record_file.read_text("utf-8"))
        except (FileNotFoundError, NotADirectoryError):
            hint = " Open a policy's file with jaxrl.load_policy." if self.path.is_file() else ""
            raise ConfigError(f"{self.name} holds no run: it has no run.json.{hint}") from None
        except (OSError, ValueError) as error:
            raise ConfigError(f"{self.record_file} cannot be read ({error}).") from error
        files.check_version(self.record_file, record, "run", VERSION)
        return dict(record)

    def write(self, record: dict[str, Any]) -> None:
        for leftover in self.path.glob(".?*.partial"):  # of a process that was killed
            leftover.unlink()
        text = json.dumps({"format": "jaxrl.run", "version": VERSION, **record}, indent=1)
        try:
            with files.replacing(self.record_file) as partial:
                partial.write_text(text + "\n", "utf-8")
        except OSError as error:
            raise ConfigError(f"{self.record_file} cannot be written ({error}).") from error

    def write_metrics(self, columns: list[str], rows: Iterable[dict[str, Any]]) -> None:
        with (
            files.replacing(self.metrics_file) as partial,
            partial.open("w", newline="", encoding="utf-8") as file,
        ):
            csv.writer(file).writerow(map(_as_text, columns))
            csv.DictWriter(file, columns).writerows(rows)

    def read_metrics(self) -> Any:
        """A pandas frame, whose columns have the names that were written."""
        import pandas

        return pandas.read_csv(self.metrics_file).rename(columns=lambda n: n.removeprefix("'"))


def _as_text(name: str) -> str:
    """An apostrophe keeps a spreadsheet from taking a name for a formula."""
    return f"'{name}" if name.lstrip()[:1] in "=+-@'" else name
