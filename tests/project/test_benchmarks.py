"""The benchmarks' own logic: what they count, what they refuse, and what they write."""

import importlib.util
import json
import math
import os
import shutil
import sys
import types
import zipfile

import pytest
from helpers import ROOT

BENCHMARKS = ROOT / "tools" / "benchmarks"
HLO = """
%fused (a: f32[1000,4], b: f32[1,4], i: s32[]) -> f32[1000,4] {
  %a = f32[1000,4]{1,0} parameter(0)
  %b = f32[1,4]{1,0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %write = f32[1000,4]{1,0} dynamic-update-slice(%a, %b, %i, %i)
}

%inner (p: (f32[1000,4], f32[1,4], s32[])) -> (f32[1000,4], f32[1,4], s32[]) {
  %p = (f32[1000,4]{1,0}, f32[1,4]{1,0}, s32[]) parameter(0)
  %a = f32[1000,4]{1,0} get-tuple-element(%p), index=0
  %b = f32[1,4]{1,0} get-tuple-element(%p), index=1
  %i = s32[] get-tuple-element(%p), index=2
  %c = f32[1,4]{1,0} copy(%b)
  %f = f32[1000,4]{1,0} fusion(%a, %c, %i), kind=kLoop, calls=%fused
}

%outer (p: (s32[])) -> (s32[]) {
  %p = (s32[]) parameter(0)
  %w = (s32[]) while(%p), condition=%c, body=%inner, backend_config={"known_trip_count":{"n":"5"}}
}

ENTRY %main (p: (s32[])) -> (s32[]) {
  %p = (s32[]) parameter(0)
  %w = (s32[]) while(%p), condition=%c, body=%outer
  %k = (s32[]) conditional(%p, %p, %p), branch_computations={%inner, %outer}
}
"""


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def test_kernels_waits_and_bytes_are_counted(module):
    program = module("h100").Program(HLO)
    turn = 2 * 16 + (16 + 16 + 4)  # the copy, and the write of a row
    assert program.count() == (20, 2, 10 * turn)
    assert list(program.turns_of_unknown_loops()) == [(10, 1, 5 * turn)]


@pytest.mark.parametrize("page", ["README.md", "docs/performance.md"])
def test_the_pages_show_what_was_measured(module, page):
    tables, text = module("tables"), (ROOT / page).read_text()
    parts = tables.written(json.loads((ROOT / "docs" / "performance.json").read_text()))
    assert "<!-- written by make bench" in text
    assert text == tables.filled(text, parts)


def test_a_nodes_file_is_merged_unless_it_is_a_rehearsal(module, tmp_path):
    docs, file = shutil.copytree(ROOT / "docs", tmp_path / "docs"), tmp_path / "node.json"
    before = json.loads((docs / "performance.json").read_text())
    some = next(iter(before["machines"].values()))
    found = {
        "about": some["about"],
        "rows": {"ppo-2048-seeds": some["rows"]["ppo"]},
        "checks": {"resume": {"passed": False, "found": "They differ."}},
        "unfinished": {"ppo-ant": "It ran out of time."},
    }
    file.write_text(json.dumps({"rehearsal": True, "machines": {"1 x Card": found}}))
    with pytest.raises(SystemExit, match="rehearsal"):
        module("race").merge(file, docs)

    file.write_text(json.dumps({"rehearsal": False, "machines": {"1 x Card": found}}))
    module("race").merge(file, docs)
    after = json.loads((docs / "performance.json").read_text())
    assert after["machines"].pop("1 x Card")["rows"] == found["rows"]
    assert after == before
    assert "- `resume` **fails**. They differ." in (docs / "performance.md").read_text()


def test_the_node_script_refuses_a_cpu(module, monkeypatch, tmp_path):
    cpu = {"backend": "cpu", "hardware": "2 cores"}
    monkeypatch.setattr(module("race"), "describe_machine", lambda: cpu)
    monkeypatch.setattr(module("wheelhouse"), "provide", lambda: None)
    monkeypatch.setattr(sys, "argv", ["node.py", "--out", str(tmp_path / "node.json")])
    with pytest.raises(SystemExit, match="2 cores, which is no GPU"):
        module("node").main()
    assert not list(tmp_path.iterdir())


