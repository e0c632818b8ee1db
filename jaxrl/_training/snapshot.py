"""How far a batch of members has come: their state and their history."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._loop import loop
from jaxrl._loop.loop import TrainState
from jaxrl._parallel.population import join, member_state, split
from jaxrl._policy import spot_checks
from jaxrl._training.experiment import Member
from jaxrl._training.history import History
from jaxrl._utils import leaves
from jaxrl._utils.errors import ConfigError, warn
from jaxrl._utils.lazy import LazyArray, Stacked, on_host


@dataclasses.dataclass(frozen=True)
class Snapshot:
    members: list[Member]
    history: History
    state: TrainState  # with a leading axis, but for one run on one device. It may be lazy.
    #: If the agent has the user's code, a member's index and `spot_checks.recorded` of its policy.
    actions: tuple[int, Any] | None = None

    @classmethod
    def from_arrays(
        cls, members: list[Member], history: History, arrays: leaves.Arrays, source: str
    ) -> "Snapshot":
        """Needs no compiling, and no data. `source` is for errors."""
        names = [name.removeprefix("totals/") for name in leaves.under(arrays, ["totals"])]
        like = jax.eval_shape(functools.partial(loop.abstract_state, names), members[0].problem)
        return cls(members, history.under(members[0].schedule), _filled(like, arrays, source))

    @classmethod
    def gathered(
        cls, members: list[Member], places: Sequence[tuple["Snapshot", int]]
    ) -> "Snapshot":
        """For `members`, each of which goes on from a member of an earlier batch."""
        batched, clock = split(places[0][0].state)
        like = join(
            jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), batched), clock
        )
        batches = {id(snapshot): snapshot for snapshot, _ in places}
        states = {key: leaves.plain(each.state, on_host) for key, each in batches.items()}
        names = states[id(places[0][0])]
        # A batch in which every member failed has stopped its clock early.
        clock = {n: max(x[n] for x in states.values()) for n in leaves.under(names, ["clock"])}
        arrays: dict[str, Any] = {
            name: Stacked([(states[id(snapshot)][name], index) for snapshot, index in places])
            for name in names.keys() - clock.keys()
        }
        history = History.gathered([(snapshot.history, index) for snapshot, index in places])
        return cls(members, history, _filled(like, arrays | clock, "the round before"))

    @property
    def finished(self) -> bool:
        schedule = self.members[0].schedule
        end = max(self.history.returns) if self.history.has_reached(schedule) else schedule.steps
        return end in self.history.returns and end in self.history.logs

    def check_actions(self, source: str) -> None:
        if self.actions is not None:
            index, stored = self.actions
            state = member_state(self.state.replace(source=()), index)
            advice = "Pass the agent as it was then. To go on with the edit, use jaxrl.resume."
            spot_checks.check(
                loop.policy(self.members[index].problem, state), stored, source, advice
            )

    def state_of(self, index: int) -> TrainState:
        state = self.state
        if (step := self.history.stops.get(index)) is not None and step != state.steps:
            member = member_state(state.replace(source=None), index)
            agent = leaves.fill(member.agent, self.history.state_at_stop(index), "its stop")
            clock = member.clock._replace(iteration=jnp.int32(step // member.steps_per_iteration))
            return jax.device_put(member.replace(agent=agent, clock=clock))
        if state.key.ndim == 0:
            return jax.device_put(
                jax.tree.map(lambda x: np.asarray(x) if isinstance(x, LazyArray) else x, state)
            )
        if self.members[0].problem.replicas > 1:
            return member_state(state.replace(source=()), 0).replace(source=state.source)
        try:
            return member_state(state, index)
        except ConfigError as error:  # Its checkpoint has gone, but its weights may be here.
            found = member_state(state.replace(source=None), index)
            warn(f"The run has no .state.source. {error}")
            return found


def _filled(one: TrainState, arrays: leaves.Arrays, source: str) -> Any:
    """A state of as many members as `arrays` hold, each shaped like `one`."""
    axis = arrays["key"].shape[:-1]
    batched, clock = split(one)
    batched = jax.tree.map(lambda x: jax.ShapeDtypeStruct(axis + x.shape, x.dtype), batched)
    return leaves.fill(join(batched, clock), arrays, source)
