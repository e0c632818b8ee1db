"""Rewards and returns are the env's own: in evaluation, in groups and in hindsight."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, batches_of, collect, small

import jaxrl
from jaxrl import ConfigError, agents, envs, sources
from jaxrl.envs._tasks.bit_flip import BitFlip
from jaxrl.parts import losses


class Pays(jaxrl.Env):
    """Pays its action, and ends by itself after `length` steps."""

    length: float = np.inf
    observation_space, action_space = jaxrl.Box(shape=(1,)), jaxrl.Box(-1, 1, (1,))

    def reset(self, key):
        return jnp.zeros(1), jnp.int32(0)

    def step(self, key, time, action):
        return jnp.zeros(1), time + 1, action[0], time + 1 >= self.length, False


class Long(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(1)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, length):
        self.length, self.metadata = length, {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, action[0], self.time == self.length, False, {}


def long(length):
    return envs.from_gymnasium(gymnasium.vector.SyncVectorEnv([lambda: Long(length)]))


@pytest.mark.parametrize("make", [lambda n: Pays(length=n), long])
def test_an_episode_with_no_limit_is_played_whole_with_clipped_actions(make):
    played = jaxrl.evaluate(lambda obs: np.full(1, 5.0), make(10_500), episodes=1, info=True)
    assert (played["length"][0], played["return"][0]) == (10_500, 10_500)


def test_collect_cuts_only_the_last_episode_of_an_env_with_no_limit():
    data = jaxrl.data.collect("random", Pays(length=12_000), steps=25_000)
    assert np.flatnonzero(data.terminated).tolist() == [11_999, 23_999]
    assert not data.truncated[:-1].any()
    assert len(jaxrl.data.collect("random", Pays(), steps=300)) == 300


def test_an_episode_that_never_ends_has_no_return(tmp_path):
    with pytest.raises(ConfigError, match=r"100,000 steps.*max_episode_steps"):
        jaxrl.evaluate(lambda obs: jnp.ones(1), Pays(), episodes=1)
    with pytest.raises(ConfigError, match="max_episode_steps"):
        jaxrl.train(Fixed(), Pays(), steps=8, num_evals=2, eval_episodes=1, out=tmp_path)
    assert jaxrl.load(tmp_path, agent=Fixed(), env=Pays()).state.steps == 4
    scored = jaxrl.train(Fixed(action=1), Pays(), eval_env=Pays(max_episode_steps=3), steps=8)
    assert scored.returns[-1] == 3


def test_an_action_outside_a_discrete_space_is_refused():
    for env in envs.make("CartPole-v1"), envs.make("gymnasium/CartPole-v1"):
        with pytest.raises(ConfigError, match=r"outside the env's Discrete\(n=2\)"):
            jaxrl.evaluate(lambda obs: 2, env, episodes=1)


def test_long_returns_do_not_drift():
    env, agent = Pays(max_episode_steps=50_000), Fixed(action=0.1, rollout_length=500)
    run = jaxrl.train(agent, env, steps=100_000, num_evals=1, num_logs=1, eval_episodes=1)
    np.testing.assert_allclose([run.returns, run.metrics["episode_return"]], 5000, rtol=1e-6)


class Lossy(Pays):
    max_episode_steps = 2

    def info(self, state, action, next_state):
        return {"loss": jnp.float32(jnp.nan)}


class Totals(Fixed):
    def update(self, state, batch, key, clock):
        return state, {"total_loss": jnp.float32(jnp.nan)}


def test_an_info_is_no_loss_and_overwrites_no_metric():
    assert jaxrl.train(Fixed(), Lossy(), steps=8).finished
    with pytest.raises(jaxrl.NonFiniteError, match="total_loss"):
        jaxrl.train(Totals(), Pays(max_episode_steps=2), steps=8)
    with pytest.raises(ConfigError, match="Two metrics are named 'total_loss'"):
        jaxrl.train(Totals(), Lossy(), steps=8)


def test_a_repeated_action_stops_where_its_mask_forbids_it():
    class Cards(jaxrl.Env):  # Each can be played twice.
        max_episode_steps = 5
        observation_space = {"action_mask": jaxrl.Box(0, 1, (4,), bool)}  # noqa: RUF012
        action_space = jaxrl.Discrete(4, start=1)

        def reset(self, key):
            return {"action_mask": jnp.ones(4, bool)}, jnp.full(4, 2)

        def step(self, key, held, action):
            left, reward = held.at[action - 1].add(-1), jnp.where(held[action - 1] > 0, 1, -99)
            return {"action_mask": left > 0}, left, reward, False, False

    data = jaxrl.data.collect("random", envs.action_repeat(Cards(), 3), steps=6)
    assert data.reward.tolist() == [2, 2, 1] * 2


@pytest.mark.parametrize("baseline", losses.BASELINES)
def test_rounding_is_no_advantage_but_small_units_are(baseline):
    fees = np.float32([10.1, 20.2, 30.3, 40.7, 50.9])
    sums = jnp.array([[np.roll(fees, start).cumsum()[-1] for start in range(5)]])
    assert np.ptp(sums) > 0
    assert not losses.group_advantage(sums, baseline).any()
    assert not losses.group_advantage(sums - sums[0, 0], baseline, magnitude=sums).any()
    for real in [0, 1e-5], [1000, 1000.01]:
        assert losses.group_advantage(jnp.array([real]), baseline)[0, 1] > 0


def changed(pay):
    class Changed(envs.Wrapper):
        def step(self, key, state, action):
            obs, after, reward, terminated, truncated = self.env.step(key, state, action)
            return obs, after, pay(reward, action, obs, terminated), terminated, truncated

    return Changed(env=BitFlip(bits=4))


def distance(obs):
    return (obs["achieved_goal"] != obs["desired_goal"]).sum(axis=-1)


PAYS = {
    "a cost": lambda reward, action, obs, done: reward - 0.25 * action,
    "a scale": lambda reward, action, obs, done: 0.1 * reward - 0.25 * action,
    "a bonus": lambda reward, action, obs, done: jnp.tanh(reward) + 5.0 * done,
    "shaping": lambda reward, action, obs, done: reward - 0.5 * distance(obs),
}


class Subclass(BitFlip):
    def step(self, key, state, action):
        obs, after, reward, *ends = super().step(key, state, action)
        return obs, after, 3 * reward + state["achieved_goal"].sum(), *ends


@pytest.mark.parametrize("name", [*PAYS, "a subclass"])
def test_hindsight_pays_what_the_env_would(name):
    env = changed(PAYS[name]) if name in PAYS else Subclass(bits=4)
    sizes = {"num_envs": 8, "buffer_size": 64, "batch_size": 32, "warmup_steps": 32}
    for batch in batches_of(sources.Replay(**sizes, hindsight=True), env, 48):
        reached = distance(batch.next_obs) == 0
        if name in PAYS:
            wanted = PAYS[name](reached - 1.0, batch.action, batch.next_obs, reached)
        else:
            wanted = 3 * (reached - 1.0) + batch.obs["achieved_goal"].sum(axis=1)
        np.testing.assert_allclose(batch.reward, wanted, atol=1e-5)
        assert 0 < reached.mean() < 1


def test_hindsight_refuses_a_reward_that_it_cannot_work_out():
    class Weighted(BitFlip):
        def step(self, key, state, action):
            obs, after, reward, *ends = super().step(key, state, action)
            return obs, after, reward * (1 + state["achieved_goal"].sum()), *ends

    with pytest.raises(ConfigError, match="only through goal_reward"):
        jaxrl.train(small("dqn", hindsight=True), Weighted(bits=4), steps=64)


def test_the_chi_square_conjugate_by_hand():
    """With a weight of 1/2 the loss is (g(u) - u) / 2."""
    errors, conjugates = np.array([-6, -2, -1, 0, 2.0]), [-1, -1, -0.75, 0, 3]
    found = jax.vmap(lambda u: losses.dual_value_loss(u, 0.5))(errors)
    np.testing.assert_allclose(2 * found + errors, conjugates, atol=1e-6)


def first_step(optimizer, slope=1e-7):
    return -optimizer.update(jnp.float32([slope]), optimizer.init(jnp.zeros(1)))[0][0]


def test_adams_epsilon_is_its_sources():
    for name in agents.names():
        agent = agents.preset(name).agent
        if agent.optimizer == "adam":
            epsilon = 1e-5 if isinstance(agent, agents.PPO) else 1e-8
            wanted = 1e-7 / (1e-7 + epsilon)
            assert first_step(agent.make_optimizer(1.0)) == pytest.approx(wanted, rel=1e-3), name


def test_a_guides_action_is_clipped():
    env = envs.jump_start(Pays(max_episode_steps=10), lambda obs: jnp.full(1, 5.0), stages=2)
    metrics = collect(env, 5)[1]
    assert metrics["episode_return"].total == 5
