"""Asks the families which of them a call belongs to."""

from __future__ import annotations

from collections.abc import Container

from fusetune.core import families
from fusetune.core.families import rows
from fusetune.core.families.family import Anchor, Family
from fusetune.frontends.plain_calls import as_operator, operator_name
from fusetune.fusion.ir.calls import Call, dtype_of, is_tensor, op_name, operands, shape_of
from fusetune.fusion.ir.graph import Graph


def recognize(
    graph: Graph, call: Call, among: Container[type[Family]] = families.FAMILIES
) -> Anchor | None:
    """Families take only float32 tensors that are not empty. The generic one has the rest."""
    if op_name(call) is None or not is_tensor(call):
        return None
    if not families.may_recognize(operator_name(call, graph.functions)):
        return None
    tensors = [call, *operands(call)]
    if any(dtype_of(tensor) != "float32" or 0 in shape_of(tensor) for tensor in tensors):
        return None
    return families.recognize(as_operator(call, graph.functions), among)


def row_axes(call: Call) -> tuple[int, ...]:
    """Return the axes that a softmax, a norm or a reduction runs over."""
    return rows.row_axes(as_operator(call, {}))
