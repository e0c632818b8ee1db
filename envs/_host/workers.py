"""Gymnasium's costly simulators in other processes, so that training uses every core."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl._core import HostEnv
from jaxrl._core.host_env import Simulators
from jaxrl.envs._host.script import Script
from jaxrl.envs._host.vector import Joined, VectorSimulators

# These take longer to step than a message does, and another process can build them by name.
_COSTLY = "gymnasium.envs.mujoco", "gymnasium.envs.box2d", "ale_py"


def can_serve(sample: Any) -> bool:
    spec = sample.spec
    if spec is None or not str(spec.entry_point).startswith(_COSTLY) or spec.additional_wrappers:
        return False
    is_plain = all(isinstance(x, int | float | str | tuple | None) for x in spec.kwargs.values())
    return is_plain and not any(map(_is_patched, type(sample.unwrapped).__mro__))


def _is_patched(kind: type) -> bool:
    """Whether it has a method from another package, which a new process would not see."""
    package = kind.__module__.partition(".")[0]
    methods = (getattr(each, "fget", each) for each in vars(kind).values())
    homes = (each.__globals__.get("__name__", "") for each in methods if inspect.isfunction(each))
    return any(home.partition(".")[0] != package for home in homes)


def pool(
    env: HostEnv, sample: Any, seeds: list[int], processes: int, here: Callable[..., Simulators]
) -> Simulators:
    """An env like `sample` for each seed. This process, in place of waiting, steps a share."""
    own, *shares = (share.tolist() for share in np.array_split(seeds, processes))
    with contextlib.ExitStack() as stack:  # All start before any is waited for.
        workers = [stack.enter_context(contextlib.closing(Worker(sample, len(x)))) for x in shares]
        others = map(WorkerSimulators, workers, [env] * len(shares), shares)
        joined = Joined(itertools.chain([here(own)], others))
        stack.pop_all()
    return joined


class Worker(Script):
    """Stands for a `SyncVectorEnv` of `count` envs like `sample`."""

    autoreset_mode = "NextStep"

    def __init__(self, sample: Any, count: int) -> None:
        super().__init__("worker.py")
        self.unwrapped = self
        self.num_envs = count
        self.single_action_space = sample.action_space
        self.metadata: dict[str, Any] = {}
        self.send((sample.spec, count))
        self._is_stepping = False

    def reset(self, **arguments: Any) -> Any:
        self.send(("reset", arguments))
        return self.receive()

    def begin_step(self, actions: np.ndarray) -> None:
        self.send(("step", {"actions": actions}))
        self._is_stepping = True

    def step(self, actions: np.ndarray) -> Any:
        if not self._is_stepping:
            self.begin_step(actions)
        self._is_stepping = False
        return self.receive()


class WorkerSimulators(VectorSimulators):
    def begin_step(self, action: np.ndarray) -> None:
        self._vector.begin_step(self._fitted(action))

    def _reset_some(self, done: np.ndarray) -> Any:
        return self._reset_masked(done)
