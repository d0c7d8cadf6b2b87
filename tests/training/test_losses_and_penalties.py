"""Every loss, penalty and kind of per-row value, against scikit-learn and explicit worst cases."""

import itertools

import cvxpy as cp
import numpy as np
import pytest
from sklearn import linear_model, svm
from sklearn.preprocessing import StandardScaler
from support import blobs, fit, line, minimum, theorem_one

import crc_compiler as crc

METHODS = ["direct", "screened"]
LOSSES = {
    "classify hinge": lambda m: cp.pos(1 - m),
    "classify squared_hinge": lambda m: cp.pos(1 - m) ** 2,
    "classify logistic": lambda m: cp.logistic(-m),
    "let own(m) = exp(-m)\nclassify own": lambda m: cp.exp(-m),
    "let own(m) = (1 - m)^2\nclassify own": lambda m: (1 - m) ** 2,
    "let own(m) = huber(pos(1 - m), 0.5) + 3\nclassify own": lambda m: cp.huber(cp.pos(1 - m), 0.5) / 2 + 3,
    "regress absolute": cp.abs,
    "regress squared": cp.square,
    "regress eps_insensitive(0.4)": lambda r: cp.pos(cp.abs(r) - 0.4),
    "regress pinball(0.85)": lambda r: cp.maximum(0.85 * r, -0.15 * r),
    "regress huber(0.7)": lambda r: cp.huber(r, 0.7) / 2,
    "regress logistic": lambda r: cp.logistic(r) + cp.logistic(-r) - np.log(4),
    "let own(r, k) = abs(r)^k\nregress own(1.5)": lambda r: cp.abs(r) ** 1.5,
    "let own(r) = pos(r - 1)^2 + 2 * pos(1 - r)\nregress own": lambda r: (
        cp.pos(r - 1) ** 2 + 2 * cp.pos(1 - r)
    ),
}


def data_for(loss, rows, features):
    return (line if "regress" in loss else blobs)(rows, features)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("loss", LOSSES)
def test_a_set_discount_is_the_worst_case_over_its_vertices(loss, method):
    X, y = data_for(loss, 150, 2)
    w, b = cp.Variable(2), cp.Variable()
    scores = [(X - corner) @ w + b for corner in itertools.product([-0.1, 0.3], [-0.2, 0.05])]
    losses = [LOSSES[loss](y - z if "regress" in loss else cp.multiply(y, z)) for z in scores]
    expected = minimum(objective := cp.sum_squares(w) / 2 + cp.sum(cp.maximum(*losses)))
    model = fit(f"discount f(d) = indicator([-0.1, -0.2] <= d <= [0.3, 0.05])\n{loss}", X, y, method=method)
    w.value, b.value = np.ravel(model.coef_), np.ravel(model.intercept_)[0]
    assert model.objective_ == pytest.approx(objective.value, rel=1e-10)
    assert expected * (1 - 1e-5) <= model.objective_ <= expected * (1 + 1e-6)
    assert model.route_ == method


@pytest.mark.parametrize(
    "discount", ["", "discount f(d) = 0.9 * norm(d) + indicator(norm(d) <= 0.2)\n"], ids=["none", "soft"]
)
@pytest.mark.parametrize("loss", LOSSES)
def test_the_fast_route_serves_every_loss(loss, discount):
    X, y = data_for(loss, 1500, 4)
    direct, screened = (fit(discount + loss, X, y, method=method) for method in METHODS)
    assert screened.route_ == "screened"
    assert screened.objective_ == pytest.approx(direct.objective_, rel=2e-6)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("unit", [1e-6, 1e8])
@pytest.mark.parametrize("loss, power", [("squared", 2), ("pinball(0.3)", 1)])
def test_units_do_not_matter(loss, power, unit, method):
    X, y = line(300, 3)
    spec = f"discount f(d) = indicator(norm(d) <= 0.1)\npenalty r(w) = 0\nregress {loss}"
    moved = fit(spec, X, (y + 1e4) * unit, method=method)
    assert moved.objective_ == pytest.approx(fit(spec, X, y).objective_ * unit**power, rel=2e-6)


