"""Joint losses, against their definition written out in cvxpy, scikit-learn, and finite differences."""

import json
import zipfile

import cvxpy as cp
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

import crc_compiler as crc
from crc_compiler import analysis
from crc_compiler.analysis.scoring import baseline, score
from crc_compiler.estimators.estimator import fitted_model


def table(seed, rows=60, features=3, classes=4):
    random = np.random.default_rng(seed)
    y = random.permutation(np.arange(rows) % classes)
    X = random.normal(size=(classes, features))[y] + random.normal(size=(rows, features))
    return X, y, random.uniform(0.5, 2, rows), random.uniform(0.05, 0.3, X.shape)


X, Y, WEIGHTS, SD = table(0)
BALL = "discount f(d) = indicator(norm(d) <= 0.2)"
BARS = "param sd: vector per row\ndiscount f(d) = "
RADII = [0.3, 0, 0.1, 0.2]
# Each with g(s) for a class and its rows' error bars.
DISCOUNTS = {
    "": lambda s, label, sd: 0,
    BALL: lambda s, label, sd: 0.2 * cp.norm(s),
    "discount f(d) = indicator(norm(d, 1) <= 0.3)": lambda s, label, sd: 0.3 * cp.norm(s, "inf"),
    "discount f(d) = indicator(0 <= d <= [0.3, 0.1, 0.2])": lambda s, label, sd: cp.pos(s) @ [0.3, 0.1, 0.2],
    "discount f(d) = 5 * quad(d, [[2, 1, 0], [1, 2, 0], [0, 0, 1]])": lambda s, label, sd: (
        cp.matrix_frac(s, np.array([[2, 1, 0], [1, 2, 0], [0, 0, 1]])) / 20
    ),
    "discount f(d) = 0.8 * norm(d)": lambda s, label, sd: cp.transforms.indicator([cp.norm(s) <= 0.8]),
    f"param k per class = {dict(enumerate(RADII))}\ndiscount f(d) = indicator(norm(d) <= k)": (
        lambda s, label, sd: RADII[label] * cp.norm(s)
    ),
    BARS + "indicator(abs(d) <= sd)": lambda s, label, sd: sd @ cp.abs(s),
    BARS + "indicator(norm(d / sd) <= 1)": lambda s, label, sd: cp.norm(sd @ cp.diag(s), axis=1),
}
PENALTIES = {
    "": lambda w, b: cp.sum_squares(w) / 2,
    "penalty r(w) = norm(w, 1)": lambda w, b: cp.norm1(w),
    "penalty r(w, b) = norm(w) + b^2": lambda w, b: cp.norm(w) + b**2,
    "penalty r(w) = norm(w - 1)^2 + indicator(w >= 0)": lambda w, b: (
        cp.sum_squares(w - 1) + cp.transforms.indicator([w >= 0])
    ),
    "intercept false": lambda w, b: cp.sum_squares(w) / 2 + cp.transforms.indicator([b == 0]),
}


def optimum(loss, g, r, X, y, weights, sd, risk=None):
    classes = range(y.max() + 1)
    w, b, losses = cp.Variable((len(classes), X.shape[1])), cp.Variable(len(classes)), cp.Variable(len(y))
    constraints = []
    for own in classes:
        rows = np.flatnonzero(y == own)
        leads = [np.zeros(len(rows))] + [
            X[rows] @ (w[k] - w[own]) + b[k] - b[own] + g(w[own] - w[k], own, sd[rows]) + (loss == "hinge")
            for k in classes
            if k != own
        ]
        constraints.append(
            (cp.max if loss == "hinge" else cp.log_sum_exp)(cp.vstack(leads), axis=0) <= losses[rows]
        )
    total = weights @ losses if risk is None else weights.sum() * risk(losses, weights / weights.sum())
    return cp.Problem(cp.Minimize(sum(r(w[k], b[k]) for k in classes) + total), constraints).solve("CLARABEL")


def bars_for(spec, sd):
    return {"sd": sd} if "param sd" in spec else {}


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(["hinge", "logistic"]),
    st.sampled_from(list(DISCOUNTS)),
    st.sampled_from(list(PENALTIES)),
    st.sampled_from(["newton", "direct"]),
    st.sampled_from([np.asarray, sparse.csr_array]),
    st.integers(0, 99),
)
def test_the_optimum_is_that_of_the_definition(loss, discount, penalty, method, kind, seed):
    X, y, weights, sd = table(seed)
    spec = f"classify {loss}\n{discount}\n{penalty}"
    model = crc.CRCClassifier(spec, method=method).fit(kind(X), y, weights, **bars_for(spec, sd))
    best = optimum(loss, DISCOUNTS[discount], PENALTIES[penalty], X, y, weights, sd)
    assert model.gap_ <= 1e-6
    assert model.objective_ == pytest.approx(best, rel=2e-6)
    assert model.objective_ * (1 - model.gap_) <= best * (1 + 1e-7)


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
@pytest.mark.parametrize("discount", ["", BALL, BARS + "indicator(abs(d) <= sd)"])
def test_the_program_and_a_fit_with_no_penalty(loss, discount):
    X, y, weights, sd = table(1, rows=160)
    spec = crc.compile(f"classify {loss}\n{discount}\npenalty r(w) = 0")
    model = spec.estimator().fit(X, y, weights, **bars_for(discount, sd))
    best = optimum(loss, DISCOUNTS[discount], lambda w, b: 0, X, y, weights, sd)
    assert model.gap_ <= 1e-6 and model.objective_ == pytest.approx(best, rel=2e-6)
    assert np.abs(model.coef_.sum(axis=0)).max() < 1e-9 and abs(model.intercept_.sum()) < 1e-9
    program = spec.program(X, y, weights, **bars_for(discount, sd))
    assert program.problem.solve("CLARABEL") == pytest.approx(best, rel=2e-6) and program.w.shape == (4, 3)


