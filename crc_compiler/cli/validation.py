"""Cross-validation: folds, one trial for each, and running many."""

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
from scipy import sparse
from sklearn import model_selection
from sklearn.base import clone
from sklearn.utils.parallel import Parallel, delayed

from crc_compiler.analysis.noise import Noise
from crc_compiler.analysis.sample import Sample
from crc_compiler.cli import console
from crc_compiler.cli.data import features, train
from crc_compiler.cli.scoring import score
from crc_compiler.errors import CRCNote, CRCWarning, DataError, SolveError
from crc_compiler.estimators.fitted import Fitted
from crc_compiler.tables import Dataset

Fold = tuple[np.ndarray, np.ndarray]
# New processes must import the solvers and derive the spec again.
_SECONDS_WORTH_PROCESSES = 12


def folds(data: Dataset, count: int, seed: int) -> list[Fold]:
    """Shuffled folds that keep groups whole and classes in proportion, without the rows of weight 0."""
    rows = np.arange(len(data.y)) if data.weights is None else np.flatnonzero(data.weights)
    y, groups = data.y[rows], None if data.groups is None else data.groups[rows]
    by_class = data.layout["labels"] is not None
    sizes = {"rows": len(rows)} | ({} if groups is None else {"groups": len(set(groups))})
    if by_class:
        sizes["rows in the smallest class"] = min(np.unique(y, return_counts=True)[1], default=0)
    for what in (what for what, size in sizes.items() if size < count):
        raise DataError(f"{count} folds need {count} {what}, and the table has {sizes[what]}; lower --cv")
    splitter = getattr(model_selection, "Stratified" * by_class + "Group" * (groups is not None) + "KFold")
    splits = splitter(count, shuffle=True, random_state=seed % 2**32).split(rows, y, groups)
    return [(rows[kept], rows[held]) for kept, held in splits]


def draw_noise(estimator: Any, data: Dataset, law: str | None, seed: int) -> np.ndarray:
    """One disturbance for each row. The fit is only there to evaluate `data.std` and the like."""
    with warnings.catch_warnings(action="ignore"):
        model = train(estimator, data)
    noise = Noise.of(Sample.read(model, features(data), data.y, data.weights, data.per_row), law)
    console.say("note", f"the noise is {noise.description}")
    return noise.draw(np.random.default_rng(seed), len(data.y))


@dataclass
class Outcome:
    scores: dict[str, float]  # NaN when the solve failed
    remarks: list[str]  # warnings, which a worker process cannot show


@dataclass
class Trial:
    estimator: Any
    data: Dataset
    fold: Fold
    scorings: list[str]
    noise: np.ndarray | None = None
    scored_at: dict[str, Any] = field(default_factory=dict)  # parameter values for the loss

    def run(self) -> Outcome:
        kept, held = map(self._subset, self.fold)
        if self.noise is not None:
            held.X = (held.X.toarray() if sparse.issparse(held.X) else held.X) + self.noise[self.fold[1]]
        if (kernel := Fitted(self.estimator).spec.kernel) and kernel.name == "precomputed":
            names = [self.data.feature_names[j] for j in self.fold[0]]
            kept, held = (replace(p, X=p.X[:, self.fold[0]], feature_names=names) for p in (kept, held))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            warnings.simplefilter("ignore", CRCNote)  # the fit on all rows gives it
            try:
                model = train(clone(self.estimator).set_params(verbose=False), kept)
            except SolveError as error:
                return Outcome(dict.fromkeys(self.scorings, np.nan), [str(error)])
            scores = {name: score(model.set_params(**self.scored_at), held, name) for name in self.scorings}
        return Outcome(scores, [str(warning.message) for warning in caught])

    def _subset(self, rows: np.ndarray) -> Dataset:
        data = self.data
        weights = None if data.weights is None else data.weights[rows]
        per_row = {name: values[rows] for name, values in data.per_row.items()}
        X, y, lines = data.X[rows], data.y[rows], data.lines[rows]
        return replace(data, X=X, y=y, weights=weights, per_row=per_row, lines=lines)


def run(trials: Sequence[Trial], jobs: int | None = None) -> list[Outcome]:
    """The outcomes in order, with a progress bar on a terminal. They do not depend on `jobs`."""

    def outcomes() -> Iterator[Outcome]:
        pending = iter(trials)
        for left in range(len(trials) - 1, -1, -1) if jobs is None else ():
            started = time.monotonic()
            yield next(pending).run()
            is_warm = left < len(trials) - 1
            if is_warm and left * (time.monotonic() - started) > _SECONDS_WORTH_PROCESSES:
                break
        if rest := list(pending):
            yield from Parallel(jobs or -1, return_as="generator")(delayed(t.run)() for t in rest)

    return list(
        track(
            outcomes(), "Cross-validating", total=len(trials), console=Console(stderr=True), transient=True,
            disable=not (sys.stderr and sys.stderr.isatty()),
        )
    )  # fmt: skip


def mean_and_error(outcomes: Sequence[Outcome], name: str) -> tuple[float, float]:
    """The mean score over the folds, and its standard error."""
    scores = np.array([outcome.scores[name] for outcome in outcomes])
    with np.errstate(invalid="ignore"):
        return float(scores.mean()), float(scores.std(ddof=1) / np.sqrt(len(scores)))


def pass_on_remarks(outcomes: Iterable[Outcome], where: str) -> None:
    """Remarks that differ only in their numbers are shown once."""
    alike = {re.sub(r"\d[-+.\de]*", "", remark): remark for outcome in outcomes for remark in outcome.remarks}
    for remark in alike.values():
        warnings.warn(f"{where}: {remark}", CRCWarning, stacklevel=1)
