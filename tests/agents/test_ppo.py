import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from flax import nnx
from helpers import assert_close, collect, identical

import jaxrl
from jaxrl import ConfigError, agents, envs
from jaxrl.agents import PPO, presets
from jaxrl.agents.ppo import Sample
from jaxrl.envs import probes
from jaxrl.parts import networks, schedules
from jaxrl.sources import Rollout

SMALL = PPO(
    num_envs=8, rollout_length=16, num_minibatches=2, hidden_sizes=(16,), learning_rate=1e-2
)


class Torso(nn.Module):
    sizes: list

    @nn.compact
    def __call__(self, obs):
        x = jnp.concatenate([obs["cue"], obs["noise"]], axis=-1)
        return nn.relu(nn.LayerNorm()(nn.Dense(self.sizes[0])(x)))


class NnxTorso(nnx.Module):
    def __init__(self, width, rngs):
        self.layer = nnx.Linear(2, width, rngs=rngs)

    def __call__(self, obs):
        return nnx.relu(self.layer(obs["cue"]))


def test_the_preset_solves_cartpole():
    agent, steps = agents.preset("ppo", "CartPole-v1")
    sweep = jaxrl.sweep(agent, envs.make("CartPole-v1"), steps=steps, seeds=[70, 71, 72, 73])
    assert np.median(sweep.scores()) >= 475


def test_the_whole_loss_agrees_with_rlax():
    env, rng = envs.make("Acrobot-v1"), np.random.default_rng(0)
    state = SMALL.init(jax.random.key(0), jaxrl.Spec.of(env))
    params = jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape).astype("f"), state.params)
    obs, noise = rng.normal(size=(32, 6)).astype("f"), rng.normal(size=(3, 32)).astype("f")
    sample = Sample(
        obs, rng.integers(3, size=32), np.log(1 / 3) + 0.2 * noise[0], noise[1], noise[2]
    )

    def reference(params):
        policy, value = SMALL.predict(params, state.spec, obs)
        ratio = jnp.exp(rlax.softmax().logprob(sample.action, policy.logits) - sample.log_prob)
        return (
            rlax.clipped_surrogate_pg_loss(ratio, sample.advantage, 0.2)
            + SMALL.value_coef * rlax.l2_loss(value, sample.target).mean()
            + 0.3 * rlax.entropy_loss(policy.logits, jnp.ones(32))
        )

    agent = SMALL.replace(clip=0.2, entropy_coef=0.3)
    ours = jax.value_and_grad(lambda p: agent.loss(p, state.spec, sample, (0.0, 0))[0])
    assert_close(jax.jit(ours)(params), jax.jit(jax.value_and_grad(reference))(params))


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(0, 0, [16.525, 24.5, 30]), (1, 0, [6.4, 2, 30]), (0, 1, [14.5, 20, 30])],
)
def test_targets_bootstrap_at_a_limit_and_not_at_an_ending(terminated, truncated, expected):
    flags = jnp.array([0, terminated, 0], bool), jnp.array([0, truncated, 0], bool)
    rollout = Rollout(
        obs=(),
        action=(),
        reward=jnp.array([1.0, 2, 3]),
        next_obs=(),
        terminated=flags[0],
        truncated=flags[1],
    )
    agent = PPO(gamma=0.9, gae_lambda=0.5)
    _, target = agent.targets(rollout, jnp.array([0.0, 10, 20]), jnp.array([10.0, 20, 30]))
    np.testing.assert_allclose(target, expected, 1e-6)


def test_the_ratio_is_one_before_any_update():
    env = envs.make("Pendulum-v1", max_episode_steps=5)
    run = jaxrl.train(SMALL.replace(learning_rate=0, clip=1e-5), env, steps=512)
    assert run.state.agent.obs_normalizer.moments.count == 512
    assert run.metrics["clip_fraction"].max() == 0
    assert run.metrics["approx_kl"].max() < 1e-9


def test_the_policy_carries_its_normaliser():
    env = envs.make("Pendulum-v1", max_episode_steps=5)
    run = jaxrl.train(SMALL, env, steps=512)
    state, obs = run.state.agent, collect(env, 4)[0].obs[:, 0]
    moments = state.obs_normalizer.moments
    policy, _ = SMALL.predict(
        state.params, state.spec, (obs - moments.mean[None]) / moments.std[None]
    )
    assert_close(run.policy(obs), jnp.clip(2 * policy.mode(), -2, 2))


