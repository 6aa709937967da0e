"""Moves rotary positions into the linear layers that compute an attention's queries and keys.

The two features of each pair become neighbouring columns, which the layer's epilogue can turn:

    y = x @ W; a = y[..., 0::2]; b = y[..., 1::2]
    stack([where(turned, a * cos - b * sin, a), where(turned, b * cos + a * sin, b)], -1)

`turned` is false in the columns that are not queries or keys, such as a merged layer's values.
The features stay in their new order. Queries and keys have the same, so their products are equal.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax

from fusetune.core.arrays import Array
from fusetune.core.region import are_fixed
from fusetune.core.view import View
from fusetune.fusion.ir.fused import Refusal
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.pairs import half_columns, half_of
from fusetune.fusion.ir.reasons import Cause
from fusetune.fusion.rewrites.find_rotations import Rotation, Views, find_rotation
from fusetune.fusion.rewrites.linear_layers import Linear, linear_layers
from fusetune.operators import calls
from fusetune.operators.calls import Expr, Var, is_constant, op_name, shape_of, value_of
from fusetune.operators.family_references import stated_family
from fusetune.operators.named_attention import NamedAttention
from fusetune.operators.views import apply_view, is_view

_MOST_DEPTH = 8
"""How many views of a table are compared."""


def pair_rotations(graph: Graph) -> Graph:
    layers = {layer.result: layer for layer in linear_layers(graph)}
    views, refusals = _views_of(graph, layers), list(graph.refusals)
    moved = _choose(graph, layers, views, refusals)
    sources = {each.members[-1]: each.source for own in moved.values() for each in own}

    def rule(rewriter: Rewriter, var: Var, call: Expr) -> Expr | None:
        if var in moved:
            return _emit_turned(rewriter, layers[var], moved[var], views)
        return rewriter.current(sources[var]) if var in sources else None

    early = {layer: _late_steps(graph, layer, own[0]) for layer, own in moved.items()}
    order = (each for var in graph.bindings for each in (*early.get(var, ()), var))
    bindings = {var: graph.bindings[var] for var in order}
    return rewrite(replace(graph, bindings=bindings, refusals=tuple(refusals)), rule)


def _choose(
    graph: Graph, layers: Container[Var], views: Views, refusals: list[Refusal]
) -> dict[Var, list[Rotation]]:
    """Return the rotations that each layer takes. Queries and keys move together, or not at all."""
    found = {var: each for var in graph.bindings if (each := find_rotation(graph, var, views))}
    moved: dict[Var, list[Rotation]] = {}
    considered: set[Var] = set()
    for rotations in _queries_and_keys(graph, found):
        by_layer: dict[Var, list[Rotation]] = defaultdict(list)
        for each in rotations:
            by_layer[views[each.source][0]].append(each)
        late = (var for layer, own in by_layer.items() for var in _late_steps(graph, layer, own[0]))
        reasons = (_objection(graph, views, own) for own in by_layer.values())
        reason = next(filter(None, reasons), None)
        if not moved.keys().isdisjoint(by_layer):
            reason = "its layer already turns the queries or keys of another attention"
        if any(var in layers for var in late):
            reason = "its angles are computed by a linear layer that is not done yet"
        considered.update(members := [var for each in rotations for var in each.members])
        if reason:
            refusals.append(Refusal("rotary", graph.ops(members), reason))
        else:
            moved |= by_layer
    reason = "its result is not only the whole heads of queries and keys that are turned alike"
    others = (each for var, each in found.items() if var not in considered)
    refusals += [Refusal("rotary", graph.ops(each.members), reason) for each in others]
    return moved


def _views_of(graph: Graph, results: Container[Var]) -> Views:
    views: dict[Var, tuple[Var, View]] = {}
    for var, call in graph.bindings.items():
        if var in results:
            views[var] = var, View.dense(shape_of(var))
        elif is_view(call) and call.args[0] in views:
            layer, view = views[call.args[0]]
            shown = apply_view(call, view)
            if shown is not None and _has_fixed_columns(shown, shape_of(layer)[-1]):
                views[var] = layer, shown
    return views


def _has_fixed_columns(view: View, columns: int) -> bool:
    """Tell whether only its rows follow the sizes."""
    steps = ((extent, stride % columns) for axis in view.axes for extent, stride in axis)
    return are_fixed(view.offset % columns, *(n for step in steps if step[1] for n in step))


def _queries_and_keys(
    graph: Graph, found: Mapping[Var, Rotation]
) -> Iterator[tuple[Rotation, Rotation]]:
    """Give the rotations that nothing reads but a sum over their features' products."""
    for var, call in graph.bindings.items():
        key_axis = -2
        if attention := NamedAttention.of(call):
            left, right = attention.query, attention.key
        elif op_name(call) == "matmul" and all(len(shape_of(each)) > 1 for each in call.args):
            left, right = call.args
        elif op_name(call) and (family := stated_family(call)) and family.scores_features:
            (left, right), key_axis = graph.reads[var][:2], -1
        else:
            continue
        query, key = _summed(graph, left, -1, found), _summed(graph, right, key_axis, found)
        if query and key and query.interleaved == key.interleaved:
            yield query, key


