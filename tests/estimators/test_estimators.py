"""The estimators as scikit-learn citizens, and with kernels."""

import pickle
import subprocess
import sys

import cvxpy as cp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import optimize, sparse
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris, make_moons
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import laplacian_kernel, pairwise_kernels, rbf_kernel
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import PAPER, blobs, fit, line, minimum, quiet

import crc_compiler as crc
from crc_compiler.symbolic.conjugate import rules

BARS = "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 1)"
X, Y = blobs(90, 3)
SD = np.random.default_rng(0).uniform(0, 0.4, X.shape)
MOONS = make_moons(80, noise=0.2, random_state=0)
SMALL = PAPER.replace("0.5 *", "0.1 *")


@parametrize_with_checks(
    [
        crc.CRCClassifier(),
        crc.CRCRegressor(),
        crc.CRCClassifier(SMALL),
        crc.CRCRegressor(SMALL + "regress huber(1)"),
    ]
)
def test_scikit_learns_checks(estimator, check):
    with quiet():
        check(estimator)


def test_spec_parameters_are_estimator_parameters():
    model = crc.compile(PAPER).estimator(alpha=0.3)
    assert clone(model).get_params()["alpha"] == model.alpha == 0.3
    with pytest.raises(ValueError, match="did you mean 'alpha'"):
        model.set_params(alpah=1)
    search = GridSearchCV(model, {"alpha": [0, 0.2, np.inf], "C": [0.1, 1]}, cv=2, n_jobs=2).fit(X, Y)
    best = pickle.loads(pickle.dumps(search.best_estimator_))
    assert best.objective_ == pytest.approx(fit(PAPER, X, Y, **search.best_params_).objective_)
    assert CalibratedClassifierCV(model, cv=2).fit(X, Y).predict_proba(X).shape == (90, 2)


def test_a_grid_search_derives_once(monkeypatch):
    spec, calls, derive = crc.compile(PAPER + "# once"), [], rules.conjugate
    monkeypatch.setattr(rules, "conjugate", lambda goal: calls.append(goal) or derive(goal))
    GridSearchCV(spec.estimator(), {"alpha": [0.1, 0.2, 1], "C": [0.1, 1]}, cv=2).fit(X, Y)
    assert calls == []


@pytest.mark.parametrize("routing", [False, True])
def test_per_row_values_are_split_with_the_folds(routing):
    model, folds = crc.compile(BARS).estimator(), list(KFold(2).split(X))
    expected = [fit(BARS, X[train], Y[train], {"sd": SD[train]}).objective_ for train, _ in folds]
    with sklearn.config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(FunctionTransformer(), model)
        name = "sd" if routing else "crcclassifier__sd"
        found = cross_validate(pipeline, X, Y, cv=folds, params={name: SD}, return_estimator=True)[
            "estimator"
        ]
        searched = GridSearchCV(model, {"C": [1]}, cv=folds).fit(X, Y, sd=SD)
    assert [fitted[-1].objective_ for fitted in found] == pytest.approx(expected)
    assert searched.best_estimator_.objective_ == pytest.approx(fit(BARS, X, Y, {"sd": SD}).objective_)


def test_weights_can_be_routed_beside_per_row_values():
    with sklearn.config_context(enable_metadata_routing=True):
        model = crc.compile(BARS).estimator().set_fit_request(sample_weight=True, sd="bars")
        model.set_score_request(sample_weight=False)
        assert cross_val_score(model, X, Y, params={"bars": SD, "sample_weight": np.ones(90)}).min() > 0.5


@pytest.mark.parametrize(
    "convert",
    [
        sparse.csr_matrix,
        sparse.coo_array,
        np.asfortranarray,
        lambda X: X.astype(np.float32),
        lambda X: X.tolist(),
        lambda X: pd.DataFrame(X, columns=list("abc")),
        lambda X: pl.DataFrame(X, schema=list("abc")),
    ],
)
def test_any_kind_of_table(convert):
    assert fit(PAPER, convert(X), Y).objective_ == pytest.approx(fit(PAPER, X, Y).objective_, rel=1e-6)


