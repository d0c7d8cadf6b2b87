"""Reading an emitted module's arguments. This needs only numpy."""

from typing import Any

import numpy as np

from crc_compiler.data.feature_names import feature_order


def check(holds: Any, message: str) -> None:
    if not np.all(holds):
        raise ValueError(message)


class Values(dict[str, Any]):
    def __init__(self, table: Any, given: Any, **data: Any):
        check(given.keys() <= table.keys(), f"unknown parameter among {[*given]}; there are {[*table]}")
        vars(self).update({"X": None, "names": [], "kept": [True]} | data, table=table, given=given)

    def __missing__(self: Any, name: str) -> Any:  # a parameter is read when it is first used
        read, default, *rule = self.table[name]
        check("." not in name or self.X is not None, f"no data here for {name}; give what uses it a value")
        if (value := self.given.get(name)) is None:
            value = default(self) if callable(default) else default
        check(value is not None, f"the parameter {name!r} has no value; give it as a keyword")
        self[name] = value = read(value, repr(name), self)
        check(not rule or rule[0](value), f"{name!r} must {rule and rule[1]}")
        return value


def floats(value: Any, name: str, names: Any = ()) -> Any:
    """An array. A mapping, a series or a frame goes by the features' names."""
    keys = set(value.keys() if hasattr(value, "keys") else getattr(value, "columns", ()))
    if isinstance(value, dict) or keys & set(names):
        check(keys == set(names), f"{name} must name exactly the columns of X, which must be a data frame")
        value = value.loc[names] if set(getattr(value, "index", ())) == keys else value
        value = np.stack([np.asarray(value[key], float) for key in names], axis=-1)
    for key, own in zip(getattr(value, "keys", list)(), names, strict=False):
        named = set(names) & set(str(key).replace("_", " ").split())
        check(not named or own in str(key), f"{name} has {key!r} in the place of {own!r}; put it in order")
    check(not isinstance(value, str), f"{name} must be numbers; this module reads no expressions")
    value = np.ma.asarray(value.toarray() if hasattr(value, "toarray") else value, float).filled(np.nan)
    check(~np.isnan(value), f"{name} must hold no empty value or NaN")
    return value


def number(value: Any, name: str, values: Any) -> Any:
    check((value := floats(value, name)).size == 1, f"{name} must be of size 1, not {value.shape}")
    return value.ravel()[0]


def vector(value: Any, name: str, values: Any, size: int = 0) -> Any:
    """A number stands for every entry. The size 0 is the number of features, and -1 is any."""
    value = floats(value, name, values.names)
    if size <= 0:
        size = len(value) if size < 0 and value.ndim else values.features
    check(value.shape in ((), (size,)), f"{name} must be a vector of size {size}, not {value.shape}")
    return value + np.zeros(size)


def matrix(value: Any, name: str, values: Any) -> Any:
    value = floats(value, name, values.names)
    check(value.ndim == 2, f"{name} must be a matrix, not of shape {value.shape}")
    return value


def covariance(value: Any, name: str, values: Any, size: int = 0) -> Any:
    """A matrix, or its diagonal. The size 0 is the number of features, and -1 is any."""
    value = floats(value, name, values.names)
    n = len(value) if size < 0 and value.ndim else max(size, 0) or values.features
    check(value.shape in ((), (n,), (n, n)), f"{name} must be of size {n} × {n}, not {value.shape}")
    S = value / np.sqrt(np.abs(np.outer(*[np.diag(value)] * 2)) + 1e-300) if value.ndim == 2 else value
    valid = np.allclose(S, S.T) and np.linalg.eigvalsh(S)[0] > -1e-7 if S.ndim == 2 else S >= 0
    check(np.isfinite(value) & valid, f"{name} must be finite, symmetric and positive semidefinite")
    return value + np.zeros(n)


def in_order(bars: Any, names: Any) -> Any:
    """A frame in the features' order, if its columns name them."""
    order = feature_order(list(getattr(bars, "columns", ())), list(names), "a frame of per-row values")
    return bars if order is None else bars[order]


