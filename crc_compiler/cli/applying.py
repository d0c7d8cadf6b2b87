"""The commands that take a saved model and a table."""

import io
from dataclasses import dataclass
from typing import Annotated, Any

import crc_compiler as crc
from crc_compiler.cli import console, settings
from crc_compiler.cli.options import (
    Columns,
    DataPath,
    ModelPath,
    NoiseLaw,
    OutFile,
    Reading,
    WrongCall,
    option,
)


@dataclass
class Sources:
    model_path: ModelPath
    source: DataPath
    set: Annotated[
        list[str] | None, option("NAME=VALUE", "A per-row parameter: an expression, or @FILE.", "--set")
    ] = None

    def open(self, columns: Columns, reading: Reading, out: str | None, **needs: Any) -> tuple[Any, Any, Any]:
        """The model, the table's rows, and their features as the model takes them."""
        from crc_compiler.cli import data
        from crc_compiler.estimators.fitted import Fitted

        model = crc.load_model(self.model_path)
        spec = Fitted(model).spec
        texts = settings.assignments(self.set, "--set", list(spec.parameters))
        for name in (name for name in texts if spec.parameters[name].per != "row"):
            raise WrongCall(f"--set: '{name}' is part of the fitted model; to change it, fit again")
        settings.check_output(out, self.model_path, self.source, *settings.files_in(texts.values()))
        layout = data.layout_of(model)
        layout["per_row"] = {name: used for name, used in layout["per_row"].items() if name not in texts}
        rows = data.as_in_training(spec, layout, self.source, columns, reading, **needs)
        rows, values = data.with_values(spec, rows, texts)
        return model.set_params(**values), rows, data.features(rows, model)


def _write_table(results: dict[str, Any], ids: Any, rows: Any, out: str | None) -> None:
    from crc_compiler.tables import write_csv

    if ids is not None:
        name = rows.layout["id"].lstrip("\0")
        results = {f"{name} (id)" if name in results else name: ids} | results
    write_csv(results, text := io.StringIO())
    console.write(text.getvalue(), out)


def predict(
    sources: Sources,
    columns: Columns,
    reading: Reading,
    scores: Annotated[bool, option("", "Add a classifier's scores.", "--scores")] = False,
    probabilities: Annotated[
        bool, option("", "Add each class's probability (logistic loss).", "--probabilities")
    ] = False,
    confidence: Annotated[
        bool, option("", "Add the chance that noise leaves the label, or an interval.", "--confidence")
    ] = False,
    level: Annotated[float, option("P", "The chance that a regression's interval holds.")] = 0.95,
    noise: NoiseLaw = None,
    out: OutFile = None,
) -> None:
    """Predict each row of a table, as CSV.

    Example: crc predict cells.crcmodel new.csv --id sample --confidence
    """
    from crc_compiler.tables import spell_labels

    if noise and not confidence:
        raise WrongCall("--noise is the law that --confidence assumes; add --confidence")
    model, rows, X = sources.open(columns, reading, out, per_row="required" if confidence else "ignored")
    classes = spell_labels(getattr(model, "classes_", []), rows.layout)
    if scores and not classes:
        raise WrongCall("--scores is for classifiers; a regression's score is its prediction")
    if probabilities and not hasattr(model, "predict_proba"):
        raise WrongCall("--probabilities needs a spec with 'classify logistic'; try --scores or --confidence")
    # Where rows may have been dropped, each result says which line it is for.
    results = {"line": rows.lines} if rows.layout["missing"] == "drop" and rows.ids is None else {}
    results["prediction"] = spell_labels(model.predict(X), rows.layout)
    if scores:
        names = ["score"] if len(classes) == 2 else [f"score {label}" for label in classes]
        results |= zip(names, model.decision_function(X).reshape(X.shape[0], -1).T, strict=True)
    if probabilities:
        results |= zip((f"probability {label}" for label in classes), model.predict_proba(X).T, strict=True)
    if confidence:
        from crc_compiler.analysis import guarantee

        found: Any = guarantee(model, X, level=level, noise=noise, **rows.per_row)
        console.notes([found.notes[0], found.notes[-1]])
        if classes:
            results |= {"confidence": found.confidence, "confidence_any": found.confidence_any}
        else:
            ends = [*found.interval.T, *found.interval_any.T]
            results |= zip(["lower", "upper", "lower_any", "upper_any"], ends, strict=True)
    _write_table(results, rows.ids, rows, out)


def influence(
    sources: Sources,
    columns: Columns,
    reading: Reading,
    top: Annotated[int | None, option("N", "Only the N most influential rows.", min=1)] = None,
    out: OutFile = None,
) -> None:
    """Rank the training rows by how much each one moves the model, as CSV.

    Example: crc influence cells.crcmodel cells.csv --id sample --top 10
    """
    from crc_compiler.analysis import influential_rows

    model, rows, X = sources.open(columns, reading, out, target="required", per_row="required", again=True)
    ranking = influential_rows(model, X, rows.y, sample_weight=rows.weights, **rows.per_row)[:top]
    order = ranking["row"].to_numpy()
    results = {"line": rows.lines[order], "influence": ranking["influence"].to_numpy()}
    _write_table(results, None if rows.ids is None else rows.ids[order], rows, out)


def report(
    sources: Sources,
    columns: Columns,
    reading: Reading,
    out: Annotated[str, option("FILE", "The page to write.")] = "report.html",
) -> None:
    """Write one HTML page with the derivation, guarantees, stress test and influential rows.

    Example: crc report cells.crcmodel cells.csv --out report.html
    """
    model, rows, X = sources.open(columns, reading, out, target="required", per_row="required", again=True)
    from crc_compiler.api.evidence import write_report

    ids = [f"line {line}" for line in rows.lines] if rows.ids is None else rows.ids
    write_report(
        model, X, rows.y, out, ids=ids, sample_weight=rows.weights, feature_names=rows.feature_names,
        **rows.per_row,
    )  # fmt: skip
    console.say("note", f"wrote {out}")
