"""A population that is a mixture of Gaussians, for skewed features, as in Kelly's linmix.

A row belongs to component k with the posterior probability rₖ, and has the mean mₖ and the covariance Sₖ
there. Its posterior is reduced to two moments:

    m = Σ rₖ·mₖ,      S = Σ rₖ·(Sₖ + (mₖ − m)(mₖ − m)ᵀ).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from crc_compiler.arrays import Array
from crc_compiler.training.measurement.conditioning import Population, Readings


@dataclass(frozen=True)
class Mixture:
    """It answers what a single `Population` does."""

    shares: Array
    components: tuple[Population, ...]

    @property
    def is_valid(self) -> bool:
        are_shares = self.shares.shape == (len(self.components),) and bool((self.shares > 0).all())
        return are_shares and all(component.is_valid for component in self.components)

    def matched(self, whole: Population) -> Mixture:
        """The affine image that has this mean and covariance."""
        varying = whole.covariance.diagonal() > 0
        means = np.array([component.mean for component in self.components])
        offsets = means - self.shares @ means
        within = np.tensordot(self.shares, [component.covariance for component in self.components], 1)
        own, wanted = (
            np.linalg.cholesky(T + np.diag(~varying))
            for T in (within + (offsets.T * self.shares) @ offsets, whole.covariance)
        )
        A = linalg.solve_triangular(own.T, wanted.T).T
        images = (A @ component.covariance @ A.T for component in self.components)
        parts = (Population(whole.mean + A @ d, (T + T.T) / 2) for d, T in zip(offsets, images, strict=True))
        return Mixture(self.shares, tuple(parts))

    def log_joint(self, readings: Readings) -> tuple[Array, Array]:
        """For each component and row, the logarithm of share × likelihood; and mₖ."""
        means, logs = zip(*(component.likelihoods(readings) for component in self.components), strict=True)
        return np.log(self.shares)[:, None] + logs, np.array(means)

    def _posterior(self, readings: Readings) -> tuple[Array, Array, Array]:
        """rₖ, m, and mₖ − m."""
        logs, means = self.log_joint(readings)
        chances = special.softmax(logs, axis=0)
        # As an offset, so that exact values stay exact.
        mean = means[0] + np.einsum("kr,krn->rn", chances, means - means[0])
        return chances, mean, means - mean

    def means(self, readings: Readings) -> Array:
        """m for each row."""
        return self._posterior(readings)[1]

    def times(self, readings: Readings, w: Array) -> Array:
        """S·w for each row."""
        chances, _, offsets = self._posterior(readings)
        within = np.array([component.times(readings, w) for component in self.components])
        return np.einsum("kr,krn->rn", chances, within + offsets * (offsets @ w)[:, :, None])

    def covariances(self, readings: Readings) -> Array:
        """S for each row."""
        chances, _, offsets = self._posterior(readings)
        found = np.einsum("kr,kra,krb->rab", chances, offsets, offsets)
        for chance, component in zip(chances, self.components, strict=True):
            found += chance[:, None, None] * component.covariances(readings)
        return found
