"""Keeps what a simulator gives as it blows up out of buffers, normalisers and targets."""

import jax.numpy as jnp

from jaxrl._core.agent import Mean
from jaxrl._core.env import last_reward, not_finite
from jaxrl.sources._rollout import Rollout, where_rows

NON_FINITE = "non_finite_obs"


def mended(rollout: Rollout) -> tuple[Rollout, dict[str, Mean]]:
    """An episode that ends in an observation that is not finite ends in the one before instead.

    Also returns the metric, which counts such observations within episodes too.
    """
    done = rollout.done
    blown = done & not_finite(rollout.next_obs, done)
    count = (blown | not_finite(rollout.obs, done)).sum(dtype=jnp.float32)
    rollout = rollout.replace(
        next_obs=where_rows(blown, rollout.obs, rollout.next_obs),
        reward=last_reward(rollout.reward, rollout.next_obs, done),
    )
    return rollout, {NON_FINITE: Mean(count, jnp.float32(done.size))}
