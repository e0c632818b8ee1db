"""The source that draws goals from a data set's own steps."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl._core import Env, field
from jaxrl._data import needs
from jaxrl._data.arrays import copy_rows
from jaxrl._data.dataset import Dataset
from jaxrl._utils.errors import ConfigError
from jaxrl.parts import batches
from jaxrl.sources._buffers.goal_rewards import ACHIEVED, DESIRED
from jaxrl.sources._offline import Offline, Split, batch_of
from jaxrl.sources._rollout import where_rows
from jaxrl.sources._transitions import Transitions


class Goals(Offline):
    """`Offline`, with goals in hindsight. The data's own goals and rewards are not used.

    A sample's "desired_goal" is what a uniformly later step of its episode achieved. Its `extras`
    hold the "subgoal": the observation `subgoal_steps` on, or at that step if it comes sooner.

    Its `reward` and `discount` are for another goal, the "value_goal" in its `extras`. That is its
    own "achieved_goal" for the fraction `current_share`, with a reward and a discount of 0. All
    others have a reward of -1: a random step's for `random_share`, and else a geometrically later.

    >>> class GCBC(agents.BC):
    ...     def source(self):
    ...         return sources.Goals.of(self)
    """

    subgoal_steps: int = field(default=25, static=True, min=1)
    current_share: float = field(default=0.2, min=0, max=1)
    random_share: float = field(default=0.3, min=0, max=1)

    sequence_length: ClassVar[None] = None  # type: ignore[misc]
    with_extras: ClassVar[tuple[str, ...]] = ()  # type: ignore[misc]

    def check(self, env: Env | None, data: Any) -> None:
        super().check(env, data)
        obs = data.obs if isinstance(data.obs, dict) else {}
        goals = [jax.tree.map(jnp.shape, obs.get(name)) for name in (ACHIEVED, DESIRED)]
        if goals[0] is None or goals[0] != goals[1]:
            raise ConfigError(
                f"This agent needs observations with the entries {ACHIEVED!r} and {DESIRED!r}, of "
                "one shape. If a goal is a whole state, give the state as both."
            )
        if isinstance(data.reward, np.ndarray):
            needs.require_episodes(data, "This agent needs whole episodes, for their goals")

    def _whole(self, data: Dataset) -> Split:
        xp: Any = np if isinstance(data._last, np.ndarray) else jnp
        ends = xp.where(data._last | data.terminated, xp.arange(len(data)), len(data) - 1)
        if xp is jnp:
            return Split(data=data, ends=jax.lax.cummin(ends, reverse=True))
        return Split(data=data, ends=copy_rows(np.minimum.accumulate(ends[::-1])[::-1], np.int32))

    def _batch(self, data: Split, span: Any, env: Env, key: jax.Array) -> Transitions:
        def later(steps: jax.Array) -> Any:
            return batches.take(data.data.next_obs, rows + jnp.minimum(steps, left) - 1)

        keys = jax.random.split(key, 3)
        rows = self._rows(data, span, keys[0])
        left = batches.take(data.ends, rows) + 1 - rows  # steps of its episode, with this one
        kind, uniform, geometric = jax.random.uniform(keys[1], (3, len(rows)), jnp.float32)
        batch = batch_of(data.data, rows, env, self)

        ahead = jnp.log1p(-geometric) / jnp.log(jnp.clip(self.gamma, 1e-9, 1 - 1e-7))
        value_goal = later(1 + ahead.clip(max=2**30).astype(jnp.int32))[ACHIEVED]
        anywhere = batches.take(data.data.obs[ACHIEVED], self._rows(data, span, keys[2]))
        value_goal = where_rows(1 - kind <= self.random_share, anywhere, value_goal)
        is_there = kind < self.current_share
        value_goal = where_rows(is_there, batch.obs[ACHIEVED], value_goal)

        steps = 1 + (uniform * left).astype(jnp.int32)
        goal = {DESIRED: later(steps)[ACHIEVED]}
        subgoal = later(jnp.minimum(steps, self.subgoal_steps)) | goal
        return batch.replace(
            obs=batch.obs | goal,
            next_obs=batch.next_obs | goal,
            reward=is_there - jnp.float32(1),
            discount=jnp.where(is_there, 0, jnp.float32(self.gamma)),
            extras={"value_goal": value_goal, "subgoal": subgoal},
        )
