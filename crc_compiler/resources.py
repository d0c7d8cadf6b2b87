"""The time and the memory that a fit may take."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from crc_compiler.errors import DataError

GRACE = 0.4  # seconds past the deadline in which a solver may hand in what it has
_USABLE_SHARE = 0.5  # of the machine's memory
_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))


class OutOfTime(Exception):
    """Raised from inside a long computation, once the deadline and its grace have passed."""


@contextmanager
def until(deadline: float) -> Iterator[None]:
    """Run a block under a deadline, given in the seconds of `time.monotonic`."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    """The time to the deadline; negative once it has passed."""
    return _deadline.get() - time.monotonic()


def check_time() -> None:
    """Raise OutOfTime if the grace has run out too."""
    if seconds_left() < -GRACE:
        raise OutOfTime


def usable_memory() -> float:
    """The bytes that one step of a fit may allocate."""
    try:
        return _USABLE_SHARE * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):  # Windows does not say
        return float("inf")


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse to allocate `size` bytes for `what`, if they are more than is usable."""
    if size > usable_memory():
        raise DataError(
            f"{what} would take about {size / 1e9:,.0f} GB, and the limit here is "
            f"{usable_memory() / 1e9:,.0f} GB (half the memory); {remedy}"
        )