def stacked_rows(rows: Any, rank: int) -> Any:
    """One array of the rows' values. A matrix that is given as its diagonal is written out."""
    return np.array([np.diag(row) if rank == 2 and row.ndim == 1 else row for row in rows])


def by_row(read: Any, rank: int, default_by_row: bool = False) -> Any:
    """A reader of one value for each row, or of one for all. A value has `rank` axes or fewer."""

    def reader(value: Any, name: str, values: Any) -> Any:
        is_given = values.given.get(name[1:-1]) is not None  # the name comes in quotes
        is_list = isinstance(value, list | tuple)
        if rank == 1:
            value = in_order(value, values.names)
        value = floats(value, name, values.names if rank else ())
        least_axes = 3 if read is matrix else 1
        if is_given and value.ndim >= least_axes and len(value) == len(values.kept):
            is_ambiguous = is_list and rank > 0 and values.features > 1 and value.shape == (values.features,)
            check(not is_ambiguous, f"{name} could go by rows or by features; give it as a table")
            rows = [read(row, name, values) for row in value[values.kept]]
        elif default_by_row and not is_given:
            rows = [read(row, name, values) for row in value]
        else:
            rows = [read(value, name, values)] * np.count_nonzero(values.kept)
        return stacked_rows(rows, rank)

    return reader


def by_class(read: Any, rank: int) -> Any:
    """A reader of a mapping by label, or of one value for all. It gives each row its class's value."""

    def spelled(label: Any) -> str:
        try:
            return format(float(label), ".15g")
        except (TypeError, ValueError):
            return str(label)

    def reader(value: Any, name: str, values: Any) -> Any:
        rows = [value] * np.count_nonzero(values.kept)
        if isinstance(value, dict) and values.X is not None:
            own = {spelled(label): entry for label, entry in value.items()}
            check(set(map(spelled, values.y)) <= own.keys(), f"{name} must have a value for every class")
            rows = [own[spelled(label)] for label in values.y]
        return stacked_rows([read(row, name, values) for row in rows], rank)

    return reader


def columns_for(pattern: Any, features: Any) -> Any:
    if isinstance(pattern, list):
        return pattern
    return [pattern.replace("{}", name) for name in features] if "{}" in pattern else [pattern]


def bars_in(X: Any, params: Any, patterns: Any, features: Any) -> Any:
    """The parameters, with those that a data frame's columns hold."""
    if not features or not hasattr(X, "columns"):
        return params
    params = dict(params)
    for name, pattern in patterns.items():
        wanted = columns_for(pattern, features)
        table = X if params.get(name) is None else params[name]
        if hasattr(table, "columns") and set(wanted) <= {*table.columns, "0"}:  # "0" is an exact feature
            columns = [table[c] if c in table.columns else np.zeros(len(X)) for c in wanted]
            bars = np.column_stack(columns).astype(float)
            params[name] = bars[:, 0] if wanted == [pattern] else bars
        check(params.get(name) is not None, f"X must have the columns {wanted}, or {name!r} be given")
    return params


def without_bars(X: Any, params: Any, patterns: Any) -> Any:
    """The features of a data frame, and the parameters with those that its other columns hold."""
    names = [name for name in getattr(X, "columns", ()) if isinstance(name, str)]
    taken = {column for pattern in patterns.values() for column in columns_for(pattern, names)}
    features = [name for name in names if name not in taken]
    params = bars_in(X, params, patterns, features)
    if names:
        X = X[features]
    return X, params


def read_features(X: Any, names: Any = ()) -> Any:
    check(set(names) <= set(getattr(X, "columns", names)), f"X must have the columns {names}")
    X = X[names] if names and hasattr(X, "columns") else X
    X = X.tocsr().astype(float) if hasattr(X, "tocsr") else floats(X, "X")
    check(X.ndim == 2 and np.isfinite(abs(X).max()), "X must be a table of finite numbers, rows by features")
    return X
