"""New rows, as a fitted model takes them: checked, and under `measured x` estimated from their own bars."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from crc_compiler.arrays import Array, filled
from crc_compiler.data import inputs
from crc_compiler.data.order import require_same_rows
from crc_compiler.data.per_row import columns_for, without_parameters
from crc_compiler.errors import DataError
from crc_compiler.language.preconditions import Unmet
from crc_compiler.solvers.linalg import serial
from crc_compiler.training.measurement.conditioning import Population, Readings
from crc_compiler.training.measurement.error_bars import Given, Variance, row_values
from crc_compiler.training.measurement.measuring import covariances


@dataclass(frozen=True)
class TrueRows:
    """The rows that are scored. Without a population they are the observed ones, and certain."""

    X: Any
    population: Population | None = None
    readings: Readings | None = None

    def score_variances(self, coefficients: Array) -> Array:
        """wᵀSw for each row, with a column for each w."""
        if self.population is None or self.readings is None:
            return np.zeros((1, len(coefficients)))
        with serial():
            return self.population.score_variances(self.readings, coefficients)

    def covariances(self) -> Array:
        """row.cov."""
        assert self.population and self.readings
        return covariances(self.population, self.readings)


def read_new(estimator: Any, X: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The checked features of new rows, and their per-row values."""
    keywords = {**estimator._bars, **keywords}
    require_same_rows({"X": X} | keywords)
    X, per_row = without_parameters(estimator, X, keywords, fitting=False)
    return inputs.read_features(estimator, X, reset=False), per_row


def true_rows(estimator: Any, X: Any, per_row: dict[str, Any]) -> TrueRows:
    """For rows in memory that `read_new` has read."""
    if (population := _population(estimator)) is None:
        return TrueRows(X)
    X = filled(X)
    return _estimated(population, _variance(estimator, X, per_row, {}), X, {}, 0)


def by_rows(
    estimator: Any, X: Any, keywords: dict[str, Any], work: Callable[[TrueRows], Array], width: int
) -> Any:
    """`work`, which gives so many columns, on all rows or lazily on each Dask chunk."""
    X, per_row = read_new(estimator, X, keywords)
    if not inputs.is_dask(X):
        return work(true_rows(estimator, X, per_row))
    import dask.array as da

    population, variance, own = _population(estimator), None, {}
    if population:
        lazy = row_values(estimator._model, per_row, X.shape[0])
        own = {name: inputs.aligned(value, X, f"'{name}'") for name, value in lazy.items()}
        variance = _variance(estimator, None, per_row, own)
    firsts = da.from_array(np.cumsum((0, *X.chunks[0][:-1])), chunks=1)
    arguments = [firsts, (0,), X, (0, 1)]
    for k, value in enumerate(own.values(), 1):
        arguments += [value, (0, 2 * k, 2 * k + 1)[: value.ndim]]
    names = getattr(estimator, "feature_names_in_", None)
    return da.blockwise(
        partial(_on_chunk, work, population, variance, names, list(own)), (0, 1), *arguments,
        align_arrays=False, concatenate=True, adjust_chunks={0: X.chunks[0], 1: width}, meta=np.zeros((0, 0)),
    )  # fmt: skip


def _on_chunk(
    work: Callable[[TrueRows], Array], population: Population | None, variance: Variance | None, names: Any,
    own: list[str], first: Array, X: Any, *bars: Array,
) -> Array:  # fmt: skip
    inputs.require_finite(X, names, first.item(), gaps=population is not None)
    if population is None or variance is None or not X.shape[0]:
        return work(TrueRows(X))
    columns = (np.asarray(part, dtype=float).reshape(len(part), *part.shape[1:] or (1,)) for part in bars)
    return work(
        _estimated(population, variance, filled(X), dict(zip(own, columns, strict=True)), first.item())
    )


def _population(estimator: Any) -> Population | None:
    return estimator._measurement and estimator._measurement.population


def _estimated(
    population: Population, variance: Variance, X: Array, bars: dict[str, Array], first: int
) -> TrueRows:
    readings = Readings(X, variance.of(X, bars, first + np.arange(len(X))))
    with serial():
        return TrueRows(population.means(readings), population, readings)


def _variance(
    estimator: Any, X: Array | None, per_row: dict[str, Any], in_chunks: dict[str, Any]
) -> Variance:
    model, measurement = estimator._model, estimator._measurement
    names = getattr(estimator, "feature_names_in_", None)
    for name in (name for name in measurement.needs if name not in per_row):
        how, aside = f"pass {name}=…", ""
        if not model.parameters[name].columns:
            aside = (
                ". Searches and scorers pass no keywords: for them, put the bars into X with 'per row from'"
            )
        if model.parameters[name].columns and names is not None:
            columns = columns_for(model.parameters[name], names)
            listed = ", ".join(map(repr, columns[:3])) + ", …" * (len(columns) > 3)
            how = f"give X the columns {listed}, or {how}"
        raise DataError(
            f"the model was fitted with the error bars '{name}', and new rows must bring their own; {how}, "
            f"with {name}=0 if the rows are exact{aside}"
        )

    def statistic(name: str) -> Array:
        if name not in measurement.statistics:
            raise Unmet(
                f"the fit did not record {name}; write the error bars with numbers in its place", None
            )
        return measurement.statistics[name]

    given = Given(estimator._given(per_row), frozenset(per_row), in_chunks, names, shared=True)
    return Variance.bind(model, "x", X, given, statistic, estimator.n_features_in_)
