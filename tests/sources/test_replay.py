import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, lowered_advance

import jaxrl
from jaxrl import Box, ConfigError, Discrete, MultiDiscrete, Spec, agents, envs
from jaxrl._loop import problem
from jaxrl._loop.problem import Problem
from jaxrl._parallel.population import Population
from jaxrl.envs import probes
from jaxrl.parts import targets
from jaxrl.sources import Offline, Replay, ReplayBuffer, Rollout

KEY = jax.random.key(0)
SPEC = Spec.of(probes.Constant())


def steps(numbers, terminated=(), truncated=()):
    """Transition k goes from k to k + 0.5, and pays k."""
    k = np.array(numbers, np.float32).reshape(len(numbers), -1)
    return Rollout(
        obs=k[..., None],
        action=k.astype(np.int32),
        reward=k,
        next_obs=k[..., None] + 0.5,
        terminated=np.isin(k, terminated),
        truncated=np.isin(k, truncated),
    )


def seen(buffer, gamma=0.5, n_step=1):
    """For each transition drawn, the reward, next observation and discount that came with it."""
    batch, _ = buffer.sample(KEY, 2000, gamma, n_step)
    assert (batch.action == batch.obs[:, 0]).all()
    rows = np.unique(np.c_[batch.obs, batch.reward, batch.next_obs, batch.discount], axis=0)
    assert len(rows) == len(set(rows[:, 0]))
    return {int(row[0]): tuple(row[1:]) for row in rows}


def shares(buffer, size):
    return np.bincount(buffer.sample(KEY, 40_000, 0.9)[1], minlength=size) / 40_000


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(
    ("added", "kept"), [(3, range(1, 4)), (8, range(1, 9)), (11, range(4, 12))]
)
def test_no_stale_or_empty_slot_is_drawn(prioritized, added, kept):
    buffer = ReplayBuffer.empty(SPEC, 8, prioritized=prioritized).add(steps(range(1, added + 1)))
    assert seen(buffer) == {k: (k, k + 0.5, 0.5) for k in kept}


def test_n_step_runs_stop_at_episode_ends_and_at_the_newest_step():
    buffer = ReplayBuffer.empty(SPEC, 8).add(steps(range(1, 12), terminated=[5], truncated=[9]))
    assert seen(buffer, n_step=3) == {
        4: (4 + 5 / 2, 5.5, 0),
        5: (5, 5.5, 0),
        6: (6 + 7 / 2 + 8 / 4, 8.5, 1 / 8),
        7: (7 + 8 / 2 + 9 / 4, 9.5, 1 / 8),  # across the ring's seam
        8: (8 + 9 / 2, 9.5, 1 / 4),
        9: (9, 9.5, 1 / 2),
        10: (10 + 11 / 2, 11.5, 1 / 4),
        11: (11, 11.5, 1 / 2),
    }


@pytest.mark.parametrize("seed", range(6))
def test_n_step_samples_match_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    num_envs, rows, added, n_step = rng.integers([1, 4, 1, 1], [4, 7, 15, 5]).tolist()
    numbers = np.arange(added * num_envs).reshape(added, num_envs)
    terminated, truncated = (numbers[rng.random(numbers.shape) < 0.2] for _ in range(2))
    buffer = ReplayBuffer.empty(SPEC, (rows + 1) * num_envs - 1, num_envs)
    expected = {}
    for first in numbers[-rows:].ravel():
        reward = 0
        for i, k in enumerate(range(first, numbers.size, num_envs)[:n_step]):
            reward += k / 2**i
            expected[first] = reward, k + 0.5, 0 if k in terminated else 0.5 ** (i + 1)
            if k in terminated or k in truncated:
                break
    assert seen(buffer.add(steps(numbers, terminated, truncated)), n_step=n_step) == expected


