"""Named arrays on disk, through Orbax's `CheckpointManager`: whole or not there, and checked."""

import contextlib
import glob
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl._parallel.multihost import ALONE, Hosts
from jaxrl._storage import checksums
from jaxrl._utils import files
from jaxrl._utils.errors import ConfigError, warn
from jaxrl._utils.quiet import quiet_logs

KEPT = 3
_ORBAX = "orbax"
_UNFINISHED = ".orbax-checkpoint-tmp"
_PARTIAL = ".partial"
_DISCARDED = ".discarded"
_REFUSALS = OSError, ValueError, RuntimeError, ExceptionGroup  # as TensorStore reports a write


class Checkpoint(NamedTuple):
    arrays: dict[str, Any]  # in NumPy, or lazy
    notes: dict[str, Any]


class Damaged(ConfigError):
    pass


def check_path(path: Path) -> None:
    """Orbax takes a backslash for a separator, and `gs:` for a bucket."""
    if found := re.search(r"\\|gs:(?=/|$)", path.resolve().as_posix()):
        raise ConfigError(f"Orbax cannot use {path}, which has {found[0]} in it. Rename that.")
    if files.is_too_long(path.absolute().joinpath(*["x" * 99] * 4)):  # as deep as its files lie
        raise ConfigError(f"{path} is too long a path to hold checkpoints. Choose a shorter one.")


class Saving:
    """A checkpoint that Orbax writes in the background. Each of the `hosts` makes one.

    If the name of `path` is a step, `keep` of the steps beside it stay, or all.
    """

    def __init__(
        self, path: Path, checkpoint: Checkpoint, hosts: Hosts = ALONE, keep: int | None = None
    ) -> None:
        self._path = path.resolve()
        self._hosts = hosts
        self._manager = None
        self._fault = ""
        self._quiet = contextlib.ExitStack()
        if hosts.is_primary:
            _remove_leftovers(self._path)
        # Orbax would remove what is there before it had written anything.
        (replaces,) = hosts.all_max(hosts.is_primary and os.path.exists(path))
        is_step = _is_step(path.name)
        self._written = self._path.with_name(path.name if is_step and not replaces else _PARTIAL)
        with contextlib.ExitStack() as quiet, self._noting_faults():
            quiet.enter_context(quiet_logs(logging.CRITICAL))  # Orbax logs what it raises.
            self._start(checkpoint, int(path.name) if is_step else 0, keep)
            self._quiet = quiet.pop_all()

    @property
    def is_under_way(self) -> bool:
        return self._manager is not None and self._manager.is_saving_in_progress()

    def wait(self) -> None:
        """For this process's part. The primary's is the last to end."""
        with self._quiet, self._noting_faults():
            if self._manager is not None:
                self._manager.close()
                if self._hosts.is_primary:
                    _blank_note(self._written)
                    if self._written != self._path:
                        _discard(self._path)
                        self._written.rename(self._path)
                    files.sync(self._path.parent)
        self._manager = None
        if self._fault and self._hosts.is_primary:
            _remove_leftovers(self._path)

    def fault(self) -> str:
        """Why it was not written, on all hosts alike, or nothing. It leaves nothing behind then."""
        self.wait()
        # Of another's refusal, the primary knows only that something is missing.
        others = self._hosts.first_text("" if self._hosts.is_primary else self._fault)
        return others or self._hosts.first_text(self._fault)

    def _start(self, checkpoint: Checkpoint, step: int, keep: int | None) -> None:
        import orbax.checkpoint as ocp

        from jaxrl._storage import handlers

        arrays = handlers.Arrays(self._hosts)
        keys = _keys(checkpoint.arrays)

        def seal() -> None:
            unfinished = self._written.with_name(self._written.name + _UNFINISHED)
            _blank_note(unfinished / _ORBAX)
            known = {f"{_ORBAX}/{name}": crc for name, crc in arrays.sums.items()}
            sums = checksums.of_files(unfinished, unfinished / _ORBAX, known)
            contents = {"arrays": list(keys), "crc32": sums, "notes": checkpoint.notes}
            checksums.write_contents(unfinished, contents)

        others = Series(self._written.parent).steps() if keep and self._hosts.is_primary else []
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            step_name_format=_Names(step, self._written.name, others),
            create=False,
            temporary_path_class=handlers.TemporaryPath,
            save_root_metadata=False,
            lightweight_initialize=True,
            multiprocessing_options=handlers.options_of(self._hosts),
            async_options=ocp.AsyncOptions(
                timeout_secs=handlers.SECONDS,
                # A process that fails would never come to these. The handler has the one needed.
                barrier_sync_fn=lambda **_: None,
                post_finalization_callback=seal,
                create_directories_asynchronously=False,
            ),
        )
        # Orbax finds the parts of its packed layout by a glob, which "[64,64]" in a path breaks.
        packed = not glob.has_magic(str(self._written))
        handler = handlers.of_trees(arrays, self._hosts, packed)
        manager = ocp.CheckpointManager(
            self._written.parent, options=options, item_handlers={_ORBAX: handler}
        )
        tree = {keys[name]: array for name, array in checkpoint.arrays.items()}
        items = ocp.args.Composite(**{_ORBAX: ocp.args.PyTreeSave(tree)})
        manager.save(step, args=items, force=True)
        self._manager = manager

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except _REFUSALS as error:
            self._fault = self._fault or _first_words(error)


