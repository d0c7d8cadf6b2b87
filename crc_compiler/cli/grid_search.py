"""The search of `crc tune`: a grid's candidates and their plain models, all on the same folds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from crc_compiler.analysis import validation
from crc_compiler.analysis.comparison import Score, ScoreComparison, plain_options, plain_spec
from crc_compiler.analysis.folds import Fold
from crc_compiler.analysis.scoring import merit
from crc_compiler.cli.summary import spelled
from crc_compiler.data.tables.extracted import Extracted
from crc_compiler.errors import SolveError
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.syntax.parser import parse_expression
from crc_compiler.training.fit_options import FitOptions


@dataclass(frozen=True)
class Candidate:
    values: dict[str, str]  # those of the grid that it depends on
    spec: CheckedSpec
    rows: Extracted
    options: FitOptions
    is_plain: bool = False

    @property
    def label(self) -> str:
        where = f"at {spelled(self.values)}" if self.values else ""
        return f"in the plain model {where}".strip() if self.is_plain else where


def with_plain(grid: Sequence[Candidate]) -> list[Candidate]:
    """The plain model is tuned too, on those axes that reach it, such as C."""
    if (spec := plain_spec(grid[0].spec)) is None:
        return list(grid)
    plain: dict[str, Candidate] = {}
    for candidate in grid:
        names = _names_used(spec, candidate.options.values)
        values = {name: text for name, text in candidate.values.items() if name in names}
        options = plain_options(candidate.spec, candidate.options)
        plain.setdefault(spelled(values), Candidate(values, spec, candidate.rows, options, is_plain=True))
    return [*grid, *plain.values()]


def _names_used(spec: CheckedSpec, given: Mapping[str, Any]) -> set[str]:
    declared = spec.declarations
    roots = [*declared.statements.values(), *filter(None, [declared.params.get("C")])]
    names = {"C"}.union(*map(declared.names_used, roots))
    texts = {name: given[name] for name in names if isinstance(given.get(name), str)}
    expressions = (parse_expression(text, f"<value of {name}>") for name, text in texts.items())
    return names.union(*map(declared.names_used, expressions))


@dataclass(frozen=True)
class Search:
    candidates: Sequence[Candidate]
    name: str  # of the score
    jobs: int | None
    noise: Any = None
    scored_at: Mapping[str, Any] | None = None

    @property
    def rows(self) -> int:
        return len(self.candidates[0].rows)

    def run(self, folds: Sequence[Fold], aloud: bool = True) -> tuple[list[Score], Score]:
        """Each candidate's score on these folds, and the baseline's."""
        trials = [
            validation.FoldTrial(
                c.spec,
                c.rows,
                c.options,
                fold,
                [self.name],
                aloud,
                self.noise,
                dict(self.scored_at or {}),
                self.candidates[0].spec,
            )
            for c in self.candidates
            for fold in folds
        ]
        outcomes, scores, baselines = validation.run(trials, self.jobs), [], []
        for i, candidate in enumerate(self.candidates):
            own = outcomes[i * len(folds) : (i + 1) * len(folds)]
            validation.pass_on_remarks(own if aloud else [], candidate.label)
            scores.append(Score.by_folds(self.name, (outcome.scores for outcome in own), self.rows))
            baselines.append(Score.by_folds(self.name, (outcome.baselines for outcome in own), self.rows))
        return scores, baselines[self.best(scores)]

    def best(self, scores: Sequence[Score]) -> int:
        """The position of the grid's best point, or of the first of equals."""
        if (found := self._first_best(scores, is_plain=False)) is None:
            raise SolveError("no point of the grid got a score in every fold; see the warnings above")
        return found

    def best_plain(self, scores: Sequence[Score]) -> int | None:
        return self._first_best(scores, is_plain=True)

    def _first_best(self, scores: Sequence[Score], is_plain: bool) -> int | None:
        among = [i for i, c in enumerate(self.candidates) if c.is_plain == is_plain]
        scored = (i for i in among if not math.isnan(scores[i].value))
        return max(scored, key=lambda i: merit(self.name, round(scores[i].value, 14)), default=None)

    def nested(
        self, inner: Sequence[Sequence[Fold]], scores: Sequence[Score], baseline: Score
    ) -> ScoreComparison:
        """Each outer fold scores the winners of a search on the other rows. `scores` are the outer folds'."""
        own, plain = [], []
        for k, folds in enumerate(inner):
            found = self.run(folds, aloud=False)[0]
            own.append(scores[self.best(found)].parts[k])
            if (i := self.best_plain(found)) is not None:
                plain.append(scores[i].parts[k])
        of_plain = Score.mean_of(self.name, plain, self.rows) if len(plain) == len(own) else None
        return ScoreComparison(Score.mean_of(self.name, own, self.rows), baseline, of_plain)
