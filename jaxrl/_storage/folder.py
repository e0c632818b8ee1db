"""The folder of a run: its layout, its version and its lock."""

import contextlib
import csv
import errno
import itertools
import json
import os
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._core.conventions import VERSION
from jaxrl._describe import privacy
from jaxrl._parallel.multihost import ALONE, Hosts
from jaxrl._storage import checkpoints
from jaxrl._storage.checkpoints import Checkpoint, Series, check_path
from jaxrl._utils import files
from jaxrl._utils.errors import ConfigError, warn
from jaxrl._utils.leaves import Arrays


class Folder:
    def __init__(self, path: Path, outer: "Folder | None" = None) -> None:
        self._outer = outer  # the search that it is a round of
        self._lock: int | None = None
        self.changes = 0  # how often it has been found moved or deleted
        # As last read or written, to put back if they are deleted.
        self._record: dict[str, Any] | None = None
        self._weights: Arrays | None = None
        self._place(path)

    def _place(self, path: Path) -> None:
        self.name: str = os.path.join(self._outer.name, path.name) if self._outer else str(path)
        self.path = path.absolute()  # a callback may change the working directory
        self.record_file = self.path / "run.json"
        self.metrics_file = self.path / "metrics.csv"
        self.tensorboard = self.path / "tensorboard"
        self._init = self.path / "init"
        self._checkpoints = self.path / "checkpoints"
        self._lock_file = self.path / ".lock"

    @property
    def holds_a_run(self) -> bool:
        return self.record_file.exists()

    def below(self, name: str) -> "Folder":
        """That of one round of a search."""
        self.follow()
        return Folder(self.path / name, self)

    def series(self, first_member: int | None, hosts: Hosts = ALONE) -> Series:
        """The checkpoints of a run, or of the members of a sweep that train together."""
        below = "" if first_member is None else f"from-{first_member}"
        self.follow()  # Only the primary has the lock, and can.
        where = hosts.first_text(str(self._checkpoints) if hosts.is_primary else "")
        return Series(Path(where) / below, hosts)

    def first_members(self) -> list[int]:
        """Of each series of a sweep."""
        names = [path.name.removeprefix("from-") for path in self._checkpoints.glob("from-*")]
        return sorted(int(name) for name in names if name.isdecimal())

    def check_unused(self) -> None:
        """Raise a `ConfigError` unless a new run can go here. It changes nothing."""
        check_path(self.path)
        files.check_can_hold("out", self.path, self.name)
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
        for path in ours if self._lock_file.exists() else [*ours, self._init]:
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

    def follow(self) -> None:
        """Go where a locked folder has been moved, or make it again if it has been deleted.

        What fails here shows at the write that comes next.
        """
        before = self.path
        is_restored = False
        with contextlib.suppress(OSError, ConfigError):
            if self._outer is not None:
                self._outer.follow()
                self._place(self._outer.path / self.path.name)
            elif self._lock is None:
                return
            elif not self._is_locked(self.path):
                self._find()
            if self._record is not None and not self.holds_a_run:
                is_restored = True
                self._restore(self._record)
        self.changes += is_restored or self.path != before

    def _is_locked(self, path: Path) -> bool:
        """Whether the folder at `path` has the file that this one holds open."""
        with contextlib.suppress(OSError):
            assert self._lock is not None
            return os.path.samestat(os.fstat(self._lock), os.stat(path / self._lock_file.name))
        return False

    def _find(self) -> None:
        name = self.name
        before = self.path
        # Linux keeps track of an open file. Elsewhere a move looks like a deletion.
        moved = Path(os.path.realpath(f"/proc/self/fd/{self._lock}")).parent
        with contextlib.suppress(ConfigError):
            if self._is_locked(moved):
                check_path(moved)
                self._place(moved)
        if self.path == before:
            self._lock_again()
        else:
            with contextlib.suppress(OSError):  # for the program that will look there
                before.symlink_to(moved, target_is_directory=True)
        if self.path != before:
            warn(f"{name} was moved or replaced during training, which goes on in {self.name}.")

    def _lock_again(self) -> None:
        """At its path, or beside it if something else is there now."""
        beside = (self.path.with_name(f"{self.path.name}-{n}") for n in itertools.count(2))
        other = Folder(self.path)
        try:
            if other.holds_a_run and other.read() != self._record:
                other.check_unused()  # which refuses
            other.lock()
        except ConfigError:
            other = Folder(next(path for path in beside if not os.path.lexists(path)))
            other.lock()
            self._place(other.path)
        self.unlock()
        self._lock = other._lock

    def _restore(self, record: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self._weights is not None:
            self.write_init(self._weights)
        self.write(record)
        if self._outer is None:
            warn(
                f"The run's files were removed during training, so {self.name} starts again with "
                "the next checkpoint. Members of a sweep that had ended keep their metrics, but "
                "have no checkpoint until resume trains them again."
            )

    def read_init(self) -> Arrays:
        self._weights = {n: np.asarray(x) for n, x in checkpoints.read(self._init).arrays.items()}
        return self._weights

    def write_init(self, weights: Arrays) -> None:
        try:
            checkpoints.write(self._init, Checkpoint(weights, {}))
        except OSError as error:
            raise ConfigError(f"{self._init} cannot be written ({error}).") from error
        self._weights = weights

    def read(self) -> dict[str, Any]:
        try:
            record = files.parsed(self.record_file.read_text("utf-8"))
        except (FileNotFoundError, NotADirectoryError):
            raise ConfigError(f"{self.name} holds no run{self._instead()}") from None
        except (OSError, ValueError) as error:
            raise ConfigError(f"{self.record_file} cannot be read ({error}).") from error
        files.check_version(self.record_file, record, "run", VERSION)
        self._record = privacy.restored(record, self.path)
        return dict(self._record)

    def _instead(self) -> str:
        """What is there in place of a run."""
        if below := sorted(file.parent.name for file in self.path.glob("*/run.json")):
            some = ", ".join(os.path.join(self.name, name) for name in below[:4])
            return (
                f" itself, but folders in it do: {some}{', ...' * (len(below) > 4)}. Name one. "
                f"`jaxrl table {shlex.quote(self.name)}` or jaxrl.results compares them all."
            )
        hint = " Open a policy's file with jaxrl.load_policy." if self.path.is_file() else ""
        return f": it has no run.json.{hint}"

    def write(self, record: dict[str, Any]) -> None:
        for leftover in self.path.glob(".?*.partial"):  # of a process that was killed
            leftover.unlink()
        record = {"format": "jaxrl.run", "version": VERSION, **record}
        text = json.dumps(privacy.shareable(record, self.path), indent=1)
        try:
            with files.replacing(self.record_file) as partial:
                partial.write_text(text + "\n", "utf-8")
        except OSError as error:
            raise ConfigError(f"{self.record_file} cannot be written ({error}).") from error
        self._record = privacy.restored(json.loads(text), self.path)

    def write_metrics(self, columns: list[str], lines: Iterable[str]) -> None:
        with (
            files.replacing(self.metrics_file) as partial,
            partial.open("w", newline="", encoding="utf-8") as file,
        ):
            csv.writer(file).writerow(map(_as_text, columns))
            file.writelines(lines)

    def read_metrics(self) -> Any:
        """A pandas frame, whose columns have the names that were written."""
        import pandas

        return pandas.read_csv(self.metrics_file).rename(columns=lambda n: n.removeprefix("'"))


def _as_text(name: str) -> str:
    """An apostrophe keeps a spreadsheet from taking a name for a formula."""
    return f"'{name}" if name.lstrip()[:1] in "=+-@'" else name
