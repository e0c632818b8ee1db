"""Training in envs that step in Python."""

import functools
import importlib
import importlib.util
from contextlib import closing

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics, vector
from helpers import Fixed, assert_close, identical, small, stop_at

import jaxrl
from jaxrl import ConfigError, envs
from jaxrl._utils import resources
from jaxrl.agents import DQN, GRPO, PPO, SAC, RecurrentPPO
from jaxrl.sources import Collector, Replay
from jaxrl.sources._collecting.python_env import serving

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
    simulators = env.open(8, [0])
    steps = [simulators.step(np.arange(8) % 2) for _ in range(30)]
    ended = np.array([step.terminated | step.truncated for step in steps])
    assert np.abs(np.array([step.obs for step in steps])[ended]).max() <= 0.05
    assert all(step.real.all() and step.reward.all() for step in steps)
    assert envs.make("envpool/Pong-v5").observation_space.shape == (84, 84, 4)


def test_what_it_cannot_do_is_refused(no_compiling):
    env, jaxed = envs.make("gymnasium/CartPole-v1"), envs.make("CartPole-v1")
    pure, key = jaxrl.make_train(env, eval_env=jaxed, steps=10**4), jax.random.key(0)
    lent = envs.from_gymnasium(counting(16))
    calls = {
        "cannot serve a sweep": lambda: jaxrl.sweep(PPO(), lent, steps=10**4, seeds=2),
        "or several devices": lambda: jaxrl.train(PPO(), lent, steps=10**4, devices=2),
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


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("gymnasium/CartPole-v1", 2),
        pytest.param("gymnasium/InvertedPendulum-v5", 1, marks=full),  # in other processes
        pytest.param("envpool/CartPole-v1", 1, marks=[full, with_envpool]),
    ],
)
def test_each_member_of_a_sweep_is_its_solo_run(name, devices):
    agent, env, before = small("ppo"), envs.make(name), psutil.Process().children()
    options = {"steps": 256, "num_evals": 1, "eval_episodes": 8}
    grid = {"learning_rate": [1e-3, 1e-2]}
    sweep = jaxrl.sweep(agent, env, seeds=2, grid=grid, devices=devices, **options)
    member, solo = (
        sweep.run(1, 1),
        jaxrl.train(agent.replace(learning_rate=1e-2), env, seed=1, **options),
    )
    assert_close(*((x.state.agent, x.returns, x.metrics) for x in (member, solo)), 1e-2, 1e-3)
    assert "final_is_success" not in member.metrics
    assert psutil.Process().children() == before


def test_one_run_steps_costly_simulators_in_several_processes(monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 2)
    env = envs.make("gymnasium/InvertedPendulum-v5")
    before = psutil.Process().children()
    with closing(env.open(17, [3])) as alone, closing(env.open_for_training(17, [3])) as shared:
        assert len(psutil.Process().children()) == len(before) + 1
        for action in np.random.default_rng(0).uniform(-3, 3, (20, 17, 1)):
            np.testing.assert_equal(shared.step(action), alone.step(action))
    assert psutil.Process().children() == before


def test_a_patched_simulator_stays_in_this_process(monkeypatch):
    monkeypatch.setattr(resources, "cores", lambda: 2)
    env = envs.make("gymnasium/InvertedPendulum-v5")
    kind = importlib.import_module("gymnasium.envs.mujoco.inverted_pendulum_v5").InvertedPendulumEnv
    step = kind.step

    @functools.wraps(step)
    def generous(self, action):
        obs, _, *rest = step(self, action)
        return obs, 100.0, *rest

    monkeypatch.setattr(kind, "step", generous)
    with closing(env.open_for_training(16, [3])) as pool:
        assert pool.step(np.zeros((16, 1))).reward.tolist() == [100] * 16


def test_members_whose_envs_lose_steps_share_a_pool_and_resume(tmp_path):
    env, alive = envs.from_gymnasium(wrapped), Count.alive
    options = {"steps": 90, "seeds": 2, "devices": 1, "eval_episodes": 3, "out": tmp_path}
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.sweep(Replaying(), env, **options, callback=stop_at(15))
    with pytest.warns(UserWarning, match="begins new episodes"):
        sweep = jaxrl.resume(tmp_path, agent=Replaying(), env=env)
    assert (sweep.metrics["broken"].max(), sweep.metrics["longest"].max()) == (0, 3)
    assert (sweep.returns == 3).all()
    assert Count.alive == alive


@full
def test_a_run_is_split_over_devices():
    run = jaxrl.train(small("ppo"), envs.make("gymnasium/CartPole-v1"), steps=512, devices=2)
    assert run.state.steps == 512
    assert 8 < run.metrics["episode_length"][-1] < 60


class Telling(Count):
    def step(self, action):
        *results, info = super().step(action)
        info = {"time": self.time, "words": "text"}
        return *results, info | ({"is_success": self.length == 2} if any(results[2:]) else {})


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "wrapped", "listed"])
def test_success_and_episode_statistics_come_through(mode):
    def make(count):
        lengths = [2 + 2 * (i % 2) for i in range(count)]
        if mode == "wrapped":
            plain = SyncVectorEnv([functools.partial(Telling, n) for n in lengths])
            return vector.RecordEpisodeStatistics(plain)
        makers = [lambda n=n: RecordEpisodeStatistics(Telling(n)) for n in lengths]
        made = SyncVectorEnv(
            makers, autoreset_mode="NextStep" if mode == "NextStep" else "SameStep"
        )
        return vector.DictInfoToList(made) if mode == "listed" else made

    env = envs.from_gymnasium(make, info=("time",))
    found = jaxrl.evaluate(lambda obs: 0, env, episodes=2, info=True)
    wanted = {"return": [2, 4], "length": [2, 4], "final_time": [2, 4], "total_time": [3, 10]}
    wanted |= {"final_is_success": [1, 0], "final_episode_r": [2, 4], "final_episode_l": [2, 4]}
    assert {name: x.tolist() for name, x in found.items()} == wanted
    if mode == "NextStep":
        metrics = jaxrl.train(Fixed(), env, steps=16, num_logs=1, num_evals=1).metrics
        names = "final_is_success", "final_episode_r", "total_time"
        np.testing.assert_allclose([metrics[n][0] for n in names], [4 / 6, 16 / 6, 32 / 6], 1e-6)
        assert jaxrl.data.collect("random", env, steps=2).info["time"].tolist() == [1, 2]
        for key, message in ("tim", "no 'tim' at the end.*'time'"), ("words", "no single number"):
            with pytest.raises(ConfigError, match=message):
                jaxrl.evaluate(lambda obs: 0, envs.from_gymnasium(make, info=key))
