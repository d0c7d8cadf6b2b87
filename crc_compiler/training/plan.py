"""A fit on its way to the solvers, and the reductions that bring it there."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from scipy import sparse
from sklearn.utils.class_weight import compute_class_weight

from crc_compiler.arrays import Array
from crc_compiler.data import blocks, inputs
from crc_compiler.data.dataset import RISK_GROUP, Dataset
from crc_compiler.data.order import require_same_rows
from crc_compiler.data.per_row import given_values, row_values
from crc_compiler.data.rows import Block, Rows, moments
from crc_compiler.errors import DataError
from crc_compiler.language.binding import DataFields, Values, stays_sparse
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.resources import require_memory
from crc_compiler.solvers.choice import Options
from crc_compiler.training.fit_options import FitOptions
from crc_compiler.training.fitted import FittedModel
from crc_compiler.training.formulation.task import Task

R = TypeVar("R", bound="Reduction")
Starts = list[tuple[Array, Any]]  # w and b for each subproblem
_COVARIANCE_COPIES = 6  # at the peak of taking its root
_FAIR_SHARES = 4  # of the time that is left, which one subproblem may take


class Reduction(ABC):
    """Rewrites a plan as one that is nearer to a linear model in numbers, and maps its model back.

    An instance holds what `invert` needs, and `apply` records it in the plan that it returns.
    """

    @classmethod
    @abstractmethod
    def accepts(cls, plan: Plan) -> bool:
        """Whether the plan needs it."""

    @classmethod
    @abstractmethod
    def apply(cls, plan: Plan) -> Plan: ...

    def invert(self, plan: Plan, model: FittedModel) -> FittedModel:
        """`plan` is the one that was solved."""
        return model


@dataclass(frozen=True)
class Plan:
    """One regression, one joint problem, or one binary subproblem for each class against the rest."""

    dataset: Dataset
    options: FitOptions
    task: Task
    rows: Rows
    classes: Array | None
    class_factors: Array  # these are part of the loss, so they play no part in `data.*`
    counted: Array  # the positions of the classes that have any weight
    statistics: Values  # data.*, as far as they were needed
    row_fields: Mapping[str, Callable[[Block], Array]]  # row.*, for any block
    deadline: float = np.inf
    fixed: FittedModel | None = None  # a fit whose estimates are kept, as an analysis of it needs
    near: FittedModel | None = None  # a fit on like rows, whose estimates are a start
    starts: Starts | None = None
    expansions: Mapping[int | None, Callable[[Block], Block]] = field(default_factory=dict)  # by subproblem
    reductions: tuple[Reduction, ...] = ()
    memo: dict[Any, Any] = field(default_factory=dict)  # what the points of a path share

    @classmethod
    def of(
        cls, spec: CheckedSpec, dataset: Dataset, options: FitOptions, fixed: FittedModel | None = None
    ) -> Plan:
        """The plan before any reduction."""
        given = given_values(spec, options.values, dataset.per_row, dataset.features)
        # Such as noise samples and their probabilities. Values that name the features are in order by now.
        require_same_rows({name: value for name, value in given.items() if name not in spec.varying})
        if spec.is_precomputed and not fixed and len(dataset) != dataset.features.count:
            shape = f"{len(dataset)} × {dataset.features.count}"
            raise DataError(f"a precomputed kernel must be a square matrix, but X is {shape}")
        in_chunks = _in_chunks(spec, dataset, given)
        rows, classes, totals = blocks.as_rows(spec, dataset, in_chunks, fixed.classes if fixed else None)
        factors = np.ones(1) if classes is None else _class_factors(options.class_weight, classes, totals)
        counted = np.flatnonzero(totals * factors)
        if not len(counted):
            raise DataError("all sample weights are zero; give at least one row a positive weight")
        if classes is not None and not fixed and len(counted) < 2:
            raise DataError(
                f"y has only one class ({classes[counted[0]]}) among the rows that count, "
                "and a classifier needs 2 classes or more"
            )
        if spec.over:
            rows = _for_risk(spec, dataset, rows, classes)
        statistics = dict(fixed.statistics) if fixed else {}
        row_fields: dict[str, Callable[[Block], Array]] = {"row.x": Block.dense}
        if spec.uses_target:
            rows, row_fields["row.y"] = rows.changed(_with_targets), _targets
        is_joint = bool(spec.joint_loss) and classes is not None and len(classes) > 2
        task = Task(spec, {}, {}, joint_classes=tuple(counted.tolist()) if is_joint else ())
        return cls(
            dataset, options, task, rows, classes, factors, counted, statistics, row_fields, fixed=fixed
        )

    @property
    def spec(self) -> CheckedSpec:
        return self.task.spec

    # Reductions

    def reduced(self, reduction: Reduction, **changes: Any) -> Plan:
        """With these changes, which the reduction made. It takes the place of an earlier one of its kind."""
        others = [other for other in self.reductions if type(other) is not type(reduction)]
        return replace(self, reductions=(*others, reduction), **changes)

    def find(self, kind: type[R]) -> R | None:
        """The reduction of this kind, if one was applied."""
        return next((reduction for reduction in self.reductions if isinstance(reduction, kind)), None)

    # Values

    @property
    def given(self) -> dict[str, Any]:
        """The parameters that were given a value."""
        return given_values(self.spec, self.options.values, self.dataset.per_row, self.dataset.features)

    @property
    def in_chunks(self) -> dict[str, Any]:
        """The per-row values that Dask holds beside the rows."""
        return _in_chunks(self.spec, self.dataset, self.given)

    @property
    def fields(self) -> DataFields:
        """`data.*` and `row.*` of the rows as they now are."""
        of_rows = {name: partial(self._row_field, name) for name in self.row_fields}
        return DataFields(self.statistics, partial(_statistics, self.rows), of_rows)

    def _row_field(self, name: str) -> Array:
        rows = self.rows
        if rows.distributed and name == "row.y":  # with its extremes, since a loss may refuse them
            return blocks.stand_ins(rows, [name])[name]
        if rows.distributed:
            return blocks.first_rows(rows, self.row_fields[name])
        if name == "row.x" and stays_sparse(rows.whole.X):
            return sparse.csr_array(rows.whole.X)
        return self.row_fields[name](rows.whole)

    # Subproblems

    def solver_options(self, problems_left: int = 1) -> Options:
        """For the next of so many subproblems, with a deadline that leaves some time for the others."""
        now, options = time.monotonic(), self.options
        deadline = self.deadline
        if deadline > now:
            deadline = min(deadline, now + (deadline - now) * _FAIR_SHARES / problems_left)
        return Options(options.tol, options.method, options.solver, deadline)

    @property
    def positives(self) -> list[int | None]:
        """The class that each subproblem sets against the rest; None for a regression or a joint problem.

        A class of weight 0 has no problem: its score would fall without limit.
        """
        classes = self.classes
        if classes is None or self.task.joint_classes:
            return [None]
        if len(classes) == 2:
            return [1]
        return self.counted.tolist()

    @property
    def outputs(self) -> int:
        """The number of scores that the model gives a row."""
        classes = self.classes
        return 1 if classes is None or len(classes) == 2 else len(classes)

    @property
    def places(self) -> Array:
        """The places among those scores that are fitted."""
        return np.zeros(1, dtype=int) if self.outputs == 1 else self.counted

    def by_output(self, by_problem: Any, fill: float = 0.0) -> Array:
        """One entry for each score, with `fill` for the classes that have no problem."""
        found = np.full((self.outputs, *np.shape(by_problem)[1:]), fill)
        found[self.places] = by_problem
        return found

    def by_problem(self, coef: Array, intercept: Array) -> Starts:
        """Each subproblem's part of a model."""
        own = coef[self.places], intercept[self.places]
        return [own] if self.task.joint_classes else list(zip(*own, strict=True))

    def rows_for(self, positive: int | None) -> Rows:
        """The rows of one subproblem."""
        rows = self.rows.changed(partial(signed, positive))
        return rows.changed(self.expansions[positive]) if self.expansions else rows


