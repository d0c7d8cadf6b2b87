"""Losses of a row's leads u, one for each class. The lead of the row's own class is 0.

    hinge:  max over k of (uₖ + [k is a rival]),        logistic:  log Σₖ exp(uₖ).

Each is the maximum over θ in the simplex of θ·u + α(θ), where α is the rivals' share for the hinge, and the
entropy for the logistic loss. So any θ gives a minorant. Arrays have the shape (classes, rows).
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine
from crc_compiler.conic.program import ConeProgram, Kind
from crc_compiler.solvers.functions.maximum import project_on_simplex

Own = tuple[Array, Array]  # the index of each row's own class


@dataclass(frozen=True)
class SmoothedRows:
    """The rows' losses near their leads, where the Hessian is diag(h) − hhᵀ/Σh for h = `curvature()`."""

    value: Array
    shares: Array  # θ, which is the gradient
    exact: Array
    slack: Array  # how far θ's minorant lies under the exact loss
    curvature: Callable[[], Array]
    multipliers: Any = None


class JointLoss(ABC):
    @abstractmethod
    def value(self, leads: Array, own: Own) -> Array:
        """Each row's loss."""

    @abstractmethod
    def smooth(self, leads: Array, own: Own, multipliers: Any, mu: float) -> SmoothedRows:
        """The augmented Lagrangian."""

    @abstractmethod
    def subgradient(self, leads: Array, own: Own) -> Array:
        """A θ that attains the maximum."""

    @abstractmethod
    def intercept(self, shares: Array) -> Array:
        """α, from the rivals' shares; the own class's entry is 0."""

    @abstractmethod
    def epigraph(self, program: ConeProgram, rows: int, rivals: int) -> tuple[Affine, Affine]:
        """A column of losses, and for each row and rival the largest lead that the loss covers."""


class JointHinge(JointLoss):
    """Crammer and Singer's. Its maximum is smoothed as any other (see `maximum`)."""

    @staticmethod
    def _branches(leads: Array, own: Own) -> Array:
        branches = leads + 1
        branches[own] = 0
        return branches

    def value(self, leads: Array, own: Own) -> Array:
        return self._branches(leads, own).max(axis=0)

    def smooth(self, leads: Array, own: Own, multipliers: Any, mu: float) -> SmoothedRows:
        branches = self._branches(leads, own)
        if (before := multipliers) is None:  # as for a row with no loss, which most have
            before = np.zeros(leads.shape)
            before[own] = 1
        shares = project_on_simplex(before + branches / mu)
        moved, mixed = shares - before, np.einsum("kr,kr->r", shares, branches)
        exact = branches.max(axis=0)

        def curvature() -> Array:
            active = shares > 0
            return (active & (active.sum(axis=0) > 1)) / mu

        value = mixed - mu / 2 * np.einsum("kr,kr->r", moved, moved)
        return SmoothedRows(value, shares, exact, np.maximum(exact - mixed, 0), curvature, shares)

    def subgradient(self, leads: Array, own: Own) -> Array:
        return np.eye(len(leads))[:, self._branches(leads, own).argmax(axis=0)]

    def intercept(self, shares: Array) -> Array:
        return shares.sum(axis=0)

    def epigraph(self, program: ConeProgram, rows: int, rivals: int) -> tuple[Affine, Affine]:
        losses = program.variable(rows)
        program.require(Kind.NONNEGATIVE, losses)
        return losses, (losses - 1).broadcast((rows, rivals))


class Softmax(JointLoss):
    """The multinomial logistic loss."""

    def value(self, leads: Array, own: Own) -> Array:
        return self.smooth(leads, own, None, 1.0).value

    def smooth(self, leads: Array, own: Own, multipliers: Any, mu: float) -> SmoothedRows:
        top = leads.max(axis=0)
        shares = np.exp(leads - top)
        of_own, shares[own] = shares[own], 0
        excess = shares.sum(axis=0) + (of_own - 1)  # so that a tiny loss keeps its digits
        shares[own] = of_own
        shares /= 1 + excess
        value = top + np.log1p(excess)
        return SmoothedRows(value, shares, value, np.zeros(len(value)), lambda: shares)

    def subgradient(self, leads: Array, own: Own) -> Array:
        return self.smooth(leads, own, None, 1.0).shares

    def intercept(self, shares: Array) -> Array:
        lost = np.minimum(shares.sum(axis=0), 1)
        return special.entr(shares).sum(axis=0) - special.xlog1py(1 - lost, -lost)

    def epigraph(self, program: ConeProgram, rows: int, rivals: int) -> tuple[Affine, Affine]:
        losses, leads = program.variable(rows), program.variable(rows, rivals)
        of_own, of_rivals, one = program.variable(rows), program.variable(rows, rivals), Affine.of(1.0)
        program.require(Kind.EXPONENTIAL, losses * -1.0, one, of_own)
        program.require(Kind.EXPONENTIAL, leads - losses, one, of_rivals)
        program.require(Kind.NONNEGATIVE, one - of_own - of_rivals.sum())
        return losses, leads


JOINT_LOSSES: dict[str, JointLoss] = {"hinge": JointHinge(), "logistic": Softmax()}
