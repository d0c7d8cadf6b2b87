"""The time and the memory that a fit may take."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

from crc_compiler.errors import DataError

GRACE = 0.4  # seconds past the deadline in which a solver may hand in what it has
_USABLE_SHARE = 0.5  # of the memory that this process may have
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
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
    return _USABLE_SHARE * min(_physical_limit(), _left_under_ulimit())


@cache
def _physical_limit() -> float:
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """The limits of a container, a batch job or a service, which psutil does not report; see cgroups(7)."""
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mount, name = _CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):  # version 1
            mount, name = _CGROUP_ROOT / controllers, "memory.limit_in_bytes"
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        # The limits of the groups above bind too. In a container, the mount itself is the own group.
        for group in (own, *own.parents):
            try:
                limit = (mount / group / name).read_text().strip()
            except OSError:  # a group without a memory controller, or one that is hidden from us
                continue
            if limit != "max":
                yield int(limit)


def _left_under_ulimit() -> float:
    """`ulimit -v` and `-d` count address space, of which libraries and threads have reserved much already."""
    if sys.platform != "linux":  # Windows has no such limits, and macOS does not enforce them
        return math.inf
    import resource

    left = math.inf
    for kind, counted in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            left = min(left, limit - getattr(psutil.Process().memory_info(), counted))
    return max(left, 0)


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse to allocate `size` bytes for `what`, if they are more than is usable."""
    if size > (usable := usable_memory()):
        raise DataError(
            f"{what} would take about {_in_units(size)}, and the limit here is {_in_units(usable)} "
            f"(half the memory that this process may have); {remedy}"
        )


def _in_units(size: float) -> str:
    if size < 3e9:  # whole gigabytes would be too coarse
        return f"{size / 1e6:,.0f} MB"
    return f"{size / 1e9:,.0f} GB"
