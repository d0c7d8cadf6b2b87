"""The process in which a large cone program is solved."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support import PAPER, blobs, fit

import crc_compiler as crc
from crc_compiler.conic import backends, worker
from crc_compiler.resources import OutOfTime, until

BUSY_MODULE = """
import itertools, os

def work():
    print(os.getpid(), flush=True)
    sum(itertools.repeat(0))  # holds the GIL for good, as a solver's setup does for a while
"""
UNGUARDED_SCRIPT = """
import busy
from crc_compiler.conic import worker

try:
    worker.call(busy.work)
except KeyboardInterrupt:
    print("interrupted", flush=True)
    input()
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals")


@pytest.fixture
def busy(tmp_path):
    """A script that waits for its worker, and that worker."""
    (tmp_path / "busy.py").write_text(BUSY_MODULE)
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, tmp_path / "script.py"]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        yield parent, child
        parent.kill()
        if child.is_running():
            child.kill()


@on_linux
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_it_ends_with_its_parent(busy, name):
    parent, _ = busy
    parent.send_signal(getattr(signal, name))
    # The pipes close only once every process that inherited them has ended.
    assert parent.communicate(timeout=120) == ("", "")


@on_linux
def test_ctrl_c_ends_it_quietly(busy):
    parent, child = busy
    os.killpg(parent.pid, signal.SIGINT)
    assert parent.stdout.readline() == "interrupted\n"
    assert not child.is_running()
    assert parent.communicate("\n", timeout=120) == ("", "")


def test_the_deadline_ends_it():
    before = set(multiprocessing.active_children())
    with until(time.monotonic() + 1), pytest.raises(OutOfTime):
        worker.call(time.sleep, 3600)
    assert set(multiprocessing.active_children()) <= before


def test_its_death_is_an_error():
    with pytest.raises(crc.SolveError, match="ended with status 9"):
        worker.call(os._exit, 9)


def test_what_else_prints_does_not_matter(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('environment ready', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert worker.call(os.write, 1, b"solving\n") == 8


def test_it_runs_nothing_from_the_current_folder(tmp_path):
    (tmp_path / "random.py").write_text("print('shadowed')")
    source = "from crc_compiler.conic import worker; print(worker.call(abs, -2))"
    done = subprocess.run([sys.executable, "-P", "-c", source], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("2\n", "")


def test_a_daemon_may_start_it():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(worker.call, (os.getppid,)) == pool.apply(os.getpid)


@pytest.mark.parametrize("executable", [None, "", "/nowhere/python", __file__])
def test_a_fit_needs_no_interpreter_to_start(monkeypatch, executable):
    X, y = blobs(80, 3)
    expected = fit(PAPER, X, y).objective_
    monkeypatch.setattr(backends, "_MOST_AT_HOME", 0)
    monkeypatch.setattr(sys, "executable", executable)
    assert fit(PAPER, X, y, method="direct").objective_ == pytest.approx(expected, rel=2e-6)
