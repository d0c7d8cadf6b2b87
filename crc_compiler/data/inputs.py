"""The caller's arrays, checked. They are never changed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from crc_compiler.arrays import Array
from crc_compiler.data.limit_cells import is_limit
from crc_compiler.errors import DataError

# The default shuffle gives a partition's rows in a new order at each compute.
FIXED_SHUFFLE = {"dataframe.shuffle.method": "tasks"}


def is_dask(data: Any) -> bool:
    return type(data).__module__.startswith("dask")


def as_dask_array(data: Any, numbers: str | None = None) -> Any:
    """Frames go by their partitions: Dask's own conversion miscounts those that its optimiser has fused.

    `numbers` is the data's name in messages, if they must be numbers.
    """
    import dask
    import dask.array as da

    def converted(part: Any) -> Array:
        return np.asarray(as_numbers(part, numbers) if numbers else unmasked(part))

    if not hasattr(data, "to_dask_array"):
        array = da.asarray(data if is_dask(data) else converted(data))
        if numbers:
            _require_no_times(array, numbers)
        _require_fixed_order(array)
        return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array
    with dask.config.set(FIXED_SHUFFLE):
        parts, head = data.to_delayed(), converted(_without_rows(data))
    _require_fixed_order(parts[0])
    lengths = dask.compute(*map(dask.delayed(len), parts))
    arrays = zip(map(dask.delayed(converted), parts), lengths, strict=True)
    return da.concatenate(
        [da.from_delayed(part, (rows, *head.shape[1:]), head.dtype) for part, rows in arrays]
    )


def _without_rows(frame: Any) -> Any:
    from dask.dataframe.utils import make_meta

    return make_meta(frame)


def _require_fixed_order(collection: Any) -> None:
    """A shuffle on disk shows in the graph as a barrier. Two computes that agree prove nothing of a third."""
    from dask.utils import key_split

    if "barrier" in map(key_split, collection.__dask_graph__()):
        raise DataError(
            "these Dask data come from a shuffle on disk, whose rows may change their order at each compute, "
            "so X could meet other rows' y; call .persist() on the frame first, or write it to Parquet"
        )


def in_memory(values: Any) -> Any:
    """Dask data in the order in which a fit reads them. Anything else is left as it is."""
    return np.asarray(as_dask_array(values)) if is_dask(values) else values


def unmasked(values: Any) -> Any:
    """A masked array of numbers, with NaN for what is masked. Anything else is left as it is."""
    if np.ma.isMaskedArray(values) and values.dtype.kind in "biuf" and np.ma.is_masked(values):
        return np.ma.filled(values.astype(float), np.nan)
    return values


def as_numbers(table: Any, what: str) -> Any:
    """A frame or a pandas series as numbers, with NaN for its empty cells, however they are held.

    Dates and durations are refused, since their numbers would depend on how they are stored. Anything else is
    left as it is.
    """
    if is_dask(table):
        return table
    _require_no_times(table, what)
    if hasattr(table, "iloc") and table.ndim == 1:
        return _column_of_numbers(table, what)
    if hasattr(table, "iloc"):
        table = table.copy(deep=False)
        for j, (name, kind) in enumerate(table.dtypes.items()):
            if not _is_plain_number(kind):
                table.isetitem(j, _column_of_numbers(table.iloc[:, j], f"column {name!r} of {what}").array)
        return table
    if hasattr(table, "get_columns"):  # of polars
        for column in table.get_columns():
            if not column.dtype.is_numeric():
                _require_no_times(column, place := f"column {column.name!r} of {what}")
                _floats(column.drop_nulls().to_numpy(), place)
    return unmasked(table)


def _is_plain_number(kind: Any) -> bool:
    """Whether numpy takes a pandas column of this type as it is."""
    import pandas as pd

    return isinstance(kind, np.dtype | pd.SparseDtype) and kind.kind in "biufc"


def _column_of_numbers(column: Any, what: str) -> Any:
    import pandas as pd

    _require_no_times(column, what)
    if _is_plain_number(column.dtype):
        return column
    if column.dtype.kind in "biuf":
        return column.astype(float)
    cells = column.to_numpy(dtype=object, copy=True)
    cells[pd.isna(cells)] = np.nan
    cells[cells == ""] = np.nan
    return pd.Series(_floats(cells, what), column.index, name=column.name)


def _floats(cells: Array, what: str) -> Array:
    try:
        return cells.astype(float)
    except (TypeError, ValueError) as error:
        if limit := next((cell for cell in cells if isinstance(cell, str) and is_limit(cell.strip())), None):
            raise DataError(
                f"{what} holds limits, such as {limit!r}; to fit them, add the line 'measured x' or "
                f"'measured y' to the spec. A pandas frame may spell them as <0.5; for other data, flag them "
                f"with 'upper limit'"
            ) from None
        raise DataError(
            f"{what} must hold numbers ({error}); encode it as numbers, as pandas.get_dummies does for "
            "categories, or leave it out"
        ) from None


def _require_no_times(values: Any, what: str) -> None:
    kind: Any = getattr(values, "dtype", None) if not hasattr(values, "columns") else None
    is_polars_time = hasattr(kind, "is_temporal") and kind.is_temporal()
    if is_polars_time or getattr(kind, "kind", None) in ("m", "M") or str(kind).startswith("period"):
        raise DataError(
            f"{what} holds dates or durations ({kind}), not numbers; convert it to a unit of your choice, "
            "such as days since the start"
        )


def aligned(column: Any, X: Any, name: str, labels: bool = False) -> Any:
    """A number, or with `labels` a label, for each row of a Dask array, in the same chunks."""
    if (column := as_dask_array(column, None if labels else name)).shape[:1] != X.shape[:1]:
        raise DataError(
            f"{name} must have a value for each of the {X.shape[0]} rows, but has shape {column.shape}"
        )
    return column.rechunk((X.chunks[0], *[-1] * (column.ndim - 1)))


@dataclass(frozen=True)
class Features:
    """The columns of X."""

    count: int
    names: Array | None = None  # if all labels are text
    numbered: Sequence[Any] = ()  # the labels otherwise; none for an array

    @classmethod
    def named(cls, names: Sequence[str]) -> Features:
        return cls(len(names), np.array(names, dtype=object))

    @property
    def labels(self) -> list[Any]:
        return list(self.numbered if self.names is None else self.names)


class CRCModel(BaseEstimator):
    """Where scikit-learn's validation keeps the features that it has seen. Its messages name this class."""

    n_features_in_: int
    feature_names_in_: Array


