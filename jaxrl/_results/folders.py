"""Finds run folders and reads their text files, so that none of the user's objects is needed."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._describe import labels
from jaxrl._describe.labels import ESTIMATE, RETURN
from jaxrl._loading.stops import has_stopped
from jaxrl._results import settings
from jaxrl._results.members import FAILED, FINISHED, UNFINISHED, Curves, Member, Part
from jaxrl._results.settings import Config
from jaxrl._storage import checksums, numbering
from jaxrl._storage.folder import Folder
from jaxrl._utils import files
from jaxrl._utils.errors import ConfigError

_KEYS = ["config", "seed", "step"]
_ROUND = re.compile(r"(round|test)-\d+")
_LastLogs = dict[int, tuple[int, dict[str, float]]]  # by member, a step and the metrics then


def find(source: Any) -> list[Path]:
    """The run folders at or below a path or a glob. A search's rounds count only when named."""
    path = files.as_path("folder", source)
    roots = [path]
    if not os.path.exists(path):
        matches = map(Path, glob.glob(str(path), recursive=True))
        if not (roots := sorted(each for each in matches if not _is_within_a_run(each))):
            raise ConfigError(f"{path} holds no run: there is no such folder.")
    seen: set[str] = set()
    return [each for root in roots for each in _below(root, seen)]


def _below(root: Path, seen: set[str]) -> Iterator[Path]:
    if (real := os.path.realpath(root)) in seen or not os.path.isdir(root):
        return
    seen.add(real)
    try:
        entries = sorted(os.scandir(root), key=lambda entry: entry.name)
    except OSError:
        yield root  # which is named when it is read
        return
    names = {entry.name for entry in entries}
    if "run.json" in names or {"metrics.csv", "checkpoints"} <= names:
        yield root
        entries = [entry for entry in entries if not _is_of_a_run(entry.name)]
    for entry in entries:
        if not entry.name.startswith(".") and (entry.is_symlink() or entry.is_dir()):
            yield from _below(root / entry.name, seen)


def _is_of_a_run(name: str) -> bool:
    return name in ("checkpoints", "tensorboard", "init") or bool(_ROUND.fullmatch(name))


def _is_within_a_run(path: Path) -> bool:
    return _is_of_a_run(path.name) and Folder(path.parent).holds_a_run


def parts(
    source: str,
    record: Mapping[str, Any],
    configs: list[Config],
    members: Mapping[numbering.Place, Member],
) -> list[Part]:
    seeds = record["seeds"]
    episodes = int(record["eval_episodes"])
    found = [
        Part(source, config, seeds, {}, (row, len(configs)), episodes)
        for row, config in enumerate(configs)
    ]
    for (row, column), member in members.items():
        found[row].members[seeds[column]] = member
    return found


def read(folder: Folder, record: dict[str, Any], known: dict[str, list[Config]]) -> list[Part]:
    """Of a run or a sweep. `known` keeps the configs that shards and solo seeds share."""
    starts = [(each.get("settings"), each.get("replaced")) for each in record["starts"]]
    shared = record | {"starts": starts} | dict.fromkeys(["seeds", "shard", "held"])
    if (key := repr(record if record["init"] is True else shared)) not in known:
        known[key] = settings.configs(record)
    configs = known[key]
    record["seeds"] = list(map(int, record["seeds"]))
    places = numbering.held(record)
    failed, last_logs = _notes(folder) if record["kind"] != "run" else (set(), {})
    if record["starts"][-1].get("failure"):
        failed = set(places)
    table = _Table(folder, record)
    members = {}
    for number, (row, column) in places.items():
        member = table.member(row, record["seeds"][column], configs[row], number in failed)
        members[row, column] = _with_last_log(member, *last_logs.get(number, (None, {})))
    return [x._replace(is_stored=True) for x in parts(folder.name, record, configs, members)]


