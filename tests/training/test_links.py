"""Counts and amounts: losses with a link, and `row.y`."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import LinearRegression, TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance

import crc_compiler as crc
from crc_compiler import analysis

POWERS = {"poisson": 1, "gamma": 2, "tweedie(1.5)": 1.5, "tweedie(1)": 1, "tweedie(2)": 2}
SKEWED = "discount f(d) = indicator(-0.02 <= d and d <= 0.1)\n"


def table(power, rows=150, seed=0, unit=1.0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 3))
    mean = np.exp(X @ [0.5, -0.3, 0] + 0.4)
    y = (
        random.gamma(2, mean / 2)
        if power == 2
        else random.poisson(mean) * random.gamma(50, 0.02, rows) ** (power > 1)
    )
    return X, unit * y, random.uniform(0.5, 2, rows)


X, Y, WEIGHTS = table(1)


def peer(power, X, y, weights, C=1.0):
    alpha = 1 / (C * weights.sum())
    return TweedieRegressor(power=power, alpha=alpha, link="log", solver="newton-cholesky", tol=1e-11).fit(
        X, y, weights
    )


@settings(max_examples=16, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(POWERS)),
    st.sampled_from([60, 20_000]),
    st.sampled_from([1e-3, 1, 1e5]),
    st.booleans(),
)
def test_they_agree_with_scikit_learn(loss, rows, unit, is_sparse):
    X, y, weights = table(power := POWERS[loss], rows, unit=unit)
    model = crc.CRCRegressor(f"regress {loss}").fit(sparse.csr_array(X) if is_sparse else X, y, weights)
    expected = peer(power, X, y, weights)
    deviance = mean_tweedie_deviance(y, expected.predict(X), sample_weight=weights, power=power)
    assert model.objective_ == pytest.approx(
        (expected.coef_ @ expected.coef_ + weights.sum() * deviance) / 2, rel=2e-6
    )
    assert model.predict(X) == pytest.approx(expected.predict(X), rel=1e-2)


@pytest.mark.parametrize("method", ["direct", "newton"])
def test_a_discount_moves_the_score_both_ways(method):
    w, b, up, down = cp.Variable(3), cp.Variable(), cp.Variable(), cp.Variable()
    ends = [X @ w + b - down, X @ w + b + up]
    worst = cp.maximum(*(cp.exp(z) - cp.multiply(Y, z + 1) + Y * np.log(np.maximum(Y, 1)) for z in ends))
    reach = [down >= cp.sum(cp.maximum(0.1 * w, -0.02 * w)), up >= cp.sum(cp.maximum(-0.1 * w, 0.02 * w))]
    best = cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + WEIGHTS @ worst), reach).solve("CLARABEL")
    model = crc.CRCRegressor(SKEWED + "regress poisson", method=method).fit(X, Y, WEIGHTS)
    assert model.objective_ == pytest.approx(best, rel=2e-6)


@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie(1.5)"])
def test_the_program_and_the_emitted_modules_agree(loss):
    (X, y, weights), spec = table(POWERS[loss], 50), crc.compile(f"{SKEWED}regress {loss}")
    model, training, predictor = spec.estimator().fit(X, y, weights), {}, {}
    assert spec.program(X, y, weights).problem.solve("CLARABEL") == pytest.approx(model.objective_, rel=1e-5)
    exec(spec.emit(), training)
    exec(crc.emit_predictor(model), predictor)
    assert training["fit"](X, y, weights).predict(X) == pytest.approx(model.predict(X), rel=5e-3)
    assert predictor["predict"](X) == pytest.approx(model.predict(X))
    with pytest.raises(ValueError, match=r"row\.y"):
        training["fit"](X, -y - 1)
    assert "exp(z)" in str(spec.explain())


def test_dask_kernels_and_gaps():
    da = pytest.importorskip("dask.array")
    model, rows = crc.CRCRegressor("regress poisson"), da.from_array(X, (60, 3))
    expected = peer(1, X, Y, WEIGHTS).predict(X)
    assert model.fit(rows, Y, WEIGHTS).predict(rows).compute() == pytest.approx(expected, rel=1e-2)
    with pytest.raises(crc.DataError, match="0 or more, but is -1 at row 140"):
        model.fit(rows, np.where(np.arange(150) == 140, -1, Y))
    linear = crc.CRCRegressor("regress poisson\nkernel polynomial(1, 1, 0)").fit(X, Y, WEIGHTS)
    assert linear.predict(X) == pytest.approx(expected, rel=1e-2)
    holed = np.where(np.arange(150)[:, None] % 7 == np.arange(3), np.nan, X)
    assert crc.CRCRegressor("measured x\nregress poisson").fit(holed, Y).coef_ == pytest.approx(
        [0.5, -0.3, 0], abs=0.15
    )


@pytest.mark.parametrize(
    ("loss", "bad"), [("poisson", -2), ("gamma", 0), ("tweedie(1.2)", -1), ("tweedie(2)", 0)]
)
def test_a_target_outside_the_range_is_refused_by_row(loss, bad):
    with pytest.raises(crc.DataError, match=f"row.y must be .* but is {bad} at row 7"):
        crc.CRCRegressor(f"regress {loss}").fit(X, np.where(np.arange(150) == 7, bad, Y + 1))


def test_the_power_may_be_a_parameter():
    model = crc.CRCRegressor("param p = 1.5\nregress tweedie(p)")
    for p, y in ((1, Y), (1.3, Y), (2, Y + 1)):
        assert model.set_params(p=p).fit(X, y, WEIGHTS).coef_ == pytest.approx(
            peer(p, X, y, WEIGHTS).coef_, abs=2e-3
        )
    with pytest.raises(crc.DataError, match="must be positive, but is 0 at row"):
        model.fit(X, Y)


def test_counts_that_are_all_zero_have_no_fit():
    with pytest.raises(crc.CRCError, match="no optimum"):
        crc.CRCRegressor("regress poisson").fit(X, 0 * Y)


def test_a_loss_of_the_user_s_own_may_have_the_link():
    spec = "let L(z) link log = (row.y + 2) * log(2 + exp(z)) - nonnegative(row.y) * z\nregress L"
    w, b = cp.Variable(3), cp.Variable()
    losses = cp.multiply(Y + 2, cp.logistic(X @ w + b - np.log(2)) + np.log(2)) - cp.multiply(Y, X @ w + b)
    best = cp.Problem(cp.Minimize(cp.sum_squares(w) / 2 + cp.sum(losses))).solve("CLARABEL")
    assert crc.CRCRegressor(spec).fit(X, Y).objective_ == pytest.approx(best, rel=2e-6)


def test_a_loss_of_the_residual_may_use_the_target():
    model = crc.CRCRegressor("let relative(r) = (r / row.y)^2\nregress relative\npenalty r(w) = 0").fit(
        X, Y + 1
    )
    assert model.predict(X) == pytest.approx(
        LinearRegression().fit(X, Y + 1, (Y + 1.0) ** -2).predict(X), abs=2e-3
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("classify poisson", "for 'regress'"),
        ("let L(m) link logit = pos(1 - m)\nregress L", "is for 'classify'"),
        ("let L(z) link probit = z^2", "'link log' or 'link logit'"),
        ("let L(m) = pos(row.y - m)\nclassify L", "a regression's target"),
        ("regress tweedie(3)", "2 - p|0 or more|convex"),
        ("measured y\nregress poisson", "no 'measured y'"),
        ("measured x ~ gaussian(row.y)\nregress squared", "target is unknown"),
    ],
)
def test_bad_specs(text, message):
    with pytest.raises(crc.SpecError, match=message):
        crc.compile(text)


def test_the_link_gives_the_probabilities():
    own = "let L(m) {} = softplus(-m)\nclassify L"
    assert not hasattr(crc.CRCClassifier(own.format("")), "predict_proba")
    found, expected = (
        crc.CRCClassifier(s).fit(X, Y > 1) for s in (own.format("link logit"), "classify logistic")
    )
    assert found.predict_proba(X) == pytest.approx(expected.predict_proba(X))
    assert (
        crc.compile("param link = 2\nparam gamma = 1\ndiscount f(d) = link * gamma * norm(d)^2").regularizer(
            [4.0]
        )
        == 2
    )


def test_the_commands_and_the_analyses(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.crc").write_text("discount f(d) = indicator(norm(d) <= 0.05)\nregress poisson")
    frame = pd.DataFrame(X, columns=list("abc"))
    frame.assign(n=Y).to_csv("t.csv", index=False)
    found, model = run("fit m.crc t.csv --target n --out m --json").json, crc.load_model("m")
    predictions = run("predict m t.csv").table.prediction
    for score, guess in ((found["training"], predictions), (found["baseline"]["training"], 0 * Y + Y.mean())):
        assert score["loss"] == pytest.approx(mean_tweedie_deviance(Y, guess, power=1) / 2)
    assert analysis.stress(model, frame, Y, noise=0.01, scales=[0], draws=1).error == pytest.approx(
        found["training"]["loss"]
    )
    assert analysis.guarantee(model, frame, noise=0.01).interval.prod(axis=1) == pytest.approx(predictions**2)
    run("report m t.csv --noise gaussian(0.01)")
    assert "log(mean of n)" in (page := (tmp_path / "report.html").read_text()) and "Not shown" not in page
    frame.assign(n=Y - 1).to_csv("t.csv", index=False)
    assert f"line {np.argmin(Y) + 2}" in run("fit m.crc t.csv --target n", 1).err
