"""A folder's curves from its text files alone, so that a plot needs no objects passed back."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._describe import labels
from jaxrl._describe.labels import ESTIMATE, RETURN
from jaxrl._loading.objects import naming_damage
from jaxrl._plots.traces import Trace, Traces, choose
from jaxrl._storage.folder import Folder
from jaxrl._tuning import rounds
from jaxrl._tuning.rounds import Round
from jaxrl._utils.errors import ConfigError

_KEYS = ["config", "seed", "step"]


def traces(path: Path, metric: str | None, trials: bool) -> Traces:
    folder = Folder(path)
    record = folder.read()
    name = path.absolute().name
    with naming_damage(folder.record_file):
        if record["kind"] != "search":
            return _of_table(folder, record, name, metric)
        known = [Round(**each) for each in record["rounds"]]
        if trials:
            ended = [each for each in known if each.scores is not None and not each.is_test]
            quantity = choose(metric, [record["metric"] or RETURN], has_returns=False)
            return rounds.traces(ended, record["space"], name, _place(record), quantity)
        if not record["finished"]:
            raise ConfigError(f"{folder.name} is a search whose winner has not been tested yet.")
        last = folder.below(rounds.name(known, len(known) - 1))
        curve = None if record["metric"] == ESTIMATE else record["metric"]  # which has no curve
        return _of_table(last, last.read(), name, metric or curve)


def _of_table(folder: Folder, record: dict[str, Any], name: str, metric: str | None) -> Traces:
    import pandas

    try:
        table = folder.read_metrics().astype(float).set_index(_KEYS)
    except FileNotFoundError:
        table = pandas.DataFrame()
    except (OSError, KeyError, ValueError) as error:
        raise ConfigError(f"{folder.metrics_file} cannot be read ({error}).") from error
    if table.empty:
        raise ConfigError(f"{folder.name} has no metrics yet.")
    quantity = choose(metric, table.columns.drop(RETURN), bool(table[RETURN].notna().any()))
    configs = labels.plain(record["configs"]["list"], record) if record["configs"] else [{}]
    items = []
    for row, values in table[quantity].groupby("config"):
        by_step = values.droplevel("config").unstack("step").reindex(record["seeds"])
        # Other quantities have steps of their own. At a step that has none, all have failed.
        all_failed = table.loc[row].notna().any(axis=1).groupby("step").sum() == 0
        by_step = by_step.loc[:, by_step.notna().any() | all_failed]
        config = configs[int(row)]
        steps = by_step.columns.to_numpy(np.int64)
        env = config.get("env") or _place(record)
        complete = steps.max(initial=0) == record["ends"][int(row)]
        if record.get("stop_at") is not None:
            reached = table.loc[row, RETURN].groupby("seed").max() >= np.float32(record["stop_at"])
            by_step.update(by_step.loc[reached.index[reached]].ffill(axis=1))
            complete |= reached.all()
        curves = by_step.to_numpy(np.float32)
        seeds = tuple(record["seeds"])
        items.append(Trace(name, env, config, steps, curves, complete, seeds))
    return Traces(quantity, items)


def _place(record: dict[str, Any]) -> str:
    env = record["env"] or record["eval_env"]
    env = next(iter(env["dict"].values())) if env and "dict" in env else env
    return "data alone" if env is None else str(env.get("env") or env["type"])
