"""A sheet of an Excel workbook, as the text of its cells."""

import io
import operator
import re
import zipfile
from functools import lru_cache
from typing import Any

from crc_compiler.data.limit_cells import WITH_NUMBER, is_limit
from crc_compiler.data.tables.cells import folded, listed, shown
from crc_compiler.data.tables.table import ReadOptions, Table
from crc_compiler.errors import DataError, did_you_mean

UNSAVED = "#UNSAVED!"  # a formula without a value; spelled like Excel's errors, whose rows count as data
UNSAVED_FIX = "open the workbook in Excel or LibreOffice, recalculate it, and save it"
# The parts of a number format (ECMA-376, 18.8.31): quoted text, an escape, padding, a bracket, the number.
_NUMBER = r"General|@|[0#?][0#?,.]*(?:E[-+]0+)?"
_TOKEN = re.compile(rf'(?i)"[^"]*"|[\\_*].|\[[^\]]*\]|{_NUMBER}|.')
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d*\.?\d+(?:[eE][-+]?\d+)?)\]")
_COMPARISONS = {
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq,
    "<>": operator.ne,
}  # fmt: skip
_TEXT_SECTION = 3  # after those for positive numbers, negative numbers and zero


def sheet_cells(data: bytes, table: Table, options: ReadOptions) -> list[list[str]]:
    """The rows of the chosen sheet, which may differ in length."""
    sheets = _sheets(data, saved_values=True)
    title = _sheet_title(sheets, table, options.sheet)
    grid = []
    doubtful: dict[tuple[int, int], Any] = {}  # empty or 0, as a formula that never ran is
    for row in sheets[title].rows:
        grid.append([_spelled(cell, options.decimal) for cell in row])
        doubtful |= {(c.row, c.column): c.value for c in row if _is_stored(c) and _is_void_number(c)}
    for row, column in _unsaved(data, title, doubtful):
        grid[row - 1][column - 1] = UNSAVED
    return grid


def _sheets(data: bytes, saved_values: bool) -> dict[str, Any]:
    """openpyxl gives either the formulas or their saved values."""
    import openpyxl

    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=saved_values)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
    return {sheet.title: sheet for sheet in book.worksheets}


def _sheet_title(sheets: dict[str, Any], table: Table, wanted: str | int | None) -> str:
    if wanted is None:
        filled = (t for t, s in sheets.items() if s.sheet_state == "visible" and any(map(any, s.values)))
        title = next(filled, next(iter(sheets)))
        if len(sheets) > 1:
            table.note(f"read the sheet {shown(title)} of {listed(sheets)}; --sheet chooses another")
        return title
    known = {str(i): title for i, title in enumerate(sheets, 1)} | {folded(title): title for title in sheets}
    if folded(str(wanted)) not in known:
        hint = did_you_mean(str(wanted), sheets) or f"; its sheets are {listed(sheets)}"
        raise DataError(f"{table.source} has no sheet {shown(wanted)}{hint}")
    return known[folded(str(wanted))]


def _is_stored(cell: Any) -> bool:
    """openpyxl fills the gaps between a file's cells with a stand-in that has no place."""
    return hasattr(cell, "row")


def _is_void_number(cell: Any) -> bool:
    """A formula that gave empty text has no value either, but has the type "str"."""
    return cell.data_type == "n" and not cell.value


def _unsaved(data: bytes, title: str, doubtful: dict[tuple[int, int], Any]) -> list[tuple[int, int]]:
    """The places of the formulas that no program has computed."""
    may_hold_zeros = bool(doubtful) and _asks_for_calculation(data)
    if not may_hold_zeros and None not in doubtful.values():
        return []
    rows = _sheets(data, saved_values=False)[title].rows
    formulas = [(cell.row, cell.column) for row in rows for cell in row if cell.data_type == "f"]
    if may_hold_zeros and all(place in doubtful for place in formulas):  # XlsxWriter saves 0 for each
        return formulas
    return [place for place in formulas if place in doubtful and doubtful[place] is None]


def _asks_for_calculation(data: bytes) -> bool:
    """openpyxl's own `fullCalcOnLoad` is true for a file that does not say."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        books = [archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml")]
    return any(re.search(rb'fullCalcOnLoad="(1|true)"', book) for book in books)


def _spelled(cell: Any, decimal: str | None) -> str:
    """The value in full, unless its number format shows it as a limit."""
    value = cell.value
    if value is None:
        return ""
    full = repr(value).replace(".", decimal or ".") if isinstance(value, float) else str(value).strip()
    is_formatted = cell.number_format != "General" and isinstance(value, int | float | str)
    if is_formatted and is_limit(text := _displayed(value, cell.number_format)):
        # The format may round the number. One that the format itself spells is the limit, whatever the value.
        digits = re.sub(WITH_NUMBER, r"\1\2", text)
        is_rounded = digits != text and digits not in cell.number_format.replace("\\", "")
        return text.replace(digits, full) if is_rounded else text.replace(".", decimal or ".")
    return full


def _displayed(value: float | str, number_format: str) -> str:
    """What Excel shows, closely enough to tell a limit: the format's own text, around the rounded value."""
    pieces = []
    for token in _section(value, _sections(number_format)):
        if re.fullmatch(_NUMBER, token, re.IGNORECASE):
            pieces.append(_rounded(value, token))
        elif token[0] not in "[_*":  # a colour, a condition or padding shows no text
            pieces.append(token.removeprefix("\\").strip('"'))
    return "".join(pieces).strip()


def _rounded(value: float | str, placeholder: str) -> str:
    fixed = re.fullmatch(r"[0#,]*0\.?(0*)", placeholder)
    if not fixed or isinstance(value, str):
        return str(value)
    return f"{value:.{len(fixed[1])}f}"


@lru_cache(maxsize=256)
def _sections(number_format: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _section(value: float | str, sections: list[list[str]]) -> list[str]:
    """The first section whose condition the value meets. Without conditions, they go by sign."""
    if isinstance(value, str):
        return sections[-1] if "@" in sections[-1] else []
    numeric = [section for section in sections[:_TEXT_SECTION] if "@" not in section] or sections[:1]
    by_sign = {1: [True], 2: [value >= 0, True], 3: [value > 0, value < 0, True]}[len(numeric)]
    for section, applies in zip(numeric, by_sign, strict=True):
        if condition := next(filter(None, map(_CONDITION.fullmatch, section)), None):
            applies = _COMPARISONS[condition[1]](value, float(condition[2]))
        if applies:
            return section
    return []
