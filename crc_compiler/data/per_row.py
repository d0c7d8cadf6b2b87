"""Per-row parameters: the keywords of a call, and the columns of a data frame that `from` names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from crc_compiler.arrays import dense
from crc_compiler.data import inputs
from crc_compiler.data.bar_names import EXACT, lone_bar
from crc_compiler.data.order import by_feature, require_same_rows
from crc_compiler.errors import DataError, did_you_mean
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.parameters import Parameter


def without_parameters(
    spec: CheckedSpec,
    values: Mapping[str, Any],
    X: Any,
    keywords: dict[str, Any],
    like: inputs.Features | None,
) -> tuple[Any, dict[str, Any]]:
    """The features of X, and the per-row values. A keyword, or one of the `values`, overrides columns.

    Only a fit, which has no features to be `like`, insists on the columns. Other calls say what they lack.
    """
    _require_by_row(spec, keywords)
    X, found = _split(spec, values, X, keywords, fitting=like is None)
    columns = [column for column in getattr(X, "columns", ()) if isinstance(column, str | Real)]
    found = {name: inputs.as_numbers(value, f"'{name}'") for name, value in found.items()}
    return X, in_feature_order(spec, found, (like and like.labels) or columns)


def given_values(
    spec: CheckedSpec, values: Mapping[str, Any], per_row: Mapping[str, Any], features: inputs.Features
) -> dict[str, Any]:
    """The parameters that have a value: the rows' own, or else one of the `values`."""
    own = {name: value for name, value in values.items() if name not in per_row}
    given = {**in_feature_order(spec, own, features.labels), **per_row}
    return {name: value for name, value in given.items() if value is not None}


def row_values(spec: CheckedSpec, given: Mapping[str, Any], rows: int) -> dict[str, Any]:
    """The values that have an entry for each of so many rows."""
    return {
        name: value
        for name, value in given.items()
        if name in spec.by_row and (inputs.is_dask(value) or np.shape(value)[:1] == (rows,))
    }


def in_feature_order(spec: CheckedSpec, values: dict[str, Any], features: Sequence[Any]) -> dict[str, Any]:
    """The values, with the frames and series among them in the order of the features."""
    found = dict(values)
    for name, value in values.items():
        parameter = spec.parameters.get(name)
        if parameter is None or not parameter.symbol.dims:
            continue
        wanted = columns_for(parameter, [str(feature) for feature in features]) if parameter.columns else []
        if wanted and set(wanted) == set(getattr(value, "columns", ())):
            found[name] = value[wanted]
        else:
            found[name] = by_feature(value, features, f"'{name}'", by_row=parameter.per == "row")
    return found


def require_rows_in_order(spec: CheckedSpec, values: Mapping[str, Any], beside: dict[str, Any]) -> None:
    """`beside` holds X and what goes with its rows. The per-row ones among the `values` count too."""
    own = {name: value for name, value in values.items() if name in spec.by_row and beside.get(name) is None}
    require_same_rows(beside | own)


def _split(
    spec: CheckedSpec, values: Mapping[str, Any], X: Any, keywords: dict[str, Any], fitting: bool
) -> tuple[Any, dict[str, Any]]:
    found = {name: value for name, value in keywords.items() if value is not None}
    given = {name for name, value in {**values, **found}.items() if value is not None}
    declared = [parameter for parameter in spec.parameters.values() if parameter.columns]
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


def _require_by_row(spec: CheckedSpec, keywords: dict[str, Any]) -> None:
    for name in keywords:
        if name in spec.by_row:
            continue
        hint = "pass it to the estimator" if name in spec.parameters else "declare it with 'param … per row'"
        raise DataError(
            f"this call takes only per-row parameters, and '{name}' is "
            f"none{did_you_mean(name, set(spec.parameters) - {name}) or '; ' + hint}"
        )
