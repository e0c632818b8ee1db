"""Adapter for Jumanji."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Box, Discrete, Env, MultiDiscrete, Space, map_spaces
from jaxrl._core.masks import MASK
from jaxrl._core.struct import with_attributes
from jaxrl._utils.errors import whole
from jaxrl.envs._adapters import suite
from jaxrl.envs._adapters.suite import Simulator, SuiteEnv


class JumanjiEnv(SuiteEnv):
    """`simulator.params` has the sizes of a choice of several parts, if that is one `Discrete`."""

    def _reset(self, key: jax.Array) -> tuple[Any, Any]:
        state, timestep = self.unwrapped.reset(key)
        return self._observed(timestep), state

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any]:
        env = self.unwrapped
        sizes = self.simulator.params
        action = jnp.stack(jnp.unravel_index(action, sizes)) if sizes else action
        action = action.astype(env.action_spec.dtype)
        after, timestep = env.step(state, action)
        done = timestep.last()
        terminated = done & (timestep.discount == 0).all()
        if self.simulator.limit is not None:
            # Most call it a termination. So they are asked again, without it.
            endless = with_attributes(env, time_limit=suite.NEVER)
            terminated &= endless.step(state, action)[1].last()
        reward = jnp.sum(timestep.reward)
        results = self._observed(timestep), after, reward, terminated, done & ~terminated
        return results, timestep.extras

    def _observed(self, timestep: Any) -> Any:
        spaces = self.observation_space
        obs = map_spaces(
            lambda space, x: jnp.asarray(x, space.dtype).reshape(space.shape),
            spaces,
            _entries(spaces, timestep.observation),
        )
        return obs | {MASK: suite.or_all(obs[MASK], timestep.last())} if MASK in obs else obs


def make(name: str, params: dict[str, Any]) -> Env:
    jumanji = suite.package("jumanji")
    task = suite.task_of(name, sorted(jumanji.registered_environments()))

    def construct(**options: Any) -> Simulator:
        if task.startswith("TSP") and "num_cities" in options:
            from jumanji.environments.routing.tsp.generator import UniformGenerator

            options["generator"] = UniformGenerator(
                whole("num_cities", options.pop("num_cities"), 3)
            )
        env = jumanji.make(task, **options)
        spaces = _space(env.observation_spec, "")
        spec = env.action_spec
        if task.startswith("TSP"):  # where -1 says that no city has been chosen yet
            spaces["position"] = Discrete(spaces["position"].n + 1, start=-1)
        mask = spaces.get(MASK)
        sizes = None
        if spec.dtype.kind == "f":
            action: Space = Box(spec.minimum, spec.maximum, spec.shape)
        elif spec.shape == ():
            action = Discrete(int(spec.maximum) + 1)
        else:
            counts = (np.broadcast_to(spec.maximum, spec.shape) + 1).tolist()
            action = MultiDiscrete(counts if mask is None else [mask.shape[-1]] * len(counts))
            if mask is not None and mask.shape == tuple(counts):  # of the parts together
                sizes = mask.shape
                action = Discrete(math.prod(counts))
                spaces[MASK] = Box(0, 1, (math.prod(counts),), bool)
        return Simulator(env, spaces, action, getattr(env, "time_limit", None), sizes)

    return suite.built(JumanjiEnv, name, construct, params)


def _space(spec: Any, name: str) -> Any:
    """Its integers are mostly counts and coordinates, so they become floats."""
    from jumanji import specs

    if not isinstance(spec, specs.Array):
        return {key: _space(each, key) for key, each in spec._specs.items()}
    if isinstance(spec, specs.DiscreteArray) and name != "step_count":
        return Discrete(spec.num_values)
    low, high = getattr(spec, "minimum", -math.inf), getattr(spec, "maximum", math.inf)
    high = high + 1 if isinstance(spec, specs.DiscreteArray) else high  # as its last step shows
    return Box(low, high, spec.shape, bool if spec.dtype == bool else np.float32)


def _entries(spaces: Any, obs: Any) -> Any:
    if not isinstance(spaces, dict):
        return obs
    return {name: _entries(each, getattr(obs, name)) for name, each in spaces.items()}
