"""Replayed sequences, what is stored beside a step, hindsight, and RecurrentDQN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Keeper, Steps, batches_of, collect, matrix, small

import jaxrl
from jaxrl import ConfigError, agents, envs, sources

KEY = jax.random.key(0)
SIZES = {"num_envs": 2, "buffer_size": 64, "batch_size": 64, "warmup_steps": 4}


def assert_windows(batch, length=5):
    """Of `Steps`: valid steps follow one another, in one episode."""
    time = np.arange(len(batch.valid))[:, None]
    count = batch.valid.sum(axis=0)
    np.testing.assert_array_equal(batch.valid, time < count[None])
    wanted = batch.obs[:1, :, 0] + np.minimum(time, count[None] - 1)
    np.testing.assert_array_equal(batch.obs[..., 0], wanted)
    np.testing.assert_array_equal(batch.reward, (wanted + 1) * batch.valid)
    np.testing.assert_array_equal(batch.terminated, wanted + 1 == length)
    np.testing.assert_array_equal(batch.info["cost"], 10 * (wanted + 1))


@pytest.mark.parametrize("prioritized", [False, True])
def test_a_window_ends_with_its_episode_or_at_the_newest_step(prioritized):
    store = "extras", "info", "memory"
    source = sources.Replay(**SIZES, sequence_length=3, store=store, prioritized=prioritized)
    env, oldest = Steps(length=50, max_episode_steps=50), []
    for taken, batch in enumerate(batches_of(source, env, 90, remembers=True), 3):
        assert_windows(batch, 50)
        first = batch.obs[0, :, 0]
        oldest.append(first.min() - max(taken - 32, 0))  # as the ring wraps
        assert first.max() < taken
        np.testing.assert_array_equal(batch.valid.sum(axis=0), np.minimum(taken - first, 3))
        np.testing.assert_array_equal(batch.memory, first)
        np.testing.assert_array_equal(batch.extras["twice"], 2 * batch.obs)
    assert min(oldest) == min(oldest[-10:]) == 0


def test_memory_goes_on_through_a_random_warm_up():
    source = sources.Replay(**SIZES | {"warmup_steps": 14}, store=("memory",))
    (batch,) = batches_of(source, Steps(), 16, remembers=True)
    np.testing.assert_array_equal(batch.memory, batch.obs[:, 0])
    assert batch.info == batch.extras == ()


@pytest.mark.parametrize("kind", ["offline", "mixed"])
def test_windows_of_a_data_set(kind):
    data = jaxrl.data.collect("random", Steps(), steps=23)
    source = sources.Offline(batch_size=64, sequence_length=3)
    source = source if kind == "offline" else sources.Mixed(**SIZES, sequence_length=3)
    batch = batches_of(source, Steps(), 16, remembers=True, data=data)[-1]
    assert batch.valid.shape == (3, 64)
    assert_windows(batch)
    assert set(batch.valid.sum(axis=0)) == {1, 2, 3}


def test_sample_decides_what_a_batch_holds():
    class Bonus(sources.Replay):
        def sample(self, agent_state, buffer, env, data, key, clock):
            batch, slots = super().sample(agent_state, buffer, env, data, key, clock)
            return batch.replace(reward=batch.reward + 100), slots

    batch = batches_of(Bonus(**SIZES), Steps(), 8)[-1]
    np.testing.assert_array_equal(batch.reward, batch.obs[:, 0] + 101)


class Line(jaxrl.Env):
    """Moves on by 1 from a start of its own, towards a goal that it never reaches. Falls at 6."""

    max_episode_steps = 10
    observation_space = dict.fromkeys(("achieved_goal", "desired_goal"), jaxrl.Box(shape=(2,)))
    action_space = jaxrl.Discrete(1)

    def reset(self, key):
        place = jnp.array([jax.random.uniform(key), 0])
        return {"achieved_goal": place, "desired_goal": -jnp.ones(2)}, place

    def step(self, key, place, action):
        place += jnp.array([0, 1])
        return (
            {"achieved_goal": place, "desired_goal": -jnp.ones(2)},
            place,
            -1,
            place[1] == 6,
            False,
        )

    def goal_reward(self, achieved, desired):
        reached = (achieved == desired).all()
        return reached - 1.0, reached


@pytest.mark.parametrize("n_step", matrix([1, 3], [3]))
def test_hindsight_takes_goals_from_later_in_the_episode(n_step):
    sizes = {"num_envs": 2, "buffer_size": 2000, "batch_size": 2000, "warmup_steps": 2000}
    source = sources.Replay(**sizes, hindsight=True, n_step=n_step, gamma=0.5)
    batch = batches_of(source, Line(), 2018)[-1]
    place, goal = batch.obs["achieved_goal"], batch.obs["desired_goal"]
    is_new = goal[:, 0] >= 0
    assert is_new.mean() == pytest.approx(0.8, abs=0.03)
    np.testing.assert_array_equal(batch.next_obs["desired_goal"], goal)
    np.testing.assert_array_equal(goal[is_new, 0], place[is_new, 0])  # of the same episode
    assert set(goal[is_new, 1] - place[is_new, 1]) == {1, 2, 3, 4, 5, 6}
    span = batch.next_obs["achieved_goal"][:, 1] - place[:, 1]
    assert (span[is_new] == np.minimum(goal[:, 1] - place[:, 1], n_step)[is_new]).all()
    reached = (batch.next_obs["achieved_goal"] == goal).all(axis=1)
    fell = batch.next_obs["achieved_goal"][:, 1] == 6
    np.testing.assert_allclose(batch.reward, -(2 - 2 * 0.5 ** (span - reached)))
    np.testing.assert_allclose(batch.discount, np.where(reached | fell, 0, 0.5**span))


@pytest.mark.full
def test_hindsight_solves_what_is_too_sparse_without():
    agent, _ = agents.preset("dqn", "BitFlip")
    env = envs.make("BitFlip", bits=14)
    for hindsight in True, False:
        run = jaxrl.train(agent.replace(hindsight=hindsight), env, steps=60_000, num_evals=1)
        solved = jaxrl.evaluate(run.policy, env, episodes=200, info=True)["final_is_success"].mean()
        assert solved > 0.9 if hindsight else solved < 0.1


def test_recurrent_dqns_targets_and_burn_in():
    agent = small("recurrent_dqn", n_step=2, gamma=0.5, burn_in=2)
    state = agent.init(KEY, jaxrl.Spec.of(Steps()))
    rollout = collect(Steps(length=3), 4, num_envs=1)[0]
    valid = jnp.array([[True], [True], [True], [False]])
    batch = sources.Sequences(**vars(rollout), valid=valid, weight=jnp.ones(1))
    target = agent.n_step_targets(batch, jnp.full((4, 1), 8.0))
    np.testing.assert_allclose(target[:3, 0], [1 + 1 + 2, 2 + 1.5, 3])

    def slope(is_fresh):  # of a late value, by the first observation, which only memory carries
        def late(params):
            obs, memory = jnp.array([1.0, 0, 0, 0])[:, None, None], jnp.zeros((1, 8))
            return agent.after_burn_in(params, state, memory, obs, jnp.array([is_fresh]))[3].sum()

        return jnp.abs(jax.grad(late)(state.params)["params"]["torso"]["Dense_0"]["kernel"]).sum()

    assert slope(False) == 0 < slope(True)


def test_bad_input(no_compiling):
    collected = jaxrl.data.collect("random", Steps(), steps=10)
    with no_compiling():
        with pytest.raises(
            ConfigError, match="buffer_size=100 cannot hold sequence_length=16 of 8"
        ):
            agents.RecurrentDQN(buffer_size=100, warmup_steps=10)
        agent = Keeper(feed=sources.Offline(batch_size=4, sequence_length=11))
        with pytest.raises(ConfigError, match="sequence_length=11 is longer than the data"):
            jaxrl.train(agent, Steps(), data=collected, steps=1)
        with pytest.raises(ConfigError, match="needs an env with goals, but Steps lacks"):
            jaxrl.train(agents.DQN(hindsight=True), Steps(), steps=10_000)
        with pytest.raises(ConfigError, match="Did you mean 'extras'"):
            sources.Replay(**SIZES, store=("extra",))
        with pytest.raises(ConfigError, match="burn_in=16 leaves none"):
            agents.RecurrentDQN(burn_in=16)
