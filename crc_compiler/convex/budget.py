"""A limit on sympy's work. It counts calls, so it needs no signal or clock and holds in any thread."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from sympy.core.cache import clear_cache

T = TypeVar("T")
CALLS = 400_000  # about half a second; the formulas that we find take under half of it


class _Spent(BaseException):
    """Not an Exception, which sympy would catch."""


def within_budget(work: Callable[[], T], calls: int = CALLS, cold: bool = False) -> T | None:
    """The result, or None if sympy fails or runs out of calls. `cold` makes the count repeatable."""
    left = calls

    def count(frame: FrameType, event: str, argument: Any) -> None:
        nonlocal left
        left -= 1
        # An error raised in a generator's clean-up would be lost, and would end the tracing.
        if left < 0 and not frame.f_code.co_flags & 0x20 and frame.f_code.co_name != "__del__":
            raise _Spent

    if cold:
        clear_cache()
    before = sys.gettrace()
    sys.settrace(count)
    try:
        return work()
    except (_Spent, Exception):  # sympy gives up with many kinds of error
        return None
    finally:
        sys.settrace(before)
