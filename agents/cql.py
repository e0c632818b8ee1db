"""Conservative Q-Learning (Kumar et al., 2020, arXiv:2006.04779).

With box actions it is SAC with a penalty on Q, and with discrete ones double DQN with it.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Agent, Box, Clock, Discrete, Spec, Struct, field
from jaxrl.data import Dataset
from jaxrl.parts import (
    actors,
    batches,
    critics,
    losses,
    networks,
    optimizers,
    replicas,
    schedules,
    targets,
)
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer, RewardUnit
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.sources import Mixed, Offline, Transitions

__all__ = ["CQL"]

Metrics = dict[str, jax.Array]


class CQLState(Struct):
    params: dict[str, Any]  # "critic", and for box actions SAC's "actor" and "temperature"
    lagrange: jax.Array  # the log of a factor on the penalty's weight
    target_params: Any  # the critic's
    opt_state: dict[str, optax.OptState]
    obs_normalizer: ObsNormalizer
    reward_unit: RewardUnit
    least_error: jax.Array  # of the actor on a batch, which bounds the variance of the actions
    updates: jax.Array  # gradient steps so far
    spec: Spec = field(static=True)


class CQL(Agent):
    """CQL, offline: Q-learning that lowers the value of actions which the data lacks.

    >>> run = jaxrl.train(agents.CQL(cql_weight=5), pendulum, data=data, steps=100)
    """

    learning_rate: float | Scheduled = field(default=1e-3, min=0, help="Optimiser step size.")
    learning_rate_decay: float = field(
        default=0.0, min=0, max=1, help="Share of a plain rate lost by the end."
    )
    gamma: float = field(default=0.99, min=0, max=1, help="Discount factor.")
    tau: float = field(default=0.005, min=0, max=1, help="How far the target moves per update.")
    cql_weight: float = field(default=1.0, min=0, help="The penalty's, beside the squared error.")
    target_gap: float | None = field(default=None, help="If set, the weight is steered to it.")
    actor_rate_factor: float = field(default=1.0, min=0, help="On the rate. Box actions only.")
    temperature: float = field(default=0.2, min=0, help="First entropy weight. Box actions only.")
    cloning_weight: float = field(default=0.0, min=0, help="For narrow data. Box actions only.")
    reward_scale: float = field(default=1.0, help="Factor on rewards, in their unit.")
    reward_shift: float = field(default=0.0, help="Added to rewards after that.")
    max_grad_norm: float | None = field(default=None, min=1e-9, help="Cap on a network's gradient.")

    batch_size: int = field(default=256, static=True, min=1, help="Samples per update.")
    held_out: float = field(default=0.1, static=True, help="Share of episodes, if there is no env.")
    num_actions: int = field(
        default=10, static=True, min=1, help="Box actions drawn, of each kind."
    )
    max_backup: bool = field(default=False, static=True, help="Back up the best of that many.")
    cloning_steps: int = field(default=0, static=True, min=0, help="First updates, that clone.")
    normalize_obs: bool = field(default=True, static=True, help="Standardise vector observations.")
    reward_unit: str = field(default="rms", static=True, help="From the data: rms, returns or raw.")

    online: bool = field(default=False, static=True, help="Also act, and learn from that.")
    offline_share: float = field(default=0.5, static=True, help="Of a batch, if online.")
    num_envs: int = field(default=1, static=True, min=1, help="Envs side by side, if online.")
    buffer_size: int = field(default=100_000, static=True, min=1, help="Steps kept, if online.")
    warmup_steps: int = field(default=1000, static=True, min=0, help="Before updates, if online.")
    updates_per_step: float = field(default=1.0, static=True, help="Of all envs, if online.")

    num_critics: int = field(default=2, static=True, min=1, help="A target is the least of them.")
    layer_norm: bool = field(default=False, static=True, help="LayerNorm in the critics.")
    network: Torso = field(default="auto", static=True, help="Torso: auto, mlp, cnn or a module.")
    critic_network: Torso | None = field(default=None, static=True, help="If unlike the actor's.")
    hidden_sizes: tuple[int, ...] = field(default=(64, 64), static=True, min=1, help="Widths.")
    activation: Activation = field(default="relu", static=True, help="Hidden layers' activation.")
    dtype: str = field(default="float32", static=True, help="Of hidden layers: or bfloat16.")
    optimizer: Optimizer = field(default="adam", static=True, help="Name, or optax optimiser.")

    action_spaces = (Box, Discrete)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer", "reward_unit")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source()  # checks its sizes
        RewardUnit.check(self.reward_unit)
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        networks.check(self.network, self.activation, self.dtype)
        networks.check(self.critic_network or self.network, self.activation, self.dtype)

    def source(self) -> Offline | Mixed:
        return Mixed.of(self).replace(random_warmup=False) if self.online else Offline.of(self)

    def actor(self, spec: Spec) -> actors.SoftActor:
        layers = self.hidden_sizes, self.activation
        torso = networks.torso(self.network, spec.observation, *layers, dtype=self.dtype)
        return actors.SoftActor(spec.action, torso)

    def critic(self, spec: Spec) -> critics.Ensemble:
        layers = self.hidden_sizes, self.activation, self.layer_norm, self.dtype
        torso = networks.torso(self.critic_network or self.network, spec.observation, *layers)
        return critics.Ensemble(spec.action, self.num_critics, torso, networks.MLP(*layers))

    def optimizer_of(self, part: str, rate: Any) -> optax.GradientTransformation:
        cap = self.max_grad_norm if part in ("actor", "critic") else None
        slower = self.actor_rate_factor if part in ("actor", "temperature") else 1
        return optimizers.build(self.optimizer, rate * slower, cap)

    def init(self, key: jax.Array, spec: Spec) -> CQLState:
        actor_key, critic_key = jax.random.split(key)
        action, zero = jnp.zeros((1, *spec.action.shape), spec.action.dtype), jnp.float32(0)
        has_actor = isinstance(spec.action, Box)
        seen = spec if has_actor else Spec(networks.unprivileged(spec.observation), spec.action)
        params = {"critic": networks.init(self.critic(spec), critic_key, seen, action)}
        if has_actor:
            params |= {
                "actor": networks.init(self.actor(spec), actor_key, spec),
                "temperature": zero,
            }
        learned = params | {"lagrange": zero}
        return CQLState(
            params=params,
            lagrange=zero,
            target_params=params["critic"],
            opt_state={name: self.optimizer_of(name, 0.0).init(p) for name, p in learned.items()},
            obs_normalizer=ObsNormalizer.init(spec.observation, self.normalize_obs, epsilon=1e-3),
            reward_unit=RewardUnit.init(),
            least_error=jnp.float32(1),
            updates=jnp.int32(0),
            spec=spec,
        )

    def observe_data(self, state: CQLState, data: Dataset) -> CQLState:
        return state.replace(
            obs_normalizer=state.obs_normalizer.update(data.obs),
            reward_unit=RewardUnit.of(data, self.reward_unit),
        )

    def inputs(self, state: CQLState, obs: Any) -> Any:
        """Raw observations as the networks take them."""
        obs = networks.encode(state.spec.observation, state.obs_normalizer(obs))
        return obs if "actor" in state.params else networks.unprivileged(obs)  # if the critic acts

    def act(self, state: CQLState, memory: Any, obs: Any, key: jax.Array | None) -> tuple[Any, ...]:
        spec, obs = state.spec, self.inputs(state, obs)
        if isinstance(spec.action, Discrete):
            q: Any = self.critic(spec).apply(state.params["critic"], obs)
            return actors.epsilon_greedy(q.mean(axis=0), 0.05, key), memory, ()
        policy: Any = self.actor(spec).apply(state.params["actor"], obs)
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def update(
        self, state: CQLState, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[CQLState, Metrics]:
        params, opt_state = state.params | {"lagrange": state.lagrange}, dict(state.opt_state)
        grads, metrics = jax.grad(self.loss, has_aux=True)(params, state, batch, key)
        now = clock.progress, state.updates
        rate = schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)
        for name in [*state.params, *["lagrange"] * (self.target_gap is not None)]:
            params[name], opt_state[name] = optimizers.step(
                self.optimizer_of(name, rate), params[name], grads[name], opt_state[name]
            )
        return state.replace(
            lagrange=jnp.clip(params.pop("lagrange"), -14, 14),  # a factor of a million each way
            params=params,
            target_params=targets.follow(state.target_params, params["critic"], self.tau, clock),
            opt_state=opt_state,
            least_error=jnp.minimum(state.least_error, replicas.mean(metrics["action_error"])),
            updates=optax.safe_increment(state.updates),
        ), metrics

    def loss(
        self, params: dict[str, Any], state: CQLState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """A sum of losses. Each takes its own part from `params`, and the rest from `state`."""
        batch = batch.replace(
            obs=self.inputs(state, batch.obs), next_obs=self.inputs(state, batch.next_obs)
        )
        if isinstance(state.spec.action, Discrete):
            q, gap, ahead, metrics = self.discrete_values(params["critic"], state, batch)
            loss: Any = 0
        else:
            value_key, actor_key = jax.random.split(key)
            q, gap, ahead = self.box_values(params["critic"], state, batch, value_key)
            loss, metrics = self.actor_loss(params, state, batch, actor_key)
        reward = state.reward_unit(batch.reward, self.reward_scale, self.reward_shift)
        critic_loss = losses.td_loss(q - (reward + batch.discount * ahead)[None], batch.weight)
        weight = self.cql_weight * jnp.exp(state.lagrange)
        loss += 2 * critic_loss + weight * self.num_critics * gap
        if self.target_gap is not None:
            loss += params["lagrange"] * (self.target_gap - jax.lax.stop_gradient(gap))
        own = {"critic_loss": critic_loss, "q_value": q.mean(), "gap": gap, "cql_weight": weight}
        return loss, metrics | own

    def discrete_values(self, params: Any, state: CQLState, batch: Transitions) -> tuple[Any, ...]:
        """Each critic's Q of the data's actions, the penalty, the next state's value, metrics."""
        critic: Any = self.critic(state.spec).apply
        best = critic(state.params["critic"], batch.next_obs).mean(axis=0).argmax(axis=1)
        ahead = critics.chosen(critic(state.target_params, batch.next_obs), best).min(axis=0)
        values = critic(params, batch.obs)
        q = critics.chosen(values, batch.action)
        error = losses.action_error(values.mean(axis=0).argmax(axis=1), batch.action)
        return q, losses.cql_gap(values, q), ahead, {"action_error": error}

    def box_values(
        self, params: Any, state: CQLState, batch: Transitions, key: jax.Array
    ) -> tuple[Any, ...]:
        """The first three of those. The penalty's integral over actions is sampled."""
        keys, count, shape = jax.random.split(key, 4), self.num_actions, batch.action.shape

        def draw(obs: Any, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
            policy: Any = self.actor(state.spec).apply(state.params["actor"], obs)
            keys = jax.random.split(key, count)
            return jax.vmap(lambda key: policy.sample_and_log_prob(seed=key))(keys)

        def q_of(weights: Any, obs: Any, actions: jax.Array) -> jax.Array:  # (critic, draw, batch)
            tiled = jax.tree.map(lambda x: jnp.concatenate([x] * len(actions)), obs)
            q: Any = self.critic(state.spec).apply(weights, tiled, actions.reshape(-1, *shape[1:]))
            return q.reshape(len(q), len(actions), -1)

        next_actions, _ = draw(batch.next_obs, keys[0], count if self.max_backup else 1)
        ahead = q_of(state.target_params, batch.next_obs, next_actions).min(axis=0).max(axis=0)

        uniform = jax.random.uniform(keys[1], (count, *shape), jnp.float32, -1, 1)
        flat = jnp.full((count, shape[0]), -math.prod(shape[1:]) * math.log(2), jnp.float32)
        draws = (
            (uniform, flat),
            draw(batch.obs, keys[2], count),
            draw(batch.next_obs, keys[3], count),
        )
        actions, log_densities = map(jnp.concatenate, zip(*draws, strict=True))
        rows = batch.obs, actions.swapaxes(0, 1), log_densities.T

        def soft_maximum(weights: Any, rows: tuple[Any, ...]) -> jax.Array:
            obs, actions, log_densities = rows
            values = q_of(weights, obs, actions.swapaxes(0, 1)) - log_densities.T[None]
            return jax.nn.logsumexp(values, axis=1).mean()

        q = q_of(params, batch.obs, batch.action[None])[:, 0]
        return q, batches.mean_in_pieces(soft_maximum, params, rows, 3 * count) - q.mean(), ahead

    def actor_loss(
        self, params: dict[str, Any], state: CQLState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """SAC's, and its temperature's. The data's likelihood may add to Q, or stand in for it."""
        policy: Any = self.actor(state.spec).apply(params["actor"], batch.obs)
        action, log_prob = policy.sample_and_log_prob(seed=key)
        q: Any = self.critic(state.spec).apply(state.params["critic"], batch.obs, action)
        likelihood = policy.log_prob(batch.action)
        merit = q.min(axis=0) + self.cloning_weight / (state.least_error + 1e-3) * likelihood
        merit = jnp.where(state.updates < self.cloning_steps, likelihood, merit)
        temperature = self.temperature * jnp.exp(state.params["temperature"])
        loss, entropy = (temperature * log_prob - merit).mean(), -log_prob.mean()
        surplus = jax.lax.stop_gradient(entropy) + math.prod(state.spec.action.shape)
        return loss + params["temperature"] * surplus, {
            "actor_loss": loss,
            "action_error": losses.action_error(policy.mode(), batch.action),
            "entropy": entropy,
            "temperature": temperature,
        }
