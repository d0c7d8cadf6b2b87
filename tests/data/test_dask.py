"""Fits on Dask data equal those in memory, and read the data only a few times."""

import os
import signal
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from support import PAPER, blobs, fit, line, quiet

import crc_compiler as crc
from crc_compiler.data.rows import DaskRows

dask, da, dd = map(pytest.importorskip, ["dask", "dask.array", "dask.dataframe"])

BARS = "param sd: vector per row\ndiscount f(d) = indicator(norm(d / sd) <= 1)"


@pytest.fixture
def cluster():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "n_workers": 2, "threads_per_worker": 1}
    with distributed.LocalCluster(**options) as local, distributed.Client(local) as client:
        yield client


def test_a_cluster_gives_the_same_fit_though_a_worker_dies(cluster, monkeypatch):
    X, y = blobs(12_000, 4)
    expected, passes, run = fit(PAPER, X, y), [], DaskRows.total
    victim = next(iter(cluster.run(os.getpid).values()))

    def sabotaged(rows, work):
        passes.append(work)
        if len(passes) == 3:
            os.kill(victim, getattr(signal, "SIGKILL", signal.SIGTERM))
        return run(rows, work)

    monkeypatch.setattr(DaskRows, "total", sabotaged)
    model = fit(PAPER, lazy := da.from_array(X, (3000, 2)), da.from_array(y, 5000))
    assert len(passes) > 3
    assert model.objective_ == pytest.approx(expected.objective_, rel=1e-6)
    assert (model.predict(lazy).compute() == expected.predict(X)).mean() > 0.999


@pytest.mark.parametrize(
    "spec", [BARS, BARS.replace("norm(d / sd) <= 1", "abs(d) <= sd") + "\nregress pinball(0.8)"]
)
def test_dask_frames_with_error_bars(spec):
    X, y = (line if "regress" in spec else blobs)(4000, 3)
    sd, weights = np.random.default_rng(0).uniform(0, 0.3, X.shape), np.arange(4000) % 3
    frame = dd.from_pandas(
        pd.DataFrame(np.hstack([X, sd]), columns=list("abcdef")).assign(y=y, k=weights), npartitions=3
    )
    model = crc.compile(spec).estimator()
    with dask.config.set(scheduler="synchronous"):
        model.fit(frame[list("abc")], frame.y, sample_weight=frame.k, sd=frame[list("def")])
    assert model.feature_names_in_.tolist() == list("abc")
    assert model.objective_ == pytest.approx(
        fit(spec, X, y, {"sd": sd, "sample_weight": weights}).objective_, rel=2e-6
    )


def test_columns_of_a_parquet_folder(tmp_path):
    X, y = blobs(1200, 8)
    frame = pd.DataFrame(X, columns=list("abcdefgh")).assign(label=np.where(y > 0, "up", "down"))
    dd.from_pandas(frame, npartitions=12).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    with dask.config.set(scheduler="synchronous"):
        model = fit(PAPER, lazy[list("abcdefgh")], lazy["label"])
    assert model.classes_.tolist() == ["down", "up"]
    assert model.objective_ == pytest.approx(fit(PAPER, X, y).objective_, rel=2e-6)


def counted(X, rows):
    """X in chunks, and how often each was read."""
    reads = Counter()

    def read(block_id):
        reads[block_id[0]] += 1
        return X[block_id[0] * rows : (block_id[0] + 1) * rows]

    chunks = da.core.normalize_chunks((rows, -1), X.shape)
    return da.map_blocks(read, chunks=chunks, meta=X[:0], name="read"), reads


@pytest.mark.parametrize("rare", [False, True], ids=["a line", "a constant"])
def test_a_fit_reads_each_chunk_a_few_times(rare):
    X, y = blobs(60_000, 5)
    y = np.where(np.arange(len(y)) % 50 == 0, 1, -1) if rare else y
    order = np.argsort(y)  # so that most chunks hold one class
    (lazy, reads), labels = counted(X[order], 3000), y[order]
    model = fit(PAPER, lazy, labels, Sigma=0.01)
    assert len(reads) == 20
    assert max(reads.values()) <= 7
    assert model.objective_ == pytest.approx(fit(PAPER, X, y, Sigma=0.01).objective_, rel=1e-6)


def test_a_path_finds_the_statistics_once():
    X, y = blobs(20_000, 3)
    (lazy, reads), alphas = counted(X, 5000), [0.1, 0.11, 0.12, 0.13]
    fit(PAPER, lazy, y, alpha=alphas[0])
    one_fit = reads.pop(0)
    models = crc.compile(PAPER).estimator().path(lazy, y, "alpha", alphas)
    assert reads[0] <= one_fit + 3 * (one_fit - 3)
    assert models[-1].objective_ == pytest.approx(fit(PAPER, X, y, alpha=alphas[-1]).objective_, rel=1e-6)


def test_empty_partitions_weights_and_three_classes():
    X, y = blobs(900, 2)
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(y=np.where(X[:, 0] > 1, 2, y), k=np.arange(900) % 4)
    lazy = dd.from_pandas(frame.assign(i=np.arange(900)), npartitions=3)
    lazy, kept = lazy[lazy.i >= 400], frame[400:]
    options = {"class_weight": "balanced", "standardize": True}
    model = fit(PAPER, lazy[["a", "b"]], lazy.y, {"sample_weight": lazy.k}, **options)
    expected = fit(PAPER, kept[["a", "b"]], kept.y, {"sample_weight": kept.k}, **options)
    assert model.classes_.tolist() == [-1, 1, 2]
    assert model.objective_ == pytest.approx(expected.objective_, rel=1e-6)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda X, y: (np.where(X[150, 1] == X, np.nan, X), y), "row 150, column 1"),
        (lambda X, y: (X, np.where(np.arange(200) == 170, np.nan, y)), "row 170"),
        (lambda X, y: (X, X[:, 0]), "continuous"),
        (lambda X, y: (X, y[:-1]), "each of the 200 rows"),
        (lambda X, y: (X, y * 0), "only one class"),
        (lambda X, y: (X[:0], y[:0]), "no rows"),
    ],
)
def test_bad_chunks_name_the_place(change, message):
    X, y = change(*blobs(200, 2))
    with quiet(), pytest.raises(crc.DataError, match=message):
        crc.compile(PAPER).estimator().fit(da.from_array(X, (60, 2)), da.from_array(y, 70))
