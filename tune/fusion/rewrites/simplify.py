"""Spells each operator in the one way that later passes look for. No value changes."""

from __future__ import annotations

import numpy as np
from tvm import relax

from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, is_constant, op_name, shape_of, value_of
from fusetune.operators.views import is_reshape


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    op = op_name(call)
    if op is None or not calls.has_fixed_shape(var.ty):
        return None
    if not all(calls.has_fixed_shape(each.ty) for each in calls.operands(call)):
        return None
    if op == "split":
        return call.args[0] if calls.is_tensor(var) else _slices(rewriter, var, call)
    if op == "take" and calls.is_scalar(call.args[1]) and call.attrs.axis is not None:
        return _selection(rewriter, var, call)
    if op == "stack":
        axis = int(call.attrs.axis or 0) % len(shape_of(var))
        pieces = [rewriter.emit(relax.op.expand_dims(each, axis)) for each in calls.operands(call)]
        return rewriter.emit(relax.op.concat(pieces, axis), ["stack"])
    if is_reshape(call) or op == "broadcast_to":
        return call.args[0] if shape_of(call.args[0]) == shape_of(var) else None
    return _elementwise(rewriter, var, call) if is_elementwise(call) else None


def _slices(rewriter: Rewriter, var: Var, call: Call) -> Expr:
    axis, start, pieces = call.attrs.axis, 0, []
    for piece in var.ty.fields:
        stop = start + int(piece.shape.values[axis])
        sliced = relax.op.strided_slice(call.args[0], [axis], [start], [stop])
        pieces.append(rewriter.emit(sliced, ["split"]))
        start = stop
    return relax.Tuple(pieces)


def _selection(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    """A look-up of one constant index is a slice."""
    table, index = call.args[0], int(value_of(call.args[1]).item())
    axis = int(call.attrs.axis) % len(shape_of(table))
    length = shape_of(table)[axis]
    if not (0 if call.attrs.mode in ("clip", "nan") else -length) <= index < length:
        return None
    sliced = relax.op.strided_slice(table, [axis], [index % length], [index % length + 1])
    return rewriter.emit(relax.op.reshape(rewriter.emit(sliced, ["take"]), shape_of(var)))


def _elementwise(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    op, args, sources = op_name(call), list(call.args), rewriter.original.sources[var]
    is_square = op == "multiply" and args[0].same_as(args[1])
    if op == "power" and calls.is_scalar(args[1]) and shape_of(args[0]) == shape_of(var):
        is_square = calls.scalar_value(args[1]) == 2
    if is_square:
        rewriter.readers[args[0]] -= op == "multiply"
        return rewriter.emit(relax.op.square(args[0]), sources)
    # A constant of one repeated value, as masked_fill makes, is a scalar.
    variable = [shape_of(each) for each in calls.operands(call) if not is_constant(each)]
    if not any(map(_is_uniform, args)) or np.broadcast_shapes(*variable) != shape_of(var):
        return None
    numbers = [rewriter.derive(value_of(a).flat[0], [a]) if _is_uniform(a) else a for a in args]
    return rewriter.emit(calls.remade(call, numbers), sources)


def _is_uniform(arg: Expr) -> bool:
    if not is_constant(arg) or not shape_of(arg):
        return False
    # By their bits, since 0 and -0 are equal.
    bits = value_of(arg).reshape(-1).view(f"u{value_of(arg).itemsize}")
    return bool(bits[0] == bits[-1] and (bits == bits[0]).all())
