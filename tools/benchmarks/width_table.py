"""The table of width.py. Its results are by machine, and then by row."""

import statistics
from typing import Any

_HEAD = "| Row | What is timed | Baseline | jaxrl | The baseline | Ratio | Target |"


def updated(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return old | {title: old.get(title, {}) | rows for title, rows in new.items()}


def section(machines: dict[str, Any]) -> str:
    return "\n".join(
        "\n".join([f"On {title}:\n", _HEAD, "|---" * 7 + "|", *map(line, rows, rows.values()), ""])
        for title, rows in machines.items()
    )


def line(name: str, row: dict[str, Any]) -> str:
    ours = statistics.median(row["ours_s"])
    plain = statistics.median(row["baseline_s"])
    ratio = f"**{ours / plain:.{2 if ours < 10 * plain else 0}f}**"
    target = str(row["target"] or "")
    cells = f"`{name}`", row["what"], row["baseline"], _time(ours), _time(plain), ratio, target
    return f"| {' | '.join(cells)} |"


def _time(seconds: float) -> str:
    rounded = float(f"{seconds:.3g}")
    size, unit = (1, "s") if rounded >= 1 else (1e-3, "ms") if rounded >= 1e-3 else (1e-6, "µs")
    return f"{rounded / size:g} {unit}"
