"""The errors and limits of a table's values: as the spec states them, and as the estimate takes them.

An error bar that follows its reading, such as 20% of it or the root of a count, tells of the error itself.
Weighting by it would bias the slopes. So such a column is *pooled*: all its values take its mean variance, as
in the method of moments.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from crc_compiler.arrays import Array
from crc_compiler.data.dataset import LIMITS, Dataset
from crc_compiler.data.inputs import column_name
from crc_compiler.data.limit_cells import LOWER, UPPER
from crc_compiler.errors import BadValue, Cell
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.training.measurement.conditioning import Readings
from crc_compiler.training.measurement.significance import is_significant
from crc_compiler.training.measurement.variances import Given, RowTerm

SIDES = {"upper limit": UPPER, "lower limit": LOWER}
_STRONG = 0.5  # Spearman's correlation


@dataclass(frozen=True)
class StatedLimits:
    """The limits that a spec flags, beside those that a table's own cells show."""

    subject: str
    flags: dict[float, RowTerm]  # by side

    @classmethod
    def bind(cls, spec: CheckedSpec, subject: str, X: Any, given: Given) -> StatedLimits:
        """X holds the observed rows; it is None for rows in chunks."""
        terms = {SIDES[words]: term for words, term in spec.clauses[subject].items() if words in SIDES}
        return cls(subject, {side: RowTerm.bind(spec, t, subject, X, given) for side, t in terms.items()})

    def of(self, X: Any, values: Mapping[str, Array], index: Array) -> Array | None:
        """The side of each value of these rows."""
        found = values.get(LIMITS[self.subject])
        for side, flag in self.flags.items():
            is_limit = flag.entries(X, values, index) != 0
            if found is not None and len(both := np.argwhere(is_limit & (found == -side))):
                row, column = both[0]
                within = f", {column_name(flag.screen.names, column)}" if self.subject == "x" else ""
                cell = Cell((" in row ", f"{within} (counting from 0)"), int(index[row]), int(column))
                raise BadValue("a value is both an upper and a lower limit", "; mark it as one of them", cell)
            found = np.where(is_limit, side, 0.0 if found is None else found)
        return found


@dataclass(frozen=True)
class StatedErrors:
    """One `measured` statement, bound to rows."""

    variance: RowTerm
    limits: StatedLimits

    @classmethod
    def bind(cls, spec: CheckedSpec, subject: str, X: Any, given: Given, dataset: Dataset) -> StatedErrors:
        """X holds the dataset's rows; it is None if they are in chunks."""
        limits = StatedLimits.bind(spec, subject, X, given)
        sides = None if X is None else limits.of(X, dataset.of_measurement, np.arange(len(dataset)))
        return cls(RowTerm.bind(spec, spec.measured[subject], subject, X, given, sides), limits)

    @property
    def from_rows(self) -> list[str]:
        """The parameters that came with the rows, and so must come with new ones."""
        terms = self.variance, *self.limits.flags.values()
        return sorted({name for term in terms for name in term.from_rows})

    def of(self, X: Any, values: Mapping[str, Array], index: Array) -> tuple[Array, Array | None]:
        """These rows' variances and limits, as `Readings` holds them."""
        limits = self.limits.of(X, values, index)
        return self.variance.variances(X, values, index, limits), limits


