"""Seeded ill-conditioned tables, and feasible objectives for them that owe nothing to the product."""

import warnings
from dataclasses import dataclass
from fractions import Fraction

import cvxpy as cp
import numpy as np
from sklearn.exceptions import ConvergenceWarning

import crc_compiler as crc

# Each part as the spec writes it, in cvxpy, and in numpy. A loss takes the margin or the residual.
LOSSES = {
    "classify hinge": (lambda m: cp.pos(1 - m), lambda m: np.maximum(1 - m, 0)),
    "classify logistic": (lambda m: cp.logistic(-m), lambda m: np.logaddexp(0, -m)),
    "classify squared_hinge": (lambda m: cp.pos(1 - m) ** 2, lambda m: np.maximum(1 - m, 0) ** 2),
    "regress absolute": (cp.abs, np.abs),
    "regress squared": (cp.square, np.square),
    "regress pinball(0.8)": (
        lambda r: cp.maximum(0.8 * r, -0.2 * r),
        lambda r: np.maximum(0.8 * r, -0.2 * r),
    ),
    "regress huber(1)": (lambda r: cp.huber(r) / 2, lambda r: np.where(abs(r) < 1, r * r / 2, abs(r) - 0.5)),
}
PENALTIES = {
    "": (lambda w: cp.sum_squares(w) / 2, lambda w: w @ w / 2),
    "penalty r(w) = 0": (lambda w: 0, lambda w: 0),
    "penalty r(w) = norm(w, 1)": (cp.norm1, lambda w: np.abs(w).sum()),
}
DISCOUNTS = {
    "": (lambda v: 0, lambda v: 0),
    "discount f(d) = indicator(norm(d / sd) <= 1)": (cp.norm, lambda v: np.sqrt(v @ v)),
    "discount f(d) = indicator(abs(d) <= sd)": (cp.norm1, lambda v: np.abs(v).sum()),
}
FAULTS = [
    "huge cell",
    "time stamps",
    "unix times",
    "constant",
    "duplicate",
    "collinear",
    "scales",
    "weights",
    "C",
]


@dataclass
class Table:
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    C: float
    sd: np.ndarray
    parts: tuple[str, str, str]
    faults: list[str]
    ordinary: np.ndarray  # the rows without a huge cell

    @property
    def spec(self):
        return "\n".join(["param sd: vector", *self.parts])

    def objective(self, w, b):
        """From one exact score, and the differences from it in extended precision."""
        loss, penalty, discount = self.parts
        last = float(Fraction(b) + sum(Fraction(x) * Fraction(c) for x, c in zip(self.X[-1], w, strict=True)))
        w, X = np.asarray(w, dtype=np.longdouble), self.X.astype(np.longdouble)
        scores, g = (X - X[-1]) @ w + last, DISCOUNTS[discount][1](self.sd * w)
        ends = [self.y - z if "regress" in loss else self.y * z for z in (scores - g, scores + g)]
        return float(
            PENALTIES[penalty][1](w) + self.C * self.weight @ np.maximum(*map(LOSSES[loss][1], ends))
        )

    def by_cvxpy(self, rows):
        """A model from the program on some rows, in orthogonalised columns."""
        (loss, penalty, discount), X, y = self.parts, self.X[rows], self.y[rows]
        centre = np.median(X, axis=0)
        lengths = np.linalg.norm(X - centre, axis=0)
        lengths[lengths == 0] = 1
        _, singular, right = np.linalg.svd((X - centre) / lengths, full_matrices=False)
        T = (right.T / lengths[:, None] * np.sqrt(len(y)))[:, singular > 1e-13] / singular[singular > 1e-13]
        u, c = cp.Variable(T.shape[1]), cp.Variable()
        scores, g = (X - centre) @ T @ u + c, cp.Variable()
        ends = [y - z if "regress" in loss else cp.multiply(y, z) for z in (scores - g, scores + g)]
        weight = self.C * self.weight[rows]
        value = PENALTIES[penalty][0](T @ u) + weight @ cp.maximum(*map(LOSSES[loss][0], ends))
        robust = g >= DISCOUNTS[discount][0](cp.multiply(self.sd, T @ u))
        try:
            cp.Problem(cp.Minimize(value / weight.mean()), [robust]).solve(solver="CLARABEL")
        except cp.SolverError:
            return None
        return None if u.value is None else (T @ u.value, c.value - centre @ (T @ u.value))

    def feasible(self):
        """The least objective of a few models that were found another way."""
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            subsets = [self.ordinary] + [np.ones(len(self.y), dtype=bool)] * (not self.ordinary.all())
            models = [
                *filter(None, map(self.by_cvxpy, subsets)),
                (np.zeros(self.X.shape[1]), np.median(self.y)),
            ]
            return np.nanmin([self.objective(*model) for model in models])


