"""What noise does to a model, by simulation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from crc_compiler.analysis.certification import largest_leads
from crc_compiler.analysis.guarantees import generator, numbers
from crc_compiler.analysis.noise import Noise
from crc_compiler.analysis.sample import Sample
from crc_compiler.arrays import filled
from crc_compiler.errors import CRCError, DataError
from crc_compiler.symbolic.evaluation.evaluator import Array


@dataclass(frozen=True)
class Stress:
    """What noise did to a model. `stress` gives one.

    Attributes
    ----------
    noise : str
        The noise that was drawn.
    measure : str
        What `error` is: "error rate", or in a regression "mean loss".
    scales : ndarray of shape (n_scales,)
        The factors on the noise.
    error, standard_error : ndarray of shape (n_scales,)
        The error at each scale, and its standard error over the draws, which is NaN for one draw.
    correct : ndarray of shape (n_samples,)
        Each row's share of draws in which it was predicted correctly, at scale 1.
    thresholds, percentile : ndarray of shape (11,)
        The levels 0.5, 0.55, …, 1, and the share of rows whose `correct` reaches each.
    tolerance : float or None
        In a regression, the largest residual that counts as correct.
    worst : ndarray of shape (n_samples, n_features) or None
        Each row's worst disturbance δ, net of its discount, so that `X - worst` is the worst case. With more
        than two classes it puts a rival furthest ahead of the row's own class. It is NaN where the harm has
        no limit, and None with a nonlinear kernel.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import stress
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> result = stress(model, [[-1], [1]], [0, 1], noise=0.25)
    >>> result.measure, result.worst.round(2).tolist()
    ('error rate', [[-0.5], [0.5]])
    """

    noise: str
    measure: str  # what `error` is
    scales: Array  # factors on the noise
    error: Array  # at each scale
    standard_error: Array  # of `error`, over the draws
    correct: Array  # each row's share of draws in which it was predicted correctly, at scale 1
    thresholds: Array
    percentile: Array  # the share of rows whose `correct` reaches each threshold
    tolerance: float | None  # in a regression, the largest residual that counts as correct
    worst: Array | None  # each row's worst disturbance δ, net of its discount; None with a kernel


def stress(
    model: Any, X: Any, y: Any, sample_weight: Any = None, *, noise: Any = None,
    scales: Any = (0, 0.5, 1, 1.5, 2), draws: int = 100, seed: int | None = 0, tolerance: float | None = None,
    **per_row: Any,
) -> Stress:  # fmt: skip
    """Score the model on `draws` noisy copies x − scale·δ of each row.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor
    X, y, sample_weight, **per_row
        The rows, as for `fit`, and in memory.
    noise : str, float or array, default=None
        It replaces the law that the spec states or implies. It is one in the spec's language, such as
        "laplace(0.1)", or the covariance of a Gaussian.
    scales : array of shape (n_scales,), default=(0, 0.5, 1, 1.5, 2)
        The factors on the noise.
    draws : int, default=100
    seed : int or None, default=0
        Equal seeds give equal draws, so two models can be compared pair by pair.
    tolerance : float, default=None
        In a regression, the largest residual that counts as correct. By default it is half the target's
        standard deviation.

    Returns
    -------
    Stress

    Raises
    ------
    CRCError
        If no noise is stated or implied, or the kernel is precomputed.
    DataError
        If the model is not fitted, the rows or an option are faulty, or the noise is infinite.
    SpecError
        If `noise` is malformed text.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import stress
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> result = stress(model, [[1]] * 100, [1] * 100, noise=0.25, scales=[0, 4])
    >>> result.error.round(1).tolist()  # 0, and Φ(−1/2)
    [0.0, 0.3]
    """
    sample, random = Sample.read(model, X, y, sample_weight, per_row), generator(draws, seed)
    if sample.dataset.y is None:
        raise DataError("a stress test needs the rows' targets; pass y")
    if sample.spec.is_precomputed:
        raise CRCError("a precomputed kernel has no features to disturb; name the kernel in the spec")
    law, scales, share = (
        Noise.of(sample, noise),
        numbers(scales, "scales"),
        sample.weight / sample.weight.sum(),
    )
    if not sample.spec.regression:
        tolerance = None
    elif tolerance is None:
        tolerance = float(np.sqrt(share @ (sample.y - share @ sample.y) ** 2) / 2)
    else:
        tolerance = float(numbers(tolerance, "tolerance")[0])

    errors, correct, counted = np.zeros((draws, len(scales))), np.zeros(len(sample)), share > 0
    for own in errors:
        disturbance = law.draw(random, len(sample))
        for scale, scores in _disturbed(sample, disturbance, {*scales, 1.0}).items():
            predicted = sample.model.decisions(scores)
            cost = sample.loss(scores[:, 0])[0] if sample.spec.regression else predicted != sample.y
            own[scales == scale] = share[counted] @ cost[counted]
            if scale == 1:
                correct += np.abs(predicted - sample.y) <= (tolerance or 0)
    thresholds, correct = np.arange(50, 101, 5) / 100, correct / draws
    with np.errstate(invalid="ignore"):
        spread = errors.std(axis=0) / np.sqrt(draws - 1)
    measure = "mean loss" if sample.spec.regression else "error rate"
    return Stress(
        law.description, measure, scales, errors.mean(axis=0),
        spread, correct, thresholds, share @ (correct[:, None] >= thresholds), tolerance, _worst(sample),
    )  # fmt: skip


def _disturbed(sample: Sample, disturbance: Array, scales: set[float]) -> dict[float, Array]:
    """The scores at each scale."""
    coef = sample.model.coef
    if coef is not None:  # an infinite error bar is harmless on a feature that has no weight
        disturbance = np.where(coef.any(axis=0), disturbance, 0.0)
    if len(cells := np.argwhere(~np.isfinite(disturbance))):
        row, column = cells[0]
        raise DataError(
            f"the noise is infinite in row {row}, column {column} (from 0); give it a finite error bar"
        )
    if coef is None:
        moved = {
            scale: replace(sample.posterior, means=filled(sample.X) - scale * disturbance) for scale in scales
        }
        return {scale: sample.model.scores_of(rows) for scale, rows in moved.items()}
    moved = disturbance @ coef.T
    return {scale: sample.scores - scale * moved for scale in scales}


def _worst(sample: Sample) -> Array | None:
    if (coef := sample.model.coef) is None:
        return None
    if len(coef) == 1:
        loss, _, disturbance = sample.worst(sample.scores[:, 0], coef[0])
        return np.where(np.isfinite(loss)[:, None], disturbance, np.nan)
    return largest_leads(sample)[1]
