"""Environments: gymnax, Brax, Gymnasium, your own, and probes for tests."""

from typing import Any

from jaxrl._core.env import Env
from jaxrl._core.env_check import check
from jaxrl._core.errors import unknown
from jaxrl.envs import _brax, _gymnasium, _gymnax, probes
from jaxrl.envs._brax import from_brax
from jaxrl.envs._gymnax import from_gymnax

__all__ = ["check", "from_brax", "from_gymnax", "make", "names", "probes"]


def make(name: str, /, **params: Any) -> Env:
    """The env of this name. Keywords override its parameters.

    envs.make("CartPole-v1", length=1.0, max_episode_steps=200)
    envs.make("brax/hopper", backend="spring")
    envs.make("gymnasium/Hopper-v5")  # not JAX: for evaluation and `data.collect`
    """
    if str(name).startswith(_gymnasium.PREFIX):
        return _gymnasium.make(name, params)
    family = _brax if str(name).startswith(_brax.PREFIX) else _gymnax
    if name not in family.names():
        raise unknown("env", name, names())
    return family.make(name, params)


def names() -> list[str]:
    """Every name that `make` takes, but for those in Gymnasium's own registry."""
    return _gymnax.names() + _brax.names()
