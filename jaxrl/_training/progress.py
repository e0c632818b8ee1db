"""The progress bar, for terminals and notebooks."""

import sys
import warnings

import numpy as np

_COMPILING = "{desc}: compiling..."
_TRAINING = "{desc}: training {percentage:3.0f}%|{bar}| [{remaining} left, {rate_fmt}{postfix}]"


class Progress:
    """Says "compiling" until `start_training`, so that the rate and the estimate leave that out.

    `enabled=None` shows the bar in a terminal or a notebook, but not in a log file.
    """

    def __init__(self, enabled: bool | None, label: str, steps: int) -> None:
        with warnings.catch_warnings(action="ignore"):  # that a notebook lacks ipywidgets
            from tqdm.auto import tqdm

        in_notebook = _in_notebook()
        watched = in_notebook or (sys.stderr is not None and sys.stderr.isatty())
        shown = watched if enabled is None else bool(enabled)
        self._bar = tqdm(
            desc=label,
            total=steps,
            unit=" steps",
            unit_scale=True,
            bar_format=_COMPILING,
            mininterval=5 if not watched else 1 if in_notebook else 0.1,
            file=sys.stdout if in_notebook else sys.stderr,  # a notebook paints stderr red
            disable=not shown,
        )

    def close(self) -> None:
        self._bar.close()

    def skip(self, steps: int) -> None:
        """These were taken earlier, and are left out of the rate."""
        if not self._bar.disable:
            self._bar.n += steps
            self._bar.last_print_n += steps
            self._bar.initial += steps

    def start_training(self) -> None:
        if not self._bar.disable:
            self._bar.bar_format = _TRAINING
            self._bar.unpause()
            self._bar.refresh()

    def advance(self, steps: int) -> None:
        self._bar.update(steps)

    def show_return(self, returns: np.ndarray) -> None:
        finite = returns[np.isfinite(returns)]
        text = f"return {finite.mean():.4g}" if len(finite) else ""
        self._bar.set_postfix_str(text, refresh=False)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
