"""Group Relative Policy Optimisation (Shao et al., 2024, arXiv:2402.03300), and its kin.

RLOO (arXiv:2402.14740) and ReMax (arXiv:2310.10505) are other baselines, and GSPO
(arXiv:2507.18071) is `ratio="episode"`. There is no reference policy to stay close to.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl import Clock, ConfigError, Spec, field
from jaxrl.agents.base import ActOutput, AgentState, GradientAgent, shared
from jaxrl.parts import actors, batches, losses, networks, replicas, schedules
from jaxrl.parts.schedules import Scheduled
from jaxrl.parts.updates import Metrics, Obs, Params, apply_gradients, gradient
from jaxrl.sources import Episodes, Groups

if TYPE_CHECKING:
    import distrax

__all__ = ["GRPO"]


class Sample(NamedTuple):
    obs: Obs  # (episode, time, ...), normalised
    action: jax.Array
    log_prob: jax.Array  # under the policy that acted
    mask: jax.Array  # whether a step is learned from
    advantage: jax.Array  # (episode,)


class GRPO(GradientAgent):
    """A clipped policy gradient with no critic: episodes from one start are each other's baseline.

    >>> run = jaxrl.train(agents.GRPO(baseline="rloo"), envs.make("CartPole-v1"), steps=200_000)
    """

    gamma: float = shared("gamma", 1.0)
    clip: float | Scheduled = shared("clip", 0.2)
    entropy_coef: float | Scheduled = shared("entropy_coef", 0.0)
    baseline: str = field(default="grpo", static=True, help="grpo, dr_grpo, rloo or remax.")
    ratio: str = field(
        default="step", static=True, help="Importance ratio: step or episode (GSPO)."
    )

    num_envs: int = shared("num_envs", 32, help="Parallel envs, each of which plays one episode.")
    group_size: int = field(default=8, static=True, min=2, help="Episodes from each start.")
    epochs: int = shared("epochs", 2)
    num_minibatches: int = shared("num_minibatches", 4)

    activation: networks.Activation = "tanh"
    learning_rate: float | Scheduled = 3e-3
    learning_rate_decay: float = 1.0
    max_grad_norm: float | None = 0.5

    extension_hooks = ("rewards", "update")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, known in ("baseline", losses.BASELINES), ("ratio", ("step", "episode")):
            if getattr(self, name) not in known:
                raise ConfigError(f"{name}={getattr(self, name)!r} must be one of {known}.")
        if self.num_envs % self.num_minibatches:
            raise ConfigError(
                f"num_minibatches={self.num_minibatches} does not divide num_envs={self.num_envs}, "
                "but each minibatch takes whole episodes."
            )

    def source(self) -> Groups:
        greedy = self.baseline == "remax"
        return Groups(num_envs=self.num_envs, group_size=self.group_size, first_is_greedy=greedy)

    def actor(self, spec: Spec) -> actors.Actor:
        return actors.Actor(spec.action, self.make_torso(spec))

    def policy(self, params: Params, spec: Spec, obs: Obs) -> "distrax.Distribution":
        """For a batch of normalised observations."""
        return self.actor(spec).apply(params, networks.encode(spec.observation, obs))

    def init(self, key: jax.Array, spec: Spec) -> AgentState:
        params = networks.init(self.actor(spec), key, spec)
        return AgentState.init(self, key, spec, params)

    def act(self, state: AgentState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        policy = self.policy(state.params, state.spec, state.obs_normalizer(obs))
        action = policy.mode() if key is None else policy.sample(seed=key)
        return action, memory, policy.log_prob(action)

    def learn(
        self, state: AgentState, batch: Episodes, key: jax.Array, clock: Clock
    ) -> tuple[AgentState, Metrics]:
        returns = batch.returns(self.gamma).reshape(-1, self.group_size)
        magnitude = batch.replace(reward=abs(batch.reward)).returns(self.gamma)
        magnitude = magnitude.reshape(returns.shape)
        advantage = losses.group_advantage(returns, self.baseline, magnitude).ravel()
        mask = batch.running & ~batch.greedy[:, None]
        obs = state.obs_normalizer(batch.obs)
        rows = Sample(obs, batch.action, batch.extras, mask, advantage)
        # One divisor for all minibatches, so that a step weighs the same in each.
        steps = replicas.mean(mask.sum(dtype=jnp.float32)) / self.num_minibatches

        def step(state: AgentState, minibatch: Sample) -> tuple[AgentState, Metrics]:
            now = clock.progress, state.updates
            grad = gradient(self.loss, key, state.updates)
            grads, metrics = grad(state.params, state.spec, minibatch, steps, now)
            optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
            return apply_gradients(optimizer, state, grads), metrics

        state, metrics = batches.epochs(key, step, state, rows, self.num_minibatches, self.epochs)
        state = state.replace(obs_normalizer=state.obs_normalizer.update(batch.obs))
        tied = losses.tied_groups(returns, magnitude).mean()  # such a group teaches nothing
        return state, metrics | {"tied_groups": tied}

    def loss(
        self,
        params: Params,
        spec: Spec,
        sample: Sample,
        steps: jax.Array,
        now: tuple[jax.Array, jax.Array],
    ) -> tuple[jax.Array, Metrics]:
        def mean(x: jax.Array) -> jax.Array:
            return jnp.where(sample.mask, x, 0).sum() / steps

        shape = sample.mask.shape
        clip = schedules.value(self.clip, *now)
        obs, action = batches.flatten((sample.obs, sample.action))
        policy = self.policy(params, spec, obs)
        log_ratio = policy.log_prob(action).reshape(shape) - sample.log_prob
        log_ratio = jnp.where(sample.mask, log_ratio, 0)
        if self.ratio == "episode":  # Each step gets the geometric mean of its episode's ratios.
            length = sample.mask.sum(axis=1, keepdims=True).clip(min=1)
            log_ratio = jnp.broadcast_to(log_ratio.sum(axis=1, keepdims=True) / length, shape)
        ratio = jnp.exp(log_ratio)
        advantage = jnp.where(sample.mask, sample.advantage[:, None], 0)
        actor_loss = losses.clipped_surrogate(ratio, advantage, clip) * ratio.size / steps
        entropy = mean(policy.entropy().reshape(shape))
        return actor_loss - schedules.value(self.entropy_coef, *now) * entropy, {
            "actor_loss": actor_loss,
            "entropy": entropy,
            "clip_fraction": mean(jnp.abs(ratio - 1) > clip),
        }
