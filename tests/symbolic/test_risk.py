"""Risk measures and their duals, against the paper's examples and their definitions."""

import json

import cvxpy as cp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats
from support import blobs, cases, fit, minimum, table, theorem_one

import crc_compiler as crc

X, Y = (part[:120] for part in table("breast_cancer"))
D = np.random.default_rng(0).exponential(0.6, (12, X.shape[1]))
D -= D.mean(axis=0)
SAMPLES = "\nparam D: matrix\nnoise ~ samples(D)"


def exponential_cones(program):
    return program.problem.get_problem_data("CLARABEL")[0]["dims"].exp


@pytest.mark.parametrize("case", cases("risks"), ids=lambda c: c["id"])
def test_the_regularizer_of_each_case(case):
    spec = crc.compile(case["spec"])
    for point, expected in case["points"]:
        assert spec.regularizer(point) == pytest.approx(float(expected), rel=1e-6, abs=1e-7)
    assert json.loads(spec.explain().json())["exact"]
    direct, screened = (
        fit(case["spec"], 8 * blobs(80, 2, apart=2)[0], blobs(80, 2)[1], method=m)
        for m in ("direct", "screened")
    )
    assert screened.objective_ == pytest.approx(direct.objective_, rel=2e-6)


def test_example_one_is_a_second_order_program():
    S = np.cov(X.T) / 10
    expected = theorem_one(X, Y, lambda i, s: cp.quad_form(s, S) / 2)
    spec = "param S: covariance\ndivergence alpha(Q) = kl(Q)\nnoise ~ gaussian(S)"
    assert fit(spec, X, Y, S=S).objective_ == pytest.approx(expected, rel=1e-6)
    assert exponential_cones(crc.compile(spec).program(X, Y, S=S)) == 0


def test_example_two_takes_any_divergence():
    def g(i, s):  # the conjugate of Σ p·(q / p − 1)² over q ≥ 0
        shift = cp.Variable()
        return cp.sum(cp.pos(D @ s + shift + 2) ** 2 / 4 - 1) / len(D) - shift

    model = fit("divergence alpha(Q) = E[(Q - 1)^2]" + SAMPLES, X, Y, D=D)
    assert model.objective_ == pytest.approx(theorem_one(X, Y, g), rel=1e-6)


def test_example_three_shares_its_exponential_cones():
    w, b, xi = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(Y), nonneg=True)
    rows = [
        cp.sum(cp.exp(y * D @ w - y * (x @ w + b) + 1 - slack)) / len(D) <= 1
        for x, y, slack in zip(X, Y, xi, strict=True)
    ]
    spec = "divergence alpha(Q) = kl(Q)" + SAMPLES
    assert fit(spec, X, Y, D=D).objective_ == pytest.approx(
        minimum(cp.sum_squares(w) / 2 + cp.sum(xi), rows), rel=1e-6
    )
    assert exponential_cones(crc.compile(spec).program(X, Y, D=D)) == 2 * len(D)


@pytest.mark.parametrize(
    "noise", ["gaussian([[2, 0.6], [0.6, 1]])", "samples([[3, 1], [-1, 0.5], [-0.5, -2], [-1.5, 0.5]])"]
)
@pytest.mark.parametrize("risk", ["cvar(X, 0.6)", "entropic(X, 2)", "evar(X, 0.5)", "E[X] + stdev(X)"])
def test_theorem_four_the_derived_discount_trains_alike(risk, noise):
    spec = f"risk rho(X) = {risk}\nnoise ~ {noise}"
    data = 6 * blobs(80, 2, apart=2)[0], blobs(80, 2)[1]
    derived = fit(f"discount f(d) = {crc.compile(spec).discount}", *data)
    assert derived.objective_ == pytest.approx(fit(spec, *data).objective_, rel=2e-6)


