"""MuJoCo Playground, and the presets for accelerators."""

import importlib.util
import os
from unittest import mock

import jax
import numpy as np
import pytest
from helpers import as_on_an_accelerator, assert_close, same_result, stop_at

import jaxrl
from jaxrl import ConfigError, agents, envs
from jaxrl._cli import main
from jaxrl._describe.description import describe
from jaxrl._loading.objects import build
from jaxrl._utils import resources
from jaxrl.envs._adapters import playground as _playground

pytestmark = pytest.mark.filterwarnings("ignore:.*was interrupted")
playground = pytest.mark.skipif(
    not importlib.util.find_spec("mujoco_playground"), reason="needs the extra"
)
SMALL = agents.PPO(num_envs=4, rollout_length=8, num_minibatches=1, hidden_sizes=(4,))


def observations(env, count=3):
    """Of `count` episodes, with the same actions in each."""
    actions = jax.random.uniform(jax.random.key(0), (6, *env.action_space.shape), minval=-1)

    def play(key):
        def step(state, action):
            obs, state, *_ = env.step(key, state, action)
            return state, obs

        return jax.lax.scan(step, env.reset(key)[1], actions)[1]

    return jax.jit(jax.vmap(play))(jax.random.split(jax.random.key(1), count))


@playground
@pytest.mark.full
def test_warp_simulates_as_jax_does_and_serves_a_sweep_that_resumes(tmp_path, capfd):
    env = envs.make("playground/CheetahRun", impl="warp", naconmax=512, max_episode_steps=7)
    assert describe(build(describe(env))) == describe(env)
    assert_close(observations(env), observations(envs.make("playground/CheetahRun")), 1e-3, 1e-3)
    assert np.abs(observations(env.replace(motor_scale=0.5)) - observations(env)).max() > 0.1
    options = {"steps": 64, "eval_episodes": 2, "seeds": 3}
    whole = jaxrl.sweep(SMALL, env, **options)
    jaxrl.sweep(SMALL, env, **options, out=tmp_path, callback=stop_at(32))
    assert same_result(jaxrl.resume(tmp_path), whole)
    with as_on_an_accelerator():
        assert np.isfinite(jaxrl.train(SMALL, env, steps=64, eval_episodes=2).returns).all()
    assert "limit reached" not in capfd.readouterr().out


@playground
@pytest.mark.full
@pytest.mark.parametrize("impl", ["jax", "warp"])
def test_a_tasks_own_randomiser_draws_for_each_episode(impl, monkeypatch):
    from mujoco_playground import registry

    def randomizer(model, keys):
        gear = jax.vmap(lambda key: model.actuator_gear * jax.random.bernoulli(key))(keys)
        axes = jax.tree.map(lambda _: None, model).tree_replace({"actuator_gear": 0})
        return model.tree_replace({"actuator_gear": gear}), axes

    name = "playground/CartpoleBalance"
    with pytest.raises(ConfigError, match="no domain randomiser for CartpoleBalance"):
        envs.make(name, randomize=True)
    with pytest.raises(ConfigError, match="Did you mean 'warp'"):
        envs.make(name, impl="wrap")
    monkeypatch.setattr(registry, "get_domain_randomizer", lambda task: randomizer)
    env = envs.make(name, randomize=True, impl=impl)
    assert describe(build(describe(env))) == describe(env) != describe(envs.make(name, impl=impl))
    pushed = np.ptp(observations(env, 16)[..., 3], axis=1) > 0.05  # the cart's speed
    assert 2 < pushed.sum() < 14
    assert (np.ptp(observations(envs.make(name, impl=impl), 16)[..., 3], axis=1) > 0.05).all()


