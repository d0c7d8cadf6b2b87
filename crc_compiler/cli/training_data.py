"""From tables and flags to an estimator and its arguments."""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from crc_compiler.analysis.examples import Examples
from crc_compiler.api.spec import Spec
from crc_compiler.cli import advice, console, roles, settings
from crc_compiler.cli.options import ColumnRoles, Missing, Reading, TrainingFlags, WrongCall, given
from crc_compiler.data import tables
from crc_compiler.data.tables import Dataset
from crc_compiler.data.tables.cells import listed, shown
from crc_compiler.data.tables.extraction import Need
from crc_compiler.data.tables.layout import MissingBars
from crc_compiler.data.tables.matching import NAMED_NOW
from crc_compiler.derivation.derivations import Model
from crc_compiler.errors import BadValue, CRCError, DataError
from crc_compiler.estimators.fitted import Fitted


def for_training(
    spec: Spec, source: str, columns: ColumnRoles, reading: Reading, valued: Collection[str]
) -> Dataset:
    """`valued` names the parameters that have a value from elsewhere."""
    options = tables.ReadOptions(**given(reading))
    if tables.is_folder(source):
        data = tables.folder_data(source, roles.for_training(spec.compiled, columns, valued), options)
    else:
        data = _from_file(spec.compiled, tables.load_table(source, options), columns, valued)
    layout = tables.Layout(**data.layout)
    if columns.replicates:
        data.notes.append(roles.use_of_pooled_bars(layout))
    if not getattr(columns, "features", None):
        data.notes += advice.among_features(spec.compiled, layout)
    console.notes(data.notes)
    labels, rows = data.layout["labels"] or {}, data.X.shape[0]
    if len(labels) > max(20, rows / 2) or (
        len(labels) > 2 and any(isinstance(v, float) and v % 1 for v in labels.values())
    ):
        raise DataError(
            f"{source}: the target '{data.layout['target']}' has {len(labels)} different values, which are "
            "hardly classes; for a regression, add a line such as 'regress absolute' to the spec"
        )
    return data


def _from_file(model: Model, table: tables.Table, columns: ColumnRoles, valued: Collection[str]) -> Dataset:
    try:
        if columns.target is None and table.sparse is None:
            raise WrongCall(
                f"name the column to predict with --target; {table.source} has {listed(table.columns, 20)}"
            )
        if columns.target and table.sparse is None:
            columns = replace(columns, target=table.find(columns.target))
        data = tables.training_data(table, roles.for_training(model, columns, valued))
    except CRCError as error:
        console.notes(table.notes)  # a guess about the file may be the cause
        if isinstance(error, MissingBars):
            aside = {*table.index, *roles.set_aside(table, columns)}
            free = [name for name in table.columns if name not in aside]
            console.notes(advice.by_other_names(model, table, free, columns.target))
        raise
    data.notes += advice.split_off(model, table, tables.Layout(**data.layout))
    return data


def as_in_training(
    model: Model, layout: Mapping[str, Any], source: str, columns: ColumnRoles, reading: Reading,
    again: bool = False, **needs: Need,
) -> Dataset:  # fmt: skip
    """With `again`, this is the training table, so its identifier and dropped rows are as they were."""
    require_one_file(source)
    table = tables.load_table(source, tables.ReadOptions(**given(reading)))
    if again:
        row_id = columns.id or (layout["id"] and table.lookup(layout["id"]))
        columns = replace(columns, id=row_id, missing=columns.missing or layout["missing"])
    elif "x" in model.measured and layout["missing"] != "mean":
        columns = replace(columns, missing=columns.missing or Missing.keep)
    group = table.lookup(layout["group"]) if again and layout["group"] else None
    data = tables.matching_data(table, layout, replace(roles.as_given(model, columns), group=group), **needs)
    console.notes(data.notes)
    return data


def require_one_file(source: str) -> None:
    if tables.is_folder(source):
        raise DataError(f"{source} is no file; only 'crc fit' takes a folder or a glob")


def layout_of(model: Any) -> dict[str, Any]:
    """A model that was fitted in Python has only its feature names, or their number, and its spec."""
    if not (layout := getattr(model, "layout_", None)):
        features = getattr(model, "feature_names_in_", model.n_features_in_)
        layout = tables.layout_for(features, getattr(model, "classes_", None))
        layout["per_row"] = (
            roles.declared_columns(Fitted(model), layout["features"]) if layout["named"] else {}
        )
        layout["missing"] = "keep" if "x" in Fitted(model).spec.measured else layout["missing"]
    return tables.checked_layout(layout, model.n_features_in_)


