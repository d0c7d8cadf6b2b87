"""`measured`, against the textbook's formulas, the likelihood's maximum, and programs written out."""

import warnings

import cvxpy as cp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from readings import (
    BARS,
    FRAME,
    LABELS,
    LOGISTIC,
    SD,
    SLOPES,
    SQUARED,
    SY,
    TARGET_BARS,
    X,
    Y,
    conditioned,
    expanded,
    simulated,
    textbook,
)
from scipy import integrate, optimize, sparse, special, stats
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import crc_compiler as crc
from crc_compiler.errors import CRCNote
from crc_compiler.estimators.estimator import fitted_model
from crc_compiler.training.measurement.conditioning import Population, Readings
from crc_compiler.training.measurement.probabilities import mean_logistic


@pytest.fixture(scope="module")
def line():
    return crc.CRCRegressor(BARS + TARGET_BARS + SQUARED).fit(FRAME, Y, sy=SY)


@pytest.fixture(scope="module")
def classifier():
    # At the default gap, rounding moves a probability in its sixth digit.
    return crc.CRCClassifier(BARS + LOGISTIC, tol=1e-10).fit(FRAME, LABELS)


# The stage


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(1, 6), st.booleans(), st.booleans())
def test_conditioning_is_the_textbook_s_in_any_units(seed, width, full, shared):
    random = np.random.default_rng(seed)
    mixing = random.normal(size=(width, width + 2))
    mean, T, units = random.normal(size=width), mixing @ mixing.T, 10.0 ** random.integers(-8, 9, width)
    rows = np.where(random.random((9, width)) < 0.3, np.nan, random.normal(size=(9, width)))
    roots = random.normal(size=(1 if shared else 9, width, width)) * (1 if full else np.eye(width))
    roots *= random.random((len(roots), width, 1)) < 0.7  # some values are exact
    V = roots @ roots.swapaxes(1, 2)
    scaled = V * np.outer(units, units)
    readings = Readings(rows * units, scaled if full else np.einsum("rii->ri", scaled))
    population = Population(mean * units, T * np.outer(units, units))
    pairs = [textbook(mean, T, x, V[i % len(V)]) for i, x in enumerate(rows)]
    (m, S), w = map(np.array, zip(*pairs, strict=True)), random.normal(size=width)
    assert population.means(readings) / units == pytest.approx(m, abs=1e-8)
    assert population.covariances(readings) / np.outer(units, units) == pytest.approx(S, abs=1e-8)
    assert population.times(readings, w / units) / units == pytest.approx(S @ w, abs=1e-8)


def test_the_population_and_the_line_have_the_greatest_likelihood():
    rows, bars, y, sy = simulated(1500, gaps=0.2)
    rows, bars, lower = rows[:, :2], bars[:, :2], np.tril_indices(3)
    variances = np.nan_to_num(np.column_stack([bars, sy]) ** 2, nan=1e8)
    values = np.nan_to_num(np.column_stack([rows, y]))

    def covariance(point):
        root = np.zeros((3, 3))
        root[lower] = point[3:]
        return root @ root.T

    def deviance(point):
        total, offsets = covariance(point) + variances[:, :, None] * np.eye(3), values - point[:3]
        squares = offsets * np.linalg.solve(total, offsets[:, :, None])[:, :, 0]
        return np.linalg.slogdet(total)[1].mean() + squares.sum(axis=1).mean()

    best = optimize.minimize(deviance, [0, 3, 0, 1, 0, 1, 0, 0, 1]).x
    T, model = covariance(best), crc.CRCRegressor(BARS + TARGET_BARS + SQUARED).fit(rows, y, sd=bars, sy=sy)
    found, slopes = fitted_model(model).measurement.population, np.linalg.solve(T[:2, :2], T[:2, 2])
    assert found.mean == pytest.approx(best[:2], abs=1e-3)
    assert found.covariance == pytest.approx(T[:2, :2], abs=2e-3)
    assert model.coef_ == pytest.approx(slopes, abs=2e-3)
    assert model.scatter_**2 == pytest.approx(T[2, 2] - slopes @ T[:2, 2], abs=5e-3)


