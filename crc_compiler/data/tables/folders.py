"""A folder or a glob of files, as Dask arrays that read one part at a time."""

import glob
import os
import re
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from crc_compiler.data.inputs import Features
from crc_compiler.data.tables.cells import listed
from crc_compiler.data.tables.extracted import Extracted
from crc_compiler.data.tables.extraction import Summary, UsedRows, learn
from crc_compiler.data.tables.formats import load_table, readable_as
from crc_compiler.data.tables.layout import Layout, Roles, plan
from crc_compiler.data.tables.limits import LimitRoles
from crc_compiler.data.tables.matching import match_columns
from crc_compiler.data.tables.table import ReadOptions, Table
from crc_compiler.errors import DataError
from crc_compiler.files import StrPath

Part = tuple[str, int | None]  # a file, and its row group if it is Parquet
Reader = Callable[[Part, Layout], UsedRows]
PARQUET = re.compile(r"(?i)\.(parquet|parq|pq)$")
TEXT = re.compile(r"(?i)\.(csv|tsv)(\.(gz|bz2|xz))?$")


def is_folder(source: StrPath) -> bool:
    """Whether `source` is a folder or a glob. A file that exists is a file, whatever its name."""
    return os.path.isdir(source) or (not os.path.exists(source) and bool(re.search(r"[*?[]", str(source))))


def folder_data(source: StrPath, roles: Roles, options: ReadOptions | None = None) -> Extracted:
    """Training data that stay on disk. One pass, on Dask's current scheduler, checks and counts the rows."""
    try:
        import dask
        import dask.array as da
    except ImportError:
        raise DataError(f"reading {source} needs Dask; install the extra crc-compiler[dask]") from None
    options, whole = options or ReadOptions(), Table(str(source))
    parts = _parts(whole)
    first = load_table(parts[0][0], options, parts[0][1])
    if first.sparse is not None:
        raise DataError(f"{source} holds LIBSVM files, which cannot be read in parts; join them into one")
    if roles.replicates:
        raise DataError(f"a group's readings may lie in several parts of {source}; pool them in one file")
    layout, read_part = plan(first, roles), partial(_rows, options, roles.limits)
    summaries = dask.compute(*(dask.delayed(partial(_summarise, read_part, p, layout))() for p in parts))
    layout = learn(layout, [summary for summary, _ in summaries], whole)
    counts = {part: summary.rows for part, (summary, _) in zip(parts, summaries, strict=True) if summary.rows}
    with_limits = sorted({subject for summary, _ in summaries for subject in summary.with_limits})
    arrays = partial(_arrays, read_part, layout, with_limits)
    blocks = [(dask.delayed(partial(arrays, part))(), rows) for part, rows in counts.items()]

    def lazy(key: str, dtype: Any, *columns: int) -> Any:
        return da.concatenate([da.from_delayed(b[key], (rows, *columns), dtype) for b, rows in blocks])

    width = len(layout.feature_names)
    notes = list(dict.fromkeys([*first.notes, *(note for _, found in summaries for note in found)]))
    if len(notes) > 10:
        notes[10:] = [f"{source}: {len(notes) - 10} more notes like these"]
    rows, read = sum(counts.values()), len({path for path, _ in parts})
    origins = (f"{path}, {'line' if group is None else 'row'}" for path, group in counts)
    return Extracted(
        X=lazy("X", float, width),
        features=Features.named(layout.feature_names),
        feature_names=layout.feature_names,
        y=lazy("y", float if layout.labels is None else np.array(list(layout.labels.values())).dtype),
        weights=lazy("weights", float) if layout.weight else None,
        groups=lazy("groups", object) if layout.group else None,
        risk_groups=lazy("risk_groups", object) if layout.risk_group else None,
        ids=lazy("ids", object) if layout.id else None,
        per_row={
            name: lazy(f"={name}", float, width) if isinstance(used, dict) else lazy(f"={name}", float)
            for name, used in layout.per_row.items()
        },
        limits={
            subject: lazy(f"<{subject}", float, width if subject == "x" else 1) for subject in with_limits
        },
        lines=lazy("lines", int),
        notes=[*notes, *whole.notes, f"{source}: {rows} rows are used, from {read} file(s)"],
        layout=dict(vars(layout)),
        origins=dict(zip(accumulate(counts.values(), initial=0), origins, strict=False)),
    )


def _parts(whole: Table) -> list[Part]:
    is_directory = os.path.isdir(whole.source)
    pattern = os.path.join(glob.escape(whole.source), "**") if is_directory else whole.source
    # Names that begin with _ are the bookkeeping of Spark and Dask, unless the user wrote them out.
    written = Path(whole.source).parts
    paths = (path for path in glob.glob(pattern, recursive=True) if os.path.isfile(path))
    files = sorted(p for p in paths if not any(n[0] == "_" and n not in written for n in Path(p).parts))
    if others := {path for path in files if is_directory and not (PARQUET.search(path) or TEXT.search(path))}:
        whole.note(f"left out {listed(sorted(others))}: only Parquet, CSV and TSV files are read")
    parts: list[Part] = []
    for path in (os.path.abspath(p) for p in files if p not in others):  # workers may start elsewhere
        if not PARQUET.search(path):
            parts.append((path, None))
            continue
        with readable_as("Parquet", path):
            content = pq.read_metadata(path)
        parts += [(path, i) for i in range(content.num_row_groups) if content.row_group(i).num_rows]
    if not parts:
        raise DataError(f"{whole.source} has no Parquet or CSV files with rows; check the path")
    return parts


def _rows(options: ReadOptions, limits: LimitRoles, part: Part, layout: Layout) -> UsedRows:
    table = load_table(part[0], options, part[1])
    where = match_columns(table, layout, set())
    if absent := [name for name in layout.used if name not in where]:
        raise DataError(f"{table.source} has no column {listed(absent)}; give every file the same columns")
    return UsedRows(table, layout, where, limits)


def _summarise(read: Reader, part: Part, layout: Layout) -> tuple[Summary, list[str]]:
    rows = read(part, layout)
    return rows.summary(), rows.table.notes


def _arrays(read: Reader, layout: Layout, with_limits: list[str], part: Part) -> dict[str, Any]:
    data = (rows := read(part, layout)).encode(layout)
    limits = {f"<{subject}": rows.limits(subject, layout) for subject in with_limits}
    return vars(data) | {f"={name}": values for name, values in data.per_row.items()} | limits
