"""A fitted estimator as a module of its own."""

from __future__ import annotations

from typing import Any

from crc_compiler.estimators.estimator import fitted_model
from crc_compiler.modelling.emit.predictor import predictor_source


def emit_predictor(model: Any) -> str:
    """A Python module that predicts as a fitted model does, with only numpy.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor

    Returns
    -------
    str
        The source. It has `predict`, and those of `decision_function`, `predict_proba`, `predict_interval`
        and `true_values` that apply to the model.

    Raises
    ------
    DataError
        If the model is not fitted, holds more than 2,000,000 numbers, or has labels that are neither text nor
        numbers.
    SolveError
        If the errors of `measured x` have no formula in numpy.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> model = crc.CRCClassifier().fit([[0], [1], [3], [4]], ["low", "low", "high", "high"])
    >>> module = {}
    >>> exec(crc.emit_predictor(model), module)
    >>> module["predict"]([[3.5]]).tolist()
    ['high']
    """
    return predictor_source(fitted_model(model))