def test_values_by_feature_name():
    frame, variances = (
        pd.DataFrame(X, columns=["age", "body mass", "c"]),
        {"c": 0.0, "age": 0.3, "body mass": 0.1},
    )
    expected = fit(PAPER, X, Y, Sigma=[0.3, 0.1, 0]).objective_
    matrix = pd.DataFrame(np.diag(list(variances.values())), list(variances), list(variances))
    for Sigma in (variances, pd.Series(variances), matrix, '{c: 0, age: 0.3, "body mass": 0.1}'):
        assert fit(PAPER, frame, Y, Sigma=Sigma).objective_ == pytest.approx(expected)
    inline = 'discount f(d) = indicator(abs(d) <= {c: 0, age: 0.3, "body mass": 0.1})'
    assert fit(inline, frame, Y).objective_ == pytest.approx(
        fit("regularizer g(s) = dot([0.3, 0.1, 0], abs(s))", X, Y).objective_
    )
    with pytest.raises(crc.DataError, match="lacks 'c'"):
        fit(PAPER, frame, Y, Sigma={"age": 1, "body mass": 1})


def test_the_callers_arrays_stay_as_they_are():
    arrays = [X + 1e9, Y.copy(), SD.copy(), np.ones(90)]
    for array in arrays:
        array.flags.writeable = False
    assert fit(
        BARS, arrays[0], arrays[1], {"sd": arrays[2], "sample_weight": arrays[3]}, C=2, standardize=True
    ).coef_.any()


def test_per_class_is_one_against_the_rest():
    X, y = load_iris(return_X_y=True)
    spec = PAPER + "classify logistic per class"
    model = fit(spec, X, y)
    assert model.coef_[2] == pytest.approx(fit(spec, X, y == 2).coef_[0], abs=1e-4)
    assert model.predict_proba(X).argmax(axis=1).tolist() == model.predict(X).tolist()
    assert not hasattr(fit(PAPER, X, y), "predict_proba")


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda X, y, o: X.__setitem__((4, 1), np.nan), "row 4, column 1"),
        (lambda X, y, o: X.__setitem__((5, 2), -np.inf), "infinite.*row 5, column 2"),
        (lambda X, y, o: y.fill(1), "one class"),
        (lambda X, y, o: o.update(Sigma=np.eye(4)), "3 features.*'Sigma' has 4|'Sigma' has 4.*3 features"),
        (
            lambda X, y, o: o.update(Sigma=[[1, 2, 0], [2, 1, 0], [0, 0, 1]]),
            "'Sigma' must be positive semidefinite",
        ),
        (lambda X, y, o: o.update(Sigma=[1, -1, 1]), "negative variance"),
        (lambda X, y, o: o.update(alpha=-1), "'alpha' must be 0 or more"),
        (lambda X, y, o: o.update(C=0), "'C' must be positive"),
        (lambda X, y, o: o.update(C=np.inf), "'C' must be finite"),
        (lambda X, y, o: o.update(method="fast"), "method must be"),
    ],
)
def test_bad_data_names_the_place(change, message):
    data, labels, options = X.copy(), Y.copy(), {}
    change(data, labels, options)
    with pytest.raises(crc.DataError, match=message):
        fit(PAPER, data, labels, **options)


@pytest.mark.parametrize(
    "spec, peer, loss",
    [
        ("kernel rbf(0.7)", svm.SVC(gamma=0.7, tol=1e-9), lambda y, z: np.maximum(1 - y * z, 0)),
        (
            "kernel polynomial(3, 0.5, 1)",
            svm.SVC(kernel="poly", gamma=0.5, coef0=1, tol=1e-9),
            lambda y, z: np.maximum(1 - y * z, 0),
        ),
        ("kernel linear", svm.SVC(kernel="linear", tol=1e-9), lambda y, z: np.maximum(1 - y * z, 0)),
        (
            "kernel rbf(0.7)\nregress eps_insensitive(0.2)",
            svm.SVR(gamma=0.7, epsilon=0.2, tol=1e-9),
            lambda y, z: np.maximum(abs(y - z) - 0.2, 0),
        ),
        (
            "kernel rbf(0.7)\nregress squared\nintercept false",
            KernelRidge(alpha=0.5, kernel="rbf", gamma=0.7),
            lambda y, z: (y - z) ** 2,
        ),
    ],
    ids=["rbf", "polynomial", "linear", "svr", "ridge"],
)
@pytest.mark.parametrize("rows", [60, 260])
def test_plain_kernel_models_are_scikit_learns(spec, peer, loss, rows):
    X, y = (
        part.repeat([2] + [1] * (rows - 1), axis=0)
        for part in (line if "regress" in spec else blobs)(rows, 4)
    )
    peer.fit(X, y)

    def objective(model, vectors):
        alpha = np.ravel(model.dual_coef_)
        K = pairwise_kernels(vectors, metric=peer.kernel, filter_params=True, gamma=peer.gamma, coef0=1)
        return alpha @ K @ alpha / 2 + loss(y, getattr(model, "decision_function", model.predict)(X)).sum()

    theirs, model = objective(peer, getattr(peer, "support_vectors_", X)), fit(spec, X, y)
    assert theirs * (1 - 1e-4) <= model.objective_ <= theirs * (1 + model.gap_ + 1e-9)
    assert model.objective_ == pytest.approx(objective(model, X[model.support_]), rel=1e-7)
    assert len(model.support_) <= len(getattr(peer, "support_", X)) + 3


