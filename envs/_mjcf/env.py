"""A robot's MJCF file as an env on MJX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Box, Env, Struct, field, fields
from jaxrl._core.struct import is_static
from jaxrl._utils.errors import ConfigError, unknown
from jaxrl._utils.files import PathLike
from jaxrl.envs._adapters.physics import PhysicsEnv, precise
from jaxrl.envs._host import camera
from jaxrl.envs._mjcf import reading

# All of `mjx.Data` that one step hands to the next. The rest follows from it, and is far larger.
_CARRIED = "time", "qpos", "qvel", "act", "qacc_warmstart"
_IN_KEYFRAME = "time", "qpos", "qvel", "act", "ctrl", "mocap_pos", "mocap_quat"
_FUNCTIONS = "observe", "reward", "terminated"
# In radians or metres per physics step. MuJoCo's own limit would let through observations of 1e7,
# from which a normaliser never recovers.
_FASTEST = 100


class _State(Struct):
    physics: dict[str, jax.Array]
    obs: Any
    reward: jax.Array
    done: jax.Array
    info: dict[str, Any]
    metrics: dict[str, Any]


class MjcfEnv(PhysicsEnv):
    # MJX's solver diverges with hardly any friction, and locks a joint whose dry friction is 0.
    friction_scale: float | None = field(
        default=None, min=0.01, help="Factor on contacts' friction."
    )
    damping_scale: float | None = field(default=None, min=0, help="Factor on joints' damping.")
    frictionloss_scale: float | None = field(
        default=None, min=1e-6, help="Factor on joints' dry friction."
    )
    reset_noise: float = field(default=0.01, min=0, help="Half the range of a start's noise.")
    observe: Callable[..., Any] = field(static=True)
    reward: Callable[..., Any] = field(static=True)
    terminated: Callable[..., Any] = field(static=True)
    substeps: int = field(default=1, static=True, min=1, help="Physics steps per action.")
    keyframe: str | None = field(default=None, static=True, help="Where episodes start.")
    camera: str | None = field(default=None, static=True, help="The one that videos use.")

    def __post_init__(self) -> None:
        super().__post_init__()
        model = self.unwrapped.mj_model
        named = {
            "keyframe": [model.key(i).name for i in range(model.nkey)],
            "camera": [model.cam(i).name for i in range(model.ncam)],
        }
        for kind, names in named.items():
            if getattr(self, kind) not in (None, *filter(None, names)):
                raise unknown(kind, getattr(self, kind), filter(None, names))

    @property
    def action_space(self) -> Box:
        low, high = self.unwrapped.mj_model.actuator_ctrlrange.T
        has_range = low < high
        return Box(np.where(has_range, low, -np.inf), np.where(has_range, high, np.inf))

    def render(self, obs: Any, state: Any) -> Any:
        qpos = state[0].physics["qpos"]
        return camera.picture(self.unwrapped.mj_model, qpos, self.keyframe, self.camera)

    @property
    def _frame_seconds(self) -> float:
        return float(self.substeps * self.unwrapped.mj_model.opt.timestep)

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """No path is in it. Its functions are the user's own, so `envs.make` never gets it."""
        traced = {x.name: getattr(self, x.name) for x in fields(self) if not is_static(x)}
        static = {n: getattr(self, n) for n in ("substeps", "keyframe", "max_episode_steps")}
        functions = {name: self._to_fingerprint(name) for name in _FUNCTIONS}
        # Another keyword counts as edited code, with a warning. Another static value is refused,
        # so that after any edit to the file its earlier runs would no longer open.
        return traced, {f"mjcf_{self.unwrapped.sha256}": True} | static | functions

    def _to_fingerprint(self, name: str) -> Callable[[Any], Any]:
        """A description knows a function by its trace, but has no `mjx.Data` to try it on."""

        def stand_in(obs: Any) -> Any:
            data = jax.tree.map(jnp.zeros_like, self.unwrapped.mjx_data)
            with precise():
                return self._call(name, data)

        stand_in.__name__ = getattr(getattr(self, name), "__name__", name)
        return stand_in

    def _first_state(self, key: jax.Array) -> _State:
        start = self._start()
        position_key, velocity_key = jax.random.split(key)

        def noisy(key: jax.Array, x: jax.Array) -> jax.Array:
            return x + self.reset_noise * jax.random.uniform(key, x.shape, x.dtype, -1, 1)

        qpos = noisy(position_key, start.qpos)
        quaternions = _quaternions(self.unwrapped.mj_model)
        lengths = jnp.linalg.norm(qpos[quaternions], axis=1, keepdims=True)
        start = start.replace(
            qpos=qpos.at[quaternions].divide(lengths), qvel=noisy(velocity_key, start.qvel)
        )
        physics = _carried(start)
        obs = self._call("observe", _forward(self, physics, start.ctrl))
        return _State(
            physics=physics, obs=obs, reward=jnp.float32(0), done=jnp.bool(0), info={}, metrics={}
        )

    def _next_state(self, state: _State, action: jax.Array) -> _State:
        from mujoco import mjx

        model = self._model()
        start = self._start()
        ctrl = jnp.asarray(action, start.ctrl.dtype)

        def substep(physics: dict[str, jax.Array], _: None) -> tuple[Any, None]:
            return _carried(mjx.step(model, start.replace(ctrl=ctrl, **physics))), None

        physics = jax.lax.scan(substep, state.physics, length=self.substeps)[0]
        data = _forward(self, physics, ctrl)
        obs, reward, terminated = (self._call(name, data) for name in _FUNCTIONS)
        is_sound = (abs(physics["qvel"]) * model.opt.timestep < _FASTEST).all()
        # The loop counts an episode that ends in NaN, and keeps its last step from the agent.
        obs, reward = jax.tree.map(lambda x: jnp.where(is_sound, x, jnp.nan), (obs, reward))
        done = (terminated != 0) | ~is_sound
        return state.replace(physics=physics, obs=obs, reward=reward, done=done)

    def _start(self) -> Any:
        import mujoco

        model = self.unwrapped.mj_model
        start = mujoco.MjData(model)
        if self.keyframe is not None:
            mujoco.mj_resetDataKeyframe(model, start, model.key(self.keyframe).id)
        data = self.unwrapped.mjx_data
        return data.replace(
            **{n: jnp.array(getattr(start, n), data.qpos.dtype) for n in _IN_KEYFRAME}
        )

    def _model(self) -> Any:
        """With the constants that `mj_setConst` would derive from the scaled masses."""
        import mujoco

        model = self.unwrapped.mjx_model
        is_force = np.isin(np.arange(mujoco.mjNGAIN), (2, 3))  # among a muscle's parameters
        gains = (model.actuator_gaintype != mujoco.mjtGain.mjGAIN_MUSCLE)[:, None] | is_force
        biases = (model.actuator_biastype != mujoco.mjtBias.mjBIAS_MUSCLE)[:, None] | is_force
        scaled = {
            "mass_scale": {"actuator_acc0": -1, "stat.meaninertia": 1},
            "motor_scale": {"actuator_gainprm": 1.0 * gains, "actuator_biasprm": 1.0 * biases},
            "damping_scale": {"dof_damping": 1, "tendon_damping": 1},
            "frictionloss_scale": {"dof_frictionloss": 1, "tendon_frictionloss": 1},
        }
        return self._applied(model, scaled)

    def _call(self, name: str, data: Any) -> Any:
        """One of the user's functions, with a result of the right shape in float32."""
        arguments = {"data": data} | ({"action": data.ctrl} if name == "reward" else {})
        call = f"{name}({', '.join(arguments)})"
        try:
            result = getattr(self, name)(*arguments.values())
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise ConfigError(
                f"{call} cannot be traced: {type(error).__name__}: {reason} (It must be a "
                "function of mjx.Data in pure JAX, with jnp for np, and &, | and jnp.where for "
                "and, or and if.)"
            ) from error
        is_obs = name == "observe"
        for x in (result.values() or [{}]) if is_obs and isinstance(result, dict) else [result]:
            is_array = isinstance(x, jax.Array | np.ndarray | np.generic | int | float)
            if not is_array or jnp.ndim(x) != int(is_obs) or jnp.size(x) == 0:
                seen = f"shape {jnp.shape(x)}" if is_array else f"a {type(x).__name__}"
                wanted = "a vector, or a dict of vectors" if is_obs else "a scalar, of shape ()"
                raise ConfigError(f"{call} returned {seen}, but must return {wanted}.")
        return jax.tree.map(jnp.float32, result)

    def _try_out(self, name: str) -> None:
        """Also on NumPy's arrays, which refuse an index past the end where JAX reads the last."""
        data = self.unwrapped.mjx_data
        with precise(), np.errstate(all="ignore"):
            jax.eval_shape(lambda data: self._call(name, data), data)
            try:
                jax.eval_shape(lambda: self._call(name, jax.device_get(data)))
            except ConfigError as error:  # Any other is of what only JAX's arrays can do.
                if isinstance(cause := error.__cause__, IndexError):
                    raise ConfigError(f"{name} reads past the end of an array: {cause}.") from cause

    def __repr__(self) -> str:
        return f"MjcfEnv({self.name!r})"


