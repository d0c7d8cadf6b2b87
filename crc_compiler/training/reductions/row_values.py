"""Binding: the spec's parameters become numbers, and each row gets its own values and its class's weight."""

from __future__ import annotations

import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from crc_compiler.arrays import Array, filled
from crc_compiler.data import blocks
from crc_compiler.data.inputs import as_numbers, in_memory
from crc_compiler.data.rows import Block, Rows
from crc_compiler.derivation.derivations import derive
from crc_compiler.errors import BadValue, CRCWarning, DataError
from crc_compiler.language.binding import ParameterBinder, Setting, Values
from crc_compiler.language.checked import CheckedSpec
from crc_compiler.language.preconditions import blaming_values
from crc_compiler.symbolic.risk.laws import Samples
from crc_compiler.training.measurement.variances import needs_array, without_void_bars
from crc_compiler.training.plan import Plan, Reduction


class Binding(Reduction):
    """It also drops the rows of weight 0."""

    @classmethod
    def accepts(cls, plan: Plan) -> bool:
        return True

    @classmethod
    def apply(cls, plan: Plan) -> Plan:
        spec, rows = plan.spec, plan.rows
        stand_ins = blocks.stand_ins(rows, list(plan.in_chunks)) if plan.in_chunks else {}
        binder = _binder(plan, stand_ins)
        with numbering_rows(rows, ChainMap(stand_ins, binder.values)), blaming_values():
            values = binder.bind(spec.inputs)
            _mention_mean(spec, values)
        for name in spec.noise_statistics:
            _ = plan.fields[name]  # which records it for the analyses
        per = {name: how for name, how in binder.per.items() if name in {s.name for s in spec.inputs}}
        own = {
            name: ("class", binder.by_class[name]) if name in binder.by_class else ("row", values[name])
            for name in per.keys() - stand_ins.keys()
        }
        fields = plan.row_fields if rows.distributed else {}
        for name, (how, _) in own.items():
            if rows.distributed and how == "row" and name not in fields:
                raise needs_array(name)
        if (plan.class_factors != 1).any():
            rows = rows.changed(partial(_weighted_by_class, plan.class_factors))
        rows = rows.changed(partial(_attached, own, fields))
        if spec.loss_argument == "score":
            rows = rows.changed(_without_offset)
        if not rows.distributed:
            values |= _examples({name: rows.whole.values[name] for name, how in per.items() if how == "row"})
        values = {name: value for name, value in values.items() if not sparse.issparse(value)}
        return plan.reduced(cls(), task=replace(plan.task, values=values, per=per), rows=rows)


def _binder(plan: Plan, stand_ins: Values) -> ParameterBinder:
    given = plan.given | without_void_bars(plan.spec, plan.dataset.per_row) | stand_ins
    given = {name: in_memory(as_numbers(value, f"'{name}'")) for name, value in given.items()}
    labels = None if plan.classes is None else plan.classes.tolist()
    kinds = (
        np.arange(blocks.STAND_INS) % len(labels or [0]) if plan.rows.distributed else plan.rows.whole.label
    )
    features = plan.dataset.features
    setting = Setting(features.count, features.names, len(kinds), labels, plan.fields, kinds)
    return ParameterBinder(plan.spec, given, setting)


@contextmanager
def numbering_rows(rows: Rows, values: Mapping[str, Array]) -> Iterator[None]:
    """A bad value is found among some of the rows, or their stand-ins. This gives it its row in the data."""
    try:
        yield
    except BadValue as bad:
        own: Any = values.get(bad.cell.name or "")
        if rows.distributed:
            is_known = isinstance(own, np.ndarray) and own.ndim == 2 and bad.cell.entry is not None
            found = rows.total(partial(_rows_like, bad, own)) if is_known else []
        else:
            is_one_a_row = np.shape(own)[:1] in ((), (rows.count,))
            found = rows.whole.index[bad.cell.row : bad.cell.row + 1].tolist() if is_one_a_row else []
        raise bad.in_row(min(found)) if found else DataError(bad.problem) from None


def _rows_like(bad: BadValue, stand_ins: Array, block: Block) -> list[int]:
    """The block's first row that holds the bad value."""
    cell = bad.cell
    if cell.name not in block.values:
        return []
    held, wrong = block.values[cell.name][:, cell.entry], stand_ins[cell.row, cell.entry]
    same = np.isclose(held, wrong, rtol=0, atol=0, equal_nan=True)
    return block.index[same][:1].tolist()


def _examples(by_row: dict[str, Any]) -> Values:
    """The rows' values; if any are sparse, only one row and the extremes, which are enough to derive with."""
    if not any(map(sparse.issparse, by_row.values())):
        return by_row

    def few(value: Any) -> Array:
        ends = [filled(end).reshape(1, *value.shape[1:]) for end in (value.min(axis=0), value.max(axis=0))]
        return np.concatenate([filled(value[:1]), *ends])

    return {name: few(value) for name, value in by_row.items()}


def _without_offset(block: Block) -> Block:
    return replace(block, offset=np.zeros(len(block)))


def _weighted_by_class(factors: Array, block: Block) -> Block:
    return replace(block, weight=block.weight * factors[block.label])


def _attached(own: dict[str, tuple[str, Array]], fields: Mapping[str, Any], block: Block) -> Block:
    """The block with its rows' own values, less the rows of weight 0, which impose nothing."""
    values = {}
    for name, (how, value) in own.items():
        if name in fields:
            values[name] = fields[name](block)
        else:
            values[name] = value[block.label] if how == "class" else value
    block = replace(block, values=block.values | values)
    return block if block.weight.all() else block[block.weight > 0]


def _mention_mean(spec: CheckedSpec, values: Values) -> None:
    if not isinstance(spec.law, Samples) or not spec.uncertainty.is_random:
        return
    bound = derive(spec).laws.at(values)
    evaluator, law = bound.evaluator(), bound.derived
    draws, chances = evaluator.value(law.arguments[0]), evaluator.value(law.probabilities)[:, :, None]
    mean = (chances * draws).sum(axis=1)
    spread = np.sqrt((chances * (draws - mean[:, None]) ** 2).sum(axis=1))
    excess = np.abs(mean) - 0.1 * spread - 1e-12
    if (excess > 0).any():
        row, feature = np.unravel_index(excess.argmax(), excess.shape)
        message = (
            f"the noise samples were centred: feature {feature} had the mean {mean[row, feature]:.3g}, "
            f"against a spread of {spread[row, feature]:.3g}; "
            "if that is a real bias, subtract it from the data"
        )
        warnings.warn(message, CRCWarning, stacklevel=2)
