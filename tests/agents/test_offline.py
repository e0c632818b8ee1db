"""Offline losses, the source that feeds them, collection, and evaluation in Gymnasium."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, assert_close, identical, lowered_advance

import jaxrl
from jaxrl import Box, ConfigError, Discrete, Mean, agents, envs
from jaxrl._loop.problem import Problem
from jaxrl._parallel.population import Population
from jaxrl.agents import BC, CQL, IQL, TD3BC
from jaxrl.data import Dataset, collect
from jaxrl.envs import probes
from jaxrl.parts import losses
from jaxrl.parts.normalizers import RewardUnit
from jaxrl.sources import Offline, Transitions

TINY = {"hidden_sizes": (32,), "batch_size": 64, "learning_rate": 1e-2}
ONE = jnp.ones((1, 1))


def bandit_data(action, reward, **spaces):
    ones = np.ones((len(action), 1))
    return Dataset.from_arrays(ones, action, reward, ones, terminated=ones, **spaces)


def test_the_cql_penalty_and_its_gradient():
    gap, gradient = jax.value_and_grad(lambda q: losses.cql_gap(q, q[0]))(jnp.array([1.0, 2, 3]))
    assert gap == pytest.approx(2.4076, abs=1e-4)
    assert gradient.tolist() == pytest.approx([-0.9100, 0.2447, 0.6652], abs=1e-4)


def test_the_expectile_and_the_weight():
    slope = jax.grad(lambda v: losses.expectile_loss(jnp.array([0.0, 1.0]) - v, 0.7))
    assert slope(0.7) == pytest.approx(0, abs=1e-6)
    weights = losses.advantage_weight(jnp.array([0.5, 1e9]), 3.0)
    assert weights.tolist() == pytest.approx([4.4817, 100], abs=1e-4)


def test_iql_learns_that_expectile_and_that_weight():
    choice = np.arange(1000) % 2
    agent = IQL(**TINY | {"batch_size": 512, "learning_rate": 3e-3}, reward_unit="raw", tau=0.1)
    run = jaxrl.train(agent.replace(held_out=0), data=bandit_data(choice, choice), steps=1500)
    state = run.state.agent
    inputs = agent.inputs(state, ONE)
    assert agent.value(state.spec).apply(state.params["value"], inputs) == pytest.approx(
        0.7, abs=0.03
    )
    logits = agent.actor(state.spec).apply(state.params["actor"], inputs).logits[0]
    assert logits[1] - logits[0] == pytest.approx(3, abs=0.15)


@pytest.fixture(scope="module")
def narrow():
    action = np.random.default_rng(0).uniform(-0.2, 0.2, (500, 1))
    return bandit_data(action, np.ones(500), action_space=Box(-1, 1, (1,)))


def test_cql_lowers_values_outside_the_data_as_its_weight_rises(narrow):
    def outside(weight):
        agent = CQL(**TINY, num_actions=4, cql_weight=weight, held_out=0)
        state = jaxrl.train(agent, data=narrow, steps=300).state.agent
        critic = agent.critic(state.spec).apply
        q = [critic(state.params["critic"], agent.inputs(state, ONE), a * ONE) for a in (-0.9, 0.9)]
        return np.mean(q)

    values = [outside(weight) for weight in (0, 0.1, 2)]
    assert values[0] - 0.1 > values[1] > values[2] + 0.1


@pytest.mark.full
def test_the_lagrange_weight_is_steered_to_the_gap(narrow):
    # Rewards that rise towards the data's edge make Q rise beyond it, which the penalty resists.
    data = bandit_data(narrow.action, 20 * narrow.action, action_space=narrow.action_space)
    agent = CQL(**TINY, num_actions=4, cloning_steps=50, max_backup=True, held_out=0)
    agent = agent.replace(cql_weight=1e-3, target_gap=0)
    sweep = jaxrl.sweep(agent, data=data, steps=1500, grid={"target_gap": [2.2, 100]})
    gap, weight = (sweep.metrics[name][:, 0, -10:].mean(axis=1) for name in ("gap", "cql_weight"))
    assert 1.6 < gap[0] < 2.3 < 4 < gap[1]  # the target is a ceiling
    assert weight[1] < 1e-3 < sweep.metrics["cql_weight"][0].max() / 10


def batch_of(action, reward=1.0):
    ones = jnp.ones(len(action))
    obs = jnp.linspace(-1, 1, len(action))[:, None]
    return Transitions(
        obs=obs, action=action, reward=reward * ones, next_obs=obs, discount=0 * ones, weight=ones
    )


def start(agent):
    return agent.init(jax.random.key(0), jaxrl.Spec.of(probes.Bandit()))


def test_td3bc_scales_q_with_no_gradient_through_the_scale():
    agent, batch = TD3BC(hidden_sizes=(8,)), batch_of(jnp.full((4, 1), 0.5))
    state = start(agent)
    obs = agent.inputs(state, batch.obs)

    def parts(params):
        action = agent.actor(state.spec).apply(params, obs)
        return agent.critic(state.spec).apply(state.params["critic"], obs, action)[0], action

    size = jnp.abs(parts(state.params["actor"])[0]).mean()

    def by_hand(params):
        q, action = parts(params)
        return -2.5 / size * q.mean() + jnp.square(action - 0.5).mean()

    ours = jax.grad(lambda params: agent.actor_loss(params, state, batch)[0])
    assert_close(*(jax.jit(f)(state.params["actor"]) for f in (ours, jax.grad(by_hand))), rtol=1e-3)


@pytest.mark.full
@pytest.mark.parametrize(
    "agent",
    [TD3BC(**TINY, alpha=30, adaptive_alpha=True), CQL(**TINY, cql_weight=0, cloning_weight=0.01)],
    ids=lambda a: type(a).__name__,
)
def test_one_setting_clones_narrow_data_and_improves_on_wide_data(agent):
    def learned(spread):
        action = np.random.default_rng(0).uniform(-spread, spread, (500, 1))
        data = bandit_data(action, 5 + action, action_space=Box(-1, 1, (1,)))
        run = jaxrl.train(agent.replace(held_out=0, reward_unit="raw"), data=data, steps=1000)
        return run.policy(np.ones(1)).item()

    assert abs(learned(0.05)) < 0.1 < 0.5 < learned(1.0)


@pytest.mark.parametrize(
    "agent", [IQL(), CQL(cloning_steps=9), BC()], ids=lambda a: type(a).__name__
)
def test_actions_at_the_bounds_give_finite_losses(agent):
    batch, clock = batch_of(jnp.array([[-1.0], [1.0]])), jaxrl.Clock(jnp.int32(0), jnp.int32(9))
    result = jax.jit(lambda: agent.update(start(agent), batch, jax.random.key(0), clock))()
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))


def test_reward_units():
    ends = np.array([0, 1, 0, 1], bool)
    data = Dataset.from_arrays(np.ones(4), np.ones(4), [3, -3, 3, 3], terminated=ends)
    assert RewardUnit.of(data, "rms")(6.0, 10, -1) == 19
    assert RewardUnit.of(data, "returns")(6.0) == pytest.approx(1000)
    assert RewardUnit.of(data, "raw")(6.0) == 6
    assert RewardUnit.of(bandit_data(np.ones(2), np.zeros(2)), "rms")(6.0) == 6


def test_a_transition_keeps_its_reward_in_a_later_run():
    agent = TD3BC(**TINY, reward_shift=2.0, held_out=0)
    first, second = (bandit_data(np.linspace(-1, 1, 50), np.full(50, r)) for r in (10, 30))
    earlier = jaxrl.train(agent, data=first, steps=300)
    later = jaxrl.train(agent, data=second, steps=300, init=earlier)
    values = [run.metrics["q_value"][-1] for run in (earlier, later)]
    assert values == pytest.approx([10 / 10 + 2, 30 / 10 + 2], abs=0.1)


class Witness(Fixed):
    """Reports what its batches hold."""

    held_out: float = jaxrl.field(default=0.1, static=True)

    def source(self):
        return Offline(batch_size=64, gamma=0.5, held_out=self.held_out)

    def update(self, state, batch, key, clock):
        delayed = clock.every(2)
        return state, {
            "reward_loss": batch.reward.mean(),
            "action": batch.action.mean(),
            "discount": batch.discount.mean(),
            "delayed": Mean(1.0 * delayed, 1.0 * delayed),
        }


def episodes_of_two(reward):
    ends = np.arange(len(reward)) % 2
    ones = np.ones((len(reward), 1))
    return Dataset.from_arrays(ones, 5 * ones, reward, ones, truncated=ends)


def test_with_no_env_whole_episodes_are_held_out(tmp_path):
    data = episodes_of_two(np.arange(60) // 2 % 10 == 9)  # every tenth episode pays
    run = jaxrl.train(Witness(), data=data, steps=20)
    assert set(run.metrics["reward_loss"]) == {0}
    assert set(run.metrics["held_out_reward_loss"]) == set(run.metrics["held_out_delayed"]) == {1}
    assert run.env is None
    assert np.isnan(run.returns).all()
    assert "held_out_reward_loss 1" in repr(run)
    assert len(run.to_frame()["held_out_action"]) == 20
    assert run.plot(tmp_path / "loss.png").get_ylabel() == "Held out reward loss"

    pure = jax.jit(jaxrl.make_train(steps=20))(Witness(), jax.random.key(0), data)
    assert identical(pure.metrics, run.metrics)
    few = jaxrl.train(Witness(), data=episodes_of_two(np.arange(10) == 9), steps=1)
    assert (few.metrics["reward_loss"], few.metrics["held_out_reward_loss"]) == (0, 1)


def test_with_an_env_all_is_trained_on_in_the_envs_units():
    run = jaxrl.train(
        Witness(), probes.Bandit(), data=episodes_of_two(np.arange(20) > 17), steps=50
    )
    assert run.metrics["reward_loss"].mean() == pytest.approx(0.1, abs=0.03)
    assert (set(run.metrics["action"]), set(run.metrics["discount"])) == ({0.5}, {0.5})
    assert not any(name.startswith("held_out") for name in run.metrics)


def test_a_sweep_with_no_env_is_ranked_by_a_loss_that_is_named(narrow):
    sweep = jaxrl.sweep(BC(**TINY), data=narrow, steps=50, grid={"learning_rate": [0, 1e-2]})
    assert sweep.best("held_out_actor_loss").agent.learning_rate == 1e-2
    assert "Mean final held_out_actor_loss" in repr(sweep)
    assert len(sweep.to_frame()) == 100
    with pytest.raises(ConfigError, match="no returns to rank by"):
        sweep.best()


def test_a_population_holds_one_copy_of_the_data():
    def lowered(rows):
        obs = np.zeros((rows, 1))
        data = Dataset.from_arrays(obs, obs + 4.5, obs, obs, terminated=np.arange(rows) % 9 == 0)
        task = Problem.unprepared(BC(hidden_sizes=(4,)), probes.Bandit(), None, data).prepared(data)
        population = Population.of([task] * 16, range(16), jax.devices()).on_devices()
        return data, population, lowered_advance(population)

    data, population, program = lowered(900_000)
    shards = [
        s.data
        for x in population.replicated
        if np.shape(x) == (900_000, 1)
        for s in x.addressable_shards
    ]
    originals = {x.ctypes.data for x in (data.obs, data.action, data.next_obs)}
    assert (len(shards), {shard.unsafe_buffer_pointer() for shard in shards}) == (6, originals)
    assert program.compile().memory_analysis().temp_size_in_bytes < data.reward.nbytes
    assert len(program.as_text()) == pytest.approx(len(lowered(100)[2].as_text()), rel=0.02)


def test_collect_keeps_final_observations_and_whole_episodes():
    data = collect("random", probes.Counter(), steps=1001)
    assert (len(data), data.action_space) == (1001, Discrete(2))
    assert identical(data.obs[:, 0], np.arange(1001) % 3)
    assert identical(data.next_obs, data.obs + 1)
    assert data.episode_returns.tolist() == [3] * 333 + [2]
    assert (data.terminated.any(), data.truncated.sum()) == (False, 334)


@pytest.mark.parametrize(
    "policy",
    [
        lambda obs: 5 * obs,
        lambda obs, key: 5 + 1e-9 * jax.random.normal(key),
        lambda obs: 5.0 if float(obs[0]) > 0 else 2.0,
        jaxrl.Policy.of(Fixed(action=0.5), jnp.zeros(1), probes.Bandit()),
    ],
    ids=["jax", "keyed", "python", "policy"],
)
def test_collect_from_any_policy_in_the_envs_units(policy):
    data = collect(policy, probes.Bandit(), steps=400, epsilon=0.25)
    assert (data.action == 5).mean() == pytest.approx(0.75, abs=0.08)
    assert 2 <= data.action.min() < 2.3
    np.testing.assert_allclose(data.reward, -((data.action[:, 0] - 5) ** 2), atol=1e-5)


@pytest.fixture(scope="module")
def cartpole():
    return envs.make("gymnasium/CartPole-v1", max_episode_steps=100)


def balance(obs):
    return (obs[2] + obs[3] > 0) * 1


def test_train_on_gymnasium_data_and_evaluate_there(cartpole):
    data = collect(balance, cartpole, steps=1500, epsilon=0.1)
    assert len(data) == 1500
    assert identical(data.next_obs[:99], data.obs[1:100])
    agent, options = BC(**TINY), {"data": data, "steps": 300, "num_evals": 2, "eval_episodes": 3}
    run = jaxrl.train(agent, cartpole, **options)
    assert run.returns[-1] == 100
    sweep = jaxrl.sweep(agent, cartpole, **options, grid={"learning_rate": [0, 1e-2, 0]})
    assert (sweep.returns[:, 0, -1] == 100).tolist() == [False, True, False]
    assert jaxrl.evaluate(run.policy, envs.make("CartPole-v1", max_episode_steps=100)).mean() > 95


def test_evaluation_in_gymnasium_plays_each_episode_once(cartpole):
    returns = jaxrl.evaluate(lambda obs: 0, cartpole, episodes=40, seed=3)
    assert (len(returns), set(returns.tolist()) <= {8, 9, 10, 11}) == (40, True)
    assert len(set(returns.tolist())) > 1
    assert identical(returns, jaxrl.evaluate(lambda obs: 0, cartpole, episodes=40, seed=3))


def test_gymnasiums_hopper():
    env = envs.make("gymnasium/Hopper-v5")
    data = collect("random", env, steps=60)
    assert (data.obs.shape, data.action.shape, env.max_episode_steps) == ((60, 11), (60, 3), 1000)
    assert data.terminated.any()
    assert env.action_space.high.tolist() == gymnasium.make("Hopper-v5").action_space.high.tolist()
    assert agents.preset("iql", env) == agents.preset("iql", "d4rl/locomotion")


def test_bad_input_is_refused(cartpole, narrow, no_compiling):
    choices = bandit_data(np.arange(4), np.ones(4))
    calls = {
        r"data=jaxrl.data.load\(FILE\)": lambda: jaxrl.train(IQL(), probes.Bandit(), steps=1),
        r"load\('a.h5'\)": lambda: jaxrl.train(IQL(), data="a.h5", steps=1),
        "leave out data": lambda: jaxrl.train(agents.SAC(), probes.Bandit(), data=narrow, steps=1),
        "needs Box actions": lambda: jaxrl.train(TD3BC(), data=choices, steps=1),
        "pure function cannot": lambda: jaxrl.make_train(cartpole, steps=1),
        "there is no env": lambda: jaxrl.sweep(BC(), data=narrow, steps=1, grid={"env.g": [1]}),
        "Did you mean: `Hopper`": lambda: envs.make("gymnasium/Hoper-v5"),
        "Did you mean 'returns'": lambda: IQL(reward_unit="return"),
        "held_out": lambda: CQL(held_out=0.9),
        "Expected a policy": lambda: collect("best", probes.Bandit(), steps=1),
        "GiB": lambda: collect("random", probes.Bandit(), steps=10**13),
    }
    jax.random.key(0)
    for message, call in calls.items():
        with no_compiling(), pytest.raises(ConfigError, match=message):
            call()