def table(seed, most_rows=4000):
    random = np.random.default_rng(seed)
    rows = min(int(random.choice([40, 200, 600, 4000], p=[0.25, 0.55, 0.15, 0.05])), most_rows)
    width = random.integers(3, 9)
    parts = tuple(str(random.choice(list(part))) for part in (LOSSES, PENALTIES, DISCOUNTS))
    X = random.normal(size=(rows, width))
    signal = X @ random.normal(size=width) / np.sqrt(width) + random.uniform(0.3, 1) * random.normal(
        size=rows
    )
    y = (
        signal
        if "regress" in parts[0]
        else np.where(signal > np.quantile(signal, random.uniform(0.3, 0.7)), 1.0, -1.0)
    )
    faults = sorted(random.choice(FAULTS, random.integers(1, 4), replace=False), key=FAULTS[::-1].index)
    weight, C, sd, ordinary = np.ones(rows), 1.0, np.full(width, 0.05), np.ones(rows, dtype=bool)
    for fault in faults:
        i, j = random.permutation(width)[:2]
        if fault == "C":
            C = 10 ** random.uniform(-6, 6)
        elif fault == "weights":
            weight = 10 ** (random.uniform(1, 6) * random.uniform(-1, 1, rows))
        elif fault == "scales":
            scales = 10 ** random.uniform(-9, 12, width)
            X, sd = X * scales, sd * scales
        elif fault == "collinear":
            X[:, j], sd[j] = (
                X[:, i] + X[:, j] / X[:, j].std() * X[:, i].std() * 10 ** random.uniform(-10, -3),
                sd[i],
            )
        elif fault == "duplicate":
            X[:, j], sd[j] = X[:, i], sd[i]
        elif fault == "constant":
            X[:, j] = random.choice([0, 7, 1e9])
        elif fault == "unix times":
            X[:, j], sd[j] = np.round(1.7e9 + 3e6 * X[:, j] / (X[:, j].std() or 1)), 1.0
        elif fault == "time stamps":
            duration = np.round(10 * np.exp(X[:, j] / (X[:, j].std() or np.inf) / 2).clip(0, 100))
            X[:, i] = np.round(1.7e12 + random.uniform(0, 3.15e10, rows))
            X[:, j], sd[[i, j]] = X[:, i] + duration, 0.5
        else:
            for row in range(random.integers(1, 4)):
                X[row, random.integers(width)] = random.choice([-1, 1]) * 10 ** random.uniform(6, 12)
                ordinary[row] = False
    return Table(X, y, weight, C, sd, parts, [str(fault) for fault in faults], ordinary)


def verdict(seed, most_rows=4000, **options):
    """'certified', 'uncertified' with a warning, 'no optimum', or else what is false."""
    case = table(seed, most_rows)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = (
                crc.compile(case.spec)
                .estimator(C=case.C, sd=case.sd, **options)
                .fit(case.X, case.y, case.weight)
            )
        except crc.SolveError as error:
            unbounded = "no optimum" in str(error) and case.parts[:2] == (
                "classify logistic",
                "penalty r(w) = 0",
            )
            return "no optimum" if unbounded else f"false: {error}"
    if any(warning.category is RuntimeWarning for warning in caught):
        return f"false: {caught[-1].message}"
    noise = 1e-12 * case.objective(np.zeros(case.X.shape[1]), np.median(case.y))  # as the docs allow
    own, feasible = case.objective(np.ravel(model.coef_), np.ravel(model.intercept_)[0]), case.feasible()
    if not np.isclose(model.objective_, own, rtol=1e-7, atol=noise):
        return f"false: the objective is {own}, not {model.objective_}"
    if model.objective_ * (1 - model.gap_) > feasible * (1 + 1e-8) + noise:
        return f"false: {model.objective_} with a gap of {model.gap_}, where {feasible} is feasible"
    warned = any(warning.category is ConvergenceWarning for warning in caught)
    if warned != (model.gap_ > model.tol):
        return f"false: a gap of {model.gap_}, and the warning does not match it"
    return "uncertified" if warned else "certified"