def test_a_discount_in_feature_space_is_theorem_five():
    X, y = MOONS[0], 2 * MOONS[1] - 1
    values, vectors = np.linalg.eigh(K := rbf_kernel(X, gamma=2))
    w, b = cp.Variable(len(y)), cp.Variable()
    margins = (
        cp.multiply(y, (vectors * np.sqrt(values.clip(0))) @ w + b)
        - 0.05 * cp.norm(w)
        - cp.sum_squares(w) / 80
    )
    expected = minimum(cp.sum_squares(w) / 2 + cp.sum(cp.pos(1 - margins)))
    discount = "discount f(d) = 20 * pos(norm(d) - 0.05)^2\n"
    model = fit(discount + "kernel rbf(2) in feature space", X, y)
    given = fit(discount + "kernel precomputed in feature space", K, y)
    assert [model.objective_, given.objective_] == pytest.approx([expected] * 2, rel=1e-6)
    assert given.decision_function(K[:5]) == pytest.approx(model.decision_function(X[:5]), abs=1e-3)
    assert cross_val_score(clone(given), K, y, cv=2).min() > 0.7


@pytest.mark.parametrize("rows", [60, 200])
@pytest.mark.parametrize("name, kernel", [("rbf", rbf_kernel), ("laplacian", laplacian_kernel)])
@pytest.mark.parametrize(
    "discount",
    [
        "indicator(abs(d) <= [0.004, 0.002])",
        "40 * norm(d)",
        "3000 * norm(d)^2",
        "0.01 * u if u <= 1 else inf where u = mahalanobis(d, [[4e-5, 1e-5], [1e-5, 1e-5]])",
    ],
)
def test_no_input_disturbance_breaks_theorem_six(discount, name, kernel, rows):
    X, y = make_moons(rows, noise=0.2, random_state=0)
    spec = crc.compile(f"discount f(d) = {discount}\nkernel {name}(1.5)")
    model, y = fit(spec.text, X, y), 2 * y - 1
    alpha = model.dual_coef_[0]
    spent = model.objective_ - alpha @ kernel(X[model.support_], gamma=1.5) @ alpha / 2
    margins = y * model.decision_function(X)
    hedge = optimize.brentq(lambda g: np.maximum(1 - margins + g, 0).sum() - spent, -1, 2)
    random = np.random.default_rng(0)
    for delta in random.normal(size=(40, 2)) * np.geomspace(1e-3, 3, 40)[:, None]:
        assert (y * model.decision_function(X - delta) + spec.discount(delta) >= margins - hedge - 1e-6).all()
    assert model.score(X, y > 0) > 0.8
    assert "conservative" in spec.explain()


@pytest.mark.parametrize(
    "spec, message",
    [
        ("discount f(d) = norm(d)\nkernel polynomial(2)", "in feature space"),
        ("discount f(d) = norm(d, 1)\nkernel rbf(1) in feature space", "2-norm"),
        ("penalty r(w) = norm(w, 1)\nkernel rbf(1)", "2-norm"),
        ("discount f(d) = abs(d[0])\nkernel rbf(1)", "Theorem 6"),
    ],
)
def test_what_a_kernel_cannot_carry(spec, message):
    with pytest.raises(crc.SpecError, match=message):
        crc.compile(spec)


def test_many_rows_need_components():
    X, y = make_moons(20_001, noise=0.2, random_state=0)
    with pytest.raises(crc.DataError, match="n_components"):
        fit("kernel rbf(1)", X, y)
    model = fit("kernel rbf(1)", X, y, n_components=30)
    assert len(model.support_) <= 30
    assert model.score(X, y) > 0.96


def test_deriving_loads_neither_cvxpy_nor_scikit_learn():
    code = (
        "import sys, crc_compiler as crc; assert 'sympy' not in sys.modules;"
        f"crc.compile({PAPER!r}).explain(); assert not {{'cvxpy', 'sklearn'}} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
