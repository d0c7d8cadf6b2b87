"""What noise does to a model, by simulation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from crc_compiler.analysis.guarantees import generator, numbers
from crc_compiler.analysis.noise import Noise
from crc_compiler.analysis.sample import Sample, decided
from crc_compiler.arrays import filled
from crc_compiler.errors import CRCError, DataError
from crc_compiler.terms.evaluate import Array


@dataclass(frozen=True)
class Stress:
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

    `noise` replaces the spec's law: it is one in the spec's language, such as "laplace(0.1)", or the
    covariance of a Gaussian. Equal seeds give equal draws, so two models can be compared pair by pair.
    `tolerance` is half the target's standard deviation, unless given.
    """
    if y is None:
        raise DataError("a stress test needs the rows' targets; pass y")
    sample, random = Sample.read(model, X, y, sample_weight, per_row), generator(draws, seed)
    if sample.spec.kernel and sample.spec.kernel.name == "precomputed":
        raise CRCError("a precomputed kernel has no features to disturb; name the kernel in the spec")
    law, scales, share = (
        Noise.of(sample, noise),
        numbers(scales, "scales"),
        sample.weight / sample.weight.sum(),
    )
    if not sample.fitted.regression:
        tolerance = None
    elif tolerance is None:
        tolerance = float(np.sqrt(share @ (sample.y - share @ sample.y) ** 2) / 2)
    else:
        tolerance = float(numbers(tolerance, "tolerance")[0])

    errors, correct, counted = np.zeros((draws, len(scales))), np.zeros(len(sample)), share > 0
    for own in errors:
        disturbance = law.draw(random, len(sample))
        for scale, scores in _disturbed(sample, disturbance, {*scales, 1.0}).items():
            predicted = decided(model, scores)
            cost = sample.loss(predicted)[0] if sample.fitted.regression else predicted != sample.y
            own[scales == scale] = share[counted] @ cost[counted]
            if scale == 1:
                correct += np.abs(predicted - sample.y) <= (tolerance or 0)
    thresholds, correct = np.arange(50, 101, 5) / 100, correct / draws
    with np.errstate(invalid="ignore"):
        spread = errors.std(axis=0) / np.sqrt(draws - 1)
    measure = "mean loss" if sample.fitted.regression else "error rate"
    return Stress(
        law.description, measure, scales, errors.mean(axis=0),
        spread, correct, thresholds, share @ (correct[:, None] >= thresholds), tolerance, _worst(sample),
    )  # fmt: skip


def _disturbed(sample: Sample, disturbance: Array, scales: set[float]) -> dict[float, Array]:
    """The scores at each scale."""
    model = sample.model
    coef = np.atleast_2d(model.coef_) if hasattr(model, "coef_") else None
    if coef is not None:  # an infinite error bar is harmless on a feature that has no weight
        disturbance = np.where(coef.any(axis=0), disturbance, 0.0)
    for row, column in np.argwhere(~np.isfinite(disturbance))[:1]:
        raise DataError(
            f"the noise is infinite in row {row}, column {column} (from 0); give it a finite error bar"
        )
    if coef is None:
        return {scale: sample.fitted.scores(filled(sample.X) - scale * disturbance) for scale in scales}
    moved = disturbance @ coef.T
    return {scale: sample.scores - scale * moved for scale in scales}


def _worst(sample: Sample) -> Array | None:
    """Among several classes, a row's disturbance is the one against its own."""
    if not hasattr(sample.model, "coef_"):
        return None
    coef, worst = np.atleast_2d(sample.model.coef_), np.zeros(sample.X.shape)
    for k, w in enumerate(coef):
        loss, _, disturbance = sample.worst(sample.scores[:, k], w, k)
        own = (sample.y == k) | (len(coef) == 1)
        worst[own] = np.where(np.isfinite(loss)[:, None], disturbance, np.nan)[own]
    return worst
