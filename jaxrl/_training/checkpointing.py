"""Keeps an experiment in a folder: its record, its checkpoints and its table of metrics."""

import contextlib
import dataclasses
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl._describe.description import describe
from jaxrl._describe.labels import RETURN, metric_column
from jaxrl._describe.privacy import without_secrets
from jaxrl._parallel.multihost import ALONE, Hosts
from jaxrl._storage import identity, provenance
from jaxrl._storage.checkpoints import KEPT, Checkpoint, Damaged, Saving, Series
from jaxrl._storage.folder import Folder
from jaxrl._training import offloading
from jaxrl._training.experiment import Experiment, Member
from jaxrl._training.history import History
from jaxrl._training.snapshot import Snapshot
from jaxrl._utils.errors import ConfigError, warn
from jaxrl._utils.files import as_path
from jaxrl.loggers import TensorBoard

OPTIONS = (
    "seeds",
    "steps",
    "later_steps",
    "eval_at_start",
    "stop_at",
    "num_evals",
    "num_logs",
    "eval_episodes",
    "replicas",
    "max_memory",
    "diagnostics",
    "grown_from",
    "shard",
)
OBJECTS = ("agent", "env", "eval_env", "configs")
# How the names of a checkpoint's arrays begin.
_HISTORY = "history/"
_STATE = "state/"


def new_folder(out: Any, every: Any, devices: list[Any]) -> Folder | None:
    """The folder that the option `out` names. Nothing is written yet."""
    if out is None:
        if every is not None:
            raise ConfigError(f"checkpoint_every={every!r} needs a folder to save in. Pass out.")
        return None
    folder = Folder(as_path("out", out))
    Hosts.of(devices).on_primary(folder.check_unused)
    return folder


def wants_events(tensorboard: Any, earlier: Any) -> bool:
    """The option `tensorboard`, which a resume takes from the record `earlier` by default."""
    if tensorboard is None:
        return bool((earlier or {}).get("tensorboard", True))
    if not isinstance(tensorboard, bool):
        raise ConfigError(
            f"tensorboard={tensorboard!r} must be True or False. To write the events elsewhere, "
            "pass callback=jaxrl.loggers.TensorBoard(folder)."
        )
    return tensorboard


def claim(folder: Folder, experiment: Experiment) -> None:
    """Lock a new folder, and store in it what a record cannot hold."""
    folder.lock()
    folder.check_unused()
    if experiment.weights is not None:
        folder.write_init(jax.tree.map(np.asarray, experiment.weights))


def record_of(
    experiment: Experiment, every: int | str | None, devices: list[Any], earlier: Any
) -> dict[str, Any]:
    """What goes in run.json at a start, or at a resume from the record `earlier`."""
    start = provenance.of_process(devices)
    objects = {name: without_secrets(describe(getattr(experiment, name))) for name in OBJECTS}
    if earlier:
        kept = objects | (
            {"configs": earlier["configs"]} if _has_grown(experiment, earlier) else {}
        )
        start["replaced"] = {n: earlier[n] for n in OBJECTS if earlier[n] != kept[n]}
    return {
        "kind": "round" if experiment.stage else "sweep" if experiment.is_sweep else "run",
        **objects,
        **{name: getattr(experiment, name) for name in OPTIONS},
        "held": experiment.numbers_held if experiment.shard else [],
        "reading": experiment.conventions.reading,
        "begun_in": experiment.conventions.begun_in,
        "ends": experiment.ends,
        "checkpoint_every": every,
        **identity.of(experiment, earlier),
        "code": identity.with_edits(experiment, earlier or {}),
        "starts": [*earlier["starts"], start] if earlier else [start],
    }


def _has_grown(experiment: Experiment, earlier: dict[str, Any]) -> bool:
    return len(experiment.grown_from) > len(earlier.get("grown_from", ()))


def read_snapshots(
    folder: Folder, experiment: Experiment, step: int | None = None, hosts: Hosts = ALONE
) -> dict[int, Snapshot]:
    """Of all the batches that have begun, by the stored number of each one's first member."""
    room = offloading.host_budget(experiment)
    snapshots = {}
    for first in folder.first_members() if experiment.is_sweep else [0]:
        if (snapshot := read_snapshot(folder, experiment, first, step, hosts)) is not None:
            snapshots[first] = offloading.after_reading(experiment, snapshot, room, hosts)
    return snapshots


