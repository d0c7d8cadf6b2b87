"""Section VI of "Risk Sensitive Robust Support Vector Machines": its three tables, and Figures 1 and 2.

python examples/section6.py [--splits 30] [--jobs 1] [--out docs/figures]
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.model_selection import StratifiedKFold
from sklearn.utils.parallel import Parallel, delayed

import crc_compiler as crc
from crc_compiler.analysis import stress
from crc_compiler.errors import CRCWarning

HERE = Path(__file__).parent
SPEC = (HERE / "paper.crc").read_text(encoding="utf-8") + "\nnoise ~ ellipsoid(Sigma)\n"
PENALTIES = {"r = 0": "penalty r(w) = 0", "default r": ""}
# The diagonal of Σ on the first 40% of the features, and on the rest.
TABLES = {"breast_cancer": (16, 1), "ionosphere": (0.3, 0.0003), "sonar": (0.01, 0.00001)}
ALPHAS = [0, 0.1, 0.3, 1, 3, 10, np.inf]
ROBUST, PLAIN, TUNED = 0, len(ALPHAS) - 1, len(ALPHAS)  # positions in a split's results
THRESHOLDS = np.arange(50, 101, 5)
BLUE, ORANGE, GREY = "#1f6fb2", "#d9730d", "#6b7280"


def in_ellipsoid(random, rows, variances):
    direction = random.normal(size=(rows, len(variances)))
    radius = random.random((rows, 1)) ** (1 / len(variances))
    return direction / np.linalg.norm(direction, axis=1, keepdims=True) * radius * np.sqrt(variances)


def one_split(table, penalty, seed):
    """For each alpha and then the tuned one, in %: the test error, followed by the percentile performance."""
    frame = pd.read_csv(HERE / "data" / f"{table}.csv")
    X, y = frame.iloc[:, :-1].to_numpy(float), frame.iloc[:, -1].to_numpy(str)
    variances = np.where(np.arange(X.shape[1]) < round(0.4 * X.shape[1]), *TABLES[table])
    random = np.random.default_rng(seed)
    train, test = np.array_split(random.permutation(len(y)), 2)
    observed, labels = X[train] + in_ellipsoid(random, len(train), variances), y[train]
    spec = crc.compile(SPEC + PENALTIES[penalty])

    def fitted(rows):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CRCWarning)  # at alpha = 0 the best model may be a constant
            return [
                spec.estimator(alpha=a, Sigma=variances).fit(observed[rows], labels[rows]) for a in ALPHAS
            ]

    # alpha is tuned on the noisy training rows alone. Of equally good values, the middle one is taken.
    folds = StratifiedKFold(3, shuffle=True, random_state=seed).split(observed, labels)
    mistakes = sum(
        np.array([(model.predict(observed[held]) != labels[held]).sum() for model in fitted(kept)])
        for kept, held in folds
    )
    best = np.flatnonzero(mistakes == mistakes.min())
    results = [
        stress(model, X[test], y[test], scales=[1], seed=10_000 + seed) for model in fitted(slice(None))
    ]
    results.append(results[best[len(best) // 2]])
    return 100 * np.array([[*result.error, *result.percentile] for result in results])


def mean_and_error(values):
    return values.mean(axis=0), values.std(axis=0, ddof=1) / np.sqrt(len(values))


def band(ax, x, values, color, label):
    mean, error = mean_and_error(values)
    ax.plot(x, mean, "o-", color=color, markersize=3, label=label)
    ax.fill_between(x, mean - 2 * error, mean + 2 * error, color=color, alpha=0.15, linewidth=0)


def panels(rows, title):
    figure = Figure(figsize=(10.5, 2.7 * rows + 0.5), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    axes = figure.subplots(rows, len(TABLES), sharex=True)
    for ax, table in zip(axes[0], TABLES, strict=True):
        ax.set_title(table.replace("_", " "))
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def figure_1(results):
    figure, axes = panels(2, "Test error under noise, ± 2 standard errors")
    places = np.arange(len(ALPHAS))
    for (upper, lower), table in zip(axes.T, TABLES, strict=True):
        for penalty, color in zip(PENALTIES, (BLUE, ORANGE), strict=True):
            errors = results[table, penalty][:, :TUNED, 0]
            band(upper, places, errors, color, penalty)
            band(lower, places, errors - errors[:, [PLAIN]], color, penalty)
        lower.axhline(0, color=GREY, linewidth=0.8)
        lower.set_xticks(places, ["0\nrobust", *(f"{a:g}" for a in ALPHAS[1:-1]), "∞\nplain"])
        lower.set_xlabel("alpha")
    axes[0, 0].set_ylabel("error, %")
    axes[1, 0].set_ylabel("paired difference\nfrom the plain SVM, points")
    axes[0, 0].legend(frameon=False)
    return figure


def figure_2(results):
    figure, axes = panels(4, "Percentile performance, ± 2 standard errors")
    models = ((PLAIN, GREY, "plain"), (ROBUST, ORANGE, "robust"), (TUNED, BLUE, "tuned alpha"))
    for column, table in zip(axes.T, TABLES, strict=True):
        for (upper, lower), penalty in zip(column.reshape(2, 2), PENALTIES, strict=True):
            shares = results[table, penalty][:, :, 1:]
            for k, color, label in models:
                band(upper, THRESHOLDS, shares[:, k], color, label)
                band(lower, THRESHOLDS, shares[:, k] - shares[:, PLAIN], color, label)
        column[-1].set_xlabel("confidence threshold, %")
    for (upper, lower), penalty in zip(axes[:, 0].reshape(2, 2), PENALTIES, strict=True):
        upper.set_ylabel(f"{penalty}\ntest rows that reach it, %")
        lower.set_ylabel(f"{penalty}\npaired difference from plain")
    axes[0, 0].legend(frameon=False)
    return figure


def print_table(results):
    def paired(values):
        return "{:+.2f} ± {:.2f}".format(*mean_and_error(values))

    heads = [
        "table",
        "penalty",
        "alpha = 0",
        "1",
        "∞",
        "tuned",
        "1 − plain",
        "tuned − plain",
        "tuned − robust",
    ]
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    middle = ALPHAS.index(1)
    for (table, penalty), found in results.items():
        errors = found[:, :, 0].T
        means = [f"{errors[k].mean():.2f}" for k in (ROBUST, middle, PLAIN, TUNED)]
        gains = [paired(errors[a] - errors[b]) for a, b in ((middle, PLAIN), (TUNED, PLAIN), (TUNED, ROBUST))]
        print("|", " | ".join([table.replace("_", " "), penalty, *means, *gains]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--splits", type=int, default=30)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("."), help="the folder for the two figures")
    options = parser.parse_args()
    if options.splits < 2:
        parser.error("a standard error needs at least 2 splits")
    options.out.mkdir(parents=True, exist_ok=True)
    cases = [(table, penalty) for table in TABLES for penalty in PENALTIES]
    work = (delayed(one_split)(*case, seed) for case in cases for seed in range(options.splits))
    found = np.array(Parallel(options.jobs, verbose=1)(work))
    results = dict(zip(cases, np.split(found, len(cases)), strict=True))
    print_table(results)
    figure_1(results).savefig(options.out / "section6-error.png", dpi=100)
    figure_2(results).savefig(options.out / "section6-percentiles.png", dpi=100)


if __name__ == "__main__":
    main()
