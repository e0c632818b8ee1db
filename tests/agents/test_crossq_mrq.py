"""CrossQ's batch renormalisation, SAC Flow's actor, and MR.Q's losses and copies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, identical
from scipy.special import expit
from scipy.stats import norm
from test_off_policy import BOX, KEY, batch_for, normal

from jaxrl import Clock, ConfigError
from jaxrl.agents import MRQ, SAC, CrossQ
from jaxrl.parts import flows, networks, updates
from jaxrl.sources import Sequences


@pytest.mark.parametrize(
    ("steps", "scale", "shift", "mean", "std"),
    [(9, 2, 3, 0, 1), (10, 2, 3, 3, 2), (10, 9, -20, -5, 3), (10, 0.25, 0, 0, 1 / 3)],
)
def test_batch_renorm_is_batch_norm_and_then_nears_the_running_statistics(
    steps, scale, shift, mean, std
):
    layer, x = networks.BatchRenorm(warmup=10), scale * jnp.array([[-1.0], [1.0]]) + shift
    variables = layer.init(KEY, x)
    variables["batch_stats"]["steps"] = jnp.float32(steps)
    assert_close(layer.apply(variables, x), x, rtol=1e-3)
    y, new = layer.apply(variables, x, train=True, mutable="batch_stats")
    np.testing.assert_allclose([y.mean(), y.std()], [mean, std], atol=0.01)
    stats = [new["batch_stats"][name].item() for name in ("mean", "var", "steps")]
    np.testing.assert_allclose(stats, [0.01 * shift, 0.99 + 0.01 * scale**2, 10], rtol=1e-5)


def test_crossqs_critic_sees_one_batch_and_its_actor_the_running_statistics():
    agent, b, keys = CrossQ(hidden_sizes=(8,)), batch_for(BOX), jax.random.split(KEY)
    b = b.replace(obs=b.obs + 10, next_obs=b.next_obs + 30)

    @jax.jit
    def input_means():
        state = agent.init(KEY, BOX)
        of_critic = updates.gradient(agent.critic_loss, KEY)(state.params, state, b, keys)[0]
        of_actor = updates.gradient(agent.actor_loss, KEY)(state.params, state, b, KEY)[0]
        stats = [grads["critic"]["batch_stats"]["torso"] for grads in (of_critic, of_actor)]
        return state.target_params, [each["BatchRenorm_0"]["mean"][0, 0, :3] for each in stats]

    target, (moved, unmoved) = input_means()
    assert target == ()
    assert_close((moved, unmoved), (0.01 * (b.obs + b.next_obs).mean(axis=0) / 2, np.zeros(3)))


@pytest.mark.parametrize("kind", [SAC, CrossQ])
def test_the_critic_can_be_wider_than_the_actor(kind):
    params = jax.eval_shape(
        lambda: kind(hidden_sizes=(8,), critic_sizes=(32,)).init(KEY, BOX)
    ).params
    shapes = [[x.shape for x in jax.tree.leaves(params[part])] for part in ("actor", "critic")]
    assert (3, 8) in shapes[0]
    assert (2, 5, 32) in shapes[1]


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (CrossQ(network="simba"), "need batch normalisation"),
        (SAC(network=networks.MLP(), critic_sizes=(8,)), "would do nothing to your own MLP"),
    ],
)
def test_a_critic_that_would_ignore_its_settings_is_refused(agent, message):
    with pytest.raises(ConfigError, match=message):
        jax.eval_shape(lambda: agent.init(KEY, BOX))


def sequences():
    """Columns that go on, terminate at their second step, and are truncated at their first."""
    valid = jnp.arange(4)[:, None] < jnp.array([[4, 2, 1]])
    return Sequences(
        obs=normal(4, 3, 3),
        action=jnp.tanh(normal(4, 3, 2, seed=1)),
        reward=jnp.where(valid, jnp.array([[1.0], [2], [4], [8]]), 0),
        next_obs=normal(4, 3, 3, seed=2),
        terminated=jnp.array([[0, 0, 0]] + [[0, 1, 0]] * 3, bool),
        truncated=jnp.array([[0, 0, 1]] * 4, bool),
        valid=valid,
        weight=jnp.ones(3),
    )


def test_a_sequences_first_steps_make_an_n_step_sample():
    batch = sequences()
    found = jax.jit(lambda: batch.transitions(0.5, 3))()
    assert_close((found.reward, found.discount), (np.array([3.0, 2, 1]), np.array([0.125, 0, 0.5])))
    assert_close(found.next_obs, batch.next_obs[np.array([2, 1, 0]), np.arange(3)])


TINY = {"hidden_sizes": (8,), "embedding_size": 4, "horizon": 4, "target_period": 3}


def test_mrqs_target_is_in_the_new_scale_and_its_priority_at_least_one():
    class Told(MRQ):
        def values(self, params, spec, z, action):
            return jnp.array([[1.0], [2.0]]) * jnp.ones((1, 3))

    @jax.jit
    def metrics(agent):
        state, steps = agent.init(KEY, BOX), sequences().transitions(0.5, 3)
        scales = {"fixed": {"scale": 0.5}, "target_params": state.target_params | {"scale": 8.0}}
        steps = steps.replace(reward=steps.reward * jnp.array([1, 0.375, 1]))
        return agent.critic_loss(None, state.replace(**scales), None, steps, KEY)[1]

    found = metrics(Told(**TINY))  # The targets are 8, 1.5 and 10.
    assert_close((found["td_error"], found["q_value"]), (np.array([7.0, 1, 9]), 0.75))


@pytest.mark.full
def test_mrqs_model_learns_nothing_past_an_episodes_end():
    agent, batch = MRQ(**TINY), sequences()
    state, loss = agent.init(KEY, BOX), jax.jit(lambda *inputs: agent.model_loss(*inputs)[0])
    losses = [
        loss(state.params["encoder"], state, batch.replace(next_obs=next_obs))
        for next_obs in (batch.next_obs.at[i].add(1) for i in [(3, 1), (1, 2), (1, 1)])
    ]
    assert losses[0] == losses[1] != losses[2]


@pytest.mark.full
def test_mrqs_copies_move_together_each_period():
    agent, batch = MRQ(**TINY), sequences()
    start = agent.observe(agent.init(KEY, BOX), batch, None)
    assert start.fixed["scale"] == pytest.approx(19 / 12)

    @jax.jit
    def update(state, number):
        return agent.update(state, batch, KEY, Clock(jnp.int32(0), jnp.int32(10), number))[0]

    first = agent.observe(update(start, 1), batch.replace(reward=3 * batch.reward), None)
    assert identical((first.fixed, first.target_params), (start.fixed, start.target_params))
    second = update(first, 2)
    assert identical(second.target_params, second.params | start.fixed)
    assert_close(second.fixed, {"encoder": second.params["encoder"], "scale": 19 / 6})


@pytest.mark.parametrize("gated", [True, False])
def test_a_flows_action_and_density_are_those_of_its_path(gated):
    model, obs = flows.FlowActor(BOX.action, networks.MLP(()), 5, 3, gated), normal(4, 2)
    params = jax.tree.map(lambda x: normal(*x.shape) / 2, jax.eval_shape(model.init, KEY, obs))
    flow = jax.device_get(jax.jit(model.apply)(params, obs))
    w, std = flow.weights, np.exp(flow.log_std)
    noise = np.asarray(jax.random.normal(KEY, (4, *std.shape)))
    x, log_prob = noise[0], norm.logpdf(noise[0])
    for time in range(3):
        hidden = flow.context + x @ w["input"] + w["time"][time]
        out = hidden * expit(hidden) @ w["output"] + w["bias"]
        mean = x + (expit(out[1] + 5) * (out[0] - x) if gated else out[0]) / 3
        x = mean + std * noise[time + 1]
        log_prob += norm.logpdf(x, mean, std)
    wanted = np.tanh(x), (log_prob + 2 * np.log(np.cosh(np.float64(x)))).sum(axis=1)
    assert_close(jax.jit(lambda: flow.sample_and_log_prob(seed=KEY))(), wanted, atol=1e-3)
