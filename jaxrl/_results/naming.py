"""Labels for merged configs, which show only what differs between them."""

import collections
from collections.abc import Callable
from typing import Any

from jaxrl._describe import labels
from jaxrl._results.merging import Row
from jaxrl._results.settings import GENERAL, Opaque, Settings, is_of_task

_BUDGET = "steps", "earlier_steps", "stop_at"
_OPTIONAL = "env.wrappers", "eval_env"


class Names:
    """Rows are compared within a task, so an agent that is tuned for each env is still one agent.

    A task is an env with its parameters. With `by_env_name` those tell configs apart instead,
    unless a sweep has whole envs on an axis.
    """

    def __init__(self, rows: list[Row], by_env_name: bool) -> None:
        self._rows = rows
        self._values = _readable(rows)
        self._by_env_name = by_env_name
        self._axes = {axis for row in rows for axis in row.axes}
        data_sets: dict[str, set[Opaque]] = collections.defaultdict(set)
        for row in rows:
            data_sets[row.env_name] |= {row.settings["data"]} - {None}
        # Where there are several data sets, each is a task.
        self._by_data = {env for env, some in data_sets.items() if len(some) > 1}
        within = self._differing(lambda i: rows[i].env_name, self._is_of_task)
        self.tasks = [self._task(i, within[i]) for i in range(len(rows))]
        self.configs = self._configs()

    @property
    def tuned(self) -> list[str]:
        """The fields that no label shows, as they differ only from task to task."""
        found = self._differing(
            self._method,
            lambda i, name: not self._is_of_task(i, name) and name not in ("steps", "data"),
        )
        pairs = zip(found, self.configs, strict=True)
        return sorted({name for names, config in pairs for name in names if name not in config})

    @property
    def numbered(self) -> dict[str, str]:
        """For each label that only a number tells from others, a folder that holds it.

        The values of an axis have none, as they lie in one folder.
        """
        found: dict[str, str] = {}
        for i, (row, config) in enumerate(zip(self._rows, self.configs, strict=True)):
            texts = [labels.text(config)] if "variant" in config else []
            for name, x in self._values[i].items():
                if x != row.settings[name] and "#" in str(x) and name not in row.axes:
                    is_in_task = self._is_of_task(i, name) and labels.value(x) in self.tasks[i]
                    is_shown = is_in_task or config.get(name) == x
                    texts += [labels.text({name.removeprefix("env."): x})] if is_shown else []
            for text in texts if row.folder else ():
                found.setdefault(text, row.folder)
        return found

    def _is_of_task(self, i: int, name: str) -> bool:
        if self._by_env_name and ("env" not in self._axes or name in self._axes - {"env"}):
            return False
        return is_of_task(name) or self._is_data_set(i, name)

    def _is_data_set(self, i: int, name: str) -> bool:
        return name == "data" and self._rows[i].env_name in self._by_data

    def _task(self, i: int, names: set[str]) -> str:
        values = self._values[i]
        shown = {n.removeprefix("env."): values[n] for n in sorted(names) if n in values}
        if shown.get("env") == self._rows[i].env_name:
            del shown["env"]
        details = ", ".join(f"{name}={labels.value(x)}" for name, x in shown.items())
        return self._rows[i].env_name + (f"({details})" if details else "")

    def _configs(self) -> list[dict[str, Any]]:
        rows = self._rows

        def is_general(i: int, name: str) -> bool:
            return name in (*GENERAL, "agent") or is_of_task(name) or self._is_data_set(i, name)

        budgets = self._shown(lambda i: None, lambda i, name: name in _BUDGET)
        general = self._shown(lambda i: rows[i].name, is_general)
        fields = self._shown(self._method, lambda i, name: not is_general(i, name))
        shown = map(set.union, budgets, general, fields)
        configs = [self._config(i, names) for i, names in enumerate(shown)]
        # Two may differ only in what one of them lacks, as when a release adds a field.
        texts = [repr(sorted(config.items(), key=lambda item: item[0])) for config in configs]
        alike = collections.Counter(texts)
        seen = collections.Counter[str]()
        for config, text in zip(configs, texts, strict=True):
            seen[text] += 1
            config |= {"variant": seen[text]} if alike[text] > 1 else {}
        return configs

    def _method(self, i: int) -> tuple[str, str]:
        return self._rows[i].name, self._values[i]["agent"]

    def _shown(
        self, peers: Callable[[int], Any], counts: Callable[[int, str], bool]
    ) -> list[set[str]]:
        """What differs among `peers` in one task is shown in all, so that their rows line up."""
        found = self._differing(
            lambda i: (self.tasks[i], peers(i)),
            lambda i, name: counts(i, name) and not self._is_of_task(i, name),
        )
        across: dict[Any, set[str]] = collections.defaultdict(set)
        for i, names in enumerate(found):
            across[peers(i)] |= names
        return [across[peers(i)] for i in range(len(found))]

    def _config(self, i: int, names: set[str]) -> dict[str, Any]:
        row = self._rows[i]
        values = self._values[i]
        ordered = [*(axis for axis in row.axes if axis in names), *sorted(names)]
        first = ({"name": row.name} if row.name else {}) | {"agent": values["agent"]}
        config = first | {"env": self.tasks[i]}
        for name in ordered:
            # Envs of two classes may share a name.
            key = "env.type" if name == "env" else name
            is_unused = name in GENERAL and values.get(name) in (None, ())
            config |= {key: values[name]} if name in values and not is_unused else {}
        return config

    def _differing(
        self, peers: Callable[[int], Any], counts: Callable[[int, str], bool]
    ) -> list[set[str]]:
        """For each row, the names whose values differ among the rows of equal `peers`."""
        groups = collections.defaultdict(list)
        for i in range(len(self._rows)):
            groups[peers(i)].append(i)
        found = {}
        for key, group in groups.items():
            names = _varied([self._values[i] for i in group])
            found[key] = {name for name in names if counts(group[0], name)}
        return [found[peers(i)] for i in range(len(self._rows))]


def _varied(some: list[Settings]) -> set[str]:
    """The names that have several values. Only an env's wrappers and `eval_env` may be absent."""
    values = {item for each in some for item in each.items()}
    values |= {(name, None) for name in _OPTIONAL for each in some if name not in each}
    counts = collections.Counter(name for name, _ in values)
    return {name for name, count in counts.items() if count > 1}


def _readable(rows: list[Row]) -> list[Settings]:
    """What is opaque gets its name, and a number if others have that name too."""
    numbers: dict[tuple[str, str], dict[str, int]] = collections.defaultdict(dict)

    def opaque(value: Any) -> list[Opaque]:
        if isinstance(value, Opaque):
            return [value]
        return [x for item in value for x in opaque(item)] if isinstance(value, tuple) else []

    for row in rows:
        for name, value in row.settings.items():
            for each in opaque(value):
                known = numbers[name, each.name]
                known.setdefault(each.digest, len(known) + 1)

    def readable(name: str, value: Any) -> Any:
        if not isinstance(value, Opaque):
            return tuple(readable(name, x) for x in value) if isinstance(value, tuple) else value
        known = numbers[name, value.name]
        is_clear = len(known) == 1 and value.name
        return value.name if is_clear else f"{value.name} #{known[value.digest]}".strip()

    return [{name: readable(name, x) for name, x in row.settings.items()} for row in rows]
