"""The order of the passes."""

import tvm

from fusetune.core.errors import unsupported_operators
from fusetune.fusion.bound_takes import bound_takes
from fusetune.fusion.calls import has_fixed_shape
from fusetune.fusion.fold_batch_norm import fold_batch_norm
from fusetune.fusion.fold_constants import fold_constants
from fusetune.fusion.form_kernels import form_kernels
from fusetune.fusion.fused import FusedGraph
from fusetune.fusion.graph import Graph
from fusetune.fusion.group import group
from fusetune.fusion.slice_splits import slice_splits

REWRITES = (slice_splits, bound_takes, fold_constants, fold_batch_norm)


def fuse(module: tvm.IRModule) -> FusedGraph:
    graph = Graph.from_module(module)
    for rewrite in REWRITES:
        graph = rewrite(graph)
    _require_fixed_shapes(graph)
    return form_kernels(graph, group(graph))


def _require_fixed_shapes(graph: Graph) -> None:
    dynamic = [
        (
            f"{'/'.join(graph.sources[var]) or 'a value'} with a shape known only at run time",
            var.name,
        )
        for var, value in graph.bindings.items()
        if not has_fixed_shape(var.ty) or not isinstance(value, tvm.ir.Call | tvm.ir.TupleGetItem)
    ]
    if dynamic:
        raise unsupported_operators(dynamic)
