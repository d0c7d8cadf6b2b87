"""Cross-validation: one trial for each fold, and running many."""

from __future__ import annotations

import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track
from sklearn.utils.parallel import Parallel, delayed

from crc_compiler.analysis.folds import Fold, imputed, side_of
from crc_compiler.analysis.row_losses import row_losses
from crc_compiler.analysis.scoring import AUC, COVERAGE, RISK, baseline, judged, score
from crc_compiler.arrays import Array, filled
from crc_compiler.data.dataset import Dataset
from crc_compiler.errors import ON_COMMAND_LINE, BadValue, CRCNote, CRCWarning, SolveError
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.training.fit import fit
from crc_compiler.training.fit_options import FitOptions
from crc_compiler.training.fitted import FittedModel

FOLDS = 5
# Beyond these sizes, so many fits must be asked for.
_MOST_CELLS, _MOST_KERNEL_ROWS = 1_000_000, 2_000
# New processes must import the solvers and derive the spec again.
_SECONDS_WORTH_PROCESSES = 12


def is_small(model: FittedModel, rows: Dataset) -> bool:
    """Whether cross-validating this model takes little time."""
    return rows.X.size <= _MOST_CELLS and (model.spec.is_linear or len(rows) <= _MOST_KERNEL_ROWS)


@dataclass
class FoldOutcome:
    scores: dict[str, float]  # NaN when the solve failed
    remarks: list[str]  # warnings, which a worker process cannot show
    baselines: dict[str, float] = field(default_factory=dict)
    predictions: Array | None = None
    probabilities: Array | None = None
    losses: Array | None = None  # of each row, beside a risk


@dataclass
class FoldTrial:
    spec: CheckedSpec
    rows: Dataset
    options: FitOptions
    fold: Fold
    scorings: list[str]
    in_full: bool = False  # with the baseline and the predictions
    noise: Array | None = None  # for each of `rows`, when it is held out
    scored_at: dict[str, Any] = field(default_factory=dict)  # parameter values for the loss
    judged_by: CheckedSpec | None = None  # the spec whose discount a plain model must meet
    on_command_line: bool = field(default_factory=ON_COMMAND_LINE.get)

    def run(self) -> FoldOutcome:
        ON_COMMAND_LINE.set(self.on_command_line)  # for a worker process
        kept, held = self.sets()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            warnings.simplefilter("ignore", CRCNote)  # the fit on all rows gives it
            try:
                model = fit(self.spec, kept, replace(self.options, verbose=False))
            except SolveError as error:
                return FoldOutcome(dict.fromkeys(self.scorings, np.nan), [str(error)])
            except BadValue as bad:
                raise bad.in_row(self.fold[0][bad.cell.row]) from None
            try:
                outcome = self._scored(model.with_values(self.scored_at), kept, held)
            except BadValue as bad:
                raise bad.in_row(self.fold[1][bad.cell.row]) from None
        outcome.remarks = [str(warning.message) for warning in caught]
        return outcome

    def sets(self) -> tuple[Dataset, Dataset]:
        """The rows to train on, and those to score."""
        kept, held = (side_of(self.spec, self.rows, rows, self.fold[0]) for rows in self.fold)
        if self.noise is not None:  # a row that is observed at x truly lies at x − δ
            held = replace(held, X=filled(held.X) - self.noise[self.fold[1]])
        return imputed(self.spec, kept, kept), imputed(self.spec, held, kept)

    def _scored(self, model: FittedModel, kept: Dataset, held: Dataset) -> FoldOutcome:
        by_name = {name: judged(model, name, self.judged_by or self.spec, kept) for name in self.scorings}
        outcome = FoldOutcome({name: score(own, held, name) for name, own in by_name.items()}, [])
        outcome.losses = row_losses(model, held) if RISK in self.scorings else None
        if self.in_full:
            for name in (name for name in self.scorings if name != COVERAGE):
                outcome.baselines[name] = score(
                    by_name[name], held, name, baseline(by_name[name], kept, name)
                )
            outcome.predictions = model.predict(held)
            outcome.probabilities = model.probabilities(held) if AUC in self.scorings else None
        return outcome


def run(trials: Sequence[FoldTrial], jobs: int | None = None) -> list[FoldOutcome]:
    """The outcomes in order, with a progress bar on a terminal. They do not depend on `jobs`."""

    def outcomes() -> Iterator[FoldOutcome]:
        pending = list(trials)
        while pending and jobs is None:
            started, is_warm = time.monotonic(), len(pending) < len(trials)
            yield pending.pop(0).run()
            if is_warm and len(pending) * (time.monotonic() - started) > _SECONDS_WORTH_PROCESSES:
                break
        if pending:
            yield from Parallel(jobs or -1, return_as="generator")(delayed(t.run)() for t in pending)

    if not (sys.stderr and sys.stderr.isatty()):
        return list(outcomes())
    return list(
        track(outcomes(), "Cross-validating", len(trials), console=Console(stderr=True), transient=True)
    )


def held_out_losses(outcomes: Sequence[FoldOutcome]) -> Array | None:
    """Fold after fold; None unless all have them."""
    found = [outcome.losses for outcome in outcomes if outcome.losses is not None]
    return np.concatenate(found) if found and len(found) == len(outcomes) else None


def pass_on_remarks(outcomes: Iterable[FoldOutcome], where: str) -> None:
    """Remarks that differ only in their numbers are shown once."""
    alike = {re.sub(r"\d[-+.\de]*", "", remark): remark for outcome in outcomes for remark in outcome.remarks}
    for remark in alike.values():
        warnings.warn(f"{where}: {remark}", CRCWarning, stacklevel=1)
