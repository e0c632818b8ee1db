"""The decisive test of each offline method beyond the first four, and what it needs of its data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, batches_of

import jaxrl
from jaxrl import Box, ConfigError, Spec, agents, envs
from jaxrl.agents import BC, CQL, CRR, FQL, IQL, RAVL, RLPD, SPOT, ReBRAC
from jaxrl.data import Dataset, collect
from jaxrl.envs import probes
from jaxrl.parts import dynamics, flows, losses
from jaxrl.sources import Mixed, Offline, Transitions

TINY = {"hidden_sizes": (32, 32), "batch_size": 128, "learning_rate": 3e-3, "held_out": 0}
RAW = TINY | {"reward_unit": "raw", "tau": 0.1, "learning_rate_decay": 1.0}
KEY, UNIT, ONES = jax.random.key(0), Box(-1, 1, (1,)), np.ones((2000, 1), np.float32)
full = pytest.mark.full


def two_episodes(order=slice(None)):
    """Three steps to a termination, and two to a time limit. The observation is the row."""
    obs, ends = np.arange(5.0)[:, None], np.eye(5, dtype=bool)
    columns = obs, obs / 10, obs[:, 0] + 1, obs + 1, ends[2], ends[4]
    return Dataset.from_arrays(*(x[order] for x in columns), action_space=UNIT)


def two_modes():
    """A bandit whose data is near -0.6, where it pays up to 0, and near 0.6, up to 1."""
    side = np.arange(2000) % 2
    action = 1.2 * side[:, None] - 0.6 + np.random.default_rng(0).normal(0, 0.07, (2000, 1))
    reward = side - 3 * (np.abs(action[:, 0]) - 0.6) ** 2
    return Dataset.from_arrays(ONES, action, reward, ONES, terminated=ONES, action_space=UNIT)


def q_of(run, obs, action):
    state = run.state.agent
    inputs = run.agent.inputs(state, jnp.asarray(obs))
    return run.agent.critic(state.spec).apply(state.params["critic"], inputs, action).mean(axis=0)


def test_a_sample_is_told_its_next_action_and_its_return_to_go():
    source = Offline(
        batch_size=64, gamma=0.5, held_out=0, with_extras=("next_action", "return_to_go")
    )
    (batch,) = batches_of(source, None, 1, data=two_episodes())
    row, extras = batch.obs[:, 0].astype(int), batch.extras
    assert set(row) == set(range(5))
    assert_close(extras["has_next_action"], np.array([1, 1, 0, 1, 0], bool)[row])
    assert_close(extras["next_action"][:, 0], np.float32([0.1, 0.2, 0.2, 0.4, 0.4])[row])
    assert_close(extras["return_to_go"], np.float32([2.75, 3.5, 3, 9, 10])[row])  # 5 goes on
    assert_close(extras["discount_sum"], np.float32([1.75, 1.5, 1, 2, 2])[row])


@full
def test_a_replayed_sample_has_no_return_to_go():
    env = probes.Constant(action_space=UNIT)
    sizes = {"batch_size": 8, "num_envs": 1, "buffer_size": 64, "warmup_steps": 2}
    source = Mixed(**sizes, gamma=0.5, with_extras=("return_to_go",))
    batch = batches_of(source, env, 4, data=collect("random", env, steps=20))[-1]
    assert batch.extras["discount_sum"].tolist() == [0] * 4 + [2] * 4


@pytest.mark.parametrize(
    ("agent", "named"),
    [
        (ReBRAC(), "next actions"),
        (CQL(calibrate=True), "whole episodes"),
        (RAVL(), "termination rule"),
    ],
)
def test_data_that_lacks_what_a_method_needs_is_refused(agent, named, no_compiling):
    shuffled = two_episodes([3, 1, 0, 2, 4])
    with no_compiling(), pytest.raises(ConfigError, match=named):
        jaxrl.train(agent, data=shuffled, steps=10)


def test_a_termination_rule_must_agree_with_the_data():
    dynamics.check_termination(lambda obs: obs[0] == 3, two_episodes())
    with pytest.raises(ConfigError, match="100% of the data's steps that do terminate"):
        dynamics.check_termination(lambda obs: obs[0] > 9, two_episodes())
    with pytest.raises(ConfigError, match="50% of the data's steps that do not"):
        dynamics.check_termination(lambda obs: obs[0] >= 3, two_episodes())
    with pytest.raises(ConfigError, match="hopper"):
        RAVL(termination="hoper")
    with pytest.raises(ConfigError, match="ids"):
        dynamics.Ensemble(spec=Spec(Box(0, 6, (2,), np.int32), UNIT))


@full
@pytest.mark.parametrize("task", ["Hopper", "Walker2d", "Ant"])
def test_the_named_rules_are_gymnasiums(task):
    data = collect("random", envs.make(f"gymnasium/{task}-v5"), steps=3000)
    assert data.terminated.sum() > 5
    assert np.array_equal(dynamics.terminated(task.lower(), data.next_obs), data.terminated)


@full
def test_rebrac_pays_for_leaving_the_next_action():
    """The actor clones an action of 0, at a squared distance of 0.25 from each of the data's."""
    action = (np.arange(2000) % 2 - 0.5)[:, None]
    data = Dataset.from_arrays(ONES, action, ONES, ONES, action_space=UNIT)
    agent = ReBRAC(**RAW, gamma=0.5, target_noise=0, actor_penalty=100, critic_penalty=2)
    run = jaxrl.train(agent, data=data, steps=2000)
    assert run.policy(ONES[0]) == pytest.approx(0, abs=0.05)
    # Q = 1 + 0.5 (Q(0) - 2 x 0.25), where Q(0) is whatever the critic makes of an unseen action.
    unseen = q_of(run, ONES[:1], jnp.zeros((1, 1))).item()
    assert run.metrics["q_value"][-1] == pytest.approx(0.75 + unseen / 2, abs=0.06)


