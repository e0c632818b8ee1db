"""Several agents of one kind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, collect, matrix, small

import jaxrl
from jaxrl import Box, ConfigError, Discrete, agents, envs, sources


class Signs(jaxrl.Env):
    """Each agent is paid for naming the sign that it sees, and again if the next one's is 1."""

    num_agents: int = jaxrl.field(default=3, static=True)
    max_episode_steps = 2
    observation_space = Box(shape=(2,))
    action_space = Discrete(2)

    def reset(self, key):
        signs = jax.random.bernoulli(key, shape=(self.num_agents,))
        return jnp.stack([signs, jnp.arange(self.num_agents)], axis=1) * 1.0, signs

    def step(self, key, signs, action):
        return *self.reset(key), 1.0 * (action == signs) + jnp.roll(signs, -1), False, False

    def info(self, signs, action, after):
        return {"right": (action == signs).mean()}


class Alone(envs.Wrapper):
    num_agents = 1

    def reset(self, key):
        obs, state = self.env.reset(key)
        return obs[None], state

    def step(self, key, state, action):
        obs, state, reward, *ends = self.env.step(key, state, action[0])
        return obs[None], state, reward[None], *ends


def test_each_agent_has_a_column_and_the_return_is_the_teams():
    rollout, metrics = collect(Signs(), 4, num_envs=2)
    np.testing.assert_array_equal(rollout.obs[0, :, 1], [0, 1, 2, 0, 1, 2])
    signs = rollout.obs[..., 0].reshape(4, 2, 3)
    np.testing.assert_array_equal(
        rollout.reward.reshape(4, 2, 3), 1 - signs + np.roll(signs, -1, 2)
    )
    assert rollout.done.shape == rollout.info["right"].shape == (4, 6)
    assert tuple(metrics["episode_return"]) == (24, 4)
    assert (jaxrl.evaluate(lambda obs: 0, Signs()) == 6).all()


@pytest.mark.parametrize("name", matrix(["ppo", "mappo"], ["ppo"]))
def test_with_one_agent_it_is_ppo(name):
    env = envs.make("CartPole-v1")
    runs = [jaxrl.train(small(name), x, steps=256, num_evals=1) for x in (env, Alone(env=env))]
    assert_close(*((run.state.agent, run.returns, run.metrics) for run in runs))


@pytest.mark.parametrize("name", matrix(["mappo", "ppo", "recurrent_ppo", "dqn", "sac"], ["mappo"]))
def test_they_learn(name, tmp_path):
    agent = small(name, learning_rate=1e-2, gamma=0.0)
    run = jaxrl.train(agent, Signs(), steps=8000, num_evals=1)
    run.policy.save(tmp_path / "policy.npz")
    policy = jaxrl.load_policy(tmp_path / "policy.npz")
    assert (jaxrl.evaluate(policy, Signs(), info=True)["total_right"] == 2).all()
    if name.endswith("ppo"):  # Only a central critic sees the next agent's sign.
        assert (run.metrics["explained_variance"][-10:].mean() > 0.8) == (name == "mappo")


def test_wrappers_keep_the_agents_apart():
    env = envs.action_repeat(envs.frame_stack(envs.hide(Signs(), [0]), 2), 2)
    envs.check(env)
    np.testing.assert_array_equal(collect(env, 1)[0].obs[0], [[0, 0], [1, 1], [2, 2]])


def test_each_agent_gives_episodes_to_a_data_set():
    data = jaxrl.data.collect("random", Signs(), steps=60)
    np.testing.assert_array_equal(data.obs[:, 1], data.next_obs[:, 1])
    assert set(data.obs[:, 1]) == {0, 1, 2}
    np.testing.assert_array_equal(data.truncated, np.arange(60) % 2)


def test_bad_input():
    class Team(Signs):
        def step(self, key, signs, action):
            return *self.reset(key), 0.0, False, False

    with pytest.raises(ConfigError, match=r"reward of shape \(\), but it must have shape \(3,\)"):
        envs.check(Team())
    with pytest.raises(ConfigError, match="several agents, which groups cannot serve"):
        jaxrl.train(agents.GRPO(), Signs(), steps=1000)
    with pytest.raises(ConfigError, match="cannot hold n_step=1 of 24 agents"):
        sources.Replay(num_envs=8, buffer_size=16, batch_size=4, warmup_steps=0).check(
            Signs(), None
        )
