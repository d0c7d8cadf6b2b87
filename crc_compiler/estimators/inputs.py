"""The caller's arrays, checked. They are never changed."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from crc_compiler.errors import DataError
from crc_compiler.terms.evaluate import Array


def is_dask(data: Any) -> bool:
    return type(data).__module__.startswith("dask")


def as_dask_array(data: Any) -> Any:
    """Frames go by their partitions: Dask's own conversion miscounts those that its optimiser has fused."""
    import dask
    import dask.array as da

    if not hasattr(data, "to_dask_array"):
        array = da.asarray(data)
        return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array
    parts, head = data.to_delayed(), np.asarray(data._meta)
    lengths = dask.compute(*map(dask.delayed(len), parts))
    arrays = zip(map(dask.delayed(np.asarray), parts), lengths, strict=True)
    return da.concatenate(
        [da.from_delayed(part, (rows, *head.shape[1:]), head.dtype) for part, rows in arrays]
    )


def read_features(estimator: Any, X: Any, reset: bool) -> Any:
    """X as float64, dense or CSR, or as a Dask array of whole rows."""
    if is_dask(X):
        head = X._meta if hasattr(X, "columns") else np.zeros((0, X.shape[-1]))
        _checked(validate_data, estimator, head, reset=reset, skip_check_array=True)
        X = as_dask_array(X)
        if X.ndim != 2:
            raise DataError(f"X must have rows and columns, but has {X.ndim} axes")
        return X.rechunk({1: -1}).astype(float)
    X = _checked(
        validate_data,
        estimator,
        X,
        reset=reset,
        accept_sparse="csr",
        dtype=np.float64,
        ensure_all_finite=False,
    )
    X = sparse.csr_array(X) if sparse.issparse(X) else X
    if sparse.issparse(X) and not X.has_canonical_format:
        (X := X.copy()).sum_duplicates()
    require_finite(X, getattr(estimator, "feature_names_in_", None))
    return X


def _checked(check: Any, *arguments: Any, **options: Any) -> Any:
    try:
        return check(*arguments, **options)
    except ValueError as error:
        raise DataError(str(error)) from None


def require_finite(X: Any, names: Any, first_row: int = 0) -> None:
    with np.errstate(all="ignore"):
        suspects = np.flatnonzero(~np.isfinite(X @ np.full(X.shape[1], 1e-10)))
    for row in suspects[:1]:
        values = X[[row]].toarray()[0] if sparse.issparse(X) else X[row]
        column = int(np.argmax(~np.isfinite(values)))
        what = "empty (NaN)" if np.isnan(values[column]) else "infinite (inf)"
        name = f"'{names[column]}'" if names is not None else column
        raise DataError(
            f"X is {what} in row {first_row + row}, column {name} (counting from 0); "
            "fill it in or drop the row"
        )


def read_target(y: Any, regression: bool, first_row: int = 0) -> Array:
    if y is None:
        raise DataError("fit requires y to be passed, but the target y is None")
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
    weights = np.ones(rows) if weights is None else _checked(np.asarray, weights, dtype=float)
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


def sorted_labels(y: Array) -> Array:
    try:
        classes = np.unique(y)
    except TypeError:
        raise DataError("Unknown label type: y mixes text and numbers; use one kind of label") from None
    _checked(check_classification_targets, classes if len(classes) <= 2 else y)
    return classes
