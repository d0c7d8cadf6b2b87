"""A fitted model, for people and as JSON."""

import json
import math
from typing import Any

import numpy as np

from crc_compiler.api.document import as_text
from crc_compiler.api.spec import Spec
from crc_compiler.cli import console
from crc_compiler.tables import Dataset, spell_labels

MOST_COEFFICIENTS = 40


def facts(model: Any, data: Dataset) -> dict[str, Any]:
    """`coef` is flat and `intercept` a number, unless there are more than two classes."""
    intercept = np.squeeze(model.intercept_)
    coef = np.reshape(model.coef_, (*intercept.shape, -1)).tolist() if hasattr(model, "coef_") else None
    found = {
        "objective": model.objective_, "gap": model.gap_, "rows": int(data.X.shape[0]),
        "features": data.feature_names, "coef": coef, "intercept": intercept.tolist(), "route": model.route_,
    }  # fmt: skip
    if hasattr(model, "classes_"):
        found["classes"] = spell_labels(model.classes_, data.layout)
    return found | ({"support_vectors": len(model.support_)} if coef is None else {})


def show_json(content: dict[str, Any]) -> None:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [finite(entry) for entry in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    console.write(json.dumps(finite(content)) + "\n")


def show_model(spec: Spec, model: Any, data: Dataset, texts: dict[str, str]) -> None:
    found = facts(model, data)
    console.section("Regularizer", [[_regularizer(spec, model)]])
    console.show()
    lines = [
        ["data", f"{found['rows']:,} rows, {len(data.feature_names):,} features"],
        *[["set", ", ".join(f"{name} = {text}" for name, text in texts.items())]] * bool(texts),
        ["objective", f"{model.objective_:.8g}"],
        ["gap", f"{model.gap_:.1e} ({model.route_})"],
    ]
    if found["coef"] is None:
        console.section("Fit", [*lines, ["support vectors", f"{found['support_vectors']:,}"]])
        return
    console.section("Fit", lines)
    console.show()
    coef, classes = np.atleast_2d(found["coef"]), found.get("classes", [])
    largest = np.sort(np.argsort(-np.abs(coef).max(axis=0), kind="stable")[:MOST_COEFFICIENTS])
    named = [(data.feature_names[j], coef[:, j]) for j in largest]
    rows = [
        [name, *(f"{w + 0.0:.5g}" for w in row)]
        for name, row in [*named, ("(intercept)", np.ravel(model.intercept_))]
    ]
    title = "Coefficients" + (
        f" (a positive score is {classes[1]}, a negative one {classes[0]})" if len(classes) == 2 else ""
    )
    console.section(title, [["", *classes]] * (len(classes) > 2) + rows, numbers_from=1)
    if len(largest) < coef.shape[1]:
        console.show(f"  These are the {len(largest)} largest of {coef.shape[1]:,}; --json gives all.")


def _regularizer(spec: Spec, model: Any) -> str:
    """In the form that holds at the model's values, since an edge value such as 0 has its own."""
    from crc_compiler.frontend.model import blaming_values

    chains = spec._model.chains
    values = {name: value for name, value in model._values.items() if value is not None}
    scalars = {s.name: values[s.name] for s in chains.inputs if not s.dims and s.name in values}
    try:
        with blaming_values():
            g = spec._model.derive(chains, spec._model.derivable(scalars)).derived.regularizer
    except ValueError:  # a value that only makes sense with the data
        return f"g(s) = {spec.regularizer}"
    return f"g({g.x.name}) = {as_text(g.term)}"