@pytest.mark.parametrize("deviation", [0, 0.01, 0.9, 1.3, 1.4, 6, 300])
def test_the_mean_of_the_logistic_function(deviation):
    for score in (-7.0, 0.3, 2.0):
        expected = integrate.quad(
            lambda e, score=score: special.expit(score + deviation * e) * stats.norm.pdf(e),
            -9, 9, points=np.clip((np.array([-20, 0, 20]) - score) / max(deviation, 1), -8, 8), epsabs=1e-12,
        )[0]  # fmt: skip
        assert mean_logistic(np.array([score]), np.array([deviation])) == pytest.approx(expected, abs=1e-8)


# Fits


def test_the_slopes_and_the_scatter_come_back_where_least_squares_shrinks_them():
    rows, bars, y, sy = simulated(30_000)
    model = crc.CRCRegressor(BARS + TARGET_BARS + SQUARED).fit(rows, y, sd=bars, sy=sy)
    assert model.coef_ == pytest.approx(SLOPES, abs=0.06)
    assert model.scatter_ == pytest.approx(0.5, abs=0.05)
    assert LinearRegression().fit(rows, y).coef_[0] < 1.4
    rows, bars, targets, _ = simulated(20_000, seed=1, gaps=0.2, target_bar=0)
    low, high = model.predict_interval(rows, 0.9, sd=bars)
    assert np.mean((low < targets) & (targets < high)) == pytest.approx(0.9, abs=0.015)


@pytest.mark.parametrize(
    ("statements", "loss", "hedge"),
    [
        ("regress absolute", cp.abs, 0),
        ("regress huber(0.5)", lambda r: cp.huber(r, 0.5) / 2, 0),
        ("regress pinball(0.8)", lambda r: cp.maximum(0.8 * r, -0.2 * r), 0),
        ("regress eps_insensitive(0.3)", lambda r: cp.pos(cp.abs(r) - 0.3), 0),
        ("regress absolute\ndiscount f(d) = indicator(norm(d) <= 0.1)", cp.abs, 0.1),
    ],
)
def test_any_loss_takes_the_scaled_residuals(statements, loss, hedge):
    model = crc.CRCRegressor(BARS + TARGET_BARS + statements).fit(X, Y, sd=SD, sy=SY)
    (moved, targets, scales), spread = expanded(model), conditioned(model)[0].std(axis=0)
    w, b = cp.Variable(3), cp.Variable()
    rows = loss(cp.multiply(scales, targets - moved @ w - b)) + hedge * scales * cp.norm(w)
    penalty = cp.sum_squares(cp.multiply(spread, w)) / 2
    assert model.objective_ == pytest.approx(
        cp.Problem(cp.Minimize(penalty + cp.sum(rows))).solve(), rel=2e-6
    )
    assert fitted_model(model).scatter.weighting.w == pytest.approx(model.coef_, abs=0.05)


def test_a_discount_may_hedge_over_what_is_still_unknown():
    model = crc.CRCClassifier(BARS + "discount f(d) = indicator(mahalanobis(d, row.cov) <= 0.5)")
    (m, S), w, b = conditioned(model.fit(X, LABELS, sd=SD)), cp.Variable(3), cp.Variable()
    room = cp.hstack([0.5 * cp.norm(np.linalg.cholesky(own).T @ w) for own in S])
    hinge = cp.pos(1 - cp.multiply(2.0 * LABELS - 1, m @ w + b) + room)
    best = cp.Problem(cp.Minimize(cp.sum_squares(cp.multiply(m.std(axis=0), w)) / 2 + cp.sum(hinge))).solve(
        "CLARABEL"
    )
    assert model.objective_ == pytest.approx(best, rel=2e-6)
    program = crc.compile(model.spec).program(X, LABELS, sd=SD)
    assert program.problem.solve("CLARABEL") == pytest.approx(best, rel=2e-6)


def test_exact_values_give_least_squares_and_its_interval():
    rows, _, y, _ = simulated(25)
    model = crc.CRCRegressor(BARS + TARGET_BARS + SQUARED).fit(rows, y, sd=0, sy=0)
    design = np.column_stack([rows, np.ones(25)])
    beta, (squares,), *_ = np.linalg.lstsq(design, y)
    leverage = np.einsum("ri,ij,rj->r", design, np.linalg.inv(design.T @ design), design)
    half = stats.t.ppf(0.975, 21) * np.sqrt(squares / 21 * (1 + leverage))
    assert (model.true_values(rows, sd=0) == rows).all()
    ends = np.array(model.predict_interval(rows, sd=0))
    assert ends == pytest.approx(design @ beta + [[-1], [1]] * half, abs=1e-5)


