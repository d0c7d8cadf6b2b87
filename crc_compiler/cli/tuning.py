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
    spec = settings.load_spec(spec_path)
    fixed = settings.assignments(set, "--set", spec.parameters)
    axes = {
        name: _split(text) for name, text in settings.assignments(grid, "--grid", spec.parameters).items()
    }
    for name in axes.keys() & fixed.keys():
        raise WrongCall(f"'{name}' is in both --set and --grid; give it in one")
    files = settings.files_in(itertools.chain(fixed.values(), *axes.values()))
    settings.check_output(out, spec_path, source, test, *files)
    from sklearn.base import clone

    from crc_compiler.analysis.comparison import ScoreComparison, on_test
    from crc_compiler.cli import scores, summary, training_data
    from crc_compiler.cli.grid_search import Candidate, Search, with_plain

    name, by_class = scores.scoring_name(scoring, spec.compiled.regression), not spec.compiled.regression
    training_data.require_one_file(source)
    table = training_data.for_training(spec, source, columns, reading, [*fixed, *axes])
    testing = replace(reading, sheet=test_sheet)
    held_out = (
        training_data.held_out(spec.compiled, table, test, ColumnRoles(missing=columns.missing), testing)
        if test
        else None
    )
    base, everything = training_data.estimator(spec, table, training, seed), training_data.examples(table)
    folds = everything.folds(cv, seed, by_class)
    inner = [everything.folds(cv, seed, by_class, kept) for kept, _ in folds if nested]
    points, datasets = [], []
    for texts in itertools.product(*axes.values()):
        point = dict(zip(axes, texts, strict=True))
        rows, values = training_data.with_values(spec.compiled, table, fixed | point)
        points.append(Candidate(point, clone(base).set_params(**values), training_data.examples(rows)))
        datasets.append(rows)

    # All candidates must meet the same loss and the same noise: those of the spec's defaults.
    defaults = _defaults(spec.compiled, list(axes), name)
    with training_data.by_line(table):
        disturbance = None
        if noise or noise_scale:
            reference = clone(points[0].estimator).set_params(**defaults)
            disturbance = (noise_scale or 1) * _draw_noise(reference, points[0].rows, noise, seed)
        search = Search(with_plain(points), name, jobs, disturbance, defaults)
        results, baseline = search.run(folds)
        best, plain = search.best(results), search.best_plain(results)
        found = ScoreComparison(results[best], baseline, None if plain is None else results[plain])
        unseen = {"nested": search.nested(inner, results, baseline)} if nested else {}
    model = training_data.train(points[best].estimator, datasets[best])
    if out:
        model.save(out)
    if held_out:
        rival = None if plain is None else search.candidates[plain].estimator
        with training_data.by_line(held_out):
            test_rows = training_data.examples(held_out, model)
            unseen["test"] = on_test(model, rival, points[best].rows, test_rows, name, defaults)

    if as_json:
        facts = scores.search_facts(search.candidates, results, best, plain, found)
        facts |= {key: scores.comparison_facts(each) for key, each in unseen.items()}
        summary.show_json(summary.facts(model, table) | facts)
    else:
        how = f"{cv} folds" + ", under noise" * (disturbance is not None)
        scores.show_search(search.candidates, results, best, found, how, unseen)
        summary.show_model(model, table, fixed | points[best].values)
    if out:
        console.say("note", f"saved the model to {out}")


def _defaults(model: Any, axes: list[str], scoring: str) -> dict[str, None]:
    """The axes that have a default, each set to it."""
    defaults = {axis: None for axis in axes if model.parameters[axis].default is not None}
    for axis in (s.name for s in model.losses.inputs if s.name in axes and scoring == "loss"):
        if axis not in defaults:
            raise WrongCall(f"the loss changes with '{axis}'; give it a default to score by, or a --scoring")
        console.say("note", f"the loss changes with '{axis}', so all are scored at its default")
    return defaults


def _draw_noise(estimator: Any, rows: Any, law: str | None, seed: int) -> Any:
    """One disturbance for each row. The fit is only there to evaluate `training_data.std` and the like."""
    import numpy as np

    from crc_compiler.analysis.noise import Noise
    from crc_compiler.analysis.sample import Sample

    with warnings.catch_warnings(action="ignore"):
        model = rows.train(estimator)
    noise = Noise.of(Sample.read(model, rows.X, rows.y, rows.weights, rows.per_row), law)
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
