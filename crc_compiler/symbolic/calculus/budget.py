"""Limits on symbolic work, which need no signal and hold in any thread.

One attempt of sympy's gets a budget of calls, which a tracer counts. sympy's cache changes the count, so
budgets lie far above need. The time is only a last limit, whose caller must report an error. Both stop the
work by raising an exception in it.
"""

from __future__ import annotations

import ctypes
import inspect
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from sympy.core.function import PoleError
from sympy.polys.polyerrors import BasePolynomialError

T = TypeVar("T")
CALLS = 3_000_000  # a few seconds; the attempts for the published functions take an eighth at most
# How sympy says that it cannot do something. They count only when sympy itself raises them.
_GIVING_UP = (NotImplementedError, BasePolynomialError, PoleError, ArithmeticError, ValueError)
_SYMBOLIC_PACKAGES = ("sympy", "mpmath")


def _interruption() -> Any:
    """An exception of its own lets limits nest. It is no Exception, which sympy would catch."""
    return type("Interruption", (BaseException,), {})


class _Meter(threading.local):
    calls = 0  # made so far under any budget
    limit = sys.maxsize  # of the tightest budget in force
    interruption: Any = None  # of that budget
    watcher: Any = None  # a debugger's or a coverage tool's tracer, which goes on seeing every call


_meter = _Meter()


def _may_be_cleaning_up(frame: FrameType) -> bool:
    """An error raised in a generator's or an object's clean-up would be lost, and would end the tracing."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR) or frame.f_code.co_name == "__del__"


def _count(frame: FrameType, event: str, argument: Any) -> Any:
    _meter.calls += 1
    if _meter.calls > _meter.limit and not _may_be_cleaning_up(frame):
        raise _meter.interruption
    if _meter.watcher is None:
        return None
    local = _meter.watcher(frame, event, argument)
    sys.settrace(_count)  # some tracers put themselves back in charge
    return local


def _raised_by_sympy(error: Exception) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    module = frame.f_globals.get("__name__", "")
    if isinstance(error, TypeError):  # sympy's word for a comparison that it cannot decide
        return module == "sympy.core.relational"
    return module.partition(".")[0] in _SYMBOLIC_PACKAGES


def within_budget(work: Callable[[], T], calls: int = CALLS) -> T | None:
    """The result, or None if sympy gives up or the calls run out. Any other error is raised.

    Budgets nest, and an inner one never outlasts an outer one.
    """
    interruption, tracer = _interruption(), sys.gettrace()
    outer = _meter.limit, _meter.interruption
    if tracer is not _count:
        _meter.watcher = tracer
    if _meter.calls + calls < _meter.limit:
        _meter.limit, _meter.interruption = _meter.calls + calls, interruption
    try:
        sys.settrace(_count)
        return work()
    except (interruption, RecursionError):
        return None
    except (*_GIVING_UP, TypeError) as error:
        _meter.limit = sys.maxsize
        if _raised_by_sympy(error):
            return None
        raise
    finally:
        _meter.limit, _meter.interruption = outer
        sys.settrace(tracer)


def within_time(work: Callable[[], T], seconds: float) -> T | None:
    """The result, or None if the time runs out."""
    interruption, lock, running = _interruption(), threading.Lock(), True
    thread = ctypes.c_ulong(threading.get_ident())

    def interrupt() -> None:
        with lock:
            if running:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(interruption))

    timer = threading.Timer(seconds, interrupt)
    timer.daemon = True
    try:
        try:
            timer.start()
            return work()
        finally:
            with lock:
                running = False
            timer.cancel()  # an interruption that is under way arrives by the end of this call
    except interruption:
        return None
