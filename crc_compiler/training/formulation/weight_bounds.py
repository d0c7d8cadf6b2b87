"""Bounds on single weights that a regularizer sets in every row, such as |sdᵢⱼ·wⱼ| ≤ c.

All rows' bounds on one weight are parallel, so only the tightest counts, and together they are one box.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import sympy as sp

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows
from crc_compiler.solvers.objective.regularizer import Hoisted, Mix, Shared
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Var
from crc_compiler.symbolic.canonical.implicit import ConicEvaluator
from crc_compiler.symbolic.canonical.lowering import lower
from crc_compiler.symbolic.conjugate.convex import Convex
from crc_compiler.symbolic.expressions.domains import limits_of, without_limits
from crc_compiler.training.formulation.formulas import Symbolic, with_rows
from crc_compiler.training.formulation.scalars import PieceLayout, layout_of
from crc_compiler.training.formulation.structure import ByEntry, Recipe, form_of


@dataclass(frozen=True)
class BoundsApart:
    """g as a convex function that is finite everywhere, plus bounds by entry."""

    finite: Convex
    bounds: ByEntry
    symbolic_box: Symbolic
    ends: tuple[Var, Var]

    def box(
        self, rows: Rows, example: ConicEvaluator, sides: tuple[int, ...], sizes: Array, unit: float
    ) -> Hoisted | None:
        """The term that stands for all rows' bounds; None if their ends cannot be found."""
        if (layout := layout_of(self.bounds.body, self.bounds.t, example)) is None:
            return None
        shared = ConicEvaluator({symbol: value[:1] for symbol, value in example.parameters.items()})
        lows, highs = zip(*rows.map(partial(_tightest, layout, shared, sides)), strict=True)
        ends = np.max(lows, axis=0), np.min(highs, axis=0)
        values = {
            symbol: end + np.zeros((1, len(sizes))) for symbol, end in zip(self.ends, ends, strict=True)
        }
        evaluator = ConicEvaluator({**shared.parameters, **values})
        recipe = Recipe.of(
            self.symbolic_box,
            evaluator,
            columns=slice(0, len(sizes)),
            sizes=sizes,
            height=unit,
            cone_size=unit,
        )
        return Hoisted(recipe.function(evaluator, np.ones((1, 1))), 1, _for_all_rows)


@lru_cache(maxsize=128)
def bounds_apart(g: Convex) -> BoundsApart | None:
    """None unless g is of that form."""
    limits, rest = sp.Add(*limits_of(g.term)), without_limits(g.term)
    if limits == 0 or not isinstance(bounds := form_of(limits, g.x), ByEntry):
        return None
    finite = Convex(rest, g.x, g.assume)
    if rest.has(atoms.Indicator) or not rest.is_extended_nonnegative or finite.exact_form is None:
        return None
    low, high = Var("least'", g.x.dims), Var("most'", g.x.dims)
    box = atoms.Indicator(atoms.Every(atoms.Both(atoms.AtMost(low, g.x), atoms.AtMost(g.x, high))))
    form = lower(box, g.assume)
    assert form is not None
    return BoundsApart(finite, bounds, Symbolic(box, (g.x,), form), (low, high))


def _tightest(
    layout: PieceLayout, shared: ConicEvaluator, sides: tuple[int, ...], block: Block
) -> tuple[Array, Array]:
    """The least and the most w that a block allows. A row takes g at w or at −w, by its sign and the side."""
    pieces = layout.in_numbers(with_rows(shared, block.values))
    is_forward = np.array([side * block.sign > 0 for side in sides])[:, :, None]
    lows, highs = (
        np.where(is_forward, pieces.low, -pieces.high),
        np.where(is_forward, pieces.high, -pieces.low),
    )
    return lows.max(axis=(0, 1)), highs.min(axis=(0, 1))


def _for_all_rows(block: Block, side: int) -> Mix:
    return Shared()
