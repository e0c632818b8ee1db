"""Reads the weights for `init=` from a path, by their names, and so needs no object passed back."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxrl._core import Struct
from jaxrl._describe.description import changes
from jaxrl._describe.labels import RETURN
from jaxrl._loading import legacy, lent, objects, runs
from jaxrl._loading.legacy.arrays import migrated
from jaxrl._loading.stops import has_stopped
from jaxrl._loop.warm_start import MEANINGS, Earlier, warn_if_spoilt
from jaxrl._plots.traces import last
from jaxrl._policy import policy_file
from jaxrl._storage import numbering
from jaxrl._storage.checkpoints import Checkpoint
from jaxrl._storage.folder import Folder
from jaxrl._training import ragged
from jaxrl._training.grid import ENV
from jaxrl._training.history import History
from jaxrl._tuning import rounds
from jaxrl._tuning.rounds import Round
from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import PathLike, as_path
from jaxrl._utils.leaves import Arrays


class _Member(NamedTuple):
    checkpoint: Checkpoint
    history: History
    place: int  # in its batch


def _read_weights(path: PathLike, agent: Any, env: Any) -> Any:
    """Those of a policy's file, of a run, or of the best run of a sweep or a search."""
    file = as_path("init", path)
    if not file.exists():
        raise ConfigError(
            f"init={str(file)!r} does not exist. Give an earlier Run, its folder, or a policy."
        )
    own = {"agent": agent, "env": env}
    with (
        objects.naming_damage(file),
        lent.lending({n: x for n, x in own.items() if isinstance(x, Struct)}),
    ):
        return _of_policy(file) if file.is_file() else _of_folder(Folder(file))


def _of_policy(file: Path) -> Earlier:
    header, arrays = policy_file.read(file)
    # An npz file does not know bfloat16.
    arrays = {n: x.view(jnp.bfloat16) if x.dtype.kind == "V" else x for n, x in arrays.items()}
    return _earlier(header, {}, arrays)._replace(is_policy=True)


def _of_folder(folder: Folder) -> Any:
    record = folder.read()
    scores = None
    if record["kind"] == "search":
        if not record["finished"]:
            raise ConfigError(f"{folder.name} is a search whose winner has not been tested yet.")
        known = [Round(**each) for each in record["rounds"]]
        scores = known[-1].objective
        folder = folder.below(rounds.name(known, len(known) - 1))
        record = folder.read()
    configs = [each["dict"] for each in (record["configs"] or {"list": [{"dict": {}}]})["list"]]
    if not (members := _members(folder, record, len(configs))):
        raise ConfigError(f"{folder.name} has no checkpoint yet, so no weights to start from.")
    if all(member.history.curves(member.place).failure for member in members.values()):
        raise ConfigError(
            f"Every member of {folder.name} has failed, so it has no weights to give."
        )
    row = column = 0
    if scores is not None:
        column = ragged.median(scores[0])
    elif record["kind"] != "run":
        if not _returns_compare(record, configs):
            return _best_in_one_env(folder)
        row, column = _best(record, members)
        ragged.warn_of_shard(record.get("shard"))
    member = members[row, column]
    is_trained = np.any(member.checkpoint.arrays["state/clock/iteration"])
    warn_if_spoilt(record["starts"][-1].get("failure"), bool(is_trained))
    return _earlier(record, configs[row], _arrays(member))


def _best_in_one_env(folder: Folder) -> Any:
    try:
        return runs.load(folder.path).best()
    except objects.NotPassedBack as error:
        raise ConfigError(
            f"The returns of {folder.name} do not compare, and to find its best run takes classes "
            "other than those of this call. Start from a run that you pick from jaxrl.load, or "
            "from the policy that `jaxrl export` writes."
        ) from error


def _returns_compare(record: dict[str, Any], configs: list[dict[str, Any]]) -> bool:
    envs = [{n: x for n, x in each.items() if n == "env" or n.startswith(ENV)} for each in configs]
    is_mixed = any(any(changes({"dict": envs[0]}, {"dict": each}, ())) for each in envs)
    return bool(record["eval_env"] or ((record["env"] or "env" in envs[0]) and not is_mixed))


def _members(folder: Folder, record: dict[str, Any], configs: int) -> dict[Any, _Member]:
    """Those that have begun, by the indices of their config and their seed."""
    places = numbering.in_order(configs, len(record["seeds"]), record.get("grown_from", ()))
    found = {}
    for first in [None] if record["kind"] == "run" else folder.first_members():
        if (checkpoint := folder.series(first).latest()) is not None:
            history = History.from_stored(_under("history/", checkpoint.arrays), checkpoint.notes)
            for i, number in enumerate(checkpoint.notes["numbers"]):
                found[places[number]] = _Member(checkpoint, history, i)
    return found


def _best(record: dict[str, Any], members: dict[Any, _Member]) -> tuple[int, int]:
    """The config and the seed that `Sweep.best` would pick, as indices."""
    shape = len(record["ends"]), len(record["seeds"])
    failed, ended = np.zeros((2, *shape), bool)
    curves = dict.fromkeys(np.ndindex(shape), History(1, []).curves(0))
    for (row, column), member in members.items():
        own = curves[row, column] = member.history.curves(member.place)
        failed[row, column] = own.failure is not None
        is_early = has_stopped(record, row, own.steps, own.returns, own.log_steps)
        ended[row, column] = is_early or record["ends"][row] in own.steps
    returns = [(each.steps, {RETURN: each.returns}) for each in curves.values()]
    table = ragged.table(returns, shape[1], ended.ravel().tolist())[1]
    return ragged.best(last(table[RETURN]), failed, ended)


def _arrays(member: _Member) -> Arrays:
    if member.place in member.history.stops:
        return member.history.state_at_stop(member.place)
    stored = member.checkpoint.arrays
    is_batch = len(stored["state/key"].shape) > 1
    state = _under("state/agent/", stored)
    return {name: np.asarray(x[member.place] if is_batch else x) for name, x in state.items()}


def _under(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def _earlier(record: dict[str, Any], config: dict[str, Any], arrays: Arrays) -> Earlier:
    described = config.get("agent", record["agent"])
    values = described["traced"] | described["static"] | config
    listed = values.get("extensions", [])
    kinds = [each["type"] for each in (listed["list"] if isinstance(listed, dict) else listed)]
    # An agent that is a preset of an extension, as RND is, has that one in front.
    count = len({name.split("/")[1] for name in arrays if name.startswith("extensions/")})
    implied: list[str | None] = [None] * (count - len(kinds))
    with contextlib.suppress(objects.Foreign, ConfigError):
        switches = {n: x for n, x in described["static"].items() if isinstance(x, bool)}
        agent = objects.build(described | {"traced": {}, "static": switches})
        implied = [type(each).__name__ for each in agent.all_extensions]
        arrays = migrated(agent, arrays)
    meanings = {name: values.get(name) for name in MEANINGS}
    return Earlier(arrays, meanings, (*implied, *kinds), type(legacy.conventions(record))())
