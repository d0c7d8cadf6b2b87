"""Codes such as -9999 or 99, which catalogues and instruments write where they have no value.

A code is suspected at either end of a column, where it is further from the ordinary values than these are
from each other, or where none of them is negative and it is.
"""

from __future__ import annotations

import re

import numpy as np

from crc_compiler.arrays import Array

_RUNS = r"9\.?9[9.]*[789]?|9[78]|7{3,}|8{3,}"
_LIMITS = r"3276[78]|65535|214748364[78]|[\d.]+e\+([2-9]\d|\d{3})"  # of integer types, and the likes of 1e+30
_CODE = re.compile(rf"-?({_RUNS}|{_LIMITS})|-(1|9|10{{3,}}|999\.25)")
_EVIDENT = 999  # a code of this size needs no spread of other values to stand out from
_MOST_CODES = 8


def fill_values(values: Array) -> list[float]:
    """The values of a column that look like codes. NaN is passed over."""
    ordinary, codes = values[np.isfinite(values)], list[float]()
    while len(ordinary) and len(codes) < _MOST_CODES:
        ends = {float(end) for end in (ordinary.min(), ordinary.max()) if _CODE.fullmatch(f"{end:.12g}")}
        if not ends:
            break
        ordinary, codes = ordinary[~np.isin(ordinary, list(ends))], [*codes, *sorted(ends)]
    return [code for code in codes if _stands_out(code, ordinary)]


def _stands_out(code: float, ordinary: Array) -> bool:
    if not len(ordinary):
        return abs(code) >= _EVIDENT
    low, high = float(ordinary.min()), float(ordinary.max())
    if code <= -9 and low >= 0:
        return True
    has_spread = ((ordinary > low) & (ordinary < high)).any()
    return max(low - code, code - high) > high - low and bool(has_spread or abs(code) >= _EVIDENT)