def test_priorities_set_the_shares_also_after_many_updates():
    buffer = ReplayBuffer.empty(SPEC, 300, prioritized=True).add(steps([1, 2]))
    slots, errors = jnp.arange(2), jnp.array([1.0, -3.0])
    np.testing.assert_allclose(shares(buffer.prioritize(slots, errors), 2), [0.25, 0.75], atol=0.01)

    wild = 10 ** jax.random.uniform(KEY, (20_000, 2), minval=-6, maxval=8)
    buffer = jax.lax.scan(lambda b, error: (b.prioritize(slots, error), None), buffer, wild)[0]
    np.testing.assert_allclose(shares(buffer.prioritize(slots, errors), 2), [0.25, 0.75], atol=0.01)


def test_priorities_hold_across_the_levels_of_the_tree():
    buffer = ReplayBuffer.empty(SPEC, 600, prioritized=True).add(steps(range(600)))
    slots = jnp.array([0, 15, 16, 255, 256, 599])
    errors = jnp.zeros(600).at[slots].set(jnp.arange(1.0, 7) ** 0.5)
    buffer = buffer.prioritize(jnp.arange(600), errors, exponent=2)
    np.testing.assert_allclose(shares(buffer, 600)[slots], np.arange(1, 7) / 21, atol=0.01)


def test_weights_undo_the_priorities():
    buffer = ReplayBuffer.empty(SPEC, 8, prioritized=True).add(steps([1, 2]))
    buffer = buffer.prioritize(jnp.arange(2), jnp.array([1.0, 4.0]))
    batch, slots = buffer.sample(KEY, 100, 0.9, importance_exponent=0.5)
    np.testing.assert_allclose(batch.weight, np.where(slots == 0, 1, 0.5))


def test_a_new_step_gets_the_highest_priority_and_nan_harms_no_other():
    buffer = ReplayBuffer.empty(SPEC, 8, prioritized=True).add(steps([1, 2, 3]))
    buffer = buffer.prioritize(jnp.arange(3), jnp.array([2.0, jnp.nan, 4.0])).add(steps([4]))
    np.testing.assert_allclose(shares(buffer, 4), [0.2, 0, 0.4, 0.4], atol=0.01)


def test_observations_keep_their_structure_and_dtype():
    spec = Spec({"image": Box(0, 255, (6, 6, 3), np.uint8), "cue": Discrete(3)}, Discrete(2))
    obs = {"image": np.full((1, 1, 6, 6, 3), 255, np.uint8), "cue": np.full((1, 1), 2)}
    buffer = ReplayBuffer.empty(spec, 100).add(steps([1]).replace(obs=obs, next_obs=obs))
    batch, _ = buffer.sample(KEY, 4, 0.9)
    assert (batch.obs["image"].dtype, batch.next_obs["image"].min()) == (np.uint8, 255)
    assert batch.obs["cue"].tolist() == [2] * 4
    assert sum(x.nbytes for x in jax.tree.leaves(buffer)) < 100 * (2 * 108 + 20)

    minatar = ReplayBuffer.empty(Spec.of(envs.make("Breakout-MinAtar")), 10)
    assert sum(x.nbytes for x in jax.tree.leaves(minatar)) < 10 * (2 * 400 + 20)


class Follower(Fixed):
    """Counts its updates, and moves a target from 0 towards 1."""

    replay: Replay = Replay(num_envs=4, buffer_size=400, batch_size=4, warmup_steps=0)
    tau: float = 0.1
    period: int = jaxrl.field(default=1, static=True)

    def source(self):
        return self.replay

    def init(self, key, spec):
        return {"action": super().init(key, spec), "target": 0.0, "updates": 0}

    def act(self, state, memory, obs, key):
        return super().act(state["action"], memory, obs, key)

    def update(self, state, batch, key, clock):
        target = targets.follow(state["target"], 1.0, self.tau, clock, self.period)
        return state | {"target": target, "updates": state["updates"] + 1}, {}


def follow(env=None, steps=4, period=1, **replay):
    agent = Follower(replay=Follower().replay.replace(**replay), period=period)
    return jaxrl.train(agent, env or probes.Counter(), steps=steps).state


def test_a_target_moves_at_every_fused_update():
    assert follow(updates_per_step=8).agent["target"] == pytest.approx(0.5695, abs=1e-4)


