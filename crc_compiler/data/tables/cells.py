"""How people spell numbers, missing values and names."""

import re
import unicodedata
from collections.abc import Iterable

from crc_compiler.data.limit_cells import WITH_NUMBER

MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>")
GROUPING = " '’\u00a0\u202f\u2009"
PLUS_MINUS = r"\s*(?:±|\+/?-|\\pm)\s*"
# A number with anything that could be its error bar: ± 5%, (29), [0.3] or +0.3 -0.2.
WITH_BAR = re.compile(rf"(?i)[($]?[-+−]?[\d.,]+(e[-+]?\d+)?({PLUS_MINUS}|\s*[(\[][±+-]?|\s*[{{^]*\+)[-\d.]")
LONG_INTEGER = r"^[-+]?\d{16,}$"  # a float may not hold all of its digits
ZERO_FRACTION = (
    r"(\d\d:\d\d:\d\d)(?:\.0+|(\.\d*[1-9])0+)(Z|[-+]\d{4})?$"  # of a time, with \1\2\3 as the rest
)


def number_pattern(decimal: str | None) -> str:
    """A pattern for both `re` and Arrow. While the mark is unknown, 1,234 is no number: it could be two."""
    mark = re.escape(decimal or ".")
    grouping = GROUPING + {".": ",", ",": ".", None: ""}[decimal]
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{grouping}][0-9]{{3}})+)"
    fraction = f"(?:{whole}{mark}[0-9]*|{mark}[0-9]+)"
    return f"(?i)^[-+−]?(?:{whole}(?:e[-+−]?[0-9]+)?|{fraction}(?:[ed][-+−]?[0-9]+)?|inf|infinity)$"


_WITH_POINT, _WITH_COMMA = re.compile(number_pattern(".")), re.compile(number_pattern(","))


def is_number(cell: str) -> bool:
    """With or without an error bar."""
    return bool(_WITH_POINT.match(cell) or _WITH_COMMA.match(cell) or WITH_BAR.match(cell))


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING


def guess_decimal(cells: Iterable[str]) -> str | None:
    """The mark that most of the unambiguous cells use."""
    parts = (part for cell in cells for part in re.split(PLUS_MINUS, re.sub(WITH_NUMBER, r"\1\2", cell)))
    votes = sum(bool(_WITH_POINT.match(part)) - bool(_WITH_COMMA.match(part)) for part in parts)
    if votes == 0:
        return None
    return "." if votes > 0 else ","


def plain_number(text: str) -> int | float | None:
    """The value of a label or a code such as +1, 2.0 or -999."""
    if re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        return int(text)
    if not re.fullmatch(r"[-+]?([0-9]{1,18}\.?|[0-9]*\.[0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        return None
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def folded(name: str) -> str:
    """What two spellings of one name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def shown(text: object) -> str:
    """Quoted, short, and safe to print on a terminal."""
    whole = str(text)
    return repr(whole if len(whole) <= 60 else whole[:57] + "...")


def listed(names: Iterable[object], most: int = 8) -> str:
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(shown(item) if isinstance(item, str) else str(item) for item in items[:most]) + rest
