"""The sizes of branches, loops, recurrent layers and sequences. A sequence is a list."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from onnx import GraphProto

from fusetune.core.region import Unproved
from fusetune.core.size import least, most
from fusetune.frontends.onnx import control
from fusetune.frontends.onnx.sizes.layout import concat, split_into, squeeze, unsqueeze
from fusetune.frontends.onnx.sizes.scalars import whole
from fusetune.frontends.onnx.sizes.values import (
    Length,
    Open,
    Pointwise,
    Rule,
    Sized,
    Step,
    applied,
    holding,
)

_FOLLOWS_A_RANGE = "is unrolled, and the number of its steps follows a range"


class Unrolled(Unproved):
    """There would be another graph for each size."""


def _trips(step: Step, count: Length) -> int:
    count = count.capacity if isinstance(count, Open) else count
    if count is None:
        return control.MOST_ITERATIONS
    if least(count) != most(count):
        raise Unrolled(f"{step.region.cause} {_FOLLOWS_A_RANGE}")
    return least(count)


def _either(step: Step, a: Any, b: Any) -> Any:
    """Return what is known of a value that the inputs choose."""
    if not isinstance(a, Sized):
        return a and [_either(step, *pair) for pair in zip(a, b, strict=True)]
    if a is b or (a.is_fixed and b.is_fixed and step.entries(a) == step.entries(b)):
        return a
    if any(each.values is not None and not each.is_fixed and each.is_constant for each in (a, b)):
        for number in (*step.entries(a), *step.entries(b)):
            step.region.note(number if isinstance(number, Open) else whole(step, number))
    pairs = zip(a.shape, b.shape, strict=True)
    return a.shaped([m if m == n else _wider(step, m, n) for m, n in pairs])


def _wider(step: Step, m: Length, n: Length) -> Length:
    wider = applied(step.region.maximum, m, n)
    if isinstance(wider, Open):
        return wider
    return wider if step.region.holds(operator.eq, m, n) else Open(wider)


def _if(step: Step, condition: Sized, then_branch: GraphProto, else_branch: GraphProto) -> Any:
    (truth,) = step.entries(condition)
    if isinstance(truth, Open):
        return tuple(_either(step, step.run(then_branch, []), step.run(else_branch, [])))
    return tuple(step.run(then_branch if whole(step, truth) else else_branch, []))


def _stack(step: Step, pieces: Sequence[Sized], axis: int) -> Sized:
    return concat(step, *(unsqueeze(step, each, [axis]) for each in pieces), axis=axis)


def _loop(step: Step, trips: Any, condition: Any, *carried: Any, body: GraphProto) -> Any:
    (limit,) = step.entries(trips) or [control.MOST_ITERATIONS]
    (going,) = step.entries(condition) or [True]
    state, rows, is_open = list(carried), [], isinstance(limit, Open)
    for number in range(min(_trips(step, limit), control.MOST_ITERATIONS)):
        if isinstance(going, Pointwise):
            raise Unrolled(f"{step.region.cause} {_FOLLOWS_A_RANGE}")
        if not going:
            break
        is_open |= isinstance(going, Open)
        again, *results = step.run(body, [holding(number, "int64"), holding(True, "bool"), *state])
        rows.append(results[len(state) :])
        state = _either(step, results[: len(state)], state) if is_open else results[: len(state)]
        going = step.entries(again)[0] if condition else going
    scanned = [_stack(step, each, 0) for each in zip(*rows, strict=True)]
    return *state, *(x.with_length(0, Open(x.shape[0])) if is_open else x for x in scanned)


def _scan(step: Step, *operands: Any, body: GraphProto, num_scan_inputs: int, **how: Any) -> Any:
    if step.opset < 9 and operands[0] is None:
        batch = _trips(step, operands[1].shape[0])
        row = [x.shaped(x.shape[1:]) for x in operands[1:]]
        results = _scan(step, *row, body=body, num_scan_inputs=num_scan_inputs)
        return tuple(x.shaped([batch, *x.shape]) for x in results)
    state, rows = list(operands[:-num_scan_inputs]), []
    axes = how.get("scan_input_axes") or [0] * num_scan_inputs
    scanned = list(zip(operands[-num_scan_inputs:], axes, strict=True))
    items = [squeeze(step, x.with_length(axis, 1), [axis]) for x, axis in scanned]
    for _ in range(_trips(step, scanned[0][0].shape[axes[0]])):
        results = step.run(body, [*state, *items])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    columns = zip(*rows, strict=True)
    places = how.get("scan_output_axes") or [0] * len(rows[0])
    return *state, *(_stack(step, *pair) for pair in zip(columns, places, strict=True))


def _recurrent(step: Step, x: Sized, weight: Sized, recurrent: Sized, *_: Any, **how: Any) -> Any:
    directions, _gates, hidden = recurrent.shape
    steps, batch = x.shape[1::-1] if how.get("layout") else x.shape[:2]
    _trips(step, steps)
    if how.get("layout"):
        return x.shaped([batch, steps, directions, hidden]), *[
            x.shaped([batch, directions, hidden])
        ] * 2
    return x.shaped([steps, directions, batch, hidden]), *[
        x.shaped([directions, batch, hidden])
    ] * 2


def _split_to_sequence(
    step: Step, x: Sized, split: Any = None, axis: int = 0, keepdims: int = 1
) -> Any:
    if not (split and split.rank):
        (size,), length = step.entries(split) or [1], x.shape[axis]
        count = _trips(step, step.region.quotient(length + size - 1, size))
        sizes = [*[size] * (count - 1), length - size * (count - 1)]
        pieces = split_into(step, x, holding(sizes, "int64"), axis)
        return ([each if split or keepdims else squeeze(step, each, [axis]) for each in pieces],)
    return (list(split_into(step, x, split, axis)),)


def _by_position(op: str, step: Step, items: Any, *rest: Any) -> Any:
    """These only move the items of a list, as their converters do."""
    count = 1 if op == "SequenceInsert" else 0
    positions = [step.fixed(each) for each in rest[count:] if each]
    return control.CONVERTERS[op](items, *rest[:count], *positions)


RULES: dict[str, Rule] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _recurrent),
    "Identity": lambda step, x: (x,),
    "Optional": lambda step, value=None, **_: (value,),
    "OptionalHasElement": lambda step, optional=None: holding(optional is not None, "bool"),
    "OptionalGetElement": lambda step, optional: (optional,),
    "SequenceEmpty": lambda step, **_: ([],),
    "SequenceConstruct": lambda step, *items: (list(items),),
    "SplitToSequence": _split_to_sequence,
    **{f"Sequence{op}": partial(_by_position, f"Sequence{op}") for op in ("Insert", "Erase", "At")},
    "SequenceLength": lambda step, items: holding(len(items), "int64"),
    "ConcatFromSequence": lambda step, items, axis, new_axis=0: (
        _stack(step, items, axis) if new_axis else concat(step, *items, axis=axis)
    ),
}
