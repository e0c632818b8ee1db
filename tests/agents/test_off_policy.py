"""The losses and settings of SAC, TD3, DQN and PQN. Losses are compared with rlax's."""

import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from helpers import assert_close, identical
from scipy import stats

import jaxrl
from jaxrl import Box, Clock, ConfigError, Discrete, Spec, agents, envs
from jaxrl._loop import warm_start
from jaxrl.agents import DQN, PQN, SAC, TD3
from jaxrl.envs import probes
from jaxrl.parts import actors, critics, losses
from jaxrl.sources import Rollout, Transitions

KEY = jax.random.key(0)
DISCRETE, BOX = Spec(Box(shape=(3,)), Discrete(4)), Spec(Box(shape=(3,)), Box(-1, 1, (2,)))


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def batch_for(spec):
    return Transitions(
        obs=normal(16, 3),
        action=jnp.arange(16) % 4 if spec is DISCRETE else jnp.tanh(normal(16, 2, seed=1)),
        reward=normal(16, seed=2),
        next_obs=normal(16, 3, seed=3),
        discount=0.9 * (jnp.arange(16) % 3 > 0),
        weight=jnp.linspace(0.5, 1, 16),
    )


def scrambled(agent, spec):
    """A state whose every weight, in online and target networks, is a different random number."""
    state, seeds = jax.eval_shape(lambda: agent.init(KEY, spec)), iter(range(1000))
    state = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), state)
    if hasattr(state, "reward_unit"):
        state = state.replace(reward_unit=state.reward_unit.init())
    weights = {"params": state.params, "target_params": state.target_params}
    return state.replace(**jax.tree.map(lambda x: normal(*x.shape, seed=next(seeds)) / 2, weights))


def update(agent, state, number=0):
    clock = Clock(jnp.int32(0), jnp.int32(10), jnp.int32(number))
    return jax.jit(type(agent).update)(agent, state, batch_for(state.spec), KEY, clock)


@pytest.mark.parametrize(("mean", "expected"), [(0, -0.9189), (10, 17.6948), (20, 37.6948)])
def test_a_squashed_log_probability_stays_finite(mean, expected):
    def at_the_mean(mean, log_std):
        return actors.SquashedNormal(mean, log_std).log_prob_before_tanh(mean)[0]

    def of_a_sample(mean, log_std):
        return actors.SquashedNormal(mean, log_std).sample_and_log_prob(seed=KEY)[1][0]

    parameters = jnp.full((1, 1), mean, jnp.float32), jnp.zeros((1, 1))
    assert at_the_mean(*parameters) == pytest.approx(expected, abs=1e-4)
    for function in at_the_mean, of_a_sample:
        assert np.isfinite(jax.grad(function, (0, 1))(*parameters)).all()


def test_actions_at_the_bounds_give_a_finite_loss():
    def loss(mean):
        policy = actors.SquashedNormal(mean, jnp.zeros((1, 2)))
        return -policy.log_prob(jnp.array([[-1.0, 1.0]]))[0]

    value, gradient = jax.value_and_grad(loss)(jnp.zeros((1, 2)))
    assert np.isfinite(value)
    assert gradient[0, 0] > 0 > gradient[0, 1]


