"""Kickstarting (Schmitt et al., 2018, arXiv:1803.03835), and policy distillation."""

import dataclasses
from typing import Any

import distrax
import jax

from jaxrl._core import Spec, field
from jaxrl._core.checks import check_same_spec
from jaxrl._core.spec import to_agent_action
from jaxrl._policy.policy import Policy
from jaxrl._utils.errors import ConfigError
from jaxrl.extensions._base import Extension
from jaxrl.parts.schedules import Scheduled
from jaxrl.parts.updates import Metrics, Obs


class Teacher(Extension):
    """Adds to the actor's loss its cross-entropy with a trained policy, where the agent has been.

    Anneal `weight` to zero, and the agent can outgrow its teacher.

    >>> teacher = extensions.Teacher(run.policy, weight=schedules.Linear(start=1.0, fraction=0.5))
    >>> student = jaxrl.train(agents.PPO(extensions=(teacher,)), env, steps=10_000)
    """

    policy: Policy = dataclasses.field(kw_only=False)
    weight: float | Scheduled = field(default=1.0, min=0, help="Weight of the cross-entropy.")

    def __post_init__(self) -> None:
        if not isinstance(self.policy, Policy):
            raise ConfigError(
                f"A teacher is a Policy, such as run.policy or jaxrl.load_policy(FILE), but got "
                f"{type(self.policy).__name__}."
            )
        super().__post_init__()

    def init(self, key: jax.Array, spec: Spec, num_envs: int) -> jax.Array:
        """Its state is the key with which the teacher draws its actions."""
        check_same_spec(self.policy.spec, spec, "The teacher", "the env")
        if jax.tree.leaves(self.policy.init_memory()):
            raise ConfigError("A teacher sees single observations, so it cannot be recurrent.")
        return key

    def loss(self, state: jax.Array, policy: distrax.Distribution, obs: Obs) -> jax.Array:
        action = self.policy(obs, jax.random.clone(state))
        likelihood = policy.log_prob(to_agent_action(self.policy.action_space, action))
        return -likelihood.mean() * self.weight

    def update(
        self, state: jax.Array, batch: Any, spec: Spec, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        return key, {}
