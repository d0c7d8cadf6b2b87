"""The caller's arrays, checked. They are never changed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from crc_compiler.errors import CRCWarning, DataError
from crc_compiler.terms.evaluate import Array


def is_dask(data: Any) -> bool:
    return type(data).__module__.startswith("dask")


def as_dask_array(data: Any) -> Any:
    """Frames go by their partitions: Dask's own conversion miscounts those that its optimiser has fused."""
    import dask
    import dask.array as da

    if not hasattr(data, "to_dask_array"):
        array = da.asarray(data if is_dask(data) else np.asarray(unmasked(data)))
        _require_fixed_order(array, lambda: array.to_delayed().ravel())
        return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array
    # The default shuffle gives a partition's rows in a new order at each compute.
    with dask.config.set({"dataframe.shuffle.method": "tasks"}):
        parts, head = data.to_delayed(), np.asarray(_without_rows(data))
    _require_fixed_order(parts[0], lambda: parts)
    lengths = dask.compute(*map(dask.delayed(len), parts))
    arrays = zip(map(dask.delayed(np.asarray), parts), lengths, strict=True)
    return da.concatenate(
        [da.from_delayed(part, (rows, *head.shape[1:]), head.dtype) for part, rows in arrays]
    )


def _without_rows(frame: Any) -> Any:
    from dask.dataframe.utils import make_meta

    return make_meta(frame)


def _require_fixed_order(collection: Any, parts: Callable[[], Iterable[Any]]) -> None:
    """A shuffle on disk shows in the graph as a barrier. A sort after it may have fixed the order again."""
    import dask
    from dask.base import tokenize
    from dask.utils import key_split

    if "barrier" not in map(key_split, collection.__dask_graph__()):
        return
    message = (
        "these Dask data come from a shuffle on disk, whose rows {} at each compute, so X could meet other "
        "rows' y; call .persist() on the frame first, or write it to Parquet"
    )
    first, second = (dask.compute(*map(dask.delayed(tokenize), parts())) for _ in range(2))
    if first != second:
        raise DataError(message.format("change their order"))
    warnings.warn(message.format("may change their order"), CRCWarning, stacklevel=2)


def in_memory(values: Any) -> Any:
    """Dask data in the order in which a fit reads them. Anything else is left as it is."""
    return np.asarray(as_dask_array(values)) if is_dask(values) else values


def unmasked(values: Any) -> Any:
    """A masked array of numbers, with NaN for what is masked. Anything else is left as it is."""
    if np.ma.isMaskedArray(values) and values.dtype.kind in "biuf" and np.ma.is_masked(values):
        return np.ma.filled(values.astype(float), np.nan)
    return values


def as_numbers(table: Any) -> Any:
    """A pandas frame whose empty cells, however they are held, are NaN. Anything else is left as it is."""
    if not hasattr(table, "select_dtypes") or is_dask(table):
        return unmasked(table)
    nullable = [
        name for name, kind in table.dtypes.items() if kind.kind in "biuf" and hasattr(kind, "numpy_dtype")
    ]
    table = table.astype(dict.fromkeys(nullable, float)) if nullable else table
    if table.select_dtypes(["object", "string"]).columns.empty:
        return table
    return table.astype(object).mask(table.isna() | table.isin([""]), np.nan)


def aligned(column: Any, X: Any, name: str) -> Any:
    """A value for each row of a Dask array, in the same chunks."""
    if (column := as_dask_array(column)).shape[:1] != X.shape[:1]:
        raise DataError(
            f"{name} must have a value for each of the {X.shape[0]} rows, but has shape {column.shape}"
        )
    return column.rechunk((X.chunks[0], *[-1] * (column.ndim - 1)))


def read_features(estimator: Any, X: Any, reset: bool) -> Any:
    """X as float64, dense or CSR, or as a Dask array of whole rows."""
    if is_dask(X):
        head = _without_rows(X) if hasattr(X, "columns") else np.zeros((0, X.shape[-1]))
        _checked(validate_data, estimator, head, reset=reset, skip_check_array=True)
        X = as_dask_array(X)
        if X.ndim != 2:
            raise DataError(f"X must have rows and columns, but has {X.ndim} axes")
        return X.rechunk({1: -1}).astype(float)
    X = _checked(
        validate_data,
        estimator,
        as_numbers(X),
        reset=reset,
        accept_sparse="csr",
        dtype=np.float64,
        ensure_all_finite=False,
    )
    X = sparse.csr_array(X) if sparse.issparse(X) else X
    if sparse.issparse(X) and not X.has_canonical_format:
        (X := X.copy()).sum_duplicates()
    require_finite(X, getattr(estimator, "feature_names_in_", None), gaps="x" in estimator._model.measured)
    return X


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
    for row in suspects[:1]:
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
        for row in np.flatnonzero(bad)[:1]:
            raise DataError(
                f"y is empty (NaN) or infinite (inf) in row {first_row + row} (counting from "
                "0); fill it in or drop the row"
            )
    return y


def read_weights(weights: Any, rows: int, first_row: int = 0) -> Array:
    weights = np.ones(rows) if weights is None else _checked(np.asarray, unmasked(weights), dtype=float)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,):
        raise DataError(
            f"sample_weight must have one number for each of the {rows} rows, but has shape {weights.shape}"
        )
    for row in np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[:1]:
        raise DataError(
            f"sample_weight must be finite and not negative, but is {weights[row]} in row {first_row + row}"
        )
    return weights


def require_level(level: Any) -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise DataError(f"level must lie between 0 and 1, such as 0.95, but is {level!r}")


def sorted_labels(y: Array) -> Array:
    try:
        classes = np.unique(y)
    except TypeError:
        raise DataError("Unknown label type: y mixes text and numbers; use one kind of label") from None
    _checked(check_classification_targets, classes if len(classes) <= 2 else y)
    return classes
