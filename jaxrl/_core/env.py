"""The environment protocol, and batched calls of it."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._compile import tracing
from jaxrl._core.spaces import Space, is_space, map_spaces
from jaxrl._core.struct import Struct, field
from jaxrl._utils.errors import ConfigError

# An env with no episode limit may never end under a greedy policy, and a compiled loop cannot be
# interrupted. An evaluation gives up after so many steps, with no return.
STEPS_WITHOUT_LIMIT = 100_000


class Env(Struct):
    """An environment: a pytree of parameters with pure, unbatched `reset` and `step`.

    A subclass gives `observation_space` and `action_space`, as class attributes or properties.
    Its fields are traced, so they can be swept, unless declared static.

    >>> class Walk(jaxrl.Env):
    ...     speed: float = 0.1
    ...     max_episode_steps = 50
    ...     observation_space = jaxrl.Box(shape=(1,))
    ...     action_space = jaxrl.Box(-1, 1, (1,))
    ...     def reset(self, key):
    ...         x = jax.random.normal(key, (1,))
    ...         return x, x
    ...     def step(self, key, x, action):
    ...         x = x + self.speed * action
    ...         return x, x, -jnp.abs(x[0]), False, False
    >>> envs.check(Walk(speed=0.2))
    """

    max_episode_steps: int | None = field(
        default=None, static=True, min=1, help="Steps after which an episode is truncated."
    )

    #: Whether `reset` is too much work to compute at every step. If None, its trace decides.
    costly_reset: ClassVar[bool | None] = None
    #: For several agents of one kind. The spaces are then one agent's, and observations, actions
    #: and rewards lead with an axis of this length. All the agents' episodes end together.
    num_agents: ClassVar[int | None] = None
    _outermost: ClassVar[str | None] = None  # what a wrapper around it would do wrong
    _is_self_play: ClassVar[bool] = False
    _has_guide: ClassVar[bool] = False  # whether its resets play the first steps

    if TYPE_CHECKING:

        @property
        def observation_space(self) -> Any: ...

        @property
        def action_space(self) -> Space: ...

    @property
    def name(self) -> str:
        """What messages and plots call this env."""
        return type(self).__name__

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        """Start an episode. Returns `(obs, state)`."""
        raise NotImplementedError(f"{self.name} must define reset(key)")

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        """Take an action, in the env's units. Never resets.

        Returns `(obs, state, reward, terminated, truncated)`. `terminated` says that no more
        reward could follow; `truncated` that the episode was cut short. Collection and evaluation
        also truncate at `max_episode_steps`, so an env need not count its own steps.
        """
        raise NotImplementedError(f"{self.name} must define step(key, state, action)")

    def info(self, state: Any, action: jax.Array, next_state: Any) -> dict[str, Any]:
        """Optional: arrays by name that describe a step, always with the same keys.

        Agents get them as `.info`, and each scalar gives the metrics `final_<name>` and
        `total_<name>`.
        """
        return {}

    def goal_reward(self, achieved: Any, desired: Any) -> tuple[Any, Any]:
        """Optional: `(reward, terminated)` of a step that ends at `achieved`, for hindsight.

        The two are as the entries "achieved_goal" and "desired_goal" of one observation.
        """
        raise NotImplementedError(f"{self.name} has no goal_reward(achieved, desired)")

    def init_carry(self, key: jax.Array) -> Any:
        """Optional: arrays that last from one training episode to the next, as a curriculum's.

        A run's envs share one carry, which checkpoints hold. Evaluation has none.
        """
        return ()

    def with_carry(self, carry: Any) -> "Env":
        """The env in which training goes on, as in `self.replace(level=carry)`."""
        return self

    def update_carry(
        self, carry: Any, rollout: Any, returns: jax.Array
    ) -> tuple[Any, dict[str, Any]]:
        """The carry after each `Rollout`, and any metrics.

        `returns` are shaped (time, env): an episode's return where `rollout.done`, and else 0.
        `rollout.critic.along(rollout)` gives the agent's values of its `obs` and `next_obs`, and
        `rollout.critic.at_start(obs)` those of a batch of first observations.
        """
        return carry, {}

    def render(self, obs: Any, state: Any) -> Any:
        """Optional: a uint8 picture (height, width, 3) for `jaxrl.render`, from NumPy arrays."""
        raise ConfigError(f"{self.name} has no picture. Give your env a method render(obs, state).")

    @property
    def _has_info(self) -> bool:
        return self._defines("info", 3)

    @property
    def _info_shapes(self) -> dict[str, Any] | None:
        """If they are known without a trace."""
        return None

    @property
    def _has_goals(self) -> bool:
        return self._defines("goal_reward", 2)

    def _defines(self, name: str, arguments: int) -> bool:
        """An env may have an attribute of this name with another meaning, which does not count."""
        method = getattr(self, name)
        try:
            inspect.signature(method).bind(*[None] * arguments)
        except (TypeError, ValueError):
            return False
        return getattr(method, "__func__", method) is not getattr(Env, name)

    @property
    def _agents(self) -> int | None:
        """The length of the agents' axis. One learner may also steer `num_agents`, with none."""
        if self.num_agents is None:
            return None
        with tracing.current():
            obs = jax.eval_shape(_first_obs, self, jax.eval_shape(jax.random.key, 0))
        shape = jax.tree.leaves(obs)[0].shape
        return (
            shape[0]
            if len(shape) == len(jax.tree.leaves(self.observation_space, is_space)[0].shape) + 1
            else None
        )

    @property
    def _action_shape(self) -> tuple[int, ...]:
        """Of what `step` takes."""
        return (*filter(None, [self._agents]), *self.action_space.shape)

    def _step_with_info(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any]:
        """The results of `step`, and the info of the simulator that an adapter wraps."""
        raise ConfigError(f"{self.name} wraps no simulator, so leave out info.")

    @property
    def _has_viewer(self) -> bool:
        return False

    def _viewer(self, moments: list[tuple[Any, Any]]) -> str:
        """A web page that plays these (obs, state), for an env that has one and no pictures."""
        raise NotImplementedError

    @property
    def _frame_seconds(self) -> float:
        return 0.05

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The traced and the static keywords with which `envs.make` builds it, if it does."""
        return None

    def _check_training(self) -> None:
        """Raise a `ConfigError` if episode after episode would not be what the user wrote."""

    @property
    def _outlasting(self) -> Callable[[Any], list[Any]] | None:
        """From a state to those of its leaves that the simulator's own reset would leave alone."""
        return None

    @property
    def _frame_shapes(self) -> tuple[tuple[int, ...], ...] | None:
        """If an observation is a stack of frames, the shape of one frame in each of its leaves."""
        return None

    def _head_start(self, state: Any) -> tuple[Any, Any]:
        """The return and the steps that lie behind a batch of starts."""
        return 0, 0