def test_a_squashed_sample_has_the_density_of_a_change_of_variables():
    mean, log_std = normal(50, 2) / 2, normal(50, 2, seed=1) / 4 - 1
    policy = actors.SquashedNormal(mean, log_std)
    action, log_prob = policy.sample_and_log_prob(seed=KEY)
    expected = stats.norm.logpdf(np.arctanh(action), mean, np.exp(log_std)) - np.log1p(-(action**2))
    assert_close((log_prob, policy.log_prob(action)), [expected.sum(axis=1)] * 2, atol=1e-4)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(0, 0, [16.525, 24.5, 30]), (1, 0, [6.4, 2, 30]), (0, 1, [14.5, 20, 30])],
)
def test_q_lambda_is_not_off_by_one(terminated, truncated, expected):
    flags = jnp.array([0, terminated, 0], bool), jnp.array([0, truncated, 0], bool)
    target = losses.q_lambda(jnp.array([1.0, 2, 3]), jnp.array([10.0, 20, 30]), *flags, 0.9, 0.5)
    np.testing.assert_allclose(target, expected, 1e-6)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(0, 0, [10.855, 11.9, 12]), (1, 0, [6.4, 2, 12]), (0, 1, [10.45, 11, 12])],
)
def test_pqns_traces_stop_at_either_end_of_an_episode(terminated, truncated, expected):
    class Told(PQN):
        def values(self, params, state, obs):
            return jnp.full((len(obs), 4), 10.0)

        def loss(self, params, state, obs, action, target):
            return 0.0, {f"target{step}": (target * (action == step)).sum() for step in range(3)}

    agent = Told(gamma=0.9, q_lambda=0.5, num_envs=1, rollout_length=3, num_minibatches=1)
    rollout = Rollout(
        obs=normal(3, 1, 3),
        action=jnp.arange(3)[:, None],
        reward=jnp.array([[1.0], [2], [3]]),
        next_obs=normal(3, 1, 3),
        terminated=jnp.array([[0], [terminated], [0]], bool),
        truncated=jnp.array([[0], [truncated], [0]], bool),
        extras=jnp.full((3, 1), 10.0),
    )
    clock = Clock(jnp.int32(0), jnp.int32(10))
    _, metrics = agent.update(agent.init(KEY, DISCRETE), rollout, KEY, clock)
    np.testing.assert_allclose([metrics[f"target{step}"] for step in range(3)], expected, 1e-6)


def test_q_lambda_is_rlaxs():
    reward, ahead, ended = normal(30), normal(30, seed=1), normal(30, seed=2) > 1
    target = losses.q_lambda(reward, ahead, ended, jnp.zeros(30, bool), 0.9, 0.7)
    assert_close(target, rlax.lambda_returns(reward, 0.9 * ~ended, ahead, 0.7))


@pytest.mark.parametrize(("double", "huber_delta"), [(True, None), (False, 0.5)])
def test_dqns_loss_and_gradient_are_rlaxs(double, huber_delta):
    agent = DQN(hidden_sizes=(8,), double=double, huber_delta=huber_delta)
    state, b = scrambled(agent, DISCRETE), batch_for(DISCRETE)

    def reference(params):
        now = agent.values(params, state, b.obs), b.action, b.reward, b.discount
        ahead = [agent.values(p, state, b.next_obs) for p in (state.target_params, params)]
        if double:
            return (b.weight * rlax.l2_loss(jax.vmap(rlax.double_q_learning)(*now, *ahead))).mean()
        return (b.weight * rlax.huber_loss(jax.vmap(rlax.q_learning)(*now, ahead[0]), 0.5)).mean()

    ours = jax.jit(jax.value_and_grad(lambda params: agent.loss(params, state, b)[0]))
    assert_close(ours(state.params), jax.jit(jax.value_and_grad(reference))(state.params))


def test_dueling_advantages_are_centred():
    agent = DQN(hidden_sizes=(), dueling=True)
    state, obs = scrambled(agent, DISCRETE), normal(5, 3)
    head = state.params["params"]["state_value"]
    expected = obs @ head["kernel"][:, 0] + head["bias"][0]
    assert_close(agent.values(state.params, state, obs).mean(axis=1), expected)


def test_a_hard_target_is_a_copy_made_each_period():
    agent = DQN(hidden_sizes=(8,), target_period=3)
    state = scrambled(agent, DISCRETE)
    assert identical(update(agent, state, 1)[0].target_params, state.target_params)
    after = update(agent, state, 2)[0]
    assert identical(after.target_params, after.params)


@pytest.mark.parametrize("agent", [DQN, PQN])
def test_epsilon_falls_and_then_holds(agent):
    agent = agent(epsilon_start=0.9, epsilon_end=0.1, epsilon_fraction=0.5)
    assert_close(agent.epsilon(jnp.array([0, 0.25, 0.5, 1])), np.array([0.9, 0.5, 0.1, 0.1]))


def test_epsilon_is_the_share_of_random_actions():
    values = jnp.tile(jnp.array([[0.0, 0, 1, 0]]), (40_000, 1))
    drawn = np.bincount(actors.epsilon_greedy(values, 0.4, KEY)) / 40_000
    np.testing.assert_allclose(drawn, [0.1, 0.1, 0.7, 0.1], atol=0.01)


