"""Trains an experiment, one batch of members after another, and gathers the results."""

import contextlib
import signal
import time
from typing import Any

from jaxrl._parallel import setup
from jaxrl._parallel.multihost import Hosts
from jaxrl._storage.folder import Folder
from jaxrl._training import batching, offloading
from jaxrl._training.callbacks import Callback, Reporter
from jaxrl._training.checkpointing import RunWriter, read_snapshots
from jaxrl._training.experiment import Experiment, Member
from jaxrl._training.inspection import Inspection
from jaxrl._training.signals import Signals
from jaxrl._training.snapshot import Snapshot
from jaxrl._training.sweep import result_of
from jaxrl._training.trainer import Trainer
from jaxrl._utils import garbage
from jaxrl._utils.errors import CheckpointError, warn


def run_experiment(
    experiment: Experiment,
    devices: list[Any],
    writer: RunWriter | None,
    callbacks: list[Callback],
    progress: bool | None,
    inspection: Inspection = Inspection(),  # noqa: B008 (a tuple)
    signals: Signals | None = None,
) -> Any:
    """Train what is left of it, and return a `Run` or a `Sweep`."""
    hosts = Hosts.of(devices)
    signals = signals or Signals()
    setup.check_cache_is_shared(hosts)
    inspection.check(experiment, hosts)
    budget = batching.Budget.of(devices)
    room = offloading.host_budget(experiment)
    if not hosts.is_primary:
        callbacks = []
        progress = False
    elif writer is not None:
        callbacks = [*writer.loggers(), *callbacks]
    reporter = Reporter(experiment, callbacks, progress)
    snapshots: dict[int, Snapshot] = {}  # by the stored number of a batch's first member
    try:
        if writer is not None and writer.resumes:
            snapshots |= read_snapshots(writer.folder, experiment, hosts=hosts)
        if inspection.debug:
            _warn_of_earlier_failures(experiment, snapshots)
        done = {m.number for each in snapshots.values() if each.finished for m in each.members}
        reporter.progress.skip(sum(experiment.members[n].schedule.steps for n in done))
        groups = [group for group in experiment.own_groups if {m.number for m in group} - done]
        since = time.perf_counter()
        # Tracing finds the last kinds of bad input, so it comes before any training or writing.
        kernels = "xla"
        for group in groups:
            batching.begun(group, snapshots.values())
            with garbage.paused():
                compiled = batching.check(experiment, group, devices)
            if experiment.diagnostics and not any("grad_norm" in x for x in compiled.metric_names):
                warn(
                    f"diagnostics=True sees no gradient step in {group[0].problem.label}. Step "
                    "with parts.optimizers.step, or with an optimiser from parts.optimizers.build."
                )
            if writer is not None and compiled.is_fused:
                kernels = "fused"
            del compiled  # which holds the data on the devices
        if writer is not None:
            hosts.on_primary(lambda: writer.begin(devices, snapshots, bool(groups), kernels))
        left = batching.batches(experiment, groups, snapshots, devices, budget, writer is not None)
        for members, size in left:
            first = members[0].stored
            with garbage.paused():
                compiled = experiment.trace(members, devices, size)
                compiled.compile()
                compiled.check_fits(is_compiled=True)
            start = _start(experiment, members, snapshots.get(first))
            with signals.deferred(), contextlib.closing(reporter):
                compile_s = time.perf_counter() - since
                trainer = Trainer(experiment, members, compiled, start, writer, reporter, signals)
                del start  # so that no state stays in memory past its use
                snapshots.pop(first, None)
                snapshot = trainer.run(compile_s, inspection)
                inspection = inspection._replace(profile=None)  # One batch shows it.
                saved = writer.last_saved if writer else None
                if not hosts.all_max(not signals.will_exit)[0]:
                    break  # No process will use the result, and a scheduler allows little time.
                snapshots[first] = offloading.after_training(
                    experiment, snapshot, compiled.population, room, saved
                )
                del trainer, snapshot, compiled
            since = time.perf_counter()
            signals.note(*hosts.all_max(signals.received))
            if signals.received or not snapshots[first].finished:
                break
    except KeyboardInterrupt:  # while compiling, or for the second time
        if not snapshots:
            raise
        signals.note(signal.SIGINT)
    finally:
        reporter.progress.close()
        if writer is not None:
            writer.wait()
            writer.folder.unlock()
    losses = " ".join(filter(None, [*writer.losses, writer.metrics_fault])) if writer else ""
    if losses and signals.will_exit:
        raise CheckpointError(losses)
    signals.pass_on()
    result = result_of(experiment, list(snapshots.values()))
    if losses:
        error = CheckpointError(
            f"{losses} In Python, this error's `.result` is the trained result."
        )
        error.result = result
        raise error
    if not (result.finished or experiment.stage):
        warn_of_interruption(experiment.label, writer.folder if writer else None)
    return result


def _warn_of_earlier_failures(experiment: Experiment, snapshots: dict[int, Snapshot]) -> None:
    failed = [
        (x.members[i], text) for x in snapshots.values() for i, text in x.history.failures.items()
    ]
    for member, text in failed[:1]:
        warn(
            f"{experiment.name_of(member)} failed before this call ({text}), and a sweep keeps no "
            "earlier state of it. To trace that, start the sweep again with debug=True."
        )


def warn_of_interruption(label: str, folder: Folder | None) -> None:
    advice = f" Finish it with jaxrl.resume({folder.name!r}) or `jaxrl resume`." if folder else ""
    warn(f"{label} was interrupted, so the result is partial.{advice}")


def _start(
    experiment: Experiment, members: list[Member], saved: Snapshot | None
) -> Snapshot | None:
    """What a batch goes on from: its checkpoint, or in a search the round before."""
    if saved is None and experiment.starts is not None:
        return Snapshot.gathered(members, [experiment.starts[each.number] for each in members])
    return saved