@full
def test_crr_with_a_constant_weight_is_cloning():
    data, same = two_modes(), {"optimizer": "sgd", "learning_rate_decay": 0.0}
    crr, bc = CRR(**TINY, **same, inverse_temperature=0), BC(**TINY, **same)
    (batch,) = batches_of(Offline(batch_size=32, held_out=0), None, 1, data=data)
    state, clock = crr.init(KEY, Spec.of(data)), jaxrl.Clock(jnp.int32(0), jnp.int32(9))
    clone = bc.init(KEY, Spec.of(data)).replace(params=state.params["actor"])
    after = crr.update(state, batch, KEY, clock)[0].params["actor"]
    assert_close(after, bc.update(clone, batch, KEY, clock)[0].params)


@full
def test_spot_keeps_to_the_data_where_q_points_beyond_it():
    action = np.random.default_rng(0).uniform(0.1, 0.5, (2000, 1))
    data = Dataset.from_arrays(ONES, action, 1 + action, ONES, terminated=ONES, action_space=UNIT)
    free, held = (
        jaxrl.train(SPOT(**RAW, density_weight=x), data=data, steps=2000).policy(ONES[0])[0]
        for x in (0, 3)
    )
    assert free > 0.6
    assert 0.3 < held < 0.55  # at the better end of the data


@pytest.mark.parametrize("weight", [0.6, 0.8])
def test_under_total_variation_v_is_a_quantile_of_q(weight):
    q = values = jnp.linspace(0, 1, 501)
    loss = jax.vmap(lambda v: losses.dual_value_loss(q - v, weight, "total_variation"))(values)
    assert (q > values[loss.argmin()]).mean() == pytest.approx((1 - weight) / weight, abs=0.01)


@full
def test_iql_learns_the_dual_value():
    """Q is near 0 or 1, so the chi-squared V solves 0.6 x (1 + (0.5 - V) / 2) = 0.4."""
    agent = IQL(**RAW, value_objective="dual", dual_lambda=0.6)
    state = jaxrl.train(agent, data=two_modes(), steps=2000).state.agent
    value = agent.value(state.spec).apply(state.params["value"], agent.inputs(state, ONES[:1]))
    assert value[0] == pytest.approx(7 / 6, abs=0.05)


@full
def test_cal_ql_stays_above_the_returns_to_go_where_cql_does_not():
    env = envs.make("Pendulum-v1", max_episode_steps=50)
    steps = collect(lambda obs: jnp.clip(-0.5 * obs[2:], -2, 2), env, steps=5000)  # narrow data
    reward = 2 + steps.obs[:, 0]
    data = Dataset.from_arrays(
        steps.obs, steps.action, reward, steps.next_obs, None, steps.truncated
    )
    rewards = reward.reshape(-1, 50)
    to_go = np.stack([rewards[:, t:] @ 0.9 ** np.arange(50 - t) for t in range(50)], axis=1).ravel()

    def above(calibrate):
        agent = CQL(**RAW, gamma=0.9, cql_weight=5, num_actions=4, calibrate=calibrate)
        run = jaxrl.train(agent, env, data=data, steps=2000, num_evals=1)
        return np.mean(q_of(run, data.obs, data.action / 2) >= to_go)

    assert above(True) > 0.95
    assert above(False) < 0.05


