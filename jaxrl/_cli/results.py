"""`jaxrl plot` and `jaxrl table`."""

import argparse
import glob
import os
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl import plots
from jaxrl._cli import flags
from jaxrl._results import markup, tables
from jaxrl._utils.errors import ConfigError

_FOLDERS = "Runs, sweeps or searches, folders that hold them, or globs."


def add_plot_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="*", metavar="DIR", help=_FOLDERS)
    add("--kind", choices=plots.__all__, default="curves", help="(default: curves)")
    add("--metric", nargs="+", metavar="NAME", help="What to draw, if not the return, in panels.")
    add("--smooth", type=int, metavar="N", help="Average curves over so many points.")
    add("--statistic", choices=("mean", "iqm"), help="Of a curve's seeds. (default: mean)")
    add("--axes", nargs=2, metavar=("X", "Y"), help="Of a heatmap. (default: the first two)")
    add("--target", type=float, metavar="X", help="Adds the optimality gap to aggregates.")
    add("--out", type=Path, default=Path("plot.png"), metavar="FILE", help="(default: plot.png)")


def plot(options: argparse.Namespace) -> None:
    """Draw stored results in one figure."""
    flags.check_figure("--out", options.out)
    folders, metrics = _folders_and_metrics(options)
    more = {"metric": metrics[0] if len(metrics) == 1 else metrics, "path": options.out}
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
    getattr(plots, options.kind)(*folders, **more)
    print(f"Figure: {options.out}")


def _folders_and_metrics(options: argparse.Namespace) -> tuple[list[str], list[Any]]:
    """In `--metric loss DIR`, the flag has taken the folders too."""
    words = options.metric or [None]
    if options.folders:
        return options.folders, words
    if len(words) == 1:
        options.parser.error("the following arguments are required: DIR")
    paths = (i for i in range(1, len(words)) if os.path.isdir(words[i]) or glob.glob(words[i]))
    first = next(paths, len(words) - 1)
    return words[first:], words[:first]


def add_table_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help=_FOLDERS)
    add("--format", choices=markup.FORMATS, default="markdown", help="(default: markdown)")
    add("--metric", metavar="NAME", help="What to show, if not the return.")
    add("--statistic", choices=tables.STATISTICS, default="mean", help="(default: mean)")
    add("--digits", type=int, metavar="N", help="After the point. (default: by column)")


def table(options: argparse.Namespace) -> None:
    """Merge stored results by config, and print their final scores with intervals."""
    more = {name: getattr(options, name) for name in ("format", "metric", "statistic", "digits")}
    print(jaxrl.results(options.folders).table(**more))


#: By name, what each runs and what adds its flags.
COMMANDS = {"plot": (plot, add_plot_flags), "table": (table, add_table_flags)}
