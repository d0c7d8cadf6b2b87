"""Opening a file, telling its format by its content, and reading each format but CSV."""

import bz2
import gzip
import io
import lzma
import re
import sys
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from crc_compiler.data.tables.cells import shown
from crc_compiler.data.tables.delimited import read_delimited
from crc_compiler.data.tables.excel import UNSAVED, UNSAVED_FIX, sheet_cells
from crc_compiler.data.tables.grid import CellBlock, fill_table, name_columns, read_head
from crc_compiler.data.tables.header import Row
from crc_compiler.data.tables.table import LIBSVM_TARGET, ReadOptions, Table
from crc_compiler.errors import DataError
from crc_compiler.files import StrPath, decoded

UNPACKERS: dict[bytes, Any] = {rb"\x1f\x8b": gzip, rb"BZh\d1AY": bz2, rb"\xfd7zXZ": lzma}
LIBSVM_LINE = re.compile(rb"(?m)^[ \t]*[-+.\deE]+([ \t]+qid:\d+)?([ \t]+\d+:[-+.\deE]+)+[ \t]*(#.*)?$")
MOST_LIBSVM_FEATURES = 5_000_000
SAVE = "save it as CSV, .xlsx or Parquet"
# How other formats begin. Taken for text, their headers would give wrong names or rows.
UNREAD = {
    "an ARFF file": rb"(?i)(?:\s*%.*\n)*+\s*@relation\b",
    "an IPAC table": rb"(?:\\.*\n|\s)*+(?:\|.*\|\s*\n){1,4} [^|\n]*\d[^|\n]*(?:\n|\Z)",
    "a CDS table": rb"(?s:.*\n)?Byte-by-byte Description",
    "a FITS file": rb"SIMPLE  =",
    "XML or HTML": rb"(?i)\s*<(?:\?xml|!doctype|html|table|votable)",
    "JSON": rb'[\s\[]*\{\s*"',
}


def load_table(source: StrPath, options: ReadOptions | None = None, row_group: int | None = None) -> Table:
    """Read a file, or standard input for `-`, or one row group of a Parquet file."""
    options = options or ReadOptions()
    name = "standard input" if source == "-" else str(source)
    table = Table(name, unit="row", decimal=options.decimal, na=options.na)
    if row_group is not None:
        _read_parquet(source, table, row_group)
        return table
    data = _content(source, name)
    if data.startswith(b"PK\3\4"):
        _read_excel(data, table, options)
    elif options.sheet is not None:
        raise DataError(f"{name} is no Excel (.xlsx) file, so it has no sheets; leave out --sheet")
    elif data.startswith(b"PAR1") and b"\0" in data:
        _read_parquet(pa.BufferReader(data), table)
    elif data.startswith(b"\x93NUMPY"):
        _read_npy(data, table)
    else:
        for kind, start in UNREAD.items():
            if not options.skip and re.match(start, data[:20_000].removeprefix(b"\xef\xbb\xbf")):
                raise DataError(f"{name} is {kind}, which is not read; {SAVE}, or --skip its header")
        table.unit = "line"
        data = _as_utf8(data, table, options.encoding)
        first = re.search(rb"(?m)^[ \t]*[^#\s].*\s\d+:.*", data[:1_000_000])
        is_headless = first and not re.search(rb"(?m)^[ \t]*[^-+#.\d\s]", data[: first.start()])
        if first and is_headless and not options.sep and LIBSVM_LINE.match(data, first.start()):
            _read_libsvm(data, table, options.first_index)
        else:
            read_delimited(data, table, options)
    if not len(table.lines) or not table.columns:
        raise DataError(f"{name} has no rows of data; check how it was saved")
    return table


def _content(source: StrPath, name: str) -> bytes:
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {name}: {getattr(error, 'strerror', error)}; check the path") from None
    for magic, module in UNPACKERS.items():
        if re.match(magic, data):
            with readable_as("a compressed file", name):
                return module.decompress(data)
    return data


def _as_utf8(data: bytes, table: Table, encoding: str | None) -> bytes:
    """With composed accents and one kind of line end."""
    try:
        text, remark = (data.decode(encoding), None) if encoding else decoded(data)
    except (UnicodeError, LookupError):
        tried = shown(encoding) if encoding else "Unicode or Windows-1252"
        raise table.error(f"this is not a table in {tried}; give its --encoding, or {SAVE}") from None
    if remark:
        table.note(f"{remark}; --encoding chooses another")
    text = unicodedata.normalize("NFC", text.replace("\ufeff", ""))
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    if (control := re.search(r"[\x01-\x08\x0e-\x19]", text[:4096])) or "\0" in text:
        line = text.count("\n", 0, control.start() if control else text.index("\0")) + 1
        fix = f"remove it, give the file's --encoding, or {SAVE}"
        raise table.error(f"with a NUL or control character, this is not a table; {fix}", line)
    return text.encode()


