"""Cross-validation: one trial for each fold, and running many."""

from __future__ import annotations

import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed

from crc_compiler.analysis.examples import Examples, Fold
from crc_compiler.analysis.scoring import baseline, score
from crc_compiler.arrays import Array
from crc_compiler.errors import BadValue, CRCNote, CRCWarning, SolveError
from crc_compiler.estimators.fitted import Fitted

FOLDS = 5
# Beyond these sizes, so many fits must be asked for.
_MOST_CELLS, _MOST_KERNEL_ROWS = 1_000_000, 2_000
# New processes must import the solvers and derive the spec again.
_SECONDS_WORTH_PROCESSES = 12


def is_small(model: Any, rows: Examples) -> bool:
    """Whether cross-validating this fitted model takes little time."""
    return rows.X.size <= _MOST_CELLS and (not Fitted(model).kernel or len(rows) <= _MOST_KERNEL_ROWS)


def prepared(estimator: Any, training: Examples, held: Examples) -> tuple[Examples, Examples]:
    """Both sets of rows as this estimator takes them: one without `measured x` gets means for gaps."""
    if "x" in Fitted(estimator).spec.measured:
        return training, held
    return training.without_gaps(training), held.without_gaps(training)


@dataclass
class FoldOutcome:
    scores: dict[str, float]  # NaN when the solve failed
    remarks: list[str]  # warnings, which a worker process cannot show
    baseline: float = np.nan  # by the first scoring
    predictions: Array | None = None


@dataclass
class FoldTrial:
    estimator: Any
    rows: Examples
    fold: Fold
    scorings: list[str]
    in_full: bool = False  # with the baseline and the predictions
    noise: Array | None = None  # for each of `rows`, when it is held out
    scored_at: dict[str, Any] = field(default_factory=dict)  # parameter values for the loss

    def run(self) -> FoldOutcome:
        kept, held = self.sets()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            warnings.simplefilter("ignore", CRCNote)  # the fit on all rows gives it
            try:
                model = kept.train(clone(self.estimator).set_params(verbose=False))
            except SolveError as error:
                return FoldOutcome(dict.fromkeys(self.scorings, np.nan), [str(error)])
            except BadValue as bad:
                raise bad.in_row(self.fold[0][bad.row]) from None
            try:
                outcome = self._scored(model.set_params(**self.scored_at), kept, held)
            except BadValue as bad:
                raise bad.in_row(self.fold[1][bad.row]) from None
        outcome.remarks = [str(warning.message) for warning in caught]
        return outcome

    def sets(self) -> tuple[Examples, Examples]:
        """The rows to train on, and those to score."""
        kept, held = (self.rows[part] for part in self.fold)
        if self.noise is not None:
            held = held.disturbed(self.noise[self.fold[1]])
        if (kernel := Fitted(self.estimator).spec.kernel) and kernel.name == "precomputed":
            kept, held = kept.against(self.fold[0]), held.against(self.fold[0])
        return prepared(self.estimator, kept, held)

    def _scored(self, model: Any, kept: Examples, held: Examples) -> FoldOutcome:
        outcome = FoldOutcome({name: score(model, held, name) for name in self.scorings}, [])
        if self.in_full:
            outcome.baseline = score(model, held, self.scorings[0], baseline(model, kept, self.scorings[0]))
            outcome.predictions = model.predict(held.X, **held.per_row)
        return outcome


def run(trials: Sequence[FoldTrial], jobs: int | None = None) -> list[FoldOutcome]:
    """The outcomes in order, with a progress bar on a terminal. They do not depend on `jobs`."""

    def outcomes() -> Iterator[FoldOutcome]:
        pending = iter(trials)
        for left in range(len(trials) - 1, -1, -1) if jobs is None else ():
            started = time.monotonic()
            yield next(pending).run()
            is_warm = left < len(trials) - 1
            if is_warm and left * (time.monotonic() - started) > _SECONDS_WORTH_PROCESSES:
                break
        if rest := list(pending):
            yield from Parallel(jobs or -1, return_as="generator")(delayed(t.run)() for t in rest)

    if not (sys.stderr and sys.stderr.isatty()):
        return list(outcomes())
    return list(
        track(outcomes(), "Cross-validating", len(trials), console=Console(stderr=True), transient=True)
    )


def pass_on_remarks(outcomes: Iterable[FoldOutcome], where: str) -> None:
    """Remarks that differ only in their numbers are shown once."""
    alike = {re.sub(r"\d[-+.\de]*", "", remark): remark for outcome in outcomes for remark in outcome.remarks}
    for remark in alike.values():
        warnings.warn(f"{where}: {remark}", CRCWarning, stacklevel=1)
