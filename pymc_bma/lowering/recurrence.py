"""A scan of fixed length, translated to a loop if it is long, and otherwise unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.scan.op import Scan

from pymc_bma.arrays import shapes as sh
from pymc_bma.arrays.algebra import cast
from pymc_bma.arrays.expr import Expr, constant, in_order, placeholder
from pymc_bma.arrays.loop import loop
from pymc_bma.arrays.program import example_of
from pymc_bma.lowering.indexing import VaryingShape, fixed
from pymc_bma.lowering.routines import RandomDraw, RejectionSampler

type Step = Callable[[list[Any]], list[Any]]

_WIDE, _MOST_UNROLLED = 24, 10_000
"""A state this wide, as of many subjects, is unrolled unless that takes over so many operations.
A loop's gradient copies the state several times at each step, which makes it four times slower."""


def _row(x: Expr, index: int) -> Expr:
    width = x.size // x.shape[0]
    return sh.take(x, index * width + sh.positions(x.shape[1:]))


def _stacked(rows: Sequence[Expr]) -> Expr:
    return sh.reshape(sh.join(rows), (len(rows), *rows[0].shape))


def unroll(op: Scan, inputs: list[Any], step: Step) -> list[Any]:
    """The scan's outputs. `step` gives the inner graph's outputs from its inputs."""
    info, steps = op.info, int(fixed(inputs[0]))
    if info.as_while or info.n_mit_mot or (info.n_nit_sot and not steps):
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
    if any(length > len(history) for history, length in zip(histories, lengths)):
        raise VaryingShape
    return [*(_stacked(history[-length:]) for history, length in zip(histories, lengths)), *carried]


def as_loop(op: Scan, inputs: list[Any], step: Step) -> list[Expr] | None:
    """The scan's outputs from one translation of its step, or None if it should be unrolled.

    Whatever `step` gives beyond the inner graph's outputs is returned too, for every step.
    """
    info, steps = op.info, int(fixed(inputs[0]))
    is_plain = all(isinstance(x, Expr) and x.size and x.dtype.kind != "c" for x in inputs)
    # From about 64 steps on, unrolling a scan takes longer than a small fit does.
    if info.as_while or info.n_mit_mot or steps < 64 or not is_plain:
        return None
    taps = [*info.mit_sot_in_slices, *info.sit_sot_in_slices]
    buffers = [*op.outer_mitsot(inputs), *op.outer_sitsot(inputs)]
    windows = [_rows(x, 0, -min(lags)) for x, lags in zip(buffers, taps)]
    lengths = [x.shape[0] for x in buffers] + [int(fixed(n)) for n in op.outer_nitsot(inputs)]
    spare = [n - steps for n in lengths]
    if (
        all(x.is_constant for x in inputs)
        or spare != [w.shape[0] for w in windows] + [0] * info.n_nit_sot
    ):
        return None
    # The loop's state is each output's latest values. Its row is each sequence's present entry.
    states = [*windows, *op.outer_untraced_sit_sot(inputs)]
    sequences = [_rows(x, 0, steps) for x in op.outer_seqs(inputs)]
    start = _packed(states)
    columns = [sh.reshape(cast(x, float), (steps, x.size // steps)) for x in sequences]
    rows = sh.concatenate(columns or [constant(np.zeros((steps, 1)))], 1)
    state, row = placeholder(example_of(start)), placeholder(example_of(_row(rows, 0)))
    before, current = _unpacked(state, states), _unpacked(row, [_row(x, 0) for x in sequences])
    past = [_row(x, x.shape[0] + lag) for x, lags in zip(before, taps) for lag in lags]
    try:
        results = step([*current, *past, *before[len(taps) :], *op.outer_non_seqs(inputs)])
    except VaryingShape:
        return None
    inner = list(in_order(results, set(inputs).__contains__))
    if any(map(_needs_unrolling, inner)):
        return None
    if state.size >= _WIDE and steps * len(inner) <= _MOST_UNROLLED:
        return None
    carried = slice(len(lengths), len(op.inner_outputs))
    shifted = [
        sh.join([_rows(x, 1, x.shape[0]), new]) for x, new in zip(before[: len(taps)], results)
    ]
    after = [*shifted, *results[carried]]
    if [x.size for x in after] != [x.size for x in states]:
        return None
    table = loop(start, rows, state, row, _packed([*after, *results]))
    if table is None:
        return None
    outputs = _unpacked(table, [*after, *results])[len(after) :]
    outputs[: len(taps)] = [sh.concatenate(pair, 0) for pair in zip(windows, outputs)]
    outputs[carried] = [_row(x, steps - 1) for x in outputs[carried]]
    return outputs


def _needs_unrolling(x: Expr) -> bool:
    if x.op != "routine":
        return False
    return x.param.per_point or x.param.solver or isinstance(x.param, RandomDraw | RejectionSampler)


def _rows(x: Expr, start: int, stop: int) -> Expr:
    return sh.take(x, sh.positions(x.shape)[start:stop])


def _packed(parts: Sequence[Expr]) -> Expr:
    return sh.join([*(cast(part, float) for part in parts), constant(np.zeros(0))])


def _unpacked(x: Expr, like: Sequence[Expr]) -> list[Expr]:
    """Along the last axis, parts with the shapes and types of those in `like`."""
    places, ends = sh.positions(x.shape), np.cumsum([part.size for part in like], dtype=int)
    return [
        cast(
            sh.take(x, places[..., end - part.size : end].reshape(x.shape[:-1] + part.shape)),
            part.dtype,
        )
        for part, end in zip(like, ends)
    ]
