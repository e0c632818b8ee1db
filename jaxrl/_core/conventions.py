"""The conventions of a run, which a stored one keeps so that its curve stays one experiment."""

import dataclasses
from typing import Any

from jaxrl._core import masks
from jaxrl._core.spaces import Space
from jaxrl._core.spec import Spec

VERSION = 3  # of stored runs and policies


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The defaults are a new run's. Only `_loading/legacy` makes others."""

    adam_epsilon: float = 1e-8
    evaluation_limit: int | None = None  # at which the episodes of an env with no limit are cut
    #: Whether Gymnasium's masks are obeyed and Atari's scores unclipped, and whether what cannot
    #: be trained or scored rightly is refused.
    is_checked: bool = True
    # What a file says of them.
    reading: int = 2
    begun_in: int = VERSION

    @staticmethod
    def of(spec: Any) -> "Conventions":
        """Those under which weights for this `Spec`, if it is one, can go on."""
        return getattr(spec, "_conventions", DEFAULT)

    def env(self, env: Any) -> Any:
        """An env as the run sees it."""
        return env

    def spec(self, env: Any) -> Spec:
        spec = Spec.of(env)
        masks.check(env)
        return spec

    def action_space(self, space: Space, spec: Spec) -> Space:
        """An env's, as the actions of `spec` map to it."""
        return space

    def acting(self, env: Any, spec: Spec) -> Any:
        """An env with that action space, while a source is traced."""
        return env


DEFAULT = Conventions()
