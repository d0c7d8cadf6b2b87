"""Rows in blocks. Every pass is a function of one block, so numpy, sparse and Dask data share it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

T = TypeVar("T")
_BLOCK_ENTRIES = 1 << 19
_MOST_MERGED = 50_000  # entries


@dataclass(frozen=True)
class Block:
    """A row's error is e = offset − sign·score: the residual, or minus the margin."""

    X: Any
    sign: np.ndarray
    offset: np.ndarray
    weight: np.ndarray
    kind: np.ndarray  # the class, or which of a few distinct sets of per-row values
    index: np.ndarray  # the position in the user's data
    values: dict[str, np.ndarray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: Any) -> Block:
        own = {name: value[rows] for name, value in self.values.items()}
        return Block(
            self.X[rows],
            self.sign[rows],
            self.offset[rows],
            self.weight[rows],
            self.kind[rows],
            self.index[rows],
            own,
        )

    def dense(self, rows: Any = slice(None)) -> np.ndarray:
        return self.X[rows].toarray() if sparse.issparse(self.X) else self.X[rows]


def join(blocks: Sequence[Block]) -> Block:
    stack = partial(sparse.vstack, format="csr") if sparse.issparse(blocks[0].X) else np.vstack
    sign, offset, weight, kind, index = (
        np.concatenate([getattr(b, name) for b in blocks])
        for name in ("sign", "offset", "weight", "kind", "index")
    )
    values = {name: np.concatenate([b.values[name] for b in blocks]) for name in blocks[0].values}
    return Block(stack([b.X for b in blocks]), sign, offset, weight, kind, index, values)


def distinct(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each set of equal rows, and each row's set."""
    table = np.ascontiguousarray(np.hstack([array.reshape(len(array), -1) for array in arrays]), dtype=float)
    keys = table.view(np.dtype((np.void, table.shape[1] * 8)))[:, 0]
    _, first, group = np.unique(keys, return_index=True, return_inverse=True)
    return first, group


def merged(block: Block) -> Block:
    """Equal rows as one, with their weights added, in an order that does not depend on the given one."""
    if not len(block):
        return block
    first, group = distinct([block.dense(), block.sign, block.offset, block.kind, *block.values.values()])
    return replace(block[first], weight=np.bincount(group, block.weight))


class Rows:
    """Rows in memory."""

    distributed = False

    def __init__(self, whole: Block):
        self.whole, (self.count, self.features) = whole, whole.X.shape
        entries = whole.X.nnz if sparse.issparse(whole.X) else whole.X.size
        size = max(int(_BLOCK_ENTRIES * self.count / max(entries, 1)), 1024)
        size = min(size, 1 << 15)
        self._blocks = (
            [whole[i : i + size] for i in range(0, self.count, size)] if self.count > size else [whole]
        )

    def map(self, work: Callable[[Block], T]) -> list[T]:
        return [work(block) for block in self._blocks]

    def changed(self, change: Callable[[Block], Block]) -> Rows:
        return Rows(change(self.whole))

    def canonical(self) -> Rows:
        """Few rows in a form in which a weight gives the very same fit as repeated rows."""
        if self.distributed or self.count * self.features > _MOST_MERGED:
            return self
        return Rows(merged(self.whole[self.whole.weight > 0]))

    def sample(self, count: int) -> Block:
        """About `count` rows, weighted to stand for all."""
        return self.whole if count >= self.count else _thinned(self.whole, count / self.count)


class DaskRows(Rows):
    """Rows in Dask chunks. Only what a pass returns reaches the driver."""

    distributed = True

    def __init__(self, blocks: list[Any], count: int, features: int):
        self._blocks, self.count, self.features = blocks, count, features

    def map(self, work: Callable[[Block], T]) -> list[T]:
        import dask

        shipped = dask.delayed(work, traverse=False)
        return [
            r for r in dask.compute(*(dask.delayed(_run)(shipped, b) for b in self._blocks)) if r is not None
        ]

    def changed(self, change: Callable[[Block], Block]) -> Rows:
        import dask

        return DaskRows([dask.delayed(change)(block) for block in self._blocks], self.count, self.features)

    def sample(self, count: int) -> Block:
        return join(self.map(partial(_thinned, share=min(count / self.count, 1.0))))


def _run(work: Callable[[Block], T], block: Block) -> T | None:
    return work(block) if len(block) else None


def _thinned(block: Block, share: float) -> Block:
    """Seeded, and by class, so that a rare class stays."""
    random = np.random.default_rng(int(block.index[0]))
    picks, factors = [], []
    for rows in (np.flatnonzero(block.sign > 0), np.flatnonzero(block.sign < 0)):
        count = min(len(rows), max(round(share * len(rows)), round(share * len(block) / 4), 1))
        picks.append(np.sort(random.choice(rows, count, replace=False)))
        factors.append(np.full(count, len(rows) / max(count, 1)))
    thin = block[np.concatenate(picks)]
    return replace(thin, weight=thin.weight * np.concatenate(factors))


def moments(rows: Rows, full: bool = False) -> tuple[float, np.ndarray, np.ndarray]:
    """The total weight, the mean, and the variances or the covariance matrix."""
    weights, totals = zip(*rows.map(lambda b: (b.weight.sum(), b.weight @ b.X)), strict=True)
    weight = float(sum(weights))
    mean = np.sum(totals, axis=0) / weight

    def spread(block: Block) -> tuple[np.ndarray, np.ndarray]:
        if sparse.issparse(block.X) and not full:
            X = block.X.tocoo()
            stored = np.bincount(X.col, block.weight[X.row], X.shape[1])
            squares = np.bincount(X.col, block.weight[X.row] * (X.data - mean[X.col]) ** 2, X.shape[1])
            return np.zeros_like(mean), squares + np.maximum(block.weight.sum() - stored, 0) * mean**2
        centred = block.dense() - mean
        return block.weight @ centred, (
            centred.T * block.weight
        ) @ centred if full else block.weight @ centred**2

    drift, second = (np.sum(parts, axis=0) / weight for parts in zip(*rows.map(spread), strict=True))
    second = second - (np.outer(drift, drift) if full else drift**2)
    # Rounding leaves a constant column a trace of variance, which must not be mistaken for signal.
    alive = (np.diag(second) if full else second) > (1e-14 * mean) ** 2
    return weight, mean + drift, second * (np.outer(alive, alive) if full else alive)
