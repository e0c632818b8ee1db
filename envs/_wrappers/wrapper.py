"""The base of envs that change another."""

from collections.abc import Callable
from typing import Any, Self

import jax

from jaxrl._core import Env, HostEnv, Space, Struct, fields, map_spaces, masks
from jaxrl._core import info as infos
from jaxrl._core.env_check import check_is_env
from jaxrl._core.struct import with_attributes
from jaxrl._utils import limits
from jaxrl._utils.errors import ConfigError

Step = tuple[Any, Any, Any, Any, Any]


class Wrapper(Env):
    """Passes everything on to `env`, parameters included, so that sweeps and presets reach it.

    Override what is to change. One that keeps a state of its own also defines `inner_state`.

    >>> class ScaleReward(envs.Wrapper):
    ...     scale: float = 0.1
    ...     def step(self, key, state, action):
    ...         obs, state, reward, terminated, truncated = self.env.step(key, state, action)
    ...         return obs, state, self.scale * reward, terminated, truncated
    >>> scaled = ScaleReward(env=envs.make("CartPole-v1")).replace(scale=0.5, length=1.0)
    """

    env: Env

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(check_is_env(self.env), HostEnv):
            raise ConfigError(
                f"{self.name} is not written in JAX, so jaxrl's wrappers cannot step it. Use "
                "Gymnasium's, with envs.from_gymnasium."
            )
        if len(self._layers) > limits.NESTING + 1:
            raise ConfigError(f"{self.name} has over the limit of {limits.NESTING} wrappers.")
        if self.env._outermost:
            raise ConfigError(f"A wrapper {self.env._outermost}.")

    @property
    def name(self) -> str:
        return self.env.name

    @property  # type: ignore[misc]
    def max_episode_steps(self) -> int | None:
        return self.env.max_episode_steps

    @property
    def costly_reset(self) -> bool | None:  # type: ignore[override]
        return self.env.costly_reset

    @property
    def num_agents(self) -> int | None:  # type: ignore[override]
        return self.env._agents

    @property
    def observation_space(self) -> Any:
        return self.env.observation_space

    @property
    def action_space(self) -> Space:
        return self.env.action_space

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        return self.env.reset(key)

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> Step:
        return self.env.step(key, state, action)

    def inner_state(self, state: Any) -> Any:
        """The state of `env` within this one's, for its `info` and its pictures."""
        return state

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        return infos.of(self.env, self.inner_state(state), action, self.inner_state(next_state))

    def goal_reward(self, achieved: Any, desired: Any) -> tuple[Any, Any]:
        return self.env.goal_reward(achieved, desired)

    def init_carry(self, key: jax.Array) -> Any:
        return self.env.init_carry(key)

    def with_carry(self, carry: Any) -> Env:
        inner = self.env.with_carry(carry)
        return self if inner is self.env else with_attributes(self, env=inner)

    def update_carry(
        self, carry: Any, rollout: Any, returns: jax.Array
    ) -> tuple[Any, dict[str, Any]]:
        return self.env.update_carry(carry, rollout, returns)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed: its own, or else those of `env`."""
        outer = {spec.name: changes.pop(spec.name) for spec in fields(self) if spec.name in changes}
        if changes:
            outer["env"] = outer.get("env", self.env).replace(**changes)
        return Struct.replace(self, **outer)

    def render(self, obs: Any, state: Any) -> Any:
        return self.env.render(*self._within(obs, state))

    def _within(self, obs: Any, state: Any) -> tuple[Any, Any]:
        """The observation and the state of `env`."""
        return obs, self.inner_state(state)

    @property
    def _has_info(self) -> bool:
        return self.env._has_info if self._passes_on("info") else super()._has_info

    @property
    def _has_goals(self) -> bool:
        return self.env._has_goals if self._passes_on("goal_reward") else super()._has_goals

    @property
    def _layers(self) -> list[Env]:
        return [self, *(self.env._layers if isinstance(self.env, Wrapper) else [self.env])]

    @property
    def _has_mask(self) -> bool:
        return masks.fits(self.env.observation_space, self.env.action_space)

    def _passes_on(self, method: str) -> bool:
        return str(getattr(type(self), method).__module__).startswith("jaxrl.")

    def _check_training(self) -> None:
        self.env._check_training()

    @property
    def _outlasting(self) -> Callable[[Any], list[Any]] | None:
        inner = self.env._outlasting
        return inner and (lambda state: inner(self.inner_state(state)))

    @property
    def _frame_shapes(self) -> tuple[tuple[int, ...], ...] | None:
        def shapes(env: Env) -> Any:
            return map_spaces(lambda space: space.shape, env.observation_space)

        frames = self.env._frame_shapes
        return frames if frames and shapes(self) == shapes(self.env) else None

    @property
    def _has_viewer(self) -> bool:
        return self.env._has_viewer

    def _viewer(self, moments: list[tuple[Any, Any]]) -> str:
        return self.env._viewer([self._within(*moment) for moment in moments])

    @property
    def _frame_seconds(self) -> float:
        return self.env._frame_seconds
