"""The conjugate of a bare expression, whose names get their types from their use."""

from __future__ import annotations

from crc_compiler.api.functions import ConvexFunction
from crc_compiler.frontend.expression import compile_expression


def conjugate(expression: str) -> ConvexFunction:
    """The Legendre–Fenchel conjugate of a convex expression in `d`.

    `d` is a number unless it is used as a vector. Other names are positive parameters, or vectors and
    matrices where they are used so.
    """
    model = compile_expression(expression)
    return ConvexFunction(model, model.chains, lambda chain: chain.regularizer)
