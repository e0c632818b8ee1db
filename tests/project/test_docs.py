"""The manual: its examples run, its links lead somewhere, and its results cover the presets."""

import importlib
import json
import re

import pytest
from helpers import ROOT

from jaxrl import agents
from jaxrl.agents import presets

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
}
BENCHMARKS = ROOT / "tools" / "benchmarks"


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(page, marks=[pytest.mark.full] * (page != "README.md"))
        for page, text in PAGES.items()
        if "```python" in text
    ],
)
def test_the_examples_run(python, case):
    blocks = re.findall(r"```python\n(.*?)```", PAGES[case], re.S)
    assert "Warning" not in python("-c", "\n".join(blocks), MPLBACKEND="agg", XLA_FLAGS="").stderr


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.S)
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target.read_text("utf-8")), f"{path}#{anchor}"


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("results_page")


def test_the_results_page_shows_what_was_measured(results):
    found = results.read(ROOT / "docs")
    for page in PAGES["docs/results.md"], PAGES["docs/agents.md"]:
        assert page == results.filled(page, results.sections(found))
    assert results.interval([1, 2, 3]) == pytest.approx((-0.484, 4.484), abs=1e-3)
    assert set(results.PUBLISHED) <= set(results.ROWS)


def test_the_cheapest_agent_is_chosen_among_those_near_the_best(results):
    rows = {"ppo": (-104, 900, 8), "sac": (-100, 200, 40), "td3": (-106, 100, 2)}
    found = {
        f"{agent}:Pendulum-v1": {"scores": [x, x], "steps": steps, "seconds": seconds}
        for agent, (x, steps, seconds) in rows.items()
    }
    assert results._choices(found).endswith("| `sac`: -100 | `sac`: 200 | `ppo`: 4 |")


@pytest.mark.parametrize("name", [n for n in agents.names() if n not in ("dpo", "mdpo", "mappo")])
def test_every_tuned_preset_has_a_row(results, name):
    used = [
        row.preset or row.env for row in results.ROWS.values() if name in (row.agent, row.after)
    ]
    unmeasured = {"*", "atari", "mjcf/*", "d4rl/ant", "d4rl/antmaze|gymnasium/*AntMaze*"}
    unmeasured.add("d4rl/antmaze/online")
    for patterns in presets._tables(name).keys() - unmeasured:
        assert any(presets._title({patterns: {}}, env) for env in used), patterns


@pytest.mark.full
def test_a_row_runs_alone(python, tmp_path):
    python(BENCHMARKS / "reproduce.py", "pqn:Catch-bsuite", "--docs", tmp_path)
    (found,) = json.loads((tmp_path / "results.json").read_text())["rows"].values()
    assert found["baseline"] == pytest.approx(-0.6, abs=0.1)
    assert "| `pqn:Catch-bsuite` | 499,712 | 4 |" in (tmp_path / "results.md").read_text()
