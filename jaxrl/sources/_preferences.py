"""The source that draws comparisons between segments of a data set."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxrl._core import Env, field
from jaxrl._data.preferences import Compared
from jaxrl._utils.errors import ConfigError
from jaxrl.parts import batches
from jaxrl.sources._offline import Offline, batch_of


class Preferences(Offline):
    """`Offline`, whose `extras` hold `num_pairs` comparisons from `data.with_preferences`.

    "segments" are `Transitions` shaped (2, pair, time, ...), and "label" says for each pair how
    likely the first is the better. With no env, the last of the comparisons are `held_out` too.

    >>> source = sources.Preferences(batch_size=256, num_pairs=16)
    """

    num_pairs: int = field(static=True, min=1)

    def share(self, replicas: int) -> dict[str, Any]:
        return self._divided(replicas, "batch_size", "num_pairs")

    def check(self, env: Env | None, data: Any) -> None:
        if not isinstance(data, Compared):
            raise ConfigError(
                "This agent learns from preferences: pass data=jaxrl.data.with_preferences(...), "
                "or --data and --preferences."
            )
        if self.sequence_length is not None or self.with_extras:
            raise ConfigError("Preferences takes neither sequence_length nor with_extras.")
        if env is None and self.held_out and len(data.label) < 2:
            raise ConfigError("One comparison leaves none to hold out. Pass held_out=0.")

    def _batch(self, data: Any, span: Any, env: Env, key: jax.Array) -> Any:
        rows_key, pairs_key = jax.random.split(key)
        count = len(data.data.label)
        length = data.data.length
        trained = count - (0 if data.order is None else max(1, int(self.held_out * count)))
        low, high = jnp.where(span[0] > 0, jnp.array([trained, count]), jnp.array([0, trained]))
        pairs = jax.random.randint(pairs_key, (self.num_pairs,), low, high, jnp.int32)
        starts, label = batches.take((data.data.starts, data.data.label), pairs)
        rows = starts.T[:, :, None] + jnp.arange(length, dtype=jnp.int32)[None, None]
        steps = batch_of(data.data, rows.ravel(), env, self)
        segments = jax.tree.map(lambda x: x.reshape(*rows.shape, *x.shape[1:]), steps)
        batch = super()._batch(data, span, env, rows_key)
        return batch.replace(extras={"segments": segments, "label": label})
