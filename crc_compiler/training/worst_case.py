"""The reweighting of the noise samples that a fitted model guards against."""

from __future__ import annotations

from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.derivation.cases import Bound
from crc_compiler.derivation.derivations import derive
from crc_compiler.errors import DataError
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.symbolic.risk import measures
from crc_compiler.symbolic.risk.laws import Samples
from crc_compiler.training.fitted import FittedModel


def worst_case_weights(model: FittedModel, one_row: dict[str, Any]) -> Array:
    """For a linear model. `one_row` holds a value of each per-row parameter."""
    spec, w = model.spec, model.coef
    assert w is not None
    if not isinstance(spec.law, Samples) or not spec.uncertainty.is_random:
        raise DataError("only a risk or a divergence with 'noise ~ samples(…)' has samples to reweight")
    with blaming_values():
        bound: Bound[Any] = derive(spec).chains.at(model.bind_without_rows(spec.regularizer_inputs, one_row))
    evaluator, law = bound.evaluator(), bound.derived.under_law.law
    draws = evaluator.value(law.draws)[0]
    chances = np.broadcast_to(evaluator.value(law.probabilities), (1, len(draws)))
    moves = w @ draws.T
    outcomes = moves[:, None] - moves if model.is_joint else np.stack([moves, -moves], axis=1)
    weights = measures.evaluate(
        bound.derived.measure.primal, evaluator.parameters, outcomes.reshape(-1, len(draws)), chances
    )[1]
    return weights if len(w) == 1 else weights.reshape(outcomes.shape)
