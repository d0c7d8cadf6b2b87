"""Per-row parameters: the keywords of a call, and the columns of a data frame that `from` names."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from crc_compiler.arrays import dense
from crc_compiler.codegen.helpers.reading import in_order
from crc_compiler.errors import CRCWarning, DataError, did_you_mean
from crc_compiler.estimators import inputs
from crc_compiler.frontend.model import Model
from crc_compiler.frontend.parameters import Parameter
from crc_compiler.measurement.names import EXACT, lone_bar


def without_parameters(
    estimator: Any, X: Any, keywords: dict[str, Any], fitting: bool
) -> tuple[Any, dict[str, Any]]:
    """The features of X, and the per-row values. A keyword or the estimator's value overrides columns.

    Only a fit insists on the columns. Other calls say for themselves what they lack.
    """
    model = estimator._model
    _require_by_row(model, keywords)
    found = {name: inputs.as_numbers(value) for name, value in keywords.items() if value is not None}
    names = [name for name in getattr(X, "columns", ()) if isinstance(name, str)]
    for name in (name for name in found if model.parameters[name].type == "vector"):
        found[name] = in_order(found[name], names)
    mention_other_order(X, found)
    declared = [parameter for parameter in model.parameters.values() if parameter.columns]
    if not declared or not hasattr(X, "columns"):
        for parameter in (p for p in declared if fitting and p.default is None):
            if parameter.name not in estimator._given(found):
                raise DataError(
                    f"'{parameter.name}' comes from the columns \"{parameter.columns}\", but X has no column "
                    f"names; pass a data frame, or {parameter.name}=…"
                )
        return X, found
    labels = {str(label): label for label in X.columns}
    claimed = {column for parameter in declared for column in columns_for(parameter, list(labels))}
    features, given = [name for name in labels if name not in claimed], estimator._given(found)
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


def mention_other_order(X: Any, beside: dict[str, Any]) -> None:
    """Rows go together by position, as in scikit-learn, though a pandas user may count on the index."""
    if not hasattr(X, "iloc") or inputs.is_dask(X):
        return
    for name, values in beside.items():
        if not hasattr(values, "iloc") or inputs.is_dask(values) or len(values) != len(X):
            continue
        if not values.index.equals(X.index) and values.index.isin(X.index).all():
            warnings.warn(
                f"{name} has the index of X in another order, but rows are matched by position; to match "
                f"them by index, pass {name}.loc[X.index], and otherwise {name}.to_numpy()",
                CRCWarning,
                stacklevel=2,
            )


def columns_for(parameter: Parameter, features: Sequence[str]) -> list[str]:
    """The columns that a parameter's pattern stands for: one for each feature, or those that it lists."""
    pattern = parameter.columns or ""
    if "{}" in pattern:
        return [pattern.replace("{}", name) for name in features]
    return [part.strip() for part in pattern.split(",")] if parameter.symbol.dims else [pattern]


def _values(frame: Any, parameter: Parameter) -> Any:
    if inputs.is_dask(frame):
        return frame
    try:
        values = np.asarray(inputs.as_numbers(frame).to_numpy(), dtype=float)
    except (TypeError, ValueError) as error:
        raise DataError(f"the columns for '{parameter.name}' must hold numbers: {error}") from None
    if parameter.type == "covariance" and len(values) == values.shape[1]:  # lest they be taken for one matrix
        return dense(values)
    return values if parameter.symbol.dims else values[:, 0]


def _with_exact(bars: Any, is_given: Sequence[bool]) -> Any:
    """The bars, with a column of zeros for each feature that has none."""
    if all(is_given):
        return bars
    bars = inputs.as_dask_array(bars) if inputs.is_dask(bars) else bars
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
