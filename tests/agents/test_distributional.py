"""Quantile and histogram heads, in DQN and TQC."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from helpers import assert_close
from jax.test_util import check_grads
from scipy import stats
from test_masks import Doors
from test_off_policy import BOX, DISCRETE, KEY, batch_for, normal, scrambled

import jaxrl
from jaxrl import Box, ConfigError, Discrete
from jaxrl.agents import DQN, TQC, RecurrentDQN
from jaxrl.envs import probes
from jaxrl.parts import distributional


@pytest.mark.parametrize("delta", [1.0, 0.1])
def test_the_quantile_loss_and_its_gradient_are_rlaxs(delta):
    quantiles, target, tau = normal(2, 6, 5), 2 * normal(6, 7, seed=1), (jnp.arange(5) + 0.5) / 5

    def reference(quantiles):
        one = jax.vmap(lambda q, y: rlax.quantile_regression_loss(q, tau, y, delta))
        return jax.vmap(one, (0, None))(quantiles, target).sum() / (5 * delta)

    ours = jax.value_and_grad(lambda q: distributional.quantile_loss(q, target, delta).sum())
    assert_close(jax.jit(ours)(quantiles), jax.jit(jax.value_and_grad(reference))(quantiles))


def test_the_quantile_loss_has_true_second_derivatives():
    inputs = jnp.array([[-1.0, 0.3]]), jnp.array([[0.1, 2.0, -0.7]]), jnp.float32(0.5)
    check_grads(jax.jit(distributional.quantile_loss), inputs, order=2, modes=["rev"], eps=1e-2)


def test_a_histograms_mean_is_its_target_away_from_the_edges():
    edges, target = jnp.linspace(-10, 10, 51), jnp.array([-8.0, -0.4, 0.0, 3.21, 8.0])
    mass = distributional.hl_gauss(target, edges)
    assert_close(mass[3], np.diff(stats.norm.cdf(edges, 3.21, 0.3)), atol=1e-5)
    assert_close(distributional.histogram_mean(jnp.log(mass + 1e-30), edges), target, atol=1e-4)


def test_a_target_beyond_the_support_goes_to_its_edge():
    mass = distributional.hl_gauss(jnp.array([-1e9, 1e9]), jnp.linspace(-10, 10, 51))
    assert_close(mass.sum(axis=1), np.ones(2))
    assert list(mass.argmax(axis=1)) == [0, 49]


def test_two_hot_keeps_the_mean_on_and_between_atoms():
    atoms, target = jnp.array([-9.0, -1, 0, 1, 9]), jnp.array([-20, -9, -1, 0.25, 5, 9, 20])
    mass = distributional.two_hot(target, atoms)
    assert_close((mass.sum(axis=1), mass @ atoms), (np.ones(7), np.clip(target, -9, 9)))
    assert list((mass != 0).sum(axis=1)) == [1, 1, 1, 2, 2, 1, 1]


@pytest.mark.parametrize("dueling", [False, True])
def test_qr_dqns_loss_is_rlaxs(dueling):
    agent = DQN(hidden_sizes=(8,), distribution="quantile", num_atoms=5, dueling=dueling)
    state, b, tau = scrambled(agent, DISCRETE), batch_for(DISCRETE), (jnp.arange(5) + 0.5) / 5

    def one(now, action, reward, discount, selector, ahead):
        rest = action, reward, discount, selector.T, ahead.T
        return rlax.quantile_q_learning(now.T, tau, *rest, huber_param=1.0) / 5

    @jax.jit
    def both(state):
        now = agent.head_outputs(state.params, state, b.obs), b.action, b.reward, b.discount
        ahead = [
            agent.head_outputs(p, state, b.next_obs) for p in (state.params, state.target_params)
        ]
        return agent.loss(state.params, state, b)[0], (
            b.weight * jax.vmap(one)(*now, *ahead)
        ).mean()

    assert_close(*both(state))


@pytest.mark.parametrize("bins", [8, 50])
def test_hl_gauss_is_unbiased_up_to_the_ends_of_its_range(bins):
    head, target = distributional.HLGaussHead(-100.0, 0.0, bins), jnp.array([-100.0, -97, -50, 0])
    mass = distributional.hl_gauss(target, head.edges())
    assert_close(head.mean(jnp.log(mass + 1e-30)), target, atol=1 / bins)


def test_targets_beyond_the_support_are_reported():
    agent = DQN(hidden_sizes=(8,), distribution="hl_gauss", v_min=-5, v_max=5)
    state, b = scrambled(agent, DISCRETE), batch_for(DISCRETE)
    b = b.replace(reward=jnp.tile(jnp.array([0.0, 1, -6, 9]), 4), discount=jnp.zeros(16))
    assert jax.jit(agent.loss)(state.params, state, b)[1]["clipped_targets"] == 0.5


def test_tqcs_target_is_the_lowest_of_the_pooled_atoms():
    agent = TQC(hidden_sizes=(8,), num_atoms=5, dropped_atoms=2)
    state, b, keys = scrambled(agent, BOX), batch_for(BOX), jax.random.split(KEY)

    @jax.jit
    def both(state):
        critic, policy = (
            agent.critic(BOX),
            agent.actor(BOX).apply(state.params["actor"], b.next_obs),
        )
        action, log_prob = policy.sample_and_log_prob(seed=keys[0])
        atoms = jnp.sort(jnp.hstack(list(critic.apply(state.target_params, b.next_obs, action))))
        soft = atoms[:, :6] - agent.tuned_temperature(state) * log_prob[:, None]
        target = b.reward[:, None] + b.discount[:, None] * soft
        each = distributional.quantile_loss(
            critic.apply(state.params["critic"], b.obs, b.action), target
        )
        return agent.critic_loss(state.params, state, b, keys)[0], (each @ b.weight).sum() / 16

    assert_close(*both(state))


class Noisy(probes.Constant):
    """Each step pays a standard normal reward."""

    ends: bool

    def step(self, key, state, action):
        return jnp.ones(1), state, jax.random.normal(key), self.ends, self.ends


SMALL = {"hidden_sizes": (16,), "num_envs": 32, "learning_rate": 1e-2, "learning_rate_decay": 1}


@pytest.mark.full
def test_qr_dqn_recovers_a_bandits_quantiles():
    agent = DQN(**SMALL, distribution="quantile", num_atoms=10, huber_delta=0.01)
    run = jaxrl.train(agent, Noisy(ends=True, action_space=Discrete(2)), steps=100_000)
    found = agent.head_outputs(run.state.agent.params, run.state.agent, jnp.ones((1, 1)))[0]
    np.testing.assert_allclose(found.mean(0), stats.norm.ppf(np.arange(0.05, 1, 0.1)), atol=0.07)


@pytest.mark.full
def test_dropping_more_atoms_lowers_q():
    agent = TQC(**SMALL, gamma=0.8, tau=0.1, temperature=0, num_atoms=10)
    env = Noisy(ends=False, action_space=Box(-1, 1, (1,)))
    runs = [jaxrl.train(agent.replace(dropped_atoms=n), env, steps=60_000) for n in (0, 1, 2, 4)]
    q = [run.metrics["q_value"][-1] for run in runs]
    assert q[0] == pytest.approx(0, abs=0.1)
    assert (np.diff(q) < -0.2).all()


@pytest.mark.parametrize("distribution", ["hl_gauss", "quantile"])
def test_a_distributional_head_obeys_the_mask(distribution):
    agent, env = DQN(distribution=distribution, hidden_sizes=(8,), dueling=True), Doors()

    @jax.jit
    def best():
        obs, state = jax.vmap(env.reset)(jax.random.split(KEY, 50))[0], agent.init(KEY, spec)
        return obs["action_mask"][jnp.arange(50), agent.values(state.params, state, obs).argmax(1)]

    spec = jaxrl.Spec.of(env)
    assert best().all()


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (DQN, {"distribution": "c51"}, "must be None or 'hl_gauss' or 'quantile'"),
        (DQN, {"v_min": 1, "v_max": 1}, "must be below v_max"),
        (RecurrentDQN, {"distribution": "quantile"}, "distribution"),
        (TQC, {"num_atoms": 2}, "leaves none of num_atoms=2"),
    ],
)
def test_a_head_that_cannot_be_built_is_refused(kind, fields, message):
    with pytest.raises(ConfigError, match=message):
        kind(**fields)
