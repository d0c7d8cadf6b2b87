"""A risk over the rows as the aggregator: C·W·ρ(X), where W is the total weight.

The outcomes of X are the rows' losses, or the groups' mean losses, and their probabilities are their shares
of W. For any density Q, ρ(X) ≥ E[Q·X] − α(Q). So the weighted sum with the weights Q·weight, less C·W·α(Q),
is a minorant.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import linalg, sparse

from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine
from crc_compiler.conic.cone_solver import Solution
from crc_compiler.conic.program import ConeProgram, Kind
from crc_compiler.data.rows import Block, Rows
from crc_compiler.solvers.functions.function import Formula
from crc_compiler.solvers.objective.aggregator import Aggregate, Aggregator, Coupling, Reweighting
from crc_compiler.solvers.objective.certainty_equivalent import CertaintyEquivalent, Tilt


@dataclass(frozen=True)
class Outcomes:
    """How some rows, all of positive weight, make up a random variable."""

    weights: Array
    groups: Array | None  # each row's, counted from 0 without a gap; None if each row is an outcome

    @classmethod
    def of(cls, weights: Array, groups: Array | None) -> Outcomes:
        return cls(weights, None if groups is None else np.unique(groups, return_inverse=True)[1].ravel())

    @cached_property
    def chances(self) -> Array:
        totals = self.weights if self.groups is None else np.bincount(self.groups, self.weights)
        return totals / totals.sum()

    @cached_property
    def means(self) -> Any:
        """The sparse matrix that takes the rows' losses to the outcomes."""
        rows = np.arange(len(self.weights))
        groups = rows if self.groups is None else self.groups
        return sparse.csr_array((self.weights / np.bincount(groups, self.weights)[groups], (groups, rows)))

    def of_losses(self, losses: Array) -> Array:
        return losses if self.groups is None else self.means @ losses

    def in_rows(self, slopes: Array) -> Array:
        """From slopes in the outcomes."""
        return slopes if self.groups is None else slopes @ self.means


@dataclass(frozen=True)
class RiskOverRows(Aggregator):
    """For the rows that gave its `outcomes`. `formula` makes ρ as a function of those."""

    C: float
    outcomes: Outcomes
    formula: Callable[[], Formula]
    equivalent: CertaintyEquivalent | None
    height: float  # a typical loss

    @cached_property
    def mass(self) -> float:
        return self.C * float(self.outcomes.weights.sum())

    @property
    def expands(self) -> bool:
        return self.equivalent is not None

    def value(self, rows: Rows, losses: Callable[[Block], Array]) -> float:
        return self.mass * self.risk(np.concatenate(rows.map(losses)))

    def risk(self, losses: Array) -> float:
        """ρ."""
        if not np.isfinite(outcomes := self.outcomes.of_losses(losses)).all():
            return np.inf
        if self.equivalent:
            return self.equivalent.value(outcomes, self.outcomes.chances)
        return float(self.formula().value(outcomes[None]).item())

    def expand(self, block: Block, losses: Array, multipliers: Any, mu: float) -> Aggregate:
        assert self.equivalent
        if not np.isfinite(outcomes := self.outcomes.of_losses(losses)).all():
            return Aggregate(np.inf, Reweighting(self.C * self.outcomes.weights))
        tilt = self.equivalent.tilted(outcomes, self.outcomes.chances, multipliers, mu)
        slopes = self.outcomes.in_rows(self.mass * tilt.chances * tilt.density)
        smoothed = tilt.smoothed
        unused = max(tilt.mean(smoothed.intercept), 0.0) * self.equivalent.is_ball  # of the ball's radius
        return Aggregate(
            value=self.mass * tilt.value,
            minorant=Reweighting(slopes, self.mass * self.equivalent.divergence(tilt)),
            slack=self.mass * tilt.scale * (tilt.mean(smoothed.slack) + unused),
            multipliers=smoothed.multipliers,
            coupling=partial(self._coupling, tilt),
        )

    def _coupling(self, tilt: Tilt) -> Coupling | None:
        """The Hessian is D − DB(BᵀDB)⁻¹BᵀD, where D holds the curvatures and B what t and λ absorb."""
        if not len(curved := np.flatnonzero(tilt.curvatures > 0)):
            return None
        roots = np.sqrt(self.mass * tilt.curvatures[curved])
        absorbed = roots[:, None] * tilt.absorbed[curved]
        U = linalg.orth(absorbed / np.maximum(np.linalg.norm(absorbed, axis=0), 1e-300))
        if self.outcomes.groups is None:
            return Coupling(curved, roots, None, U)
        mixing = sparse.diags_array(roots) @ self.outcomes.means[curved]
        rows = np.unique(mixing.indices)
        scales = mixing.sum(axis=0)[rows]
        return Coupling(rows, scales, mixing[:, rows] @ sparse.diags_array(1 / scales), U)

    def epigraph(
        self, program: ConeProgram, block: Block, losses: Affine
    ) -> Callable[[Solution], Reweighting]:
        above = program.variable(1, len(self.outcomes.chances)) * self.height
        tie = program.constrain(
            Kind.NONNEGATIVE, above - losses.reshape(1, -1).transform(self.outcomes.means)
        )
        program.linear.append(value := self.formula().epigraph(program, above) * self.mass)

        def minorant(solution: Solution) -> Reweighting:
            """The multipliers are a subgradient, so Fenchel's equality gives α, to the program's residual."""
            assert solution.multipliers is not None
            slopes, outcomes = (
                np.maximum(tie.multipliers(solution.multipliers)[0], 0),
                above.at(solution.x)[0],
            )
            cost = slopes @ outcomes - value.at(solution.x).item() + abs(solution.value - solution.bound)
            return Reweighting(self.outcomes.in_rows(slopes), float(cost))

        return minorant