@jax.jit  # so that `reset` and `step` share one trace
def _forward(env: MjcfEnv, physics: dict[str, jax.Array], ctrl: jax.Array) -> Any:
    """After a step, all that is derived describes the state before it. XLA drops what is unread."""
    from mujoco import mjx

    model = env._model()
    data = mjx.forward(model, env._start().replace(ctrl=ctrl, **physics))
    # In a model with no constraints, MJX returns before it gets to these sensors.
    return data if data._impl.nefc else mjx.sensor_acc(model, data)


def _carried(data: Any) -> dict[str, jax.Array]:
    return {name: getattr(data, name) for name in _CARRIED}


def _quaternions(model: Any) -> np.ndarray:
    """Their indices in `qpos`, with a row for each."""
    import mujoco

    free = model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE] + 3
    ball = model.jnt_qposadr[model.jnt_type == mujoco.mjtJoint.mjJNT_BALL]
    return np.concatenate([free, ball])[:, None] + np.arange(4)


def qpos_and_qvel(data: Any) -> jax.Array:
    return jnp.concatenate([data.qpos, data.qvel])


def never(data: Any) -> bool:
    return False


def from_mjcf(
    path: PathLike,
    *,
    reward: Callable[[Any, jax.Array], Any],
    terminated: Callable[[Any], Any] | None = None,
    observe: Callable[[Any], Any] | None = None,
    substeps: int = 1,
    max_episode_steps: int | None = 1000,
    reset_noise: float = 0.01,
    keyframe: str | None = None,
    camera: str | None = None,
    **parameters: float,
) -> Env:
    """A robot's MJCF file as an env on MJX. An action is `data.ctrl`, held for `substeps` steps.

    The functions get the `mjx.Data` after those steps and `mjx.forward`. By default an observation
    is `qpos` and `qvel`, and no episode terminates. One starts at `keyframe`, or else at `qpos0`,
    with uniform noise of up to `reset_noise` on `qpos` and `qvel`.

    `parameters` are `gravity`, `mass_scale`, `friction_scale`, `motor_scale`, `damping_scale` and
    `frictionloss_scale`. They and `reset_noise` can be swept and randomised.

    >>> from importlib.metadata import distribution
    >>> hopper = envs.from_mjcf(
    ...     distribution("brax").locate_file("brax/envs/assets/hopper.xml"),
    ...     reward=lambda data, action: 1 + data.qvel[0],
    ...     terminated=lambda data: abs(data.qpos[2]) > 0.2,
    ...     substeps=4,
    ... )
    """
    robot = reading.read(path)
    env = MjcfEnv(
        unwrapped=robot,
        label=f"mjcf/{robot.name}",
        reward=reward,
        terminated=never if terminated is None else terminated,
        observe=qpos_and_qvel if observe is None else observe,
        substeps=substeps,
        max_episode_steps=max_episode_steps,
        reset_noise=reset_noise,
        keyframe=keyframe,
        camera=camera,
        **parameters,
    )
    for name in _FUNCTIONS:
        env._try_out(name)
    return env
