"""The hinge classifier, on every route, against the paper's programs and scikit-learn."""

from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC
from support import PAPER, ROOT, blobs, cases, fit, line, minimum, table, theorem_one

import crc_compiler as crc

TABLES = ["breast_cancer", "ionosphere", "sonar"]


def hinge_objective(X, y, w, b, g=0.0, C=1.0):
    return w @ w / 2 + C * np.maximum(1 - y * (X @ w + b) + g, 0).sum()


@pytest.mark.parametrize("name", TABLES)
def test_the_papers_model_is_theorem_one(name):
    X, y = table(name)
    sd = 0.5 * X.std(axis=0)
    expected = theorem_one(X, y, lambda i, s: cp.pos(cp.norm(cp.multiply(sd, s)) - 0.2))
    for method in ("direct", "screened"):
        model = fit(PAPER, X, y, method=method)
        w = model.coef_[0]
        recomputed = hinge_objective(X, y, w, model.intercept_[0], max(np.linalg.norm(sd * w) - 0.2, 0))
        assert model.objective_ == pytest.approx(expected, rel=1e-6)
        assert model.objective_ == pytest.approx(recomputed, rel=1e-10)
    program = crc.compile(PAPER).program(X, y)
    assert program.problem.solve(solver="CLARABEL") == pytest.approx(expected, rel=1e-6)
    assert program.w.value == pytest.approx(w, abs=2e-3)
    assert program.b.value == pytest.approx(model.intercept_[0], abs=1e-2)


@pytest.mark.parametrize("name", TABLES)
def test_the_ends_of_alpha_are_the_robust_and_the_plain_svm(name):
    X, y = table(name)
    peer = SVC(kernel="linear", tol=1e-9).fit(X, y)
    theirs = hinge_objective(X, y, peer.coef_[0], peer.intercept_[0])
    for model in (fit("", X, y), fit(PAPER, X, y, alpha=np.inf)):
        assert theirs * (1 - 1e-4) <= model.objective_ <= theirs * (1 + model.gap_ + 1e-12)
    w, b = cp.Variable(X.shape[1]), cp.Variable()
    margins = cp.multiply(y, X @ w + b) - cp.norm(cp.multiply(0.5 * X.std(axis=0), w))
    robust = minimum(cp.sum_squares(w) / 2 + cp.sum(cp.pos(1 - margins)))
    assert fit(PAPER, X, y, alpha=0).objective_ == pytest.approx(robust, rel=1e-6)


@pytest.mark.parametrize("method", ["direct", "screened"])
@pytest.mark.parametrize("name", TABLES)
def test_a_linear_discount_bounds_the_norm(name, method):
    X, y = table(name)
    w, b = cp.Variable(X.shape[1]), cp.Variable()
    expected = minimum(cp.sum(cp.pos(1 - cp.multiply(y, X @ w + b))), [cp.norm(w) <= 0.4])
    model = fit("discount f(d) = 0.4 * norm(d)\npenalty r(w) = 0", X, y, method=method)
    assert np.linalg.norm(model.coef_) <= 0.4 * (1 + 1e-14)
    assert model.objective_ == pytest.approx(expected, rel=1e-6)


def awkward(kind):
    X, y = blobs(1200, 6, apart=9 if "separable" in kind else 1.2)
    options = {"C": float(kind.split("=")[1])} if "C=" in kind else {}
    if kind == "duplicated":
        X, y = np.repeat(X[:40], 30, axis=0), np.repeat(y[:40], 30)
    elif kind == "constant column":
        X[:, 2] = 7
    elif kind == "offset":
        X += 1e9
    elif kind == "scales":
        X *= np.logspace(-3, 3, 6)
    elif kind == "singular":
        options["Sigma"] = (factor := np.random.default_rng(1).normal(size=(6, 2)) / 3) @ factor.T
    elif kind == "rare class":
        y = np.where(np.arange(len(y)) < 15, 1, -1)
    elif kind == "whole numbers":
        X = X.round()
    return X, y, options


@pytest.mark.parametrize("spec", [PAPER, PAPER + "penalty r(w) = 0"], ids=["ridge", "free"])
@pytest.mark.parametrize(
    "kind",
    ["duplicated", "separable", "constant column", "offset", "scales", "singular", "rare class",
     "whole numbers", "C=1e-6", "C=1e-3", "C=1e3", "C=1e6", "separable C=1e6"],
)  # fmt: skip
def test_the_routes_agree_on_awkward_data(kind, spec):
    X, y, options = awkward(kind)
    direct, screened = (fit(spec, X, y, method=method, **options) for method in ("direct", "screened"))
    assert screened.route_ == "screened"
    room = 1e-11 * len(y) * options.get("C", 1)
    assert screened.objective_ == pytest.approx(direct.objective_, rel=2e-6, abs=room)


@pytest.mark.parametrize("name, positive", [("letter", "H"), ("letter", "Z"), ("shuttle", "Rad.Flow")])
def test_the_routes_agree_on_larger_tables(name, positive):
    if not (path := Path(ROOT).parent / f"shared/data/larger/{name}.csv.gz").exists():
        pytest.skip("the larger tables are not here")
    frame = pd.read_csv(path, nrows=12_000)
    X, y = frame.iloc[:, :-1].to_numpy(float), frame["label"] == positive
    direct, screened = (fit(PAPER, X, y, method=method) for method in ("direct", "screened"))
    assert screened.objective_ == pytest.approx(direct.objective_, rel=2e-6)


