"""Numbers that are no measurements: codes for a missing value, and rows that sum up the others.

A code such as -9999 or 99 is suspected at either end of a column, where it is further from the ordinary
values than these are from each other, or where none of them is negative and it is.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from crc_compiler.arrays import Array

_RUNS = r"9\.?9[9.]*[789]?|9[78]|7{3,}|8{3,}"
# The ends of integer types, long runs of nines once they are rounded, and the likes of 1e+30.
_LIMITS = r"3276[78]|65535|2\.147484e\+09|1e\+(0[89]|1\d)|[\d.]+e\+([2-9]\d|\d{3})"
_CODE = re.compile(rf"-?({_RUNS}|{_LIMITS})|-(1|9|10{{3,}}|999\.25)")
_EVIDENT = 999  # a code of this size needs no spread of other values to stand out from
_MOST_CODES = 8
_LAST_ROWS, _LEAST_ROWS = 3, 5  # that may sum up, and that they sum up


def fill_values(values: Array) -> list[float]:
    """The values of a column that look like codes. NaN is passed over."""
    ordinary, codes = values[np.isfinite(values)], list[float]()
    while len(ordinary) and len(codes) < _MOST_CODES:
        ends = {float(end) for end in (ordinary.min(), ordinary.max()) if _CODE.fullmatch(f"{end:.7g}")}
        if not ends:
            break
        ordinary, codes = ordinary[~np.isin(ordinary, list(ends))], [*codes, *sorted(ends)]
    return [code for code in codes if _stands_out(code, ordinary)]


def _stands_out(code: float, ordinary: Array) -> bool:
    if not len(ordinary):
        return abs(code) >= _EVIDENT
    low, high = float(ordinary.min()), float(ordinary.max())
    has_spread = bool(((ordinary > low) & (ordinary < high)).any())
    if code < 0 <= low:
        return has_spread or code <= -9
    return max(low - code, code - high) > high - low and (has_spread or abs(code) >= _EVIDENT)


def summary_row(columns: Sequence[Array]) -> tuple[int, str] | None:
    """The first of the last rows that is the "sum" or the "mean" of those above it, in every column."""
    count = len(columns[0]) if columns else 0
    words = ("sum", "mean") if len(columns) > 1 else ("sum",)  # one column often meets its mean by chance
    for row in range(max(count - _LAST_ROWS, _LEAST_ROWS), count):
        if not any(column[row] for column in columns):
            continue
        for word in words:
            if all(_sums_up(column[row], column[:row], word) for column in columns):
                return row, word
    return None


def _sums_up(value: float, above: Array, word: str) -> bool:
    """To within the rounding of a sheet."""
    above = above[~np.isnan(above)]
    with np.errstate(over="ignore", invalid="ignore"):  # a sum that overflows is no total
        if word == "sum" or not len(above):
            return bool(np.isclose(value, above.sum(), rtol=1e-3, atol=0))
        return bool(abs(value - above.mean()) <= 0.01 * above.std())
