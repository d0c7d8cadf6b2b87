"""What `measured` buys, beside least squares, the classical corrections, a robust fit and boosted trees.

    python benchmarks/measured.py [--tables FOLDER] [--runs N] [NAME…]

FOLDER holds arsenate.csv, m-sigma.csv and quasars.csv.gz. The names are truths, intervals, lines, quasars,
uci and speed.
"""

import argparse
import sys
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import odrpack
import pandas as pd
from common import classes, header, row, targets, timed
from scipy import optimize, stats
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import scale
from sklearn.utils.parallel import Parallel, delayed

import crc_compiler as crc
from crc_compiler.analysis import coefficients

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from known_truths import CASES, correlated_errors

SETTINGS = argparse.Namespace(tables=None, runs=100)
EXAMPLES = Path(__file__).parents[1] / "examples/data"
BARS = 'param sd: vector per row from "{}_err"\n'
MEASURED = BARS + "measured x ~ gaussian(sd^2)\n"
ROBUST = BARS + "param k: nonnegative = 1\ndiscount f(d) = indicator(norm(d / sd) <= k)\n"
TARGET_BARS = "param sy: nonnegative per row\nmeasured y ~ gaussian(sy^2)\n"
LINE = "regress squared\npenalty r(w) = 0\n"
SCATTER, NEW_ROWS, SPLITS, DRAWS = 0.5, 1000, 10, 25


def in_parallel(work, count):
    def quietly(seed):
        with warnings.catch_warnings(action="ignore", category=crc.CRCWarning):
            return work(np.random.default_rng(seed))

    return Parallel(-1)(delayed(quietly)(seed) for seed in range(count))


def with_bars(X, bars):
    names = [f"x{j}" for j in range(X.shape[1])]
    return pd.DataFrame(np.hstack([X, bars]), columns=[*names, *(f"{name}_err" for name in names)])


def orthogonal(X, y, bars, target_bars):
    """The slopes and the intercept. On one feature, this is York's line."""
    start = LinearRegression().fit(X, y)
    result = odrpack.odr_fit(
        lambda x, beta: beta[:-1] @ np.atleast_2d(x) + beta[-1], X.T.squeeze().copy(), y,
        np.append(start.coef_, start.intercept_), weight_x=bars.T.squeeze().copy() ** -2,
        weight_y=target_bars**-2, maxit=1000,
    )  # fmt: skip
    assert result.success, result.stopreason
    return result.beta


# Known truths


def least_squares(table):
    """Or plain logistic regression. On the complete rows, with limits for values."""
    whole = ~np.isnan(table.X).any(axis=1)
    peer = LogisticRegression(C=np.inf) if table.y.dtype == bool else LinearRegression()
    return np.ravel(peer.fit(table.X[whole], table.y[whole]).coef_)


def moments(table, correlation):
    """The method of moments; for labels, regression calibration with the same covariance."""
    X, bars = table.X - table.X.mean(axis=0), table.per_row["sd"]
    observed = X.T @ X / len(X)
    true = observed - np.diag((bars**2).mean(axis=0))
    if table.y.dtype == bool:
        return least_squares(table._replace(X=X @ np.linalg.solve(observed, true)))
    shared = correlation * (bars.T * table.per_row.get("sy", 0)).mean(axis=1)
    return np.linalg.solve(true, X.T @ table.y / len(X) - shared)


def tobit(table):
    """It takes the features' limits for values."""

    def deviance(point):
        z = (table.y - table.X @ point[:-2] - point[-2]) / np.exp(point[-1])
        return -np.where(
            table.per_row["faint"], stats.norm.logcdf(z), stats.norm.logpdf(z) - point[-1]
        ).mean()

    return optimize.minimize(deviance, np.zeros(table.X.shape[1] + 2)).x


def one_truth(case, random):
    """Each method's coefficients; whether our intervals hold the truth; and the labels' two means."""
    table = case(random)
    spec, X, y, per_row, truth = table
    model = crc.compile(spec).estimator().fit(X, y, **per_row)
    found = {"measured": np.ravel(model.coef_), "least squares": least_squares(table)}
    if "sd" in per_row:
        found["moments"] = moments(table, 0.8 * (case is correlated_errors))
    if "sd" in per_row and y.dtype != bool:  # an exact target needs a small bar, and an exact feature too
        bars = np.maximum(per_row["sd"], 1e-3), per_row.get("sy", np.full(len(y), 0.1 * y.std()))
        found["ODR"] = orthogonal(X, y, *bars)
    if "faint" in per_row:
        found["Tobit"] = tobit(table)
    ends = coefficients(model, X, y, draws=DRAWS, **per_row)[: len(truth)]
    rates = [np.nan] * 2
    if y.dtype == bool:
        new = case(random)
        rates = model.predict_proba(new.X, **new.of_features)[:, 1].mean(), new.y.mean()
    held = ((ends.lower <= truth) & (truth <= ends.upper)).to_numpy()
    return {name: values[: len(truth)] for name, values in found.items()}, held, rates


