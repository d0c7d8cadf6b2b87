"""CSV and its relatives: the separator, quotes, comments and the decimal mark."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from crc_compiler.data.tables.cells import PLUS_MINUS, guess_decimal, is_missing, is_number, shown
from crc_compiler.data.tables.grid import Body, fill_table
from crc_compiler.data.tables.header import COMMENT, Head, Row, first_rows, is_title, usual_width
from crc_compiler.data.tables.table import ReadOptions, Table, matches
from crc_compiler.errors import DataError

SEPARATORS = "\t;|, "  # the rarer in ordinary text, the earlier
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " ", "comma": ",", "semicolon": ";"}
END = "\0"  # fed after the last line: an unclosed quote swallows it
REMARK = re.compile(r" #(?![0-9A-Z]|[0-9a-f]{6}\b)")  # but not #12, #N/A or a colour


def read_delimited(data: bytes, table: Table, options: ReadOptions) -> None:
    sep = SEPARATOR_NAMES.get(options.sep or "", options.sep)
    if told := re.match(rb'"?sep=([\t -~])"?\1*\n', data):  # Excel's hint
        sep, data = sep or told[1].decode(), data[told.end() - 1 :]
    if sep is not None and (len(sep) != 1 or sep in '"\r\n\0' or not sep.isascii()):
        raise DataError(f"the separator cannot be {shown(sep)}; give --sep one character, 'tab' or 'space'")
    sep = sep or _separator(data, table, options.skip)
    rows = _rows(data, sep, table, options.skip)
    head = fill_table(table, rows, options, partial(_regular_body, data, sep, table))
    if sep == " " and head.names and options.header is None and is_title(head.names):
        table.note(f"took line {head.line} as names; if it is a title, use --skip {head.line}")
    above = table.lines[0] if head.skipped else head.line
    table.blank_lines = sorted({line for line in table.blank_lines if line > above})
    cells = [cell for row in head.data for cell in row.cells]
    table.decimal = options.decimal or guess_decimal(cells)
    if table.decimal is None and sep == ";" and any("." in cell and is_number(cell) for cell in cells):
        table.note("the point in numbers such as 1.234 was read as a decimal point; if not, use --decimal ,")


def _separator(data: bytes, table: Table, skip: int) -> str:
    merits = {sep: _merit(data, sep, skip) for sep in SEPARATORS}
    best = max(merits, key=lambda sep: merits[sep][:3])
    rival = max(merits, key=lambda sep: (merits[sep][0], merits[sep][3] and not merits[best][3]))
    if rival != best:
        table.note(f"split the rows at {shown(best)}, not at {shown(rival)}; --sep chooses another separator")
    return best


def _merit(data: bytes, sep: str, skip: int) -> tuple[bool, bool, bool, bool]:
    """Whether `sep` splits the rows; into what looks like a table; into numbers alone; into any number."""
    rows: list[Row] = []
    with suppress(DataError):  # the rows before a fault are evidence enough
        rows.extend(first_rows(row for row in _rows(data, sep, Table(""), skip) if any(row.cells)))
    rows = [row for row in rows if not row.is_comment] or rows
    if (width := usual_width(rows)) < 2:
        return False, False, False, False
    numbers = [is_number(c) for row in rows[len(rows) // 2 :] for c in row.cells if not is_missing(c)]
    is_even = sep != " " and all(len(row.cells) == width for row in rows)  # spaces may be so by chance
    return True, is_even or any(numbers), all(numbers), any(numbers)


def _rows(data: bytes, sep: str, table: Table, skip: int) -> Iterator[Row]:
    def prepared(number: int, line: str) -> str:
        if number <= skip or not line.strip(" \n"):
            return "\n"
        if sep == " ":
            line = re.sub(rf"(?<=\d) {PLUS_MINUS}(?=\d)", "±", line.replace("\t", " ").strip()) + "\n"
        if COMMENT.match(line):
            return line.replace('"', "") if line.count('"') % 2 else line
        if remark := REMARK.search(line):
            before = line[: remark.start()].rstrip(" ")
            cells = before.split() if sep == " " else [before.rsplit(sep, 1)[-1].strip()]
            if any(map(is_number, cells)) and not before.count('"') % 2:
                table.note("skipped the comments that follow a row's values, from # on")
                return before + "\n"
        return line

    lines = (prepared(number, line.decode()) for number, line in enumerate(io.BytesIO(data), 1))
    reader = csv.reader(chain(lines, [END]), delimiter=sep, skipinitialspace=True)
    start = 1
    with suppress(csv.Error):
        for cells in reader:
            if cells == [END]:
                return
            if cells and cells[-1].endswith(END):
                break
            if reader.line_num > start:
                table.note(f"lines {start} to {reader.line_num} are one row, because a quote spans them")
            if cells and not any(cells):  # as a row of missing values is saved
                table.blank_lines.append(start)
            yield Row(start, [cell.strip() for cell in cells])
            start = reader.line_num + 1
    raise table.error("a quote is never closed, or a cell is far too long; correct it", start)


def _regular_body(data: bytes, sep: str, table: Table, head: Head) -> Body | None:
    """The data by Arrow's fast reader, provided that each line is one row and none needs a second look."""
    start = sum(map(len, islice(io.BytesIO(data), head.data[0].line - 1)))
    irregular = [b" #", b"  ", b"\t"] if sep == " " else [b" #", f'{sep} "'.encode()]
    quotes = data.find(b'"', start) >= 0 and data.count(b'"', start)
    if quotes % 2 or (data.find(b" ", start) >= 0 and any(data.find(m, start) >= 0 for m in irregular)):
        return None
    names = [str(j) for j in range(head.width)]
    try:
        cells = pyarrow.csv.read_csv(
            pa.py_buffer(data)[start:],
            pyarrow.csv.ReadOptions(column_names=names, block_size=1 << 22),
            pyarrow.csv.ParseOptions(
                delimiter=sep, newlines_in_values=bool(quotes), ignore_empty_lines=False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    lines = head.data[0].line + np.arange(data.count(b"\n", start) + (not data.endswith(b"\n")))
    if cells.num_rows != len(lines) or matches(cells[0], r"^\s*(#|```|--|==)", pc.any):
        return None
    blank = np.ones(len(lines), bool)
    for column in (column for column in cells.columns if blank.any()):
        blank &= np.asarray(pc.equal(pc.utf8_trim_whitespace(column), ""))
    numbers = set(lines[blank].tolist())
    texts = enumerate(io.BytesIO(data), 1) if numbers else ()
    table.blank_lines += [number for number, text in texts if number in numbers and text.strip(b" \n")]
    return (cells.filter(~blank) if numbers else cells).columns, lines[~blank]
