"""Rows in blocks. Every pass is a function of one block, so numpy, sparse and Dask data share it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from crc_compiler.arrays import filled
from crc_compiler.resources import check_time

T = TypeVar("T")
BLOCK_ROWS = 1 << 15  # at most
_BLOCK_ENTRIES = 1 << 19
_MOST_MERGED = 50_000  # entries
_FAN_IN = 8


@dataclass(frozen=True)
class Block:
    """A row's error is e = offset − sign·score: the residual, or minus the margin."""

    X: Any
    sign: np.ndarray
    offset: np.ndarray
    weight: np.ndarray
    label: np.ndarray  # the position of the class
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
            self.label[rows],
            self.index[rows],
            own,
        )

    def dense(self, rows: Any = slice(None)) -> np.ndarray:
        return filled(self.X[rows])


def join(blocks: Sequence[Block]) -> Block:
    def stack(parts: list[Any]) -> Any:
        return sparse.vstack(parts, format="csr") if sparse.issparse(parts[0]) else np.concatenate(parts)

    sign, offset, weight, label, index = (
        np.concatenate([getattr(b, name) for b in blocks])
        for name in ("sign", "offset", "weight", "label", "index")
    )
    values = {name: stack([b.values[name] for b in blocks]) for name in blocks[0].values}
    return Block(stack([b.X for b in blocks]), sign, offset, weight, label, index, values)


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
    first, group = distinct([block.dense(), block.sign, block.offset, block.label, *block.values.values()])
    return replace(block[first], weight=np.bincount(group, block.weight))


@dataclass(frozen=True)
class Ranked:
    """The `count` rows with the least finite scores. These add up, as the results of a pass must."""

    parts: list[tuple[Block, np.ndarray]]
    count: int

    @classmethod
    def of(cls, block: Block, scores: np.ndarray, count: int) -> Ranked:
        picks = np.flatnonzero(scores < np.inf)
        if count < len(picks):
            picks = np.sort(picks[np.argpartition(scores[picks], count)[:count]])
        return cls([(block[picks], scores[picks])], count)

    def __add__(self, other: Ranked) -> Ranked:
        both = Ranked(self.parts + other.parts, self.count)
        return both._pruned() if both._held > 2 * self.count or len(both.parts) > 256 else both

    @property
    def rows(self) -> Block:
        return join([block for block, _ in (self._pruned() if self._held > self.count else self).parts])

    @property
    def _held(self) -> int:
        return sum(len(scores) for _, scores in self.parts)

    def _pruned(self) -> Ranked:
        blocks, scores = zip(*self.parts, strict=True)
        return Ranked.of(join(blocks), np.concatenate(scores), self.count)


def added(first: Any, second: Any) -> Any:
    """Tuples add by position, and None is the sum of no rows."""
    if first is None or second is None:
        return second if first is None else first
    return tuple(map(added, first, second)) if isinstance(first, tuple) else first + second


def _sum(*parts: Any) -> Any:
    return reduce(added, parts)


