"""Files that the package ships, and writing without leaving half a file."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from crc_compiler.errors import DataError

StrPath = str | os.PathLike[str]


def bundled(relative: str) -> Path:
    """A file that lies at the top of a checkout, and under `bundled/` in a wheel."""
    package = Path(__file__).parent
    installed = package / "bundled" / relative
    return installed if installed.exists() else package.parent / relative


def check_writable(path: StrPath) -> None:
    """Refuse an output path now, so that no long computation is lost to it."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise DataError(f"cannot write {path}: it is a folder; give a file name")
    if not target.parent.is_dir():
        raise DataError(f"cannot write {path}: the folder {target.parent} does not exist; create it first")
    if target.exists() and not target.is_file():
        raise DataError(f"cannot write {path}: it is not an ordinary file; give a file name")
    with _scratch_beside(target, path):
        pass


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
