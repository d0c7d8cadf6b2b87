"""Where the names and the data begin among the first rows of a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from crc_compiler.data.limit_cells import BARE_LIMIT, is_limit
from crc_compiler.data.tables.cells import is_missing, is_number, listed, shown
from crc_compiler.data.tables.table import Table
from crc_compiler.errors import DataError

HEAD_ROWS = 200
# A cell such as #N/A or #DIV/0! is a spreadsheet's error, and its row is data.
COMMENT = re.compile(r"```|#(?!N/A|[A-Z/0]+[!?])")
RULE = re.compile(r"[+:|]*[-=_]{2}[-=_+:|]*|[+:|]")
_BASE_UNITS = "[msgKVAWJNhdlL]|Hz|Pa|eV|Jy|pc|mol|yr|as|sec|deg|rad|mag|dex|ppm"
UNIT = re.compile(rf"[(\[].*[)\]]|.*[/^%°].*|-+|[kcmunµμMG]?(?:{_BASE_UNITS})")
# What else stands in a row below the names, and may fill all of its cells.
_UNIT_WORD = re.compile(
    r"(?i)units?|none|unitless|dimensionless|pp[btm]v?|percent|pct|counts?|(?:year|month|week|day|hour)s?"
    r"|min(?:ute)?s?|seconds?|degrees?|deg ?[cf]|[cf]|\w*(?:met(?:er|re)|gram|lit(?:er|re))s?|inch(?:es)?"
    r"|in|ft|feet|lbs?|usd|eur|gbp|dollars|[$€£]|arc(?:sec|min)|a\.?u\.?|m?bar|[hk]pa|psi|rpm|db|ntu|px|pixels"
    r"|(?:float|u?int)\d*|double|real|integer|number|numeric|continuous"
)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def is_comment(self) -> bool:
        """A rule of dashes counts as one."""
        return bool(COMMENT.match(self.cells[0]) or all(RULE.fullmatch(cell) for cell in self.cells if cell))


class Head(NamedTuple):
    names: list[str] | None
    line: int  # of the names, or else of the first data
    width: int
    data: list[Row]
    skipped: list[Row]
    hash_is_data: bool  # the rows begin with identifiers such as #12


def first_rows(rows: Iterator[Row]) -> Iterator[Row]:
    """Enough rows to judge by, even below a long block of comments."""
    plain = 0
    for row in islice(rows, 25 * HEAD_ROWS):
        yield row
        if (plain := plain + (not row.is_comment)) == HEAD_ROWS:
            return


def usual_width(rows: list[Row]) -> int:
    """Titles come first, so the later rows decide."""
    counts = Counter(len(row.cells) for row in rows[(len(rows) - 1) // 2 :])
    return max(counts, key=lambda width: (counts[width], width), default=0)


def is_title(cells: list[str]) -> bool:
    return bool(re.fullmatch(r"[A-Z][a-z]+( [a-z]{2,}){2,}\.?", " ".join(cells)))


def find_head(rows: list[Row], table: Table, header: bool | None) -> Head:
    """`rows` are the first rows that are not blank."""
    hash_is_data = not any(is_number(c) for row in rows if not row.is_comment for c in row.cells) and any(
        re.match(r"#\w", row.cells[0]) and any(map(is_number, row.cells)) for row in rows[-1:]
    )
    plain = [row for row in rows if hash_is_data or not row.is_comment]
    if not plain:
        raise DataError(f"{table.source} has no rows of data; check how it was saved")
    shape = _Shape(plain)
    start = next((i for i, row in enumerate(plain) if shape.is_typical(row)), len(plain))
    comments = _uncommented(rows, plain[start], shape) if start < len(plain) else []
    top = None if header is False else _best_names(plain[:start], comments, shape)
    if top is None:
        may_be_names = header is not False and start < len(plain)
        if may_be_names and (header or _numbers_the_columns(plain[start:], table)):
            top = plain[start]
    elif header is None and (top in comments or all(map(UNIT.fullmatch, top.cells))):
        table.note(
            f"took {listed(top.cells)} on line {top.line} as the header; if it is none, use --no-header"
        )
    if top is None:
        data = _from_first_value(plain, start, shape, table, header)
    else:
        if not header and top in plain[:start] and shape.numbers_in(top) and top.cells[:2] != ["", "0"]:
            raise _ambiguous(top, table)
        data = [row for row in plain if row.line > top.line]
        while data and data[0] in plain[:start] and shape.is_units(data[0]):
            data.pop(0)
    if not data:
        raise DataError(
            f"{table.source} has no rows of data below its header; if it has none, use --no-header"
        )
    skipped = [row for row in rows if row.line < data[0].line and (top is None or row.line != top.line)]
    names = None if top is None else _aligned(top, data, shape.width, table)
    return Head(names, (top or data[0]).line, shape.width, data, skipped, hash_is_data)


def _is_value(cell: str) -> bool:
    return is_number(cell) or bool(re.match(BARE_LIMIT, cell))


def _without_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


class _Shape:
    """What a row of data looks like, learnt from the later rows."""

    def __init__(self, rows: list[Row]):
        self.width = usual_width(rows)
        full = [row.cells for row in rows if len(row.cells) == self.width]
        later = [
            [c for c in cells if not is_missing(c)] for cells in zip(*full[len(full) // 2 :], strict=True)
        ]
        self.used = sum(map(bool, later))
        self.numeric = [
            j for j, cells in enumerate(later) if cells and 2 * sum(map(_is_value, cells)) >= len(cells)
        ]
        self.later = later
        self.text = {j: Counter(cells[j] for cells in full) for j in {*range(self.width)} - {*self.numeric}}

    def _numeric_cells(self, row: Row) -> list[str]:
        return [row.cells[j] for j in self.numeric] if len(row.cells) == self.width else []

    def numbers_in(self, row: Row) -> int:
        return sum(map(is_number, self._numeric_cells(row)))

    def _repeats_a_label(self, row: Row) -> bool:
        cells = enumerate(row.cells)
        return any(j in self.text and not is_missing(cell) and self.text[j][cell] > 1 for j, cell in cells)

    def is_typical(self, row: Row) -> bool:
        if not self.numeric:
            return self._repeats_a_label(row)
        cells = self._numeric_cells(row)
        filled = 2 * sum(map(bool, row.cells)) > self.used
        return bool(cells) and filled and all(_is_value(cell) or is_missing(cell) for cell in cells)

    def _has_an_identifier(self, row: Row) -> bool:
        """Such as MW-1 above MW-4, or a date above dates."""
        numbered = (
            (j, cell) for j, cell in enumerate(row.cells) if j in self.text and re.search(r"\d", cell)
        )
        return any(_without_digits(cell) in map(_without_digits, self.later[j]) for j, cell in numbered)

    def is_units(self, row: Row) -> bool:
        """A row that may be data is kept, so that it is read or refused as it would be further down."""
        cells = [cell for cell in self._numeric_cells(row) or row.cells if not is_missing(cell)]
        if not (self.numeric and cells) or self._repeats_a_label(row) or self._has_an_identifier(row):
            return False
        if any(is_number(c.lstrip("<>=≤≥~≈ ")) or c[0] in "#<>" or is_limit(c) for c in cells):
            return False
        if len(row.cells) != self.width or any(
            UNIT.fullmatch(c) or _UNIT_WORD.fullmatch(c) for c in row.cells
        ):
            return True
        # Unknown units and descriptions differ by column. A remark such as "lost" does not.
        return len(set(cells)) > 1 and not any(cell[0].isdigit() for cell in cells)


def _best_names(plain: list[Row], comments: list[Row], shape: _Shape) -> Row | None:
    """Names differ from each other more than the cells of a title, of group names or of units do."""

    def fits(row: Row) -> bool:
        is_filled = 2 * sum(map(bool, row.cells)) > shape.used - (row.cells[0] == "")
        return is_filled and len(row.cells) >= shape.width - 1 and not any(row.cells[shape.width :])

    def merit(row: Row) -> tuple[int, ...]:
        units = sum(bool(UNIT.fullmatch(cell)) for cell in row.cells if cell) / sum(map(bool, row.cells))
        distinct = len({cell for cell in row.cells if cell and not is_number(cell)})
        # Of equals, the first that no blank line parts from the data, or the last comment.
        nearness = row.line - (plain.index(row) if row in plain else 0)
        return units < 1, row in plain, units <= 0.5, distinct, not is_title(row.cells), nearness

    return max(filter(fits, [*plain, *comments]), key=merit, default=None)


def _uncommented(rows: list[Row], first: Row, shape: _Shape) -> list[Row]:
    """numpy.savetxt writes the header as a comment, and units or a rule may follow it."""
    found, line, by_line = list[Row](), first.line, {row.line: row for row in rows}
    while row := by_line.get(line := line - 1):
        cells = [row.cells[0].lstrip("# "), *row.cells[1:]]
        cells = cells[1:] if len(cells) > shape.width and not cells[0] else cells
        if not re.search(r"[^\W_]", "".join(cells)):
            continue
        if not (len(cells) == shape.width > 1 and all(cells[1:]) and not any(map(is_number, cells))):
            break
        if row.cells[0].startswith("#"):
            found.append(Row(row.line, cells))
    return found


def _numbers_the_columns(rows: list[Row], table: Table) -> bool:
    """pandas calls unnamed columns 0, 1, 2, ..., which could also be a row of data."""
    cells = rows[0].cells
    numbers = [cell for cell in cells if is_number(cell)]
    if len(rows) < 2 or not numbers or numbers != [str(j) for j in range(len(numbers))]:
        return False
    if cells[:2] == ["", "0"] and all(row.cells[0] for row in rows[1:]):
        return True
    if len(numbers) > 2 or (len(numbers) == 2 and all("." in cell for cell in rows[1].cells[:2])):
        raise _ambiguous(rows[0], table)
    return False


def _from_first_value(
    rows: list[Row], start: int, shape: _Shape, table: Table, header: bool | None
) -> list[Row]:
    """The data of a file without a header. A broken first row is kept, to be refused by its line."""
    for i, row in enumerate(rows[:start]):
        if header is False or shape.numbers_in(row) or any(map(is_number, row.cells[:1])):
            return rows[i:]
    if 0 < start < len(rows) and sum(map(bool, rows[start - 1].cells)) > 1:
        above = rows[start - 1]
        if above.line + 1 == rows[start].line:
            raise _misfit(above, shape.width, table)
    return rows[start:]


def _aligned(top: Row, data: list[Row], width: int, table: Table) -> list[str]:
    if len(top.cells) >= width or not any(any(row.cells[width - 1 :]) for row in data):
        return [*top.cells, ""][:width]
    # R's write.table gives the column of row names no cell in the header.
    first = [row.cells[0] for row in data]
    if len(set(first)) < len(first) or any(is_number(c) and not c.isdigit() for c in first) or width < 3:
        raise _misfit(top, width, table)
    return ["", *top.cells]


def _misfit(row: Row, width: int, table: Table) -> DataError:
    fix = f"name every column, give the separator with --sep, or pass over a title with --skip {row.line}"
    return table.error(
        f"{sum(map(bool, row.cells))} names stand above rows of {width} cells; {fix}", row.line
    )


def _ambiguous(row: Row, table: Table) -> DataError:
    problem = f"cannot tell whether {shown(', '.join(row.cells))} is names or data"
    return table.error(f"{problem}; say which with --header or --no-header", row.line)
