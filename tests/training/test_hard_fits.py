"""Valid models that strain the scaling, the screening or the grouping of rows."""

import cvxpy as cp
import numpy as np
import pytest
from crossings import verdict
from scipy import sparse
from scipy.special import softmax
from sklearn.datasets import load_digits
from support import PAPER, blobs, fit, line, table, theorem_one

BARS = "param sd: vector per row\n"


@pytest.mark.parametrize("seed", range(24))
def test_a_random_spec_against_cvxpy(seed):
    found = verdict(seed)
    assert found.kind == "certified", found.remark


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_columns_of_mostly_tiny_cells(form):
    X, y = blobs(300, 10)
    shares = softmax(30 * X, axis=1)
    rounded = fit(PAPER, shares.round(9), y)
    assert fit(PAPER, form(shares), y).objective_ == pytest.approx(rounded.objective_, rel=1e-5)


def test_nystrom_features_of_tiny_cells():
    X, y = table("ionosphere")
    spec = "discount f(d) = indicator(norm(d) <= 0.05)\nkernel rbf in feature space"
    assert fit(spec, X, y, n_components=200, standardize=True).score(X, y) > 0.9


@pytest.mark.parametrize("penalty", ["norm(w, 1) <= 1", "abs(w) <= 0.2", "norm(w) <= 0.3"])
def test_bars_by_row_with_a_constraint_as_the_penalty(penalty):
    X, y = blobs(1000, 5)
    spec = f"{BARS}discount f(d) = indicator(norm(d / sd) <= 1)\npenalty r(w) = indicator({penalty})"
    model = fit(spec, X, y, {"sd": 0.1 * abs(X)})
    w = model.coef_[0]
    margins = y * model.decision_function(X) - np.linalg.norm(0.1 * abs(X) * w, axis=1)
    assert model.objective_ == pytest.approx(np.maximum(1 - margins, 0).sum())


def test_radii_by_row_under_a_kernel():
    X, y = blobs(300, 5)
    spec = "param k: nonnegative per row\ndiscount f(d) = indicator(norm(d) <= k)\nkernel rbf(0.3)"
    radii = [np.full(300, 0.02), np.random.default_rng(0).uniform(0.02, 0.06, 300), np.full(300, 0.06)]
    least, own, most = (fit(spec, 3 * X, y, {"k": k}).objective_ for k in radii)
    assert least < own < most


def test_a_level_of_zero_in_one_class():
    X, y = blobs(300, 2)
    D = 0.25 * np.random.default_rng(0).exponential(size=(6, 2))
    spec = "param D: matrix\nparam p: probability per class\nnoise ~ samples(D)\nrisk rho(X) = cvar(X, p)"
    near, at = (fit(spec, X, y, D=D - D.mean(axis=0), p={-1: p, 1: 0.5}) for p in (1e-7, 0))
    assert at.objective_ == pytest.approx(near.objective_, rel=1e-5)


def test_an_infinite_value_in_one_class():
    X, y = blobs(80, 2)
    spec = "param gamma: positive per class\nnoise ~ rademacher(0.2)\nrisk rho(X) = entropic(X, gamma)"

    def g(i, s):
        return 0.2 * cp.norm1(s) if y[i] > 0 else cp.sum(cp.logistic(0.4 * s) - 0.2 * s - np.log(2))

    assert fit(spec, X, y, gamma={-1: 1, 1: np.inf}).objective_ == pytest.approx(
        theorem_one(X, y, g), rel=1e-5
    )


def test_a_discount_that_holds_only_for_rows_within_a_range():
    X, y = load_digits(return_X_y=True)
    stated = "indicator(abs(d) <= 0.1 and 0 <= row.x - d <= 1)"
    spelled_out = "indicator(-min(0.1, pos(1 - row.x)) <= d <= min(0.1, pos(row.x)))"
    one, other = (
        fit(f"discount f(d) = {f}\nclassify logistic", X[:150] / 16, y[:150] < 5)
        for f in (stated, spelled_out)
    )
    assert one.objective_ == pytest.approx(other.objective_, rel=1e-5)


@pytest.mark.parametrize("exact_share", [0, 0.3])
def test_a_bound_on_the_weights_from_each_row(exact_share):
    """The slopes differ on the two sides of 0, and some cells have no error."""
    X, y = blobs(60, 3)
    random = np.random.default_rng(1)
    sd = random.uniform(0.2, 1, X.shape) * (random.random(X.shape) >= exact_share)

    def g(i, s):
        v = cp.multiply(sd[i], s)
        return 0, [v <= 0.4, v >= -0.2]

    spec = f"{BARS}discount f(d) = sum(max(0.4 * d / sd, -0.2 * d / sd))"
    assert fit(spec, X, y, {"sd": sd}).objective_ == pytest.approx(theorem_one(X, y, g), rel=1e-5)


def test_a_huber_discount_by_row_takes_a_fast_solver():
    X, y = line(3000, 20)
    sd = np.random.default_rng(0).uniform(0.05, 0.35, X.shape)
    spec = f"{BARS}discount f(d) = sum(huber(d / sd, 0.5))\nregress pinball(0.8)\npenalty r(w) = norm(w, 1)"
    model = fit(spec, X, y, {"sd": sd})
    assert model.route_ != "direct"
    assert np.abs(sd * model.coef_).max() == pytest.approx(0.5, rel=1e-4)
