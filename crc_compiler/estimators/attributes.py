"""A fitted model as the attributes of an estimator, which a model file also holds, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from crc_compiler.data.inputs import Features
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.training.fit_options import FitOptions
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.gram import KernelExpansion


def attributes_of(model: FittedModel) -> dict[str, Any]:
    """Those that do not apply to this model are left out."""
    coef, intercept, expansion = model.coef, model.intercept, model.expansion
    found: dict[str, Any] = {
        "classes_": model.classes,
        "coef_": coef[0] if model.spec.regression and coef is not None else coef,
        "intercept_": float(intercept[0]) if model.spec.regression else intercept,
        "objective_": model.objective,
        "gap_": model.gap,
        "route_": model.solver,
        "n_passes_": model.passes,
        "n_features_in_": model.features.count,
        "feature_names_in_": model.features.names,
        "layout_": model.layout,
        "scatter_": float(np.sqrt(model.scatter.variance)) if model.scatter else None,
        "row_weights_": model.row_weights,
        "_statistics": model.statistics,
        "_given_by_row": model.given_by_row,
        "_columns": model.features.numbered,
    }
    if expansion:
        found |= {"support_": expansion.support, "support_vectors_": expansion.vectors}
        found["dual_coef_"] = expansion.coefficients
    return {name: value for name, value in found.items() if value is not None}


def model_of(spec: CheckedSpec, options: FitOptions, found: Mapping[str, Any]) -> FittedModel:
    """`found` holds those attributes, and any `_gram`, `_measurement` and `_fits`."""
    expansion = None
    if "dual_coef_" in found:
        parts = found["support_"], found["support_vectors_"], found["dual_coef_"]
        expansion = KernelExpansion(found.get("_gram"), *parts)
    return FittedModel(
        spec,
        options,
        Features(found["n_features_in_"], found.get("feature_names_in_"), found.get("_columns", ())),
        classes=found.get("classes_"),
        coef=np.atleast_2d(found["coef_"]) if "coef_" in found else None,
        intercept=np.atleast_1d(found["intercept_"]),
        statistics=found["_statistics"],
        given_by_row=found.get("_given_by_row", ()),
        expansion=expansion,
        measurement=found.get("_measurement"),
        layout=found.get("layout_"),
        fits=found.get("_fits", ()),
        row_weights=found.get("row_weights_"),
        objective=found["objective_"],
        gap=found["gap_"],
        solver=found["route_"],
        passes=found["n_passes_"],
    )
