"""`crc fit`."""

import time
from dataclasses import replace
from typing import Annotated, Any

import typer

import crc_compiler as crc
from crc_compiler.cli import console, settings
from crc_compiler.cli.options import (
    AsJson,
    ColumnRoles,
    Counts,
    Level,
    OutModel,
    Reading,
    Seed,
    Settings,
    SpecPath,
    TestFile,
    TestSheet,
    TrainingColumns,
    TrainingFlags,
    WrongCall,
    option,
)

_SLOW_SECONDS = 0.3  # of one fit


def fit(
    spec_path: SpecPath,
    source: Annotated[str, typer.Argument(metavar="DATA", help="A table, or a folder or glob of tables.")],
    columns: TrainingColumns,
    training: TrainingFlags,
    reading: Reading,
    set: Settings = None,
    out: OutModel = None,
    as_json: AsJson = False,
    cv: Annotated[
        int | None, option("N", "Folds to cross-validate; 0 for none. 5 on small data.", min=0)
    ] = None,
    test: TestFile = None,
    test_sheet: TestSheet = None,
    scheduler: Annotated[str | None, option("ADDRESS", "A Dask scheduler, for a folder or glob.")] = None,
    intervals: Annotated[
        bool, option("", "Add each coefficient's standard error and interval.", "--intervals")
    ] = False,
    level: Level = 0.95,
    counts: Counts = False,
    seed: Seed = 0,
) -> None:
    """Train a model, and show its regularizer, coefficients and cross-validated score.

    Example: crc fit model.crc cells.csv --target diagnosis --set alpha=0.5 --out cells.crcmodel
    """
    spec = settings.load_spec(spec_path).compiled
    texts = settings.assignments(set, "--set", list(spec.parameters))
    settings.check_output(out, spec_path, source, test, *settings.files_in(texts.values()))
    from crc_compiler.analysis.folds import folds_of
    from crc_compiler.cli import scores, summary, training_data
    from crc_compiler.cli.held_out import Scoring
    from crc_compiler.data.inputs import require_level
    from crc_compiler.data.tables import is_folder
    from crc_compiler.estimators.saving import save_model

    in_parts = is_folder(source)
    if cv == 1 or (cv and in_parts):
        raise WrongCall("--cv takes 0, or 2 folds or more of one file; for a folder, use --test FILE")
    if scheduler and not in_parts:
        raise WrongCall("--scheduler is for a folder or a glob; one file is fitted in memory")
    if intervals and (in_parts or not spec.is_linear):
        raise WrongCall("--intervals needs a linear model and one file; leave it out")
    if counts and not (intervals and columns.weight):
        raise WrongCall("--counts says what --weight means for --intervals; give both, or leave it out")
    require_level(level)
    with training_data.cluster(scheduler):
        rows, values = training_data.with_values(
            spec, training_data.for_training(spec, source, columns, reading, texts), texts
        )
        testing = replace(reading, sheet=test_sheet)
        held_out = (
            training_data.held_out(spec, rows, test, ColumnRoles(missing=columns.missing), testing)
            if test
            else None
        )
        folds = folds_of(rows, cv, seed, not spec.regression) if cv else []
        started = time.monotonic()
        options = training_data.fit_options(spec, rows, training, seed).with_values(values)
        model = training_data.train(spec, rows, options)
        if out:
            save_model(model, out)
        table = (
            _intervals(model, rows, level, counts, seed, time.monotonic() - started) if intervals else None
        )
        if not as_json:
            summary.show_model(model, rows, texts, table, level)
        scoring = Scoring(model, rows, held_out)
        lines = scoring.on_training() + scoring.on_test()
    try:
        lines += scoring.by_folds(scoring.default_folds(seed) if cv is None and not as_json else folds)
    except crc.DataError as error:  # the fit itself stands
        console.say("warning", f"no cross-validation: {error}")
    if as_json:
        summary.show_json(
            summary.facts(model, rows)
            | summary.interval_facts(table, level)
            | scores.fit_facts(lines, scoring.by_group)
        )
    else:
        scores.show_fit(lines, scoring.notes if lines else [], scoring.quantile)
        scores.show_groups(scoring.by_group)
    if out:
        console.say("note", f"saved the model to {out}")


def _intervals(model: Any, rows: Any, level: float, counts: bool, seed: int, seconds_a_fit: float) -> Any:
    from crc_compiler.analysis.bootstrap import DRAWS, coefficients

    if seconds_a_fit > _SLOW_SECONDS:
        console.say("note", f"the intervals take {DRAWS} more fits")
    return coefficients(model, rows, None, level, groups=rows.groups, counts=counts, seed=seed)
