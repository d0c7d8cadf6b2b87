"""The names of the unknowns' parts, and the linear map from the unknowns to the rows' scores.

Along its last axis, an array of unknowns holds the weights w and then the intercept b. So does a model, a
step, and a gradient in either. Those of a joint problem have a row for each class.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block

WEIGHTS = np.s_[..., :-1]
INTERCEPT = np.s_[..., -1]


def joined(weights: Array, intercept: Any) -> Array:
    """One array with these parts."""
    if np.ndim(weights) < 2:
        return np.append(weights, intercept)
    return np.concatenate([weights, np.broadcast_to(intercept, weights.shape[:-1])[..., None]], axis=-1)


def without_weights(x: Array) -> Array:
    """The same intercept, with w = 0."""
    return joined(np.zeros_like(x[WEIGHTS]), x[INTERCEPT])


def scores_of(block: Block, x: Array) -> Array:
    """X·w + b, with a column for each score of a row."""
    products = block.X @ x[WEIGHTS] if x[WEIGHTS].any() else np.zeros(len(block))
    return (products + x[INTERCEPT])[:, None]


def adjoint(block: Block, in_scores: Array) -> Array:
    """The gradient in the unknowns, from that in the scores."""
    (slopes,) = in_scores.T
    return joined(slopes @ block.X, slopes.sum())


def design(X: Array) -> Array:
    """The matrix whose product with the unknowns is the scores of these dense rows."""
    return np.column_stack([X, np.ones(len(X))])
