"""`load` and `resume`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxrl._compile import tracing
from jaxrl._core import Agent, Env
from jaxrl._core.checks import EvalEnv
from jaxrl._describe.description import changes, describe
from jaxrl._loading import growing, legacy, objects, stored_data
from jaxrl._loading.legacy.arrays import migrated
from jaxrl._parallel.devices import devices_for_run, devices_for_sweep
from jaxrl._parallel.multihost import Hosts
from jaxrl._storage import cadence, checkpoints, provenance
from jaxrl._storage.folder import Folder
from jaxrl._training.callbacks import Callback, as_callbacks
from jaxrl._training.checkpointing import OBJECTS, OPTIONS, RunWriter, read_snapshots
from jaxrl._training.experiment import Experiment, Member, StoredWeights
from jaxrl._training.grid import Config, expand
from jaxrl._training.inspection import Inspection
from jaxrl._training.run_experiment import run_experiment
from jaxrl._training.snapshot import Snapshot
from jaxrl._training.sweep import result_of
from jaxrl._tuning import ranges, study
from jaxrl._tuning.searcher import Searcher
from jaxrl._utils.errors import ConfigError, warn, whole
from jaxrl._utils.files import PathLike, as_path
from jaxrl.parts import schedules

_NO_RATE = 1e-12


def load(
    folder: PathLike,
    *,
    step: int | None = None,
    agent: Agent | None = None,
    env: Env | None = None,
    eval_env: EvalEnv = None,
    data: Any = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    configs: Sequence[Mapping[str, Any]] | None = None,
    space: Mapping[str, Any] | None = None,
) -> Any:
    """The `Run`, `Sweep` or `Search` in a folder, as of its newest checkpoint. It changes nothing.

    >>> stored = jaxrl.train(agent, env, steps=10_000, out="runs/first")
    >>> stored = jaxrl.load("runs/first")

    `step` is that of an earlier checkpoint. The other arguments pass back what is your own code,
    such as an agent, a network, an env or a function on an axis. Their traced values are replaced
    by the stored ones. No data is needed.
    """
    tracing.afresh()
    opened = Folder(as_path("folder", folder))
    record = opened.read()
    with objects.naming_damage(opened.record_file):
        given = _given(agent, env, eval_env, grid, configs)
        experiment, added = _experiment(opened, record, given, objects.reopen, configs is None)
        _refuse(added, opened)
        if data is not None:
            data = stored_data.as_trained_on(opened, record, data)
        elif record["data"] is not None:
            data = stored_data.left_out(record["data"])
    experiment = dataclasses.replace(experiment, data=data)
    with provenance.naming_changed_packages(record):
        if record["kind"] == "search":
            if step is not None:
                raise ConfigError(
                    "A search opens only as a whole. For a step, load one of its rounds."
                )
            return Searcher(
                _study(opened, record, experiment, space), opened, None, record
            ).stored()
        step = None if step is None else whole("step", step, minimum=0)
        snapshots = read_snapshots(opened, experiment, step)
    if not snapshots:
        raise ConfigError(
            f"{opened.name} has no checkpoint yet. jaxrl.resume trains it from the start."
        )
    for snapshot in snapshots.values():
        snapshot.check_actions(opened.name)
    result = result_of(experiment, list(snapshots.values()))
    failure = record["starts"][-1].get("failure") if step is None else None
    return result if failure is None else dataclasses.replace(result, failure=failure)


def resume(
    folder: PathLike,
    *,
    steps: int | None = None,
    stop_at: float | None = None,
    seeds: int | Sequence[int] | None = None,
    agent: Agent | None = None,
    env: Env | None = None,
    eval_env: EvalEnv = None,
    data: Any = None,
    grid: Mapping[str, Sequence[Any]] | None = None,
    configs: Sequence[Mapping[str, Any]] | None = None,
    space: Mapping[str, Any] | None = None,
    checkpoint_every: int | str | None = None,
    keep: int | str | None = None,
    tensorboard: bool | None = None,
    callback: Callback | Sequence[Callback] | None = None,
    devices: int | str = "all",
    progress: bool | None = None,
    debug: bool = False,
    profile: PathLike | None = None,
) -> Any:
    """Finish the run, sweep or search in a folder, as if it had never stopped, and return it.

    >>> short = jaxrl.train(agent, env, steps=10_000, out="runs/a")
    >>> longer = jaxrl.resume("runs/a", steps=20_000)

    Args:
        steps: A new total. If it is higher, schedules such as the learning rate's stretch to it.
        stop_at: A new return at which to finish. Infinity lifts the old one.
        seeds: Seeds to add to a sweep: a list, or a count n, for those from 0 to n - 1 that it
            lacks. Only the new members train.
        grid, configs: Values to add to a sweep. Those in `grid` are crossed with its other axes.
            They also pass back what is your own code, as in `load`.
        agent, env, eval_env, space: As in `load`, but a changed traced value of the first three
            takes effect, unless it is a search.
        data: The same data. If it came from `data.load`, the file is otherwise read again.
        checkpoint_every, keep, tensorboard: As in `train`. By default, as they were.
        devices: The most to use. A data-parallel run keeps its number of replicas on any.
        debug, profile: As in `train`, but not for a search.
    """
    tracing.afresh()
    opened = Folder(as_path("folder", folder))
    callbacks = as_callbacks(callback)
    inspection = Inspection.of(debug, profile)
    every = cadence.checked(checkpoint_every)
    record = opened.read()
    with objects.naming_damage(opened.record_file):
        is_search = record["kind"] == "search"
        is_changed = any(each is not None for each in (steps, stop_at, keep, seeds))
        if record["kind"] == "round" or (is_search and is_changed):
            raise ConfigError("A search resumes only as a whole, with its first budget and seeds.")
        if is_search and any(inspection):
            raise ConfigError("A search takes no debug or profile. Use them on one of its configs.")
        if record["kind"] == "run":
            chosen = devices_for_run(record["replicas"], devices)
        else:
            chosen = devices_for_sweep(devices, len(record["seeds"]))
    Hosts.of(chosen).on_primary(opened.lock)
    try:
        record = opened.read()  # as its last writer left it
        with objects.naming_damage(opened.record_file):
            given = _given(agent, env, eval_env, grid, configs)
            choose = objects.reopen if is_search else objects.for_resume
            experiment, added = _experiment(opened, record, given, choose, configs is None)
            _refuse(added if is_search else [], opened)
            experiment = growing.grown(experiment, seeds, added, opened.name)
            every = cadence.checked(record["checkpoint_every"]) if every is None else every
            experiment = dataclasses.replace(
                experiment, data=stored_data.read(opened, record, data)
            )
            experiment = dataclasses.replace(experiment, init=_init(opened, record, experiment))
            precision = provenance.matmul_precision_of(record)
        with provenance.naming_changed_packages(record), precision:
            if is_search:
                searcher = Searcher(
                    _study(opened, record, experiment, space), opened, every, record, tensorboard
                )
                return searcher.run(chosen, callbacks, progress)
            if steps is not None:
                later_steps = *experiment.later_steps, whole("steps", steps)
                experiment = dataclasses.replace(experiment, later_steps=later_steps)
            if stop_at is not None:
                experiment = dataclasses.replace(experiment, stop_at=stop_at)
            growing.check_init(experiment)
            keep = cadence.checked_keep(keep)
            hosts = Hosts.of(chosen)
            writer = RunWriter(opened, experiment, hosts, every, record, keep, tensorboard)
            if steps is not None:
                _check_budget(experiment, writer)
            result = run_experiment(experiment, chosen, writer, callbacks, progress, inspection)
            if steps and result.finished and result.steps.max() < max(experiment.ends):
                warn(
                    f"{opened.name} has reached stop_at={experiment.stop_at}, short of "
                    f"steps={steps}. To go on, pass a higher stop_at."
                )
            return result
    finally:
        opened.unlock()


def _given(agent: Any, env: Any, eval_env: Any, grid: Any, configs: Any) -> dict[str, Any]:
    axes = None if grid is None and configs is None else expand(grid, configs)
    return {"agent": agent, "env": env, "eval_env": eval_env, "configs": axes}


def _refuse(added: list[Config], folder: Folder) -> None:
    if added:
        raise ConfigError(f"These are not the configs of {folder.name}. Its run.json lists them.")


def _experiment(
    folder: Folder,
    record: dict[str, Any],
    given: dict[str, Any],
    choose: Callable[..., Any],
    is_grid: bool,
) -> tuple[Experiment, list[Config]]:
    """The stored one, and those of the given configs that it lacks."""
    configs = given["configs"]
    is_new = configs is not None and any(changes(record["configs"], describe(configs), ()))
    if is_new:
        stored = record["configs"] and growing.passed_back(record["configs"], configs, folder.name)
        given = given | {"configs": stored}
    record = legacy.completed(record)
    conventions = legacy.conventions(record)
    given = given | {name: conventions.env(given[name]) for name in ("env", "eval_env")}
    chosen = {}
    for name in OBJECTS:  # Passed back or built, its envs are to be what they were.
        found = choose(name, record[name], legacy.as_begun(given[name], record), folder.name)
        chosen[name] = legacy.as_begun(found, record)
    if isinstance(envs := chosen["eval_env"], Mapping):  # The stored order names the first.
        chosen["eval_env"] = {name: envs[name] for name in record["eval_env"]["dict"]}
    chosen |= {name: record[name] for name in (*OPTIONS, "held")} | {"record": record}
    experiment = Experiment(**chosen, data=None, conventions=conventions, migrated=migrated)
    if not is_new:
        return experiment, []
    return experiment, growing.new_configs(experiment, legacy.as_begun(configs, record), is_grid)


def _study(folder: Folder, record: dict[str, Any], base: Experiment, space: Any) -> study.Study:
    with objects.naming_damage(folder.record_file):
        given = None if space is None else ranges.checked(space)
        return study.Study(
            base=base,
            space=objects.reopen("space", record["space"], given, folder.name),
            method=objects.build(record["method"]),
            **{name: record[name] for name in study.OPTIONS},
        )


def _init(folder: Folder, record: dict[str, Any], experiment: Experiment) -> StoredWeights | None:
    try:
        weights = folder.read_init() if record["init"] else None
    except checkpoints.Damaged:
        begun = read_snapshots(folder, experiment)
        if sum(len(each.members) for each in begun.values()) < len(experiment.own_members):
            raise
        return None  # no member needs it any more
    agent = experiment.members[0].problem.agent
    return None if weights is None else StoredWeights(migrated(agent, weights))


def _check_budget(experiment: Experiment, writer: RunWriter) -> None:
    for member in experiment.own_members.values():
        if (done := writer.furthest(member) or 0) > member.schedule.steps:
            raise ConfigError(
                f"steps={experiment.later_steps[-1]} is the new total, but {writer.folder.name} "
                f"has taken {done:,} steps already. Ask for more than that."
            )
    if any(map(_may_be_spent, experiment.members)):
        for snapshot in read_snapshots(writer.folder, experiment).values():
            _check_rates(snapshot)


def _may_be_spent(member: Member) -> bool:
    """A rate that is a number is annealed over the new total, but a schedule may end sooner."""
    rate = getattr(member.problem.agent, "learning_rate", None)
    return callable(rate) and bool(schedules.value(rate, 1.0, jnp.int32(2**30)) <= _NO_RATE)


def _check_rates(snapshot: Snapshot) -> None:
    done = int(snapshot.state.clock.iteration)
    updates = jnp.int32(np.max(getattr(snapshot.state.agent, "updates", 0)))
    for member in filter(_may_be_spent, snapshot.members):
        rate = getattr(member.problem.agent, "learning_rate")  # noqa: B009
        schedule = member.schedule
        goes_on = done < schedule.stops[-1].iteration
        if goes_on and done and schedules.value(rate, done / schedule.horizon, updates) <= _NO_RATE:
            raise ConfigError(
                "The schedule of learning_rate has come to zero, so added steps would teach "
                "nothing. Start a new run from this one's weights, with init= or --init."
            )
