"""Keeps the benchmarks' results in performance.json, and writes them into the pages."""

import json
import re
import statistics
from pathlib import Path
from typing import Any

import goal_tables
import width_table
from peers import PEERS
from workloads import COUNTED, WORKLOADS

DOCS = Path(__file__).resolve().parents[2] / "docs"
HEAD = "| Workload | Library | Steps/s | Ratio | Of the limit | Start-up s | Peak MB | Return |"
_PROGRAMS = {"xla": "`sweep` on XLA"}
#: The rows that the README shows.
HEADLINES = {
    "ppo": "PPO on CartPole",
    "ppo-32-seeds": "PPO, 32 seeds",
    "ppo-2048-seeds": "PPO, 2,048 seeds",
    "sac": "SAC on Pendulum",
    "sac-16-seeds": "SAC, 16 seeds",
    "sac-256-seeds": "SAC, 256 seeds",
    "sac-1m-buffer": "SAC, buffer of a million",
    "dqn-16-seeds": "DQN on CartPole, 16 seeds",
    "ppo-breakout": "PPO on MinAtar Breakout",
    "ppo-hopper": "PPO on Brax hopper",
    "iql": "IQL, 2x256 networks",
    "cql": "CQL, 2x256 networks",
}


def record(docs: Path, news: dict[str, Any]) -> None:
    """`news` is shaped like the file. Each of its rows replaces that of the same name."""
    docs.mkdir(parents=True, exist_ok=True)
    file, page = docs / "performance.json", docs / "performance.md"
    stored = json.loads(file.read_text()) if file.exists() else {"version": 1, "machines": {}}
    for title, machine in news.get("machines", {}).items():
        stored["machines"][title] = _updated(stored["machines"].get(title, {}), machine)
    if "counts" in news:
        earlier = stored.get("counts", {})
        is_alike = earlier.get("jax") == news["counts"]["jax"]
        stored["counts"] = _updated(earlier if is_alike else {}, news["counts"])
    if "width" in news:
        stored["width"] = width_table.updated(stored.get("width", {}), news["width"])
    write(file, stored)
    parts = written(json.loads(file.read_text()))
    if not page.exists():
        page.write_text("".join(f"<!-- written by {name} --><!-- end -->\n" for name in parts))
    for each in [page, docs.parent / "README.md"] if docs == DOCS else [page]:
        each.write_text(filled(each.read_text(), parts))


def _updated(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return old | new | {n: old.get(n, {}) | new[n] for n in ("rows", "checks") if n in new}


def write(file: Path, stored: dict[str, Any]) -> None:
    """Rounded, with a line for each run. It is never found half written."""
    rounded = json.loads(json.dumps(stored), parse_float=lambda text: float(f"{float(text):.4g}"))
    text = re.sub(
        r"\{[^{}]*\}", lambda run: " ".join(run[0].split()), json.dumps(rounded, indent=1)
    )
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(text + "\n")
    partial.replace(file)


def written(stored: dict[str, Any]) -> dict[str, str]:
    """The parts of the pages, by the names in their markers."""
    return {
        "make bench, to a score": to_a_score(stored["machines"]),
        "make bench, to a score, in short": to_a_score(stored["machines"], in_short=True),
        "make bench": "\n".join(section(*each) for each in stored["machines"].items()),
        "make bench, in short": _headlines(stored["machines"]),
        "make bench, width": width_table.section(stored.get("width", {})),
        "make bench-compile": _counts(stored["counts"]) if "counts" in stored else "",
        "make bench-compile, registers": _registers(stored["counts"]) if "counts" in stored else "",
    }


def filled(page: str, parts: dict[str, str]) -> str:
    def part(found: re.Match[str]) -> str:
        return f"<!-- written by {found[1]} -->\n\n{parts[found[1]]}\n<!-- end -->"

    return re.sub(r"<!-- written by (.*?) -->.*?<!-- end -->", part, page, flags=re.S)


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]) + "\n"


def to_a_score(machines: dict[str, Any], in_short: bool = False) -> str:
    cells = goal_tables.in_short if in_short else goal_tables.in_full
    found = (cells(title, machine["rows"]) for title, machine in machines.items())
    return "\n".join(_table(head, rows) for head, rows in found if rows)


def _headlines(machines: dict[str, Any]) -> str:
    def cell(results: dict[str, Any]) -> str:
        ours = _median(results["jaxrl"], "speed")
        ratios = [
            f"{ours / _median(runs, 'speed'):.1f}x {PEERS[side][0]}"
            for side, runs in results.items()
            if side in PEERS
        ]
        return f"{_short(ours)}: {', '.join(ratios)}" if ratios else _short(ours)

    rows = [
        [label, *(cell(m["rows"][name]) if name in m["rows"] else "" for m in machines.values())]
        for name, label in HEADLINES.items()
    ]
    titles = [
        f"{t} (Python {m['about']['python'].rpartition('.')[0]})" for t, m in machines.items()
    ]
    return _table(["Steps/s", *titles], [row for row in rows if any(row[1:])])


def _counts(counts: dict[str, Any]) -> str:
    head = ["Workload", "Program", "Kernels", "Waits", "MB moved", "Temporary MB", "Peak MB"]
    rows = [
        [
            f"`{name}`" if side == "sweep" else "",
            PEERS[side][0] if side in PEERS else _PROGRAMS.get(side, f"`{side}`"),
            f"{found['kernels']:,.0f}",
            f"{found['waits']:.2g}",
            *(f"{found[key]:,.0f}" for key in ("moved_mb", "temporary_mb", "peak_mb")),
            f"{found['start_kernels']:,.0f}" if "start_kernels" in found else "",
        ]
        for name in COUNTED
        for side, found in counts["rows"].get(name, {}).items()
        if side != "registers"
    ]
    table = _table([*head, "Kernels to initialise"], rows)
    return f"Counts, not timings: compiled for an H100 by jax {counts['jax']}.\n\n{table}"


def _registers(counts: dict[str, Any]) -> str:
    head = ["Workload", "Card", "Fused kernels", "Registers", "Spilled bytes", "Shared KB"]
    rows = [
        [
            f"`{name}`" if card == "sm_90" else "",
            card,
            *(str(found[key]) for key in ("kernels", "registers", "spilled_bytes")),
            f"{found['shared_bytes'] / 1024:.0f}",
        ]
        for name in COUNTED
        for card, found in counts["rows"].get(name, {}).get("registers", {}).items()
    ]
    return _table(head, rows)


def section(title: str, machine: dict[str, Any]) -> str:
    rows = machine["rows"]
    parts = [f"### {title}", f"The limit is {machine['about']['gflops']:.0f} GFLOP/s a device."]
    if races := [line for name in WORKLOADS if name in rows for line in _race(name, rows[name])]:
        lines = [f"| {' | '.join(cells)} |" for cells in races]
        parts.append("\n".join([HEAD, "|---" * len(races[0]) + "|", *lines]))
    if checks := machine.get("checks"):
        verdicts = {True: "passes", False: "**fails**"}
        lines = (f"- `{n}` {verdicts[x['passed']]}. {x['found']}" for n, x in checks.items())
        parts.append("\n".join(" ".join(line.split()) for line in lines))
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
