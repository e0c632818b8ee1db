"""Flow Q-Learning (Park et al., 2025, arXiv:2502.02538)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Spec, field
from jaxrl.agents.base import AgentState, GradientAgent, q_ensemble, shared
from jaxrl.data import Dataset
from jaxrl.parts import flows, losses, networks, replicas, targets
from jaxrl.parts.normalizers import RewardUnit
from jaxrl.parts.updates import minimize
from jaxrl.sources import Mixed, Offline, Transitions

__all__ = ["FQL"]


class FQLState(AgentState):
    target_params: Any  # the critic's
    reward_unit: RewardUnit


class FQL(GradientAgent):
    """FQL, offline: a one-step policy that maximises Q, distilled from a flow that clones the data.

    >>> run = jaxrl.train(agents.FQL(), pendulum, data=data, steps=1_000)
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.005)
    distill_weight: float = field(
        default=0.1, min=0, help="Alpha: the weight of cloning, beside Q."
    )
    normalize_q: bool = field(default=True, static=True, help="Divide the actor's Q by mean|Q|.")
    flow_steps: int = field(default=10, static=True, min=1, help="Euler steps of the flow.")

    batch_size: int = shared("batch_size", 256)
    held_out: float = shared("held_out", 0.1)
    reward_unit: str = shared("reward_unit", "rms")
    reward_scale: float = shared("reward_scale", 1.0)
    reward_shift: float = shared("reward_shift", 0.0)

    online: bool = shared("online", False)
    offline_share: float = shared("offline_share", 0.5)
    num_envs: int = shared("num_envs", 1)
    buffer_size: int = shared("buffer_size", 100_000)
    warmup_steps: int = shared("warmup_steps", 1000)
    updates_per_step: float = shared("updates_per_step", 1.0)

    num_critics: int = shared("num_critics", 2)
    layer_norm: bool = shared("layer_norm", True)
    critic_network: networks.Torso | None = shared("critic_network", None)

    action_spaces = (Box,)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer", "reward_unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        RewardUnit.check(self.reward_unit)

    def source(self) -> Offline | Mixed:
        return Mixed.of(self).replace(random_warmup=False) if self.online else Offline.of(self)

    def actor(self, spec: Spec) -> Any:
        """From `(obs, noise)` to an action. The flow has the same form, and also takes a time."""
        joint = networks.MLP(self.hidden_sizes, self.activation, dtype=self.dtype)
        return flows.VectorField(self.make_torso(spec), joint)

    def critic(self, spec: Spec) -> Any:
        return q_ensemble(self, spec)

    def init(self, key: jax.Array, spec: Spec) -> FQLState:
        actor_key, flow_key, critic_key = jax.random.split(key, 3)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        params = {
            "actor": networks.init(self.actor(spec), actor_key, spec, action),
            "flow": networks.init(
                self.actor(spec), flow_key, spec, action, jnp.zeros(1, "float32")
            ),
            "critic": networks.init(self.critic(spec), critic_key, spec, action),
        }
        opt_state = {name: self.make_optimizer().init(part) for name, part in params.items()}
        own = {"target_params": params["critic"], "reward_unit": RewardUnit.init()}
        return FQLState.create(
            self,
            spec,
            params,
            opt_state,
            obs_epsilon=1e-3,
            extensions=self.init_extensions(key, spec),
            **own,
        )

    def observe_data(self, state: FQLState, data: Dataset) -> FQLState:
        unit = RewardUnit.of(data, self.reward_unit)
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs), reward_unit=unit)

    def act(self, state: FQLState, memory: Any, obs: Any, key: jax.Array | None) -> Any:
        """The greedy action is that of zero noise."""
        noise = jnp.zeros((len(jax.tree.leaves(obs)[0]), *state.spec.action.shape), jnp.float32)
        noise = noise if key is None else jax.random.normal(key, noise.shape, noise.dtype)
        action = self.actor(state.spec).apply(state.params["actor"], self.inputs(state, obs), noise)
        return jnp.clip(action, -1, 1), memory, ()

    def learn(self, state: FQLState, batch: Transitions, key: jax.Array, clock: Clock) -> Any:
        actor = self.actor(state.spec).apply
        critic = self.critic(state.spec).apply
        obs = self.inputs(state, batch.obs)
        keys = jax.random.split(key, 6)

        def critic_loss(params: Any, state: FQLState) -> Any:
            next_action = self.act(state, (), batch.next_obs, keys[0])[0]
            next_q = critic(state.target_params, self.inputs(state, batch.next_obs), next_action)
            reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
            q = critic(params, obs, batch.action)
            target = reward + batch.discount * next_q.mean(0)
            loss = losses.td_loss(q - target[None], batch.weight)
            return loss, {"critic_loss": loss, "q_value": q.mean()}

        def flow_loss(params: Any, state: FQLState) -> Any:
            loss = flows.matching_loss(functools.partial(actor, params, obs), batch.action, keys[1])
            return loss, {"flow_loss": loss}

        def actor_loss(params: Any, state: FQLState) -> Any:
            def q_of(action: jax.Array) -> jax.Array:
                return critic(state.params["critic"], obs, jnp.clip(action, -1, 1)).mean(axis=0)

            noise = jax.random.normal(keys[2], batch.action.shape, batch.action.dtype)
            velocity = functools.partial(actor, state.params["flow"], obs)
            cloned = jnp.clip(flows.integrate(velocity, noise, self.flow_steps), -1, 1)
            action = actor(params, obs, noise)
            fixed = actor(state.params["actor"], obs, noise)
            size = replicas.mean(jnp.abs(q_of(fixed)).mean()) + 1e-6 if self.normalize_q else 1
            distance = losses.action_error(action, cloned)
            loss = self.distill_weight * distance - q_of(action).mean() / size
            error = losses.action_error(jnp.clip(action, -1, 1), batch.action)
            return self.with_extension_loss(
                loss,
                {"actor_loss": loss, "distill_loss": distance, "action_error": error},
                lambda: action,
                batch.obs,
            )

        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        state, of_critic = minimize(optimizer, critic_loss, state, part="critic", key=keys[3])
        state, of_flow = minimize(optimizer, flow_loss, state, part="flow", key=keys[4])
        state, of_actor = minimize(optimizer, actor_loss, state, part="actor", key=keys[5])
        target = targets.follow(state.target_params, state.params["critic"], self.tau, clock)
        return state.replace(target_params=target), of_critic | of_flow | of_actor
