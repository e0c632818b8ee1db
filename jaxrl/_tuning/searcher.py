"""Runs a search round by round, and keeps it in a folder."""

import dataclasses
from typing import Any

from jaxrl._describe.description import describe
from jaxrl._describe.labels import ESTIMATE
from jaxrl._evaluation.fitted_q import check_estimable
from jaxrl._parallel.multihost import ALONE, Hosts
from jaxrl._plots import traces
from jaxrl._storage.folder import Folder
from jaxrl._training import batching, checkpointing
from jaxrl._training.callbacks import Callback
from jaxrl._training.checkpointing import RunWriter
from jaxrl._training.experiment import Experiment
from jaxrl._training.history import Timing
from jaxrl._training.run_experiment import run_experiment, warn_of_interruption
from jaxrl._training.signals import Signals
from jaxrl._training.sweep import Sweep, result_of
from jaxrl._tuning.result import Search
from jaxrl._tuning.rounds import Round
from jaxrl._tuning.study import OPTIONS, Study
from jaxrl._utils.errors import ConfigError


class Searcher:
    """`earlier` is the record of a folder that holds the search already."""

    def __init__(
        self,
        study: Study,
        folder: Folder | None,
        every: int | str | None,
        earlier: Any = None,
        tensorboard: bool | None = None,
    ) -> None:
        self._tensorboard = checkpointing.wants_events(tensorboard, earlier)
        self._hosts = ALONE
        self._study = study
        self._folder = folder
        self._every = every
        self._record = dict(earlier or {})
        self._is_new = earlier is None
        self._rounds = [Round(**each) for each in self._record.get("rounds", [])]
        self._timing = Timing(**self._record.get("timing", {}))
        self._finished = bool(self._record.get("finished"))

    def stored(self) -> Search:
        """As far as it has come, with no training."""
        return self._result(self._reopen(len(self._rounds) - 1) if self._finished else None)

    def run(self, devices: list[Any], callbacks: list[Callback], progress: bool | None) -> Search:
        if self._finished:
            return self.stored()
        self._hosts = Hosts.of(devices)
        sweep = None
        try:
            index = self._ended()
            sweep = self._reopen(index - 1) if index and self._rounds[index].parents else None
            if self._is_new:
                self._rounds = [each for each in [self._study.next_round([])] if each]
                self._check(devices)
            if self._folder is not None:
                self._hosts.on_primary(lambda: self._begin(devices))
            while not self._finished:
                experiment = self._study.experiment(self._rounds, index, sweep)
                writer = self._writer(experiment)
                signals = Signals()
                sweep = run_experiment(
                    experiment, devices, writer, callbacks, progress, signals=signals
                )
                if sweep.finished:
                    self._end_round(index, sweep)
                    self._hosts.on_primary(self._write)
                if signals.received or not sweep.finished:
                    break
                index += 1
        except KeyboardInterrupt:
            if not self._ended():
                raise
        finally:
            if self._folder is not None:
                self._folder.unlock()
        if not self._finished:
            warn_of_interruption("The search", self._folder)
        return self._result(sweep if self._finished else None)

    def _check(self, devices: list[Any]) -> None:
        """What tracing finds, in the first round and in any other program that may come."""
        study = self._study
        first = study.experiment(self._rounds, 0)
        experiments = [first] if len(study.extremes.groups) == 1 else [first, study.extremes]
        for experiment in experiments:
            for group in experiment.groups:
                names = batching.check(experiment, group, devices).metric_names
                has_env = group[0].problem.simulator is not None
                if study.metric is None and not has_env:
                    raise ConfigError(
                        f"With no env there are no returns to rank by. Pass metric={ESTIMATE!r}, "
                        f"or name a metric, such as {traces.choose(None, names, False)!r}."
                    )
                if not callable(study.metric):
                    traces.choose(study.metric, [*names, ESTIMATE], has_env)
        if study.metric == ESTIMATE:
            check_estimable(study.base.data)

    def _begin(self, devices: list[Any]) -> None:
        study = self._study
        earlier = None if self._is_new else self._record
        assert self._folder is not None
        self._record = checkpointing.record_of(study.base, self._every, devices, earlier) | {
            "kind": "search",
            "tensorboard": self._tensorboard,
            "space": describe(study.space),
            "method": describe(study.method),
            **{name: getattr(study, name) for name in OPTIONS},
        }
        if self._is_new:
            checkpointing.claim(self._folder, study.extremes)
        self._write()

    def _end_round(self, index: int, sweep: Sweep) -> None:
        self._rounds[index] = self._rounds[index].scored(sweep._objective(self._study.metric))
        following = self._study.next_round(self._rounds)
        self._rounds += [following] if following else []
        self._timing = self._timing._plus(sweep.timing)
        self._finished = following is None

    def _write(self) -> None:
        if self._folder is not None:
            progress = {
                "rounds": list(map(dataclasses.asdict, self._rounds)),
                "timing": self._timing._asdict(),
                "finished": self._finished,
            }
            self._folder.follow()
            self._folder.write(self._record | progress)

    def _writer(self, experiment: Experiment) -> RunWriter | None:
        if self._folder is None:
            return None
        folder = self._folder.below(experiment.stage)
        earlier = folder.read() if folder.holds_a_run else None
        return RunWriter(
            folder, experiment, self._hosts, self._every, earlier, tensorboard=self._tensorboard
        )

    def _reopen(self, index: int) -> Sweep:
        experiment = self._study.experiment(self._rounds, index)
        stored = self._writer(experiment)  # which reads the round's record, and checks its version
        assert stored is not None
        found = checkpointing.read_snapshots(stored.folder, experiment) if stored.resumes else {}
        sweep: Any = result_of(experiment, list(found.values())) if found else None
        if sweep is None or not sweep.finished:
            raise ConfigError(f"{stored.folder.name} has lost the checkpoint of its end.")
        return sweep

    def _ended(self) -> int:
        return sum(each.scores is not None for each in self._rounds)

    def _result(self, last: Sweep | None) -> Search:
        return Search(
            finished=self._finished,
            timing=self._timing,
            _study=self._study,
            _rounds=self._rounds[: self._ended()],
            _last=last,
        )
