"""The score of a stored run that has no env. `results` could not compute it without the agent."""

from typing import Any

import jax
import numpy as np

from jaxrl._evaluation.fitted_q import estimate_returns
from jaxrl._loop import loop
from jaxrl._loop.loop import TrainState
from jaxrl._parallel.population import member_state
from jaxrl._training.experiment import Member
from jaxrl._training.signals import Signals
from jaxrl._utils.errors import ConfigError, warn


def of_members(
    members: list[Member], chosen: list[int], state: TrainState, data: Any, signals: Signals
) -> np.ndarray:
    """NaN but for the `chosen` ones, and if there is none: with memory, say, or with no rewards."""
    estimates = np.full(len(members), np.nan, np.float32)
    state = state.replace(source=())
    policies = (loop.policy(members[i].problem, member_state(state, i)) for i in chosen)
    try:
        for i, estimate in zip(chosen, estimate_returns(policies, data), strict=True):
            estimates[i] = estimate
            if signals.received:
                break
    except ConfigError:
        pass
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        warn(f"The run is stored without its estimated_return ({error}).")
    return estimates
