"""CSV and its relatives: the separator, quotes, comments and the decimal mark.

The first rows show the separator and the header. Then Arrow parses all the data.
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from crc_compiler.data.tables.cells import PLUS_MINUS, guess_decimal, is_missing, is_number, shown
from crc_compiler.data.tables.grid import CellBlock, fill_table, read_head
from crc_compiler.data.tables.header import COMMENT, Head, Row, first_rows, is_title, usual_width
from crc_compiler.data.tables.table import ReadOptions, Table
from crc_compiler.errors import DataError

SEPARATORS = "\t;|, "  # the rarer in ordinary text, the earlier
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "whitespace": " ", "comma": ",", "semicolon": ";"}
END = "\0"  # fed after the last line: an unclosed quote swallows it
REMARK = re.compile(r" #(?![0-9A-Z]|[0-9a-f]{6}\b)")  # but not #12, #N/A or a colour
_UNCLOSED = "a quote is never closed, or a cell is far too long; correct it"
_BLOCK_SIZES = (2**22, 2**31 - 1)  # in bytes: a fast one, and Arrow's largest, since a row must fit in one


def read_delimited(data: bytes, table: Table, options: ReadOptions) -> None:
    sep = SEPARATOR_NAMES.get(options.sep or "", options.sep)
    if told := re.match(rb'"?sep=([\t -~])"?\1*\n', data):  # Excel's hint
        sep, data = sep or told[1].decode(), data[told.end() - 1 :]
    if sep is not None and (len(sep) != 1 or sep in '"\r\n\0' or not sep.isascii()):
        raise DataError(f"the separator cannot be {shown(sep)}; give --sep one character, 'tab' or 'space'")
    sep = sep or _separator(data, table, options.skip)
    if not data.endswith(b"\n"):
        data += b"\n"
    head = read_head(table, _rows(data, sep, table, options.skip), options)
    if blanks := fill_table(table, head, _body(data, sep, table, head)):
        padding = b" \n" if sep == "\t" else b" \t\n"
        lines = enumerate(io.BytesIO(data), 1)
        table.blank_lines += [number for number, line in lines if number in blanks and line.strip(padding)]
    table.notes = list(dict.fromkeys(table.notes))  # the first rows were read twice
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


def _tidy_line(line: str, sep: str, table: Table) -> str:
    """Without a closing remark, a comment's stray quote, or spaces that separate no cells."""
    if not line.strip(" \n"):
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


def _rows(data: bytes, sep: str, table: Table, skip: int) -> Iterator[Row]:
    """The first rows, one at a time, while their width is not yet known."""
    lines = (_tidy_line(line.decode(), sep, table) for line in islice(io.BytesIO(data), skip, None))
    reader = csv.reader(chain(lines, [END]), delimiter=sep, skipinitialspace=True)
    start = skip + 1
    with suppress(csv.Error):
        for cells in reader:
            if cells == [END]:
                return
            if cells and cells[-1].endswith(END):
                break
            end = skip + reader.line_num
            if end > start:
                _note_span(table, start, end)
            if cells and not any(cells):  # as a row of missing values is saved
                table.blank_lines.append(start)
            yield Row(start, [cell.strip() for cell in cells])
            start = end + 1
    raise table.error(_UNCLOSED, start)


def _note_span(table: Table, start: int, end: int) -> None:
    table.note(f"lines {start} to {end} are one row, because a quote spans them")


def _body(data: bytes, sep: str, table: Table, head: Head) -> list[CellBlock]:
    """All rows from the first data on. Arrow reads one width at a time, and sets the other rows aside."""
    first = head.data[0].line
    start = sum(map(len, islice(io.BytesIO(data), first - 1)))
    closing = sep.join(END * (head.width + 1))  # a last row, too wide, so that it is set aside
    text = _tidy_text(b"".join([memoryview(data)[start:], closing.encode()]), sep, table)
    cells, others = _parse(text, sep, head.width, table)
    fits = np.ones(len(cells) + len(others), bool)
    fits[[row.number - 1 for row in others]] = False

    breaks = np.zeros(len(fits), int)  # each row's line ends within quotes
    if b'"' in text and text.count(b"\n") >= len(fits):
        breaks[fits] = sum(np.asarray(pc.count_substring(column, "\n")) for column in cells.columns)
        breaks[~fits] = [row.text.count("\n") for row in others]
    lines = first + np.arange(len(fits)) + np.cumsum(breaks) - breaks
    if not others or others.pop().text != closing:
        raise table.error(_UNCLOSED, lines[-1])
    if breaks.any():
        _check_spans(text, lines, table)

    blocks = [CellBlock(cells, lines[fits])]
    by_width = defaultdict(list)
    for row in others:
        by_width[row.actual_columns].append(row)
    for width, rows in by_width.items():
        cells, _ = _parse("".join(f"{row.text}\n" for row in rows).encode(), sep, width, table)
        blocks.append(CellBlock(cells, lines[[row.number - 1 for row in rows]]))
    return blocks


def _check_spans(text: bytes, lines: np.ndarray, table: Table) -> None:
    """Note each row of several lines. A very long one lies between two stray quotes, and is refused."""
    texts = text.split(b"\n")
    for row in np.flatnonzero(np.diff(lines) > 1):
        start, stop = lines[row], lines[row + 1]
        if sum(map(len, texts[start - lines[0] : stop - lines[0]])) > csv.field_size_limit():
            raise table.error(_UNCLOSED, start)
        _note_span(table, start, stop - 1)


def _tidy_text(text: bytes, sep: str, table: Table) -> bytes:
    """Arrow knows no comments, and skips no spaces before a cell. Each line keeps its number."""
    marks = [" #", "\n#", "\n`", f'{sep} "', '\n "', '  "']
    if sep == " ":
        marks = [" #", "\n#", "\n`", "  ", "\t", "\n ", " \n", " ±", " +", " \\"]
    # A search for one byte is the fastest, and for several, `re` is faster than `in`.
    patterns = (re.escape(mark) for mark in map(str.encode, marks) if all(byte in text for byte in mark))
    if not text.startswith((b" ", b"#")) and not any(re.search(pattern, text) for pattern in patterns):
        return text
    tidy = "".join(_tidy_line(line.decode(), sep, table) for line in io.BytesIO(text)).removesuffix("\n")
    # The spaces that begin a cell are dropped. Quoted text is matched too, so that its own are kept.
    cell_start = rf'(?<![^{re.escape(sep)}\n])(?: +|(?="))((?:"[^"]*"?)*)'
    return "".join(re.split(cell_start, tidy)).encode()


def _parse(text: bytes, sep: str, width: int, table: Table) -> tuple[pa.Table, list[pyarrow.csv.InvalidRow]]:
    """The rows of this width, as text, and the other rows."""
    names = [str(j) for j in range(width)]
    others = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        others.append(row)
        return "skip"

    parsing = pyarrow.csv.ParseOptions(
        delimiter=sep,
        newlines_in_values=b'"' in text,
        ignore_empty_lines=False,
        invalid_row_handler=set_aside,
    )
    converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
    for size in _BLOCK_SIZES:
        others.clear()
        # With threads, Arrow does not number the rows that it sets aside.
        reading = pyarrow.csv.ReadOptions(column_names=names, block_size=size, use_threads=False)
        with suppress(pa.ArrowInvalid):
            return pyarrow.csv.read_csv(pa.py_buffer(text), reading, parsing, converting), others
    raise table.error(_UNCLOSED)