@playground
def test_the_presets_for_accelerators_are_playgrounds():
    from mujoco_playground import registry
    from mujoco_playground.config import (
        dm_control_suite_params,
        locomotion_params,
        manipulation_params,
    )

    for suite, configs in [
        (registry.dm_control_suite, dm_control_suite_params),
        (registry.locomotion, locomotion_params),
        (registry.manipulation, manipulation_params),
    ]:
        for task in suite.ALL_ENVS:
            ours, steps = agents.preset("ppo", f"playground/{task}", hardware="accelerator")
            its = configs.brax_ppo_config(task)
            sizes = its.get("network_factory", {})
            assert (steps, ours.num_envs, ours.epochs, ours.num_minibatches) == (
                its.num_timesteps,
                its.num_envs,
                its.num_updates_per_batch,
                its.num_minibatches,
            ), task
            assert (ours.gamma, ours.learning_rate, ours.entropy_coef, ours.clip) == (
                its.discounting,
                its.learning_rate,
                its.entropy_cost,
                its.get("clipping_epsilon", 0.3),
            ), task
            assert (ours.unroll_length, ours.reward_scale, ours.max_grad_norm) == (
                its.unroll_length,
                its.reward_scaling,
                its.get("max_grad_norm"),
            ), task
            rows = its.batch_size * its.num_minibatches * its.unroll_length
            assert ours.num_envs * ours.rollout_length == rows, task
            assert ours.hidden_sizes == sizes.get("policy_hidden_layer_sizes", (32,) * 4), task
            critic = sizes.get("value_hidden_layer_sizes", (256,) * 5)
            assert ours.critic_network.hidden_sizes == critic, task
    for task in registry.dm_control_suite.ALL_ENVS:
        ours, steps = agents.preset("sac", f"playground/{task}", hardware="accelerator")
        its = dm_control_suite_params.brax_sac_config(task)
        assert (steps, ours.buffer_size, ours.updates_per_step) == (
            its.num_timesteps,
            its.max_replay_size,
            its.grad_updates_per_step,
        ), task


SIZES = "num_envs", "batch_size"


@pytest.mark.parametrize("name", agents.names())
def test_every_preset_for_accelerators_builds(name):
    for patterns in agents.presets._tables(name, ".accelerator"):
        for pattern in patterns.split("|"):
            agent, steps = agents.preset(
                name, pattern.replace("[2-9]", "5"), hardware="accelerator"
            )
            assert pattern == "atari" or max(vars(agent).get(n, 0) for n in SIZES) >= 128
            assert steps >= 50 * agent.source().steps_per_iteration


def test_a_preset_is_for_the_backend_unless_asked(monkeypatch):
    env = envs.make("brax/inverted_pendulum")
    small, large = (agents.preset("ppo", env, hardware=x) for x in ("cpu", "accelerator"))
    assert (small.agent.num_envs, large.agent.num_envs) == (16, 4096)
    assert agents.preset("ppo", env) == agents.preset("ppo", env, hardware="auto") == small
    assert agents.preset("dqn", "CartPole-v1", hardware="accelerator").agent.num_envs < 128
    with pytest.raises(ConfigError, match="must be 'cpu', 'accelerator' or"):
        agents.preset("ppo", env, hardware="gpu")

    calls = []
    monkeypatch.setattr(jaxrl, "setup", lambda **_: None)
    monkeypatch.setattr(jaxrl, "train", lambda **given: calls.append(given) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["train", "ppo", env.name, "--hardware", "accelerator", "--no-tensorboard"])
    assert (calls[0]["agent"], calls[0]["steps"], calls[0]["tensorboard"]) == (*large, False)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert agents.preset("ppo", env) == agents.preset("ppo", env.name) == large
    assert agents.preset("ppo", env, hardware="cpu") == small
    with pytest.raises(ZeroDivisionError):
        main(["train", "ppo", env.name])
    assert (calls[1]["agent"], calls[1]["steps"]) == large

    monkeypatch.setattr(jax, "default_backend", lambda: 1 / 0)  # With no choice, none is started.
    assert agents.preset("ppo", "CartPole-v1").steps == 200_000


@pytest.mark.parametrize("has_started", [False, True])
def test_warp_gets_memory_outside_jaxs_pool_or_is_refused(has_started, monkeypatch):
    def stats():
        is_taken = has_started or os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] != "false"
        return {"bytes_limit": 60e9, "pool_bytes": 60e9 if is_taken else 2e6}

    card = mock.Mock(platform="gpu", memory_stats=stats)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(resources, "_share_of_gpu", 1.0)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setattr(jax, "device_put", mock.Mock())
    if has_started:
        with pytest.raises(ConfigError, match=r"60 GB.*XLA_PYTHON_CLIENT_PREALLOCATE=false"):
            envs.make("playground/CheetahRun", impl="warp")
    else:
        _playground._make_room_for_warp()
        assert resources.free_on([card]) == 30e9
