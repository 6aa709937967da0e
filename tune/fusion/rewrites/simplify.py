"""Spells each operator in the one way that later passes look for. No value changes."""

from __future__ import annotations

from tvm import relax

from fusetune.core.region import is_within
from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, is_constant, op_name, shape_of, value_of
from fusetune.operators.shapes import broadcast_shapes
from fusetune.operators.tables import Table, table_of
from fusetune.operators.views import is_reshape
from fusetune.tir.sizes import has_known_shape, lengths


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
    op = op_name(call)
    if op is None or not has_known_shape(var.ty):
        return None
    if not all(has_known_shape(each.ty) for each in calls.operands(call)):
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
        length = lengths(piece.shape.values)[axis]
        pieces.append(rewriter.emit(calls.sliced(call.args[0], axis, start, length), ["split"]))
        start += length
    return relax.Tuple(pieces)


def _selection(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    """A look-up of one constant index is a slice."""
    table, index = call.args[0], int(value_of(call.args[1]).item())
    axis = int(call.attrs.axis) % len(shape_of(table))
    length = shape_of(table)[axis]
    if not is_within(index, 0 if call.attrs.mode in ("clip", "nan") else -length, length):
        return None
    sliced = calls.sliced(table, axis, index + length * (index < 0), 1)
    return rewriter.emit(calls.reshaped(rewriter.emit(sliced, ["take"]), shape_of(var)))


def _elementwise(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    op, args, sources = op_name(call), list(call.args), rewriter.original.sources[var]
    is_square = op == "multiply" and args[0].same_as(args[1])
    if op == "power" and calls.is_scalar(args[1]) and shape_of(args[0]) == shape_of(var):
        is_square = calls.scalar_value(args[1]) == 2
    if is_square:
        rewriter.readers[args[0]] -= op == "multiply"
        return rewriter.emit(relax.op.square(args[0]), sources)
    # A constant of one repeated value, as masked_fill makes, is a scalar.
    uniform = {each: table for each in calls.operands(call) if (table := _uniform(rewriter, each))}
    variable = [shape_of(x) for x in calls.operands(call) if not (is_constant(x) or x in uniform)]
    if not uniform or broadcast_shapes(*variable) != shape_of(var):
        return None
    numbers = {x: rewriter.derive(t.values.flat[0], [t.constant]) for x, t in uniform.items()}
    return rewriter.emit(calls.remade(call, [numbers.get(each, each) for each in args]), sources)


def _uniform(rewriter: Rewriter, arg: Expr) -> Table | None:
    if not shape_of(arg) or (table := table_of(arg, rewriter.producer)) is None:
        return None
    # By their bits, since 0 and -0 are equal.
    bits = table.values.reshape(-1).view(f"u{table.values.itemsize}")
    return table if bits[0] == bits[-1] and (bits == bits[0]).all() else None
