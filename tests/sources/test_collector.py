import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ADAPTERS, Fixed, collect, counter_through

import jaxrl
from jaxrl import Box
from jaxrl._compile import platforms
from jaxrl.envs import probes
from jaxrl.sources import Rollout


class Lottery(jaxrl.Env):
    """Observes its start, or -1 once under way, and ends at random."""

    chance: float = 0.5
    observation_space = Box(shape=(2,))
    action_space = jaxrl.Discrete(1)

    def reset(self, key):
        return jax.random.uniform(key, (2,)), ()

    def step(self, key, state, action):
        return -jnp.ones(2), state, 0.0, jax.random.uniform(key) < self.chance, False


class Echo(probes.Constant):
    def step(self, key, state, action):
        return action, state, 0.0, False, False


class Remembering(Fixed):
    """Its action is the number of steps that it remembers."""

    def init_memory(self, state, batch_size):
        return jnp.zeros(batch_size, jnp.int32)

    def act(self, state, memory, obs, key):
        return memory, memory + 1, ()


@pytest.mark.parametrize("adapter", [*ADAPTERS, "probe"])
def test_final_observations_are_kept(adapter):
    rollout, metrics = collect(
        probes.Counter() if adapter == "probe" else counter_through(adapter), 4
    )
    assert list(zip(rollout.obs.ravel(), rollout.next_obs.ravel(), strict=True)) == [
        (0, 1),
        (1, 2),
        (2, 3),
        (0, 1),
    ]
    assert rollout.truncated.ravel().tolist() == [False, False, True, False]
    assert not rollout.terminated.any()
    assert rollout.reward.dtype == jnp.float32
    assert metrics == {"episode_return": (3, 1), "episode_length": (3, 1), "non_finite_obs": (0, 4)}


@pytest.mark.parametrize(
    ("num_envs", "chance"),
    [(1, 1.0), pytest.param(5, 1.0, marks=pytest.mark.full), (5, 0.5), (16, 0.1)],
)
@pytest.mark.parametrize("costly", [False, True])
def test_no_start_is_used_twice(num_envs, chance, costly):
    env = type("Declared", (Lottery,), {"costly_reset": costly})(chance=chance)
    keys = jax.random.split(jax.random.key(1), 3)
    rollout, _ = jax.vmap(lambda key: collect(env, 100, num_envs, key=key))(keys)
    obs = np.asarray(rollout.obs)
    starts = obs[obs[..., 0] >= 0]
    assert len(starts) == 3 * num_envs + rollout.done[:, :-1].sum()
    assert len(np.unique(starts, axis=0)) == len(starts)


def test_resets_are_not_paid_for_at_every_step():
    resets = []

    class Watched(Lottery):
        def reset(self, key):
            jax.debug.callback(lambda _: resets.append(1), jax.random.key_data(key))
            return super().reset(key)

    collect(Watched(chance=0.0, max_episode_steps=50), 100, num_envs=2)
    jax.effects_barrier()
    assert len(resets) == 6


@pytest.mark.parametrize(
    ("low", "high", "action", "expected"),
    [
        (2, 6, -1, 2),
        (2, 6, 0, 4),
        (2, 6, 1, 6),
        (2, 6, 3, 6),
        (-np.inf, np.inf, 3, 3),
        (0, np.inf, -2, 0),
    ],
)
def test_actions_reach_the_env_in_its_units(low, high, action, expected):
    rollout, _ = collect(Echo(action_space=Box(low, high, (1,))), 1, agent=Fixed(action=action))
    assert rollout.next_obs.item() == expected
    assert rollout.action.item() == action


def test_memory_is_cleared_with_each_episode():
    rollout, _ = collect(probes.Counter(), 7, agent=Remembering())
    assert rollout.action.ravel().tolist() == [0, 1, 2, 0, 1, 2, 0]


def test_a_recurrent_policy_takes_explicit_memory():
    policy = jaxrl.Policy.of(Remembering(), (), probes.Counter())
    with pytest.raises(jaxrl.ConfigError, match="recurrent"):
        policy(np.zeros(1))
    _, memory = policy.step(policy.init_memory(), np.zeros(1))
    assert policy.step(memory, np.zeros(1))[0] == 1


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_next_values_are_those_of_the_true_next_observations(seed, platform):
    rng = np.random.default_rng(seed)
    terminated, truncated = rng.random((2, 12, 5)) < 0.1 * (seed + 1)
    obs = rng.normal(size=(13, 5))
    next_obs = np.where(terminated | truncated, rng.normal(size=(12, 5)), obs[1:])
    rollout = Rollout(
        obs=obs[:-1],
        action=(),
        reward=obs[:-1],
        next_obs=jnp.asarray(next_obs),
        terminated=terminated,
        truncated=truncated,
    )
    with platforms.tracing_for(platform):
        values = rollout.next_values(rollout.values(jnp.sin), jnp.sin)
    np.testing.assert_allclose(values, np.where(terminated, 0, np.sin(next_obs)), atol=1e-6)


def test_physics_runs_at_full_precision():
    class Linear(probes.Constant):
        def step(self, key, state, action):
            return jnp.ones((1, 2)) @ jnp.full(2, action, float), state, 0.0, False, False

    assert "HIGHEST" in str(jax.make_jaxpr(lambda: collect(Linear(), 1))())
