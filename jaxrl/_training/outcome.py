"""How far the members of one program came, from memory or from a checkpoint."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxrl._core import leaves
from jaxrl._storage.checkpoints import Checkpoint
from jaxrl._training import loop
from jaxrl._training.history import History
from jaxrl._training.job import Member
from jaxrl._training.loop import TrainState
from jaxrl._training.population import join, member_state, split

_HISTORY, _STATE, _TOTALS = "history/", "state/", "totals/"


@dataclasses.dataclass(frozen=True)
class Saved:
    """A checkpoint, taken apart."""

    arrays: leaves.Arrays  # of the state
    history: History
    numbers: Sequence[int] = ()  # of its members

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Saved":
        history = History.from_stored(_within(_HISTORY, checkpoint.arrays), checkpoint.notes)
        return cls(_within(_STATE, checkpoint.arrays), history, checkpoint.notes["numbers"])

    @classmethod
    def gathered(cls, places: Sequence[tuple["Outcome", int]]) -> "Saved":
        """Members of earlier batches, as a new one."""
        states = [leaves.plain(outcome.state_of(index)) for outcome, index in places]
        arrays = {name: np.stack([state[name] for state in states]) for name in states[0]}
        # A batch in which every member failed has stopped its clock early.
        clock = {name: x.max() for name, x in leaves.under(arrays, ["clock"]).items()}
        return cls(arrays | clock, History.gathered([(each.history, i) for each, i in places]))

    def checkpoint(self) -> Checkpoint:
        curves, notes = self.history.stored()
        notes["numbers"] = list(self.numbers)
        parts = {_STATE: self.arrays, _HISTORY: curves}
        return Checkpoint({p + n: x for p, part in parts.items() for n, x in part.items()}, notes)

    @property
    def iteration(self) -> int:
        return int(self.arrays["clock/iteration"])


@dataclasses.dataclass(frozen=True)
class Outcome:
    members: list[Member]
    history: History
    state: TrainState  # with a leading axis, but for one run on one device

    @classmethod
    def of(cls, saved: Saved, members: list[Member], source: str) -> "Outcome":
        """Needs no compiling, and no data."""
        names = list(_within(_TOTALS, saved.arrays))
        own, clock = split(jax.eval_shape(functools.partial(loop.blank, names), members[0].task))
        axis = saved.arrays["key"].shape[:-1]
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(axis + x.shape, x.dtype), own)
        return cls(members, saved.history, leaves.fill(join(own, clock), saved.arrays, source))

    @property
    def finished(self) -> bool:
        end = self.members[0].plan.steps
        return end in self.history.returns and end in self.history.logs

    def state_of(self, index: int) -> TrainState:
        if self.state.key.ndim == 0:
            return jax.device_put(self.state)
        if self.members[0].task.replicas == 1:
            return member_state(self.state, index)
        return member_state(self.state.replace(source=()), 0).replace(source=self.state.source)


def _within(prefix: str, arrays: leaves.Arrays) -> leaves.Arrays:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
