"""Surrogates, and the critic-free agent with its groups."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed, assert_close, identical

import jaxrl
from jaxrl import ConfigError, envs
from jaxrl.agents import DPO, GRPO, MDPO, PPO
from jaxrl.agents.on_policy.grpo import Sample
from jaxrl.envs import probes
from jaxrl.parts import losses
from jaxrl.sources import Groups

TINY = {"num_envs": 4, "rollout_length": 8, "num_minibatches": 2, "hidden_sizes": (8,)}


@pytest.mark.parametrize(
    ("ratio", "advantage", "drift"),
    [
        (2.0, 3.0, 3 - 2 * math.tanh(1.5)),
        (0.5, 3.0, 0),
        (0.5, -2.0, 2 * math.log(2) - 0.6 * math.tanh(2 * math.log(2) / 0.6)),
        (2.0, -2.0, 0),
    ],
)
def test_the_drift_by_hand(ratio, advantage, drift):
    loss, _ = DPO().actor_loss(np.array([ratio]), np.array([advantage]), (0.0, 0))
    assert loss == pytest.approx(drift - ratio * advantage, rel=1e-5)


def test_the_mirror_penalty_is_the_kl_from_new_to_old_over_a_falling_step():
    old, new = np.array([0.25, 0.75]), np.array([0.6, 0.4])
    ratio = (new / old)[[0, 1, 1, 1]]  # the old policy's samples
    kl, gain = (new * np.log(new / old)).sum(), np.array([1.0, 0, 0, 0])
    for progress, step_size in (0.0, 0.5), (0.8, 0.1), (1.0, 1e-3):
        loss, _ = MDPO(step_size=0.5).actor_loss(ratio, gain, (progress, 0))
        assert loss == pytest.approx(kl / step_size - new[0], rel=1e-4)


@pytest.mark.parametrize("surrogate", [losses.drift_surrogate, losses.mirror_surrogate])
def test_a_surrogate_starts_as_the_policy_gradient_and_survives_a_ratio_of_zero(surrogate):
    slope = jax.jit(
        jax.grad(lambda log_ratio: surrogate(jnp.exp(log_ratio), np.array([2.0, -1]), 1))
    )
    assert_close(slope(np.zeros(2, "f")), np.array([-1, 0.5]))
    assert np.isfinite(slope(np.full(2, -200, "f"))).all()


def test_a_replaced_objective_has_no_field_that_would_do_nothing():
    for kind in DPO, MDPO:
        assert not {"clip", "surrogate"} & {spec.name for spec in dataclasses.fields(kind)}
        with pytest.raises(ConfigError, match="field 'clip'"):
            kind(clip=0.1)


def test_the_numbers_of_your_own_surrogate_are_traced(no_compiling, tmp_path):
    def scaled(factor, ratio, advantage, clip):
        return factor * losses.clipped_surrogate(ratio, advantage, clip)

    def train(factor):
        agent = PPO(**TINY, entropy_coef=0, surrogate=jax.tree_util.Partial(scaled, factor))
        return jaxrl.train(agent, probes.Match(), steps=64)

    run = train(1.0)
    with no_compiling():
        still = train(0.0)
    assert not still.state.agent.params["params"]["policy"]["Dense_0"]["bias"].any()
    assert run.state.agent.params["params"]["policy"]["Dense_0"]["bias"].all()
    run.policy.save(tmp_path / "policy.npz")
    assert jaxrl.load_policy(tmp_path / "policy.npz").agent.surrogate is None


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        ("grpo", np.array([-2, -1, 3]) / math.sqrt(14 / 3)),
        ("rloo", [1 - 4, 2 - 3.5, 6 - 1.5]),
        ("remax", [0, 1, 5]),
    ],
)
def test_group_advantages_by_hand_and_zero_for_equal_returns(baseline, expected):
    returns = np.array([[1, 2, 6], [0.1] * 3, [1e6 / 7] * 3], "f")
    advantage = np.asarray(losses.group_advantage(returns, baseline))
    assert_close(advantage[0], np.array(expected))
    assert not advantage[1:].any()


class Noisy(Fixed):
    """Greedily it pushes left. It hands back its batch as metrics."""

    def act(self, state, memory, obs, key):
        size = len(obs)
        action = jnp.zeros(size, int) if key is None else jax.random.randint(key, (size,), 0, 2)
        return action, memory, ()

    def update(self, state, batch, key, clock):
        return state, {"batch": batch}


def test_a_group_shares_a_start_and_counts_one_episode_each():
    env = envs.make("CartPole-v1", max_episode_steps=30, randomize={"length": (0.3, 1)})
    source = Groups(num_envs=12, group_size=4, first_is_greedy=True).for_env(env)
    iterate = jax.jit(lambda key: source.iterate(Noisy(), (), (), env, None, key, None)[2])
    metrics = jax.device_get(iterate(jax.random.key(0)))
    batch, starts = metrics["batch"], metrics["batch"].obs[:, 0].reshape(3, 4, 4)
    assert source.steps_per_iteration == 360
    assert (starts == starts[:, :1]).all()
    assert len(np.unique(starts[:, 0], axis=0)) == 3
    assert (~batch.action.any(axis=1)).tolist() == batch.greedy.tolist() == [1, 0, 0, 0] * 3
    lengths = batch.running.sum(axis=1)
    assert np.array_equal(batch.running, np.arange(30) < lengths[:, None])
    assert lengths.min() < 20 < lengths.max()
    assert_close(batch.returns(0.5), 2 * (1 - 0.5**lengths))
    assert identical(tuple(metrics["episode_return"]), (lengths.sum(), 12))


@pytest.mark.parametrize(("ratio", "gains"), [("step", [1.2, 0.5, -4]), ("episode", [1, 1, -4])])
def test_the_loss_by_hand_ignores_what_follows_an_episode(ratio, gains):
    agent, spec = GRPO(ratio=ratio, hidden_sizes=()), jaxrl.Spec.of(probes.Constant())
    params = jax.tree.map(
        np.zeros_like, jax.jit(agent.init, static_argnums=1)(jax.random.key(0), spec).params
    )
    ratios, counts = np.array([[2, 0.5, 1e30], [2, 9, 9]]), np.array([[1, 1, 0], [1, 0, 0]], bool)
    sample = Sample(
        np.ones((2, 3, 1)), np.zeros((2, 3), int), np.log(0.5 / ratios), counts, np.array([1.0, -2])
    )
    loss = jax.jit(lambda sample: agent.loss(params, spec, sample, 3.0, (0.0, 0))[0])(sample)
    assert loss == pytest.approx(-np.mean(gains), rel=1e-5)


@pytest.mark.parametrize(
    "baseline", ["grpo", *(pytest.param(b, marks=pytest.mark.full) for b in ("rloo", "remax"))]
)
def test_groups_learn(baseline):
    agent = GRPO(baseline=baseline, hidden_sizes=(8,), learning_rate=3e-2)
    run = jaxrl.train(agent, probes.Match(), steps=3000)
    assert (run.returns[-1], run.steps[-1]) == (1, 3000 // 32 * 32)


def test_bad_input_is_refused(no_compiling):
    endless, each = probes.Constant(max_episode_steps=None), lambda ratio, advantage, clip: ratio
    calls = {
        "Constant has no episode limit": lambda: jaxrl.train(GRPO(), endless, steps=10**5),
        "has no episode limit": lambda: jaxrl.sweep(
            GRPO(), probes.Constant(), steps=10**5, grid={"env.max_episode_steps": [None]}
        ),
        "Try num_envs=40": lambda: GRPO(num_envs=36),
        "group_size=1": lambda: GRPO(group_size=1),
        "baseline='mean'": lambda: GRPO(baseline="mean"),
        "ratio='token'": lambda: GRPO(ratio="token"),
        "must be a function": lambda: PPO(surrogate="dpo"),
        "Return the mean": lambda: jaxrl.train(PPO(surrogate=each), endless, steps=10**4),
    }
    for message, call in calls.items():
        with no_compiling(), pytest.raises(ConfigError, match=message):
            call()
