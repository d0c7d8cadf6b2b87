"""`crc tune`."""

import itertools
import re
import warnings
from dataclasses import replace
from typing import Annotated, Any

from crc_compiler.cli import console, settings
from crc_compiler.cli.options import (
    AsJson,
    ColumnRoles,
    DataPath,
    NoiseLaw,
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
    positive,
)


def tune(
    spec_path: SpecPath,
    source: DataPath,
    columns: TrainingColumns,
    training: TrainingFlags,
    reading: Reading,
    grid: Annotated[list[str], option("NAME=V1,V2,…", "A parameter's values to try; may be repeated.")],
    set: Settings = None,
    scoring: Annotated[
        str | None, option("NAME", "A scikit-learn scorer; by default accuracy, or a regression's own loss.")
    ] = None,
    cv: Annotated[int, option("N", "The number of folds.", min=2)] = 5,
    test: TestFile = None,
    test_sheet: TestSheet = None,
    nested: Annotated[bool, option("", "Also score the search itself, by nested folds.", "--nested")] = False,
    noise: NoiseLaw = None,
    noise_scale: Annotated[
        float | None, option("FACTOR", "Disturb the held-out rows by this much noise.", callback=positive)
    ] = None,
    jobs: Annotated[int | None, option("N", "Processes; by default all cores, if it pays.", min=1)] = None,
    out: OutModel = None,
    as_json: AsJson = False,
    seed: Seed = 0,
) -> None:
    """Cross-validate a grid of parameter values beside the plain model, and refit the best.

    Example: crc tune model.crc cells.csv --target diagnosis --grid alpha=0,0.2,1 --out best.crcmodel
    """
    spec = settings.load_spec(spec_path).compiled
    fixed = settings.assignments(set, "--set", list(spec.parameters))
    axes = {
        name: _split(text)
        for name, text in settings.assignments(grid, "--grid", list(spec.parameters)).items()
    }
    for name in axes.keys() & fixed.keys():
        raise WrongCall(f"'{name}' is in both --set and --grid; give it in one")
    files = settings.files_in(itertools.chain(fixed.values(), *axes.values()))
    settings.check_output(out, spec_path, source, test, *files)
    from crc_compiler.analysis.comparison import ScoreComparison, on_test
    from crc_compiler.analysis.folds import folds_of
    from crc_compiler.analysis.scoring import scorings
    from crc_compiler.cli import scores, summary, training_data
    from crc_compiler.cli.grid_search import Candidate, Search, with_plain
    from crc_compiler.cli.held_out import Scoring
    from crc_compiler.estimators.saving import save_model

    scores.require_scoring(scoring, spec)
    training_data.require_one_file(source)
    table = training_data.for_training(spec, source, columns, reading, [*fixed, *axes])
    testing = replace(reading, sheet=test_sheet)
    held_out = (
        training_data.held_out(spec, table, test, ColumnRoles(missing=columns.missing), testing)
        if test
        else None
    )
    options = training_data.fit_options(spec, table, training, seed)
    by_class = not spec.regression
    folds = folds_of(table, cv, seed, by_class)
    inner = [folds_of(table, cv, seed, by_class, kept) for kept, _ in folds if nested]
    points = []
    for texts in itertools.product(*axes.values()):
        point = dict(zip(axes, texts, strict=True))
        rows, values = training_data.with_values(spec, table, fixed | point)
        own = options.with_values(values)
        points.append(Candidate(point, spec, training_data.for_scoring(spec, rows, own), own))
    held_out = held_out and training_data.for_scoring(spec, held_out, points[0].options)
    name = scoring or scorings(spec, points[0].rows, held_out)[0]

    # All candidates must meet the same loss and the same noise: those of the spec's defaults.
    defaults = _defaults(spec, list(axes), name)
    with training_data.by_line(table):
        disturbance = None
        if noise or noise_scale:
            reference = points[0].options.with_values(defaults)
            disturbance = (noise_scale or 1) * _draw_noise(spec, points[0].rows, reference, noise, seed)
        search = Search(with_plain(points), name, jobs, disturbance, defaults)
        results, baseline = search.run(folds)
        best, plain = search.best(results), search.best_plain(results)
        found = ScoreComparison(results[best], baseline, None if plain is None else results[plain])
        unseen = {"nested": search.nested(inner, results, baseline)} if nested else {}
    model = tuned = training_data.train(spec, points[best].rows, points[best].options)
    if held_out:
        rival = None if plain is None else (search.candidates[plain].spec, search.candidates[plain].options)
        with training_data.by_line(held_out):
            unseen["test"] = on_test(model, rival, points[best].rows, held_out, [name], defaults)[0]
    winner = points[best]
    if plain is not None and results[plain].lead_over(results[best]) > 0:
        winner = search.candidates[plain]
        model = training_data.train(winner.spec, training_data.without_gaps(winner.rows), winner.options)
    if out:
        save_model(model, out)

    # Under a risk, what the mean and each group pay for it is part of the answer.
    beside = Scoring(tuned, points[best].rows, held_out) if spec.over else None
    lines = beside.by_folds(folds) + beside.on_test() if beside else []
    if as_json:
        facts = scores.search_facts(search.candidates, results, best, plain, found)
        facts |= {key: scores.comparison_facts(each) for key, each in unseen.items()}
        facts |= {"best_scores": scores.fit_facts(lines, beside.by_group)} if beside else {}
        summary.show_json(summary.facts(model, table) | facts | {"plain_wins": winner.is_plain})
    else:
        how = f"{cv} folds" if disturbance is None else f"{cv} folds, under noise"
        scores.show_search(search.candidates, results, best, found, how, unseen)
        summary.show_model(model, table, fixed | winner.values)
        if beside:
            scores.show_fit(lines, beside.notes, beside.quantile)
            scores.show_groups(beside.by_group)
    if out:
        which = "the plain model, which is clearly better," if winner.is_plain else "the model"
        console.say("note", f"saved {which} to {out}")


