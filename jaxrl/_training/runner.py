"""Trains a job, one batch of members after another, and gathers the results."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from jaxrl._core.errors import ConfigError, warn
from jaxrl._training import results
from jaxrl._training.capacity import Capacity
from jaxrl._training.driver import Driver, Surroundings
from jaxrl._training.hosts import Hosts
from jaxrl._training.job import Job, Member
from jaxrl._training.keeper import Keeper
from jaxrl._training.outcome import Outcome, Saved
from jaxrl._training.progress import Progress
from jaxrl._training.reporting import Callback, Reporter
from jaxrl._training.shelf import Shelf
from jaxrl._training.signals import Signals


def run(
    job: Job,
    devices: list[Any],
    keeper: Keeper | None,
    callbacks: list[Callback],
    progress: bool | None,
) -> Any:
    """A `Run` or a `Sweep`."""
    result = Runner(job, devices, keeper, callbacks, progress).run()
    if not result.finished:
        warn_of_interruption(job.label, None if keeper is None else keeper.folder.name)
    return result


def warn_of_interruption(label: str, folder: str | None) -> None:
    advice = (
        "" if folder is None else f" Finish it with jaxrl.resume({folder!r}) or `jaxrl resume`."
    )
    warn(f"{label} was interrupted, so the result is partial.{advice}")


class Runner:
    def __init__(
        self,
        job: Job,
        devices: list[Any],
        keeper: Keeper | None,
        callbacks: list[Callback],
        progress: bool | None,
    ) -> None:
        self._job, self._devices, self._keeper = job, devices, keeper
        self._callbacks, self._progress = callbacks, progress
        self._hosts, self._signals = Hosts.of(devices), Signals()
        self._capacity, self._shelf = Capacity(job, devices, keeper is not None), Shelf(job)
        self._outcomes: dict[int, Outcome] = {}  # by the number of a batch's first member
        self._since = time.perf_counter()

    @property
    def interrupted(self) -> bool:
        """Whether it was asked to stop, even if too late to cut it short."""
        return bool(self._signals.received)

    def run(self) -> Any:
        job, keeper, leads = self._job, self._keeper, self._hosts.leads
        events = [] if keeper is None else [keeper.events()]
        reporter = Reporter(job, [*events, *self._callbacks] if leads else [])
        label = job.label + f" x{len(job.members)}" * job.is_sweep
        label += f", {job.stage}" * bool(job.stage)
        total = sum(member.plan.steps for member in job.members)
        try:
            with Progress(self._progress if leads else False, label, total) as bar:
                self._train(Surroundings(job, self._hosts, self._signals, bar, reporter, keeper))
        except KeyboardInterrupt:  # while compiling, or for the second time
            if not self._outcomes:
                raise
            self._signals.note_ctrl_c()
        finally:
            if keeper is not None:
                keeper.folder.unlock()
        self._signals.pass_on()
        return results.of(job, list(self._outcomes.values()))

    def _train(self, around: Surroundings) -> None:
        keeper = self._keeper
        for outcome in [] if keeper is None else keeper.outcomes():
            self._outcomes[outcome.members[0].number] = outcome
            if outcome.finished:
                around.progress.skip(sum(member.plan.steps for member in outcome.members))
        # Tracing finds the last kinds of bad input, so it comes before any training or writing.
        self._since = time.perf_counter()
        finished = self._numbers
        groups = [g for g in self._job.groups if not all(finished.get(m.number) for m in g)]
        for group in groups:
            self._begun(group)
            self._capacity.check(group)
        if keeper is not None:
            self._hosts.by_leader(lambda: keeper.begin(self._devices, bool(groups)))
        for group in groups:
            for batch, size in self._batches(group):
                self._train_batch(around, batch, size)
                if self.interrupted or not self._outcomes[batch[0].number].finished:
                    return

    def _begun(self, group: list[Member]) -> list[Outcome]:
        """The group's batches that have. Raises if a change would split an unfinished one."""
        numbers = {member.number for member in group}
        begun = [each for each in self._outcomes.values() if each.members[0].number in numbers]
        if any(
            m.number not in numbers for each in begun if not each.finished for m in each.members
        ):
            raise ConfigError(
                "After this change, configs that were saved together would need different "
                "programs. Change numbers only to other numbers."
            )
        return begun

    def _batches(self, group: list[Member]) -> Iterator[tuple[list[Member], int]]:
        """Each batch to train, and its padded size. A resume keeps that, and so the rounding."""
        begun = [(each.members, each.finished) for each in self._begun(group)]
        size = max((len(batch) for batch, _ in begun), default=len(group))
        size = max(size, self._job.width or 0) if begun and size == len(group) else size
        yield from ((batch, size) for batch, finished in begun if not finished)
        taken = self._numbers
        if fresh := [member for member in group if member.number not in taken]:
            size = self._capacity.fit(fresh, size if begun else None)
            yield from ((fresh[i : i + size], size) for i in range(0, len(fresh), size))

    @property
    def _numbers(self) -> dict[int, bool]:
        """Whether each member that has begun has finished."""
        return {m.number: each.finished for each in self._outcomes.values() for m in each.members}

    def _train_batch(self, around: Surroundings, members: list[Member], size: int) -> None:
        saved = None if self._keeper is None else self._keeper.latest(members[0])
        if saved is None and self._job.starts is not None:
            saved = Saved.gathered([self._job.starts[member.number] for member in members])
        programs = self._capacity.trace(members, size)
        programs.compile()
        with self._signals.deferred(), contextlib.closing(around.reporter):
            driver = Driver(around, members, programs, saved, time.perf_counter() - self._since)
            del saved  # the devices have the state now
            self._outcomes.pop(members[0].number, None)
            self._outcomes[members[0].number] = self._shelf.put(driver.run())
        self._since = time.perf_counter()
