"""Envs as their users write them for gymnax and Brax: limits, overrides, and state that lasts."""

import brax.envs
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import CartPole, environment, spaces
from gymnax.wrappers.purerl import GymnaxWrapper, LogWrapper
from helpers import Fixed, collect, same_result, small, stop_at

import jaxrl
from jaxrl import ConfigError, envs

KEY = jax.random.key(0)


@struct.dataclass
class Params(environment.EnvParams):
    max_steps_in_episode: int = 100
    horizon: int = 3


@struct.dataclass
class State(environment.EnvState):
    place: float = 0.0
    steps_left: int = 3
    seconds_elapsed: float = 0.0
    count: int = 0  # of what the actions have earned
    odd: int = 0


def ending_when(over, info=lambda state: {}, **methods):
    class Walk(environment.Environment):
        def reset_env(self, key, params):
            return jnp.zeros(1), State(time=0)

        def step_env(self, key, state, action, params):
            state = State(
                time=state.time + 1,
                place=state.place + 1,
                steps_left=state.steps_left - 1,
                seconds_elapsed=state.seconds_elapsed + 0.5,
                count=state.count + 1 - action,
                odd=state.odd + 1,
            )
            return jnp.ones(1) * state.place, state, 1.0, over(state, params), info(state)

        def observation_space(self, params):
            return spaces.Box(-9, 9, (1,))

        def action_space(self, params):
            return spaces.Discrete(2)

    return envs.from_gymnax(type("Walk", (Walk,), methods)(), Params())


def first_ending(env):
    """Its step, and whether it is a termination."""
    rollout = collect(env, 4)[0]
    step = int(rollout.done[:, 0].argmax())
    assert rollout.done[step, 0]
    return step + 1, bool(rollout.terminated[step, 0])


def by_horizon(state, params):
    return state.odd >= params.horizon


PRICES = jnp.array([5.0, 5.0, 5.0, 0.0, 5.0])
LIMITS = {
    "a parameter": lambda: ending_when(lambda s, p: s.time >= p.horizon),
    "a constant": lambda: ending_when(lambda s, p: s.time == 3),
    "a countdown": lambda: ending_when(lambda s, p: s.steps_left <= 0),
    "seconds": lambda: ending_when(lambda s, p: s.seconds_elapsed > 1.2),
    "a select": lambda: ending_when(lambda s, p: jnp.where(s.time < 3, s.place > 8, True)),
    "a cond": lambda: ending_when(lambda s, p: jax.lax.cond(s.time > 2, lambda: 1, lambda: 0) > 0),
    "a flag": lambda: ending_when(by_horizon, lambda s: {"truncated": s.odd >= 3}),
    "is_terminal": lambda: ending_when(by_horizon, is_terminal=lambda _, *x: by_horizon(*x)),
    "is_terminated": lambda: ending_when(by_horizon, is_terminated=lambda _, *x: by_horizon(*x)),
    "a denial": lambda: ending_when(by_horizon, is_terminated=lambda *_: False),
}
ENDINGS = {
    "a place": lambda: ending_when(lambda s, p: s.place >= 3),
    "at the limit too": lambda: ending_when(lambda s, p: (s.place >= 3) | (s.time >= 3)),
    "a count of deeds": lambda: ending_when(lambda s, p: s.count >= 3),
    "data at that time": lambda: ending_when(lambda s, p: PRICES[s.time] < s.place - 2),
    "a stated one": lambda: ending_when(
        lambda s, p: s.time >= 3, is_terminated=lambda _, s, p: s.time >= 3
    ),
}


@pytest.mark.parametrize("name", [*LIMITS, *ENDINGS])
def test_a_time_limit_truncates_however_it_is_spelled_and_a_real_ending_terminates(name):
    assert first_ending((LIMITS | ENDINGS)[name]()) == (3, name in ENDINGS)


def test_one_step_is_a_whole_task():
    assert first_ending(ending_when(lambda s, p: s.time >= 1)) == (1, True)


@pytest.mark.parametrize(("field", "terminates"), [("x_dot", True), ("time", False)])
def test_a_subclass_adds_an_ending_or_a_limit(field, terminates):
    class Stricter(CartPole):
        def step_env(self, key, state, action, params):
            obs, state, reward, done, info = super().step_env(key, state, action, params)
            more = state.x_dot < -0.5 if field == "x_dot" else state.time >= 3
            return obs, state, reward, done | more, info

    assert first_ending(envs.from_gymnax(Stricter())) == (3, terminates)