DIVERGENCES = {
    "E[(Q - 1)^2] / 3": lambda q, p: (p @ (q - 1) ** 2 / 3, []),
    "E[(sqrt(Q) - 1)^2]": lambda q, p: (p @ (q - 2 * cp.sqrt(q) + 1), []),
    "E[Q - 1 - log(Q)]": lambda q, p: (p @ (q - 1 - cp.log(q)), []),
    "indicator(E[abs(Q - 1)] <= 0.3)": lambda q, p: (0, [p @ cp.abs(q - 1) <= 0.3]),
    "indicator(E[(Q - 1)^2] <= 0.5)": lambda q, p: (0, [p @ (q - 1) ** 2 <= 0.5]),
    "indicator(0.5 <= Q <= 3)": lambda q, p: (0, [q >= 0.5, q <= 3]),
    "indicator(kl(Q) <= 0.1 and Q <= 2)": lambda q, p: (0, [-p @ cp.entr(q) <= 0.1, q <= 2]),
    "max(kl(Q), E[abs(Q - 1)])": lambda q, p: (cp.maximum(-p @ cp.entr(q), p @ cp.abs(q - 1)), []),
}


@pytest.mark.parametrize("divergence", DIVERGENCES)
@settings(max_examples=5, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999))
def test_a_risk_is_the_supremum_over_densities(divergence, seed):
    random = np.random.default_rng(seed)
    outcomes, p = random.normal(size=6) * 10 ** random.uniform(-1, 1), random.dirichlet(np.ones(6))
    q = cp.Variable(6, nonneg=True)
    penalty, constraints = DIVERGENCES[divergence](q, p)
    expected = -minimum(penalty - (p * outcomes) @ q, [p @ q == 1, *constraints])
    spec = crc.compile(f"divergence alpha(Q) = {divergence}" + SAMPLES)
    assert spec.risk(outcomes, probabilities=p) == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.parametrize(
    "risk",
    ["cvar(X, 0.7)", "entropic(X, 0.5)", "evar(X, 0.4)", "E[X] + 0.3 * var(X)", "E[X] + E[pos(X - E[X])]",
     "E[X] + 0.5 * sqrt(E[pos(X - E[X])^2])", "0.5 * cvar(X, 0.2) + 0.5 * entropic(X, 1)",
     "max(cvar(X, 0.3), entropic(X, 1))", "min(t + E[pos(X - t) + pos(X - t)^2] for t)"],
)  # fmt: skip
def test_the_derived_divergence_is_tight_at_the_gradient(risk):
    spec, x = crc.compile(f"risk rho(X) = {risk}" + SAMPLES), np.array([1.0, -2.0, 0.4, 0.1, 2.2])
    density = np.array([spec.risk(x + step) - spec.risk(x - step) for step in 1e-5 * np.eye(5)]) / 2e-5 * 5
    density = 1 + (density / density.mean() - 1) * (1 - 1e-6)
    assert spec.divergence(density) == pytest.approx(density @ x / 5 - spec.risk(x), abs=1e-4)
    assert spec.divergence(np.ones(5)) == pytest.approx(0, abs=1e-7)
    assert spec.divergence(2 * np.ones(5)) == np.inf


@pytest.mark.parametrize(
    "noise, law",
    [("gaussian(1)", stats.norm), ("student(5, 1)", stats.t(5)), ("ellipsoid(1)", stats.beta(2, 2, -1, 2))],
)
@pytest.mark.parametrize(
    "loss, ell", [("pos(x) * 4", lambda x: 4 * x), ("pos(x) + pos(x)^2", lambda x: x + x * x)]
)
def test_elliptical_laws_are_integrated_exactly(noise, law, loss, ell):
    spec = crc.compile(f"let ell(x) = {loss}\nrisk rho(X) = min(t + E[ell(X - t)] for t)\nnoise ~ {noise}")

    def bound(t):
        return (
            t + integrate.quad(lambda z: ell(3 * z - t) * law.pdf(z), max(t / 3, law.ppf(0)), law.ppf(1))[0]
        )

    expected = optimize.minimize_scalar(bound, bounds=(-12, 3 * law.ppf(0.999)), options={"xatol": 1e-9}).fun
    assert spec.regularizer([1, 2, 2]) == pytest.approx(expected, rel=1e-6)
    if noise == "gaussian(1)" or "^" not in loss:
        assert fit(spec.text, 9 * blobs(100, 3, apart=2)[0], blobs(100, 3)[1]).coef_.any()


