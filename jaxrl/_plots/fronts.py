"""Pareto fronts."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl._plots import canvas
from jaxrl._utils.errors import ConfigError


def draw(fronts: Mapping[str, Any], labels: Any, path: Any, ax: Any) -> Any:
    points = {name: np.asarray(getattr(x, "returns", x), float) for name, x in fronts.items()}
    shapes = {x.shape[1:] for x in points.values()}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1 or shape[0] < 2:
        raise ConfigError("A front is from jaxrl.pareto_front, or is shaped (point, objective).")
    labels = labels or [f"objective {i}" for i in range(shape[0])]
    if len(labels) != shape[0]:
        raise ConfigError(f"There are {shape[0]} objectives, but {len(labels)} labels.")
    pairs = list(itertools.combinations(range(shape[0]), 2))
    axes = canvas.panels(len(pairs), path, ax)
    for panel, (x, y) in zip(axes, pairs, strict=True):
        for (name, front), marker in zip(points.items(), itertools.cycle("ox+s^")):
            panel.plot(front[:, x], front[:, y], marker, label=canvas.words(str(name)))
        panel.set(xlabel=canvas.title(labels[x]), ylabel=canvas.title(labels[y]))
        panel.grid(alpha=0.3)
    if any(points):
        axes[0].legend(fontsize="small")
    return canvas.finish(axes, path)
