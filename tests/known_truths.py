"""Tables whose true coefficients are known, and which bias the simpler corrections for errors."""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

BARS = "param sd: vector per row\nmeasured x ~ gaussian(sd^2)\n"
LINE, LOGIT = "regress squared\npenalty r(w) = 0", "classify logistic\npenalty r(w) = 0"


class Table(NamedTuple):
    spec: str
    X: np.ndarray
    y: np.ndarray
    per_row: dict
    truth: list  # the first coefficients

    @property
    def of_features(self):
        return {name: value for name, value in self.per_row.items() if name in ("sd", "below")}


def pair(random, rows, correlation=0.5):
    return random.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], rows)


def with_noise(random, loss, true, bars, y, truth):
    bars = np.broadcast_to(bars, true.shape)
    return Table(BARS + loss, random.normal(true, bars), y, {"sd": bars}, truth)


def confounder(random, rows=300):
    """A noisy exposure beside an exact column that has no effect, and eight idle ones."""
    true = random.normal(size=(rows, 10))
    true[:, 0] = random.normal(0.9 * true[:, 1], 0.436)
    return with_noise(random, LINE, true, 0.4 * np.eye(10)[0], random.normal(true[:, 0], 0.2), [1, 0])


def collinear(random, rows=300):
    """Five magnitudes, of which one difference matters."""
    true = random.normal(random.normal(size=(rows, 1)), 0.1, (rows, 5))
    return with_noise(random, LINE, true, 0.1, random.normal(true[:, 0] - true[:, 1], 0.05), [1, -1])


def percent_bars(random, rows=500):
    true = random.lognormal(0, 0.5, (rows, 1))
    X = random.normal(true, 0.2 * true)
    return Table(BARS + LINE, X, random.normal(2 * true[:, 0], 0.2), {"sd": 0.2 * abs(X)}, [2])


def counts(random, rows=500):
    X = random.poisson(true := random.gamma(4, 1.25, (rows, 1))).astype(float)
    return Table(BARS + LINE, X, random.normal(2 * true[:, 0]), {"sd": np.sqrt(X)}, [2])


def counted_targets(random, rows=500):
    y = random.poisson(2 * (X := random.uniform(1, 4, (rows, 1)))[:, 0]).astype(float)
    return Table("param sy per row\nmeasured y ~ gaussian(sy^2)\n" + LINE, X, y, {"sy": np.sqrt(y)}, [2])


def gaps_by_target(random, rows=1000):
    y = random.normal((X := pair(random, rows))[:, 0])
    X[random.random(rows) < expit(1.5 * y - 1.5), 0] = np.nan
    return Table("measured x\n" + LINE, X, y, {}, [1, 0])


def gaps_by_label(random, rows=2000):
    y = random.logistic((X := pair(random, rows))[:, 0]) > 1
    X[random.random(rows) < np.where(y, 0.6, 0.15), 0] = np.nan
    return Table("measured x\n" + LOGIT, X, y, {}, [1, 0])


def odds_ratio(random, rows=2000):
    true = random.normal(size=(rows, 1))
    return with_noise(random, LOGIT, true, 0.7, random.logistic(2 * true[:, 0]) > 1, [2])


def skewed_and_rare(random, rows=10_000):
    true = random.exponential(size=(rows, 1)) - 1
    return with_noise(random, LOGIT, true, 1.0, random.logistic(1.5 * true[:, 0]) > 4, [1.5])


def small_units(random, rows=200):
    """With the default penalty."""
    X = random.normal(0, 0.01, (rows, 1))
    return Table("measured x\nregress squared", X, random.normal(100 * X[:, 0], 0.3), {}, [100])


def limits(random, rows=500):
    """Half of the targets are upper limits, and a third of one feature."""
    y = random.normal((X := pair(random, rows))[:, 0])
    flags = {"below": np.less(X, [-0.5, -np.inf]), "faint": y < 0}
    spec = "param below: vector per row\nmeasured x upper limit below\n"
    spec += "param faint per row\nmeasured y upper limit faint\n"
    return Table(spec + LINE, np.where(flags["below"], -0.5, X), np.maximum(y, 0), flags, [1, 0])


def correlated_errors(random, rows=500):
    true, errors = random.normal(size=rows), 0.6 * pair(random, rows, 0.8)
    spec = BARS + "param sy per row\nmeasured y ~ gaussian(sy^2) covariance 0.8 * sd * sy\n" + LINE
    bars = {"sd": np.full((rows, 1), 0.6), "sy": np.full(rows, 0.6)}
    return Table(spec, (true + errors[:, 0])[:, None], random.normal(true + errors[:, 1], 0.3), bars, [1])


CASES = [
    confounder, collinear, percent_bars, counts, counted_targets, gaps_by_target, gaps_by_label, odds_ratio,
    skewed_and_rare, small_units, limits, correlated_errors,
]  # fmt: skip
