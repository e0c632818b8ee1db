"""Where gymnax's envs, by name, depart from what its interface suggests."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._utils.errors import ConfigError

# Their pixels are 0 or 1, which gymnax gives as floats. Booleans take a quarter of the room.
BINARY = {
    f"{game}-MinAtar" for game in ("Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders")
}

# Parameters that gymnax stores although they follow from others.
DERIVED: dict[str, dict[str, Any]] = {
    "CartPole-v1": {
        "total_mass": lambda p: p["masscart"] + p["masspole"],
        "polemass_length": lambda p: p["masspole"] * p["length"],
    },
}

# Parameters that it stores and never reads.
_UNREAD = {
    "Acrobot-v1": ["link_length_2"],
    "Asterix-MinAtar": ["shot_cool_down"],
    "Seaquest-MinAtar": ["ramp_interval", "enemy_move_interval"],
    "SimpleBandit-bsuite": ["optimal_return"],
}

# The parameter that puts off a chain's reward, and the further steps that it needs.
_CHAINS = {
    "DiscountingChain-bsuite": ("reward_timestep", 0),
    "MemoryChain-bsuite": ("memory_length", 1),
    "UmbrellaChain-bsuite": ("chain_length", 0),
}

# They observe their clock, so the horizon is part of the task, and there is no value beyond it.
_TIMED = {"BernoulliBandit-misc", "GaussianBandit-misc", "MetaMaze-misc", "PointRobot-misc"}


def endings(name: str, state: Any, params: Any, terminated: Any, truncated: Any) -> tuple[Any, Any]:
    """gymnax's two flags, as the original task has them. Episodes end where they do in gymnax."""
    if name == "DiscountingChain-bsuite":  # Bootstrapping would count its last reward again.
        return terminated | (state.time >= jnp.max(params.reward_timestep)), truncated
    if name == "MetaMaze-misc":  # It terminates by accident, when a respawn lands on the goal.
        return truncated, terminated | truncated
    return terminated | truncated if name in _TIMED else terminated, truncated


def check_change(name: str, parameter: str, old: Any, new: Any) -> None:
    if parameter in _UNREAD.get(name, []) and (isinstance(new, jax.core.Tracer) or new != old):
        raise ConfigError(f"gymnax's {name} never reads {parameter}, so it would do nothing.")


def limit(name: str, params: dict[str, Any], default: Any) -> Any:
    """gymnax's `default` episode limit, or what a longer chain needs to reach its reward."""
    parameter, more = _CHAINS.get(name, ("", 0))
    if parameter not in params or isinstance(params[parameter], jax.core.Tracer):
        return default
    return max(default, int(np.max(np.asarray(params[parameter]))) + more)


def check_built(name: str, env: Any) -> None:
    """Refuse the keywords that gymnax takes and then gets wrong."""
    if name == "Reacher-misc" and env.num_joints != 2:
        raise ValueError("gymnax's Reacher works only with two joints.")
    if name == "MetaMaze-misc" and not env.env_map[tuple(env.center_position)]:
        raise ValueError("gymnax would start each episode inside a wall.")
    if name == "DiscountingChain-bsuite" and not 0 <= env.mapping_seed < env.n_actions:
        raise ValueError(f"mapping_seed is the best chain, so it must be below {env.n_actions}.")