def test_each_fused_update_has_its_own_number_key_and_batch():
    class Recorder(Follower):
        def init(self, key, spec):
            return super().init(key, spec) | {"seen": jnp.zeros((12, 3))}

        def update(self, state, batch, key, clock):
            row = jnp.stack([clock.update, jax.random.uniform(key), batch.obs.sum()])
            seen = state["seen"].at[state["updates"]].set(row)
            return state | {"seen": seen, "updates": state["updates"] + 1}, {}

    replay = Replay(num_envs=8, buffer_size=400, batch_size=32, warmup_steps=0, updates_per_step=4)
    run = jaxrl.train(Recorder(replay=replay), envs.make("Pendulum-v1"), steps=24)
    numbers, keys, batches = np.asarray(run.state.agent["seen"]).T
    assert numbers.tolist() == list(range(12))
    assert len(set(keys)) == len(set(batches)) == 12


def test_a_period_that_the_batch_does_not_divide_keeps_its_rate():
    state = follow(steps=4 * 21, period=7, updates_per_step=3)
    assert state.agent["target"] == pytest.approx(1 - 0.9**9)


@pytest.mark.parametrize(("ratio", "updates"), [(0.25, 7), (1 / 3, 10), (1.5, 45)])
def test_any_ratio_of_updates_to_steps_holds_after_the_warm_up(ratio, updates):
    assert follow(steps=4 * 33, warmup_steps=10, updates_per_step=ratio).agent["updates"] == updates


def test_the_buffer_gets_final_observations():
    stored = follow(steps=4, num_envs=1).source.buffer.stored
    assert np.c_[stored.obs, stored.next_obs][:4].tolist() == [[0, 1], [1, 2], [2, 3], [0, 1]]
    assert stored.truncated[:4].tolist() == [False, False, True, False]


def test_warm_up_acts_in_the_agents_units():
    stored = follow(probes.Bandit(), steps=400, warmup_steps=396).source.buffer.stored
    action = stored.action[:, 0]
    assert -1 <= action.min() < -0.95 < 0.95 < action.max() <= 1
    np.testing.assert_allclose(stored.reward, -((4 + 2 * action - 5) ** 2), atol=1e-5)
    assert (action == 0).tolist() == [False] * 396 + [True] * 4


def test_warm_up_tries_every_discrete_action():
    env = probes.Constant(action_space=MultiDiscrete([2, 3]))
    action = follow(env, steps=400, warmup_steps=396).source.buffer.stored.action
    assert np.unique(action, axis=0).tolist() == [[i, j] for i in range(2) for j in range(3)]


def test_a_budget_within_the_warm_up_warns():
    with pytest.warns(UserWarning, match="nothing will be learned"):
        jaxrl.make_train(probes.Constant(), steps=500).init(agents.DQN(hidden_sizes=()), KEY)


@pytest.mark.parametrize("members", [pytest.param(1, marks=pytest.mark.full), 4])
@pytest.mark.parametrize(
    ("agent", "name"),
    [
        (agents.DQN(prioritized=True, updates_per_step=2), "CartPole-v1"),
        (agents.DQN(n_step=1), "Breakout-MinAtar"),
        pytest.param(agents.SAC(prioritized=True), "Pendulum-v1", marks=pytest.mark.full),
        pytest.param(agents.TD3(prioritized=True), "Pendulum-v1", marks=pytest.mark.full),
    ],
    ids=["dqn", "images", "sac", "td3"],
)
def test_the_buffer_is_written_in_place(members, agent, name):
    agent = agent.replace(buffer_size=2_000_000, hidden_sizes=(8,), batch_size=8)
    member = Problem.unprepared(agent, envs.make(name), None, None)
    population = Population.of([member] * members, range(members), jax.devices()[:1])
    population = Population.single(member, 0) if members == 1 else population
    stats = lowered_advance(population).compile().memory_analysis()
    assert stats.temp_size_in_bytes < 2_000_000  # less than even the array of one flag


