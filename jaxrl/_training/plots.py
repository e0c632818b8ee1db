"""Learning curves."""

from typing import Any, NamedTuple

import numpy as np


class Curve(NamedTuple):
    label: str
    steps: np.ndarray
    returns: np.ndarray  # (seed, evaluation)


def learning_curves(curves: list[Curve], title: str, quantity: str, path: Any, ax: Any) -> Any:
    from matplotlib import figure, ticker

    if ax is None and path is not None:
        # Apart from pyplot, so that saving needs no display and leaves no figure open.
        ax = figure.Figure(figsize=(6.4, 4), layout="constrained").subplots()
    elif ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(6.4, 4), layout="constrained").subplots()
    for label, steps, returns in curves:
        (line,) = ax.plot(steps, returns.mean(axis=0), marker=".", label=label)
        if len(returns) > 1:
            band = returns.min(axis=0), returns.max(axis=0)
            ax.fill_between(steps, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    seeds = len(curves[0].returns)
    spread = f" (mean and range of {seeds} seeds)" if seeds > 1 else ""
    ax.set(title=title, xlabel="Steps", ylabel=quantity.replace("_", " ").capitalize() + spread)
    ax.set_xlim(left=0)
    ax.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    ax.grid(alpha=0.3)
    if curves[0].label and len(curves) <= 10:  # beyond that, colours repeat
        ax.legend(fontsize="small")
    if path is not None:
        ax.figure.savefig(path, dpi=150)
    return ax
