"""Pink noise, RND and MaxInfoRL."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, identical, small
from scipy import signal
from test_off_policy import BOX, DISCRETE, KEY, batch_for, normal, update

import jaxrl
from jaxrl import Box, Clock, ConfigError, Discrete, Spec, agents, envs
from jaxrl.agents import RND, SAC, TD3, MaxInfo
from jaxrl.envs import probes
from jaxrl.extensions import Novelty, _stack
from jaxrl.sources import Replay, Rollout
from jaxrl.sources._exploration import PinkNoise


class Bare:
    def explore(self, state, obs, noise):
        return noise


def test_pink_noise_has_unit_variance_and_a_spectrum_of_slope_minus_one():
    pink = PinkNoise(agent=Bare(), spec=BOX)

    def step(memory, key):
        return pink.act(None, memory, None, key)[1::-1]

    noise = np.array(
        jax.lax.scan(step, pink.init_memory(None, 1000), jax.random.split(KEY, 1000))[1]
    )
    np.testing.assert_allclose(noise[[0, 1, 30, -1]].std(axis=(1, 2)), 1, atol=0.05)
    assert abs(np.corrcoef(noise[..., 0].ravel(), noise[..., 1].ravel())[0, 1]) < 0.02
    frequency, power = signal.periodogram(noise, axis=0)
    bands = np.unique(np.geomspace(1, 400, 30).astype(int))
    slope = np.polyfit(np.log(frequency[bands]), np.log(power.mean(axis=(1, 2))[bands]), 1)[0]
    assert slope == pytest.approx(-1, abs=0.1)


@pytest.mark.parametrize("name", ["td3", pytest.param("sac", marks=pytest.mark.full)])
def test_pink_noise_is_correlated_within_an_episode_and_leaves_the_policy_plain(name):
    agent = small(name, noise="pink", learning_rate=0, num_envs=64, buffer_size=12_800)
    run = jaxrl.train(agent, probes.Constant(action_space=Box(-1, 1, (1,))), steps=12_800)
    stored = run.state.source.buffer.stored
    action, done = (
        np.reshape(stored.action, (200, 64))[1:],
        np.reshape(stored.done, (200, 64))[1:-1],
    )
    within, across = (np.corrcoef(action[:-1][x], action[1:][x])[0, 1] for x in (~done, done))
    assert within == pytest.approx(0.7, abs=0.07)
    assert across == pytest.approx(0, abs=0.07)
    assert run.policy.init_memory() == ()
    assert run.policy(np.ones(1), KEY) != run.policy(np.ones(1))


def test_pink_noise_is_refused_where_it_cannot_act(no_compiling):
    with pytest.raises(ConfigError, match="must be 'white' or 'pink' or 'repeated'"):
        TD3(noise="red")
    with pytest.raises(ConfigError, match="no extras to store"):
        Replay.of(SAC(noise="pink"), store=("extras",))
    with no_compiling(), pytest.raises(ConfigError, match="needs Box actions"):
        jaxrl.train(SAC(noise="pink"), probes.Constant(action_space=Discrete(2)), steps=5000)
    assert agents.RLPD(noise="pink").source().pink_noise


def rollout_of(obs, terminated):
    shape = terminated.shape
    return Rollout(
        obs=obs[:-1],
        action=jnp.zeros(shape, int),
        reward=jnp.ones(shape),
        next_obs=obs[1:],
        terminated=terminated,
        truncated=jnp.zeros(shape, bool),
        extras=jnp.zeros(shape),
    )


def test_rnds_intrinsic_return_runs_on_past_an_episodes_end():
    class Told(Novelty):
        def bonus(self, state, batch):
            return jnp.full((3, 1), 2.0)

        def value(self, params, state, obs):
            return obs[:, 0]

    sizes = {"num_envs": 1, "rollout_length": 3, "num_minibatches": 1}
    agent = agents.PPO(**sizes, gae_lambda=1, extensions=(Told(gamma=0.5),))
    obs = jnp.array([0.0, 8, 0, 99])[:, None, None] * jnp.ones((1, 1, 3))
    rollout = rollout_of(obs, jnp.array([[True], [False], [True]]))
    (novelty,) = _stack.bound(agent)
    found = novelty.advantages(agent.init(KEY, DISCRETE).extensions[0], rollout, jnp.ones((3, 1)))
    returns = np.array([4.5, 5, 6])  # A start is worth 8, not 99.
    assert_close(found[:, 0], 1 + (returns - np.array([0, 8, 0])) / 2)


@pytest.mark.full
def test_rnd_takes_an_instantiated_optimiser():
    train = jaxrl.make_train(envs.make("CartPole-v1"), steps=2048)
    assert jax.eval_shape(train, RND(optimizer=optax.adam(1e-3)), KEY).returns.shape


@pytest.mark.full
def test_rnds_bonus_falls_where_it_has_been():
    agent = RND(num_envs=16, rollout_length=8, num_minibatches=2, epochs=200)
    before = jax.jit(agent.init, static_argnums=1)(KEY, DISCRETE)
    rollout = rollout_of(normal(9, 16, 3), jnp.zeros((8, 16), bool))
    state, _ = jax.jit(agent.update)(before, rollout, KEY, Clock(jnp.int32(0), jnp.int32(10)))

    def error(obs):
        batch = rollout_of(jnp.stack([obs, obs]), jnp.zeros((1, len(obs)), bool))
        return _stack.bound(agent)[0].bonus(state.extensions[0], batch).mean()

    assert identical(state.extensions[0].target_params, before.extensions[0].target_params)
    assert error(normal(50, 3) + 4) > 20 * error(rollout.next_obs[0])


@pytest.mark.full
def test_maxinfos_gain_enters_the_backup_and_its_weight_follows_the_excess():
    agent, b = MaxInfo(hidden_sizes=(8,), info_coef=0.5), batch_for(BOX)
    state, keys = jax.jit(agent.init, static_argnums=1)(KEY, BOX), jax.random.split(KEY)
    state = state.replace(gains=state.gains.replace(mean=jnp.float32(5), var=jnp.float32(4)))
    actor, inputs = state.params["actor"], (state.target_params, b.obs, keys)
    action = agent.actor(BOX).apply(actor, b.obs).sample(seed=keys[0])
    variance = agent.model(BOX).apply(state.params["model"], b.obs, action).var(axis=0)
    bonus = 0.5 * (np.log1p(variance / 1e-6).mean(axis=1) - 5) / 2
    plain = SAC.value_with_bonus(agent, state, actor, *inputs)[0]
    assert_close(agent.value_with_bonus(state, actor, *inputs)[0], plain + bonus, atol=1e-4)

    class Told(MaxInfo):
        def gain(self, state, actor, obs, key):
            return jnp.full(len(obs), jax.tree.leaves(actor)[0].sum())

    for lead in -1.0, 1.0:
        behind = state.replace(target_actor=jax.tree.map(lambda x, lead=lead: x - lead, actor))
        assert np.sign(update(Told(hidden_sizes=(8,)), behind)[0].params["info_coef"]) == -lead


@pytest.mark.full
@pytest.mark.parametrize("name", ["rnd", "maxinfo", "crossq", "tqc", "mrq"])
def test_images_in_a_dict_are_served(name):
    class Pictures(probes.Constant):
        observation_space = property(lambda _: spaces)

    spaces = {"image": Box(0, 255, (3, 40, 40), np.uint8), "id": Discrete(3), "x": Box(shape=(2,))}
    agent, spec = small(name), Spec.of(Pictures(action_space=Box(-1, 1, (2, 2))))
    state = jax.eval_shape(lambda: agent.init(KEY, spec))
    assert (8, 8, 3, 32) in [x.shape for x in jax.tree.leaves(state.params)]
    train = jaxrl.make_train(envs.make("Breakout-MinAtar"), steps=256)
    if Discrete in agent.action_spaces:
        assert jax.eval_shape(train, agent, KEY).returns.shape