def listed(values, form=".2f"):
    return ", ".join(format(value, form).replace("-0.00", "0.00") for value in np.atleast_1d(values))


def truths():
    methods = ["measured", "least squares", "moments", "ODR", "Tobit"]
    header("table", "rows", "truth", *methods, "our intervals cover", "mean probability / rate")
    for case in CASES:
        example = case(np.random.default_rng(0))
        found, held, rates = zip(*in_parallel(partial(one_truth, case), SETTINGS.runs), strict=True)
        means = (listed(np.mean([run[m] for run in found], axis=0)) if m in found[0] else "" for m in methods)
        ours, rate = np.mean(rates, axis=0)
        row(
            case.__name__.replace("_", " "), f"{len(example.y):,}", listed(example.truth, "g"), *means,
            listed(np.mean(held, axis=0), ".0%"), "" if np.isnan(rate) else f"{ours / rate:.3f}",
        )  # fmt: skip


def simulated(random, count):
    """The observed rows, their bars, the true targets, the observed ones, and their bars."""
    true = random.normal(size=(count, 1))
    bars, target_bars = 0.6 * random.lognormal(0, 0.5, true.shape), 0.5 * random.lognormal(0, 0.7, count)
    target = random.normal(2 * true[:, 0] + 1, SCATTER)
    return random.normal(true, bars), bars, target, random.normal(target, target_bars), target_bars


def one_coverage(rows, random):
    X, bars, _, y, sy = simulated(random, rows)
    new, new_bars, target, _, _ = simulated(random, NEW_ROWS)
    model = crc.CRCRegressor(MEASURED + TARGET_BARS + LINE).fit(X, y, sd=bars, sy=sy)
    exact = random.normal(size=(NEW_ROWS, 1))
    pairs = [(model.predict_interval(new, sd=new_bars), target)]
    pairs.append((model.predict_interval(exact, sd=0), random.normal(2 * exact[:, 0] + 1, SCATTER)))
    return [np.mean((low <= true) & (true <= high)) for (low, high), true in pairs]


def intervals():
    header("training rows", "new rows with bars", "exact new rows")
    for rows in (20, 50, 300):
        shares = np.mean(in_parallel(partial(one_coverage, rows), 4 * SETTINGS.runs), axis=0)
        row(rows, *(f"{share:.1%}" for share in shares))


def met(condition):
    return "yes" if condition else "no"


# Real tables


def lines():
    header(
        "table", "measured", "its 95% interval", "scatter", "plain", "robust", "York", "within our interval"
    )
    for name, columns in (("arsenate", "aas se.aas aes se.aes"), ("m-sigma", "obsx errx obsy erry")):
        x, bars, y, sy = pd.read_csv(SETTINGS.tables / f"{name}.csv")[columns.split()].to_numpy().T
        X, bars = x[:, None], bars[:, None]
        model = crc.CRCRegressor(MEASURED + TARGET_BARS + LINE).fit(X, y, sd=bars, sy=sy)
        slope = coefficients(model, X, y, sd=bars, sy=sy).iloc[0]
        plain, robust = crc.CRCRegressor(LINE).fit(X, y), crc.CRCRegressor(ROBUST + LINE).fit(X, y, sd=bars)
        york = orthogonal(X, y, np.maximum(bars, 1e-6), np.maximum(sy, 1e-6))[0]
        others = (f"{value:.3f}" for value in (model.scatter_, plain.coef_[0], robust.coef_[0], york))
        interval = f"{slope.lower:.3f} to {slope.upper:.3f}"
        row(name, f"{slope.coef:.3f}", interval, *others, met(slope.lower < york < slope.upper))


def tuned_classifiers(X, bars, y, kept, grid):
    """Each method's probabilities for the other rows. Gaps are at the mean, one deviation wide, for ours."""
    gaps, centre, spread = np.isnan(X), np.nanmean(X[kept], axis=0), np.nanstd(X[kept], axis=0)
    filled, logistic = np.where(gaps, centre, X), partial(crc.CRCClassifier, standardize=True)
    trees = {"learning_rate": [0.03, 0.1], "max_depth": [2, 4]}
    methods = [
        (logistic(MEASURED + "classify logistic"), {"C": grid}, with_bars(X, bars)),
        (logistic("classify logistic"), {"C": grid}, filled),
        (
            logistic(ROBUST + "classify logistic"),
            {"C": grid, "k": [0.1, 0.5]},
            with_bars(filled, np.where(gaps, spread, bars)),
        ),
        (HistGradientBoostingClassifier(max_iter=200), trees, np.hstack([X, bars])),
    ]
    searches = ((GridSearchCV(m, axes, scoring="neg_log_loss", cv=3), rows) for m, axes, rows in methods)
    return [search.fit(rows[kept], y[kept]).predict_proba(rows[~kept])[:, 1] for search, rows in searches]


