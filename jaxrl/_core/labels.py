"""Short names for the values on a sweep's axes, and small tables for notebooks."""

import collections
import functools
import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl._core.description import brief, changes

ESTIMATE = "estimated_return"  # by fitted Q evaluation, at the end of a run
RETURN = "return"  # the name of an evaluation's result, beside those of metrics


def by_env(returns: Mapping[str, Any]) -> dict[str, Any]:
    """The returns in several evaluation envs, under the names that they have beside metrics."""
    return {f"{RETURN}_{name}": values for name, values in returns.items()}


def plain(configs: Sequence[Any], base: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
    """Described configs, with each value a number, a tuple, or a name that tells it apart.

    `base` describes the `agent`, `env` and `steps` from which a config's missing axes are filled.
    """
    axes = {name: None for config in configs for name in config["dict"]}
    rows = [_filled(config["dict"], axes, base or {}) for config in configs]

    @functools.cache
    def axis(name: str, env: str | None) -> list[Any]:
        among = [row for row in rows if name in row and env in (None, repr(row.get("env")))]
        return list({repr(row[name]): row[name] for row in among}.values())

    result, seen = [], collections.Counter[str]()
    alike = collections.Counter(map(repr, rows))
    for row in rows:
        # An agent that is tuned for each env is still one agent: it has rivals only within an env.
        env = {"agent": repr(row.get("env"))}
        result.append({name: _plain(x, axis(name, env.get(name))) for name, x in row.items()})
        seen[repr(row)] += 1
        for name, node in row.items():  # Two objects may have one description.
            if alike[repr(row)] > 1 and "'own': True" in repr(node):
                result[-1][name] = f"{result[-1][name]} #{seen[repr(row)]}"
    return result


def text(config: Mapping[str, Any]) -> str:
    """A `plain` config in one line."""
    return ", ".join(
        value(x) if name in ("agent", "env") else f"{name}={value(x)}" for name, x in config.items()
    )


def value(x: Any) -> str:
    """A number that was typed keeps its digits. One that was computed gets four."""
    if not isinstance(x, float):
        return str(x)
    return f"{x:.6g}" if float(f"{x:.6g}") == x else f"{x:.4g}"


def metric_column(name: str, axes: Iterable[str] = ()) -> str:
    """A metric's name in a table whose other columns might have it."""
    return f"mean_{name}" if name in ("config", "seed", "step", *axes) else name


def table(title: str, rows: Iterable[Sequence[Any]], header: Sequence[str] = ()) -> str:
    """HTML in which every name and value stays text."""

    def row(cells: Sequence[Any], tag: str) -> str:
        inner = (f'<{tag} style="text-align:left">{html.escape(value(x))}</{tag}>' for x in cells)
        return f"<tr>{''.join(inner)}</tr>" if cells else ""

    body = row(header, "th") + "".join(row(cells, "td") for cells in rows)
    return f"<div><b>{html.escape(title)}</b><table>{body}</table></div>"


def _filled(row: dict[str, Any], axes: Iterable[str], base: Mapping[str, Any]) -> dict[str, Any]:
    known = {name: base[name] for name in ("agent", "env", "steps") if base.get(name)}
    for owner, prefix in ("agent", ""), ("env", "env."):
        node = row.get(owner, known.get(owner)) or {}
        known |= {
            prefix + n: x for n, x in (node.get("traced", {}) | node.get("static", {})).items()
        }
    return {name: (known | row)[name] for name in axes if name in known or name in row}


def _plain(node: Any, axis: list[Any]) -> Any:
    node = node.get("list", node) if isinstance(node, dict) else node
    if isinstance(node, list):
        return tuple(_plain(item, []) for item in node)
    if not isinstance(node, dict):
        return node
    if "float" in node:
        return float(node["float"])
    name = _name(node)
    namesakes = [other for other in axis if other != node and _name(other) == name]
    found = [change for other in namesakes for change in changes(other, node, ())]
    fields = {".".join(change.path): change.new for change in found if change.path}
    if 0 < len(fields) <= 2:
        return f"{name}({', '.join(f'{n}={value(_plain(x, []))}' for n, x in fields.items())})"
    return f"{name} #{[x for x in axis if _name(x) == name].index(node) + 1}" if namesakes else name


def _name(node: Any) -> str:
    if isinstance(node, dict) and "type" in node and "env" in node["traced"]:  # a wrapper
        return f"{node['type']} {_name(node['traced']['env'])}"
    return str((isinstance(node, dict) and (node.get("type") or node.get("env"))) or brief(node))
