"""A fit's progress on standard error."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from crc_compiler.solvers.certificate.duality_gap import Progress

_QUIET_SECONDS = 2.0


@contextmanager
def progress(verbose: bool | None) -> Iterator[Callable[[Progress], None] | None]:
    """The solvers' callback: a line for each change if `verbose`, or on a terminal a long fit's status."""
    if verbose:
        yield _Lines()
    elif verbose is None and sys.stderr and sys.stderr.isatty():
        with closing(_Status()) as status:
            yield status
    else:
        yield None


def _described(now: Progress) -> str:
    return f"pass {now.passes}, {now.rows_kept:,} rows kept, gap {now.gap:.1e}"


class _Lines:
    last = ""

    def __call__(self, now: Progress) -> None:
        if (line := _described(now)) != self.last:
            print(line, file=sys.stderr, flush=True)
            self.last = line


class _Status:
    def __init__(self) -> None:
        from rich.console import Console

        self.started, self.status = time.monotonic(), Console(stderr=True).status("")

    def __call__(self, now: Progress) -> None:
        if time.monotonic() - self.started > _QUIET_SECONDS:
            self.status.update(_described(now))
            self.status.start()

    def close(self) -> None:
        self.status.stop()