def test_probabilities_allow_for_each_row_s_errors(classifier):
    m, S = conditioned(classifier)
    normal = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)

    def chances(w, b):
        return special.expit((m @ w + b)[:, None] + np.sqrt(w @ S @ w)[:, None] * normal).mean(axis=1)

    def objective(point):
        likelihoods = np.abs(1 - LABELS - chances(point[:3], point[3]))
        return np.sum((m.std(axis=0) * point[:3]) ** 2) / 2 - np.log(likelihoods).sum()

    w, b = classifier.coef_[0], classifier.intercept_[0]
    assert [*w, b] == pytest.approx(optimize.minimize(objective, np.ones(4)).x, abs=3e-3)
    assert classifier.predict_proba(FRAME)[:, 1] == pytest.approx(chances(w, b), abs=1e-4)


def test_a_row_with_nothing_observed_gets_about_the_base_rate():
    rows, bars, y, _ = simulated(2000, gaps=0.1)
    model = crc.CRCClassifier(BARS + LOGISTIC).fit(rows, y > 2, sd=bars)
    assert model.predict_proba(np.full((1, 3), np.nan), sd=0)[0, 1] == pytest.approx(np.mean(y > 2), abs=0.04)


def test_a_full_covariance_turns_with_the_rows():
    rows, bars, y, _ = simulated(300)
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    V = turn.T @ (bars[:, :, None] ** 2 * np.eye(3)) @ turn
    turned = crc.CRCRegressor("param V: covariance per row\nmeasured x ~ gaussian(V)\n" + SQUARED)
    straight = crc.CRCRegressor(BARS + SQUARED).fit(rows, y, sd=bars)
    assert turn @ turned.fit(rows @ turn, y, V=V).coef_ == pytest.approx(straight.coef_, abs=2e-3)


def test_units_make_no_difference(line):
    units = np.array([1e-7, 1e9, 1.0])
    model = crc.CRCRegressor(line.spec).fit(X * units + [0, 1.7e9, 0], 1e3 * Y, sd=SD * units, sy=1e3 * SY)
    assert model.coef_ * units / 1e3 == pytest.approx(line.coef_, rel=1e-4)


def test_a_whole_weight_is_that_many_repeats(line):
    counts = np.resize([2, 0, 1, 3], len(Y))
    weighted = crc.CRCRegressor(line.spec).fit(X, Y, counts, sd=SD, sy=SY)
    rows, y, bars, sy = (np.repeat(part, counts, axis=0) for part in (X, Y, SD, SY))
    repeated = crc.CRCRegressor(line.spec).fit(rows, y, sd=bars, sy=sy)
    whole = ~np.isnan(X).any(axis=1)  # whether gaps tell is tested by rows, whatever their weights
    ends = [
        np.array(model.predict_interval(X, counts=True, sd=SD))[:, whole] for model in (weighted, repeated)
    ]
    assert ends[0] == pytest.approx(ends[1], abs=1e-4)


