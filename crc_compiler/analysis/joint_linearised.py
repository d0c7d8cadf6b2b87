"""A joint problem near its optimum.

Once the multipliers have converged, the augmented Lagrangian has the optimum's active set at any smoothing μ,
and holds it with a stiffness of 1/μ. So the response −H⁻¹·∇ of the unknowns is right to first order in μ.
Two smoothings extrapolate to μ = 0, and a third gives the error of that.
"""

from __future__ import annotations

from functools import cached_property
from itertools import pairwise

import numpy as np

from crc_compiler.analysis.linearised import not_unique, unsettled
from crc_compiler.arrays import Array
from crc_compiler.errors import CRCError
from crc_compiler.solvers.newton.joint import JointSpace, JointState
from crc_compiler.solvers.newton.multipliers import method_of_multipliers
from crc_compiler.solvers.objective.joint import JointProblem
from crc_compiler.solvers.objective.problem import Point
from crc_compiler.solvers.objective.unknowns import design
from crc_compiler.solvers.solver import Iterate

_START, _RATIO = 0.02, 10
_SMOOTHINGS = [1e-4 / _RATIO**k for k in range(3)]
_ACCURACY = 1e-11
_SINGULAR = 1e-13  # of the largest eigenvalue
_AGREEMENT = 0.02  # between the two extrapolations
_SMALL, _ROUNDING = 1e-2, 1e-7  # typical sizes


class _Recording(JointSpace):
    last: JointState

    def iterate(self, state: JointState, error: float) -> Iterate:
        self.last = state
        return super().iterate(state, error)


class JointLinearised:
    """Changes are in the unknowns, with a row for each class. They keep the classes' sum if it is free."""

    def __init__(self, problem: JointProblem, start: Point):
        self.objective = problem.objective
        if not all(function.has_prox for function in (*problem.shared_functions, *problem.own_functions)):
            raise CRCError(
                "the influence of a joint loss needs a regularizer and a penalty that go by entry or are "
                "functions of a 2-norm; add 'per class' to the classify statement"
            )
        space = _Recording(problem)
        iterates = method_of_multipliers(space, start.x, {}, _START, _ACCURACY)
        if not any(iterate.error <= _ACCURACY for iterate in iterates):
            raise unsettled()
        self.sizes, self.optimum = space.sizes.ravel(), space.last
        with np.errstate(all="ignore"):
            self.inverses = [self._inverse(space.advance(self.optimum, mu).matrix()) for mu in _SMOOTHINGS]

    def _inverse(self, hessian: Array) -> Array:
        """It may be singular only where all classes move alike."""
        free = np.flatnonzero(self.sizes)
        values, vectors = np.linalg.eigh((hessian * np.outer(self.sizes, self.sizes))[np.ix_(free, free)])
        is_null = values <= _SINGULAR * values[-1]
        null = vectors[:, is_null].reshape(self.objective.scores, len(free) // self.objective.scores, -1)
        if np.linalg.norm(null - null.mean(axis=0)) > _AGREEMENT:
            raise not_unique()
        root = np.zeros((len(self.sizes), np.count_nonzero(~is_null)))
        root[free] = self.sizes[free, None] * vectors[:, ~is_null] / np.sqrt(values[~is_null])
        return root @ root.T

    def _responses(self, gradients: Array) -> Array:
        responses = [-gradients @ inverse for inverse in self.inverses]
        rough, found = (fine + (fine - coarse) / (_RATIO - 1) for coarse, fine in pairwise(responses))
        typical = np.where(self.sizes > 0, self.sizes, 1.0)
        sizes, errors = (np.abs(part / typical).max(axis=1) for part in (found, found - rough))
        if errors.max() > _AGREEMENT * max(sizes.max(), _SMALL):
            raise unsettled()
        found[sizes <= _RATIO * errors + _ROUNDING] = 0  # kinks hold the model
        return found.reshape(len(gradients), *self.objective.shape)

    @cached_property
    def _row_gradients(self) -> Array:
        state = self.optimum.rows
        assert state
        return state.weight[:, None] * state.row_gradients(np.arange(len(state.weight)))

    def design(self, features: Array) -> Array:
        """The rows whose product with a class's unknowns is its score."""
        return design(self.objective.basis.columns(features))

    def removals(self) -> Array:
        """For each row, the change per share of its weight that is taken away."""
        return self._responses(-self._row_gradients)

    def replacement(self, gradient: Array) -> Array:
        """The change per share of all weight that moves to other rows, which have this gradient."""
        return self._responses(gradient.reshape(1, -1) - self._row_gradients.sum(axis=0))[0]