@contextmanager
def readable_as(kind: str, name: str) -> Iterator[None]:
    """The libraries raise errors of every type on a damaged file."""
    try:
        yield
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"cannot read {name} as {kind}: {shown(error)}; save it again, or as CSV") from None


def _read_excel(data: bytes, table: Table, options: ReadOptions) -> None:
    with readable_as("an Excel workbook", table.source), warnings.catch_warnings(action="ignore"):
        grid = sheet_cells(data, table, options)
    width = max(map(len, grid), default=0)
    grid = [row + [""] * (width - len(row)) for row in grid]
    head = read_head(table, (Row(i, row) for i, row in enumerate(grid, 1)), options)
    first = head.data[0].line
    cells = pa.table({str(j): column for j, column in enumerate(zip(*grid[first - 1 :], strict=True))})
    fill_table(table, head, [CellBlock(cells, first + np.arange(len(cells)))])
    if UNSAVED in (head.names or ()):
        raise table.error(f"a column's name is a formula with no saved value; {UNSAVED_FIX}", head.line)
    for name, column in table.columns.items():
        if unsaved := pc.indices_nonzero(pc.equal(column, UNSAVED)).to_pylist():
            table.unreadable[name] = (
                f"{table.place(unsaved[0], name)}: the formula has no saved value ({len(unsaved):,} in this "
                f"column have none); {UNSAVED_FIX}"
            )


def _read_parquet(source: Any, table: Table, row_group: int | None = None) -> None:
    with readable_as("Parquet", table.source), pq.ParquetFile(source) as file:
        content = file.read() if row_group is None else file.read_row_group(row_group)
        before = sum(file.metadata.row_group(i).num_rows for i in range(row_group or 0))
        saved = (content.schema.pandas_metadata or {}).get("index_columns", [])
        table.lines, table.decimal = before + 1 + np.arange(content.num_rows), None
        table.index = [name for name in saved if isinstance(name, str)]
        for index in (entry for entry in saved if isinstance(entry, dict)):  # a range, which has no column
            is_whole = len(range(index["start"], index["stop"], index["step"])) == file.metadata.num_rows
            if is_whole and isinstance(index["name"], str) and index["name"] not in content.column_names:
                numbers = pa.array(index["start"] + index["step"] * (table.lines - 1))
                content, table.index = content.append_column(index["name"], numbers), [index["name"]]
    if content.num_rows and content.num_columns:
        names = [name.strip() or f"Unnamed: {j}" for j, name in enumerate(content.column_names)]
        name_columns(table, names, content.columns)


def _read_npy(data: bytes, table: Table) -> None:
    with readable_as("a .npy array of numbers", table.source):
        array = np.load(io.BytesIO(data), allow_pickle=False)
        if array.ndim > 2 or array.dtype.kind == "c":
            raise table.error(f"it holds a {array.dtype} array of shape {array.shape}; save a real table")
        array = np.atleast_1d(array).astype(array.dtype.newbyteorder("="), copy=False)
        names = array.dtype.names
        columns = [pa.array(c) for c in ([array[n] for n in names] if names else np.atleast_2d(array.T))]
    table.lines, table.decimal = 1 + np.arange(len(array)), None
    if array.size:
        name_columns(table, names, columns)


def _read_libsvm(data: bytes, table: Table, first_index: int | None) -> None:
    from sklearn.datasets import load_svmlight_file

    def parsed(lines: list[bytes]) -> Any:
        try:
            matrix = load_svmlight_file(io.BytesIO(b"\n".join(lines)), zero_based=True)[0]
        except (ValueError, OverflowError):
            return None
        return matrix if np.isfinite(matrix.data).all() and matrix.shape[1] <= MOST_LIBSVM_FEATURES else None

    rows = {i: line for i, line in enumerate(data.split(b"\n"), 1) if line.split(b"#", 1)[0].strip()}
    if (matrix := parsed(list(rows.values()))) is None:
        number = next(i for i, line in rows.items() if parsed([line]) is None)
        fix = f"write a label, then INDEX:NUMBER pairs with rising indices below {MOST_LIBSVM_FEATURES:,}"
        raise table.error(f"{shown(rows[number].decode())} is not LIBSVM; {fix}", number)
    table.sparse, table.lines, table.named, table.decimal = matrix.tocsc(), np.array(list(rows)), False, None
    if first_index and 0 in matrix.indices:
        raise table.error("it holds the index 0; leave out --first-index")
    table.first_index = 0 if 0 in matrix.indices else first_index
    table.columns = {str(j): j for j in range(table.first_index != 0, matrix.shape[1])}
    labels = [line.split(b"#", 1)[0].split(None, 1)[0].decode() for line in rows.values()]
    table.columns[LIBSVM_TARGET] = pa.array(labels)
