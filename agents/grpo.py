"""Group Relative Policy Optimisation (Shao et al., 2024, arXiv:2402.03300), and its kin.

RLOO (arXiv:2402.14740) and ReMax (arXiv:2310.10505) are other baselines, and GSPO
(arXiv:2507.18071) is `ratio="episode"`. There is no reference policy to stay close to.
"""

from typing import Any, NamedTuple

import distrax
import jax
import jax.numpy as jnp
import optax

from jaxrl import Agent, Clock, ConfigError, Spec, Struct, field
from jaxrl.parts import actors, batches, losses, networks, optimizers, replicas, schedules
from jaxrl.parts.networks import Activation, Torso
from jaxrl.parts.normalizers import ObsNormalizer
from jaxrl.parts.optimizers import Optimizer
from jaxrl.parts.schedules import Scheduled
from jaxrl.sources import Episodes, Groups

__all__ = ["GRPO"]

Metrics = dict[str, jax.Array]


class GRPOState(Struct):
    params: Any
    opt_state: optax.OptState
    obs_normalizer: ObsNormalizer
    updates: jax.Array  # gradient steps so far
    spec: Spec = field(static=True)


class Sample(NamedTuple):
    obs: Any  # (episode, time, ...), normalised
    action: jax.Array
    log_prob: jax.Array  # under the policy that acted
    counts: jax.Array  # whether a step is learned from
    advantage: jax.Array  # (episode,)


