"""Fitting and scoring, which the classifier and the regressor share."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from crc_compiler.data import inputs
from crc_compiler.data.dataset import Data, read_data
from crc_compiler.data.order import require_same_rows
from crc_compiler.data.per_row import (
    feature_labels,
    in_feature_order,
    require_rows_in_order,
    without_parameters,
)
from crc_compiler.derivation.derivations import blaming_values
from crc_compiler.errors import CRCNote, CRCWarning, DataError
from crc_compiler.estimators.progress import progress
from crc_compiler.estimators.saving import save_model
from crc_compiler.estimators.spec_parameters import SpecParameters
from crc_compiler.files import StrPath
from crc_compiler.resources import until
from crc_compiler.solvers.choice import Options
from crc_compiler.symbolic.evaluation.evaluator import Array
from crc_compiler.training.kernels.expansion import expand, train_in_span
from crc_compiler.training.kernels.gram import Gram
from crc_compiler.training.measurement.error_bars import without_void_bars
from crc_compiler.training.measurement.measuring import Effort, Measurement
from crc_compiler.training.measurement.weighting import scatter_of, weighted
from crc_compiler.training.new_rows import TrueRows, by_rows
from crc_compiler.training.plan import Plan, make_plan
from crc_compiler.training.row_values import numbering_rows, prepare
from crc_compiler.training.subproblem import Fit, train
from crc_compiler.training.worst_case import worst_case_weights

_FAIR_SHARES = 4  # of the time that is left, which one class may take
_MOST_DENSE_CELLS = 20_000_000  # of sparse support vectors that are stored as an array
NEVER = -1e30  # the score of a class of weight 0; finite, so that scikit-learn's metrics take it
_SHRINKS = (
    "a hedge over each row's error bars shrinks the slopes, which suits noise that is still to come; if the "
    "table's values already carry these errors, a line such as 'measured x ~ gaussian(sd^2)' restores them"
)
Starts = list[tuple[Array, float]]  # w and b for each binary problem


def _extrapolated(earlier: list[Starts], values: list[Any]) -> Starts | None:
    """Where the last two models of a path point to, for the last of its values."""
    if len(earlier) < 2 or not all(isinstance(v, Real) for v in values[-3:]):
        return earlier[-1] if earlier else None
    with np.errstate(all="ignore"):  # no further than the last step went, which suits a geometric grid
        before, ahead = np.diff(np.array(values[-3:], dtype=float))
        share = float(np.clip(np.nan_to_num(ahead / before), 0, 1))
    return [
        (w + share * (w - old_w), b + share * (b - old_b)) if w.shape == old_w.shape else (w, b)
        for (old_w, old_b), (w, b) in zip(*earlier, strict=True)
    ]


def _share_of_time(deadline: float, problems: int) -> float:
    """The deadline for the next of so many problems, which leaves some time for the other classes."""
    now = time.monotonic()
    return deadline if deadline < now else min(deadline, now + (deadline - now) * _FAIR_SHARES / problems)


def _require_accurate_risk(plan: Plan, fits: list[Fit]) -> None:
    model = plan.task.model
    if model.uncertainty.keyword in ("risk", "divergence") and plan.gram is None:
        bound = model.derive(model.chains, plan.task.values)
        for fit in fits:
            # An error in the risk may be what made the model constant, and g(0) cannot show it.
            s = fit.w if fit.w.any() else np.ones_like(fit.w)
            bound.derived.under_law.require_accurate(s[None], bound.evaluator())


def _hedges_by_row(plan: Plan) -> bool:
    task = plan.task
    by_row = any(task.per.get(symbol.name) == "row" for symbol in task.model.chains.inputs)
    return by_row and task.robust and task.regularizer(id)[0].term != 0


class CRCEstimator(SpecParameters):
    _given_by_row: Sequence[str] = ()  # the parameters that the last fit was given for each row
    _columns: Sequence[Any] = ()  # the labels of the fit's features, unless feature_names_in_ has them
    _measurement: Measurement | None = None
    _drawn_seed = 0  # from a RandomState, so that an analysis can find the fit's Nyström rows again
    _bars: Mapping[str, Any] = {}  # the keywords of calls that can pass none, such as a scorer's

    # Fitting

    def _read(
        self, X: Any, y: Any, sample_weight: Any, per_row: dict[str, Any], refit: bool = True,
        effort: Effort = Effort(),  # noqa: B008
    ) -> Data:  # fmt: skip
        model = self._model
        self._check_options()
        if model.regression != self._regression:
            raise DataError(
                f"this spec is for {'CRCRegressor' if model.regression else 'CRCClassifier'}; "
                "spec.estimator() picks the right one"
            )
        require_rows_in_order(self, {"X": X, "y": y, "sample_weight": sample_weight}, per_row)
        X, per_row = without_parameters(self, X, per_row, refit)
        if refit:
            self._given_by_row = list(per_row)
            if isinstance(self.random_state, np.random.RandomState):
                self._drawn_seed = int(self.random_state.randint(2**31))
        data = read_data(self, X, y, sample_weight, per_row, refit, effort)
        return replace(data, per_row=without_void_bars(model, per_row))

    def _given(self, per_row: dict[str, Any]) -> dict[str, Any]:
        own = {name: value for name, value in self._values.items() if name not in per_row}
        given = in_feature_order(self._model, own, feature_labels(self)) | per_row
        return {name: value for name, value in given.items() if value is not None}

    @property
    def _seed(self) -> int | None:
        return self._drawn_seed if isinstance(self.random_state, np.random.RandomState) else self.random_state

    def _deadline(self, started: float) -> float:
        return started + (self.max_time or np.inf)

    def _effort(self, started: float) -> Effort:
        """The population may take half the time."""
        return Effort((started + self._deadline(started)) / 2)

    def _plan(self, data: Data, earlier: Plan | None = None, started: float = np.inf) -> Plan:
        """The problems that a fit solves. An `earlier` plan for these data may lend its kernel's factor."""
        model, deadline = self._model, self._deadline(started)
        prepared = prepare(model, data, self._given(data.per_row), bool(self.standardize))
        with until(deadline):
            plan = make_plan(self, model, prepared, earlier)
        if not (data.measured and model.regression and model.is_linear):
            return plan
        options = Options(self.tol, self.method, self.solver, _share_of_time(deadline, 2 * _FAIR_SHARES))
        with blaming_values():
            return weighted(plan, options)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **per_row: Any) -> Self:
        """Train the model.

        Parameters
        ----------
        X : array, sparse matrix, data frame or Dask collection of shape (n_samples, n_features)
        y : array of shape (n_samples,)
            Labels, or a regression's targets.
        sample_weight : array of shape (n_samples,), optional
            A weight equals that many repeats of the row.
        **per_row
            Each `per row` parameter of the spec, with one value a row, unless its `from` finds it among
            the columns of X.

        Returns
        -------
        self

        Raises
        ------
        SpecError
            For a fault in the spec.
        DataError
            For a fault in the data, an option or a parameter's value.
        SolveError
            If the program has no optimum, or none was found.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> model = crc.CRCClassifier(C=10).fit([[0], [1], [3], [4]], ["low", "low", "high", "high"])
        >>> model.coef_.round(2).tolist()
        [[-1.0]]
        """
        started = time.monotonic()
        starts = self._starts if self.warm_start and hasattr(self, "_starts") else None
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        data = self._read(X, y, sample_weight, per_row, effort=self._effort(started))
        return self._fit(self._plan(data, started=started), started, starts)

    def _fit(self, plan: Plan, started: float, starts: Starts | None) -> Self:
        if plan.weighting:
            starts = [(plan.weighting.w, plan.weighting.b)]
        if starts and (len(starts) != len(plan.positives) or len(starts[0][0]) != plan.rows.features):
            starts = None
        with numbering_rows(plan.rows, plan.task.values), blaming_values(), progress(self.verbose) as report:
            fits, out_of_time = [], False
            for i, positive in enumerate(plan.positives):
                deadline = _share_of_time(self._deadline(started), len(plan.positives) - i)
                options = Options(self.tol, self.method, self.solver, deadline, report)
                start = starts[i] if starts else None
                if plan.rows.explicit:
                    fits.append(train(plan.task, plan.rows_for(positive), options, start))
                else:
                    fits.append(train_in_span(plan, positive, options, start))
                out_of_time |= not fits[-1].gap <= self.tol and time.monotonic() >= deadline
            _require_accurate_risk(plan, fits)
            self._store(plan, fits)
        self._warn(plan, fits, out_of_time)
        return self

    def path(
        self, X: Any, y: Any, name: str, values: Sequence[Any], sample_weight: Any = None, **per_row: Any
    ) -> list[Self]:
        """Fit a model for each value of one parameter, each started from those before.

        Parameters
        ----------
        X, y, sample_weight, **per_row
            As for `fit`.
        name : str
            The parameter.
        values : sequence
            Its values, best in rising or falling order.

        Returns
        -------
        list of estimators
            This one is left as it is.

        Raises
        ------
        DataError, SolveError
            As `fit` does, or for an unknown `name`.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> models = crc.CRCRegressor().path([[-1], [1]], [-1, 1], "C", [0.25, 1])
        >>> [round(float(model.coef_[0]), 2) for model in models]
        [0.5, 0.8]
        """
        fitted: list[Self] = []
        values, plan, declared = list(values), None, self._model.parameters.get(name)
        keeps_data = declared and declared.per != "row" and not self._model.measured
        for value in values:
            started = time.monotonic()
            if fitted and keeps_data:
                model = copy(fitted[-1]).set_params(**{name: value})
            else:
                model, plan = type(self)(**self.get_params()).set_params(**{name: value}), None
                data = model._read(X, y, sample_weight, per_row, effort=model._effort(started))
            plan = model._plan(data, plan, started)
            starts = _extrapolated([earlier._starts for earlier in fitted[-2:]], values[: len(fitted) + 1])
            fitted.append(model._fit(plan, started, starts))
        return fitted

    def _store(self, plan: Plan, fits: list[Fit]) -> None:
        if plan.prepared.classes is not None:
            self.classes_ = plan.prepared.classes
        self._statistics, self._gram = plan.prepared.statistics, plan.gram
        self._measurement = plan.prepared.measured.measurement if plan.prepared.measured else None
        if self._measurement and plan.weighting:
            scatter = scatter_of(plan, fits[0])
            self._measurement = replace(self._measurement, scatter=scatter)
            self.scatter_ = float(np.sqrt(scatter.variance))
        self._starts = [(fit.w, fit.b) for fit in fits]
        intercepts = plan.by_output([fit.b for fit in fits], NEVER)
        self.intercept_ = float(intercepts[0]) if self._regression else intercepts
        if plan.gram is None:
            self.coef_ = fits[0].w if self._regression else plan.by_output([fit.w for fit in fits])
        if plan.task.model.kernel and not plan.rows.distributed:
            fits[:] = self._store_expansion(plan, fits)
        self.objective_ = float(sum(fit.objective for fit in fits))
        self.gap_ = float(max(fit.gap for fit in fits))
        self.route_, self.n_passes_ = (
            ", ".join(dict.fromkeys(fit.solver for fit in fits)),
            sum(fit.passes for fit in fits),
        )

    def _store_expansion(self, plan: Plan, fits: list[Fit]) -> list[Fit]:
        found = [
            expand(plan, positive, fit, self.tol) if plan.rows.explicit else (fit.w, fit)
            for positive, fit in zip(plan.positives, fits, strict=True)
        ]
        coefficients = plan.by_output([alpha for alpha, _ in found])
        used = np.flatnonzero(coefficients.any(axis=0)) if coefficients.any() else np.zeros(1, dtype=int)
        self.support_, self.dual_coef_ = plan.rows.whole.index[used], coefficients[:, used]
        vectors = plan.prepared.rows.whole.X[used]
        if sparse.issparse(vectors) and np.prod(vectors.shape) <= _MOST_DENSE_CELLS:
            vectors = vectors.toarray()
        self.support_vectors_ = np.zeros((0, 0)) if plan.gram and plan.gram.name == "precomputed" else vectors
        return [fit for _, fit in found]

    def _warn(self, plan: Plan, fits: list[Fit], out_of_time: bool) -> None:
        classes = plan.prepared.classes
        for positive, fit in zip(plan.positives, fits, strict=True):
            if fit.constant_because:
                which = f" for class {classes[positive]}" if classes is not None and len(fits) > 1 else ""
                warnings.warn(
                    f"the best model{which} is a constant: {fit.constant_because}", CRCWarning, stacklevel=4
                )
        model = plan.task.model
        if model.regression and not model.measured and _hedges_by_row(plan):
            warnings.warn(_SHRINKS, CRCNote, stacklevel=4)
        if any(fit.contradicted for fit in fits):
            message = (
                "a lower bound exceeded the objective of a known model, so this fit has no certificate and "
                "gap_ is inf; that is a fault in crc-compiler, worth reporting with the spec and the data"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        elif not self.gap_ <= self.tol:
            advice = (
                "raise max_time"
                if out_of_time
                else "try standardize=True, another method, a less extreme C, or a larger tol"
            )
            warnings.warn(
                f"the fit is certified only to a gap of {self.gap_:.1e}, not tol={self.tol:g}; {advice}",
                ConvergenceWarning,
                stacklevel=4,
            )

    # Using a fitted model

    def true_values(self, X: Any, **per_row: Any) -> Array:
        """Estimate each true row from its readings, for a spec with `measured x`.

        Parameters
        ----------
        X : array or data frame of shape (n_samples, n_features)
            NaN marks a missing value.
        **per_row
            The rows' error bars, unless they are columns of X.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            Each true row's mean. Exact values come back as they are.

        Raises
        ------
        DataError
            If the spec has no `measured x`, or error bars that the fit had are lacking.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> X = [[0, 0], [1, 1], [3, 3], [4, 4]]
        >>> model = crc.CRCClassifier("measured x").fit(X, ["low", "low", "high", "high"])
        >>> model.true_values([[2, float("nan")]]).round(2).tolist()
        [[2.0, 2.0]]
        """
        if "x" not in self._model.measured:
            raise DataError("this spec takes the features as they are; add a line 'measured x ~ …', and fit")
        check_is_fitted(self, "objective_")
        return by_rows(self, X, per_row, lambda rows: rows.X, self.n_features_in_)

    def _scores(self, X: Any, per_row: dict[str, Any], then: Callable[..., Array] | None = None) -> Any:
        """One column for each binary problem, or what `then` makes of them and of the rows."""
        check_is_fitted(self, "objective_")

        def work(rows: TrueRows) -> Array:
            scores = self._score_block(rows.X)
            return then(scores, rows) if then else scores

        columns = len(np.atleast_1d(self.intercept_))
        return by_rows(self, X, per_row, work, max(columns, 2) if then else columns)

    def _scored(self, metric: Callable[..., float], X: Any, y: Any, weights: Any, per_row: Any) -> float:
        require_same_rows({"X": X, "y": y, "sample_weight": weights} | per_row)
        predicted, y = self.predict(X, **per_row), inputs.in_memory(y)
        y = inputs.read_target(y, self._regression) if np.ma.is_masked(y) else y
        return metric(y, predicted, sample_weight=inputs.unmasked(inputs.in_memory(weights)))

    def _score_block(self, X: Any) -> Array:
        gram: Gram | None = self._gram
        if gram is None:
            return np.asarray(X @ np.ascontiguousarray(np.atleast_2d(self.coef_).T) + self.intercept_)
        if gram.name == "precomputed":
            return np.asarray(X[:, self.support_] @ self.dual_coef_.T + self.intercept_)
        size = max(1, 2**24 // len(self.support_))
        parts = [
            gram(X[i : i + size], self.support_vectors_) @ self.dual_coef_.T
            for i in range(0, X.shape[0], size)
        ]
        return np.vstack(parts) + self.intercept_

    def worst_case_weights(self, **values: Any) -> Array:
        """The probabilities on the noise samples that the model guards against.

        Parameters
        ----------
        **values
            One row's value of each per-row parameter.

        Returns
        -------
        ndarray of shape (2, n_draws)
            Row 0 is for scores pushed down, by g(w), and row 1 for scores pushed up, by g(−w). With more
            than two classes there is a leading axis by class.

        Raises
        ------
        DataError
            If the spec has no risk or divergence over noise samples.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> spec = "noise ~ samples([[-0.5], [0.5]])\\nrisk rho(X) = cvar(X, 0.2)\\nregress squared"
        >>> crc.CRCRegressor(spec).fit([[0], [2], [4]], [0, 2, 4]).worst_case_weights().round(3).tolist()
        [[0.375, 0.625], [0.625, 0.375]]
        """
        check_is_fitted(self, "coef_")
        return worst_case_weights(self, values)

    def save(self, path: StrPath) -> None:
        """Write the fitted model to one file, atomically; `load_model` reads it.

        Parameters
        ----------
        path : str or path

        Raises
        ------
        DataError
            If the file cannot be written.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> crc.CRCClassifier().fit([[0], [1], [3], [4]], ["low", "low", "high", "high"]).save("m.crcmodel")
        >>> crc.load_model("m.crcmodel").predict([[5]]).tolist()
        ['high']
        """
        check_is_fitted(self, "objective_")
        save_model(self, path)