def _summed(graph: Graph, value: Expr, axis: int, found: Mapping[Var, Rotation]) -> Rotation | None:
    """Return the rotation that `value` alone shows, if that has its features along `axis`."""
    chain: list[Expr] = []
    while value in graph.bindings and len(graph.consumers[value]) == 1:
        if rotation := found.get(value):
            view: View | None = View.dense(shape_of(value))
            for call in reversed(chain):
                view = view and apply_view(call, view)
            return rotation if view and _has_whole_heads(view, axis, shape_of(value)[-1]) else None
        if not is_view(call := graph.bindings[value]):
            break
        chain.append(call)
        value = call.args[0]
    return None


def _has_whole_heads(view: View, axis: int, features: int) -> bool:
    """Tell whether `axis` always runs over `features` neighbours, from a multiple of that many."""
    strides = [stride for each in view.axes for _, stride in each]
    unaligned = [each for each in (view.offset, *strides) if each % features]
    return view.axes[axis] == ((features, 1),) and unaligned == [1]


def _columns(view: View, count: int) -> Array:
    """Return which of a row-major matrix's `count` columns the view reaches."""
    reached = np.array([view.offset % count])
    for extent, stride in (factor for axis in view.axes for factor in axis if factor[1] % count):
        reached = np.unique(
            np.add.outer(reached, np.arange(min(extent, count)) * (stride % count)) % count
        )
    return np.isin(np.arange(count), reached)


def _row_axes(view: View, columns: int) -> list[int]:
    """Return the axes that go from row to row of the layer's result, outermost first."""
    outer = [axis for axis in view.order if view.axes[axis] and axis != len(view.axes) - 1]
    return [axis for axis in outer if all(stride % columns == 0 for _, stride in view.axes[axis])]


def _objection(graph: Graph, views: Views, rotations: Sequence[Rotation]) -> str | None:
    """Say why one layer cannot take these rotations of its result."""
    layer, first = views[rotations[0].source][0], rotations[0]
    columns, members = shape_of(layer)[-1], {var for each in rotations for var in each.members}
    for each in rotations:
        if reason := graph.escape(each.members[:-1], each.members):
            return reason
        if not _is_per_row(each, views[each.source][1], shape_of(layer)):
            return "its heads do not lie evenly in the layer's columns, or have their own angles"
        if _angles(graph, each, views) != _angles(graph, first, views):
            return "its queries and keys have different angles"
    turned = sum(_columns(views[each.source][1], columns).astype(int) for each in rotations)
    for var, (owner, view) in views.items():
        if not owner.same_as(layer):
            continue
        is_needed = any(r not in members and r not in views for r in graph.consumers[var])
        if np.max(turned + (is_needed and _columns(view, columns))) > 1:
            return Cause.READ_UNTURNED("the queries or keys are also read before they are turned")
    return None


def _is_per_row(rotation: Rotation, view: View, result: tuple[int, ...]) -> bool:
    """Tell whether it turns all rows of some aligned heads, by angles that the heads share."""
    columns, features, rows = result[-1], view.shape[-1], _row_axes(view, result[-1])
    heads = [axis for axis in range(len(view.axes) - 1) if axis not in rows]
    every_row = View.dense(result).merge(len(result) - 1, 1).axes[0]
    factors = [factor for axis in heads for factor in view.axes[axis]]
    tables = ((1,) * len(view.axes) + shape_of(each) for each in rotation.tables)
    return (
        _has_whole_heads(view, -1, features)
        and columns % features == 0
        and View(tuple(view.axes[axis] for axis in rows)).merge(len(rows)).axes[0] == every_row
        and all(stride > 0 for _, stride in factors)
        and view.offset + sum((extent - 1) * stride for extent, stride in factors) < columns
        and all(shape[axis - len(view.axes)] == 1 for shape in tables for axis in heads)
    )


