"""Figures to draw on, and where they go."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxrl._utils.errors import ConfigError
from jaxrl._utils.files import as_path


def panels(count: int, path: Any, ax: Any, size: tuple[float, float] = (3.8, 3.2)) -> list[Any]:
    """`count` axes: those given, or new ones in rows of three."""
    if path is not None:
        _check(as_path("path", path))
    if ax is not None:
        if np.size(ax) != count:
            raise ConfigError(f"This figure has {count} panels, but ax has {np.size(ax)}.")
        return list(np.ravel(ax))
    columns = 2 if count == 4 else min(count, 3)
    rows = -(-count // columns)
    width, height = (6.4, size[1] * 1.25) if count == 1 else (size[0] * columns, size[1] * rows)
    figure: Any
    if path is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=(width, height), layout="constrained")
    else:  # apart from pyplot, so that saving needs no display and leaves no figure open
        from matplotlib.figure import Figure

        figure = Figure(figsize=(width, height), layout="constrained")
    return [figure.add_subplot(rows, columns, i + 1) for i in range(count)]


def finish(axes: list[Any], path: Any) -> Any:
    """Save the figure if there is a path. Returns the axes, or an array if there are several."""
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    if path is not None:
        axes[0].figure.savefig(as_path("path", path), dpi=150)
    return axes[0] if len(axes) == 1 else np.array(axes)


def _check(path: Path) -> None:
    from matplotlib.backend_bases import FigureCanvasBase

    known = path.suffix[1:].lower() in FigureCanvasBase.get_supported_filetypes()
    if not known or not path.parent.is_dir():
        raise ConfigError(f"{path} must end in .png, .pdf or the like, in a folder that exists.")


def words(text: str) -> str:
    """A user's text, which matplotlib must not take for a formula, or leave out of a legend."""
    return ("\N{ZERO WIDTH SPACE}" if text.startswith("_") else "") + text.replace("$", r"\$")


def title(quantity: str) -> str:
    return words(quantity.replace("_", " ").capitalize())
