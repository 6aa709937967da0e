"""The operators that a fused function's anchor stands for: one call, or a recognised subgraph."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fusetune.core.arrays import BYTES
from fusetune.core.families.family import Anchor, Family
from fusetune.core.view import View
from fusetune.core.workload import Step
from fusetune.fusion.ir.anchors import recognize
from fusetune.fusion.ir.epilogues import to_prologue
from fusetune.fusion.ir.graph import Graph
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, shape_of
from fusetune.operators.plain_calls import as_generic

Use = tuple[Var, int]
"""A binding, and the position of one of its operands."""


@dataclass(frozen=True)
class Input:
    """One operand of the kernel. `adapt` turns the value's map into the one the family takes."""

    value: Expr
    uses: tuple[Use, ...]
    adapt: Callable[[View], View | None] = lambda view: view


@dataclass(frozen=True)
class Head:
    """`members` are in order, and only the last one's value is read outside them."""

    anchor: Anchor
    members: tuple[Var, ...]
    inputs: tuple[Input, ...]
    prologue: tuple[Step, ...] = ()
    label: tuple[str, ...] = ()
    """What the members were recognised as, to follow their own names."""

    @property
    def result(self) -> Var:
        return self.members[-1]


def uses_of(graph: Graph, members: Iterable[Var], value: Expr) -> tuple[Use, ...]:
    return tuple(
        (var, position)
        for var in members
        for position, operand in enumerate(graph.reads[var])
        if operand.same_as(value)
    )


def head_of_call(graph: Graph, var: Var, families: Container[type[Family]]) -> Head:
    call = graph.bindings[var]
    shape = shape_of(var) if calls.is_tensor(var) else ()
    anchor = recognize(graph, call, families) or Anchor(as_generic(call, graph.functions), shape)

    def adapt(position: int, view: View) -> View | None:
        if anchor.plain_strides and any(len(axis) > 1 for axis in view.axes):
            return None
        return anchor.read(position, view)

    inputs = (
        Input(value, ((var, position),), partial(adapt, position))
        for position, value in enumerate(calls.operands(call))
    )
    return Head(anchor, (var,), tuple(inputs))


def with_prologue(graph: Graph, head: Head, region: Sequence[Var]) -> Head | None:
    """Return a head over rows that computes its first operand itself, by the steps of `region`."""
    shape = shape_of(region[-1])
    read = (each for var in region for each in graph.reads[var])
    whole = (
        v
        for v in read
        if v not in region and shape_of(v) == shape and calls.dtype_of(v) in ("float32", *BYTES)
    )
    if (start := next((v for v in whole if not calls.is_scalar(v)), None)) is None:
        return None
    steps, others = to_prologue(graph, start, region)
    first, *rest = (
        Input(value, uses_of(graph, region, value), lambda view: view.broadcast(shape))
        for value in (start, *(value for value, _ in others))
    )
    inputs = (first, *head.inputs[1:], *rest)
    return replace(head, members=(*region, *head.members), inputs=inputs, prologue=steps)
