"""Rows that merge stored results into tables and figures."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

import jaxrl
from jaxrl import agents, envs, plots
from width_rows.common import Sides, row
from width_rows.plain import timed

_SEEDS = 10  # of each config


@functools.cache
def _example() -> tuple[dict[str, Any], Any]:
    """The record and the metrics of a run with 100 logs."""
    import pandas

    env = envs.make("CartPole-v1")
    jaxrl.train(agents.PPO(), env, steps=102_400, out="example", progress=False)
    return json.loads(Path("example/run.json").read_text()), pandas.read_csv("example/metrics.csv")


def _store(folder: str, record: dict[str, Any], members: list[tuple[int, int]]) -> None:
    metrics = _example()[1]
    table = metrics.loc[np.tile(metrics.index, len(members))]
    table[["config", "seed"]] = np.repeat(members, len(metrics), axis=0)
    table["return"] += table["seed"]
    Path(folder).mkdir(parents=True)
    Path(folder, "run.json").write_text(json.dumps(record, indent=1))
    table.to_csv(Path(folder, "metrics.csv"), index=False)


def _store_runs(count: int) -> None:
    record = _example()[0]
    for number in range(count):
        config, seed = divmod(number, _SEEDS)
        traced = record["agent"]["traced"] | {"learning_rate": (config + 1) / 1e5}
        own = {"agent": record["agent"] | {"traced": traced}, "seeds": [seed]}
        _store(f"runs/{number}", record | own, [(0, seed)])


def _read() -> Any:
    import pandas

    frames = []
    for folder in Path("runs").iterdir():
        rate = json.loads((folder / "run.json").read_text())["agent"]["traced"]["learning_rate"]
        frames.append(pandas.read_csv(folder / "metrics.csv").assign(rate=rate))
    return pandas.concat(frames)


def _table_sides() -> Sides:
    def plain() -> str:
        frame = _read()
        finals = frame[frame.step == frame.step.max()].groupby(["rate", "config"])["return"]
        return finals.agg(["mean", "sem"]).to_string()

    return timed(lambda: jaxrl.results("runs").table()), timed(plain)


_PANDAS = "`json.loads`, and pandas' `read_csv` and `groupby`"


@row("results-large", "The same, 1,000 folders", _PANDAS, 1000)
@row("results", "`results` and `table` of 100 run folders", _PANDAS, 100)
def _runs(count: int) -> Sides:
    _store_runs(count)
    return _table_sides()


@row("results-sweep-large", "The same, 10,000 members", _PANDAS, 10_000)
@row("results-sweep", "The same, one sweep of 1,000 members", _PANDAS, 1000)
def _sweep(members: int) -> Sides:
    record = _example()[0]
    configs = [{"dict": {"learning_rate": (i + 1) / 1e5}} for i in range(members // _SEEDS)]
    sizes = {name: record[name] * len(configs) for name in ("ends", "env_names") if name in record}
    own = {"kind": "sweep", "configs": {"list": configs}, "seeds": list(range(_SEEDS))}
    _store("runs/sweep", record | sizes | own, [divmod(i, _SEEDS) for i in range(members)])
    return _table_sides()


@row("panels-large", "The same, 100 folders", "pandas and matplotlib", 100)
@row("panels", "`plots.curves` of three metrics, 10 folders", "pandas and matplotlib", 10)
def _panels(count: int) -> Sides:
    from matplotlib.figure import Figure

    metrics = ["episode_return", "entropy", "value_loss"]

    def plain() -> None:
        figure = Figure(figsize=(11.4, 3.2), layout="constrained")
        frame = _read()
        for ax, name in zip(figure.subplots(1, 3), metrics, strict=True):
            for rate, runs in frame.groupby("rate"):
                mean, error = (runs.groupby("step")[name].agg(x) for x in ("mean", "sem"))
                ax.plot(mean, label=rate)
                ax.fill_between(mean.index, mean - 2 * error, mean + 2 * error, alpha=0.2)
            ax.legend()
        figure.savefig("plain.png", dpi=150)

    _store_runs(count)
    return timed(lambda: plots.curves("runs", metric=metrics, path="ours.png")), timed(plain)
