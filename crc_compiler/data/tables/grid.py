"""Rows of cells, from a text file or a sheet, made into a table."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crc_compiler.data.replicates import ERROR
from crc_compiler.data.tables.cells import PLUS_MINUS, listed, shown
from crc_compiler.data.tables.header import HEAD_ROWS, Head, Row, find_head, first_rows
from crc_compiler.data.tables.table import ReadOptions, Table, matches
from crc_compiler.errors import DataError

Body = tuple[list[Any], np.ndarray]  # the columns, and the line of each row
Shortcut = Callable[[Head], Body | None] | None
INDEX = "row name"
_NUMBER = r"[-+−]?[\d.,]+(?:[eE][-+]?\d+)?"
_PAIR = rf"^\s*(?P<value>{_NUMBER}){PLUS_MINUS}(?P<bar>{_NUMBER})\s*$"


def fill_table(table: Table, rows: Iterator[Row], options: ReadOptions, shortcut: Shortcut = None) -> Head:
    """Give `table` its columns. `shortcut` may read the data faster, once it is known where they begin."""
    rows = (row for row in rows if any(row.cells) and row.line > options.skip)
    first = list(first_rows(rows))
    head = find_head(first, table, options.header)
    if head.skipped:
        texts = [f"{table.unit} {r.line} ({shown(' '.join(r.cells).strip())})" for r in head.skipped[:4]]
        more = f" and {len(head.skipped) - 4} more" if len(head.skipped) > 4 else ""
        table.note(f"skipped as titles, comments or units: {', '.join(texts)}{more}")
    data = (row for row in chain(first, rows) if row.line >= head.data[0].line)
    columns, table.lines = (shortcut and shortcut(head)) or _collect(table, data, head)
    if head.width == 1 and len(gaps := np.flatnonzero(np.diff(table.lines) > 1)):
        table.note(f"skipped {table.unit} {listed(table.lines[gaps] + 1)}; for a missing value, write NA")
    if head.names is None:
        table.note("found no header, so columns are named by position; --header takes the first row as names")
    name_columns(table, head.names, columns)
    return head


def _collect(table: Table, rows: Iterator[Row], head: Head) -> Body:
    batches, lines, comments = [], [], []
    while chunk := list(islice(rows, 1 + 500_000 // head.width)):
        kept = []
        for row in chunk:
            if row.is_comment and not head.hash_is_data:
                comments.append(row.line)
                continue
            if len(row.cells) < head.width or any(row.cells[head.width :]):
                raise DataError(
                    f"{table.source}, {table.unit} {row.line}: {shown(', '.join(row.cells))} has "
                    f"{len(row.cells)} cells, but other rows have {head.width}; correct or remove it, "
                    "put quotes around text that holds the separator, or give the separator with --sep"
                )
            kept.append(row.cells)
            lines.append(row.line)
        batches.append([pa.array([cells[j] for cells in kept], pa.string()) for j in range(head.width)])
    if comments:
        table.note(f"skipped comments on {table.unit} {listed(comments)}")
    return [pa.chunked_array(parts) for parts in zip(*batches, strict=True)], np.array(lines)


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
