"""All that is known of earlier formats. See docs/stored-formats.md.

A stored run gets its arrays migrated to today's names, and the `Conventions` that it began with.
"""

from collections.abc import Mapping
from typing import Any

from jaxrl._core import HostEnv
from jaxrl._core.conventions import Conventions
from jaxrl._loading.legacy.spaces import FirstConventions


def completed(record: dict[str, Any]) -> dict[str, Any]:
    """A run's record or a policy's header, with the keys that later formats added."""
    added = {"reading": 1, "eval_at_start": False, "stop_at": None, "begun_in": record["version"]}
    added |= {"diagnostics": False, "grown_from": [], "shard": None, "held": []}
    return added | record


def conventions(record: dict[str, Any]) -> Conventions:
    record = completed(record)
    kind = FirstConventions if record["reading"] == 1 else Conventions
    if record["begun_in"] >= 3:
        return kind()
    return kind(1e-5, 10_000, is_checked=False, begun_in=record["begun_in"])


def as_begun(node: Any, record: dict[str, Any]) -> Any:
    """An env, envs by name, or configs. Before format 3, Gymnasium's masks were left out."""
    if conventions(record).is_checked:
        return node
    if isinstance(node, Mapping):
        return {name: as_begun(x, record) for name, x in node.items()}
    if isinstance(node, list):
        return [as_begun(x, record) for x in node]
    return node._without_masks() if isinstance(node, HostEnv) else node
