"""Seeded specs that cross every part of the language, and the same models written out in cvxpy."""

import time
import warnings
from dataclasses import dataclass, field

import cvxpy as cp
import numpy as np
from scipy import stats
from sklearn.metrics.pairwise import pairwise_kernels

import crc_compiler as crc

# Of the margin or the residual. `tau` is one number, or one for each row.
LOSSES = {
    "classify hinge": lambda m, tau: cp.pos(1 - m),
    "classify squared_hinge": lambda m, tau: cp.pos(1 - m) ** 2,
    "classify logistic": lambda m, tau: cp.logistic(-m),
    "regress squared": lambda r, tau: cp.pos(r) ** 2,
    "regress absolute": lambda r, tau: r,
    "regress huber(0.7)": lambda r, tau: cp.huber(cp.pos(r), 0.7) / 2,
    "regress eps_insensitive(0.3)": lambda r, tau: cp.pos(r - 0.3),
    "regress pinball(tau)": lambda r, tau: cp.multiply(tau, r),
}
PENALTIES = {
    "norm(w)^2 / 2": lambda w: (cp.sum_squares(w) / 2, []),
    "norm(w)": lambda w: (cp.norm(w), []),
    "indicator(norm(w) <= 1)": lambda w: (0, [cp.norm(w) <= 1]),
    "0": lambda w: (0, []),
    "norm(w, 1)": lambda w: (cp.norm1(w), []),
    "norm(w, 1) + norm(w)^2": lambda w: (cp.norm1(w) + cp.sum_squares(w), []),
    "3 * norm(w, inf)": lambda w: (3 * cp.norm_inf(w), []),
    "indicator(norm(w, 1) <= 1)": lambda w: (0, [cp.norm1(w) <= 1]),
    "indicator(abs(w) <= 0.4)": lambda w: (0, [cp.abs(w) <= 0.4]),
    "norm(w)^2 + indicator(w >= 0)": lambda w: (cp.sum_squares(w), [w >= 0]),
}
RADIAL_PENALTIES = 3  # the first ones, which a kernel takes
DRAWS = np.array([1.9, -0.4, 0.3, -1.1, -0.7])  # of noise along `sd`, skewed and with mean 0


def length(V):
    return cp.norm(V, axis=1)


def tail_mean(V, k):
    """The mean of the worst 1 − k of the draws, which lie along one line."""
    shares = np.clip((1 - k[:, None]) * len(DRAWS) - np.arange(len(DRAWS)), 0, 1)
    shares /= shares.sum(axis=1, keepdims=True)
    up, down = (shares @ -np.sort(-side * DRAWS) for side in (1, -1))
    return cp.maximum(cp.multiply(up, cp.sum(V, axis=1)), cp.multiply(down, -cp.sum(V, axis=1)))


# Each row of V is sd·s, and k has an entry for it. A pair also holds what must be at most 0.
DISCOUNTS = {
    "": lambda V, k: 0,
    "discount f(d) = indicator(norm(d / sd) <= k)": lambda V, k: cp.multiply(k, length(V)),
    "discount f(d) = norm(d / sd)^2 / (0.1 + k)": lambda V, k: cp.multiply((0.1 + k) / 4, length(V) ** 2),
    "discount f(d) = k * u if u <= 1 else inf where u = norm(d / sd)": lambda V, k: cp.pos(length(V) - k),
    "discount f(d) = (0.1 + k) * norm(d / sd)": lambda V, k: (0, length(V) - 0.1 - k),
    "discount f(d) = indicator(abs(d) <= k * sd)": lambda V, k: cp.multiply(k, cp.norm(V, 1, axis=1)),
    "discount f(d) = indicator(norm(d / sd, 1) <= k)": lambda V, k: cp.multiply(k, cp.max(cp.abs(V), axis=1)),
    "discount f(d) = indicator(0 <= d <= k * sd)": lambda V, k: cp.multiply(k, cp.sum(cp.pos(V), axis=1)),
    "discount f(d) = sum(huber(d / sd, 0.1 + k))": lambda V, k: (
        length(V) ** 2 / 2,
        cp.max(cp.abs(V), axis=1) - 0.1 - k,
    ),
    "noise ~ gaussian(sd^2)\nrisk rho(X) = cvar(X, k)": lambda V, k: cp.multiply(
        stats.norm.pdf(stats.norm.ppf(k)) / (1 - k), length(V)
    ),
    "noise ~ gaussian(sd^2)\nrisk rho(X) = entropic(X, k)": lambda V, k: cp.multiply(k / 2, length(V) ** 2),
    "param D: matrix\nnoise ~ samples(D)\nrisk rho(X) = cvar(X, k)": tail_mean,
}
RADIAL_DISCOUNTS = 5
KERNELS = {
    "rbf(0.3)": {"metric": "rbf", "gamma": 0.3},
    "laplacian(0.2)": {"metric": "laplacian", "gamma": 0.2},
    "polynomial(2, 0.3, 1)": {"metric": "polynomial", "degree": 2, "gamma": 0.3, "coef0": 1},
}
SHAPES = [(40, 3), (300, 5), (150, 120), (600, 12), (1000, 5), (3000, 8), (10_000, 4)]
KERNEL_SHAPES = [(60, 3), (250, 5)]


