"""Fitting and scoring, which the classifier and the regressor share."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from crc_compiler.errors import CRCWarning, DataError, did_you_mean
from crc_compiler.estimators import inputs
from crc_compiler.estimators.expansion import expand
from crc_compiler.estimators.features import Gram
from crc_compiler.estimators.parameters import SpecParameters
from crc_compiler.estimators.plan import Plan, make_plan
from crc_compiler.files import StrPath
from crc_compiler.frontend.model import blaming_values
from crc_compiler.terms.evaluate import Array
from crc_compiler.training import routes
from crc_compiler.training.search import Progress

_QUIET_SECONDS = 2.0


class CRCEstimator(SpecParameters):
    # Fitting

    def _plan(self, X: Any, y: Any, sample_weight: Any, per_row: dict[str, Any], refit: bool = True) -> Plan:
        """The problems that a fit solves. Without `refit`, `data.*` keep their values from the last fit."""
        model = self._model
        self._check_options()
        if model.regression != self._regression:
            raise DataError(
                f"this spec is for {'CRCRegressor' if model.regression else 'CRCClassifier'}; "
                "spec.estimator() picks the right one"
            )
        for name in per_row:
            if name not in model.parameters or model.parameters[name].per != "row":
                hint = (
                    "pass it to the estimator"
                    if name in model.parameters
                    else "declare it with 'param … per row'"
                )
                raise DataError(
                    f"fit takes only per-row parameters, and '{name}' is "
                    f"none{did_you_mean(name, set(model.parameters) - {name}) or '; ' + hint}"
                )
        X = inputs.read_features(self, X, reset=refit)
        if model.kernel and model.kernel.name == "precomputed" and refit and X.shape[0] != X.shape[1]:
            raise DataError(
                f"a precomputed kernel must be a square matrix, but X is {X.shape[0]} × {X.shape[1]}"
            )
        given = {name: value for name, value in (self._values | per_row).items() if value is not None}
        prepared = inputs.prepare(
            self, model, X, y, sample_weight, given, None if refit else self._statistics
        )
        return make_plan(self, model, prepared)

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **per_row: Any) -> Self:
        """Train on X (rows × features: array, sparse matrix, data frame or Dask collection) and y.

        `sample_weight` has one number a row; a weight equals that many repeats of the row. Each
        `per row` parameter of the spec is a keyword, with one value a row.
        """
        started = time.monotonic()
        starts = self._starts if self.warm_start and hasattr(self, "_starts") else None
        for name in [name for name in vars(self) if name.endswith("_") and not name.startswith("_")]:
            delattr(self, name)
        return self._fit(self._plan(X, y, sample_weight, per_row), started, starts)

    def _fit(self, plan: Plan, started: float, starts: list[tuple[Array, float]] | None) -> Self:
        if starts and (len(starts) != len(plan.positives) or len(starts[0][0]) != plan.rows.features):
            starts = None
        with blaming_values(), self._progress(started) as report:
            options = routes.Options(
                self.tol, self.method, self.solver, started + (self.max_time or np.inf), report
            )
            fits = [
                routes.train(plan.task, plan.rows_for(k), options, (starts and starts[i]) or None)
                for i, k in enumerate(plan.positives)
            ]
            self._store(plan, fits)
        self._warn(plan, fits)
        return self

    def path(
        self, X: Any, y: Any, name: str, values: Sequence[Any], sample_weight: Any = None, **per_row: Any
    ) -> list[Self]:
        """One fitted model for each value of the parameter `name`, each started from the one before."""
        fitted: list[Self] = []
        for value in values:
            model = type(self)(**self.get_params()).set_params(**{name: value})
            starts = fitted[-1]._starts if fitted else None
            fitted.append(model._fit(model._plan(X, y, sample_weight, per_row), time.monotonic(), starts))
        return fitted

    @contextmanager
    def _progress(self, started: float) -> Iterator[Callable[[Progress], None] | None]:
        terminal, shown = bool(sys.stderr and sys.stderr.isatty()), [""]

        def report(now: Progress) -> None:
            line = f"pass {now.passes}, {now.rows_kept:,} rows kept, gap {now.gap:.1e}"
            if line != shown[0] and (self.verbose or time.monotonic() - started > _QUIET_SECONDS):
                print(
                    f"\r{line}\x1b[K" if terminal else line,
                    end="" if terminal else "\n",
                    file=sys.stderr,
                    flush=True,
                )
                shown[0] = line

        try:
            yield report if self.verbose or (terminal and self.verbose is None) else None
        finally:
            if terminal and shown[0]:
                print("\n" if self.verbose else "\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _store(self, plan: Plan, fits: list[routes.Fit]) -> None:
        if plan.prepared.classes is not None:
            self.classes_ = plan.prepared.classes
        self._statistics, self._gram = plan.prepared.statistics, plan.gram
        self._starts = [(fit.w, fit.b) for fit in fits]
        intercepts = np.array([fit.b for fit in fits])
        self.intercept_ = float(intercepts[0]) if self._regression else intercepts
        if plan.factor is None:
            self.coef_ = fits[0].w if self._regression else np.array([fit.w for fit in fits])
        if plan.task.model.kernel and not plan.rows.distributed:
            fits[:] = self._store_expansion(plan, fits)
        self.objective_ = float(sum(fit.objective for fit in fits))
        self.gap_ = float(max(fit.gap for fit in fits))
        self.route_, self.n_passes_ = fits[0].route, sum(fit.passes for fit in fits)

    def _store_expansion(self, plan: Plan, fits: list[routes.Fit]) -> list[routes.Fit]:
        alphas, returned = zip(
            *(expand(plan, k, fit, self.tol) for k, fit in zip(plan.positives, fits, strict=True)),
            strict=True,
        )
        coefficients = np.array(alphas)
        used = np.flatnonzero(coefficients.any(axis=0)) if coefficients.any() else np.zeros(1, dtype=int)
        self.support_, self.dual_coef_ = plan.rows.whole.index[used], coefficients[:, used]
        vectors = plan.prepared.rows.whole.dense(used)
        self.support_vectors_ = vectors[:0, :0] if plan.gram and plan.gram.name == "precomputed" else vectors
        return list(returned)

    def _warn(self, plan: Plan, fits: list[routes.Fit]) -> None:
        classes = plan.prepared.classes
        for positive, fit in zip(plan.positives, fits, strict=True):
            if fit.constant_because:
                which = f" for class {classes[positive]}" if classes is not None and len(fits) > 1 else ""
                warnings.warn(
                    f"the best model{which} is a constant: {fit.constant_because}", CRCWarning, stacklevel=4
                )
        if not self.gap_ <= self.tol:
            advice = (
                "raise max_time"
                if self.max_time
                else "try standardize=True, another method, a less extreme C, or a larger tol"
            )
            warnings.warn(
                f"the fit is certified only to a gap of {self.gap_:.1e}, not tol={self.tol:g}; {advice}",
                ConvergenceWarning,
                stacklevel=4,
            )

    # Using a fitted model

    def _scores(self, X: Any) -> Any:
        """One column for each binary problem."""
        check_is_fitted(self, "objective_")
        X = inputs.read_features(self, X, reset=False)
        if inputs.is_dask(X):
            columns = len(np.atleast_1d(self.intercept_))
            return X.map_blocks(self._score_block, chunks=(X.chunks[0], (columns,)), meta=np.zeros((0, 0)))
        return self._score_block(X, checked=True)

    def _score_block(self, X: Any, checked: bool = False) -> Array:
        if not checked:
            inputs.require_finite(X, getattr(self, "feature_names_in_", None))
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

        Row 0 is for scores pushed down, by g(w), and row 1 for scores pushed up, by g(−w). With more
        than two classes there is a leading axis by class. Give one row's value for a per-row parameter.
        """
        from crc_compiler.estimators.reweighting import worst_case_weights

        check_is_fitted(self, "coef_")
        return worst_case_weights(self, values)

    def save(self, path: StrPath) -> None:
        """Write the fitted model to one file, atomically; `load_model` reads it."""
        from crc_compiler.estimators.storage import save_model

        check_is_fitted(self, "objective_")
        save_model(self, path)
