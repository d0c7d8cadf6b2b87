"""`crc tune`."""

import itertools
import math
import re
from typing import Annotated, Any

import crc_compiler as crc
from crc_compiler.cli import console, settings
from crc_compiler.cli.options import (
    AsJson,
    DataPath,
    NoiseLaw,
    OutModel,
    Reading,
    Seed,
    Settings,
    SpecPath,
    Training,
    TrainingColumns,
    WrongCall,
    option,
    positive,
)


def tune(
    spec_path: SpecPath,
    source: DataPath,
    columns: TrainingColumns,
    training: Training,
    reading: Reading,
    grid: Annotated[list[str], option("NAME=V1,V2,…", "A parameter's values to try; may be repeated.")],
    set: Settings = None,
    scoring: Annotated[
        str | None, option("NAME", "A scikit-learn scorer; by default accuracy, or a regression's own loss.")
    ] = None,
    cv: Annotated[int, option("N", "The number of folds.", min=2)] = 5,
    noise: NoiseLaw = None,
    noise_scale: Annotated[
        float | None, option("FACTOR", "Disturb the held-out rows by this much noise.", callback=positive)
    ] = None,
    jobs: Annotated[int | None, option("N", "Processes; by default all cores, if it pays.", min=1)] = None,
    out: OutModel = None,
    as_json: AsJson = False,
    seed: Seed = 0,
) -> None:
    """Cross-validate a grid of parameter values, and refit the best.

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
    settings.check_output(out, spec_path, source, *files)
    from sklearn.base import clone

    from crc_compiler.cli import data, summary, validation
    from crc_compiler.cli.scoring import scoring_name

    name = scoring_name(scoring, spec.compiled.regression)
    data.require_one_file(source)
    table = data.for_training(spec, source, columns, reading, [*fixed, *axes])
    base, folds = data.estimator(spec, table, training, seed), validation.folds(table, cv, seed)
    points = [dict(zip(axes, texts, strict=True)) for texts in itertools.product(*axes.values())]
    candidates = []
    for point in points:
        rows, values = data.with_values(spec.compiled, table, fixed | point)
        candidates.append((clone(base).set_params(**values), rows))

    # All candidates must meet the same loss and the same noise: those of the spec's defaults.
    defaults = {axis: None for axis in axes if spec.compiled.parameters[axis].default is not None}
    for axis in (s.name for s in spec.compiled.losses.inputs if s.name in axes and name == "loss"):
        if axis not in defaults:
            raise WrongCall(f"the loss changes with '{axis}'; give it a default to score by, or a --scoring")
        console.say("note", f"the loss changes with '{axis}', so all are scored at its default")
    disturbance = None
    if noise or noise_scale:
        reference, rows = clone(candidates[0][0]).set_params(**defaults), candidates[0][1]
        disturbance = (noise_scale or 1) * validation.draw_noise(reference, rows, noise, seed)

    trials = [
        validation.Trial(estimator, rows, fold, [name], disturbance, defaults)
        for estimator, rows in candidates
        for fold in folds
    ]
    outcomes = validation.run(trials, jobs)
    results: list[dict[str, Any]] = []
    for i, point in enumerate(points):
        own = outcomes[i * cv : (i + 1) * cv]
        validation.pass_on_remarks(own, f"at {summary.spelled(point)}")
        mean, error = validation.mean_and_error(own, name)
        results.append({"values": point, "score": mean, "standard_error": error})
    scored = [i for i, result in enumerate(results) if not math.isnan(result["score"])]
    if not scored:
        raise crc.SolveError("no point of the grid got a score in every fold; see the warnings above")
    best = (min if name == "loss" else max)(scored, key=lambda i: round(results[i]["score"], 14))

    model, rows = data.train(*candidates[best]), candidates[best][1]
    if out:
        model.save(out)
    if as_json:
        summary.show_json(
            summary.facts(model, rows) | {"scoring": name, "grid": results, "best": points[best]}
        )
    else:
        summary.show_grid(results, best, name, f"{cv} folds" + ", under noise" * (disturbance is not None))
        summary.show_model(model, rows, fixed | points[best])
    if out:
        console.say("note", f"saved the model to {out}")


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
