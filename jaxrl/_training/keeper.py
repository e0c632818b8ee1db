"""Keeps a job in a folder: its record, its checkpoints and its table of metrics."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl._core.description import describe
from jaxrl._core.errors import ConfigError, warn
from jaxrl._core.files import as_path
from jaxrl._core.labels import metric_column
from jaxrl._plots.traces import RETURN
from jaxrl._storage import provenance
from jaxrl._storage.checkpoints import Checkpoint, Series
from jaxrl._storage.folder import Folder
from jaxrl._training.history import History
from jaxrl._training.hosts import Hosts
from jaxrl._training.job import Job, Member
from jaxrl._training.outcome import Outcome, Saved
from jaxrl._training.shelf import Shelf
from jaxrl.loggers import TensorBoard

OPTIONS = (
    "seeds",
    "steps",
    "later_steps",
    "num_evals",
    "num_logs",
    "eval_episodes",
    "replicas",
    "max_memory",
    "reading",
)
OBJECTS = ("agent", "env", "eval_env", "configs")


def new_folder(out: Any, every: Any, devices: list[Any]) -> Folder | None:
    """The folder that the option `out` names. Nothing is written yet."""
    if out is None:
        if every is not None:
            raise ConfigError(f"checkpoint_every={every!r} needs a folder to save in. Pass out.")
        return None
    folder = Folder(as_path("out", out))
    Hosts.of(devices).by_leader(folder.check_unused)
    return folder


def claim(folder: Folder, job: Job) -> None:
    """Lock a new folder, and store in it what a record cannot hold."""
    folder.lock()
    folder.check_unused()
    if job.weights is not None:
        folder.write_init(jax.tree.map(np.asarray, job.weights))


def record_of(
    job: Job, every: int | str | None, devices: list[Any], earlier: Any
) -> dict[str, Any]:
    """What goes in run.json at a start, or at a resume from the record `earlier`."""
    start = provenance.of_process(devices)
    objects = {name: describe(getattr(job, name)) for name in OBJECTS}
    if earlier:
        start["replaced"] = {n: earlier[n] for n in OBJECTS if earlier[n] != objects[n]}
    return {
        "kind": "round" if job.stage else "sweep" if job.is_sweep else "run",
        **objects,
        **{name: getattr(job, name) for name in OPTIONS},
        "ends": job.ends,
        "checkpoint_every": every,
        "init": earlier["init"] if earlier else job.init is not None,
        "data": earlier["data"] if earlier else provenance.of_data(job.data),
        "starts": [*earlier["starts"], start] if earlier else [start],
    }


class Keeper:
    """`earlier` is the record of a folder that holds the job already."""

    def __init__(
        self, folder: Folder, job: Job, every: int | str | None, earlier: Any = None
    ) -> None:
        self.folder, self.every, self._job, self._earlier = folder, every, job, earlier
        self._histories: dict[int, tuple[list[Member], History]] = {}
        self._record: dict[str, Any] = {}
        self._read: dict[int, Saved] = {}  # the checkpoint that training will ask for first

    def begin(self, devices: list[Any], will_train: bool) -> None:
        """The first change to the disk. The job has passed every check."""
        self.folder.follow()
        if not will_train and list(self._job.later_steps) == self._earlier["later_steps"]:
            return self._write_metrics()  # a process may have died between a checkpoint and this
        self._record = record_of(self._job, self.every, devices, self._earlier)
        self._record["starts"][-1]["step"] = self.furthest(self._job.members[0]) or 0
        if not self._earlier:
            claim(self.folder, self._job)
        self.folder.write(self._record)
        if self._histories:
            self._write_metrics()

    def events(self) -> TensorBoard:
        """A logger that writes in the folder, wherever that is by then."""

        def where() -> Path:
            self.folder.follow()
            return self.folder.tensorboard

        logger = TensorBoard(self.folder.tensorboard)
        logger._where = where
        return logger

    def latest(self, first: Member) -> Saved | None:
        """Where the members that begin with `first` stand."""
        if first.number in self._read:
            return self._read.pop(first.number)
        checkpoint = self._series(first).latest() if self._earlier else None
        return None if checkpoint is None else Saved.of(checkpoint)

    def outcomes(self) -> list[Outcome]:
        """Of all the members that have begun."""
        outcomes, shelf = [], Shelf(self._job)
        members = self._job.members
        for first in self.folder.first_members() if self._job.is_sweep else [0]:
            if (saved := self.latest(members[first])) is not None:
                batch = [members[number] for number in saved.numbers]
                outcomes.append(shelf.put(Outcome.of(saved, batch, self.folder.name)))
                self._histories[first] = batch, saved.history
                if not outcomes[-1].finished and not self._read:
                    self._read[first] = saved
        return outcomes

    def furthest(self, first: Member) -> int | None:
        """The step of their newest checkpoint."""
        return max(self._series(first).steps(), default=None)

    def save(self, members: list[Member], step: int, saved: Saved) -> None:
        """A disk that refuses is no reason to stop training."""
        self._histories[members[0].number] = members, saved.history
        try:
            self._add(members[0], step, saved.checkpoint())
        except OSError as error:
            kept = self.furthest(members[0])
            fallback = "the start" if kept is None else f"the checkpoint at step {kept:,}"
            warn(
                f"The checkpoint at step {step:,} could not be written to {self.folder.name} "
                f"({error.strerror or error}). A resume would fall back to {fallback}."
            )
        self._write_metrics()

    def _add(self, first: Member, step: int, checkpoint: Checkpoint) -> None:
        """A second time if the folder goes away during the first."""
        series = self._series(first)
        try:
            series.add(step, checkpoint)
            if not self.folder.follow():
                return
        except OSError:
            if not self.folder.follow():
                raise
        if series.path != self._series(first).path:
            series.discard(step)
        self._series(first).add(step, checkpoint)

    def _write_metrics(self) -> None:
        names = {name: None for _, history in self._histories.values() for name in history.names}
        columns = ["config", "seed", "step", *map(metric_column, {RETURN: None} | names)]
        try:
            self.folder.write_metrics(columns, self._rows())
        except OSError as error:
            message = f"{self.folder.metrics_file} could not be written ({error.strerror})."
            warn(message)

    def record_failure(self, message: str) -> None:
        self._record["starts"][-1]["failure"] = message
        self.folder.follow()
        self._write_metrics()
        try:
            self.folder.write(self._record)
        except ConfigError as error:
            warn(str(error))

    def _rows(self) -> Iterator[dict[str, Any]]:
        for members, history in self._histories.values():
            steps = sorted(history.logs.keys() | history.returns.keys())
            for i, member in enumerate(members):
                for step in steps:
                    # Nine digits give a float32 back exactly.
                    values = {metric_column(n): f"{x:.9g}" for n, x in history.at(step, i).items()}
                    yield {"config": member.config, "seed": member.seed, "step": step, **values}

    def _series(self, first: Member) -> Series:
        self.folder.follow()
        return self.folder.series(first.number if self._job.is_sweep else None)
