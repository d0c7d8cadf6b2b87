"""What the worst disturbance does to a linear classifier, exactly and with no noise law.

A row that is observed at x may truly lie at x − δ. That puts a rival class k ahead of its own class y by
z_k − z_y + (w_y − w_k)·δ. Net of the discount f(δ), the supremum over δ is the rival's *lead*

    u_k = z_k − z_y + g(w_y − w_k),

and a subgradient of g there attains it. With two classes, the first has w = 0 and z = 0.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from crc_compiler.analysis.sample import Sample
from crc_compiler.arrays import Array, filled
from crc_compiler.data.dataset import Dataset
from crc_compiler.derivation.compiler import compile_spec
from crc_compiler.errors import CRCError, DataError
from crc_compiler.estimators.estimator import fitted_model
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.language.syntax.parser import parse_expression
from crc_compiler.training.fitted import NEVER, FittedModel
from crc_compiler.training.formulation.task import Task
from crc_compiler.training.plan import Plan


def certify(model: Any, X: Any, y: Any, *, discount: str | None = None, **per_row: Any) -> Array:
    """Whether each row keeps its right label under every disturbance, net of its discount.

    Parameters
    ----------
    model : CRCClassifier
        A linear one.
    X, y, **per_row
        The rows, as for `fit`, and in memory.
    discount : str, default=None
        An expression in `d` that replaces the spec's discount or risk. It may use the spec's parameters. Any
        `data.*` that the fit did not record is that of these rows.

    Returns
    -------
    ndarray of bool, of shape (n_samples,)
        Its mean is the certified accuracy. A tie is not certified.

    Raises
    ------
    CRCError
        If the model is a regression, or has a nonlinear kernel.
    DataError
        If the model is not fitted, or the rows are faulty.
    SpecError
        If `discount` is malformed.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import certify
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> certify(model, [[0.3], [0.7]], [1, 1]).tolist()
    [False, True]
    """
    return largest_leads(_read(model, X, y, discount, per_row))[0] < 0


def attack(model: Any, X: Any, y: Any, *, discount: str | None = None, **per_row: Any) -> Any:
    """The rows, each moved by the disturbance that puts a rival class furthest ahead, net of its discount.

    Parameters
    ----------
    model : CRCClassifier
        A linear one.
    X, y, discount, **per_row
        As for `certify`.

    Returns
    -------
    ndarray of shape (n_samples, n_features), or a data frame if X is a pandas one
        Under `measured x`, the true rows' means are moved. A frame keeps its columns of error bars.

    Raises
    ------
    CRCError
        As for `certify`, and if the harm to a row has no limit, so that no disturbance is the worst.
    DataError, SpecError
        As for `certify`.

    Examples
    --------
    >>> import crc_compiler as crc
    >>> from crc_compiler.analysis import attack
    >>> model = crc.CRCClassifier("discount f(d) = indicator(norm(d) <= 0.5)", C=10).fit([[-1], [1]], [0, 1])
    >>> attack(model, [[0.3], [-2]], [1, 0]).round(2).tolist()
    [[-0.2], [-1.5]]
    """
    sample = _read(model, X, y, discount, per_row)
    leads, worst = largest_leads(sample)
    if (leads == np.inf).any():
        raise CRCError(
            f"the harm to row {leads.argmax()} (counting from 0) has no limit, so no disturbance is the "
            f"worst; use a discount that grows faster than any line, or one that is inf outside a bounded set"
        )
    moved = filled(sample.X) - worst
    if not hasattr(X, "iloc"):
        return moved
    frame = X.copy()
    frame[sample.model.features.labels or list(X.columns)] = moved
    return frame


def _read(model: Any, X: Any, y: Any, discount: str | None, per_row: dict[str, Any]) -> Sample:
    model = fitted_model(model)
    if model.spec.regression:
        raise CRCError("a regression has no label to keep; stress(…).worst holds its worst disturbances")
    if model.coef is None:
        raise CRCError(
            "a certificate needs a score that is linear in the features, and this model has a kernel"
        )
    if discount is not None:
        model = replace(model, spec=compile_spec(model.spec.text_with_discount(discount)))
    sample = Sample.read(model, X, y, None, per_row)
    if sample.dataset.y is None:
        raise DataError("the worst disturbance depends on the rows' labels; pass y")
    return sample if discount is None else Sample(with_statistics(model, sample.dataset), sample.dataset)


def with_statistics(model: FittedModel, rows: Dataset) -> FittedModel:
    """These rows give any `data.*` that the discount uses, and that the fit did not record."""
    declared = model.spec.declarations
    roots = [declared.statements[slot] for slot in ("uncertainty", "noise") if slot in declared.statements]
    used = set().union(*map(declared.names_used, roots))
    texts = [text for text in model.options.values.values() if isinstance(text, str)]
    used = used.union(*(declared.names_used(parse_expression(text)) for text in texts))
    if not (lacking := used & {"data.rows", "data.std", "data.cov"} - model.statistics.keys()):
        return model
    means = replace(rows, X=model.posterior(rows).means)
    fields = Plan.of(model.spec, means, model.options, fixed=model).fields
    return replace(model, statistics=model.statistics | {name: fields[name] for name in lacking})


def largest_leads(sample: Sample) -> tuple[Array, Array]:
    """Each row's largest u, and the disturbance that attains it, which is NaN where u is infinite."""
    leads, worst = np.full(len(sample), -np.inf), np.zeros((len(sample), sample.coef.shape[1]))
    for rows, _, lead, slope in rival_leads(sample):
        worst[rows] = np.where((lead > leads[rows])[:, None], slope, worst[rows])
        leads[rows] = np.maximum(leads[rows], lead)
    return leads, np.where(np.isfinite(leads)[:, None], worst, np.nan)


def rival_leads(sample: Sample) -> Iterator[tuple[Array, int, Array, Array]]:
    """For each class and each rival: the class's rows, the rival, its leads u, and their disturbances."""
    coef, scores, rivals = sample.coef, sample.scores, np.flatnonzero(sample.model.intercept > NEVER)
    if len(coef) == 1:
        coef, scores, rivals = np.vstack([0 * coef, coef]), np.hstack([0 * scores, scores]), np.arange(2)
    for label in np.unique(sample.y):
        rows = np.flatnonzero(sample.y == label)
        values = {name: v[rows] if v.shape[0] == len(sample) else v for name, v in sample.values.items()}
        with blaming_values():
            g, bound = Task(sample.spec, values, {}).regularizer()
        evaluator = bound.evaluator()
        for rival in rivals[rivals != label]:
            gain, slope = evaluator.gradient(g.term, {g.x: (coef[label] - coef[rival])[None]}, g.x)
            yield rows, rival, scores[rows, rival] - scores[rows, label] + gain[:, 0], slope
