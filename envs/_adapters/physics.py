"""What the envs of Brax, Playground and MJCF files share: their interface, and MJX's model."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._compile import platforms, tracing
from jaxrl._core import Box, Env, field
from jaxrl._core.env import as_reward
from jaxrl._kernels import choice
from jaxrl._utils.quiet import quiet_logs, quiet_mujoco

_PARAMETERS = "gravity", "mass_scale", "friction_scale", "motor_scale"
FIELDS = *_PARAMETERS, "max_episode_steps"  # the keywords of `make` that the simulator does not get


class PhysicsEnv(Env):
    """A simulator without its own wrappers: they replay one start and lose final observations."""

    gravity: float | None = field(default=None, help="Downward acceleration, if not the model's.")
    mass_scale: float | None = field(default=None, min=1e-6, help="Factor on mass and inertia.")
    friction_scale: float | None = field(default=None, min=0, help="Factor on contacts' friction.")
    motor_scale: float | None = field(default=None, min=0, help="Factor on actuators' forces.")
    unwrapped: Any = field(static=True)
    label: str = field(static=True)
    max_episode_steps: int | None = 1000

    costly_reset = True

    @property
    def name(self) -> str:
        return self.label

    @property
    def observation_space(self) -> Any:
        with tracing.current(), _as_anywhere():
            start = _reset.eval_shape(self, jax.eval_shape(jax.random.key, 0))
        return jax.tree.map(lambda x: Box(shape=x.shape), start.obs)

    @property
    def action_space(self) -> Box:
        return Box(-1, 1, (self.unwrapped.action_size,))

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        with _as_anywhere():
            state = _reset(self, key)
        return state.obs, (state, jnp.int32(0))

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any, Any, Any, Any]:
        return self._step_with_info(key, state, action)[0]

    def _step_with_info(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any]:
        before, elapsed = state
        with _as_anywhere():
            after, timed_out = _step(self, before, action)
        info = after.info | after.metrics
        # Some envs add metrics in `step`, but a loop needs one structure.
        after = after.replace(metrics={name: after.metrics[name] for name in before.metrics})
        truncated = self.max_episode_steps is not None and elapsed + 1 >= self.max_episode_steps
        done = jnp.asarray(after.done) != 0
        if timed_out is not None:
            truncated = truncated | (done & timed_out)
            done = done & ~timed_out
        reward = as_reward(self.name, after.reward)
        return (after.obs, (after, elapsed + 1), reward, done, truncated), info

    @property
    def _parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PARAMETERS}

    def _first_state(self, key: jax.Array) -> Any:
        """The simulator's `reset`, with the parameters applied."""
        raise NotImplementedError

    def _next_state(self, state: Any, action: jax.Array) -> Any:
        raise NotImplementedError

    def _advanced(self, state: Any, action: jax.Array) -> tuple[Any, Any]:
        """The next state, and whether an ending in it is a time limit. None if it never is."""
        return self._next_state(state, action), None

    def _applied(self, model: Any, scaled: dict[str, Any], pulled: tuple[str, ...] = ()) -> Any:
        """An MJX model with the parameters applied. The arguments name more of its arrays."""
        changes = {}
        for parameter in _SCALED | scaled:
            if (factor := getattr(self, parameter)) is not None:
                powers = _SCALED.get(parameter, {}) | scaled.get(parameter, {})
                for path, power in powers.items():
                    array = functools.reduce(getattr, path.split("."), model)
                    # An actuator with no force range has an infinite one.
                    changes[path] = array * jnp.where(jnp.isinf(array), 1, factor**power)
        if self.gravity is not None:
            changes |= dict.fromkeys(("opt.gravity", *pulled), jnp.array([0, 0, -self.gravity]))
        return model.tree_replace(changes)


# Physics takes seconds to trace. Under `jit` that is done once a call, for all loops and platforms.


@contextlib.contextmanager
def _as_anywhere() -> Iterator[None]:
    with precise(), platforms.tracing_for(None), choice.unfused():
        yield


@jax.jit
def _reset(env: PhysicsEnv, key: jax.Array) -> Any:
    return env._first_state(key)


@jax.jit
def _step(env: PhysicsEnv, state: Any, action: jax.Array) -> Any:
    return env._advanced(state, action)


# The arrays of an MJX model that follow each parameter, and the power in which they do.
_SCALED = {
    "mass_scale": {
        "body_mass": 1,
        "body_subtreemass": 1,
        "body_inertia": 1,
        "dof_armature": 1,  # nearly all of the inertia of some joints
        "tendon_armature": 1,
        "body_invweight0": -1,
        "dof_invweight0": -1,
        "tendon_invweight0": -1,
    },
    "friction_scale": {"geom_friction": 1, "pair_friction": 1},
    "motor_scale": {
        "actuator_gainprm": 1,
        "actuator_biasprm": 1,
        "actuator_forcerange": 1,
        "jnt_actfrcrange": 1,
        "tendon_actfrcrange": 1,
    },
}


@functools.cache
def use_local_devices() -> None:
    """MJX puts its arrays on the first device of a job, which only the first process can use."""
    if jax.process_count() == 1:
        return
    from mujoco.mjx._src import io as mjx

    resolve = mjx._resolve_impl_and_device

    def locally(impl: Any, device: Any = None) -> Any:
        impl, found = resolve(impl, device)
        return impl, device or jax.local_devices(backend=found.platform)[0]

    mjx._resolve_impl_and_device = locally


@contextlib.contextmanager
def precise() -> Iterator[None]:
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"), quiet_logs():
        yield


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """They print about optional GPU back ends, and Brax warns that its envs are not maintained."""
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        quiet_logs(),
        quiet_mujoco(),
    ):
        yield
