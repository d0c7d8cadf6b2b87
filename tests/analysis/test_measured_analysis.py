"""Intervals, replicates, and the other analyses of a measured model."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from readings import (
    BARS,
    FRAME,
    LABELS,
    LOGISTIC,
    SD,
    SQUARED,
    SY,
    TARGET_BARS,
    X,
    Y,
    conditioned,
    expanded,
    simulated,
)
from scipy import special
from sklearn.linear_model import LinearRegression

import crc_compiler as crc
from crc_compiler import analysis
from crc_compiler.estimators.estimator import fitted_model
from crc_compiler.training.fit import plan_of, solve

RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(300, 2)) * [1, 100]
DESIGN = np.column_stack([ROWS, np.ones(300)])
TARGETS = ROWS @ [1, 0.02] + RANDOM.normal(size=300) * (0.3 + np.abs(ROWS[:, 0]))


def sandwich(curvatures, scores):
    bread = np.linalg.inv((DESIGN.T * curvatures) @ DESIGN)
    return np.sqrt(np.diag(bread @ scores.T @ scores @ bread))


def test_standard_errors_are_white_s():
    model = crc.CRCRegressor(SQUARED, standardize=True).fit(ROWS, TARGETS)
    table = analysis.coefficients(model, ROWS, TARGETS, 0.9, draws=120)
    assert table.index.tolist() == ["x0", "x1", "(intercept)"]
    assert table.coef.tolist() == [*model.coef_, model.intercept_]
    expected = sandwich(1, DESIGN * (TARGETS - model.predict(ROWS))[:, None])
    assert table.se.to_numpy() == pytest.approx(expected, rel=0.2)
    assert ((table.upper - table.lower) / table.se).to_numpy() == pytest.approx(2 * 1.65, rel=1e-3)
    assert not table.attrs["notes"]


def test_a_classifier_s_standard_errors_are_white_s():
    labels = TARGETS > 1
    model = crc.CRCClassifier(LOGISTIC + "penalty r(w) = 0").fit(ROWS, labels)
    p = special.expit(model.decision_function(ROWS))
    found = analysis.coefficients(model, ROWS, labels, draws=80).se.to_numpy()
    assert found == pytest.approx(sandwich(p * (1 - p), DESIGN * (labels - p)[:, None]), rel=0.25)


def test_repeats_count_as_rows_unless_they_are_a_group():
    def errors(rows, y, weights=None, **options):
        model = crc.CRCRegressor(SQUARED).fit(rows, y, weights)
        return analysis.coefficients(model, rows, y, sample_weight=weights, draws=20, **options).se.to_numpy()

    single, rows, y = errors(ROWS, TARGETS), np.repeat(ROWS, 9, axis=0), np.repeat(TARGETS, 9)
    assert errors(rows, y, groups=np.arange(2700) // 9) == pytest.approx(single, rel=0.01)
    assert errors(ROWS, TARGETS, np.full(300, 0.1)) == pytest.approx(single, rel=1e-3)
    assert np.mean(errors(ROWS, TARGETS, np.full(300, 9), counts=True) / single) == pytest.approx(
        1 / 3, abs=0.12
    )
    assert errors(ROWS, TARGETS, np.full(300, 9)) == pytest.approx(single, rel=1e-3)
    assert (errors(ROWS, TARGETS) == single).all()
    assert (errors(ROWS, TARGETS, seed=1) != single).all()


def test_a_measured_fit_s_standard_errors_are_its_spread_over_new_tables():
    def fitted(seed):
        rows, bars, y, sy = simulated(200, seed)
        return crc.CRCRegressor(BARS + TARGET_BARS + SQUARED).fit(rows[:, :1], y, sd=bars[:, :1], sy=sy)

    spread = np.std([fitted(seed).coef_[0] for seed in range(1, 41)], ddof=1)
    rows, bars, y, sy = simulated(200)
    table = analysis.coefficients(fitted(0), rows[:, :1], y, draws=60, sd=bars[:, :1], sy=sy)
    assert table.se.iloc[0] == pytest.approx(spread, rel=0.35)


@pytest.mark.parametrize(
    ("text", "rows", "message"),
    [
        ("regress squared", ROWS, "the penalty biases"),
        (SQUARED + "discount f(d) = indicator(norm(d) <= 0.01)", ROWS, "the discount biases"),
        (SQUARED, np.column_stack([ROWS, np.arange(300) < 2]), "few rows vary in 'x2'"),
    ],
)
def test_what_spoils_an_interval_is_said(text, rows, message):
    model = crc.CRCRegressor(text).fit(rows, TARGETS)
    with pytest.warns(crc.CRCWarning, match=message):
        assert message in analysis.coefficients(model, rows, TARGETS, draws=20).attrs["notes"][0]


def test_collinear_columns_have_no_standard_error():
    rows = np.column_stack([ROWS, 3 * ROWS[:, 0]])
    with pytest.warns(crc.CRCWarning, match="'x0', 'x2' one by one"):
        table = analysis.coefficients(crc.CRCRegressor(SQUARED).fit(rows, TARGETS), rows, TARGETS, draws=20)
    assert np.isinf(table.se).tolist() == [True, False, True, False]


def test_several_classes_have_a_table_each():
    labels = np.array(["low", "mid", "top"])[np.digitize(TARGETS, [-1, 1])]
    model = crc.CRCClassifier(LOGISTIC + "penalty r(w) = 0").fit(ROWS, labels)
    table = analysis.coefficients(model, ROWS, labels, draws=20)
    assert table.loc["top"].coef.tolist() == [*model.coef_[2], model.intercept_[2]]


@pytest.mark.parametrize(
    ("text", "fitted", "given", "options", "message"),
    [
        (SQUARED, slice(None), slice(100), {}, "not the rows"),
        ("regress squared", slice(3), slice(3), {}, "leave nothing over"),
        ("regress squared\nkernel rbf(1)", slice(30), slice(30), {}, "kernel"),
        (SQUARED, slice(30), slice(30), {"level": 95}, "between 0 and 1"),
        (SQUARED, slice(30), slice(30), {"groups": [1, 2]}, "each of the 30 rows"),
    ],
)
def test_intervals_are_refused(text, fitted, given, options, message):
    model = crc.CRCRegressor(text).fit(ROWS[fitted], TARGETS[fitted])
    with pytest.raises(crc.CRCError, match=message):
        analysis.coefficients(model, ROWS[given], TARGETS[given], **options)


def test_resamples_that_cannot_be_fitted_give_no_interval():
    labels = np.arange(30) == 4
    with pytest.raises(crc.SolveError, match="only one class"):
        analysis.coefficients(crc.CRCClassifier(LOGISTIC).fit(ROWS[:30], labels), ROWS[:30], labels, draws=20)


# The other analyses


def test_confidence_is_the_chance_that_the_true_row_has_the_label():
    model = crc.CRCClassifier(BARS).fit(FRAME, LABELS)
    (_, S), w = conditioned(model), model.coef_[0]
    expected = special.ndtr(np.abs(model.decision_function(FRAME)) / np.sqrt(w @ S @ w))
    assert analysis.guarantee(model, FRAME).confidence == pytest.approx(expected)


def test_influence_is_that_of_weighted_least_squares():
    model = crc.CRCRegressor(BARS + TARGET_BARS + SQUARED).fit(X, Y, sd=SD, sy=SY)
    (moved, targets, scales), m = expanded(model), conditioned(model)[0]
    weights, step = scales**2, 1e-7
    mixed = weights * (1 - step + step * len(Y) * (np.arange(len(Y)) == 3))
    before, after = (LinearRegression().fit(moved, targets, own).predict(m) for own in (weights, mixed))
    found = analysis.influence(model, X, Y, (X[3:4], Y[3:4], {"sd": SD[3:4], "sy": SY[3:4]}), sd=SD, sy=SY)
    assert found == pytest.approx((after - before) / step, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("labels", [LABELS, np.digitize(Y, [-1, 1])])
def test_a_classifier_s_influence_is_the_change_in_its_last_convex_fit(labels):
    model, step = crc.CRCClassifier(BARS + LOGISTIC, tol=1e-12).fit(X, labels, sd=SD), 1e-4
    fixed, mixed = fitted_model(model), 1 - step + step * len(Y) * (np.arange(len(Y)) == 3)
    after = solve(plan_of(fixed, fixed.read(X, labels, mixed, {"sd": SD})))
    change = (after.scores_at(m := model.true_values(X, sd=SD)) - fixed.scores_at(m)) / step
    found = analysis.influence(model, X, labels, (X[3:4], labels[3:4], {"sd": SD[3:4]}), sd=SD)
    assert found == pytest.approx(change.squeeze(), rel=0.02, abs=0.02)


def test_the_picture_of_a_line_has_the_bars_and_the_band():
    frame = FRAME[["a", "a_err"]].dropna()
    y, sy = Y[frame.index], SY[frame.index]
    model = crc.CRCRegressor(BARS + TARGET_BARS + SQUARED).fit(frame, y, sy=sy)
    ax = analysis.plot_fit(model, frame, y, Figure().subplots(), sy=sy)
    across, up, band = ax.collections
    assert np.ptp(across.get_segments(), axis=1)[:, 0] == pytest.approx(2 * frame.a_err.to_numpy())
    assert np.ptp(up.get_segments(), axis=1)[:, 1] == pytest.approx(2 * sy)
    highest = model.predict_interval(frame[["a"]], sd=0)[1].max()
    assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(highest)


def test_other_pictures_are_predicted_against_observed():
    model = crc.CRCRegressor(BARS + SQUARED).fit(FRAME, Y)
    points = analysis.plot_fit(model, FRAME, Y, Figure().subplots()).lines[0].get_xydata()
    assert points == pytest.approx(np.column_stack([Y, model.predict(FRAME)]))
    model = crc.CRCClassifier(BARS).fit(FRAME, LABELS)
    counts = analysis.plot_fit(model, FRAME, LABELS, Figure().subplots()).collections[0].get_array()
    assert counts.tolist() == pd.crosstab(LABELS, model.predict(FRAME)).to_numpy().tolist()


# Replicates


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(3, 40))
def test_pooling_is_the_analysis_of_variance(seed, count):
    random = np.random.default_rng(seed)
    who = np.append([0, 0], random.integers(0, 9, count))
    values = np.where(np.append([0, 0], random.random(count)) > 0.8, np.nan, random.normal(who * 10.0))
    frame = pd.DataFrame({"who": who, "v": values, "exact": who / 10, "site": who.astype(str)}, index=who)
    pooled, seen = crc.pool_replicates(frame, by="who"), ~np.isnan(values)
    design = who[seen, None] == pooled.who.to_numpy()
    means, _, rank, _ = np.linalg.lstsq(design.astype(float), values[seen])
    variance, sizes = ((values[seen] - design @ means) ** 2).sum() / (seen.sum() - rank), design.sum(axis=0)
    assert list(pooled) == ["who", "v", "v error", "exact", "exact error", "site"]
    assert pooled.v[sizes > 0].to_numpy() == pytest.approx(means[sizes > 0])
    assert pooled["v error"][sizes > 0].to_numpy() == pytest.approx(np.sqrt(variance / sizes[sizes > 0]))
    assert pooled[["v", "v error"]][sizes == 0].isna().all(axis=None)
    assert (pooled["exact error"] == 0).all()
    assert pooled.site.tolist() == pooled.who.astype(str).tolist()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"Who": [1, 1]}, "did you mean 'Who'"),
        ({"who": [1, 2], "v": [1, 2]}, "no group has two rows"),
        ({"who": [1, 1, None], "v": [1, 2, 3]}, "empty in row 2"),
        ({"who": [1, 1], "kind": ["a", "b"]}, "'kind'.*row 1"),
        ({"who": [1, 1], "v": [1, np.inf]}, "infinite in row 1"),
        ({"who": [1, 1], "v": [1, 2], "v error": [1, 1]}, "'v error' already"),
    ],
)
def test_bad_replicates(columns, message):
    with pytest.raises(crc.DataError, match=message):
        crc.pool_replicates(pd.DataFrame(columns), "who")
