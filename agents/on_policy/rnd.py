"""Random Network Distillation (Burda et al., 2019, arXiv:1810.12894), on top of PPO."""

import math
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl import Clock, Spec, field
from jaxrl.agents.ppo import PPO, PPOState, Sample
from jaxrl.parts import actors, batches, losses, networks
from jaxrl.parts.normalizers import Moments, RewardScaler, standardize
from jaxrl.sources import Rollout

__all__ = ["RND"]


class RNDState(PPOState):
    """Its `params` are the "policy", with both values, and the "predictor"."""

    target_params: Any  # the random network's, which never change
    novelty_moments: Any  # of each entry of the observation, images too
    bonus_scaler: RewardScaler


class Rows(NamedTuple):
    ppo: Sample
    intrinsic_target: jax.Array
    next_obs: Any  # standardised
    embedding: jax.Array  # the random network's, of `next_obs`


class TwoValues(actors.ActorCritic):
    """Maps a batch to `(distribution, (extrinsic value, intrinsic value))`."""

    @nn.compact
    def __call__(self, obs: Any) -> Any:
        policy, features = self.policy_and_features(obs)
        return policy, jnp.unstack(networks.dense(2, 1.0, name="values")(features), axis=1)


class RND(PPO):
    """PPO with an intrinsic reward: a predictor's error at imitating a fixed random network.

    >>> run = jaxrl.train(agents.RND(), envs.make("DeepSea-bsuite"), steps=50_000)
    """

    intrinsic_coef: float = field(default=0.5, min=0, help="Weight of the intrinsic advantage.")
    intrinsic_gamma: float = field(default=0.99, min=0, max=1, help="Intrinsic discount factor.")
    predictor_share: float = field(
        default=0.25, static=True, min=1e-3, max=1, help="Fraction of samples for the predictor."
    )
    gamma: float = 0.999
    entropy_coef: Any = 0.001

    weights: ClassVar[Any] = (
        *PPO.weights,
        *("target_params", "novelty_moments", "bonus_scaler.moments"),
    )

    def model(self, spec: Spec) -> TwoValues:
        usual = super().model(spec)
        return TwoValues(spec.action, usual.actor, usual.critic)

    def embedder(self, spec: Spec) -> nn.Module:
        """The shape of both the random network and its predictor."""
        kind = "mlp" if self.network == "mlp" else "auto"
        torso = networks.torso(kind, spec.observation, self.hidden_sizes, "relu", dtype=self.dtype)
        return nn.Sequential([torso, networks.dense(64)])

    def predict(self, params: Any, spec: Spec, obs: Any) -> Any:
        policy, values = super().predict(params["policy"], spec, obs)
        return policy, values[0]

    def intrinsic_value(self, params: Any, spec: Spec, obs: Any) -> jax.Array:
        return super().predict(params["policy"], spec, obs)[1][1]

    def init_params(self, key: jax.Array, spec: Spec) -> Any:
        keys = jax.random.split(key)
        predictor = networks.init(self.embedder(spec), keys[1], spec)
        return {"policy": super().init_params(keys[0], spec), "predictor": predictor}

    def init(self, key: jax.Array, spec: Spec) -> RNDState:
        keys = jax.random.split(key)
        obs = networks.encode(spec.observation, spec.zeros())
        return RNDState(
            **vars(super().init(keys[0], spec)),
            target_params=networks.init(self.embedder(spec), keys[1], spec),
            novelty_moments=jax.tree.map(lambda x: Moments.init(x.shape[1:]), obs),
            bonus_scaler=RewardScaler.init(self.num_envs * spec.num_agents),
        )

    def update(self, state: Any, batch: Rollout, key: jax.Array, clock: Clock) -> Any:
        obs = networks.encode(state.spec.observation, batches.flatten(batch.next_obs))
        moments = jax.tree.map(lambda x, m: m.update(x), obs, state.novelty_moments)
        obs = jax.tree.map(lambda x, m: jnp.clip(m.normalize(x), -5, 5), obs, moments)
        embed = self.embedder(state.spec).apply
        embedding: Any = embed(state.target_params, obs)
        error = jnp.square(embed(state.params["predictor"], obs) - embedding).mean(axis=1)
        error = error.reshape(batch.reward.shape)
        never = jnp.zeros_like(batch.done)
        scaler = state.bonus_scaler.update(error, never, self.intrinsic_gamma)
        state = state.replace(novelty_moments=moments, bonus_scaler=scaler)
        batch = batch.replace(info={"bonus": scaler(error), "obs": obs, "embedding": embedding})
        state, metrics = super().update(state, batch, key, clock)
        return state, metrics | {"intrinsic_reward": batch.info["bonus"].mean()}

    def samples(self, state: PPOState, rollout: Rollout) -> Any:
        def critic(obs: Any) -> jax.Array:
            return self.intrinsic_value(state.params, state.spec, state.obs_normalizer(obs))

        # The intrinsic return runs on into the next episode. Where that has not yet begun, the
        # mean value of the other starts stands in, if there are any.
        value = rollout.values(critic)
        done = rollout.done
        never = jnp.zeros_like(rollout.done)
        last = critic(jax.tree.map(lambda x: x[-1], rollout.next_obs))
        starts = done[:-1].sum()
        start = jnp.where(done[:-1], value[1:], 0).sum() / jnp.maximum(starts, 1)
        last = jnp.where(done[-1] & (starts > 0), start, last)
        steps = rollout.info["bonus"], value, jnp.concatenate([value[1:], last[None]])
        gae = losses.gae(*steps, never, never, self.intrinsic_gamma, self.gae_lambda).ravel()

        usual, explained = super().samples(state, rollout)
        advantage = usual.advantage + self.intrinsic_coef * gae
        advantage = standardize(advantage) if self.normalize_advantage else advantage
        own = value.ravel() + gae, rollout.info["obs"], rollout.info["embedding"]
        return Rows(usual._replace(advantage=advantage), *own), explained

    def targets(self, rollout: Rollout, value: jax.Array, next_value: jax.Array) -> Any:
        target = super().targets(rollout, value, next_value)[1]
        return target - value, target  # Only the sum of both advantages is standardised.

    def loss(self, params: Any, spec: Spec, sample: Any, now: Any) -> Any:
        policy, (value, intrinsic) = PPO.predict(self, params["policy"], spec, sample.ppo.obs)
        loss, metrics = self.loss_of_outputs(policy, value, sample.ppo, now)
        value_loss = optax.l2_loss(intrinsic, sample.intrinsic_target).mean()
        few = slice(math.ceil(self.predictor_share * len(value)))  # The rows are shuffled.
        obs, embedding = jax.tree.map(lambda x: x[few], (sample.next_obs, sample.embedding))
        error = jnp.square(self.embedder(spec).apply(params["predictor"], obs) - embedding).mean()
        more = {"intrinsic_value_loss": value_loss, "predictor_loss": error}
        return loss + self.value_coef * value_loss + error, metrics | more
