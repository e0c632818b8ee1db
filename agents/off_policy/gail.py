"""Generative Adversarial Imitation Learning (Ho and Ermon, 2016, arXiv:1606.03476), off-policy.

The gradient penalty is that of Blondé et al. (2022, arXiv:2006.16785).
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxrl import Clock, ConfigError, Discrete, Spec, field
from jaxrl.agents.base import shared
from jaxrl.agents.sac import SAC, SACState
from jaxrl.data import Dataset
from jaxrl.parts import critics, networks
from jaxrl.parts.updates import minimize
from jaxrl.sources import Mixed, Transitions

__all__ = ["GAIL"]


class GAIL(SAC):
    """SAC on the reward of a discriminator that tells demonstrations from the agent's own steps.

    The rewards of the env and of the data go unused.

    >>> run = jaxrl.train(agents.GAIL(), pendulum, data=data, steps=1_200)
    """

    gradient_penalty: float = field(
        default=10.0, min=0, help="Weight of the discriminator's gradient penalty."
    )
    offline_share: float = shared("offline_share", 0.5)

    n_step: ClassVar[int] = 1  # type: ignore[misc]
    hindsight: ClassVar[bool] = False  # type: ignore[misc]
    learns_reward: ClassVar[bool] = True

    def source(self) -> Mixed:
        if not 0 < self.offline_share < 1:
            raise ConfigError(f"offline_share={self.offline_share} leaves GAIL nothing to compare.")
        return Mixed.of(self)

    def discriminator(self, spec: Spec) -> critics.Ensemble:
        joint = networks.MLP(self.hidden_sizes, self.activation, dtype=self.dtype)
        return critics.Ensemble(spec.action, 1, self.make_torso(spec, self.critic_network), joint)

    def logits(self, params: Any, spec: Spec, obs: Any, action: jax.Array) -> jax.Array:
        """High for a demonstration. A discrete action comes one-hot."""
        if isinstance(spec.action, Discrete):
            return (self.discriminator(spec).apply(params, obs)[0] * action).sum(axis=1)
        return self.discriminator(spec).apply(params, obs, action)[0]

    def init(self, key: jax.Array, spec: Spec) -> SACState:
        keys = jax.random.split(key)
        action = jnp.zeros((1, *spec.action.shape), spec.action.dtype)
        state = super().init(keys[0], spec)
        own = networks.init(self.discriminator(spec), keys[1], spec, action)
        opt_state = state.opt_state | {"discriminator": self.make_optimizer().init(own)}
        return state.replace(params=state.params | {"discriminator": own}, opt_state=opt_state)

    def observe_data(self, state: SACState, data: Dataset) -> SACState:
        return state.replace(obs_normalizer=state.obs_normalizer.update(data.obs))

    def update(self, state: SACState, batch: Transitions, key: jax.Array, clock: Clock) -> Any:
        spec = state.spec
        keys = jax.random.split(key, 3)
        pairs = self.inputs(state, batch.obs), networks.encode(spec.action, batch.action)
        # The reward is -log(1 - D), made afresh at each replay.
        reward = jax.nn.softplus(self.logits(state.params["discriminator"], spec, *pairs))
        optimizer = self.make_optimizer(self.learning_rate_at(state, clock))
        state, own = minimize(
            optimizer,
            self.discriminator_loss,
            state,
            pairs,
            keys[0],
            part="discriminator",
            key=keys[1],
        )
        state, metrics = super().update(state, batch.replace(reward=reward), keys[2], clock)
        return state, metrics | own

    def discriminator_loss(self, params: Any, state: SACState, pairs: Any, key: jax.Array) -> Any:
        def between(x: jax.Array) -> jax.Array:
            if not jnp.issubdtype(x.dtype, jnp.floating):  # ids and masks
                return x[:count]
            share = shares.reshape(-1, *[1] * (x.ndim - 1))
            return share * x[:count] + (1 - share) * x[-count:]

        def total(pairs: Any) -> jax.Array:  # in eval mode, so that rows are independent
            return self.logits(dict(params), state.spec, *pairs).sum()

        logits = self.logits(params, state.spec, *pairs)
        shown = round(self.offline_share * len(logits))  # Demonstrations come last.
        own = logits[:-shown]
        expert = logits[-shown:]
        count = min(shown, len(logits) - shown)
        loss = jax.nn.softplus(own).mean() + jax.nn.softplus(-expert).mean()
        shares = jax.random.uniform(key, (count,), jnp.float32)
        slopes = jax.tree.leaves(jax.grad(total, allow_int=True)(jax.tree.map(between, pairs)))
        slopes = [networks.flat(x) for x in slopes if jnp.issubdtype(x.dtype, jnp.floating)]
        slope = optax.safe_norm(jnp.concatenate(slopes, axis=1), 1e-6, axis=1)
        return loss + self.gradient_penalty * jnp.square(jax.nn.relu(slope - 1)).mean(), {
            "discriminator_loss": loss,
            "discriminator_accuracy": ((own < 0).mean() + (expert > 0).mean()) / 2,
        }
