"""Class weights, survey weights, attacks among many classes and baselines, against their definitions."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

import crc_compiler as crc
from crc_compiler import analysis
from crc_compiler.analysis.row_losses import row_losses
from crc_compiler.analysis.scoring import baseline, score
from crc_compiler.analysis.validation import FoldTrial
from crc_compiler.api.evidence import write_report
from crc_compiler.estimators.estimator import fitted_model
from crc_compiler.training import fit
from crc_compiler.training.measurement.population import Iteration

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 3))
Y = X @ [0.3, 0.6, 1] + 0.5 * RANDOM.normal(size=120)
RARE, THREE = Y > 1.2, np.digitize(Y, [-0.5, 0.5])
COUNTS = RANDOM.integers(1, 5, 120)
LINE = "regress squared\npenalty r(w) = 0\n"


def test_class_weights_leave_the_statistics_alone():
    spec = (
        "param S: covariance = 0.1 * data.cov\nparam C = 50 / data.rows\ndiscount f(d) = mahalanobis(d, S)^2"
    )
    stated = {"S": 0.1 * np.cov(X.T, fweights=COUNTS, bias=True), "C": 50 / COUNTS.sum()}
    expected = crc.CRCClassifier(spec, **stated).fit(X, RARE, COUNTS * np.where(RARE, 9, 1)).objective_
    options = {"class_weight": {True: 9, False: 1}}
    assert crc.CRCClassifier(spec, **options).fit(X, RARE, COUNTS).objective_ == pytest.approx(expected, 1e-5)
    program = crc.compile(spec).program(X, RARE, COUNTS, **options)
    assert program.problem.solve("CLARABEL") == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("spec", "standardize"), [("", True), ("kernel rbf", False), ("kernel rbf", True)])
def test_class_weights_leave_scaling_and_the_kernel_alone(spec, standardize):
    model = crc.CRCClassifier(spec, standardize=standardize, class_weight={True: 9, False: 1}).fit(X, RARE)
    gamma = fitted_model(crc.CRCClassifier(spec, standardize=standardize).fit(X, RARE)).gram
    stated = f"kernel rbf({gamma.arguments['gamma']!r})" if gamma else ""
    rows = (X - X.mean(axis=0)) / X.std(axis=0) if standardize else X
    expected = crc.CRCClassifier(stated).fit(rows, RARE, np.where(RARE, 9, 1))
    assert model.objective_ == pytest.approx(expected.objective_, 1e-5)


@pytest.mark.parametrize("spec", ["classify logistic", "", "classify logistic\nkernel rbf(0.3)"])
@pytest.mark.parametrize("by_class", [True, False])
def test_a_class_of_weight_zero_is_as_good_as_absent(spec, by_class, tmp_path):
    y, options = np.digitize(Y, [-1, 0, 1]), {"class_weight": {1: 0}} if by_class else {}
    weights = None if by_class else 1.0 * (y != 1)
    crc.CRCClassifier(spec, **options).fit(X, y, weights).save(tmp_path / "model")
    model, without = crc.load_model(tmp_path / "model"), crc.CRCClassifier(spec).fit(X[y != 1], y[y != 1])
    assert model.classes_.tolist() == [0, 1, 2, 3]
    assert model.objective_ == pytest.approx(without.objective_, 1e-5)
    assert (model.predict(5 * X) == without.predict(5 * X)).all()
    if spec:
        assert model.predict_proba(X) == pytest.approx(np.insert(without.predict_proba(X), 1, 0, 1), abs=1e-3)
    if spec and not by_class:
        toward = (X[:1], [3])
        expected = np.insert(analysis.influence(without, X[y != 1], y[y != 1], toward, X), 1, 0, 1)
        found = analysis.influence(model, X, y, toward, sample_weight=weights)
        assert found == pytest.approx(expected, 1e-2, 1e-2)


@pytest.mark.filterwarnings("ignore::crc_compiler.CRCWarning")
def test_a_class_of_weight_zero_has_no_interval_and_a_report(tmp_path):
    model = crc.CRCClassifier("classify logistic", class_weight={1: 0}).fit(X, THREE)
    se = analysis.coefficients(model, X, THREE, draws=20).se
    assert np.isinf(se[1]).all() and se[[0, 2]].between(0.05, 2).all()
    write_report(model, X, THREE, tmp_path / "report.html", noise=0.1)
    assert "Cross-validated" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_worst_rows_among_many_classes_are_the_best_corners_of_the_box():
    spec = "param h: vector per row\ndiscount f(d) = indicator(-h <= d <= 2 * h)\nclassify logistic"
    y, h = np.digitize(X[:, 0] + X[:, 1], [0]) + 2 * (X[:, 2] > X[:, 0]), RANDOM.uniform(0, 0.2, X.shape)
    model = crc.CRCClassifier(spec).fit(X, y, h=h)

    def lead(disturbance):
        scores, own = model.decision_function(X - disturbance), np.eye(4, dtype=bool)[y]
        return np.where(own, -np.inf, scores).max(axis=1) - scores[own]

    corners = [lead(h * (3 * np.array(corner) - 1)) for corner in np.ndindex(2, 2, 2)]
    worst = analysis.stress(model, X, y, noise=0.1, draws=1, h=h).worst
    assert lead(worst) == pytest.approx(np.max(corners, axis=0))


def test_the_worst_rows_among_many_classes_are_net_of_the_discount():
    model = crc.CRCClassifier("discount f(d) = 5 * norm(d)^2\nclassify logistic").fit(X, THREE)
    gaps, scores = model.coef_[THREE, None] - model.coef_, model.decision_function(X)
    leads = np.where(np.eye(3)[THREE], -np.inf, scores + (gaps**2).sum(axis=2) / 20)
    expected = gaps[np.arange(len(X)), leads.argmax(axis=1)] / 10
    assert analysis.stress(model, X, THREE, noise=0.1, draws=1).worst == pytest.approx(expected)


def test_survey_weights_give_the_sandwich_s_standard_errors():
    weights, design = 5000 * COUNTS, np.column_stack([X, np.ones(len(X))])
    model = crc.CRCRegressor(LINE).fit(X, Y, weights)
    pulls = np.linalg.solve(design.T * weights @ design, design.T * weights * (Y - model.predict(X)))
    se = analysis.coefficients(model, X, Y, sample_weight=weights, draws=100).se.to_numpy()
    assert se == pytest.approx(np.linalg.norm(pulls, axis=1), rel=0.25)
    with pytest.raises(crc.DataError, match="counts=True needs whole weights"):
        analysis.coefficients(crc.CRCRegressor(LINE).fit(X, Y, 0.5), X, Y, sample_weight=0.5, counts=True)


def test_a_prediction_interval_takes_weights_for_counts_only_if_told(tmp_path):
    x, y = X[:6, :1], Y[:6]

    def least_squares_width(repeats):
        n, design = 6 * repeats, np.column_stack([x, np.ones(6)])
        variance = repeats * np.linalg.lstsq(design, y)[1][0] / (n - 2)
        leverage = np.diag(design @ np.linalg.pinv(design)) / repeats
        return 2 * stats.t.ppf(0.975, n - 2) * np.sqrt(variance * (1 + leverage))

    crc.CRCRegressor("measured y\n" + LINE).fit(x, y, 100).save(tmp_path / "model")
    for counts, repeats in ((False, 1), (True, 100)):
        low, high = crc.load_model(tmp_path / "model").predict_interval(x, counts=counts)
        assert high - low == pytest.approx(least_squares_width(repeats), rel=1e-4)
    with pytest.raises(crc.DataError, match="whole weights"):
        crc.CRCRegressor("measured y\n" + LINE).fit(x, y, 0.5).predict_interval(x, counts=True)


def test_the_command_line_takes_weights_for_counts_only_if_told(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(analysis.coefficients.__kwdefaults__, "draws", 20)
    (tmp_path / "line.crc").write_text("measured y\n" + LINE)
    pd.DataFrame({"x": X[:30, 2], "y": Y[:30], "n": 100}).to_csv("t.csv", index=False)
    fit = "fit line.crc t.csv --target y --weight n --out m.crcmodel --json"
    rows, counted = (run(f"{fit} --intervals {flag}").json["intervals"]["se"][0] for flag in ("", "--counts"))
    assert rows / counted == pytest.approx(10, rel=0.5)
    wide, narrow = (run(f"predict m.crcmodel t.csv --interval {flag}").table for flag in ("", "--counts"))
    assert (wide.upper > narrow.upper).all()
    assert "give both" in run(f"{fit} --counts", 2).err


def test_a_column_that_varies_in_two_rows_has_no_interval():
    rows = np.column_stack([X, np.arange(120) < 2])
    with pytest.warns(crc.CRCWarning, match="few rows vary in 'x3'"):
        table = analysis.coefficients(crc.CRCRegressor(LINE).fit(rows, Y), rows, Y, draws=20)
    assert np.isinf(table.se).tolist() == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("loss", "t", "best"),
    [
        ("(r - t)^2", 30 + X[:, 0], np.mean(Y - 30 - X[:, 0])),
        ("abs(r + t)", 1e4 + X[:, 0], np.median(Y + 1e4 + X[:, 0])),
        ("(r * t)^2", 1.0 * COUNTS, np.average(Y, weights=COUNTS**2)),
        ("r^2 + indicator(r <= t)", Y - 9 + COUNTS, 8),
    ],
)
def test_the_baseline_is_the_best_constant(loss, t, best):
    model = crc.CRCRegressor(f"param t: real per row\nlet L(r) = {loss}\nregress L").fit(X, Y, t=t)
    model = fitted_model(model)
    rows = model.read(X, Y, None, {"t": t})
    found = score(model, rows, "loss", baseline(model, rows, "loss"))
    assert found == pytest.approx(row_losses(model, rows, best + 1e-12).mean())


def test_the_baseline_is_the_best_constant_by_another_score():
    model = fitted_model(crc.CRCRegressor().fit(X, np.exp(Y)))
    rows = model.read(X, np.exp(Y))
    assert baseline(model, rows, "neg_max_error").predict([[0]]) == pytest.approx(
        (rows.y.min() + rows.y.max()) / 2
    )


def test_held_out_rows_are_disturbed_as_the_model_says():
    model, fold = fitted_model(crc.CRCRegressor().fit(X, Y)), (np.arange(1, len(X)), np.arange(1))
    trial = FoldTrial(model.spec, model.read(X, Y), model.options, fold, [], noise=X)
    assert not trial.sets()[1].X.any()


def test_fit_shows_the_best_constant_of_a_loss_by_row(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.crc").write_text('param t: real per row from "t"\nlet L(r) = abs(r - t)\nregress L')
    pd.DataFrame({"x": X[:, 2], "y": Y, "t": 50 + X[:, 0]}).to_csv("t.csv", index=False)
    found, left = run("fit s.crc t.csv --target y --json").json["baseline"]["training"], Y - X[:, 0]
    assert found["loss"] == pytest.approx(np.abs(left - np.median(left)).mean())


def test_an_unsettled_population_needs_no_more_time_unless_it_ran_out(monkeypatch):
    estimate = Iteration.estimate
    monkeypatch.setattr(Iteration, "estimate", lambda *given: replace(estimate(*given), unsettled=0.1))
    with pytest.warns(ConvergenceWarning, match="leave out columns"):
        crc.CRCClassifier("measured x ~ gaussian(0.1)", max_time=1e6).fit(X, RARE)


def test_more_time_is_advised_only_if_it_ran_out(monkeypatch):
    train = fit.train
    monkeypatch.setattr(fit, "train", lambda *given: replace(train(*given), gap=0.5))
    with pytest.warns(ConvergenceWarning, match="a larger tol"):
        crc.CRCClassifier(max_time=1e6).fit(X, RARE)
    with pytest.warns(ConvergenceWarning, match="raise max_time"):
        crc.CRCClassifier(max_time=1e-9).fit(X, RARE)
