"""The classifier and the regressor."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.metaestimators import available_if

from crc_compiler.arrays import Array
from crc_compiler.data import inputs
from crc_compiler.estimators.estimator import CRCEstimator


class CRCRegressor(RegressorMixin, CRCEstimator):
    r"""A regressor that holds up under the noise that its spec describes.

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
    random_state : int, RandomState or None, default=0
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
    scatter_ : float
        Only for a linear model with `measured`: the true target's deviation about the fit.
    route_ : str
        The last solver that ran.
    n_passes_ : int
        How often all rows were scored.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> spec = "discount f(d) = indicator(norm(d) <= 0.1)\nregress absolute"
    >>> model = crc.CRCRegressor(spec, C=10).fit([[0], [1], [2], [3]], [1, 3, 5, 7])
    >>> model.predict([[4]]).round(3)
    array([9.])
    """

    _regression = True

    def __init__(
        self, spec: Any = None, *, tol: float = 1e-6, method: str = "auto", solver: str = "CLARABEL",
        standardize: bool = False, n_components: int | None = None, max_time: float | None = None,
        verbose: bool | None = None, warm_start: bool = False, random_state: Any = 0, **values: Any,
    ):  # fmt: skip
        self.spec, self.tol, self.method, self.solver = spec, tol, method, solver
        self.standardize = standardize
        self.n_components, self.max_time, self.verbose = n_components, max_time, verbose
        self.warm_start, self.random_state, self._values = warm_start, random_state, values

    def predict(self, X: Any, **per_row: Any) -> Array:
        r"""Predict each row's target.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
        **per_row
            Under `measured x`, the rows' error bars, unless they are columns of X.

        Returns
        -------
        ndarray of shape (n_samples,)
            A Dask array if X is in Dask.

        Raises
        ------
        NotFittedError
            If the model is not fitted.
        DataError
            If X is faulty or has other features than at the fit, or error bars that `measured x` needs are
            lacking.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> model = crc.CRCRegressor("regress squared\npenalty r(w) = 0").fit([[0], [1], [2]], [1, 3, 5])
        >>> model.predict([[4]]).round(2).tolist()
        [9.0]
        """
        model, dataset = self._read(X, per_row)
        return model.predict(dataset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, **per_row: Any) -> float:
        r"""R² of the predictions.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
        y : array of shape (n_samples,)
        sample_weight : array of shape (n_samples,), default=None
        **per_row
            Under `measured x`, the rows' error bars, unless they are columns of X.

        Returns
        -------
        float

        Raises
        ------
        NotFittedError, DataError
            As for `predict`.
        ValueError
            If y or the weights do not match the rows.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> model = crc.CRCRegressor("regress squared\npenalty r(w) = 0").fit([[0], [1], [2]], [1, 3, 5])
        >>> round(float(model.score([[0], [1]], [0, 4])), 2)  # it predicts 1 and 3
        0.75
        """
        return self._scored(r2_score, X, y, sample_weight, per_row)

    def predict_interval(
        self, X: Any, level: float = 0.95, *, counts: bool = False, **per_row: Any
    ) -> tuple[Array, Array]:
        r"""An interval for each row's true target, for a linear model with `measured`.

        It allows for the scatter, the row's own errors and gaps, and the error of the fit. It leaves out the
        error with which that target would be measured.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
        level : float, default=0.95
            The chance that an interval holds its target.
        counts : bool, default=False
            Whether each weight of the fit was a number of independent observations of its row. By default a
            row is one observation whatever its weight, as in a survey.
        **per_row
            The rows' error bars, unless they are columns of X.

        Returns
        -------
        low, high : ndarray of shape (n_samples,)

        Raises
        ------
        NotFittedError
            If the model is not fitted.
        DataError
            If the fit gave no estimate of the scatter, error bars that it had are lacking, or X or `level` is
            faulty.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> model = crc.CRCRegressor("measured y\nregress squared\npenalty r(w) = 0")
        >>> low, high = model.fit([[0], [1], [2], [3]], [1.1, 2.9, 4.9, 7.1]).predict_interval([[1.5]])
        >>> print(low.round(2), high.round(2))
        [3.32] [4.68]
        """
        model = self._fitted()
        inputs.require_level(level)
        inputs.require_counts(counts)
        forecast = model.forecast(counts)
        return model.interval(model.read(X, per_row=per_row), forecast, level)


def _has_logistic_loss(classifier: CRCClassifier) -> bool:
    return classifier._spec.link == "logit"


class CRCClassifier(ClassifierMixin, CRCEstimator):
    r"""A classifier that holds up under the noise that its spec describes.

    A linear model with the hinge or the logistic loss fits more than two classes jointly. With `per class`,
    a kernel or another loss, each is set against the rest; `objective_` is then their sum and `gap_` their
    largest.

    Parameters
    ----------
    spec : str or Spec, default=None
        The text of a `.crc` file, or the result of `crc.load`. None is the plain model.
    tol, method, solver, standardize, n_components, max_time, verbose, warm_start, random_state
        As for `CRCRegressor`.
    class_weight : dict or "balanced", default=None
        A factor on the loss of each class's rows. It leaves `data.*` and `standardize` as they are.
    **values
        `C` and the spec's own parameters. None stands for the default in the spec.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        Only for a linear model.
    intercept_ : ndarray of shape (1,) or (n_classes,)
    objective_, gap_, support_, support_vectors_, dual_coef_, route_, n_passes_
        As for `CRCRegressor`.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> spec = "param c: positive = 1\ndiscount f(d) = indicator(norm(d) <= c)"
    >>> model = crc.CRCClassifier(spec, c=0.2).fit([[0], [1], [3], [4]], ["low", "low", "high", "high"])
    >>> model.predict([[3.5]]).tolist()
    ['high']
    """

    _regression = False

    def __init__(
        self, spec: Any = None, *, tol: float = 1e-6, method: str = "auto", solver: str = "CLARABEL",
        standardize: bool = False, class_weight: Any = None, n_components: int | None = None,
        max_time: float | None = None, verbose: bool | None = None, warm_start: bool = False,
        random_state: Any = 0, **values: Any,
    ):  # fmt: skip
        self.spec, self.tol, self.method, self.solver = spec, tol, method, solver
        self.standardize = standardize
        self.class_weight = class_weight
        self.n_components, self.max_time, self.verbose = n_components, max_time, verbose
        self.warm_start, self.random_state, self._values = warm_start, random_state, values

    def decision_function(self, X: Any, **per_row: Any) -> Array:
        """Each row's scores.

        Parameters
        ----------
        X, **per_row
            As for `predict`.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            Positive for `classes_[1]`; with more than two classes, one column a class.

        Raises
        ------
        NotFittedError, DataError
            As for `predict`.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> model = crc.CRCClassifier(C=10).fit([[-1], [1]], [0, 1])
        >>> model.decision_function([[-2], [0.5]]).round(2).tolist()
        [-2.0, 0.5]
        """
        model, dataset = self._read(X, per_row)
        scores = model.scores(dataset)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def predict(self, X: Any, **per_row: Any) -> Array:
        """Predict each row's label.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
        **per_row
            Under `measured x`, the rows' error bars, unless they are columns of X.

        Returns
        -------
        ndarray of shape (n_samples,)
            A Dask array if X is in Dask.

        Raises
        ------
        NotFittedError
            If the model is not fitted.
        DataError
            If X is faulty or has other features than at the fit, or error bars that `measured x` needs are
            lacking.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> model = crc.CRCClassifier().fit([[-1], [1]], ["low", "high"])
        >>> model.predict([[-2], [0.5]]).tolist()
        ['low', 'high']
        """
        model, dataset = self._read(X, per_row)
        return model.predict(dataset)

    def score(self, X: Any, y: Any, sample_weight: Any = None, **per_row: Any) -> float:
        """The accuracy of the predictions.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
        y : array of shape (n_samples,)
        sample_weight : array of shape (n_samples,), default=None
        **per_row
            Under `measured x`, the rows' error bars, unless they are columns of X.

        Returns
        -------
        float

        Raises
        ------
        NotFittedError, DataError
            As for `predict`.
        ValueError
            If y or the weights do not match the rows.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> model = crc.CRCClassifier().fit([[-1], [1]], [0, 1])
        >>> float(model.score([[-2], [-1], [1], [2]], [0, 1, 1, 1]))
        0.75
        """
        return self._scored(accuracy_score, X, y, sample_weight, per_row)

    @available_if(_has_logistic_loss)
    def predict_proba(self, X: Any, **per_row: Any) -> Array:
        r"""For the logistic loss: each class's probability.

        A linear model with `measured x` averages it over what the row's true values may be.

        Parameters
        ----------
        X, **per_row
            As for `predict`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns are in the order of `classes_`.

        Raises
        ------
        AttributeError
            If the loss is not logistic.
        NotFittedError, DataError
            As for `predict`.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> model = crc.CRCClassifier("classify logistic\npenalty r(w) = 0")
        >>> model = model.fit([[0], [0], [1], [1], [1]], [0, 1, 0, 1, 1])
        >>> model.predict_proba([[1]]).round(2).tolist()
        [[0.33, 0.67]]
        """
        model, dataset = self._read(X, per_row)
        return model.probabilities(dataset)

    @available_if(_has_logistic_loss)
    def predict_log_proba(self, X: Any, **per_row: Any) -> Array:
        r"""The logarithm of `predict_proba`.

        Parameters
        ----------
        X, **per_row
            As for `predict`.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)

        Raises
        ------
        AttributeError, NotFittedError, DataError
            As for `predict_proba`.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> model = crc.CRCClassifier("classify logistic\npenalty r(w) = 0")
        >>> model = model.fit([[0], [0], [1], [1], [1]], [0, 1, 0, 1, 1])
        >>> model.predict_log_proba([[1]]).round(1).tolist()  # of 1/3 and 2/3
        [[-1.1, -0.4]]
        """
        return np.log(self.predict_proba(X, **per_row))
