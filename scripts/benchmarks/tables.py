"""Keeps the races' results in performance.json, and writes them into performance.md."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

from peers import PEERS
from workloads import WORKLOADS

START, END = "<!-- written by make bench -->", "<!-- end of what make bench writes -->"
HEAD = "| Workload | Library | Steps/s | Ratio | Of the limit | Start-up s | Peak MB | Return |"


def record(docs: Path, title: str, about: dict[str, Any], row: str, results: Any) -> None:
    docs.mkdir(parents=True, exist_ok=True)
    file, page = docs / "performance.json", docs / "performance.md"
    stored = json.loads(file.read_text()) if file.exists() else {"version": 1, "machines": {}}
    rows = stored["machines"].get(title, {}).get("rows", {})
    stored["machines"][title] = {"about": about, "rows": rows | {row: results}}
    rounded = json.loads(json.dumps(stored), parse_float=lambda text: float(f"{float(text):.4g}"))
    text = json.dumps(rounded, indent=1)
    # A line for each run.
    file.write_text(re.sub(r"\{[^{}]*\}", lambda run: " ".join(run[0].split()), text) + "\n")

    text = page.read_text() if page.exists() else f"{START}{END}\n"
    sections = "\n".join(section(*each) for each in rounded["machines"].items())
    page.write_text(f"{text[: text.index(START)]}{START}\n\n{sections}\n{text[text.index(END) :]}")


def section(title: str, machine: dict[str, Any]) -> str:
    rows = machine["rows"]
    parts = [f"### {title}", f"The limit is {machine['about']['gflops']:.0f} GFLOP/s a device."]
    if races := [line for name in WORKLOADS if name in rows for line in _race(name, rows[name])]:
        lines = [f"| {' | '.join(cells)} |" for cells in races]
        parts.append("\n".join([HEAD, "|---" * len(races[0]) + "|", *lines]))
    if runs := rows.get("second-process", {}).get("jaxrl"):
        parts.append(
            f"`second-process`: `ppo` with another seed, rate and budget starts in "
            f"{_spread(runs, 'start_up_s')} s, of which imports take "
            f"{_median(runs, 'imports_s'):.1f}. "
            f"Cache misses: {sum(run['cache_misses'] for run in runs)}."
        )
    if runs := rows.get("sac-to-goal", {}).get("jaxrl"):
        parts.append(
            f"`sac-to-goal`: SAC's preset trains for {_spread(runs, 'train_s')} s, or "
            f"{_spread(runs, 'steps')} steps, to a return of -200 on Pendulum. "
            f"{sum(run['return'] >= -200 for run in runs)} of {len(runs)} seeds get there."
        )
    return "\n\n".join(parts) + "\n"


def _race(name: str, results: dict[str, Any]) -> list[tuple[str, ...]]:
    ours = _median(results["jaxrl"], "speed")
    return [
        (
            f"`{name}`" if side == "jaxrl" else "",
            PEERS[side][0] if side in PEERS else side,
            _spread(runs, "speed"),
            "" if side == "jaxrl" else f"**{ours / _median(runs, 'speed'):.2f}**",
            f"{_median(runs, 'share'):.0%}",
            f"{_median(runs, 'compile_s'):.1f}",
            f"{_median(runs, 'peak_mb'):,.0f}",
            f"{_median(runs, 'return'):.{1 if abs(_median(runs, 'return')) < 10 else 0}f}",
        )
        for side, runs in results.items()
    ]


def _median(runs: list[dict[str, float]], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def _spread(runs: list[dict[str, float]], key: str) -> str:
    values = [run[key] for run in runs]
    middle, low, high = (_short(f(values)) for f in (statistics.median, min, max))
    return f"{middle} ({low} to {high})" if len(runs) > 1 else f"{middle} (one run)"


def _short(value: float) -> str:
    rounded = float(f"{value:.3g}")
    size, unit = (1e6, "M") if rounded >= 1e6 else (1e3, "k") if rounded >= 1e3 else (1, "")
    return f"{rounded / size:g}{unit}"
