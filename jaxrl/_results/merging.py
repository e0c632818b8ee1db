"""Joins what several sources have of one config, so that each seed counts once."""

import collections
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from jaxrl._results import settings
from jaxrl._results.members import FAILED, FINISHED, MISSING, STATUSES, Curves, Member, Part
from jaxrl._results.settings import Opaque, Settings
from jaxrl._utils.errors import ConfigError

_ROUNDING = 1e-4  # A member of a sweep and its solo run may round differently.


class Row(NamedTuple):
    """One config, with all its seeds."""

    name: str  # that the user has given it
    settings: Settings
    env_name: str
    axes: tuple[str, ...]
    members: dict[int, Member]  # by seed
    conflicts: dict[int, list[str]]  # by seed, the sources that disagree. The first counts.
    end: int  # the step to which its budget is rounded
    folder: str  # one that holds it, if any does

    @property
    def has_env(self) -> bool:
        return self.settings["env"] is not None


def merged(parts: list[Part], for_figure: bool = False) -> list[Row]:
    """In the order of a sweep that has them all, or else of their values.

    In a figure, a name pools agents of any settings, and sources that disagree are both drawn.
    """
    groups: dict[Any, list[Part]] = {}
    keys: dict[Any, int] = {}
    numbers: dict[Any, int] = {}  # Shards and solo seeds share the object of their config.
    for part in _with_names_settled(parts):
        if (shared := (id(part.config), part.name)) not in numbers:
            numbers[shared] = keys.setdefault(_key(part, for_figure), len(keys))
        groups.setdefault(numbers[shared], []).append(part)
    rows = []
    for group in _in_order(list(groups.values()), [part.name for part in parts]):
        row = _row(group)
        if not (for_figure and row.conflicts):
            rows.append(row)
        elif row.name:
            raise ConfigError(
                f"{row.name} has two different runs of seed {min(row.conflicts)} in "
                f"{row.env_name}, which are not independent. Give them a name each, or train them "
                "with other seeds."
            )
        else:
            own = (part for part in group if part.members)
            rows += [_row([part])._replace(name=PurePath(part.source).name) for part in own]
    return rows


def _with_names_settled(parts: list[Part]) -> list[Part]:
    """A data set gets one name, and classes that share a name are told apart by their code."""
    configs = {id(part.config): part.config for part in parts}
    digests = collections.defaultdict(set)
    files = collections.defaultdict(set)
    for config in configs.values():
        for name, digest in config.code.items():
            digests[name].add(digest)
        if (data := config.settings["data"]) is not None:
            files[data.digest].add(data.name)
    namesakes = {name for name, each in digests.items() if len(each) > 1}

    def settled(value: Any, code: Any) -> Any:
        if isinstance(value, Opaque):
            return value._replace(name=max(files.get(value.digest, [value.name])))
        if isinstance(value, tuple):
            return tuple(settled(item, code) for item in value)
        return Opaque(value, code.get(value, "")) if value in namesakes else value

    if not (namesakes or files):
        return parts
    for key, config in configs.items():
        values = {name: settled(x, config.code) for name, x in config.settings.items()}
        configs[key] = config._replace(settings=values)
    return [part._replace(config=configs[id(part.config)]) for part in parts]


def _settings(part: Part) -> Settings:
    """A name says that runs are of one method, though each has its own `init` or edit of code."""
    values = part.config.settings
    if not part.name:
        return values
    return values | {"init": None, "agent": settings.name_of(values["agent"])}


def _key(part: Part, for_figure: bool) -> Any:
    config = part.config
    values = _settings(part) | {"steps": config.end}
    if part.name and for_figure:
        kept = "steps", *config.axes
        values = {
            name: x
            for name, x in values.items()
            if settings.is_of_task(name) or any(settings.is_of(name, axis) for axis in kept)
        }
    return part.name, frozenset(values.items())


def _in_order(groups: list[list[Part]], names: list[str]) -> list[list[Part]]:
    """Names keep the order of their dict."""
    ranks = {name: i for i, name in enumerate(dict.fromkeys(["", *names]))}
    counts = collections.Counter(group[0].name for group in groups)

    def rank(group: list[Part]) -> Any:
        name = group[0].name
        places = [part.place[0] for part in group if part.place[1] == counts[name]]
        values = _settings(group[0])
        by_value = [(n, sortable(values[n])) for n in ["agent", "env", *sorted(values)]]
        return ranks[name], min(places, default=len(groups)), by_value

    return sorted(groups, key=rank)


def sortable(value: Any) -> tuple[int, Any]:
    if isinstance(value, tuple):
        return 3, tuple(map(sortable, value))
    if isinstance(value, int | float):
        return 1, value
    return (0, 0) if value is None else (2, str(value))


def _row(group: list[Part]) -> Row:
    copies: dict[int, list[tuple[Member, Part]]] = {}
    for part in group:
        for seed, member in part.members.items():
            copies.setdefault(seed, []).append((member, part))
    members = dict.fromkeys(_seeds(group), Member(MISSING))
    conflicts = {}
    for seed, some in copies.items():
        (member, part), *others = sorted(some, key=_preference) if len(some) > 1 else some
        members[seed] = member
        if rivals := [its.source for other, its in others if _disagree(member, other)]:
            conflicts[seed] = [part.source, *rivals]
    distinct = {id(part.config): part for part in group}.values()
    configs = [part.config for part in distinct]
    # Budgets that round to one step are one.
    values = min(map(_settings, distinct), key=lambda each: each["steps"])
    names = [config.env_name for config in configs if config.env_name]
    env_name = min(names, default=settings.default_env_name(values))
    axes = max((config.axes for config in configs), key=lambda x: (len(x), x))
    folder = min((part.source for part in group if part.is_stored and part.members), default="")
    return Row(group[0].name, values, env_name, axes, members, conflicts, configs[0].end, folder)


def _seeds(group: list[Part]) -> Iterable[int]:
    lists = {tuple(seeds) for seeds in {id(part.seeds): part.seeds for part in group}.values()}
    every = {seed for seeds in lists for seed in seeds}
    return min((seeds for seeds in lists if len(seeds) == len(every)), default=sorted(every))


def _preference(copy: tuple[Member, Part]) -> Any:
    """Never by the score, and never by the order of the sources."""
    member, part = copy
    reach = max(each.steps.max(initial=0) for each in (member.evaluations, member.logs))
    detail = part.eval_episodes, len(member.evaluations.steps), len(member.logs.steps)
    bits = member.evaluations.values.tobytes(), member.logs.values.tobytes()
    return STATUSES.index(member.status), -reach, [-x for x in detail], part.source, bits


def _disagree(first: Member, second: Member) -> bool:
    if first.status != FINISHED or second.status not in (FINISHED, FAILED):
        return False
    if second.status == FAILED or first.end != second.end:
        return True
    if len(first.evaluations.steps) and len(second.evaluations.steps):
        return _differ_at_the_end(first.evaluations, second.evaluations)
    # A log is a mean since the one before, so logs compare only on the same steps.
    is_alike = np.array_equal(first.logs.steps, second.logs.steps)
    return is_alike and _differ_at_the_end(first.logs, second.logs)


def _differ_at_the_end(first: Curves, second: Curves) -> bool:
    names = [name for name in first.columns if name in second.columns]
    ours, theirs = (np.ravel([x.get(name)[-1:] for name in names]) for x in (first, second))
    return bool((abs(ours - theirs) > _ROUNDING * np.maximum(abs(ours), abs(theirs))).any())
