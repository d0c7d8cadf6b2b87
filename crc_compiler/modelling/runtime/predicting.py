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
    X = np.column_stack([np.asarray(X[n], float) for n in names]) if names and hasattr(X, "columns") else X
    X = np.ma.asarray(X.toarray() if hasattr(X, "toarray") else X, float).filled(np.nan)
    check(X.ndim == 2 and not np.isinf(X).any(), "X must be a table of finite or missing values")
    gaps, given = np.isnan(of_width(X, features)), dict(given)
    voids = {1: gaps.all(axis=1), 2: gaps}
    for name, bars in given.items():
        bars = in_order(bars, names)
        if np.shape(bars) == gaps.shape + gaps.shape[1:]:
            given[name] = np.where(gaps[:, :, None] | gaps[:, None, :], 0, bars)
        elif np.shape(bars) in (gaps.shape, gaps.shape[:1]) and len(X) != features:
            given[name] = np.where(voids[np.ndim(bars)], 1, np.asarray(bars, float))
        elif np.shape(bars) == gaps.shape:
            given[name] = np.where(gaps & np.isnan(bars := np.asarray(bars, float)), 1, bars)
        check(np.shape(bars) != (features,) or not 1 < features == len(X), f"give {name!r} as a table")
    return Values(table, given, X=X, names=names, features=features, kept=np.ones(len(X), bool))


def conditioned(X: Any, variances: Any, mean: Any, T: Any, W: Any) -> Any:
    """Each true row's mean m = mean + T(T + V)⁻¹(x − mean), and wᵀSw for each w, with S = T − T(T + V)⁻¹T."""
    means, unknown, units = np.empty(X.shape), np.empty((len(X), len(W))), np.sqrt(np.diag(T))
    for i, (x, V) in enumerate(zip(X, variances, strict=True)):
        V = V if np.ndim(V) == 2 else np.diag(V + np.zeros(len(x)))
        check(np.isfinite(V).all() and np.diag(V).min() >= 0, f"row {i} needs finite variances from 0")
        seen = ~np.isnan(x) & (units > 0)
        u = units[seen, None]
        gain = np.linalg.solve((T + V)[np.ix_(seen, seen)] / u / u.T, T[seen] / u) / u
        means[i] = np.where(~np.isnan(x) & (np.diag(V) == 0), x, mean + (x - mean)[seen] @ gain)
        unknown[i] = np.maximum((W @ (T - T[:, seen] @ gain) * W).sum(axis=1), 0)
    return means, unknown


def probabilities(scores: Any, variances: Any) -> Any:
    """The logistic function, averaged over each score's Gaussian error by the trapezoid rule."""
    scores = np.hstack([-scores, scores]) if scores.shape[1] == 1 else scores
    chances = np.exp(-np.logaddexp(0, -scores))
    for i in np.flatnonzero(deviations := np.sqrt(variances.mean(axis=1))):
        nodes = np.linspace(-9, 9, 41 + int(min(25 * deviations[i], 1e6)))
        density = np.exp(-(nodes**2) / 2)
        chances[i] = np.exp(-np.logaddexp(0, -scores[i, :, None] - deviations[i] * nodes)) @ density
    return (chances + 1e-300) / (chances + 1e-300).sum(axis=1, keepdims=True)


def student_width(level: float, freedom: float) -> Any:
    """The t within which ±t holds this share of Student's law. Its tail is summed in u = asinh(t)."""
    check(0 < level < 1, f"level must lie between 0 and 1, such as 0.95, but is {level!r}")
    u = np.linspace(40, 0, 400_001)
    density = np.exp(-(freedom + 1) / 2 * np.log1p(np.sinh(u) ** 2 / freedom)) * np.cosh(u)
    tail = np.cumsum(density) - density / 2
    return np.sinh(np.interp(1 - level, tail / tail[-1], u))
