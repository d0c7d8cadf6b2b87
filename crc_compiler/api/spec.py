"""A compiled spec."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from crc_compiler.api.explain import Explanation, explain
from crc_compiler.api.functions import ConvexFunction
from crc_compiler.api.measure import RiskMeasure
from crc_compiler.errors import CRCError, DataError
from crc_compiler.files import StrPath
from crc_compiler.frontend.model import blaming_values, compile_model
from crc_compiler.syntax.parser import read_text

if TYPE_CHECKING:
    from crc_compiler.estimators import CRCClassifier, CRCRegressor


@dataclass(frozen=True)
class Program:
    """A plain `cvxpy.Problem`, and its variables. With a kernel, w is in the coordinates of K's factor."""

    problem: Any
    w: Any
    b: Any


class Spec:
    """A checked model. `crc.load` and `crc.compile` make one.

    `compiled` is its internal form, for the command line.
    """

    def __init__(self, text: str, file: str = "<spec>"):
        if not isinstance(text, str):
            raise CRCError(f"a spec is text, not {type(text).__name__}; to read a file, use crc.load(path)")
        self.text, self.file = text, file
        self.compiled = compile_model(text, file)

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.text, self.file)

    def __repr__(self) -> str:
        return f"<Spec {self.file}, with parameters {', '.join(self.parameters)}>"

    def _repr_latex_(self) -> str:
        return self.regularizer._repr_latex_()

    @property
    def parameters(self) -> list[str]:
        return list(self.compiled.parameters)

    @cached_property
    def regularizer(self) -> ConvexFunction:
        return ConvexFunction(self.compiled, self.compiled.chains, lambda chain: chain.regularizer)

    @cached_property
    def discount(self) -> ConvexFunction:
        return ConvexFunction(self.compiled, self.compiled.chains, lambda chain: chain.discount)

    def explain(self, **values: Any) -> Explanation:
        """The derivation. Parameters stay symbols; values choose the case where the form depends on them."""
        with blaming_values():
            return explain(self.compiled, values)

    def emit(self, **values: Any) -> str:
        """A Python module that builds this model with only numpy, scipy and cvxpy.

        Values become its defaults, and choose the case where the form depends on them.
        """
        from crc_compiler.codegen.module import emit

        with blaming_values():
            return emit(self.compiled, values)

    @cached_property
    def risk_measure(self) -> RiskMeasure:
        """The stated risk or divergence and its dual, apart from the noise law."""
        if self.compiled.fear.keyword not in ("risk", "divergence"):
            raise CRCError(
                "this spec states no risk or divergence; the one that a discount implies depends on the "
                "disturbance behind each outcome, and explain() shows it"
            )
        return RiskMeasure(self.compiled)

    def risk(self, outcomes: Any, /, probabilities: Any = None, **values: Any) -> float:
        """ρ of a random loss with these outcomes, equally likely unless `probabilities` is given."""
        return self.risk_measure(outcomes, probabilities, **values)

    def divergence(self, density: Any, /, probabilities: Any = None, **values: Any) -> float:
        """α of a density dQ/dP with these values; `inf` if it is no density."""
        return self.risk_measure.dual(density, probabilities=probabilities, **values)

    def estimator(self, **options: Any) -> CRCClassifier | CRCRegressor:
        """An unfitted estimator, given the spec's parameters and the estimator's options."""
        from crc_compiler.estimators import CRCClassifier, CRCRegressor

        return (CRCRegressor if self.compiled.regression else CRCClassifier)(self.text).set_params(**options)

    def program(self, X: Any, y: Any, sample_weight: Any = None, **values: Any) -> Program:
        """The whole convex program, vectorised and hoisted, in the data's own units."""
        from crc_compiler.codegen.program import program
        from crc_compiler.estimators.fitted import Fitted

        plan = Fitted(self.estimator(**values)).plan(X, y, sample_weight, {}, refit=True)
        if len(plan.positives) > 1 or plan.rows.distributed:
            raise DataError(
                "one program takes two classes, in memory; build one for each class against the rest"
            )
        with blaming_values():
            return Program(*program(plan.task, plan.rows_for(plan.positives[0]).whole))


def compile(text: str) -> Spec:
    """The spec with this text. Raises `SpecError` for any fault in it."""
    return Spec(text)


def load(path: StrPath) -> Spec:
    """The spec in a `.crc` file."""
    return Spec(read_text(path), str(path))
