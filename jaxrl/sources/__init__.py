"""Where an agent's batches come from."""

from jaxrl.sources._buffers.buffer import ReplayBuffer
from jaxrl.sources._collecting.collector import Collector
from jaxrl.sources._goals import Goals
from jaxrl.sources._groups import Episodes, Groups
from jaxrl.sources._mixed import Demonstrated, Mixed
from jaxrl.sources._offline import Offline
from jaxrl.sources._on_policy import Rollouts
from jaxrl.sources._planning import Instances, Planning
from jaxrl.sources._preferences import Preferences
from jaxrl.sources._replay import Replay
from jaxrl.sources._rollout import Rollout
from jaxrl.sources._sequences import Sequences
from jaxrl.sources._transitions import Transitions

__all__ = [
    "Collector",
    "Demonstrated",
    "Episodes",
    "Goals",
    "Groups",
    "Instances",
    "Mixed",
    "Offline",
    "Planning",
    "Preferences",
    "Replay",
    "ReplayBuffer",
    "Rollout",
    "Rollouts",
    "Sequences",
    "Transitions",
]
