"""All output. Users' text passes through here, so it is never read as markup or as terminal escapes."""

import codecs
import io
import re
import sys
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from crc_compiler.errors import ON_COMMAND_LINE, CRCNote

_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "cyan"}
_UNLIMITED = 10**9  # a width at which rich neither wraps nor cuts
_PLAIN_SIGNS = {
    "−": "-", "·": "*", "×": "x", "≤": "<=", "≥": ">=", "‖": "||", "±": "+-", "…": "...", "∞": "inf",
    "²": "^2", "³": "^3", "ᵢ": "_i", "₂": "_2", "₊": "_+", "₋": "_-", "½": "1/2", "√": "sqrt", "⁻": "^-",
}  # fmt: skip


def _spelled_out(error: Any) -> tuple[str, int]:
    """For a stream that cannot encode δ, write delta."""
    sign = error.object[error.start]
    if greek := re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(sign, "")):
        return greek[2].lower() if greek[1] == "SMALL" else greek[2].title(), error.start + 1
    return _PLAIN_SIGNS.get(sign, ascii(sign)[1:-1]), error.start + 1


@contextmanager
def session() -> Iterator[None]:
    """Streams that take any letter, advice that names flags, and warnings as plain lines, once each."""
    codecs.register_error("spell-out", _spelled_out)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="spell-out")
    seen: set[str] = set()

    def warn(message: object, *_: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            say("note" if isinstance(message, CRCNote) else "warning", str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = warn  # type: ignore[assignment]
        token = ON_COMMAND_LINE.set(True)
        try:
            yield
        finally:
            ON_COMMAND_LINE.reset(token)


def _harmless(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)


def _print(text: Text, stream: Any) -> None:
    if stream is None:  # closed by the caller, as in `crc check model.crc >&-`
        return
    if stream.isatty():
        Console(file=stream, soft_wrap=True).print(text)
    else:
        print(text.plain, file=stream, flush=True)


def show(text: str = "", style: str = "") -> None:
    _print(Text(_harmless(text), style), sys.stdout)


def say(kind: str, message: str) -> None:
    """An error, a warning or a note."""
    _print(Text.assemble((f"{kind}: ", _COLOURS[kind]), _harmless(message)), sys.stderr)


def notes(messages: Iterable[str]) -> None:
    for message in dict.fromkeys(messages):
        say("note", message)


def section(title: str, rows: Sequence[Sequence[str]], numbers_from: int | None = None) -> None:
    """Aligned columns under a title. Those from `numbers_from` on are set to the right."""
    show(title, "bold")
    if not rows:
        return
    table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for row in rows:
        cells = (" ".join(_harmless(cell).splitlines()).expandtabs() for cell in row)
        table.add_row(*map(Text, cells))
    if numbers_from is not None:
        for column in table.columns[numbers_from:]:
            column.justify = "right"
    console = Console()
    for line in console.render_lines(table, console.options.update_width(_UNLIMITED), pad=False):
        show("".join(segment.text for segment in line).rstrip())


def write(content: str, out: str | None = None) -> None:
    """A result for programs to read: exactly, in UTF-8, unless a terminal shows it."""
    from crc_compiler.files import replacing

    if out:
        with replacing(out) as stream:
            stream.write(content.encode())
    elif sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):
        print(_harmless(content), end="", flush=True)
    else:
        sys.stdout.buffer.write(content.encode())
        sys.stdout.buffer.flush()
