"""What must be said of a finished fit: a doubtful risk, a constant model, or an open gap."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from itertools import permutations

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from crc_compiler.arrays import Array
from crc_compiler.derivation.derivations import derive
from crc_compiler.errors import CRCNote, CRCWarning, option
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.plan import Plan
from crc_compiler.training.subproblem import Fit

_CALLER = 5  # frames up to the call of an estimator's `fit`
_SHRINKS = (
    "a discount on each row's error bars shrinks the slopes, which suits noise that is still to come; if the "
    "table's values already carry these errors, a line such as 'measured x ~ gaussian(sd^2)' restores them"
)


def require_accurate_risk(plan: Plan, fits: Sequence[Fit]) -> None:
    """Raises SolveError if the draws that stand for the noise law may have misled the fit."""
    if plan.spec.uncertainty.is_random and plan.spec.is_linear:
        bound = derive(plan.spec).chains.at(plan.task.values)
        assert bound.derived.under_law
        for w in (w for fit in fits for w in _arguments_of_g(fit)):
            # An error in the risk may be what made the model constant, and g(0) cannot show it.
            s = w if w.any() else np.ones_like(w)
            bound.derived.under_law.require_accurate(s[None], bound.evaluator())


def _arguments_of_g(fit: Fit) -> list[Array]:
    return [fit.w] if fit.w.ndim == 1 else [own - rival for own, rival in permutations(fit.w, 2)]


def warn(plan: Plan, model: FittedModel, out_of_time: bool) -> None:
    spec, classes, tol = plan.spec, plan.classes, plan.options.tol
    for positive, fit in zip(plan.positives, model.fits, strict=True):
        if fit.constant_because:
            which = f" for class {classes[positive]}" if classes is not None and len(model.fits) > 1 else ""
            message = f"the best model{which} is a constant: {fit.constant_because}"
            warnings.warn(message, CRCWarning, stacklevel=_CALLER)
    if spec.regression and not spec.measured and _is_robust_by_row(plan):
        warnings.warn(_SHRINKS, CRCNote, stacklevel=_CALLER)
    if any(fit.contradicted for fit in model.fits):
        message = (
            "a lower bound exceeded the objective of a known model, so this fit has no certificate and "
            "gap_ is inf; that is a fault in crc-compiler, worth reporting with the spec and the data"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=_CALLER)
    elif not model.gap <= tol:
        advice = (
            f"try {option('standardize', True)}, another {option('method')}, a less extreme C, "
            f"or a larger {option('tol')}"
        )
        if out_of_time:
            advice = f"raise {option('max_time')}"
        message = f"the fit is certified only to a gap of {model.gap:.1e}, not tol={tol:g}; {advice}"
        warnings.warn(message, ConvergenceWarning, stacklevel=_CALLER)


def _is_robust_by_row(plan: Plan) -> bool:
    task = plan.task
    by_row = any(task.per.get(symbol.name) == "row" for symbol in task.spec.regularizer_inputs)
    return by_row and task.robust and task.regularizer(id)[0].term != 0
