"""How often the 95% interval of `stats.interval` holds the true value, on simulated scores."""

import warnings
from collections.abc import Callable

import numpy as np

from jaxrl import stats

REPEATS = 2000
Draw = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]
SHAPES: dict[str, Draw] = {
    "normal": lambda random, shape: random.normal(0, 1, shape),
    # Three runs in ten fail to learn.
    "two-peaked": lambda random, shape: (
        random.normal(0, 0.3, shape) - 3 * (random.random(shape) < 0.3)
    ),
}


def coverage(draw: Draw, statistic: Callable[..., float], seeds: int, tasks: int) -> float:
    random, levels = np.random.default_rng(0), np.linspace(0, 2, tasks)
    truth = statistic(draw(random, (1_000_000, tasks)) + levels)
    intervals = (
        stats.interval(draw(random, (seeds, tasks)) + levels, statistic, resamples=1000, seed=i)
        for i in range(REPEATS)
    )
    return float(np.mean([low <= truth <= high for _, low, high in intervals]))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    columns = [(name, statistic) for name in SHAPES for statistic in (stats.iqm, stats.mean)]
    print("| Seeds | Tasks |", *(f"{s.__name__}, {name} |" for name, s in columns))
    for seeds, tasks in (3, 1), (5, 1), (10, 1), (20, 1), (3, 10), (5, 2), (5, 10), (10, 10):
        cells = (f"{coverage(SHAPES[name], s, seeds, tasks):.0%} |" for name, s in columns)
        print(f"| {seeds} | {tasks} |", *cells, flush=True)
