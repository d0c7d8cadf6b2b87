"""Training time as a ratio to a peer in the same run.

    python benchmarks/speed.py [--tables FOLDER] [--patience SECONDS] [NAME…]

FOLDER holds letter.csv.gz and shuttle.csv.gz, each with a last column `label`. A peer that needs longer
than the patience is stopped, and its time is shown as a lower bound.
"""

import argparse
import multiprocessing
import time
import tracemalloc
from functools import partial
from pathlib import Path
from unittest import mock

import cvxpy as cp
import numpy as np
import pandas as pd
from common import PAPER, Timed, classes, few_matter, header, row, targets, timed, words
from scipy import sparse
from sklearn import linear_model, svm
from sklearn.metrics import mean_poisson_deviance
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import scale

import crc_compiler as crc

SETTINGS = argparse.Namespace(tables=None, patience=30.0)
ACCURACY = 1e-6
BALL = "discount f(d) = indicator(norm(d) <= 0.1)\n"
L1 = "penalty r(w) = norm(w, 1)"
BARS = "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 1)"


def ours(spec, X, y, fit_values=None, **options):
    estimator = crc.compile(spec).estimator(**options)
    return timed(lambda: estimator.fit(X, y, **(fit_values or {})))


def report(work, mine, peer, theirs, target=np.inf):
    """`theirs.result` describes what the peer reached; None if it was stopped."""
    model, stopped = mine.result, theirs.result is None
    ratio = mine.seconds / theirs.seconds
    verdict = "yes" if ratio <= target and model.gap_ <= ACCURACY else "not shown" if stopped else "**no**"
    row(
        work,
        f"{mine.seconds:.2f} s",
        f"{model.objective_:.7g} (gap {model.gap_:.0e})",
        peer,
        f"{'> ' * stopped}{theirs.seconds:.3g} s",
        theirs.result or "stopped",
        f"{'< ' * stopped}{ratio:.2g}",
        f"{target:.2g}" if target < np.inf else "–",
        verdict if target < np.inf else "–",
    )


