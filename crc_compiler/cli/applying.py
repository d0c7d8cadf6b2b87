"""The commands that take a saved model and a table."""

import io
from typing import Annotated, Any

import crc_compiler as crc
from crc_compiler.cli import console, settings
from crc_compiler.cli.options import Columns, DataPath, ModelPath, OutFile, Reading, WrongCall, option


def _open(
    model_path: str, source: str, columns: Columns, reading: Reading, **needs: Any
) -> tuple[Any, Any, Any]:
    """The model, the table's rows, and their features as the model takes them."""
    from crc_compiler.cli import data

    model = crc.load_model(model_path)
    rows = data.as_in_training(model._model, data.layout_of(model), source, columns, reading, **needs)
    return model, rows, data.features(rows, model)


def _write_table(results: dict[str, Any], out: str | None) -> None:
    from crc_compiler.tables import write_csv

    write_csv(results, text := io.StringIO())
    console.write(text.getvalue(), out)


def predict(
    model_path: ModelPath,
    source: DataPath,
    columns: Columns,
    reading: Reading,
    scores: Annotated[bool, option(None, "Add a classifier's scores.", "--scores")] = False,
    probabilities: Annotated[
        bool, option(None, "Add each class's probability (logistic loss).", "--probabilities")
    ] = False,
    out: OutFile = None,
) -> None:
    """Predict each row of a table, as CSV.

    Example: crc predict cells.crcmodel new.csv --id sample --confidence
    """
    from crc_compiler.tables import spell_labels

    settings.check_output(out, model_path, source)
    model, rows, X = _open(model_path, source, columns, reading)
    classes = spell_labels(getattr(model, "classes_", []), rows.layout)
    results = {"prediction": spell_labels(model.predict(X), rows.layout)}
    if scores and not classes:
        raise WrongCall("--scores is for classifiers; a regression's score is its prediction")
    if probabilities and not hasattr(model, "predict_proba"):
        raise WrongCall("--probabilities needs a spec with 'classify logistic'; try --scores or --confidence")
    if scores:
        names = ["score"] if len(classes) == 2 else [f"score {label}" for label in classes]
        results |= zip(names, model.decision_function(X).reshape(X.shape[0], -1).T.tolist(), strict=True)
    if probabilities:
        results |= zip((f"probability {c}" for c in classes), model.predict_proba(X).T.tolist(), strict=True)
    _write_table(_identified(results, rows, columns), out)


def _identified(results: dict[str, Any], rows: Any, columns: Columns) -> dict[str, Any]:
    """Where rows may have been dropped, each result says which line it is for."""
    if columns.id:
        name = rows.layout["id"].lstrip("\0")
        return {f"{name} (id)" if name in results else name: rows.ids} | results
    return ({"line": rows.lines} if rows.layout["missing"] == "drop" else {}) | results