def _defaults(spec: Any, axes: list[str], scoring: str) -> dict[str, None]:
    """The axes that have a default, each set to it."""
    defaults = {axis: None for axis in axes if spec.parameters[axis].default is not None}
    from crc_compiler.language.stated import inputs_of

    of_loss = {"loss": inputs_of(spec.loss.term), "risk": inputs_of(spec.loss.term) + spec.risk_inputs}.get(
        scoring, []
    )
    for axis in (symbol.name for symbol in of_loss if symbol.name in axes):
        if axis not in defaults:
            raise WrongCall(
                f"the {scoring} changes with '{axis}'; give it a default to score by, or a --scoring"
            )
        console.say("note", f"the {scoring} changes with '{axis}', so all are scored at its default")
    return defaults


def _draw_noise(spec: Any, rows: Any, options: Any, law: str | None, seed: int) -> Any:
    """One disturbance for each row. The fit is only there to evaluate `data.std` and the like."""
    import numpy as np

    from crc_compiler.analysis.noise import Noise
    from crc_compiler.analysis.sample import Sample
    from crc_compiler.training.fit import fit

    with warnings.catch_warnings(action="ignore"):
        model = fit(spec, rows, options)
    noise = Noise.of(Sample(model, rows), law)
    console.say("note", f"the noise is {noise.description}")
    return noise.draw(np.random.default_rng(seed), len(rows))


def _split(text: str) -> list[str]:
    """At the commas that no bracket holds."""
    values, depth = [""], 0
    for piece in re.split(r"([][(){},])", text):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    if not all(map(str.strip, values)):
        raise WrongCall(f"--grid has an empty value in '{text}'; write NAME=V1,V2,…")
    return list(dict.fromkeys(map(str.strip, values)))
