"""Writes a table as Markdown, LaTeX, HTML or plain text. Every name stays text."""

import html
import re
from collections.abc import Callable
from typing import NamedTuple

from jaxrl._describe import labels

# Not every renderer of Markdown takes a backslash before these.
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "~": "&#126;", "^": "&#94;"}
_LATEX = {sign: f"\\{sign}" for sign in "_%&#${}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "`": r"\textasciigrave{}",
    # At the start of a row, the `\\` before would take these for its options.
    "[": "{[}",
    "*": "{*}",
}


class Cell(NamedTuple):
    numbers: str = ""
    text: str = ""


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Cell]]
    notes: list[str]  # The first says what the numbers are.


def markdown(table: Table) -> str:
    header, *rows = _padded(_texts(table, _as_markdown))
    rule = [":" + "-" * (len(header[0]) - 1), *("-" * (len(x) - 1) + ":" for x in header[1:])]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)]
    return "\n\n".join(["\n".join(lines), *map(_as_markdown, table.notes)])


def latex(table: Table) -> str:
    def math(numbers: str) -> str:
        return "$" + re.sub(r"e\+?(-?)0*(\d+)", r"{\\times}10^{\1\2}", numbers) + "$"

    cells = _texts(table, _as_latex, lambda x: math(x.replace(" [", r"\ [")))
    header, *rows = (" & ".join(each) + r" \\" for each in _padded(cells))
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    lines = [begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n\n".join(["\n".join(lines), *map(_as_latex, table.notes)])


def plain(table: Table) -> str:
    lines = ["  " + "  ".join(cells).rstrip() for cells in _padded(_texts(table, _one_line))]
    return "\n".join([*lines, *map(_one_line, table.notes)])


def notebook(title: str, table: Table) -> str:
    header, *rows = _texts(table, str)
    notes = "".join(f"<p>{html.escape(note)}</p>" for note in table.notes)
    return f"<div>{labels.table(title, rows, header)}{notes}</div>"


FORMATS = {"markdown": markdown, "latex": latex}


def _texts(
    table: Table, escape: Callable[[str], str], numbers: Callable[[str], str] = str
) -> list[list[str]]:
    def text(cell: Cell) -> str:
        if not cell.numbers:
            return escape(cell.text)
        return numbers(cell.numbers) + (f" ({escape(cell.text)})" if cell.text else "")

    return [list(map(escape, table.header)), *(list(map(text, row)) for row in table.rows)]


def _padded(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(4, *map(len, column)) for column in zip(*rows, strict=True)]
    return [[x.ljust(width) for x, width in zip(row, widths, strict=True)] for row in rows]


def _one_line(text: str) -> str:
    return "".join(sign if sign.isprintable() else " " for sign in text)


def _as_markdown(text: str) -> str:
    # Within a word, as in learning_rate, an underscore is no emphasis.
    text = re.sub(r"[\\`*\[\]|#{}]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _one_line(text))
    return text.translate(str.maketrans(_ENTITIES))


def _as_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _one_line(text).translate(str.maketrans(_LATEX)))
