"""MR.Q (Fujimoto et al., 2025, arXiv:2501.16142): TD3 on model-based representations."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl import Box, Clock, Discrete, Spec, field
from jaxrl.agents.base import ActOutput, AgentState, GradientAgent, shared
from jaxrl.parts import actors, batches, critics, distributional, networks, targets
from jaxrl.parts.normalizers import Moments
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Replay, Rollout, Sequences, Transitions

__all__ = ["MRQ"]

_BINS = 65  # of the reward, evenly spaced after symlog
_GUMBEL_TEMPERATURE = 10.0


class MRQState(AgentState):
    """Its `params` are "encoder", "actor" and "critic".

    The actor and the critic see a copy of the encoder that stays `fixed` between target updates.
    """

    fixed: Params  # the "encoder", and the "scale" of rewards that Q is measured in
    target_params: Params  # the `fixed` from before, with their "actor" and "critic"
    reward_size: Moments  # of |reward|


class Encoder(networks.Network):
    """Embeds a state, embeds that with an action, and from both predicts linearly what follows."""

    torso: nn.Module
    layers: networks.MLP
    size: int

    def setup(self) -> None:
        self.last = self.layers.clone(hidden_sizes=(self.size,))
        self.of_action = self.layers.clone(hidden_sizes=(-(-self.size // 2),), layer_norm=False)
        self.joint = networks.dense(self.size, dtype=self.layers.dtype)
        self.head = networks.dense(self.size + _BINS + 1, 1.0)

    def __call__(self, obs: Obs, action: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.model(self.state(obs), action)

    def state(self, obs: Obs) -> jax.Array:
        features = networks.features_of(self.torso, networks.unprivileged(obs))  # since it acts
        return self.last(networks.flat(features))

    def state_action(self, z: jax.Array, action: jax.Array) -> jax.Array:
        return self.joint(self.layers((z, self.of_action(action)))).astype(jnp.float32)

    def model(self, z: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The next state's embedding, the reward's logits, and whether the episode terminates."""
        outputs = self.head(self.state_action(z, action))
        return outputs[:, : self.size], outputs[:, self.size : -1], outputs[:, -1]


