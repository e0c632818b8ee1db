"""Keeps each row's scores in results.json, and writes the docs' tables from it."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from results_rows import CRAFTAX, PUBLISHED, ROWS, TABLES, TASKS, Row
from scipy.stats import t as student

Found = dict[str, Any]  # of one row
#: The columns that have an interval of their own.
_SPREAD = {
    "early": "After a fifth",
    "cost": "Cost",
    "to_goal": "Steps to goal",
    "worst_task": "Worst task",
    "points": "Points of the front",
    "lost_first": "% lost, moving first",
    "lost_second": "% lost, moving second",
    "prior": "Its prior alone",
    "gradient_norm": "Actor's gradient norm",
}


def read(docs: Path) -> dict[str, Found]:
    file = docs / "results.json"
    return json.loads(file.read_text())["rows"] if file.exists() else {}


def write(docs: Path, found: dict[str, Found]) -> None:
    lines = [f" {json.dumps(name)}: {json.dumps(found[name])}" for name in ROWS if name in found]
    docs.mkdir(parents=True, exist_ok=True)
    (docs / "results.json").write_text('{"version": 1, "rows": {\n' + ",\n".join(lines) + "\n}}\n")
    page, parts = docs / "results.md", sections(found)
    text = page.read_text() if page.exists() else "".join(_marked(name, "") for name in parts)
    page.write_text(filled(text, parts))
    if (guide := docs / "agents.md").exists():
        guide.write_text(filled(guide.read_text(), parts))


def filled(text: str, parts: dict[str, str]) -> str:
    pattern = r"<!-- make reproduce: (\w+) -->.*?<!-- end -->\n"
    return re.sub(pattern, lambda found: _marked(found[1], parts[found[1]]), text, flags=re.S)


def sections(found: dict[str, Found]) -> dict[str, str]:
    machines = "; ".join(dict.fromkeys(each["machine"] for each in found.values()))
    failing: dict[str, list[str]] = {}
    for row in TABLES["defaults"]:
        if row.name in found and not learns(found[row.name]):
            failing.setdefault(row.env, []).append(f"`{row.agent}`")
    return {
        "machine": f"Measured on {machines}.",
        "failing": "\n".join(f"- {env}: {', '.join(names)}" for env, names in failing.items()),
        "achievements": _achievements(found.get(f"ppo:{CRAFTAX}", {})),
        "choices": _choices(found),
        **{name: _table(rows, found) for name, rows in TABLES.items()},
    }


def interval(scores: list[float]) -> tuple[float, float]:
    """Student's, of the mean. With few seeds it is truer than a bootstrap."""
    reach = student.ppf(0.975, len(scores) - 1) * np.std(scores, ddof=1) / np.sqrt(len(scores))
    return np.mean(scores) - reach, np.mean(scores) + reach


def learns(found: Found) -> bool:
    return bool(interval(found["scores"])[0] > found["baseline"])


def _marked(name: str, text: str) -> str:
    return f"<!-- make reproduce: {name} -->\n\n{text}\n\n<!-- end -->\n"


def _table(rows: list[Row], found: dict[str, Found]) -> str:
    if not (cells := [_cells(row, found[row.name]) for row in rows if row.name in found]):
        return "No row is measured yet."
    head = [name for name in cells[0] if any(each[name] for each in cells)]
    lines = [head, ["---"] * len(head), *([each[name] for name in head] for each in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _choices(found: dict[str, Found]) -> str:
    """For each task, among the presets as they are."""
    lines = ["| Task | Measured on | Highest score | Fewest steps | Fewest seconds |"]
    lines.append("| --- " * 5 + "|")
    for (env, data), task in TASKS.items():
        rows = {
            row.agent: found[row.name]
            for row in ROWS.values()
            if row.name == ":".join(filter(None, [row.agent, env, data])) and row.name in found
        }
        rows.pop("rlpd", None)  # which also needs the env
        if len(rows) < 2:
            continue
        scores = {agent: np.mean(each["scores"]) for agent, each in rows.items()}
        best = max(scores.values())
        near = [agent for agent in rows if scores[agent] >= best - abs(best) / 20]
        steps = {agent: rows[agent]["steps"] for agent in near}
        seconds = {agent: rows[agent]["seconds"] / len(rows[agent]["scores"]) for agent in near}
        leaders = [f"`{agent}`" for agent in rows if _number(scores[agent]) == _number(best)]
        frugal, quick = min(near, key=steps.__getitem__), min(near, key=seconds.__getitem__)
        lines.append(
            f"| {task} | `{env}` | {', '.join(leaders)}: {_number(best)} "
            f"| `{frugal}`: {steps[frugal]:,} | `{quick}`: {seconds[quick]:.0f} |"
        )
    return "\n".join(lines)


def _achievements(found: Found) -> str:
    rates = {name.partition("/")[2]: x for name, x in found.items() if "/" in name}
    lines = [
        f"| {name} | {x:.1f} | {y:.1f} |" for name, (x, y) in rates.items() if max(x, y) >= 0.05
    ]
    return "\n".join(["| Achievement | PPO, % | Random, % |", "| --- | --- | --- |", *lines])


def _cells(row: Row, found: Found) -> dict[str, str]:
    cells = dict.fromkeys(
        [
            "Row",
            "Steps",
            "Seeds",
            "Score",
            "95% interval",
            "Curve",
            "Sampled",
            "Success",
            "Baseline",
            "Best fifth",
            "Nearest neighbour",
            "Start",
            *_SPREAD.values(),
            "Simulator steps",
            "Gap",
            "Sampled gap",
        ],
        "",
    )
    cells |= {"Row": f"`{row.name}`", "Published": PUBLISHED.get(row.name, ""), "Seconds": ""}
    scores = found["scores"]
    return cells | {
        "Steps": f"{found['steps']:,}",
        "Seeds": str(len(scores)),
        "Score": _number(np.mean(scores)),
        "95% interval": " to ".join(map(_number, interval(scores))) if np.ptp(scores) else "",
        **{
            name.replace("_", " ").capitalize(): _number(np.mean(found[name]))
            for name in found
            if name.replace("_", " ").capitalize() in cells and name != "steps"
        },
        "Curve": ", ".join(map(_number, found.get("curve", [])[:-1])),
        **{title: _with_interval(found[n]) if n in found else "" for n, title in _SPREAD.items()},
        "Seconds": f"{found['seconds']:.0f}" + "†" * found["machine"].startswith("1 core "),
    }


def _with_interval(scores: list[float]) -> str:
    if missed := int(np.isnan(scores).sum()):
        return f"missed by {missed} of {len(scores)}"
    if not np.ptp(scores):
        return _number(scores[0])
    return "{} ({} to {})".format(*map(_number, (np.mean(scores), *interval(scores))))


def _number(value: float) -> str:
    if abs(value) >= 10**5:
        return f"{value:,.0f}"
    return f"{value:.0f}" if abs(value) >= 100 else f"{round(value, 2) + 0:.3g}"