def signed(positive: int | None, block: Block) -> Block:
    """With one class against the rest; as it is, for a regression or a joint problem."""
    if positive is None:
        return block
    return replace(block, sign=np.where(block.label == positive, 1.0, -1.0))


def _for_risk(spec: CheckedSpec, dataset: Dataset, rows: Rows, classes: Array | None) -> Rows:
    """With each row's group, if the risk is over groups."""
    if classes is not None and len(classes) > 2 and not spec.joint_loss:
        raise DataError(
            f"a risk over {spec.over} needs one loss for each row, but this spec sets each of {len(classes)} "
            "classes against the rest; use the hinge or the logistic loss, with no kernel and no 'per class'"
        )
    if spec.over != "groups":
        return rows
    return rows.changed(partial(_with_groups, dataset.group_positions(spec)))


def _with_groups(positions: Array, block: Block) -> Block:
    return replace(block, values=block.values | {RISK_GROUP: positions[block.index, None]})


def _with_targets(block: Block) -> Block:
    return replace(block, values=block.values | {"row.y": block.offset[:, None]})


def _targets(block: Block) -> Array:
    return block.values["row.y"]


def _in_chunks(spec: CheckedSpec, dataset: Dataset, given: dict[str, Any]) -> dict[str, Any]:
    return row_values(spec, given, len(dataset)) if dataset.is_distributed else {}


def _statistics(rows: Rows, name: str) -> Values:
    if name == "data.rows":
        return {name: np.full((1, 1), rows.total(lambda block: block.weight.sum()))}
    if name == "data.cov":
        what = f"data.cov, a matrix of {rows.features:,} × {rows.features:,},"
        require_memory(_COVARIANCE_COPIES * 8 * rows.features**2, what, "use its diagonal, data.std^2")
        return {name: moments(rows.canonical(), full=True)[2][None]}
    _, mean, variances = moments(rows.canonical())
    return {"data.mean": mean[None], "data.std": np.sqrt(variances)[None]}


def _class_factors(class_weight: Any, classes: Array, totals: Array) -> Array:
    if class_weight is None:
        return np.ones(len(classes))
    if isinstance(class_weight, str) and class_weight == "balanced":
        present, factors = np.flatnonzero(totals), np.zeros(len(classes))
        if len(present):  # each class stands in as one row, with the weight of all its rows
            factors[present] = compute_class_weight(
                "balanced", classes=present, y=present, sample_weight=totals[present]
            )
        return factors
    if not isinstance(class_weight, Mapping):
        raise DataError(
            f"class_weight must be None, 'balanced' or a mapping by label, but is {class_weight!r}"
        )
    labels = classes.tolist()
    if set(class_weight) - set(labels) and set(labels) - set(class_weight):
        raise DataError(f"class_weight names {list(class_weight)}, but the classes are {labels}")
    return inputs.read_weights([class_weight.get(label, 1.0) for label in labels], len(labels))
