"""Counts what is wrong in an env's steps, and keeps a blown-up simulator's values from agents."""

import jax
import jax.numpy as jnp

from jaxrl._core import Env, Mean, masks
from jaxrl._core.env import last_reward, not_finite
from jaxrl.parts import batches
from jaxrl.sources._rollout import Rollout, where_rows

NON_FINITE = "non_finite_obs"
#: While a failure is replayed, this metric is not finite if an observation is not.
SUM = "sum_of_observations"
summing = jax.make_user_context(False)


def mended(rollout: Rollout, env: Env) -> tuple[Rollout, dict[str, Mean]]:
    """An episode that ends in an observation that is not finite ends in the one before instead.

    Also returns metrics: of such observations, within episodes too, and of empty action masks.
    """
    done = rollout.done
    space = env.action_space
    blown = done & not_finite(rollout.next_obs, done)
    found = {NON_FINITE: blown | not_finite(rollout.obs, done)}
    if masks.fits(env.observation_space, space):
        found[masks.EMPTY] = masks.is_empty(space, batches.flatten(masks.entry(rollout.obs)))
    sums = {}
    if summing.value:
        arrays = jax.tree.leaves((rollout.obs, rollout.next_obs))
        sums[SUM] = Mean.of(sum(x.sum(dtype=jnp.float32) for x in arrays))
    rollout = rollout.replace(
        next_obs=where_rows(blown, rollout.obs, rollout.next_obs),
        reward=last_reward(rollout.reward, rollout.next_obs, done),
    )
    return rollout, sums | {
        name: Mean(steps.sum(dtype=jnp.float32), jnp.float32(done.size))
        for name, steps in found.items()
    }
