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
    doubtful = None
    points = False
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
            value = known.get(cell) if isinstance(cell, str) else array(cell)
            if value is None:
                value = _parse(cell, decimal)
                if len(known) < 100:
                    known[cell] = value
        except OverflowError:
            raise origin.bad_row(repr(name), row, "holds a number too large for a float.") from None
        except (TypeError, ValueError):
            mixed = isinstance(cell, str) and re.fullmatch(r"\s*[-+]?\d*[.,][\d.,]+\s*", cell)
            hint = f" with {decimal!r} as the decimal mark (decimal=, --decimal)" if mixed else ""
            if re.match(r"\s*\d+[-/.]\w+[-/.]\d+", str(cell)):
                hint = ", nor a step's time in ISO 8601, which alone tells the day from the month"
            problem = f"holds {str(cell)[:60]!r}, which is not a number{hint}."
            if str(cell).startswith(_PACKED):
                problem = (
                    "is a pickle that RLlib compressed, which jaxrl never opens. Record with "
                    "output_compress_columns=[], or read it with RLlib and write it again so."
                )
            raise origin.bad_row(repr(name), row, problem) from None
        if result is None:
            is_picture = value.dtype == np.uint8 and value.ndim and column.notna().all()
            shape = len(cells), *value.shape
            result = np.zeros(shape, np.uint8) if is_picture else np.full(shape, np.nan)
        if result.dtype == np.uint8 != value.dtype:
            result = result.astype(float)
        if value.shape != result.shape[1:]:
            raise origin.bad_row(
                repr(name),
                row,
                f"has shape {value.shape}, but the rows before have {result.shape[1:]}.",
            )
        result[row] = value
    return np.full(len(cells), np.nan) if result is None else result


def are_categories(column: Any) -> bool:
    """Whether it holds words. One word among numbers is more likely a fault."""
    cells = column if column.dtype.kind == "O" else ()
    example = next((cell for cell in cells if not _is_blank(cell)), None)
    if not isinstance(example, str) or example.startswith(_PACKED):
        return False
    texts = {str(each).strip().lower() for each in column.dropna().unique()}.difference(_BLANK)
    is_declared = isinstance(column.dtype, pandas.CategoricalDtype)
    number = r"^[-+.,\d]+$" if is_declared else r"^\W*\d|\d[.,]\d|[(\[]\W*\d|^#"
    return not any(re.search(number, x) for x in texts) and bool(texts - {*_WORDS, "inf", "-inf"})


def are_times(column: Any) -> bool:
    """Text must be in ISO 8601, since 01/02/2024 could be either of two days."""
    example = next(iter(column.dropna()[:1]), None)
    return column.dtype.kind in "mM" or bool(re.match(r"\s*\d{4}-\d\d-\d\d", str(example)))


def times(column: Any, name: str, decimal: str, origin: Origin) -> np.ndarray:
    if column.dtype.kind == "m":
        return column.to_numpy("m8[ns]")
    found = pandas.to_datetime(column, utc=True, format="ISO8601", errors="coerce")
    if (is_odd := found.isna() & column.notna()).any():
        raise origin.bad_row(
            repr(name),
            int(is_odd.argmax()),
            f"holds {column[is_odd].iloc[0]!r}, which is no time in ISO 8601.",
        )
    return found.dt.tz_localize(None).to_numpy("M8[ns]")


def time_limits(infos: Any, *_: Any) -> np.ndarray:
    """What Gym's wrapper has put into each info, be that a dict or its text, or else NaN."""
    found = infos.map(str).str.extract(r"(?i)TimeLimit.truncated\W+(?:np\.)?([tf01])")[0]
    return found.str.lower().map({**_WORDS, "0": 0, "1": 1}).to_numpy(float)


def env_ids(infos: Any, *_: Any) -> Any:
    return labels(infos.map(str).str.extract(r"\benv_?id\W+(?:np\.\w+\()?(\w+)")[0])


def labels(column: Any, *_: Any) -> Any:
    return column.astype("string").str.strip().replace("", None).astype("category").array


def codes(labels: Any) -> np.ndarray:
    """Small numbers for a column of ids, which floats could merge. Blank ones are NaN.

    Numbers keep their order, and text that of its first appearance.
    """
    where, distinct = pandas.factorize(labels)
    keys: list[Any] = list(distinct)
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
    """What was made of each piece of a column, end to end. A piece may be all blank."""
    if isinstance(pieces[0], pandas.Categorical):
        return pandas.api.types.union_categoricals(pieces)
    blank = [not isinstance(x, dict) and x.ndim == 1 and np.isnan(x).all() for x in pieces]
    filled = [i for i in range(len(pieces)) if not blank[i]] or [0]
    shapes = ["of a dict" if isinstance(x, dict) else x.shape[1:] for x in pieces]
    shape = shapes[filled[0]]
    if odd := [i for i in filled if shapes[i] != shape]:
        raise origin.bad_row(
            repr(name),
            sum(counts[: odd[0]]),
            f"has shape {shapes[odd[0]]}, but the rows before have {shape}.",
        )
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
        [np.full((len(x), *shape), x[0]) if b else x for x, b in zip(pieces, blank, strict=True)]
    )


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _BLANK)


def array(cell: Any) -> np.ndarray:
    if isinstance(cell, np.ndarray) and cell.dtype == object:  # Parquet's lists of lists
        return np.array([array(each) for each in cell])
    return np.asarray(cell, np.uint8 if getattr(cell, "dtype", None) == np.uint8 else float)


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
