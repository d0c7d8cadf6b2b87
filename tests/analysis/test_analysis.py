"""Guarantees and stress tests against simulation, and what `explain` says of them."""

import json

import numpy as np
import pytest
from scipy import stats

import crc_compiler as crc
from crc_compiler.analysis import guarantee, stress
from crc_compiler.errors import CRCError, DataError

SIGMA = np.array([[0.3, 0.1], [0.1, 0.2]])
HEAD = "param S: covariance = [[0.3, 0.1], [0.1, 0.2]]\n"
QUADRATIC = HEAD + "discount f(d) = 0.8 * mahalanobis(d, S)^2\n"
PAPER = HEAD + "discount f(d) = 0.2 * mahalanobis(d, S) if mahalanobis(d, S) <= 1 else inf\n"
DRAWS = 100_000
random = np.random.default_rng(0)
X = random.normal(size=(80, 2))
TARGET = X @ [2, -1] + 0.5 * random.normal(size=80)
LABELS = np.where(TARGET > 0, "yes", "no")
GAUSSIAN = random.multivariate_normal([0, 0], SIGMA, DRAWS)
SKEWED = (random.exponential(size=(DRAWS, 2)) - 1) @ np.linalg.cholesky(SIGMA).T


def fit(text, y=LABELS, **options):
    return crc.compile(text).estimator(**options).fit(X, y)


def said(text, key):
    section = json.loads(crc.compile(text).explain().json()).get(key, {"steps": []})
    return section.get("text"), " ".join(step["sentence"] for step in section["steps"])


@pytest.mark.parametrize(
    ("text", "conjugate", "inverse"),
    [
        (QUADRATIC, lambda u: u**2 / 3.2, lambda s: np.sqrt(s / 0.8)),
        (PAPER, lambda u: max(u - 0.2, 0), lambda s: np.minimum(s / 0.2, 1)),
        (
            HEAD + "risk rho(X) = entropic(X, 2)\nnoise ~ gaussian(S)",
            lambda u: u**2,
            lambda s: 2 * np.sqrt(s),
        ),
    ],
)
def test_bounds_hold_and_are_tight_where_they_should_be(text, conjugate, inverse):
    model = fit(text)
    result, w = guarantee(model, X, LABELS), model.coef_[0]
    g, u = conjugate(np.sqrt(w @ SIGMA @ w)), np.sqrt(w @ SIGMA @ w)
    assert result.bound == pytest.approx(stats.norm.cdf(inverse(result.sizes)), abs=1e-6)
    for draws, bounds in (
        (GAUSSIAN, (result.bound, result.fitted_bound)),
        (SKEWED, (result.bound_any, result.fitted_bound_any)),
    ):
        held = (draws @ w - g <= result.sizes[:, None]).mean(axis=1)
        assert (held >= bounds[1] - 0.006).all() and (bounds[1] >= bounds[0] - 1e-9).all()
    assert result.simulate(500) == pytest.approx(result.fitted_bound, abs=0.01)

    s = result.tight_at
    tight = guarantee(model, X, LABELS, sizes=[s])
    assert np.mean(GAUSSIAN @ w - g <= s) == pytest.approx(tight.bound[0], abs=0.006)
    high = (g + s) * (1 + 1e-9)  # w·δ takes two values, the higher one just past the violation
    outcomes, chances = np.array([-(u**2) / high, high]), np.array([high**2, u**2]) / (high**2 + u**2)
    assert [chances @ outcomes, chances @ outcomes**2] == pytest.approx([0, u**2], abs=1e-12)
    assert chances @ (outcomes - g <= s) == pytest.approx(tight.bound_any[0], abs=1e-6)


@pytest.mark.parametrize(
    "law",
    [
        "ellipsoid(S)",
        "student(9, S)",
        "laplace([0.2, 0.5])",
        "rademacher(0.3)",
        "samples([[1, 0], [-1, 1], [0, -1]])",
    ],
)
def test_each_law_is_given_its_true_covariance(law):
    model = fit(f"{PAPER}noise ~ {law}")
    result = guarantee(model, X, LABELS)
    assert (result.bound is None) == ("S" not in law)
    simulated = result.simulate(300)
    assert (simulated >= result.fitted_bound_any - 0.01).all()
    assert result.bound_any is None or (result.fitted_bound_any >= result.bound_any - 1e-9).all()
    regressor = fit(f"{PAPER}noise ~ {law}\nregress squared", TARGET)
    added = stress(regressor, X, regressor.predict(X), scales=[1], draws=300).error
    assert added == pytest.approx(guarantee(regressor, X).deviation[0] ** 2, rel=0.05)


