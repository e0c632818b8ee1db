"""Live metrics: what a `callback` is given, and callbacks for TensorBoard and Weights & Biases."""

import functools
import math
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxrl import _events
from jaxrl._core import Agent, Env
from jaxrl._core.struct import every_field
from jaxrl._describe import description, privacy
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError, import_extra, warn
from jaxrl._utils.files import PathLike, as_path

__all__ = ["Logger", "Report", "TensorBoard", "WandB"]


class _Fields(NamedTuple):
    name: str
    config: dict[str, Any]
    seed: int
    step: int
    metrics: dict[str, float]
    agent: Agent
    env: Env | None


class Report(_Fields):
    """What one member has to say at one log or evaluation, as a named tuple.

    Its `name` is "seed-0", or in a sweep with axes "config-3/seed-0", and its `config` has its
    values on those axes. `metrics` are those of `Run.metrics`, and after an evaluation "return".

    >>> reports = []
    >>> run = jaxrl.train(agent, env, steps=10_000, callback=reports.append)
    >>> reports[-1].name, reports[-1].step
    ('seed-0', 9216)
    """

    _fetch: Callable[[], Policy] | None = None

    @functools.cached_property
    def policy(self) -> Policy:
        """The member's policy at this step. It is fetched when first read: within the callback."""
        if self._fetch is None:
            raise ConfigError("Only the report that a callback is given has a policy.")
        return self._fetch()

    def __getstate__(self) -> None:  # A copy, or a pickle, is the tuple alone.
        return None

    def __repr__(self) -> str:
        values = ", ".join(f"{name} {value:.4g}" for name, value in self.metrics.items())
        return f"Report({self.name}, step {self.step:,}: {values})"


class Logger:
    """Base class for a callback that holds something back, or holds something open.

    >>> class Count(loggers.Logger):
    ...     reports = 0
    ...     def __call__(self, report):
    ...         self.reports += 1
    ...     def close(self):
    ...         print(self.reports)
    >>> run = jaxrl.train(agent, env, steps=10_000, callback=Count())
    9
    """

    def __call__(self, report: Report) -> None:
        raise NotImplementedError

    def flush(self) -> None:
        """Called at most once a second, and before each checkpoint."""

    def close(self) -> None:
        """Called when the members that have reported so far are done."""
        self.flush()


class TensorBoard(Logger):
    """Writes each member's events to a folder of its own. A run with `out` has one by default.

    >>> run = jaxrl.train(agent, env, steps=10_000, callback=loggers.TensorBoard("logs"))
    """

    def __init__(self, folder: PathLike) -> None:
        path = as_path("folder", folder).absolute()
        self._where: Callable[[], Path] = lambda: path  # a run's own folder may be moved
        self._files: dict[str, str] = {}  # the name of each run's
        self._held: dict[str, list[bytes]] = {}

    def __call__(self, report: Report) -> None:
        values = np.array([list(report.metrics.values())])
        self._add([report.name], report.step, list(report.metrics), values)

    def _add(self, runs: list[str], step: int, tags: list[str], values: np.ndarray) -> None:
        now = time.time()
        self._hold(runs, now, step, _events.of_scalars(now, step, tags, values))

    def _add_histograms(self, runs: list[str], step: int, arrays: dict[str, np.ndarray]) -> None:
        now = time.time()
        self._hold(runs, now, step, _events.of_histograms(now, step, len(runs), arrays))

    def _hold(self, runs: list[str], now: float, step: int, records: Iterable[bytes]) -> None:
        for run, record in zip(runs, records, strict=True):
            if run not in self._files:
                self._files[run] = f"events.out.tfevents.{now:.6f}"
                self._held[run] = [_events.of_start(now, step)]
            self._held.setdefault(run, []).append(record)

    def flush(self) -> None:
        folder = self._where()
        held = self._held
        self._held = {}
        for run, records in held.items():
            try:
                os.makedirs(below := os.path.join(folder, run), exist_ok=True)
                with open(os.path.join(below, self._files[run]), "ab") as file:
                    file.write(b"".join(records))
            except OSError as error:
                del self._files[run]  # it may end in half a record
                warn(f"Some events were not written to {folder} ({error.strerror}).")

    def close(self) -> None:
        self.flush()
        self._files.clear()


class WandB(Logger):
    """Sends each member to Weights & Biases as a run. Keywords go to `wandb.init`.

    With an `id`, a resumed run continues the same W&B runs.

    >>> logger = loggers.WandB(project="cartpole", id="first")  # to pass as `callback`
    """

    def __init__(self, **options: Any) -> None:
        self._wandb = import_extra("wandb", "wandb", "Logging to Weights & Biases")
        self._options = options
        self._runs: dict[str, Any] = {}

    def __call__(self, report: Report) -> None:
        if report.name not in self._runs:
            self._runs[report.name] = self._start(report)
        defined = {name: x for name, x in report.metrics.items() if not math.isnan(x)}
        self._runs[report.name].log(defined, step=report.step, commit=True)

    def close(self) -> None:
        while self._runs:
            self._runs.popitem()[1].finish()

    def _start(self, report: Report) -> Any:
        options = dict(self._options)
        agent = report.agent
        settings = {name: value for name, _, value in every_field(agent)} | report.config
        if agent.all_extensions:
            settings["extensions"] = ", ".join(type(x).__name__ for x in agent.all_extensions)
        plain = privacy.shareable(description.describe(settings)["dict"], Path.cwd())
        options["config"] = {
            **{n: description.brief(x) if isinstance(x, dict) else x for n, x in plain.items()},
            "agent": type(agent).__name__,
            "env": None if report.env is None else report.env.name,
            "seed": report.seed,
            **options.get("config", {}),
        }
        options["name"] = "/".join(filter(None, [options.get("name"), report.name]))
        if "id" in options:
            options["id"] = f"{options['id']}-{report.name.replace('/', '-')}"
            options.setdefault("resume", "allow")
        options.setdefault("settings", {"quiet": True, "console": "off"})
        return self._wandb.init(**options, reinit="create_new")
