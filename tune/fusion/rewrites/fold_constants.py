"""Computes at build time whatever does not depend on the inputs' values."""

from __future__ import annotations

import numpy as np
import tvm
from tvm import relax

from fusetune.core.region import current
from fusetune.core.view import View
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, constant, is_constant, op_name, value_of
from fusetune.operators.views import apply_view, is_view
from fusetune.tir.definitions import define_operators
from fusetune.tir.machine_arithmetic import with_machine_arithmetic
from fusetune.tir.sizes import has_known_shape, sizes_in


def fold_constants(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    name = op_name(call)
    if name == "shape_of" and has_known_shape(call.args[0].ty):
        return call.args[0].ty.shape
    if name is None or not has_known_shape(var.ty):
        return None
    if name == "astype" and calls.dtype_of(var) == calls.dtype_of(call.args[0]):
        return call.args[0]
    if _follows_sizes(rewriter.original, call):
        return None
    if name in ("zeros", "zeros_like", "ones", "ones_like"):
        return constant(np.full(calls.shape_of(var), name.startswith("ones"), calls.dtype_of(var)))
    if name in ("full", "full_like") and is_constant(call.args[1]):
        full = np.full(calls.shape_of(var), value_of(call.args[1]), calls.dtype_of(var))
        return rewriter.derive(full, call.args[1:2])
    if name == "shape_to_tensor" and isinstance(call.args[0], relax.ShapeExpr):
        return constant(np.array([int(size) for size in call.args[0].values], np.int64))
    if not all(map(is_constant, calls.operands(call))):
        return None
    # Every linear layer transposes its weights, and TVM would compile a function for each.
    if is_view(call):
        array = value_of(call.args[0])
        view = apply_view(call, View.dense(array.shape))
        assert view is not None
        return rewriter.derive(view.gather(array), call.args[:1])
    folded = _fold_by_tvm(rewriter.original.extract([], [(var, call)]))
    if folded is None:
        return None
    return calls.map_operands(folded, lambda x: rewriter.derive(value_of(x), calls.operands(call)))


def _follows_sizes(graph: Graph, call: Expr) -> bool:
    if not current().box:
        return False
    callee = graph.functions[call.args[0]] if op_name(call) == "call_tir" else None
    return bool(sizes_in([call, call.ty, callee]))


def _fold_by_tvm(module: tvm.IRModule) -> Expr | None:
    defined = with_machine_arithmetic(define_operators(module))
    folded = Graph.from_module(relax.transform.FoldConstant()(defined))
    if folded.bindings:
        return None
    is_tuple = isinstance(module["main"].ret_ty, tvm.ir.TupleType)
    return relax.Tuple(list(folded.outputs)) if is_tuple else folded.outputs[0]
