"""Adapters for Navix and XLand-MiniGrid, whose observations are grids of ids."""

from typing import Any

import jax
import numpy as np

from jaxrl._core import Box, Discrete, Env, MultiDiscrete, Space
from jaxrl._utils.errors import unknown
from jaxrl.envs._adapters import suite
from jaxrl.envs._adapters.suite import Simulator, SuiteEnv

_NAVIX_VIEWS = [
    kind + view for kind in ("symbolic", "categorical", "rgb") for view in ("", "_first_person")
]
_NAVIX_IDS = 11, 6, 4  # of entities, colours and states. Its own spaces declare too few.


class NavixEnv(SuiteEnv):
    """`simulator.params` says whether its observations may need its cached picture."""

    def _reset(self, key: jax.Array) -> tuple[Any, Any]:
        timestep = self.unwrapped.reset(key)
        if not self.simulator.params:  # The picture is most of a state's size.
            timestep = timestep.replace(state=timestep.state.replace(cache=None))
        return timestep.observation, timestep

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any]:
        after = self.unwrapped._step(state, action)  # `step` adds a reset
        info = {name: x for name, x in after.info.items() if name != "return"}
        ends = after.is_termination(), after.is_truncation()
        return (after.observation, after, after.reward, *ends), info


class XMiniGridEnv(SuiteEnv):
    def _reset(self, key: jax.Array) -> tuple[Any, Any]:
        timestep = self.unwrapped.reset(self.simulator.params, key)
        return timestep.observation, timestep

    def _step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any]:
        after = self.unwrapped.step(self.simulator.params, state, action)
        terminated = after.discount == 0
        return (after.observation, after, after.reward, terminated, after.last() & ~terminated), {}

    def render(self, obs: Any, state: Any) -> Any:
        return self.unwrapped.render(self.simulator.params, state)


def make_navix(name: str, params: dict[str, Any]) -> Env:
    """`observation_fn` may also be the name of one of Navix's."""
    navix = suite.package("navix")
    task = suite.task_of(name, navix.registry())
    views = navix.observations

    def construct(observation_fn: Any = "symbolic", **options: Any) -> Simulator:
        if isinstance(observation_fn, str):
            if observation_fn not in _NAVIX_VIEWS:
                raise unknown("observation_fn", observation_fn, _NAVIX_VIEWS)
            observation_fn = getattr(views, observation_fn)
        env = navix.make(task, observation_fn=observation_fn, **options)
        obs = jax.eval_shape(env.reset, suite.first_key()).observation
        space: Space = Box(shape=obs.shape, dtype=obs.dtype)
        if observation_fn in (views.symbolic, views.symbolic_first_person):
            space = _ids(_NAVIX_IDS, obs)
        elif observation_fn in (views.categorical, views.categorical_first_person):
            space = Box(shape=obs.shape)  # Its ids run from -1, for a wall, to 100, for outside.
        draws = not getattr(observation_fn, "__name__", "").startswith(("symbolic", "categorical"))
        return Simulator(env, space, Discrete(len(env.action_set)), env.max_steps, draws)

    return suite.built(NavixEnv, name, construct, params)


def make_xminigrid(name: str, params: dict[str, Any]) -> Env:
    xminigrid = suite.package("xminigrid")
    task = suite.task_of(name, xminigrid.registered_environments())

    def construct(**options: Any) -> Simulator:
        from xminigrid.core.constants import NUM_COLORS, NUM_TILES

        env, env_params = xminigrid.make(task, **options)
        obs = jax.eval_shape(lambda key: env.reset(env_params, key), suite.first_key()).observation
        space = _ids((NUM_TILES, NUM_COLORS), obs)
        action = Discrete(env.num_actions(env_params))
        return Simulator(env, space, action, env_params.max_steps, env_params)

    return suite.built(XMiniGridEnv, name, construct, params)


def _ids(sizes: Any, obs: Any) -> MultiDiscrete:
    return MultiDiscrete(np.broadcast_to(sizes, obs.shape).tolist(), dtype=obs.dtype)
