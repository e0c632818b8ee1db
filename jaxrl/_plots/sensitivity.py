"""The final score against hyperparameters: one at a time, or two."""

from typing import Any

import numpy as np

from jaxrl._describe import labels
from jaxrl._plots import canvas
from jaxrl._plots.traces import Trace, Traces, band_name, last, mean_and_band
from jaxrl._utils.errors import ConfigError, unknown


def by_axis(traces: Traces, path: Any, ax: Any) -> Any:
    names = _varied(traces, 1)
    envs = traces.by_env()
    cells = [(env, name) for env in envs for name in names if _values(envs[env], name)]
    axes = canvas.panels(len(cells), path, ax)
    for panel, (env, name) in zip(axes, cells, strict=True):
        items = [trace for trace in envs[env] if name in trace.config]
        note = _against(panel, name, items, traces, alone=len(names) == 1)
        entries = panel.get_legend_handles_labels()[1]
        if panel is axes[0] and (len(entries) > 1 or any(trace.lost for trace in items)):
            panel.legend(fontsize="small")
        panel.set(xlabel=canvas.words(name), title=canvas.words(env))
        panel.set_ylabel(canvas.title(f"final {traces.quantity}") + note)
        panel.grid(alpha=0.3)
    return canvas.finish(axes, path)


def _against(panel: Any, name: str, items: list[Trace], traces: Traces, alone: bool) -> str:
    """Draws one panel, and says what it shows."""
    values = _values(items, name)
    place = _places(panel, values)
    sound = [trace for trace in items if not trace.lost]

    def dots(some: list[Trace], label: str, **style: Any) -> None:
        if some:
            means = [mean_and_band(last(trace.values))[0] for trace in some]
            panel.scatter([place[t.config[name]] for t in some], means, 16, label=label, **style)

    dots([t for t in items if not t.complete], "stopped early", color="0.6", facecolor="none")
    dots([t for t in items if t.complete and t.lost], "some seeds failed", color="C3", marker="x")
    if not sound or (len(values) == len(items) and not alone):  # as in a random search
        dots(sound, "whole budget", color="C0")
        return "\n(each config's mean)"
    present = _values(sound, name)
    best = [traces.ranked([t for t in sound if t.config[name] == x])[0] for x in present]
    dots(sound * (len(best) < len(sound)), "each config", color="0.7")
    mean, low, high = np.array([mean_and_band(trace.finals) for trace in best]).T
    panel.errorbar(
        [place[x] for x in present],
        mean,
        [mean - low, high - mean],
        fmt="o-" if _are_numbers(values) else "o",
        capsize=3,
        label="the best" if len(best) < len(sound) else "whole budget",
    )
    return band_name(trace.finals for trace in best)


def heatmap(traces: Traces, x: str | None, y: str | None, path: Any, ax: Any) -> Any:
    names = _varied(traces, 2)
    envs = traces.by_env()
    for name in x, y:
        if name is not None and name not in names:
            raise unknown("axis", name, names)
    x = x or next(name for name in names if name != y)
    y = y or next(name for name in names if name != x)
    envs = {env: items for env, items in envs.items() if _values(items, x) and _values(items, y)}
    if not envs:
        raise ConfigError(f"No env was swept over both {x} and {y}.")
    axes = canvas.panels(len(envs), path, ax, size=(4.8, 3.8))
    for panel, (env, items) in zip(axes, envs.items(), strict=True):
        columns = _values(items, x)
        rows = _values(items, y)
        table = np.full((len(rows), len(columns)), np.nan)
        for trace in reversed(traces.ranked([t for t in items if {x, y} <= t.config.keys()])):
            table[rows.index(trace.config[y]), columns.index(trace.config[x])] = trace.finals.mean()
        image = panel.imshow(table, origin="lower", aspect="auto")
        for i, j in np.argwhere(np.isfinite(table) & (max(table.shape) <= 10)):
            colour = "black" if image.norm(table[i, j]) > 0.6 else "white"
            panel.text(j, i, f"{table[i, j]:.3g}", ha="center", va="center", color=colour, size=8)
        panel.set_facecolor("0.85")  # shows where a seed has no result
        slant = {"rotation": 45, "ha": "right"} if len(columns) > 5 else {}
        panel.set_xticks(range(len(columns)), _ticks(columns), **slant)
        panel.set_yticks(range(len(rows)), _ticks(rows))
        panel.set(xlabel=canvas.words(x), ylabel=canvas.words(y), title=canvas.words(env))
        note = ", best over other axes" if len(names) > 2 else ""
        panel.figure.colorbar(image, label=canvas.title(f"mean final {traces.quantity}{note}"))
    return canvas.finish(axes, path)


def _varied(traces: Traces, fewest: int) -> list[str]:
    names = {name: None for trace in traces.items for name in trace.config if name != "env"}
    panels = traces.by_env().values()
    varied = [name for name in names if any(len(_values(items, name)) > 1 for items in panels)]
    if len(varied) < fewest:
        raise ConfigError(f"This figure needs a sweep that varies {fewest} or more, not {varied}.")
    return varied


def _values(items: list[Trace], name: str) -> list[Any]:
    values = list({trace.config[name]: None for trace in items if name in trace.config})
    return sorted(values) if _are_numbers(values) else values


def _are_numbers(values: list[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _places(panel: Any, values: list[Any]) -> dict[Any, float]:
    """Where each value goes on the x axis, which this sets up."""
    places = dict(zip(values, values if _are_numbers(values) else range(len(values)), strict=True))
    if _are_numbers(values) and len(values) > 2 and values[0] > 0:
        evenness = [np.std(np.diff(x)) / np.ptp(x) for x in (np.log(values), np.array(values))]
        panel.set_xscale(
            "log" if evenness[0] < evenness[1] and values[-1] >= 4 * values[0] else "linear"
        )
    if len(values) <= 5 or not _are_numbers(values):
        panel.set_xticks(list(places.values()), _ticks(values))
        panel.set_xticks([], minor=True)
        panel.margins(x=0.15)
    return places


def _ticks(values: list[Any]) -> list[str]:
    return [canvas.words(labels.value(x)) for x in values]
