"""PPO-Lagrangian, ReLOAD and CaT."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import small
from scipy.optimize import linprog

import jaxrl
from jaxrl import Box, ConfigError, Discrete, agents, envs
from jaxrl.envs import probes
from jaxrl.sources import Rollout

SEEDS = [1000, 1001, 1002]
# By state and action. Action 1 leads from the first state to the last, and action 0 to the other.
REWARD = np.array([[0, 0.1], [0.2, 0.5], [0, 1.0]])
COST = np.array([[0, 0.2], [0, 1.0], [0, 0.8]])
SMALL = {"num_envs": 256, "rollout_length": 2, "epochs": 1, "num_minibatches": 1}
SMALL |= {"hidden_sizes": (), "entropy_coef": 0, "gamma": 1, "gae_lambda": 1}


class Fork(jaxrl.Env):
    observation_space, action_space, max_episode_steps = Discrete(3), Discrete(2), 2

    def reset(self, key):
        return 0, jnp.int32(0)

    def step(self, key, state, action):
        return 1 + action, 1 + action, jnp.float32(REWARD)[state, action], state > 0, False

    def info(self, state, action, next_state):
        return {"cost": jnp.float32(COST)[state, action]}


@pytest.mark.full
def test_the_lagrangian_reaches_the_optimum_of_the_linear_programme():
    flow = [[1, 1, 0, 0, 0, 0], [-1, 0, 1, 1, 0, 0], [0, -1, 0, 0, 1, 1]]  # of the occupancies
    best = -linprog(-REWARD.ravel(), [COST.ravel()], [0.4], flow, [1, 0, 0]).fun
    assert best == pytest.approx(0.56)
    agent = agents.PPOLagrangian(**SMALL, cost_limit=0.4, learning_rate=0.003, multiplier_rate=0.3)
    metrics = jaxrl.sweep(agent, Fork(), steps=512 * 8000, seeds=SEEDS, num_logs=2).metrics
    np.testing.assert_allclose(metrics["episode_return"][0, :, -1], best, atol=0.02)
    np.testing.assert_allclose(metrics["total_cost"][0, :, -1], 0.4, atol=0.02)


class Paradox(probes.Constant):
    """The reward is the cost, so the best policy under a limit of 0.5 tosses a coin."""

    def step(self, key, state, action):
        return jnp.ones(1), state, action, True, False

    def info(self, state, action, next_state):
        return {"cost": action}


@pytest.mark.full
def test_reloads_last_iterate_settles_where_the_plain_one_cycles():
    agent = agents.PPOLagrangian(**SMALL, cost_limit=0.5, multiplier_rate=0.5)
    agent = agent.replace(num_envs=2048, optimizer="sgd", learning_rate=0.5, learning_rate_decay=0)
    grid = {"optimistic": [False, True]}
    sweep = jaxrl.sweep(agent, Paradox(), steps=4096 * 400, seeds=SEEDS, grid=grid, num_logs=400)
    plain, optimistic = np.abs(sweep.metrics["total_cost"][:, :, -100:] - 0.5).max(axis=2)
    assert optimistic.max() < 0.05
    assert plain.min() > 0.2


def updated(agent, reward, cost, done, times=1):
    """The states after updates on one rollout of one env."""
    reward, cost, done = (jnp.array(x)[:, None] for x in (reward, cost, done))
    obs, ones = jnp.ones((len(done), 1, 1)), jnp.ones(done.shape)
    ends = {"terminated": done > 0, "truncated": done > 1}
    rollout = Rollout(
        obs=obs, next_obs=obs, action=done, reward=reward, **ends, extras=-ones, info={"cost": cost}
    )
    agent = agent.replace(num_envs=1, rollout_length=len(done), num_minibatches=1, epochs=1)

    def update(state, _):
        state, metrics = agent.update(state, rollout, jax.random.key(0), jaxrl.Clock(0, 9))
        return state, (state, metrics)

    def run(key):
        return jax.lax.scan(update, agent.init(key, jaxrl.Spec.of(Paradox())), length=times)[1]

    return jax.jit(run)(jax.random.key(0))


@pytest.mark.parametrize("optimistic", [pytest.param(False, marks=pytest.mark.full), True])
def test_the_multiplier_ascends_the_cost_of_whole_episodes(optimistic):
    agent = small("ppo_lagrangian", cost_limit=2, multiplier_rate=0.1, optimistic=optimistic)
    states, _ = updated(agent, [0.0] * 3, [1.0, 2.0, 4.0], [0, 1, 0], times=2)
    unit = np.sqrt(states.extensions[0].cost_scaler.moments.var) + 2
    first, second = (np.array([1 + 2, 4 + 1 + 2]) - 2) / unit
    slopes = [2 * first, 2 * second - first] if optimistic else [first, second]
    np.testing.assert_allclose(
        states.extensions[0].dual.multiplier, 0.1 * np.cumsum(slopes), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("reward", "value"), [(1.0, 0.5 / 0.55), pytest.param(-1.0, -10, marks=pytest.mark.full)]
)
def test_cat_ends_the_return_and_that_is_never_a_gain(reward, value):
    """Each step ends it with probability 0.5, so V = 0.5 (r + 0.9 V) + 0.5 x an ending's worth."""
    agent = small("cat", gamma=0.9, max_termination=0.5, normalize_reward=False, hidden_sizes=())
    agent = agent.replace(optimizer="sgd", learning_rate=0.5, max_grad_norm=None)
    states, metrics = updated(agent, [reward] * 2, [3.0] * 2, [0, 0], times=200)
    assert metrics["termination_probability"][-1] == pytest.approx(0.5)
    params = jax.tree.map(lambda x: x[-1], states.params)
    assert agent.predict(params, states.spec, jnp.zeros((1, 1)))[1] == pytest.approx(
        value, abs=0.01
    )


def test_safe_cartpole_costs_beyond_its_limit():
    env = envs.make("SafeCartPole", position_limit=0.02, length=0.6)
    data = jaxrl.data.collect("random", env, steps=200)
    np.testing.assert_array_equal(data.info["cost"], abs(data.next_obs[:, 0]) > 0.02)
    assert 0 < data.info["cost"].mean() < 1


class Several(Paradox):
    observation_space = Box(shape=(1,))

    def info(self, state, action, next_state):
        return {"cost": jnp.ones(2)}


@pytest.mark.parametrize("name", ["ppo_lagrangian", "cat"])
@pytest.mark.parametrize(
    ("env", "message"),
    [(probes.Constant(), "needs a cost in the env's info"), (Several(), r"has shape \(2,\)")],
)
def test_an_env_with_no_single_cost_is_refused(name, env, message):
    with pytest.raises(ConfigError, match=message):
        jaxrl.train(small(name), env, steps=64)
