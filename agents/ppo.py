"""Proximal Policy Optimisation (Schulman et al., 2017, arXiv:1707.06347)."""

from typing import Any, NamedTuple

import distrax
import jax
import jax.numpy as jnp
import optax

from jaxrl import Agent, Clock, ConfigError, Spec, Struct, field
from jaxrl.parts import actors, batches, losses, networks, optimizers, schedules
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer, RewardScaler, standardize
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.sources import Rollout, Rollouts

__all__ = ["PPO", "PPOState", "Sample"]

Metrics = dict[str, jax.Array]
Now = tuple[jax.Array, jax.Array]  # what schedules follow: progress, and gradient steps so far


class PPOState(Struct):
    """What PPO and its kin carry from one update to the next.

    >>> weights = agent.init(key, spec).params
    """

    params: Any
    opt_state: optax.OptState
    obs_normalizer: ObsNormalizer
    reward_scaler: RewardScaler | None
    updates: jax.Array  # gradient steps so far
    spec: Spec = field(static=True)


class Sample(NamedTuple):
    """Rows for `PPO.loss`.

    >>> rows = agents.ppo.Sample(obs, jnp.zeros(8, int), *jnp.zeros((3, 8)))
    """

    obs: Any  # normalised
    action: jax.Array
    log_prob: jax.Array  # under the policy that acted
    advantage: jax.Array
    target: jax.Array