@pytest.mark.parametrize(
    "spelled",
    [
        np.ma.masked_array(np.nan_to_num(X, nan=-999), np.isnan(X)),
        pd.DataFrame(X).astype("Float64"),
        pd.DataFrame(X).astype(object).where(~np.isnan(X), None),
        pl.DataFrame(X).fill_nan(None),
        sparse.csr_array(X),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_spelling_of_a_gap_gives_one_model(spelled):
    expected = crc.CRCClassifier("measured x").fit(X, LABELS).decision_function(X)
    model = crc.CRCClassifier("measured x").fit(spelled, LABELS)
    assert model.decision_function(spelled) == pytest.approx(expected)


@pytest.mark.parametrize("shape", ["constant", "collinear", "wide"])
@pytest.mark.parametrize("bar", [0, 0.05])
def test_degenerate_columns_fit(shape, bar):
    random = np.random.default_rng(1)
    true = random.normal(size=(15, 30) if shape == "wide" else (60, 4))
    true[:, 1] = {"constant": 7, "collinear": 2 * true[:, 0], "wide": true[:, 1]}[shape]
    rows, y = random.normal(true, bar), true[:, 0] + 0.1 * random.normal(size=len(true))
    rows[::7, 2] = rows[3, 1] = np.nan
    with warnings.catch_warnings(action="ignore", category=crc.CRCWarning):
        model = crc.CRCRegressor(BARS + "regress squared", sd=bar).fit(rows, y)
    assert model.gap_ <= 1e-6
    assert model.score(rows, y) > 0.9


def test_a_kernel_works_on_the_true_rows():
    model = crc.CRCClassifier(BARS + "kernel rbf(0.3)").fit(X, LABELS, sd=SD)
    m, _ = conditioned(model)
    expected = crc.CRCClassifier("kernel rbf(0.3)").fit(m, LABELS).decision_function(m)
    assert model.decision_function(X, sd=SD) == pytest.approx(expected, abs=1e-3)


def test_dask_gives_the_same_model(line):
    da = pytest.importorskip("dask.array")
    rows, bars = da.from_array(X, (50, 3)), da.from_array(SD, (35, 3))
    model = crc.CRCRegressor(line.spec).fit(rows, Y, sd=bars, sy=SY)
    assert [*model.coef_, model.scatter_] == pytest.approx([*line.coef_, line.scatter_], rel=1e-3)
    ends = np.array([end.compute() for end in model.predict_interval(rows, sd=bars)])
    assert ends == pytest.approx(np.array(line.predict_interval(FRAME)), abs=5e-3)


# Bars in the frame


def test_bars_in_the_frame_need_no_routing(classifier):
    by_keyword = crc.CRCClassifier(classifier.spec, tol=classifier.tol).fit(X, LABELS, sd=SD)
    assert classifier.predict_proba(FRAME) == pytest.approx(by_keyword.predict_proba(X, sd=SD))
    assert classifier.feature_names_in_.tolist() == ["a", "b", "c"]
    pipeline = make_pipeline(FunctionTransformer(), crc.CRCClassifier(classifier.spec))
    search = GridSearchCV(pipeline, {"crcclassifier__C": [1e-3, 1]}, cv=2, scoring="neg_log_loss")
    assert search.fit(FRAME, LABELS).best_params_ == {"crcclassifier__C": 1}
    halves = [(np.arange(60), np.arange(60, 120)), (np.arange(60, 120), np.arange(60))]
    held = cross_val_predict(classifier, FRAME, LABELS, cv=halves, method="predict_proba")[60:]
    assert held == pytest.approx(
        by_keyword.fit(X[:60], LABELS[:60], sd=SD[:60]).predict_proba(X[60:], sd=SD[60:])
    )


def test_new_rows_must_bring_their_bars(classifier):
    values = FRAME[["a", "b", "c"]].dropna()
    with pytest.raises(crc.DataError, match=r"'a_err'.*sd=0"):
        classifier.predict(values)
    expected = values.to_numpy() @ classifier.coef_[0] + classifier.intercept_
    assert classifier.decision_function(values, sd=0) == pytest.approx(expected)
    assert classifier.decision_function(FRAME.dropna(), sd=0) == pytest.approx(expected)


def test_bars_match_by_name_and_in_any_dtype(classifier):
    expected = classifier.decision_function(FRAME)
    turned = classifier.decision_function(FRAME[["a", "b", "c"]], sd=FRAME[["c_err", "a_err", "b_err"]])
    assert turned == pytest.approx(expected)
    for backend in ("numpy_nullable", "pyarrow"):
        frame = FRAME.convert_dtypes(dtype_backend=backend)
        assert classifier.decision_function(frame) == pytest.approx(expected)


def test_a_hedge_may_use_bars_that_are_empty_with_their_values():
    model = crc.CRCClassifier(BARS + "discount f(d) = indicator(abs(d) <= 0.1 * sd)")
    expected = model.fit(X, LABELS, sd=np.nan_to_num(SD)).objective_
    assert model.fit(FRAME, LABELS).objective_ == pytest.approx(expected)
    da = pytest.importorskip("dask.array")
    lazy = model.fit(da.from_array(X, (50, 3)), LABELS, sd=da.from_array(SD, (50, 3)))
    assert lazy.objective_ == pytest.approx(expected, rel=1e-5)


def test_the_likeliest_of_several_classes_is_the_predicted_one():
    model = crc.CRCClassifier(BARS + LOGISTIC).fit(FRAME, np.digitize(Y, [-1, 1]))
    assert (model.predict_proba(FRAME).argmax(axis=1) == model.predict(FRAME)).all()


# Guidance and bad input


def test_overstated_bars_are_mentioned():
    rows, bars, y, sy = simulated(400)
    model = crc.CRCRegressor(BARS + TARGET_BARS + SQUARED)
    with warnings.catch_warnings(action="error"):
        model.fit(rows, y, sd=bars, sy=sy)
    with pytest.warns(crc.CRCWarning, match="overstated"):
        model.fit(rows, y, sd=1.5 * bars, sy=2 * sy)


def test_one_matrix_is_not_taken_for_the_variances_of_as_many_rows():
    V = 0.1 + 0.1 * np.eye(3)
    model = crc.CRCClassifier("param V: covariance per row\nmeasured x ~ gaussian(V)").fit(X, LABELS, V=V)
    with pytest.raises(crc.DataError, match="could be one matrix"):
        model.predict(X[:3], V=V)
    assert model.true_values(X[:3], V=np.array([V] * 3)) == pytest.approx(model.true_values(X, V=V)[:3])


def test_a_hedged_regression_gets_one_note():
    rows, bars, y, _ = simulated(30)
    with pytest.warns(CRCNote, match="shrinks the slopes.*measured") as caught:
        spec = "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 0.3)\n" + SQUARED
        crc.CRCRegressor(spec).fit(rows, y, sd=bars)
    assert len(caught) == 1


def changed(column, value, rows=5):
    frame = FRAME.fillna(1.0)
    frame.loc[rows, column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (changed("b_err", -0.1), r"negative.*row 5, column 'b'"),
        (changed("b_err", np.inf), r"infinite.*row 5, column 'b'"),
        (changed("b_err", np.nan), r"empty.*row 5, column 'b'.*0 if"),
        (changed("b", np.inf), r"infinite.*row 5, column 'b'"),
        (changed("b", np.nan, slice(None)), r"every row of column 'b'"),
        (FRAME.drop(columns="b"), r"'b_err' is an error bar with no value"),
        (FRAME.drop(columns="b_err"), r"no column 'b_err'"),
    ],
)
def test_bad_values_are_placed(frame, message):
    with pytest.raises(crc.DataError, match=message), warnings.catch_warnings(action="ignore"):
        crc.CRCClassifier(BARS).fit(frame, LABELS)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (changed("b", np.nan), "no value in row 5, column 'b'"),
        (changed("c_err", 9.0, slice(None)), "column 'c'.*holds no information"),
    ],
)
def test_doubtful_bars_are_mentioned(frame, message):
    with pytest.warns(crc.CRCWarning, match=message):
        assert crc.CRCClassifier(BARS).fit(frame, LABELS).gap_ <= 1e-6