class Slider(brax.envs.Env):
    observation_size, action_size, backend = 1, 1, "none"

    def __init__(self, ending):
        self.ending = ending

    def reset(self, rng):
        zero = jnp.float32(0)
        info = {"steps": jnp.int32(0), "time_out": zero}
        return brax.envs.State(None, jnp.zeros(1), zero, zero, info=info)

    def step(self, state, action):
        steps, far = state.info["steps"] + 1, jnp.float32(state.obs[0] >= 2)
        done = jnp.float32(steps >= 3) if self.ending == "steps" else far
        info = {"steps": jnp.where(done, 0, steps), "time_out": done * (self.ending == "flag")}
        return state.replace(obs=state.obs + 1, done=done, info=info)


@pytest.mark.parametrize("ending", ["flag", "steps", "fall"])
def test_braxs_time_limits_truncate(ending):
    assert first_ending(envs.from_brax(Slider(ending))) == (3, ending == "fall")


@pytest.mark.full
def test_the_inverted_pendulum_terminates_though_it_calls_a_fall_a_time_out():
    pendulum = brax.envs.Wrapper(envs.make("brax/inverted_pendulum").unwrapped)
    rollout = collect(envs.from_brax(pendulum), 30, agent=Fixed(action=1))[0]
    assert rollout.terminated.any()
    assert not rollout.truncated.any()


class Doubled(CartPole):
    def step(self, key, state, action, params=None):
        obs, state, reward, *rest = super().step(key, state, action, params)
        return obs, state, 2 * reward, *rest


class Rewritten(CartPole):
    def step(self, key, state, action, params=None):
        obs, after, reward, done, info = self.step_env(key, state, action, params)
        over = done | self.is_truncated(after, params)
        fresh = self.reset_env(key, params)
        obs, state = jax.tree.map(lambda *x: jnp.where(over, *x), fresh, (obs, after))
        return obs, state, 2 * reward, done, self.is_truncated(after, params), info


class Keeps:
    def __init__(self, env):
        self.base = env

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "base"), name)

    def step(self, *arguments):
        obs, state, reward, *rest = self.base.step(*arguments)
        return obs, state, 2 * reward, *rest


@pytest.mark.parametrize("make", [Doubled, Rewritten, lambda: Keeps(CartPole())])
@pytest.mark.parametrize("limit", [3, 500])
def test_an_overridden_step_acts_and_keeps_final_observations(make, limit):
    ours, plain = (
        collect(envs.from_gymnax(env).replace(max_episode_steps=limit), 12)[0]
        for env in (make(), CartPole())
    )
    np.testing.assert_array_equal(ours.reward, 2 * plain.reward)
    np.testing.assert_allclose(ours.next_obs, plain.next_obs, rtol=1e-5)
    np.testing.assert_array_equal(ours.terminated, plain.terminated)
    np.testing.assert_array_equal(ours.truncated, plain.truncated)
    assert plain.done.any()


def test_an_overridden_reset_starts_every_episode():
    class Aside(CartPole):
        def reset(self, key, params=None):
            obs, state = super().reset(key, params)
            return obs.at[0].set(1.0), state.replace(x=state.x * 0 + 1)

    rollout = collect(envs.from_gymnax(Aside()).replace(max_episode_steps=2), 4)[0]
    assert rollout.obs[::2, 0, 0].tolist() == [1, 1]


class Levels(GymnaxWrapper):
    """Pays its level, which rises after each episode. It also holds a draw for the episode."""

    def __init__(self, env, shows=False):
        self._env, self.shows = env, shows

    def reset(self, key, params=None):
        obs, state = self._env.reset(key, params)
        return obs, (state, jnp.float32(0), jax.random.uniform(key))

    def step(self, key, state, action, params=None):
        inner, level, drawn = state
        obs, inner, _, ended, cut, info = self._env.step(key, inner, action, params)
        state = inner, level + (ended | cut), drawn
        return obs + self.shows * level, state, level, ended, cut, info | {"drawn": drawn}


def short(wrap, **options):
    env, params = gymnax.make("CartPole-v1")
    return envs.from_gymnax(wrap(env), params.replace(max_steps_in_episode=2), **options)


