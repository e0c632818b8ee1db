"""The pieces that agents are made of. Each works alone, in any training loop."""

from jaxrl.parts import (
    actors,
    batches,
    critics,
    distributional,
    dynamics,
    flows,
    losses,
    networks,
    normalizers,
    optimizers,
    recurrent,
    replicas,
    schedules,
    targets,
    updates,
)

__all__ = [
    "actors",
    "batches",
    "critics",
    "distributional",
    "dynamics",
    "flows",
    "losses",
    "networks",
    "normalizers",
    "optimizers",
    "recurrent",
    "replicas",
    "schedules",
    "targets",
    "updates",
]