def chosen(y, size, random):
    rows = train_test_split(
        np.arange(len(y)), train_size=size, stratify=y, random_state=random.integers(2**31)
    )
    return np.isin(np.arange(len(y)), rows[0])


def one_quasar_split(table, random):
    X, bars = (table[[band + end for band in "ugriz"]].to_numpy() for end in ("", "_err"))
    y = (table.far == "yes").to_numpy()
    kept = chosen(y, 1500, random)
    return [log_loss(y[~kept], p) for p in tuned_classifiers(X, bars, y, kept, [1, 10, 100, 1000])]


def quasars():
    table = pd.read_csv(SETTINGS.tables / "quasars.csv.gz")
    losses = np.array(in_parallel(partial(one_quasar_split, table), SPLITS))
    header("log loss", "measured", "plain", "robust", "boosted trees", "target", "met")
    for name, values in (("mean", losses.mean(axis=0)), ("worst split", losses.max(axis=0))):
        row(name, *(f"{value:.3f}" for value in values), 0.125, met(values[0] <= 0.125))


def one_uci_split(X, y, harm, random):
    if harm == "noise":
        bars = 0.5 * random.lognormal(0, 1, X.shape)
        X = random.normal(X, bars)
    else:
        X, bars = np.where(random.random(X.shape) < 0.3, np.nan, X), np.zeros(X.shape)
    kept = chosen(y, 0.7, random)
    return [100 * np.mean((p > 0.5) != y[~kept]) for p in tuned_classifiers(X, bars, y, kept, [0.03, 0.3, 3])]


def uci():
    tables = {"diagnostic breast cancer": load_breast_cancer(return_X_y=True)}
    for name in ("breast_cancer", "ionosphere", "sonar"):
        frame = pd.read_csv(EXAMPLES / f"{name}.csv")
        tables[name.replace("_", " ")] = (
            frame.iloc[:, :-1].to_numpy(float),
            pd.factorize(frame.iloc[:, -1])[0],
        )
    header("error, %", "harm", "measured", "plain", "robust", "boosted trees", "measured − plain", "no worse")
    for name, (X, y) in tables.items():
        for harm in ("noise", "30% missing"):
            errors = np.array(
                in_parallel(partial(one_uci_split, scale(X[:, X.std(axis=0) > 0]), y, harm), SPLITS)
            )
            change = errors[:, 0] - errors[:, 1]
            mean, error = change.mean(), change.std(ddof=1) / np.sqrt(SPLITS)
            means = (f"{value:.1f}" for value in errors.mean(axis=0))
            row(name, harm, *means, f"{mean:+.1f} ± {error:.1f}", met(mean <= 2 * error))


def speed():
    random = np.random.default_rng(0)
    true, labels, _ = classes(100_000, 20)
    bars = 0.3 * random.lognormal(0, 0.5, true.shape)
    X, unit = random.normal(true, bars), true.nbytes * true.shape[1]
    header("100,000 × 20", "measured", "plain", "ratio", "peak memory / (rows × n × n)")
    for loss, y in (
        ("classify logistic", labels),
        ("classify hinge", labels),
        ("regress squared", targets(true)),
    ):
        fit = partial(crc.compile(MEASURED + loss).estimator().fit, X, y, sd=bars)
        ours, plain = timed(fit, 5), timed(partial(crc.compile(loss).estimator().fit, X, y), 5)
        tracemalloc.start()
        fit()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        ratio = ours.seconds / plain.seconds
        times = (f"{run.seconds:.2f} s" for run in (ours, plain))
        row(loss, *times, f"{ratio:.0f}", f"{peak / unit:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tables", type=Path)
    parser.add_argument("--runs", type=int, default=SETTINGS.runs)
    parser.parse_args(namespace=SETTINGS)
    warnings.simplefilter("ignore", crc.CRCWarning)
    for part in (speed, lines, quasars, uci, intervals, truths):
        is_possible = SETTINGS.tables or part not in (lines, quasars)
        if is_possible and part.__name__ in (SETTINGS.names or [part.__name__]):
            part()
            print()
