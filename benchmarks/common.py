"""Data, timing and table printing for the benchmarks."""

import time
import warnings
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

PAPER = """
param alpha: nonnegative = 0.2
param Sigma: covariance
let size(d) = mahalanobis(d, Sigma)
discount f(d) = alpha * size(d) if size(d) <= 1 else inf
"""


def classes(rows, features, seed=0):
    """Two correlated Gaussian classes, and the noise variances that go with them."""
    random = np.random.default_rng(seed)
    y = random.choice([-1.0, 1.0], rows)
    centre = random.normal(size=features)
    centre *= 1.2 / np.linalg.norm(centre)
    mixing = np.eye(features) + 0.3 * random.normal(size=(features, features)) / np.sqrt(features)
    X = np.empty((rows, features))
    for start in range(0, rows, 20_000):
        part = y[start : start + 20_000, None]
        X[start : start + 20_000] = (random.normal(size=(len(part), features)) + part * centre) @ mixing
    return X, y, np.where(np.arange(features) < 0.4 * features, 0.4, 0.1) ** 2


def targets(X, seed=1):
    """A linear target with heavy-tailed residuals."""
    random = np.random.default_rng(seed)
    return X @ random.normal(size=X.shape[1]) / np.sqrt(X.shape[1]) + random.standard_t(4, len(X))


def few_matter(rows, features, regression=False, seed=0):
    """Independent features, of which the first 20 bear on the target."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features))
    signal = X[:, :20].sum(axis=1) / 3 + random.normal(size=rows)
    return X, signal if regression else np.sign(signal)


def words(rows, features, seed=0):
    """Texts of 50 words with Zipf's frequencies, as rows of length 1."""
    random = np.random.default_rng(seed)
    frequency = 1 / np.arange(10, features + 10)
    columns = random.choice(features, 50 * rows, p=frequency / frequency.sum())
    X = normalize(
        sparse.csr_matrix((np.ones(50 * rows), (np.arange(50 * rows) // 50, columns)), (rows, features))
    )
    signal = X @ random.normal(size=features)
    return X, np.sign(signal - np.median(signal) + 0.3 * random.normal(size=rows))


@dataclass
class Timed:
    seconds: float
    result: object


def timed(work, repeats=3):
    """The quickest of a few runs; one run if it takes over two seconds."""
    best = None
    for _ in range(repeats):
        start = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = work()
        run = Timed(time.perf_counter() - start, result)
        best = run if best is None or run.seconds < best.seconds else best
        if run.seconds > 2:
            break
    return best


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))
