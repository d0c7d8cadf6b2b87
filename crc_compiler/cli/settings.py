"""Parameter values from --set and --grid, and output paths that are safe to write."""

from __future__ import annotations

import glob
import os
import unicodedata
import zipfile
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import crc_compiler as crc
from crc_compiler.cli import console
from crc_compiler.cli.options import WrongCall
from crc_compiler.errors import DataError, did_you_mean
from crc_compiler.files import check_writable

if TYPE_CHECKING:
    from crc_compiler.api.spec import Spec
    from crc_compiler.language.checked import CheckedSpec


def is_model_file(path: str) -> bool:
    return path.endswith(".crcmodel") or (os.path.isfile(path) and zipfile.is_zipfile(path))


def load_spec(path: str) -> Spec:
    if is_model_file(path):
        raise DataError(f"{path} is a saved model, and this command takes a spec; give the .crc file")
    spec = crc.load(path)
    if not spec.compiled.declarations.statements:
        console.say("warning", f"{path} states no model, so it is the plain SVM; see 'crc init' for a start")
    return spec


def assignments(entries: Iterable[str] | None, flag: str, known: Sequence[str]) -> dict[str, str]:
    """NAME=TEXT entries by name. Each must name a different one of the `known` parameters."""
    texts: dict[str, str] = {}
    for entry in entries or ():
        name, _, text = (part.strip() for part in entry.partition("="))
        name = unicodedata.normalize("NFKC", name)
        if not name or not text or name in texts:
            raise WrongCall(f"cannot use {flag} '{entry}'; write NAME=VALUE, once for each name")
        if name not in known:
            hint = did_you_mean(name, known) or f"; the spec has {', '.join(known)}"
            raise DataError(f"{flag}: unknown parameter '{name}'{hint}")
        texts[name] = text
    return texts


def value(
    spec: CheckedSpec, name: str, text: str, features: Sequence[str] | None = None, rows: int = 0
) -> Any:
    """The content of an @FILE. Any other text is an expression, which the estimator evaluates."""
    if not text.startswith("@"):
        if os.path.isfile(text) and os.path.splitext(text)[1][1:].isalpha():
            raise WrongCall(f"to read '{name}' from a file, write {name}=@{text}")
        return text
    from crc_compiler.data.tables import load_table, read_parameter

    parameter, path = spec.parameters[name], os.path.expanduser(text[1:])
    if parameter.per == "class":
        raise DataError(
            f"'{name}' is per class, which no file gives; write --set '{name}={{LABEL: VALUE, …}}'"
        )
    by_feature = parameter.type in ("vector", "covariance", "matrix")
    kind: Any = parameter.type if by_feature else "vector"
    try:
        if parameter.per == "row" and by_feature:
            count = len(load_table(path).lines)
            is_shared = count == 1 or rows != count == len(features or ())
            kind = kind if is_shared else "matrix"
        content, notes = read_parameter(path, features if by_feature else None, kind)
    except DataError as error:
        remark = ""
        if "--" in str(error).replace(path, ""):
            remark = " (flags apply to the table, not to an @FILE: change the file)"
        raise DataError(f"--set {name}: {error}{remark}") from None
    console.notes(notes)
    return content


def files_in(texts: Iterable[str]) -> list[str]:
    return [os.path.expanduser(text[1:]) for text in texts if text.startswith("@")]


def check_output(out: str | None, *inputs: str | None) -> None:
    """Refuse, before any long work, a path that cannot be written or that would replace an input."""
    if out is None:
        return
    if out in ("", "-"):
        raise WrongCall("--out needs a file's name")
    check_writable(out)
    for source in filter(None, inputs if os.path.exists(out) else ()):
        pattern = os.path.join(glob.escape(source), "**") if os.path.isdir(source) else source
        parts = [path for path in glob.glob(pattern, recursive=True) if not path.endswith(".crcmodel")]
        if any(os.path.exists(path) and os.path.samefile(path, out) for path in [source, *parts]):
            raise DataError(f"--out {out} would replace an input of this command; choose another name")
