"""Per-row parameters: the keywords of a call, and the columns of a data frame that `from` names."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from crc_compiler.arrays import dense
from crc_compiler.data import inputs
from crc_compiler.data.bar_names import EXACT, lone_bar
from crc_compiler.data.order import by_feature, require_same_columns, require_same_rows
from crc_compiler.derivation.derivations import Model
from crc_compiler.errors import DataError, did_you_mean
from crc_compiler.language.binding import Parameter


def without_parameters(
    estimator: Any, X: Any, keywords: dict[str, Any], fitting: bool
) -> tuple[Any, dict[str, Any]]:
    """The features of X, and the per-row values. A keyword or the estimator's value overrides columns.

    Only a fit insists on the columns. Other calls say for themselves what they lack.
    """
    model = estimator._model
    _require_by_row(model, keywords)
    X, found = _split(estimator, X, keywords, fitting)
    columns = [column for column in getattr(X, "columns", ()) if isinstance(column, str | Real)]
    if fitting:
        estimator._columns = [] if all(isinstance(column, str) for column in columns) else columns
    require_same_columns(columns, estimator._columns)
    features = columns if fitting else feature_labels(estimator) or columns
    found = {name: inputs.as_numbers(value, f"'{name}'") for name, value in found.items()}
    return X, in_feature_order(model, found, features)


def feature_labels(estimator: Any) -> list[Any]:
    """The columns of the fit's X, by name or by number; none if it was an array."""
    return list(getattr(estimator, "feature_names_in_", estimator._columns))


def in_feature_order(model: Model, values: dict[str, Any], features: Sequence[Any]) -> dict[str, Any]:
    """The values, with the frames and series among them in the order of the features."""
    found = dict(values)
    for name, value in values.items():
        parameter = model.parameters.get(name)
        if parameter is None or not parameter.symbol.dims:
            continue
        wanted = columns_for(parameter, [str(feature) for feature in features]) if parameter.columns else []
        if wanted and set(wanted) == set(getattr(value, "columns", ())):
            found[name] = value[wanted]
        else:
            found[name] = by_feature(value, features, f"'{name}'", by_row=parameter.per == "row")
    return found


def require_rows_in_order(estimator: Any, beside: dict[str, Any], keywords: dict[str, Any]) -> None:
    """`beside` holds X and what goes with its rows. The estimator's own per-row values count too."""
    parameters = estimator._model.parameters
    own = {
        name: value
        for name, value in estimator._values.items()
        if name in parameters and parameters[name].per == "row"
    }
    require_same_rows(beside | own | {name: value for name, value in keywords.items() if value is not None})


def _split(estimator: Any, X: Any, keywords: dict[str, Any], fitting: bool) -> tuple[Any, dict[str, Any]]:
    model = estimator._model
    found = {name: value for name, value in keywords.items() if value is not None}
    given = {name for name, value in (estimator._values | found).items() if value is not None}
    declared = [parameter for parameter in model.parameters.values() if parameter.columns]
    if not declared or not hasattr(X, "columns"):
        for parameter in (p for p in declared if fitting and p.default is None):
            if parameter.name not in given:
                raise DataError(
                    f"'{parameter.name}' comes from the columns \"{parameter.columns}\", but X has no column "
                    f"names; pass a data frame, or {parameter.name}=…"
                )
        return X, found
    labels = {str(label): label for label in X.columns}
    claimed = {column for parameter in declared for column in columns_for(parameter, list(labels))}
    features = [name for name in labels if name not in claimed]
    for parameter in declared:
        wanted, own = columns_for(parameter, features), found.get(parameter.name)
        if set(wanted) <= set(getattr(own, "columns", ())):  # a keyword's frame goes by the same names
            found[parameter.name] = _values(own[wanted], parameter)  # type: ignore[index]
        if parameter.name in given:
            continue
        if absent := [name for name in wanted if name not in (*labels, EXACT)]:
            if fitting:
                raise _lacking(parameter, absent[0], features)
            continue
        bars = _values(X[[labels[name] for name in wanted if name in labels]], parameter)
        found[parameter.name] = _with_exact(bars, [name in labels for name in wanted])
    return X[[labels[name] for name in features]] if claimed & labels.keys() else X, found


def columns_for(parameter: Parameter, features: Sequence[str]) -> list[str]:
    """The columns that a parameter's pattern stands for: one for each feature, or those that it lists."""
    pattern = parameter.columns or ""
    if "{}" in pattern:
        return [pattern.replace("{}", name) for name in features]
    return [part.strip() for part in pattern.split(",")] if parameter.symbol.dims else [pattern]


def _values(frame: Any, parameter: Parameter) -> Any:
    if inputs.is_dask(frame):
        return frame
    values = np.asarray(inputs.as_numbers(frame, f"'{parameter.name}'").to_numpy(), dtype=float)
    if parameter.type == "covariance" and len(values) == values.shape[1]:  # lest they be taken for one matrix
        return dense(values)
    return values if parameter.symbol.dims else values[:, 0]


def _with_exact(bars: Any, is_given: Sequence[bool]) -> Any:
    """The bars, with a column of zeros for each feature that has none."""
    if all(is_given):
        return bars
    bars = inputs.as_dask_array(bars, "the error bars") if inputs.is_dask(bars) else bars
    return np.insert(bars, np.cumsum(is_given)[~np.array(is_given)], 0, axis=1)


def _lacking(parameter: Parameter, column: str, features: Sequence[str]) -> DataError:
    start, _, end = (parameter.columns or "").partition("{}")
    if lone := lone_bar(parameter.columns or "", features):
        fix = "drop it, or, if it is the target's, take it with another 'param … per row from'"
        return DataError(f"{lone}; {fix}")
    hint = did_you_mean(column, set(features) - {column[len(start) : len(column) - len(end)]})
    return DataError(
        f"X has no column '{column}' for the parameter '{parameter.name}'"
        + (hint or f"; add it (0 means exact), or give {parameter.name}=…")
    )


def _require_by_row(model: Model, keywords: dict[str, Any]) -> None:
    for name in keywords:
        if name in model.parameters and model.parameters[name].per == "row":
            continue
        hint = "pass it to the estimator" if name in model.parameters else "declare it with 'param … per row'"
        raise DataError(
            f"this call takes only per-row parameters, and '{name}' is "
            f"none{did_you_mean(name, set(model.parameters) - {name}) or '; ' + hint}"
        )
