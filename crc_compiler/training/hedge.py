"""How the regularizer enters the rows.

Each end of a row's interval is moved by g(±w). Where few values of g serve all rows they are *hoisted*
into unknowns v, and rows are linear in (w, v). Otherwise each row has its own tangent, or its own cone.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy as sp

from crc_compiler import atoms
from crc_compiler.atoms.symbols import Term, Var, shape, split_factor, symbols, variables
from crc_compiler.cones.assembly import assemble
from crc_compiler.cones.form import ConeForm, Kind
from crc_compiler.convex.implicit import Solving
from crc_compiler.programs.affine import Affine, side_by_side
from crc_compiler.programs.program import Program
from crc_compiler.terms.algebra import summands
from crc_compiler.terms.evaluate import Array, Point, Unbracketed
from crc_compiler.training.rows import Block, distinct

MOST_GROUPS = 64
_CURVATURE_ROWS = 128


@dataclass
class Hedge:
    """No regularizer. `parameters` holds the shared values; a block brings those of its rows."""

    term: Term = sp.S.Zero
    s: Term = None
    parameters: Point = field(default_factory=dict)
    even: bool = True
    unit: float = 1.0  # of the score

    @property
    def active(self) -> bool:
        return self.term != 0

    def hoisted(self, w: Array) -> Array:
        """v at w."""
        return np.zeros(0)

    def bind(self, program: Program, w: Affine, v: Affine, cuts: dict[Any, Any]) -> None:
        """Constrain the hoisted unknowns."""

    def at(
        self, block: Block, side: int, w: Array, v: Array, slopes: bool = False
    ) -> tuple[Any, Array | None]:
        """Each row's g at this side, and its gradient in v (or in w, if nothing is hoisted)."""
        return 0.0, None

    def exactly(self, program: Program, block: Block, side: int, w: Affine, v: Affine) -> Affine:
        """Each row's g at this side, as part of a program."""
        return Affine.of(0.0)

    def direction(self, block: Block, side: int) -> Array:
        return np.ones(len(block)) if self.even else side * block.sign

    def evaluator(self, values: dict[str, Array]) -> Solving:
        return Solving(
            {symbol: values.get(symbol.name, shared) for symbol, shared in self.parameters.items()}
        )


@dataclass
class Grouped(Hedge):
    """One v for each kind of row and direction that occurs; g is never imposed at any other."""

    form: ConeForm | None = None
    slots: Array = field(default_factory=lambda: np.zeros((1, 2), dtype=np.intp))  # by kind and direction
    directions: Array = field(default_factory=lambda: np.ones((1, 1)))

    def __post_init__(self) -> None:
        self.groups = Solving(self.parameters)

    def hoisted(self, w: Array) -> Array:
        try:
            value = self.groups.value(self.term, {self.s: self.directions * w})[:, 0]
        except Unbracketed:  # ∞ is a true upper bound, and keeps this w from being offered as a model
            value = np.full(1, np.inf)
        return np.where(np.isnan(value), np.inf, np.broadcast_to(value, len(self.directions)))

    def bind(self, program: Program, w: Affine, v: Affine, cuts: dict[Any, Any]) -> None:
        assert self.form and self.s
        least = assemble(program, self.form, {self.s: w * self.directions}, self.groups, cuts, self.unit)
        program.require(Kind.NONNEGATIVE, v.reshape(-1, 1) - least)
        if self.form.curves:
            program.require(Kind.NONNEGATIVE, v)

    def slopes(self, points: Array) -> Array:
        """The gradient of each v at each of these w."""
        assert self.s
        stack = points[:, None, :] * self.directions
        shared = all(len(value) == 1 for value in self.parameters.values())
        parts = [stack.reshape(-1, points.shape[1])] if shared else stack
        found = [self.groups.gradient(self.term, {self.s: part}, self.s)[1] for part in parts]
        return np.reshape(found, stack.shape) * self.directions

    def _slot(self, block: Block, side: int) -> Array:
        return self.slots[
            block.kind if len(self.slots) > 1 else 0, (self.direction(block, side) < 0).astype(np.intp)
        ]

    def at(
        self, block: Block, side: int, w: Array, v: Array, slopes: bool = False
    ) -> tuple[Any, Array | None]:
        if len(v) == 1:
            return v[0], np.broadcast_to(1.0, (len(block), 1))
        slot = self._slot(block, side)
        return v[slot], np.eye(len(v))[slot] if slopes else None

    def exactly(self, program: Program, block: Block, side: int, w: Affine, v: Affine) -> Affine:
        return v.take(self._slot(block, side)[:, None])


