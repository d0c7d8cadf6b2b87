"""Theorem 5 for discounts that do not depend on the basis of the feature space."""

import cvxpy as cp
import numpy as np
import pytest
from sklearn.metrics.pairwise import rbf_kernel

import crc_compiler as crc
from crc_compiler.api.evidence import write_report

RANDOM = np.random.default_rng(0)
X, WEIGHTS = RANDOM.normal(size=(40, 2)), RANDOM.uniform(0.5, 2, 40)
Y = np.sign(np.linalg.norm(X, axis=1) - 1.1)
K, SHARES = rbf_kernel(X, gamma=0.7), WEIGHTS / WEIGHTS.sum()
KERNEL = "kernel rbf(0.7) in feature space\n"


def deviation(scores):
    return cp.norm(cp.multiply(np.sqrt(SHARES), scores - SHARES @ scores))


@pytest.mark.parametrize(
    ("statement", "g"),
    [
        ("discount f(d) = indicator(mahalanobis(d, data.cov) <= 0.3)", lambda z, size: 0.3 * deviation(z)),
        ("discount f(d) = 5 * mahalanobis(d, data.cov)^2", lambda z, size: deviation(z) ** 2 / 20),
        (
            "regularizer g(s) = 0.3 * sqrt(quad(s, data.cov) + 0.01 * norm(s)^2)",
            lambda z, size: 0.3 * cp.norm(cp.hstack([deviation(z), 0.1 * size])),
        ),
        (
            "regularizer g(s) = 0.2 * abs(dot(s, row.x)) + 0.02 * norm(s)",
            lambda z, size: 0.2 * cp.abs(z) + 0.02 * size,
        ),
    ],
)
def test_it_is_the_program_in_the_kernel_matrix(statement, g):
    values, vectors = np.linalg.eigh(K)
    root, v, b = vectors * np.sqrt(values.clip(0)), cp.Variable(40), cp.Variable()
    losses = cp.pos(1 - cp.multiply(Y, root @ v + b) + g(root @ v, cp.norm(v)))
    best = cp.Problem(cp.Minimize(cp.sum_squares(v) / 2 + WEIGHTS @ losses)).solve("CLARABEL")
    model = crc.CRCClassifier(KERNEL + statement).fit(X, Y, WEIGHTS)
    assert model.objective_ == pytest.approx(best, rel=3e-6)
    assert model.decision_function(X) == pytest.approx(root @ v.value + b.value, abs=0.02)
    assert crc.compile(model.spec).program(X, Y, WEIGHTS).problem.solve("CLARABEL") == pytest.approx(
        best, rel=1e-5
    )


@pytest.mark.parametrize(
    "discount",
    [
        "mahalanobis(d, data.cov + 0.1)", "mahalanobis(d, data.cov) + norm(d, 1)", "norm(d * row.x)",
        "mahalanobis(d, data.cov) * data.features", "dot(d, row.x + 1)^2", "mahalanobis(d / data.std, "
        "data.cov)",
        "mahalanobis(d, data.cov^2)", "sum(d * row.x^2)^2",
    ],
)  # fmt: skip
def test_what_depends_on_the_basis_is_refused(discount):
    with pytest.raises(crc.SpecError, match="basis of the feature space"):
        crc.compile(f"{KERNEL}discount f(d) = {discount}")


def test_the_report_says_what_does_not_apply(tmp_path):
    model = crc.CRCClassifier(KERNEL + "discount f(d) = indicator(mahalanobis(d, data.cov) <= 0.3)").fit(X, Y)
    write_report(model, X, Y, tmp_path / "r.html")
    assert "reads data.cov in feature space" in (tmp_path / "r.html").read_text()