@pytest.mark.parametrize(
    "changes",
    [
        {"network": Torso([8]), "optimizer": functools.partial(optax.adamw, weight_decay=0.1)},
        {
            "network": nnx.bridge.to_linen(NnxTorso, 8),
            "learning_rate": optax.linear_schedule(1e-2, 0, 900),
        },
        {
            "critic_network": networks.MLP((4, 4), nn.elu),
            "optimizer": optax.rmsprop(3e-3),
            "learning_rate": PPO.learning_rate,
        },
        {
            "share_network": True,
            "max_grad_norm": None,
            "activation": nn.softplus,
            "learning_rate": schedules.Cosine(start=1e-2),
            "entropy_coef": schedules.Linear(start=0.1),
        },
    ],
    ids=["linen", "nnx", "finished-optimizer", "shared"],
)
def test_learns_with_a_users_own_parts(changes):
    assert jaxrl.train(SMALL.replace(**changes), probes.Match(), steps=10_000).returns[-1] > 0.95


def test_the_rate_reaches_zero_at_the_horizon_and_stays():
    train = jaxrl.make_train(probes.Match(), steps=256)
    end, _ = train.advance(SMALL, train.init(SMALL, jax.random.PRNGKey(0)), 2)
    assert identical(train.advance(SMALL, end, 3)[0].agent.params, end.agent.params)


def test_every_preset_is_reachable_and_valid():
    in_extras = "pgx/connect_four", "navix/Navix-DoorKey-8x8-v0", "moore"
    for key, table in presets._tables("ppo").items():
        assert "*" in key or key in (*envs.names(), *presets._FAMILIES, *in_extras)
        steps = table.pop("steps")
        assert agents.preset("ppo", key.split("|")[-1].replace("*", "other")) == (
            PPO(**table),
            steps,
        )
    assert agents.preset("PPO").agent == agents.preset("ppo", probes.Match()).agent == PPO()
    assert agents.preset("ppo", envs.make("Pendulum-v1")) == agents.preset("ppo", "Pendulum-v1")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"lerning_rate": 1}, "Did you mean 'learning_rate'"),
        ({"num_steps": 128}, "Did you mean 'rollout_length'"),
        ({"gamma": 1.01}, r"gamma=1.01 must be in \[0, 1\]"),
        ({"gamma": -1}, r"in \[0, 1\]"),
        ({"gamma": float("nan")}, r"in \[0, 1\]"),
        ({"gamma": jnp.array([0.5, 2])}, r"in \[0, 1\]"),
        ({"gamma": "0.9"}, "must be a number"),
        ({"learning_rate": -1e-3}, "0 or more"),
        ({"learning_rate": "3e-4"}, "must be a number"),
        ({"learning_rate": None}, "must be a number"),
        ({"num_envs": 4, "rollout_length": 128, "num_minibatches": 5}, "the 512 steps.*Try 4 or 8"),
        ({"num_envs": 0}, "1 or more"),
        ({"epochs": 2.5}, "whole number"),
        ({"hidden_sizes": 64}, "list of whole numbers"),
        ({"normalize_obs": "no"}, "True or False"),
        ({"activation": "rellu"}, "Did you mean 'relu'"),
        ({"network": "resnet"}, "Choose from: auto, mlp, cnn"),
        ({"network": Torso}, "module instance"),
        ({"optimizer": "adamm"}, "Did you mean 'adam"),
        ({"optimizer": optax.sgd(0.1), "learning_rate": 0.5}, "would do nothing"),
        ({"share_network": True, "critic_network": "mlp"}, "only one"),
    ],
)
def test_bad_fields_are_refused(fields, message):
    for make in PPO, PPO().replace:
        with pytest.raises(ConfigError, match=message):
            make(**fields)


def test_a_static_field_cannot_be_traced():
    with pytest.raises(ConfigError, match="epochs is static"):
        jax.vmap(lambda n: PPO(epochs=n).gamma)(jnp.arange(1, 3))


def test_a_subclass_keeps_each_fields_declaration():
    class Wide(PPO):
        num_envs: int = 64
        hidden_sizes = (256,)
        gamma: float = 0.9

    assert len(jax.tree.leaves(Wide())) == len(jax.tree.leaves(PPO()))
    assert (Wide().num_envs, Wide().hidden_sizes) == (64, (256,))
    with pytest.raises(ConfigError, match="gamma"):
        Wide(gamma=2)
