"""Rows of cells, from a text file or a sheet, made into a table."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crc_compiler.data.replicates import ERROR
from crc_compiler.data.tables.cells import PLUS_MINUS, listed, shown
from crc_compiler.data.tables.header import HEAD_ROWS, Head, Row, find_head, first_rows
from crc_compiler.data.tables.table import ReadOptions, Table, matches

INDEX = "row name"
_NUMBER = r"[-+−]?[\d.,]+(?:[eE][-+]?\d+)?"
_PAIR = rf"^\s*(?P<value>{_NUMBER}){PLUS_MINUS}(?P<bar>{_NUMBER})\s*$"
_BLANK_OR_RULE = r"^[\s\pZ]*$|^\s*[+:|]*[-=_]{2}"


class CellBlock(NamedTuple):
    """Rows that have one number of cells, and the line of each."""

    cells: pa.Table
    lines: np.ndarray


def read_head(table: Table, rows: Iterator[Row], options: ReadOptions) -> Head:
    """Find the names and the first data, and note what lies above them."""
    rows = (row for row in rows if any(row.cells) and row.line > options.skip)
    head = find_head(list(first_rows(rows)), table, options.header)
    if head.skipped:
        texts = [f"{table.unit} {r.line} ({shown(' '.join(r.cells).strip())})" for r in head.skipped[:4]]
        more = f" and {len(head.skipped) - 4} more" if len(head.skipped) > 4 else ""
        table.note(f"skipped as titles, comments or units: {', '.join(texts)}{more}")
    return head


def fill_table(table: Table, head: Head, blocks: Sequence[CellBlock]) -> set[int]:
    """Give `table` its columns, and return the lines of blank rows. `blocks` begin with the first data."""
    blanks, comments = _skipped_lines(table, head, blocks)
    blocks = [block for block in blocks if block.cells.num_columns >= head.width]
    cells = pa.concat_tables(block.cells.select(range(head.width)) for block in blocks)
    lines = np.concatenate([block.lines for block in blocks])
    if len(blocks) > 1:
        cells, lines = cells.take(np.argsort(lines)), np.sort(lines)
    if not (is_data := np.isin(lines, blanks + comments, invert=True)).all():
        cells, lines = cells.filter(is_data), lines[is_data]
    table.lines = lines
    if comments:
        table.note(f"skipped comments on {table.unit} {listed(comments)}")
    if head.width == 1 and len(gaps := np.flatnonzero(np.diff(table.lines) > 1)):
        table.note(f"skipped {table.unit} {listed(table.lines[gaps] + 1)}; for a missing value, write NA")
    if head.names is None:
        table.note("found no header, so columns are named by position; --header takes the first row as names")
    name_columns(table, head.names, cells.columns)
    return set(blanks)


def _skipped_lines(table: Table, head: Head, blocks: Sequence[CellBlock]) -> tuple[list[int], list[int]]:
    """The lines of blank rows and comments. Any other row that does not fit the header is refused."""
    blanks, comments = [], []
    for row in sorted(row for block in blocks for row in _doubtful_rows(block, head.width)):
        if not any(row.cells):
            blanks.append(row.line)
        elif row.is_comment and not head.hash_is_data:
            comments.append(row.line)
        elif len(row.cells) < head.width or any(row.cells[head.width :]):
            raise table.error(
                f"{shown(', '.join(row.cells))} has {len(row.cells)} cells, but other rows have "
                f"{head.width}; correct or remove it, put quotes around text that holds the separator, "
                "or give the separator with --sep",
                row.line,
            )
    return blanks, comments


def _doubtful_rows(block: CellBlock, width: int) -> Iterator[Row]:
    """The rows that may be no data. Arrow finds them, since Python is too slow to look at every row."""
    cells, lines = block
    if cells.num_columns == width:
        rows = np.arange(len(lines))
        for column in cells.columns:
            rows = rows[np.asarray(pc.match_substring_regex(column.take(rows), _BLANK_OR_RULE))]
            if not len(rows):
                break
        comments = np.flatnonzero(pc.match_substring_regex(cells[0], r"^\s*(#|```)"))
        rows = np.union1d(rows, comments)
        if not len(rows):
            return
        cells, lines = cells.take(rows), lines[rows]
    for line, *row in zip(lines.tolist(), *cells.to_pydict().values(), strict=True):
        yield Row(line, [cell.strip() for cell in row])


def name_columns(table: Table, names: Sequence[str] | None, columns: Sequence[Any]) -> None:
    """Name the columns, leave out blank ones that have no name, and mark a saved index."""
    table.named = names is not None
    given = [name.strip() for name in names or [""] * len(columns)]
    used = [bool(name) or not matches(c, r"^\s*$", pc.all) for name, c in zip(given, columns, strict=True)]
    if table.named and True in used and not given[first := used.index(True)]:
        # Fractions are measurements, even when their name is lost.
        given[first] = "" if matches(columns[first], r"^\s*-?\d*[.,]\d+\s*$", pc.any) else INDEX
    if not table.named:  # positions must stay those that the user counts
        used = np.logical_or.accumulate(used[::-1])[::-1].tolist()
    kept = _told_apart(table, [name or str(j + 1) for j, name in enumerate(given) if used[j]])
    if table.named and (nameless := [name for name in kept if name.isdigit() and name not in given]):
        table.note(f"column {listed(nameless)} has no name in the header, so it goes by its position")
    table.columns = dict(zip(kept, compress(columns, used), strict=True))
    for name in kept:
        _split_off_bars(table, name)
    table.index = [name for name in table.columns if name in table.index or is_index(table, name)]
    if table.index:
        table.note(f"column {listed(table.index)} is a saved index, so it is no feature")


def _told_apart(table: Table, names: list[str]) -> list[str]:
    """A name such as err that follows several columns belongs to each of them."""
    repeated = [name for name, count in Counter(names).items() if count > 1]
    longer, owner = [], ""
    for name in names:
        longer.append(f"{owner} {name}" if name in repeated else name)
        owner = owner if name in repeated else name
    if repeated:
        problem = f"more than one column is called {listed(repeated)}"
        if names[0] in repeated or len(set(longer)) < len(longer):
            raise table.error(f"{problem}; rename them, or use --no-header if the first row is data")
        table.note(f"{problem}, so they are now {listed(name for name in longer if name not in names)}")
    return longer


def _split_off_bars(table: Table, name: str) -> None:
    """A column of cells such as 5.09 ± 0.29 becomes two."""
    column, bars = table.columns[name], ERROR.format(name)
    if matches(column[:HEAD_ROWS], _PAIR, pc.any) and bars not in table.columns:
        is_unclear = pc.match_substring_regex(column, r"^[^eE]*\d[eE][-+]?\d+\s*$")  # is the e for both?
        parts = pc.extract_regex(pc.if_else(is_unclear, None, column), _PAIR)
        table.columns[name] = pc.coalesce(pc.struct_field(parts, "value"), column.cast(pa.string()))
        table.columns[bars] = pc.struct_field(parts, "bar")
        table.bars.append(bars)
        table.note(f"column {shown(name)} holds each value ± its error bar, which is now {shown(bars)}")


def is_index(table: Table, name: str) -> bool:
    if re.fullmatch(rf"{INDEX}|Unnamed: 0(\.\d+)?|__index_level_\d+__|rownames|\.\.\.1", name):
        return True
    return name.lower() in ("index", "level_0") and counts_rows(table.try_numbers(name)[0])


def counts_rows(values: np.ndarray) -> bool:
    return values[0] in (0, 1) and np.array_equal(values, values[0] + np.arange(len(values)))
