"""Constraints as Terminations (Chane-Sane et al., 2024, arXiv:2403.18765), on top of PPO."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl import Clock, Spec, field
from jaxrl.agents.base import cost_of
from jaxrl.agents.ppo import PPO, PPOState, Sample
from jaxrl.parts import losses, replicas, schedules
from jaxrl.parts.schedules import Scheduled
from jaxrl.parts.updates import Metrics
from jaxrl.sources import Rollout

__all__ = ["CaT"]


class CaTState(PPOState):
    violation_scale: jax.Array  # a moving average of each rollout's largest violation
    lowest_reward: jax.Array  # so far, or 0


class CaT(PPO):
    """PPO for which a positive `info["cost"]` may end the return. The env itself plays on.

    >>> run = jaxrl.train(agents.CaT(), envs.make("SafeCartPole"), steps=50_000)
    """

    max_termination: float | Scheduled = field(
        default=0.25, min=0, max=1, help="Probability at the largest violation. 1 is a hard limit."
    )
    violation_decay: float = field(default=0.95, min=0, max=1, help="Decay of its moving average.")

    weights: ClassVar[Any] = (*PPO.weights, "violation_scale", "lowest_reward")

    def init(self, key: jax.Array, spec: Spec) -> CaTState:
        state = super().init(key, spec)
        return CaTState(**vars(state), violation_scale=jnp.float32(0), lowest_reward=jnp.float32(0))

    def learn(
        self, state: Any, batch: Rollout, key: jax.Array, clock: Clock
    ) -> tuple[PPOState, Metrics]:
        violation = jax.nn.relu(cost_of(self, batch))
        largest, lowest = replicas.mean((violation.max(), batch.reward.min()))
        scale = self.violation_decay * state.violation_scale + (1 - self.violation_decay) * largest
        scale = jnp.where(state.violation_scale > 0, scale, largest)
        max_probability = schedules.value(self.max_termination, clock.progress, state.updates)
        ending = max_probability * jnp.minimum(violation / (scale + 1e-12), 1)
        lowest = jnp.minimum(state.lowest_reward, lowest)
        state = state.replace(violation_scale=scale, lowest_reward=lowest)
        state, metrics = super().learn(state, batch.replace(info={"ending": ending}), key, clock)
        return state, metrics | {"termination_probability": ending.mean()}

    def samples(self, state: Any, rollout: Rollout) -> tuple[Sample, jax.Array]:
        # The paper's rewards are never negative, and an ending is worth 0. If some are, it is worth
        # the lowest of them for ever, or the agent would seek violations to escape them.
        lowest = state.lowest_reward
        lowest = state.reward_scaler(lowest) if self.normalize_reward else lowest
        worst = self.reward_scale * lowest / jnp.maximum(1 - self.gamma, 1e-3)
        ending = rollout.info["ending"]
        reward = (1 - ending) * rollout.reward + ending * worst
        return super().samples(state, rollout.replace(reward=reward))

    def targets(
        self, rollout: Rollout, value: jax.Array, next_value: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        ends = self.trace_ends(rollout)
        gamma = self.gamma * (1 - rollout.info["ending"])
        gae = losses.gae(rollout.reward, value, next_value, *ends, gamma, self.gae_lambda)
        return self.extended_advantages(gae), value + gae
