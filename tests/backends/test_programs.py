"""What runs is the code as it stands at the call. It compiles once, and is freed."""

import contextlib
import functools
import gc
import mmap
import sys
import threading
import weakref
from unittest import mock

import flax.errors
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Fixed, counter_through

import jaxrl
from jaxrl import Box, _xla_cpu, agents, envs
from jaxrl._compile import tracing
from jaxrl.parts import networks
from jaxrl.tuning import Uniform

pytestmark = pytest.mark.edits_code
HERE = sys.modules[__name__]
BONUS, TABLE = 0.0, np.zeros(3, np.float32)


def helper():
    return 0.0


@jax.jit
def jitted():
    return BONUS


class Pays(jaxrl.Env):
    max_episode_steps = 2
    observation_space, action_space = Box(shape=(1,)), Box(-9, 9, (1,))
    extra = 0.0

    def reset(self, key):
        return jnp.zeros(1), jnp.int32(0)

    def step(self, key, time, action):
        reward = self.base() + self.extra + helper() + jitted() + jnp.asarray(TABLE)[time]
        return jnp.zeros(1), time + 1, reward + action[0], False, False

    def base(self):
        return 1.0

    def render(self, obs, state):
        return np.zeros((2, 2, 3), np.uint8)


def still(obs):
    return jnp.zeros(1)


def trained():
    run = jaxrl.train(Fixed(), Pays(), steps=8, num_evals=1)
    return run.returns[-1], run.metrics["episode_return"][-1]


CALLS = {
    "train": trained,
    "sweep": lambda: jaxrl.sweep(Fixed(), Pays(), steps=8, seeds=2, num_evals=1).scores(),
    "tune": lambda: (
        jaxrl.tune(
            Fixed(), Pays(), steps=8, space={"action": Uniform(0, 1e-9)}, trials=2, test_seeds=2
        )
        .best()
        .returns
    ),
    "evaluate": lambda: jaxrl.evaluate(still, Pays(), episodes=2),
    "collect": lambda: jaxrl.data.collect(still, Pays(), steps=4).episode_returns,
    "render": lambda: jaxrl.render(still, Pays()).episode_return,
    "make_train": lambda: jaxrl.make_train(Pays(), steps=8)(Fixed(), jax.random.key(0)).returns,
}
EDITS = [
    (HERE, "BONUS", 1.0),
    (HERE, "helper", lambda: 1.0),
    (HERE, "TABLE", np.ones(3, np.float32)),
    (Pays, "extra", 1.0),
    (Pays, "base", lambda self: 2.0),
]


@pytest.mark.parametrize("name", CALLS)
def test_an_edit_takes_effect_and_the_same_code_compiles_once(name, monkeypatch, no_compiling):
    np.testing.assert_allclose(CALLS[name](), 2)
    for edit in EDITS:
        monkeypatch.setattr(*edit)
    np.testing.assert_allclose(CALLS[name](), 12)
    monkeypatch.undo()
    with no_compiling():
        np.testing.assert_allclose(CALLS[name](), 2)


def test_each_edit_counts_alone_also_one_in_place(monkeypatch):
    for count, edit in enumerate(EDITS):
        np.testing.assert_allclose(CALLS["evaluate"](), 2 + 2 * count)
        monkeypatch.setattr(*edit)
    CALLS["evaluate"]()
    TABLE[1] = 5
    np.testing.assert_allclose(CALLS["evaluate"](), 16)


def test_programs_that_differ_only_in_which_argument_they_read_are_kept_apart(monkeypatch):
    class Two(Pays):
        first: float = 3.0
        second: float = 5.0

    for name, expected in ("first", 6), ("second", 10):
        monkeypatch.setattr(Two, "base", lambda self, name=name: getattr(self, name))
        assert jaxrl.evaluate(still, Two(), episodes=1) == expected


def test_a_function_in_python_is_the_one_that_was_passed(no_compiling):
    def controller(gain):
        return lambda obs: np.array([gain + float(obs[0])])

    first = controller(1)
    assert jaxrl.data.collect(first, Pays(), steps=2).episode_returns == 4
    assert jaxrl.data.collect(controller(2), Pays(), steps=2).episode_returns == 6
    with no_compiling():
        assert jaxrl.data.collect(first, Pays(), steps=2).episode_returns == 4


def test_a_policy_follows_its_agents_edited_method(monkeypatch):
    assert jaxrl.train(Fixed(), Pays(), steps=8, num_evals=1).policy(np.zeros(1)) == 0
    monkeypatch.setattr(Fixed, "act", lambda self, s, m, obs, key: (obs + 1, m, ()))
    assert jaxrl.train(Fixed(), Pays(), steps=8, num_evals=1).policy(np.zeros(1)) == 9


