"""NNX modules as torsos."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl._utils.errors import ConfigError
from jaxrl.parts._layers.stateful import call


def from_nnx(make: Callable[[int, Any], Any]) -> nn.Module:
    """A torso from `make(input_size, rngs)`, which builds an `nnx.Module` afresh for each seed.

    The module gets the observation's entries as one vector of `input_size`, or a lone image as it
    is, with `input_size` channels. Its `train` and `eval` methods set its mode.

    >>> from flax import nnx
    >>> def make(input_size, rngs):
    ...     return nnx.Sequential(nnx.Linear(input_size, 64, rngs=rngs), nnx.relu)
    >>> agent = agents.PPO(network=networks.from_nnx(make))
    """
    from flax import nnx

    if isinstance(make, nnx.Module) or not callable(make):
        raise ConfigError(
            "from_nnx takes a function of (input_size, rngs) that builds a module, so that each "
            f"seed gets weights of its own, but got {type(make).__name__}."
        )
    return FromNNX(make)


class FromNNX(nn.Module):
    """Builds the module in each trace, and puts the stored arrays in place of its fresh ones."""

    make: Callable[[int, Any], Any]

    @nn.compact
    def __call__(self, obs: Any, train: bool = False) -> Any:
        from flax import nnx

        x, *others = entries = jax.tree.leaves(obs)
        if others or x.ndim < 4:
            x = jnp.concatenate([each.reshape(len(each), -1) for each in entries], axis=1)
        key = self.make_rng("params") if self.has_rng("params") else jax.random.key(0)
        module = self.make(x.shape[-1], nnx.Rngs(key))
        if not isinstance(module, nnx.Module):
            raise ConfigError(f"from_nnx needs an nnx.Module, but make gave {module!r}.")

        def arrays() -> dict[str, Any]:
            _, params, others = nnx.state(module, nnx.RngState, nnx.Param, ...)
            return {"params": params, "batch_stats": others}

        for collection, state in arrays().items():
            names = _named(state)
            fresh = jax.tree.leaves(state)
            values = [
                self.variable(collection, name, lambda first=first: first).value
                for name, first in zip(names, fresh, strict=True)
            ]
            nnx.update(module, jax.tree.unflatten(jax.tree.structure(state), values))
        module.train() if train else module.eval()
        features = call(module, x, train=train)
        if train:
            state = arrays()["batch_stats"]
            for name, value in zip(_named(state), jax.tree.leaves(state), strict=True):
                self.put_variable("batch_stats", name, value)
        return features


def _named(state: Any) -> list[str]:
    paths = (path for path, _ in jax.tree.leaves_with_path(state))
    names = (jax.tree_util.keystr(path, simple=True, separator=".") for path in paths)
    return [name.removesuffix(".value") for name in names]
