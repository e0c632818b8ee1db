"""Methods that change any gradient agent, and combine: `PPO(extensions=(Novelty(), ...))`."""

from jaxrl.extensions._adversarial import Adversarial
from jaxrl.extensions._base import Extension
from jaxrl.extensions._cost_limit import CostLimit
from jaxrl.extensions._novelty import Novelty
from jaxrl.extensions._teacher import Teacher

__all__ = ["Adversarial", "CostLimit", "Extension", "Novelty", "Teacher"]
