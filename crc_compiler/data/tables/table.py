"""A table as it was saved. Cells stay as spelled until a column is asked for as numbers or as text."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crc_compiler.data.limit_cells import LIMIT
from crc_compiler.data.suspects import fill_values
from crc_compiler.data.tables.cells import (
    LONG_INTEGER,
    MISSING,
    WITH_BAR,
    ZERO_FRACTION,
    folded,
    is_number,
    listed,
    number_pattern,
    shown,
)  # fmt: skip
from crc_compiler.errors import DataError, did_you_mean

LIBSVM_TARGET = "label"
MOST_DENSE_CELLS = 5_000_000
_TICKS_A_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_CODE = re.compile(r"(?i)[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]{1,3})?|inf|infinity)")
_NO_LIMITS = "only features and a regression's target may be limits"
EXACT_FLOATS = 2.0**53  # from here on, neighbouring integers share a float


def for_each_column(convert: Callable[[str], Any], names: Collection[str]) -> dict[str, Any]:
    """Arrow converts one column on one core, but lets other threads run meanwhile."""
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        return dict(zip(names, pool.map(convert, names), strict=True))


def matches(cells: Any, pattern: str, how_many: Callable[[Any], Any]) -> bool:
    """Whether these are text, and `pc.any` or `pc.all` of them match."""
    is_text = cells.type in (pa.string(), pa.large_string())
    return is_text and bool(how_many(pc.match_substring_regex(cells, pattern)).as_py())


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about a file; None leaves it to be worked out."""

    sheet: str | int | None = None
    na: Sequence[str] = ()
    header: bool | None = None
    sep: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    skip: int = 0
    first_index: int | None = None  # of a LIBSVM file

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DataError(f"the decimal mark cannot be {shown(self.decimal)}; give --decimal . or ,")
        if self.skip < 0:
            raise DataError(f"cannot skip {self.skip} lines; give --skip a number from 0 up")


