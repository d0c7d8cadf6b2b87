"""Tables as pandas data frames, for Python users."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from crc_compiler.data.tables.cells import LONG_INTEGER, is_number
from crc_compiler.data.tables.formats import load_table
from crc_compiler.data.tables.grid import counts_rows, is_index
from crc_compiler.data.tables.table import EXACT_FLOATS, ReadOptions, Table, for_each_column, matches
from crc_compiler.errors import CRCWarning, DataError
from crc_compiler.files import StrPath


def read_table(
    source: StrPath,
    *,
    sheet: str | int | None = None,
    na: str | float | Iterable[str | float] = (),
    header: bool | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    skip: int = 0,
) -> pd.DataFrame:
    """Read CSV, TSV, Excel, Parquet, LIBSVM or .npy, with a `CRCWarning` for what is skipped or guessed.

    Parameters
    ----------
    source : str or path
        A file, or `-` for standard input.
    sheet, na, header, sep, decimal, encoding, skip : optional
        As the command line's flags of these names. What is left out is worked out.

    Returns
    -------
    pandas.DataFrame
        Missing values are NaN, identifiers such as 007 stay text, and saved row names are the index.

    Raises
    ------
    DataError
        If the file cannot be read as a table.

    Examples
    --------
    >>> read_table("examples/data/galaxies.csv").shape
    (120, 4)
    """
    if header is not None and not isinstance(header, bool):  # pandas' header=0 means the opposite of False
        raise DataError(f"header must be True, False or None, not {header!r}; to pass over lines, use skip")
    codes = [str(code) for code in ([na] if isinstance(na, str | int | float) else na)]
    table = load_table(source, ReadOptions(sheet, codes, header, sep, decimal, encoding, skip))
    frame = pd.DataFrame(for_each_column(lambda name: _typed(table, name), table.columns), copy=False)
    if table.index:
        only_counts = all(is_index(table, n) and counts_rows(table.try_numbers(n)[0]) for n in table.index)
        frame = frame.drop(columns=table.index) if only_counts else frame.set_index(table.index)
    for note in table.notes:
        warnings.warn(note, CRCWarning, stacklevel=2)
    return frame


def _typed(table: Table, name: str) -> Any:
    if table.is_duration(name):
        return table.columns[name].to_pandas()
    cells = table.cells(name)
    if pa.types.is_floating(cells.type):
        values = table.numbers(name)
        return pd.arrays.SparseArray(values, fill_value=0) if table.stays_sparse else values
    if pa.types.is_integer(cells.type):
        return _integers(cells, table.numbers(name))
    if pa.types.is_dictionary(cells.type) and table.na:
        return cells.to_pandas().mask(np.asarray(table.text(name).is_null())).cat.remove_unused_categories()
    if cells.type not in (pa.string(), pa.large_string(), pa.string_view()):
        return cells.to_pandas()
    values, others = table.try_numbers(name)
    table.mention_fill_values(name, values)
    if len(others):
        try:
            table.refuse_limits(name, others, "a spec with 'measured x' or 'measured y' fits it as one")
            if len(others) <= np.isfinite(values).sum() or is_number(table.spelled(name)[others[0]].as_py()):
                table.numbers(name)
        except DataError as error:
            table.notes.append(f"{error}. The column stays text")
        return table.text(name).to_pandas()
    if not np.array_equal(values, np.round(values), equal_nan=True):
        return values
    text = table.text(name)
    if matches(text, rf"^0\d+$|{LONG_INTEGER}", pc.any):  # as numbers they would lose digits
        return text.to_pandas()
    is_whole = not text.null_count and matches(text, r"^[-+]?\d{1,15}$", pc.all)
    return values.astype(np.int64) if is_whole else values


def _integers(cells: Any, values: np.ndarray) -> Any:
    """With gaps they become floats, as in pandas, unless that would lose digits."""
    gaps = np.isnan(values)
    if not gaps.any():
        return cells.to_pandas()
    if (np.abs(values[~gaps]) < EXACT_FLOATS).all():
        return values
    return pd.arrays.IntegerArray(np.array(cells.fill_null(0)), gaps)