def test_the_worst_law_of_a_mixture_is_not_the_sum_of_worst_laws():
    g = crc.compile("risk rho(X) = 0.5 * cvar(X, 0.5) + 0.5 * cvar(X, 0.9)\nnoise ~ moments(1)").regularizer
    spectrum = 1.0 * (np.arange(100) >= 50) + 5.0 * (np.arange(100) >= 90)
    z = cp.Variable(100)
    expected = -minimum(-spectrum @ z / 100, [cp.sum(z) == 0, cp.sum_squares(z) <= 100])
    assert g([1.0]) == pytest.approx(expected, rel=1e-6)


def test_independent_laws():
    uniform = crc.compile("risk rho(X) = entropic(X, 2)\nnoise ~ uniform([1, 0.5])")
    assert uniform.regularizer([1, 0]) == pytest.approx(np.log(np.sinh(2) / 2) / 2)
    inverted = crc.compile("risk rho(X) = cvar(X, 0.8)\nnoise ~ uniform([1, 0.5])")
    assert inverted.regularizer([1, 0]) == pytest.approx(0.8, rel=1e-4)
    sampled = crc.compile("risk rho(X) = expectile(X, 0.8)\nnoise ~ uniform([1, 0.5])")
    assert "approximation" in sampled.explain()
    assert sampled.regularizer([1, 0]) == pytest.approx(1 / 3, rel=0.01)
    for spec in (uniform, inverted, sampled):
        assert fit(spec.text, 5 * blobs(300, 2)[0], blobs(300, 2)[1]).coef_.any()


def test_edge_levels_give_the_limits():
    for risk, mean_at, worst_at in (("cvar", 0, 1), ("evar", 0, 1), ("entropic", 0, np.inf)):
        spec = crc.compile(f"param k = 0.5\nrisk rho(X) = {risk}(X, k)" + SAMPLES)
        assert spec.risk([1, 2, 6], k=mean_at) == pytest.approx(3)
        assert spec.risk([1, 2, 6], k=worst_at) == pytest.approx(6)


@pytest.mark.parametrize(
    "risk, count, chances",
    [("entropic(X, 5)", 20_000, None), ("entropic(X, 100)", 2000, None), ("cvar(X, 0.999)", 50, None),
     ("cvar(X, 0.9)", 3000, None), ("evar(X, 0.9)", 1000, None),
     ("entropic(X, 3)", 14, [0.5, 0.25, 0.25 - 1.001001e-6, 1e-6, 1e-9, 1e-12] + [0] * 8)],
)  # fmt: skip
def test_hard_samples_train_to_a_certified_gap(risk, count, chances):
    X, y = blobs(500, 20, apart=2)
    draws = 0.05 * np.random.default_rng(1).standard_t(3, (count, 20))
    p = np.full(count, 1 / count) if chances is None else np.array(chances)
    spec = f"param D: matrix\nparam p: vector\nrisk rho(X) = {risk}\nnoise ~ samples(D, p)"
    model = fit(spec, X, y, D=draws, p=p)
    if "entropic" in risk:
        w, gamma = model.coef_[0], float(risk[12:-1])
        g = [special.logsumexp(gamma * (draws - p @ draws) @ s, b=p) / gamma for s in (-w, w)]
        hinge = np.maximum(1 - y * model.decision_function(X) + np.take(g, y > 0), 0)
        assert model.objective_ == pytest.approx(w @ w / 2 + hinge.sum())
    assert model.coef_.any()


def test_cuts_agree_with_the_cone_form():
    X, y = blobs(200, 5, apart=2)
    draws = 0.1 * np.random.default_rng(1).standard_t(3, (400, 5))
    spec = "risk rho(X) = cvar(X, 0.9)" + SAMPLES
    exact = crc.compile(spec).program(X, y, D=draws - draws.mean(axis=0)).problem.solve(solver="CLARABEL")
    assert fit(spec, X, y, D=draws).objective_ == pytest.approx(exact, rel=2e-6)


