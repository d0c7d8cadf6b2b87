"""A fitted model and its scores, for people and as JSON."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from crc_compiler.cli import console
from crc_compiler.data.tables import spell_labels
from crc_compiler.data.tables.extracted import Extracted
from crc_compiler.derivation.derivations import derive
from crc_compiler.derivation.example_values import derivable, generic
from crc_compiler.derivation.explain.document import as_text
from crc_compiler.language.preconditions import Unmet
from crc_compiler.training.fitted import FittedModel, odds_ratios

MOST_COEFFICIENTS = 40


def facts(model: FittedModel, data: Extracted) -> dict[str, Any]:
    """`coef` is flat and `intercept` a number, unless there are more than two classes."""
    intercept = np.squeeze(model.intercept)
    coef = None if model.coef is None else np.reshape(model.coef, (*intercept.shape, -1)).tolist()
    found = {
        "objective": model.objective, "gap": model.gap, "rows": int(data.X.shape[0]),
        "features": data.feature_names, "coef": coef, "intercept": intercept.tolist(), "route": model.solver,
        "penalty": _penalty(model), "C": model.numbers()["C"],
    }  # fmt: skip
    if model.classes is not None:
        found["classes"] = spell_labels(model.classes, data.layout)
    if model.has_odds_ratios:
        found["odds_ratios"] = odds_ratios(np.array(coef)).tolist()
    if model.scatter:
        found["scatter"] = float(np.sqrt(model.scatter.variance))
    if coef is None and model.expansion:
        found["support_vectors"] = len(model.expansion.support)
    return found


def interval_facts(table: Any, level: float) -> dict[str, Any]:
    """Each list goes by feature and ends with the intercept; with more than two classes, one for each."""
    if table is None:
        return {}
    shape = (table.index.levshape[0], -1) if table.index.nlevels > 1 else (-1,)
    lists = {name: table[name].to_numpy().reshape(shape).tolist() for name in table}
    return {"intervals": {"level": level, **lists, "notes": table.attrs["notes"]}}


def show_json(content: dict[str, Any]) -> None:
    """JSON has no NaN or infinity, so they become null."""
    console.write(json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None)) + "\n")


def spelled(texts: Mapping[str, str]) -> str:
    return ", ".join(f"{name} = {text}" for name, text in texts.items())


def show_model(
    model: FittedModel, data: Extracted, texts: Mapping[str, str], intervals: Any = None, level: float = 0.95
) -> None:
    spec = model.spec
    if spec.uncertainty.term != 0 or spec.is_plain:
        console.section("Regularizer", [[_regularizer(model)]])
        console.show()
    remark = "" if "penalty" in spec.declarations.statements else " (default)"
    if model.options.standardize or (model.measurement and model.measurement.standardised):
        remark += ", on standardised features"
    lines = [
        ["data", f"{data.X.shape[0]:,} × {len(data.feature_names):,} (rows × features)"],
        [
            "penalty",
            f"r(w) = {_penalty(model)}{remark}",
        ],
        *_values(model, texts),
        ["objective", f"{model.objective:.8g}"],
        ["gap", f"{model.gap:.1e} ({model.solver} solver)"],
    ]
    if spec.risk_over:
        lines.insert(1, [f"over {spec.over}", spec.risk_over.place.text.strip()])
    if model.scatter:
        lines.append(["scatter", f"{np.sqrt(model.scatter.variance):.4g} (of the true target about the fit)"])
    if model.coef is None and model.expansion:
        lines.append(["support vectors", f"{len(model.expansion.support):,}"])
    console.section("Fit", lines)
    if model.coef is not None:
        console.show()
        _show_coefficients(model, model.coef, data, intervals, level)


def _penalty(model: FittedModel) -> str:
    return as_text(model.spec.penalty.term)


def _values(model: FittedModel, texts: Mapping[str, str]) -> list[list[str]]:
    """C, and the other values: as they were given, or else the numbers that their defaults came to."""
    numbers = model.numbers()
    C = f"{numbers.pop('C'):g}"
    origin = "" if texts.get("C") == C else f" ({texts.get('C', 'default')})"
    others = {name: f"{value:g} (default)" for name, value in numbers.items()}
    others |= {name: text for name, text in texts.items() if name != "C"}
    rows = [["loss weight", f"C = {C}{origin}"]]
    if others:
        rows.append(["values", spelled(others)])
    return rows


def _show_coefficients(
    model: FittedModel, coef: np.ndarray, data: Extracted, intervals: Any, level: float
) -> None:
    classes = [] if model.classes is None else spell_labels(model.classes, data.layout)
    largest = np.sort(np.argsort(-np.abs(coef).max(axis=0), kind="stable")[:MOST_COEFFICIENTS])
    names, shown = [*data.feature_names, "(intercept)"], [*largest, coef.shape[1]]
    head, values = classes if len(classes) > 2 else ["coef"], np.column_stack([coef, model.intercept]).T
    labels = names
    if intervals is not None:
        head, values = ["coef", "standard error", f"{100 * level:g}% from", "to"], intervals.to_numpy()
        if len(classes) > 2:
            labels = [f"{label}: {name}" for label in classes for name in names]
            shown = [k * len(names) + j for k in range(len(classes)) for j in shown]
    rows = [["", *head], *([labels[j], *_numbers(values[j])] for j in shown)]
    if model.has_odds_ratios:
        ends = [0] if intervals is None else [0, 2, 3]
        rows[0] += ["odds ratio", *(head[j] for j in ends[1:])]
        for row, j in zip(rows[1:], shown, strict=True):
            row += _numbers(odds_ratios(values[j, ends])) if j < coef.shape[1] else [""] * len(ends)
    if len(rows[0]) == 2:
        del rows[0]
    title = "Coefficients" + (f" (a positive score means {classes[1]})" if len(classes) == 2 else "")
    title += " (of the logarithm of the mean)" * (model.spec.link == "log")
    console.section(title, rows, numbers_from=1)
    if len(largest) < coef.shape[1]:
        console.show(f"  These are the {len(largest)} largest of {coef.shape[1]:,}; --json gives all.")


def _numbers(values: np.ndarray) -> list[str]:
    return [f"{value + 0.0:.5g}" for value in values]


def _regularizer(model: FittedModel) -> str:
    """In the form that holds at the model's values, since an edge value such as 0 has its own."""
    spec, given = model.spec, model.given()
    scalars = {s.name: given[s.name] for s in spec.regularizer_inputs if not s.dims and s.name in given}
    values = generic(spec, {})
    with suppress(Unmet):  # a value that only makes sense with the data
        values = derivable(spec, scalars)
    g = derive(spec).chains.at(values).derived.regularizer
    return f"g({g.x.name}) = {as_text(g.term)}"
