"""Adapter for MuJoCo Playground."""

import copy
import dataclasses
import math
import os
import subprocess
from typing import Any

import jax

from jaxrl._core import Env, field
from jaxrl._utils import leaves, resources
from jaxrl._utils.errors import ConfigError, import_extra, unknown
from jaxrl.envs._adapters.cache import build_once, options_of
from jaxrl.envs._adapters.physics import FIELDS, PhysicsEnv, quiet, use_local_devices
from jaxrl.envs._wrappers.wrappers import action_repeat

PREFIX = "playground/"
_IMPLS = "jax", "warp"
# Ours stand in for the first two. The renderer of the others takes one fixed number of envs.
_NOT_TAKEN = "episode_length", "action_repeat", "vision", "vision_config"
# What a state's info holds for us.
_DRAWN = "_randomized"
_WARP = "_warp"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


class PlaygroundEnv(PhysicsEnv):
    randomizer: Any = field(default=None, static=True)  # Playground's own, drawn for each episode

    def _first_state(self, key: jax.Array) -> Any:
        drawn = {}
        if self.randomizer is not None:
            key, draw_key = jax.random.split(key)
            model, axes = self.randomizer(self.unwrapped.mjx_model, draw_key[None])
            arrays = leaves.named(model)
            drawn = {name: arrays[name][0] for name in leaves.named(axes)}
        return _packed(self._with(drawn).reset(key), drawn)

    def _next_state(self, state: Any, action: jax.Array) -> Any:
        info = dict(state.info)
        simulator = self._with(drawn := info.pop(_DRAWN, {}))
        data = (
            _with_scratch(simulator, state.data, info.pop(_WARP)) if _WARP in info else state.data
        )
        return _packed(simulator.step(state.replace(data=data, info=info), action), drawn)

    def _step_with_info(self, key: jax.Array, state: Any, action: Any) -> tuple[Any, Any]:
        results, info = super()._step_with_info(key, state, action)
        return results, {name: x for name, x in info.items() if name not in (_DRAWN, _WARP)}

    def _with(self, drawn: dict[str, jax.Array]) -> Any:
        """The simulator with these arrays in its model, and then the parameters applied."""
        simulator = copy.copy(self.unwrapped)
        simulator._mjx_model = self._applied(leaves.with_leaves(simulator.mjx_model, drawn), {})
        return simulator

    def _recipe(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        if (options := options_of(self.unwrapped, self.name)) is None:
            return None
        fixed = {"max_episode_steps": self.max_episode_steps, "action_repeat": 1}
        return self._parameters, options | fixed | ({"randomize": True} if self.randomizer else {})

    def __repr__(self) -> str:
        return f"PlaygroundEnv({self.name!r})"


def _packed(state: Any, drawn: dict[str, jax.Array]) -> Any:
    """A state all of whose arrays are one env's own, so that it can be selected, and sharded.

    Warp keeps the contacts of all envs in one list, which it makes afresh at each step.
    """
    info = state.info | ({_DRAWN: drawn} if drawn else {})
    if state.data.impl.value != "warp":
        return state.replace(info=info)
    from mujoco.mjx.warp.types import DATA_NON_VMAP

    scratch = state.data._impl
    per_env = {n: x for n, x in leaves.named(scratch).items() if n not in DATA_NON_VMAP}
    sizes = _Sizes(scratch.naconmax, scratch.naccdmax, scratch.njmax)
    return state.replace(data=state.data.replace(_impl=None), info=info | {_WARP: (per_env, sizes)})


def _without_solver_warnings(model: Any) -> Any:
    """Playground limits the solver's iterations on purpose. Warp would say so at every step."""
    from mujoco.mjx.third_party.mujoco_warp import OverflowType

    shown = OverflowType.ALL & ~(OverflowType.ITERATIONS | OverflowType.LS_ITERATIONS)
    return model.tree_replace({"opt._impl.warn_overflow": int(shown)})


def _with_scratch(simulator: Any, data: Any, packed: tuple[dict[str, Any], "_Sizes"]) -> Any:
    from mujoco import mjx

    blank = mjx.make_data(simulator.mj_model, impl="warp", **vars(packed[1]))
    return data.replace(_impl=blank._impl.replace(**packed[0]))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Sizes:
    naconmax: int
    naccdmax: int
    njmax: int


def _make_room_for_warp() -> None:
    """It allocates outside JAX's pool, which by default takes three quarters of a GPU at once."""
    is_budgeted = any(f"XLA_{x}CLIENT_MEM_FRACTION" in os.environ for x in ("", "PYTHON_"))
    if not is_budgeted:
        os.environ.setdefault(_PREALLOCATE, "false")
    device = jax.local_devices()[0]
    if device.platform == "tpu":
        raise ConfigError("Warp does not run on a TPU. Leave out impl.")
    if device.platform == "cpu" or is_budgeted:
        return
    with jax.ensure_compile_time_eval():
        jax.device_put(0, device).block_until_ready()  # The pool is made for its first array.
    stats = device.memory_stats() or {}
    if stats.get("pool_bytes", 0) > 0.9 * stats.get("bytes_limit", math.inf):
        raise ConfigError(
            f"JAX has taken {stats['pool_bytes'] / 1e9:.0f} GB of {device}, and Warp needs memory "
            f"of its own. Make this env before JAX starts, or set {_PREALLOCATE}=false."
        )
    resources.share_gpu()


def make(name: str, params: dict[str, Any], repeats_itself: bool, randomizes: bool) -> Env:
    """`params` are the physical ones, `max_episode_steps`, and keys of the env's config."""
    if params.get("impl") == "warp":
        _make_room_for_warp()  # before anything starts the backend
    with quiet(), jax.ensure_compile_time_eval():
        registry = import_extra("mujoco_playground", "playground", f"{PREFIX} envs").registry
        use_local_devices()
    if (task := name.removeprefix(PREFIX)) not in registry.ALL_ENVS:
        raise unknown("env", name, [PREFIX + each for each in registry.ALL_ENVS])
    config = registry.get_default_config(task)
    known = [*FIELDS, *(key for key in config if key not in _NOT_TAKEN)]
    for key in params:
        if key.partition(".")[0] not in known:
            raise unknown(f"{name} parameter", key, known)
    if (impl := params.pop("impl", "jax")) not in _IMPLS:
        raise unknown("impl", impl, _IMPLS)
    with quiet():
        randomizer = registry.get_domain_randomizer(task) if randomizes else None
    if randomizes and randomizer is None:
        raise ConfigError(
            f"Playground has no domain randomiser for {task}. Give ranges, as in "
            "randomize={'mass_scale': (0.8, 1.2)}."
        )

    def construct(**options: Any) -> Any:
        try:
            simulator = registry.load(task, config_overrides={"impl": "jax"} | options)
        except (subprocess.CalledProcessError, OSError) as error:
            raise ConfigError(
                f"{name} needs the MuJoCo Menagerie, which Playground fetches with git ({error})."
            ) from error
        except (KeyError, AttributeError) as error:
            raise ValueError(error) from error
        if impl == "warp":
            simulator._mjx_model = _without_solver_warnings(simulator.mjx_model)
        return simulator

    params.setdefault("max_episode_steps", config.episode_length)
    fields = {key: params.pop(key) for key in FIELDS if key in params}
    with quiet():
        simulator = build_once(name, construct, params | ({"impl": impl} if impl != "jax" else {}))
    env = PlaygroundEnv(unwrapped=simulator, label=name, randomizer=randomizer, **fields)
    return action_repeat(env, config.action_repeat if repeats_itself else 1)
