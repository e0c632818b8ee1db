"""Networks of the user's own: with statistics, dropout or embeddings, in Linen or NNX."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import (
    GENERAL,
    assert_close,
    data_for,
    env_for,
    identical,
    matrix,
    same_result,
    small,
    stop_at,
)

import jaxrl
from jaxrl import Box, ConfigError, Discrete, agents
from jaxrl._utils import leaves
from jaxrl.parts import critics, networks, optimizers, updates

KEY = jax.random.key(0)


class Tokens(jaxrl.Env):
    """Its "x" has a mean of 5."""

    box: bool = jaxrl.field(default=False, static=True)
    max_episode_steps = 4
    observation_space = {"ids": Box(0, 6, (2,), np.int32), "x": Box(shape=(1,))}  # noqa: RUF012

    @property
    def action_space(self):
        return Box(-1, 1, (1,)) if self.box else Discrete(2)

    def reset(self, key):
        return {
            "ids": jax.random.randint(key, (2,), 0, 7),
            "x": 5 + jax.random.normal(key, (1,)),
        }, 0

    def step(self, key, state, action):
        return *self.reset(key), action.sum(), False, False


class Stateful(nn.Module):
    @nn.compact
    def __call__(self, obs, train):
        calls = self.variable("counts", "calls", jnp.zeros, (), jnp.int32)
        if train:
            calls.value += 1
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5, name="norm")(obs["x"])
        x = jnp.concatenate([x, networks.flat(nn.Embed(7, 3)(obs["ids"]))], axis=1)
        return nn.Dropout(0.3, deterministic=not train)(nn.Dense(12)(x))


class InNNX(nnx.Module):
    def __init__(self, input_size, rngs):
        self.norm = nnx.BatchNorm(input_size, momentum=0.5, rngs=rngs)
        self.linear = nnx.Linear(input_size, 12, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.linear(self.norm(x)))


TORSOS = {"linen": Stateful(), "nnx": networks.from_nnx(InNNX)}
CASES = [f"{name}-{kind}" for name in GENERAL for kind in TORSOS] + ["cql-linen-box"]
CASES = [case for case in CASES if not case.startswith("ravl")]  # whose model refuses ids
FULL = "dqn-nnx", "td3-linen", "iql-nnx", "recurrent_ppo-linen", "cql-linen-box"


def problem(name, kind, box=False):
    agent = small(name, network=TORSOS[kind], normalize_obs=False)
    env = Tokens(box=bool(box) or name == "sac" or Discrete not in agent.action_spaces)
    return agent, env_for(agent, env)


def running_means(params):
    own = {name: x for name, x in leaves.named(params).items() if "joint" not in name}  # CrossQ's
    return [x[..., -1] for name, x in own.items() if name.endswith("mean")]


@pytest.mark.parametrize("case", matrix(CASES, ["ppo-nnx", "sac-linen"], FULL))
def test_statistics_are_learned_frozen_and_saved(case, tmp_path):
    agent, env = problem(*case.split("-"))
    run = jaxrl.train(agent, env, data=data_for(agent, env), steps=512, num_evals=1)
    found = running_means(run.state.agent.params)
    assert found
    assert all(np.abs(x - 5).max() < 1.2 for x in found)

    obs = jax.vmap(env.reset)(jax.random.split(KEY, 6))[0]
    run.policy.save(tmp_path / "policy.npz")
    stored = jaxrl.load_policy(tmp_path / "policy.npz", agent=agent)
    together = run.policy.step(run.policy.init_memory(6), obs)
    alone = stored.step(stored.init_memory(1), jax.tree.map(lambda x: x[:1], obs))
    assert_close(jax.tree.map(lambda x: x[:1], together), alone)


@pytest.mark.full
@pytest.mark.parametrize("case", ["ppo-linen", "td3-nnx"])
def test_they_are_averaged_over_replicas_and_resume(case, tmp_path):
    agent, env = problem(*case.split("-"))
    options = {"steps": 512, "num_evals": 2, "devices": 2}
    run = jaxrl.train(agent, env, **options)  # which raises if the replicas drift apart
    with pytest.warns(UserWarning, match="interrupted"):
        jaxrl.train(agent, env, **options, out=tmp_path, callback=stop_at(200))
    assert same_result(jaxrl.resume(tmp_path, agent=agent, env=env), run)


@pytest.mark.parametrize("kind", TORSOS)
def test_a_gradient_step(kind):
    spec, model = jaxrl.Spec.of(Tokens()), critics.Ensemble(Discrete(2), 2, TORSOS[kind])
    obs = jax.vmap(Tokens().reset)(jax.random.split(KEY, 32))[0]
    params, other = jax.vmap(lambda key: networks.init(model, key, spec))(jax.random.split(KEY)), 1
    params, other = (jax.tree.map(lambda x, i=i: x[i], params) for i in range(2))
    assert not identical(params, other)  # each seed has weights of its own

    def loss(trained):
        outputs = [model.apply(each, obs) for each in (trained, params, dict(trained))]
        return outputs[0].sum(), outputs

    gradient = jax.jit(lambda count: updates.gradient(loss, KEY, count)(params))
    grads, (first, fixed, copied) = gradient(0)
    later = gradient(1)[1]
    assert not identical(first, later[0])  # dropout
    assert identical(fixed, later[1])
    assert not identical(first, copied)

    optimizer = optimizers.build(lambda rate: optax.adamw(rate, weight_decay=1.0), 0.1)
    stepped, _ = optimizers.step(optimizer, params, grads, optimizer.init(params))
    np.testing.assert_allclose(running_means(stepped)[0], obs["x"].mean() / 2, rtol=1e-5)
    assert jax.tree.structure(stepped) == jax.tree.structure(params)
    with pytest.raises(ConfigError, match=r"jax\.grad leaves as they were"):
        optimizers.step(optimizer, params, params, optimizer.init(params))


def test_simba_is_residual_and_ends_in_a_layer_norm(tmp_path):
    agent, env = agents.SAC(network="simba", hidden_sizes=(8, 8)), Tokens(box=True)
    params = jax.eval_shape(lambda: agent.init(KEY, jaxrl.Spec.of(env))).params["critic"]
    kernels = [x.shape[1:] for n, x in leaves.named(params).items() if n.endswith("kernel")]
    assert kernels == [(4, 8), (8, 32), (32, 8), (8, 32), (32, 8), (8, 1)]
    model, x = networks.Simba((8,)), jax.random.normal(KEY, (5, 3))
    params = model.init(KEY, x)["params"]
    params["Dense_2"] = jax.tree.map(jnp.zeros_like, params["Dense_2"])
    linear = x @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"][None]
    assert_close(model.apply({"params": params}, x), jax.nn.standardize(linear), atol=1e-3)


def test_bad_networks(no_compiling):
    class Always(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return nn.BatchNorm(use_running_average=False)(obs["x"])

    class OfFloats(nn.Module):
        @nn.compact
        def __call__(self, obs):
            return nn.Embed(7, 3)(obs["x"])

    module = InNNX(3, nnx.Rngs(0))
    with no_compiling():
        with pytest.raises(ConfigError, match="Give its __call__ the argument train"):
            jaxrl.train(small("ppo", network=Always()), Tokens(), steps=64)
        with pytest.raises(ConfigError, match="declare them as a Box of int32"):
            jaxrl.train(small("ppo", network=OfFloats()), Tokens(), steps=64)
        with pytest.raises(ConfigError, match=r"a function of \(input_size, rngs\)"):
            networks.from_nnx(module)
    with pytest.raises(ConfigError, match=r"Derive it from networks\.Network"):
        networks.init(Always(), KEY, jaxrl.Spec.of(Tokens()))


def test_a_pointer_treats_all_items_alike():
    places, order = jax.random.normal(KEY, (3, 5, 2)), jnp.array([4, 2, 0, 1, 3])
    obs = {"places": places, "load": jnp.ones(3), "action_mask": jnp.ones((3, 5), bool)}
    spaces = {"action_mask": Box(0, 1, (5,), bool)}
    model = critics.QNetwork(Discrete(5), networks.torso("pointer", spaces, (8, 8), "relu"), True)
    params = model.init(KEY, obs)
    values = model.apply(params, obs)
    assert values.std(axis=1).min() > 1e-3
    assert_close(model.apply(params, obs | {"places": places[:, order]}), values[:, order])
    with pytest.raises(ConfigError, match="with an action_mask"):
        networks.torso("pointer", Box(shape=(5,)), (8,), "relu")
