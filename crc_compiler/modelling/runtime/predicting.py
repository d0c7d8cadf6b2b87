"""What an emitted predictor calls. This needs only numpy."""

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


def conditioned(X: Any, variances: Any, mean: Any, T: Any, W: Any) -> Any:
    """Each true row's mean m = mean + T(T + V)⁻¹(x − mean), and wᵀSw for each w, with S = T − T(T + V)⁻¹T."""
    means = np.empty(X.shape)
    score_variances = np.empty((len(X), len(W)))
    units = np.sqrt(np.diag(T))
    for i, (x, V) in enumerate(zip(X, variances, strict=True)):
        if np.ndim(V) < 2:
            V = np.diag(V + np.zeros(len(x)))
        check(np.isfinite(V).all() and np.diag(V).min() >= 0, f"row {i} needs finite variances from 0")
        seen = ~np.isnan(x) & (units > 0)
        u = units[seen, None]  # the system is solved in these units, for accuracy
        total = (T + V)[np.ix_(seen, seen)] / u / u.T
        gain = np.linalg.solve(total, T[seen] / u) / u
        is_exact = ~np.isnan(x) & (np.diag(V) == 0)
        means[i] = np.where(is_exact, x, mean + (x - mean)[seen] @ gain)
        S = T - T[:, seen] @ gain
        score_variances[i] = np.maximum((W @ S * W).sum(axis=1), 0)
    return means, score_variances


def logistic(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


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
