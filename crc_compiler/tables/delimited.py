"""CSV and its relatives: the encoding, the separator and the decimal mark."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from crc_compiler.errors import DataError
from crc_compiler.tables.grid import Body, fill_table
from crc_compiler.tables.header import COMMENT, Head, Row, first_rows, usual_width
from crc_compiler.tables.spelling import guess_decimal, is_number, shown
from crc_compiler.tables.table import ReadOptions, Table

SEPARATORS = "\t;|, "  # the rarer in ordinary text, the earlier
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " ", "comma": ",", "semicolon": ";"}
END = "\0"  # fed after the last line: an unclosed quote swallows it


def as_utf8(data: bytes, table: Table, encoding: str | None) -> bytes:
    """UTF-8 with composed accents, no byte order mark, no NULs and one kind of line end."""
    if encoding or not data.isascii() or b"\0" in data[:4]:
        chosen = encoding or _guess_encoding(data, table)
        try:
            data = unicodedata.normalize("NFC", data.decode(chosen).replace("\ufeff", "")).encode()
        except (ValueError, LookupError):
            raise DataError(
                f"{table.source} cannot be read as {shown(chosen)} text; name its encoding with --encoding, "
                "or save it as CSV, Excel (.xlsx) or Parquet"
            ) from None
    if re.search(rb"[\x01-\x08\x0e-\x19]", data[:4096]):
        raise DataError(f"{table.source} is not a table that can be read; save it as CSV, .xlsx or Parquet")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data.replace(b"\0", b"") if b"\0" in data else data


def _guess_encoding(data: bytes, table: Table) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in data[:2]:
        return "utf-16-le" if data[0] else "utf-16-be"
    try:
        data.decode()
    except UnicodeDecodeError:
        table.note("it is not UTF-8, so it was read as Windows-1252; --encoding chooses another")
        return "cp1252"
    return "utf-8"


def read_delimited(data: bytes, table: Table, options: ReadOptions) -> None:
    sep = SEPARATOR_NAMES.get(options.sep or "", options.sep)
    if told := re.match(rb'"?sep=([\t -~])"?\1*\n', data):  # Excel's hint
        sep, data = sep or told[1].decode(), data[told.end() - 1 :]
    if sep is not None and (len(sep) != 1 or sep in '"\r\n\0' or not sep.isascii()):
        raise DataError(f"the separator cannot be {shown(sep)}; give --sep one character, 'tab' or 'space'")
    chosen = sep or max(SEPARATORS, key=lambda candidate: _merit(data, candidate, options.skip))
    rows = _rows(data, chosen, table, options.skip)
    head = fill_table(table, rows, options, lambda head: _regular_body(data, chosen, head))
    first_line = table.lines[0] if head.skipped or head.names is None else _first_line(data, chosen)
    table.blank_lines = [line for line in _blank_lines(data, chosen) if line > first_line]
    cells = [cell for row in head.data for cell in row.cells]
    table.decimal = options.decimal or guess_decimal(cells)
    if table.decimal is None and chosen == ";" and any("." in cell and is_number(cell) for cell in cells):
        table.note("the point in numbers such as 1.234 was read as a decimal point; if not, use --decimal ,")


def _first_line(data: bytes, sep: str) -> int:
    """The first that has a cell."""
    return data.count(b"\n", 0, len(data) - len(data.lstrip(f' \n"{sep}'.encode()))) + 1


def _blank_lines(data: bytes, sep: str) -> Iterator[int]:
    """Those of separators alone, or of "" in a single column, as a row of missing values is saved."""
    line, position = 1, 0
    for found in re.finditer(
        rb'\n(?:""|%b+)(?=\n|\Z)' % re.escape(sep.encode()), data if sep != " " else b""
    ):
        line, position = line + data.count(b"\n", position, found.end()), found.end()
        yield line


def _merit(data: bytes, sep: str, skip: int) -> tuple[bool, bool]:
    """Whether `sep` splits the rows, and whether that gives numbers."""

    def readable() -> Iterator[Row]:
        with suppress(DataError):  # the rows before a fault are evidence enough
            yield from (row for row in _rows(data, sep, Table("", {}, np.empty(0)), skip) if any(row.cells))

    rows = first_rows(readable())
    rows = [row for row in rows if not row.is_comment] or rows
    splits = usual_width(rows) > 1
    return splits, splits and any(is_number(cell) for row in rows[len(rows) // 2 :] for cell in row.cells)


def _rows(data: bytes, sep: str, table: Table, skip: int) -> Iterator[Row]:
    def prepared(number: int, line: str) -> str:
        if number <= skip:
            return "\n"
        if COMMENT.match(line) and line.count('"') % 2:
            line = line.replace('"', "")
        return line.replace("\t", " ").strip() + "\n" if sep == " " else line

    lines = (prepared(number, line.decode()) for number, line in enumerate(io.BytesIO(data), 1))
    reader = csv.reader(chain(lines, [END]), delimiter=sep, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            if cells == [END]:
                return
            if cells and cells[-1].endswith(END):
                break
            if reader.line_num > start:
                table.note(f"lines {start} to {reader.line_num} are one row, because a quote spans them")
            yield Row(start, [cell.strip() for cell in cells])
            start = reader.line_num + 1
    except csv.Error:
        pass
    raise DataError(
        f"{table.source}, line {start}: a quote is never closed, or a cell is far too long; correct it"
    )


def _regular_body(data: bytes, sep: str, head: Head) -> Body | None:
    """The data by Arrow's fast reader, provided that each line is one row and none needs a second look."""
    start, end = 0, len(data)
    for _ in range(head.data[0].line - 1):
        start = data.index(b"\n", start) + 1
    while data[end - 1] in f"\n{sep}".encode() and not data[data.rfind(b"\n", 0, end) + 1 : end].strip(
        sep.encode()
    ):
        end = data.rfind(b"\n", 0, end)
    has_quotes = data.find(b'"', start) >= 0
    if has_quotes and (data.count(b'"', start, end) % 2 or (sep != " " and f'{sep} "'.encode() in data)):
        return None
    if sep == " " and (b"  " in data or b"\t" in data):
        return None
    names = [str(j) for j in range(head.width)]
    try:
        body = pyarrow.csv.read_csv(
            pa.py_buffer(data)[start:end],
            pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 22),
            pyarrow.csv.ParseOptions(delimiter=sep, newlines_in_values=has_quotes, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    if has_quotes and body.num_rows != data.count(b"\n", start, end) + 1:
        return None
    if not head.hash_is_data and pc.any(pc.match_substring_regex(body[0], r"^\s*(#|```)")).as_py():
        return None
    blank = np.ones(body.num_rows, bool)
    for column in body.columns:
        if blank.any():
            blank &= np.asarray(pc.equal(pc.utf8_trim_whitespace(column), ""))
    lines = head.data[0].line + np.flatnonzero(~blank)
    return (body.filter(~blank) if blank.any() else body).columns, lines