def test_the_worst_case_reweighting():
    model = fit("risk rho(X) = entropic(X, 2)" + SAMPLES, X, Y, D=D)
    scores = D @ model.coef_[0]
    assert model.worst_case_weights() == pytest.approx(special.softmax([2 * scores, -2 * scores], axis=1))


def test_biased_samples_are_centred_with_a_word():
    spec = "risk rho(X) = cvar(X, 0.5)" + SAMPLES
    with pytest.warns(crc.CRCWarning, match="centred"):
        biased = crc.compile(spec).estimator(D=D + 1).fit(X, Y)
    assert biased.objective_ == pytest.approx(fit(spec, X, Y, D=D).objective_)


@pytest.mark.parametrize(
    "statement, words",
    [
        ("divergence alpha(Q) = indicator(Q <= 2)", ["cvar(X, 0.5)", "is coherent", "Theorem 4.1"]),
        ("divergence alpha(Q) = kl(Q) / 3", ["entropic(X, 3)", "not coherent"]),
        ("divergence alpha(Q) = indicator(kl(Q) <= log(2))", ["evar(X, 0.5)", "is coherent"]),
        ("risk rho(X) = E[X] + 0.1 * stdev(X)", ["not monotone"]),
        ("risk rho(X) = E[X] + 0.001 * var(X)", ["not monotone"]),
    ],
)
def test_explain_names_the_risk(statement, words):
    explanation = " ".join(crc.compile(statement + SAMPLES).explain().split())
    assert [word for word in words if word not in explanation] == []


@pytest.mark.parametrize(
    "statement, noise, reason",
    [
        ("risk rho(X) = min(worst(X), E[X] + 1)", "gaussian(1)", "not convex"),
        ("risk rho(X) = E[pos(X)]", "gaussian(1)", "translation invariant"),
        ("risk rho(X) = 2 * cvar(X, 0.5)", "gaussian(1)", "translation invariant"),
        ("risk rho(X) = cvar(X, 0.5) + 1", "gaussian(1)", "must be 0"),
        ("risk rho(X) = E[X] - stdev(X)", "gaussian(1)", "not convex"),
        ("risk rho(X) = quantile(X, 0.3)", "gaussian(1)", "below the mean"),
        ("risk rho(X) = cvar(X, 95)", "gaussian(1)", "between 0 and 1"),
        ("divergence alpha(Q) = E[Q^2]", "gaussian(1)", "must be 0 at Q = 1"),
        ("risk rho(X) = entropic(X, 1)", "student(30, 1)", "infinite.*cvar"),
        ("risk rho(X) = evar(X, 0.9)", "moments(1)", "infinite.*cvar"),
        ("risk rho(X) = worst(X)", "gaussian(1)", "infinite"),
        ("risk rho(X) = worst(X)", "laplace(1)", "infinite"),
        ("divergence alpha(Q) = indicator(E[abs(Q - 1)] <= 0.1)", "gaussian(1)", "infinite"),
        ("divergence alpha(Q) = E[(sqrt(Q) - 1)^2]", "laplace(1)", "infinite"),
        ("risk rho(X) = E[X] + var(X)", "student(2, 1)", "infinite"),
        ("risk rho(X) = cvar(X, 0.9)", "student(1, 1)", "infinite"),
        ("risk rho(X) = quantile(X, 0.9)", "samples([[1], [-1]])", "not convex.*cvar"),
        ("risk rho(X) = worst(X)", "samples([[1], [-1]], [0.5, 0.6])", "sum of 1"),
        ("risk rho(X) = worst(X)", "samples([[1], [-1]], [1.5, -0.5])", "negative"),
        ("risk rho(X) = worst(X)", None, "needs a noise law"),
    ],
)
def test_refusals(statement, noise, reason):
    with pytest.raises(crc.SpecError, match=reason):
        crc.compile(statement + (f"\nnoise ~ {noise}" if noise else ""))
