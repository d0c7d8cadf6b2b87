"""What the classifier and the regressor share."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.validation import check_is_fitted

from crc_compiler.errors import CRCWarning, DataError, did_you_mean
from crc_compiler.estimators import inputs
from crc_compiler.estimators.features import Gram
from crc_compiler.estimators.plan import Plan, make_plan
from crc_compiler.files import StrPath
from crc_compiler.frontend.model import Model, blaming_values, compile_model
from crc_compiler.terms.evaluate import Array
from crc_compiler.training import routes
from crc_compiler.training.search import Progress
from crc_compiler.training.setup import build


def _positive(value: Any, kind: type = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and value > 0  # type: ignore[operator]


_ALLOWED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "tol": (_positive, "a positive number"),
    "method": (lambda v: isinstance(v, str) and v in routes.METHODS, "'auto', 'direct' or 'screened'"),
    "solver": (lambda v: isinstance(v, str), "the name of a cvxpy solver"),
    "standardize": (lambda v: isinstance(v, bool | np.bool_), "True or False"),
    "n_components": (lambda v: v is None or _positive(v, Integral), "None or a positive whole number"),
    "max_time": (lambda v: v is None or _positive(v), "None or a positive number of seconds"),
    "random_state": (
        lambda v: v is None or (isinstance(v, Integral) and int(v) >= 0),
        "None or a whole number from 0",
    ),
}
_QUIET_SECONDS = 2.0


class CRCEstimator(BaseEstimator):
    """Names that come from the spec live in a mapping, because scikit-learn finds names by reading signatures."""

    _regression: bool
    spec: Any
    tol: float
    method: str
    solver: str
    standardize: bool
    n_components: int | None
    max_time: float | None
    verbose: bool | None
    warm_start: bool
    random_state: int | None
    _values: dict[str, Any]

    # Parameters

    @property
    def _model(self) -> Model:
        text = getattr(self.spec, "text", self.spec)
        if not isinstance(text, str | None):
            raise DataError(
                f"spec must be a spec's text or a Spec, but is {self.spec!r}; to read a file, use crc.load(path)"
            )
        return compile_model(
            ("regress squared" if self._regression else "") if text is None else text,
            getattr(self.spec, "file", "<spec>"),
        )

    def _declared(self) -> Sequence[str]:
        """The spec's parameter names. A faulty spec is reported by `fit`, as scikit-learn expects."""
        try:
            return [name for name in self._model.parameters]
        except Exception:
            return ["C"]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return super().get_params(deep=False) | dict.fromkeys(self._declared()) | self._values

    def set_params(self, **params: Any) -> Self:
        options = super().get_params(deep=False)
        for name in sorted(params, key=lambda name: name != "spec"):
            if name in options:
                setattr(self, name, params[name])
            elif name in self._declared() or name in self._values:
                self._values = self._values | {name: params[name]}
            else:
                known = [*self._declared(), *options]
                raise DataError(
                    f"Invalid parameter {name!r}"
                    + (did_you_mean(name, known) or f"; choose from {', '.join(known)}")
                )
        return self

    def __getattr__(self, name: str) -> Any:
        if (
            not name.startswith("_")
            and not name.endswith("_")
            and "_values" in self.__dict__
            and name in (*self._values, *self._declared())
        ):
            return self._values.get(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        own = (
            name.startswith("_")
            or name.endswith("_")
            or name in self.__dict__
            or "_values" not in self.__dict__
        )
        if own or name not in self._declared():
            super().__setattr__(name, value)
        else:
            self._values = self._values | {name: value}

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        defaults = type(self)().get_params()
        changed = {
            k: v for k, v in self.get_params().items() if v is not None and repr(v) != repr(defaults.get(k))
        }
        shown = (
            f"{name}={text if len(text := repr(value)) < 70 else text[:66] + '…' + text[-1]}"
            for name, value in changed.items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def _get_metadata_request(self) -> Any:
        request = deepcopy(super()._get_metadata_request())
        for name in self._declared():
            if name != "C" and self._model.parameters[name].per == "row" and name not in request.fit.requests:
                request.fit.add_request(param=name, alias=True)
        return request

    def set_fit_request(self, **requests: Any) -> Self:
        """Say under which names a meta-estimator passes `sample_weight` and per-row parameters.

        Per-row parameters are requested under their own names by default.
        """
        request: MetadataRequest = self._get_metadata_request()
        for name, alias in requests.items():
            if name not in request.fit.requests:
                raise TypeError(f"fit takes {', '.join(request.fit.requests)}, not {name!r}")
            request.fit.add_request(param=name, alias=alias)
        self._metadata_request = request
        return self

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.set_fit_request = CRCEstimator._own_fit_request  # type: ignore[method-assign]

    _own_fit_request = set_fit_request

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        kernel = (
            self._model.kernel
            if self._declared() != ["C"] or "kernel" in str(getattr(self.spec, "text", self.spec))
            else None
        )
        tags.input_tags.pairwise = bool(kernel and kernel.name == "precomputed")
        return tags

    # Fitting

    def _plan(self, X: Any, y: Any, sample_weight: Any, per_row: dict[str, Any], refit: bool = True) -> Plan:
        """The problems that a fit solves. Without `refit`, `data.*` keep their values from the last fit."""
        model = self._model
        for name, (allowed, wanted) in _ALLOWED.items():
            if not allowed(getattr(self, name)):
                raise DataError(f"{name} must be {wanted}, but is {getattr(self, name)!r}")
        if model.regression != self._regression:
            raise DataError(
                f"this spec is for {'CRCRegressor' if model.regression else 'CRCClassifier'}; spec.estimator() picks the right one"
            )
        for name in per_row:
            if name not in model.parameters or model.parameters[name].per != "row":
                hint = (
                    "pass it to the estimator"
                    if name in model.parameters
                    else "declare it with 'param … per row'"
                )
                raise DataError(
                    f"fit takes only per-row parameters, and '{name}' is none{did_you_mean(name, set(model.parameters) - {name}) or '; ' + hint}"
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
        """Write w as Σ α·φ(xᵢ) over the rows that bear on it, and score the model that is returned."""
        block, stored = plan.rows.whole, []
        coefficients = np.zeros((len(fits), len(block)))
        for positive, fit, alpha in zip(plan.positives, fits, coefficients, strict=True):
            problem = build(plan.task, plan.rows_for(positive))
            offset = (problem.scorer.centre + problem.shift) @ fit.w
            point = problem.point(fit.w, fit.b + offset)
            nudged = [
                problem.scorer.losses(
                    problem.rows.whole, problem.point(fit.w, point.c + k * 1e-4 * problem.unit)
                )
                for k in (-1, 1)
            ]
            bearing = np.flatnonzero(np.maximum(*nudged) > problem.scorer.loss.floor)
            if plan.factor is None:
                alpha[bearing] = np.linalg.lstsq(block.dense(bearing).T, fit.w)[0]
                stored.append(fit)
                continue
            for rows in [bearing] * (0 < len(bearing) < len(plan.factor.pivots)) + [None]:
                chosen, values = plan.factor.expansion(fit.w, rows)
                w = values @ block.X[chosen]
                found, objective = problem.settle(
                    np.append(w, fit.b + (problem.scorer.centre + problem.shift) @ w)
                )
                gap = fit.gap + (objective - fit.objective) / max(abs(fit.objective), 1e-300)
                if rows is None or gap <= max(self.tol, fit.gap):
                    break
            assert found is not None
            alpha[chosen] = values * (np.linalg.norm(found.w) / (np.linalg.norm(w) or 1))
            stored.append(routes.Fit(**vars(fit) | {"objective": objective, "gap": max(gap, 0.0)}))
        used = np.flatnonzero(coefficients.any(axis=0)) if coefficients.any() else np.zeros(1, dtype=int)
        self.support_, self.dual_coef_ = block.index[used], coefficients[:, used]
        vectors = plan.prepared.rows.whole.dense(used)
        self.support_vectors_ = vectors[:0, :0] if plan.gram and plan.gram.name == "precomputed" else vectors
        return stored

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
