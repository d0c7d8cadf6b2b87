"""Paths on the command line and for output."""

import os
import sys
from pathlib import Path

import pytest
import typer.core

import crc_compiler as crc
from crc_compiler.cli import main


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("line.crc").write_text("regress squared\npenalty r(w) = 0")


@pytest.fixture
def protected():
    (path := Path("protected")).write_text("old")
    path.chmod(0o444)
    return path


@pytest.mark.parametrize(
    "command",
    ["fit line.crc absent.csv --target y", "tune line.crc absent.csv --grid C=1,2", "emit line.crc"],
)
def test_a_read_only_output_is_refused_before_the_data_are_read(run, protected, command):
    assert "cannot write protected: it is read-only" in run(f"{command} --out protected", 1).err
    assert protected.read_text() == "old"


def test_a_read_only_file_is_not_replaced_through_a_link(protected):
    Path("link").symlink_to(protected)
    with pytest.raises(crc.DataError, match="read-only"):
        crc.CRCClassifier().fit([[-1], [1]], [0, 1]).save("link")
    assert protected.read_text() == "old"


class WindowsOs:
    name = "nt"

    def __getattr__(self, attribute):
        return getattr(os, attribute)


def test_a_glob_is_not_expanded_on_windows(monkeypatch, capsys):
    Path("1.csv").write_text("a,y\n1,2\n2,4.5\n")
    Path("2.csv").write_text("a,y\n3,6\n4,8.5\n")
    monkeypatch.setattr(typer.core, "os", WindowsOs())
    monkeypatch.setattr(sys, "argv", ["crc", "fit", "line.crc", "*.csv", "--target", "y"])
    assert main() == 0
    assert "4 rows are used, from 2 file(s)" in capsys.readouterr().err
