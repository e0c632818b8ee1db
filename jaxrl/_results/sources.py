"""Reads whatever `results` and the plots take."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl._describe.labels import ESTIMATE, RETURN
from jaxrl._plots.traces import Traces, choose
from jaxrl._results import folders, memory, settings
from jaxrl._results.members import Part
from jaxrl._storage.folder import Folder
from jaxrl._training.run import Run
from jaxrl._training.sweep import Sweep
from jaxrl._tuning import rounds
from jaxrl._tuning.result import Search
from jaxrl._tuning.rounds import Round
from jaxrl._utils import limits
from jaxrl._utils.errors import ConfigError, shallow

_DAMAGE = AttributeError, LookupError, TypeError, ValueError, OverflowError, OSError


def is_source(source: Any) -> bool:
    kinds = str | os.PathLike | Run | Sweep | Search
    return isinstance(source, kinds) or hasattr(source, "_parts")


class Reader:
    """A search gives its winner's test, since the scores that chose the winner are biased.

    With `trials` it gives those instead, for a figure of `metric` against the axes.
    """

    def __init__(self, metric: Any = None, trials: bool = False, estimates: bool = False) -> None:
        self.parts: list[Part] = []
        self.trials: list[Traces] = []
        self.faults: list[str] = []  # why a source is left out
        self._files: list[str] = []  # as `faults`, but told only if there is no run at all
        self._metric = metric
        self._wants_trials = trials
        self._estimates = estimates
        self._seen: set[tuple[str, str]] = set()
        self._configs: dict[str, list[settings.Config]] = {}

    def read(self, sources: Sequence[Any]) -> "Reader":
        for name, source in _named(sources, ""):
            found = self._of(source, name)
            self.parts += [part._replace(name=name) for part in found] if name else found
        self.faults = sorted(set(self.faults))
        if not (self.parts or self.trials):
            nothing = (
                "There is nothing to plot or merge. Pass a run, a sweep, a search or a folder."
            )
            raise ConfigError(" ".join([*self.faults, *self._files][:3]) or nothing)
        return self

    def _of(self, source: Any, name: str) -> list[Part]:
        if not is_source(source):
            raise ConfigError(
                f"Expected a run, a sweep, a search or a folder, but got {limits.shown(source)}."
            )
        if isinstance(source, str | os.PathLike):
            if not (paths := folders.find(source)):
                # The shell's `runs/*` also names the logs and figures that lie beside the runs.
                faults = self._files if os.path.isfile(source) else self.faults
                faults.append(f"{source} holds no run: there is no run.json in or below it.")
            return [part for path in paths for part in self._of_path(path, name)]
        if isinstance(source, Run):
            return memory.of_run(source)
        if isinstance(source, Sweep):
            return memory.of_sweep(source, self._estimates)
        if isinstance(source, Search):
            return self._of_search(source)
        self.faults += source._faults
        return list(source._parts)

    def _of_search(self, search: Search) -> list[Part]:
        if self._wants_trials:
            self.trials.append(search._trials(self._metric))
            return []
        if not search.finished:
            return self._untested("One source")
        found = memory.of_sweep(search.test, self._estimates, schedule=_schedule(search._rounds))
        return _ranked_by(search._study.metric, found)

    def _of_path(self, path: Path, name: str) -> list[Part]:
        if (key := (os.path.realpath(path), name)) in self._seen:
            return []
        self._seen.add(key)
        folder = Folder(path)
        try:
            record = folder.read()
            if record["kind"] == "search":
                return self._of_stored_search(folder, record)
            return folders.read(folder, record, self._configs)
        except ConfigError as error:
            self.faults.append(f"{folder.name} is left out. {error}")
        except _DAMAGE as error:  # JSON that is valid, but not what jaxrl wrote
            cause = f"{type(error).__name__}: {error}"
            self.faults.append(f"{folder.name} is left out. Its run.json is damaged ({cause}).")
        return []

    def _of_stored_search(self, folder: Folder, record: dict[str, Any]) -> list[Part]:
        known = [Round(**each) for each in record["rounds"]]
        if self._wants_trials:
            ended = [each for each in known if each.scores is not None and not each.is_test]
            quantity = choose(self._metric, [record["metric"] or RETURN], has_returns=False)
            (base,) = settings.configs(record)
            env = base.env_name or settings.default_env_name(base.settings)
            names = folder.path.name, env
            self.trials.append(rounds.traces(ended, record["space"], *names, quantity))
            return []
        if not record["finished"]:
            return self._untested(folder.name)
        test = folder.below(rounds.name(known, len(known) - 1))
        found = folders.read(test, test.read() | {"schedule": _schedule(known)}, self._configs)
        return _ranked_by(record["metric"], found)

    def _untested(self, source: str) -> list[Part]:
        self.faults.append(f"{source} is a search whose winner has not been tested yet.")
        return []


def _named(sources: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(sources, Mapping):
        for key, each in shallow("A dict of sources", sources).items():
            yield from _named(each, f"{name} {key}".strip())
    elif isinstance(sources, list | tuple | set | Iterator):
        for each in shallow("A list of sources", sources):
            yield from _named(each, name)
    else:
        yield name, sources


def _schedule(known: list[Round]) -> list[Any]:
    """The values that PBT's winner had before its last."""
    return [each.points for each in known if each.is_test][:-1]


def _ranked_by(metric: Any, parts: list[Part]) -> list[Part]:
    """An estimate or a function's score has no curve."""
    metric = None if callable(metric) or metric == ESTIMATE else metric
    return [part._replace(metric=metric) for part in parts]
