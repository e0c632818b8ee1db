"""SAC Flow (Zhang et al., 2025, arXiv:2509.25756): CrossQ whose policy is a gated flow."""

from typing import Any, ClassVar

from jaxrl import Spec, field
from jaxrl.agents.off_policy.crossq import CrossQ
from jaxrl.parts import flows

__all__ = ["SACFlow"]


class SACFlow(CrossQ):
    """Its actor carries Gaussian noise to an action in a few noisy steps, and learns through them.

    The entropy is that of the whole path. The greedy action is the end of the path with no noise.

    >>> run = jaxrl.train(agents.SACFlow(), envs.make("Pendulum-v1"), steps=2_000)
    """

    flow_steps: int = field(default=4, static=True, min=1, help="Euler steps of the flow.")
    gated: bool = field(default=True, static=True, help="A GRU's update is the velocity (Flow-G).")
    target_entropy_scale: float = 0.0
    noise: ClassVar[str] = "white"  # type: ignore[misc]

    def actor(self, spec: Spec) -> Any:
        width = self.hidden_sizes[-1] if self.hidden_sizes else 64
        return flows.FlowActor(
            spec.action, self.make_torso(spec), width, self.flow_steps, self.gated
        )
