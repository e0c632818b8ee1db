"""Conservative Q-Learning (Kumar et al., 2020, arXiv:2006.04779).

With box actions it is SAC with a penalty on Q, and with discrete ones double DQN with it.
`calibrate=True` is Cal-QL (Nakamoto et al., 2023, arXiv:2303.05479).
"""

import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl import Box, Clock, Discrete, Spec, field
from jaxrl.agents.base import ActorCriticState, ActOutput, FineTuningAgent, shared
from jaxrl.parts import actors, batches, critics, losses, networks, replicas, targets
from jaxrl.parts.updates import Metrics, Obs, Params, apply_gradients, gradient
from jaxrl.sources import Mixed, Offline, Transitions

if TYPE_CHECKING:
    import distrax

__all__ = ["CQL"]


class CQLState(ActorCriticState):
    """Its `params` are "critic", and with box actions also SAC's "actor" and "temperature"."""

    lagrange: jax.Array  # the log of a factor on the penalty's weight
    least_error: jax.Array  # of the actor on a batch, which bounds the variance of the actions


class CQL(FineTuningAgent):
    """CQL, offline: Q-learning that lowers the value of actions which the data lacks.

    >>> run = jaxrl.train(agents.CQL(cql_weight=5), pendulum, data=data, steps=100)
    """

    cql_weight: float = field(default=1.0, min=0, help="Weight of the conservative penalty.")
    target_gap: float | None = field(default=None, help="CQL-Lagrange's threshold, if set.")
    min_gap: float | None = field(default=None, help="Clip of each state's penalty, if set.")
    calibrate: bool = field(
        default=False, static=True, help="Cal-QL: no penalty on values below the return-to-go."
    )

    temperature: float = shared("temperature", 0.2, help="Initial entropy weight. Box only.")
    actor_rate_factor: float = field(default=1.0, min=0, help="Actor's rate factor. Box only.")
    cloning_weight: float = field(default=0.0, min=0, help="BC term for narrow data. Box only.")
    cloning_steps: int = field(default=0, static=True, min=0, help="Initial BC updates. Box only.")
    num_actions: int = field(default=10, static=True, min=1, help="Sampled per proposal. Box only.")
    max_backup: bool = field(default=False, static=True, help="Max-Q backup. Box only.")

    critic_sizes: tuple[int, ...] | None = shared("critic_sizes", None)

    unclipped = ("temperature", "lagrange")

    @property
    def extension_hooks(self) -> tuple[str, ...]:  # type: ignore[override]
        """Cal-QL's floor is of the data's own rewards."""
        return ("observe", "loss", "update") if self.calibrate else super().extension_hooks

    def source(self) -> Offline | Mixed:
        source = super().source()
        return source.replace(with_extras=("return_to_go",)) if self.calibrate else source

    def actor(self, spec: Spec) -> actors.SoftActor:
        return actors.SoftActor(spec.action, self.make_torso(spec))

    def optimizer_of(self, part: str, rate: ArrayLike) -> optax.GradientTransformation:
        factor = self.actor_rate_factor if part in ("actor", "temperature") else 1
        return super().optimizer_of(part, rate * factor)

    def init(self, key: jax.Array, spec: Spec) -> CQLState:
        actor_key, critic_key = jax.random.split(key)
        if isinstance(spec.action, Box):
            params: Params = {
                "critic": critics.init(self.critic(spec), critic_key, spec),
                "actor": networks.init(self.actor(spec), actor_key, spec),
                "temperature": jnp.float32(0),
            }
        else:  # The critic acts, so it gets no privileged observations.
            unprivileged = Spec(networks.unprivileged(spec.observation), spec.action)
            params = {"critic": critics.init(self.critic(spec), critic_key, unprivileged)}
        lagrange = jnp.float32(0)
        opt_state = self.init_optimizers(params | {"lagrange": lagrange})
        return CQLState.init(
            self,
            key,
            spec,
            params,
            opt_state=opt_state,
            lagrange=lagrange,
            least_error=jnp.float32(1),
        )

    def inputs(self, state: CQLState, obs: Obs) -> Obs:
        obs = super().inputs(state, obs)
        return obs if "actor" in state.params else networks.unprivileged(obs)  # if the critic acts

    def act(self, state: CQLState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        spec = state.spec
        obs = self.inputs(state, obs)
        if isinstance(spec.action, Discrete):
            q = self.critic(spec).apply(state.params["critic"], obs)
            return actors.epsilon_greedy(q.mean(axis=0), 0.05, key, spec.allowed(obs)), memory, ()
        policy = self.actor(spec).apply(state.params["actor"], obs)
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def learn(
        self, state: CQLState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[CQLState, Metrics]:
        params = state.params | {"lagrange": state.lagrange}
        grads, metrics = gradient(self.loss, key)(params, state, batch, key)
        after = state.replace(params=params)
        rate = self.learning_rate_at(state, clock)
        for name in list(state.params if self.target_gap is None else params):
            after = apply_gradients(self.optimizer_of(name, rate), after, grads[name], name)
        params = dict(after.params)
        return after.replace(
            lagrange=jnp.clip(params.pop("lagrange"), -14, 14),  # a factor of a million each way
            params=params,
            target_params=targets.follow(state.target_params, params["critic"], self.tau, clock),
            least_error=jnp.minimum(state.least_error, replicas.mean(metrics["action_error"])),
        ), metrics

    def loss(
        self, params: Params, state: CQLState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """A sum of losses. Each takes its own part from `params`, and the rest from `state`."""
        obs, next_obs = self.inputs(state, batch.obs), self.inputs(state, batch.next_obs)
        raw_obs = batch.obs
        batch = batch.replace(obs=obs, next_obs=next_obs)
        if isinstance(state.spec.action, Discrete):
            q, gap, next_q, metrics = self.discrete_values(params["critic"], state, batch)
            loss = jnp.float32(0)
        else:
            value_key, actor_key = jax.random.split(key)
            q, gap, next_q = self.box_values(params["critic"], state, batch, value_key)
            loss, metrics = self.actor_loss(params, state, batch, actor_key)
        target = self.scaled_td_target(state, batch, next_q)
        critic_loss = losses.td_loss(q - target[None], batch.weight)
        weight = self.cql_weight * jnp.exp(state.lagrange)
        loss += 2 * critic_loss + weight * self.num_critics * gap
        if self.target_gap is not None:
            loss += params["lagrange"] * jax.lax.stop_gradient(self.target_gap - gap)
        metrics |= {
            "critic_loss": critic_loss,
            "q_value": q.mean(),
            "gap": gap,
            "cql_weight": weight,
        }
        policy = functools.partial(self.policy, params, state.spec, obs)
        return self.with_extension_loss(loss, metrics, policy, raw_obs)

    def policy(self, params: Params, spec: Spec, obs: Obs) -> "distrax.Distribution | jax.Array":
        """The actor's distribution, or with discrete actions their values."""
        if isinstance(spec.action, Box):
            return self.actor(spec).apply(params["actor"], obs)
        q = self.critic(spec).apply(params["critic"], obs).mean(axis=0)
        return actors.masked(q, spec.allowed(obs))

    def discrete_values(
        self, params: Params, state: CQLState, batch: Transitions
    ) -> tuple[jax.Array, jax.Array, jax.Array, Metrics]:
        """Each critic's Q of the data's actions, the penalty, the next state's value, metrics."""

        def critic(weights: Params, obs: Obs) -> jax.Array:
            values = self.critic(state.spec).apply(weights, obs)
            return actors.masked(values, state.spec.allowed(obs))

        best = critic(state.params["critic"], batch.next_obs).mean(axis=0).argmax(axis=1)
        next_q = critics.chosen(critic(state.target_params, batch.next_obs), best).min(axis=0)
        values = critic(params, batch.obs)
        q = critics.chosen(values, batch.action)
        error = losses.action_error(values.mean(axis=0).argmax(axis=1), batch.action)
        if self.calibrate:  # Of the greedy policy's action, which is the highest.
            floor = self.value_floor(state, batch)[None, :, None]
            is_low = (values == values.max(axis=2, keepdims=True)) & (values < floor)
            values = jnp.where(is_low, floor, values)
        return q, losses.cql_gap(values, q, self.min_gap), next_q, {"action_error": error}

    def value_floor(self, state: CQLState, batch: Transitions) -> jax.Array:
        """Cal-QL's: the data's return-to-go, in the units of Q. A replayed sample has none."""
        total = batch.extras["return_to_go"]
        count = batch.extras["discount_sum"]
        total = state.reward_unit(total, self.reward_scale, self.reward_shift * count)
        return jnp.where(count > 0, total, -jnp.inf)

    def box_values(
        self, params: Params, state: CQLState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Q of the data's actions, the penalty by importance sampling, and the next value."""
        keys = jax.random.split(key, 4)
        count = self.num_actions
        shape = batch.action.shape

        def sample(obs: Obs, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
            policy = self.actor(state.spec).apply(state.params["actor"], obs)
            keys = jax.random.split(key, count)
            return jax.vmap(lambda key: policy.sample_and_log_prob(seed=key))(keys)

        def q_of(weights: Params, obs: Obs, actions: jax.Array) -> jax.Array:
            tiled = jax.tree.map(lambda x: jnp.concatenate([x] * len(actions)), obs)
            q = self.critic(state.spec).apply(weights, tiled, actions.reshape(-1, *shape[1:]))
            return q.reshape(len(q), len(actions), -1)  # (critic, sample, batch)

        next_actions, _ = sample(batch.next_obs, keys[0], count if self.max_backup else 1)
        next_q = q_of(state.target_params, batch.next_obs, next_actions).min(axis=0).max(axis=0)

        uniform = jax.random.uniform(keys[1], (count, *shape), jnp.float32, -1, 1)
        log_uniform = jnp.full((count, shape[0]), -math.prod(shape[1:]) * math.log(2), jnp.float32)
        from_policy = sample(batch.obs, keys[2], count), sample(batch.next_obs, keys[3], count)
        actions, log_densities = map(
            jnp.concatenate, zip((uniform, log_uniform), *from_policy, strict=True)
        )
        floor = self.value_floor(state, batch) if self.calibrate else None
        rows = batch.obs, actions.swapaxes(0, 1), log_densities.T, floor

        def log_partition(weights: Params, rows: tuple[Any, ...]) -> jax.Array:  # (critic, batch)
            obs, actions, log_densities, floor = rows
            values = q_of(weights, obs, actions.swapaxes(0, 1))
            if floor is not None:  # under the policy's actions, which follow the uniform ones
                values = values.at[:, count:].set(jnp.maximum(values[:, count:], floor[None, None]))
            return jax.nn.logsumexp(values - log_densities.T[None], axis=1)

        def mean_log_partition(weights: Params, rows: tuple[Any, ...]) -> jax.Array:
            return log_partition(weights, rows).mean()

        q = q_of(params, batch.obs, batch.action[None])[:, 0]
        copy = dict(params)
        if params.keys() == {"params"} and self.min_gap is None:
            logsumexp = batches.mean_in_pieces(mean_log_partition, copy, rows, 3 * count, False)
            return q, logsumexp - q.mean(), next_q
        # A copy is in eval mode, so both terms are normalised alike.
        gaps = log_partition(copy, rows) - q_of(copy, batch.obs, batch.action[None])[:, 0]
        return q, jnp.clip(gaps, self.min_gap).mean(), next_q

    def actor_loss(
        self, params: Params, state: CQLState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """SAC's, and its temperature's. The data's likelihood may add to Q, or stand in for it."""
        policy = self.actor(state.spec).apply(params["actor"], batch.obs)
        action, log_prob = policy.sample_and_log_prob(seed=key)
        q = self.critic(state.spec).apply(state.params["critic"], batch.obs, action)
        likelihood = policy.log_prob(batch.action)
        value = q.min(axis=0) + self.cloning_weight / (state.least_error + 1e-3) * likelihood
        value = jnp.where(state.updates < self.cloning_steps, likelihood, value)
        temperature = self.temperature * jnp.exp(state.params["temperature"])
        loss = (temperature * log_prob - value).mean()
        entropy = -log_prob.mean()
        excess = jax.lax.stop_gradient(entropy + math.prod(state.spec.action.shape))  # as in SAC
        return loss + params["temperature"] * excess, {
            "actor_loss": loss,
            "action_error": losses.action_error(policy.mode(), batch.action),
            "entropy": entropy,
            "temperature": temperature,
        }
