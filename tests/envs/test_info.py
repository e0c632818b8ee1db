"""An env's info, its metrics, and the wrappers that pass it on."""

import functools
import itertools

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax import wrappers
from helpers import (
    Fixed,
    Steps,
    as_on_an_accelerator,
    batches_of,
    collect,
    counter_through,
    same_result,
    small,
    stop_at,
)

import jaxrl
from jaxrl import ConfigError, envs, sources
from jaxrl._describe.description import describe
from jaxrl._loading import objects

KEY = jax.random.key(0)


def means(metrics):
    return {name: float(total / weight) for name, (total, weight) in metrics.items()}


def test_episodes_that_span_rollouts_are_summed_whole(tmp_path):
    options = {"steps": 40, "grid": {"env.length": [3, 7]}, "num_logs": 1, "num_evals": 2}
    sweep = jaxrl.sweep(Fixed(), Steps(), **options)
    np.testing.assert_array_equal(sweep.metrics["total_cost"].ravel(), [60, 280])
    np.testing.assert_array_equal(sweep.metrics["final_cost"].ravel(), [30, 70])
    np.testing.assert_array_equal(sweep.metrics["total_is_last"].ravel(), [1, 1])
    assert "final_pair" not in sweep.metrics
    assert sweep.best("final_cost").env.length == 7
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.sweep(Fixed(), Steps(), **options, out=tmp_path, callback=stop_at(20))
    assert same_result(jaxrl.resume(tmp_path, agent=Fixed(), env=Steps()), sweep)


@pytest.mark.parametrize("costly", [False, True])
def test_an_accelerator_gives_the_same(costly):
    env = type("Steps", (Steps,), {"costly_reset": costly})()
    with as_on_an_accelerator():
        rollout, metrics = collect(env, 12, num_envs=2)
    np.testing.assert_array_equal(rollout.info["cost"], 10 * rollout.reward)
    assert means(metrics)["total_cost"] == 150


def test_groups_count_each_env_once():
    source = sources.Groups(num_envs=2, group_size=2)
    (batch,) = batches_of(source, Steps(), 40)
    np.testing.assert_array_equal(batch.info["cost"] * batch.running, 10 * batch.reward)


def test_replay_keeps_it_and_sums_the_cost_as_the_reward():
    source = sources.Replay(num_envs=2, buffer_size=32, batch_size=32, warmup_steps=30, n_step=3)
    for batch in batches_of(source, Steps(), 40):
        np.testing.assert_allclose(batch.info["cost"], 10 * batch.reward, rtol=1e-5)
        np.testing.assert_array_equal(batch.info["pair"][:, :1], batch.obs)


def test_evaluation_reports_it():
    found = jaxrl.evaluate(lambda obs: 0, Steps(), episodes=2, info=True)
    wanted = {"return": 15, "length": 5, "final_cost": 50, "total_cost": 150}
    wanted |= {"final_is_last": 1, "total_is_last": 1}
    assert {name: x.tolist() for name, x in found.items()} == {n: [x, x] for n, x in wanted.items()}


def test_it_is_a_column_of_a_data_set(tmp_path):
    jaxrl.data.collect("random", Steps(), steps=20).save(tmp_path / "data.h5")
    data = jaxrl.data.load(tmp_path / "data.h5")
    np.testing.assert_array_equal(data.to_frame()["info_cost"], 10 * data.reward)
    (batch,) = batches_of(sources.Offline(batch_size=8), Steps(), 1, data=data)
    np.testing.assert_array_equal(batch.info["cost"], 10 * batch.reward)
    columns = {"truncated": np.arange(20) == 9, "info": data.info}
    shorter = jaxrl.data.Dataset.from_arrays(data.obs, data.action, data.reward, **columns)
    np.testing.assert_array_equal(shorter.info["cost"], 10 * shorter.reward)


class Counting(envs.Wrapper):
    bonus: float = 1.0

    def reset(self, key):
        obs, state = self.env.reset(key)
        return obs, {"inner": state, "count": 0}

    def step(self, key, state, action):
        obs, inner, reward, *ends = self.env.step(key, state["inner"], action)
        return obs, {"inner": inner, "count": state["count"] + 1}, reward + self.bonus, *ends

    def inner_state(self, state):
        return state["inner"]

    def info(self, state, action, next_state):
        return super().info(state, action, next_state) | {"count": next_state["count"]}


def test_wrappers_pass_it_on():
    env = envs.frame_stack(Counting(env=envs.randomize(Steps(), length=(4, 4))), 2)
    found = means(collect(env.replace(bonus=2), 8)[1])
    assert (found["episode_return"], found["total_cost"], found["final_count"]) == (18, 100, 4)
    assert found["final_is_last"] == 1


def test_repeated_steps_add_up():
    rollout, metrics = collect(envs.action_repeat(Counting(env=Steps()), 2), 3)
    np.testing.assert_array_equal(rollout.info["cost"].ravel(), [30, 70, 50])
    assert sorted(rollout.info) == ["cost", "count", "is_last", "pair"]
    assert (means(metrics)["total_count"], means(metrics)["final_count"]) == (15, 5)


