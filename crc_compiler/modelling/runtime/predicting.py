"""What an emitted predictor calls. This needs only numpy."""

import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from crc_compiler.modelling.runtime.reading import Values, check, in_order


def rbf(A: Any, B: Any, gamma: float) -> Any:
    return np.exp(-gamma * np.array([((B - a) ** 2).sum(axis=1) for a in A]))


def laplacian(A: Any, B: Any, gamma: float) -> Any:
    return np.exp(-gamma * np.array([np.abs(B - a).sum(axis=1) for a in A]))


def polynomial(A: Any, B: Any, degree: float, gamma: float, coef0: float) -> Any:
    return (gamma * (A @ B.T) + coef0) ** degree


def of_width(X: Any, features: int) -> Any:
    check(X.shape[1] == features, f"X must have {features} features, but has {X.shape[1]}")
    return X


def readings(table: Any, given: Any, X: Any, names: Any, features: int) -> Values:
    """Rows with NaN for a missing value, and their error bars, which may be empty there."""
    check(set(names) <= set(getattr(X, "columns", names)), f"X must have the columns {names}")
    if names and hasattr(X, "columns"):
        X = np.column_stack([np.asarray(X[name], float) for name in names])
    if hasattr(X, "toarray"):
        X = X.toarray()
    X = np.ma.asarray(X, float).filled(np.nan)
    check(X.ndim == 2 and not np.isinf(X).any(), "X must be a table of finite or missing values")
    gaps = np.isnan(of_width(X, features))
    given = {name: bars_at_gaps(bars, name, names, gaps) for name, bars in given.items()}
    return Values(table, given, X=X, names=names, features=features, kept=np.ones(len(X), bool))


def bars_at_gaps(bars: Any, name: str, names: Any, gaps: Any) -> Any:
    """The error bars, with a valid number wherever the value is missing. That number has no effect."""
    count, features = gaps.shape
    ordered = in_order(bars, names)
    shape = np.shape(ordered)
    is_square = count == features  # so that the bars could also be one covariance for all rows
    check(not (is_square and features > 1 and shape == (features,)), f"give {name!r} as a table")
    if shape == (count, features, features):
        return np.where(gaps[:, :, None] | gaps[:, None, :], 0, ordered)
    if shape == (count, features):
        ordered = np.asarray(ordered, float)
        unused = gaps & np.isnan(ordered) if is_square else gaps
        return np.where(unused, 1, ordered)
    if shape == (count,) and not is_square:
        return np.where(gaps.all(axis=1), 1, np.asarray(ordered, float))
    return bars


def as_matrices(X: Any, variances: Any) -> Any:
    """Each row's error covariance, one at a time."""
    for i, (x, V) in enumerate(zip(X, variances, strict=True)):
        V = np.diag(V + np.zeros(len(x))) if np.ndim(V) < 2 else V
        check(np.isfinite(V).all() and np.diag(V).min() >= 0, f"row {i} needs finite variances from 0")
        yield V


def pooled(X: Any, errors: Any, variances: Any, with_zeros: Any) -> Any:
    """A column whose bars follow its values takes its mean variance, except for exact values."""
    for x, V in zip(X, errors, strict=True):
        own = np.diag(V)
        is_pooled = (variances > 0) & ((own > 0) | ((x == 0) & (with_zeros > 0)))
        new = np.where(is_pooled, variances, own)
        factors = np.sqrt(new / np.where(own > 0, own, 1))
        yield (V - np.diag(own)) * np.outer(factors, factors) + np.diag(new)


def correlated(errors: Any, correlations: Any) -> Any:
    for V in errors:
        bars = np.sqrt(np.diag(V))
        yield correlations * np.outer(bars, bars)


def sides_of(X: Any, upper: Any = 0, lower: Any = 0) -> Any:
    """−1 for an upper limit, 1 for a lower one, and otherwise 0."""
    flags = [np.where(np.isnan(X), 0, flag) for flag in (upper, lower)]
    check(np.isfinite(flags).all(), "the flag of a limit must be a number, with 0 for a measured value")
    check(not np.all(flags, axis=0).any(), "a value is both an upper and a lower limit")
    return 1.0 * (flags[1] != 0) - (flags[0] != 0)