def test_confidence_is_the_chance_of_keeping_the_label():
    for labels, exact in ((LABELS, True), ((X @ [[2, -1, -1], [0, 2, -2]]).argmax(axis=1), False)):
        model = fit(QUADRATIC, labels)
        result = guarantee(model, X[:8])
        for row, gaussian, any_law in zip(X, result.confidence, result.confidence_any, strict=False):
            kept = [np.mean(model.predict(row - d) == model.predict([row])) for d in (GAUSSIAN, SKEWED)]
            assert kept[0] >= gaussian - 0.006 and kept[1] >= any_law - 0.006
            assert not exact or kept[0] == pytest.approx(gaussian, abs=0.006)


def test_a_regression_interval_covers_the_prediction_at_the_true_row():
    model = fit(QUADRATIC + "regress huber(1)", TARGET)
    result = guarantee(model, X[:1], level=0.9)

    def covered(draws, interval):
        return np.mean(np.searchsorted(interval[0], model.predict(X[0] - draws)) == 1)

    assert covered(GAUSSIAN, result.interval) == pytest.approx(0.9, abs=0.005)
    assert covered(SKEWED, result.interval_any) >= 0.9 and result.confidence is None


def test_new_rows_bring_their_own_error_bars_to_a_loaded_model(tmp_path):
    spec = crc.compile("param sd: vector per row\ndiscount f(d) = norm(d / sd)^2")
    spec.estimator().fit(X, LABELS, sd=0.1 + 0.1 * np.abs(X)).save(tmp_path / "m.crcmodel")
    model, sd = crc.load_model(tmp_path / "m.crcmodel"), np.array([[0, 0], [0.5, 0.1], [2, 3]])
    result = guarantee(model, X[:3], sd=sd)
    k = np.abs(model.decision_function(X[1:3])) / np.linalg.norm(sd[1:] * model.coef_, axis=1)
    assert result.confidence == pytest.approx([1, *stats.norm.cdf(k)])
    assert result.bound == pytest.approx(stats.norm.cdf(np.sqrt(result.sizes)), abs=1e-6)
    with pytest.raises(DataError, match="must bring their own"):
        guarantee(model, X[:3])


@pytest.mark.parametrize(
    "text",
    ["discount f(d) = quad(d, [[4, -2], [-2, 6]])", HEAD + "regularizer g(s) = quad(s, S)", PAPER],
)
def test_a_discount_implies_its_covariance(text):
    model = fit(text)
    w = model.coef_[0]
    assert guarantee(model, X).deviation == pytest.approx(np.sqrt(w @ SIGMA @ w))


def test_a_default_in_place_of_the_fits_error_bars_is_refused(tmp_path):
    spec, sd = "param sd: vector per row = 0.1\ndiscount f(d) = norm(d / sd)^2", np.full(X.shape, 0.3)
    crc.compile(spec).estimator().fit(X, LABELS, sd=sd).save(tmp_path / "m.crcmodel")
    with pytest.raises(crc.DataError, match="'sd' for each row, and these rows must bring"):
        guarantee(crc.load_model(tmp_path / "m.crcmodel"), X)


def test_margin_shrinks_by_the_discount():
    model = fit(QUADRATIC)
    d = np.array([0.2, -0.1])
    expected = (1 - 0.8 * d @ np.linalg.solve(SIGMA, d)) / np.linalg.norm(model.coef_)
    assert guarantee(model, X).margin(d) == pytest.approx(expected)


def test_where_the_theorems_do_not_apply_it_says_so():
    box = fit("discount f(d) = indicator(abs(d) <= 0.1)")
    for call, message in (
        (lambda: guarantee(box, X), "states no noise"),
        (lambda: guarantee(box, X, noise="student(2, 1)"), "no covariance"),
        (lambda: guarantee(fit("kernel rbf(1)\nnoise ~ gaussian(1)"), X), "has a kernel"),
        (lambda: guarantee(box, X, noise=0.1, level=95), "level must"),
        (lambda: stress(box, X, LABELS, noise="gausian(1)"), "did you mean 'gaussian'"),
        (lambda: stress(box, X, LABELS, noise=0.1, scales=[-1]), "scales must"),
        (lambda: stress(box, X, LABELS, noise=0.1, draws=0), "draws must"),
        (lambda: stress(box, X, LABELS[:5], noise=0.1), "y has 5"),
    ):
        with pytest.raises(CRCError, match=message):
            call()
    result = guarantee(box, X, noise=SIGMA)
    assert result.bound is None and "No bound holds before training" in str(result)
    with pytest.raises(CRCError, match="implies no size"):
        guarantee(fit("discount f(d) = norm(d)^2"), X)


