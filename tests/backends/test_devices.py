"""Data-parallel runs, four devices, and two processes."""

import concurrent.futures
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, Fixed, assert_close, free_port, matrix

import jaxrl
from jaxrl import ConfigError
from jaxrl._parallel import ordering
from jaxrl._parallel.compiled import CompiledLoop
from jaxrl.agents import IQL, PPO, SAC, TD3BC
from jaxrl.envs import probes
from jaxrl.parts import normalizers, optimizers, replicas
from jaxrl.sources import Transitions


def across(function, *arrays):
    """As two devices with two replicas each."""
    inner = jax.vmap(function, axis_name=replicas._AXES[1])
    return jax.vmap(inner, axis_name=replicas._AXES[0])(*arrays)


def test_statistics_and_gradients_are_those_of_the_whole_batch():
    x = 10_000 + np.random.default_rng(0).normal(size=(2, 2, 5)).astype("f")
    moments = across(normalizers.Moments.init().update, x)
    assert_close(jax.tree.map(lambda m: m[1, 0], moments), (x.mean(), x.var(dtype="d"), 20), 1e-2)
    assert_close(across(normalizers.standardize, x - 10_000), normalizers.standardize(x - 10_000))

    def step(grad):
        optimizer = optimizers.build("sgd", 1.0, max_grad_norm=2.0)
        return optimizers.step(optimizer, 0.0, grad, optimizer.init(0.0))[0]

    # Clipped first, these would average 0.
    assert across(step, jnp.array([[9.0, 3.0], [-4.0, -4.0]])).tolist() == [[-1, -1]] * 2


@pytest.mark.full
def test_many_queued_logs_do_not_deadlock_the_replicas(python):
    script = """
import jaxrl
jaxrl.setup()
agent = jaxrl.agents.PPO(num_envs=4, rollout_length=16, epochs=1, num_minibatches=1)
env, options = jaxrl.envs.probes.Match(), {"num_evals": 1, "num_logs": 5000, "devices": 2}
print(len(jaxrl.train(agent, env, steps=320_000, **options).log_steps))
"""
    assert python("-c", script, JAX_NUM_CPU_DEVICES="2", NPROC="2").stdout == "5000\n"


def unordered_exchanges(hlo):
    """Operations that hold an all-reduce, and do not read from the last such one before them."""
    exchanging, found = set(), []
    for computation, body in re.findall(r"^(?:ENTRY )?%(\S+) .*\{\n((?:  .*\n)+)", hlo, re.M):
        waiting = None  # the last exchange, and what follows from it
        for name, rest in re.findall(r"%(\S+) = (.*)", body):
            used = set(re.findall(r"%([\w.-]+)", rest))
            if " all-reduce(" in rest or used & exchanging:
                found += [name] if waiting and not used & waiting else []
                waiting = {name}
                exchanging.add(computation)
            elif waiting and used & waiting:
                waiting.add(name)
    assert exchanging
    return found


def test_replicas_on_cpu_exchange_in_one_order(monkeypatch):
    """The normaliser's exchange could else overtake the gradients', in one replica only."""
    agent = PPO(num_envs=4, rollout_length=4, hidden_sizes=(4,), normalize_obs=True)
    programs, compile = [], CompiledLoop.compile

    def noting(self):
        compile(self)
        programs.append(self._executables[0].as_text())

    monkeypatch.setattr(CompiledLoop, "compile", noting)
    ordered = jaxrl.train(agent, probes.Match(), steps=64, num_evals=1, devices=2)
    assert unordered_exchanges(programs[0]) == []
    monkeypatch.setattr(ordering, "in_order", lambda function, axis: function)
    jax.clear_caches()
    plain = jaxrl.train(agent, probes.Match(), steps=64, num_evals=1, devices=2)
    jax.clear_caches()
    assert unordered_exchanges(programs[1]) != []
    assert_close(ordered.state.agent, plain.state.agent)


