"""The pieces that agents are made of. Each works alone, in any training loop."""

from jaxrl.parts import batches, losses, networks, normalizers, optimizers, schedules

__all__ = ["batches", "losses", "networks", "normalizers", "optimizers", "schedules"]
