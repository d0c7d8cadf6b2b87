"""A simulated table with error bars and gaps, and the textbook's conditioning."""

import numpy as np
import pandas as pd

from crc_compiler.estimators.estimator import fitted_model

BARS = 'param sd: vector per row from "{}_err"\nmeasured x ~ gaussian(sd^2)\n'
TARGET_BARS = "param sy: nonnegative per row\nmeasured y ~ gaussian(sy^2)\n"
SQUARED, LOGISTIC = "regress squared\npenalty r(w) = 0\n", "classify logistic\n"
SLOPES = np.array([2.0, -1.0, 1.0])


def simulated(rows=120, seed=0, gaps=0.0, target_bar=0.5):
    """Observed rows, their bars, observed targets, and theirs."""
    random = np.random.default_rng(seed)
    true = random.multivariate_normal([0, 3, -1], 0.5 + 0.5 * np.eye(3), rows)
    sd, sy = 0.5 * random.lognormal(0, 0.5, true.shape), target_bar * random.lognormal(0, 0.7, rows)
    y = random.normal(true @ SLOPES + 4 + 0.5 * random.normal(size=rows), sy)
    absent = random.random(true.shape) < gaps
    return np.where(absent, np.nan, random.normal(true, sd)), np.where(absent, np.nan, sd), y, sy


X, SD, Y, SY = simulated(gaps=0.1)
LABELS = Y > 0
FRAME = pd.DataFrame(np.hstack([X, SD]), columns=["a", "b", "c", "a_err", "b_err", "c_err"])


def textbook(mean, T, x, V):
    """A true row's mean and covariance, given the values that are present."""
    seen = ~np.isnan(x)
    gain = T[:, seen] @ np.linalg.inv((T + np.nan_to_num(V))[np.ix_(seen, seen)])
    return mean + gain @ (x - mean)[seen], T - gain @ T[seen]


def conditioned(model, rows=X, bars=SD):
    population = fitted_model(model).measurement.population
    pairs = [
        textbook(population.mean, population.covariance, x, np.diag(sd**2))
        for x, sd in zip(rows, bars, strict=True)
    ]
    return tuple(map(np.array, zip(*pairs, strict=True)))


def expanded(model):
    """The features, targets and residuals' scales of a regression's last convex fit."""
    (m, S), at = conditioned(model), fitted_model(model).scatter.weighting
    shifts = (Y - m @ at.w - at.b)[:, None] * at.tilt
    return m + shifts, Y + shifts @ at.w, np.sqrt(at.typical / (at.variance + SY**2 + at.w @ S @ at.w))