@dataclass
class Table:
    source: str
    columns: dict[str, Any] = field(default_factory=dict)  # Arrow arrays; for `sparse`, indices there
    lines: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    named: bool = True  # without a header, the names are the positions "1", "2", ...
    unit: str = "line"
    decimal: str | None = None
    na: Sequence[str] = ()
    index: Sequence[str] = ()  # columns that only number or name the rows
    bars: list[str] = field(default_factory=list)  # columns that were split off from cells with ±
    sparse: Any = None  # the features of a LIBSVM file, as a CSC matrix
    first_index: int | None = None  # its first feature's, if that is known
    notes: list[str] = field(default_factory=list)
    blank_lines: list[int] = field(default_factory=list)  # skipped, though written as rows of empty cells
    unreadable: dict[str, str] = field(default_factory=dict)  # column -> the error, if it is ever used
    in_seconds: bool = True  # otherwise a duration counts in the unit that the file stores it in

    def with_blank_rows(self) -> "Table":
        """The table with those rows too."""
        lines = np.append(self.lines, self.blank_lines).astype(int)
        order = np.argsort(lines)
        rows = pa.array(order, mask=order >= len(self.lines))
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, lines=lines[order], blank_lines=[])

    @property
    def stays_sparse(self) -> bool:
        cells = len(self.lines) * len(self.columns)
        return self.sparse is not None and cells > max(MOST_DENSE_CELLS, 2 * self.sparse.nnz)

    def place(self, row: int, name: str) -> str:
        return f"{self.source}, {self.unit} {self.lines[row]}, column {shown(name)}"

    def error(self, message: str, line: int | None = None) -> DataError:
        place = f"{self.source}, {self.unit} {line}" if line else self.source
        return DataError(f"{place}: {message}")

    def cell_error(self, row: int, name: str, problem: str) -> DataError:
        cell = self.spelled(name)[row].as_py()
        return DataError(f"{self.place(row, name)}: {shown(cell) if cell else 'an empty cell'} {problem}")

    def note(self, message: str) -> None:
        if (note := f"{self.source}: {message}") not in self.notes[-1:]:
            self.notes.append(note)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.columns:
            spellings.setdefault(folded(name), []).append(name)
        return spellings

    def lookup(self, name: str) -> str | None:
        """The column of this name, whatever its letter case and spaces."""
        found = [name] if name in self.columns else self._spellings.get(folded(name), [])
        if len(found) > 1:
            raise DataError(f"{self.source}: {shown(name)} could be {listed(found)}; spell it exactly")
        return found[0] if found else None

    def find(self, name: str) -> str:
        """The column that the user means by a name, or by a position from 1."""
        if found := self.lookup(name):
            return found
        names = list(self.columns)
        by_position = re.fullmatch("[0-9]{1,9}", name) and not any(map(str.isdigit, names))
        if by_position and 1 <= int(name) <= len(names):
            return names[int(name) - 1]
        hint = did_you_mean(name, names[:5000]) or f"; the columns are {listed(names, 20)}"
        if not self.named:
            hint += " (no header was found: give a position, or --header if the first row holds names)"
        raise DataError(f"{self.source} has no column {shown(name)}{hint}")

    def find_all(self, entries: Iterable[str]) -> list[str]:
        """Each entry is a column, a range of positions such as 2-10, or a list of those with commas."""
        found: list[str] = []
        for entry in entries:
            for part in [entry] if self.lookup(entry) else map(str.strip, entry.split(",")):
                ends = None if self.lookup(part) else re.fullmatch("([0-9]{1,9})-([0-9]{1,9})", part)
                span = range(int(ends[1]), int(ends[2]) + 1) if ends else ()
                found += [self.find(str(each)) for each in span or [part]]
        return found

    def is_duration(self, name: str) -> bool:
        column = self.columns[name]
        return not isinstance(column, int) and pa.types.is_duration(column.type)

    def cells(self, name: str) -> Any:
        """The column, in a type that does not depend on how the file happens to store it."""
        if name in self.unreadable:
            raise DataError(self.unreadable[name])
        column = self.columns[name]
        if isinstance(column, int):
            return pa.array(self.sparse[:, [column]].toarray().ravel())
        if pa.types.is_decimal(column.type):  # Arrow's cast to float does not give the nearest one
            return pc.cast(column, pa.string())
        if self.is_duration(name) and self.in_seconds:
            ticks = pc.cast(pc.cast(column, pa.int64()), pa.float64(), safe=False)
            return pc.divide(ticks, _TICKS_A_SECOND[column.type.unit])
        return column

    def spelled(self, name: str) -> Any:
        """The cells as text, without stray spaces."""
        try:
            text = pc.cast(self.cells(name), pa.string()).fill_null("")
        except pa.ArrowException:
            raise self.error(f"column {shown(name)} holds neither numbers nor text; use --ignore") from None
        return pc.utf8_trim_whitespace(text)

    def text(self, name: str) -> Any:
        """The cells as text, with null for a missing value."""
        text = self.spelled(name)
        codes = pa.array([*MISSING, *(code.strip().lower() for code in self.na)])
        absent = np.asarray(pc.is_in(pc.utf8_lower(text), codes))
        if self._numeric_codes:
            absent = absent | self._is_code(name, self._parsed(text))
        if pa.types.is_temporal(self.cells(name).type):  # Arrow writes as many digits as the unit has
            text = pc.replace_substring_regex(text, ZERO_FRACTION, r"\1\2\3")
        return pc.if_else(absent, None, text)

    def try_numbers(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The values, with NaN where there is none, and the rows that hold something else than a number."""
        cells = self.cells(name)
        try:
            # With a decimal comma, the plain cast would read 1.234 a thousand times too small.
            if self.decimal != ",":
                values = np.asarray(pc.cast(cells, pa.float64(), safe=False))
                if self._numeric_codes:
                    values = np.where(self._is_code(name, values), np.nan, values)
                return values, np.empty(0, int)
        except pa.ArrowException:
            pass
        text = self.text(name)
        values = self._parsed(text)
        return values, np.flatnonzero(np.isnan(values) & np.asarray(text.is_valid()))

    def numbers(self, name: str, text_hint: str = "", limit_hint: str = _NO_LIMITS) -> np.ndarray:
        """The values, with NaN for a missing one. The hints are the ways out for text and for limits."""
        values, others = self.try_numbers(name)
        if not len(others):
            self.mention_fill_values(name, values)
            return values
        self.refuse_limits(name, others, limit_hint, text_hint)
        cell = self.spelled(name)[others[0]].as_py()
        fix = "write a plain number, or count it as missing with --na"
        if WITH_BAR.match(cell):
            fix = "it seems to be a value and its error bar: write all as 5.09 ± 0.29, or use two columns"
        elif is_number(cell):
            fix = "it depends on the decimal mark: use one mark throughout, and give --decimal . or ,"
        elif folded(cell) == folded(name):
            fix = "the header is repeated here; remove this row"
        elif text_hint and len(others) > np.isfinite(values).sum():
            fix = text_hint
        elif others.tolist() == [0]:
            fix += "; if this row holds units, put them in brackets"
        raise self.cell_error(others[0], name, f"is not a number; {fix}")

    def refuse_limits(self, name: str, others: np.ndarray, fix: str, text_hint: str = "") -> None:
        """Raise for the first limit in the rows `others`, unless the column is one of ordinary text."""
        cells = self.spelled(name).take(others)
        limits = np.flatnonzero(pc.match_substring_regex(cells, LIMIT))
        has_numbers = len(others) < len(self.text(name).drop_null())
        if not len(limits) or (len(limits) < len(others) and not has_numbers):
            return
        if text_hint and not has_numbers:
            fix += f". If these are categories, {text_hint}"
        problem = f"is a limit, not a measured value ({len(limits):,} in this column)"
        raise self.cell_error(others[limits[0]], name, f"{problem}; {fix}")

    def mention_fill_values(self, name: str, values: np.ndarray) -> None:
        for code in fill_values(values):
            rows = np.flatnonzero(values == code)
            spelled = self.spelled(name)[rows[0]].as_py()
            self.notes.append(
                f"{self.place(rows[0], name)}: {spelled} looks like a code for a missing value, but counts "
                f"as a number, in {len(rows):,} of {len(values):,} rows; if it is a code, add --na {spelled}"
            )

    @property
    def _numeric_codes(self) -> list[Decimal]:
        codes = (code.strip().replace(self.decimal or ".", ".").replace("−", "-") for code in self.na)
        return [Decimal(code) for code in codes if _CODE.fullmatch(code)]

    def _is_code(self, name: str, values: np.ndarray) -> np.ndarray:
        """Which of a column's values `na` names, compared as precisely as the column holds them."""
        kind, codes = self.cells(name).type, self._numeric_codes
        if pa.types.is_floating(kind):
            precision = f"f{kind.byte_width}"
            with np.errstate(over="ignore"):
                rounded = np.array(codes, float).astype(precision)
                return np.isin(values.astype(precision), rounded)
        found = np.isin(values, np.array(codes, float))
        if len(rows := np.flatnonzero(found & (np.abs(values) >= EXACT_FLOATS))):
            cells = self.spelled(name).take(rows).to_pylist()
            found[rows] = [not re.match(LONG_INTEGER, cell) or Decimal(cell) in codes for cell in cells]
        return found

    def _parsed(self, text: Any) -> np.ndarray:
        text = pc.if_else(pc.match_substring_regex(text, number_pattern(self.decimal)), text, None)
        text = pc.replace_substring_regex(pc.replace_substring(text, "−", "-"), "[dD]", "e")
        text = pc.replace_substring_regex(text, f"[^-+0-9a-zA-Z{self.decimal or '.'}]", "")
        return np.asarray(pc.cast(pc.replace_substring(text, ",", "."), pa.float64()))
