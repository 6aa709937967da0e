"""ONNX's branches, loops, sequences and optionals.

A module runs one fixed graph, so a loop is unrolled. Where the inputs choose a branch, both run.

A sequence is a list of tensors, so each converter here returns its outputs as a tuple. An optional
is its element, or None.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import GraphProto

from fusetune.core.errors import data_dependent
from fusetune.core.region import are_equal, unrolled
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import shapes
from fusetune.frontends.algebra.converters import Converter, convert, integer, integers
from fusetune.frontends.algebra.lengths import with_length
from fusetune.frontends.algebra.live_shapes import chosen, is_live_on, joined
from fusetune.frontends.algebra.symbols import bounds, entries, settled
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.algebra.trace import CURRENT, Branch
from fusetune.frontends.onnx.converters.node import Node
from fusetune.frontends.onnx.precision import like

MOST_ITERATIONS = 4096


def _guarded(taken: Tensor, node: Node, graph: GraphProto, operands: Sequence[Any]) -> list[Any]:
    """Compute a subgraph whatever `taken` is. What it requires holds only where `taken` does."""
    requirements, branches = CURRENT.get().requirements, CURRENT.get().branches
    first, inner, results = len(requirements), len(branches), node.run(graph, operands)
    if taken.array is None:
        branches[inner:] = [
            replace(each, conditions=(taken.expr, *each.conditions)) for each in branches[inner:]
        ]
    requirements[first:] = [
        replace(each, values=el.where(taken, each.values, max(each.low, 0)))
        for each in requirements[first:]
    ]
    return results


def _either(condition: Tensor, a: Any, b: Any) -> Any:
    if condition.array is not None:
        return a if condition.array else b
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return like(chosen(condition, a, b), a)
    if not (isinstance(a, list) and isinstance(b, list) and len(a) == len(b)):
        raise data_dependent(f"at {CURRENT.get().label}")
    return [_either(condition, *pair) for pair in zip(a, b, strict=True)]


def _if(
    condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto, node: Node
) -> Sequence[Any]:
    if (condition := _decided(condition.reshape([]))).array is not None:
        return tuple(node.run(then_branch if condition.array else else_branch, []))
    trace, results = CURRENT.get(), []
    sides = {"then": (condition, then_branch), "else": (el.invert(condition), else_branch)}
    for side, (taken, graph) in sides.items():
        results.append(_guarded(taken, node, graph, []))
        trace.branches.append(Branch(f"the {side}_branch of {trace.label}", (taken.expr,)))
    return tuple(_either(condition, *results))


def _decided(condition: Tensor) -> Tensor:
    holds = condition.formula
    return condition if holds is None else Tensor(not are_equal(holds, 0))


def _stacked(pieces: Sequence[Tensor], axis: int) -> Tensor:
    return like(shapes.stack(pieces, axis), pieces[0])


def _loop(
    trips: Tensor | None, condition: Tensor | None, *carried: Any, body: GraphProto, node: Node
) -> Sequence[Any]:
    """Where the inputs decide the end, every trip up to the limit runs, used or not."""
    limit = entries(trips)[0] if trips else Tensor(np.iinfo(np.int64).max)
    limit = Tensor(unrolled(limit.formula)) if limit.formula is not None else limit
    most, made = bounds(limit)[1], Tensor(np.int64(0))
    state, rows, going = list(carried), [], (condition or Tensor(True)).reshape([])
    for number in range(most):
        going = _decided(_either(going, settled(el.greater(limit, number)), Tensor(False)))
        if going.array is not None and not going.array:
            break
        if going.array is None and most > MOST_ITERATIONS:
            raise data_dependent(f"at {CURRENT.get().label}")
        if number == MOST_ITERATIONS:
            raise ValueError(f"loops are unrolled, and this has over {MOST_ITERATIONS} iterations")
        operands = [Tensor(np.int64(number)), Tensor(True), *state]
        again, *results = _guarded(going, node, body, operands)
        state, made = _either(going, results[: len(state)], state), made + going.astype("int64")
        rows.append(results[len(state) :])
        going = _either(going, again.reshape([]), Tensor(False)) if condition else going
    scanned = [_stacked(each, 0) for each in zip(*rows, strict=True)]
    if made.array is None:
        scanned = [like(with_length(each, 0, made), each) for each in scanned]
    return *state, *scanned


def _scan(
    *operands: Tensor,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Node,
) -> Sequence[Tensor]:
    def nth(values: Sequence[int], i: int) -> int:
        return values[i] if values else 0

    state, rows = list(operands[:-num_scan_inputs]), []
    scanned = [
        shapes.flip(x.move(nth(scan_input_axes, i), 0), [0] * nth(scan_input_directions, i))
        for i, x in enumerate(operands[-num_scan_inputs:])
    ]
    if any(is_live_on(each, 0) for each in scanned):
        raise data_dependent(f"at {CURRENT.get().label}")
    for step in range(unrolled(scanned[0].shape[0])):
        pairs = zip(scanned, operands[-num_scan_inputs:], strict=True)
        items = [like(shapes.select(x, 0, step), given) for x, given in pairs]
        results = node.run(body, [*state, *items])
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return *state, *(
        _stacked(each[:: 1 - 2 * nth(scan_output_directions, i)], nth(scan_output_axes, i))
        for i, each in enumerate(zip(*rows, strict=True))
    )


def _scan_by_opset(*operands: Any, node: Node, **attributes: Any) -> Sequence[Tensor]:
    """In opset 8, the lengths come first, and each other operand has an axis for the batch."""
    if node.opset > 8:
        return tuple(convert(_scan, operands, attributes, node))
    if operands[0] is not None:
        raise ValueError("its sequence_lens are not supported; export the model with a later opset")
    attributes["scan_input_directions"] = attributes.pop("directions", ())
    rows = [
        convert(_scan, [shapes.select(x, 0, row) for x in operands[1:]], attributes, node)
        for row in range(operands[1].shape[0])
    ]
    return [_stacked(each, 0) for each in zip(*rows, strict=True)]


def _element(optional: Any) -> Sequence[Any]:
    if optional is None:
        raise ValueError("its optional is empty")
    return (optional,)


def _split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Sequence[Any]:
    if split and split.rank:
        return (shapes.split(x, integers(split, "split"), axis),)
    if is_live_on(x, axis):
        raise data_dependent(f"at {CURRENT.get().label}")
    pieces = shapes.chunks(x, integer(split, "split") if split else 1, axis)
    return (pieces if split or keepdims else [shapes.squeeze(each, [axis]) for each in pieces],)


def _insert(items: list[Tensor], item: Tensor, position: Tensor | None = None) -> Sequence[Any]:
    at = integer(position, "position") if position else len(items)
    return ([*items[:at], item, *items[at:]],)


def _erase(items: list[Tensor], position: Tensor | None = None) -> Sequence[Any]:
    kept = list(items)
    del kept[integer(position, "position") if position else -1]
    return (kept,)


CONVERTERS: dict[str, Converter] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan_by_opset,
    "Optional": lambda value=None, *, type=None: (value,),
    "OptionalHasElement": lambda optional=None: Tensor(optional is not None),
    "OptionalGetElement": _element,
    "SequenceEmpty": lambda *, dtype=1: ([],),
    "SequenceConstruct": lambda *items: (list(items),),
    "SplitToSequence": _split_to_sequence,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": lambda items, position: items[integer(position, "position")],
    "SequenceLength": lambda items: Tensor(np.int64(len(items))),
    "ConcatFromSequence": lambda items, *, axis, new_axis=0: (shapes.stack if new_axis else joined)(
        items, axis
    ),
}
