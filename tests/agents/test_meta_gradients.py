"""`jax.grad` through updates and whole runs, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import GENERAL, as_on_an_accelerator, data_for, env_for, matrix, small
from jax.flatten_util import ravel_pytree

import jaxrl
from jaxrl import Box, Discrete
from jaxrl.parts import optimizers

KEY = jax.random.key(0)


class Drift(jaxrl.Env):
    """Smooth in its actions and its parameter, and never at the bounds of the former."""

    pull: float = 0.8
    box: bool = jaxrl.field(default=True, static=True)
    max_episode_steps = 3
    observation_space = Box(shape=(2,))

    @property
    def action_space(self):
        return Box(-1, 1, (1,)) if self.box else Discrete(2)

    def reset(self, key):
        x = self.pull * jax.random.normal(key, (2,))
        return x, x

    def step(self, key, x, action):
        x = self.pull * x + 0.3 * action.sum()
        return x, x, -jnp.square(x).sum(), False, False


class Costly(Drift):
    costly_reset = True


def assert_slopes(function, at, step=2e-2):
    slopes, function = jax.jit(jax.grad(function))(at), jax.jit(function)
    for name, value in at.items():
        above, below = (function(at | {name: value * (1 + x)}) for x in (step, -step))
        wanted = (above - below) / (2 * step * value)
        rounding = abs(np.spacing(above)) / (step * value)  # of each side, in its last bit
        assert abs(wanted) > max(1e-4, 10 * rounding), name
        np.testing.assert_allclose(slopes[name], wanted, rtol=0.04, atol=rounding, err_msg=name)


def summary(params):
    """A number that depends on every weight."""
    flat = ravel_pytree(params)[0]
    return flat @ jax.random.normal(KEY, flat.shape)


def smooth(name):
    changes = {"activation": "tanh", "optimizer": "sgd", "learning_rate": 0.05}
    agent = small(name, **changes, max_grad_norm=None)
    sharp = {"clip": 10.0, "num_critics": 1, "double": False, "warmup_steps": 8}
    sharp |= {"num_atoms": 3, "dropped_atoms": 1} if name == "tqc" else {}  # for a steeper slope
    return agent.replace(**{n: x for n, x in sharp.items() if n in vars(agent)})


SMOOTH = [name for name in GENERAL if name not in ("crossq", "gumbel")]


@pytest.mark.parametrize("name", matrix(SMOOTH, ["ppo"], ["sac", "dqn", "iql"]))
def test_through_a_short_run(name):
    agent = smooth(name)
    env = env_for(agent, Drift(box=Box in agent.action_spaces))
    data, source = data_for(agent, env), agent.source().for_env(env)
    steps = source.steps_per_iteration * (source.idle_iterations + 4)
    train = jaxrl.make_train(env, steps=steps, num_evals=2, num_logs=2, eval_episodes=4)

    def outcome(values):
        result = train(agent.replace(**values), KEY, data)
        return summary(result.state.agent.params) + result.returns[-1]

    at = {"learning_rate": 0.05} | ({} if name == "bc" else {"gamma": 0.9})
    assert_slopes(outcome, at, 3e-3 if name == "pqn" else 2e-2)  # More flips a greedy action.


def test_through_an_update():
    agent, env = smooth("ppo").replace(optimizer="adam"), Drift()
    state = agent.init(KEY, jaxrl.Spec.of(env))
    rollout = jaxrl.sources.Collector.start(env, KEY, 8).collect(env, agent, state, KEY, 4)[1]

    def outcome(values):
        params = jax.tree.map(lambda x: x * values["weights"], state.params)
        changed = agent.replace(gae_lambda=values["gae_lambda"])
        clock = jaxrl.Clock(jnp.int32(0), jnp.int32(9))
        return summary(changed.update(state.replace(params=params), rollout, KEY, clock)[0].params)

    assert_slopes(outcome, {"weights": 1.0, "gae_lambda": 0.8}, step=5e-4)


@pytest.mark.full
@pytest.mark.parametrize("form", ["plain", "accelerator", "vmap", "advance"])
def test_by_an_envs_parameter_and_a_closure(form):
    def outcome(values):
        def surrogate(ratio, advantage, clip):
            return -(values["weight"] * ratio * advantage).mean()

        env, agent = Costly(pull=values["pull"]), smooth("ppo").replace(surrogate=surrogate)
        train = jaxrl.make_train(env, steps=96, num_evals=2, eval_episodes=4)
        if form == "advance":
            return summary(train.advance(agent, train.init(agent, KEY), 2)[0].agent.params)
        if form == "vmap":
            return jax.vmap(lambda key: train(agent, key).returns[-1])(jax.random.split(KEY)).sum()
        return train(agent, KEY).returns[-1]

    if form == "accelerator":  # whose resets draw other numbers, unless it is differentiated
        with as_on_an_accelerator():
            slopes = jax.grad(outcome)({"pull": 0.8, "weight": 2.0})
        wanted = jax.grad(outcome)({"pull": 0.8, "weight": 2.0})
        np.testing.assert_allclose(jax.tree.leaves(slopes), jax.tree.leaves(wanted), rtol=1e-3)
    else:
        assert_slopes(outcome, {"pull": 0.8, "weight": 2.0})


@pytest.mark.parametrize("name", ["adam", "adamw", "radam", "rmsprop"])
def test_a_gradient_of_zero_has_a_finite_slope(name):
    def stepped(scale):
        optimizer, params = optimizers.build(name, 0.1, 0.5), jnp.ones(2)
        return optimizers.step(optimizer, params, scale * params, optimizer.init(params))[0].sum()

    assert jnp.isfinite(jax.grad(stepped)(0.0))
