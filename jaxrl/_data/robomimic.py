"""Reads robomimic's HDF5 files, which have a group for each demonstration."""

import re
from typing import Any

import jax

from jaxrl._data import keyed, names
from jaxrl._data.origin import Origin
from jaxrl._data.rows import Rows

_KEYS = {"obs": "obs", "action": "actions", "reward": "rewards", "terminated": "dones"}
_DONES = (
    "In robomimic, 'dones' marks success, a demonstration's last step, or both. Each is taken for "
    "a termination, which stops bootstrapping but ends no episode early. If that is wrong, pass "
    "endings='truncated' (--endings)."
)


def demos(file: Any) -> list[str]:
    group = file.get("data")
    found = [key for key in getattr(group, "keys", list)() if re.fullmatch(r"demo_\d+", key)]
    return sorted(found, key=lambda key: int(key.removeprefix("demo_")))


def read(file: Any, given: names.Columns, origin: Origin) -> Rows:
    labels = demos(file)
    keys = _keys(file["data"][labels[0]], given, origin)
    origin = origin.replace(format="robomimic, HDF5", keys=keys)

    def nodes(label: str) -> dict[str, list[Any]]:
        demo = file["data"][label]
        if lacking := [key for each in keys.values() for key in each if key not in demo]:
            raise origin.error(f"{label} has no {lacking[0]!r}, as {labels[0]} has.")
        return {role: [keyed.tree_of(demo[key]) for key in each] for role, each in keys.items()}

    def episode(label: str) -> dict[str, Any]:
        arrays = jax.tree.map(lambda x: x[()], nodes(label))
        named = keys | {"next_obs": keys["obs"]}
        return {role: keyed.side_by_side(named[role], parts) for role, parts in arrays.items()}

    origin.require_memory(sum(x.nbytes for label in labels for x in jax.tree.leaves(nodes(label))))
    if keys.get("terminated") == ["dones"]:
        origin = origin.noting(_DONES)
    return keyed.join_episodes(list(map(episode, labels)), labels, origin)


def _keys(demo: Any, given: names.Columns, origin: Origin) -> names.Columns:
    """By role. Entries of a group are named as in "obs/object"."""
    if "obs" not in demo and "obs" not in given:
        raise origin.error(
            f"its demonstrations have no 'obs', but {list(demo)}. Extract them with robomimic's "
            "dataset_states_to_obs.py, or take the simulator's with columns={'obs': 'states'}."
        )
    if marks := [role for role in ("episode", "step", "first", "last") if given.get(role)]:
        raise origin.error(f"its groups are its episodes, so columns= cannot name {marks[0]!r}.")
    header: list[str] = []
    demo.visit(header.append)
    usual = {role: [_KEYS[role]] if _KEYS.get(role, "?") in demo else [] for role in names.ROLES}
    if "dones" in given.get("done", []) + given.get("truncated", []):
        usual["terminated"] = []
    keys = names.assign(header, usual | given, origin)
    later = [f"next_{key}" for key in keys["obs"]]
    if "next_obs" not in given and set(later) <= set(header):
        keys["next_obs"] = later
    return keys
