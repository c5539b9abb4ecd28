"""Reading an Arrow array of cells as numbers, dates or text, whatever format it came from."""

from __future__ import annotations

import datetime
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flox.core.weights import Array
from flox.tables.table import NO_DATE

#: What R, pandas, SQL, SAS, Stata and spreadsheets write for no value. "None" is often an answer.
MISSING_MARKERS = (
    *("", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null", "\\N", "."),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
)
_MARKERS = pa.array(MISSING_MARKERS)
_TRUTH_VALUES = pa.array(["false", "true", "0", "1"])
_SPACES = "\u00a0\u202f\u2009"
_GROUP_MARKS = f" '\u2019{_SPACES}"
#: A decimal mark, and the mark that then groups thousands.
_OTHER_MARK = {".": ",", ",": "."}
#: Such a number is a thousand times larger if its mark groups thousands.
AMBIGUOUS_NUMBER = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
#: From here on, floats cannot tell all whole numbers apart.
_EXACT_LIMIT = 2.0**53


def _number_pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_GROUP_MARKS}]\d{{3}})+)"
    return (
        rf"^[+\-\x{{2212}}]?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?|(?i:inf(inity)?))$"
    )


def cell_text(cell: Any) -> str:
    """A Python value as a text file would hold it."""
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    if isinstance(cell, float):
        return str(cell).removesuffix(".0") if abs(cell) < _EXACT_LIMIT else str(cell)
    if isinstance(cell, datetime.datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    return "" if cell is None else str(cell)


def mixed_cells(cells: list[Any]) -> Any:
    """Python values of several types as an array of text, in which no number is ambiguous."""
    texts = pa.array([cell_text(cell) for cell in cells], pa.string())
    is_float = pa.array([isinstance(cell, float) for cell in cells], pa.bool_())
    needs_zero = pc.and_(is_float, pc.match_substring_regex(texts, AMBIGUOUS_NUMBER))
    return pc.if_else(needs_zero, pc.binary_join_element_wise(texts, "0", ""), texts)


def plain(cells: Any) -> Any:
    """An array of any type as float64, or as text where floats might not hold it."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if pa.types.is_floating(cells.type):
        return pa.array(_widened(cells), from_pandas=True)
    if pa.types.is_timestamp(cells.type):
        cells = cells.cast(pa.timestamp("us"), safe=False)  # In UTC, if it has a time zone.
    is_whole = pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type)
    for target in (pa.float64(), pa.string()) if is_whole else (pa.string(),):
        try:
            return cells.cast(target)
        except pa.ArrowException:
            continue
    return mixed_cells(cells.to_pylist())


def _widened(cells: Any) -> Array:
    """Floats as float64, by their shortest decimal form. Then a float32's 0.1 equals a CSV's."""
    if cells.type == pa.float16():  # Arrow writes these with all their digits.
        distinct, places = np.unique(cells.to_numpy(zero_copy_only=False), return_inverse=True)
        return np.asarray(distinct.astype(str).astype(float)[places])
    if cells.type == pa.float32():
        cells = cells.cast(pa.string()).cast(pa.float64())
    return _floats(cells)


def trimmed(texts: Any) -> Any:
    """The texts without the spaces around them, and with null for each marker of no value."""
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.is_in(texts, _MARKERS), pa.scalar(None, pa.string()), texts)


def as_text(cells: Any) -> Any:
    """The cells as trimmed text in which an accent or a space has only one spelling."""
    texts = trimmed(cells.cast(pa.string()))
    is_unusual = pc.invert(pc.string_is_ascii(texts)).fill_null(False)
    if not is_unusual.true_count:
        return texts
    spaces = dict.fromkeys(map(ord, _SPACES), " ")
    unusual = texts.filter(is_unusual).to_pylist()
    usual = [unicodedata.normalize("NFC", text).translate(spaces) for text in unusual]
    return pc.replace_with_mask(texts, is_unusual, pa.array(usual, pa.string()))


def as_numbers(cells: Any, mark: str) -> Array | None:
    """The cells as floats, given the decimal mark. None if one is no number, or is a code."""
    if cells.type == pa.float64():
        return _floats(cells)
    numbers = _cast(cells, pa.float64()) if mark == "." else None
    if numbers is None:
        cells = trimmed(cells)
        numbers = _cast(cells, pa.float64()) if mark == "." else None
    if numbers is None:
        if pc.match_substring_regex(cells, _number_pattern(mark)).false_count:
            return None
        cells = pc.replace_substring_regex(cells, f"[{_OTHER_MARK[mark]}{_GROUP_MARKS}]", "")
        cells = pc.replace_substring(pc.replace_substring(cells, "\u2212", "-"), mark, ".")
        if (numbers := _cast(cells, pa.float64())) is None:
            return None
    values = _floats(numbers)
    return None if _has_leading_zero(cells) or _has_long_code(cells, values) else values


def as_truth_values(cells: Any) -> Array | None:
    """The cells as 1 for true and 0 for false, or None if one is neither."""
    texts = pc.utf8_lower(trimmed(cells.cast(pa.string())))
    places = pc.index_in(texts, _TRUTH_VALUES)
    return _floats(places) % 2 if places.null_count == texts.null_count else None


def as_dates(cells: Any) -> Array | None:
    """Dates that begin with the year, as microseconds. None if a cell is anything else."""
    texts = trimmed(cells.cast(pa.string()))
    if pc.match_substring_regex(texts, r"^\d{4}[-/]\d\d[-/]\d\d").false_count:
        return None
    texts = pc.replace_substring_regex(
        pc.replace_substring(texts, "/", "-"), r"(\.\d{6})\d+", r"\1"
    )
    for zone in (None, "UTC"):
        if (dates := _cast(texts, pa.timestamp("us", zone))) is not None:
            return np.asarray(dates.cast(pa.int64()).fill_null(NO_DATE))
    return None


def look_like_numbers(texts: Any) -> Array:
    """For each trimmed text, whether it is a number under either decimal mark."""
    found = pc.match_substring_regex(texts, "|".join(map(_number_pattern, _OTHER_MARK)))
    return np.asarray(found.fill_null(False))


def _floats(numbers: Any) -> Array:
    return np.asarray(numbers.to_numpy(zero_copy_only=False), float)


def _cast(cells: Any, target: Any) -> Any:
    try:
        cells[:32].cast(target)  # A cast that fails still goes through all the cells, and slowly.
        return cells.cast(target)
    except pa.ArrowInvalid:
        return None


def _has_leading_zero(texts: Any) -> bool:
    """Whether a number is written like 007. A pattern would take longer than parsing them all."""
    if texts.null_count == len(texts):
        return False
    _, offsets, content = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    characters = np.frombuffer(content, np.uint8)
    starts = bounds[:-1][np.diff(bounds) > 1]
    second = characters[starts[characters[starts] == ord("0")] + 1]
    return bool(((second >= ord("0")) & (second <= ord("9"))).any())


def _has_long_code(texts: Any, values: Array) -> bool:
    is_long = np.abs(values) >= _EXACT_LIMIT
    if not is_long.any():
        return False
    return bool(pc.match_substring_regex(texts.filter(pa.array(is_long)), r"^[+-]?\d+$").true_count)