def test_a_users_vmap_holds_each_buffer_once():
    train = jaxrl.make_train(envs.make("Pendulum-v1"), steps=2000)
    agent = agents.TD3(buffer_size=500_000, hidden_sizes=(8,))
    returns = jax.jit(jax.vmap(lambda key: train(agent, key).returns))
    stats = returns.lower(jax.random.split(KEY, 4)).compile().memory_analysis()
    assert stats.temp_size_in_bytes < 1.1 * 4 * 500_000 * (2 * 12 + 4 + 4 + 2)


def test_under_vmap_skipped_work_is_not_computed():
    calls = {"act": 0, "critic_loss": 0, "actor_loss": 0}

    def count(name):
        jax.debug.callback(lambda: calls.update({name: calls[name] + 1}))

    class Counted(agents.TD3):
        def act(self, state, memory, obs, key):
            if key is not None:
                count("act")
            return super().act(state, memory, obs, key)

        def critic_loss(self, *args):
            count("critic_loss")
            return super().critic_loss(*args)

        def actor_loss(self, *args):
            count("actor_loss")
            return super().actor_loss(*args)

    agent = Counted(hidden_sizes=(), warmup_steps=8, policy_delay=3, buffer_size=200)
    train = jaxrl.make_train(probes.Bandit(), steps=20)
    states = jax.vmap(lambda tau, key: train(agent.replace(tau=tau), key).state.agent)
    jax.block_until_ready(states(jnp.array([0.1, 0.2]), jax.random.split(KEY)))
    jax.effects_barrier()
    assert calls == {"act": 12, "critic_loss": 12, "actor_loss": 4}


@pytest.mark.parametrize("agent", [agents.SAC, agents.TD3, agents.DQN])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"buffer_size": 50, "warmup_steps": 0, "batch_size": 64}, "cannot hold batch_size=64"),
        ({"buffer_size": 500}, "cannot hold warmup_steps=1000.*raise buffer_size to 1000"),
        ({"n_step": 5000, "buffer_size": 4096, "warmup_steps": 0}, "cannot hold n_step"),
        ({"updates_per_step": 0}, "updates_per_step"),
        ({"tau": 2}, "tau"),
    ],
)
def test_sizes_that_cannot_work_are_refused(agent, fields, message):
    with pytest.raises(ConfigError, match=message):
        agent(**fields)


def test_a_buffer_that_cannot_fit_is_refused(no_compiling, monkeypatch):
    assert problem.free_on(jax.devices()) > 2**20
    monkeypatch.setattr(problem, "free_on", lambda devices: 2**30)
    env, agent = envs.make("Pendulum-v1"), agents.SAC(buffer_size=100_000_000)
    train = jaxrl.make_train(env, steps=2000)
    with no_compiling():
        with pytest.raises(ConfigError, match=r"needs 3\.2 GiB.*Lower buffer_size to 25_000_000"):
            jaxrl.train(agent, env, steps=2000)
        with pytest.raises(ConfigError, match=r"needs 3\.2 GiB"):
            train(agent, KEY)
        with pytest.raises(ConfigError, match=r"31,665\.0 GiB.*Lower buffer_size to 25_000_000"):
            jaxrl.train(agent.replace(buffer_size=10**12), env, steps=2000)
        with pytest.raises(ConfigError, match="holds up to 1_073_741_824"):
            ReplayBuffer.empty(SPEC, 2**31)
        with pytest.raises(ConfigError, match=r"needs 3\.2 GiB"):
            jaxrl.sweep(agent, env, steps=2000, seeds=4)


def test_a_discount_under_another_name_is_not_passed_over():
    class Other(Fixed):
        discount: float = 0.5

    class Two(Other):
        cost_gamma: float = 0.9

    assert Offline.of(Other(), batch_size=8).gamma == 0.5
    assert Offline.of(Two(), batch_size=8, gamma=0.1).gamma == 0.1
    with pytest.raises(ConfigError, match="discount and cost_gamma, but no field gamma"):
        Offline.of(Two(), batch_size=8)