@dataclass
class Crossing:
    X: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    loss: str
    discount: str
    penalty: str
    kernel: str
    intercept: bool
    options: dict
    values: dict = field(default_factory=dict)  # by name: how it goes, and its value for each row

    @property
    def text(self):
        lines = [self.loss, f"penalty r(w) = {self.penalty}", f"intercept {str(self.intercept).lower()}"]
        for name, (per, value) in self.values.items():
            lines.append(f"param {name}: {'vector' if value.ndim == 2 else 'nonnegative'} {per}")
        if self.kernel:
            return "\n".join(
                [*lines, self.discount.replace(" / sd", ""), f"kernel {self.kernel} in feature space"]
            )
        return "\n".join([*lines, self.discount])

    def __str__(self):
        return f"{' × '.join(map(str, self.X.shape))}, {self.options}: {'; '.join(self.text.splitlines())}"


def crossing(seed):
    random = np.random.default_rng(seed)

    def pick(choices, first=None):
        return list(choices)[random.integers(first or len(choices))]

    kernel = pick(KERNELS) if random.random() < 0.15 else ""
    rows, features = pick(KERNEL_SHAPES if kernel else SHAPES)
    X = random.normal(size=(rows, features)) * (1 if kernel else 10 ** random.uniform(-0.7, 0.7, features))
    y = X / X.std(axis=0) @ random.normal(size=features) / features**0.5 + 0.7 * random.standard_t(5, rows)
    loss = pick(LOSSES)
    if is_classifier := loss.startswith("classify"):
        y = np.where(y > np.quantile(y, pick([0.5, 0.8])), 1, -1)
    penalty = pick(PENALTIES, RADIAL_PENALTIES if kernel else None)
    if penalty == "0" and rows < 10 * features + 100:  # the classes may be separable
        penalty = "norm(w, 1)"
    weight = random.uniform(0.2, 3, rows) if random.random() < 0.3 else np.ones(rows)
    discount = pick(DISCOUNTS, RADIAL_DISCOUNTS if kernel else None)
    options = {"C": pick([1.0, 1.0, 0.03, 20.0]), "standardize": not kernel and random.random() < 0.2}
    found = Crossing(X, y, weight, loss, discount, penalty, kernel, random.random() < 0.85, options)

    def add(name, pers, draw):
        per = pick(pers if is_classifier else [per for per in pers if per != "per class"])
        value = draw({"": 1, "per class": 2, "per row": rows}[per])
        if per and name != "tau" and random.random() < 0.3:  # some exact values
            value = value * (random.random(value.shape) < 0.7)
        picks = {"": np.zeros(rows, dtype=int), "per class": (y > 0) * 1, "per row": np.arange(rows)}
        found.values[name] = per, value[picks[per]]

    anyhow = ["", "per class", "per row"]
    if discount:
        add("k", anyhow, lambda n: random.uniform(0.1, 0.9, n) * (0.2 if kernel else 1))
    if discount and not kernel:
        pers = [""] if "samples" in discount else [*anyhow, "per row"]
        add("sd", pers, lambda n: random.uniform(0.05, 0.4, (n, features)) * X.std(axis=0))
    if "tau" in loss:
        add("tau", ["", "per row"], lambda n: random.uniform(0.2, 0.9, n))
    return found