@dataclass
class Factored(Hedge):
    """gᵢ(s) = Σ cᵢ·h(s) with each row's own c ≥ 0, as for a box of error bars: h(w) is hoisted."""

    factors: list[tuple[Term, Term, ConeForm]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.shared = Solving({symbol: value[:1] for symbol, value in self.parameters.items()})

    @property
    def _signs(self) -> tuple[int, ...]:
        return (1,) if self.even else (1, -1)

    def hoisted(self, w: Array) -> Array:
        return np.hstack(
            [
                self.shared.value(part, {self.s: sign * w[None]})
                for sign in self._signs
                for _, part, _ in self.factors
            ]
        )[0]

    def bind(self, program: Program, w: Affine, v: Affine, cuts: dict[Any, Any]) -> None:
        assert self.s
        parts = [
            assemble(program, form, {self.s: w * sign}, self.shared, size=self.unit)
            for sign in self._signs
            for _, _, form in self.factors
        ]
        program.require(Kind.NONNEGATIVE, v - side_by_side(parts))

    def _coefficients(self, block: Block, side: int) -> Array:
        own = self.evaluator(block.values)
        widths = [own.length(shape(part)[0]) if shape(part) else 1 for _, part, _ in self.factors]
        parts = [
            np.broadcast_to(own.value(c), (len(block), k))
            for (c, _, _), k in zip(self.factors, widths, strict=True)
        ]
        joined, direction = (
            parts[0] if len(parts) == 1 else np.hstack(parts),
            self.direction(block, side)[:, None],
        )
        return joined if self.even else np.hstack([joined * (direction == sign) for sign in self._signs])

    def at(
        self, block: Block, side: int, w: Array, v: Array, slopes: bool = False
    ) -> tuple[Any, Array | None]:
        coefficients = self._coefficients(block, side)
        return coefficients @ v, coefficients

    def exactly(self, program: Program, block: Block, side: int, w: Affine, v: Affine) -> Affine:
        return v.transform(self._coefficients(block, side)[:, None, :])


@dataclass
class ByRow(Hedge):
    form: ConeForm | None = None

    def at(
        self, block: Block, side: int, w: Array, v: Array, slopes: bool = False
    ) -> tuple[Any, Array | None]:
        assert self.s
        direction = np.ones((1, 1)) if self.even else self.direction(block, side)[:, None]
        own, point = self.evaluator(block.values), {self.s: direction * w}
        value, slope = (
            own.gradient(self.term, point, self.s) if slopes else (own.value(self.term, point), None)
        )
        return np.where(
            np.isnan(value[:, 0]), np.inf, value[:, 0]
        ), None if slope is None else direction * slope

    def blunted(self, block: Block, side: int, w: Array, tip: float) -> tuple[Array, Array, Array | float]:
        """Each row's tangent at w, as a value and a gradient, and the share to which it is scaled down.

        A norm has a kink at 0. Where g < `tip` its slope fades, as that of a parabola would.
        """
        g, tilt = self.at(block, side, w, np.zeros(0), slopes=True)
        assert tilt is not None
        if not tip:
            return g, tilt, 1.0
        share = np.minimum(g / tip, 1)
        return share * g, share[:, None] * tilt, share

    def curvature(self, block: Block, side: int, w: Array, pull: Array, steps: Array, tip: float) -> Array:
        """Σ pullᵢ·∇²gᵢ, estimated on a few rows by differences of the gradient over `steps`."""
        rows = np.flatnonzero(pull > 0)
        if not len(rows):
            return np.zeros((len(w), len(w)))
        few = rows[:: max(1, len(rows) // _CURVATURE_ROWS)]
        weights, some = pull[few] * pull.sum() / pull[few].sum(), block[few]
        base, *moved = (weights @ self.blunted(some, side, at, tip)[1] for at in (w, *(w + np.diag(steps))))
        return (moved - base) / np.where(steps > 0, steps, 1)[:, None]

    def exactly(self, program: Program, block: Block, side: int, w: Affine, v: Affine) -> Affine:
        assert self.form and self.s
        direction = self.direction(block, side)[:, None]
        first, group = distinct([direction, *block.values.values()])
        own = self.evaluator({name: value[first] for name, value in block.values.items()})
        least = assemble(program, self.form, {self.s: w * direction[first]}, own, size=self.unit)
        if self.form.curves:
            program.require(Kind.NONNEGATIVE, least)
        return least.take(group[:, None])


def factors(term: Term, s: Var, by_row: set[str]) -> list[tuple[Term, Term]] | None:
    """The term as Σ c·h(s), where only the non-negative c hold per-row values."""
    found = []
    for part in summands(term):
        outer, rest = split_factor(part, variables(part))
        base, power = rest.as_base_exp()
        inner = sp.S.One
        if any(symbol.name in by_row for symbol in symbols(rest)):
            if isinstance(base, atoms.Norm) and base.args[1] == power:
                inner, entry = split_factor(base.args[0], frozenset([s]))
                inner, rest = atoms.Abs(inner) ** power, atoms.Abs(entry) ** power
            elif isinstance(rest, atoms.Sum):
                inner, rest = split_factor(rest.args[0], frozenset([s]))
        if (
            any(symbol.name in by_row for symbol in symbols(rest))
            or not (outer * inner).is_extended_nonnegative
        ):
            return None
        found.append((outer * inner, rest))
    return None if term.has(atoms.Indicator) else found
