"""The scores of `crc fit`."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from crc_compiler.analysis import validation
from crc_compiler.analysis.comparison import Score, constant_described
from crc_compiler.analysis.folds import Fold, folds_of
from crc_compiler.analysis.scoring import COVERAGE, baseline, default_scoring, quantile_level, score
from crc_compiler.cli import console
from crc_compiler.cli.scores import ScoreLine
from crc_compiler.cli.training_data import by_line
from crc_compiler.data.tables.extracted import Extracted
from crc_compiler.training.fitted import FittedModel


class Scoring:
    def __init__(self, model: FittedModel, training: Extracted):
        self.model, self.rows = model, training
        self.name = default_scoring(model.spec.regression)
        self.quantile = quantile_level(model, self.rows)
        self.extras = [COVERAGE] if self.quantile else []

    @cached_property
    def constant(self) -> Any:
        return baseline(self.model, self.rows, self.name)

    @property
    def described(self) -> str:
        return constant_described(self.model, self.constant)

    def on_training(self) -> list[ScoreLine]:
        # A pass over a folder is costly, and only the coverage is worth one.
        names = self.extras if self.rows.is_distributed else [self.name, *self.extras]
        return self._lines("training", self.rows, names)

    def on_test(self, test: Extracted) -> list[ScoreLine]:
        return self._lines("test", test, [self.name, *self.extras])

    def _lines(self, where: str, data: Extracted, names: Sequence[str]) -> list[ScoreLine]:
        def whole(name: str, constant: Any = None) -> Score:
            return Score(name, score(self.model, data, name, constant), np.empty(0), len(data))

        with by_line(data):
            return [
                ScoreLine(where, whole(n), whole(n, self.constant) if n == self.name else None) for n in names
            ]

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
        names = [self.name, *self.extras]
        with by_line(self.rows):
            outcomes = validation.run(
                [
                    validation.FoldTrial(self.model.spec, self.rows, self.model.options, f, names, True)
                    for f in folds
                ]
            )
        validation.pass_on_remarks(outcomes, "in cross-validation")
        trivial = Score.mean_of(self.name, [outcome.baseline for outcome in outcomes], len(self.rows))
        means = (
            Score.mean_of(name, [outcome.scores[name] for outcome in outcomes], len(self.rows))
            for name in names
        )
        return [
            ScoreLine("cross_validated", mean, trivial if mean.name == self.name else None) for mean in means
        ]
