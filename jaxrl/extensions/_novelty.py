"""Random Network Distillation (Burda et al., 2019, arXiv:1810.12894)."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl._core import Spec, field
from jaxrl.extensions._base import Extension
from jaxrl.extensions._learner import Learner, critic_of, flat_rows, has_advantages
from jaxrl.parts import batches, losses, networks, replicas
from jaxrl.parts.normalizers import Moments, RewardScaler
from jaxrl.parts.schedules import Linear, Scheduled
from jaxrl.parts.updates import Metrics, Obs, Params
from jaxrl.sources import Rollout


class NoveltyState(Learner):
    """Its `params` are the "predictor" and, beside PPO, the "intrinsic_critic"."""

    target_params: Params  # the random network's, which never change
    novelty_moments: Any  # of each entry of the observation, images too
    bonus_scaler: Any  # a `RewardScaler`, beside PPO


class Novelty(Extension):
    """RND: an intrinsic reward, which is a predictor's error at imitating a fixed random network.

    Beside PPO and its kin it has a critic of its own, whose return is non-episodic. For other
    agents it adds to the rewards of each batch, and is annealed so that they end on the task's own.

    >>> agent = agents.DQN(extensions=(extensions.Novelty(),))
    >>> run = jaxrl.train(agent, envs.make("DeepSea-bsuite"), steps=2_000)
    """

    scale: float | Scheduled = field(
        default=0.5, min=0, help="Weight of the intrinsic advantage or reward."
    )
    gamma: float = field(default=0.99, min=0, max=1, help="Intrinsic discount, beside PPO.")
    predictor_share: float = field(
        default=0.25, static=True, min=1e-3, max=1, help="Fraction of samples for the predictor."
    )
    mean_bonus: float | Scheduled = field(
        default=Linear(start=0.2, fraction=0.6), min=0, help="Over a batch. Not beside PPO."
    )

    weights = (
        "params.predictor",
        "params.intrinsic_critic",
        "obs_normalizer",
        "target_params",
        "novelty_moments",
        "bonus_scaler.moments",
    )

    @property
    def hooks(self) -> set[str]:
        return super().hooks - {"rewards" if has_advantages(self.agent) else "advantages"}

    def embedder(self, spec: Spec) -> nn.Module:
        """The shape of both the random network and its predictor."""
        kind = "mlp" if self.agent.network == "mlp" else "auto"
        sizes = self.agent.hidden_sizes
        torso = networks.torso(kind, spec.observation, sizes, "relu", dtype=self.agent.dtype)
        return nn.Sequential([torso, networks.dense(64)])

    def init(self, key: jax.Array, spec: Spec, num_envs: int) -> NoveltyState:
        keys = jax.random.split(key, 3)
        obs = networks.encode(spec.observation, spec.zeros())
        params = {"predictor": networks.init(self.embedder(spec), keys[0], spec)}
        if has_advantages(self.agent):
            variables = critic_of(self.agent, spec).init(keys[1], self._seen_by_critic(obs))
            params["intrinsic_critic"] = networks.check_variables(variables, spec)
        return NoveltyState.create(
            self.agent,
            spec,
            params,
            target_params=networks.init(self.embedder(spec), keys[2], spec),
            novelty_moments=jax.tree.map(lambda x: Moments.init(x.shape[1:]), obs),
            bonus_scaler=RewardScaler.init(num_envs) if has_advantages(self.agent) else None,
        )

    def observe(self, state: NoveltyState, rollout: Rollout) -> NoveltyState:
        obs = networks.encode(state.spec.observation, batches.flatten(rollout.next_obs))
        moments = jax.tree.map(lambda x, m: m.update(x), obs, state.novelty_moments)
        state = state.replace(novelty_moments=moments)
        if not has_advantages(self.agent):
            return state
        never = jnp.zeros_like(rollout.done)
        scaler = state.bonus_scaler.update(self._error(state, rollout), never, self.gamma)
        return state.replace(bonus_scaler=scaler)

    def bonus(self, state: NoveltyState, batch: Any) -> jax.Array:
        """The intrinsic reward. Beside PPO, the error over the deviation of its discounted sum."""
        error = self._error(state, batch)
        if has_advantages(self.agent):
            return state.bonus_scaler(error)
        # Replay drives the error far below its running deviation, long before much is explored.
        relative = error / (replicas.mean(error.mean()) + 1e-12)
        return jnp.minimum(relative, 10) * self.mean_bonus  # type: ignore[operator]

    def rewards(self, state: NoveltyState, batch: Any, spec: Spec) -> jax.Array:
        return batch.reward + self.scale * self.bonus(state, batch)  # type: ignore[operator]

    def advantages(self, state: NoveltyState, rollout: Rollout, advantage: jax.Array) -> jax.Array:
        return advantage + self.scale * self._gae(state, rollout)[0]  # type: ignore[operator]

    def update(
        self, state: NoveltyState, batch: Any, spec: Spec, key: jax.Array
    ) -> tuple[NoveltyState, Metrics]:
        def loss(params: Params, state: NoveltyState, rows: Any) -> tuple[jax.Array, Metrics]:
            few = slice(math.ceil(self.predictor_share * len(rows["embedding"])))
            next_obs = jax.tree.map(lambda x: x[few], rows["next_obs"])  # The rows are shuffled.
            guess = self.embedder(spec).apply(params["predictor"], next_obs)
            error = jnp.square(guess - rows["embedding"][few]).mean()
            if "target" not in rows:
                return error, {"predictor_loss": error}
            value_loss = optax.l2_loss(
                self.value(params, state, rows["obs"]), rows["target"]
            ).mean()
            metrics = {"predictor_loss": error, "intrinsic_value_loss": value_loss}
            return error + self.agent.value_coef * value_loss, metrics

        rows = self._embedded(state, batch)
        if has_advantages(self.agent):
            rows |= batches.flatten({"obs": batch.obs, "target": self._gae(state, batch)[1]})
        else:  # Demonstrations come last, and sequences in the order of time.
            order = batches.minibatch_indices(jax.random.fold_in(key, 0), batch.reward.size, 1, 1)
            rows = batches.take(rows, order[0])
        bonus = self.bonus(state, batch).mean()
        state, metrics = state.fit(self.agent, loss, rows, batch.obs, key)
        return state, metrics | {"intrinsic_reward": bonus}

    def value(self, params: Params, state: NoveltyState, obs: Obs) -> jax.Array:
        """The intrinsic critic's, for a batch of raw observations."""
        critic = critic_of(self.agent, state.spec)
        return critic.apply(params["intrinsic_critic"], self._seen_by_critic(state.inputs(obs)))

    def _seen_by_critic(self, inputs: Obs) -> Obs:
        """What the agent's own critic sees."""
        return networks.unprivileged(inputs) if self.agent.share_network else inputs

    def _embedded(self, state: NoveltyState, batch: Any) -> dict[str, Any]:
        obs = networks.encode(state.spec.observation, flat_rows(batch, batch.next_obs))
        obs = jax.tree.map(lambda x, m: jnp.clip(m.normalize(x), -5, 5), obs, state.novelty_moments)
        embedding = self.embedder(state.spec).apply(state.target_params, obs)
        return {"next_obs": obs, "embedding": embedding}

    def _error(self, state: NoveltyState, batch: Any) -> jax.Array:
        rows = self._embedded(state, batch)
        guess = self.embedder(state.spec).apply(state.params["predictor"], rows["next_obs"])
        return jnp.square(guess - rows["embedding"]).mean(axis=1).reshape(batch.reward.shape)

    def _gae(self, state: NoveltyState, rollout: Rollout) -> tuple[jax.Array, jax.Array]:
        """The intrinsic advantages, and what the critic is to learn."""
        value = rollout.values(lambda obs: self.value(state.params, state, obs))
        last = self.value(state.params, state, jax.tree.map(lambda x: x[-1], rollout.next_obs))
        # The intrinsic return runs on into the next episode. Where that has not yet begun, the
        # mean value of the other starts stands in, if there are any.
        starts = rollout.done[:-1].sum()
        start = jnp.where(rollout.done[:-1], value[1:], 0).sum() / jnp.maximum(starts, 1)
        last = jnp.where(rollout.done[-1] & (starts > 0), start, last)
        steps = self.bonus(state, rollout), value, jnp.concatenate([value[1:], last[None]])
        never = jnp.zeros_like(rollout.done)
        gae = losses.gae(*steps, never, never, self.gamma, self.agent.gae_lambda)
        return gae, value + gae
