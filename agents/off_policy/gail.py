"""Generative Adversarial Imitation Learning (Ho and Ermon, 2016, arXiv:1606.03476), off-policy."""

from typing import ClassVar

from jaxrl import field
from jaxrl.agents.base import shared
from jaxrl.agents.sac import SAC
from jaxrl.extensions import Adversarial, Extension
from jaxrl.sources import Mixed

__all__ = ["GAIL"]


class GAIL(SAC):
    """SAC with the extension `Adversarial`. The rewards of the env and of the data go unused.

    >>> run = jaxrl.train(agents.GAIL(), pendulum, data=data, steps=1_200)
    """

    gradient_penalty: float = field(
        default=10.0, min=0, help="Weight of the discriminator's gradient penalty."
    )
    offline_share: float = shared("offline_share", 0.5)

    n_step: ClassVar[int] = 1  # type: ignore[misc]
    hindsight: ClassVar[bool] = False  # type: ignore[misc]

    @property
    def all_extensions(self) -> tuple[Extension, ...]:
        return Adversarial(gradient_penalty=self.gradient_penalty), *super().all_extensions

    def source(self) -> Mixed:
        return Mixed.of(self)
