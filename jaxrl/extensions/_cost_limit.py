"""The Lagrangian (Ray et al., 2019), and ReLOAD (Moskovitz et al., 2023, arXiv:2302.01275)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl._core import Spec, field
from jaxrl._utils.errors import ConfigError
from jaxrl.extensions._base import Extension
from jaxrl.extensions._learner import Learner, critic_of, has_advantages
from jaxrl.parts import batches, losses, networks, replicas
from jaxrl.parts.normalizers import RewardScaler
from jaxrl.parts.updates import Metrics, Obs, Params
from jaxrl.sources import Rollout


class Dual(NamedTuple):
    multiplier: jax.Array
    violation: jax.Array  # by which it last moved


class CostState(Learner):
    """Beside PPO, its `params` hold the "cost" critic."""

    cost_scaler: RewardScaler
    episode_cost: jax.Array  # of each env so far
    dual: Dual
    previous: Any  # the multiplier before the last steps, if `optimistic`


class CostLimit(Extension):
    """Keeps an episode's expected sum of `info["cost"]` under `limit`, by a Lagrange multiplier.

    Beside PPO and its kin the cost has a critic of its own. For other agents it is a penalty on
    the reward of each batch, as in RCPO (Tessler et al., 2019).

    >>> agent = agents.PPO(extensions=(extensions.CostLimit(limit=10),))
    >>> run = jaxrl.train(agent, envs.make("SafeCartPole"), steps=10_000)
    """

    limit: float = field(default=0.0, help="Limit on the mean undiscounted episode cost.")
    multiplier_rate: float = field(default=0.05, min=0, help="Lagrange multiplier's step size.")
    optimistic: bool = field(default=False, static=True, help="ReLOAD: step by 2 g(t) - g(t - 1).")

    weights = ("params.cost", "obs_normalizer", "cost_scaler.moments", "dual", "previous")

    @property
    def hooks(self) -> set[str]:
        return super().hooks - {"rewards" if has_advantages(self.agent) else "advantages"}

    def init(self, key: jax.Array, spec: Spec, num_envs: int) -> CostState:
        critic = critic_of(self.agent, spec)
        return CostState.create(
            self.agent,
            spec,
            {"cost": networks.init(critic, key, spec)} if has_advantages(self.agent) else {},
            cost_scaler=RewardScaler.init(num_envs),
            episode_cost=jnp.zeros(num_envs, jnp.float32),
            dual=Dual(jnp.float32(0), jnp.float32(0)),
            previous=jnp.float32(0) if self.optimistic else (),
        )

    def observe(self, state: CostState, rollout: Rollout) -> CostState:
        cost = cost_of(self, rollout)
        scaler = state.cost_scaler.update(cost, rollout.done, self.agent.gamma)
        # The steps of episodes that end in this rollout, after a row for what they cost before it.
        cost = jnp.concatenate([state.episode_cost[None], cost])
        done = jnp.concatenate([rollout.done[:1], rollout.done])
        ends = jax.lax.cummax(done.astype(jnp.int32), reverse=True)
        total, count = replicas.mean(((cost * ends).sum(), rollout.done.sum(dtype=jnp.float32)))
        excess = total / jnp.where(count > 0, count, 1) - self.limit
        violation = excess / (scaler.moments.std + abs(self.limit))
        slope = 2 * violation - state.dual.violation if self.optimistic else violation
        moved = Dual(jax.nn.relu(state.dual.multiplier + self.multiplier_rate * slope), violation)
        return state.replace(
            cost_scaler=scaler,
            episode_cost=(cost * (1 - ends)).sum(axis=0),
            dual=jax.tree.map(lambda new, old: jnp.where(count > 0, new, old), moved, state.dual),
            previous=state.dual.multiplier if self.optimistic else (),
        )

    def rewards(self, state: CostState, batch: Any, spec: Spec) -> jax.Array:
        return self._penalized(state, batch.reward, cost_of(self, batch))

    def advantages(self, state: CostState, rollout: Rollout, advantage: jax.Array) -> jax.Array:
        return self._penalized(state, advantage, self._gae(state, rollout)[0])

    def update(
        self, state: CostState, batch: Any, spec: Spec, key: jax.Array
    ) -> tuple[CostState, Metrics]:
        def loss(params: Params, state: CostState, rows: Any) -> tuple[jax.Array, Metrics]:
            loss = optax.l2_loss(self.value(params, state, rows[0]), rows[1]).mean()
            return self.agent.value_coef * loss, {"cost_value_loss": loss}

        metrics: Metrics = {}
        if has_advantages(self.agent):
            rows = batches.flatten((batch.obs, self._gae(state, batch)[1]))
            state, metrics = state.fit(self.agent, loss, rows, batch.obs, key)
        return state, metrics | {"multiplier": state.dual.multiplier}

    def value(self, params: Params, state: CostState, obs: Obs) -> jax.Array:
        """The cost critic's, for a batch of raw observations."""
        return critic_of(self.agent, state.spec).apply(params["cost"], state.inputs(obs))

    def _penalized(self, state: CostState, gain: jax.Array, cost: jax.Array) -> jax.Array:
        multiplier = state.dual.multiplier
        ahead = 2 * multiplier - state.previous if self.optimistic else multiplier
        return (gain - ahead * cost) / (1 + multiplier)

    def _gae(self, state: CostState, rollout: Rollout) -> tuple[jax.Array, jax.Array]:
        """The cost's advantages, and what its critic is to learn."""

        def critic(obs: Obs) -> jax.Array:
            return self.value(state.params, state, obs)

        cost = cost_of(self, rollout)
        cost = state.cost_scaler(cost) if self.agent.normalize_reward else cost
        value = rollout.values(critic)
        steps = cost, value, rollout.next_values(value, critic)
        ends = rollout.terminated, rollout.truncated
        gae = losses.gae(*steps, *ends, self.agent.gamma, self.agent.gae_lambda)
        return gae, value + gae


def cost_of(agent: Any, batch: Any) -> jax.Array:
    """`batch.info["cost"]` as floats. It raises a `ConfigError` unless each step has one.

    >>> steps = jaxrl.data.collect("random", envs.make("SafeCartPole"), steps=8)
    >>> agents.base.cost_of(agent, steps).shape
    (8,)
    """
    info = dict(batch.info)
    name = type(agent).__name__
    if "cost" not in info:
        raise ConfigError(
            f"{name} needs a cost in the env's info, which has {sorted(info) or 'nothing'}. Give "
            "the env a method info that returns {'cost': ...}, or try SafeCartPole. A data "
            "set that is mixed in must have it too."
        )
    if shape := info["cost"].shape[batch.reward.ndim :]:
        raise ConfigError(f"{name} needs one cost a step, but it has shape {shape}. Combine them.")
    return info["cost"].astype(jnp.float32)