def test_discrete_sacs_losses_are_the_papers():
    agent = SAC(hidden_sizes=(8,), target_entropy=0.3)
    state, b = scrambled(agent, DISCRETE), batch_for(DISCRETE)
    fixed, actor, critic = state.params, agent.actor(DISCRETE), agent.critic(DISCRETE)
    temperature = agent.temperature * jnp.exp(fixed["temperature"])

    def soft_value(actor_params, critic_params, obs):
        log_p = actor.apply(actor_params, obs).logits
        least = critic.apply(critic_params, obs).min(axis=0)
        return (jnp.exp(log_p) * (least - temperature * log_p)).sum(axis=1)

    def critic_loss(params):
        ahead = soft_value(fixed["actor"], state.target_params, b.next_obs)
        q = critic.apply(params, b.obs)[:, jnp.arange(16), b.action]
        errors = [jax.vmap(rlax.td_learning)(each, b.reward, b.discount, ahead) for each in q]
        return sum((b.weight * rlax.l2_loss(error)).mean() for error in errors)

    def actor_loss(params):
        return -soft_value(params, fixed["critic"], b.obs).mean()

    keys = jax.random.split(KEY)
    grads, _ = jax.jit(jax.grad(agent.critic_loss, has_aux=True))(fixed, state, b, keys)
    assert_close(grads["critic"], jax.jit(jax.grad(critic_loss))(fixed["critic"]))
    grads, metrics = jax.jit(jax.grad(agent.actor_loss, has_aux=True))(fixed, state, b, KEY)
    assert_close(grads["actor"], jax.jit(jax.grad(actor_loss))(fixed["actor"]))
    assert_close(grads["temperature"], metrics["entropy"] - 0.3)


@pytest.mark.parametrize(("space", "wanted"), [(Box(2, 6, (1,)), -0.5), (Discrete(7), 1.2)])
def test_the_temperature_steers_to_the_target_entropy(space, wanted):
    agent = SAC(hidden_sizes=(16,), learning_rate=1e-2, warmup_steps=100, target_entropy=wanted)
    run = jaxrl.train(agent, probes.Bandit(action_space=space), steps=3000, num_logs=6)
    assert run.metrics["entropy"][-1] == pytest.approx(wanted, abs=0.1)


def test_a_fixed_temperature_stays():
    agent = SAC(hidden_sizes=(8,), learn_temperature=False)
    state = scrambled(agent, BOX)
    assert update(agent, state)[0].params["temperature"] == state.params["temperature"]


def test_a_target_is_the_least_of_a_random_pair():
    values, keys = jnp.arange(4.0)[:, None], jax.random.split(KEY, 20_000)
    least = jax.vmap(lambda key: critics.pessimistic(values, key)[0])(keys).astype(int)
    np.testing.assert_allclose(np.bincount(least) / 20_000, [3 / 6, 2 / 6, 1 / 6], atol=0.015)


@pytest.mark.parametrize("num_critics", [1, 2])
def test_td3s_target_is_the_least_of_the_target_critics(num_critics):
    agent = TD3(hidden_sizes=(8,), num_critics=num_critics, target_noise=9, target_noise_clip=0)
    state, b = scrambled(agent, BOX), batch_for(BOX)
    critic, target = agent.critic(BOX).apply, state.target_params
    ahead = critic(
        target["critic"], b.next_obs, agent.actor(BOX).apply(target["actor"], b.next_obs)
    )
    errors = [
        jax.vmap(rlax.td_learning)(q, b.reward, b.discount, ahead.min(axis=0))
        for q in critic(state.params["critic"], b.obs, b.action)
    ]
    expected = sum((b.weight * rlax.l2_loss(error)).mean() for error in errors)
    assert_close(agent.critic_loss(state.params["critic"], state, b, KEY)[0], expected)


def test_td3_delays_the_actor_and_the_targets():
    agent = TD3(hidden_sizes=(8,), tau=0.25)
    state = scrambled(agent, BOX)
    first, second = update(agent, state, 0)[0], update(agent, state, 1)[0]
    assert identical(first.params["actor"], state.params["actor"])
    assert identical(first.target_params, state.target_params)
    assert not identical(second.params["actor"], state.params["actor"])
    moved = optax.incremental_update(second.params, state.target_params, 0.25)
    assert_close(second.target_params, moved)


def test_ddpg_learns():
    agent = TD3(num_critics=1, policy_delay=1, target_noise=0, exploration_noise=0.5)
    run = jaxrl.train(agent, probes.Bandit(), steps=5000)
    assert run.policy(np.ones(1))[0] == pytest.approx(5, abs=0.2)


