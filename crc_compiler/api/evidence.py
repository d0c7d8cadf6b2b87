"""A fitted model's report, with its derivation."""

from __future__ import annotations

from typing import Any

from crc_compiler.analysis.report.page import report
from crc_compiler.analysis.sample import require_fitted
from crc_compiler.api.spec import Spec
from crc_compiler.derivation.explain.document import Explanation
from crc_compiler.errors import DataError
from crc_compiler.estimators.fitted import Fitted
from crc_compiler.files import StrPath


def write_report(
    model: Any, X: Any, y: Any, path: StrPath, ids: Any = None, sample_weight: Any = None,
    feature_names: Any = None, **per_row: Any,
) -> None:  # fmt: skip
    """Write one HTML page on a fitted model: its held-out score, formula, evidence and derivation.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor
    X, y, sample_weight, **per_row
        As they were given to `fit`; the score is then cross-validated. Other rows are scored as they are,
        and the page goes without the plain model and the influence.
    path : str or path
    ids : array of shape (n_samples,), optional
        Names for the influential rows.
    feature_names : list of str, optional
    noise : str, float or array, optional
        It replaces the spec's law, as in `stress`.
    groups : array of shape (n_samples,), optional
        Rows of one group stay in one fold.

    Raises
    ------
    DataError
        If the model is not fitted, the rows or an option are faulty, or the file cannot be written.

    Examples
    --------
    >>> from pathlib import Path
    >>> import crc_compiler as crc
    >>> from crc_compiler.api.evidence import write_report
    >>> X, y = [[0], [1], [3], [4]], ["low", "low", "high", "high"]
    >>> write_report(crc.CRCClassifier().fit(X, y), X, y, "report.html", feature_names=["dose"])
    >>> "(high or low) be told from dose?" in Path("report.html").read_text(encoding="utf-8")
    True
    """
    report(
        model, X, y, path, explanation_of(model), ids, sample_weight, feature_names=feature_names, **per_row
    )


def explanation_of(model: Any) -> Explanation:
    """The derivation for a fitted model's own values."""
    require_fitted(model)
    spec, parameters = Spec(Fitted(model).spec.text), Fitted(model).spec.parameters
    # Numbers choose the case that is derived. Arrays stay symbols, and may need the data's column names.
    scalars = {
        name: value
        for name, value in Fitted(model).values().items()
        if name in parameters and not (parameters[name].per or parameters[name].symbol.dims)
    }
    try:
        return spec.explain(**scalars)
    except DataError:  # they do not go with the stand-ins for the other values
        return spec.explain()