def _angles(graph: Graph, rotation: Rotation, views: Views) -> object:
    """Return what is equal for rotations that turn each row alike."""
    layer, view = views[rotation.source]
    rows = _row_axes(view, shape_of(layer)[-1])
    tables = (_definition(graph, each, _MOST_DEPTH) for each in rotation.tables)
    return [(axis - len(view.axes), view.shape[axis]) for axis in rows], view.shape[-1], *tables


def _definition(graph: Graph, value: Expr, depth: int) -> object:
    """Models often repeat, for the keys, the views by which the queries read their tables."""
    if is_constant(value):
        return shape_of(value), value_of(value).tobytes()
    if depth and is_view(call := graph.producer(value)):
        view = apply_view(call, View.dense(shape_of(call.args[0])))
        return view, _definition(graph, call.args[0], depth - 1)
    return value


def _late_steps(graph: Graph, layer: Var, rotation: Rotation) -> tuple[Var, ...]:
    """Return what the tables still need to have computed, once the layer is reached."""
    found: set[Var] = set()
    waiting = list(rotation.tables)
    while waiting:
        value = waiting.pop()
        if value not in found and graph.positions.get(value, -1) >= graph.positions[layer]:
            found.add(value)
            waiting += graph.reads[value]
    return graph.in_order(found)


def _emit_turned(
    rewriter: Rewriter, layer: Linear, rotations: Sequence[Rotation], views: Views
) -> Var:
    emit, first, op = rewriter.emit, rotations[0], relax.op
    features = shape_of(first.source)[-1]
    turned = np.any([_columns(views[each.source][1], layer.columns) for each in rotations], 0)
    sides = [half_columns(features, side, interleaved=first.interleaved) for side in range(2)]
    columns = np.arange(layer.columns)
    paired = columns.reshape(-1, features)[:, np.transpose(sides)].ravel()
    result = layer.emit_reordered(rewriter, np.where(turned, paired, columns))
    a_cos, b_sin, b_cos, a_sin = _emit_tables(rewriter, first, views)
    a, b = (emit(half_of(result, side)) for side in range(2))
    halves = [
        emit(op.subtract(emit(op.multiply(a, a_cos)), emit(op.multiply(b, b_sin)))),
        emit(op.add(emit(op.multiply(b, b_cos)), emit(op.multiply(a, a_sin)))),
    ]
    if not turned.all():
        # Tables of 1 and 0 would turn the neighbour of an infinity into NaN.
        mask = calls.constant(turned[::2])
        halves = [emit(op.where(mask, *each)) for each in zip(halves, (a, b), strict=True)]
    ops = rewriter.original.ops(var for each in rotations for var in each.members)
    joined = emit(op.stack(halves, len(shape_of(result))), [*ops, "rotary"])
    return emit(calls.reshaped(joined, shape_of(result)))


def _emit_tables(rewriter: Rewriter, rotation: Rotation, views: Views) -> list[Expr]:
    """Return four views, each with a column for each pair of the layer's. Equal ones are one."""
    emit, op = rewriter.emit, relax.op
    layer, view = views[rotation.source]
    (*leading, columns), features = shape_of(layer), view.shape[-1]
    rows, last = _row_axes(view, columns), len(view.axes) - 1
    shape = [size if axis in rows else 1 for axis, size in enumerate(view.shape[:-1])]
    order = [*rows, *(axis for axis in range(last + 1) if axis not in rows)]
    made: dict[object, Expr] = {}

    def spread(table: Expr, side: int | None) -> Expr:
        width = features // 2 if side is None else features
        key: object = _definition(rewriter.original, table, _MOST_DEPTH), side
        if is_constant(table) and side is not None and shape_of(table)[-1:] == (features,):
            kept = half_columns(features, side, interleaved=rotation.interleaved)
            return spread(rewriter.derive(value_of(table)[..., kept], [table]), None)
        if key not in made:
            value = emit(calls.broadcast(rewriter.current(table), [*shape, width]))
            if side is not None:
                value = emit(half_of(value, side, interleaved=rotation.interleaved))
            value = emit(
                calls.reshaped(emit(op.permute_dims(value, order)), [*leading, 1, features // 2])
            )
            value = emit(calls.broadcast(value, [*leading, columns // features, features // 2]))
            made[key] = emit(calls.reshaped(value, [*leading, columns // 2]))
        return made[key]

    if len(rotation.tables) == 2:
        return [spread(table, side) for side in range(2) for table in rotation.tables]
    return [spread(table, None) for table in rotation.tables]
