"""Learning curves."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl import stats
from jaxrl._plots import canvas
from jaxrl._plots.traces import FEWEST_SEEDS, Trace, Traces, band_name, mean_and_band
from jaxrl._utils.errors import ConfigError, unknown, whole

_WIDEST = 20  # characters of a legend that fits within one of several panels
_MOST_COLOURS = 10
_HIGHLIGHTED = 3  # where there are more curves than colours


def listed(metric: Any) -> list[Any]:
    """The option `metric` of a figure that has a panel for each."""
    metrics = list(metric) if isinstance(metric, list | tuple) else [metric]
    if not metrics or not all(each is None or isinstance(each, str) for each in metrics):
        raise ConfigError(f"metric={metric!r} must be a name, or a list of one name or more.")
    return metrics


def draw_all(each: list[Traces], path: Any, ax: Any, smooth: int, statistic: Any = "mean") -> Any:
    """A panel for each quantity in each env."""
    if not each:
        raise ConfigError("There are no metrics to draw yet.")
    statistic = getattr(statistic, "__name__", statistic)
    smooth = whole("smooth", smooth)
    if statistic not in (known := ("mean", "iqm")):
        raise unknown("statistic", statistic, known)
    drawn = list(map(_without_blanks, each))
    axes = canvas.panels(sum(len(traces.by_env()) for traces in drawn), path, ax)
    panels = iter(axes)
    for full, traces in zip(each, drawn, strict=True):
        names = dict(zip(map(id, full.items), full.names(), strict=True))
        _draw(traces, names, panels, ax is not None, smooth, statistic)
    _add_legends(axes)
    return canvas.finish(axes, path)


def _without_blanks(traces: Traces) -> Traces:
    return traces._replace(items=[x for x in traces.items if not x.is_blank] or traces.items)


def _draw(
    traces: Traces,
    names: dict[int, str],
    panels: Iterator[Any],
    is_given: bool,
    smooth: int,
    statistic: str,
) -> None:
    """`names` are by the id of each trace, also of those that only other panels have."""
    from matplotlib import ticker

    summary = mean_and_band if statistic == "mean" else _iqm_and_band
    colours = list(dict.fromkeys(names.values()))
    smoothed = [t._replace(values=_smoothed(t.values, smooth)) for t in traces.items]
    names = {id(new): names[id(old)] for old, new in zip(traces.items, smoothed, strict=True)}
    traces = traces._replace(items=smoothed)
    envs = traces.by_env()
    crowded = len(colours) > _MOST_COLOURS
    for env, items in envs.items():
        panel = next(panels)
        shown = traces.ranked(items)[:_HIGHLIGHTED] if crowded else items
        for trace in shown:
            # One colour for a config in every panel. On the user's own axes, their next colour.
            name = names[id(trace)]
            colour = None if crowded or is_given else f"C{colours.index(name)}"
            _curve(panel, trace, canvas.words(name), colour, summary)
        rest = [trace for trace in items if not any(trace is each for each in shown)]
        for i, trace in enumerate(rest):
            mean = np.ma.masked_invalid(trace.values).mean(axis=0)
            mean = mean if statistic == "mean" else [_iqm(column) for column in trace.values.T]
            label = f"{len(rest)} others" if i == 0 else None
            panel.plot(trace.steps, mean, color="0.8", linewidth=0.7, zorder=0, label=label)
        sources = {trace.source for trace in items}
        title = (
            f"{min(sources)} on {env}" if len(sources) == len(envs) == 1 and all(sources) else env
        )
        panel.set(title=canvas.words(title), xlabel="Steps")
        band = band_name(t.values for t in shown)
        if statistic == "iqm":
            band = band.replace("mean", "IQM").replace("Student's", "bootstrap")
        band = band.replace(" or ", "\nor ")
        window = f", smoothed over {smooth} points" * (smooth > 1)
        panel.set_ylabel(canvas.title(traces.quantity) + window + band, fontsize="small")
        panel.set_xlim(left=0)
        panel.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        panel.grid(alpha=0.3)


def _add_legends(axes: list[Any]) -> None:
    """On the panel with the most curves, and on any other that this legend does not explain."""

    def entries(panel: Any) -> set[tuple[str, str]]:
        handles = panel.get_legend_handles_labels()[0]
        return {
            (line.get_label(), str(line.get_color())) for line in panel.lines if line in handles
        }

    fullest = max(axes, key=lambda panel: len(entries(panel)))
    for panel in axes:
        if entries(panel) - (set() if panel is fullest else entries(fullest)):
            # A long legend would hide curves.
            below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.2), "frameon": False}
            below["ncols"] = 2 if len(axes) == 1 else 1
            is_wide = len(axes) > 1 and max(len(name) for name, _ in entries(panel)) > _WIDEST
            panel.legend(fontsize="small", **(below if is_wide or len(entries(panel)) > 4 else {}))


def _curve(panel: Any, trace: Trace, name: str, colour: str | None, summary: Any) -> None:
    mean, low, high = np.reshape([summary(column) for column in trace.values.T], (-1, 3)).T
    if trace.lost:
        note = f"{trace.lost} without a result" if trace.complete else "unfinished"
        name = f"{name} ({note})".strip()
    marker = "." if len(mean) <= 20 else None
    (line,) = panel.plot(trace.steps, mean, marker=marker, label=name, color=colour)
    if len(trace.values) > 1:
        panel.fill_between(trace.steps, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def _smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """Each seed's centred moving average, over fewer points near the ends. A gap stays one."""
    import pandas

    if window == 1:
        return values
    means = pandas.DataFrame(values.T).rolling(window, min_periods=1, center=True).mean()
    return np.where(np.isnan(values), np.nan, means.to_numpy().T)


def _iqm(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(stats.iqm(finite)) if len(finite) else np.nan


def _iqm_and_band(values: np.ndarray) -> Any:
    finite = values[np.isfinite(values)]
    if len(finite) < FEWEST_SEEDS:
        return _iqm(values), *mean_and_band(values)[1:]
    with warnings.catch_warnings(action="ignore"):  # of few seeds, whose count the axis gives
        return stats.interval(finite, resamples=2000)