def test_replicas_that_drift_apart_are_refused():
    class Careless(Fixed):
        def init(self, key, spec):
            return {"params": jnp.float32(0)}

        def act(self, state, memory, obs, key):
            return jnp.zeros((len(obs), 1)), memory, ()

        def update(self, state, batch, key, clock):
            return {"params": jax.random.normal(key)}, {}

    with pytest.raises(ConfigError, match=r"different weights at step 4.*replicas\.mean"):
        jaxrl.train(Careless(), probes.Bandit(), steps=40, devices=2)


def test_steps_and_episodes_count_over_all_replicas():
    run = jaxrl.train(Fixed(num_envs=6), probes.Constant(), steps=125, devices="all", num_evals=2)
    assert (run.steps.tolist(), run.state.steps) == ([60, 120], 120)
    assert run.metrics["episode_return"][-1] == run.returns[-1] == 5
    assert run.state.source.obs.shape == (2, 3, 1)


def test_an_agent_needs_no_fields_for_the_sizes_of_its_source():
    class Plain(jaxrl.Agent):
        init, act, update = Fixed.init, Fixed.act, Fixed.update
        action = 0.0

        def source(self):
            return jaxrl.sources.Rollouts(num_envs=6, rollout_length=2)

    run = jaxrl.train(Plain(), probes.Constant(), steps=120, devices=2, num_evals=1)
    assert (run.steps.tolist(), run.state.source.obs.shape) == ([120], (2, 3, 1))


def test_td3bcs_replicas_agree_on_the_least_error():
    agent = TD3BC(hidden_sizes=(4,), batch_size=8, adaptive_alpha=True)
    state = agent.init(jax.random.key(0), jaxrl.Spec.of(probes.Bandit()))

    def least_error(action):
        zeros, action = jnp.zeros(8), jnp.full((8, 1), action)
        obs = state.spec.zeros(8)
        batch = Transitions(
            obs=obs, action=action, reward=zeros, next_obs=obs, discount=zeros, weight=zeros + 1
        )
        clock = jaxrl.Clock(jnp.int32(1), jnp.int32(9))
        return agent.replace(policy_delay=1).update(state, batch, jax.random.key(0), clock)[0]

    found = across(least_error, jnp.array([[0.2, 0.4], [0.6, 0.8]])).least_error
    np.testing.assert_allclose(found, np.full((2, 2), 0.3), 1e-5)


@pytest.mark.parametrize(
    ("agent", "devices", "message"),
    [
        (PPO(), 3, "JAX has 2"),
        (PPO(), 0, "1 or more"),
        (PPO(num_envs=3), 2, "num_envs=3 cannot be split over 2 devices. Try 4"),
        (
            PPO(num_envs=2, rollout_length=4),
            2,
            "Each of 2 devices gets num_envs=1. num_minibatches",
        ),
        (SAC(), 2, "num_envs=1 cannot be split"),
        (IQL(batch_size=7), 2, "batch_size=7 cannot be split"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(agent, devices, message):
    env = probes.Bandit()
    data = jaxrl.data.collect("random", env, steps=9) if isinstance(agent, IQL) else None
    with pytest.raises(ConfigError, match=message):
        jaxrl.train(agent, env, data=data, steps=2000, devices=devices)


@pytest.mark.parametrize("name", matrix(["ppo", "sac", "iql"], ["ppo"], full=()))
@pytest.mark.parametrize("processes", matrix([1, 2], quick=[2]))
def test_four_devices(processes, name, python, tmp_path):
    import four_devices as job

    def start(index):
        arguments = name, processes, index, port
        return python(ROOT / "tests" / "four_devices.py", *arguments).stdout.splitlines()[-1]

    port = free_port()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert len(set(pool.map(start, range(processes)))) == 1

    # This process has two devices, and opens what four wrote.
    spread, alone = jaxrl.load(tmp_path / "sweep"), job.sweep(name, devices=1)
    assert_close(spread.returns, alone.returns)
    for member in (0, 0), (2, 1):
        assert_close(spread.run(*member).state, alone.run(*member).state)
    run = jaxrl.load(tmp_path / "run")
    assert run.returns[-1] > 0.95
    half = jaxrl.resume(tmp_path / "half", data=job.data(name), devices=1)
    assert half.steps.tolist() == run.steps.tolist()
    assert half.returns[-1] > 0.95
    job.assert_replicas_agree(tmp_path / "half")
