"""Where an agent's batches come from."""

from jaxrl.sources._buffer import ReplayBuffer, Transitions
from jaxrl.sources._collector import Collector, Rollout
from jaxrl.sources._offline import Offline
from jaxrl.sources._replay import Replay
from jaxrl.sources._rollouts import Rollouts

__all__ = ["Collector", "Offline", "Replay", "ReplayBuffer", "Rollout", "Rollouts", "Transitions"]