def test_a_gymnax_wrapper_keeps_its_state_from_one_episode_to_the_next():
    env = envs.frame_stack(short(lambda env: LogWrapper(Levels(env)), info="drawn"), 2)
    rollout = collect(env, 6)[0]
    assert rollout.reward[:, 0].tolist() == [0, 0, 1, 1, 2, 2]
    assert len(set(rollout.info["drawn"][:, 0].tolist())) == 3
    assert rollout.truncated[:, 0].tolist() == [0, 1] * 3


def test_what_cannot_be_run_as_it_is_written_is_refused():
    class Unpaid(CartPole):
        def step_env(self, *arguments):
            obs, state, _, done, info = super().step_env(*arguments)
            return obs, state, None, done, info

    patched = CartPole()
    patched.step = patched.step
    calls = {
        "Levels keeps state": lambda: jaxrl.train(
            Fixed(), short(lambda env: Levels(env, shows=True)), steps=8
        ),
        "groups start all episodes afresh": lambda: jaxrl.train(
            small("grpo"), short(Levels), steps=64
        ),
        "reward of None": lambda: envs.check(envs.from_gymnax(Unpaid())),
        "must be a dataclass": lambda: envs.from_gymnax(CartPole(), {"gravity": 1.0}),
        "step has been set on this CartPole": lambda: envs.from_gymnax(patched),
    }
    for message, call in calls.items():
        with pytest.raises(ConfigError, match=message):
            call()


class Harder(jaxrl.Env):
    """Pays its level, which is the count of the episodes that have ended in training."""

    level: float = 0.0
    max_episode_steps = 2
    observation_space, action_space = jaxrl.Box(shape=(1,)), jaxrl.Discrete(2)

    def reset(self, key):
        return jnp.zeros(1), jnp.zeros(1)

    def step(self, key, state, action):
        return state, state, self.level, False, False

    def init_carry(self, key):
        return jnp.float32(0)

    def with_carry(self, carry):
        return self.replace(level=carry)

    def update_carry(self, carry, rollout, returns):
        return carry + rollout.done.sum(), {"earned": returns.sum()}


@pytest.mark.parametrize(
    ("agent", "envs_each"), [(Fixed(), 2), pytest.param(small("grpo"), 8, marks=pytest.mark.full)]
)
def test_a_carry_lasts_through_wrappers_and_a_resume_but_not_into_evaluation(
    agent, envs_each, tmp_path
):
    env, options = envs.frame_stack(Harder(), 2), {"steps": 6 * envs_each, "num_evals": 3}
    run = jaxrl.train(agent, env, **options)
    assert run.metrics["episode_return"].tolist() == [0, 2 * envs_each, 4 * envs_each]
    assert run.metrics["earned"].tolist() == [0, 2 * envs_each**2, 4 * envs_each**2]
    assert not run.returns.any()
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.train(agent, env, **options, out=tmp_path, callback=stop_at(1))
    assert same_result(jaxrl.resume(tmp_path, agent=agent, env=env), run)


@pytest.mark.parametrize("backend", ["generalized", pytest.param("mjx", marks=pytest.mark.full)])
@pytest.mark.filterwarnings("ignore:Brax System")
def test_motor_scale_also_scales_a_saturated_motor(backend):
    from brax.envs.base import PipelineEnv
    from brax.io import mjcf

    model = """<mujoco><option timestep="0.01" gravity="0 0 0"/><worldbody><body>
        <joint name="rail" type="slide" axis="1 0 0"/>
        <geom size="0.1" mass="1" contype="0" conaffinity="0"/></body></worldbody><actuator>
        <motor joint="rail" ctrlrange="-1 1" forcerange="-0.5 0.5"/>
        <motor joint="rail" ctrlrange="-1 1"/></actuator></mujoco>"""

    class Puck(PipelineEnv):
        def reset(self, rng):
            physics = self.pipeline_init(jnp.zeros(1), jnp.zeros(1))
            return brax.envs.State(physics, physics.qd, jnp.float32(0), jnp.float32(0))

        def step(self, state, action):
            physics = self.pipeline_step(state.pipeline_state, action)
            return state.replace(pipeline_state=physics, reward=physics.qd[0] / self.dt)

    env = envs.from_brax(Puck(mjcf.loads(model), backend=backend), max_episode_steps=1)
    forces = [
        jaxrl.evaluate(lambda obs: jnp.ones(2), env.replace(motor_scale=x), episodes=1)[0]
        for x in (0.0, 0.5, 2.0)
    ]
    np.testing.assert_allclose(forces, [0, 0.75, 3], atol=1e-4)
