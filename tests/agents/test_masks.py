"""Action masks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GENERAL, as_on_an_accelerator, data_for, env_for, matrix, small

import jaxrl
from jaxrl import Box, ConfigError, Discrete, MultiDiscrete, agents, envs
from jaxrl._core.conventions import Conventions
from jaxrl._loading.legacy import spaces as first_reading
from jaxrl.parts import actors, critics, networks

DISCRETE = [name for name in GENERAL if Discrete in agents.preset(name).agent.action_spaces]


class Doors(jaxrl.Env):
    """A forbidden action pays most, and is counted. An episode's last mask allows nothing."""

    size: int = jaxrl.field(default=5, static=True)
    stuck_at: float = 99.0
    max_episode_steps = 4

    @property
    def observation_space(self):
        return {"x": Box(shape=(1,)), "action_mask": Box(0, 1, (self.size,), bool)}

    @property
    def action_space(self):
        return Discrete(self.size)

    def observe(self, key, time):
        draws = jax.random.uniform(key, (self.size,))
        mask = ((draws > 0.7) | (draws == draws.max())) & (time < 4) & (time != self.stuck_at)
        return {"x": jnp.ones(1) * time, "action_mask": mask}, (mask, time)

    def reset(self, key):
        return self.observe(key, 0)

    def step(self, key, state, action):
        return *self.observe(key, state[1] + 1), 100.0 * ~state[0][action] - 1, False, False

    def info(self, state, action, next_state):
        return {"forbidden": ~state[0][action]}


@pytest.mark.parametrize("name", matrix(DISCRETE, ["ppo", "dqn"], ["sac", "pqn", "iql", "gumbel"]))
def test_no_agent_takes_a_masked_action(name, tmp_path):
    agent = small(name)
    env = env_for(agent, Doors())
    run = jaxrl.train(agent, env, data=data_for(agent, env), steps=256, num_evals=1)
    assert np.nansum(run.metrics.get("total_forbidden", [0])) == 0
    assert run.returns[-1] == -4
    assert all(np.nanmax(np.abs(x)) < 1e3 for x in run.metrics.values())  # no floor got in
    assert (jaxrl.evaluate(run.policy, env, greedy=False, episodes=200) == -4).all()
    if not jax.tree.leaves(run.policy.init_memory()):
        obs = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), 50))[0]
        run.policy.save(tmp_path / "policy.npz")
        for policy in jaxrl.load_policy(tmp_path / "policy.npz"), run.policy.export().call:
            assert obs["action_mask"][np.arange(50), policy(obs)].all()


@pytest.mark.full
def test_an_accelerators_warm_up_obeys_the_mask():
    with as_on_an_accelerator():
        run = jaxrl.train(small("sac"), Doors(), steps=256, num_evals=1)
    assert np.nansum(run.metrics["total_forbidden"]) == 0


def test_random_collection_is_uniform_over_what_is_allowed():
    def first(obs):
        return obs["action_mask"].argmax()

    data = jaxrl.data.collect(first, Doors(), steps=4000, epsilon=1.0)
    assert not data.info["forbidden"].any()
    np.testing.assert_allclose(np.bincount(data.action) / 4000, 0.2, atol=0.03)


def test_exploration_is_uniform_over_what_is_allowed():
    mask = jnp.tile(jnp.array([[False, True, False, True, True]]), (6000, 1))
    values = jnp.tile(jnp.array([[9.0, -2e9, 9.0, -3e9, -4e9]]), (6000, 1))
    assert (actors.epsilon_greedy(values, 1.0, None, mask) == 1).all()
    drawn = actors.epsilon_greedy(values, 1.0, jax.random.key(0), mask)
    np.testing.assert_allclose(np.bincount(drawn) / 6000, mask[0] / 3, atol=0.02)


