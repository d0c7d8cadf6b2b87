"""Data, and the definitions written out in cvxpy, for tests to compare with."""

import json
import warnings
from contextlib import contextmanager
from pathlib import Path

import cvxpy as cp
import numpy as np
import pandas as pd

import crc_compiler as crc
from crc_compiler.estimators.estimator import arguments_of_fit
from crc_compiler.training.fit import reduce
from crc_compiler.training.formulation.build import build
from crc_compiler.training.plan import Plan

ROOT = Path(__file__).parent.parent
PAPER = """
param alpha: nonnegative = 0.2
param Sigma: covariance = (0.5 * data.std)^2
let size(d) = mahalanobis(d, Sigma)
discount f(d) = alpha * size(d) if size(d) <= 1 else inf
"""


def cases(name):
    return json.loads((ROOT / "tests/fixtures/cases" / f"{name}.json").read_text(encoding="utf-8"))


def table(name):
    frame = pd.read_csv(ROOT / "examples/data" / f"{name}.csv")
    labels = frame.iloc[:, -1]
    return frame.iloc[:, :-1].to_numpy(float), np.where(labels == max(labels), 1, -1)


def blobs(rows, features, seed=0, apart=1.2):
    random = np.random.default_rng(seed)
    y = random.choice([-1, 1], rows)
    direction = random.normal(size=features)
    X = random.normal(size=(rows, features)) + y[:, None] * direction * apart / np.linalg.norm(direction)
    return X @ (np.eye(features) + 0.3 * random.normal(size=(features, features)) / features**0.5), y


def line(rows, features, seed=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, features))
    return X, X @ random.normal(size=features) + 2 + random.standard_t(4, rows)


def fit(spec, X, y, fit_values=None, **options):
    """A fit that must be certified. A constant model is allowed."""
    with quiet():
        model = crc.compile(spec).estimator(**options).fit(X, y, **(fit_values or {}))
    assert model.gap_ <= model.tol
    return model


def posed(spec, X, y, **options):
    """The problem in numbers that a binary fit or a regression would solve."""
    model = crc.compile(spec).estimator(**options)
    plan = reduce(Plan.of(*arguments_of_fit(model, X, y, None, {})))
    return build(plan.task, plan.rows_for(plan.positives[0]))


@contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", crc.CRCWarning)
        yield


def minimum(objective, constraints=()):
    problem = cp.Problem(cp.Minimize(objective), list(constraints))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return problem.solve(solver="CLARABEL", tol_gap_abs=1e-9, tol_gap_rel=1e-9, tol_feas=1e-9)


def theorem_one(X, y, g, C=1.0, penalty=None):
    """One constraint a row. `g(i, s)` gives row i's regularizer, or that and its constraints."""
    w, b, xi = cp.Variable(X.shape[1]), cp.Variable(), cp.Variable(len(y), nonneg=True)
    constraints = []
    for i, (x, label) in enumerate(zip(X, y, strict=True)):
        value, extra = found if isinstance(found := g(i, label * w), tuple) else (found, [])
        constraints += [label * (x @ w + b) - value >= 1 - xi[i], *extra]
    return minimum((penalty or (lambda w: cp.sum_squares(w) / 2))(w) + C * cp.sum(xi), constraints)
