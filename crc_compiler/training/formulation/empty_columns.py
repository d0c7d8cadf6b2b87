"""Leaving out the columns of a sparse table that hold nothing, as most hashed ones do.

Such a column moves no score. Its weight is best at 0 if g and r are sums of parts that are least at 0, and
that go by entry or by a weighted 2-norm. What is left is then the same model on fewer features.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array
from crc_compiler.data.rows import Block, Rows
from crc_compiler.derivation.derivations import derive
from crc_compiler.symbolic import atoms
from crc_compiler.symbolic.atoms.symbols import (
    Literal,
    Term,
    Var,
    is_length,
    shape,
    subterms,
    symbols,
    variables,
)
from crc_compiler.training.formulation.structure import ByEntry, form_of, grouped
from crc_compiler.training.formulation.task import Task

_FEWEST_LEFT_OUT = 1000


def without_empty_columns(task: Task, rows: Rows) -> tuple[Task, Rows, Array] | None:
    """The smaller task, its rows and their columns; None if that gains little, or is not the same model."""
    if rows.distributed or not sparse.issparse(rows.whole.X):
        return None
    spec, columns = task.spec, np.flatnonzero(np.bincount(rows.whole.X.indices))
    if not 1 < len(columns) < min(rows.features - _FEWEST_LEFT_OUT, rows.features / 2):
        return None
    if any(value.ndim > 2 or np.isinf(value[:, 1:]).any() for value in task.values.values()):
        return None
    if any(map(_sees_all_features, [*derive(spec).chains.terms, spec.penalty.term, spec.loss.term])):
        return None
    r = derive(spec).penalties.at(task.values).derived
    if spec.b in symbols(r.term) or not _is_best_at_zero(r.term, r.x):
        return None
    task, rows = _on_columns(task, rows, columns)
    g = task.regularizer()[0]
    return (task, rows, columns) if _is_best_at_zero(g.term, g.x) else None


def _sees_all_features(term: Term) -> bool:
    """Whether a constant in the term would change with the columns, as data.features or sum(sd) does."""
    return any(
        isinstance(part, Literal)
        or (isinstance(part, Var) and is_length(part.name))
        or (
            hasattr(part, "dims")
            and not isinstance(part, Var | atoms.Diag | atoms.Root)
            and not variables(part)
        )
        for part in subterms(term)
    )


def _is_best_at_zero(term: Term, x: Var) -> bool:
    for part in grouped(term, x):
        form = form_of(part, x)
        if form is None or shape(part) or _sees_all_features(part):
            return False
        if isinstance(form, ByEntry) and not (form.body.is_extended_nonnegative and _vanishes(form)):
            return False
    return True


def _vanishes(form: ByEntry) -> bool:
    return bool(form.body.xreplace({form.t: 0}) == 0)


def _on_columns(task: Task, rows: Rows, columns: Array) -> tuple[Task, Rows]:
    """The task and its rows with these features alone."""
    features = rows.features

    def cut(name: str, value: Any) -> Any:
        if is_length(name) and value.item() == features:
            return np.full((1, 1), float(len(columns)))
        return value[:, columns] if value.shape[1] == features else value

    def cut_block(block: Block) -> Block:
        values = {name: cut(name, value) for name, value in block.values.items()}
        return replace(block, X=block.X[:, columns], values=values)

    values = {name: cut(name, value) for name, value in task.values.items()}
    scaling = task.scaling and (task.scaling[0][columns], task.scaling[1][columns])
    return replace(task, values=values, scaling=scaling), rows.changed(cut_block)