@full
def test_cal_ql_goes_on_online_and_with_discrete_actions():
    env = probes.Constant()
    agent = CQL(**RAW, gamma=0.5, calibrate=True, online=True, warmup_steps=8, normalize_obs=False)
    run = jaxrl.train(agent, env, data=collect("random", env, steps=200), steps=500)
    assert 1.9 < run.metrics["q_value"][-1] < 4


@full
def test_a_gap_below_its_clip_moves_no_critic():
    def critic(**fields):
        run = jaxrl.train(CQL(**RAW, num_actions=2, **fields), data=two_modes(), steps=3)
        return run.state.agent.params["critic"]

    assert_close(critic(min_gap=1e3), critic(min_gap=-1e3, cql_weight=0))


def test_a_flow_carries_noise_along_its_velocity():
    assert_close(flows.integrate(lambda x, time: time[:, None], jnp.zeros((1, 1)), 4)[0, 0], 0.375)
    target = jnp.full((64, 2), 3.0)
    exact = flows.matching_loss(lambda x, time: (3 - x) / (1 - time[:, None]), target, KEY)
    assert exact == pytest.approx(0, abs=1e-4)


@full
def test_fql_keeps_both_modes_and_then_picks_the_better():
    def samples(weight):
        run = jaxrl.train(FQL(**RAW, distill_weight=weight), data=two_modes(), steps=3000)
        return run.policy(ONES, KEY)[:, 0], run.policy(ONES[0])[0]

    cloned, _ = samples(1e3)
    assert all(0.4 < np.mean(np.abs(cloned - mode) < 0.2) < 0.6 for mode in (-0.6, 0.6))
    improved, greedy = samples(0.03)
    assert np.mean(np.abs(improved - 0.6) < 0.2) > 0.9
    assert greedy == pytest.approx(0.6, abs=0.2)


@full
def test_the_model_learns_an_env_and_its_noise():
    rng = np.random.default_rng(0)
    obs, action = rng.uniform(-1, 1, (2, 4000, 1)).astype("f")
    next_obs = obs + action / 2 + rng.normal(0, 0.1, obs.shape)
    data = Dataset.from_arrays(obs, action, 100 * obs, next_obs, action > 0.5, action_space=UNIT)
    agent = RAVL(**RAW, num_critics=2, termination="learned", normalize_obs=False)
    state = jaxrl.train(agent, data=data, steps=2000).state.agent
    step = agent.predict(state, 0.4 * ONES, np.repeat([[-0.6], [0.8]], 1000, axis=0), KEY)
    assert step.next_obs.reshape(2, -1).mean(axis=1) == pytest.approx([0.1, 0.8], abs=0.03)
    assert step.next_obs[:1000].std() == pytest.approx(0.1, abs=0.02)
    assert step.reward.mean() == pytest.approx(40, abs=2)
    assert step.termination.reshape(2, -1).mean(axis=1) == pytest.approx([0, 1], abs=0.05)


class Plane(RAVL):
    """Knows the true dynamics: an action is a move, and a bump at (3, 3) pays up to 1."""

    def predict(self, state, obs, action, key):
        reward = jnp.exp(-jnp.square(obs + action - 3).sum(axis=1) / 8)
        return dynamics.Prediction(obs + action, reward, 0 * reward, 0 * reward)


@full
def test_ravl_stays_bounded_at_the_edge_of_reach_where_sac_does_not():
    starts = np.random.default_rng(0).uniform(-1, 1, (1000, 2))
    data = Dataset.from_arrays(
        starts, starts, 0 * starts[:, 0], starts, action_space=Box(-1, 1, (2,))
    )
    fields = {"real_ratio": 0, "normalize_obs": False, "num_models": 1, "learning_rate_decay": 0}

    def highest(num_critics):
        agent = Plane(**RAW | fields, horizon=4, num_critics=num_critics)
        return jaxrl.sweep(agent, data=data, steps=6000, seeds=4).metrics["q_value"].max(axis=-1)

    assert np.median(highest(num_critics=2)) > 1e4
    assert np.max(highest(num_critics=40)) < 300  # Rewards alone give at most 1 / (1 - gamma).


