"""A scan of fixed length, written out step by step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.scan.op import Scan

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.expr import Expr
from pymc_bma.lowering.indexing import VaryingShape, fixed


def _row(x: Expr, index: int) -> Expr:
    width = x.size // x.shape[0]
    return sh.take(x, index * width + sh.positions(x.shape[1:]))


def _stacked(rows: Sequence[Expr]) -> Expr:
    return sh.reshape(sh.join(rows), (len(rows), *rows[0].shape))


def unroll(op: Scan, inputs: list[Any], step: Callable[[list[Any]], list[Any]]) -> list[Any]:
    """The scan's outputs. `step` gives the inner graph's outputs from its inputs."""
    info, steps = op.info, int(fixed(inputs[0]))
    if info.as_while or info.n_mit_mot or not steps:
        raise VaryingShape
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    buffers = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
    histories = [[_row(x, i) for i in range(-min(lags))] for x, lags in zip(buffers, taps)]
    histories += [[] for _ in range(info.n_nit_sot)]
    carried = op.outer_untraced_sit_sot(inputs)
    for time in range(steps):
        current = [_row(sequence, time) for sequence in op.outer_seqs(inputs)]
        past = [history[lag] for history, lags in zip(histories, taps) for lag in lags]
        results = step([*current, *past, *carried, *op.outer_non_seqs(inputs)])
        for history, result in zip(histories, results):
            history.append(result)
        carried = results[len(histories) :]
    lengths = [x.shape[0] for x in buffers] + [int(fixed(n)) for n in op.outer_nitsot(inputs)]
    if np.any([length > len(history) for history, length in zip(histories, lengths)]):
        raise VaryingShape
    return [*(_stacked(history[-length:]) for history, length in zip(histories, lengths)), *carried]
