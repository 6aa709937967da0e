"""Turns a nearest-neighbour enlargement by whole factors into views, which repeat each pixel."""

from __future__ import annotations

from fusetune.core.size import exact_quotient
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.reasons import Cause
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, dtype_of, op_name, shape_of
from fusetune.tir.sizes import has_known_shape

# The coordinates and roundings under which output i reads input i // factor.
_CENTRED = ("", "round", "round_prefer_floor", "round_prefer_ceil")
_REPEATING = {"asymmetric": ("", "floor"), "half_pixel": _CENTRED, "pytorch_half_pixel": _CENTRED}


def view_resizes(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    op = op_name(call)
    if op not in ("resize1d", "resize2d", "resize3d") or not has_known_shape(var.ty):
        return None
    attrs, image = call.attrs, call.args[0]
    pairs = list(zip(shape_of(image), shape_of(var), strict=True))
    roundings = _REPEATING.get(attrs.coordinate_transformation_mode, ())
    is_repeating = attrs.method == "nearest_neighbor" and attrs.rounding_method in roundings
    is_whole = all(old and isinstance(exact_quotient(new, old), int) for old, new in pairs)
    if not is_repeating or not is_whole or dtype_of(image) != dtype_of(var):
        reason = Cause.INTERPOLATES(
            "only a nearest-neighbour resize by whole factors can be a read map"
        )
        rewriter.refuse("resize", [str(op)], reason)
        return None
    spread = rewriter.emit(calls.reshaped(image, [n for old, _ in pairs for n in (old, 1)]))
    shape = [n for old, new in pairs for n in (old, new // old)]
    repeated = rewriter.emit(calls.broadcast(spread, shape), [str(op)])
    return rewriter.emit(calls.reshaped(repeated, shape_of(var)))
