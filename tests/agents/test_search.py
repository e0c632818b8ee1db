"""Gumbel AlphaZero and Poppy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, identical, small

import jaxrl
from jaxrl import ConfigError, Discrete, envs
from jaxrl.sources import Collector

KEY = jax.random.key(0)


class Trap(jaxrl.Env):
    """Action 0 pays 0.5 and ends it, and two of action 1 pay 1. More lies past the end."""

    observation_space, action_space, max_episode_steps = Discrete(3), Discrete(2), 9

    def reset(self, key):
        return 0, jnp.int32(0)

    def step(self, key, state, action):
        reward = jnp.array([[0.5, 0], [0, 1], [50, 50]])[state, action]
        after = jnp.where((state == 0) & (action == 1), 1, 2)
        return after, after, reward, after == 2, False


def test_search_finds_a_late_reward_and_looks_past_no_ending():
    agent, env = small("gumbel", num_simulations=16, normalize_reward=False), Trap()

    @jax.jit
    def first_steps():
        state = agent.init(KEY, jaxrl.Spec.of(env))
        state = state.replace(params=jax.tree.map(jnp.zeros_like, state.params))
        planner = agent.source()._actor(agent)
        return Collector.start(env, KEY, 32).collect(env, planner, state, KEY, 1)[1]

    rollout = first_steps()
    assert (rollout.extras[0, :, 1] > 0.99).all()
    assert rollout.action.mean() > 0.9


def test_search_refuses_an_env_in_python():
    with pytest.raises(ConfigError, match="steps in Python, so search cannot"):
        jaxrl.train(small("gumbel"), envs.make("gymnasium/CartPole-v1"), steps=64)


@pytest.fixture(scope="module")
def tsp():
    return envs.make("jumanji/TSP-v1", num_cities=5)


def test_poppy_plays_the_shortest_of_its_tours(tsp):
    agent = small("poppy")

    @jax.jit
    def lengths():
        state = agent.init(KEY, jaxrl.Spec.of(tsp))
        noise = jax.tree.map(lambda x: jax.random.normal(KEY, x.shape), state.params["decoders"])
        state = state.replace(params=state.params | {"decoders": noise})
        start = Collector.start(tsp, KEY, 8, agent.init_memory(state, 8))
        obs, env_state, memory = start.obs, start.env_state, start.memory

        def step(carry, key):
            obs, env_state, memory = carry
            action, memory, _ = agent.act(state, memory, obs, None)
            obs, env_state, reward, *_ = jax.vmap(tsp.step, (None, 0, 0))(key, env_state, action)
            return (obs, env_state, memory), reward

        total = jax.lax.scan(step, (obs, env_state, memory), jax.random.split(KEY, 5))[1].sum(0)
        return -total, agent.solve(state.params, state.spec, obs["coordinates"], None)

    played, (tours, planned, _) = lengths()
    assert (np.sort(tours) == np.arange(5)[None, None, None]).all()
    assert np.ptp(planned, axis=0).max() > 0.01
    np.testing.assert_allclose(played, planned.min(axis=(0, 2)), rtol=1e-5)


@pytest.mark.full
def test_the_decoders_are_one_until_the_parents_share_is_over(tsp):
    def are_equal(share):
        run = jaxrl.train(small("poppy", parent_fraction=share), tsp, steps=64, num_evals=1)
        decoders = run.state.agent.params["decoders"]
        return identical(*(jax.tree.map(lambda x, i=i: x[i], decoders) for i in (0, 3)))

    assert are_equal(1)
    assert not are_equal(0.5)


def test_poppy_refuses_what_it_cannot_solve(tsp):
    with pytest.raises(ConfigError, match="needs the env jumanji/TSP-v1"):
        jaxrl.train(small("poppy"), Trap(), steps=64)
    with pytest.raises(ConfigError, match="only 5 cities"):
        jaxrl.train(small("poppy", num_starts=6), tsp, steps=64)


def test_the_benchmarks_optimum_is_that_of_all_tours(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools" / "benchmarks")
    cities = np.random.default_rng(0).random((4, 6, 2))
    paths = cities[:, list(itertools.permutations(range(6)))]
    wanted = np.linalg.norm(paths - np.roll(paths, 1, axis=2), axis=3).sum(axis=2).min(axis=1)
    np.testing.assert_allclose(__import__("studies").shortest_tours(cities), wanted)