def _first_obs(env: Env, key: jax.Array) -> Any:
    return env.reset(key)[0]


class NoEnv(Env):
    """Stands in where there is only data: it has that data's spaces, and nothing to play."""

    observation_space: Any
    action_space: Space

    @classmethod
    def like(cls, data: Any) -> "NoEnv":
        return cls(observation_space=data.observation_space, action_space=data.action_space)


def reset_batch(env: Env, keys: jax.Array) -> tuple[Any, Any]:
    """One start per key, with no weak types: those would make a loop trace its body twice."""
    with jax.default_matmul_precision("highest"):
        obs, state = jax.vmap(env.reset)(keys)
    return _as_declared(env, obs), jax.tree.map(lambda x: cast(x, x.dtype), state)


def step_batch(
    env: Env, keys: jax.Array, state: Any, action: jax.Array, elapsed: jax.Array
) -> tuple[Any, Any, jax.Array, jax.Array, jax.Array]:
    """Step envs that are `elapsed` steps into their episodes, and apply the episode limit."""
    # An accelerator's default precision is enough for networks, but not for physics.
    with jax.default_matmul_precision("highest"):
        obs, new, reward, terminated, truncated = jax.vmap(env.step)(keys, state, action)
    new = jax.tree.map(lambda x, old: cast(x, old.dtype), new, state)
    terminated, truncated = terminated.astype(bool), truncated.astype(bool)
    if env.max_episode_steps is not None:
        truncated |= elapsed + 1 >= env.max_episode_steps
    return _as_declared(env, obs), new, cast(reward, jnp.float32), terminated, truncated


def as_reward(name: str, reward: Any) -> jax.Array:
    """What a wrapped simulator has paid."""
    if reward is None:
        raise no_reward(name)
    return jnp.asarray(reward, jnp.float32)


def no_reward(name: str) -> ConfigError:
    return ConfigError(f"{name} gave a reward of None. Return a number: 0 if nothing is earned.")


def endless(env: Env) -> ConfigError:
    return ConfigError(
        f"An episode of {env.name} had not ended after {STEPS_WITHOUT_LIMIT:,} steps, so it has no "
        "return. Give the env, or eval_env, the max_episode_steps at which to score it."
    )


def not_finite(obs: Any, like: Any) -> Any:
    """Which observations of a batch, shaped as the flags `like`, hold NaN or infinity."""
    found = like & False
    for x in jax.tree.leaves(obs):
        if jnp.issubdtype(x.dtype, jnp.floating):
            found = found | ~(abs(x) < np.inf).all(tuple(range(like.ndim, x.ndim)))
    return found


def last_reward(reward: Any, next_obs: Any, done: Any) -> Any:
    """`reward`, or 0 where an episode ended by blowing up, and took the reward with it."""
    arrays: Any = np if isinstance(reward, np.ndarray) else jnp
    return arrays.where(done & ~arrays.isfinite(reward) & not_finite(next_obs, done), 0, reward)


def _as_declared(env: Env, obs: Any) -> Any:
    return map_spaces(lambda space, x: cast(x, space.dtype), env.observation_space, obs)


def cast(x: jax.Array, dtype: Any) -> jax.Array:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return x
    return jax.lax.convert_element_type(x, jax.dtypes.canonicalize_dtype(dtype))
