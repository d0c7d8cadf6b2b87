"""Scores beside their baseline and the plain model, for people and as JSON."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sklearn import metrics

from crc_compiler.analysis.comparison import Score, ScoreComparison
from crc_compiler.analysis.scoring import LOG_LOSS, label_of, scorings
from crc_compiler.cli import console
from crc_compiler.cli.grid_search import Candidate
from crc_compiler.cli.options import WrongCall
from crc_compiler.errors import did_you_mean
from crc_compiler.language.checked import CheckedSpec

ByGroup = Mapping[str, Mapping[str, float]]  # where it was scored -> group -> mean loss
_ROWS = {
    "training": "on the training rows, which flatter a model",
    "test": "on the held-out table",
    "cross_validated": "on held-out rows: {folds} folds, standard error",
}
_UNSEEN = {
    "nested": "Nested cross-validation, on held-out rows that the search did not see",
    "test": "Test table, which the search did not see",
}
_HONEST = "; that of --nested or --test is not"


def require_scoring(chosen: str | None, spec: CheckedSpec) -> None:
    own = scorings(spec) + [LOG_LOSS] * spec.regression
    known = [*own, *metrics.get_scorer_names()]
    if chosen and chosen not in known:
        hint = did_you_mean(chosen, known) or f"; use {own[0]}, or a scikit-learn scorer"
        raise WrongCall(f"--scoring: unknown name '{chosen}'{hint}")


@dataclass(frozen=True)
class ScoreLine:
    """One score of `crc fit`. `where` is its key in JSON."""

    where: str
    score: Score
    baseline: Score | None = None


def fit_facts(lines: Sequence[ScoreLine], by_group: ByGroup) -> dict[str, Any]:
    facts: dict[str, Any] = {"training": {}, "baseline": {}}
    for line in lines:
        facts.setdefault(line.where, {})[line.score.name] = line.score.value
        if line.where == "cross_validated":
            facts.setdefault("standard_error", {})[line.score.name] = line.score.error
        if line.baseline:
            facts["baseline"].setdefault(line.where, {})[line.score.name] = line.baseline.value
    return facts | ({"group_losses": by_group} if by_group else {})


def show_groups(by_group: ByGroup) -> None:
    if not by_group:
        return
    rows = [["", *(where.replace("_", "-") for where in by_group)]]
    for name in dict.fromkeys(name for means in by_group.values() for name in means):
        rows.append([name, *(f"{means[name]:.5g}" if name in means else "" for means in by_group.values())])
    console.show()
    console.section("Mean loss by group", rows, numbers_from=1)


def show_fit(lines: Sequence[ScoreLine], notes: Sequence[str], quantile: float | None) -> None:
    rows: list[list[str]] = []
    for line in lines:
        beside = f"baseline {line.baseline.spelled()}" if line.baseline else f"aim {quantile:.2%}"
        where = f"({_ROWS[line.where].format(folds=len(line.score.parts))})"
        is_repeated = any(where in row for row in rows)
        title = f"{line.where.replace('_', '-')} {label_of(line.score.name)}"
        rows.append([title, line.score.spelled(), beside, "" if is_repeated else where])
    if not rows:
        return
    console.show()
    console.section("Score", rows)
    for note in notes:
        console.show(f"  {note}")
    if quantile:
        meaning = "the share of targets at or below their prediction"
        console.show(f"  Coverage is {meaning}; the loss alone aims at {quantile:.2%}.")


def score_facts(score: Score, plain: Score | None = None) -> dict[str, Any]:
    facts = {"score": score.value, "standard_error": score.error}
    if plain is None:
        return facts
    return facts | {"difference": (score - plain).value, "difference_standard_error": (score - plain).error}


def comparison_facts(found: ScoreComparison) -> dict[str, Any]:
    plain = found.plain
    return score_facts(found.model, plain) | {
        "baseline": score_facts(found.baseline),
        "plain": plain and score_facts(plain),
        "within_noise": plain and not found.model.lead_over(plain),
    }


def search_facts(
    candidates: Sequence[Candidate],
    scores: Sequence[Score],
    best: int,
    plain: int | None,
    found: ScoreComparison,
) -> dict[str, Any]:
    facts = comparison_facts(found)
    if plain is not None:
        facts["plain"]["values"] = candidates[plain].values
    pairs = zip(candidates, scores, strict=True)
    grid = [{"values": c.values} | score_facts(score, found.plain) for c, score in pairs if not c.is_plain]
    return facts | {"scoring": found.model.name, "grid": grid, "best": candidates[best].values}


def show_search(
    candidates: Sequence[Candidate], scores: Sequence[Score], best: int, found: ScoreComparison, how: str,
    unseen: Mapping[str, ScoreComparison],
) -> None:  # fmt: skip
    """`unseen` holds the comparisons on rows that the search did not see, by their keys in JSON."""
    _show_grid(candidates, scores, best, found, how)
    if any(candidate.is_plain for candidate in candidates):
        console.show("  The plain model takes the data as they are, and the baseline ignores the features.")
    else:
        console.show(
            "  The spec says nothing of noise, so every point is a plain model. The baseline is a constant."
        )
    advice = "" if unseen else _HONEST
    console.show(f"  The best point was chosen on these folds, so its score is optimistic{advice}.")
    console.show(f"  {found.verdict}\n")
    for key, comparison in unseen.items():
        _show_comparison(_UNSEEN[key], comparison)


def _show_grid(
    candidates: Sequence[Candidate], scores: Sequence[Score], best: int, found: ScoreComparison, how: str
) -> None:
    axes, plain = list(candidates[0].values), found.plain
    rows = [
        [
            "",
            *axes,
            f"{label_of(found.model.name)} ± standard error",
            "paired difference from plain" if plain else "",
            "",
        ]
    ]
    for i, (candidate, score) in enumerate(zip(candidates, scores, strict=True)):
        is_compared = plain and score is not plain and not math.isnan(score.value)
        difference = (score - plain).spelled("+") if plain and is_compared else ""
        values = (candidate.values.get(axis, "") for axis in axes)
        kind = "plain" if candidate.is_plain else ""
        rows.append([kind, *values, score.spelled(), difference, "best" if i == best else ""])
    rows.append(["baseline", *[""] * len(axes), found.baseline.spelled(), "", ""])
    console.section(f"Cross-validation, on held-out rows ({how})", rows)


def _show_comparison(title: str, found: ScoreComparison) -> None:
    rows = [
        ["", f"{label_of(found.model.name)} ± standard error", "tuned model's paired difference"],
        ["tuned model", found.model.spelled(), ""],
    ]
    for who, other in (("plain", found.plain), ("baseline", found.baseline)):
        if other:
            rows.append([who, other.spelled(), (found.model - other).spelled("+")])
    console.section(title, rows)
    console.show(f"  {found.verdict}\n")
