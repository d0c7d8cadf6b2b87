"""Each solver by itself, and the parts that they share, against cvxpy, scikit-learn and plain algebra."""

import itertools
from fractions import Fraction

import cvxpy as cp
import numpy as np
import pytest
import sklearn
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC
from support import blobs, fit, line, minimum, posed

from crc_compiler.solvers import linalg
from crc_compiler.solvers.certificate.duality_gap import Certificate
from crc_compiler.solvers.choice import Options, solvers_for
from crc_compiler.solvers.direct.one_program import Direct
from crc_compiler.solvers.functions.maximum import project_on_simplex
from crc_compiler.solvers.newton.hessian import Hessian
from crc_compiler.solvers.newton.kernel_span import KernelNewton
from crc_compiler.solvers.newton.line_search import CURVATURE, Trial, line_search
from crc_compiler.solvers.newton.primal import ExplicitFeatures, Newton
from crc_compiler.solvers.objective.basis import accurate_product
from crc_compiler.solvers.screening.screened import Screened

BARS = "param sd: vector per row = 0.1 * abs(row.x)\n"
WIDER = BARS.replace("x)", "x) + 0.05")
# Each discount, and its regularizer for all rows in cvxpy.
DISCOUNTS = {
    "ball": ("discount f(d) = indicator(norm(d) <= 0.1)", lambda X, w: 0.1 * cp.norm(w)),
    "box": ("discount f(d) = indicator(abs(d) <= 0.1)", lambda X, w: 0.1 * cp.norm1(w)),
    "boxes": (BARS + "discount f(d) = indicator(abs(d) <= sd)", lambda X, w: 0.1 * np.abs(X) @ cp.abs(w)),
    "ellipsoids": (
        BARS + "discount f(d) = indicator(norm(d / sd) <= 1)",
        lambda X, w: cp.norm(cp.multiply(0.1 * X, w[None]), axis=1),
    ),
}
PROPERTY = settings(max_examples=30, deadline=None, derandomize=True)


def certified(solver, problem):
    """What one solver achieves, with no other to help it."""
    assert solver.accepts(problem)
    certificate = Certificate(problem, 1e-6)
    solver.solve(problem, certificate, None)
    assert certificate.gap <= 1e-6
    return certificate


@pytest.mark.parametrize("discount", DISCOUNTS)
@pytest.mark.parametrize(
    "solver, rows",
    [(Direct(), 100), (Newton(), 100), (Screened(Direct()), 3200)],
    ids=["direct", "newton", "screened"],
)
def test_each_solver_reaches_the_optimum_alone(solver, rows, discount):
    (spec, g), (X, y) = DISCOUNTS[discount], blobs(rows, 3)
    w, b, hedge = cp.Variable(3), cp.Variable(), cp.Variable(rows)
    losses = cp.pos(1 - cp.multiply(y, X @ w + b) + hedge)
    expected = minimum(cp.sum_squares(w) / 2 + cp.sum(losses), [hedge >= g(X, w)])
    certificate = certified(solver, posed(spec, X, y))
    assert certificate.lower <= expected * (1 + 1e-8)
    assert certificate.upper == pytest.approx(expected, rel=2e-6)
    assert (certificate.rows_kept < rows) == (solver.name == "screened")


@pytest.mark.parametrize(
    "spec",
    [
        "penalty r(w) = sum(cosh(w))",
        "discount f(d) = 0.1 * sum(log(cosh(d)))",
        "discount f(d) = 0.05 * (sqrt(1 + norm(d)^2) - 1 + log(cosh(norm(d))))",
        WIDER + "discount f(d) = sum(exp(d / sd) - 1 - d / sd)",
        WIDER + "discount f(d) = 0.02 * norm(d / sd, 1)",
    ],
    ids=["steep penalty", "steep walls", "a wall with no formula", "a search by row", "walls by row"],
)
def test_steep_functions_and_walls_are_certified_on_any_route(spec):
    X, y = blobs(60, 3)
    direct = certified(Direct(), posed(spec, 4 * X, y)).upper
    assert fit(spec, 4 * X, y, method="newton").objective_ == pytest.approx(direct, rel=2e-6)


def test_the_kernel_solver_is_an_svm_and_computes_few_rows():
    X, y = blobs(1500, 3, apart=3)
    problem, peer = posed("kernel rbf(0.5)", X, y), SVC(gamma=0.5, tol=1e-9).fit(X, y)
    alpha = peer.dual_coef_[0]
    dual = np.abs(alpha).sum() - alpha @ rbf_kernel(peer.support_vectors_, gamma=0.5) @ alpha / 2
    assert certified(KernelNewton(), problem).upper == pytest.approx(dual, rel=2e-6)
    assert problem.rows.whole.X.used < len(y) / 2


@pytest.mark.parametrize(
    "spec, rows, features, first",
    [
        ("", 50, 3, "direct"),
        ("", 600, 200, "newton"),
        ("", 20_000, 5, "screened"),
        ("kernel rbf(1)", 50, 3, "kernel"),
        ("let hard(m) = indicator(m >= 1)\nclassify hard", 20_000, 5, "direct"),
    ],
)
def test_the_cheapest_solver_that_accepts_runs_first(spec, rows, features, first):
    assert solvers_for(posed(spec, *blobs(rows, features)), Options())[0].name == first


