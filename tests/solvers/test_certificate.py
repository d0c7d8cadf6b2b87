"""The certificate: its bound never exceeds an objective found another way, whatever a solver says."""

from dataclasses import replace

import awkward
import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PAPER, blobs, fit, line, minimum, posed, table

import crc_compiler as crc
from crc_compiler.conic import cone_solver as cone_solving
from crc_compiler.solvers.certificate import duality_gap as certifying
from crc_compiler.solvers.certificate.duality_gap import Certificate
from crc_compiler.solvers.newton.primal import Newton

LOSSES = {"hinge": lambda m: np.maximum(1 - m, 0), "logistic": lambda m: np.logaddexp(0, -m)}
BALL = "discount f(d) = indicator(norm(d) <= 0.1)\n"


def objective(loss, X, y, w, b, radius=0.0):
    return w @ w / 2 + LOSSES[loss](y * (X @ w + b) - radius * np.linalg.norm(w)).sum()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from(["auto", "direct", "screened", "newton"]))
def test_no_certificate_is_false_on_an_ill_conditioned_table(seed, method):
    verdict = awkward.verdict(seed, most_rows=600, method=method)
    assert verdict in ("certified", "uncertified", "no optimum")


@pytest.mark.parametrize("seed", [124, 916, 983])
def test_collinear_columns_of_any_scale_are_certified(seed):
    assert awkward.verdict(seed) == "certified"


@pytest.mark.parametrize("radius", [0, 0.1])
@pytest.mark.parametrize("size", [1e9, 1e12])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_huge_cell_on_the_right_side_changes_nothing(loss, size, radius):
    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 3))
    y = np.sign(X[:, 0] + 0.5 * random.normal(size=2000))
    X[0, 0], y[0] = size, 1
    spec = BALL * bool(radius) + f"classify {loss}"
    without = fit(spec, X[1:], y[1:])
    feasible = objective(loss, X, y, without.coef_[0], without.intercept_[0], radius)
    assert fit(spec, X, y).objective_ == pytest.approx(feasible, rel=2e-6)


@pytest.mark.parametrize("loss", LOSSES)
def test_two_time_stamps_give_their_difference(loss):
    random = np.random.default_rng(0)
    start, duration = np.round(1.7e12 + random.uniform(0, 3e10, 200)), np.round(random.exponential(10, 200))
    X, y = np.column_stack([start, start + duration]), np.sign(duration + random.normal(0, 2, 200) - 7)
    w, b = cp.Variable(2), cp.Variable()
    margins = cp.multiply(y, w[0] * duration + w[1] * (start - start.mean()) / 1e10 + b)
    losses = cp.pos(1 - margins) if loss == "hinge" else cp.logistic(-margins)
    assert fit(f"classify {loss}", X, y).objective_ == pytest.approx(
        minimum(w[0] ** 2 + cp.sum(losses)), 2e-6
    )


def test_a_column_of_unix_times_is_only_a_change_of_units():
    X, y = blobs(5000, 4)
    times = np.round(1.7e9 + 3e6 * X[:, 0])
    model = fit("penalty r(w) = 0", np.column_stack([times, X[:, 1:]]), y)
    X[:, 0] = (times - 1.7e9) / 3e6
    assert model.objective_ == pytest.approx(fit("penalty r(w) = 0", X, y).objective_, rel=2e-6)


def test_a_constant_column_gains_nothing():
    X, y = table("ionosphere")
    spec = "discount f(d) = indicator(mahalanobis(d, 0.1 * data.cov) <= 1)\npenalty r(w) = 0"
    without = fit(spec, np.delete(X, 1, axis=1), y)
    assert fit(spec, X, y).objective_ == pytest.approx(without.objective_, rel=2e-6)


@pytest.mark.parametrize("penalty", ["", "penalty r(w) = norm(w, 1)", "penalty r(w) = 0"])
@pytest.mark.parametrize("loss", ["classify hinge", "classify logistic", "regress huber(1)"])
def test_a_poor_dual_point_gives_a_poor_bound_and_no_false_one(loss, penalty):
    X, y = (line if "regress" in loss else blobs)(120, 4)
    spec = f"{BALL}{loss}\n{penalty}"
    optimum, problem = fit(spec, X, y, tol=1e-8).objective_, posed(spec, X, y)
    bounds = []
    # The rounds of a solve for other weights are dual points of no special merit here.
    for C in (0.01, 0.7, 1):
        for iterate in Newton().iterates(posed(spec, X, y, C=C), None, 1e-7):
            certificate = Certificate(problem, 1e-6)
            certificate.offer_dual(iterate.dual(), thorough=True)
            bounds.append(certificate.lower)
    assert optimum * (1 - 1e-6) <= max(bounds) <= optimum * (1 + 1e-12)


@pytest.mark.parametrize("discount", [BALL, "discount f(d) = indicator(norm(d, 3) <= 0.1)\n"])
def test_a_cone_solver_that_lies_is_not_believed(monkeypatch, discount):
    X, y = blobs(100, 3)
    optimum, honest = fit(discount, X, y).objective_, cone_solving.ConeSolver.solve

    def lying(solver, *arguments):
        found = honest(solver, *arguments)
        return replace(found, x=0.8 * found.x, multipliers=1.3 * found.multipliers, bound=found.value)

    monkeypatch.setattr(cone_solving.ConeSolver, "solve", lying)
    model = fit(discount, X, y, method="direct")
    assert (model.route_, model.objective_) == ("newton", pytest.approx(optimum, rel=2e-6))


def test_a_contradicted_bound_is_reported_and_certifies_nothing(monkeypatch):
    monkeypatch.setattr(certifying, "by_rescaling", lambda *_: 1e6)
    with pytest.warns(RuntimeWarning, match="lower bound exceeded"):
        assert crc.compile(PAPER).estimator().fit(*blobs(50, 2)).gap_ == np.inf
