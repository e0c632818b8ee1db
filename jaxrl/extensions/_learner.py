"""An extension's networks, which train as the agent's do."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxrl._core import Spec, Struct, field
from jaxrl.parts import batches, critics, networks
from jaxrl.parts.normalizers import ObsNormalizer
from jaxrl.parts.updates import Metrics, Obs, Params, minimize
from jaxrl.sources import Rollouts


class Learner(Struct):
    """The base of a state with networks."""

    params: Params  # by name
    opt_state: Any
    updates: jax.Array
    obs_normalizer: ObsNormalizer
    spec: Spec = field(static=True)

    @classmethod
    def create(cls, agent: Any, spec: Spec, params: Params, **fields: Any) -> Self:
        return cls(
            params=params,
            opt_state=agent.make_optimizer().init(params) if params else (),
            updates=jnp.int32(0),
            obs_normalizer=ObsNormalizer.init(spec.observation, agent.normalize_obs),
            spec=spec,
            **fields,
        )

    def inputs(self, obs: Obs) -> Obs:
        return networks.encode(self.spec.observation, self.obs_normalizer(obs))

    def fit(
        self, agent: Any, loss: Callable[..., Any], rows: Any, obs: Obs, key: jax.Array
    ) -> tuple[Self, Metrics]:
        """Minimise `loss(params, self, rows)`: in epochs if on-policy, else in one step.

        The statistics then take in `obs`.
        """

        def step(state: Self, minibatch: Any) -> tuple[Self, Metrics]:
            optimizer = agent.make_optimizer(agent.learning_rate)
            return minimize(optimizer, loss, state, minibatch, key=key)

        if isinstance(agent.source(), Rollouts):
            passes = getattr(agent, "num_minibatches", 1), getattr(agent, "epochs", 1)
            state, metrics = batches.epochs(key, step, self, rows, *passes)
        else:
            state, metrics = step(self, rows)
        return state.replace(obs_normalizer=state.obs_normalizer.update(obs)), metrics


def has_advantages(agent: Any) -> bool:
    return "advantages" in agent.extension_hooks


def critic_of(agent: Any, spec: Spec) -> critics.StateValue:
    """One more like the agent's own, but with no memory."""
    return critics.StateValue(agent.make_torso(spec, getattr(agent, "critic_network", None)))


def flat_rows(batch: Any, tree: Any) -> Any:
    """`tree`, which is part of the batch, with one axis of steps."""
    return batches.flatten(tree) if batch.reward.ndim == 2 else tree
