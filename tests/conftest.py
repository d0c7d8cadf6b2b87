"""Running the command line, the choice of tests, and the collector's settings."""

import gc
import io
import json
import shlex
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest

from crc_compiler.cli import main


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests of tests/slow.txt")


def pytest_collection_modifyitems(config, items):
    """The slowest cases are left out by default, so that the suite stays quick enough to run often."""
    slow = set(Path(__file__).with_name("slow.txt").read_text(encoding="utf-8").splitlines())
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in slow])
        items[:] = [item for item in items if item.nodeid not in slow]


def pytest_collection_finish():
    """sympy makes many small objects, and each collection would walk through all that is imported."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="session")
def few_resamples_in_reports():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("crc_compiler.analysis.report.page._DRAWS", (20, 20))
        yield


class Run(NamedTuple):
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def table(self):
        return pd.read_csv(io.StringIO(self.out), dtype={"sample": str})


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        ended, result = main(shlex.split(line)), Run(*capsys.readouterr())
        assert ended == status, result.err
        return result

    return run
