"""A fitted model: a frozen value that predicts, and binds the spec's parameters as its fit did."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
from scipy import special

from crc_compiler.arrays import Array, filled
from crc_compiler.data import blocks, inputs
from crc_compiler.data.dataset import Dataset
from crc_compiler.data.per_row import given_values, row_values
from crc_compiler.errors import DataError, option
from crc_compiler.language.binding import DataFields, ParameterBinder, Setting, Values
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.solvers.objective.unknowns import design
from crc_compiler.symbolic.atoms.symbols import Var
from crc_compiler.training.fit_options import FitOptions
from crc_compiler.training.gram import Gram, KernelExpansion
from crc_compiler.training.measurement.errors_of_rows import StatedErrors
from crc_compiler.training.measurement.posterior import MOST_FEATURES, Measurement, Posterior, require_bars
from crc_compiler.training.measurement.probabilities import mean_logistic
from crc_compiler.training.measurement.scatter import Forecast, Scatter
from crc_compiler.training.measurement.variances import Given, without_void_bars
from crc_compiler.training.subproblem import Fit

NEVER = -1e30  # the score of a class of weight 0; finite, so that scikit-learn's metrics take it


def odds_ratios(coefficients: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.exp(coefficients)


@dataclass(frozen=True)
class FittedModel:
    """It gives a row one score, or with more than two classes one for each."""

    spec: CheckedSpec
    options: FitOptions
    features: inputs.Features
    classes: Array | None
    coef: Array | None  # of shape (scores, features); None unless the score is linear in them
    intercept: Array
    statistics: Values  # data.*, as the fit saw them
    given_by_row: Sequence[str]  # the parameters that came with the fit's rows
    expansion: KernelExpansion | None = None
    measurement: Measurement | None = None
    layout: dict[str, Any] | None = None  # of the table, if the command line read one
    fits: Sequence[Fit] = ()  # each subproblem's solution, from which another fit can start; never saved
    row_weights: Array | None = None  # under a risk of the losses, the saddle point's density
    objective: float = np.inf
    gap: float = np.inf
    solver: str = ""
    passes: int = 0

    def with_fits(self, fits: Sequence[Fit]) -> FittedModel:
        """With these solutions, and the certificate that they add up to."""
        return replace(
            self,
            fits=tuple(fits),
            objective=float(sum(fit.objective for fit in fits)),
            gap=float(max(fit.gap for fit in fits)),
            solver=", ".join(dict.fromkeys(fit.solver for fit in fits)),
            passes=sum(fit.passes for fit in fits),
        )

    @property
    def gram(self) -> Gram | None:
        """None for a linear model."""
        return self.expansion.gram if self.expansion else None

    @property
    def scatter(self) -> Scatter | None:
        """Only a linear regression with `measured` has one."""
        return self.measurement.scatter if self.measurement else None

    @property
    def is_joint(self) -> bool:
        """Whether its classes were fitted together, so that only the differences of their scores count."""
        return len(self.intercept) > 1 and bool(self.spec.joint_loss)

    @property
    def has_odds_ratios(self) -> bool:
        return self.coef is not None and len(self.coef) == 1 and self.spec.link == "logit"

    @property
    def class_names(self) -> list[str]:
        """The classes as their table spelled them."""
        labels = (self.layout or {}).get("labels") or {}
        spellings = {label: spelling for spelling, label in labels.items()}
        classes = [] if self.classes is None else self.classes.tolist()
        return [str(spellings.get(label, label)) for label in classes]

    def read(
        self, X: Any, y: Any = None, weights: Any = None, per_row: dict[str, Any] | None = None
    ) -> Dataset:
        """New rows, which must have the fit's features."""
        return Dataset.read(self.spec, self.options.values, X, y, weights, per_row or {}, self.features)

    # The spec's values

    def with_values(self, values: Mapping[str, Any]) -> FittedModel:
        """The same weights, to be judged under other values of the parameters."""
        return replace(self, options=self.options.with_values(values))

    def given(self, per_row: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The parameters that were given a value, with these per-row ones."""
        return given_values(self.spec, self.options.values, per_row or {}, self.features)

    def bind(self, needed: Sequence[Var], dataset: Dataset, labels: Array | None = None) -> Values:
        """Values with one row for all, or one for each of these. `labels` are their classes' positions."""
        posterior = cache(partial(self.posterior, dataset))
        of_rows = {"row.x": lambda: filled(posterior().means), "row.cov": lambda: posterior().covariances()}
        if dataset.y is not None:
            of_rows["row.y"] = lambda: np.asarray(dataset.y, dtype=float)[:, None]
        classes = None if self.classes is None else self.classes.tolist()
        fields = DataFields(self.statistics, of_rows=of_rows)
        setting = Setting(self.features.count, self.features.names, len(dataset), classes, fields)
        binder = ParameterBinder(
            self.spec, self.given(without_void_bars(self.spec, dataset.per_row)), setting
        )
        with blaming_values():
            values = binder.bind(needed)
        return {name: v[labels] if binder.per.get(name) == "class" else v for name, v in values.items()}

    def bind_without_rows(
        self, needed: Sequence[Var], one_row: Mapping[str, Any], assumptions: bool = True
    ) -> Values:
        setting = Setting(self.features.count, self.features.names, fields=DataFields(self.statistics))
        with blaming_values():
            return ParameterBinder(self.spec, self.given(one_row), setting).bind(needed, assumptions)

    def numbers(self) -> dict[str, float]:
        """The fit's value of C, and of each other parameter that is one number for all rows."""
        spec = self.spec
        shared = [s for s in spec.inputs if s.name in spec.parameters.keys() - spec.varying and not s.dims]
        values = self.bind_without_rows(shared, {}, assumptions=False)
        return {symbol.name: float(values[symbol.name].item()) for symbol in shared}

    # The true rows

    def posterior(self, dataset: Dataset) -> Posterior:
        """Of rows in memory."""
        X = filled(dataset.X) if "x" in self.spec.measured else dataset.X
        return self._estimator(dataset, X, {})(X, dataset.of_measurement, 0)

    def _estimator(self, dataset: Dataset, X: Any, in_chunks: dict[str, Any]) -> Callable[..., Posterior]:
        """What gives a chunk's posterior. X is None for rows on Dask."""
        measurement, features = self.measurement, self.features
        if measurement is None or measurement.population is None:
            return lambda X, bars, first: Posterior(X)
        require_bars(self.spec, measurement.needs, dataset.per_row, features)
        values, fields = self.given(dataset.per_row), DataFields(measurement.statistics)
        given = Given(values, frozenset(dataset.per_row), in_chunks, features, fields, shared=True)
        return partial(Posterior.of, measurement, StatedErrors.bind(self.spec, "x", X, given, dataset))

    def by_rows(self, dataset: Dataset, work: Callable[[Posterior], Array], width: int) -> Any:
        """`work`, which gives so many columns, on all rows or lazily on each Dask chunk."""
        if not dataset.is_distributed:
            return work(self.posterior(dataset))
        has_errors = "x" in self.spec.measured
        own = row_values(self.spec, dataset.per_row, len(dataset)) if has_errors else {}
        own = {name: inputs.aligned(value, dataset.X, f"'{name}'") for name, value in own.items()}
        estimate = self._estimator(dataset, None, own)
        own |= {
            name: inputs.aligned(value, dataset.X, name) for name, value in dataset.of_measurement.items()
        }
        return blocks.map_chunks(dataset, own, lambda *chunk: work(estimate(*chunk)), width, has_errors)

    # Predictions

    def scores_at(self, X: Any) -> Array:
        """Those of true rows, with a column for each score."""
        if self.coef is not None:
            return np.asarray(X @ np.ascontiguousarray(self.coef.T) + self.intercept)
        assert self.expansion
        return self.expansion.scores(X) + self.intercept

    def scores_of(self, rows: Posterior) -> Array:
        """Those of the rows' means, with the offsets of any gaps that tell of the outcome."""
        scores = self.scores_at(rows.means)
        offsets = self.measurement.gap_offsets if self.measurement else None
        if offsets is None or rows.readings is None:
            return scores
        return scores + design(rows.readings.missing) @ offsets.T

    def scores(self, dataset: Dataset) -> Any:
        """Those of observed rows."""
        return self.by_rows(dataset, self.scores_of, len(self.intercept))

    def decisions(self, scores: Any) -> Any:
        """A regression's predictions, or the positions of the predicted classes."""
        if self.classes is None:
            return np.exp(scores[:, 0]) if self.spec.link else scores[:, 0]
        return (scores[:, 0] > 0).astype(int) if scores.shape[1] == 1 else scores.argmax(axis=1)

    def predict(self, dataset: Dataset) -> Any:
        decisions = self.decisions(self.scores(dataset))
        if self.classes is None:
            return decisions
        if dataset.is_distributed:
            return decisions.map_blocks(self.classes.take, meta=self.classes[:0])
        return self.classes[decisions]

    def probabilities(self, dataset: Dataset) -> Any:
        """Under the logistic loss. A linear model averages them over the posterior of each row's score."""

        def work(rows: Posterior) -> Array:
            scores = self.scores_of(rows)
            if self.is_joint:
                return special.softmax(scores, axis=1)
            variances = np.zeros((1, 1)) if self.coef is None else rows.score_variances(self.coef)
            variances = variances.mean(axis=1, keepdims=True)  # one for all classes keeps their order
            scores = np.hstack([-scores, scores]) if scores.shape[1] == 1 else scores
            found = mean_logistic(scores, np.sqrt(variances)) + 1e-300
            return found / found.sum(axis=1, keepdims=True)

        return self.by_rows(dataset, work, max(len(self.intercept), 2))

    def interval(self, dataset: Dataset, forecast: Forecast, level: float) -> tuple[Any, Any]:
        """The ends of a prediction interval for each row's true target."""

        def work(rows: Posterior) -> Array:
            assert self.coef is not None
            half = forecast.half_width(rows.means, rows.score_variances(self.coef)[:, 0], level)
            return self.scores_of(rows) + half[:, None] * [-1, 1]

        both = self.by_rows(dataset, work, 2)
        return both[:, 0], both[:, 1]

    def forecast(self, counts: bool) -> Forecast:
        """What a prediction interval rests on. `counts` says that the fit's weights count observations."""
        if not self.spec.is_linear:
            raise DataError(
                "a kernel's residuals do not show the scatter, so it gives no prediction interval"
            )
        if self.spec.link:
            raise DataError("a loss with a link predicts the target's mean, and gives no prediction interval")
        if (scatter := self.scatter) is None:
            raise DataError(
                "a prediction interval needs the scatter; add a line 'measured y ~ gaussian(sy^2)' to the "
                "spec, or 'measured y' if the targets are exact, and fit again"
            )
        forecast = scatter.forecast_by_counts if counts else scatter.forecast
        if forecast is None and scatter.forecast:
            raise DataError(
                f"{option('counts', True)} needs whole weights, but the fit had others; leave it out"
            )
        if forecast is None:
            raise DataError(
                "a prediction interval needs more training rows than coefficients, and at most "
                f"{MOST_FEATURES:,} features; use more rows or fewer features, or {option('counts', True)} "
                "if the fit's weights count observations"
            )
        return forecast