def read_features(X: Any, like: Features | None, gaps: bool) -> tuple[Any, Features]:
    """X as float64, dense or CSR, or as a Dask array of whole rows. With `gaps`, NaN is allowed."""
    labels = [label for label in getattr(X, "columns", ()) if isinstance(label, str | Real)]
    seen = CRCModel()
    if like is not None:
        _require_same_order(labels, like.numbered)
        seen.n_features_in_ = like.count
        if like.names is not None:
            seen.feature_names_in_ = like.names
    validate = partial(_checked, validate_data, seen, reset=like is None)
    if is_dask(X):
        validate(
            _without_rows(X) if hasattr(X, "columns") else np.zeros((0, X.shape[-1])), skip_check_array=True
        )
        X = as_dask_array(X, "X")
        if X.ndim != 2:
            raise DataError(f"X must have rows and columns, but has {X.ndim} axes")
        X = X.rechunk({1: -1}).astype(float)
    else:
        X = validate(as_numbers(X, "X"), accept_sparse="csr", dtype=np.float64, ensure_all_finite=False)
    if sparse.issparse(X):
        X = sparse.csr_array(X)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    names = getattr(seen, "feature_names_in_", None)
    if not is_dask(X):
        require_finite(X, names, gaps=gaps)
    return X, like or Features(X.shape[1], names, labels if names is None else ())


