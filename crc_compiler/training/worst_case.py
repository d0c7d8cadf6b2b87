"""The spec's values for a fitted model, and the worst case of its noise samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from crc_compiler.derivation.derivations import blaming_values
from crc_compiler.errors import DataError
from crc_compiler.language.binding import Setting, Values
from crc_compiler.language.preconditions import Unmet
from crc_compiler.symbolic.atoms.symbols import Var
from crc_compiler.symbolic.evaluation.evaluator import Array
from crc_compiler.symbolic.risk import measures
from crc_compiler.symbolic.risk.laws import Samples


def fitted_values(estimator: Any, needed: Sequence[Var], given: dict[str, Any]) -> Values:
    """Parameters as the fit saw them. Per-row values in `given` are for one row."""

    def statistic(name: str) -> Array:
        if (value := estimator._statistics.get(name)) is None:
            raise Unmet(f"{name} is not known here; give the parameter that uses it a value", None)
        return value

    names = getattr(estimator, "feature_names_in_", None)
    values = estimator._given(given)
    with blaming_values():
        return estimator._model.binder(
            values, Setting(estimator.n_features_in_, names, None, None, statistic)
        ).bind(needed)


def worst_case_weights(estimator: Any, given: dict[str, Any]) -> Array:
    model = estimator._model
    if not isinstance(model.law, Samples) or model.uncertainty.keyword not in ("risk", "divergence"):
        raise DataError("only a risk or a divergence with 'noise ~ samples(…)' has samples to reweight")
    with blaming_values():
        bound = model.derive(model.chains, fitted_values(estimator, model.chains.inputs, given))
    evaluator, law = bound.evaluator(), bound.derived.under_law.law
    draws, w = evaluator.value(law.draws)[0], np.atleast_2d(estimator.coef_)
    chances = np.broadcast_to(evaluator.value(law.probabilities), (1, len(draws)))
    outcomes = np.stack([w @ draws.T, -w @ draws.T], axis=1)
    weights = measures.evaluate(
        bound.derived.measure.primal, evaluator.parameters, outcomes.reshape(-1, len(draws)), chances
    )[1]
    return weights if len(w) == 1 else weights.reshape(outcomes.shape)
