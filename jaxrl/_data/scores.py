"""Returns on D4RL's scale."""

import re
from typing import Any

import numpy as np

from jaxrl._utils.errors import ConfigError, warn

# The returns of a random policy and of an expert (Fu et al., 2020, arXiv:2004.07219).
_D4RL = {
    "hopper": (-20.272305, 3234.3),
    "halfcheetah": (-280.178953, 12135.0),
    "walker2d": (1.629008, 4592.3),
    "ant": (-325.6, 3879.7),
    "antmaze": (0.0, 1.0),
}


def normalized_score(returns: Any, reference: Any) -> Any:
    """100 x (returns - low) / (high - low).

    `reference` is `(low, high)`, a `Dataset` that carries them, or a D4RL task by a name such as
    "hopper", "hopper-medium-v2" or "gymnasium/Hopper-v5".

    >>> float(jaxrl.data.normalized_score(40, (-10, 90)))
    50.0
    """
    pair = references(reference)
    if pair is None:
        named = repr(reference) if isinstance(reference, str | None) else "this data set"
        raise ConfigError(
            f"There are no reference returns for {named}. Pass (low, high), or one of: "
            f"{', '.join(_D4RL)}."
        )
    low, high = pair
    return 100 * (np.asarray(returns) - low) / (high - low)


def warn_of_friction(data_name: str, env: Any) -> None:
    """Where D4RL's Walker2d data meets the env that Gymnasium changed."""
    options = getattr(getattr(env, "recipe", None), "options", {})
    is_d4rl = re.search(r"walker2d[-_]\w[\w-]*-v[0-2](\.hdf5)?$", data_name)
    if is_d4rl and env.name == "gymnasium/Walker2d-v5" and "xml_file" not in options:
        warn(
            "Walker2d-v5's right foot has a friction of 1.9, but D4RL's data had 0.9. "
            "Pass xml_file='walker2d.xml' to envs.make (--env-params) for the older model."
        )


def references(source: Any) -> tuple[float, float] | None:
    if isinstance(source, str):
        # Brax's tasks of these names have other dynamics, and so match nothing.
        return _D4RL.get(re.split(r"[-_]", source.lower().removeprefix("gymnasium/"))[0])
    return checked(getattr(source, "reference_scores", source))


def checked(pair: Any) -> tuple[float, float] | None:
    if pair is None:
        return None
    try:
        low, high = map(float, pair)
    except (TypeError, ValueError):
        low = high = np.nan
    if not -np.inf < low < high < np.inf:
        raise ConfigError(f"Reference returns must be (low, high) with low < high, not {pair!r}.")
    return low, high
