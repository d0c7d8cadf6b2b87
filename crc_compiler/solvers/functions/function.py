"""What a solver may ask of a regularizer or a penalty.

A `Function` maps the weights to k convex values: one for a penalty or a shared regularizer, and otherwise
one for each group, row or entry.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from crc_compiler.arrays import Array, filled
from crc_compiler.conic.affine import Affine
from crc_compiler.conic.program import ConeProgram

INSIDE = 1 - 8e-16  # a factor that takes a point from a domain boundary to just inside it


class Formula(Protocol):
    """The compiler's side of a convex function. Arguments and values have a leading axis of rows."""

    @property
    def needs_cuts(self) -> bool:
        """Whether its epigraph is known only by tangents."""

    @property
    def cells(self) -> int:
        """About how many coefficients its cones take for each row."""

    def value(self, x: Array) -> Array:
        """∞ where it is undefined, or cannot be bracketed."""

    def gradient(self, x: Array) -> tuple[Array, Array]:
        """The value and a subgradient."""

    def conjugate_value(self, y: Array) -> Array | None:
        """None if the conjugate would take a solver."""

    def epigraph(self, program: ConeProgram, x: Affine) -> Affine:
        """Add its cones to a program, and return what bounds its value from above."""

    def rows(self, picks: Array) -> Formula:
        """The formula with the parameters of these rows."""


@dataclass(frozen=True)
class Jacobian:
    """diag(left)·matrix·diag(right), of shape (k, n). One row of `matrix` may serve all; None is I."""

    left: Array
    matrix: Any = None
    right: Any = 1.0

    @classmethod
    def of(cls, slopes: Array, by_entry: bool) -> Jacobian:
        """From the subgradients of one value a row, or of one value an entry."""
        return cls(slopes[0]) if by_entry else cls(np.ones(len(slopes)), slopes)

    def apply(self, step: Array) -> Array:
        """J·step."""
        return self.left * (step if self.matrix is None else self.matrix @ (self.right * step))

    def adjoint(self, weights: Array) -> Array:
        """Jᵀ·weights."""
        scaled = weights * self.left
        if self.matrix is None:
            return scaled
        shared = len(scaled) > 1 and self._shared
        return self.right * ((scaled.sum(keepdims=True) if shared else scaled) @ self.matrix)

    def rows(self, picks: Any) -> Array:
        """Some rows of J, as an array."""
        if self.matrix is None:
            return np.diag(self.left)[picks]
        return (
            self.left[picks, None] * filled(self.matrix if self._shared else self.matrix[picks]) * self.right
        )

    def merged(self, picks: Array) -> Array:
        """Rows with the same AᵀA as those picked: a single one, if all are parallel."""
        if self.matrix is None or not self._shared:
            return self.rows(picks)
        return np.linalg.norm(self.left[picks]) * filled(self.matrix) * self.right

    @property
    def _shared(self) -> bool:
        return self.matrix.shape[0] == 1


@dataclass(frozen=True)
class Minorant:
    """intercept + J·w, which lies under each of a function's values at every w."""

    intercept: Array
    jacobian: Jacobian


@dataclass
class Curvature:
    """diag(diagonal) + Σ Jᵀ·diag(h)·J over `outer`, + `dense`."""

    diagonal: Any = 0.0
    outer: list[tuple[Jacobian, Array]] = field(default_factory=list)
    dense: Array | None = None

    def times(self, step: Array) -> Array:
        product = self.diagonal * step
        for jacobian, heights in self.outer:
            product = product + jacobian.adjoint(heights * jacobian.apply(step))
        return product if self.dense is None else product + self.dense @ step

    def matrix(self, size: int) -> Array:
        found = np.diag(self.diagonal + np.zeros(size)) + (0.0 if self.dense is None else self.dense)
        for jacobian, heights in self.outer:
            rows = jacobian.rows(curved := np.flatnonzero(heights))
            found += rows.T @ (heights[curved, None] * rows)
        return found


@dataclass(frozen=True)
class Curvatures:
    """A Hessian for each of P arguments: diag(entries) + across·`dense` + along·normal·normalᵀ."""

    entries: Array
    dense: Array | None = None
    across: Any = 0.0
    normals: Array | None = None
    along: Any = 0.0

    @property
    def diagonal(self) -> Array:
        """Less the terms of rank 1."""
        return self.entries if self.dense is None else self.entries + self.across * self.dense.diagonal()

    def times(self, steps: Array) -> Array:
        product = self.entries * steps
        if self.dense is not None:
            product += self.across * (steps @ self.dense)
        if self.normals is not None:
            product += self.along * (self.normals * steps).sum(axis=1, keepdims=True) * self.normals
        return product

    def matrices(self) -> Array:
        found = self.entries[:, :, None] * np.eye(self.entries.shape[1])
        if self.dense is not None:
            found += self.across[:, :, None] * self.dense
        if self.normals is not None:
            found += (self.along * self.normals)[:, :, None] * self.normals[:, None]
        return found


