"""MaxInfoRL (Sukhija et al., 2025, arXiv:2412.12098), on top of SAC."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxrl import Box, Clock, Spec, field
from jaxrl.agents.sac import SAC, SACState
from jaxrl.parts import critics, networks, targets
from jaxrl.parts.normalizers import Moments
from jaxrl.parts.updates import Metrics, Obs, Params, apply_gradients, minimize
from jaxrl.sources import Transitions

__all__ = ["MaxInfo"]

_NOISE = 1e-3  # the standard deviation that a standardised outcome is taken to have


class MaxInfoState(SACState):
    """Its `params` also have "model", and "info_coef": the log of a factor on that field."""

    target_actor: Params
    outcomes: Moments  # of the change in the observation, and the reward
    gains: Moments


class MaxInfo(SAC):
    """SAC that also maximises information gain: how much an ensemble of dynamics models disagrees.

    >>> run = jaxrl.train(agents.MaxInfo(), envs.make("MountainCarContinuous-v0"), steps=2_000)
    """

    info_coef: float = field(default=1.0, min=0, help="Initial weight of the information gain.")
    num_models: int = field(default=5, static=True, min=2, help="Size of the dynamics ensemble.")
    normalize_obs: bool = True

    action_spaces: ClassVar[Any] = (Box,)
    weights: ClassVar[Any] = (*SAC.weights, "target_actor", "outcomes", "gains")
    unclipped = ("temperature", "info_coef")

    def model(self, spec: Spec) -> critics.Ensemble:
        """From `(obs, action)` to the standardised outcome, shaped (model, batch, feature)."""
        torso = networks.MLP(self.hidden_sizes, "silu", dtype=self.dtype)
        return critics.Ensemble(spec.action, self.num_models, torso, atoms=_outcome_size(spec))

    def init(self, key: jax.Array, spec: Spec) -> MaxInfoState:
        sac_key, model_key = jax.random.split(key)
        state = super().init(sac_key, spec)
        params = {
            "model": critics.init(self.model(spec), model_key, spec),
            "info_coef": jnp.float32(0),
        }
        opt_state = state.opt_state | self.init_optimizers(params)
        return MaxInfoState(
            **vars(state.replace(params=state.params | params, opt_state=opt_state)),
            target_actor=state.params["actor"],
            outcomes=Moments.init((_outcome_size(spec),)),
            gains=Moments.init(),
        )

    def gain(self, state: MaxInfoState, actor: Params, obs: Obs, key: jax.Array) -> jax.Array:
        """Of an action that `actor` draws: mean(log(1 + the models' variance / the noise's))."""
        action = self.actor(state.spec).apply(actor, obs).sample(seed=key)
        outcomes = self.model(state.spec).apply(state.params["model"], obs, action)
        return jnp.log1p(outcomes.var(axis=0) / _NOISE**2).mean(axis=1)

    def beta(self, state: MaxInfoState) -> jax.Array:
        return self.info_coef * jnp.exp(state.params["info_coef"])

    def value_with_bonus(
        self, state: Any, actor: Params, critic: Params, obs: Obs, keys: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        action_key = jax.random.clone(keys)[0]  # The gain is of the very action that Q is of.
        value, entropy = super().value_with_bonus(state, actor, critic, obs, keys)
        gain = state.gains.normalize(self.gain(state, actor, obs, action_key))
        return value + self.beta(state) * gain, entropy

    def learn(
        self, state: Any, batch: Transitions, key: jax.Array, clock: Clock
    ) -> tuple[SACState, Metrics]:
        def model_loss(params: Params, state: MaxInfoState) -> tuple[jax.Array, Metrics]:
            predicted = self.model(state.spec).apply(params, obs, batch.action)
            loss = jnp.square(predicted - state.outcomes.normalize(outcome, _NOISE)[None]).mean()
            return loss, {"model_loss": loss}

        key, *keys = jax.random.split(key, 3)
        rate = self.learning_rate_at(state, clock)
        obs = self.inputs(state, batch.obs)
        change = _vector(self.inputs(state, batch.next_obs)) - _vector(obs)
        outcome = jnp.concatenate([change, batch.reward[:, None]], axis=1)
        gain = self.gain(state, state.params["actor"], obs, keys[0])
        target_gain = self.gain(state, state.target_actor, obs, keys[1])
        state = state.replace(
            gains=state.gains.update(gain), outcomes=state.outcomes.update(outcome)
        )
        state, metrics = super().learn(state, batch, key, clock)
        state, model_metrics = minimize(
            self.optimizer_of("model", rate), model_loss, state, part="model"
        )
        # As for the temperature: the weight falls while the policy gains more than its target.
        excess = (gain - target_gain).mean() / state.gains.std
        state = apply_gradients(self.optimizer_of("info_coef", rate), state, excess, "info_coef")
        metrics |= {"info_gain": gain.mean(), "info_coef": self.beta(state)}
        return state, metrics | model_metrics

    def move_targets(self, state: Any, clock: Clock) -> SACState:
        actor = targets.follow(state.target_actor, state.params["actor"], self.tau, clock)
        return super().move_targets(state.replace(target_actor=actor), clock)


def _outcome_size(spec: Spec) -> int:
    return _vector(networks.encode(spec.observation, spec.zeros())).shape[1] + 1


def _vector(obs: Obs) -> jax.Array:
    return jnp.concatenate(
        [networks.flat(x) for x in jax.tree.leaves(obs)], axis=1, dtype="float32"
    )
