"""What an emitted module runs on. `emit` copies the definitions that a model uses, here and imported.

So they may need only numpy, scipy and cvxpy, and they raise Python's own exceptions. Records
are named tuples, because a dataclass fails in a module that is run without being imported.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from scipy import sparse, spatial, special

from crc_compiler.arrays import dense
from crc_compiler.frontend.demands import RANGES

Array = np.ndarray
Form = tuple[Any, list[Any]]  # an expression, and the constraints under which its least value counts


class Model(NamedTuple):
    """Minimise penalty + C·Σ weight·loss, where each row takes the worse end of its score's interval."""

    parameters: dict[str, Parameter]
    regularizer_cones: Callable[[Any, Values], Form]
    loss_cones: Callable[[Any, Values], Form]
    penalty_cones: Callable[[Any, Any, Values], Form]
    sides: Callable[[Values], list[int]]  # the ends of the interval that can be the worse one
    by_row: list[str]  # the regularizer's parameters that may differ between rows
    even: bool  # whether g(−s) = g(s)
    regression: bool
    intercept: bool
    kernel: Callable[[Array, Array, Values], Array] | None = None

    def regularizer(self, s: Any, /, **params: Any) -> Form:
        """An expression and constraints whose least value is g at the affine cvxpy vector s."""
        s = s if isinstance(s, cp.Expression) else cp.Constant(np.asarray(s, dtype=float))
        if not s.is_affine() or s.size != max(s.shape, default=1):
            raise ValueError("s must be an affine cvxpy expression that is a number or a vector")
        with np.errstate(all="ignore"):
            p = Values(self.parameters, params, s.size)
            value, constraints = self.regularizer_cones(cp.reshape(s, (1, s.size), order="C"), p)
        return cp.sum(value), constraints

    def build(self, X: Any, y: Any, sample_weight: Any = None, **params: Any) -> tuple[Any, Any, Any]:
        """The cvxpy problem and its variables w and b. With a kernel, w multiplies a factor of K."""
        return self._program(read_rows(X, y, sample_weight, self.regression), params)[:3]

    def fit(self, X: Any, y: Any, sample_weight: Any = None, solver: str = "CLARABEL", **params: Any) -> Fit:
        """Solve the problem of `build`."""
        rows = read_rows(X, y, sample_weight, self.regression)
        problem, w, b, features = self._program(rows, params)
        problem.solve(solver=solver)
        if problem.status != cp.OPTIMAL:
            raise RuntimeError(f"the solver ended with the status {problem.status}; try scaling the features")
        return Fit(
            w.value, float(b.value) * self.intercept, problem.value, rows.classes, rows.names, features
        )

    @np.errstate(all="ignore")
    def _program(self, rows: Rows, params: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
        whole = Values(self.parameters, params, rows.X.shape[1], rows)
        kept = np.flatnonzero(rows.weight)  # a row of weight 0 imposes nothing
        features = self._feature_map(rows.X, kept, whole)
        X, y, p = features(rows.X)[kept], rows.y[kept, None], whole.of_rows(kept)
        w, b = cp.Variable(X.shape[1], name="w"), cp.Variable(name="b")
        w_row, b_row = (cp.reshape(part, (1, part.size), order="C") for part in (w, b))
        penalty, constraints = self.penalty_cones(w_row, b_row, p)
        constraints += [] if self.intercept else [b == 0]

        # The loss takes the residual y − z or the margin y·z, so it moves along `direction` with z.
        direction = -np.ones_like(y) if self.regression else y
        observed = y * self.regression + cp.multiply(direction, X @ w_row.T + b)
        ends, reach = [], None
        for side in self.sides(p):
            if reach is None or not self.even:
                reach, cones = self._reach(np.ones_like(y) if self.even else -side * direction, w_row, p)
                constraints += cones
            end, cones = self.loss_cones(observed + side * reach, p)
            ends.append(end)
            constraints += cones
        worst = cp.maximum(*ends) if len(ends) > 1 else ends[0]
        require(np.all(p["C"] > 0) and np.isfinite(p["C"]), "0 < C < inf")
        objective = cp.sum(penalty) + cp.sum(p["C"].item() * rows.weight[kept] @ worst)
        return cp.Problem(cp.Minimize(objective), constraints), w, b, features

    def _reach(self, signs: Array, w: Any, p: Values) -> Form:
        """A bound on g(sign·w) for each row. Rows with equal values share their cones."""
        own = [p[name].reshape(len(signs), -1) for name in self.by_row if len(p[name]) > 1]
        _, first, group = np.unique(np.hstack([signs, *own]), axis=0, return_index=True, return_inverse=True)
        value, constraints = self.regularizer_cones(signs[first] @ w, p.of_rows(first))
        bound = cp.Variable(value.shape)
        return bound[group.ravel()], [*constraints, bound == value]

    def _feature_map(self, X: Any, kept: Array, p: Values) -> Callable[[Any], Any]:
        """With K = LLᵀ, a kernel model is the linear model on the rows of L."""
        if (kernel := self.kernel) is None:
            return lambda new: new
        X = X.toarray() if sparse.issparse(X) else X
        K = kernel(X, X, p)
        if fault := RANGES["covariance"](K[None]) if K.shape[0] == K.shape[1] else "be square":
            raise ValueError(f"the kernel matrix must {fault}")
        values, vectors = np.linalg.eigh(K[np.ix_(kept, kept)])
        large = values > 1e-12 * values.max()
        basis = vectors[:, large] / np.sqrt(values[large])
        return lambda new: kernel(new.toarray() if sparse.issparse(new) else new, X, p)[:, kept] @ basis


class Fit(NamedTuple):
    """A solved model. `objective` is the solver's own value, and `classes` is None for a regression."""

    w: Array
    b: float
    objective: float
    classes: Any
    names: list[Any] | None
    features: Callable[[Any], Any]

    def decision_function(self, X: Any) -> Array:
        X = X[self.names] if self.names and hasattr(X, "columns") else X
        return self.features(read_matrix(X)) @ self.w + self.b

    def predict(self, X: Any) -> Array:
        scores = self.decision_function(X)
        return scores if self.classes is None else self.classes[(scores > 0).astype(int)]


class Cones:
    """Variables and constraints, once for each row. Every array is (rows or 1) × (entries or 1)."""

    def __init__(self, rows: int):
        self.rows = rows
        self.constraints: list[Any] = []

    def variable(self, entries: int = 1) -> Any:
        return cp.Variable((self.rows, entries))

    def zero(self, a: Any) -> None:
        self.constraints.append(self._flat(a)[0] == 0)

    def nonnegative(self, a: Any) -> None:
        self.constraints.append(self._flat(a)[0] >= 0)

    def second_order(self, a: Any, b: Any) -> None:
        """a ≥ ‖b‖₂."""
        self.constraints.append(cp.SOC(self._flat(a)[0], self._filled(b), axis=1))

    def hypot(self, *parts: Any) -> None:
        """a ≥ √(b² + c² + …), by entry."""
        a, *legs = self._flat(*parts)
        self.constraints.append(cp.SOC(a, cp.vstack(legs), axis=0))

    def exponential(self, a: Any, b: Any, c: Any) -> None:
        """b·exp(a / b) ≤ c, by entry."""
        self.constraints.append(cp.ExpCone(*self._flat(a, b, c)))

    def power(self, a: Any, b: Any, c: Any, alpha: Any) -> None:
        """a^α·b^(1 − α) ≥ |c|, by entry."""
        a, b, c, alpha = self._flat(a, b, c, alpha)
        self.constraints.append(cp.PowCone3D(a, b, c, alpha.value))

    def times(self, factor: Any, x: Any, free: bool = False) -> Any:
        """A product by entry. An infinite factor forces x to 0; in an equation the product is then free."""
        factor = np.atleast_2d(factor)
        product = cp.multiply(np.where(infinite := np.isinf(factor), 0.0, factor), x)
        if not infinite.any():
            return product
        forced = np.broadcast_to(infinite, (self.rows, product.shape[1]))
        self.constraints.append(self._filled(x, forced.shape[1])[forced] == 0)
        return product + cp.multiply(forced * 1.0, cp.Variable(forced.shape)) if free else product

    def product(self, matrix: Array, x: Any, free: bool = False) -> Any:
        """Each row of x times a matrix, or times its own."""
        if matrix.ndim == 2:  # a diagonal
            return self.times(matrix, x, free)
        x = self._filled(x, matrix.shape[2])
        if len(matrix) == 1:
            return x @ matrix[0].T
        stacked = sparse.block_diag(list(matrix), format="csr") @ cp.vec(x, order="C")
        return cp.reshape(stacked, matrix.shape[:2], order="C")

    def result(self, value: Any, squares: Any = ()) -> Form:
        return self._filled(value) + sum(cp.sum_squares(self._filled(x)) for x in squares), self.constraints

    def _filled(self, x: Any, entries: int = 1) -> Any:
        x = x if isinstance(x, cp.Expression) else cp.Constant(np.atleast_2d(x) * 1.0)
        for value in (constant.value for constant in x.constants()):
            if not np.isfinite(value.data if sparse.issparse(value) else value).all():
                raise ValueError("a formula is infinite or undefined at these values; give finite ones")
        size = np.broadcast_shapes(x.shape, (self.rows, entries))
        return x if x.shape == size else x + np.zeros(size)

    def _flat(self, *parts: Any) -> list[Any]:
        entries = np.broadcast_shapes((1, 1), *(getattr(part, "shape", ()) for part in parts))[1]
        return [cp.vec(self._filled(part, entries), order="C") for part in parts]


class Rows(NamedTuple):
    X: Any
    y: Array  # the target, or −1 and 1 for the two classes
    weight: Array
    classes: Any
    names: list[Any] | None

    def statistic(self, name: str) -> Array:
        """A weight counts as that many repeats of its row."""
        if name == "data.rows":
            return np.full((1, 1), self.weight.sum())
        X, share = self.X.toarray() if sparse.issparse(self.X) else self.X, self.weight / self.weight.sum()
        if name == "row.x":
            return X
        deviations = (X - X[share.argmax()]) - share @ (X - X[share.argmax()])  # exactly 0 if constant
        if name == "data.std":
            return np.sqrt(share @ deviations**2)[None]
        return (deviations.T @ (share[:, None] * deviations))[None]


def read_matrix(X: Any) -> Any:
    X = sparse.csr_array(X, dtype=float) if sparse.issparse(X) else np.asarray(X, dtype=float)
    if X.ndim != 2 or not np.isfinite(X.data if sparse.issparse(X) else X).all():
        raise ValueError("X must be a table of finite numbers, rows by features")
    return X


def read_rows(X: Any, y: Any, sample_weight: Any, regression: bool) -> Rows:
    names, X, y = list(X.columns) if hasattr(X, "columns") else None, read_matrix(X), np.asarray(y)
    weight = np.ones(X.shape[0]) if sample_weight is None else np.asarray(sample_weight, dtype=float)
    if y.shape != X.shape[:1] or weight.shape != y.shape:
        raise ValueError(f"y and sample_weight must have one value for each of the {X.shape[0]} rows")
    if not (np.isfinite(weight).all() and (weight >= 0).all() and weight.any()):
        raise ValueError("sample_weight must be finite, not negative, and not all 0")
    if (y != y).any() or (regression and not np.isfinite(y.astype(float)).all()):
        raise ValueError("y must hold no empty or infinite value")
    if regression:
        return Rows(X, y.astype(float), weight, None, names)
    classes = np.unique(y)
    if len(classes) != 2 or len(np.unique(y[weight > 0])) != 2:
        raise ValueError("y must hold two classes; for more, fit each against the rest")
    return Rows(X, np.where(y == classes[1], 1.0, -1.0), weight, classes, names)


class Parameter(NamedTuple):
    """`default` gives a value as a caller would; `formula` gives one that has its row axis."""

    type: str
    per: str | None = None
    default: Any = None
    formula: Callable[[Values], Any] | None = None
    lengths: Callable[[Values], list[int | None]] = lambda p: []  # None: as long as the value


class Values(dict[str, Array]):
    """The parameters' values, found and checked on first use. Each has a leading axis by row."""

    def __init__(self, table: dict[str, Parameter], given: dict[str, Any], features: int, rows: Any = None):
        super().__init__({"data.features": np.full((1, 1), float(features))})
        if unknown := sorted(given.keys() - table.keys()):
            raise ValueError(f"unknown parameter {unknown[0]!r}; the spec has {', '.join(table)}")
        self.table, self.given, self.features, self.rows = table, given, features, rows
        self.source: tuple[Values, Array] | None = None

    def of_rows(self, index: Array) -> Values:
        part = Values(self.table, {}, self.features)
        part.source = (self, index)
        return part

    def __missing__(self, name: str) -> Array:
        if self.source:
            value = self.source[0][name]
            self[name] = value[self.source[1]] if len(value) > 1 else value
        elif name in self.table:
            self[name] = self._checked(name, self.table[name])
        elif self.rows is None:
            raise ValueError(f"there are no data here for {name}; give the parameter that uses it a value")
        else:
            self[name] = self.rows.statistic(name)
        return self[name]

    def _checked(self, name: str, parameter: Parameter) -> Array:
        given = self.given.get(name)
        if given is None and parameter.formula:
            value = np.atleast_2d(parameter.formula(self)) * 1.0
        elif given is None and parameter.default is None:
            raise ValueError(f"the parameter {name!r} has no value; give it as a keyword")
        else:
            raw = parameter.default if given is None else given
            value = self._shaped(name, raw, parameter, parameter.per == "row" and given is not None)
        lengths = parameter.lengths(self)
        if lengths and value.shape[1:] == (1,):  # a number stands for every entry
            value = np.repeat(value, lengths[0] or self.features, axis=1)
        wanted = [want or size for want, size in zip(lengths or [1], value.shape[1:], strict=False)]
        if parameter.type == "covariance":
            wanted = wanted[:1] * len(wanted)
        if list(value.shape[1:]) != wanted or (parameter.type == "matrix" and value.ndim != 3):
            sizes = " × ".join(str(length or "any") for length in lengths or [1])
            raise ValueError(f"{name!r} must be a {parameter.type} of size {sizes}, not {value.shape[1:]}")
        if len(value) > 1 and not parameter.per:
            raise ValueError(f"{name!r} uses per-row values, so the spec must declare it 'per row'")
        return in_range(value, parameter.type if parameter.type in RANGES else "real", repr(name))

    def _shaped(self, name: str, raw: Any, parameter: Parameter, by_row: bool) -> Array:
        rows, names = self.rows, self.rows and self.rows.names
        if parameter.per == "class" and isinstance(raw, Mapping) and rows is not None:
            labels = {label_text(key): value for key, value in raw.items()}
            if missing := [label for label in rows.classes.tolist() if label_text(label) not in labels]:
                raise ValueError(f"{name!r} has no value for the class {missing[0]!r}")
            plain = Parameter(parameter.type)
            pair = [self._shaped(name, labels[label_text(label)], plain, False) for label in rows.classes]
            if pair[0].ndim != pair[1].ndim:
                raise ValueError(f"{name!r} must have the same shape for both classes")
            return np.concatenate(np.broadcast_arrays(*pair))[(rows.y > 0).astype(int)]
        keys = list(raw.columns if hasattr(raw, "columns") else raw.keys() if hasattr(raw, "keys") else ())
        if isinstance(raw, Mapping) or set(keys) & set(names or ()):
            if set(keys) != set(names or ()):
                raise ValueError(f"{name!r} must name exactly the columns of X, which must be a data frame")
            labelled = hasattr(raw, "columns") and set(getattr(raw, "index", ())) == set(keys)
            raw = raw.loc[names] if labelled and parameter.type == "covariance" else raw
            raw = np.stack([np.asarray(raw[key], dtype=float) for key in names], axis=-1)
        value = np.asarray(raw, dtype=float)
        least = 2 if parameter.type == "matrix" else 0
        if not (by_row and rows is not None and value.ndim > least and len(value) == len(rows.y)):
            return value[None] if value.ndim else value.reshape(1, 1)
        if value.ndim == 1 and len(value) == rows.X.shape[1] and parameter.lengths(self):
            raise ValueError(f"{name!r} could go by rows or by features; give it as a table")
        return value[:, None] if value.ndim == 1 else value


def label_text(label: Any) -> str:
    try:
        return format(float(label), ".15g")
    except (TypeError, ValueError):
        return str(label)


def in_range(value: Any, kind: str, name: str) -> Array:
    value = np.atleast_2d(value)
    if fault := RANGES["real"](value) or RANGES[kind](value):
        raise ValueError(f"{name} must {fault}")
    return value


def require(holds: Any, condition: str) -> None:
    if not np.all(holds):
        raise ValueError(f"this module holds only for {condition}; for other values, emit the spec with them")


def sign_of_sum(*parts: Any) -> int | None:
    """The one sign of all entries and rows, up to rounding. In an array, some may be 0."""
    gap, size = sum(parts), sum(np.abs(part) for part in parts)
    signs = np.where(np.isfinite(size) & (np.abs(gap) <= 1e-12 * size), 0, np.sign(gap))
    if np.isnan(signs).any() or signs.min() < 0 < signs.max():
        return None
    return int(np.sign(signs.sum()))


def rising_sides(loss: Callable[[Array], Array]) -> list[int]:
    """The directions in which a loss grows in the end. The other end of an interval is not imposed."""
    ends = {side: loss(side * np.array([[1e9, 1e150]])) for side in (1, -1)}
    rising = [side for side, at in ends.items() if not np.all((at[:, 1] <= at[:, 0]) & (at[:, 1] < np.inf))]
    return rising or [-1]


def count(length: Any) -> int:
    return max(0, round(np.asarray(length).item()))


def in_full(matrix: Array) -> Array:
    return dense(matrix) if matrix.ndim == 2 else matrix


def total(x: Any) -> Any:
    return (cp if isinstance(x, cp.Expression) else np).sum(x, axis=1, keepdims=True)


def stack(*parts: Any) -> Any:
    """Side by side, with a row for each row of any."""
    rows = max((getattr(part, "shape", ()) or (1,))[0] for part in parts)
    library = cp if any(isinstance(part, cp.Expression) for part in parts) else np
    return library.hstack([part + np.zeros((rows, 1)) for part in parts])


def embed(x: Any, start: int, stop: int, length: int) -> Any:
    """Zeros, with x from start to stop."""
    return (x + np.zeros((1, stop - start))) @ sparse.eye_array(stop - start, length, k=start, format="csr")


def lambert_w(x: Any, branch: int = 0) -> Array:
    w = special.lambertw(x, branch, tol=1e-15)
    return np.where(np.abs(w.imag) < 1e-7, w.real, np.nan)


def rbf(A: Array, B: Array, gamma: Any) -> Array:
    return np.exp(-gamma * spatial.distance.cdist(A, B, "sqeuclidean"))


def laplacian(A: Array, B: Array, gamma: Any) -> Array:
    return np.exp(-gamma * spatial.distance.cdist(A, B, "cityblock"))


def polynomial(A: Array, B: Array, degree: Any, gamma: Any, coef0: Any) -> Array:
    return (gamma * (A @ B.T) + coef0) ** degree


def precomputed(A: Array, B: Array) -> Array:
    return A
