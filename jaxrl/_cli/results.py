"""`jaxrl plot`."""

import argparse
from pathlib import Path

from jaxrl import plots
from jaxrl._cli import flags
from jaxrl._utils.errors import ConfigError


def add_plot_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="Runs, sweeps or searches.")
    add("--kind", choices=plots.__all__, default="curves", help="(default: curves)")
    add("--metric", metavar="NAME", help="What to draw, if not the return.")
    add("--smooth", type=int, metavar="N", help="Average curves over so many points.")
    add("--statistic", choices=("mean", "iqm"), help="Of a curve's seeds. (default: mean)")
    add("--axes", nargs=2, metavar=("X", "Y"), help="Of a heatmap. (default: the first two)")
    add("--target", type=float, metavar="X", help="Adds the optimality gap to aggregates.")
    add("--out", type=Path, default=Path("plot.png"), metavar="FILE", help="(default: plot.png)")


def plot(options: argparse.Namespace) -> None:
    """Draw stored results in one figure."""
    flags.check_figure("--out", options.out)
    more = {"metric": options.metric, "path": options.out}
    for flag, kind in {
        "axes": "heatmap",
        "target": "aggregates",
        "smooth": "curves",
        "statistic": "curves",
    }.items():
        if (value := getattr(options, flag)) is not None:
            if options.kind != kind:
                raise ConfigError(f"--{flag} needs --kind {kind}.")
            more |= dict(zip("xy", value, strict=True)) if flag == "axes" else {flag: value}
    getattr(plots, options.kind)(*options.folders, **more)
    print(f"Figure: {options.out}")


#: By name, what each runs and what adds its flags.
COMMANDS = {"plot": (plot, add_plot_flags)}
