"""Where each value of a graph is stored, and the kernels that have been planned so far."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod

from tvm import relax

from fusetune.core.arrays import Array
from fusetune.core.families.elementwise import Elementwise
from fusetune.core.operand import Operand
from fusetune.core.provenance import Provenance
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.fusion.ir.fused import Access, FusedFunction, KernelCall, Refusal, Unfused
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.reasons import Cause
from fusetune.operators import calls
from fusetune.operators.calls import Expr


@dataclass(frozen=True)
class Place:
    """A value as a map onto a buffer. `ops` are the view operators that the map stands for."""

    buffer: int
    operand: Operand
    ops: tuple[str, ...] = ()

    @property
    def view(self) -> View:
        return self.operand.view

    def seen_as(self, view: View, ops: tuple[str, ...]) -> Place:
        return Place(self.buffer, replace(self.operand, view=view), ops)


def accesses(places: Sequence[Place]) -> tuple[Access, ...]:
    """Return how a kernel's own operators see the places that it reads, or that it writes."""
    return tuple((number, View(place.view.axes)) for number, place in enumerate(places))


class Storage:
    def __init__(self, graph: Graph, refusals: list[Refusal]) -> None:
        self._graph, self.refusals = graph, refusals
        self._numbers = itertools.count()
        self.constants: dict[int, Array] = {}
        self.provenance: dict[int, Provenance] = {}
        self.functions: dict[Workload, FusedFunction] = {}
        self.calls: list[KernelCall] = []
        self.places = {param: self.row_major(param) for param in graph.params}

    def allocate(self, dtype: str, view: View, *, constant: bool = False) -> Place:
        return Place(next(self._numbers), Operand(dtype, prod(view.shape), view, constant))

    def row_major(self, value: Expr, *, constant: bool = False) -> Place:
        view = View.dense(calls.shape_of(value))
        return self.allocate(calls.dtype_of(value), view, constant=constant)

    def find(self, value: Expr) -> Place:
        if value not in self.places:
            place = self.places[value] = self.row_major(value, constant=True)
            if not self._graph.matrix(value):
                self.constants[place.buffer] = calls.value_of(value)
            self.provenance[place.buffer] = self._graph.provenance.get(value, Provenance())
        return self.places[value]

    def read(
        self, value: Expr, adapt: Callable[[View], View | None], reader: Sequence[str]
    ) -> tuple[Place, View]:
        """Return where `value` is, and its adapted map. It is copied if its layout will not do."""
        place = self.find(value)
        if (view := adapt(place.view)) is None:
            reason = Cause.NO_MAP(
                "no strided map of the kind that the reader needs shows the value as it lies"
            )
            self.refusals.append(Refusal("read-maps", (*place.ops, *reader), reason))
            place = self.places[value] = self.copy(value)
            view = adapt(place.view)
        assert view is not None, "every consumer can read a row-major tensor"
        return place, view

    def copy(self, value: Expr, target: Place | None = None) -> Place:
        """Plan a kernel that copies `value` to `target`, by default a new row-major buffer."""
        source, target = self.find(value), target or self.row_major(value)
        workload = Workload(Elementwise(), (source.operand,), (target.operand,))

        def define() -> FusedFunction:
            identity = self._graph.extract([relax.Var("input", value.ty)], [])
            unfused = Unfused(identity, accesses([source]), (accesses([target]),))
            return FusedFunction(workload, (unfused,))

        self.call(workload, define, source.ops + target.ops or ["copy"], [source], [target])
        return replace(target, ops=())

    def call(
        self,
        workload: Workload,
        define: Callable[[], FusedFunction],
        ops: Sequence[str],
        inputs: Sequence[Place],
        outputs: Sequence[Place],
    ) -> None:
        """Plan a kernel. `define` is called only for the first of equal workloads."""
        if workload not in self.functions:
            self.functions[workload] = define()
        reads, writes = (tuple(place.buffer for place in side) for side in (inputs, outputs))
        self.calls.append(KernelCall(workload, tuple(ops), reads, writes))