class Rows:
    """Rows in memory."""

    distributed = False
    explicit = True  # whether the features are at hand, and not only a kernel's products

    def __init__(self, whole: Block):
        self.whole, (self.count, self.features) = whole, whole.X.shape

    @cached_property
    def cells(self) -> float:
        """About how many numbers of the features are stored."""
        X = self.sample(100).X if self.distributed else self.whole.X
        return (X.nnz if sparse.issparse(X) else np.prod(X.shape)) * self.count / max(X.shape[0], 1)

    @cached_property
    def _blocks(self) -> list[Block]:
        whole = self.whole
        size = int(np.clip(_BLOCK_ENTRIES * self.count / max(self.cells, 1), 1024, BLOCK_ROWS))
        return [whole[i : i + size] for i in range(0, self.count, size)] if self.count > size else [whole]

    def total(self, work: Callable[[Block], T]) -> T:
        """One pass: the sum of `work` over the blocks."""
        found = None
        for block in self._blocks:
            check_time()
            found = added(found, work(block))
        return found  # type: ignore[return-value]

    def map(self, work: Callable[[Block], T]) -> list[T]:
        return self.total(lambda block: [work(block)])

    def changed(self, change: Callable[[Block], Block]) -> Rows:
        return Rows(change(self.whole))

    def outline(self, *names: str) -> Block:
        """All rows, without their features. Of their values, it has at least those named."""
        return join(self.map(partial(_outline, names))) if self.distributed else self.whole

    def canonical(self) -> Rows:
        """Few rows in a form in which a weight gives the very same fit as repeated rows."""
        if self.distributed or self.count * self.features > _MOST_MERGED:
            return self
        return Rows(merged(self.whole[self.whole.weight > 0]))

    @property
    def enough(self) -> int:
        """The size of a sample whose best model is a good start."""
        return max(60 * (self.features + 1), 3000, min(self.count // 50, 20_000))

    def sample(self, count: int) -> Block:
        """About `count` rows, whose weights add up to those of all."""
        return _thinned(self.whole, count / self.count)


class DaskRows(Rows):
    """Rows in Dask chunks. The workers add up a pass, and only its sum reaches the driver."""

    distributed = True

    def __init__(self, chunks: list[Any], count: int, features: int):
        self._chunks, self.count, self.features = chunks, count, features
        self._changes: list[Callable[[Block], Block]] = []
        self._pool: Block | None = None

    def total(self, work: Callable[[Block], T]) -> T:
        from dask import delayed

        check_time()
        job = delayed(partial(_run, self._changes, work), traverse=False)
        parts = [delayed(operator.call)(job, chunk) for chunk in self._chunks]
        while len(parts) > 1:
            parts = [delayed(_sum)(*parts[i : i + _FAN_IN]) for i in range(0, len(parts), _FAN_IN)]
        return parts[0].compute()

    def changed(self, change: Callable[[Block], Block]) -> Rows:
        rows = copy(self)
        rows._changes, rows._pool = [*self._changes, change], self._pool and change(self._pool)
        return rows

    def sample(self, count: int) -> Block:
        if self._pool is None:  # one pass serves all later samples
            self._pool = join(self.map(partial(_thinned, share=max(count, self.enough) / self.count)))
        return _thinned(self._pool, count / len(self._pool))


def _outline(names: tuple[str, ...], block: Block) -> Block:
    values = {name: block.values[name] for name in names if name in block.values}
    return replace(block, X=np.zeros((len(block), 0)), values=values)


def _run(changes: list[Callable[[Block], Block]], work: Callable[[Block], T], chunk: Block) -> T | None:
    for change in changes:
        chunk = change(chunk)
    return Rows(chunk).total(work) if len(chunk) else None


def _thinned(block: Block, share: float) -> Block:
    """Seeded, and by class, so that a rare class stays."""
    if share >= 1:
        return block
    random = np.random.default_rng(int(block.index[0]))
    picks, weights = [], []
    for rows in filter(len, (np.flatnonzero(block.sign > 0), np.flatnonzero(block.sign < 0))):
        count = min(len(rows), max(round(share * len(rows)), round(share * len(block) / 4), 1))
        picks.append(pick := np.sort(random.choice(rows, count, replace=False)))
        weights.append(block.weight[pick] * (block.weight[rows].sum() / (block.weight[pick].sum() or 1)))
    return replace(block[np.concatenate(picks)], weight=np.concatenate(weights))


def moments(rows: Rows, full: bool = False) -> tuple[float, np.ndarray, np.ndarray]:
    """The total weight, the mean, and the variances or the covariance matrix."""
    weight, totals = rows.total(lambda block: (float(block.weight.sum()), block.weight @ block.X))
    mean = totals / weight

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

    drift, second = (part / weight for part in rows.total(spread))
    second = second - (np.outer(drift, drift) if full else drift**2)
    # Rounding leaves a constant column a trace of variance, which must not be mistaken for signal.
    alive = (np.diag(second) if full else second) > (1e-14 * mean) ** 2
    return weight, mean + drift, second * (np.outer(alive, alive) if full else alive)
