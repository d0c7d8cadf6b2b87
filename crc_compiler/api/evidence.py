"""A fitted model's report, with its derivation."""

from __future__ import annotations

from typing import Any

from crc_compiler.analysis.page import report
from crc_compiler.analysis.sample import require_fitted
from crc_compiler.api.spec import Spec
from crc_compiler.errors import DataError
from crc_compiler.estimators.fitted import Fitted
from crc_compiler.files import StrPath


def write_report(
    model: Any, X: Any, y: Any, path: StrPath, ids: Any = None, sample_weight: Any = None,
    feature_names: Any = None, **per_row: Any,
) -> None:  # fmt: skip
    """`analysis.report`, with the derivation for the model's own values."""
    require_fitted(model)
    spec, parameters = Spec(Fitted(model).spec.text), Fitted(model).spec.parameters
    # Numbers choose the case that is derived. Arrays stay symbols, and may need the data's column names.
    scalars = {
        name: value
        for name, value in Fitted(model).values().items()
        if name in parameters and not (parameters[name].per or parameters[name].symbol.dims)
    }
    try:
        explanation = spec.explain(**scalars)
    except DataError:  # they do not go with the stand-ins for the other values
        explanation = spec.explain()
    report(model, X, y, path, explanation, ids, sample_weight, feature_names=feature_names, **per_row)
