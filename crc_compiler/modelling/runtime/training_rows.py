"""What an emitted module needs around its program: the rows, their statistics and kernels."""

from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.modelling.runtime.reading import Values, check, floats, read_features


def read_rows(table: Any, given: Any, X: Any, y: Any, sample_weight: Any) -> Values:
    indexes = [list(v.index) for v in (X, y, sample_weight, *given.values()) if hasattr(v, "loc")]
    turned = any(a != b and len(a) == len(b) == len(y) and set(a) == set(b) for a in indexes for b in indexes)
    check(not turned, "two indexes show the rows in different orders; align them with .loc, or give arrays")
    names, X, y = [c for c in getattr(X, "columns", ()) if isinstance(c, str)], read_features(X), np.ravel(y)
    weight = floats(1 if sample_weight is None else sample_weight, "sample_weight")
    check(len(y) == X.shape[0] and weight.shape in ((), y.shape), "y and sample_weight need a value a row")
    check(weight.min() >= 0 and 0 < weight.max() < np.inf, "sample_weight must be 0 or more, and not all 0")
    kept = (weight := weight + np.zeros(len(y))) > 0  # a row of weight 0 imposes nothing
    rows = {"X": X[kept], "y": y[kept], "weight": weight[kept]}
    return Values(table, given, kept=kept, names=names, features=X.shape[1], **rows)


def signs(y: Any) -> Any:
    check(np.all(y == y) and len(set(y)) == 2, "y must hold two classes; for more, emit with --many-classes")
    return np.where(y == max(y), 1.0, -1.0)


def positions(y: Any) -> Any:
    check(np.all(y == y) and len(set(y)) > 2, "y needs three classes or more, or another module")
    return np.unique(y, return_inverse=True)[1]


class OnRows(dict[str, Any]):
    """The values of some of the rows."""

    def __init__(self, values: Any, by_row: Any, rows: Any):
        vars(self).update(vars(values), every=values, by_row=by_row, rows=rows, kept=np.ones(len(rows)))

    def __missing__(self: Any, name: str) -> Any:
        return self.every[name][self.rows] if name in self.by_row else self.every[name]


def targets(y: Any) -> Any:
    y = floats(y, "y")
    check(np.isfinite(y), "y must be finite")
    return y


def without_groups(X: Any, params: Any, column: Any) -> Any:
    """The groups come as a keyword, or in a column that is no feature."""
    groups, others = params.get("groups"), {name: v for name, v in params.items() if name != "groups"}
    if column not in list(getattr(X, "columns", ())):
        return X, others, groups
    return X[[name for name in X.columns if name != column]], others, X[column] if groups is None else groups


def labels_of(groups: Any, kept: Any) -> Any:
    check(np.shape(groups) == kept.shape, "the risk is over groups; give a label for each row as groups=")
    check(all(label is not None and label == label for label in groups), "every row needs a group")
    return np.asarray(groups)[kept]


def outcomes_of(groups: Any, weight: Any) -> Any:
    """The matrix that takes the rows' losses to their groups' means, and the groups' shares of the weight."""
    group = np.unique(groups, return_inverse=True)[1]
    totals = np.bincount(group, weight)
    return sparse.csr_array((weight / totals[group], (group, np.arange(len(group))))), totals / totals.sum()


def data_std(values: Any) -> Any:
    X = (X := floats(values.X, "X")) - X[0]  # so that a constant column gets exactly 0
    return np.sqrt(np.average((X - np.average(X, 0, values.weight)) ** 2, 0, values.weight))


def data_cov(values: Any) -> Any:
    X = floats(values.X, "X")
    X = X - X[0]  # so that a constant column gets exactly 0
    return np.atleast_2d(np.cov(X.T, aweights=values.weight, bias=True))


def embedding(kernel: Any, X: Any) -> Any:
    """With K = L @ L.T, a kernel model is the linear model on the rows of L. This gives any row's."""
    X = floats(X, "X")
    K = kernel(X, X)
    eigenvalues, vectors = np.linalg.eigh(K)
    valid = np.allclose(K, K.T) and eigenvalues[0] >= -1e-7 * eigenvalues[-1]
    check(valid, "the kernel matrix must be symmetric and positive semidefinite")
    large = eigenvalues > 1e-12 * eigenvalues.max()
    basis = vectors[:, large] / np.sqrt(eigenvalues[large])
    return lambda rows: kernel(floats(rows, "X"), X) @ basis


def precomputed(A: Any, kept: Any) -> Any:
    check(A.shape[1] == len(kept), "a precomputed kernel must have a column for each training row")
    return A[:, kept]
