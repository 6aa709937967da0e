"""Has products and look-ups read their deferred matrices as panels of words."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from tvm import relax, te, tirx

from fusetune.core.families.packed import PackedMatmul
from fusetune.core.matrix import Matrix
from fusetune.core.words import PANEL
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.operators.calls import Call, Expr, Var, op_name
from fusetune.operators.family_references import stating
from fusetune.operators.kernels import call_kernel
from fusetune.schedules.words import weight_at

_LOOK_UP = "look_up_packed"


def pack_weights(graph: Graph) -> Graph:
    builder = relax.BlockBuilder()

    def rule(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
        if op_name(call) == "matmul" and (matrix := rewriter.matrix(call.args[1])):
            family = PackedMatmul(matrix.form.name, -matrix.shape[1] % PANEL)
            panels = rewriter.defer(matrix, call.args[1:], matrix.panels_shape)
            return rewriter.emit(
                stating(family, [call.args[0], panels], var.ty), graph.sources[var]
            )
        if op_name(call) == "take" and (matrix := rewriter.matrix(call.args[0])):
            panels = rewriter.defer(matrix, call.args[:1], matrix.panels_shape)
            rows = _look_up(builder, matrix, panels, call.args[1], str(call.attrs.mode))
            return rewriter.emit(rows, graph.sources[var])
        return None

    packed = rewrite(graph, rule)
    return replace(packed, functions={**graph.functions, **dict(builder.get().functions)})


def _look_up(builder: Any, table: Matrix, panels: Var, indices: Expr, mode: str) -> Call:
    attrs = {"stored": table.form.name, "shape": list(table.shape), "mode": mode}
    define = partial(_rows, table=table, mode=mode)
    return call_kernel(builder, _LOOK_UP, define, [panels, indices], attrs)


def _rows(panels: Any, indices: Any, table: Matrix, mode: str) -> Any:
    count, depth = table.shape

    def element(*place: Any) -> Any:
        index = indices[place[:-1]].astype("int64")
        row = index % count if mode == "wrap" else tirx.min(tirx.max(index, 0), count - 1)
        return weight_at(
            table.form, lambda word: panels(row // PANEL, word, row % PANEL), place[-1]
        )

    return te.compute((*indices.shape, depth), element, name=_LOOK_UP)
