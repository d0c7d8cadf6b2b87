"""Cells that say on which side of a number a value lies, as a laboratory writes <0.5 for a nondetect.

The patterns suit both `re` and Arrow.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from crc_compiler.arrays import Array

UPPER, LOWER = -1.0, 1.0  # the side on which the value lies
_BOUND = r"(?:[<>≤≥]=?|less than|greater than)\s*"
_BELOW_DETECTION = r"n[./]?d\.?|b\.?d\.?l?\.?"
_NONDETECT = (
    rf"{_BELOW_DETECTION}|[ab]l?o?ql?|l?lo[dq]|(?:non|not|un)[- ]?detect(?:s|ed|able)?|trace|tntc"
    r"|below (?:the )?(?:detection|lo[dq]|m?dl|limit).*"
)
_DIGITS = r"[-+−]?[.,]?\d[\d.,]*(?:e[-+]?\d+)?"
_LEAD = rf"(?:[a-z./]{{1,4}}\s*\(?\s*)?{_BOUND}"
# <0.5 or ND<0.5, which could hardly be a column's name.
BARE_LIMIT = rf"(?i)^{_LEAD}{_DIGITS}\)?$"
# Also <0.5 mg/L, <LOD, ND, ND (0.5), and 0.5 U, which is how laboratories flag a value as undetected.
LIMIT = (
    rf"{BARE_LIMIT}|^{_BOUND}(?:{_DIGITS}|[a-z.]{{2,5}}\b)|^(?:{_NONDETECT})(?:\s*[(<].*)?$|^{_DIGITS}\s*UJ?$"
)
# Those that give their number, and nothing else. It stands in \1\2.
WITH_NUMBER = rf"(?i)^(?:(?:{_LEAD}|(?:{_BELOW_DETECTION})\s*\(\s*)({_DIGITS})\)?|({_DIGITS})\s*UJ?)$"
ABOVE = r"(?i)[>≥]|greater than"
WITHOUT_NUMBER = "write it as a sign and the limit's number alone, such as <0.5"


def is_limit(cell: str) -> bool:
    """Whether it says that a value lies beyond a limit, as of detection, and not what the value is."""
    return bool(re.match(LIMIT, cell))


def split_limits(values: Any) -> tuple[Any, Array | None]:
    """A caller's frame, series or array with each limit as its number, and a table of their sides if any."""
    import pandas as pd

    is_pandas = isinstance(values, pd.DataFrame | pd.Series)
    if not (is_pandas or isinstance(values, list | np.ndarray)) or np.ma.isMaskedArray(values):
        return values, None
    array: Any = values if is_pandas or isinstance(values, np.ndarray) else np.array(values, dtype=object)
    if array.ndim not in (1, 2):
        return values, None
    frame, sides = (
        pd.DataFrame(array, copy=False),
        np.zeros((len(array), array.shape[1] if array.ndim == 2 else 1)),
    )
    for j in (j for j, kind in enumerate(frame.dtypes) if kind.kind in "OU"):
        text = frame.iloc[:, j].astype(str).str.strip()
        numbers = text.str.replace(WITH_NUMBER, r"\1\2", regex=True)
        if (found := (text.notna() & (numbers != text)).to_numpy()).any():
            sides[found, j] = np.where(text[found].str.contains(ABOVE), LOWER, UPPER)
            frame = frame.copy(deep=False)
            frame.isetitem(j, frame.iloc[:, j].astype(object).mask(found, numbers.str.replace("−", "-")))
    if not sides.any():
        return values, None
    if array.ndim == 1:
        return frame.iloc[:, 0], sides
    return frame if is_pandas else frame.to_numpy(), sides
