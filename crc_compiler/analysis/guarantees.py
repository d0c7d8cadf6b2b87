"""Theorems 2 and 3 in numbers, and what a fitted model adds to them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from crc_compiler import arrays
from crc_compiler.analysis.noise import Noise, stress_test
from crc_compiler.analysis.sample import Sample
from crc_compiler.data.inputs import require_level
from crc_compiler.data.order import by_feature
from crc_compiler.derivation.cases import Bound
from crc_compiler.derivation.derivations import derive
from crc_compiler.derivation.theory import ellipsoidal_profile, inverse_values
from crc_compiler.errors import CRCError, DataError
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import symbols, variable
from crc_compiler.symbolic.calculus.patterns import dual_gauge
from crc_compiler.symbolic.evaluation.evaluator import Array
from crc_compiler.symbolic.risk.laws import Gaussian
from crc_compiler.training.fitted import NEVER


@dataclass(frozen=True)
class Guarantee:
    """What noise can do to a linear model's scores. `guarantee` gives one, and it prints as a table.

    A violation is how far noise pushes a row's score past an end of the interval that the fit allowed for.
    Names that end in `_any` hold for any noise with this covariance, the others for Gaussian noise.

    Attributes
    ----------
    sizes : ndarray of shape (n_sizes,)
        The sizes of violation, in units of the score.
    bound, bound_any : ndarray of shape (n_sizes,) or None
        The least chance that a violation is at most each size, known before training. If they are None,
        `notes` says why.
    fitted_bound, fitted_bound_any : ndarray of shape (n_sizes,)
        The same, sharpened by the fitted ‖w‖_Σ.
    tight_at : float or None
        The size at which the two meet, if all rows share it.
    deviation : ndarray of shape (n_samples,) or (n_samples, n_classes)
        Each row's ‖w‖_Σ, with a column a class if there are more than two.
    confidence, confidence_any : ndarray of shape (n_samples,) or None
        Each row's chance of keeping its predicted label; with more than two classes, a lower bound on it.
        None in a regression.
    interval, interval_any : ndarray of shape (n_samples, 2) or None
        In a regression, where the prediction at each true row lies, with the chance `level`.
    notes : tuple of str
        Which noise was assumed, and what the numbers do not say.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import guarantee
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> bounds = guarantee(model, [[1], [0.5]], noise=0.25)  # 2 and 1 deviations from the boundary
    >>> bounds.confidence.round(2).tolist(), bounds.confidence_any.round(2).tolist()
    ([0.98, 0.84], [0.8, 0.5])
    """

    sizes: Array  # of violation, in units of the score
    bound: Array | None  # the least chance that a violation is at most each size, known before training
    bound_any: Array | None
    fitted_bound: Array  # the same, sharpened by the fitted ‖w‖_Σ
    fitted_bound_any: Array
    tight_at: float | None  # the size at which the two meet, if all rows share it
    deviation: Array  # each row's ‖w‖_Σ, with a column a class if there are more than two
    confidence: Array | None  # each row's chance of keeping its predicted label
    confidence_any: Array | None
    interval: Array | None  # in a regression, where the prediction at each true row lies
    interval_any: Array | None
    notes: tuple[str, ...]
    _sample: Sample = field(repr=False)
    _noise: Noise = field(repr=False)

    def margin(self, disturbance: Any = 0.0) -> Array:
        """(1 − f(δ))/‖w‖: how far from the boundary a row with no hinge loss stays under this disturbance.

        Parameters
        ----------
        disturbance : float or array of shape (n_features,), default=0.0
            δ. One number stands for every entry.

        Returns
        -------
        float or ndarray
            It has an axis by row if the discount differs by row, and one by class for more than two classes.

        Raises
        ------
        CRCError
            If the model is a regression.
        DataError
            If the disturbance is not finite, or has the wrong size.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> from crc_compiler.analysis import guarantee
        >>> spec = "discount f(d) = indicator(norm(d) <= 0.5)"
        >>> model = crc.CRCClassifier(spec, C=10).fit([[-1], [1]], [0, 1])
        >>> round(float(guarantee(model, [[1]], noise=0.25).margin()), 2)  # w is 2
        0.5
        """
        model = self._sample.model
        if model.spec.regression:
            raise CRCError("a regression has no margin; use interval")
        disturbance = by_feature(disturbance, model.features.labels, "the disturbance")
        d = numbers(disturbance, "the disturbance", least=-np.inf)
        if len(d) not in (1, model.features.count):
            raise DataError(f"the disturbance must have {model.features.count} entries, but has {len(d)}")
        bound = derived_chain(self._sample)
        f = bound.derived.discount
        cost = bound.evaluator().value(f.term, {f.x: d + np.zeros((1, model.features.count))})
        coef = self._sample.coef
        lengths = np.linalg.norm(coef, axis=1)
        if model.is_joint:  # the nearest boundary is that with the most different rival
            lengths = cdist(coef, coef[model.intercept > NEVER]).max(axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            return ((1 - cost) / lengths).squeeze()[()]

    def simulate(self, draws: int = 100, seed: int | None = 0) -> Array:
        """The share of draws from the noise's law, over all rows, with a violation of at most each size.

        Parameters
        ----------
        draws : int, default=100
            The number of disturbances for each row.
        seed : int or None, default=0

        Returns
        -------
        ndarray of shape (n_sizes,)

        Raises
        ------
        DataError
            If `draws` is not a positive whole number, or `seed` is neither None nor a whole number from 0.

        Examples
        --------
        >>> import crc_compiler as crc
        >>> from crc_compiler.analysis import guarantee
        >>> spec = "discount f(d) = indicator(norm(d) <= 0.5)"
        >>> model = crc.CRCClassifier(spec, C=10).fit([[-1], [1]], [0, 1])
        >>> bounds = guarantee(model, [[1]] * 100, sizes=[0, 1], noise=0.25)
        >>> bounds.simulate().round(1).tolist()  # Φ(1) and Φ(2)
        [0.8, 1.0]
        """
        sample, random = self._sample, generator(draws, seed)
        ends = [(w, sign, weight, sample.regularizer_at(w, sign)[0]) for w, sign, weight in _ends(sample)]
        held = 0 * self.sizes
        for _ in range(draws):
            disturbance = self._noise.draw(random, len(sample))
            for w, sign, weight, g in ends:
                rows = np.flatnonzero(weight)
                violation = sign[rows] * arrays.multiply(disturbance[rows], w[None]).sum(axis=1) - g[rows]
                held += weight[rows] @ (violation[:, None] <= self.sizes)
        return held / (draws * sum(weight.sum() for _, _, weight, _ in ends))

    def __str__(self) -> str:
        curves = {"size": self.sizes, "bound": self.bound, "bound_any": self.bound_any}
        curves |= {"fitted_bound": self.fitted_bound, "fitted_bound_any": self.fitted_bound_any}
        shown = {name: curve[:: len(curve) // 6 or 1] for name, curve in curves.items() if curve is not None}
        rows = ("".join(f"{value:18.4g}" for value in row) for row in zip(*shown.values(), strict=True))
        return "\n".join(["".join(f"{name:>18}" for name in shown), *rows, *self.notes])


def guarantee(
    model: Any, X: Any, y: Any = None, sample_weight: Any = None, *, sizes: Any = None, level: float = 0.95,
    noise: Any = None, **per_row: Any,
) -> Guarantee:  # fmt: skip
    """What noise in these rows can do to a linear model's scores. It is no bound on test error.

    Parameters
    ----------
    model : CRCClassifier or CRCRegressor
    X, y, sample_weight, **per_row
        The rows, as for `fit`, and in memory. Without y, each row has its predicted label.
    sizes : array of shape (n_sizes,), default=None
        The sizes of violation. By default, 41 from 0 to four times the largest ‖w‖_Σ.
    level : float, default=0.95
        The chance that a regression's interval holds.
    noise : str, float or array, default=None
        It replaces the spec's law, as in `stress`.

    Returns
    -------
    Guarantee

    Raises
    ------
    CRCError
        If the model has a nonlinear kernel, no noise is stated or implied, or the noise has no covariance.
    DataError
        If the model is not fitted, or the rows or an option are faulty.
    SpecError
        If `noise` is malformed text.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import guarantee
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> guarantee(model, [[-1], [1]], sizes=[0, 1], noise=0.25).fitted_bound.round(2).tolist()  # Φ(1), Φ(2)
    [0.84, 0.98]
    """
    sample = Sample.read(model, X, y, sample_weight, per_row)
    model = sample.model
    if model.coef is None:
        raise CRCError(
            "Theorems 2 and 3 need a score that is linear in the features, and this model has a kernel; "
            f"use {stress_test()} to measure what noise does to it"
        )
    require_level(level)
    law, coef, counted = Noise.of(sample, noise), model.coef, sample.weight > 0
    deviation = np.column_stack([np.broadcast_to(law.deviation(w), len(sample)) for w in coef])
    if sizes is None:
        finite = deviation[counted][np.isfinite(deviation[counted])]
        sizes = np.linspace(0, 4 * (finite.max(initial=0) or 1), 41)
    sizes = numbers(sizes, "sizes")

    reach, touching = np.full(len(sizes), np.inf), []
    for w, sign, weight in _ends(sample):
        g, disturbance = sample.regularizer_at(w, sign)
        pairs = np.unique(np.column_stack([g, np.broadcast_to(law.deviation(w), len(g))])[weight > 0], axis=0)
        reach = np.minimum(reach, _in_deviations(pairs[:, :1] + sizes, pairs[:, 1:]).min(axis=0))
        touching.extend((sign * (disturbance @ w) - g)[weight > 0])  # t(r*), by Fenchel's equality
    prior, remark = _prior_reach(sample, law, sizes)
    shared = prior is not None and np.isfinite(touching).all() and np.ptp(touching) < 1e-9
    notes = [f"The noise is {law.description}.", *remark]
    if not isinstance(law.law, Gaussian):
        notes.append(
            "This law need not be Gaussian, so only the bounds for any noise are sure to hold for it."
        )
    if len(coef) > 1:
        notes.append(
            "With more than two classes, confidence is a lower bound: it adds up the rivals' chances."
        )
    notes.append("These are statements about noise in the given rows, not a bound on test error.")

    confidence: Any = (None, None)
    intervals: Any = (None, None)
    if model.spec.regression:
        widths = (special.ndtri((1 + level) / 2), 1 / np.sqrt(1 - level))
        intervals = [
            np.column_stack([model.decisions(sample.scores + side * width * deviation) for side in (-1, 1)])
            for width in widths
        ]
    else:
        confidence = _confidence(sample, law)
    before: Any = (None, None) if prior is None else _chances(prior)
    return Guarantee(
        sizes, before[0], before[1], *_chances(reach),
        max(float(np.max(touching)), 0.0) if shared else None,
        deviation[:, 0] if len(coef) == 1 else deviation, confidence[0], confidence[1],
        intervals[0], intervals[1], tuple(notes), sample, law,
    )  # fmt: skip


def numbers(given: Any, name: str, least: float = 0.0) -> Array:
    try:
        values = np.atleast_1d(np.asarray(given, dtype=float))
    except (TypeError, ValueError):
        values = np.zeros(0)
    if values.ndim != 1 or not len(values) or not (np.isfinite(values) & (values >= least)).all():
        kind = "finite numbers from 0" if least == 0 else "finite numbers"
        raise DataError(f"{name} must be a list of {kind}, but is {str(given)[:60]}")
    return values


def generator(draws: Any, seed: Any) -> np.random.Generator:
    if not isinstance(draws, Integral) or int(draws) < 1:
        raise DataError(f"draws must be a positive whole number, but is {draws!r}")
    if seed is not None and (not isinstance(seed, Integral) or int(seed) < 0):
        raise DataError(f"seed must be None or a whole number from 0, but is {seed!r}")
    return np.random.default_rng(None if seed is None else int(seed))


def derived_chain(sample: Sample) -> Bound[Any]:
    with blaming_values():
        return derive(sample.spec).chains.at(sample.values, lambda chain: chain.discount)


def _ends(sample: Sample) -> Iterator[tuple[Array, Array, Array]]:
    """Each end of the rows' intervals that a loss cares for: its w, and each row's direction and weight.

    Under a joint loss, a row has one for its lead over each rival.
    """
    coef, weight = sample.coef, sample.weight
    if sample.spec.regression:
        yield from ((coef[0], sign * sample.signs[:, 0], weight) for sign in (1, -1))
    elif not sample.model.is_joint:
        yield from ((w, signs, weight) for w, signs in zip(coef, sample.signs.T, strict=True))
    else:
        rivals = np.flatnonzero(sample.model.intercept > NEVER)
        for own in np.unique(sample.y[weight > 0]):
            for rival in rivals[rivals != own]:
                yield coef[own] - coef[rival], np.ones(len(sample)), weight * (sample.y == own)


def _in_deviations(distance: Array, deviation: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where((deviation == 0) | np.isinf(distance), np.inf, np.maximum(distance, 0) / deviation)


def _chances(k: Array) -> tuple[Array, Array]:
    """Of staying below k standard deviations: for a Gaussian, and by the one-sided Chebyshev inequality."""
    return special.ndtr(k), 1 - 1 / (1 + np.minimum(k, 1e100) ** 2)


def _confidence(sample: Sample, noise: Noise) -> Array:
    coef, scores = sample.coef, sample.scores
    label, kept = sample.model.decisions(scores), np.ones((2, len(sample)))
    if len(coef) == 1:
        coef, scores = np.vstack([0 * coef, coef]), np.hstack([0 * scores, scores])
    for own in np.unique(label):
        for rival in (k for k in range(len(coef)) if k != own):
            k = _in_deviations(scores[:, own] - scores[:, rival], noise.deviation(coef[own] - coef[rival]))
            kept -= (label == own) * (1 - np.array(_chances(k)))
    return kept.clip(0)


def _prior_reach(sample: Sample, noise: Noise, sizes: Array) -> tuple[Array | None, list[str]]:
    """t⁻¹ of each size in standard deviations of the noise, for the worst row; or why there is none."""
    bound, lacking = derived_chain(sample), "No bound holds before training: "
    f, evaluator = bound.derived.discount, bound.evaluator()
    if bound.derived.regularizer.term == 0:
        return None, [lacking + "this is the plain model."]
    t = ellipsoidal_profile(f.term, f.x)
    if t is None or t.profile.has(atoms.Generated):
        return None, [lacking + "Theorems 2 and 3 need a discount with a formula in one ellipsoidal norm."]
    s, counted = variable("s", f.x.dims), sample.weight > 0
    dual, ratios = dual_gauge(t.gauge, f.x, s, f.assume), []
    for w in np.random.default_rng(0).normal(size=(4, sample.model.features.count)):
        ratio = _in_deviations(evaluator.value(dual, {s: w[None]})[:, 0], noise.deviation(w))
        ratios.append(np.broadcast_to(ratio, len(sample))[counted])
    if not np.allclose(ratios, ratios[0], rtol=1e-9, atol=0):
        return None, [lacking + "the noise's covariance is no multiple of the discount's Σ."]
    if all(len(evaluator.parameters[p]) == 1 for p in symbols(t.profile) & evaluator.parameters.keys()):
        radii, ratio = inverse_values(t, sizes[:, None], evaluator), ratios[0].min()
    else:
        radii = np.array([inverse_values(t, size, evaluator)[counted, 0] for size in sizes])
        ratio = ratios[0]
    return np.where(np.isinf(ratio), np.inf, radii * np.minimum(ratio, 1e100)).min(axis=1), []
