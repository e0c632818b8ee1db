"""Inverse Preference Learning (Hejna and Sadigh, 2023, arXiv:2305.15363)."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl import field
from jaxrl.agents.base import ActorCriticState
from jaxrl.agents.iql import IQL
from jaxrl.parts.updates import Metrics, Params
from jaxrl.sources import Preferences, Transitions

__all__ = ["IPL"]


class IPL(IQL):
    """IQL from preferences between segments, with no reward model: Q - gamma V' is the reward.

    >>> compared = jaxrl.data.with_preferences(data, first=[0, 50], second=[200, 420], length=25)
    >>> run = jaxrl.train(agents.IPL(), pendulum, data=compared, steps=100)
    """

    reward_penalty: float = field(default=0.5, min=0, help="Weight of the implied reward's square.")
    num_pairs: int = field(default=16, static=True, min=1, help="Comparisons in an update.")

    learns_reward: ClassVar[bool] = True
    extension_hooks = ("loss", "update")
    # These fields of IQL have nothing to act on.
    reward_unit: ClassVar[str] = "raw"  # type: ignore[misc]
    reward_scale: ClassVar[float] = 1.0  # type: ignore[misc]
    reward_shift: ClassVar[float] = 0.0  # type: ignore[misc]
    online: ClassVar[bool] = False  # type: ignore[misc]
    offline_share: ClassVar[float] = 1.0  # type: ignore[misc]
    num_envs: ClassVar[int] = 1  # type: ignore[misc]
    buffer_size: ClassVar[int] = 0  # type: ignore[misc]
    warmup_steps: ClassVar[int] = 0  # type: ignore[misc]
    updates_per_step: ClassVar[float] = 1.0  # type: ignore[misc]

    def source(self) -> Preferences:
        return Preferences.of(self)

    def critic_loss(
        self, params: Params, state: ActorCriticState, batch: Transitions
    ) -> tuple[jax.Array, Metrics]:
        segments = batch.extras["segments"]
        label = batch.extras["label"]
        size = len(batch.reward)
        rows = jax.tree.map(
            lambda x, y: jnp.concatenate([x, y.reshape(-1, *x.shape[1:])]),
            batch.replace(extras=()),
            segments,
        )
        q = self.q_values(params, state, rows)
        reward = q - self.discounted_next_value(state, rows)[None]
        # (critic, 2, pair, time)
        compared = reward[:, size:].reshape(len(q), *segments.reward.shape)
        logits = compared[:, 0].sum(axis=2) - compared[:, 1].sum(axis=2)
        # Bradley-Terry: the segment with the higher sum is the likelier to be preferred.
        preference = optax.sigmoid_binary_cross_entropy(logits, label[None]).mean()
        squares = (jnp.square(compared).mean() + jnp.square(reward[:, :size]).mean()) / 2
        loss = preference + self.reward_penalty * squares
        return loss, {
            "critic_loss": loss,
            "preference_loss": preference,
            "preference_accuracy": jnp.where(logits > 0, label[None], 1 - label[None]).mean(),
            "q_value": q.mean(),
        }