def test_a_race_refuses_a_side_that_ran_elsewhere(module, monkeypatch):
    monkeypatch.setattr(module("sides"), "run", lambda *_, **__: {"backend": "cpu"})
    card = {"backend": "gpu", "hardware": "1 x Card"}
    with pytest.raises(module("sides").Failed, match="ran on the cpu, not on 1 x Card"):
        list(module("race").race("iql-1m-updates", [0], card))


def reaching(total_s, train_s=1.0):
    return {"reached": True, "total_s": total_s, "start_s": total_s - train_s, "train_s": train_s}


LATE, SPENT = {"reached": False, "limit_s": 45}, reaching(1.0) | {"reached": False}


def test_a_miss_counts_as_endless_in_the_median(module):
    median, runs = module("goal_tables").median, [reaching(2), reaching(4), reaching(8)]
    assert median([*runs, SPENT]) == 6
    assert median([*runs, SPENT, LATE, LATE]) == math.inf


def test_sides_alternate_until_half_of_their_seeds_have_missed(module, monkeypatch):
    def run(script, task, seed, peer, seconds):
        seen.append((peer, seed))
        if peer and seed != 1001:
            raise module("sides").OutOfTime
        return reaching(5) | {"backend": "cpu"}

    seen = []
    monkeypatch.setattr(module("sides"), "run", run)
    monkeypatch.setattr(module("peers"), "setting_of", lambda peer: None)
    race, cpu = module("goal_race").race, {"backend": "cpu"}
    results = race("goal-dqn-cartpole", 4, cpu, ["rejax", "rltools"])  # which has no DQN
    assert results == {"jaxrl": 4 * [reaching(5)], "rejax": [LATE, reaching(5), LATE]}
    assert seen[:3] == [(None, 1000), ("rejax", 1000), (None, 1001)]


def test_the_tables_to_a_score_show_ratios_and_misses(module):
    results = {
        "jaxrl": [reaching(4), reaching(5), reaching(6)],
        "rejax": [reaching(9, 2), reaching(10, 3), LATE],
        "sbx": [LATE, LATE],
        "ajax": [SPENT, SPENT],
    }
    machines = {"A": {"rows": {"goal-sac-pendulum": results}}, "B": {"rows": {}}}
    assert module("tables").to_a_score(machines).splitlines()[2:] == [
        "| SAC on Pendulum, to -200 | jaxrl | 4.0 + 1.00 | 5.0 (4.0 to 6.0) |  |  | 3 of 3 |",
        "|  | Rejax | 7.0 + 3.00 | 10.0 (9.0 to 10.0) | **2.00** | **3.00** | 2 of 3 |",
        "|  | SBX |  | not reached in 45 s |  |  | 0 of 2 |",
        "|  | Ajax |  | not reached in its budget |  |  | 0 of 2 |",
    ]
    assert module("tables").to_a_score(machines, in_short=True).splitlines()[2:] == [
        "| SAC on Pendulum, to -200 | 5.0 | 10.0 (2.0x) | not reached in 45 s "
        "| not reached in its budget |"
    ]


def test_the_stopwatch_keeps_compiling_and_evaluation_out_of_training(module, monkeypatch, capsys):
    stopwatch, ticks = module("stopwatch"), iter([103, 110, 111, 112, 114, 114])
    monkeypatch.setattr(stopwatch, "time", types.SimpleNamespace(time=lambda: next(ticks)))
    monkeypatch.setattr(os, "_exit", sys.exit)
    monkeypatch.setattr(sys, "argv", ["", "goal-sac-pendulum", "0"])
    monkeypatch.setenv("SPAWNED_AT", "100")
    watch = stopwatch.Stopwatch()
    watch._compiling += [(101, 102), (105, 106), (104, 108)]
    watch.trained()
    watch.evaluated(10, -201)
    watch.trained()
    with pytest.raises(SystemExit):
        watch.evaluated(20, -200)
    expected = {"reached": True, "total_s": 14, "start_s": 7, "train_s": 4, "steps": 20}
    assert json.loads(capsys.readouterr().out).items() >= expected.items()


