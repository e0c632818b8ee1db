"""PPO-Lagrangian (Ray et al., 2019), and ReLOAD (Moskovitz et al., 2023, arXiv:2302.01275)."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxrl import Clock, Spec, field
from jaxrl.agents.base import cost_of
from jaxrl.agents.ppo import PPO, PPOState, Sample
from jaxrl.parts import critics, losses, networks, replicas
from jaxrl.parts.normalizers import RewardScaler
from jaxrl.sources import Rollout

__all__ = ["PPOLagrangian"]


class Dual(NamedTuple):
    multiplier: jax.Array
    violation: jax.Array  # by which it last moved


class LagrangianState(PPOState):
    """Its `params` are the "policy", with the reward's critic, and the "cost" critic."""

    cost_scaler: RewardScaler
    episode_cost: jax.Array  # of each env so far
    dual: Dual
    previous: Any  # the params and the multiplier of the last update, if `optimistic`


class PPOLagrangian(PPO):
    """PPO that keeps an episode's expected sum of `info["cost"]` under `cost_limit`.

    >>> agent = agents.PPOLagrangian(cost_limit=10)
    >>> run = jaxrl.train(agent, envs.make("SafeCartPole"), steps=50_000)
    """

    cost_limit: float = field(default=0.0, help="Limit on the mean undiscounted episode cost.")
    multiplier_rate: float = field(default=0.05, min=0, help="Lagrange multiplier's step size.")
    optimistic: bool = field(default=False, static=True, help="ReLOAD: step by 2 g(t) - g(t - 1).")

    weights: ClassVar[Any] = (*PPO.weights, "cost_scaler.moments", "dual", "previous")

    def cost_critic(self, spec: Spec) -> critics.StateValue:
        return critics.StateValue(self.make_torso(spec, self.critic_network))

    def predict(self, params: Any, spec: Spec, obs: Any) -> Any:
        return super().predict(params["policy"], spec, obs)

    def cost_value(self, params: Any, spec: Spec, obs: Any) -> Any:
        return self.cost_critic(spec).apply(params["cost"], networks.encode(spec.observation, obs))

    def init_params(self, key: jax.Array, spec: Spec) -> Any:
        keys = jax.random.split(key)
        cost = networks.init(self.cost_critic(spec), keys[1], spec)
        return {"policy": super().init_params(keys[0], spec), "cost": cost}

    def init(self, key: jax.Array, spec: Spec) -> LagrangianState:
        usual = super().init(key, spec)
        columns = self.num_envs * spec.num_agents
        return LagrangianState(
            **vars(usual),
            cost_scaler=RewardScaler.init(columns),
            episode_cost=jnp.zeros(columns, jnp.float32),
            dual=Dual(jnp.float32(0), jnp.float32(0)),
            previous=(usual.params, jnp.float32(0)) if self.optimistic else (),
        )

    def update(self, state: Any, batch: Rollout, key: jax.Array, clock: Clock) -> Any:
        cost = cost_of(self, batch)
        done = batch.done
        scaler = state.cost_scaler.update(cost, done, self.gamma)
        unit = scaler.moments.std + abs(self.cost_limit)
        # The steps of episodes that end in this rollout, after a row for what they cost before it.
        cost = jnp.concatenate([state.episode_cost[None], cost])
        ends = jax.lax.cummax(jnp.concatenate([done[:1], done]).astype(jnp.int32), reverse=True)
        total, count = replicas.mean(((cost * ends).sum(), done.sum(dtype=jnp.float32)))
        violation = (total / jnp.where(count > 0, count, 1) - self.cost_limit) / unit
        slope = 2 * violation - state.dual.violation if self.optimistic else violation
        moved = Dual(jax.nn.relu(state.dual.multiplier + self.multiplier_rate * slope), violation)
        dual = jax.tree.map(lambda new, old: jnp.where(count > 0, new, old), moved, state.dual)

        state = state.replace(cost_scaler=scaler, episode_cost=(cost * (1 - ends)).sum(axis=0))
        after, metrics = super().update(state, batch, key, clock)
        previous = (state.params, state.dual.multiplier) if self.optimistic else ()
        return after.replace(dual=dual, previous=previous), metrics | {
            "multiplier": dual.multiplier
        }

    def samples(self, state: Any, rollout: Rollout) -> Any:
        def estimates(params: Any) -> tuple[Sample, jax.Array, jax.Array, jax.Array]:
            def critic(obs: Any) -> jax.Array:
                return self.cost_value(params, state.spec, state.obs_normalizer(obs))

            value = costs.values(critic)
            gae, target = self.targets(costs, value, costs.next_values(value, critic))
            return (
                *PPO.samples(self, state.replace(params=params), rollout),
                gae.ravel(),
                target.ravel(),
            )

        cost = cost_of(self, rollout)
        costs = rollout.replace(reward=state.cost_scaler(cost) if self.normalize_reward else cost)
        usual, explained, of_cost, cost_target = estimates(state.params)
        advantage = usual.advantage - state.dual.multiplier * of_cost
        if self.optimistic:
            earlier, _, earlier_cost, _ = estimates(state.previous[0])
            advantage = 2 * advantage - (earlier.advantage - state.previous[1] * earlier_cost)
        advantage /= 1 + state.dual.multiplier
        if self.normalize_advantage:
            # Not by its own deviation, which would hide how nearly the two terms cancel.
            variance = replicas.mean(usual.advantage.var() + of_cost.var())
            advantage = (advantage - replicas.mean(advantage.mean())) / jnp.sqrt(variance + 1e-8)
        return (usual._replace(advantage=advantage), cost_target), explained

    def targets(self, rollout: Rollout, value: jax.Array, next_value: jax.Array) -> Any:
        ends = rollout.terminated, rollout.truncated
        gae = losses.gae(rollout.reward, value, next_value, *ends, self.gamma, self.gae_lambda)
        return gae, value + gae

    def loss(self, params: Any, spec: Spec, sample: Any, now: Any) -> Any:
        usual, cost_target = sample
        loss, metrics = super().loss(params, spec, usual, now)
        cost_loss = optax.l2_loss(self.cost_value(params, spec, usual.obs), cost_target).mean()
        return loss + self.value_coef * cost_loss, metrics | {"cost_value_loss": cost_loss}