def test_a_wrapper_that_hides_its_envs_state_is_told_so():
    class Forgetful(Counting):
        inner_state = envs.Wrapper.inner_state

    with pytest.raises(ConfigError, match="must define inner_state"):
        envs.check(Forgetful(env=Steps()))


def test_keys_that_change_are_refused(tmp_path):
    calls = itertools.count()

    class Changing(Steps):
        def info(self, *step):
            return {f"key{next(calls)}": 0.0}

    class Nested(Steps):
        def info(self, *step):
            return {"a": {"b": 0.0}}

    with pytest.raises(ConfigError, match=r"had the keys \['key0'\], and now has \['key1'\]"):
        jaxrl.train(Fixed(), Changing(), steps=40)
    with pytest.raises(ConfigError, match="flat dict of arrays"):
        envs.check(Nested())
    jaxrl.train(Fixed(), Steps(), steps=8, out=tmp_path)
    other = type("Steps", (Steps,), {"info": lambda *step: {"new": 0.0}})()
    with pytest.raises(ConfigError, match="must have the keys that it was trained with"):
        jaxrl.resume(tmp_path, steps=16, agent=Fixed(), env=other)


def test_names_that_an_env_already_had_keep_their_meaning():
    class Older(type(counter_through("own"))):
        info: str = jaxrl.field(default="about", static=True)
        num_agents: int = 3

    assert means(collect(Older(), 3)[1])["episode_return"] == 3
    envs.check(Older())


def test_a_simulators_keys_are_kept_on_request():
    env = envs.make("CartPole-v1", info=("discount",), length=0.7)
    rollout, _ = collect(env, 30)
    np.testing.assert_array_equal(rollout.info["discount"], ~rollout.terminated)
    assert objects.build(describe(env)) == env
    assert collect(envs.make("CartPole-v1"), 1)[0].info == ()
    with pytest.raises(ConfigError, match="Did you mean 'discount'"):
        envs.make("CartPole-v1", info=("discont",))


def test_braxs_metrics_are_kept_on_request():
    env = envs.from_brax(counter_through("brax").unwrapped, max_episode_steps=3, info="late")
    assert means(collect(env, 3)[1])["total_late"] == 3


def test_gymnaxs_wrappers_keep_final_observations():
    inner, params = gymnax.make("Catch-bsuite")
    wrapped = wrappers.LogWrapper(wrappers.FlattenObservationWrapper(inner))
    env = envs.from_gymnax(wrapped, params, info=("returned_episode_returns",))
    ours, plain = collect(env, 9)[0], collect(envs.from_gymnax(inner, params), 9)[0]
    assert ours.obs.shape == (9, 1, 50)
    np.testing.assert_array_equal(ours.next_obs, plain.next_obs.reshape(9, 1, 50))
    np.testing.assert_array_equal(ours.terminated, plain.terminated)
    assert ours.info["returned_episode_returns"][-1] == ours.reward[-1] != 0


def test_an_env_that_only_looks_like_gymnaxs():
    class Params(jaxrl.Struct):
        max_timesteps: int = 3
        cliff: float = 9.0

    class Box:
        low, high, shape, dtype = 0, 9, (1,), jnp.float32

    class Discrete:
        n = 2

    class LookAlike:
        default_params = Params()

        def reset_env(self, key, params):
            return jnp.zeros(1), 0

        reset = reset_env

        def step_env(self, key, time, action, params):
            return jnp.ones(1) + time, time + 1, 1, self.is_terminal(time + 1, params), {}

        def is_terminal(self, time, params):
            return (time >= params.max_timesteps) | (time >= params.cliff)

        def observation_space(self, params):
            return Box()

        def action_space(self, params):
            return Discrete()

    class Doubled:  # as wrappers of the older interface are written
        def __init__(self, env):
            self._env = env

        def __getattr__(self, name):
            return getattr(self._env, name)

        def step(self, key, state, action, params):
            obs, state, reward, done, info = self._env.step(key, state, action, params)
            return obs, state, 2 * reward, done, info

    class Resetting(Doubled):
        def step(self, key, state, action, params):
            return self._env.reset(key, params)

    env = envs.from_gymnax(Doubled(LookAlike()))
    rollout = collect(env, 3)[0]
    assert (rollout.truncated[-1], rollout.terminated[-1], rollout.reward[-1]) == (True, False, 2)
    assert collect(env.replace(cliff=3.0), 3)[0].terminated[-1]
    with pytest.raises(ConfigError, match="resets its env within a step"):
        envs.check(envs.from_gymnax(Resetting(LookAlike())))


@pytest.mark.full
def test_replicas_report_it_together():
    run = jaxrl.train(small("dqn"), Steps(), steps=256, devices=2, num_logs=1, num_evals=1)
    assert run.metrics["total_cost"][0] == 150


def test_a_function_that_needs_a_key_is_not_evaluated_as_greedy():
    with pytest.raises(jaxrl.ConfigError, match="Pass greedy=False"):
        jaxrl.evaluate(lambda obs, key: 0, jaxrl.envs.probes.Constant())
    wrapper = functools.wraps(lambda obs, key: 0)(lambda obs: 0)
    assert jaxrl.evaluate(wrapper, jaxrl.envs.probes.Constant(max_episode_steps=3)).min() == 3