@dataclass(frozen=True)
class Pooling:
    """Each column's mean variance, or 0 if it keeps its own bars.

    A bar of 0 marks an exact value, except on a reading of 0 in a column `with_zeros`, as in counts.
    """

    variances: Array
    with_zeros: Array

    @staticmethod
    def sums(readings: Readings, weights: Array) -> tuple[Array, Array, Array]:
        """What `of` needs of some rows. It adds up over blocks."""
        zeros = (readings.variances == 0) & (readings.X == 0)
        counted = ~readings.missing & ((readings.variances > 0) | zeros)
        return weights @ (counted * readings.variances), weights @ counted, weights @ zeros

    @classmethod
    def of(cls, columns: Array, total: Array, weight: Array, zeros: Array) -> Pooling:
        return cls(columns * total / np.where(weight > 0, weight, 1), columns * (zeros > 0).astype(float))

    def applied(self, readings: Readings) -> Readings:
        own = readings.variances
        is_pooled = (self.variances > 0) & ((own > 0) | ((readings.X == 0) & (self.with_zeros > 0)))
        V = variances = np.where(is_pooled, self.variances, own)
        if readings.V.ndim == 3:  # the errors' correlations stay
            factors = np.sqrt(variances / np.where(own > 0, own, 1))
            V = readings.V * factors[:, :, None] * factors[:, None, :]
            np.einsum("rii->ri", V)[:] = variances
        return Readings(readings.X, V, readings.limits)


def following_columns(readings: Readings, weights: Array) -> Array:
    """Whether each column's bars go with its values, or with their distance from the centre."""
    if len(readings.V) == 1:
        return np.zeros(readings.X.shape[1], dtype=bool)
    absent = readings.measured.missing
    weights = weights[:, None] * ~absent

    def centred(values: Array) -> Array:
        values = np.where(absent, 0, values)
        return values - (weights * values).sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-300)

    def ranked(values: Array) -> Array:
        return centred(stats.rankdata(np.where(absent, np.inf, values), axis=0))

    ranks, offsets = ranked(readings.variances), centred(readings.X)
    excess = centred(offsets**2 - readings.variances)  # of the same mean for any honest bar
    found = is_significant(weights * ranks * offsets) | is_significant(weights * ranks * excess)
    # A few large values hide that on a small table. Ranks do not, but honest bars move them a little too.
    others = ranked(readings.X)
    sizes = np.sqrt((weights * ranks**2).sum(axis=0) * (weights * others**2).sum(axis=0))
    products = weights * ranks * others
    found |= is_significant(products) & (np.abs(products.sum(axis=0)) > _STRONG * sizes)
    variances = np.ma.masked_where(absent, readings.variances)
    return found & np.ma.filled(variances.max(axis=0) > (1 + 1e-6) * variances.min(axis=0), False)


def as_estimated(readings: Readings, pooling: Pooling | None, correlations: Array | None) -> Readings:
    """With pooled bars, and with these correlations among errors that were stated as independent."""
    readings = pooling.applied(readings) if pooling else readings
    if correlations is None or readings.V.ndim == 3:
        return readings
    bars, width = np.sqrt(readings.V), readings.X.shape[1]
    return Readings(
        readings.X, bars[:, :, None] * correlations[:width, :width] * bars[:, None], readings.limits
    )


def joined(features: Readings, outcome: Readings, correlations: Array | None) -> Readings:
    """Side by side. `correlations` are those of the features' errors with a target's, for each row."""
    X, width = np.hstack([features.X, outcome.X]), features.X.shape[1]
    parts = features, outcome
    limits = None
    if any(part.limits is not None for part in parts):
        limits = np.hstack([np.zeros(p.X.shape) if p.limits is None else p.limits for p in parts])
    rows = max(len(features.V), len(outcome.V), 1 if correlations is None else len(correlations))
    V = variances = np.hstack([part.variances[:rows] for part in parts])
    if features.V.ndim == 3 or correlations is not None:
        V = variances[:, :, None] * np.eye(X.shape[1])
        if features.V.ndim == 3:
            V[:, :width, :width] = features.V
        if correlations is not None:
            V[:, width, :width] = V[:, :width, width] = covariances_with_target(
                features, outcome, correlations
            )
    return Readings(X, V, limits)


def covariances_with_target(features: Readings, target: Readings, correlations: Array) -> Array:
    """Of each feature's error. That of a missing value or a limit was not observed, and counts as 0."""
    return correlations * np.sqrt(features.variances * target.variances) * ~features.measured.missing