def log_normal_cdf(u: float) -> float:
    if u > -35:
        return math.log(math.erfc(-u / math.sqrt(2)) / 2)
    return math.log((1 - u**-2 + 3 * u**-4) / -u) - (u**2 + math.log(2 * math.pi)) / 2


def given_row(x: Any, V: Any, sides: Any, mean: Any, T: Any) -> Any:
    """m = mean + T(T + V)⁻¹(x − mean), S = T − T(T + V)⁻¹T, and the row's log-likelihood.

    A limit then truncates its reading, and m and S take the moments of that.
    """
    units, is_measured = np.sqrt(np.diag(T)), ~np.isnan(x) & (sides == 0)
    seen = is_measured & (units > 0)
    u, offset = units[seen, None], (x - mean)[seen]  # the system is solved in these units, for accuracy
    total = (T + V)[np.ix_(seen, seen)] / u / u.T
    gain = np.linalg.solve(total, T[seen] / u) / u
    m, S = mean + offset @ gain, T - T[:, seen] @ gain
    square = offset / u[:, 0] @ np.linalg.solve(total, offset / u[:, 0])
    likelihood = -(square + np.linalg.slogdet(total)[1]) / 2 - np.log(u).sum()
    for j in np.flatnonzero((sides != 0) & (np.diag(S) + np.diag(V) > 0)):
        deviation = np.sqrt(S[j, j] + V[j, j])
        z = np.clip(sides[j] * (m[j] - x[j]) / deviation, -1e3, 1e3)
        mills_ratio = np.exp(-(z**2) / 2 - log_normal_cdf(z)) / np.sqrt(2 * np.pi)
        step = S[j] / deviation
        m = m + sides[j] * mills_ratio * step
        S = S - mills_ratio * (mills_ratio + z) * np.outer(step, step)
        likelihood += log_normal_cdf(z)
    return np.where(is_measured & (np.diag(V) == 0), x, m), S, likelihood


def conditioned(X: Any, errors: Any, sides: Any, shares: Any, means: Any, covariances: Any, W: Any) -> Any:
    """Each true row's mean, and wᵀSw for each w, in a population that is a mixture of Gaussians."""
    rows = SimpleNamespace(means=np.empty(X.shape), unknown=np.empty((len(X), len(W))), gaps=np.isnan(X))
    for i, (x, V) in enumerate(zip(X, errors, strict=True)):
        parts = [given_row(x, V, sides[i], mean, T) for mean, T in zip(means, covariances, strict=True)]
        m, S, likelihoods = map(np.array, zip(*parts, strict=True))
        chances = shares * np.exp(likelihoods - likelihoods.max())
        chances /= chances.sum()
        rows.means[i] = m[0] + chances @ (m - m[0])
        within, between = (W @ S * W).sum(axis=2), ((m - rows.means[i]) @ W.T) ** 2
        rows.unknown[i] = np.maximum(chances @ (within + between), 0)
    return rows


def logistic(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def softmax(scores: Any) -> Any:
    return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))


def probabilities(scores: Any, variances: Any) -> Any:
    """The logistic function, averaged over each score's Gaussian error by the trapezoid rule."""
    if scores.shape[1] == 1:
        scores = np.hstack([-scores, scores])
    chances = logistic(scores)
    deviations = np.sqrt(variances.mean(axis=1))
    for i in np.flatnonzero(deviations):
        nodes = np.linspace(-9, 9, 41 + int(min(25 * deviations[i], 1e6)))
        density = np.exp(-(nodes**2) / 2)
        chances[i] = logistic(scores[i, :, None] + deviations[i] * nodes) @ density
    chances += 1e-300  # so that no row sums to 0
    return chances / chances.sum(axis=1, keepdims=True)


def student_width(level: float, freedom: float) -> Any:
    """The t within which ±t holds this share of Student's law. Its tail is summed in u = asinh(t)."""
    check(0 < level < 1, f"level must lie between 0 and 1, such as 0.95, but is {level!r}")
    u = np.linspace(40, 0, 400_001)
    density = np.exp(-(freedom + 1) / 2 * np.log1p(np.sinh(u) ** 2 / freedom)) * np.cosh(u)
    tail = np.cumsum(density) - density / 2
    return np.sinh(np.interp(1 - level, tail / tail[-1], u))
