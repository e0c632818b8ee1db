"""Plants faults that RL libraries are known for in a copy of the code, one at a time.

Each must fail a test of the quick suite, among those named beside it. The unchanged copy runs
first, as a test that fails anyway would seem to catch a fault.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Fault(NamedTuple):
    file: str
    right: str
    wrong: str
    tests: str  # files of tests/, without "test_"


FAULTS = {
    "replay-takes-a-limit-for-an-ending": Fault(
        "jaxrl/sources/_buffers/buffer.py",
        "batches.take(stored.terminated, last)",
        "batches.take(stored.done, last)",
        "replay",
    ),
    "data-takes-a-limit-for-an-ending": Fault(
        "jaxrl/sources/_offline.py",
        "jnp.where(steps.terminated, 0,",
        "jnp.where(steps.done, 0,",
        "offline",
    ),
    "ppo-swaps-the-two-flags": Fault(
        "agents/ppo.py",
        "ends = self.trace_ends(rollout)",
        "ends = self.trace_ends(rollout)[::-1]",
        "ppo",
    ),
    "advantages-leak-across-a-limit": Fault(
        "jaxrl/parts/losses.py",
        "jnp.where(jnp.logical_or(terminated, truncated), 0,",
        "jnp.where(terminated, 0,",
        "parts",
    ),
    "pqn-traces-leak-across-a-limit": Fault(
        "agents/on_policy/pqn.py",
        "batch.terminated, batch.truncated",
        "batch.terminated, batch.terminated",
        "off_policy",
    ),
    "one-cached-start": Fault(
        "jaxrl/sources/_collecting/stepping.py",
        "jax.random.split(keys.reset, len(keys.step))",
        "jax.random.split(jax.random.key(0), len(keys.step))",
        "collector",
    ),
    "a-dry-pool-repeats-its-last-start": Fault(
        "jaxrl/sources/_collecting/stepping.py",
        "goes_on = (time < length) & starts.suffice(ends)",
        "goes_on = time < length",
        "accelerator",
    ),
    "n-step-runs-past-the-cursor": Fault(
        "jaxrl/sources/_buffers/buffer.py",
        "ended | (later // self.num_envs == self.cursor)",
        "ended",
        "replay",
    ),
    "one-key-for-all-updates-of-a-step": Fault(
        "jaxrl/sources/_replay.py",
        "jax.random.split(jax.random.fold_in(key, i))",
        "jax.random.split(key)",
        "replay",
    ),
    "target-moves-by-iteration": Fault(
        "jaxrl/sources/_replay.py",
        "clock._replace(update=first + i)",
        "clock",
        "replay off_policy",
    ),
    "clipping-is-element-wise": Fault(
        "jaxrl/parts/optimizers.py", "else _clip(max_norm)", "else optax.clip(max_norm)", "parts"
    ),
    "data-actions-stay-in-env-units": Fault(
        "jaxrl/sources/_offline.py",
        "to_agent_action(env.action_space, steps.action)",
        "steps.action",
        "offline",
    ),
    "iql-expectile-is-reversed": Fault(
        "agents/iql.py",
        "error = target_q - value(params, obs)",
        "error = value(params, obs) - target_q",
        "offline",
    ),
    "cql-penalty-has-no-gradient": Fault(
        "agents/offline/cql.py",
        "self.num_critics * gap",
        "self.num_critics * jax.lax.stop_gradient(gap)",
        "offline",
    ),
    "rewards-are-scaled-offline-only": Fault(
        "agents/sac.py",
        "state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)",
        "batch.reward * self.reward_scale + self.reward_shift",
        "offline_to_online",
    ),
    "evaluation-plays-on-after-an-ending": Fault(
        "jaxrl/_evaluation/evaluate.py",
        "jnp.where(now.running, new[n], x)",
        "new[n]",
        "training",
    ),
    "memory-resets-a-step-early": Fault(
        "agents/on_policy/recurrent_ppo.py",
        "jnp.pad(rollout.done[:-1], ((1, 0), (0, 0)))",
        "rollout.done",
        "memory",
    ),
    "derived-physics-goes-stale": Fault(
        "envs/_adapters/gymnax_quirks.py", 'p["masspole"] * p["length"]', "0.05", "envs"
    ),
}


def quick_tests(tests: str, fault: Fault | None = None) -> subprocess.CompletedProcess[str]:
    """In a copy of the code, up to the first that fails."""
    with tempfile.TemporaryDirectory() as scratch:
        skipped = shutil.ignore_patterns(".*", "__pycache__")
        copy = shutil.copytree(ROOT, Path(scratch) / "copy", symlinks=True, ignore=skipped)
        if fault is not None:
            text = (copy / fault.file).read_text()
            (copy / fault.file).write_text(text.replace(fault.right, fault.wrong))
        files = [str(next(copy.glob(f"tests/*/test_{name}.py"))) for name in tests.split()]
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", "-m", "not full", *files]
        env = os.environ | {"PYTHONPATH": str(copy)}
        return subprocess.run(command, cwd=copy, env=env, capture_output=True, text=True)


def caught_by(fault: Fault) -> str | None:
    failed = re.search(r"^FAILED (\S+)", quick_tests(fault.tests, fault).stdout, re.M)
    return failed[1] if failed else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(FAULTS), metavar="FAULT")
    chosen, missed = {name: FAULTS[name] for name in parser.parse_args().only or FAULTS}, 0
    for name, fault in chosen.items():
        if (ROOT / fault.file).read_text().count(fault.right) != 1:
            sys.exit(f"{name}: {fault.file} no longer has {fault.right!r} exactly once.")
    files = sorted({name for fault in chosen.values() for name in fault.tests.split()})
    with ThreadPoolExecutor(2) as pool:
        for name, done in zip(files, pool.map(quick_tests, files), strict=True):
            if done.returncode:
                sys.exit(f"test_{name}.py fails with no fault planted:\n{done.stdout}")
        print(f"With no fault, all {len(files)} files pass.", flush=True)
        for name, test in zip(chosen, pool.map(caught_by, chosen.values()), strict=True):
            missed += test is None
            print(f"{name}: {test or 'NOT CAUGHT'}", flush=True)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
