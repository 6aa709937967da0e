"""Gives each group its layouts and maps, which makes it a fused function.

Layouts follow a rule: convolutions and pools store channels last, matmuls and model outputs are
row-major, and everything else keeps the layout of its first operand. Views are never computed:
they become the read maps of their consumers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import tvm
from tvm import relax

from fusetune.core.errors import FusetuneError, summarize, unsupported_operators
from fusetune.core.view import View
from fusetune.core.workload import ANCHOR, Operand, Step, Workload
from fusetune.fusion import calls, generic
from fusetune.fusion.anchors import Anchor, recognize
from fusetune.fusion.calls import Call, Expr, Var, shape_of
from fusetune.fusion.epilogues import is_elementwise, is_literal, to_step
from fusetune.fusion.fused import FusedFunction, FusedGraph, Result, Unfused
from fusetune.fusion.graph import Graph
from fusetune.fusion.group import Group, pull_back
from fusetune.fusion.storage import Place, Storage
from fusetune.fusion.views import apply_view, is_reordering, is_view


def form_kernels(graph: Graph, groups: Mapping[Var, Group]) -> FusedGraph:
    storage = Storage(graph)
    grouped = {var for members in groups.values() for var in members}
    tuples: dict[Var, list[Place]] = {}
    undefined: list[tuple[str, str]] = []
    for var, value in graph.bindings.items():
        if var in groups:
            places = _Kernel(graph, storage, groups[var], undefined).plan()
            storage.places[var], tuples[var] = places[0], places
        elif isinstance(value, tvm.ir.TupleGetItem):
            storage.places[var] = tuples[value.tuple_value][value.index]
        elif var not in grouped:
            assert is_view(value)
            place, view = storage.read(value.args[0], partial(apply_view, value))
            if view.shape != shape_of(var):
                raise FusetuneError(
                    f"TVM takes the shape of a {calls.op_name(value)} to be {shape_of(var)}, but "
                    f"it is {view.shape}; if that value is empty, remove it from the model"
                )
            ops = place.ops + graph.sources[var]
            storage.places[var] = Place(place.buffer, replace(place.operand, view=view), ops)
    if undefined:
        raise unsupported_operators(undefined)
    results = _results(graph, storage)
    return FusedGraph(storage.constants, storage.functions, tuple(storage.calls), results)


def _results(graph: Graph, storage: Storage) -> tuple[Result, ...]:
    available = {buffer for call in storage.calls for buffer in call.outputs}
    results = []
    for value in graph.outputs:
        place, shape = storage.find(value), shape_of(value)
        whole = View.dense([place.operand.size])
        if place.buffer not in available or place.view.merge(len(shape)) != whole:
            place = storage.copy(value)
        available.discard(place.buffer)
        results.append(Result(place.buffer, shape, place.operand.dtype))
    return tuple(results)


class _Kernel:
    """Walks one group, and collects both its workload and its unfused function."""

    def __init__(
        self, graph: Graph, storage: Storage, members: Group, undefined: list[tuple[str, str]]
    ) -> None:
        self._graph, self._storage, self._members = graph, storage, members
        self._undefined = undefined
        self._places: list[Place] = []
        self._operands: list[Operand] = []
        self._params: list[Var] = []
        self._unfused: list[tuple[Var, Call]] = []
        self._reorderings: list[Call] = []
        self._steps: list[Step] = []
        self._anchor = self._recognize(graph.bindings[members[0]])

    def _recognize(self, call: Call) -> Anchor:
        shape = shape_of(call) if calls.is_tensor(call) else ()
        if is_elementwise(call):
            return Anchor("elementwise", {}, shape)
        return recognize(call) or Anchor("generic", generic.describe(self._graph, call), shape)

    def plan(self) -> list[Place]:
        """Plan the kernel, and return where its results are."""
        graph, anchor, (first, *rest) = self._graph, self._anchor, self._members
        if anchor.family == "elementwise":
            count = 1
            self._walk_epilogue(self._members, {}, count)
        else:
            call = calls.map_operands(graph.bindings[first], self._read_anchor_operand)
            self._unfused.append((first, call))
            count = len(self._operands)
            self._walk_epilogue(tuple(rest), {first: ANCHOR}, count)
        places, outputs = self._place_results()
        operands, extras = tuple(self._operands[:count]), tuple(self._operands[count:])
        workload = Workload(
            anchor.family, anchor.params, operands, outputs, extras, tuple(self._steps)
        )

        def define() -> FusedFunction:
            reads, writes = (tuple(p.view for p in side) for side in (self._places, places))
            unfused = Unfused(graph.extract(self._params, self._unfused), reads, writes)
            return FusedFunction(workload, unfused, self._generic_body())

        ops = [op for place in self._places for op in place.ops]
        ops += [op for var in self._members for op in graph.sources[var]]
        self._storage.call(workload, define, ops, self._places, places)
        return places

    def _generic_body(self) -> tvm.tirx.PrimFunc | None:
        if self._anchor.family != "generic":
            return None
        first = self._members[0]
        try:
            return generic.legalize(self._graph, first)
        except Exception as error:
            operator = f"{self._anchor.params['op']} ({summarize(error)})"
            self._undefined.append((operator, first.name))
            return None

    def _read(self, value: Expr, adapt: Callable[[View], View | None]) -> Var:
        """Make `value` the next input, and return its parameter in the unfused function."""
        place, view = self._storage.read(value, adapt)
        self._places.append(place)
        self._operands.append(replace(place.operand, view=view))
        self._params.append(relax.Var(f"input{len(self._params)}", value.ty))
        return self._params[-1]

    def _read_anchor_operand(self, value: Expr) -> Var:
        def adapt(view: View) -> View | None:
            if self._anchor.plain_strides and any(len(axis) > 1 for axis in view.axes):
                return None
            return self._anchor.read(len(self._operands), view)

        return self._read(value, adapt)

    def _over_anchor(self, view: View) -> View | None:
        """From a map over the value reached so far, return it over the anchor's result."""
        pulled = pull_back(self._reorderings, view)
        return pulled and pulled.reshape(self._anchor.shape)

    def _walk_epilogue(self, members: Group, names: dict[Expr, str], operand_count: int) -> None:
        params: dict[Expr, Var] = {}
        for var in members:
            call = self._graph.bindings[var]
            if is_reordering(call):
                self._reorderings.append(call)
                names, params = {var: names[call.args[0]]}, {}
            else:
                for value in calls.operands(call):
                    if value not in names and not is_literal(value):
                        extra = len(self._operands) - operand_count
                        names[value] = f"x{extra}" if extra >= 0 else ANCHOR
                        params[value] = self._read_extra(value, var)
                self._steps.append(to_step(call, names.__getitem__))
                names[var] = f"t{len(self._steps) - 1}"
            self._unfused.append((var, calls.substitute(call, params)))

    def _read_extra(self, value: Expr, reader: Var) -> Var:
        return self._read(value, lambda view: self._over_anchor(view.broadcast(shape_of(reader))))

    def _place_results(self) -> tuple[list[Place], tuple[Operand, ...]]:
        last = self._members[-1]
        if not calls.is_tensor(last):
            types = [(str(ty.dtype), View.dense([*map(int, ty.shape)])) for ty in last.ty.fields]
            places = [self._storage.allocate(*each) for each in types]
            return places, tuple(place.operand for place in places)
        view = None if None in self._graph.consumers[last] else self._natural_layout()
        if view is None or self._over_anchor(view) is None:
            view = View.dense(shape_of(last))
        place, written = self._storage.allocate(calls.dtype_of(last), view), self._over_anchor(view)
        assert written is not None, "a group takes only reorderings that can be undone"
        return [place], (replace(place.operand, view=written),)

    def _natural_layout(self) -> View | None:
        shape, order = shape_of(self._members[0]), self._anchor.order
        if order is None:
            full = (
                operand.view
                for operand in self._operands
                if len(operand.shape) == len(shape)
                and not operand.constant
                and all(stride for axis in operand.view.axes for _, stride in axis)
            )
            order = next((view.order for view in full), None)
        view: View | None = View.dense(shape, order)
        for call in self._reorderings:
            view = view and apply_view(call, view)
        return view
