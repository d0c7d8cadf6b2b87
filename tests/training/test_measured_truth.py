"""`measured` finds a known truth, on tables that bias simpler methods."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from known_truths import (
    BARS,
    CASES,
    confounder,
    correlated_errors,
    gaps_by_label,
    limits,
    pair,
    percent_bars,
    skewed_and_rare,
)
from readings import SQUARED
from scipy import integrate, optimize, stats
from support import ROOT

import crc_compiler as crc
from crc_compiler.estimators.estimator import fitted_model
from crc_compiler.training.measurement.conditioning import Population, Readings


def fitted(case, rows):
    table = case(np.random.default_rng(0), rows)
    return crc.compile(table.spec).estimator().fit(table.X, table.y, **table.per_row), table


@pytest.mark.parametrize("case", CASES)
def test_the_truth_comes_back_and_survives_a_file(case, tmp_path):
    model, table = fitted(case, 40_000)
    _, X, y, _, truth = table
    room = (0.1 if case is skewed_and_rare else 0.05) * max(truth)
    assert np.ravel(model.coef_)[: len(truth)] == pytest.approx(truth, abs=room)
    model.save(tmp_path / "m")
    method, bars = "predict_proba" if y.dtype == bool else "predict_interval", table.of_features
    found, loaded = (np.array(getattr(m, method)(X, **bars)) for m in (model, crc.load_model(tmp_path / "m")))
    assert np.array_equal(found, loaded)
    if y.dtype == bool:
        for rows in filter(np.any, [np.isnan(X[:, 0]), ~np.isnan(X[:, 0])]):
            assert found[rows, 1].mean() == pytest.approx(y[rows].mean(), rel=0.03)


@pytest.mark.parametrize("case", [percent_bars, gaps_by_label, limits, correlated_errors])
def test_dask_gives_the_same_model(case):
    da = pytest.importorskip("dask.array")
    model, table = fitted(case, 600)
    _, X, y, per_row, _ = table
    rows, lazy = da.from_array(X, (350, -1)), crc.compile(model.spec).estimator()
    assert lazy.fit(rows, y, **per_row).coef_ == pytest.approx(model.coef_, abs=3e-3)
    method, bars = "predict_proba" if y.dtype == bool else "predict", table.of_features
    expected = getattr(model, method)(X, **bars)
    assert getattr(lazy, method)(rows, **bars).compute() == pytest.approx(expected, abs=1e-2)


def test_a_small_table_s_bars_are_pooled_if_they_follow_its_values():
    true = np.random.default_rng(0).lognormal(0, 1.2, (25, 1))
    X = true * np.random.default_rng(1).normal(1, 0.1, true.shape)
    model = crc.CRCRegressor(BARS + SQUARED).fit(X, 2 * true[:, 0], sd=0.1 * X)
    assert fitted_model(model).measurement.pooling["x"].variances == pytest.approx(np.mean(0.01 * X**2))


@pytest.mark.parametrize("name", ["measured", "missing", "measured_line", "detection_limits"])
def test_no_starter_depends_on_units(name):
    model, slopes = crc.load(ROOT / f"examples/{name}.crc").estimator(), []
    _, X, y, per_row, _ = confounder(np.random.default_rng(0), 100)
    for units in (np.ones(10), np.geomspace(1e-4, 1e3, 10)):
        values = {"sd": per_row["sd"] * units, "sy": 0.1}
        bars = {name: values[name] for name in values.keys() & model.get_params()}
        model.fit(X * units, y if isinstance(model, crc.CRCRegressor) else y > 0, **bars)
        slopes.append(np.ravel(model.coef_) * units)
    assert slopes[0] == pytest.approx(slopes[1], abs=2e-3)


# Limits


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.sampled_from([-1.0, 1.0]), st.sampled_from([0.0, 0.3]))
def test_a_row_with_one_limit_has_the_moments_of_its_truncation(seed, side, variance):
    random = np.random.default_rng(seed)
    mixing, limit = random.normal(size=(2, 4)), random.normal()
    T = mixing @ mixing.T
    readings = Readings(np.array([[limit, np.nan]]), np.array([[variance, 0]]), np.array([[side, 0]]))

    def moment(power):
        def density(t):
            beyond = side * (t - limit)
            chance = stats.norm.cdf(beyond / np.sqrt(variance)) if variance else beyond > 0
            return t**power * np.exp(-(t**2) / 2 / T[0, 0]) * chance

        return integrate.quad(density, -40, 40, points=[limit])[0]

    mean, population = moment(1) / moment(0), Population(np.zeros(2), T)
    assert population.means(readings)[0] == pytest.approx(mean * T[0] / T[0, 0], abs=1e-6)
    assert population.covariances(readings)[0, 0, 0] == pytest.approx(
        moment(2) / moment(0) - mean**2, abs=1e-6
    )


def test_limits_of_the_target_give_the_tobit_fit():
    random = np.random.default_rng(0)
    true = random.normal((X := pair(random, 200)) @ [1, -2] + 3)
    low = random.choice([1.5, 3], 200)
    y, sides = np.clip(true, low, 5), 1 * (true > 5) - (true < low)

    def deviance(point):
        z = (y - X @ point[:2] - point[2]) / np.exp(point[3])
        return -np.where(sides, stats.norm.logcdf(-sides * z), stats.norm.logpdf(z) - point[3]).sum()

    best = optimize.minimize(deviance, np.zeros(4)).x
    spec = "param a per row\nparam b per row\nmeasured y upper limit a lower limit b\n" + SQUARED
    flagged = crc.CRCRegressor(spec).fit(X, y, a=sides < 0, b=sides > 0)
    cells = [
        {-1: f"ND<{value}", 0: value, 1: f"≥ {value}"}[side] for value, side in zip(y, sides, strict=True)
    ]
    spelled = [crc.CRCRegressor(f"measured {s}\n{SQUARED}").fit(X, pd.Series(cells)) for s in "xy"]
    for model in (flagged, *spelled):
        assert [*model.coef_, model.intercept_, np.log(model.scatter_)] == pytest.approx(best, abs=2e-3)


def test_a_frame_may_spell_its_limits():
    model, (_, X, y, per_row, _) = fitted(limits, 100)
    frame = pd.DataFrame({"a": np.where(per_row["below"][:, 0], "<−0.5", X[:, 0].astype(str)), "b": X[:, 1]})
    before, spelled = (
        frame.copy(),
        crc.CRCRegressor("param faint per row\nmeasured x\nmeasured y upper limit faint\n" + SQUARED),
    )
    spelled.fit(frame, y, faint=per_row["faint"])
    assert spelled.predict(frame) == pytest.approx(model.predict(X, below=per_row["below"]))
    assert frame.equals(before)
    with pytest.raises(crc.DataError, match=r"limits, such as '<−0.5'.*'measured x'"):
        crc.CRCRegressor(SQUARED).fit(frame, y)
    with pytest.raises(crc.DataError, match="'below', and new rows must bring their own"):
        model.predict(X)


@pytest.mark.parametrize(
    ("spec", "values", "message"),
    [
        ("measured y upper limit 1", {}, "every target is a limit"),
        ("measured x upper limit [1, 0]", {}, "every value of column 0 is a limit"),
        ("param a per row\nmeasured y upper limit a lower limit a", {"a": np.arange(30) == 4}, "both.*row 4"),
        ("measured x ~ gaussian(0.01)\nmeasured y ~ gaussian(0.01) covariance 0.009", {}, "larger than the"),
    ],
)
def test_impossible_limits_and_covariances(spec, values, message):
    X = pair(np.random.default_rng(0), 30)
    with pytest.raises(crc.DataError, match=message):
        crc.CRCRegressor(f"{spec}\n{SQUARED}").fit(X, X[:, 0], **values)


def test_prediction_intervals_cover_on_twenty_rows():
    covered = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        true = random.normal(size=(520, 1))
        X, target = random.normal(true, 0.5), random.normal(2 * true[:, 0], 0.3)
        spec = "measured x ~ gaussian(0.25)\nmeasured y ~ gaussian(0.25)\n" + SQUARED
        low, high = (
            crc.CRCRegressor(spec).fit(X[:20], random.normal(target[:20], 0.5)).predict_interval(X[20:])
        )
        covered.append(np.mean((low < target[20:]) & (target[20:] < high)))
    assert 0.92 < np.mean(covered) < 0.99
