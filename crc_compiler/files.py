"""Files that the package ships, decoding text, and writing without leaving half a file."""

from __future__ import annotations

import codecs
import json
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from bs4 import UnicodeDammit

from crc_compiler.errors import DataError

StrPath = str | os.PathLike[str]
_EMPTY = (b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_LE)
_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def bundled(relative: str) -> Path:
    """A file that lies at the top of a checkout, and under `bundled/` in a wheel."""
    package = Path(__file__).parent
    installed = package / "bundled" / relative
    return installed if installed.exists() else package.parent / relative


def decoded(data: bytes) -> tuple[str, str | None]:
    """The text, and a remark if its encoding is a guess. Raises UnicodeError for bytes that are no text."""
    if data in _EMPTY:  # UnicodeDammit takes empty text for a failure, and logs it
        return "", None
    # json names the UTF, even without a byte order mark. Latin-1 takes any bytes, so that UnicodeDammit
    # never goes on to ask whichever detector happens to be installed.
    found = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252", "latin-1"])
    if found.unicode_markup is None or found.original_encoding == "latin-1":
        raise UnicodeError("neither Unicode nor Windows-1252")
    if found.original_encoding == "cp1252":
        return found.unicode_markup, "it is not UTF-8, so it was read as Windows-1252 (cp1252)"
    return found.unicode_markup, None


def check_writable(path: StrPath) -> None:
    """Refuse an output path now, so that no long computation is lost to it."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise DataError(f"cannot write {path}: it is a folder; give a file name")
    if not target.parent.is_dir():
        raise DataError(f"cannot write {path}: the folder {target.parent} does not exist; create it first")
    if target.exists() and not target.is_file():
        raise DataError(f"cannot write {path}: it is not an ordinary file; give a file name")
    if target.exists() and _is_read_only(target):
        raise DataError(f"cannot write {path}: it is read-only; make it writable, or choose another name")
    with _scratch_beside(target, path):
        pass


def _is_read_only(file: Path) -> bool:
    """Renaming onto a file ignores its permissions, and `os.access` allows root everything."""
    return not (file.stat().st_mode & _WRITE_BITS and os.access(file, os.W_OK))


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A stream whose content becomes `path` only once all of it is on disk."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    with _scratch_beside(target, path) as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
        stream.close()
        if target.exists():
            shutil.copymode(target, stream.name)
        os.replace(stream.name, target)


@contextmanager
def _scratch_beside(target: Path, shown: StrPath) -> Iterator[BinaryIO]:
    scratch = target.with_name(f".crc-{secrets.token_hex(6)}.tmp")
    try:
        with open(scratch, "xb") as stream:
            yield stream
    except OSError as error:
        reason = error.strerror or error
        raise DataError(f"cannot write {shown}: {reason}; choose another place") from None
    finally:
        if scratch.exists():
            scratch.unlink()