@pytest.mark.parametrize("size", [3, 12])
def test_the_entropy_is_that_of_the_allowed_actions(size):
    obs = {"action_mask": jnp.arange(size)[None] < 2}
    model = actors.Actor(Discrete(size), networks.MLP(()))
    params = jax.tree.map(jnp.zeros_like, model.init(jax.random.key(0), obs))
    np.testing.assert_allclose(model.apply(params, obs).entropy(), np.log(2), rtol=1e-5)


def test_a_target_is_the_best_allowed_value():
    obs = {"action_mask": jnp.array([[False, True, True], [False] * 3])}
    model = critics.QNetwork(Discrete(3), networks.MLP(()))
    weights = {"kernel": jnp.zeros((3, 3)), "bias": jnp.array([5.0, 1.0, 2.0])}
    np.testing.assert_array_equal(model.apply({"params": {"values": weights}}, obs).max(1), [2, 5])


@pytest.mark.parametrize("mask", [[[0, 1, 0], [1, 0, 1]], [0, 1, 1, 0, 1]])
def test_several_choices_have_a_mask_each(mask):
    obs = {"action_mask": jnp.array([mask] * 200, bool)}
    model = actors.Actor(MultiDiscrete([2, 3]), networks.MLP(()))
    drawn = model.apply(model.init(jax.random.key(0), obs), obs).sample(seed=jax.random.key(1))
    assert {tuple(row) for row in drawn.tolist()} == {(1, 0), (1, 2)}


def test_a_mask_of_numbers_is_obeyed_too():
    class Numbers(Doors):
        observation_space = {"x": Box(shape=(1,)), "action_mask": Box(0, 1, (5,))}  # noqa: RUF012

    agent = small("ppo")
    policy = jaxrl.Policy.of(
        agent, agent.init(jax.random.key(0), jaxrl.Spec.of(Numbers())), Numbers()
    )
    assert (jaxrl.evaluate(policy, Numbers(), greedy=False) == -4).all()


def test_a_mask_is_not_stacked_but_in_a_released_run():
    env = envs.frame_stack(Doors(), 3)
    assert jax.tree.map(jnp.shape, env.reset(jax.random.key(0))[0]) == {
        "x": (3,),
        "action_mask": (5,),
    }
    assert first_reading.env_of(env).observation_space["action_mask"].shape == (15,)


def test_a_released_policy_reads_a_mask_as_any_other_entry():
    spec = first_reading.spec_of(Doors())
    assert spec.allowed(spec.zeros()) is None
    assert networks.encode(spec.observation, spec.zeros())["action_mask"].dtype == jnp.float32
    assert Conventions.of(spec).reading == 1


def test_a_mask_of_the_wrong_shape_is_refused(no_compiling):
    class Wrong(Doors):
        action_space = Discrete(4)

    message = r"action_mask of shape \(5,\), but for Discrete\(n=4\) it must be .* \(4,\)"
    with no_compiling(), pytest.raises(ConfigError, match=message):
        jaxrl.train(small("ppo"), Wrong(), steps=256)
    with pytest.raises(ConfigError, match=message):
        envs.check(Wrong())


def test_a_mask_that_allows_nothing_is_named():
    env, message = Doors(stuck_at=2), "allowed no action in a running episode"
    with pytest.raises(ConfigError, match=message):
        jaxrl.train(small("ppo"), env, steps=256, num_evals=1)
    with pytest.raises(ConfigError, match=message):
        jaxrl.evaluate(lambda obs: 0, env)
    with pytest.raises(ConfigError, match=message):
        jaxrl.data.collect("random", env, steps=10)
    assert jnp.isnan(jax.jit(lambda key: jaxrl.evaluate(lambda obs: 0, env, seed=key))(0)).all()


def test_data_whose_mask_forbids_its_actions_is_refused():
    data = jaxrl.data.collect(lambda obs: 0, Doors(), steps=40)
    with pytest.raises(ConfigError, match="forbids the action that was taken"):
        jaxrl.train(small("bc"), Doors(), data=data, steps=10)
