"""Recognises rotary positions: each head's features, turned in pairs by angles from tables.

A pair is features j and j + D/2, or if `interleaved`, 2j and 2j + 1. With `a` and `b` for the first
and the second of each pair of x, and `join` for what puts them back, models write one of:

    x * cos + join(-b, a) * sin
    join(a * cos - b * sin, b * cos + a * sin)
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from math import prod

from fusetune.core.view import View
from fusetune.fusion.ir.concats import concat_axis, is_concat, pieces_of
from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.pairs import half_view
from fusetune.operators.calls import Expr, Var, op_name, shape_of
from fusetune.operators.views import is_reshape

_MOST_WRAPPERS = 8

Views = Mapping[Var, tuple[Var, View]]
"""For each value that only shows the result of a linear layer: that result, and the map onto it."""


@dataclass(frozen=True)
class Rotation:
    """The last of `members` is `source`, turned.

    `tables` has cos and sin with a column for each feature. Or it has a column for each pair, in
    the first feature's cos and sin, and then the second's.
    """

    members: tuple[Var, ...]
    source: Var
    interleaved: bool
    tables: tuple[Expr, ...]


@dataclass(frozen=True)
class _Join:
    members: tuple[Var, ...]
    halves: tuple[Expr, Expr]
    interleaved: bool


@dataclass(frozen=True)
class _Term:
    """`value` × `table`."""

    result: Var
    value: Expr
    table: Expr


def find_rotation(graph: Graph, var: Var, views: Views) -> Rotation | None:
    """Return the rotation whose result is `var`, if its source is among `views`."""
    forms = (*_of_whole_heads(graph, var, views), *_of_halves(graph, var, views))
    return next((each for each in forms if shape_of(each.source) == shape_of(var)), None)


def _of_whole_heads(graph: Graph, var: Var, views: Views) -> Iterator[Rotation]:
    for kept, turned in _sums(graph, var, "add"):
        if kept.value not in views or (join := _join(graph, turned.value)) is None:
            continue
        negated, first = join.halves
        if op_name(negative := graph.producer(negated)) != "negative":
            continue
        if _are_halves(views, kept.value, (first, negative.args[0]), join.interleaved):
            members = graph.in_order([negated, *join.members, kept.result, turned.result, var])
            if shape_of(turned.value) == shape_of(var):
                yield Rotation(members, kept.value, join.interleaved, (kept.table, turned.table))


def _of_halves(graph: Graph, var: Var, views: Views) -> Iterator[Rotation]:
    if (join := _join(graph, var)) is None:
        return
    for a_cos, b_sin in _sums(graph, join.halves[0], "subtract"):
        for b_cos, a_sin in _sums(graph, join.halves[1], "add"):
            terms, halves = (a_cos, b_sin, b_cos, a_sin), (a_cos.value, b_sin.value)
            members = graph.in_order([*(t.result for t in terms), *join.halves, *join.members])
            source = a_cos.value
            while source in views:
                spellings = halves, (a_sin.value, b_cos.value)
                if all(_are_halves(views, source, each, join.interleaved) for each in spellings):
                    yield Rotation(members, source, join.interleaved, tuple(t.table for t in terms))
                source = None if source.same_as(views[source][0]) else graph.reads[source][0]


def _sums(graph: Graph, value: Expr, op: str) -> Iterator[tuple[_Term, _Term]]:
    """Give each way to read `value` as `op` of two products."""
    if op_name(call := graph.producer(value)) == op and is_elementwise(call):
        for left, right in permutations(call.args) if op == "add" else [call.args]:
            yield from ((a, b) for a in _terms(graph, left) for b in _terms(graph, right))


def _terms(graph: Graph, value: Expr) -> list[_Term]:
    if op_name(call := graph.producer(value)) != "multiply":
        return []
    ways = permutations(call.args)
    return [_Term(value, x, table) for x, table in ways if shape_of(x) == shape_of(value)]


def _join(graph: Graph, value: Expr) -> _Join | None:
    """A stack is a concat of reshapes by now. A partial rotation's empty rest is a concat too."""
    members: list[Var] = []

    def unwrapped(value: Expr) -> Expr:
        call = graph.producer(value)
        is_wrapper = is_reshape(call) or (is_concat(call) and len(pieces_of(call)) == 1)
        if not is_wrapper or len(members) == _MOST_WRAPPERS:
            return value
        members.append(value)
        return unwrapped(call.args[0] if is_reshape(call) else pieces_of(call)[0][0])

    def half(piece: Expr) -> Expr:
        return piece if shape_of(piece) == (*heads, features // 2) else unwrapped(piece)

    concat = unwrapped(value)
    if not is_concat(call := graph.producer(concat)) or len(pieces_of(call)) != 2:
        return None
    (*heads, features), ((first, _), (second, _)) = shape_of(value), pieces_of(call)
    run = prod(shape_of(first)[concat_axis(call) :])
    halves = half(first), half(second)
    if run not in (1, features // 2) or {*map(shape_of, halves)} != {(*heads, features // 2)}:
        return None
    return _Join((*members, concat), halves, run == 1)


def _are_halves(views: Views, whole: Var, halves: tuple[Expr, Expr], interleaved: bool) -> bool:
    layer, view = views[whole]
    for side, half in enumerate(halves):
        if half not in views or not views[half][0].same_as(layer):
            return False
        if views[half][1] != half_view(view, side, interleaved=interleaved):
            return False
    return True
