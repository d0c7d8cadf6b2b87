"""Parameter values given as @FILE."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from crc_compiler.data.tables.cells import folded, is_number, listed
from crc_compiler.data.tables.formats import load_table
from crc_compiler.data.tables.table import ReadOptions, Table
from crc_compiler.errors import DataError, did_you_mean
from crc_compiler.files import StrPath


def read_parameter(
    source: StrPath,
    features: Sequence[str] | None,
    kind: Literal["vector", "covariance", "matrix"],
    options: ReadOptions | None = None,
) -> tuple[np.ndarray, list[str]]:
    """The value, in the order of `features` wherever the file names them, and notes for the user.

    One row or one column gives a 1-D array, unless `kind` is "matrix" (which samples are too).
    """
    table = load_table(source, options)
    texts = list(dict.fromkeys([*table.index, *(name for name in table.columns if _is_text(table, name))]))
    names = [name for name in table.columns if name not in texts]
    known = set(map(folded, features or ()))
    row_column = max(
        texts, key=lambda c: len(known & set(map(folded, table.spelled(c).to_pylist()))), default=None
    )
    if remarks := [name for name in texts if name != row_column]:
        table.note(f"left out the text in column {listed(remarks)}")
    if not names:
        raise DataError(f"{table.source} has no column of numbers; check how it was saved")
    values = np.column_stack([table.numbers(name) for name in names])
    if len(gaps := np.argwhere(np.isnan(values))):
        row, column = gaps[0]
        raise DataError(f"{table.place(row, names[column])}: the value is missing; fill in every cell")
    across = names if table.named else []
    down = table.spelled(row_column).to_pylist() if row_column else []
    if kind != "matrix" and 1 in values.shape:
        order = _order(table, down if len(names) == 1 else across, features, required=True)
        return values.ravel()[order], table.notes
    is_square = len(values) == len(names)
    if kind == "vector" or (kind == "covariance" and not is_square):
        shape = "one row or one column" if kind == "vector" else "a square table, one row or one column"
        raise DataError(f"{table.source} has {len(values)} rows of {len(names)} numbers; a {kind} is {shape}")
    is_named_across = kind == "covariance" or not down or _are_positions(down)
    columns = _order(table, across, features, required=is_named_across)
    rows = _order(table, down, features, required=kind == "covariance")
    if kind == "covariance" or (is_square and np.allclose(values, values.T, atol=0)):
        # Names along one side of a symmetric matrix hold for the other side too.
        rows = columns if isinstance(rows, slice) else rows
        columns = rows if isinstance(columns, slice) else columns
    return values[rows][:, columns], table.notes


def _is_text(table: Table, name: str) -> bool:
    cells = table.text(name).drop_null().to_pylist()
    return bool(cells) and not any(map(is_number, cells)) and len(table.try_numbers(name)[1]) > 0


def _are_positions(names: Sequence[str]) -> bool:
    """0, 1, 2 or V1, V2, V3: what pandas and R write when there are no names."""
    numbers = [re.sub(r"^[VX]|[\[\],]", "", name) for name in names]
    return any(numbers == [str(first + j) for j in range(len(names))] for first in (0, 1))


def _order(
    table: Table, names: list[str], features: Sequence[str] | None, required: bool
) -> list[int] | slice:
    """The position of each feature among `names`; all positions, if the names say nothing of features."""
    if not names:
        return slice(None)
    named = replace(table, columns={name: j for j, name in enumerate(names)})
    found = [named.lookup(feature) for feature in features or ()]
    if _are_positions(names) and not (found and all(found)):
        return slice(None)
    if not features or (not any(found) and (not required or all(map(str.isdigit, features)))):
        table.note(f"the names {listed(names)} are not the features', so the values go by the file's order")
        return slice(None)
    if len(named.columns) < len(names):
        raise DataError(f"{table.source} names a feature twice; give each feature one row")
    if absent := [feature for feature, name in zip(features, found, strict=True) if name is None]:
        hint = did_you_mean(absent[0], {*names} - {*found}) or "; name every feature, or none"
        raise DataError(f"{table.source} names {listed(names)}, but not the feature {listed(absent)}{hint}")
    if unused := [name for name in names if name not in found]:
        table.note(f"left out {listed(unused)}, which the model does not use")
    return [named.columns[name] for name in found if name]
