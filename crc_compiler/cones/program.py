"""A cone program in numbers, built from cone forms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from crc_compiler import atoms
from crc_compiler.atoms.symbols import Term, Var, shape, split_factor, variables
from crc_compiler.cones.affine import Affine, side_by_side
from crc_compiler.cones.cuts import Tangents
from crc_compiler.cones.form import ConeForm, Kind
from crc_compiler.errors import DataError
from crc_compiler.terms.evaluate import Evaluator


@dataclass(frozen=True)
class Block:
    """Each row of `entries` lies in one cone."""

    kind: Kind
    entries: Affine
    alpha: np.ndarray | None = None


@dataclass
class Program:
    """Minimise Σ `linear` + Σ `squares`² + ½ xᵀ`hessian`x over the leading unknowns, under `blocks`."""

    unknowns: int = 0
    blocks: list[Block] = field(default_factory=list)
    linear: list[Affine] = field(default_factory=list)
    squares: list[Affine] = field(default_factory=list)
    hessian: np.ndarray | None = None
    curves: list[tuple[Tangents, Affine, Affine]] = field(default_factory=list)

    def copy(self) -> Program:
        lists = (list(self.blocks), list(self.linear), list(self.squares))
        return Program(self.unknowns, *lists, self.hessian, list(self.curves))

    def variable(self, rows: int = 1, width: int = 1) -> Affine:
        cells = np.arange(rows * width)
        self.unknowns += cells.size
        return Affine(cells, cells + self.unknowns - cells.size, np.ones(cells.size), np.zeros((rows, width)))

    def require(self, kind: Kind, *parts: Affine, alpha: np.ndarray | None = None) -> None:
        if alpha is not None and (alpha == 0.5).all():
            kind, parts, alpha = Kind.HYPOT, (parts[0] + parts[1], parts[0] - parts[1], parts[2] * 2.0), None
        if kind is Kind.NORM:
            entries = side_by_side(list(parts))
        else:
            size = np.broadcast_shapes(*(part.shape for part in parts), () if alpha is None else alpha.shape)
            entries = side_by_side([part.broadcast(size).reshape(-1, 1) for part in parts])
            alpha = None if alpha is None else np.broadcast_to(alpha, size).ravel()
        if kind is Kind.NONNEGATIVE and (loose := entries.constant[:, 0] == np.inf).any():
            entries = entries[~loose]
        if kind is Kind.EXPONENTIAL and (vanished := entries.constant[:, 0] == -np.inf).any():
            self.require(Kind.NONNEGATIVE, entries[vanished, 2:])  # an outcome of probability 0
            entries = entries[~vanished]
        if not (np.isfinite(entries.constant).all() and np.isfinite(entries.weights).all()):
            raise DataError("a formula is infinite or undefined at these parameter values; give finite ones")
        if entries.constant.size:
            entries = entries * (1 / entries.row_sizes())  # a cone is the same at any scale; a solver is not
            self.blocks.append(Block(Kind.NORM if kind is Kind.HYPOT else kind, entries, alpha))

    def add(
        self,
        form: ConeForm,
        point: Mapping[Var, Affine],
        evaluator: Evaluator,
        cuts: Any = None,
        size: float = 1.0,
    ) -> Affine:
        """Add a form's cones at this point, once for each row, and return its value.

        `cuts` is a mapping that keeps each curve's tangents from one program to the next, and `size` the
        expected size of the form's own unknowns.
        """
        arrays = (*(a.constant for a in point.values()), *evaluator.parameters.values())
        rows = max(map(len, arrays))
        point = dict(point)
        for z in form.variables:
            point[z] = self.variable(rows, evaluator.length(z.dims[0]) if z.dims else 1) * size
        build = _Assembly(self, point, evaluator)
        for cone in form.cones:
            parts = [build.affine(part, cone.kind is Kind.ZERO) for part in cone.parts]
            self.require(cone.kind, *parts, alpha=None if cone.alpha is None else evaluator.value(cone.alpha))
        for curve in form.curves:
            argument = build.affine(curve.argument).broadcast((*point[curve.above].shape[:1], 1))
            tangents = ({} if cuts is None else cuts).setdefault(curve, Tangents(curve, evaluator))
            self.curves.append((tangents, point[curve.above], argument))
        self.squares += map(build.affine, form.squares)
        return build.affine(form.value).broadcast((rows, 1))

    def with_tangents(self) -> Program:
        """The relaxation in which the tangents found so far stand for the curves."""
        relaxed = self.copy()
        for tangents, above, argument in self.curves:
            for slack in tangents.slacks(above, argument):
                relaxed.require(Kind.NONNEGATIVE, slack)
        return relaxed


@dataclass
class _Assembly:
    program: Program
    point: Mapping[Var, Affine]
    evaluator: Evaluator

    def affine(self, term: Term, equation: bool = False) -> Affine:
        if not variables(term):
            return Affine.of(self.evaluator.value(term))
        if isinstance(term, Var):
            return self.point[term]
        if term.is_Mul:
            factor, rest = split_factor(term, variables(term))
            return self._scale(self.affine(rest, equation), self.evaluator.value(factor), equation)
        if term.is_Add or isinstance(term, atoms.Stack):
            parts = [self.affine(part, equation) for part in term.args]
            return reduce(Affine.__add__, parts) if term.is_Add else side_by_side(parts)
        if isinstance(term, atoms.Product):
            matrix, x = self.evaluator.matrix(term.args[0]), self.affine(term.args[1], equation)
            return self._scale(x, matrix, equation) if matrix.ndim == 2 else x.transform(matrix)
        x = self.affine(term.args[0], equation)
        if isinstance(term, atoms.Sum):
            return x.sum()
        start, *rest = map(self.evaluator.length, term.args[1:])
        if isinstance(term, atoms.Embed):
            before, after = (Affine.of(np.zeros((1, k))) for k in (start, max(rest[1] - rest[0], 0)))
            return side_by_side([before, x.broadcast((1, max(rest[0] - start, 0))), after])
        return x[:, start : rest[0] if shape(term) else start + 1]

    def _scale(self, x: Affine, factor: np.ndarray, equation: bool) -> Affine:
        """In the limit of an infinite factor x is 0, and in an equation the product is then free."""
        if not (infinite := np.isinf(factor)).any():
            return x * factor
        product = x * np.where(infinite, 0, factor)
        forced = np.broadcast_to(infinite, product.shape)
        self.program.require(Kind.ZERO, x.broadcast(product.shape).take(np.flatnonzero(forced)[:, None]))
        return product + self.program.variable(*product.shape) * forced if equation else product