@pytest.mark.parametrize("case", [c for c in cases("conjugates") if c["discount"]], ids=lambda c: c["id"])
def test_every_discount_trains(case):
    spec = f"discount f(d) = sum({case['f']})"
    X, y = blobs(150, max(case["dim"], 2) if case["dim"] == 1 else case["dim"], apart=2.5)
    X *= 3
    g = crc.compile(spec).regularizer
    direct, screened = (fit(spec, X, y, method=method) for method in ("direct", "screened"))
    w = direct.coef_[0]
    recomputed = hinge_objective(X, y, w, direct.intercept_[0], np.where(y > 0, g(w), g(-w)))
    assert direct.objective_ == pytest.approx(recomputed, rel=1e-7)
    assert screened.objective_ == pytest.approx(direct.objective_, rel=2e-6)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(-3, 3), st.floats(0, 1), st.sampled_from([1e-2, 1e-4]))
def test_the_gap_bounds_the_distance_to_the_optimum(seed, exponent, alpha, tol):
    X, y = blobs(500, 4, seed)
    options = {"C": 10**exponent, "alpha": alpha}
    best = fit(PAPER, X, y, method="direct", tol=1e-8, **options).objective_
    rough = fit(PAPER, X, y, method="screened", tol=tol, **options)
    assert rough.objective_ - best <= (rough.gap_ + 1e-9) * rough.objective_


@pytest.mark.parametrize(
    "loss", ["classify hinge", "classify logistic", "regress pinball(0.8)", "regress huber(1)"]
)
@pytest.mark.parametrize(
    "discount", [PAPER, "discount f(d) = 2 * norm(d)\n", ""], ids=["paper", "bound", "none"]
)
def test_wide_and_sparse_data_match_the_direct_route(loss, discount):
    X, y = (line if "regress" in loss else blobs)(70, 200)
    X = sparse.csr_array(X * (np.abs(X) > 1))
    wide = fit(discount + loss, X, y, method="newton")
    direct = fit(discount + loss, X.toarray(), y, method="direct")
    assert (wide.route_, direct.route_) == ("newton", "direct")
    assert wide.objective_ == pytest.approx(direct.objective_, rel=2e-6)


def test_a_weight_of_zero_imposes_nothing():
    X, y = blobs(60, 2)
    sd, weights = np.full(X.shape, 0.1), np.ones(60)
    sd[0], weights[0] = np.inf, 0
    spec = "param sd: vector per row\ndiscount f(d) = norm(d / sd)"
    kept = fit(spec, X[1:], y[1:], {"sd": sd[1:]})
    assert fit(spec, X, y, {"sd": sd, "sample_weight": weights}).objective_ == pytest.approx(kept.objective_)


@pytest.mark.parametrize(
    "spec, shuffle, cause",
    [
        ("discount f(d) = indicator(norm(d) <= 50)", False, "discount is so strict"),
        ("penalty r(w) = 1000 * norm(w, 1)", False, "penalty is so strong"),
        ("discount f(d) = indicator(norm(d) <= 0.01)", True, "no line separates"),
    ],
)
def test_a_constant_model_names_its_cause(spec, shuffle, cause):
    X, y = blobs(300, 2)
    y = np.where(np.arange(300) % 9 == 0, 1, -1) if shuffle else y
    with pytest.warns(crc.CRCWarning, match=cause):
        assert not crc.compile(spec).estimator().fit(X, y).coef_.any()


@pytest.mark.parametrize("method", ["direct", "screened"])
@pytest.mark.parametrize(
    "spec, message",
    [
        ("penalty r(w) = -1000 * w[0]", "no optimum"),
        ("classify logistic\npenalty r(w) = 0", "no optimum"),
        ("discount f(d) = norm(d)\npenalty r(w) = indicator(w >= 5)", "no model meets"),
    ],
)
def test_a_problem_without_an_optimum_says_so(spec, message, method):
    with pytest.raises(crc.SolveError, match=message):
        crc.compile(spec).estimator(method=method).fit(*blobs(200, 2, apart=9))


def test_running_out_of_time_gives_an_honest_gap():
    X, y = blobs(3000, 8)
    with pytest.warns(ConvergenceWarning, match="max_time"):
        hurried = crc.compile(PAPER).estimator(max_time=1e-9).fit(X, y)
    assert hurried.objective_ - fit(PAPER, X, y).objective_ <= hurried.gap_ * hurried.objective_


@pytest.mark.parametrize("solver", ["SCS", "CLARABEL"])
def test_other_solvers_are_certified_too(solver):
    X, y = blobs(80, 3)
    assert fit(PAPER, X, y, solver=solver, tol=1e-5).objective_ == pytest.approx(
        fit(PAPER, X, y).objective_, rel=1e-5
    )
    with pytest.raises(crc.SolveError, match="NOPE"):
        fit(PAPER, X, y, solver="NOPE")


def test_a_path_equals_separate_fits():
    X, y = blobs(3000, 5)
    alphas = [0, 0.1, 0.2, 0.5, np.inf]
    path = crc.compile(PAPER).estimator().path(X, y, "alpha", alphas)
    separate = [fit(PAPER, X, y, alpha=alpha).objective_ for alpha in alphas]
    assert [model.objective_ for model in path] == pytest.approx(separate, rel=2e-6)


def test_verbose_shows_passes_rows_and_gap(capsys):
    fit(PAPER, *blobs(2000, 3), verbose=True)
    assert "rows kept, gap" in capsys.readouterr().err.splitlines()[-1]