class GRPO(Agent):
    """A clipped policy gradient with no critic: episodes from one start are each other's baseline.

    >>> run = jaxrl.train(agents.GRPO(baseline="rloo"), envs.make("CartPole-v1"), steps=200_000)
    """

    learning_rate: float | Scheduled = field(default=3e-3, min=0, help="Optimiser step size.")
    learning_rate_decay: float = field(
        default=1.0, min=0, max=1, help="Share of a plain rate lost by the end."
    )
    gamma: float = field(default=1.0, min=0, max=1, help="Discount within an episode's return.")
    clip: float | Scheduled = field(default=0.2, min=0, help="How far the ratio may move from 1.")
    entropy_coef: float | Scheduled = field(default=0.0, min=0, help="Weight of the entropy bonus.")
    max_grad_norm: float | None = field(
        default=0.5, min=1e-9, help="Cap on the global gradient norm, or None."
    )

    baseline: str = field(default="grpo", static=True, help="grpo, rloo or remax.")
    ratio: str = field(default="step", static=True, help="One per step, or per episode (GSPO).")
    num_envs: int = field(default=32, static=True, min=1, help="Episodes per iteration.")
    group_size: int = field(default=8, static=True, min=2, help="Episodes from each start.")
    epochs: int = field(default=2, static=True, min=1, help="Passes over the episodes.")
    num_minibatches: int = field(default=4, static=True, min=1, help="Gradient steps per pass.")
    normalize_obs: bool = field(default=True, static=True, help="Standardise vector observations.")

    network: Torso = field(default="auto", static=True, help="Torso: auto, mlp, cnn or a module.")
    hidden_sizes: tuple[int, ...] = field(default=(64, 64), static=True, min=1, help="Widths.")
    activation: Activation = field(default="tanh", static=True, help="Hidden layers' activation.")
    dtype: str = field(default="float32", static=True, help="Of hidden layers: or bfloat16.")
    optimizer: Optimizer = field(default="adam", static=True, help="Name, or optax optimiser.")

    weights = ("params", "obs_normalizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.source()  # checks the groups
        for name, known in ("baseline", losses.BASELINES), ("ratio", ("step", "episode")):
            if getattr(self, name) not in known:
                raise ConfigError(f"{name}={getattr(self, name)!r} must be one of {known}.")
        if self.num_envs % self.num_minibatches:
            raise ConfigError(
                f"num_minibatches={self.num_minibatches} does not divide num_envs={self.num_envs}, "
                "but each minibatch takes whole episodes."
            )
        optimizers.check(self.optimizer, self.learning_rate, default=type(self).learning_rate)
        networks.check(self.network, self.activation, self.dtype)

    def source(self) -> Groups:
        greedy = self.baseline == "remax"
        return Groups(num_envs=self.num_envs, group_size=self.group_size, first_is_greedy=greedy)

    def actor(self, spec: Spec) -> actors.Actor:
        layers = self.hidden_sizes, self.activation
        torso = networks.torso(self.network, spec.observation, *layers, dtype=self.dtype)
        return actors.Actor(spec.action, torso)

    def policy(self, params: Any, spec: Spec, obs: Any) -> distrax.Distribution:
        """For a batch of normalised observations."""
        return self.actor(spec).apply(params, networks.encode(spec.observation, obs))

    def init(self, key: jax.Array, spec: Spec) -> GRPOState:
        params = networks.init(self.actor(spec), key, spec)
        return GRPOState(
            params=params,
            opt_state=optimizers.build(self.optimizer, 0.0, self.max_grad_norm).init(params),
            obs_normalizer=ObsNormalizer.init(spec.observation, self.normalize_obs),
            updates=jnp.int32(0),
            spec=spec,
        )

    def act(
        self, state: GRPOState, memory: Any, obs: Any, key: jax.Array | None
    ) -> tuple[Any, ...]:
        policy = self.policy(state.params, state.spec, state.obs_normalizer(obs))
        action = policy.mode() if key is None else policy.sample(seed=key)
        return action, memory, policy.log_prob(action)

    def update(
        self, state: GRPOState, batch: Episodes, key: jax.Array, clock: Clock
    ) -> tuple[GRPOState, Metrics]:
        returns = batch.returns(self.gamma).reshape(-1, self.group_size)
        advantage = losses.group_advantage(returns, self.baseline).ravel()
        counts = batch.running & ~batch.greedy[:, None]
        obs = state.obs_normalizer(batch.obs)
        samples = Sample(obs, batch.action, batch.extras, counts, advantage)
        # One divisor for all minibatches, so that a step weighs the same in each.
        steps = replicas.mean(counts.sum(dtype=jnp.float32)) / self.num_minibatches

        def step(state: GRPOState, minibatch: Sample) -> tuple[GRPOState, Metrics]:
            now = clock.progress, state.updates
            rate = schedules.value(self.learning_rate, *now, decay=self.learning_rate_decay)
            grads, metrics = jax.grad(self.loss, has_aux=True)(
                state.params, state.spec, minibatch, steps, now
            )
            optimizer = optimizers.build(self.optimizer, rate, self.max_grad_norm)
            params, opt_state = optimizers.step(optimizer, state.params, grads, state.opt_state)
            updates = optax.safe_increment(state.updates)
            return state.replace(params=params, opt_state=opt_state, updates=updates), metrics

        state, metrics = batches.epochs(
            key, step, state, samples, self.num_minibatches, self.epochs
        )
        state = state.replace(obs_normalizer=state.obs_normalizer.update(batch.obs))
        tied = (returns == returns[:, :1]).all(axis=1).mean()  # such a group teaches nothing
        return state, metrics | {"tied_groups": tied}

    def loss(
        self, params: Any, spec: Spec, sample: Sample, steps: jax.Array, now: tuple[Any, Any]
    ) -> tuple[jax.Array, Metrics]:
        def mean(x: jax.Array) -> jax.Array:
            return jnp.where(sample.counts, x, 0).sum() / steps

        shape, clip = sample.counts.shape, schedules.value(self.clip, *now)
        obs, action = batches.flatten((sample.obs, sample.action))
        policy = self.policy(params, spec, obs)
        log_ratio = policy.log_prob(action).reshape(shape) - sample.log_prob
        log_ratio = jnp.where(sample.counts, log_ratio, 0)
        if self.ratio == "episode":  # Each step gets the geometric mean of its episode's ratios.
            length = sample.counts.sum(axis=1, keepdims=True).clip(min=1)
            log_ratio = jnp.broadcast_to(log_ratio.sum(axis=1, keepdims=True) / length, shape)
        ratio = jnp.exp(log_ratio)
        advantage = jnp.where(sample.counts, sample.advantage[:, None], 0)
        actor_loss = losses.clipped_surrogate(ratio, advantage, clip) * ratio.size / steps
        entropy = mean(policy.entropy().reshape(shape))
        return actor_loss - schedules.value(self.entropy_coef, *now) * entropy, {
            "actor_loss": actor_loss,
            "entropy": entropy,
            "clip_fraction": mean(jnp.abs(ratio - 1) > clip),
        }
