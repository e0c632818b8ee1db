"""TD-MPC2 (Hansen et al., 2024, arXiv:2310.16828), and MoDem (arXiv:2212.05698)."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl import Box, Clock, ConfigError, Spec, field
from jaxrl.agents.base import ActorCriticState, ActOutput, GradientAgent, shared
from jaxrl.data import Dataset
from jaxrl.parts import actors, batches, critics, dynamics, networks, replicas, search, targets
from jaxrl.parts.distributional import SymlogHead
from jaxrl.parts.updates import Metrics, Obs, Params, apply_gradients, gradient, minimize
from jaxrl.sources import Demonstrated, Rollout, Sequences

__all__ = ["TDMPC2"]

HEAD = SymlogHead()


class TDMPC2State(ActorCriticState):
    """Its `params` are "encoder", "model", "critic" and "actor", which is the planner's prior."""

    q_range: jax.Array  # a running average of a batch's, from the 5th to the 95th percentile
    cloning: jax.Array  # whether the prior still acts alone, and imitates the demonstrations


class TDMPC2(GradientAgent):
    """Plans each action by MPPI in a learned latent model. With `data=` it is MoDem.

    The policy's memory is its last plan.

    >>> run = jaxrl.train(agents.TDMPC2(), envs.make("Pendulum-v1"), steps=1_200, num_evals=1)
    """

    gamma: float = shared("gamma", 0.99)
    tau: float = shared("tau", 0.01)
    entropy_coef: float = shared("entropy_coef", 1e-4)
    consistency_coef: float = field(default=20.0, min=0, help="Weight of the latents' error.")
    encoder_rate_factor: float = field(default=0.3, min=0, help="Factor on the encoder's rate.")
    embedding_size: int = field(default=64, static=True, min=8, help="Of a latent: 8, 16, 24, ...")
    horizon: int = field(default=3, static=True, min=1, help="Steps of a plan, and of a sample.")
    num_critics: int = shared("num_critics", 5)
    num_atoms: int = shared("num_atoms", 101)

    planning: bool = field(default=True, static=True, help="If False, the prior acts.")
    num_plans: int = field(default=64, static=True, min=2, help="Plans in each round of MPPI.")
    rounds: int = field(default=3, static=True, min=1, help="Rounds of MPPI.")
    inverse_temperature: float = shared("inverse_temperature", 0.5, "MPPI's, on a plan's value.")

    cloning_steps: int = field(default=1000, static=True, min=0, help="With data: BC's updates.")
    offline_share: float = field(
        default=0.75, min=0, max=1, help="With data: its fraction of a batch. It falls to a third."
    )

    num_envs: int = shared("num_envs", 1)
    buffer_size: int = shared("buffer_size", 100_000)
    batch_size: int = shared("batch_size", 128)
    warmup_steps: int = shared("warmup_steps", 1000)
    updates_per_step: float = shared("updates_per_step", 1.0)

    activation: networks.Activation = "mish"
    max_grad_norm: float | None = 20.0
    normalize_obs: bool = False

    action_spaces = (Box,)
    needs_bounds = True
    weights = ("params", "target_params", "obs_normalizer", "q_range")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (size := self.embedding_size) % 8:
            raise ConfigError(f"embedding_size={size} must be a multiple of 8: {size + -size % 8}.")

    def source(self) -> Demonstrated:
        return Demonstrated.of(self, sequence_length=self.horizon)

    def layers(self) -> networks.MLP:
        return networks.MLP(self.hidden_sizes, self.activation, True, self.dtype)

    def encoder(self, spec: Spec) -> dynamics.LatentEncoder:
        return dynamics.LatentEncoder(self.make_torso(spec, layer_norm=True), self.embedding_size)

    def model(self) -> dynamics.LatentModel:
        return dynamics.LatentModel(self.layers(), self.embedding_size, self.num_atoms)

    def actor(self, spec: Spec) -> actors.SoftActor:
        return actors.SoftActor(Box(-1, 1, (math.prod(spec.action.shape),)), self.layers())

    def critic(self, spec: Spec) -> critics.Ensemble:
        return critics.Ensemble(spec.action, self.num_critics, self.layers(), atoms=self.num_atoms)

    def init(self, key: jax.Array, spec: Spec) -> TDMPC2State:
        keys = jax.random.split(key, 4)
        z = jnp.zeros((1, self.embedding_size), jnp.float32)
        action = critics.dummy_action(spec)
        params = {
            "encoder": networks.init(self.encoder(spec), keys[3], spec),
            "model": self.model().init(keys[0], z, action),
            "critic": self.critic(spec).init(keys[1], z, action),
            "actor": self.actor(spec).init(keys[2], z),
        }
        return TDMPC2State.init(
            self, key, spec, params, q_range=jnp.float32(1), cloning=jnp.bool_(False)
        )

    def init_memory(self, state: TDMPC2State, batch_size: int) -> Any:
        shape = batch_size, self.horizon, math.prod(state.spec.action.shape)
        return jnp.zeros(shape, jnp.float32) if self.planning else ()

    def observe_data(self, state: TDMPC2State, data: Dataset) -> TDMPC2State:
        normalizer = state.obs_normalizer.update(data.obs)
        return state.replace(obs_normalizer=normalizer, cloning=jnp.bool_(self.cloning_steps > 0))

    def observe(self, state: TDMPC2State, rollout: Rollout, clock: Clock) -> Any:
        state = super().observe(state, rollout, clock)
        return state.replace(obs_normalizer=state.obs_normalizer.update(rollout.obs))

    def encode(self, params: Params, state: TDMPC2State, obs: Obs) -> jax.Array:
        return self.encoder(state.spec).apply(params["encoder"], self.inputs(state, obs))

    def q_values(self, params: Params, spec: Spec, pair: jax.Array, *inputs: Any) -> jax.Array:
        """Of the two critics that `pair` numbers, for latents and actions."""
        critic = self.critic(spec).clone(size=len(pair))
        return HEAD.mean(critic.apply(batches.take(params, pair), *inputs))

    def pair(self, key: jax.Array) -> jax.Array:
        """Two different critics, at random."""
        first, offset = jax.random.uniform(key, (2,), jnp.float32)
        places = jnp.int32(first * self.num_critics) + jnp.array([0, 1])
        return places.at[1].add(jnp.int32(offset * (self.num_critics - 1))) % self.num_critics

    def state_value(self, state: TDMPC2State, memory: Any, obs: Obs) -> jax.Array:
        z = self.encode(state.params, state, obs)
        action = self.actor(state.spec).apply(state.params["actor"], z).mode()
        return HEAD.mean(self.critic(state.spec).apply(state.params["critic"], z, action)).mean(0)

    def act(self, state: TDMPC2State, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        z = self.encode(state.params, state, obs)
        prior = self.actor(state.spec).apply(state.params["actor"], z)
        keys = jax.random.split(jax.random.key(0) if key is None else key, 4)
        action = prior.mode() if key is None else prior.sample(seed=keys[0])
        if self.planning:
            mean, std, elites, log_weight = self.plan(state, z, memory, keys[1])
            memory = jnp.pad(mean[:, 1:], ((0, 0), (0, 1), (0, 0)))
            planned = mean[:, 0]
            if key is not None:
                drawn = elites[jnp.arange(len(z)), jax.random.categorical(keys[2], log_weight), 0]
                planned = drawn + std[:, 0] * jax.random.normal(keys[3], drawn.shape, jnp.float32)
            action = jnp.where(state.cloning, action, planned.clip(-1, 1))
        return action.reshape(-1, *state.spec.action.shape), memory, ()

    def plan(self, state: TDMPC2State, z: jax.Array, mean: jax.Array, key: jax.Array) -> Any:
        """A twentieth of each round's plans are the prior's, and an eighth are the elites."""
        model = functools.partial(self.model().apply, state.params["model"])
        prior = functools.partial(self.actor(state.spec).apply, state.params["actor"])
        keys = jax.random.split(key, 3)
        pair = self.pair(keys[0])

        def propose(z: jax.Array, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
            action = prior(z).from_noise(jnp.tile(noise, (len(mean), 1)))
            return model(z, action, method="next"), action

        def follow(carry: tuple[jax.Array, ...], action: jax.Array) -> tuple[Any, None]:
            z, total, discount = carry
            total += discount * HEAD.mean(model(z, action, method="reward"))
            z = model(z, action, method="next")
            return (z, total, discount * self.gamma * (model(z, method="termination") <= 0)), None

        def score(plans: jax.Array) -> jax.Array:
            zeros = jnp.zeros(len(z) * self.num_plans, jnp.float32)
            start = jnp.repeat(z, self.num_plans, axis=0), zeros, zeros + 1
            last, total, discount = jax.lax.scan(
                follow, start, batches.flatten(plans).swapaxes(0, 1)
            )[0]
            q = self.q_values(state.params["critic"], state.spec, pair, last, prior(last).mode())
            return (total + discount * q.mean(axis=0)).reshape(len(z), -1)

        count = -(-self.num_plans // 20)
        noise = jax.random.normal(keys[1], (self.horizon, count, mean.shape[2]), jnp.float32)
        proposals = jax.lax.scan(propose, jnp.repeat(z, count, axis=0), noise)[1]
        proposals = proposals.swapaxes(0, 1).reshape(len(z), count, *mean.shape[1:])
        sizes = self.num_plans, -(-self.num_plans // 8), self.rounds
        return search.mppi(keys[2], score, mean, proposals, *sizes, self.inverse_temperature)

    def learn(
        self, state: TDMPC2State, batch: Sequences, key: jax.Array, clock: Clock
    ) -> tuple[TDMPC2State, Metrics]:
        keys = jax.random.split(key, 3)
        rate = self.learning_rate_at(state, clock)
        optimizer = self.make_optimizer(rate)
        weight = batch.valid * 0.5 ** jnp.arange(self.horizon, dtype=jnp.float32)[:, None]
        grad = gradient(self.model_loss, keys[0])
        grads, (metrics, z) = grad(state.params, state, batch, weight, keys[1])
        slower = self.make_optimizer(rate * self.encoder_rate_factor)
        for part, each in {"encoder": slower, "model": optimizer, "critic": optimizer}.items():
            state = apply_gradients(each, state, grads[part], part)
        state, more = minimize(
            optimizer, self.actor_loss, state, z, batch, weight, keys[2], part="actor"
        )
        spread = replicas.mean(more.pop("q_range")).clip(1)
        return state.replace(
            target_params=targets.follow(
                state.target_params, state.params["critic"], self.tau, clock
            ),
            q_range=optax.incremental_update(spread, state.q_range, 0.01),
            cloning=state.cloning & (state.updates < self.cloning_steps),
        ), metrics | more

    def model_loss(
        self, params: Params, state: TDMPC2State, batch: Sequences, weight: jax.Array, key: Any
    ) -> tuple[jax.Array, tuple[Metrics, jax.Array]]:
        """With the latents that the model has predicted, in the order (time, sample)."""
        spec = state.spec
        model = functools.partial(self.model().apply, params["model"])
        steps = batches.flatten(batch.replace(weight=(), is_first=(), memory=(), extras=()))
        keys = jax.random.split(key)
        next_z = self.encode(state.params, state, steps.next_obs)
        next_action = self.actor(spec).apply(state.params["actor"], next_z).sample(seed=keys[0])
        next_q = self.q_values(state.target_params, spec, self.pair(keys[1]), next_z, next_action)
        target = steps.reward + jnp.where(steps.terminated, 0, self.gamma * next_q.min(axis=0))

        latents = [self.encode(params, state, jax.tree.map(lambda x: x[0], batch.obs))]
        for action in batch.action:
            latents.append(model(latents[-1], action, method="next"))
        z = jnp.concatenate(latents[:-1])
        predicted = jnp.concatenate(latents[1:])
        q = self.critic(spec).apply(params["critic"], z, steps.action)
        ends = model(predicted, method="termination")
        errors = {
            "consistency_loss": jnp.square(predicted - next_z).mean(axis=1),
            "reward_loss": HEAD.loss(model(z, steps.action, method="reward"), steps.reward),
            "critic_loss": HEAD.loss(q, target).mean(axis=0),
            "termination_loss": optax.sigmoid_binary_cross_entropy(ends, steps.terminated),
        }
        losses = {name: (weight.ravel() * x).mean() for name, x in errors.items()}
        loss = self.consistency_coef * losses["consistency_loss"] + losses["termination_loss"]
        loss += 0.1 * (losses["reward_loss"] + losses["critic_loss"])
        return loss, (losses | {"q_value": next_q.mean()}, z)

    def actor_loss(
        self,
        params: Params,
        state: TDMPC2State,
        z: jax.Array,
        batch: Sequences,
        weight: jax.Array,
        key: jax.Array,
    ) -> tuple[jax.Array, Metrics]:
        keys = jax.random.split(key)
        prior = self.actor(state.spec).apply(params, z)
        action, log_prob = prior.sample_and_log_prob(seed=keys[0])
        q = self.q_values(state.params["critic"], state.spec, self.pair(keys[1]), z, action).mean(0)
        errors = self.entropy_coef * action.shape[1] * log_prob - q / state.q_range
        if batch.extras:
            mistakes = jnp.square(action - batch.action.reshape(action.shape)).mean(axis=1)
            errors = jnp.where(
                state.cloning, batch.extras["is_demonstration"].ravel() * mistakes, errors
            )
        loss = (weight.ravel() * errors).mean()
        low, high = jnp.percentile(jax.lax.stop_gradient(q[: weight.shape[1]]), jnp.array([5, 95]))
        metrics = {"actor_loss": loss, "entropy": -log_prob.mean(), "q_range": high - low}
        obs = batches.flatten(batch.obs)
        greedy = prior.mode().reshape(-1, *state.spec.action.shape)
        return self.with_extension_loss(loss, metrics, lambda: greedy, obs)
