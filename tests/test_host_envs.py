"""Training in envs that step in Python."""

import functools
import importlib.util

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from helpers import Fixed, identical, stop_at

import jaxrl
from jaxrl import ConfigError, envs
from jaxrl.agents import DQN, GRPO, PPO, SAC, RecurrentPPO
from jaxrl.sources import Collector, Replay
from jaxrl.sources._python_env import serving

full = pytest.mark.full
with_envpool = pytest.mark.skipif(not importlib.util.find_spec("envpool"), reason="needs the extra")


class Count(gymnasium.Env):
    """Observes its steps. An episode of 2 terminates, and a longer one is truncated."""

    observation_space = gymnasium.spaces.Dict({"time": gymnasium.spaces.Box(0, 9, (1,), float)})
    action_space = gymnasium.spaces.Discrete(2)
    alive = 0

    def __init__(self, length):
        self.length, self.metadata = length, {}
        Count.alive += 1

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"time": np.zeros(1)}, {}

    def step(self, action):
        self.time += 1
        over = self.time == self.length
        return (
            {"time": np.full(1, float(self.time))},
            1.0,
            over and self.time == 2,
            over and self.time > 2,
            {},
        )

    def close(self):
        Count.alive -= 1


def counting(count, kind=SyncVectorEnv, **options):
    return kind([functools.partial(Count, 2 + i % 3) for i in range(count)], **options)


def wrapped(count):  # which cannot be asked to reset only some
    return VectorWrapper(counting(count))


class Remembers(Fixed):
    def init_memory(self, state, batch_size):
        return jnp.zeros(batch_size)

    def act(self, state, memory, obs, key):
        return super().act(state, memory, obs, key)[0], memory + 1, memory


