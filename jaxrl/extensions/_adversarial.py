"""Generative Adversarial Imitation Learning (Ho and Ermon, 2016, arXiv:1606.03476).

The gradient penalty is that of Blondé et al. (2022, arXiv:2006.16785).
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxrl._core import Discrete, Source, Spec, field
from jaxrl._utils.errors import ConfigError
from jaxrl.extensions._base import Extension
from jaxrl.extensions._learner import Learner, flat_rows
from jaxrl.parts import critics, networks
from jaxrl.parts.updates import Metrics, Obs, Params
from jaxrl.sources import Mixed, Replay, Rollouts
from jaxrl.sources._mixed import WithDemonstrations


class Adversarial(Extension):
    """GAIL: the reward of a discriminator that tells demonstrations from the agent's own steps.

    The demonstrations are the run's `data`. Its rewards and the env's go unused, as do those of
    the extensions before this one. Half of a replayed batch is demonstrations.

    >>> agent = agents.SAC(extensions=(extensions.Adversarial(),))
    >>> run = jaxrl.train(agent, pendulum, data=data, steps=1_200)
    """

    gradient_penalty: float = field(
        default=10.0, min=0, help="Weight of the discriminator's gradient penalty."
    )

    weights = ("params.discriminator", "obs_normalizer")
    learns_reward = True

    def check(self) -> None:
        source = self.agent.source()
        name = type(self.agent).__name__
        if isinstance(source, Mixed):
            if not 0 < source.offline_share < 1:
                raise ConfigError(
                    f"offline_share={source.offline_share} leaves nothing to compare."
                )
            if source.hindsight or (source.sequence_length and not source._is_unsummed):
                raise ConfigError(
                    f"Adversarial rewards single steps as they were played, so {name} needs "
                    "no hindsight and no sequences."
                )
        elif not isinstance(source, WithDemonstrations):
            raise ConfigError(
                f"Adversarial needs demonstrations beside the agent's own steps, which the source "
                f"of {name} does not give. Choose an agent such as SAC, TD3, DQN or PPO."
            )

    def source(self, source: Source) -> Source:
        kind = {Replay: Mixed, Rollouts: WithDemonstrations}.get(type(source))
        return source if kind is None else kind(**vars(source))

    def discriminator(self, spec: Spec) -> critics.Ensemble:
        agent = self.agent
        joint = networks.MLP(agent.hidden_sizes, agent.activation, dtype=agent.dtype)
        torso = agent.make_torso(spec, getattr(agent, "critic_network", None))
        return critics.Ensemble(spec.action, 1, torso, joint)

    def init(self, key: jax.Array, spec: Spec, num_envs: int) -> Learner:
        action = networks.encode(spec.action, critics.dummy_action(spec))
        params = networks.init(self.discriminator(spec), key, spec, action)
        return Learner.create(self.agent, spec, {"discriminator": params})

    def logits(self, params: Params, spec: Spec, obs: Obs, action: jax.Array) -> jax.Array:
        """High for a demonstration. A discrete action comes one-hot."""
        if isinstance(spec.action, Discrete):
            return (self.discriminator(spec).apply(params, obs)[0] * action).sum(axis=1)
        return self.discriminator(spec).apply(params, obs, action)[0]

    def rewards(self, state: Learner, batch: Any, spec: Spec) -> jax.Array:
        logits = self.logits(state.params["discriminator"], spec, *self._pairs(state, batch))
        return jax.nn.softplus(logits).reshape(batch.reward.shape)  # -log(1 - D)

    def update(
        self, state: Learner, batch: Any, spec: Spec, key: jax.Array
    ) -> tuple[Learner, Metrics]:
        def loss(params: Params, state: Learner, rows: Any) -> tuple[jax.Array, Metrics]:
            noise_key = jax.random.fold_in(penalty_key, state.updates)
            return self.discriminator_loss(params["discriminator"], spec, rows, noise_key)

        key, penalty_key = jax.random.split(key)
        pairs = self._pairs(state, batch)
        if isinstance(source := self.agent.source(), Mixed):  # Demonstrations come last.
            played = jax.tree.map(lambda x: x[: source._replayed], pairs)
            shown = jax.tree.map(lambda x: x[source._replayed :], pairs)
        else:
            played = pairs
            shown = self._pairs(state, batch.info["demonstrations"])
        return state.fit(self.agent, loss, (played, shown), batch.obs, key)

    def discriminator_loss(
        self, params: Params, spec: Spec, pairs: tuple[Any, Any], key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """For the agent's pairs of `(obs, action)`, and the expert's."""

        def between(x: jax.Array, y: jax.Array) -> jax.Array:
            if not jnp.issubdtype(x.dtype, jnp.floating):  # ids and masks
                return x[:count]
            share = shares.reshape(-1, *[1] * (x.ndim - 1))
            return share * x[:count] + (1 - share) * y[:count]

        def total(pairs: Any) -> jax.Array:  # in eval mode, so that rows are independent
            return self.logits(dict(params), spec, *pairs).sum()

        played, shown = pairs
        both = jax.tree.map(lambda *halves: jnp.concatenate(halves), played, shown)
        fake, real = jnp.split(self.logits(params, spec, *both), [len(played[1])])
        loss = jax.nn.softplus(fake).mean() + jax.nn.softplus(-real).mean()
        count = min(len(fake), len(real))
        shares = jax.random.uniform(key, (count,), jnp.float32)
        slopes = jax.grad(total, allow_int=True)(jax.tree.map(between, played, shown))
        slopes = [x for x in jax.tree.leaves(slopes) if jnp.issubdtype(x.dtype, jnp.floating)]
        slope = optax.safe_norm(jnp.concatenate(list(map(networks.flat, slopes)), 1), 1e-6, axis=1)
        return loss + self.gradient_penalty * jnp.square(jax.nn.relu(slope - 1)).mean(), {
            "discriminator_loss": loss,
            "discriminator_accuracy": ((fake < 0).mean() + (real > 0).mean()) / 2,
        }

    def _pairs(self, state: Learner, batch: Any) -> tuple[Obs, jax.Array]:
        obs, action = flat_rows(batch, (batch.obs, batch.action))
        return state.inputs(obs), networks.encode(state.spec.action, action)