class _Names(NamedTuple):
    """Orbax's `NameFormat`. Its own would overlook the steps of format 1."""

    step: int  # that is to be saved
    name: str  # of its folder
    others: list[int]

    def build_name(self, step: int) -> str:
        return self.name if step == self.step else str(step)

    def find_step(self, base_path: Any, step: int) -> Any:
        import orbax.checkpoint as ocp

        return ocp.step.Metadata(step=step, path=base_path / self.build_name(step))

    def find_all(self, base_path: Any) -> Iterator[Any]:
        return (self.find_step(base_path, step) for step in self.others if step != self.step)


def write(path: Path, checkpoint: Checkpoint) -> None:
    """Raises an `OSError`, and leaves nothing behind, if the disk does not take it."""
    if fault := Saving(path, checkpoint).fault():
        raise OSError(fault)


@quiet_logs()
def read(path: Path, hosts: Hosts = ALONE) -> Checkpoint:
    """The `hosts` share the work of checking it. Large arrays are lazy."""
    from etils import epath

    from jaxrl._storage import handlers

    check_path(path)
    refusal = damage = ""
    try:
        contents = checksums.read_contents(path, hosts)
    except PermissionError as error:
        refusal = _first_words(error)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        damage = " ".join(str(error).split())[:200]
    if refusal := hosts.first_text(refusal):
        raise ConfigError(f"{path} cannot be read ({refusal}).")
    if damage := hosts.first_text(damage):
        raise Damaged(f"{path} is damaged ({damage}).")
    keys = _keys(contents["arrays"])
    with contextlib.closing(handlers.of_trees(handlers.Arrays(ALONE), ALONE)) as handler:
        by_key = handler.restore(epath.Path((path / _ORBAX).resolve()))
    return Checkpoint({name: by_key[key] for name, key in keys.items()}, contents["notes"])


class Series:
    """The last few checkpoints of one program, each in a folder named by its step."""

    def __init__(self, path: Path, hosts: Hosts = ALONE) -> None:
        self.path = path
        self._hosts = hosts

    def steps(self) -> list[int]:
        names = os.listdir(self.path) if self.path.is_dir() else []
        return sorted(map(int, filter(_is_step, names)))

    def latest(self) -> Checkpoint | None:
        """The newest that is whole, or None if none was ever written."""
        faults = []
        for step in reversed(self.steps()):
            try:
                checkpoint = read(self.path / str(step), self._hosts)
            except Damaged as error:
                faults.append(str(error))
                continue
            if faults:
                warn(f"{' '.join(faults)} Falling back to the checkpoint at step {step:,}.")
            return checkpoint
        if faults:
            raise ConfigError(
                f"{faults[0]} No earlier checkpoint is whole. If they cannot be mended, move "
                f"{self.path} aside, and resume will train from the start."
            )
        return None

    def at(self, step: int) -> Checkpoint:
        # On several hosts the first has just written it, and the others' lists may be stale.
        if not self._hosts.several and step not in (steps := self.steps()):
            kept = f"those of the steps {', '.join(map(str, steps))}" if steps else "none"
            raise ConfigError(
                f"{self.path} has no checkpoint of step {step}, but {kept}. To have more, train "
                "with keep= and checkpoint_every=."
            )
        return read(self.path / str(step), self._hosts)

    def add(self, step: int, checkpoint: Checkpoint, keep: int | None) -> Saving:
        for later in self.steps() if self._hosts.is_primary else []:
            if later > step:  # It was passed over, but may yet be mended.
                with contextlib.suppress(OSError):  # which shows at the write
                    _discard(self.path / f"damaged-{later}")
                    (self.path / str(later)).rename(self.path / f"damaged-{later}")
        return Saving(self.path / str(step), checkpoint, self._hosts, keep)

    def discard(self, step: int) -> None:
        with contextlib.suppress(OSError):
            _discard(self.path / str(step))


def _blank_note(folder: Path) -> None:
    """Orbax marks a folder as complete with a file that holds its whole path."""
    for note in folder.glob("commit_success.txt"):
        note.write_bytes(b"")


def _is_step(name: str) -> bool:
    return bool(re.fullmatch("0|[1-9][0-9]*", name))


def _keys(names: Iterable[str]) -> dict[str, str]:
    """Orbax makes paths of its keys, and the name of a metric or a layer can be any text."""
    keys = {n: f"{i}.{re.sub('[^A-Za-z0-9_]', '.', n)[:150]}" for i, n in enumerate(names)}
    # That suffix is reserved.
    return {name: f"{key}_" if key.endswith("__lock") else key for name, key in keys.items()}


def _discard(path: Path) -> None:
    """By way of another name, so that no half-removed checkpoint is ever found."""
    if path.exists():
        _remove(path.with_name(_DISCARDED))
        _remove(path.rename(path.with_name(_DISCARDED)))


def _remove_leftovers(beside: Path) -> None:
    """Of a write that was refused or killed."""
    steps = beside.parent.glob(f"*{_UNFINISHED}") if _is_step(beside.name) else ()
    for path in *steps, *map(beside.with_name, [_PARTIAL, _PARTIAL + _UNFINISHED, _DISCARDED]):
        _remove(path)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)


def _first_words(error: BaseException) -> str:
    text = " ".join(str(error.__cause__ or error).split())
    code = re.search(r"(?:os_error_code='|\[OS error [^\]]*?|\[Errno )(\d+)[':\]]", text)
    # Paths would crowd out the cause.
    text = re.sub(r'"[^"]*/[^"]*"', '"..."', text.partition(" [")[0])
    return os.strerror(int(code[1])) if code else text[:300] or type(error).__name__