@pytest.mark.parametrize(
    ("loss", "discount", "penalty"),
    [(("hinge", "logistic")[i % 2], discount, [*PENALTIES][i % 5]) for i, discount in enumerate(DISCOUNTS)],
)
def test_the_emitted_modules(loss, discount, penalty):
    discount = discount.replace("1: 0,", "1: 0.4,")  # a module holds one case
    spec, module, predictor = crc.compile(f"classify {loss}\n{discount}\n{penalty}"), {}, {}
    model = spec.estimator().fit(X, Y, WEIGHTS, **bars_for(discount, SD))
    exec(spec.emit(many_classes=True), module)
    fit = module["fit"](X, Y, WEIGHTS, **bars_for(discount, SD))
    assert fit.objective == pytest.approx(model.objective_, rel=2e-6)
    assert np.mean(fit.predict(X) == model.predict(X)) > 0.9
    exec(crc.emit_predictor(model), predictor)
    method = "predict_proba" if loss == "logistic" else "decision_function"
    np.testing.assert_allclose(predictor[method](X), getattr(model, method)(X), atol=1e-12)


def test_they_agree_with_scikit_learn():
    peer = LogisticRegression(tol=1e-10, max_iter=1000).fit(X, Y, WEIGHTS)
    model = crc.CRCClassifier("classify logistic", tol=1e-10).fit(X, Y, WEIGHTS)
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(X), atol=1e-5)
    np.testing.assert_allclose(model.intercept_, peer.intercept_, atol=1e-4)
    peer = LinearSVC(
        multi_class="crammer_singer", fit_intercept=False, tol=1e-7, max_iter=10**6, random_state=0
    ).fit(X, Y)
    model = crc.CRCClassifier("intercept false", tol=1e-9).fit(X, Y)
    np.testing.assert_allclose(model.coef_, peer.coef_, atol=1e-3)


def test_per_class_sets_each_against_the_rest():
    model = crc.CRCClassifier(f"classify hinge per class\n{BALL}").fit(X, Y)
    each = [crc.CRCClassifier(BALL).fit(X, label == Y) for label in range(4)]
    assert model.objective_ == pytest.approx(sum(fit.objective_ for fit in each), rel=2e-6)
    for wrong in ("classify hinge per row", "regress squared per class", "intercept true per class"):
        with pytest.raises(crc.SpecError, match="only 'classify LOSS per class'"):
            crc.compile(wrong)


def test_a_loss_is_joint_by_its_formula():
    own = crc.CRCClassifier("let mine(t) = pos(1 - t)\nclassify mine").fit(X, Y)
    assert own.objective_ == pytest.approx(crc.CRCClassifier().fit(X, Y).objective_)


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_wide_rows_take_conjugate_gradients_and_odd_columns_a_basis(loss):
    wide, y, _, _ = table(2, rows=90, features=1500, classes=5)
    basis = np.linalg.svd(wide, full_matrices=False)[2].T  # a ridge penalty sees only the rows' span
    fits = [crc.CRCClassifier(f"classify {loss}", C=0.001).fit(rows, y) for rows in (wide, wide @ basis)]
    assert fits[0].gap_ <= 1e-6 and fits[0].objective_ == pytest.approx(fits[1].objective_, rel=2e-6)
    odd = np.column_stack([X[:, 0] + 1e6, X[:, 1:], X[:, 1] + X[:, 2]])
    model = crc.CRCClassifier(f"classify {loss}\n{BALL}", method="newton").fit(odd, Y, WEIGHTS)
    best = optimum(loss, DISCOUNTS[BALL], PENALTIES[""], odd - odd.mean(axis=0), Y, WEIGHTS, SD)
    assert model.route_ == "newton" and model.objective_ == pytest.approx(best, rel=2e-6)


