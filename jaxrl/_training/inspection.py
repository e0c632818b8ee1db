"""The options that look into a run, and change nothing that it learns or stores."""

from pathlib import Path
from typing import Any, NamedTuple

from jaxrl._parallel.multihost import Hosts
from jaxrl._training.experiment import Experiment
from jaxrl._utils.errors import ConfigError, flag
from jaxrl._utils.files import as_path, check_can_hold


class Inspection(NamedTuple):
    debug: bool = False
    profile: Path | None = None

    @classmethod
    def of(cls, debug: Any, profile: Any) -> "Inspection":
        if profile is not None:
            profile = as_path("profile", profile).absolute()
            check_can_hold("profile", profile)
        return cls(flag("debug", debug), profile)

    def check(self, experiment: Experiment, hosts: Hosts) -> None:
        on_host = any(group[0].problem.acts_on_host for group in experiment.groups)
        if self.debug and (hosts.several or (on_host and experiment.replicas > 1)):
            raise ConfigError(
                "debug=True cannot replay several hosts, or replicas whose envs step in Python. "
                "Train on one device, or resume there."
            )
