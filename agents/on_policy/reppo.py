"""Relative Entropy Pathwise Policy Optimization (Voelcker et al., 2025, arXiv:2507.11019)."""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl import Box, Clock, Spec, field
from jaxrl.agents.base import ActOutput, AgentState, GradientAgent, shared
from jaxrl.parts import actors, batches, critics, losses, networks
from jaxrl.parts.distributional import HLGaussHead, hl_gauss
from jaxrl.parts.normalizers import ReturnScaler
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Rollout, Rollouts

__all__ = ["REPPO"]


class REPPOState(AgentState):
    """Its `params` are "critic" and "actor", whose "log_factors" are on the two multipliers."""

    return_scaler: ReturnScaler | None


class Sample(NamedTuple):
    obs: Obs  # raw
    action: jax.Array
    policy: actors.SquashedNormal  # that acted
    target: jax.Array
    outcome: jax.Array  # the next features and the reward, for the auxiliary loss
    done: jax.Array


class Critic(networks.Network):
    """Maps `(obs, action)` to logits over bins, features, and a guess at the outcome."""

    torso: nn.Module
    layer: nn.Module  # a hidden one, of which each head has a copy
    num_bins: int

    @nn.compact
    def __call__(self, obs: Obs, action: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        def head(size: int) -> jax.Array:
            return networks.dense(size, 1.0)(self.layer.clone(parent=self, name=None)(features))

        joint = self.layer.clone(parent=self, name="joint")
        features = critics.joint_features(self.torso, joint, obs, action)
        offset = self.param("offset", nn.initializers.zeros, (self.num_bins,), jnp.float32)
        return head(self.num_bins) + 40 * offset[None], features, head(features.shape[1] + 1)


class REPPO(GradientAgent):
    """On-policy, with an actor that follows the gradient of Q within a KL bound.

    >>> run = jaxrl.train(agents.REPPO(), envs.make("Pendulum-v1"), steps=10_000)
    """

    gamma: float = shared("gamma", 0.99)
    q_lambda: float = field(default=0.95, min=0, max=1, help="Lambda of the TD(lambda) targets.")
    temperature: float = shared("temperature", 0.01)
    target_entropy: float | None = field(default=None, help="If None: -dim(A) / 2.")
    kl_bound: float = field(
        default=0.1, min=0, help="On each state's KL from the rollout's policy."
    )
    kl_coef: float = field(default=0.01, min=0, help="Initial weight of a KL past the bound.")
    auxiliary_coef: float | None = field(
        default=1.0, min=0, help="Weight of predicting the next features and reward, if set."
    )
    normalize_reward: bool = field(
        default=True, static=True, help="Scale returns to within two thirds of v_max."
    )
    num_atoms: int = shared("num_atoms", 151)
    v_min: float = shared("v_min", -150.0)
    v_max: float = shared("v_max", 150.0)

    num_envs: int = shared("num_envs", 16)
    rollout_length: int = shared("rollout_length", 64)
    epochs: int = shared("epochs", 4)
    num_minibatches: int = shared("num_minibatches", 8)

    critic_network: networks.Torso | None = shared("critic_network", None)
    activation: networks.Activation = "swish"
    max_grad_norm: float | None = 0.5

    action_spaces = (Box,)
    needs_bounds = True
    weights = ("params", "obs_normalizer", "return_scaler.moments", "return_scaler.largest")

    def __post_init__(self) -> None:
        super().__post_init__()
        batches.check_minibatches(self.num_minibatches, self.num_envs, self.rollout_length)
        self.head().check()

    def source(self) -> Rollouts:
        return self.extension_source(Rollouts.of(self))

    def make_torso(
        self, spec: Spec, network: networks.Torso | None = None, layer_norm: bool = True
    ) -> nn.Module:
        torso = super().make_torso(spec, network, layer_norm)
        is_default = isinstance(network or self.network, str) and isinstance(torso, networks.MLP)
        return torso.clone(layer_norm=False, rms_norm=True) if is_default else torso

    def head(self) -> HLGaussHead:
        return HLGaussHead(self.v_min, self.v_max, self.num_atoms)

    def actor(self, spec: Spec) -> actors.SoftActor:
        return actors.SoftActor(spec.action, self.make_torso(spec), log_std=floored_log_std)

    def critic(self, spec: Spec) -> Critic:
        sizes = self.hidden_sizes[-1:]
        layer = networks.MLP(sizes, self.activation, dtype=self.dtype, rms_norm=True)
        return Critic(self.make_torso(spec, self.critic_network), layer, self.num_atoms)

    def init(self, key: jax.Array, spec: Spec) -> REPPOState:
        actor_key, critic_key = jax.random.split(key)
        critic = critics.init(self.critic(spec), critic_key, spec)
        critic["params"]["offset"] = hl_gauss(jnp.float32(0), self.head().edges())  # Q starts at 0.
        policy = networks.init(self.actor(spec), actor_key, spec)
        actor = {"policy": policy, "log_factors": jnp.zeros(2, jnp.float32)}
        params = {"actor": actor, "critic": critic}
        columns = self.num_envs * spec.num_agents
        scaler = ReturnScaler.init(columns) if self.normalize_reward else None
        opt_state = self.init_optimizers(params)
        return REPPOState.init(self, key, spec, params, opt_state=opt_state, return_scaler=scaler)

    def policy(self, actor: Params, state: REPPOState, obs: Obs) -> Any:
        return self.actor(state.spec).apply(actor["policy"], self.inputs(state, obs))

    def multipliers(self, actor: Params) -> tuple[jax.Array, jax.Array]:
        """The weights of the entropy and of the KL."""
        factors = jnp.exp(actor["log_factors"])
        return self.temperature * factors[0], self.kl_coef * factors[1]

    def act(self, state: REPPOState, memory: Any, obs: Obs, key: jax.Array | None) -> ActOutput:
        policy = self.policy(state.params["actor"], state, obs)
        return policy.mode() if key is None else policy.sample(seed=key), memory, ()

    def learn(
        self, state: REPPOState, batch: Rollout, key: jax.Array, clock: Clock
    ) -> tuple[REPPOState, Metrics]:
        def step(state: REPPOState, sample: Sample) -> tuple[REPPOState, Metrics]:
            optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
            noise_key = jax.random.fold_in(keys[2], state.updates)
            state, metrics = minimize(
                optimizer, self.critic_loss, state, sample, part="critic", key=keys[3]
            )
            state, actor_metrics = minimize(
                optimizer, self.actor_loss, state, sample, noise_key, part="actor", key=keys[4]
            )
            return state, metrics | actor_metrics

        keys = jax.random.split(key, 5)
        if state.return_scaler is not None:
            scaler = state.return_scaler.update(batch.reward, batch.terminated, self.gamma)
            state = state.replace(return_scaler=scaler)
            batch = batch.replace(reward=self.v_max / 1.5 * scaler(batch.reward))
        rows = self.samples(state, batch, keys[0])
        # The statistics move first, so that the networks are fitted to the inputs they will act on.
        state = state.replace(obs_normalizer=state.obs_normalizer.update(batch.obs))
        return batches.epochs(keys[1], step, state, rows, self.num_minibatches, self.epochs)

    def samples(self, state: REPPOState, rollout: Rollout, key: jax.Array) -> Sample:
        """The rollout as rows to learn from. Its targets are soft TD(lambda) returns."""
        actor = state.params["actor"]

        def look_ahead(step: tuple[Obs, Obs, jax.Array]) -> tuple[Any, ...]:
            obs, next_obs, key = step
            action, log_prob = self.policy(actor, state, next_obs).sample_and_log_prob(seed=key)
            logits, features, _ = self.outputs(state.params["critic"], state, next_obs, action)
            return self.policy(actor, state, obs), log_prob, self.head().mean(logits), features

        steps = rollout.obs, rollout.next_obs, jax.random.split(key, len(rollout.reward))
        policy, log_prob, next_q, features = jax.lax.map(look_ahead, steps)
        bonus = jnp.where(rollout.terminated, 0, -self.multipliers(actor)[0] * log_prob)
        reward = rollout.reward + self.gamma * bonus
        ends = rollout.terminated, rollout.truncated
        target = losses.q_lambda(reward, next_q, *ends, self.gamma, self.q_lambda)
        outcome = jnp.concatenate([features, rollout.reward[..., None]], axis=2)
        rows = Sample(rollout.obs, rollout.action, policy, target, outcome, rollout.done)
        return batches.flatten(rows)

    def outputs(self, critic: Params, state: REPPOState, obs: Obs, action: jax.Array) -> Any:
        return self.critic(state.spec).apply(critic, self.inputs(state, obs), action)

    def critic_loss(
        self, params: Params, state: REPPOState, sample: Sample
    ) -> tuple[jax.Array, Metrics]:
        logits, _, guess = self.outputs(params, state, sample.obs, sample.action)
        errors, metrics = self.head().loss(logits, sample.target, sample.target)
        loss = errors.mean()
        metrics |= {"critic_loss": loss, "q_value": sample.target.mean()}
        if self.auxiliary_coef is None:
            return loss, metrics
        auxiliary = (optax.squared_error(guess, sample.outcome).mean(axis=1) * ~sample.done).mean()
        return loss + self.auxiliary_coef * auxiliary, metrics | {"auxiliary_loss": auxiliary}

    def actor_loss(
        self, params: Params, state: REPPOState, sample: Sample, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """SAC's where the KL is within its bound, and else the KL. Plus the multipliers' losses."""
        policy = self.policy(params, state, sample.obs)
        action, log_prob = policy.sample_and_log_prob(seed=key)
        q = self.head().mean(self.outputs(state.params["critic"], state, sample.obs, action)[0])
        kl = sample.policy.kl_divergence(policy)
        temperature, kl_coef = self.multipliers(state.params["actor"])
        loss = jnp.where(kl < self.kl_bound, temperature * log_prob - q, kl_coef * kl).mean()
        entropy = -log_prob.mean()
        wanted = self.target_entropy
        wanted = -math.prod(state.spec.action.shape) / 2 if wanted is None else wanted
        slack = jax.lax.stop_gradient((entropy - wanted, self.kl_bound - kl.mean()))
        dual = sum(map(jnp.multiply, self.multipliers(params), slack))
        metrics = {"actor_loss": loss, "entropy": entropy, "kl": kl.mean()}
        metrics |= {"temperature": temperature, "kl_coef": kl_coef}
        return self.with_extension_loss(loss + dual, metrics, lambda: policy, sample.obs)


def floored_log_std(raw: jax.Array) -> jax.Array:
    """The std is exp(raw) + 0.1."""
    return jnp.logaddexp(raw, math.log(0.1))