@pytest.mark.parametrize(
    "spec, peer, loss, penalty",
    [
        (
            "regress eps_insensitive(0.3)",
            svm.SVR(kernel="linear", epsilon=0.3, tol=1e-9),
            lambda r: np.maximum(abs(r) - 0.3, 0),
            None,
        ),
        (
            "classify squared_hinge\nintercept false",
            svm.LinearSVC(fit_intercept=False, tol=1e-12),
            lambda m: np.maximum(1 - m, 0) ** 2,
            None,
        ),
        (
            "classify logistic",
            linear_model.LogisticRegression(tol=1e-12),
            lambda m: np.logaddexp(0, -m),
            None,
        ),
        (
            "regress pinball(0.8)\npenalty r(w) = 2 * norm(w, 1)",
            linear_model.QuantileRegressor(quantile=0.8, alpha=2 / 200),
            lambda r: np.maximum(0.8 * r, -0.2 * r),
            2,
        ),
        ("regress squared", linear_model.Ridge(alpha=0.5), np.square, None),
        (
            "regress squared\npenalty r(w) = 80 * norm(w, 1)",
            linear_model.Lasso(alpha=0.2, tol=1e-12),
            np.square,
            80,
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_without_a_discount_it_is_scikit_learn(spec, peer, loss, penalty):
    X, y = data_for(spec, 200, 5)
    w, b = np.ravel(peer.fit(X, y).coef_), np.ravel(peer.intercept_)[0]
    theirs = loss(y - X @ w - b if "regress" in spec else y * (X @ w + b)).sum()
    theirs += w @ w / 2 if penalty is None else penalty * np.abs(w).sum()
    model = fit(spec, X, y)
    assert theirs * (1 - 1e-4) <= model.objective_ <= theirs * (1 + model.gap_ + 1e-12)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "penalty, written",
    [
        ("5 * norm(w, 1) + norm(w)^2", lambda w, b: (5 * cp.norm1(w) + cp.sum_squares(w), [])),
        ("indicator(w >= 0)", lambda w, b: (0, [w >= 0])),
        ("indicator(w >= 0.1 and sum(w) == 1)", lambda w, b: (0, [w >= 0.1, cp.sum(w) == 1])),
        ("norm(w)^2 + 30 * abs(b - 1)", lambda w, b: (cp.sum_squares(w) + 30 * cp.abs(b - 1), [])),
        (
            "norm(w - [1, 0, 0, 1], 3) + indicator(b <= -1)",
            lambda w, b: (cp.pnorm(w - np.array([1, 0, 0, 1]), 3), [b <= -1]),
        ),
        ("sum(w^2 - w^3 / 2 + w^4 / 10)", None),
        ("norm(w)^2 + w[0]^4 + (w[0] * w[1])^2 + w[1]^4", None),
    ],
)
def test_any_convex_penalty(penalty, written, method):
    X, y = blobs(200, 4)
    X += 3
    spec = f"discount f(d) = indicator(norm(d) <= 0.1)\npenalty r(w, b) = {penalty}"
    model = fit(spec, X, y, method=method)
    if written is None:  # no cone form: it must beat its neighbours
        r = crc.conjugate(penalty.replace("w", "d")).conjugate()

        def objective(w):
            return r(w) + np.maximum(1 - y * (X @ w + model.intercept_) + 0.1 * np.linalg.norm(w), 0).sum()

        moves = np.random.default_rng(0).normal(size=(20, 4)) * 1e-2
        assert model.objective_ == pytest.approx(objective(model.coef_[0]))
        assert model.objective_ < min(objective(model.coef_[0] + move) for move in moves)
        return
    w, b = cp.Variable(4), cp.Variable()
    value, constraints = written(w, b)
    hinge = cp.sum(cp.pos(1 - cp.multiply(y, X @ w + b) + 0.1 * cp.norm(w)))
    assert model.objective_ == pytest.approx(minimum(value + hinge, constraints), rel=1e-6)


X, Y = blobs(130, 3, apart=2)
RANDOM = np.random.default_rng(3)
SD = RANDOM.uniform(0, 0.5, X.shape) * (RANDOM.random(X.shape) > 0.15)
RADIUS, LEVEL = RANDOM.uniform(0, 0.4, len(X)), RANDOM.uniform(0.3, 0.9, len(X))
FACTORS = RANDOM.normal(size=(len(X), 2, 3)) / 4
DRAWS = RANDOM.exponential(0.2, (len(X), 5, 3))
DRAWS -= DRAWS.mean(axis=1, keepdims=True)


def cvar(outcomes, level):
    t = cp.Variable()
    return t + cp.sum(cp.pos(outcomes - t)) / outcomes.size / (1 - level)


BY_ROW = {
    "ellipsoid": (
        "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 1)",
        {"sd": SD},
        lambda i, s: cp.norm(cp.multiply(SD[i], s)),
    ),
    "soft": (
        "param sd: vector per row\ndiscount f(d) = 0.3 * u if u <= 1 else inf where u = mahalanobis(d, sd^2)",
        {"sd": SD},
        lambda i, s: cp.pos(cp.norm(cp.multiply(SD[i], s)) - 0.3),
    ),
    "bound": (
        "param sd: vector per row\ndiscount f(d) = 0.3 * norm(d / sd)",
        {"sd": SD},
        lambda i, s: (0, [cp.norm(cp.multiply(SD[i], s)) <= 0.3]),
    ),
    "box": (
        "param sd: vector per row\ndiscount f(d) = indicator(abs(d) <= sd)",
        {"sd": SD},
        lambda i, s: SD[i] @ cp.abs(s),
    ),
    "one-sided": (
        "param sd: vector per row\ndiscount f(d) = indicator(0 <= d <= sd)",
        {"sd": SD},
        lambda i, s: SD[i] @ cp.pos(s),
    ),
    "squares": (
        "param sd: vector per row\ndiscount f(d) = sum((d / sd)^2) / 2",
        {"sd": SD},
        lambda i, s: cp.sum_squares(cp.multiply(SD[i], s)) / 2,
    ),
    "cosh": (
        "param sd: vector per row\nregularizer g(s) = cosh(norm(sd * s)) - 1",
        {"sd": SD},
        lambda i, s: (
            (cp.exp(t := cp.Variable()) + cp.exp(-t)) / 2 - 1,
            [cp.norm(cp.multiply(SD[i], s)) <= t],
        ),
    ),
    "radius": (
        "param c: nonnegative per row\ndiscount f(d) = indicator(norm(d) <= c)",
        {"c": RADIUS},
        lambda i, s: RADIUS[i] * cp.norm(s),
    ),
    "few radii": (
        "param c: nonnegative per row\ndiscount f(d) = pos(norm(d) - c)^2",
        {"c": RADIUS.round(1)},
        lambda i, s: RADIUS.round(1)[i] * cp.norm(s) + cp.sum_squares(s) / 4,
    ),
    "covariance": (
        "param S: covariance per row\ndiscount f(d) = indicator(mahalanobis(d, S) <= 1)",
        {"S": FACTORS.swapaxes(1, 2) @ FACTORS},
        lambda i, s: cp.norm(FACTORS[i] @ s),
    ),
    "relative": (
        "discount f(d) = indicator(abs(d) <= 0.05 * abs(row.x))",
        {},
        lambda i, s: 0.05 * np.abs(X[i]) @ cp.abs(s),
    ),
    "by class": (
        "param c: nonnegative per class = {-1: 0.4, 1: 0}\ndiscount f(d) = indicator(norm(d, 1) <= c)",
        {},
        lambda i, s: 0.4 * (Y[i] < 0) * cp.norm_inf(s),
    ),
    "samples": (
        "param D: matrix per row\nparam p: probability per row\nrisk rho(X) = cvar(X, p)\nnoise ~ samples(D)",
        {"D": DRAWS, "p": LEVEL},
        lambda i, s: cvar(DRAWS[i] @ s, LEVEL[i]),
    ),
    "gaussian": (
        "param sd: vector per row\nrisk rho(X) = entropic(X, 2)\nnoise ~ gaussian(diag(sd^2))",
        {"sd": SD},
        lambda i, s: cp.sum_squares(cp.multiply(SD[i], s)),
    ),
}


@pytest.mark.parametrize("name", BY_ROW)
def test_each_row_has_its_own_discount(name):
    spec, values, g = BY_ROW[name]
    expected = theorem_one(X, Y, g)
    for method in METHODS:
        assert fit(spec, X, Y, values, method=method).objective_ == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "loss", ["classify hinge", "classify logistic", "regress pinball(0.7)", "regress squared"]
)
@pytest.mark.parametrize("name", ["ellipsoid", "soft", "box", "one-sided"])
def test_error_bars_take_the_fast_route(name, loss):
    X, y = data_for(loss, 1200, 5)
    X[:, 4] = np.random.default_rng(5).normal(size=len(X))
    values = {"sd": np.random.default_rng(0).uniform(0, 0.4, X.shape)}
    direct, screened = (fit(f"{BY_ROW[name][0]}\n{loss}", X, y, values, method=method) for method in METHODS)
    assert screened.route_ == "screened"
    assert screened.objective_ == pytest.approx(direct.objective_, rel=2e-6)


@pytest.mark.parametrize("name", ["ellipsoid", "box", "squares"])
def test_negative_and_infinite_error_bars(name):
    model, sd = crc.compile(BY_ROW[name][0]).estimator(), SD.copy()
    sd[17, 1] = -0.1
    with pytest.raises(crc.DataError, match="row 17"):
        model.fit(X, Y, sd=sd)
    sd[17, 1] = np.inf
    with pytest.warns(crc.CRCWarning, match="row 17"):
        model.fit(X, Y, sd=sd)
    assert model.coef_[0, 1] == 0
    without = fit(BY_ROW[name][0], X[:, ::2], Y, {"sd": SD[:, ::2]})
    assert model.objective_ == pytest.approx(without.objective_, rel=2e-6)


@pytest.mark.parametrize("kernel", ["", "\nkernel rbf(0.2)"])
def test_standardize_scales_features_and_noise_together(kernel):
    units = np.array([1e-2, 1, 300])
    spec = BY_ROW["ellipsoid"][0] + "\npenalty r(w, b) = norm(w)^2 + b^2" + kernel
    scaler = StandardScaler().fit(raw := X * units + 50)
    model = fit(spec, raw, Y, {"sd": SD * units / 3}, standardize=True)
    by_hand = fit(spec, scaler.transform(raw), Y, {"sd": SD * units / 3 / scaler.scale_})
    assert model.objective_ == pytest.approx(by_hand.objective_, rel=2e-6)
    assert model.decision_function(raw) == pytest.approx(
        by_hand.decision_function(scaler.transform(raw)), abs=5e-3
    )


def test_a_whole_exponent_keeps_negative_weights():
    spec = "param p: positive = 2\npenalty r(w) = sum(w^p) / 2"
    assert fit(spec, X, -Y).objective_ == pytest.approx(fit("", X, -Y).objective_)
    assert fit(spec, X, -Y, p=2.5).coef_.min() >= 0 > fit(spec, X, -Y).coef_.min()
    with pytest.raises(crc.DataError, match="not convex"):
        fit(spec, X, Y, p=3)
