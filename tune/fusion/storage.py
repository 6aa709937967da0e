"""Where each value of a graph is stored, and the kernels that have been planned so far."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

from tvm import relax

from fusetune.core.arrays import Array
from fusetune.core.view import View
from fusetune.core.workload import Operand, Workload
from fusetune.fusion import calls
from fusetune.fusion.calls import Expr
from fusetune.fusion.fused import FusedFunction, KernelCall, Unfused
from fusetune.fusion.graph import Graph


@dataclass(frozen=True)
class Place:
    """A value as a map onto a buffer. `ops` are the view operators that the map stands for."""

    buffer: int
    operand: Operand
    ops: tuple[str, ...] = ()

    @property
    def view(self) -> View:
        return self.operand.view


class Storage:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._numbers = itertools.count()
        self.constants: dict[int, Array] = {}
        self.functions: dict[Workload, FusedFunction] = {}
        self.calls: list[KernelCall] = []
        self.places = {param: self._row_major(param) for param in graph.params}

    def allocate(self, dtype: str, view: View, *, constant: bool = False) -> Place:
        return Place(next(self._numbers), Operand(dtype, prod(view.shape), view, constant))

    def _row_major(self, value: Expr, *, constant: bool = False) -> Place:
        view = View.dense(calls.shape_of(value))
        return self.allocate(calls.dtype_of(value), view, constant=constant)

    def find(self, value: Expr) -> Place:
        if value not in self.places:
            place = self.places[value] = self._row_major(value, constant=True)
            self.constants[place.buffer] = calls.value_of(value)
        return self.places[value]

    def read(self, value: Expr, adapt: Callable[[View], View | None]) -> tuple[Place, View]:
        """Return where `value` is, and its adapted map. It is copied if its layout will not do."""
        place = self.find(value)
        if (view := adapt(place.view)) is None:
            place = self.places[value] = self.copy(value)
            view = adapt(place.view)
        assert view is not None, "every consumer can read a row-major tensor"
        return place, view

    def copy(self, value: Expr) -> Place:
        """Plan a kernel that copies `value` into a new row-major buffer."""
        source, target = self.find(value), self._row_major(value)
        workload = Workload("elementwise", {}, (source.operand,), (target.operand,))

        def define() -> FusedFunction:
            identity = self._graph.extract([relax.Var("input", value.ty)], [])
            return FusedFunction(workload, Unfused(identity, (source.view,), (target.view,)))

        self.call(workload, define, source.ops or ["copy"], [source], [target])
        return target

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
