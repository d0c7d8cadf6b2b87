"""A joint problem as a cone program, and the dual point that its multipliers propose (see `cone_program`)."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.conic.affine import Affine, side_by_side
from crc_compiler.conic.cone_solver import Solution
from crc_compiler.conic.program import ConeProgram, Constraint, Kind
from crc_compiler.data.rows import Block
from crc_compiler.solvers.certificate.joint_dual import JointDual, JointRowDual
from crc_compiler.solvers.direct.cone_program import Placed, minorant_of, tie_to
from crc_compiler.solvers.functions.stacks import Minorants
from crc_compiler.solvers.objective.joint import JointProblem, JointRows, PairTerm


class JointConeModel:
    """Its first unknowns are the step from `origin`, in typical sizes. Only a `tied` one has a dual point."""

    def __init__(self, problem: JointProblem, origin: Array, tied: bool = False):
        self.objective, self.origin, self.tied = problem.objective, origin, tied
        basis, self.program = problem.objective.basis, ConeProgram()
        scaled = self.program.variable(*origin.shape)
        self.program.require(Kind.ZERO, scaled[:, basis.fixed])
        if basis.has_intercept and basis.origin is None:  # only the intercepts' differences matter
            self.program.require(Kind.ZERO, scaled[:1, -1:])
        self.x = [(scaled * basis.sizes + origin)[k : k + 1] for k in range(len(origin))]
        self.model = [x.transform(basis.matrix()) for x in self.x]
        self.penalties = [
            [Placed.of(self.program, r, model[:, r.columns], tied) for model in self.model]
            for r in problem.objective.penalties
        ]
        self.program.linear += [placed.value for each in self.penalties for placed in each]
        rows = problem.rows  # a sample of those on Dask serves to find a point inside the shared domains
        self.rows = JointRows(problem.objective, rows.sample(rows.enough) if rows.distributed else rows.whole)
        self.terms = [self._place(term) for term in self.rows.terms]

    def _place(self, term: PairTerm) -> list[Placed]:
        own, columns = self.model[term.pair.label], term.function.columns
        differences = ((own - self.model[rival])[:, columns] for rival in term.pair.rivals)
        return [Placed.of(self.program, term.function, w, self.tied) for w in differences]

    def add_rows(self, block: Block) -> None:
        """Add the losses of the problem's own rows."""
        program, rows = self.program, self.rows
        matrix = sparse.hstack([sparse.csr_array(block.X), np.ones((len(block), 1))], format="csr")
        scores = side_by_side([x.transform(matrix).reshape(-1, 1) for x in self.x])
        scores = tie_to(program, scores, self.objective.unit)[0]  # so that a dense row appears once a class
        self.covers: list[Constraint] = []
        losses = []
        for pair in rows.pairs:
            own = scores[pair.rows]
            leads = own[:, pair.rivals] - own[:, [pair.label]]
            for term, each in zip(rows.terms, self.terms, strict=True):
                if term.pair is pair:
                    leads = leads + side_by_side([term.mix.affine(self._above(placed)) for placed in each])
            loss, covered = self.objective.loss.epigraph(program, *leads.shape)
            self.covers.append(program.constrain(Kind.NONNEGATIVE, covered - leads))
            losses.append(loss.reshape(1, -1))
        order = np.argsort(np.concatenate([pair.rows for pair in rows.pairs]))
        in_order = side_by_side(losses)[:, order].reshape(-1, 1)
        self.reweighting = self.objective.aggregator.epigraph(program, block, in_order)

    def _above(self, placed: Placed) -> Affine:
        values = placed.value.reshape(1, -1)
        above = self.program.variable(*values.shape) * self.objective.unit
        self.program.require(Kind.NONNEGATIVE, above - values)
        return above

    def unknowns_at(self, solution: Array) -> tuple[Array, list[Array]]:
        steps = solution[: self.origin.size].reshape(self.origin.shape)
        return self.origin + self.objective.basis.sizes * steps, []

    def dual(self, solution: Solution) -> JointDual:
        """The dual point that a solution's multipliers propose."""
        assert solution.multipliers is not None
        rows, (weights, cost) = self.rows, self.reweighting(solution)
        slopes = np.zeros((len(self.x), len(weights)))
        for pair, cover in zip(rows.pairs, self.covers, strict=True):
            slopes[np.ix_(pair.rivals, pair.rows)] = np.maximum(cover.multipliers(solution.multipliers), 0).T
        shares = slopes / np.maximum(np.maximum(weights, slopes.sum(axis=0)), 1e-300)
        by_form: list[bool] = []

        def minorants_of(each: list[Placed], own: Array) -> Minorants:
            found = [minorant_of(*pair, solution) for pair in zip(each, own, strict=True)]
            by_form.extend(flag for _, flag in found)
            return Minorants.of([minorant for minorant, _ in found])

        terms = list(map(minorants_of, self.terms, rows.adjoint(weights * shares)[1]))
        penalties = [
            (each[0].function, minorants_of(each, np.ones((len(each), 1)))) for each in self.penalties
        ]
        own = JointRowDual(rows, weights, shares, terms)
        return JointDual.of(
            self.unknowns_at(solution.x)[0],
            lambda work: work(own),
            penalties,
            allowance=cost + (abs(solution.value - solution.bound) if any(by_form) else 0.0),
            row_weights=weights,
        )
