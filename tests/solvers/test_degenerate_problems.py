"""The fast routes where Newton steps have it hardest: crowds on a kink, kinks of g, and poor starts."""

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import PAPER, blobs, fit, line, minimum, quiet

import crc_compiler as crc
from crc_compiler.symbolic.evaluation import scalar_search

BALL = "discount f(d) = indicator(norm(d) <= 0.1)\n"
BARS = "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 1)\n"
ROWS = 8000
X, LABELS = blobs(ROWS, 4)
random = np.random.default_rng(1)
SD, NOISE = random.uniform(0.1, 0.3, X.shape), random.standard_t(4, ROWS)
RARE, SELDOM = random.random(ROWS) < 0.01, random.random(ROWS) < 0.3
INFLATED = SELDOM * (X[:, 0] + NOISE)
SHARE = (LABELS > 0).mean()


@pytest.mark.parametrize(
    "spec, y, sd, expected",
    [
        (BALL, RARE, None, 2 * RARE.sum()),
        (BALL + "penalty r(w) = norm(w, 1)", RARE, None, 2 * RARE.sum()),
        (BARS, RARE, SD, 2 * RARE.sum()),
        (BARS, LABELS, 30 * SD, 2 * ROWS * min(SHARE, 1 - SHARE)),
        (BARS + "classify squared_hinge", LABELS, 30 * SD, 4 * ROWS * SHARE * (1 - SHARE)),
        (BARS + "regress squared", NOISE, 30 * SD, ROWS * NOISE.var()),
        (BALL + "regress absolute", INFLATED, None, np.abs(INFLATED).sum()),
        (BARS + "regress absolute", INFLATED, SD, np.abs(INFLATED).sum()),
        (BALL + "regress pinball(0.6)", INFLATED, None, np.maximum(0.6 * INFLATED, -0.4 * INFLATED).sum()),
    ],
    ids=lambda value: " ".join(value.split()[-2:]) if isinstance(value, str) else "",
)
def test_a_constant_optimum_is_certified_in_a_few_passes(spec, y, sd, expected):
    model = fit(spec, X, y, {} if sd is None else {"sd": sd}, method="screened")
    assert (model.route_, model.coef_.any()) == ("screened", False)
    assert model.objective_ == pytest.approx(expected, rel=1e-6)
    assert model.n_passes_ <= 30


def test_a_crowd_that_a_line_fits_exactly():
    w = np.arange(1.0, 5)
    model = fit("regress absolute", X, X @ w + SELDOM * NOISE)
    assert model.coef_ == pytest.approx(w, abs=1e-5)
    assert model.objective_ == pytest.approx(w @ w / 2 + np.abs(SELDOM * NOISE).sum(), rel=1e-6)
    assert (model.route_, model.n_passes_ <= 30) == ("screened", True)


@pytest.mark.parametrize(
    "discount, g",
    [
        ("0.5 * norm(d) if norm(d) <= 3 else inf", lambda w: (3 * cp.pos(cp.norm(w) - 0.5), [])),
        ("0.5 * norm(d)", lambda w: (0, [cp.norm(w) <= 0.5])),
    ],
)
def test_an_optimum_on_a_kink_of_the_regularizer(discount, g):
    model = fit(f"discount f(d) = {discount}", X[:2000], LABELS[:2000])
    w, b, v = cp.Variable(4), cp.Variable(), cp.Variable()
    value, constraints = g(w)
    losses = cp.pos(1 - cp.multiply(LABELS[:2000], X[:2000] @ w + b) + v)
    expected = minimum(cp.sum_squares(w) / 2 + cp.sum(losses), [v >= value, *constraints])
    assert np.linalg.norm(model.coef_) == pytest.approx(0.5, rel=1e-5)
    assert model.objective_ == pytest.approx(expected, rel=1e-6)


def test_a_wide_regression_is_certified_where_the_discount_is_flat():
    X, y = line(260, 200)
    model = fit(PAPER + "regress absolute", X, 0.01 * y)
    w, b, v = cp.Variable(200), cp.Variable(), cp.Variable(nonneg=True)
    robust = v >= cp.norm(cp.multiply(0.5 * X.std(axis=0), w)) - 0.2
    expected = minimum(cp.sum_squares(w) / 2 + cp.norm1(0.01 * y - X @ w - b) + 260 * v, [robust])
    assert (model.route_, model.objective_) == ("newton", pytest.approx(expected, rel=2e-6))


@pytest.mark.parametrize(
    "name, values",
    [
        ("alpha", [0.2, 0.21, 0.22, 0.0, 5.0]),
        ("C", [1e-5, 1e-3, 1e-1, 10]),
        ("Sigma", [0.01, 100, [0.01, 1, 0, 0.1], 0.01]),
        ("class_weight", [None, {1: 20}, "balanced"]),
    ],
)
def test_a_path_survives_poor_starts(name, values):
    with quiet():
        models = crc.compile(PAPER).estimator().path(X, LABELS, name, values)
    separate = [fit(PAPER, X, LABELS, **{name: value}).objective_ for value in values]
    assert [model.objective_ for model in models] == pytest.approx(separate, rel=2e-6)
    assert [model.get_params()[name] for model in models] == values


@pytest.mark.parametrize("name", ["C", "gamma"])
def test_a_path_keeps_a_kernel_only_while_it_is_the_same(name):
    spec, values = "param gamma: positive = 1\nkernel rbf(gamma)", [0.5, 1, 2]
    models = crc.compile(spec).estimator().path(X[:80], LABELS[:80], name, values)
    for model, value in zip(models, values, strict=True):
        alone = fit(spec, X[:80], LABELS[:80], **{name: value})
        assert model.decision_function(X[80:99]) == pytest.approx(alone.decision_function(X[80:99]), abs=1e-2)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.floats(0.01, 0.999), st.booleans(), st.booleans())
def test_a_hint_never_changes_a_minimum(seed, level, tied, uneven):
    random = np.random.default_rng(seed)
    z = random.standard_t(3, (3, 300)) * 10.0 ** random.integers(-6, 6, (3, 1))
    z, chances = np.round(z) if tied else z, random.dirichlet(np.full(300, 0.3 if uneven else 1e9))
    if uneven:  # remote and unlikely outcomes, as in the tail of a quadrature
        z[:, :100], chances[:100] = 10.0 ** np.arange(100), 1e-120
        chances /= chances.sum()

    def cvar(t):
        return t + np.maximum(z - t, 0) @ chances[:, None] / (1 - level), 1 - (z > t) @ chances[:, None] / (
            1 - level
        )

    with np.errstate(all="ignore"):
        found = scalar_search.minimise(
            cvar, False, scalar_search.at_kink(z, scalar_search.turning_share(cvar, z))
        )
    least = np.min([cvar(z[:, [k]])[0] for k in range(300)], axis=0)
    assert cvar(found.best)[0] == pytest.approx(least, rel=1e-10, abs=1e-14)