def read_snapshot(
    folder: Folder, experiment: Experiment, first: int, step: int | None, hosts: Hosts
) -> Snapshot | None:
    """The checkpoint at `step`, or the newest, of the batch that begins with the member `first`."""
    series = folder.series(first if experiment.is_sweep else None, hosts)
    if (checkpoint := series.latest() if step is None else series.at(step)) is None:
        return None
    members = [experiment.own_members[number] for number in checkpoint.notes["numbers"]]
    problem = members[0].problem
    arrays = experiment.migrated(problem.agent, checkpoint.arrays, problem.env)
    curves, state = (
        {n.removeprefix(part): x for n, x in arrays.items() if n.startswith(part)}
        for part in (_HISTORY, _STATE)
    )
    history = History.from_stored(curves, checkpoint.notes)
    snapshot = Snapshot.from_arrays(members, history, state, folder.name)
    return dataclasses.replace(snapshot, actions=checkpoint.notes.get("actions"))


class _Pending(NamedTuple):
    first: Member
    step: int
    checkpoint: Checkpoint
    series: Series
    saving: Saving


class RunWriter:
    """Each of the `hosts` has one, and writes its share of the checkpoints.

    `earlier` is the record of a folder that holds the experiment already.
    """

    def __init__(
        self,
        folder: Folder,
        experiment: Experiment,
        hosts: Hosts,
        every: int | str | None,
        earlier: Any = None,
        keep: int | str | None = None,
        tensorboard: bool | None = None,
    ) -> None:
        self.folder = folder
        self.every = every
        self._hosts = hosts
        self._tensorboard = wants_events(tensorboard, earlier)
        self._pending: _Pending | None = None
        self._changes = 0  # the folder's, when that began
        self._saved: tuple[int, int] | None = None  # the first member and the step, if it went well
        self._keep = keep or (earlier or {}).get("keep")
        self._experiment = experiment
        self._earlier = earlier
        self._histories: dict[int, tuple[list[Member], History]] = {}
        self._record: dict[str, Any] = {}
        self.has_failed = False  # at the last checkpoint
        #: What is missing from the folder of each batch that has ended, and where it is instead.
        self.losses: list[str] = []
        self.metrics_fault = ""  # of the last write

    @property
    def resumes(self) -> bool:
        return bool(self._earlier)

    def begin(
        self, devices: list[Any], snapshots: dict[int, Snapshot], will_train: bool, kernels: str
    ) -> None:
        """The first change to the disk. The experiment has passed every check."""
        self._histories = {first: (each.members, each.history) for first, each in snapshots.items()}
        self.folder.follow()
        budget = list(self._experiment.later_steps), self._experiment.stop_at
        if not (
            will_train
            or _has_grown(self._experiment, self._earlier)
            or budget != (self._earlier["later_steps"], self._earlier.get("stop_at"))
        ):
            return self._write_metrics()  # a process may have died between a checkpoint and this
        self._record = record_of(self._experiment, self.every, devices, self._earlier)
        self._record |= {"keep": self._keep, "tensorboard": self._tensorboard}
        first = next(iter(self._experiment.own_members.values()))
        self._record["starts"][-1]["step"] = self.furthest(first) or 0
        self._record["starts"][-1]["kernels"] = kernels
        if not self._earlier:
            claim(self.folder, self._experiment)
        self.folder.write(self._record)
        if self._histories:
            self._write_metrics()

    def loggers(self) -> list[TensorBoard]:
        """One that writes events in the folder, wherever that is by then."""

        def where() -> Path:
            self.folder.follow()
            return self.folder.tensorboard

        logger = TensorBoard(self.folder.tensorboard)
        logger._where = where
        return [logger] if self._tensorboard else []

    def furthest(self, first: Member) -> int | None:
        """The step of their newest checkpoint."""
        return max(self._series(first, ALONE).steps(), default=None)

    def save(
        self,
        members: list[Member],
        step: int,
        state: dict[str, Any],
        history: History,
        actions: tuple[int, Any] | None,
    ) -> None:
        """It goes on in the background. The one before must have been `settle`d."""
        self._histories[members[0].stored] = members, history
        curves, notes = history.stored()
        notes["numbers"] = [member.stored for member in members]
        notes["actions"] = actions
        parts = {_STATE: state, _HISTORY: curves}
        arrays = {part + name: x for part, some in parts.items() for name, x in some.items()}
        self._pending = self._start(members[0], step, Checkpoint(arrays, notes))

    @property
    def is_busy(self) -> bool:
        return self._pending is not None and self._pending.saving.is_under_way

    def wait(self) -> None:
        """Until this process has stopped writing. The others need not take part."""
        if self._pending is not None:
            self._pending.saving.wait()

    def settle(self, is_last: bool = False) -> None:
        """See the last save to its end. A disk that refuses is no reason to stop training."""
        if self._pending is None:
            return
        first, step, checkpoint, series, saving = self._pending
        fault = saving.fault()
        self.folder.follow()
        again = self.folder.changes != self._changes
        if self._hosts.is_primary:
            steps = series.steps()
            is_full = re.search("No space|[Qq]uota", fault)
            if series.path.resolve() != self._series(first, ALONE).path.resolve():
                series.discard(step)  # from what has taken the folder's place
            elif is_full and self._most is not None and len(steps) >= max(self._most, 2):
                series.discard(steps[0])  # which this one was to replace
                again = True
        if self._hosts.all_max(again)[0]:
            self._pending = self._start(first, step, checkpoint)
            fault = self._pending.saving.fault()
        self._pending = None
        self._saved = None if fault else (first.stored, step)
        self.has_failed = bool(fault)
        if fault and is_last:
            self.losses.append(
                f"The final checkpoint, of step {step:,}, could not be written to "
                f"{self.folder.name} ({fault}).{self._rescue(first, step, checkpoint)}"
            )
        elif fault and self._hosts.is_primary:
            kept = self.furthest(first)
            fallback = "the start" if kept is None else f"the checkpoint at step {kept:,}"
            warn(
                f"The checkpoint at step {step:,} could not be written to {self.folder.name} "
                f"({fault}). A resume would fall back to {fallback}."
            )

    def _rescue(self, first: Member, step: int, checkpoint: Checkpoint) -> str:
        """Try the temporary folder, which is often on another disk, and say how that went."""
        if self._hosts.several:
            return ""
        with contextlib.suppress(OSError, ConfigError):
            spare = Folder(Path(tempfile.mkdtemp(prefix="jaxrl-rescued-")))
            series = spare.series(first.stored if self._experiment.is_sweep else None)
            series.path.mkdir(parents=True)
            if not series.add(step, checkpoint, None).fault():
                spare.write(self._record)
                return f" It is in {spare.name}: load that, or copy its checkpoints folder back."
            shutil.rmtree(spare.path)
        return ""

    def last_saved(self, first: int) -> Snapshot | None:
        """From the last save, if that was of this batch and went well."""
        if self._saved is not None and self._saved[0] == first:
            with contextlib.suppress(Damaged):
                return read_snapshot(self.folder, self._experiment, *self._saved, self._hosts)
        return None

    @property
    def _most(self) -> int | None:
        return None if isinstance(self._keep, str) else self._keep or KEPT

    def _start(self, first: Member, step: int, checkpoint: Checkpoint) -> _Pending:
        series = self._series(first, self._hosts)
        self._changes = self.folder.changes
        saving = series.add(step, checkpoint, self._most)
        if self._hosts.is_primary:
            self._write_metrics()
        return _Pending(first, step, checkpoint, series, saving)

    def _write_metrics(self) -> None:
        names = {name: None for _, history in self._histories.values() for name in history.columns}
        columns = ["config", "seed", "step", *map(metric_column, {RETURN: None} | names)]
        try:
            self.folder.write_metrics(columns, self._lines(columns[3:]))
            self.metrics_fault = ""
        except OSError as error:  # The next checkpoint writes it whole again.
            self.metrics_fault = (
                f"{self.folder.metrics_file} could not be written ({error.strerror}). jaxrl.resume "
                "makes it from the checkpoint."
            )

    def record_failure(self, message: str) -> None:
        self._record["starts"][-1]["failure"] = message
        self.folder.follow()
        self._write_metrics()
        try:
            self.folder.write(self._record)
        except ConfigError as error:
            warn(str(error))

    def _lines(self, columns: list[str]) -> Iterator[str]:
        for members, history in self._histories.values():
            heads = [f"{member.config},{member.seed}," for member in members]
            by_step = []
            for step in sorted(history.logs.keys() | history.returns.keys()):
                names, values = history.at(step)
                places = {metric_column(name): i for i, name in enumerate(names)}
                # Nine digits give a float32 back exactly.
                form = ",".join([str(step), *("%.9g" * (name in places) for name in columns)])
                rows = values[:, [places[name] for name in columns if name in places]]
                by_step.append((step, form + "\r\n", rows))
            for i, head in enumerate(heads):
                shown = (each[1:] for each in by_step if history.shows(i, each[0]))
                yield from (head + form % tuple(rows[i].tolist()) for form, rows in shown)

    def _series(self, first: Member, hosts: Hosts) -> Series:
        return self.folder.series(first.stored if self._experiment.is_sweep else None, hosts)
