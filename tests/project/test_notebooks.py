"""The notebooks, and an interrupt, in a real kernel."""

import os
import re
import signal
import threading
import time

import nbformat
import pytest
from helpers import ROOT, matrix
from nbclient import NotebookClient

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
QUICK = [path for path in NOTEBOOKS if path.stem[0] == "1"]


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in "IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "TMPDIR":
        monkeypatch.setenv(name, str(tmp_path))
    return lambda book: NotebookClient(
        book, timeout=500, resources={"metadata": {"path": tmp_path}}
    )


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_its_outputs_and_is_small(path):
    cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert sum("image/png" in x.get("data", {}) for cell in cells for x in cell.outputs) >= 2
    assert path.stat().st_size < 500_000


@pytest.mark.parametrize(
    "case",
    matrix(NOTEBOOKS, QUICK, full=()),
    ids=lambda path: path.stem,
)
def test_a_notebook_runs_from_top_to_bottom(case, client):
    book = nbformat.read(case, as_version=4)
    book.cells[1].source, count = re.subn(r"STEPS = [\d_]+", "STEPS = 4096", book.cells[1].source)
    assert count == 1
    outputs = [
        output for cell in client(book).execute().cells for output in cell.get("outputs", [])
    ]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    shown = [output.get("data", {}) for output in outputs]
    assert sum("image/png" in data for data in shown) >= 2
    assert any("text/html" in data for data in shown)
    assert all(len(data.get("text/plain", "")) < 2000 for data in shown)


def test_jumanji_leaves_a_notebooks_figures_alone(client):
    code = "import jaxrl, matplotlib\njaxrl.envs.make('jumanji/Snake-v1')\nmatplotlib.get_backend()"
    book = client(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])).execute()
    (output,) = book.cells[0].outputs
    assert "inline" in output.data["text/plain"]


def test_an_interrupt_keeps_and_saves_the_partial_run(client, tmp_path):
    cells = [
        "import jaxrl\n"
        "agent = jaxrl.agents.PPO(hidden_sizes=(), normalize_obs=False, normalize_reward=False)\n"
        "run = jaxrl.train(agent, jaxrl.envs.probes.Constant(), steps=10**11, out='run')",
        "assert not run.finished\nassert jaxrl.load('run').state.steps == run.steps[-1] > 0",
    ]
    kernel = client(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))))

    def interrupt_once_training():
        while not (tmp_path / "run" / "checkpoints" / "0").exists():
            time.sleep(0.05)
        time.sleep(1)
        os.kill(kernel.km.provisioner.pid, signal.SIGINT)

    threading.Thread(target=interrupt_once_training, daemon=True).start()
    assert "was interrupted" in str(kernel.execute().cells[0].outputs)
