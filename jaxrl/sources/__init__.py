"""Where an agent's batches come from."""

from jaxrl.sources._collector import Collector, Rollout
from jaxrl.sources._rollouts import Rollouts

__all__ = ["Collector", "Rollout", "Rollouts"]