class PPO(Agent):
    """PPO with a clipped surrogate and generalised advantages.

    >>> run = jaxrl.train(agents.PPO(learning_rate=1e-3), envs.make("CartPole-v1"), steps=100_000)
    """

    learning_rate: float | Scheduled = field(default=1e-3, min=0, help="Optimiser step size.")
    learning_rate_decay: float = field(
        default=1.0, min=0, max=1, help="Share of a plain rate lost by the end."
    )
    gamma: float = field(default=0.99, min=0, max=1, help="Discount factor.")
    gae_lambda: float = field(default=0.95, min=0, max=1, help="Trace decay of the advantages.")
    clip: float | Scheduled = field(default=0.2, min=0, help="How far the ratio may move from 1.")
    surrogate: losses.Surrogate | None = field(
        default=None, help="A policy loss of (ratio, advantage, clip), if not the clipped one."
    )
    entropy_coef: float | Scheduled = field(
        default=0.01, min=0, help="Weight of the entropy bonus."
    )
    value_coef: float = field(default=0.5, min=0, help="Weight of the value loss.")
    max_grad_norm: float | None = field(
        default=0.5, min=1e-9, help="Cap on the global gradient norm, or None."
    )

    num_envs: int = field(default=16, static=True, min=1, help="Envs stepped side by side.")
    rollout_length: int = field(default=64, static=True, min=1, help="Steps per env per iteration.")
    epochs: int = field(default=4, static=True, min=1, help="Passes over each rollout.")
    num_minibatches: int = field(default=8, static=True, min=1, help="Gradient steps per pass.")
    normalize_obs: bool = field(default=True, static=True, help="Standardise vector observations.")
    normalize_reward: bool = field(default=True, static=True, help="Scale returns to unit spread.")
    normalize_advantage: bool = field(default=True, static=True, help="Standardise advantages.")

    network: Torso = field(default="auto", static=True, help="Torso: auto, mlp, cnn or a module.")
    critic_network: Torso | None = field(
        default=None, static=True, help="The critic's torso, if unlike the actor's."
    )
    share_network: bool = field(default=False, static=True, help="One torso for actor and critic.")
    hidden_sizes: tuple[int, ...] = field(default=(64, 64), static=True, min=1, help="Widths.")
    activation: Activation = field(default="tanh", static=True, help="Hidden layers' activation.")
    dtype: str = field(default="float32", static=True, help="Of hidden layers: or bfloat16.")
    optimizer: Optimizer = field(default="adam", static=True, help="Name, or optax optimiser.")

    weights = ("params", "obs_normalizer", "reward_scaler.moments")

    def __post_init__(self) -> None:
        super().__post_init__()
        batches.check_minibatches(self.num_minibatches, self.num_envs, self.rollout_length)
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        networks.check(self.network, self.activation, self.dtype)
        networks.check(self.critic_network or self.network, self.activation, self.dtype)
        if self.surrogate is not None and not callable(self.surrogate):
            raise ConfigError(
                f"surrogate={self.surrogate!r} must be a function of (ratio, advantage, clip)."
            )
        if self.share_network and self.critic_network is not None:
            raise ConfigError("share_network=True leaves no critic_network. Set only one of them.")

    def source(self) -> Rollouts:
        return Rollouts(num_envs=self.num_envs, rollout_length=self.rollout_length)

    def model(self, spec: Spec) -> actors.ActorCritic:
        layers = self.hidden_sizes, self.activation
        actor, critic = (
            networks.torso(network, spec.observation, *layers, dtype=self.dtype)
            for network in (self.network, self.critic_network or self.network)
        )
        return actors.ActorCritic(spec.action, actor, None if self.share_network else critic)

    def predict(self, params: Any, spec: Spec, obs: Any) -> tuple[distrax.Distribution, jax.Array]:
        """The action distribution and the value for a batch of normalised observations."""
        outputs: Any = self.model(spec).apply(params, networks.encode(spec.observation, obs))
        return outputs

    def init_params(self, key: jax.Array, spec: Spec) -> Any:
        return networks.init(self.model(spec), key, spec)

    def init(self, key: jax.Array, spec: Spec) -> PPOState:
        params = self.init_params(key, spec)
        return PPOState(
            params=params,
            opt_state=optimizers.build(self.optimizer, 0.0, self.max_grad_norm).init(params),
            obs_normalizer=ObsNormalizer.init(spec.observation, self.normalize_obs),
            reward_scaler=RewardScaler.init(self.num_envs) if self.normalize_reward else None,
            updates=jnp.int32(0),
            spec=spec,
        )

    def act(self, state: PPOState, memory: Any, obs: Any, key: jax.Array | None) -> tuple[Any, ...]:
        policy, _ = self.predict(state.params, state.spec, state.obs_normalizer(obs))
        action = policy.mode() if key is None else policy.sample(seed=key)
        return action, memory, policy.log_prob(action)

    def update(
        self, state: PPOState, batch: Rollout, key: jax.Array, clock: Clock
    ) -> tuple[PPOState, Metrics]:
        if state.reward_scaler is not None:
            scaler = state.reward_scaler.update(batch.reward, batch.done, self.gamma)
            state, batch = (
                state.replace(reward_scaler=scaler),
                batch.replace(reward=scaler(batch.reward)),
            )
        samples, explained = self.samples(state, batch)

        def step(state: PPOState, minibatch: Sample) -> tuple[PPOState, Metrics]:
            now = clock.progress, state.updates
            rate = schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)
            grads, metrics = jax.grad(self.loss, has_aux=True)(
                state.params, state.spec, minibatch, now
            )
            optimizer = optimizers.build(self.optimizer, rate, self.max_grad_norm)
            params, opt_state = optimizers.step(optimizer, state.params, grads, state.opt_state)
            updates = optax.safe_increment(state.updates)
            return state.replace(params=params, opt_state=opt_state, updates=updates), metrics

        state, metrics = batches.epochs(
            key, step, state, samples, self.num_minibatches, self.epochs
        )
        # The statistics move last, so that acting and learning saw the same inputs.
        state = state.replace(obs_normalizer=state.obs_normalizer.update(batch.obs))
        return state, metrics | {"explained_variance": explained}

    def samples(self, state: PPOState, rollout: Rollout) -> tuple[Sample, jax.Array]:
        """The rollout as rows to learn from, and the share of the targets the critic explains."""

        def critic(obs: Any) -> jax.Array:
            return self.predict(state.params, state.spec, state.obs_normalizer(obs))[1]

        obs, action, log_prob = batches.flatten((rollout.obs, rollout.action, rollout.extras))
        value = rollout.values(critic)
        advantage, target = self.targets(rollout, value, rollout.next_values(value, critic))
        samples = Sample(
            state.obs_normalizer(obs), action, log_prob, advantage.ravel(), target.ravel()
        )
        return samples, losses.explained_variance(value, target)

    def targets(
        self, rollout: Rollout, value: jax.Array, next_value: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The advantages, and what the critic is to learn."""
        ends = rollout.terminated, rollout.truncated
        gae = losses.gae(rollout.reward, value, next_value, *ends, self.gamma, self.gae_lambda)
        return standardize(gae) if self.normalize_advantage else gae, value + gae

    def loss(self, params: Any, spec: Spec, sample: Sample, now: Now) -> tuple[jax.Array, Metrics]:
        policy, value = self.predict(params, spec, sample.obs)
        log_ratio = policy.log_prob(sample.action) - sample.log_prob
        actor_loss, more = self.actor_loss(jnp.exp(log_ratio), sample.advantage, now)
        value_loss = losses.value_loss(value, sample.target)
        entropy = policy.entropy().mean()
        bonus = schedules.value(self.entropy_coef, *now) * entropy
        return actor_loss + self.value_coef * value_loss - bonus, more | {
            "actor_loss": actor_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": losses.approx_kl(log_ratio),
        }

    def actor_loss(
        self, ratio: jax.Array, advantage: jax.Array, now: Now
    ) -> tuple[jax.Array, Metrics]:
        clip = schedules.value(self.clip, *now)
        loss = (self.surrogate or losses.clipped_surrogate)(ratio, advantage, clip)
        if jnp.ndim(loss):
            raise ConfigError(f"surrogate returned shape {loss.shape}. Return the mean loss.")
        return loss, {"clip_fraction": jnp.mean(jnp.abs(ratio - 1) > clip)}