@pytest.mark.parametrize(
    "method, rows, features", [("auto", 100, 400), ("direct", 60, 12), ("screened", 9000, 12)]
)
@pytest.mark.parametrize("ridge", [0, 1])
def test_a_lasso_has_the_exact_zeros_of_scikit_learn(ridge, method, rows, features):
    X, noise = line(rows, features)
    y, C = X[:, :3].sum(axis=1) + 0.05 * noise, 5 / rows
    spec = f"regress squared\npenalty r(w) = norm(w, 1) + {ridge} * norm(w)^2 / 2"
    model = fit(spec, X, y, C=C, method=method)
    peer = (ElasticNet(0.2, tol=1e-12) if ridge else Lasso(0.1, tol=1e-12)).fit(X, y)
    assert model.coef_ == pytest.approx(peer.coef_, abs=2e-3)
    assert np.array_equal(model.coef_ == 0, peer.coef_ == 0)
    assert (model.coef_ == 0).any()


def test_a_working_set_of_columns_misses_none():
    X, y = blobs(150, 600, apart=3)
    model = fit("classify logistic\npenalty r(w) = norm(w, 1)\nintercept false", X, y)
    lasso = {"penalty": "l1"} if sklearn.__version__.startswith("1.7.") else {"l1_ratio": 1}
    peer = LogisticRegression(**lasso, solver="liblinear", fit_intercept=False, tol=1e-9, max_iter=10**4)
    assert model.coef_ == pytest.approx(peer.fit(X, y).coef_, abs=2e-3)


def test_a_working_set_of_columns_does_not_cycle_at_a_constant_model():
    random = np.random.default_rng(0)
    X, y = random.random((700, 400)) * (random.random((700, 400)) < 0.02), random.random(700) < 0.45
    problem = posed("discount f(d) = indicator(norm(d) <= 0.05)\npenalty r(w) = norm(w, 1)", X, y)
    rounds = itertools.takewhile(lambda iterate: iterate.error > 1e-6, Newton().iterates(problem, None, 1e-6))
    assert len(list(rounds)) < 20


@pytest.mark.parametrize("loss", ["classify logistic", "regress huber(1)"])
@pytest.mark.parametrize("discount", DISCOUNTS)
def test_the_derivatives_of_the_lagrangian_are_its_differences(discount, loss):
    X, y = (line if "regress" in loss else blobs)(40, 6)
    space, random = (
        ExplicitFeatures(posed(f"{DISCOUNTS[discount][0]}\n{loss}", X, y)),
        np.random.default_rng(0),
    )
    x, step = random.normal(size=(2, 7))
    behind, here, ahead = (space.begin(x + length * step, {}, 0.5) for length in (-1e-6, 0, 1e-6))
    assert (ahead.value - behind.value) / 2e-6 == pytest.approx(space.gradient(here) @ step, rel=1e-6)
    change = (space.gradient(ahead) - space.gradient(behind)) / 2e-6
    hessian = Hessian(here, space.columns, np.zeros(7))
    assert hessian.times(step) == pytest.approx(change, rel=1e-4, abs=1e-4)
    assert hessian.solve(hessian.times(step), try_iterating=False)[0] == pytest.approx(step, rel=1e-6)


@PROPERTY
@given(st.floats(-6, 6), st.floats(-9, 0), st.booleans())
def test_the_line_search_meets_wolfes_condition(place, rounding, walled):
    least, width = 10**place, 10 ** (place + rounding)

    def trial(t):
        root = np.hypot(t - least, width)
        return Trial(t, np.inf if walled and t > 1.5 * least else root, (t - least) / root, None)

    found = line_search(trial, trial(0.0))
    assert found.value < trial(0.0).value
    assert abs(found.slope) <= CURVATURE * abs(trial(0.0).slope)


@PROPERTY
@given(st.lists(st.floats(-3, 3), min_size=2, max_size=6))
def test_shares_are_the_nearest_point_of_the_simplex(values):
    y = np.array(values)
    level = optimize.brentq(lambda t: np.maximum(y - t, 0).sum() - 1, -5, 3, xtol=1e-14)
    assert project_on_simplex(y[:, None])[:, 0] == pytest.approx(np.maximum(y - level, 0), abs=1e-12)


def test_an_accurate_product_survives_cancellation():
    start = np.random.default_rng(0).uniform(1e12, 2e12, 50)
    A, B = np.column_stack([start, start + 3.3]), np.array([[-1 / 3], [1 / 3]])
    exact = [float((Fraction(second) - Fraction(first)) * Fraction(1 / 3)) for first, second in A]
    assert accurate_product(A, B)[:, 0] == pytest.approx(exact, rel=1e-9)


def test_a_factor_by_panels_is_choleskys(monkeypatch):
    monkeypatch.setattr(linalg, "_PANEL", 8)
    A = np.random.default_rng(0).normal(size=(60, 29))
    assert np.tril(linalg.cholesky(A.T @ A)) == pytest.approx(np.linalg.cholesky(A.T @ A))
