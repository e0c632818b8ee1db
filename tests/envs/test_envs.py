import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, collect, matrix

import jaxrl
from jaxrl import Box, ConfigError, Discrete, agents, envs
from jaxrl.envs import probes

KEY = jax.random.key(0)
QUICK = [
    "CartPole-v1",
    "Pendulum-v1",
    "FrozenLake-misc",
    "Breakout-MinAtar",
    "UmbrellaChain-bsuite",
]


def gymnax_names():
    return [name for name in envs.names() if name in gymnax.registered_envs]


@pytest.mark.parametrize("name", gymnax_names())
def test_every_gymnax_env_follows_the_protocol(name):
    env = envs.make(name)
    envs.check(env)
    assert env.name == name
    assert env.max_episode_steps == gymnax.make(name)[1].max_steps_in_episode


@pytest.mark.parametrize("name", matrix([n for n in envs.names() if "brax/" not in n], QUICK, ()))
def test_the_preset_trains_on_every_gymnax_env(name):
    agent = agents.preset("ppo", name).agent.replace(
        num_envs=4, rollout_length=8, num_minibatches=2
    )
    run = jaxrl.train(agent, envs.make(name), steps=64, eval_episodes=2)
    assert np.isfinite([*run.returns, *run.metrics["value_loss"]]).all()


@pytest.mark.parametrize(
    "name", matrix([n for n in envs.names() if "brax/" in n], ["brax/hopper"], ())
)
def test_every_brax_env_follows_the_protocol(name):
    env = envs.make(name)
    envs.check(env)
    assert env.action_space == Box(-1, 1, (env.unwrapped.action_size,))


@pytest.mark.parametrize(
    "backend", matrix(["spring", "positional", "generalized", "mjx"], ["spring"], ())
)
def test_brax_episodes_end_and_start_afresh(backend):
    env = envs.make("brax/inverted_pendulum", backend=backend)
    assert env.unwrapped.backend == backend
    rollout, _ = collect(env, 1000, agent=Fixed(action=1.0))
    ended = np.asarray(rollout.terminated[:-1])
    starts = np.asarray(rollout.obs[1:])[ended]
    assert len(np.unique(starts, axis=0)) == len(starts) >= 100
    assert (np.abs(starts[:, 1]) <= 0.011).all()
    assert (np.abs(np.asarray(rollout.next_obs[:-1])[ended][:, 1]) > 0.2).all()


@pytest.mark.parametrize(
    "backend", matrix(["spring", "positional", "generalized", "mjx"], ["spring"], ())
)
def test_a_sweep_runs_on_brax(backend):
    agent = agents.PPO(num_envs=2, rollout_length=16, num_minibatches=2, hidden_sizes=(8,))
    env = envs.make("brax/inverted_pendulum", backend=backend, max_episode_steps=20)
    sweep = jaxrl.sweep(agent, env, steps=64, seeds=2, eval_episodes=2)
    assert ((sweep.returns >= 1) & (sweep.returns <= 20)).all()
    assert sweep.best().policy(np.zeros(4)).shape == (1,)


@pytest.mark.parametrize(("limit", "terminated"), [(100, [99]), (20, [])])
def test_discounting_chain_ends_once_every_chain_has_paid(limit, terminated):
    rollout, _ = collect(envs.make("DiscountingChain-bsuite", max_episode_steps=limit), 100)
    assert np.flatnonzero(rollout.terminated).tolist() == terminated


@pytest.mark.full
def test_brax_fluid_forces_move_the_swimmer():
    rollout, _ = collect(envs.make("brax/swimmer"), 20, agent=Fixed(action=1.0))
    assert np.isfinite(rollout.next_obs).all()
    assert np.abs(rollout.reward).max() > 0.01


def test_brax_gravity_is_traced():
    def swing(gravity):
        env = envs.make("brax/inverted_pendulum", backend="spring", gravity=gravity)
        return collect(env, 20)[0].next_obs[-1, 0, 3]

    weak, strong = np.abs(jax.vmap(swing)(jnp.array([1.0, 20.0])))
    assert strong > 2 * weak


@pytest.mark.parametrize("changes", [{}, {"length": 1.0}, {"masspole": 0.5, "masscart": 2}])
def test_cartpole_steps_as_gymnasiums(changes):
    env, peer = envs.make("CartPole-v1", **changes), gymnasium.make("CartPole-v1").unwrapped
    vars(peer).update(changes)
    peer.total_mass, peer.polemass_length = (
        peer.masspole + peer.masscart,
        peer.masspole * peer.length,
    )
    obs, state = env.reset(KEY)
    peer.reset()
    for action in [0, 1] * 3 + [1] * 100:
        peer.state = np.array(obs, float)
        obs, state, reward, terminated, _ = env.step(KEY, state, action)
        expected, *rest = peer.step(action)
        np.testing.assert_allclose(obs, expected, atol=1e-5)
        assert [reward, terminated] == rest[:2]
        if terminated:
            break
    assert terminated


