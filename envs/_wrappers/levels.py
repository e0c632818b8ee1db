"""How each method of `curriculum` weighs its levels, which lie in numbered slots."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl._core import Mean
from jaxrl.parts import batches, losses

_GAE_LAMBDA = 0.95
_GROWTH = 200  # SPaCE adds one level in so many at a time

#: The method's new state, the slots that are to get a new level, and metrics.
_Update = tuple[Any, Any, dict[str, Any]]


class Uniform:
    def __init__(self, settings: Any) -> None:
        self.settings = settings
        self.slots: int = settings.count

    def init(self, first_obs: Callable[[], Any]) -> Any:
        return ()

    def update(self, state: Any, rollout: Any, returns: jax.Array, slot: jax.Array) -> _Update:
        """`slot` is that of each step's level, shaped (time, env)."""
        return state, False, {}


class _Scores(NamedTuple):
    score: jax.Array  # -inf until an episode has ended there
    best_return: jax.Array
    total: jax.Array  # of the score's terms, over the steps since an episode last ended there
    steps: jax.Array
    staleness: jax.Array  # episodes that have ended since its last step


class PLR(Uniform):
    """Where levels are endless, a quarter more slots than `buffer_size` hold the new ones."""

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.slots += -(-self.slots // 4) if settings.is_endless else 0

    def init(self, first_obs: Any = None) -> _Scores:
        zeros = jnp.zeros(self.slots, jnp.float32)
        return _Scores(zeros - jnp.inf, zeros - jnp.inf, zeros, zeros, zeros)

    def probabilities(self, state: _Scores) -> jax.Array:
        settings = self.settings
        is_scored = state.score > -jnp.inf
        by_rank = _shares(is_scored * (1.0 + _rank(state.score)) ** (-1 / settings.temperature))
        by_staleness = _shares(is_scored * state.staleness)
        replayed = _shares(by_rank + settings.staleness_coef * (by_staleness - by_rank) + 1e-12)
        replay = jnp.where(2 * is_scored.sum() >= settings.count, settings.replay_prob, 0)
        replay = jnp.where(is_scored.all(), 1, replay)
        return replay * replayed + (1 - replay) * _shares(jnp.float32(~is_scored))

    def update(self, state: _Scores, rollout: Any, returns: jax.Array, slot: jax.Array) -> _Update:
        value, next_value = rollout.critic.along(rollout)
        is_max_mc = self.settings.score == "max_mc"
        term = -value
        if not is_max_mc:
            steps = rollout.reward, value, next_value, rollout.terminated, rollout.truncated
            term = jax.nn.relu(losses.gae(*steps, rollout.critic.gamma, _GAE_LAMBDA))
        added = jnp.stack([jnp.nan_to_num(term), jnp.ones_like(term), rollout.done], axis=2)
        sums = jax.ops.segment_sum(batches.flatten(added), slot.ravel(), self.slots)
        total = state.total + sums[:, 0]
        count = state.steps + sums[:, 1]
        has_ended = sums[:, 2] > 0
        ended_with = jnp.where(rollout.done, returns, -jnp.inf)
        best_return = state.best_return.at[slot].max(ended_with, mode="drop")
        score = total / count.clip(1) + (best_return if is_max_mc else 0)
        state = _Scores(
            score=jnp.where(has_ended, score, state.score),
            best_return=best_return,
            total=jnp.where(has_ended, 0, total),
            steps=jnp.where(has_ended, 0, count),
            staleness=jnp.where(sums[:, 1] > 0, 0, state.staleness + rollout.done.sum()),
        )
        evicted: Any = False
        if self.settings.is_endless:
            evicted = (state.score > -jnp.inf) & (_rank(state.score) >= self.settings.count)
            state = jax.tree.map(lambda *x: jnp.where(evicted, *x), self.init(), state)
        is_scored = state.score > -jnp.inf
        mean_score = Mean(jnp.where(is_scored, state.score, 0).sum(), is_scored.sum())
        return state, evicted, {"level_score": mean_score, "scored_levels": is_scored.sum()}


class _Pace(NamedTuple):
    obs: Any  # each level's first
    value: jax.Array  # of that, when it was last valued
    gain: jax.Array  # since the time before
    cursor: jax.Array  # the slot to value next
    is_chosen: jax.Array
    mean_value: jax.Array  # of the chosen, when they were
    waited: jax.Array  # rounds since they last grew


class SPaCE(Uniform):
    """Each rollout values its share of the levels, so that no step of a round waits for all."""

    def init(self, first_obs: Callable[[], Any]) -> _Pace:
        zeros = jnp.zeros(self.slots, jnp.float32)
        is_chosen = jnp.arange(self.slots) < self._growth
        return _Pace(first_obs(), zeros, zeros, jnp.int32(0), is_chosen, zeros[0], zeros[0])

    def probabilities(self, state: _Pace) -> jax.Array:
        return _shares(jnp.float32(state.is_chosen))

    def update(self, state: _Pace, rollout: Any, returns: jax.Array, slot: jax.Array) -> _Update:
        rollouts = max(self.settings.round_steps // rollout.reward.size, 1)  # in a round
        share = -(-self.slots // rollouts)
        due = state.cursor + jnp.arange(share, dtype=jnp.int32)
        new = rollout.critic.at_start(batches.take(state.obs, due))
        value = state.value.at[due].set(new, mode="drop")
        gain = state.gain.at[due].set(new - batches.take(state.value, due), mode="drop")
        is_over = state.cursor == (rollouts - 1) * share
        change = jnp.abs(self.probabilities(state) @ value - state.mean_value)
        has_settled = change <= self.settings.tolerance * jnp.abs(state.mean_value)
        grows = has_settled | (state.waited + 1 >= self.settings.patience)
        is_chosen = _rank(gain) < state.is_chosen.sum() + grows * self._growth
        mean_value = _shares(jnp.float32(is_chosen)) @ value
        state = _Pace(
            obs=state.obs,
            value=value,
            gain=gain,
            cursor=jnp.where(is_over, 0, state.cursor + share),
            is_chosen=jnp.where(is_over, is_chosen, state.is_chosen),
            mean_value=jnp.where(is_over, mean_value, state.mean_value),
            waited=jnp.where(is_over & grows, 0, state.waited + is_over),
        )
        return state, False, {"chosen_levels": state.is_chosen.sum()}

    @property
    def _growth(self) -> int:
        return max(self.slots // _GROWTH, 1)


def _rank(scores: jax.Array) -> jax.Array:
    """0 for the highest."""
    order = jnp.argsort(scores, descending=True)
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)


def _shares(weights: jax.Array) -> jax.Array:
    return weights / jnp.maximum(weights.sum(), 1e-30)
