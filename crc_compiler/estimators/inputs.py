"""The caller's arrays, checked and laid out as rows. They are never changed."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from crc_compiler.errors import CRCWarning, DataError
from crc_compiler.frontend.model import Model, blaming_values
from crc_compiler.frontend.parameters import Setting, Values
from crc_compiler.risk.laws import Samples
from crc_compiler.terms.evaluate import Array
from crc_compiler.training.rows import Block, DaskRows, Rows, moments

_STAND_INS = 64


@dataclass(frozen=True)
class Prepared:
    """Rows whose `kind` is their class and whose `offset` is their target, with the spec's values
    for them.
    """

    rows: Rows
    classes: Array | None
    values: Values
    per: dict[str, str]  # the values that go by row or by class
    statistics: Values  # data.std and the like, as far as they were needed


def is_dask(data: Any) -> bool:
    return type(data).__module__.startswith("dask")


def _as_dask_array(data: Any) -> Any:
    """Frames go by their partitions: Dask's own conversion miscounts those that its optimiser has fused."""
    import dask
    import dask.array as da

    if not hasattr(data, "to_dask_array"):
        return da.asarray(data)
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
        X = _as_dask_array(X)
        if X.ndim != 2:
            raise DataError(f"X must have rows and columns, but has {X.ndim} axes")
        return (X.compute_chunk_sizes() if np.isnan(X.shape).any() else X).rechunk({1: -1}).astype(float)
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


def _block(
    X: Any, y: Any, weights: Any, first: int, classes: Array | None, names: Any, own: dict[str, Any]
) -> Block:
    count = X.shape[0]
    if names is not False:
        require_finite(X, names, first)
        y = read_target(y, classes is None, first)
    kind = np.zeros(count, dtype=np.intp) if classes is None else np.searchsorted(classes, y)
    offset = y if classes is None else np.zeros(count)
    values = {
        name: np.asarray(value, dtype=float).reshape(count, *value.shape[1:] or (1,))
        for name, value in own.items()
    }
    return Block(
        X,
        np.ones(count),
        offset,
        read_weights(weights, count, first),
        kind,
        np.arange(first, first + count),
        values,
    )


def _dask_rows(
    X: Any, y: Any, weights: Any, regression: bool, names: Any, own: dict[str, Any]
) -> tuple[Rows, Array | None]:
    import dask

    def chunks(column: Any, name: str) -> list[Any]:
        if column is None:
            return [None] * X.numblocks[0]
        column = _as_dask_array(column)
        column = column.compute_chunk_sizes() if np.isnan(column.shape).any() else column
        if column.shape[:1] != X.shape[:1]:
            raise DataError(
                f"{name} must have a value for each of the {X.shape[0]} rows, but has shape {column.shape}"
            )
        return list(
            column.rechunk((X.chunks[0], *[-1] * (column.ndim - 1))).to_delayed(optimize_graph=False).ravel()
        )

    targets = chunks(read_target(y, regression) if y is None else y, "y")
    firsts = np.cumsum((0, *X.chunks[0])).tolist()
    labels = [
        dask.delayed(lambda part, first: np.unique(read_target(part, False, first)))(*pair)
        for pair in zip(targets, firsts, strict=False)
    ]
    classes = None if regression else np.unique(np.concatenate(dask.compute(*labels)))
    columns = {name: chunks(value, f"'{name}'") for name, value in own.items()}
    blocks = [
        dask.delayed(_block)(*parts, classes, names, {name: column[i] for name, column in columns.items()})
        for i, parts in enumerate(
            zip(chunks(X, "X"), targets, chunks(weights, "sample_weight"), firsts, strict=False)
        )
    ]
    return DaskRows(blocks, *X.shape), classes


def _class_factors(class_weight: Any, classes: Array, totals: Array) -> Array:
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        return totals.sum() / (np.count_nonzero(totals) * np.where(totals > 0, totals, np.inf))
    if not isinstance(class_weight, Mapping):
        raise DataError(
            f"class_weight must be None, 'balanced' or a mapping by label, but is {class_weight!r}"
        )
    labels = classes.tolist()
    if set(class_weight) - set(labels) and set(labels) - set(class_weight):
        raise DataError(f"class_weight names {list(class_weight)}, but the classes are {labels}")
    return read_weights([class_weight.get(label, 1.0) for label in labels], len(labels))


