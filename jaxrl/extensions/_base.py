"""The extension protocol."""

from typing import TYPE_CHECKING, Any, ClassVar

import jax

from jaxrl._core import Source, Spec, Struct
from jaxrl.parts.updates import Metrics, Obs
from jaxrl.sources import Rollout

if TYPE_CHECKING:
    import distrax

HOOKS = "observe", "rewards", "advantages", "loss", "update"  # in the order in which they run


class Extension(Struct):
    """A method that changes an agent: hyperparameters as fields, and pure hooks, all optional.

    `state` is the extension's own, which the agent's state carries. Each hook runs for all the
    extensions from left to right. In a hook, a field that holds a schedule has its present value.

    >>> class StepPenalty(extensions.Extension):
    ...     size: float = 0.01
    ...     def rewards(self, state, batch, spec):
    ...         return batch.reward - self.size
    >>> run = jaxrl.train(agents.PPO(extensions=(StepPenalty(),)), env, steps=10_000)
    """

    #: The fields of its state that `init=` takes from an earlier run. Dots reach inside.
    weights: ClassVar[tuple[str, ...]] = ("params",)
    #: Whether it replaces the rewards, so that the run's data needs none.
    learns_reward: ClassVar[bool] = False
    #: In a hook, the agent that it extends, whose `learning_rate` is the present one.
    agent: ClassVar[Any] = None

    @property
    def hooks(self) -> set[str]:
        """Those that the agent must run. By default, all that the class defines."""
        return {name for name in HOOKS if getattr(type(self), name) is not getattr(Extension, name)}

    def check(self) -> None:
        """Raise a `ConfigError` if it cannot serve `self.agent`, which is being made."""

    def source(self, source: Source) -> Source:
        """The agent's source, or one whose batches hold more."""
        return source

    def init(self, key: jax.Array, spec: Spec, num_envs: int) -> Any:
        """Its state, a pytree of arrays. A rollout has `num_envs` columns."""
        return ()

    def observe(self, state: Any, rollout: Rollout) -> Any:
        """Its state after new env steps, shaped (time, env). It sees each step once."""
        return state

    def rewards(self, state: Any, batch: Any, spec: Spec) -> jax.Array:
        """New rewards for the agent's batch, before the agent scales them or sums n of them."""
        return batch.reward

    def advantages(self, state: Any, rollout: Rollout, advantage: jax.Array) -> jax.Array:
        """New advantages for PPO and its kin, shaped (time, env), before they are standardised."""
        return advantage

    def loss(self, state: Any, policy: "distrax.Distribution", obs: Obs) -> jax.Array | float:
        """A scalar to add to the actor's loss. `policy` is that of the raw observations `obs`.

        Its actions are in agent units. For Q-learning it is the softmax of the values, and for a
        deterministic actor a Gaussian of unit variance around its action. It has `mode`,
        `sample`, `log_prob` and `entropy`.
        """
        return 0.0

    def update(self, state: Any, batch: Any, spec: Spec, key: jax.Array) -> tuple[Any, Metrics]:
        """Learn from the batch as it came, after the agent has. Returns the state and metrics."""
        return state, {}