@pytest.mark.parametrize(
    "make",
    [
        *(functools.partial(counting, autoreset_mode=mode) for mode in AutoresetMode),
        functools.partial(counting, copy=False),
        wrapped,
        *(
            pytest.param(
                functools.partial(counting, kind=AsyncVectorEnv, shared_memory=shared), marks=full
            )
            for shared in (True, False)
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:os.fork")
def test_every_way_of_resetting_gives_the_same_transitions(make):
    env, agent, key = envs.from_gymnasium(make), Remembers(), jax.random.key(0)
    collector = Collector.start(env, key, 3, agent.init_memory((), 3))
    step = jax.jit(lambda collector: collector.collect(env, agent, jnp.int32(0), key, 12))
    with serving(env):
        collector, first, metrics = jax.device_get(step(collector))
        _, second, _ = jax.device_get(step(collector))
    lengths = np.array([2, 3, 4])
    time = np.arange(12)[:, None] % lengths
    assert identical((first.obs, first.next_obs), (time[..., None], time[..., None] + 1))
    assert identical(first.terminated, (time == lengths - 1) & (lengths == 2))
    assert identical(first.truncated, (time == lengths - 1) & (lengths > 2))
    assert (first.reward == 1).all()
    assert identical(metrics["episode_return"], metrics["episode_length"])
    drops = make is wrapped or make.keywords.get("shared_memory") is False
    assert collector.gap_after.any() == drops
    for rollout in first, second:
        assert identical(rollout.extras, rollout.obs["time"][..., 0])
        assert identical(rollout.memory, rollout.extras[0])


class Replaying(Fixed):
    def source(self):
        return Replay(num_envs=3, buffer_size=300, batch_size=64, warmup_steps=0, n_step=3, gamma=1)

    def update(self, state, batch, key, clock):
        spanned = batch.next_obs["time"][:, 0] - batch.obs["time"][:, 0]
        return state, {"broken": (spanned != batch.reward).sum(), "longest": batch.reward.max()}


@pytest.mark.parametrize("lent", [False, pytest.param(True, marks=full)])
def test_no_n_step_sample_spans_a_dropped_step_an_evaluation_or_a_resume(lent, tmp_path):
    env = envs.from_gymnasium(wrapped(3) if lent else wrapped)
    alive = Count.alive
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.train(
            Replaying(), env, steps=300, out=tmp_path, callback=stop_at(15), eval_episodes=6
        )
    with pytest.warns(UserWarning, match="begins new episodes"):
        run = jaxrl.resume(tmp_path, agent=Replaying(), env=env)
    assert run.finished
    assert (run.metrics["broken"].max(), run.metrics["longest"].max()) == (0, 3)
    assert set(run.returns.tolist()) == {3}
    assert Count.alive == alive


def test_an_error_in_the_env_comes_through_as_it_was():
    class Failing(Count):
        def step(self, action):
            raise KeyError("the simulator's own")

    env = envs.from_gymnasium(lambda count: SyncVectorEnv([lambda: Failing(2)] * count))
    alive = Count.alive
    for _ in range(2):
        with pytest.raises(KeyError, match="simulator's own"):
            jaxrl.train(Fixed(), env, steps=8)
    assert Count.alive == alive


@full
@pytest.mark.parametrize(
    "make",
    [
        lambda: envs.make("gymnasium/CartPole-v1"),
        lambda: envs.from_gymnasium(gymnasium.make_vec("CartPole-v1", 16)),
        pytest.param(lambda: envs.make("envpool/CartPole-v1"), marks=with_envpool),
    ],
)
@pytest.mark.filterwarnings("error")
def test_ppo_learns_cartpole_and_a_seed_repeats(make):
    env = make()
    first, second = (jaxrl.train(PPO(), env, steps=30_000, num_evals=2) for _ in range(2))
    assert first.returns[-1] > 400
    assert identical((first.state.agent, first.returns), (second.state.agent, second.returns))
    assert (env.name.partition("/")[2], env.max_episode_steps) == ("CartPole-v1", 500)


@full
@pytest.mark.parametrize(
    ("agent", "name"),
    [
        (SAC(num_envs=2), "gymnasium/Pendulum-v1"),
        (DQN(), "gymnasium/FrozenLake-v1"),
        (RecurrentPPO(), "gymnasium/Blackjack-v1"),
        pytest.param(
            DQN(buffer_size=2000, updates_per_step=0.02), "envpool/Breakout-v5", marks=with_envpool
        ),
    ],
)
def test_other_agents_and_spaces_train_and_resume_by_name(agent, name, tmp_path):
    env = envs.make(name, max_episode_steps=20)
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.train(agent, env, steps=2048, eval_episodes=2, out=tmp_path, callback=stop_at(1024))
    with pytest.warns(UserWarning, match="begins new episodes"):
        run = jaxrl.resume(tmp_path)
    assert run.finished
    assert np.isfinite([*run.returns, *(values[-1] for values in run.metrics.values())]).all()


@with_envpool
def test_envpool_leaves_matplotlibs_backend_alone(python):
    code = "import os, jaxrl; os.environ.pop('MPLBACKEND', 0)"
    code += "; jaxrl.envs.make('envpool/CartPole-v1')"
    assert python("-c", f"{code}; print(os.environ.get('MPLBACKEND'))").stdout == "None\n"


@with_envpool
def test_envpool_keeps_final_observations_and_turns_pictures():
    env = envs.make("envpool/CartPole-v1", max_episode_steps=12)
    data = jaxrl.data.collect("random", env, steps=600)
    assert (np.abs(data.next_obs[data.terminated, 2]) > 0.2).all()
    assert (data.reward == 1).all()
    simulators = env.open(8, 0)
    steps = [simulators.step(np.arange(8) % 2) for _ in range(30)]
    ended = np.array([step.terminated | step.truncated for step in steps])
    assert np.abs(np.array([step.obs for step in steps])[ended]).max() <= 0.05
    assert all(step.real.all() and step.reward.all() for step in steps)
    assert envs.make("envpool/Pong-v5").observation_space.shape == (84, 84, 4)


def test_what_it_cannot_do_is_refused(no_compiling):
    env, jaxed = envs.make("gymnasium/CartPole-v1"), envs.make("CartPole-v1")
    pure, key = jaxrl.make_train(env, eval_env=jaxed, steps=10**4), jax.random.key(0)
    calls = {
        "cannot be vmapped": lambda: jaxrl.sweep(PPO(), env, steps=10**4, seeds=2),
        "split over devices": lambda: jaxrl.train(PPO(), env, steps=10**4, devices=2),
        "not pure": lambda: pure(PPO(), key),
        "as groups need": lambda: jaxrl.train(GRPO(), env, steps=10**5),
        "runs 3 envs.*num_envs=16": lambda: jaxrl.train(
            PPO(), envs.from_gymnasium(counting(3)), steps=10**4
        ),
        "takes a vector env": lambda: envs.from_gymnasium(gymnasium.make("CartPole-v1")),
        "Asked for 1 envs": lambda: envs.from_gymnasium(lambda count: counting(3)),
    }
    for message, call in calls.items():
        with no_compiling(), pytest.raises(ConfigError, match=message):
            call()
