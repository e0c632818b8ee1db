"""Turns a table's cells into numbers, however a spreadsheet or a script wrote them."""

import contextlib
import itertools
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pandas

from jaxrl._data.origin import Origin

_WORDS = {
    word: value
    for value, words in enumerate(
        ["false f no n falsch faux falso", "true t yes y wahr vrai verdadero"]
    )
    for word in words.split()
}
_BLANK = ("", "nan", "na", "n/a", "none", "null")
_PACKED = "BCJNG"  # how an LZ4 frame starts in base64
_SPACES = "[ '\u2019\u00a0\u202f]"  # that group digits


def decimal_mark(cells: Iterable[tuple[int, str, str]], origin: Origin) -> str:
    """ "." or ",", going by `(row, column, text)` of some cells."""
    doubtful, points = None, False
    for row, column, text in cells:
        text = re.sub(_SPACES, "", text).lstrip("+-\u2212")
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            doubtful = doubtful or (row, column, text)
        elif re.fullmatch(r"[\d.]*,\d+([eE][+-]?\d+)?", text):
            return ","
        elif not re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text):
            points |= bool(re.fullmatch(r"[\d,]*\.\d*([eE][+-]?\d+)?", text))
    if doubtful and not points:
        row, column, text = doubtful
        raise origin.error(
            f"{column!r}, row {row}, holds {text}, whose comma could be a decimal mark or could "
            "group thousands. Pass decimal=',' or '.' (--decimal)."
        )
    return "."


def numbers(column: Any, name: str, decimal: str, origin: Origin) -> Any:
    """A pandas column as an array with NaN for empty cells, or as a dict of such arrays."""
    with contextlib.suppress(OverflowError):  # which is located below
        column = column.infer_objects() if column.dtype == object else column
    if pandas.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
    cells = column.to_numpy(object, na_value=None)
    example = next((cell for cell in cells if not _is_blank(cell)), None)
    if isinstance(example, dict):
        entries = frame_of([cell if isinstance(cell, dict) else {} for cell in cells])
        return {k: numbers(entries[k], f"{name}.{k}", decimal, origin) for k in entries}

    # Most columns of text have few values: flags, and actions.
    known: dict[str, Any] = {}
    result = None
    for row, cell in enumerate(cells):
        if _is_blank(cell):
            continue
        try:
            value = known.get(cell) if isinstance(cell, str) else _array(cell)
            if value is None:
                value = _parse(cell, decimal)
                if len(known) < 100:
                    known[cell] = value
        except OverflowError:
            raise origin.bad_row(repr(name), row, "holds a number too large for a float.") from None
        except (TypeError, ValueError):
            mixed = isinstance(cell, str) and re.fullmatch(r"\s*[-+]?\d*[.,][\d.,]+\s*", cell)
            hint = f" with {decimal!r} as the decimal mark (decimal=, --decimal)" if mixed else ""
            problem = f"holds {str(cell)[:60]!r}, which is not a number{hint}."
            if str(cell).startswith(_PACKED):
                problem = (
                    "is a pickle that RLlib compressed, which jaxrl never opens. Record with "
                    "output_compress_columns=[], or read it with RLlib and write it again so."
                )
            raise origin.bad_row(repr(name), row, problem) from None
        if result is None:
            result = np.full((len(cells), *value.shape), np.nan)
        if value.shape != result.shape[1:]:
            problem = f"has shape {value.shape}, but the rows before have {result.shape[1:]}."
            raise origin.bad_row(repr(name), row, problem)
        result[row] = value
    return np.full(len(cells), np.nan) if result is None else result


def codes(pieces: list[Any]) -> np.ndarray:
    """Small numbers for pieces of a column of ids, which floats could merge. Blank ones are NaN.

    Numbers keep their order, and text that of its first appearance.
    """
    where, distinct = pandas.factorize(pandas.api.types.union_categoricals(pieces))
    keys: list[Any] = [str(each).strip() for each in distinct]
    ordered = list(dict.fromkeys(keys))
    if all(re.fullmatch(r"[-+]?\d+(\.\d*)?([eE]\+\d{1,3})?", key) for key in keys):
        # 1 and 1.0 are one id, but 1.1 and 1.10 are two.
        keys = [(x := Decimal(key), "" if x == x.to_integral() else key) for key in keys]
        ordered = sorted(set(keys))
    rank = {key: i for i, key in enumerate(ordered)}
    return np.array([*(rank[key] for key in keys), np.nan])[where]  # `where` is -1 if blank


def frame_of(records: list[Any], index: Any = None) -> Any:
    """A frame that keeps each value as it is. Floats would round long ids."""
    return pandas.DataFrame(records, index=index, dtype=object)


def joined(pieces: list[Any], counts: list[int], name: str, origin: Origin) -> Any:
    """What `numbers` gave for each piece of a column, end to end. A piece may be all blank."""
    blank = [not isinstance(x, dict) and x.ndim == 1 and np.isnan(x).all() for x in pieces]
    filled = [i for i in range(len(pieces)) if not blank[i]] or [0]
    shapes = ["of a dict" if isinstance(x, dict) else x.shape[1:] for x in pieces]
    shape = shapes[filled[0]]
    if odd := [i for i in filled if shapes[i] != shape]:
        problem = f"has shape {shapes[odd[0]]}, but the rows before have {shape}."
        raise origin.bad_row(repr(name), sum(counts[: odd[0]]), problem)
    if isinstance(shape, str):
        entries = [x if isinstance(x, dict) else {} for x in pieces]
        return {
            key: joined(
                [x.get(key, np.full(n, np.nan)) for x, n in zip(entries, counts, strict=True)],
                counts,
                f"{name}.{key}",
                origin,
            )
            for key in dict.fromkeys(itertools.chain(*entries))
        }
    return np.concatenate(
        [np.full((len(x), *shape), np.nan) if b else x for x, b in zip(pieces, blank, strict=True)]
    )


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _BLANK)


def _array(cell: Any) -> np.ndarray:
    nested = isinstance(cell, np.ndarray) and cell.dtype == object  # Parquet's lists of lists
    return np.array([_array(each) for each in cell]) if nested else np.asarray(cell, float)


def _parse(text: str, decimal: str) -> np.ndarray:
    """A number, a flag, or a list as JSON, Python or NumPy prints it."""
    text = text.strip().lower().replace("\u2212", "-")
    if text in _WORDS:
        return np.asarray(float(_WORDS[text]))
    if text[0] in "[(" and text[-1] in "])" and (text[0] == "[" or re.search(r"\d\s*[,; ]", text)):
        if decimal == "," and "." not in text and re.search(r"\d,\d+[; ]|^\[-?\d+,\d+]$", text):
            text = text.replace(",", ".")
        text = re.sub(r"np\.\w+\(", "", text)  # NumPy 2 prints np.float32(0.5) inside a list
        return np.array([float(_WORDS.get(x, x)) for x in re.findall(r"[^][(),;\s]+", text)])
    group = r"\." if decimal == "," else ","
    if re.match(rf"[+-]?[1-9]\d{{0,2}}(({group}|{_SPACES})\d{{3}})+($|{re.escape(decimal)})", text):
        text = re.sub(f"{group}|{_SPACES}", "", text)
    elif re.search(f"{group}|_", text):
        raise ValueError(text)
    return np.asarray(float(text.replace(",", ".")))
