"""One call in a worker process, which ends with the deadline, with Ctrl-C, or with this process.

The process is loky's, from joblib. Unlike multiprocessing's, it neither forks a program that has threads nor
runs the user's script again. loky's executor is not used: its workers outlive a parent that is killed.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from crc_compiler.errors import SolveError
from crc_compiler.resources import GRACE, OutOfTime, seconds_left, until

T = TypeVar("T")
_PR_SET_PDEATHSIG = 1  # of Linux's prctl(2)
_LONGEST_POLL = 3600.0  # seconds; the system calls overflow at about 24 days
_SAFE_PATH = "PYTHONSAFEPATH"
_starting = threading.Lock()


def is_available() -> bool:
    """In a frozen or an embedding application, `sys.executable` is empty or is the application itself."""
    executable = Path(sys.executable or "")
    return executable.name.lower().startswith("python") and executable.is_file()


def call(function: Callable[..., T], *arguments: Any) -> T:
    """The function's result. Raises OutOfTime if it overruns the deadline."""
    ours, theirs = multiprocessing.Pipe()
    with closing(theirs):
        process = _start(theirs)
    try:
        _receive(ours)  # sending would block until the worker is ready, whatever the deadline
        ours.send((function, arguments, time.time() + seconds_left()))
        answer = _receive(ours)
    except (EOFError, OSError):
        process.join()
        raise SolveError(
            f"the cone solver's process ended with status {process.exitcode}, and may have run out of "
            "memory; use method='auto', or fewer rows or features"
        ) from None
    finally:
        process.terminate()
        ours.close()
        process.join()
    if isinstance(answer, Exception):
        raise answer
    return answer


def _start(connection: Any) -> Any:
    from joblib.externals.loky.backend import get_context

    process = get_context("loky").Process(target=_serve, args=(connection,))
    with _starting, _as_no_daemon(), _with_safe_path():
        process.start()
    return process


@contextmanager
def _as_no_daemon() -> Iterator[None]:
    """multiprocessing denies children to a daemon, such as a Dask worker, lest they outlive it."""
    own = multiprocessing.current_process()
    was_daemon = own.daemon
    own.daemon = False
    try:
        yield
    finally:
        own.daemon = was_daemon


@contextmanager
def _with_safe_path() -> Iterator[None]:
    """Or a user's random.py in the current folder would run. loky's `env` misses its resource trackers."""
    before = os.environ.get(_SAFE_PATH)
    os.environ[_SAFE_PATH] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_SAFE_PATH]
        else:
            os.environ[_SAFE_PATH] = before


def _receive(connection: Any) -> Any:
    while not connection.poll(min(max(seconds_left() + GRACE / 2, 0), _LONGEST_POLL)):
        if seconds_left() + GRACE / 2 <= 0:
            raise OutOfTime
    return connection.recv()


def _serve(connection: Any) -> None:
    """The worker's side of `call`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends the worker
    if sys.platform == "linux":  # the thread below needs the GIL, which a solver holds while it sets up
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    try:
        connection.send("ready")
        function, arguments, deadline = connection.recv()
    except (EOFError, OSError):  # the parent is gone already
        return
    threading.Thread(target=_exit_with_parent, args=(connection,), daemon=True).start()
    with until(time.monotonic() + deadline - time.time()):
        try:
            answer = function(*arguments)
        except (SolveError, MemoryError) as error:
            answer = error
    connection.send(answer)


def _exit_with_parent(connection: Any) -> None:
    """The parent sends nothing more, so this waits until its end of the pipe closes."""
    with suppress(EOFError, OSError):
        connection.recv()
    os._exit(0)