@pytest.mark.parametrize("adapter", ["gymnax", "brax"])
def test_a_wrapped_simulators_edit_takes_effect(adapter, monkeypatch):
    env = counter_through(adapter)
    assert jaxrl.evaluate(still, env, episodes=1) == 3
    kind, method = type(env.unwrapped), "step" if adapter == "brax" else "step_env"
    usual = getattr(kind, method)

    def doubled(*args):
        got = usual(*args)
        return got.replace(reward=2.0) if adapter == "brax" else (*got[:2], 2, *got[3:])

    monkeypatch.setattr(kind, method, doubled)
    assert jaxrl.evaluate(still, env, episodes=1) == 6


def test_evaluate_can_be_transformed():
    def score(gain):
        return jaxrl.evaluate(lambda obs: obs + gain, Pays(), episodes=1)[0]

    assert jax.vmap(score)(jnp.array([1.0, 2.0])).tolist() == [4, 6]
    assert jax.jit(score)(3.0) == 8


@pytest.mark.parametrize("name", ["CartPole-v1", "gymnasium/CartPole-v1"])
def test_a_cell_that_is_run_again_compiles_nothing(name, no_compiling):
    for watch in contextlib.nullcontext, no_compiling:
        with watch():
            rate = optax.linear_schedule(1e-3, 0, 10)
            agent = agents.PPO(learning_rate=rate, num_envs=2, rollout_length=4, hidden_sizes=(4,))
            jaxrl.train(agent, envs.make(name), steps=16, num_evals=1, eval_episodes=2)


def live():
    gc.collect()
    return len(jax.devices()[0].client.live_executables())


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits memory maps.")
def test_programs_are_freed_before_memory_maps_run_out(monkeypatch):
    from jaxrl._utils import resources

    before = resources.share_of_maps_used()
    with contextlib.ExitStack() as stack:
        for _ in range(500):
            stack.enter_context(mmap.mmap(-1, 4096))
        assert 0 < before < resources.share_of_maps_used() < 1
    for size in 1, 2, 3:
        jaxrl.train(Fixed(num_envs=size), Pays(), steps=16, num_evals=1)
    count = live()
    monkeypatch.setattr(resources, "share_of_maps_used", lambda: 0.9)
    jaxrl.train(Fixed(num_envs=8), Pays(), steps=16, num_evals=1)
    assert live() <= count - 4


def test_old_programs_and_traces_are_freed(monkeypatch):
    from jaxrl._compile import tracing

    monkeypatch.setattr(tracing, "training", tracing.Cache(3))
    counts = []
    for size in range(1, 6):
        jaxrl.train(Fixed(num_envs=size), Pays(), steps=16, num_evals=1)
        counts.append(live())
    assert counts[-1] <= counts[1]

    with tracing.current():
        trace = weakref.ref(jitted.trace().jaxpr)
    for _ in range(tracing._KEPT):
        tracing.afresh()
    for size in range(2100):  # JAX's other caches hold the last 2,048
        jitted_identity.trace(jax.ShapeDtypeStruct((size,), bool))
    gc.collect()
    assert trace() is None


jitted_identity = jax.jit(lambda x: x)


@pytest.mark.parametrize("train", [jaxrl.train, functools.partial(jaxrl.sweep, seeds=2)])
def test_training_does_not_wait_for_the_evaluation_to_compile(train, monkeypatch):
    has_logged = threading.Event()
    build = _xla_cpu.build
    built = []

    def held_back(traced, *args):
        built.append(traced.fun_name)
        assert traced.fun_name != "_evaluate" or has_logged.wait(120)
        return build(traced, *args)

    monkeypatch.setattr(_xla_cpu, "build", held_back)
    tracing.training.cache_clear()
    agent = agents.PPO(num_envs=2, rollout_length=2, num_minibatches=1, hidden_sizes=())
    options = {"steps": 16, "num_evals": 1, "callback": lambda _: has_logged.set()}
    assert (train(agent, envs.probes.Constant(), **options).returns == 5).all()
    assert sorted(built) == ["_advance", "_evaluate", "_init"]


def test_physics_is_traced_once_for_the_check_the_training_and_the_evaluation(monkeypatch):
    env = envs.make("brax/inverted_pendulum", backend="spring")
    spies = {name: mock.Mock(wraps=getattr(env.unwrapped, name)) for name in ("reset", "step")}
    for name, spy in spies.items():
        spy.__module__ = "brax.envs.inverted_pendulum"
        monkeypatch.setattr(env.unwrapped, name, spy)
    monkeypatch.setattr(_xla_cpu, "build", mock.Mock(side_effect=EOFError))
    with pytest.raises(EOFError):
        jaxrl.train(agents.PPO(), env, steps=1024)
    assert [spy.call_count for spy in spies.values()] == [1, 1]


def test_applying_a_network_traces_no_initialiser_but_checks_the_shapes():
    spy = mock.Mock(wraps=nn.initializers.ones)

    class Linear(networks.Network):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, kernel_init=spy)(x)

    params = Linear().init(jax.random.key(0), np.ones((1, 3)))
    assert Linear().apply(params, np.ones((1, 3))).tolist() == [[3, 3]]
    assert spy.call_count == 1
    with pytest.raises(flax.errors.ScopeParamShapeError):
        Linear().apply(params, np.ones((1, 4)))