class MRQ(GradientAgent):
    """MR.Q, for box or discrete actions. Its encoder learns the dynamics, but nothing plans.

    >>> run = jaxrl.train(agents.MRQ(), envs.make("Pendulum-v1"), steps=2_000)
    """

    gamma: float = shared("gamma", 0.99)
    exploration_noise: float = shared("exploration_noise", 0.2)
    target_noise: float = shared("target_noise", 0.2)
    target_noise_clip: float = shared("target_noise_clip", 0.3)
    target_period: int = shared("target_period", 250)
    encoder_rate_factor: float = field(default=1 / 3, min=0, help="Factor on the encoder's rate.")
    embedding_size: int = field(default=64, static=True, min=1, help="Width of both embeddings.")
    horizon: int = field(default=5, static=True, min=1, help="Steps that the model is unrolled.")
    actor_activation: networks.Activation | None = field(
        default=None, static=True, help="If unlike `activation`. The paper's is relu."
    )

    num_envs: int = shared("num_envs", 1)
    buffer_size: int = shared("buffer_size", 100_000)
    batch_size: int = shared("batch_size", 128)
    warmup_steps: int = shared("warmup_steps", 1000)
    updates_per_step: float = shared("updates_per_step", 1.0)
    n_step: int = shared("n_step", 3)
    prioritized: bool = shared("prioritized", True, "Loss-adjusted prioritised replay (LAP).")
    priority_exponent: float = shared("priority_exponent", 0.4)

    activation: networks.Activation = "elu"
    max_grad_norm: float | None = 20.0
    optimizer: Any = "adamw"
    normalize_obs: bool = False

    action_spaces = (Box, Discrete)
    needs_bounds = True
    unclipped = ("actor", "encoder")
    weights = ("params", "fixed", "target_params", "reward_size", "obs_normalizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        networks.check("mlp", self.actor_activation or self.activation)

    def source(self) -> Replay:
        return Replay.of(self, sequence_length=max(self.horizon, self.n_step))

    def layers(self, *more: int) -> networks.MLP:
        return networks.MLP((*self.hidden_sizes, *more), self.activation, True, self.dtype)

    def encoder(self, spec: Spec) -> Encoder:
        return Encoder(self.make_torso(spec, layer_norm=True), self.layers(), self.embedding_size)

    def actor(self, spec: Spec) -> nn.Sequential:
        size = _vector(spec, critics.dummy_action(spec)).shape[1]
        layers = self.layers().clone(activation=self.actor_activation or self.activation)
        return nn.Sequential([layers, networks.dense(size, 0.1)])

    def critic(self) -> critics.Ensemble:
        return critics.Ensemble(Discrete(1), 2, self.layers(*self.hidden_sizes[-1:]))

    def init(self, key: jax.Array, spec: Spec) -> MRQState:
        keys = jax.random.split(key, 3)
        z = jnp.zeros((1, self.embedding_size), jnp.float32)
        action = _vector(spec, critics.dummy_action(spec))
        params = {
            "encoder": networks.init(self.encoder(spec), keys[0], spec, action),
            "actor": self.actor(spec).init(keys[1], z),
            "critic": self.critic().init(keys[2], z),
        }
        fixed = {"encoder": params["encoder"], "scale": jnp.float32(0)}
        return MRQState.init(
            self,
            key,
            spec,
            params,
            opt_state=self.init_optimizers(params),
            fixed=fixed,
            target_params=params | fixed,
            reward_size=Moments.init(),
        )

    def embed(self, params: Params, state: MRQState, obs: Obs) -> jax.Array:
        return self.encoder(state.spec).apply(params, self.inputs(state, obs), method="state")

    def values(self, params: Params, spec: Spec, z: jax.Array, action: jax.Array) -> jax.Array:
        """Both critics', in units of the reward's scale, for an action as a vector."""
        z = self.encoder(spec).apply(params["encoder"], z, action, method="state_action")
        return self.critic().apply(params["critic"], z)[..., 0]

    def relaxed(self, spec: Spec, outputs: jax.Array, obs: Obs, key: jax.Array) -> jax.Array:
        """The actor's outputs as an action with a gradient: by tanh, or by Gumbel-softmax."""
        if isinstance(spec.action, Box):
            return jnp.tanh(outputs)
        logits = outputs + jax.random.gumbel(key, outputs.shape, outputs.dtype)
        return jax.nn.softmax(actors.masked(logits / _GUMBEL_TEMPERATURE, spec.allowed(obs)))

    def noisy(
        self, spec: Spec, outputs: jax.Array, obs: Obs, key: jax.Array, std: float, clip: float
    ) -> jax.Array:
        keys = jax.random.split(key)
        noise = (std * jax.random.normal(keys[0], outputs.shape, outputs.dtype)).clip(-clip, clip)
        noise /= 1 if isinstance(spec.action, Box) else 2  # A one-hot spans half the range.
        return _action(spec, self.relaxed(spec, outputs, obs, keys[1]) + noise, obs)

    def act(self, state: MRQState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        spec = state.spec
        z = self.embed(state.fixed["encoder"], state, obs)
        outputs: Any = self.actor(spec).apply(state.params["actor"], z)
        if key is not None:
            return self.noisy(spec, outputs, obs, key, self.exploration_noise, jnp.inf), memory, ()
        outputs = jnp.tanh(outputs) if isinstance(spec.action, Box) else outputs
        return _action(spec, outputs, obs), memory, ()

    def observe(self, state: MRQState, rollout: Rollout, clock: Clock) -> MRQState:
        state = super().observe(state, rollout, clock)
        size = state.reward_size.update(jnp.abs(rollout.reward))
        scale = jnp.where(state.updates == 0, jnp.maximum(size.mean, 1e-8), state.fixed["scale"])
        normalizer = state.obs_normalizer.update(rollout.obs)
        fixed = state.fixed | {"scale": scale}
        return state.replace(obs_normalizer=normalizer, reward_size=size, fixed=fixed)

    def learn(
        self, state: MRQState, batch: Sequences, key: jax.Array, clock: Clock
    ) -> tuple[MRQState, Metrics]:
        rate = self.learning_rate_at(state, clock)
        keys = jax.random.split(key, 3)
        optimizer = self.make_optimizer(rate)
        steps = batch.transitions(self.gamma, self.n_step)
        rows = self.embed(state.fixed["encoder"], state, steps.obs), steps
        state, metrics = minimize(optimizer, self.critic_loss, state, *rows, keys[0], part="critic")
        state, actor_metrics = minimize(
            self.optimizer_of("actor", rate), self.actor_loss, state, *rows, keys[1], part="actor"
        )
        encoder_optimizer = self.optimizer_of("encoder", rate * self.encoder_rate_factor)
        state, model_metrics = minimize(
            encoder_optimizer, self.model_loss, state, batch, part="encoder", key=keys[2]
        )

        scale = jnp.maximum(state.reward_size.mean, 1e-8)
        new = {"encoder": state.params["encoder"], "scale": scale}, state.params | state.fixed
        old = state.fixed, state.target_params
        fixed, target = targets.follow(old, new, 1.0, clock, self.target_period)
        metrics |= actor_metrics | model_metrics
        return state.replace(fixed=fixed, target_params=target), metrics

    def model_loss(
        self, params: Params, state: MRQState, batch: Sequences
    ) -> tuple[jax.Array, Metrics]:
        encoder = self.encoder(state.spec)
        symlog_bins = jnp.linspace(-10, 10, _BINS, dtype=jnp.float32)
        bins = jnp.sign(symlog_bins) * jnp.expm1(jnp.abs(symlog_bins))
        rewards = distributional.two_hot(batch.reward, bins)
        next_obs = batches.flatten(jax.tree.map(lambda x: x[: self.horizon], batch.next_obs))
        target_z = jnp.split(self.embed(state.fixed["encoder"], state, next_obs), self.horizon)
        z = self.embed(params, state, jax.tree.map(lambda x: x[0], batch.obs))
        loss = jnp.float32(0)
        for t in range(self.horizon):
            action = _vector(state.spec, batch.action[t])
            z, logits, terminated = encoder.apply(params, z, action, method="model")
            errors = optax.softmax_cross_entropy(logits, rewards[t])
            errors = 0.1 * (errors + jnp.square(terminated - batch.terminated[t]))
            errors += jnp.square(z - target_z[t]).mean(1)
            loss += jnp.where(batch.valid[t], errors, 0).mean()
        return loss, {"model_loss": loss}

    def critic_loss(
        self, params: Params, state: MRQState, z: jax.Array, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        spec = state.spec
        old = state.target_params
        scale = state.fixed["scale"]
        next_z = self.embed(old["encoder"], state, batch.next_obs)
        outputs: Any = self.actor(spec).apply(old["actor"], next_z)
        next_action = self.noisy(
            spec, outputs, batch.next_obs, key, self.target_noise, self.target_noise_clip
        )
        next_q = self.values(old, spec, next_z, _vector(spec, next_action)).min(axis=0)
        target = (batch.reward + batch.discount * next_q * old["scale"]) / scale
        q = self.values(state.fixed | {"critic": params}, spec, z, _vector(spec, batch.action))
        loss = optax.huber_loss(q - target[None]).mean()  # LAP needs no importance weights.
        priority = jnp.maximum(jnp.abs(q - target[None]).max(axis=0), 1)
        return loss, {"critic_loss": loss, "q_value": q.mean() * scale, "td_error": priority}

    def actor_loss(
        self, params: Params, state: MRQState, z: jax.Array, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        outputs: Any = self.actor(state.spec).apply(params, z)
        action = self.relaxed(state.spec, outputs, batch.obs, key)
        q = self.values(state.params | state.fixed, state.spec, z, action)
        loss = 1e-5 * jnp.square(outputs).mean() - q.mean()
        is_box = isinstance(state.spec.action, Box)
        policy = action if is_box else actors.masked(outputs, state.spec.allowed(batch.obs))
        return self.with_extension_loss(loss, {"actor_loss": loss}, lambda: policy, batch.obs)


def _vector(spec: Spec, action: jax.Array) -> jax.Array:
    if isinstance(spec.action, Discrete):
        return jax.nn.one_hot(action, spec.action.n, dtype=jnp.float32)
    return networks.flat(action)


def _action(spec: Spec, vector: jax.Array, obs: Obs) -> jax.Array:
    if isinstance(spec.action, Box):
        return jnp.clip(vector, -1, 1).reshape(-1, *spec.action.shape)
    return actors.epsilon_greedy(vector, 0, None, spec.allowed(obs))
