"""Scores beside the baseline and the plain model, against scikit-learn's own folds and dummies."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.metrics import confusion_matrix, make_scorer, mean_pinball_loss
from sklearn.model_selection import GridSearchCV, KFold, StratifiedKFold, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import crc_compiler as crc
from crc_compiler.analysis import validation
from crc_compiler.analysis.comparison import Score, plain_spec
from crc_compiler.api.evidence import write_report

RANDOM = np.random.default_rng(1)
X = pd.DataFrame(RANDOM.normal(size=(90, 2)), columns=["a", "b"])
Y = (2 * X.a - X.b + RANDOM.exponential(size=90)).rename("y")
KIND = pd.Series(np.where(Y + RANDOM.normal(size=90) > 2, "+1", "-1"), name="y")
BALL = "param r: nonnegative = 0.1\ndiscount f(d) = indicator(norm(d) <= r)\n"
SPECS = {
    "ball": BALL,
    "line": BALL + "regress squared",
    "quantile": "regress pinball(0.8)",
    "gaps": "measured x\nregress squared",
}
FOLDS, BY_CLASS = (kind(3, shuffle=True, random_state=0) for kind in (KFold, StratifiedKFold))
SQUARED = "neg_mean_squared_error"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in SPECS.items():
        Path(f"{name}.crc").write_text(text)
    for name, target in (("numbers", Y), ("kinds", KIND)):
        (table := X.assign(y=target)).to_csv(f"{name}.csv", index=False)
        table[:60].to_csv(f"{name}-train.csv", index=False)
        table[60:].to_csv(f"{name}-test.csv", index=False)


def paired(own, other):
    return pytest.approx([np.mean(own - other), np.std(own - other, ddof=1) / np.sqrt(len(own))], abs=2e-3)


def difference(facts):
    return [facts["difference"], facts["difference_standard_error"]]


def test_fit_shows_its_defaults_and_which_rows_it_scored(run):
    shown = run("fit ball.crc kinds.csv --target y").out
    assert "r(w) = norm(w)^2/2 (default)" in shown and "C = 1 (default)" in shown and "always -1" in shown
    assert re.search(
        rf"training accuracy .* baseline {np.mean(KIND == '-1'):.2%} .*on the training rows", shown
    )
    assert (
        "C = 0.0111111 (1/data.rows)"
        in run("fit ball.crc kinds.csv --target y --set C=1/data.rows --cv 0").out
    )


def test_the_baseline_is_the_best_constant_of_the_training_rows(run):
    found = run("fit quantile.crc numbers-train.csv --target y --test numbers-test.csv --cv 3 --json").json
    dummy, loss = DummyRegressor(strategy="quantile", quantile=0.8), make_scorer(mean_pinball_loss, alpha=0.8)
    least = min(mean_pinball_loss(Y[:60], np.full(60, c), alpha=0.8) for c in Y[:60])
    assert found["baseline"]["training"]["loss"] == pytest.approx(least)
    assert found["baseline"]["test"]["loss"] == pytest.approx(
        loss(dummy.fit(X[:60], Y[:60]), X[60:], Y[60:]), rel=0.03
    )
    folded = cross_val_score(dummy, X[:60], Y[:60], cv=FOLDS, scoring=loss).mean()
    assert found["baseline"]["cross_validated"]["loss"] == pytest.approx(folded, rel=0.03)


@pytest.mark.parametrize(
    ("scoring", "dummy"),
    [
        ("accuracy", DummyClassifier()),
        ("recall_macro", DummyClassifier()),
        ("f1", DummyClassifier(strategy="constant", constant=1)),
    ],
)
def test_tune_s_baseline_suits_the_score(run, scoring, dummy):
    found = run(f"tune ball.crc kinds.csv --target y --grid r=0.1 --cv 3 --scoring {scoring} --json").json
    expected = cross_val_score(dummy, X, KIND.astype(int), cv=BY_CLASS, scoring=scoring).mean()
    assert found["baseline"]["score"] == pytest.approx(expected)


def test_tune_compares_with_a_plain_model_that_is_tuned_alike(run):
    line = "tune line.crc numbers.csv --target y --grid r=0,0.6 --grid C=0.01,5 --cv 3"
    found = run(f"{line} --json").json
    plain = -cross_val_score(Ridge(0.1), X, Y, cv=FOLDS, scoring=SQUARED)
    robust = -cross_val_score(crc.CRCRegressor(SPECS["line"], r=0.6, C=5), X, Y, cv=FOLDS, scoring=SQUARED)
    assert found["plain"]["values"] == {"C": "5"} and found["plain"]["score"] == pytest.approx(
        plain.mean(), rel=1e-3
    )
    assert difference(found["grid"][3]) == paired(robust, plain)
    assert found["within_noise"] and "the plain model is within the noise" in run(line).out
    assert "worse than the plain model" in run(line.replace("r=0,0.6", "r=3")).out


def test_nested_folds_and_a_test_table_are_not_seen_by_the_search(run):
    line = "tune line.crc numbers-train.csv --target y --grid r=0.05,0.2 --grid C=0.1,5 --cv 3"
    found = run(f"{line} --nested --test numbers-test.csv --json").json
    search = GridSearchCV(
        crc.CRCRegressor(SPECS["line"]), {"r": [0.05, 0.2], "C": [0.1, 5]}, scoring=SQUARED, cv=FOLDS
    )
    plain = GridSearchCV(Ridge(), {"alpha": [5, 0.1]}, scoring=SQUARED, cv=FOLDS)
    own, other = (-cross_val_score(s, X[:60], Y[:60], cv=FOLDS, scoring=SQUARED) for s in (search, plain))
    assert found["nested"]["score"] == pytest.approx(own.mean(), rel=1e-3)
    assert difference(found["nested"]) == paired(own, other)
    own, other = ((s.fit(X[:60], Y[:60]).predict(X[60:]) - Y[60:]) ** 2 for s in (search, plain))
    assert found["test"]["score"] == pytest.approx(own.mean(), rel=1e-3)
    assert difference(found["test"]) == pytest.approx([np.mean(own - other), (own - other).sem()], rel=0.4)


def test_the_plain_model_of_a_table_with_gaps_fills_in_each_fold_s_means(run):
    (holed := X.mask(np.random.default_rng(0).random(X.shape) < 0.2)).assign(y=Y).to_csv("t.csv", index=False)
    found = run("tune gaps.crc t.csv --target y --grid C=1 --cv 3 --json").json
    peer = make_pipeline(SimpleImputer(), Ridge(0.5))
    assert found["plain"]["score"] == pytest.approx(
        -cross_val_score(peer, holed, Y, cv=FOLDS, scoring=SQUARED).mean(), rel=1e-3
    )


def test_tune_saves_the_plain_model_if_it_is_clearly_better(run):
    line = "tune line.crc numbers.csv --target y --grid C=5 --cv 3 --out m --json --grid"
    assert not run(f"{line} r=0.01").json["plain_wins"]
    assert run(f"{line} r=3").json["plain_wins"]
    assert crc.load_model("m").coef_ == pytest.approx(Ridge(0.1).fit(X, Y).coef_, rel=1e-4)


def test_a_saved_plain_model_fills_in_gaps(run):
    holed = X.mask(np.random.default_rng(0).random(X.shape) < 0.1)
    holed.assign(y=Y, a_err=0.1, b_err=0.1).to_csv("t.csv", index=False)
    bars = 'param sd: vector per row from "{}_err"\nmeasured x ~ gaussian(sd^2)\n'
    Path("bars.crc").write_text(f"{bars}{SPECS['line']}")
    run("tune bars.crc t.csv --target y --grid r=3 --set C=5 --cv 3 --out m")
    peer = make_pipeline(SimpleImputer(), StandardScaler(), Ridge(0.1)).fit(holed, Y)
    assert run("predict m t.csv").table["prediction"].to_numpy() == pytest.approx(
        peer.predict(holed), abs=1e-3
    )
    run("report m t.csv")


def test_the_plain_model_keeps_all_but_the_noise():
    text = "noise ~ gaussian(0.1)\r\nrisk rho(X) = (\r\n cvar(X, 0.9))\r\nregress absolute\r\n"
    text += "penalty r(w) = norm(w, 1)\r\nmeasured x"
    plain = plain_spec(crc.compile(text).compiled)
    assert plain.text.splitlines() == ["regress absolute", "penalty r(w) = norm(w, 1)"]
    assert plain.is_plain and plain.law is None
    assert plain_spec(crc.compile("regress absolute").compiled) is None


def test_one_row_in_each_fold_is_no_clear_gain():
    def accuracy(errors):
        return Score.mean_of("accuracy", 1 - np.array(errors) / 200, 1000)

    assert accuracy([5, 7, 6, 4, 8]).lead_over(accuracy([6, 8, 7, 5, 9])) == 0
    assert accuracy([5, 7, 6, 4, 8]).lead_over(accuracy([15, 18, 14, 15, 19])) == 1


def opening(path):
    page = Path(path).read_text(encoding="utf-8")
    start = page[page.index("<h1>") : page.index('id="part3"')]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", start)).split())


def test_the_report_opens_with_the_held_out_results(run):
    run("fit ball.crc kinds.csv --target y --cv 0 --standardize --out m")
    run("report m kinds.csv")
    text, folds, y = (
        opening("report.html"),
        StratifiedKFold(5, shuffle=True, random_state=0),
        KIND.astype(int),
    )
    predicted = cross_val_predict(crc.CRCClassifier(BALL, standardize=True), X, y, cv=folds)
    plain = cross_val_score(crc.CRCClassifier(standardize=True), X, y, cv=folds).mean()
    assert text.startswith("How well can y (-1 or +1) be told from a and b?")
    assert f"this model {np.mean(predicted == y):.2%}" in text and f"plain model {plain:.2%}" in text
    assert (
        "predicted -1 predicted +1 is -1 {} {} is +1 {} {}".format(*confusion_matrix(y, predicted).ravel())
        in text
    )
    assert f"{crc.load_model('m').coef_[0, 0]:.4g}·a" in text
    prose = re.findall(r'class="note">([^<]*)', Path("report.html").read_text(encoding="utf-8"))
    assert any("--noise" in note for note in prose) and not re.search(r"\w=|\(\)", " ".join(prose))


def test_the_report_on_a_test_table_and_on_a_large_one(run, monkeypatch):
    run("fit line.crc numbers-train.csv --target y --cv 0 --out m")
    run("report m numbers-train.csv --test numbers-test.csv")
    loss = np.mean((Ridge(0.5).fit(X[:60], Y[:60]).predict(X[60:]) - Y[60:]) ** 2)
    assert float(re.search(r"plain model ([\d.]+)", opening("report.html"))[1]) == pytest.approx(
        loss, rel=1e-3
    )
    monkeypatch.setattr(validation, "_MOST_CELLS", 10)
    write_report(crc.CRCRegressor().fit(X, Y), X, Y, "large.html")
    assert "18 rows that were held out" in opening("large.html")


def test_the_error_of_r2_on_a_test_table_is_the_bootstrap_s(run):
    line = "tune line.crc numbers-train.csv --target y --grid r=0 --cv 2 --scoring r2 --json --test"
    predicted, y = Ridge(0.5).fit(X[:60], Y[:60]).predict(X[60:]), Y[60:].to_numpy()
    resamples = np.random.default_rng(0).integers(30, size=(300, 30))
    spread = np.std([1 - np.mean((y - predicted)[i] ** 2) / y[i].var() for i in resamples])
    assert run(f"{line} numbers-test.csv").json["test"]["standard_error"] == pytest.approx(spread, rel=0.35)
    assert "not held out" in run(f"{line} numbers-train.csv".replace("r2", "neg_max_error")).err


def test_a_radius_of_0_under_a_kernel_is_the_plain_model():
    robust, plain = (crc.CRCClassifier(text + "kernel rbf(0.5)") for text in (BALL, ""))
    assert robust.set_params(r=0).fit(X, KIND).objective_ == pytest.approx(
        plain.fit(X, KIND).objective_, rel=1e-5
    )