@pytest.mark.parametrize(
    ("loss", "discount"), [("hinge", BALL), ("logistic", BARS + "indicator(abs(d) <= sd)")]
)
def test_dask_gives_the_same_fit(loss, discount):
    spec, order = f"classify {loss}\n{discount}", np.argsort(Y)  # so that a chunk lacks some classes
    rows, y, sd = (da.from_array(a[order], chunks=(25, *a.shape[1:])) for a in (X, Y, SD))
    model = crc.CRCClassifier(spec).fit(rows, y, **bars_for(spec, sd))
    assert model.gap_ <= 1e-6
    best = optimum(loss, DISCOUNTS[discount], PENALTIES[""], X, Y, np.ones(len(Y)), SD)
    assert model.objective_ == pytest.approx(best, rel=2e-6)
    with pytest.raises(crc.DataError, match="add 'per class'"):
        crc.CRCClassifier("discount f(d) = indicator(norm(d, 1) <= 0.3)").fit(rows, y)


@pytest.mark.parametrize("method", ["newton", "direct"])
def test_a_risk_over_classes(method):
    def worst(losses, shares):
        return cp.maximum(*((shares * (k == Y)) @ losses / shares[k == Y].sum() for k in range(4)))

    spec = f"classify logistic\n{BALL}\nrisk rho(X) = max(X) over classes"
    model = crc.CRCClassifier(spec, method=method).fit(X, Y, WEIGHTS)
    best = optimum("logistic", DISCOUNTS[BALL], PENALTIES[""], X, Y, WEIGHTS, SD, worst)
    assert model.gap_ <= 1e-6 and model.objective_ == pytest.approx(best, rel=2e-6)
    again = crc.CRCClassifier(f"classify logistic\n{BALL}").fit(X, Y, WEIGHTS * model.row_weights_)
    assert again.objective_ == pytest.approx(best, rel=1e-5)
    fitted = fitted_model(model)
    rows, losses = fitted.read(X, Y), -np.log(model.predict_proba(X)[np.arange(len(Y)), Y])
    assert score(fitted, rows, "risk") == pytest.approx(max(losses[k == Y].mean() for k in range(4)))
    assert score(fitted, rows, "risk", baseline(fitted, rows, "risk")) == pytest.approx(np.log(4), rel=1e-5)


def test_a_separable_class_has_no_optimum_without_a_penalty():
    with pytest.raises(crc.SolveError, match="some classes are separable"):
        crc.CRCClassifier("classify logistic\npenalty r(w) = 0").fit(X + 20 * (Y == 0)[:, None], Y)


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_influence_is_the_derivative_of_a_refit(loss):
    def scores(rows, y, weights):
        return (
            crc.CRCClassifier(f"classify {loss}\n{BALL}", C=0.1, tol=1e-12)
            .fit(rows, y, weights)
            .decision_function(X)
        )

    model, step = crc.CRCClassifier(f"classify {loss}\n{BALL}", C=0.1).fit(X, Y, WEIGHTS), 1e-5
    before, point = scores(X, Y, WEIGHTS), [2.0, -1.0, 0.5]
    after = scores(np.vstack([X, point]), [*Y, 2], [*(1 - step) * WEIGHTS, step * WEIGHTS.sum()])
    found = analysis.influence(model, X, Y, toward=([point], [2]), sample_weight=WEIGHTS)
    np.testing.assert_allclose(found, (after - before) / step, atol=0.01 * np.abs(found).max())
    row, size = analysis.influential_rows(model, X, Y, sample_weight=WEIGHTS).iloc[0]
    moves = (scores(X, Y, WEIGHTS * (1 - 1e-3 * (np.arange(len(Y)) == row))) - before) / 1e-3
    assert size == pytest.approx(np.sqrt(np.average((moves**2).mean(axis=1), weights=WEIGHTS)), rel=0.01)


def test_the_guarantee_is_about_the_leads():
    model = crc.CRCClassifier(BALL).fit(X, Y)
    bounds = analysis.guarantee(model, X, Y, sizes=[0], noise=0.1**2)
    assert bounds.fitted_bound == pytest.approx(special.ndtr(2))
    assert bounds.simulate(50) == pytest.approx(special.ndtr(2), abs=0.01)
    assert bounds.margin()[0] == pytest.approx(1 / np.linalg.norm(model.coef_ - model.coef_[0], axis=1).max())


@pytest.mark.parametrize(
    "written", ["classify logistic  # a comment\n", "let L(m) link logit = log(1 + exp(-m))\nclassify L", ""]
)
def test_a_file_from_before_joint_losses_keeps_its_meaning(tmp_path, written):
    spec = crc.compile(written).compiled.text_per_class()
    model = crc.CRCClassifier(spec).fit(X, Y)
    model.save(tmp_path / "new")
    with zipfile.ZipFile(tmp_path / "new") as new, zipfile.ZipFile(tmp_path / "old", "w") as old:
        document = new.read("model.json").decode().replace(json.dumps(spec), json.dumps(written))
        old.writestr("model.json", json.dumps(json.loads(document) | {"format": 2}))
        for name in set(new.namelist()) - {"model.json"}:
            old.writestr(name, new.read(name))
    loaded = crc.load_model(tmp_path / "old")
    assert "per class" in loaded.spec and loaded.fit(X, Y).objective_ == model.objective_
