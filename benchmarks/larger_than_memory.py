"""Train on Parquet files that hold more than twice what the workers' memory can."""

import tempfile
import time
from pathlib import Path

import dask.dataframe as dd
import pandas as pd
from common import PAPER, classes
from distributed import Client, LocalCluster

import crc_compiler as crc

WORKERS, LIMIT, PARTS, ROWS, FEATURES = 2, 600e6, 126, 50_000, 50

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        X, y, Sigma = classes(PARTS * ROWS, FEATURES)
        names = [f"x{i}" for i in range(FEATURES)]
        for i in range(PARTS):
            rows = slice(i * ROWS, (i + 1) * ROWS)
            frame = pd.DataFrame(X[rows], columns=names).assign(y=y[rows])
            frame.to_parquet(Path(folder) / f"{i:03}.parquet", compression=None, use_dictionary=False)
        expected = crc.CRCClassifier(PAPER, Sigma=Sigma).fit(X, y).objective_
        size = X.nbytes
        del X
        options = {"n_workers": WORKERS, "threads_per_worker": 1, "memory_limit": int(LIMIT)}
        with LocalCluster(host="127.0.0.1", dashboard_address=None, **options) as cluster, Client(cluster):
            table, start = dd.read_parquet(folder), time.perf_counter()
            model = crc.CRCClassifier(PAPER, Sigma=Sigma).fit(table[names], table["y"])
            print(
                f"{size / 1e9:.2f} GB on {WORKERS} workers of {LIMIT / 1e9:.1f} GB: "
                f"{time.perf_counter() - start:.0f} s, {model.n_passes_} solver passes, "
                f"gap {model.gap_:.0e}, "
                f"objective {model.objective_:.3f} (in memory {expected:.3f})"
            )
