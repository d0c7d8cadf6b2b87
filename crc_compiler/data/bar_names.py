"""Which columns are error bars, by their names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

EXACT = "0"  # in a list of columns, for a feature with no error bar
_WORD = (
    r"err(?:ors?)?|unc(?:ert(?:aint(?:y|ies))?)?|sig(?:ma)?|σ|s\.?[de]\.?|sem"
    r"|std(?:[ ._]?(?:dev|err(?:or)?))?|stdev|standard[ _](?:error|deviation)|±|\+/-"
)
_SIDE = r"[12]|[-+]|lo(?:w(?:er)?)?|hi(?:gh)?|up(?:per)?|min(?:us)?|max|plus"
_GAP = r"[\W_]*"
_SUFFIX = re.compile(rf"{_GAP}[123r]?(?:{_WORD})(?:{_GAP}(?:{_SIDE}))?{_GAP}|[_.][eu]", re.I)
_PREFIX = re.compile(rf"(?:{_WORD})(?:{_GAP}(?:of|in|on))?{_GAP}|[esu][_(]|[dδΔ]_?|delta{_GAP}|[es]", re.I)
_ALONE = re.compile(
    rf"(?i:(?:^|[\W_])(?:err|errors?|uncertainty|stderr|±|\+/-)(?:[\W_]*(?:{_SIDE}|\d+))?\W*$|^(?:±|err_))"
    r"|^(?:S[DE]M?|σ|(?i:sigma|std\W*(?:dev|err(?:or)?)\.?|standard[ _]deviation))$"
)
_UNIT = re.compile(r"\s*(?:\([^()]*\)|\[[^][]*\])$")


@dataclass(frozen=True)
class Bar:
    """A column that seems to hold error bars, and the column of their values, if its name shows it."""

    name: str
    value: str | None


def bars_among(candidates: Iterable[str], columns: Sequence[str]) -> list[Bar]:
    """The candidates that are named like error bars, such as yerr, e_mag, dy or 'mass error (kg)'."""
    values = {_UNIT.sub("", name).casefold(): name for name in reversed(columns)}
    found = []
    for name in candidates:
        owners = (values.get(stem.casefold()) for stem in (*_stems(name), *_stems(_UNIT.sub("", name))))
        value = next((owner for owner in owners if owner not in (None, name)), None)
        if value or _ALONE.search(name):
            found.append(Bar(name, value))
    return found


def _stems(name: str) -> list[str]:
    """What is left of the name without an error bar's prefix or suffix."""
    cuts = range(1, min(len(name), 100))
    stems = [name[:j] for j in cuts if _SUFFIX.fullmatch(name, j)]
    stems += [name[j:].removesuffix(")") for j in cuts if _PREFIX.fullmatch(name, 0, j)]
    # A letter or two within one word, as in 'sage' or 'dose', are chance.
    is_one_word = re.fullmatch("[A-Z]?[a-z]{2,}", name) and len(name) > 2
    return [stem for stem in stems if not (is_one_word and len(name) - len(stem) <= 2)]


def lone_bar(pattern: str, features: Iterable[str]) -> str | None:
    """What to say of the first feature that is itself named by a pattern such as '{}_err'."""
    start, slot, end = pattern.partition("{}")
    for name in features:
        if slot and name.startswith(start) and name.endswith(end):
            value = name[len(start) : len(name) - len(end)]
            return f"column {name!r} is an error bar with no value, since there is no column {value!r}"
    return None
