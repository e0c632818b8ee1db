"""Short names for the values on a sweep's axes, and small tables for notebooks."""

import collections
import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxrl._describe.description import brief, changes, has_own
from jaxrl._describe.privacy import without_secrets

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
    rows = [without_secrets(_filled(config["dict"], axes, base or {})) for config in configs]

    def rivals(row: dict[str, Any], name: str) -> tuple[str, str]:
        """An agent that is tuned for each env is still one agent: it has rivals only within one."""
        return name, repr(row.get("env")) if name == "agent" else ""

    values: dict[tuple[str, str], dict[str, Any]] = {}
    for row in rows:
        for name, node in row.items():
            values.setdefault(rivals(row, name), {})[repr(node)] = node
    names = {axis: _told_apart(nodes) for axis, nodes in values.items()}

    result = []
    seen = collections.Counter[str]()
    alike = collections.Counter(map(repr, rows))
    for row in rows:
        result.append({name: names[rivals(row, name)][repr(x)] for name, x in row.items()})
        seen[repr(row)] += 1
        for name, node in row.items():  # Two objects may have one description.
            if alike[repr(row)] > 1 and has_own(node):
                result[-1][name] = f"{result[-1][name]} #{seen[repr(row)]}"
    return result


def text(config: Mapping[str, Any]) -> str:
    """A `plain` config in one line."""
    return ", ".join(
        value(x) if name in ("agent", "env") else f"{name}={value(x)}" for name, x in config.items()
    )


def value(x: Any) -> str:
    """A number that was typed keeps its digits. One that was computed gets four."""
    if isinstance(x, tuple) and any(isinstance(item, str) for item in x):
        return f"({', '.join(map(value, x))})"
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
        known |= _within(row.get(owner, known.get(owner)), prefix)
    known |= _within(row.get("extensions"), "extensions.")
    return {name: (known | row)[name] for name in axes if name in known or name in row}


def _within(node: Any, prefix: str) -> dict[str, Any]:
    """Everything inside a described object or tuple, by its dotted name."""
    node = node.get("list", node) if isinstance(node, dict) else node
    if isinstance(node, list):
        parts = {str(i): item for i, item in enumerate(node) if isinstance(item, dict)}
    else:
        parts = node.get("traced", {}) | node.get("static", {}) if isinstance(node, dict) else {}
    found = {prefix + name: part for name, part in parts.items()}
    return found | {
        n: x for name, part in found.items() for n, x in _within(part, f"{name}.").items()
    }


def _plain(node: Any) -> Any:
    node = node.get("list", node) if isinstance(node, dict) else node
    if isinstance(node, list):
        return tuple(map(_plain, node))
    if not isinstance(node, dict):
        return node
    return float(node["float"]) if "float" in node else _name(node)


def _told_apart(nodes: dict[str, Any]) -> dict[str, Any]:
    """Each of an axis's values as `_plain` has it. Objects of one name also say how they differ."""
    found = {key: _plain(node) for key, node in nodes.items()}
    tuples = {key: x.get("list", x) if isinstance(x, dict) else x for key, x in nodes.items()}
    tuples = {key: x for key, x in tuples.items() if isinstance(x, list)}
    if items := {repr(x): x for each in tuples.values() for x in each if isinstance(x, dict)}:
        names = _told_apart(items)  # as of extensions
        for key, each in tuples.items():
            found[key] = tuple(names.get(repr(x), _plain(x)) for x in each)
    namesakes: dict[str, list[str]] = {}
    for key, node in nodes.items():
        if isinstance(node, dict) and isinstance(found[key], str):
            namesakes.setdefault(found[key], []).append(key)
    for name, keys in namesakes.items():
        if len(keys) > 1:
            found |= zip(keys, _with_differences(name, [nodes[key] for key in keys]), strict=True)
    return found


def _with_differences(name: str, nodes: list[Any]) -> list[str]:
    """By the one or two fields in which they differ, or else by number."""
    differences = [[x for x in changes(nodes[0], node, ()) if x.path] for node in nodes]
    first = {change.path: change.old for each in differences for change in each}
    numbered = [f"{name} #{number}" for number in range(1, len(nodes) + 1)]
    if not 0 < len(first) <= 2:
        return numbered
    fields = (first | {change.path: change.new for change in each} for each in differences)
    texts = [f"{name}({', '.join(map(_field, each.items()))})" for each in fields]
    return texts if len(set(texts)) == len(texts) else numbered


def _field(item: tuple[tuple[str, ...], Any]) -> str:
    return f"{'.'.join(item[0])}={value(_plain(item[1]))}"


def _name(node: Any) -> str:
    if isinstance(node, dict) and "type" in node and "env" in node["traced"]:  # a wrapper
        return f"{node['type']} {_name(node['traced']['env'])}"
    return str((isinstance(node, dict) and (node.get("type") or node.get("env"))) or brief(node))
