"""The classifier and the regressor."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if

from crc_compiler.atoms.symbols import symbols
from crc_compiler.estimators.base import CRCEstimator
from crc_compiler.estimators.inputs import is_dask
from crc_compiler.terms.evaluate import Array, Evaluator


class CRCRegressor(RegressorMixin, CRCEstimator):
    """A regressor that holds up under the noise that its spec describes.

    Parameters
    ----------
    spec : str or Spec, default=None
        The text of a `.crc` file, or the result of `crc.load`. None is the plain model.
    tol : float, default=1e-6
        The target for `gap_`. A fit that misses it raises a `ConvergenceWarning`.
    method : {"auto", "direct", "newton", "screened"}, default="auto"
        The solver to try first: one cone program, Newton steps on all rows, or on those near a kink.
    solver : str, default="CLARABEL"
        The cvxpy solver of any cone program.
    standardize : bool, default=False
        Scale features and noise together. `coef_` stays in the data's own units.
    n_components : int, default=None
        With a kernel, the number of rows in a Nyström approximation. None is exact.
    max_time : float, default=None
        Seconds after which the best model so far is returned, with its gap.
    verbose : bool, default=None
        Whether to show progress. None shows it for long fits on a terminal.
    warm_start : bool, default=False
        Start from the previous fit.
    random_state : int, default=0
        The seed that picks the Nyström rows.
    **values
        `C` and the spec's own parameters. None stands for the default in the spec.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        Only for a linear model.
    intercept_ : float
    objective_ : float
        The objective of the returned model, recomputed on every row.
    gap_ : float
        A bound on how far `objective_` lies above the optimum, relative to it.
    support_, support_vectors_, dual_coef_ : ndarray
        Only with a kernel: the score is `kernel(X, support_vectors_) @ dual_coef_.T + intercept_`.
    route_ : str
        The last solver that ran.
    n_passes_ : int
        How often all rows were scored.

    Examples
    --------
    >>> spec = "discount f(d) = indicator(norm(d) <= 0.1)\\nregress absolute"
    >>> model = CRCRegressor(spec, C=10).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    >>> model.predict([[4]]).round(3)
    array([9.])
    """

    _regression = True

    def __init__(
        self, spec: Any = None, *, tol: float = 1e-6, method: str = "auto", solver: str = "CLARABEL",
        standardize: bool = False, n_components: int | None = None, max_time: float | None = None,
        verbose: bool | None = None, warm_start: bool = False, random_state: int | None = 0, **values: Any,
    ):  # fmt: skip
        self.spec, self.tol, self.method, self.solver, self.standardize = (
            spec,
            tol,
            method,
            solver,
            standardize,
        )
        self.n_components, self.max_time, self.verbose = n_components, max_time, verbose
        self.warm_start, self.random_state, self._values = warm_start, random_state, values

    def predict(self, X: Any) -> Array:
        return self._scores(X)[:, 0]


def _has_logistic_loss(classifier: CRCClassifier) -> bool:
    loss, margins = classifier._model.loss, np.linspace(-9, 9, 13)[:, None]
    if symbols(loss.term) != {loss.x}:
        return False
    return bool(np.allclose(Evaluator({}).value(loss.term, {loss.x: margins}), np.logaddexp(0, -margins)))


class CRCClassifier(ClassifierMixin, CRCEstimator):
    """A classifier that holds up under the noise that its spec describes.

    More than two classes are fitted one against the rest; `objective_` is then their sum and `gap_`
    their largest. The other parameters and attributes are those of `CRCRegressor`.

    Parameters
    ----------
    class_weight : dict or "balanced", default=None
        A factor on the weights of each class's rows.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)

    Examples
    --------
    >>> spec = "param c: positive = 1\\ndiscount f(d) = indicator(norm(d) <= c)"
    >>> model = CRCClassifier(spec, c=0.2).fit([[0], [1], [3], [4]], ["low", "low", "high", "high"])
    >>> model.predict([[3.5]]).tolist()
    ['high']
    """

    _regression = False

    def __init__(
        self, spec: Any = None, *, tol: float = 1e-6, method: str = "auto", solver: str = "CLARABEL",
        standardize: bool = False, class_weight: Any = None, n_components: int | None = None,
        max_time: float | None = None, verbose: bool | None = None, warm_start: bool = False,
        random_state: int | None = 0, **values: Any,
    ):  # fmt: skip
        self.spec, self.tol, self.method, self.solver, self.standardize = (
            spec,
            tol,
            method,
            solver,
            standardize,
        )
        self.class_weight, self.n_components, self.max_time, self.verbose = (
            class_weight,
            n_components,
            max_time,
            verbose,
        )
        self.warm_start, self.random_state, self._values = warm_start, random_state, values

    def decision_function(self, X: Any) -> Array:
        """Scores: positive for `classes_[1]`, or one column a class."""
        scores = self._scores(X)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any) -> Array:
        scores = self._scores(X)
        picks = (scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(axis=1)
        return (
            picks.map_blocks(self.classes_.take, meta=self.classes_[:0])
            if is_dask(picks)
            else self.classes_[picks]
        )

    @available_if(_has_logistic_loss)
    def predict_proba(self, X: Any) -> Array:
        """For the logistic loss: each class's probability, at the row as it was observed."""
        scores = self._scores(X)
        chances = (
            special.expit(np.concatenate([-scores, scores], axis=1) if scores.shape[1] == 1 else scores)
            + 1e-300
        )
        return chances / chances.sum(axis=1, keepdims=True)

    @available_if(_has_logistic_loss)
    def predict_log_proba(self, X: Any) -> Array:
        return np.log(self.predict_proba(X))
