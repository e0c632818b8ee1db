"""Kickstarting (Schmitt et al., 2018, arXiv:1803.03835), and policy distillation."""

import dataclasses
import os
from typing import TYPE_CHECKING, Any

import jax
import optax

import jaxrl
from jaxrl._core import Box, Spec, field
from jaxrl._core.checks import check_same_spec
from jaxrl._core.spec import to_agent_action
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError
from jaxrl.extensions._base import Extension
from jaxrl.parts import networks
from jaxrl.parts.schedules import Scheduled
from jaxrl.parts.updates import Metrics, Obs

if TYPE_CHECKING:
    import distrax


class Teacher(Extension):
    """Adds to the actor's loss its cross-entropy with a trained policy, where the agent has been.

    For box actions, it is half the squared distance between their greedy actions. `policy` may be
    the path of its file, from which a stored run then reads it again. Anneal `weight` to zero, and
    the agent can outgrow its teacher.

    >>> teacher = extensions.Teacher(run.policy, weight=schedules.Linear(start=1.0, fraction=0.5))
    >>> student = jaxrl.train(agents.PPO(extensions=(teacher,)), env, steps=10_000)
    """

    policy: Any = dataclasses.field(kw_only=False)  # a `Policy`
    weight: float | Scheduled = field(default=1.0, min=0, help="Weight of the cross-entropy.")
    _file: str | None = field(default=None, static=True)

    def __post_init__(self) -> None:
        if isinstance(self.policy, str | os.PathLike):
            object.__setattr__(self, "_file", os.path.abspath(self.policy))
            object.__setattr__(self, "policy", jaxrl.load_policy(self.policy))
        if not isinstance(self.policy, Policy):
            raise ConfigError(
                f"A teacher is a Policy, such as run.policy, or the path of its file, but got "
                f"{type(self.policy).__name__}."
            )
        super().__post_init__()

    def init(self, key: jax.Array, spec: Spec, num_envs: int) -> jax.Array:
        """Its state is the key with which the teacher draws its actions."""
        check_same_spec(self.policy.spec, spec, "The teacher", "the env")
        if jax.tree.leaves(self.policy.init_memory()):
            raise ConfigError("A teacher sees single observations, so it cannot be recurrent.")
        return key

    def loss(self, state: jax.Array, policy: "distrax.Distribution", obs: Obs) -> jax.Array:
        space = self.policy.action_space
        if isinstance(space, Box):  # Samples pile up at the bounds, and would pull a tanh there.
            error = policy.mode() - to_agent_action(space, self.policy(obs))
            return networks.flat(optax.l2_loss(error)).sum(axis=1).mean() * self.weight  # type: ignore[operator]
        action = to_agent_action(space, self.policy(obs, jax.random.clone(state)))
        return -policy.log_prob(action).mean() * self.weight

    def update(
        self, state: jax.Array, batch: Any, spec: Spec, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        return key, {}
