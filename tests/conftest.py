"""Running the command line."""

import io
import json
import shlex
from typing import NamedTuple

import pandas as pd
import pytest

from crc_compiler.cli import main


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
