"""A policy remembers how it was last called. Nothing that has changed since may go unseen."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Fixed

import jaxrl
from jaxrl import Box, ConfigError
from jaxrl._compile import tracing

pytestmark = pytest.mark.edits_code
OBS = np.full(1, 0.25, np.float32)


class Spaces:
    observation_space = Box(shape=(1,))
    action_space = Box(-1, 1, (1,))


class Linear(Fixed):
    def act(self, state, memory, obs, key):
        is_exact = jax.config.jax_default_matmul_precision == "highest"
        shift = np.array([[0.125 * is_exact]], np.float32)  # a constant of the program
        return obs * sum(state["weights"]) * state.get("sign", 1) + shift, memory, ()


@pytest.fixture
def policy():
    tracing.afresh()
    state = {"unused": jnp.zeros(3), "weights": [jnp.float32(2)]}
    policy = jaxrl.Policy.of(Linear(), state, Spaces)
    assert policy(OBS) == policy(OBS) == 0.5
    return policy


def test_weights_that_are_changed_in_place_are_used(policy):
    policy.state["weights"][0] = jnp.float32(1)
    assert policy(OBS) == 0.25
    policy.state["weights"].append(jnp.float32(2))
    assert policy(OBS) == 0.75
    policy.state["sign"] = -1.0
    assert policy(OBS) == -0.75
    del policy.state["sign"]
    assert policy(OBS) == 0.75
    assert policy.replace(state={"weights": [0.0]})(OBS) == 0


def test_an_edit_is_seen_after_a_public_call(policy, monkeypatch, no_compiling):
    with no_compiling():
        tracing.afresh()
        assert policy(OBS) == 0.5
    monkeypatch.setattr(Linear, "act", lambda self, state, memory, obs, key: (-obs, memory, ()))
    tracing.afresh()
    assert policy(OBS) == -0.25


def test_jaxs_settings_and_transformations_take_effect(policy, monkeypatch):
    with jax.default_matmul_precision("highest"):
        assert policy(OBS) == 0.625
    assert policy(OBS) == jax.jit(policy)(OBS) == jax.jit(lambda: policy(OBS))() == 0.5
    assert jax.grad(lambda obs: policy(obs)[0])(OBS) == 2
    monkeypatch.setattr(Linear, "act", lambda self, state, memory, obs, key: (-obs, memory, ()))
    with jax.disable_jit():
        assert policy(OBS) == -0.25


def test_other_observations_are_converted_or_refused(policy):
    assert policy(OBS.astype(np.float64)) == policy([0.25]) == 0.5
    assert policy(np.zeros((3, 1), int)).shape == (3, 1)
    with pytest.raises(ConfigError, match="takes observations of shape"):
        policy(np.zeros(2, np.float32))
    with pytest.raises(ConfigError, match="does not fit"):
        policy(np.array(["left"]))
    with pytest.raises(ConfigError, match="A memory of shape"):
        policy.step(jnp.zeros(2), OBS)


def test_weights_are_freed_with_the_policy_and_programs_without_it(policy):
    copy = policy.replace(state={"weights": [jnp.float32(1)]})
    assert copy(OBS) == 0.25
    weight = weakref.ref(copy.state["weights"][0])
    del copy
    gc.collect()
    assert weight() is None

    count = len(jax.devices()[0].client.live_executables())
    tracing._small.cache_clear()
    gc.collect()
    assert len(jax.devices()[0].client.live_executables()) < count
    assert policy(OBS) == 0.5
