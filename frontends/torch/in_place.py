"""Keeps the strides of an in-place operator's target when torch makes a program functional."""

from __future__ import annotations

import copy

import torch
from torch import fx
from torch.export import ExportedProgram


def _may_lose_strides(node: fx.Node) -> bool:
    op, target = node.target, node.args[0] if node.args else None
    if not isinstance(op, torch._ops.OpOverload) or not isinstance(target, fx.Node):
        return False
    fake, alias = target.meta.get("val"), op._schema.arguments[0].alias_info
    writes_values = bool(alias and alias.is_write) and torch.Tag.inplace_view not in op.tags
    return writes_values and isinstance(fake, torch.Tensor) and not fake.is_contiguous()


def with_strides_kept(program: ExportedProgram) -> ExportedProgram | None:
    """Return a copy in which such an operator works on a clone, or None if there is none.

    The functional form of `masked_fill_`, for one, is contiguous, and a later view of it may then
    be illegal. That of `copy_` has its target's strides.
    """
    if not any(map(_may_lose_strides, program.graph.nodes)):
        return None
    program = copy.deepcopy(program)
    graph, aten = program.graph, torch.ops.aten
    for node in list(filter(_may_lose_strides, graph.nodes)):
        target = node.all_input_nodes[0]
        with graph.inserting_before(node):
            clone = graph.call_function(aten.clone.default, (target,))
            written = graph.call_function(node.target, (clone, *node.args[1:]), node.kwargs)
        clone.meta, written.meta = dict(node.meta), dict(node.meta)
        node.target, node.args, node.kwargs = aten.copy_.default, (target, written), {}
    program.graph_module.recompile()
    return program