class Features(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.relu(nn.Dense(8)(obs))


class Joint(nn.Module):
    @nn.compact
    def __call__(self, obs, action):
        return nn.relu(nn.Dense(8)(obs) * nn.Dense(8)(action))


@pytest.mark.parametrize("fields", [{}, {"network": Features()}, {"critic_network": Joint()}])
def test_each_critic_has_its_own_weights_and_sees_the_action(fields):
    agent, b = SAC(num_critics=5, layer_norm=True, hidden_sizes=(8,), **fields), batch_for(BOX)
    params = jax.jit(agent.init, static_argnums=1)(KEY, BOX).params["critic"]
    q, other = (agent.critic(BOX).apply(params, b.obs, a) for a in (b.action, -b.action))
    assert len(np.unique(q, axis=0)) == 5
    assert (q != other).any(axis=1).all()


@pytest.mark.parametrize("agent", [DQN, PQN, SAC])
def test_minatar_gets_a_cnn(agent):
    spec = Spec.of(envs.make("Breakout-MinAtar"))
    params = jax.eval_shape(lambda: agent().init(KEY, spec)).params
    assert (3, 3, 4, 16) in [leaf.shape for leaf in jax.tree.leaves(params)]


@pytest.mark.parametrize(
    ("agent", "space", "message"),
    [
        (DQN, Box(-1, 1, (1,)), "DQN needs Discrete actions"),
        (PQN, Box(-1, 1, (1,)), "PQN needs Discrete actions"),
        (TD3, Discrete(2), "TD3 needs Box actions"),
        (TD3, Box(shape=(1,)), "TD3 needs bounded actions"),
        (SAC, Box([0, 0], [1, np.inf]), "SAC needs bounded actions"),
    ],
)
def test_an_action_space_that_cannot_be_served_is_refused(agent, space, message, no_compiling):
    with no_compiling(), pytest.raises(ConfigError, match=message):
        jaxrl.train(agent(), probes.Constant(action_space=space), steps=5000)


def test_a_field_that_defaults_to_none_takes_one_value():
    with pytest.raises(ConfigError, match="target_entropy has shape"):
        jaxrl.train(SAC(target_entropy=np.ones(2)), probes.Bandit(), steps=5000)


@pytest.mark.parametrize("name", agents.names())
def test_every_preset_builds_and_names_an_env(name):
    for pattern in agents.presets._tables(name):
        families = "mujoco", "dm_control", "atari", "simba", "wsrl", "moore", "pgx/tic_tac_toe"
        families += "jumanji/TSP-v1", "pgx/connect_four", "navix/Navix-DoorKey-8x8-v0"
        assert "*" in pattern or "d4rl/" in pattern or pattern in (*envs.names(), *families)
        agent, steps = agents.preset(name, pattern.split("|")[0])
        limit = 1 if name == "token_grpo" else 1000  # A completion is one step.
        source = agent.source().for_env(probes.Constant(max_episode_steps=limit))
        assert steps // source.steps_per_iteration > source.idle_iterations


@pytest.mark.parametrize(
    ("env", "family"),
    [
        ("gymnasium/HalfCheetah-v5", "mujoco"),
        ("envpool/HumanoidStandup-v5", "mujoco"),
        ("gymnasium/InvertedPendulum-v4", "mujoco"),
        ("gymnasium/AntMaze_UMaze-v5", None),
        ("gymnasium/ALE/Pong-v5", None),
        ("gymnasium/ale_py:PongNoFrameskip-v4", None),
        ("envpool/Pong-v5", "atari"),
        ("envpool/CartPole-v1", None),
    ],
)
def test_an_env_is_known_by_its_family(env, family):
    assert all(agents.preset(name, env).steps for name in agents.names())
    assert agents.presets._title({"atari": {}, "mujoco": {}}, env) == family


def test_weights_that_another_activation_would_misread_are_refused():
    state = types.SimpleNamespace(agent=scrambled(DQN(), DISCRETE), steps=1)
    earlier = types.SimpleNamespace(agent=DQN(activation="tanh"), state=state, failure=None)
    with pytest.raises(jaxrl.ConfigError, match=r"trained with activation='tanh'.*'relu'"):
        warm_start.weights_of(earlier, DQN())