def patiently(work):
    """Run a peer in a process that can be stopped."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    process = context.Process(target=lambda: results.put(timed(work)))
    process.start()
    process.join(SETTINGS.patience + 0.5)
    if process.is_alive():
        process.kill()
        return Timed(SETTINGS.patience, None)
    return results.get(timeout=5)


def to_accuracy(solvers, objective, optimum):
    """The quickest peer at the loosest tolerance that reaches our accuracy; else the last that was tried.

    One that never reaches it is charged the time that it took, which flatters it.
    """
    runs = []
    for name, solve in solvers.items():
        for tol in 10.0 ** -np.arange(1, 9):
            run = patiently(lambda solve=solve, tol=tol: objective(solve(tol)))
            excess = np.inf if run.result is None else run.result / optimum - 1
            if excess <= ACCURACY or run.seconds > SETTINGS.patience / 4:
                break
        described = None if run.result is None else f"{run.result:.7g} ({max(excess, 0):.0e} above)"
        runs.append((excess > ACCURACY, run.seconds, name, Timed(run.seconds, described)))
    return min(runs, key=lambda run: run[:2])[2:]


LOSSES = {
    "classify hinge": ({"name": "svm"}, partial(svm.LinearSVC, loss="hinge"), lambda m: np.maximum(1 - m, 0)),
    "regress pinball(0.9)": ({"name": "QR", "qt": 0.9}, None, lambda r: np.maximum(0.9 * r, -0.1 * r)),
    "regress eps_insensitive(0.1)": (
        {"name": "svr", "epsilon": 0.1},
        partial(svm.LinearSVR, epsilon=0.1),
        lambda r: np.maximum(abs(r) - 0.1, 0),
    ),
    "regress huber(1)": (
        {"name": "huber", "tau": 1.0},
        None,
        lambda r: np.where(abs(r) < 1, r * r / 2, abs(r) - 0.5),
    ),
    "classify logistic": (None, linear_model.LogisticRegression, lambda m: np.logaddexp(0, -m)),
    "classify squared_hinge": (None, svm.LinearSVC, lambda m: np.maximum(1 - m, 0) ** 2),
}


def against_plain(work, loss, X, y, Sigma, target):
    """The peers penalise the intercept, so both sides get a column of ones in its place."""
    from rehline import plqERM_Ridge

    X, spec = np.column_stack([X, np.ones(len(X))]), f"{loss}\nintercept false"
    rehline, liblinear, value = LOSSES[loss]
    solvers = {}
    if rehline:
        solvers["ReHLine"] = lambda tol: plqERM_Ridge(rehline, C=1.0, tol=tol, max_iter=10**7).fit(X, y).coef_
    if liblinear:
        solvers[getattr(liblinear, "func", liblinear).__name__] = lambda tol: np.ravel(
            liblinear(fit_intercept=False, tol=tol, max_iter=10**7).fit(X, y).coef_
        )

    def objective(w):
        return w @ w / 2 + value(y - X @ w if "regress" in loss else y * (X @ w)).sum()

    optimum = ours(spec, X, y, tol=1e-8).result.objective_
    # These losses keep w so small that the usual discount would be flat at the optimum.
    alpha = 0.05 if "huber" in loss or "squared" in loss else 0.2
    mine = ours(PAPER + spec, X, y, Sigma=np.append(Sigma, 0), alpha=alpha)
    report(work, mine, *to_accuracy(solvers, objective, optimum), target)
    return mine


def losses():
    X, y, Sigma = classes(100_000, 50)
    for loss in LOSSES:
        target = 1 if LOSSES[loss][0] else 2
        against_plain(
            f"{loss.split()[1]}, 100,000 × 50", loss, X, targets(X) if "regress" in loss else y, Sigma, target
        )


def tables():
    if SETTINGS.tables is None:
        return
    letter, shuttle = (pd.read_csv(SETTINGS.tables / f"{name}.csv.gz") for name in ("letter", "shuttle"))
    tasks = {"A–M": letter.label <= "M", "Z": letter.label == "Z", "H": letter.label == "H"}
    tasks["shuttle"] = shuttle.label == shuttle.label.mode()[0]
    for scaled in ("raw", "standardised"):
        runs = {}
        for name, positive in tasks.items():
            X = (shuttle if name == "shuttle" else letter).iloc[:, :-1].to_numpy(float)
            X = X if scaled == "raw" else (X - X.mean(axis=0)) / X.std(axis=0)
            y = np.where(positive, 1.0, -1.0)
            runs[name] = against_plain(
                f"{name}, {scaled}", "classify hinge", X, y, (0.2 * X.std(axis=0)) ** 2, 2
            )
        report(f"H, {scaled}", runs["H"], "our Z", Timed(runs["Z"].seconds, "–"), 2)


def million():
    X, y, Sigma = classes(1_000_000, 50)
    w, mine = np.ones(50), ours(PAPER, X, y, Sigma=Sigma)
    report("hinge, 1,000,000 × 50", mine, "one `X @ w`", Timed(timed(lambda: X @ w, 10).seconds, "–"), 25)
    tracemalloc.start()
    mine.result.fit(X, y)
    peak = 1 + tracemalloc.get_traced_memory()[1] / X.nbytes
    tracemalloc.stop()
    row("its peak memory", "", "", "the data", "", "", f"{peak:.2f}", 1.5, "yes" if peak < 1.5 else "**no**")


def written_out(X, y, regularizer, by_row=False):
    """The program as one would write it in cvxpy; `regularizer` takes w."""
    w, b, slack = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(y), nonneg=True)
    if by_row:
        rows = [
            label * (x @ w + b) - regularizer(w) >= 1 - xi for x, label, xi in zip(X, y, slack, strict=True)
        ]
    else:
        reach = cp.Variable((g := regularizer(w)).shape)
        rows = [cp.multiply(y, X @ w + b) - reach >= 1 - slack, g <= reach]
    problem = cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + cp.sum(slack)), rows)
    return f"{problem.solve(solver='CLARABEL'):.7g}"


def paper_regularizer(Sigma):
    return lambda w: cp.pos(cp.norm(cp.multiply(np.sqrt(Sigma), w)) - 0.2)


def with_rsome(X, y, Sigma):
    import ecos
    from rsome import eco_solver, norm, ro, sumsqr

    model = ro.Model()
    w, b, slack = model.dvar(X.shape[1]), model.dvar(), model.dvar(len(y))
    d, size = model.rvar(X.shape[1]), model.rvar()
    model.min(0.5 * sumsqr(w) + slack.sum())
    worst = y * (X @ w + b) - y * (d @ w) + 0.2 * size >= 1 - slack
    model.st(worst.forall(norm(Sigma**-0.5 * d) <= size, size <= 1), slack >= 0)
    with mock.patch("ecos.solve", partial(ecos.solve, verbose=False)):  # RSOME has no switch for it
        model.solve(eco_solver, display=False)
    return f"{model.get():.7g}"


def small():
    X, y, Sigma = classes(1000, 30)
    ours(PAPER, X, y, Sigma=Sigma)  # imports aside; each text below is new, so it is derived anew
    mine = timed(lambda: crc.compile(f"{PAPER}# {time.perf_counter()}").estimator(Sigma=Sigma).fit(X, y))
    by_row = timed(lambda: written_out(X, y, paper_regularizer(Sigma), by_row=True))
    report("text to result, 1,000 × 30", mine, "cvxpy, a constraint a row", by_row, 1 / 30)
    report("the same", mine, "RSOME with ECOS", timed(lambda: with_rsome(X, y, Sigma)), 1 / 30)


def hoisted():
    X, y, Sigma = classes(100_000, 50)
    theirs = timed(lambda: written_out(X, y, paper_regularizer(Sigma)))
    report("hinge, 100,000 × 50", ours(PAPER, X, y, Sigma=Sigma), "cvxpy, hoisted", theirs, 1 / 100)


def error_bars():
    runs = []
    for rows in (100_000, 10_000):
        X, y, Sigma = classes(rows, 30)
        sd = np.sqrt(Sigma) * np.random.default_rng(2).uniform(0.5, 1.5, X.shape)
        runs.append(ours(BARS, X, y, {"sd": sd}))
    theirs = timed(lambda: written_out(X, y, lambda w: cp.norm(cp.multiply(sd, w[None]), axis=1)))
    report("error bars, 10,000 × 30", runs[1], "cvxpy, vectorised", theirs, 1 / 20)
    report("error bars, 100,000 × 30", runs[0], "our 10,000", Timed(runs[1].seconds, "–"), 15)


def wide():
    X, y, Sigma = classes(200, 5000)
    theirs = timed(lambda: written_out(X, y, paper_regularizer(Sigma)))
    report("wide, 200 × 5,000", ours(PAPER, X, y, Sigma=Sigma), "cvxpy, hoisted", theirs, 1)


def thin():
    random = np.random.default_rng(0)
    X = sparse.random_array((50_000, 20_000), density=0.002, rng=random, data_sampler=random.normal).tocsr()
    y = np.sign(X @ random.normal(size=20_000) + 3 * random.normal(size=50_000))
    Sigma = np.full(20_000, 0.01**2)
    mine = ours(PAPER, X, y, Sigma=Sigma)
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
    peer = timed(lambda: svm.LinearSVC(loss="hinge").fit(X, y) and "its defaults")
    report("sparse, 50,000 × 20,000", mine, "LinearSVC", peer, 1)
    SETTINGS.patience, usual = max(SETTINGS.patience, 1.1 * mine.seconds), SETTINGS.patience
    theirs = patiently(lambda: written_out(X, y, paper_regularizer(Sigma)))
    SETTINGS.patience = usual
    report("the same", mine, "cvxpy, hoisted", theirs, 1)


def kernel():
    X, y, _ = classes(5000, 50)
    mine = ours("discount f(d) = indicator(norm(d) <= 0.05)\nkernel rbf(0.02)", X, y)
    theirs = timed(lambda: svm.SVC(gamma=0.02).fit(X, y) and "tol 1e-3")
    report("RBF, 5,000 × 50", mine, "SVC", theirs, 10)


def sparsity():
    cases = {
        "lasso, 500 × 5,000": (
            f"param C = 0.02\nregress squared\n{L1}",
            few_matter(500, 5000, regression=True),
            linear_model.Lasso(0.05, tol=1e-8),
            4,
        ),
        "elastic net, 5,000 × 1,000": (
            f"param C = 0.01\nregress squared\n{L1} + norm(w)^2 / 2",
            few_matter(5000, 1000, regression=True),
            linear_model.ElasticNet(0.02, tol=1e-8),
            4,
        ),
        "l1 logistic, sparse, 3,000 × 5,000": (
            f"classify logistic\n{L1}",
            words(3000, 5000),
            linear_model.LogisticRegression(l1_ratio=1, solver="liblinear", tol=1e-6),
            5,
        ),
    }
    for work, (spec, (X, y), peer, target) in cases.items():
        mine, theirs = ours(spec, X, y), timed(partial(peer.fit, X, y))
        used = [np.count_nonzero(run.result.coef_) for run in (mine, theirs)]
        theirs = Timed(theirs.seconds, f"{used[1]} weights")
        report(f"{work}: {used[0]} weights", mine, type(peer).__name__, theirs, target)


def neighbours():
    """Models one step away from the headline ones, each beside that one."""
    box, bars = "discount f(d) = indicator(abs(d) <= {})", "param sd: vector per row = 0.1 * abs(row.x)\n"
    ellipsoids = bars + "discount f(d) = indicator(norm(d / sd) <= 1)"
    huber = bars + "discount f(d) = huber(norm(d / sd), 1)"
    cvar = bars + "risk rho(X) = cvar(X, 0.9)\nnoise ~ "
    cases = [
        ("box, 2,000 × 500", box.format(0.02), few_matter(2000, 500), "ball", BALL, 3),
        (
            "box, sparse, 3,000 × 5,000",
            box.format(5e-4),
            words(3000, 5000),
            "ball",
            BALL.replace("0.1", "0.01"),
            3,
        ),
        ("ellipsoids by row, 1,000 × 300", ellipsoids, few_matter(1000, 300), "ball", BALL, 3),
        ("Huber by row, 30,000 × 20", huber, few_matter(30_000, 20), "ellipsoids", ellipsoids, 2),
        (
            "cvar by row, uniform, 200 × 10",
            cvar + "uniform(sd)",
            few_matter(200, 10),
            "Gaussian",
            cvar + "gaussian(sd^2)",
            30,
        ),
    ]
    for work, spec, (X, y), name, other, target in cases:
        theirs = ours(other, X, y)
        report(
            work,
            ours(spec, X, y),
            f"our {name}",
            Timed(theirs.seconds, f"{theirs.result.objective_:.7g}"),
            target,
        )


def letters():
    if SETTINGS.tables is None:
        return
    table = pd.read_csv(SETTINGS.tables / "letter.csv.gz")
    X, y = table.iloc[:, :-1].to_numpy(float), table.label.to_numpy(str)
    peer, robust = (
        svm.SVC(gamma=0.1, tol=1e-6),
        BALL.replace("0.1", "0.01") + "kernel rbf(0.1) in feature space",
    )
    for work, spec, rows, labels, other in (
        ("RBF, 10,000 letters", robust, 10_000, y < "N", peer),
        ("RBF, 2,000 letters in 26 classes", "kernel rbf(0.1)", 2000, y, OneVsRestClassifier(peer)),
    ):
        data = scale(X[:rows]), labels[:rows]
        theirs = Timed(timed(partial(other.fit, *data)).seconds, "tol 1e-6")
        report(work, ours(spec, *data), "SVC", theirs, 3)


def joint():
    if SETTINGS.tables is not None:
        table = pd.read_csv(SETTINGS.tables / "letter.csv.gz")[:15_000]
        X, y, ball = (
            scale(table.iloc[:, :-1].to_numpy(float)),
            table.label.to_numpy(str),
            BALL.replace("0.1", "0.25"),
        )
        peer = linear_model.LogisticRegression(tol=1e-6, max_iter=10_000)
        theirs = timed(lambda: peer.fit(X, y) and "tol 1e-6")
        report("softmax, 15,000 letters", ours("classify logistic", X, y), "LogisticRegression", theirs, 2)
        report(
            "the same, with a ball", ours(ball + "classify logistic", X, y), "LogisticRegression", theirs, 5
        )
        theirs = timed(lambda: svm.LinearSVC(multi_class="crammer_singer").fit(X, y) and "its defaults")
        report(
            "joint hinge with a ball, 15,000 letters",
            ours(ball, X, y),
            "LinearSVC, Crammer–Singer",
            theirs,
            1,
        )
    random = np.random.default_rng(0)
    y = np.arange(26_000) % 260
    X = 0.3 * (random.normal(size=(26, 50))[y % 26] + random.normal(size=(260, 50))[y]) + random.normal(
        size=(len(y), 50)
    )
    for loss in ("logistic", "hinge"):
        few = ours(f"classify {loss}", X, y % 26)
        theirs = Timed(few.seconds, f"{few.result.objective_:.7g}")
        mine = ours(f"classify {loss}", X, y, max_time=25 * few.seconds)
        report(f"{loss}, 260 classes, 26,000 × 50", mine, "our 26 classes", theirs, 20)


def path():
    X, y, Sigma = classes(100_000, 50)
    alphas, estimator = np.linspace(0.01, 0.3, 20), crc.CRCClassifier(PAPER, Sigma=Sigma)
    mine = timed(lambda: estimator.path(X, y, "alpha", alphas)[-1])
    theirs = timed(lambda: [f"{estimator.set_params(alpha=a).fit(X, y).objective_:.7g}" for a in alphas][-1])
    report("path of 20 alphas, 100,000 × 50", mine, "20 of our fits", theirs, 1 / 3)


def samples():
    X, y, _ = classes(100_000, 20)
    draws, plain = 0.1 * np.random.default_rng(3).standard_t(4, (10_000, 20)), ours("", X, y)
    for risk in ("cvar(X, 0.9)", "entropic(X, 2)"):
        mine = ours(f"param D: matrix\nrisk rho(X) = {risk}\nnoise ~ samples(D)", X, y, D=draws)
        theirs = Timed(plain.seconds, f"{plain.result.objective_:.7g}")
        report(f"{risk}, 10,000 samples, 100,000 × 20", mine, "ours, no discount", theirs, 5)


def constant():
    """Fits whose best model is a constant, against the same spec on a target that a line can fit."""
    X, y, Sigma = classes(100_000, 20)
    random, target = np.random.default_rng(4), targets(X)
    sd = {"sd": np.sqrt(Sigma) * random.uniform(0.5, 1.5, X.shape)}
    cases = {
        "70% zeros, absolute loss": (
            BALL + "regress absolute",
            target * (random.random(len(y)) < 0.3),
            target,
            None,
        ),
        "a 1% class, error bars": (BARS, random.random(len(y)) < 0.01, y, sd),
    }
    for name, (spec, hard, easy, own) in cases.items():
        theirs = Timed(ours(spec, X, easy, own).seconds, "–")
        report(f"{name}, 100,000 × 20", ours(spec, X, hard, own), "ours, a usual target", theirs)


RISKS = {
    "cvar(X, 0.5) over rows": "risk rho(X) = cvar(X, 0.5) over rows",
    "entropic over rows": "risk rho(X) = entropic(X, 1) over rows",
    "a χ² ball over rows": "divergence alpha(Q) = indicator(E[(Q - 1)^2] <= 0.3) over rows",
    "a KL ball over rows": "divergence alpha(Q) = indicator(kl(Q) <= 0.1) over rows",
    "the worst of 20 groups": "risk rho(X) = worst(X) over groups",
}


def risks():
    for rows in (100_000, 10_000):
        X, y, _ = classes(rows, 50)
        mean = ours("classify logistic", X, y)
        for name, risk in RISKS.items():
            spec, groups = (
                f"{risk}\nclassify logistic",
                {"groups": np.arange(rows) % 20} if "groups" in risk else {},
            )
            work, mine = f"{name}, {rows:,} × 50", ours(spec, X, y, groups)
            if rows > 10_000:
                report(work, mine, "ours, the mean", Timed(mean.seconds, f"{mean.result.objective_:.7g}"), 5)
            else:
                report(work, mine, "cvxpy", patiently(partial(by_cvxpy, spec, X, y, groups)), 0.01)


def by_cvxpy(spec, X, y, groups):
    try:
        return f"{crc.compile(spec).program(X, y, **groups).problem.solve('CLARABEL'):.7g}"
    except cp.SolverError:
        return "failed"


def counts():
    X, _, _ = classes(100_000, 50)
    y = np.random.default_rng(1).poisson(np.exp(0.5 + X @ np.random.default_rng(2).normal(size=50) / 10))
    mine = ours("regress poisson", X, y)

    def solve(tol):
        return linear_model.PoissonRegressor(alpha=1 / len(y), tol=tol, max_iter=10_000).fit(X, y)

    def objective(peer):
        return (peer.coef_ @ peer.coef_ + len(y) * mean_poisson_deviance(y, peer.predict(X))) / 2

    report(
        "poisson, 100,000 × 50",
        mine,
        *to_accuracy({"PoissonRegressor": solve}, objective, mine.result.objective_),
        2,
    )


def auto():
    for rows, features in ((100, 5), (400, 10), (300, 60), (1000, 30), (1000, 100), (100, 200), (1000, 200)):
        X, y, Sigma = classes(rows, features)
        runs = {method: ours(PAPER, X, y, Sigma=Sigma, method=method) for method in ("direct", "newton")}
        best = min(runs.values(), key=lambda run: run.seconds)
        mine = ours(PAPER, X, y, Sigma=Sigma)
        report(f"auto, {rows:,} × {features}", mine, best.result.route_, Timed(best.seconds, "–"), 1.5)


def larger():
    from larger_than_memory import fits

    for work, mine, theirs in fits():
        report(work, mine, "one `X @ w` in Dask", theirs)


WORK = [losses, tables, million, small, hoisted, error_bars, wide, thin, kernel, path, samples]
WORK += [sparsity, neighbours, letters, joint, constant, risks, counts, auto, larger]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(work.__name__ for work in WORK)}")
    parser.add_argument("--tables", type=Path)
    parser.add_argument("--patience", type=float)
    parser.parse_args(namespace=SETTINGS)
    header("work", "ours", "our objective", "peer", "its time", "its objective", "ratio", "target", "met")
    for work in WORK:
        if work.__name__ in SETTINGS.names or not SETTINGS.names:
            work()
