"""Matching labels to the features that they name. Emitted modules hold copies of these functions."""

import re
from typing import Any


def feature_order(labels: Any, names: Any, what: str) -> Any:
    """The labels in the order of the features that they name, as 'age error' names 'age'; or else None."""
    if not len(labels) == len(set(labels)) == len(names) > 1:
        return None
    if set(labels) == set(names):
        return list(names)
    if not all(isinstance(label, str) for label in (*labels, *names)):
        return None
    if ordered := order_by_affixes(labels, names):
        return ordered
    owners = named_features(labels, names)
    if len(set(owners.values())) == len(names):
        return sorted(labels, key=lambda label: names.index(owners[label]))
    for label, name in zip(labels, names, strict=True):
        if owners.get(label, name) != name:
            raise ValueError(
                f"{what} has {label!r} in the place of the feature {name!r}; "
                "name each entry as its feature, or give an array"
            )
    return None


def order_by_affixes(labels: Any, names: Any) -> Any:
    """The labels in order, if they are the names between one prefix and one suffix; or else None."""
    for label in labels:
        for start in range(len(label)):
            if label.startswith(names[0], start):
                prefix, suffix = label[:start], label[start + len(names[0]) :]
                ordered = [prefix + name + suffix for name in names]
                if set(ordered) == set(labels):
                    return ordered
    return None


def named_features(labels: Any, names: Any) -> Any:
    """Each label's feature: of those whose words it holds, the one with the most words."""
    common = set.intersection(*map(name_words, names))
    without_units = [re.sub(r"\s[(\[].*[)\]]$", "", name) for name in names]
    own_words = [name_words(name) - common for name in without_units]
    owners = {}
    for label in labels:
        words = name_words(label)
        counts = [len(own) if own <= words else 0 for own in own_words]
        if counts.count(max(counts)) == 1:
            owners[label] = names[counts.index(max(counts))]
    return owners


def name_words(label: Any) -> Any:
    """Those of 'ageErr', 'age_err' and 'ageerr' are the same."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z]|err(or)?s?\b)", " ", str(label))
    return set(re.findall(r"[^\W\d_]+|\d+", text.casefold()))
