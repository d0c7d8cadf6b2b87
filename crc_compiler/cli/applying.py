"""The commands that take a saved model and a table."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Annotated, Any

import crc_compiler as crc
from crc_compiler.cli import console, settings
from crc_compiler.cli.options import (
    ColumnRoles,
    Counts,
    DataPath,
    Level,
    ModelPath,
    NoiseLaw,
    OutFile,
    Reading,
    TestSheet,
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

    @contextmanager
    def open(
        self, columns: ColumnRoles, reading: Reading, out: str | None, robust: bool = True, **needs: Any
    ) -> Iterator[tuple[Any, Any]]:
        """The fitted model, and the table's rows.

        Rows that are not `robust` need only the error bars of `measured x`.
        """
        from crc_compiler.cli import training_data
        from crc_compiler.estimators.estimator import fitted_model

        model = fitted_model(crc.load_model(self.model_path))
        spec = model.spec
        texts = settings.assignments(self.set, "--set", list(spec.parameters))
        for name in (name for name in texts if spec.parameters[name].per != "row"):
            raise WrongCall(f"--set: '{name}' is part of the fitted model; to change it, fit again")
        settings.check_output(out, self.model_path, self.source, *settings.files_in(texts.values()))
        layout = training_data.layout_of(model)
        bars, wanted = (
            model.measurement.needs if model.measurement else [],
            layout["per_row"].keys() - texts.keys(),
        )
        if "target" not in needs:
            wanted &= (wanted - spec.of_errors_alone if robust else set()) | set(bars)
        layout["per_row"] = {name: used for name, used in layout["per_row"].items() if name in wanted}
        rows = training_data.as_in_training(
            spec, layout, self.source, columns, reading, per_row="required", **needs
        )
        rows, values = training_data.with_values(spec, rows, texts)
        rows = replace(rows, features=model.features, per_row=rows.per_row | values)
        with training_data.by_line(rows):
            yield model, rows


def _write_table(results: dict[str, Any], ids: Any, rows: Any, out: str | None) -> None:
    from crc_compiler.data.tables import write_csv

    if ids is not None:
        name = rows.layout["id"].lstrip("\0")
        results = {f"{name} (id)" if name in results else name: ids} | results
    write_csv(results, text := io.StringIO())
    console.write(text.getvalue(), out)


def predict(
    sources: Sources,
    columns: ColumnRoles,
    reading: Reading,
    scores: Annotated[bool, option("", "Add a classifier's scores.", "--scores")] = False,
    probabilities: Annotated[
        bool, option("", "Add each class's probability (logistic loss).", "--probabilities")
    ] = False,
    confidence: Annotated[
        bool, option("", "Add what noise can do to the label or the score.", "--confidence")
    ] = False,
    interval: Annotated[
        bool, option("", "Add an interval for a regression's true target.", "--interval")
    ] = False,
    level: Level = 0.95,
    counts: Counts = False,
    noise: NoiseLaw = None,
    out: OutFile = None,
) -> None:
    """Predict each row of a table, as CSV.

    Example: crc predict cells.crcmodel new.csv --id sample --confidence
    """
    from crc_compiler.data.inputs import require_level
    from crc_compiler.data.tables import spell_labels

    if noise and not confidence:
        raise WrongCall("--noise is the law that --confidence assumes; add --confidence")
    if counts and not interval:
        raise WrongCall("--counts says what the fit's weights mean for --interval; add --interval")
    with sources.open(columns, reading, out, robust=confidence) as (model, rows):
        classes = [] if model.classes is None else spell_labels(model.classes, rows.layout)
        if scores and not classes:
            raise WrongCall("--scores is for classifiers; a regression's score is its prediction")
        if probabilities and model.spec.link != "logit":
            raise WrongCall(
                "--probabilities needs a spec with 'classify logistic'; try --scores or --confidence"
            )
        if interval and classes:
            raise WrongCall("--interval is for regressions; try --probabilities or --confidence")
        # Where rows may have been dropped, each result says which line it is for.
        has_holes = rows.layout["missing"] == "keep" and rows.lines[-1] - rows.lines[0] >= len(rows.lines)
        dropped = has_holes or rows.layout["missing"] == "drop"
        results = {"line": rows.lines} if dropped and rows.ids is None else {}
        results["prediction"] = spell_labels(model.predict(rows), rows.layout)
        if scores:
            names = ["score"] if len(classes) == 2 else [f"score {label}" for label in classes]
            results |= zip(names, model.scores(rows).T, strict=True)
        if probabilities:
            results |= zip(
                (f"probability {label}" for label in classes), model.probabilities(rows).T, strict=True
            )
        if interval:
            require_level(level)
            results["lower"], results["upper"] = model.interval(rows, model.forecast(counts), level)
        if confidence:
            results |= _under_noise(model, rows, level, noise)
    _write_table(results, rows.ids, rows, out)


def _under_noise(model: Any, rows: Any, level: float, noise: str | None) -> dict[str, Any]:
    from crc_compiler.analysis import guarantee

    found: Any = guarantee(model, rows, level=level, noise=noise)
    console.notes([found.notes[0], found.notes[-1]])
    if found.confidence is not None:
        return {"confidence": found.confidence, "confidence_any": found.confidence_any}
    ends = [*found.interval.T, *found.interval_any.T]
    return dict(zip(["score_lower", "score_upper", "score_lower_any", "score_upper_any"], ends, strict=True))


def influence(
    sources: Sources,
    columns: ColumnRoles,
    reading: Reading,
    top: Annotated[int | None, option("N", "Only the N most influential rows.", min=1)] = None,
    out: OutFile = None,
) -> None:
    """Rank the training rows by how much each one moves the model, as CSV.

    Example: crc influence cells.crcmodel cells.csv --id sample --top 10
    """
    from crc_compiler.analysis import influential_rows

    with sources.open(columns, reading, out, target="required", again=True) as (model, rows):
        ranking = influential_rows(model, rows, None)[:top]
    order = ranking["row"].to_numpy()
    results = {"line": rows.lines[order], "influence": ranking["influence"].to_numpy()}
    _write_table(results, None if rows.ids is None else rows.ids[order], rows, out)


def report(
    sources: Sources,
    columns: ColumnRoles,
    reading: Reading,
    out: Annotated[str, option("FILE", "The page to write.")] = "report.html",
    test: Annotated[str | None, option("FILE", "Score on this table, in place of cross-validating.")] = None,
    test_sheet: TestSheet = None,
    noise: NoiseLaw = None,
) -> None:
    """Write one HTML page with the held-out score, the formula, a stress test and the derivation.

    Example: crc report cells.crcmodel cells.csv --out report.html
    """
    from crc_compiler.analysis.report.page import Choices, write_page
    from crc_compiler.analysis.scoring import score, scorings
    from crc_compiler.cli import training_data

    settings.check_output(out, test)
    with sources.open(columns, reading, out, target="required", again=True) as (model, rows):
        ids = [f"line {line}" for line in rows.lines] if rows.ids is None else rows.ids
        choices = Choices(ids, rows.feature_names, columns.target, noise)
        if test:
            spec, layout = model.spec, training_data.layout_of(model)
            testing = replace(reading, sheet=test_sheet)
            held_out = training_data.held_out(
                spec, replace(rows, layout=layout), test, replace(columns, id=None), testing
            )
            held_out = training_data.for_scoring(spec, held_out, model.options)
            choices = replace(choices, test=held_out)
            with training_data.by_line(held_out):  # a bad value shows now, by its own file
                score(model, held_out, scorings(spec, held_out)[0])
        write_page(model, rows, out, choices)
    console.say("note", f"wrote {out}")