def test_pendulum_steps_as_gymnasiums():
    env, peer = envs.make("Pendulum-v1"), gymnasium.make("Pendulum-v1").unwrapped
    _, state = env.reset(KEY)
    step = jax.jit(env.step)
    for count, action in enumerate(np.random.default_rng(0).uniform(-2, 2, (200, 1)), 1):
        peer.state = np.array([state.theta, state.theta_dot], float)
        obs, state, reward, terminated, truncated = step(KEY, state, action)
        expected, expected_reward, *_ = peer.step(action)
        np.testing.assert_allclose([*obs, reward], [*expected, expected_reward], atol=1e-4)
        assert (terminated, truncated) == (False, count == 200)


def test_keywords_reach_parameters_and_constructors():
    assert envs.make("Catch-bsuite", rows=6).observation_space.shape == (6, 5)
    assert envs.make("DeepSea-bsuite", size=4).max_episode_steps == 4
    assert envs.make("CartPole-v1", max_steps_in_episode=7).max_episode_steps == 7
    assert envs.make("Pendulum-v1", max_torque=3).action_space == Box(-3, 3, (1,))


def test_an_env_made_twice_is_one_program():
    for name, options in [
        ("CartPole-v1", {"length": 1}),
        ("brax/hopper", {"max_episode_steps": 1e3}),
    ]:
        assert jax.tree.structure(envs.make(name)) == jax.tree.structure(envs.make(name, **options))


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("Cartpole", {}, "Did you mean 'CartPole-v1'"),
        ("hopper", {}, "Did you mean 'brax/hopper'"),
        ("brax/hoper", {}, "Did you mean 'brax/hopper'"),
        ("CartPole-v1", {"lenght": 1.0}, "Did you mean 'length'"),
        ("CartPole-v1", {"length": "long"}, "must be a number"),
        ("CartPole-v1", {"total_mass": 3.0}, "follows from"),
        ("CartPole-v1", {"max_episode_steps": 0}, "1 or more"),
        ("MemoryChain-bsuite", {"memory_length": 2.5}, "constant int"),
        ("Snake-misc", {"height": 1}, "cannot be built"),
        ("brax/hopper", {"backend": "sprung"}, "Did you mean 'spring'"),
        ("brax/hopper", {"ctrl_cost": 1}, "Did you mean 'ctrl_cost_weight'"),
        ("brax/swimmer", {"backend": "spring"}, "cannot be built"),
    ],
)
def test_make_refuses(name, params, message):
    with pytest.raises(ConfigError, match=message):
        envs.make(name, **params)


def faulty(**overrides):
    return type("Faulty", (probes.Constant,), overrides)()


def stepping(*result):
    return faulty(step=lambda self, key, state, action: result)


ONE = np.ones(1)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (stepping(ONE, 0, ONE, False, False), r"reward of shape \(1,\)"),
        (stepping(ONE, 0, 1.0, ONE > 0, False), r"terminated of shape \(1,\)"),
        (stepping(ONE, 0, 1.0, False, {}), "truncated of dict"),
        (stepping(ONE, 0, 1.0, False), "returned 4 value"),
        (stepping(np.ones(2), 0, 1.0, False, False), r"step returned obs of shape \(2,\)"),
        (stepping({"x": ONE}, 0, 1.0, False, False), "observation shaped"),
        (stepping(ONE, 0.5, 1.0, False, False), "int32 .* after reset, but float32"),
        (stepping(ONE, (0, 0), 1.0, False, False), "state shaped"),
        (faulty(reset=lambda self, key: ONE), "must return"),
        (faulty(step=lambda self, key, state, action: 1 if action else 0), "cannot be traced"),
        (faulty(observation_space=Box(0, 9, (1,), np.int32)), "as float32"),
        (faulty(observation_space=gymnasium.spaces.Discrete(2)), "must be a jaxrl.Box"),
        (probes.Constant(action_space={"a": Discrete(2)}), "action_space is"),
        (jaxrl.Env(), "no observation_space"),
        ("CartPole-v1", r"envs.make\('CartPole-v1'\)"),
        (gymnax.make("CartPole-v1")[0], "from_gymnax"),
    ],
)
def test_a_faulty_env_is_refused_before_compiling(env, message, no_compiling):
    with no_compiling(), pytest.raises(ConfigError, match=message):
        jaxrl.train(agents.PPO(), env, steps=10_000)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Box(1, 0),
        lambda: Box([0, 0], 1, (3,)),
        lambda: Discrete(0),
        lambda: jaxrl.MultiDiscrete(3),
    ],
)
def test_a_faulty_space_is_refused(make):
    with pytest.raises(ConfigError):
        make()