class Expansion(ABC):
    """A function's k smoothed values near one point, with their derivatives."""

    value: Array
    jacobian: Jacobian

    @property
    @abstractmethod
    def minorant(self) -> Minorant:
        """What a certificate may use: it lies under the exact function."""

    @property
    @abstractmethod
    def slack(self) -> Array:
        """How far the minorant falls short here."""

    @property
    @abstractmethod
    def multipliers(self) -> Any:
        """Those of the next round."""

    @abstractmethod
    def curvature(self, weights: Array) -> Curvature:
        """The Hessian of the weighted sum of the values."""

    def curvatures(self, weights: Array) -> Curvatures:
        """Of a function that `batches`: each argument's own Hessian, times its weight."""
        raise NotImplementedError

    @property
    def margin(self) -> Array:
        """Each value's distance from a kink or the domain boundary, in units of μ."""
        return np.full(len(self.value), np.inf)

    def stopped(self, step: Array) -> Array:
        """The step, cut short in each entry where it would cross a kink of that entry alone."""
        return step

    def snap(self, w: Array) -> Array:
        """w, moved onto the kinks and inside the boundaries that hold it: the prox."""
        return w


@dataclass(frozen=True, kw_only=True)
class Function(ABC):
    """formula(factor·w), where w is `columns` of (weights, intercept).

    `sizes` are those of typical entries of w, and `height` that of a value; they set the smoothing.
    """

    formula: Formula
    factor: Array  # units by entry, or a direction ±1 by row
    columns: slice
    sizes: Array
    height: Any
    rows: int = 1  # of its argument and its parameters
    floor: float = 0.0  # no value is below it
    by_entry: bool = False  # whether it has a value for each entry
    has_prox = False  # whether `expand` handles its kinks exactly
    expands = True  # whether `expand` applies at all

    def value(self, w: Array) -> Array:
        """The k exact values."""
        return self.formula.value(self.factor * w).ravel()

    def epigraph(self, program: ConeProgram, w: Affine) -> Affine:
        """Add its cones at w, which has one row or one for each value."""
        return self.formula.epigraph(program, w * self.factor)

    def conjugate_value(self, y: Array) -> Array | None:
        """sup y·w − value for each of the k values, or more; None if that would take a solver."""
        found = self.formula.conjugate_value(y / self.factor)
        return None if found is None else found.ravel()

    def tilted_minorant(
        self, own: Array, wanted: Array, w: Array, price: float
    ) -> tuple[float, Array] | None:
        """The intercept and slope of a minorant of a single value, if its entries can be tilted one by one.

        Each takes the `wanted` slope in place of its `own`, if all together lose no more than `price` at w.
        """
        return None

    def admitted(self, y: Array) -> Array:
        """Slopes without what rounding error has left in entries that the function ignores."""
        return y

    def admissible_share(self, y: Array) -> float:
        """The largest t ≤ 1 for which the conjugate of a single value is known to be finite at t·y."""
        return 1.0

    @property
    def batches(self) -> bool:
        """Whether it has one value, and `value` and `expand` also take a row for each of many arguments."""
        return False

    @property
    def modulus(self) -> Any:
        """Of strong convexity, for each entry."""
        return 0.0

    @property
    def is_smooth(self) -> bool:
        """Whether it is known to have no kink and no boundary."""
        return False

    def smooths_well(self, by_row: bool) -> bool:
        """Whether Newton steps do better with it than cones, as a shared function or as one for each row."""
        return by_row or self.formula.needs_cuts

    @property
    def kinks_by_entry(self) -> bool:
        """Whether single entries have kinks or boundaries, at which a step can be `stopped`."""
        return False

    @property
    def dead_zone(self) -> tuple[Array, Array] | None:
        """For each entry, the subgradients at 0, if they hold it there whatever the other entries are."""
        return None

    def split(self) -> tuple[Function, Function | None]:
        """The function continued past its boundaries, and the indicator of its domain if it has any."""
        return self, None

    def first_multipliers(self, w: Array) -> Any:
        """Those of a first round that starts at w."""
        return None

    @abstractmethod
    def expand(self, w: Array, multipliers: Any, mu: float) -> Expansion:
        """The augmented Lagrangian near w. `mu` is the smoothing, in typical errors."""
