"""Standardisation. The rows and the noise keep their units; the penalty and the kernel see (x − mean)/std."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from crc_compiler.errors import DataError
from crc_compiler.training.plan import Plan, Reduction
from crc_compiler.training.reductions.true_rows import Conditioning


class Standardisation(Reduction):
    """Since the weights stay in the data's units, there is nothing to invert."""

    @classmethod
    def accepts(cls, plan: Plan) -> bool:
        measured = plan.find(Conditioning)
        return bool(plan.options.standardize or (measured and measured.measurement.standardised))

    @classmethod
    def apply(cls, plan: Plan) -> Plan:
        if plan.spec.is_precomputed:
            raise DataError(
                "a precomputed kernel cannot be standardised; standardise the features before you compute it"
            )
        deviation, mean = plan.fields["data.std"][0], plan.fields["data.mean"][0]
        scaling = mean * plan.spec.intercept, np.where(deviation > 0, deviation, 1.0)
        return plan.reduced(cls(), task=replace(plan.task, scaling=scaling))