def test_only_missing_wheels_are_unpacked(module, monkeypatch, tmp_path):
    wheelhouse = module("wheelhouse")
    monkeypatch.setattr(wheelhouse, "ROOT", tmp_path)
    monkeypatch.setattr(wheelhouse, "FOLDER", tmp_path)
    monkeypatch.setenv("PYTHONPATH", "")
    for name in "numpy", "not_here":
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/marker.txt", "")
    wheelhouse.provide()
    assert [path.parent.name for path in tmp_path.rglob("marker.txt")] == ["not_here"]


def test_the_wheelhouse_brings_what_a_node_lacks_or_has_too_old(module, tmp_path, monkeypatch):
    wheelhouse = module("wheelhouse")
    assert "decorator" in wheelhouse.needs(["jaxrl"])  # which Orbax also needs, in some versions
    assert "orbax-checkpoint" not in wheelhouse.outdated()
    (info := tmp_path / "orbax_checkpoint-0.12.4.dist-info").mkdir()
    (info / "METADATA").write_text("Name: orbax-checkpoint\nVersion: 0.12.4\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "orbax-checkpoint" in wheelhouse.outdated()


def test_a_fused_kernel_counts_all_that_it_reads_and_writes(module):
    call = 'custom-call(%x, %w), custom_call_target="triton_kernel_call_ffi"'
    text = f"""
ENTRY %main (x: f32[8,4], w: f32[100]) -> (f32[100], f32[8]) {{
  %x = f32[8,4]{{1,0}} parameter(0)
  %w = f32[100]{{0}} parameter(1)
  ROOT %k = (f32[100]{{0}}, f32[8]{{0}}) {call}, output_to_operand_aliasing={{{{0}}: (1, {{}})}}
}}
"""
    assert module("h100").Program(text).count() == (1, 0, 4 * (32 + 100 + 100 + 8))


ON_A_CARD = """
import run_counts
from workloads import Workload
work = Workload("ppo", "CartPole-v1", 10_000, {"epochs": 1}, seeds=64, has_defaults=True)
print(*(run_counts.of_sweep(work, kernels)["moved_mb"] for kernels in ("fused", "xla")))
"""


@pytest.mark.full
@pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["jax_triton", "jax_cuda13_plugin"])),
    reason="needs the extras cuda and triton",
)
def test_compiled_for_a_card_the_fused_kernels_move_fewer_bytes(python):
    path = os.pathsep.join(map(str, [ROOT, BENCHMARKS]))
    done = python("-c", ON_A_CARD, PYTHONPATH=path, JAX_PLATFORMS="cpu", XLA_FLAGS="")
    fused, xla = map(float, done.stdout.split())
    assert 0 < 2 * fused < xla


@pytest.mark.parametrize(("backend", "ways"), [("cpu", ["auto"]), ("gpu", ["auto", "xla"])])
def test_on_a_card_a_race_times_both_kinds_of_kernel(backend, ways, module, monkeypatch):
    def run(script, workload, seed, changes="{}", **_):
        seen.append(json.loads(changes).get("kernels", "auto"))
        return {"backend": backend, "train_s": 1.0}

    seen = []
    monkeypatch.setattr(module("sides"), "run", run)
    machine = {"backend": backend, "flops": 1e12, "devices": 1}
    *_, results = module("race").race("td3-256-seeds", [0], machine)
    assert seen == ways
    assert len(results) == len(ways)


def test_each_planted_fault_still_has_its_place(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    for name, fault in importlib.import_module("plant_faults").FAULTS.items():
        assert (ROOT / fault.file).read_text().count(fault.right) == 1, name
