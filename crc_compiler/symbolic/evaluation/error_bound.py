"""A running error bound for values in double precision (Wilkinson's, to first order):

    error(y) = ε·|y| + Σᵢ |∂y/∂xᵢ|·error(xᵢ)        for each operation y(x₁, x₂, …).

It shows where a value has cancelled, and which points lie on a kink to within rounding.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from crc_compiler import arrays
from crc_compiler.arrays import Array
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import Term, shape, variables
from crc_compiler.symbolic.evaluation.frame import Frame, stabler

if TYPE_CHECKING:
    from crc_compiler.symbolic.evaluation.evaluator import Evaluator

EPSILON = float(np.finfo(float).eps)


def rounding_error(evaluator: Evaluator, term: Term, frame: Frame) -> Array:
    """The bound, in the shape of the term's value. It is 0 where that is not finite."""
    if term not in frame.errors:
        with np.errstate(all="ignore"):
            value = evaluator.trace(term, frame)[0]
            error = EPSILON * np.abs(value) + _inherited(evaluator, term, frame, value)
        frame.errors[term] = np.where(np.isfinite(value) & ~np.isnan(error), error, 0.0)
    return frame.errors[term]


def _inherited(evaluator: Evaluator, term: Term, frame: Frame, value: Array) -> Array | float:
    """What the operands' errors add."""
    atom = atoms.atom_of(term)
    if not term.args or isinstance(term, atoms.Binder) or value.dtype == bool or len(shape(term)) > 1:
        return 0.0
    if (stable := stabler(term)) is not None:
        return rounding_error(evaluator, stable, frame)
    by_entry = not hasattr(term, "dims")
    if not variables(term) and not (by_entry and (atom.has_enclosure() or isinstance(term, atoms.If))):
        return 0.0
    operands = atom.operands(term)
    x = [evaluator.trace(operand, frame)[0] for operand in operands]
    total: Array | float = 0.0
    for i, operand in enumerate(operands):
        if operand.is_number or x[i].dtype == bool or not (by_entry or variables(operand)):
            continue
        error = rounding_error(evaluator, operand, frame)
        if by_entry or isinstance(term, atoms.AxisAtom):
            slopes = np.abs(atom.adjoint(np.ones_like(value), i, value, *x))
            total = total + arrays.shrink_to(arrays.chain(slopes, error), value)
        else:  # a linear map, whose other operands are its coefficients
            total = total + atom.value(
                *(error if j == i else _coefficient(term, j, x) for j in range(len(x)))
            )
    return total


def _coefficient(term: Term, i: int, x: list[Array]) -> Array:
    is_entry = isinstance(term, atoms.Stack) and i < len(term.args)
    return np.zeros_like(x[i]) if is_entry else np.abs(x[i])
