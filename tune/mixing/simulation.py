"""Runs a model's graph in NumPy and plain loops, rounding as a plan would."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.families.matmul import multiply
from fusetune.frontends.model import Model
from fusetune.fusion.ir.graph import Graph
from fusetune.mixing.apply import shared_integers
from fusetune.mixing.interpreter import Interpreter, Reading
from fusetune.mixing.samples import Inputs
from fusetune.mixing.sites import Site, Sites
from fusetune.mixing.ways import Plan
from fusetune.operators.calls import Var


def product_of(site: Site, operands: Sequence[Array]) -> Array:
    reference = site.layer.family.reference() if site.layer else multiply
    assert reference is not None
    with np.errstate(all="ignore"):
        return reference(*operands)


class Simulation:
    def __init__(self, model: Model, graph: Graph, sites: Sites) -> None:
        self.graph, self.sites = graph, sites
        self._keys = [key for key, site in sites.items() if not site.is_table for _ in site.calls]
        products = [var for site in sites.values() if not site.is_table for var in site.calls]
        self._interpreter = Interpreter(graph, model, products)

    def _product(self, number: int, operands: Sequence[Array]) -> Array:
        return product_of(self.sites[self._keys[number]], operands)

    def outputs(self, inputs: Inputs, plan: Plan) -> list[Array]:
        with np.errstate(all="ignore"):
            return self._interpreter(inputs, self._product, self._rounding(plan)[0])

    def each_alone(
        self, inputs: Inputs, plans: Sequence[Plan]
    ) -> Iterator[tuple[int, list[Array]]]:
        """Give each plan's number and outputs. What comes before its first call is shared."""
        roundings, exact = enumerate(map(self._rounding, plans)), self._interpreter.start(inputs)
        for number, (reading, first) in sorted(roundings, key=lambda each: each[1][1]):
            with np.errstate(all="ignore"):
                exact = self._interpreter.advance(exact, self._product, None, first)
                done = self._interpreter.advance(exact, self._product, reading)
            yield number, self._interpreter.outputs(done)

    def watch(self, inputs: Inputs, see: Callable[[Hashable, Array, Array], None]) -> None:
        """Run it exactly, and show each layer's key, input and result."""

        def product(number: int, operands: Sequence[Array]) -> Array:
            result = self._product(number, operands)
            if self.sites[self._keys[number]].layer:
                see(self._keys[number], operands[0], result)
            return result

        with np.errstate(all="ignore"):
            self._interpreter(inputs, product)

    def _rounding(self, plan: Plan) -> tuple[Reading, int]:
        """Also return the position of the first call that it changes."""
        graph = self.graph
        ways = {var: way for key, way in plan.items() for var in self.sites[key].calls}
        shared = shared_integers(graph, self.sites, plan)

        def reading(var: Var, position: int, value: Array) -> Array:
            if owner := shared.get((var, graph.reads[var][position])):
                return plan[owner].rounded(0, value)
            return ways[var].rounded(position, value) if var in ways else value

        changed = [*ways, *(var for var, _ in shared)]
        return reading, min(map(graph.positions.__getitem__, changed), default=0)