def test_a_covariance_must_be_semidefinite():
    V = np.tile(0.1 * np.eye(3), (len(X), 1, 1))
    V[7, 0, 1] = V[7, 1, 0] = 0.5
    with pytest.raises(crc.DataError, match=r"semidefinite.*row 7"):
        model = crc.CRCClassifier("param V: covariance per row\nmeasured x ~ gaussian(V)")
        model.fit(np.nan_to_num(X), LABELS, V=V)


def test_a_gap_without_measured_names_the_statement():
    with pytest.raises(crc.DataError, match="'measured x'"):
        crc.CRCClassifier().fit(X, LABELS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("measured y ~ gaussian(1)", "a label has no error bar"),
        ("measured x\nkernel precomputed", "no features to estimate"),
        ("measured y ~ gaussian(1)\nregress squared\nkernel rbf(1)", "kernel"),
        ("measured x ~ laplace(1)", "gaussian"),
        ("measured x ~ gaussian(-1)", "semidefinite|negative"),
        ("measured x\nmeasured x", "line 1"),
        ("measured y ~ gaussian(1) covariance 0.1\nregress squared", "give 'measured x'"),
        ("measured x ~ gaussian(1) covariance 0.1", "put it after the second"),
        ("measured x upper limit row.cov", "cannot depend on it"),
        ("measured y upper limit row.x\nregress squared", "number"),
        ("discount f(d) = mahalanobis(d, row.cov)", "measured x"),
        ('param sd: vector from "{}_err"', "per row"),
        ("param sd: vector per class\nmeasured x ~ gaussian(sd^2)", "class is unknown"),
    ],
)
def test_bad_specs(text, message):
    with pytest.raises(crc.SpecError, match=message):
        crc.compile(text)


def test_the_new_words_are_still_names():
    spec = crc.compile("param measured = 1\nparam from = 2\ndiscount f(d) = (measured + from) * norm(d)^2")
    assert spec.regularizer([6.0]) == pytest.approx(3)