def prepare(
    estimator: Any,
    model: Model,
    X: Any,
    y: Any,
    weights: Any,
    given: dict[str, Any],
    frozen: Values | None = None,
) -> Prepared:
    """X comes from `read_features`.

    `frozen` holds the statistics of an earlier fit, to use in place of these rows'.
    """
    names, (count, features) = getattr(estimator, "feature_names_in_", None), X.shape
    lazy = {
        name: value
        for name, value in given.items()
        if is_dask(value)
        or (is_dask(X) and np.shape(value)[:1] == (count,) and model.parameters[name].per == "row")
    }
    if is_dask(X):
        rows, classes = _dask_rows(X, y, weights, model.regression, names, lazy)
    else:
        y, given, lazy = (
            read_target(y, model.regression),
            given | {name: np.asarray(v) for name, v in lazy.items()},
            {},
        )
        if len(y) != count:
            raise DataError(f"X has {count} rows but y has {len(y)}: found inconsistent numbers of samples")
        classes = None
        if not model.regression:
            classes = _checked(_sorted_labels, y) if frozen is None else estimator.classes_
            if frozen is not None and not np.isin(y, classes).all():
                raise DataError(
                    f"y holds {y[~np.isin(y, classes)][0]!r}, but the model's classes are {classes.tolist()}"
                )
        rows = Rows(_block(X, y, weights, 0, classes, False, {}))

    kinds = 1 if classes is None else len(classes)
    totals = np.sum(rows.map(lambda block: np.bincount(block.kind, block.weight, kinds)), axis=0)
    factors = np.ones(1) if classes is None else _class_factors(estimator.class_weight, classes, totals)
    if not (totals * factors).any():
        raise DataError("all sample weights are zero; give at least one row a positive weight")
    if classes is not None and frozen is None and np.count_nonzero(totals * factors) < 2:
        only = classes[np.argmax(totals * factors)]
        raise DataError(
            f"y has only one class ({only}) among the rows that count, "
            "and a classifier needs 2 classes or more"
        )
    if (factors != 1).any():
        rows = rows.changed(lambda block: replace(block, weight=block.weight * factors[block.kind]))

    statistics = _Statistics(rows, dict(frozen or {}))
    # Of Dask columns, the extremes and a few rows are enough to check and to derive with.
    stand_ins = {name: _extremes(rows, name) for name in lazy}
    row_kinds = np.arange(_STAND_INS) % kinds if rows.distributed else rows.whole.kind
    labels = None if classes is None else classes.tolist()
    with blaming_values():
        binder = model.binder(
            given | stand_ins, Setting(features, names, len(row_kinds), labels, statistics, row_kinds)
        )
        values = binder.bind(model.inputs)
        _mention_mean(model, values)
    for name in [*model.noise_statistics, *["data.std"] * bool(estimator.standardize)]:
        statistics(name)
    per = {name: how for name, how in binder.per.items() if name in {symbol.name for symbol in model.inputs}}
    own = {
        name: ("class", binder.by_class[name]) if name in binder.by_class else ("row", values[name])
        for name in per.keys() - lazy.keys()
    }
    for name in (
        name for name, (how, _) in own.items() if rows.distributed and how == "row" and name != "row.x"
    ):
        raise DataError(f"with Dask data, pass the per-row parameter '{name}' to fit as an array")
    rows = rows.changed(partial(_attached, own, rows.distributed))
    if not rows.distributed:
        values |= {name: rows.whole.values[name] for name, how in per.items() if how == "row"}
    return Prepared(rows, classes, values, per, statistics.known)


@dataclass
class _Statistics:
    """data.std and the like, each computed when it is first asked for."""

    rows: Rows
    known: Values

    def __call__(self, name: str) -> Array:
        rows = self.rows
        if name == "row.x":
            some = rows.sample(_STAND_INS).X if rows.distributed else rows.whole.dense()
            return some[np.arange(_STAND_INS) % len(some)] if rows.distributed else some
        if name == "data.rows" and name not in self.known:
            self.known[name] = np.full((1, 1), sum(rows.map(lambda block: block.weight.sum())))
        if name not in self.known:
            _, mean, second = moments(rows.canonical(), name == "data.cov")
            found = {name: second} if second.ndim == 2 else {"data.mean": mean, "data.std": np.sqrt(second)}
            self.known |= {key: value[None] for key, value in found.items()}
        return self.known[name]


def _sorted_labels(y: Array) -> Array:
    try:
        classes = np.unique(y)
    except TypeError:
        raise ValueError("Unknown label type: y mixes text and numbers; use one kind of label") from None
    check_classification_targets(classes if len(classes) <= 2 else y)
    return classes


def _attached(own: dict[str, tuple[str, Array]], lazily: bool, block: Block) -> Block:
    """The block with its rows' own values, less the rows of weight 0, which impose nothing."""
    values = {
        name: block.dense() if lazily and name == "row.x" else value[block.kind] if how == "class" else value
        for name, (how, value) in own.items()
    }
    block = replace(block, values=block.values | values)
    return block if block.weight.all() else block[block.weight > 0]


def _extremes(rows: Rows, name: str) -> Array:
    parts = rows.map(
        lambda block: (
            block.values[name][:62],
            block.values[name].min(axis=0),
            block.values[name].max(axis=0),
        )
    )
    some = np.concatenate([part[0] for part in parts[:62]])
    some = some[np.arange(62) % len(some)]
    ends = (
        []
        if some.ndim > 2
        else [np.min([p[1] for p in parts], axis=0), np.max([p[2] for p in parts], axis=0)]
    )
    return np.concatenate([some, ends or some[:2]])


def _mention_mean(model: Model, values: Values) -> None:
    if not isinstance(model.law, Samples) or model.fear.keyword not in ("risk", "divergence"):
        return
    bound = model.derive(model.laws, values)
    evaluator, law = bound.evaluator(), bound.derived
    draws, chances = evaluator.value(law.arguments[0]), evaluator.value(law.probabilities)[:, :, None]
    mean = (chances * draws).sum(axis=1)
    spread = np.sqrt((chances * (draws - mean[:, None]) ** 2).sum(axis=1))
    excess = np.abs(mean) - 0.1 * spread - 1e-12
    if (excess > 0).any():
        row, feature = np.unravel_index(excess.argmax(), excess.shape)
        message = (
            f"the noise samples were centred: feature {feature} had the mean {mean[row, feature]:.3g}, "
            f"against a spread of {spread[row, feature]:.3g}; "
            "if that is a real bias, subtract it from the data"
        )
        warnings.warn(message, CRCWarning, stacklevel=2)
