"""A fitted model and its scores, for people and as JSON."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from crc_compiler.cli import console
from crc_compiler.data.tables import Dataset, spell_labels
from crc_compiler.derivation.explain.document import as_text
from crc_compiler.estimators.fitted import Fitted
from crc_compiler.language.preconditions import Unmet

MOST_COEFFICIENTS = 40


def facts(model: Any, data: Dataset) -> dict[str, Any]:
    """`coef` is flat and `intercept` a number, unless there are more than two classes."""
    intercept = np.squeeze(model.intercept_)
    coef = np.reshape(model.coef_, (*intercept.shape, -1)).tolist() if hasattr(model, "coef_") else None
    found = {
        "objective": model.objective_, "gap": model.gap_, "rows": int(data.X.shape[0]),
        "features": data.feature_names, "coef": coef, "intercept": intercept.tolist(), "route": model.route_,
        "penalty": _penalty(model), "C": Fitted(model).numbers()["C"],
    }  # fmt: skip
    if hasattr(model, "classes_"):
        found["classes"] = spell_labels(model.classes_, data.layout)
    if hasattr(model, "scatter_"):
        found["scatter"] = model.scatter_
    return found | ({"support_vectors": len(model.support_)} if coef is None else {})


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
    model: Any, data: Dataset, texts: Mapping[str, str], intervals: Any = None, level: float = 0.95
) -> None:
    spec = Fitted(model).spec
    if spec.uncertainty.term != 0 or not spec.measured:
        console.section("Regularizer", [[_regularizer(model)]])
        console.show()
    default = "" if "penalty" in spec.declarations.statements else " (default)"
    lines = [
        ["data", f"{data.X.shape[0]:,} × {len(data.feature_names):,} (rows × features)"],
        [
            "penalty",
            f"r(w) = {_penalty(model)}{default}{', on standardised features' * bool(model.standardize)}",
        ],
        *_values(model, texts),
        ["objective", f"{model.objective_:.8g}"],
        ["gap", f"{model.gap_:.1e} ({model.route_} route)"],
    ]
    if hasattr(model, "scatter_"):
        lines.append(["scatter", f"{model.scatter_:.4g} (of the true target about the fit)"])
    is_linear = hasattr(model, "coef_")
    console.section("Fit", lines if is_linear else [*lines, ["support vectors", f"{len(model.support_):,}"]])
    if is_linear:
        console.show()
        _show_coefficients(model, data, intervals, level)


def _penalty(model: Any) -> str:
    return as_text(Fitted(model).spec.penalty.term)


def _values(model: Any, texts: Mapping[str, str]) -> list[list[str]]:
    """C, and the other values: as they were given, or else the numbers that their defaults came to."""
    numbers = Fitted(model).numbers()
    C = f"{numbers.pop('C'):g}"
    origin = "" if texts.get("C") == C else f" ({texts.get('C', 'default')})"
    others = {name: f"{value:g} (default)" for name, value in numbers.items()}
    others |= {name: text for name, text in texts.items() if name != "C"}
    return [["loss weight", f"C = {C}{origin}"], *[["values", spelled(others)]] * bool(others)]


def _show_coefficients(model: Any, data: Dataset, intervals: Any, level: float) -> None:
    coef, classes = np.atleast_2d(model.coef_), spell_labels(getattr(model, "classes_", []), data.layout)
    largest = np.sort(np.argsort(-np.abs(coef).max(axis=0), kind="stable")[:MOST_COEFFICIENTS])
    names, shown = [*data.feature_names, "(intercept)"], [*largest, coef.shape[1]]
    if intervals is None:
        values = np.column_stack([coef, model.intercept_]).T
        rows = [["", *classes]] * (len(classes) > 2) + [[names[j], *_numbers(values[j])] for j in shown]
    else:
        rows = [["", "coef", "standard error", f"{100 * level:g}% from", "to"]]
        for k, values in enumerate(intervals.to_numpy().reshape(len(coef), len(names), -1)):
            prefix = f"{classes[k]}: " if len(coef) > 1 else ""
            rows += [[prefix + names[j], *_numbers(values[j])] for j in shown]
    title = "Coefficients" + (f" (a positive score means {classes[1]})" if len(classes) == 2 else "")
    console.section(title, rows, numbers_from=1)
    if len(largest) < coef.shape[1]:
        console.show(f"  These are the {len(largest)} largest of {coef.shape[1]:,}; --json gives all.")


def _numbers(values: np.ndarray) -> list[str]:
    return [f"{value + 0.0:.5g}" for value in values]


def _regularizer(model: Any) -> str:
    """In the form that holds at the model's values, since an edge value such as 0 has its own."""
    spec, given = Fitted(model).spec, Fitted(model).values()
    scalars = {s.name: given[s.name] for s in spec.chains.inputs if not s.dims and s.name in given}
    values = spec.generic({})
    with suppress(Unmet):  # a value that only makes sense with the data
        values = spec.derivable(scalars)
    g = spec.derive(spec.chains, values).derived.regularizer
    return f"g({g.x.name}) = {as_text(g.term)}"
