"""Rows of cells, from a text file or a sheet, made into a table."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from crc_compiler.errors import DataError
from crc_compiler.tables.header import Head, Row, find_head, first_rows
from crc_compiler.tables.spelling import listed, shown
from crc_compiler.tables.table import ReadOptions, Table

Body = tuple[list[Any], np.ndarray]  # the columns, and the line of each row
INDEX = "row name"


def fill_table(
    table: Table,
    rows: Iterator[Row],
    options: ReadOptions,
    shortcut: Callable[[Head], Body | None] | None = None,
) -> Head:
    """Give `table` its columns. `shortcut` may read the data faster, once it is known where they begin."""
    rows = (row for row in rows if any(row.cells) and row.line > options.skip)
    first = first_rows(rows)
    head = find_head(first, table.source, options.header)
    if head.skipped:
        texts = (
            f"{table.unit} {row.line} ({shown(' '.join(row.cells).strip())})" for row in head.skipped[:4]
        )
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
    used = [
        bool(name) or not _all_match(column, r"^\s*$") for name, column in zip(given, columns, strict=True)
    ]
    if table.named and True in used and not given[first := used.index(True)]:
        # Fractions are measurements, even when their name is lost.
        is_measured = pc.any(pc.match_substring_regex(columns[first], r"^\s*-?\d*[.,]\d+\s*$")).as_py()
        given[first] = "" if is_measured else INDEX
    if not table.named:  # positions must stay those that the user counts
        used = [any(used[j:]) for j in range(len(used))] if not used[-1] else [True] * len(used)
    kept = [(name or str(j + 1), columns[j]) for j, name in enumerate(given) if used[j]]
    if repeated := [name for name, count in Counter(name for name, _ in kept).items() if count > 1]:
        raise DataError(
            f"{table.source}: more than one column is called {listed(repeated)}; rename them, "
            "or use --no-header if the first row is data"
        )
    table.columns = dict(kept)
    table.index = [name for name in table.columns if name in table.index or _is_index(table, name)]
    if table.index:
        table.note(f"column {listed(table.index)} is a saved index, so it is no feature")


def _all_match(column: Any, pattern: str) -> bool:
    is_text = pa.types.is_string(column.type)
    return is_text and all(pc.all(pc.match_substring_regex(c, pattern)).as_py() for c in (column[:1], column))


def _is_index(table: Table, name: str) -> bool:
    if re.fullmatch(rf"{INDEX}|Unnamed: 0(\.\d+)?|__index_level_\d+__|rownames|\.\.\.1", name):
        return True
    return name.lower() in ("index", "level_0") and counts_rows(table.try_numbers(name)[0])


def counts_rows(values: np.ndarray) -> bool:
    return values[0] in (0, 1) and np.array_equal(values, values[0] + np.arange(len(values)))
