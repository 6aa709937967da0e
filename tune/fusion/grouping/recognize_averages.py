"""Recognises an average of bytes, whose pool then widens them as it reads."""

from __future__ import annotations

from dataclasses import replace

from fusetune.core.arrays import BYTES
from fusetune.core.families import FAMILIES
from fusetune.fusion.grouping.heads import Head, head_of_call
from fusetune.fusion.ir.anchors import is_plain_average
from fusetune.fusion.ir.graph import Graph
from fusetune.operators.calls import Var, dtype_of, op_name


def recognize_average(graph: Graph, var: Var) -> Head | None:
    wide = next(iter(graph.reads[var]), None)
    cast = graph.producer(wide)
    if op_name(cast) != "astype" or dtype_of(cast.args[0]) not in BYTES:
        return None
    if graph.sole_consumer(wide) is None or not is_plain_average(graph, graph.bindings[var]):
        return None
    head = head_of_call(graph, var, FAMILIES)
    image = replace(head.inputs[0], value=cast.args[0], uses=((wide, 0),))
    return replace(head, members=(wide, var), inputs=(image,))
