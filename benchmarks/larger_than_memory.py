"""The part of speed.py that trains on Parquet files of more than twice the workers' memory."""

import contextlib
import io
import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
from common import PAPER, Timed, classes, timed
from distributed import Client, LocalCluster

import crc_compiler as crc
from crc_compiler.cli.app import main

WORKERS, LIMIT, PARTS, ROWS, FEATURES = 2, 1e9, 105, 100_000, 50
NAMES = [f"x{i}" for i in range(FEATURES)]


def write(folder):
    """The table, its spec, and the objective of a fit in memory."""
    X, y, Sigma = classes(PARTS * ROWS, FEATURES)
    (folder / "parts").mkdir()
    for i in range(PARTS):
        rows = slice(i * ROWS, (i + 1) * ROWS)
        frame = pd.DataFrame(X[rows], columns=NAMES).assign(y=y[rows])
        frame.to_parquet(folder / "parts" / f"{i:03}.parquet", compression=None, use_dictionary=False)
    spec = PAPER.replace("covariance", f"covariance = {Sigma.round(6).tolist()}")
    (folder / "model.crc").write_text(spec)
    return spec, crc.CRCClassifier(spec).fit(X, y).objective_


def from_the_command_line(folder, address):
    spec, parts, out = (str(folder / name) for name in ("model.crc", "parts", "fitted"))
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as messages:
        failed = main(["fit", spec, parts, "--target", "y", "--scheduler", address, "--out", out])
    assert not failed, messages.getvalue()
    return crc.load_model(out)


def fits():
    """For `fit` and for `crc fit`: a label, its run, and one Dask pass with the objective found in memory."""
    options = {"n_workers": WORKERS, "threads_per_worker": 1, "memory_limit": int(LIMIT)}
    size = f"{PARTS * ROWS * FEATURES * 8 / 1e9:.1f} GB on {WORKERS} workers of {LIMIT / 1e9:g} GB"
    with tempfile.TemporaryDirectory() as name:
        spec, expected = write(folder := Path(name))
        with LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster, Client(cluster):
            table = dd.read_parquet(folder / "parts")
            product = table[NAMES].map_partitions(lambda part: (part.to_numpy() @ np.ones(FEATURES)).sum())
            product.compute()  # so that the workers' imports are not timed
            peer = Timed(timed(product.compute).seconds, f"{expected:.7g} in memory")
            yield f"`fit`, {size}", timed(lambda: crc.CRCClassifier(spec).fit(table[NAMES], table["y"])), peer
            yield (
                "`crc fit`, the same",
                timed(lambda: from_the_command_line(folder, cluster.scheduler_address)),
                peer,
            )