def fitted(case):
    options, by_row = dict(case.options), {}
    for name, (per, value) in case.values.items():
        if per == "per row":
            by_row[name] = value
        else:
            options[name] = {label: value[case.y == label][0] for label in (-1, 1)} if per else value[0]
    if "samples" in case.discount:
        options["D"] = np.outer(DRAWS, options["sd"])
    return crc.compile(case.text).estimator(**options).fit(case.X, case.y, case.weight, **by_row)


def program(case, X):
    """The problem, with one constraint a row as Theorem 1 states it, and its variables."""
    w, b = cp.Variable(X.shape[1]), cp.Variable()
    units = 1.0
    if case.options["standardize"]:  # by the rows' weights
        units = np.sqrt(np.cov(X.T, aweights=case.weight, ddof=0).diagonal())
    penalty, constraints = PENALTIES[case.penalty](cp.multiply(units, w))
    k, sd, tau = (case.values.get(name, ("", np.ones(len(X))))[1] for name in ("k", "sd", "tau"))

    def g(sign):
        """Each row's regularizer at sign·w, with one cone for the rows that share it."""
        table = np.column_stack([sign, k, sd if sd.ndim == 2 else 0 * k])
        kinds, kind = np.unique(table, axis=0, return_inverse=True)
        V = (
            cp.multiply(kinds[:, :1] * kinds[:, 2:], w[None])
            if sd.ndim == 2
            else cp.norm(w) * np.ones((len(kinds), 1))
        )
        value = DISCOUNTS[case.discount](V, kinds[:, 1])
        if isinstance(value, tuple):
            value, excess = value
            constraints.append(excess <= 0)
        return value if isinstance(value, int) else value[kind]

    loss, scores, ones = LOSSES[case.loss], X @ w + b * case.intercept, np.ones(len(X))
    if case.loss.startswith("classify"):
        losses = loss(cp.multiply(case.y, scores) - g(case.y), tau)
    else:
        losses = cp.maximum(loss(case.y - scores + g(ones), tau), loss(scores - case.y + g(-ones), 1 - tau))
    return cp.Problem(cp.Minimize(penalty + case.options["C"] * case.weight @ losses), constraints), w, b


@dataclass
class Verdict:
    kind: str  # certified, uncertified, unchecked (if cvxpy failed), wrong or crashed
    seconds: float = 0.0
    route: str = ""
    remark: str = ""


def verdict(seed):
    """A fit is wrong if its objective is not that of its model, or its bound lies above the optimum."""
    case, started = crossing(seed), time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        try:
            model = fitted(case)
        except Exception as error:
            return Verdict("crashed", remark=repr(error))
        seconds, X = time.perf_counter() - started, case.X
        if case.kernel:
            values, vectors = np.linalg.eigh(pairwise_kernels(X, **KERNELS[case.kernel]))
            X = (vectors * np.sqrt(np.abs(values)))[:, values > 1e-13 * values.max()]
        problem, w, b = program(case, X)
        w.value = np.ravel(model.dual_coef_ @ X[model.support_] if case.kernel else model.coef_)
        b.value = np.ravel(model.intercept_)[0]
        own, excess = problem.objective.value, max([0, *(np.max(c.violation()) for c in problem.constraints)])
        if excess > 1e-7 or not np.isclose(own, model.objective_, rtol=1e-7, atol=1e-9):
            return Verdict(
                "wrong", seconds, model.route_, f"{model.objective_} for {own}, outside by {excess}"
            )
        if not model.gap_ <= model.tol:
            return Verdict("uncertified", seconds, model.route_, f"gap {model.gap_:.1e}")
        try:
            least = problem.solve(solver="CLARABEL")
        except cp.SolverError:
            return Verdict("unchecked", seconds, model.route_)
    if model.objective_ * (1 - model.gap_) > least * (1 + 2e-6) + 1e-7:
        return Verdict("wrong", seconds, model.route_, f"{model.objective_} for {least}")
    return Verdict("certified", seconds, model.route_)
