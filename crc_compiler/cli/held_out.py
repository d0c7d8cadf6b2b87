"""The scores of `crc fit`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from crc_compiler.analysis import validation
from crc_compiler.analysis.comparison import Score, notes_on_scores
from crc_compiler.analysis.folds import Fold, folds_of
from crc_compiler.analysis.row_losses import group_losses, row_losses
from crc_compiler.analysis.scoring import COVERAGE, LOSS, RISK, baseline, quantile_level, score, scorings
from crc_compiler.arrays import Array
from crc_compiler.cli import console
from crc_compiler.cli.scores import ScoreLine
from crc_compiler.cli.training_data import by_line, for_scoring
from crc_compiler.data.dataset import Dataset
from crc_compiler.data.tables.extracted import Extracted
from crc_compiler.training.fitted import FittedModel


class Scoring:
    def __init__(self, model: FittedModel, training: Extracted, test: Extracted | None):
        self.model, self.rows = model, for_scoring(model.spec, training, model.options)
        self.test = test and for_scoring(model.spec, test, model.options)
        self.names = scorings(model.spec, self.rows, self.test)
        self.quantile = quantile_level(model, self.rows) if LOSS in self.names else None
        self.extras = [COVERAGE] if self.quantile else []
        self.by_group: dict[str, dict[str, float]] = {}  # each group's mean loss, as far as it was scored

    @cached_property
    def constants(self) -> dict[str, Any]:
        return {name: baseline(self.model, self.rows, name) for name in self.names}

    @property
    def notes(self) -> list[str]:
        """How to read the scores."""
        if self.rows.is_distributed and not self.test:
            return []
        return notes_on_scores(self.model, self.constants[self.names[0]], self.names)

    def on_training(self) -> list[ScoreLine]:
        # A pass over a folder is costly, and only the coverage is worth one.
        return self._lines("training", self.rows, [] if self.rows.is_distributed else self.names)

    def on_test(self) -> list[ScoreLine]:
        return self._lines("test", self.test, self.names) if self.test else []

    def _lines(self, where: str, data: Extracted, names: Sequence[str]) -> list[ScoreLine]:
        def whole(name: str, constant: Any = None) -> Score:
            return Score(name, score(self.model, data, name, constant), np.empty(0), len(data))

        with by_line(data):
            if RISK in names:
                self._note_groups(where, data, row_losses(self.model, data))
            lines = [ScoreLine(where, whole(name), whole(name, self.constants[name])) for name in names]
            return lines + [ScoreLine(where, whole(name)) for name in self.extras]

    def _note_groups(self, where: str, rows: Dataset, losses: Array | None) -> None:
        if losses is not None and (means := group_losses(self.model, rows, losses)):
            self.by_group[where] = means

    def default_folds(self, seed: int) -> list[Fold]:
        """None where they would take long."""
        if self.rows.is_distributed:
            console.say("note", "no cross-validation: a folder is scored by --test FILE")
        elif not validation.is_small(self.model, self.rows):
            console.say(
                "note", f"no cross-validation: the table is large; --cv {validation.FOLDS} asks for it"
            )
        else:
            return folds_of(self.rows, validation.FOLDS, seed, not self.model.spec.regression)
        return []

    def by_folds(self, folds: Sequence[Fold]) -> list[ScoreLine]:
        if not folds:
            return []
        names = [*self.names, *self.extras]
        with by_line(self.rows):
            outcomes = validation.run(
                [
                    validation.FoldTrial(self.model.spec, self.rows, self.model.options, f, names, True)
                    for f in folds
                ]
            )
        validation.pass_on_remarks(outcomes, "in cross-validation")
        held = self.rows[np.concatenate([fold[1] for fold in folds])]
        self._note_groups("cross_validated", held, validation.held_out_losses(outcomes))
        scores, baselines = [o.scores for o in outcomes], [o.baselines for o in outcomes]
        return [
            ScoreLine(
                "cross_validated",
                Score.by_folds(name, scores, len(self.rows)),
                Score.by_folds(name, baselines, len(self.rows)) if name in self.names else None,
            )
            for name in names
        ]