def test_stress_agrees_with_the_gaussian_formula():
    model, weights = fit(PAPER), np.arange(80) % 3
    result = stress(model, X, LABELS, weights, scales=[0, 2], draws=1000)
    w, sign = model.coef_[0], np.where(LABELS == "yes", 1, -1)
    k = sign * model.decision_function(X) / np.sqrt(w @ SIGMA @ w)
    assert result.error[0] == pytest.approx(1 - model.score(X, LABELS, weights))
    expected = np.average(stats.norm.cdf(-k / 2), weights=weights)
    assert result.error[1] == pytest.approx(expected, abs=4 * result.standard_error[1])
    assert result.correct == pytest.approx(stats.norm.cdf(k), abs=0.06)
    assert result.percentile[6] == pytest.approx(np.average(result.correct >= 0.8, weights=weights))
    assert result.worst == pytest.approx(np.outer(sign, SIGMA @ w) / np.sqrt(w @ SIGMA @ w))


def test_stress_is_seeded_and_takes_a_kernel_and_another_law():
    model = fit(HEAD + "kernel rbf(0.5)")
    first, again, other = (stress(model, X, LABELS, noise="gaussian(S)", draws=20, seed=k) for k in (1, 1, 2))
    assert (first.error == again.error).all() and (first.error != other.error).any() and first.worst is None
    simulated = np.mean(model.predict(np.tile(X, (200, 1)) - GAUSSIAN[:16_000]) != np.tile(LABELS, 200))
    assert first.error[2] == pytest.approx(simulated, abs=0.03)


def test_the_worst_disturbance_of_a_regression_enlarges_each_residual():
    model = fit("discount f(d) = indicator(abs(d) <= 0.1)\nnoise ~ uniform(0.1)\nregress squared", TARGET)
    worst, residual = stress(model, X, TARGET, draws=2).worst, TARGET - model.predict(X)
    assert np.abs(TARGET - model.predict(X - worst)) == pytest.approx(
        np.abs(residual) + 0.1 * np.abs(model.coef_).sum()
    )


@pytest.mark.parametrize(
    "profile",
    ["2 * r if r <= 1 else inf", "3 * r^2", "indicator(r <= 2)", "pos(r - 1)^2", "huber(r, 1)", "exp(r) - 1"],
)
def test_explain_inverts_the_profile(profile):
    text = f"let t(r) = {profile}\ndiscount f(d) = t(norm(d))"
    inverse, t = said(text, "guarantee")[0], crc.compile(text).discount
    for s in (0.1, 1.5, 7):
        # The formula is in the spec's language, so a spec can evaluate it.
        radius = crc.compile(f"param s = {s}\nregularizer g(x) = norm(x) * ({inverse})").regularizer([1.0])
        assert t([radius * (1 - 1e-6)]) <= s < t([radius * (1 + 1e-6)])


@pytest.mark.parametrize(
    ("text", "key", "phrases"),
    [
        ("discount f(d) = norm(d, 1)", "guarantee", ["do not apply"]),
        (
            "discount f(d) = norm(d)^2\nkernel rbf(1) in feature space",
            "guarantee",
            ["do not apply", "kernel"],
        ),
        (
            "regress huber(3)\nkernel rbf(1)",
            "influence",
            ["constant is 3", "is bounded", "here 1.", "below 1;"],
        ),
        ("regress logistic\nkernel rbf(1)", "influence", ["constant is 1", "here 0.5", "below 2;"]),
        ("classify logistic\nkernel rbf(1)", "influence", ["constant is 1", "here 0.25"]),
        ("regress pinball(0.2)\nkernel laplacian(1)", "influence", ["is bounded", "every λ > 0"]),
        ("regress squared\nkernel rbf(1)", "influence", ["not Lipschitz", "not bounded"]),
        ("regress absolute", "influence", ["not bounded", "linear kernel"]),
        (
            f"{PAPER}param tau: probability = 0.9\nregress pinball(tau)",
            "quantile",
            ["which is tau", "(2τ − 1)"],
        ),
    ],
)
def test_explain_judges_the_spec(text, key, phrases):
    prose = said(text, key)[1]
    assert [phrase for phrase in phrases if phrase not in prose] == []
