"""A dataset that was read from files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from crc_compiler.data.dataset import Dataset


@dataclass(frozen=True, kw_only=True)
class Extracted(Dataset):
    """With where each row came from. Labels that are all numbers are numbers here; see `spell_labels`."""

    feature_names: list[str]  # also those of a sparse table, whose model goes without
    ids: Any
    lines: Any
    notes: list[str]
    layout: dict[str, Any]
    origins: dict[int, str]  # from each file's first row on, what precedes a line's number in a message
