"""What `measured` buys, beside the plain fit, a robust one, orthogonal distance regression and boosted trees.

    python benchmarks/measured.py [--tables FOLDER] [--runs N] [NAME…]

FOLDER holds arsenate.csv, m-sigma.csv and quasars.csv.gz. The names are simulation, lines, quasars, uci and
speed.
"""

import argparse
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import odrpack
import pandas as pd
from common import classes, header, row, targets, timed
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import scale
from sklearn.utils.parallel import Parallel, delayed

import crc_compiler as crc
from crc_compiler.analysis import coefficients

SETTINGS = argparse.Namespace(tables=None, runs=200)
EXAMPLES = Path(__file__).parents[1] / "examples/data"
BARS = 'param sd: vector per row from "{}_err"\n'
MEASURED = BARS + "measured x ~ gaussian(sd^2)\n"
ROBUST = BARS + "param k: nonnegative = 1\ndiscount f(d) = indicator(norm(d / sd) <= k)\n"
TARGET_BARS = "param sy: nonnegative per row\nmeasured y ~ gaussian(sy^2)\n"
LINE = "regress squared\npenalty r(w) = 0\n"
SCATTER, NEW_ROWS, SPLITS = 0.5, 1000, 10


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


# Simulation

CORRELATIONS = 0.5 + 0.5 * np.eye(3)
LAWS = {
    "Gaussian": (lambda random, n: random.normal(size=(n, 1)), [2.0]),
    "skewed": (lambda random, n: random.exponential(size=(n, 1)) - 1, [2.0]),
    "three correlated": (
        lambda random, n: random.multivariate_normal(np.zeros(3), CORRELATIONS, n),
        [2, -1, 1],
    ),
}


def simulated(law, random, count):
    """The observed rows, their bars, the true targets, the observed ones, and their bars."""
    draw, slopes = LAWS[law]
    true = draw(random, count)
    bars, target_bars = 0.6 * random.lognormal(0, 0.5, true.shape), 0.5 * random.lognormal(0, 0.7, count)
    target = true @ slopes + 1 + SCATTER * random.normal(size=count)
    return random.normal(true, bars), bars, target, random.normal(target, target_bars), target_bars


def one_simulation(law, random):
    X, bars, _, y, sy = simulated(law, random, 300)
    new, new_bars, target, _, _ = simulated(law, random, NEW_ROWS)
    model = crc.CRCRegressor(MEASURED + TARGET_BARS + LINE).fit(X, y, sd=bars, sy=sy)
    plain, robust = crc.CRCRegressor(LINE).fit(X, y), crc.CRCRegressor(ROBUST + LINE).fit(X, y, sd=bars)
    trees = HistGradientBoostingRegressor(max_depth=3, max_iter=60).fit(np.hstack([X, bars]), y)
    beta = orthogonal(X, y, bars, sy)
    predictions = [model.predict(new, sd=new_bars), plain.predict(new), robust.predict(new)]
    predictions += [new @ beta[:-1] + beta[-1], trees.predict(np.hstack([new, new_bars]))]
    table, truth = coefficients(model, X, y, sd=bars, sy=sy)[:-1], LAWS[law][1]
    low, high = model.predict_interval(new, sd=new_bars)
    return (
        [model.coef_, plain.coef_, robust.coef_, beta[:-1]],
        [np.mean((predicted - target) ** 2) for predicted in predictions],
        ((table.lower <= truth) & (truth <= table.upper)).to_numpy(),
        np.mean((low <= target) & (target <= high)),
    )


def simulation():
    def listed(values, form=".2f"):
        return ", ".join(format(value, form) for value in np.atleast_1d(values))

    header("true x", "figure", "measured", "plain", "robust", "odrpack", "boosted trees", "target", "met")
    for law, (_, truth) in LAWS.items():
        runs = in_parallel(partial(one_simulation, law), SETTINGS.runs)
        slopes, squares, held, covered = (np.mean(part, axis=0) for part in zip(*runs, strict=True))
        error = np.std([run[0][0] for run in runs], axis=0, ddof=1) / np.sqrt(len(runs))
        ours = ", ".join(f"{mean:.3f} ± {e:.3f}" for mean, e in zip(slopes[0], error, strict=True))
        close = np.abs(slopes[0] / truth - 1).max() <= 0.02
        row(
            law,
            "mean slope",
            ours,
            *map(listed, slopes[1:]),
            "",
            f"{listed(truth, 'g')}, within 2%",
            met(close),
        )
        row("", "error of predictions (rms)", *map(listed, np.sqrt(squares)), "", "")
        for what, share in (("slopes", held), ("true targets", covered)):
            within = np.all((share >= 0.92) & (share <= 0.98))
            row("", f"{what} in their interval", listed(share, ".1%"), *[""] * 4, "92% to 98%", met(within))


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
        row(name, *(f"{value:.3f}" for value in values), 0.135, met(values[0] <= 0.135))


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
    header("100,000 × 20", "measured", "plain", "ratio", "target", "met", "peak memory / (rows × n × n)")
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
        row(loss, *times, f"{ratio:.0f}", 20, met(ratio <= 20), f"{peak / unit:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tables", type=Path)
    parser.add_argument("--runs", type=int, default=SETTINGS.runs)
    parser.parse_args(namespace=SETTINGS)
    warnings.simplefilter("ignore", crc.CRCWarning)
    for part in (speed, lines, quasars, uci, simulation):
        is_possible = SETTINGS.tables or part not in (lines, quasars)
        if is_possible and part.__name__ in (SETTINGS.names or [part.__name__]):
            part()
            print()