@full
def test_edacs_term_sums_the_cosines_between_the_critics_gradients():
    obs, action = np.random.default_rng(0).uniform(-1, 1, (2, 6, 2)).astype("f")
    ones = np.ones(6, np.float32)
    spec = Spec.of(Dataset.from_arrays(obs, action, ones, obs, action_space=Box(-1, 1, (2,))))
    agent = RAVL(hidden_sizes=(8,), activation="tanh", num_critics=3)
    state = agent.init(KEY, spec)
    params = state.params["critic"]
    batch = Transitions(
        obs=obs, action=action, reward=ones, next_obs=obs, discount=ones, weight=ones
    )
    slopes = jax.jacobian(lambda a: agent.critic(spec).apply(params, obs, a).sum(axis=1))(action)
    unit = slopes / np.linalg.norm(slopes, axis=-1, keepdims=True)
    cosines = [(unit[i] * unit[j]).sum(axis=1) for i in range(3) for j in range(3) if i != j]
    plain, diverse = (
        agent.replace(diversity_weight=eta).critic_loss(params, state, batch, KEY)[0]
        for eta in (None, 5.0)
    )
    np.testing.assert_allclose(2 * (diverse - plain), 5 * sum(cosines).mean() / (3 - 1), rtol=1e-3)


def test_a_backup_without_entropy():
    spec, keys = Spec.of(two_modes()), jax.random.split(KEY)
    agent = RLPD(hidden_sizes=(4,), num_critics=2, backup_entropy=False)
    state = jax.jit(agent.init, static_argnums=1)(KEY, spec)

    @jax.jit
    def bonuses(state):
        given = state.params["actor"], state.params["critic"], ONES[:8]
        return [
            agent.value_with_bonus(state, *given, k)[0] - agent.q_and_entropy(spec, *given, k)[0]
            for k in (keys, keys[:1])
        ]

    of_target, of_actor = bonuses(state)
    assert not of_target.any()
    assert of_actor.all()


def published(agent, name):
    return agents.preset(agent, name, hardware="accelerator")


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("hopper-medium-v2", "d4rl/locomotion"),
        ("walker2d_medium_replay-v2.hdf5", "d4rl/locomotion"),
        ("mujoco/halfcheetah/expert-v0", "d4rl/locomotion"),
        ("gymnasium/Ant-v5", "d4rl/locomotion"),
        ("antmaze-large-play-v2", "d4rl/antmaze"),
        ("D4RL/antmaze/umaze-v1", "d4rl/antmaze"),
        ("brax/hopper", "brax/ant"),
    ],
)
def test_a_data_sets_name_finds_its_preset(name, table):
    for agent in "iql", "cql", "td3bc", "rlpd", "bc":
        assert agents.preset(agent, name) == agents.preset(agent, table)
        assert published(agent, name) == published(agent, table)
        assert (published(agent, name).steps > 10**5) == table.startswith("d4rl")


def test_the_d4rl_presets_are_the_references():
    walking, maze = (published("cql", f"d4rl/{x}").agent for x in ("locomotion", "antmaze"))
    assert (walking.hidden_sizes, walking.cloning_steps) == ((256,) * 3, 40_000)
    assert (maze.critic_sizes, maze.min_gap) == ((256,) * 5, -200)
    assert not published("rlpd", "antmaze-umaze-v2").agent.backup_entropy
    assert published("ravl", "walker2d-medium-v2").agent.termination == "walker2d"
    assert published("rebrac", "halfcheetah-medium-v2").agent.actor_penalty == 0.001


@full
def test_d4rls_walker_is_warned_of_the_newer_friction(tmp_path):
    env = envs.make("gymnasium/Walker2d-v5")
    collect("random", env, steps=50).save(file := tmp_path / "walker2d_medium-v2.hdf5")
    train = functools.partial(
        jaxrl.train, BC(), data=jaxrl.data.load(file), steps=1, eval_episodes=1
    )
    with pytest.warns(UserWarning, match="friction"):
        train(env)
    train(envs.make("gymnasium/Walker2d-v5", xml_file="walker2d.xml"))