def features(data: Dataset, model: Any = None) -> Any:
    """X with its names, uncopied, unless it is sparse or the fitted `model` knows no names."""
    if not isinstance(data.X, np.ndarray) or not (model is None or hasattr(model, "feature_names_in_")):
        # The reader has matched the columns already.
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        return data.X
    return pd.DataFrame(data.X, columns=data.feature_names, copy=False)


def examples(data: Dataset, model: Any = None) -> Examples:
    return Examples(features(data, model), data.y, data.weights, data.per_row, data.groups)


def held_out(model: Model, training: Dataset, source: str, columns: ColumnRoles, reading: Reading) -> Dataset:
    """The table of --test."""
    layout = training.layout
    test = as_in_training(model, layout, source, columns, reading, target="required", per_row="optional")
    is_dense = isinstance(training.X, np.ndarray) and isinstance(test.X, np.ndarray)
    if is_dense and np.array_equal(test.X, training.X, equal_nan=True):
        console.say("warning", f"{source} holds the training rows, so its score is not held out")
    return test


def with_values(model: Model, data: Dataset, texts: Mapping[str, str]) -> tuple[Dataset, dict[str, Any]]:
    """The values for the estimator. Those with an entry for each row join the data, for folds to split."""
    rows, own = data.X.shape[0], dict(data.per_row)
    shared: dict[str, Any] = {}
    for name, text in texts.items():
        if name in own:
            raise WrongCall(f"'{name}' has columns and a value too; give it one of them")
        value = settings.value(model, name, text, data.feature_names, rows)
        parameter = model.parameters[name]
        by_row = parameter.per == "row" and parameter.type != "matrix" and np.shape(value)[:1] == (rows,)
        (own if by_row else shared)[name] = value
    return replace(data, per_row=own), shared


def estimator(spec: Spec, data: Dataset, training: TrainingFlags, seed: int) -> Any:
    options: dict[str, Any] = given(training) | {"verbose": training.verbose or None, "random_state": seed}
    if training.class_weight and spec.compiled.regression:
        raise WrongCall("a regression has no classes; leave out --class-weight, or use --weight COLUMN")
    if training.n_components and not spec.compiled.kernel:
        raise WrongCall("--n-components is for a spec with a kernel; leave it out")
    if training.class_weight and training.class_weight != "balanced":
        options["class_weight"] = _class_weights(training.class_weight, data.layout["labels"])
    return spec.estimator(**options)


def _class_weights(text: str, labels: Mapping[str, Any]) -> dict[Any, float]:
    try:
        pairs = (entry.rsplit("=", 1) for entry in text.split(","))
        return {labels[label.strip()]: float(weight) for label, weight in pairs}
    except (KeyError, ValueError):
        raise WrongCall(
            f"cannot use --class-weight '{text}'; give balanced, or LABEL=NUMBER,… "
            f"for the labels {listed(labels)}"
        ) from None


def train(model: Any, data: Dataset) -> Any:
    X = features(data)
    if hasattr(X, "dask") and any(
        re.search("{[^}]", v) for v in model.get_params().values() if isinstance(v, str)
    ):
        # Mappings need the features' names. Only then is a frame worth its extra pass over the files.
        X = X.to_dask_dataframe(columns=data.feature_names)
    with by_line(data):
        model.fit(X, data.y, data.weights, **data.per_row)
    model.layout_ = data.layout
    return model


def for_rows(model: Any, data: Dataset) -> Any:
    """The model, set to predict these rows with their own error bars."""
    return Fitted(model).with_bars(data.per_row)


@contextmanager
def by_line(data: Dataset) -> Iterator[None]:
    """While this lasts, a bad per-row value is placed by its line and column in the file."""
    try:
        yield
    except BadValue as bad:
        origin = data.origins[max(first for first in data.origins if first <= bad.row)]
        column = data.layout["per_row"].get(bad.name, {})
        if not isinstance(column, str):
            is_by_feature = bad.entry is not None and bad.entry < len(data.feature_names)
            feature = data.feature_names[bad.entry] if is_by_feature else ""
            column = column.get(feature, feature)
        where = f", column {shown(column.removeprefix(NAMED_NOW))}" if column else ""
        raise DataError(f"{origin} {int(data.lines[bad.row])}{where}: {bad.problem}") from None


@contextmanager
def cluster(address: str | None) -> Iterator[None]:
    """While this lasts, Dask sends its work to the scheduler at `address`."""
    if address is None:
        yield
        return
    try:
        from distributed import Client

        client = Client(address, timeout=10)
    except ImportError:
        raise DataError(
            "--scheduler needs Dask; install the extra crc-compiler[dask] (pip install '.[dask]')"
        ) from None
    except (OSError, ValueError) as error:
        raise DataError(f"cannot reach a Dask scheduler at {address} ({error}); check the address") from None
    with client:
        if not client.nthreads():
            console.say("note", f"the scheduler at {address} has no workers yet; waiting for one")
        yield
