"""FlashSAC (Kim et al., 2026): SAC with bounded weights, features and values."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from jaxrl import Box, Clock, Spec, field
from jaxrl.agents.base import shared
from jaxrl.agents.sac import SAC, SACState
from jaxrl.parts import actors, critics, distributional, networks, optimizers, schedules
from jaxrl.parts.normalizers import ReturnScaler
from jaxrl.parts.updates import Metrics, Obs, Params
from jaxrl.sources import Rollout, Transitions

__all__ = ["FlashSAC"]


class FlashSACState(SACState):
    return_scaler: ReturnScaler


class FlashSAC(SAC):
    """SAC with categorical critics, batch normalisation, and weights of unit norm.

    On vectors, the torso "auto" is `networks.InvertedResidual`: a block for each of `hidden_sizes`.

    >>> run = jaxrl.train(agents.FlashSAC(), envs.make("Pendulum-v1"), steps=2_000)
    """

    num_atoms: int = field(default=101, static=True, min=2, help="Atoms of each critic.")
    v_max: float = field(default=5.0, min=1e-9, help="Returns are scaled to lie within ± this.")
    learning_rate_decay: float = field(
        default=0.5, min=0, max=1, help="Cosine annealing: the fraction of the rate lost."
    )
    noise: str = shared("noise", "repeated")
    hidden_sizes: tuple[int, ...] = (32, 32)
    temperature: float = 0.01
    target_entropy_scale: float = 0.478  # as of a Gaussian whose standard deviation is 0.15
    tau: float = 0.01
    policy_delay: int = 2
    # These fields of SAC have nothing to act on.
    num_min_critics: ClassVar[int] = 2  # type: ignore[misc]
    reward_scale: ClassVar[float] = 1.0  # type: ignore[misc]
    reward_shift: ClassVar[float] = 0.0  # type: ignore[misc]
    layer_norm: ClassVar[bool] = False  # type: ignore[misc]

    action_spaces: ClassVar[Any] = (Box,)
    weights: ClassVar[Any] = (*SAC.weights, "return_scaler.moments", "return_scaler.largest")

    def make_torso(
        self, spec: Spec, network: networks.Torso | None = None, layer_norm: bool = False
    ) -> nn.Module:
        torso = super().make_torso(spec, network, layer_norm)
        if (network or self.network) != "auto":
            return torso
        if isinstance(torso, networks.CNN):
            return torso.clone(batch_renorm=True)
        return networks.InvertedResidual(self.hidden_sizes, self.activation, self.dtype)

    def actor(self, spec: Spec) -> actors.SoftActor:
        return super().actor(spec).clone(log_std=bounded_log_std)

    def critic(self, spec: Spec) -> critics.Ensemble:
        return super().critic(spec).clone(atoms=self.num_atoms)

    def init(self, key: jax.Array, spec: Spec) -> FlashSACState:
        state = super().init(key, spec)
        params = normalized(state.params)
        state = state.replace(params=params, target_params=params["critic"])
        scaler = ReturnScaler.init(self.num_envs * spec.num_agents)
        return FlashSACState(**vars(state), return_scaler=scaler)

    def observe(self, state: FlashSACState, rollout: Rollout, clock: Clock) -> Any:
        scaler = state.return_scaler.update(rollout.reward, rollout.terminated, self.gamma)
        return super().observe(state.replace(return_scaler=scaler), rollout, clock)

    def state_value(self, state: Any, memory: Any, obs: Obs) -> jax.Array:
        return self.q_of(self.greedy_q(state, obs)).mean(axis=0) / state.return_scaler(self.v_max)

    def learning_rate_at(self, state: SACState, clock: Clock) -> jax.Array:
        if callable(self.learning_rate):
            return super().learning_rate_at(state, clock)
        cosine = schedules.Cosine(start=1.0, end=1 - self.learning_rate_decay)(clock.progress)
        return self.learning_rate * cosine

    def move_targets(self, state: SACState, clock: Clock) -> SACState:
        """The weights return to their norms first. The target's, being averages, are shorter."""
        return super().move_targets(state.replace(params=normalized(state.params)), clock)

    def atoms(self) -> jax.Array:
        return self.v_max * jnp.linspace(-1, 1, self.num_atoms, dtype=jnp.float32)

    def critic_loss(
        self, params: Params, state: Any, batch: Transitions, keys: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        critic = self.critic(state.spec)
        size = len(batch.reward)
        obs, next_obs = self.inputs(state, batch.obs), self.inputs(state, batch.next_obs)
        policy = self.actor(state.spec).apply(state.params["actor"], next_obs)
        next_action, log_prob = policy.sample_and_log_prob(seed=keys[0])
        # One batch, so that the prediction and its target are normalised alike.
        both = stacked((obs, batch.action), (next_obs, next_action))

        next_logits = critic.apply_in_train_mode(state.target_params, keys[1], *both)[:, size:]
        is_lowest = jax.nn.one_hot(self.q_of(next_logits).argmin(axis=0), self.num_critics, axis=0)
        next_probs = jax.nn.softmax((is_lowest[..., None] * next_logits).sum(axis=0))
        soft = self.atoms()[None] - self.backup_temperature(state) * log_prob[:, None]
        reward = self.v_max * state.return_scaler(batch.reward)
        returns = reward[:, None] + batch.discount[:, None] * soft
        target = distributional.projected(next_probs, returns, self.atoms())

        logits = critic.apply(params["critic"], *both)[:, :size]
        errors = optax.softmax_cross_entropy(logits, jnp.broadcast_to(target, logits.shape))
        loss = (errors.mean(axis=0) * batch.weight).mean()
        q = self.q_of(logits)
        return loss, {
            "critic_loss": loss,
            "q_value": q.mean(),
            "temperature": self.tuned_temperature(state),
            "td_error": jnp.abs(q - (target @ self.atoms())[None]).mean(axis=0),
        }

    def actor_loss(
        self, params: Params, state: SACState, batch: Transitions, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Plus the temperature's. The actor's statistics are of next observations too."""
        size = len(batch.reward)
        obs, next_obs = self.inputs(state, batch.obs), self.inputs(state, batch.next_obs)
        both = self.actor(state.spec).apply(params["actor"], stacked(obs, next_obs))
        policy = jax.tree.map(lambda x: x[:size], both)
        action, log_prob = policy.sample_and_log_prob(seed=key)
        q = self.q_of(self.critic(state.spec).apply(state.params["critic"], obs, action))
        loss = (self.tuned_temperature(state) * log_prob - q.min(axis=0)).mean()
        entropy = -log_prob.mean()
        excess = jax.lax.stop_gradient(entropy - self.wanted_entropy(state.spec))
        temperature_loss = self.temperature * jnp.exp(params["temperature"]) * excess
        metrics = {"actor_loss": loss, "entropy": entropy}
        return self.with_extension_loss(loss + temperature_loss, metrics, lambda: policy, batch.obs)

    def q_of(self, logits: jax.Array) -> jax.Array:
        return (jax.nn.softmax(logits) * self.atoms()[None, None]).sum(axis=2)


def bounded_log_std(raw: jax.Array) -> jax.Array:
    """Within [-10, 2]."""
    return -4 + 6 * jnp.tanh(raw)


def normalized(params: Params) -> Params:
    critic = jax.vmap(optimizers.unit_norm)(params["critic"])
    return params | {"actor": optimizers.unit_norm(params["actor"]), "critic": critic}


def stacked(first: Any, second: Any) -> Any:
    return jax.tree.map(lambda *halves: jnp.concatenate(halves), first, second)
