"""Results as CSV that is safe to open in a spreadsheet."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

import numpy as np

from crc_compiler.data.tables.cells import plain_number
from crc_compiler.files import StrPath, replacing


def spell_labels(values: Iterable[Any], layout: Mapping[str, Any]) -> list[Any]:
    """Predicted classes as the training table spelled them. Other values pass through."""
    spelling = {value: text for text, value in (layout.get("labels") or {}).items()}
    return [spelling.get(value, value) for value in np.asarray(values).tolist()]


def write_csv(columns: Mapping[str, Iterable[Any]], destination: StrPath | TextIO) -> None:
    """Write to a stream, or to a file that is replaced only once all is written."""
    if isinstance(destination, str | os.PathLike):
        with replacing(destination) as stream:
            text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
            write_csv(columns, text)
            text.detach()
        return
    writer = csv.writer(destination, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows(zip(*(map(_inert, values) for values in columns.values()), strict=True))


def _inert(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = value.lstrip()
    if len(text) > 1 and text[0] in "=+-@" and plain_number(text) is None:
        value = "'" + value
    # The csv module may leave a lone CR unquoted, and the text after it would begin a new row.
    return value.replace("\r\n", "\n").replace("\r", "\n")