def _require_same_order(labels: Sequence[Any], fitted: Sequence[Any]) -> None:
    """scikit-learn checks the order only of names that are text."""
    if list(labels) != list(fitted) and len(labels) == len(fitted) and set(labels) == set(fitted):
        raise DataError(
            "X has the columns of the fit in another order; the feature names should match those that were "
            "passed during fit, so select them in that order"
        )


def _checked(check: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return check(*arguments, **options)
    except ValueError as error:
        raise DataError(str(error)) from None


def column_name(names: Any, column: int) -> str:
    return f"column {column}" if names is None else f"column '{names[column]}'"


def require_finite(X: Any, names: Any, first_row: int = 0, gaps: bool = False) -> None:
    """With `gaps`, NaN is allowed."""
    if gaps:
        suspects = (np.isinf(X) if not sparse.issparse(X) else abs(X) == np.inf).nonzero()[0]
    else:
        with np.errstate(all="ignore"):
            suspects = np.flatnonzero(~np.isfinite(X @ np.full(X.shape[1], 1e-10)))
    if len(suspects):
        row = suspects[0]
        values = X[[row]].toarray()[0] if sparse.issparse(X) else X[row]
        column = int(np.argmax(np.isinf(values) if gaps else ~np.isfinite(values)))
        place = f"in row {first_row + row}, {column_name(names, column)} (counting from 0)"
        if np.isinf(values[column]):
            raise DataError(f"X is infinite (inf) {place}; correct it or drop the row")
        raise DataError(
            f"X is empty (NaN) {place}; fill it in, drop the row, or fit with the line 'measured x' in the "
            "spec, which estimates missing values"
        )


def read_target(y: Any, regression: bool, first_row: int = 0) -> Array:
    if y is None:
        raise DataError("fit requires y to be passed, but the target y is None")
    if regression:
        y = as_numbers(y, "y")
    if np.ma.is_masked(y):
        y = np.where(np.ma.getmaskarray(y), np.nan, np.ma.getdata(y).astype(object))
    y = _checked(
        column_or_1d, y if hasattr(y, "__array__") or sparse.issparse(y) else np.asarray(y), warn=True
    )
    if y.dtype.kind == "c":
        raise DataError("Complex data not supported")
    if regression:
        y = _checked(
            check_array, y, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, ensure_min_samples=0
        )
    if y.dtype.kind in "fO":
        import pandas as pd

        bad = ~np.isfinite(y) if y.dtype.kind == "f" else pd.isna(y)
        if bad.any():
            row = np.flatnonzero(bad)[0]
            raise DataError(
                f"y is empty (NaN) or infinite (inf) in row {first_row + row} (counting from "
                "0); fill it in or drop the row"
            )
    return y


def read_weights(weights: Any, rows: int, first_row: int = 0) -> Array:
    if weights is None:
        return np.ones(rows)
    weights = _checked(np.asarray, as_numbers(weights, "sample_weight"), dtype=float)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,):
        raise DataError(
            f"sample_weight must have one number for each of the {rows} rows, but has shape {weights.shape}"
        )
    if not (is_valid := (weights >= 0) & (weights < np.inf)).all():
        row = is_valid.argmin()
        raise DataError(
            f"sample_weight must be finite and not negative, but is {weights[row]} in row {first_row + row}"
        )
    return weights


def require_level(level: Any) -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise DataError(f"level must lie between 0 and 1, such as 0.95, but is {level!r}")


def require_counts(counts: Any) -> None:
    if not isinstance(counts, bool | np.bool_):
        raise DataError("counts must be True or False; the counts themselves go in sample_weight")


def sorted_labels(y: Array) -> Array:
    try:
        classes = np.unique(y)
    except TypeError:
        raise DataError("Unknown label type: y mixes text and numbers; use one kind of label") from None
    _checked(check_classification_targets, classes if len(classes) <= 2 else y)
    return classes
