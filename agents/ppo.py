"""Proximal Policy Optimisation (Schulman et al., 2017, arXiv:1707.06347)."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxrl import Clock, ConfigError, Spec, field
from jaxrl.agents.base import ActOutput, AgentState, GradientAgent, shared
from jaxrl.parts import actors, batches, losses, networks, optimizers, schedules
from jaxrl.parts.normalizers import RewardScaler, standardize
from jaxrl.parts.schedules import Scheduled
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Rollout, Rollouts

if TYPE_CHECKING:
    import distrax

__all__ = ["PPO", "PPOState", "Sample"]

Now = tuple[jax.Array, jax.Array]  # what schedules follow: progress, and gradient steps so far


class PPOState(AgentState):
    """What PPO and its kin carry from one update to the next.

    >>> weights = agent.init(key, spec).params
    """

    reward_scaler: RewardScaler | None

    def unscaled(self, value: jax.Array) -> jax.Array:
        """A value from before the reward scaler."""
        return value if self.reward_scaler is None else value * self.reward_scaler.moments.std


class Sample(NamedTuple):
    """Rows for `PPO.loss`.

    >>> rows = agents.ppo.Sample(obs, jnp.zeros(8, int), *jnp.zeros((3, 8)))
    """

    obs: Obs  # normalised
    action: jax.Array
    log_prob: jax.Array  # under the policy that acted
    advantage: jax.Array
    target: jax.Array


class PPO(GradientAgent):
    """PPO with a clipped surrogate and generalised advantage estimation (GAE).

    In an env with several agents it is IPPO: they share one network, and each learns on its own.

    >>> run = jaxrl.train(agents.PPO(learning_rate=1e-3), envs.make("CartPole-v1"), steps=100_000)
    """

    gamma: float = shared("gamma", 0.99)
    gae_lambda: float = field(default=0.95, min=0, max=1, help="GAE's lambda.")
    clip: float | Scheduled = shared("clip", 0.2)
    surrogate: losses.Surrogate | None = field(
        default=None, help="A policy loss of (ratio, advantage, clip), if not the clipped one."
    )
    entropy_coef: float | Scheduled = shared("entropy_coef", 0.01)
    value_coef: float = field(default=0.5, min=0, help="Weight of the value loss.")
    normalize_reward: bool = field(default=True, static=True, help="Divide by the return's std.")
    reward_scale: float = shared("reward_scale", 1.0, "Factor on rewards, once normalised.")
    normalize_advantage: bool = field(default=True, static=True, help="Standardise advantages.")
    normalize_minibatch: bool = field(default=False, static=True, help="And in each minibatch.")
    unroll_length: int | None = field(
        default=None, static=True, min=1, help="Steps after which GAE bootstraps, as in Brax."
    )
    squash: bool = field(default=False, static=True, help="Box actions from a tanh Gaussian.")

    num_envs: int = shared("num_envs", 16)
    rollout_length: int = shared("rollout_length", 64)
    epochs: int = shared("epochs", 4)
    num_minibatches: int = shared("num_minibatches", 8)

    critic_network: networks.Torso | None = shared("critic_network", None)
    share_network: bool = field(default=False, static=True, help="One torso for actor and critic.")
    activation: networks.Activation = "tanh"
    learning_rate_decay: float = 1.0
    max_grad_norm: float | None = 0.5

    weights = ("params", "obs_normalizer", "reward_scaler.moments")
    extension_hooks = (*GradientAgent.extension_hooks, "advantages")

    def __post_init__(self) -> None:
        super().__post_init__()
        batches.check_minibatches(self.num_minibatches, self.num_envs, self.rollout_length)
        if self.surrogate is not None and not callable(self.surrogate):
            raise ConfigError(
                f"surrogate={self.surrogate!r} must be a function of (ratio, advantage, clip)."
            )
        if self.share_network and self.critic_network is not None:
            raise ConfigError("share_network=True leaves no critic_network. Set only one of them.")

    @property
    def needs_bounds(self) -> bool:  # type: ignore[override]
        return self.squash

    def source(self) -> Rollouts:
        return self.extension_source(Rollouts.of(self))

    def model(self, spec: Spec) -> actors.ActorCritic:
        critic = None if self.share_network else self.make_torso(spec, self.critic_network)
        return actors.ActorCritic(spec.action, self.make_torso(spec), critic, squash=self.squash)

    def predict(
        self, params: Params, spec: Spec, obs: Obs
    ) -> tuple["distrax.Distribution", jax.Array]:
        """The action distribution and the value for a batch of normalised observations."""
        return self.model(spec).apply(params, networks.encode(spec.observation, obs))

    def make_optimizer(self, learning_rate: ArrayLike = 0.0) -> optax.GradientTransformation:
        """With the reference implementation's epsilon for Adam."""
        options = {"eps": 1e-5} if self.optimizer in ("adam", "adamw") else {}
        return optimizers.build(self.optimizer, learning_rate, self.max_grad_norm, **options)

    def init_params(self, key: jax.Array, spec: Spec) -> Params:
        return networks.init(self.model(spec), key, spec)

    def init(self, key: jax.Array, spec: Spec) -> PPOState:
        columns = self.num_envs * spec.num_agents
        scaler = RewardScaler.init(columns) if self.normalize_reward else None
        return PPOState.init(self, key, spec, self.init_params(key, spec), reward_scaler=scaler)

    def act(self, state: PPOState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        policy, _ = self.predict(state.params, state.spec, state.obs_normalizer(obs))
        action = policy.mode() if key is None else policy.sample(seed=key)
        return action, memory, policy.log_prob(action)

    def state_value(self, state: PPOState, memory: Any, obs: Obs) -> jax.Array:
        value = self.predict(state.params, state.spec, state.obs_normalizer(obs))[1]
        return state.unscaled(value) / self.reward_scale

    def learn(
        self, state: PPOState, batch: Rollout, key: jax.Array, clock: Clock
    ) -> tuple[PPOState, Metrics]:
        def loss(
            params: Params, state: PPOState, sample: Sample, rows: jax.Array
        ) -> tuple[jax.Array, Metrics]:
            return self.with_extension_loss(
                *self.loss(params, state.spec, sample, (clock.progress, state.updates)),
                lambda: self.predict(params, state.spec, sample.obs)[0],
                self.observations(batch, rows),
            )

        def step(state: PPOState, minibatch: tuple[Sample, jax.Array]) -> tuple[PPOState, Metrics]:
            optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
            return minimize(optimizer, loss, state, *minibatch, key=key)

        if state.reward_scaler is not None:
            scaler = state.reward_scaler.update(batch.reward, batch.done, self.gamma)
            state = state.replace(reward_scaler=scaler)
            batch = batch.replace(reward=scaler(batch.reward))
        batch = batch.replace(reward=self.reward_scale * batch.reward)
        samples, explained = self.samples(state, batch)
        rows = samples, jnp.arange(len(jax.tree.leaves(samples)[0]))
        state, metrics = batches.epochs(key, step, state, rows, self.num_minibatches, self.epochs)
        # The statistics move last, so that acting and learning saw the same inputs.
        state = state.replace(obs_normalizer=state.obs_normalizer.update(batch.obs))
        return state, metrics | {"explained_variance": explained}

    def samples(self, state: PPOState, rollout: Rollout) -> tuple[Sample, jax.Array]:
        """The rollout as rows to learn from, and the critic's explained variance."""

        def critic(obs: Obs) -> jax.Array:
            return self.predict(state.params, state.spec, state.obs_normalizer(obs))[1]

        obs, action, log_prob = batches.flatten((rollout.obs, rollout.action, rollout.extras))
        value = rollout.values(critic)
        advantage, target = self.targets(rollout, value, rollout.next_values(value, critic))
        samples = Sample(
            state.obs_normalizer(obs), action, log_prob, advantage.ravel(), target.ravel()
        )
        return samples, losses.explained_variance(value, target)

    def observations(self, rollout: Rollout, rows: jax.Array) -> Obs:
        """The raw observations behind these rows of `samples`."""
        return batches.take(batches.flatten(rollout.obs), rows)

    def targets(
        self, rollout: Rollout, value: jax.Array, next_value: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The advantages, and what the critic is to learn."""
        ends = self.trace_ends(rollout)
        gae = losses.gae(rollout.reward, value, next_value, *ends, self.gamma, self.gae_lambda)
        return self.extended_advantages(gae), value + gae

    def trace_ends(self, rollout: Rollout) -> tuple[jax.Array, jax.Array]:
        """Where GAE's trace ends with no value, and where with the critic's."""
        if self.unroll_length is None:
            return rollout.terminated, rollout.truncated
        is_last = jnp.arange(1, len(rollout.reward) + 1) % self.unroll_length == 0
        return rollout.terminated, rollout.truncated | is_last[:, None]

    def extended_advantages(self, gae: jax.Array) -> jax.Array:
        """After the extensions' hooks, and standardised.

        What the hooks cancel, as a cost does a reward, is not scaled up again.
        """
        advantage = self.extension_advantages(gae)
        if not self.normalize_advantage:
            return advantage
        return standardize(advantage, at_least=None if advantage is gae else gae)

    def loss(
        self, params: Params, spec: Spec, sample: Sample, now: Now
    ) -> tuple[jax.Array, Metrics]:
        return self.loss_of_outputs(*self.predict(params, spec, sample.obs), sample, now)

    def loss_of_outputs(
        self, policy: "distrax.Distribution", value: jax.Array, sample: Sample, now: Now
    ) -> tuple[jax.Array, Metrics]:
        log_ratio = policy.log_prob(sample.action) - sample.log_prob
        advantage = standardize(sample.advantage) if self.normalize_minibatch else sample.advantage
        actor_loss, metrics = self.actor_loss(jnp.exp(log_ratio), advantage, now)
        value_loss = optax.l2_loss(value, sample.target).mean()
        entropy = policy.entropy().mean()
        bonus = schedules.value(self.entropy_coef, *now) * entropy
        return actor_loss + self.value_coef * value_loss - bonus, metrics | {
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
