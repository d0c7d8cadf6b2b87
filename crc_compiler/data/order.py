"""What the labels of frames and series say about the order of rows and features.

Features go by name wherever the names show them. Rows go by position, as in scikit-learn, and an index that
shows another order is refused. Aligning by it is no safer: shuffled rows beside a reset index look the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from crc_compiler.data import inputs
from crc_compiler.data.feature_names import feature_order
from crc_compiler.errors import DataError

_HASHES = 2**64


def by_feature(value: Any, features: Sequence[Any], what: str, by_row: bool = False) -> Any:
    """A series, a frame or a mapping of them, with each axis that names the features in their order.

    If the value may go `by_row`, the index of a frame, or one of whole numbers, is that of the rows.
    """
    if isinstance(value, Mapping) and any(map(_has_index, value.values())):
        return {key: by_feature(entry, features, what, by_row) for key, entry in value.items()}
    columns = _order(value.columns, features, what) if hasattr(value, "columns") else None
    if columns is not None:
        value = value[columns]
    if not _has_index(value) or inputs.is_dask(value):
        return value
    is_numbered = value.index.dtype.kind in "iu"
    if by_row and is_numbered:
        return value
    if value.ndim == 2 and _is_reordering(value.index, value.columns):
        return value.loc[value.columns]
    if value.ndim == 2 and (by_row or is_numbered):  # a row for each example, draw or equation
        return value
    index = _order(value.index, features, what)
    if index is None or index == list(value.index):
        return value
    if value.ndim == 2 and columns is None and value.shape[0] == value.shape[1]:
        raise DataError(
            f"{what} names the features in its index, in another order than X, but not in its columns; "
            "name the columns too"
        )
    return value.loc[index]


def _order(labels: Any, features: Sequence[Any], what: str) -> list[Any] | None:
    try:
        return feature_order(list(labels), list(features), what)
    except ValueError as error:
        raise DataError(str(error)) from None


def _has_index(value: Any) -> bool:
    return hasattr(value, "loc") and hasattr(value, "index")


def require_same_rows(named: Mapping[str, Any]) -> None:
    """Refuse any two of these values whose indexes show the same rows in different orders."""
    indexes = list(_indexes(named))
    if any(inputs.is_dask(index) for _, index in indexes):
        pair = _reordered_in_chunks(indexes)
    else:
        pair = _reordered(indexes)
    if pair is None:
        return
    first, second = pair
    raise DataError(
        f"{second} has the index of {first} in another order, and rows are matched by position; to match "
        f"them by index, pass {second}.loc[{first}.index], and if the positions are right, "
        f"{second}.to_numpy()"
    )


def _indexes(named: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in named.items():
        if isinstance(value, Mapping):
            yield from _indexes({f"{name}[{key!r}]": entry for key, entry in value.items()})
        elif _has_index(value):
            yield name, value.index


def _reordered(indexes: list[tuple[str, Any]]) -> tuple[str, str] | None:
    for k, (name, index) in enumerate(indexes):
        for earlier, other in indexes[:k]:
            if _is_reordering(index, other) or _shares_reordered_labels(index, other):
                return earlier, name
    return None


def _is_reordering(index: Any, other: Any) -> bool:
    if len(index) != len(other) or index.equals(other) or index.nlevels != other.nlevels:
        return False
    if not (index.isin(other).all() and other.isin(index).all()):
        return False
    return index.tolist() != other.tolist()  # `equals` may tell equal labels apart by their types


def _shares_reordered_labels(index: Any, other: Any) -> bool:
    """A fold of misordered rows has only some labels in common. Whole numbers may, after a reset, too."""
    if len(index) != len(other) or index.equals(other) or index.nlevels != other.nlevels:
        return False
    if index.dtype.kind in "iu" or other.dtype.kind in "iu" or not (index.is_unique and other.is_unique):
        return False
    return _is_reordering(index[index.isin(other)], other[other.isin(index)])


def _reordered_in_chunks(indexes: list[tuple[str, Any]]) -> tuple[str, str] | None:
    """By sums of the labels' hashes, plain and weighted by position, so that no index travels."""
    import dask

    if len(indexes) < 2:
        return None
    with dask.config.set(inputs.FIXED_SHUFFLE):
        parts = [index.to_delayed() if inputs.is_dask(index) else [index] for _, index in indexes]
    (sums,) = dask.compute([[dask.delayed(_hash_sums)(part) for part in own] for own in parts])
    seen: dict[tuple[int, int], tuple[str, int]] = {}
    for (name, _), own in zip(indexes, sums, strict=True):
        rows = labels = order = 0
        for count, plain, weighted in own:
            order = (order + weighted + rows * plain) % _HASHES
            labels = (labels + plain) % _HASHES
            rows += count
        earlier, earlier_order = seen.setdefault((rows, labels), (name, order))
        if order != earlier_order:
            return earlier, name
    return None


def _hash_sums(index: Any) -> tuple[int, int, int]:
    from pandas.util import hash_pandas_object

    hashes = hash_pandas_object(index).to_numpy()
    return len(hashes), int(hashes.sum()), int(hashes @ np.arange(len(hashes), dtype=np.uint64))
