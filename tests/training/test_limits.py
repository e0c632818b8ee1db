"""Sizes and nesting past the stated limits are refused at once, as is what cannot fit."""

import json
import os
import re
import types

import jax
import numpy as np
import pytest
from helpers import ROOT, Fixed, small

import jaxrl
from jaxrl import ConfigError, agents, envs
from jaxrl._cli import main
from jaxrl._core.struct import field_types, fields, is_static
from jaxrl._describe import labels
from jaxrl._describe.description import describe
from jaxrl._parallel import compilation_cache
from jaxrl._training import batching
from jaxrl._utils import limits, resources

ENV = envs.probes.Constant()


def nested(depth):
    value = 8
    for _ in range(depth):
        value = [value]
    return value


def test_the_manual_states_every_limit():
    rows = re.findall(r"^\| ([\d,]+) \| (.*) \|$", (ROOT / "docs/limits.md").read_text(), re.M)
    stated = {n: int(most.replace(",", "")) for most, x in rows for n in re.findall(r"`(\w+)`", x)}
    assert stated == limits.MOST


@pytest.mark.parametrize("name", agents.names())
def test_every_size_of_an_agent_has_a_limit(name):
    agent = agents.preset(name).agent
    for spec in filter(is_static, fields(agent)):
        kinds = field_types(spec) - {type(None)}
        if kinds in ({int}, {tuple[int, ...]}) and spec.name != "buffer_size":  # memory's
            with pytest.raises(ConfigError, match=f"{spec.name}=.* over the limit"):
                agent.replace(**{spec.name: 10**12 if kinds == {int} else (10**12,)})


def wrapped(depth):
    return ENV if depth == 0 else envs.Wrapper(env=wrapped(depth - 1))


def sweep(**options):
    return lambda: jaxrl.sweep(small("ppo"), ENV, steps=64, **options)


def train(name, steps=64, **changes):
    return lambda: jaxrl.train(small(name, **changes), ENV, steps=steps, num_evals=1)


REFUSED = {
    "seeds=1,000,000,000,000": sweep(seeds=10**12),
    "seeds, with 1,000,000,000,000 values": sweep(seeds=range(10**12)),
    "grid of 1,000,000,000 configs": sweep(grid=dict.fromkeys(["a", "b", "c"], range(1000))),
    "2,000 configs x 1,000 seeds": sweep(grid={"gamma": np.linspace(0, 1, 2000)}, seeds=1000),
    "eval_episodes": sweep(eval_episodes=10**11),
    "num_logs": sweep(num_logs=10**11),
    "hidden_sizes.* nested": sweep(grid={"hidden_sizes": [nested(5000)]}),
    "gamma is nested": sweep(configs=[{"gamma": nested(5000)}]),
    "1,000 layers": lambda: agents.PPO(hidden_sizes=(8,) * 5000),
    "length is nested": lambda: envs.make("CartPole-v1", length=nested(5000)),
    "32 wrappers": lambda: wrapped(33),
    "frames": lambda: envs.frame_stack(ENV, 10**9),
    "episodes": lambda: jaxrl.evaluate(lambda obs: 0, ENV, episodes=10**11),
    "trials": lambda: jaxrl.tune(small("ppo"), ENV, steps=64, space={"gamma": [1]}, trials=10**9),
    r"GiB.*hidden_sizes=\(1000000, 1000000\)": train("ppo", hidden_sizes=(10**6,) * 2),
    "GiB.*num_envs=1000000": train(
        "ppo", 10**10, num_envs=10**6, rollout_length=2000, hidden_sizes=(10**4,)
    ),
    "iteration of 10,000,000,000,000 steps": train(
        "ppo", 10**15, num_envs=10**7, rollout_length=10**6
    ),
    r"GiB.*hidden_sizes=\(999999, 999999\)": lambda: jaxrl.make_train(ENV, steps=64)(
        small("ppo", hidden_sizes=(999_999,) * 2), jax.random.key(0)
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_too_much_is_refused_before_compiling(message, no_compiling):
    jax.random.key(0)
    with no_compiling(), pytest.raises(ConfigError, match=message):
        REFUSED[message]()


@pytest.mark.parametrize("depth", [500, 100_000])
def test_a_file_that_is_nested_too_deep_is_refused(depth, tmp_path, capsys):
    text = "[" * depth + "]" * depth
    (tmp_path / "run.json").write_text(f'{{"format": "jaxrl.run", "version": 3, "agent": {text}}}')
    np.savez(tmp_path / "policy.npz", description=text)
    (tmp_path / "job.toml").write_text(f"agent = 'ppo'\nhidden_sizes = {text}")
    with pytest.raises(ConfigError, match=r"run\.json.*nested"):
        jaxrl.load(tmp_path)
    with pytest.raises(ConfigError, match=r"policy\.npz.*nested"):
        jaxrl.load_policy(tmp_path / "policy.npz")
    assert main(["sweep", str(tmp_path / "job.toml")]) == 2
    assert "job.toml" in capsys.readouterr().err


def test_naming_an_axis_compares_each_value_once(monkeypatch):
    calls, changes = [], labels.changes
    monkeypatch.setattr(labels, "changes", lambda *x: calls.append(1) or changes(*x))
    configs = [describe({"agent": Fixed(action=i)}) for i in range(300)]
    assert labels.plain(json.loads(json.dumps(configs)))[7] == {"agent": "Fixed(action=7)"}
    assert len(calls) == 300


def test_the_compilation_cache_drops_what_was_used_longest_ago(tmp_path):
    entries = [tmp_path / f"jit_f-{i:064x}-cache" for i in range(4)]
    for age, path in enumerate([*entries, tmp_path / "notes.txt"]):
        path.write_bytes(bytes(100))
        os.utime(path, (1e9 - age, 1e9 - age))
    os.utime(entries[3], (2e9, 1))
    compilation_cache.prune(tmp_path, 250)
    assert set(tmp_path.iterdir()) == {entries[0], entries[3], tmp_path / "notes.txt"}


CGROUPS = {
    "v2": {
        "/proc/self/cgroup": "0::/slurm/job/step\n",
        "/sys/fs/cgroup/slurm/job/step/cpu.max": "max 100000\n",
        "/sys/fs/cgroup/slurm/job/cpu.max": "250000 100000\n",
        "/sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
        "/sys/fs/cgroup/slurm/memory.max": "1\n",
    },
    "v1": {
        "/proc/self/cgroup": "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n",
        "/sys/fs/cgroup/cpu,cpuacct/job/step/cpu.cfs_quota_us": "-1\n",
        "/sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "300000\n",
        "/sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000\n",
        "/sys/fs/cgroup/memory/job/memory.limit_in_bytes": "1\n",
    },
}


@pytest.mark.parametrize("version", CGROUPS)
def test_the_limits_of_every_control_group_above_count(version, monkeypatch):
    monkeypatch.setattr(resources, "_read", lambda path: CGROUPS[version].get(path, ""))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (resources.cores(), resources.free_on_host()) == (3, 0)


def test_gpus_on_several_hosts_do_not_halve_a_batch_apart(monkeypatch):
    def compile():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: while autotuning")

    def loop(platform):
        population = types.SimpleNamespace(devices=[types.SimpleNamespace(platform=platform)])
        return types.SimpleNamespace(compile=compile, size=8, population=population)

    monkeypatch.setattr(batching.Hosts, "of", lambda _: types.SimpleNamespace(several=True))
    assert not batching._compiles(loop("tpu"))
    with pytest.raises(ConfigError, match="max_memory"):
        batching._compiles(loop("gpu"))