class _Table:
    """A folder's metrics.csv."""

    def __init__(self, folder: Folder, record: Mapping[str, Any]) -> None:
        self._record = record
        names, table = _numbers(folder)
        table = table[np.lexsort(table[:, 2::-1].T)]
        keys = table[:, :3].astype(np.int64)
        starts = np.flatnonzero(np.diff(keys[:, :2], axis=0, prepend=-1).any(axis=1)).tolist()
        pairs = zip(starts, [*starts[1:], len(keys)], strict=False)
        self._rows = {tuple(keys[start, :2].tolist()): slice(start, end) for start, end in pairs}
        self._steps = keys[:, 2]
        seeds = set(record["seeds"])
        if any(not (0 <= row < len(record["ends"]) and seed in seeds) for row, seed in self._rows):
            raise ConfigError(f"{folder.metrics_file} has configs or seeds that run.json lacks.")
        by_env = labels.by_env((record["eval_env"] or {}).get("dict", {}))
        scores = [name for name in names if name in (RETURN, ESTIMATE, *by_env)]
        self._kinds = [
            (
                {name: i for i, name in enumerate(some)},
                table[:, [3 + names.index(name) for name in some]].astype(np.float32),
            )
            for some in (scores, [name for name in names if name not in scores])
        ]

    def member(self, row: int, seed: int, config: Config, has_failed: bool) -> Member:
        rows = self._rows.get((row, seed), slice(0))
        steps = self._steps[rows]
        evaluations, logs = (Curves.of(steps, names, x[rows]) for names, x in self._kinds)
        end = int(steps.max(initial=0))
        is_blank = end not in evaluations.steps[-1:] and end not in logs.steps[-1:]
        returns = evaluations.get(RETURN)
        if not is_blank and has_stopped(self._record, row, evaluations.steps, returns, steps):
            status = FINISHED
        elif has_failed or (end == config.end and is_blank):
            status = FAILED
        else:
            status = FINISHED if end == config.end else UNFINISHED
        return Member(status, end if status == FINISHED else config.end, evaluations, logs)


def _numbers(folder: Folder) -> tuple[list[str], np.ndarray]:
    """The names of the columns after `_KEYS`, and all the numbers."""
    if not folder.metrics_file.exists() and not (folder.path / "checkpoints").exists():
        return [RETURN], np.zeros((0, 4))  # It has not begun.
    try:
        frame = folder.read_metrics()
        table = frame.to_numpy(float)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{folder.metrics_file} cannot be read ({error}).") from error
    is_ours = list(frame)[:4] == [*_KEYS, RETURN] and np.isfinite(table[:, :3]).all()
    # pandas fills a row that a copy has cut short with NaN, and takes half a number for a number.
    may_be_cut = np.isnan(table[-1:, -1]).any()
    if not is_ours or (may_be_cut and _is_cut_short(folder.metrics_file, table.shape[1])):
        raise ConfigError(
            f"{folder.metrics_file} is cut short, or its rows do not start with {', '.join(_KEYS)} "
            f"and {RETURN}. jaxrl.resume writes it again."
        )
    return list(frame)[3:], table


def _is_cut_short(path: Path, columns: int) -> bool:
    return path.read_bytes().rstrip().rpartition(b"\n")[2].count(b",") < columns - 1


def _notes(folder: Folder) -> tuple[set[int], _LastLogs]:
    """The numbers of the members that have failed, and the last logs of those that have stopped."""
    failed = set()
    last_logs: _LastLogs = {}
    for series in map(folder.series, folder.first_members()):
        for step in series.steps()[-1:]:
            # Without them, the table still shows a failure once its sweep has ended.
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                notes = files.parsed((series.path / str(step) / checksums.CONTENTS).read_text())
                notes = notes["notes"]
                numbers = notes["numbers"]
                failed |= {numbers[i] for i, _ in notes["failures"]}
                last_logs |= {numbers[i]: (at, log) for i, at, log in notes.get("stops", ())}
    return failed, last_logs


def _with_last_log(member: Member, step: int | None, log: dict[str, float]) -> Member:
    """The table has none at a stop that falls between the logs of the member's batch."""
    logs = member.logs
    if member.status != FINISHED or step != member.end or step in logs.steps:
        return member
    log = {labels.metric_column(name): x for name, x in log.items()}
    values = np.vstack([logs.values, np.array([log.get(n, np.nan) for n in logs.columns], "f")])
    return member._replace(logs=Curves.of(np.append(logs.steps, step), logs.columns, values))
