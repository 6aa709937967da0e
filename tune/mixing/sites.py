"""The places in a graph whose precision can be chosen."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from fusetune.core.provenance import Provenance
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.layers import Layer
from fusetune.operators.calls import Call, Expr, Var, dtype_of, is_constant, op_name, shape_of

WEIGHTLESS = "products of two computed tensors"
"""The key and the name of one site that has all of those, as in attention."""
_SMALLEST_TABLE, _SHORTEST_ROW = 1 << 16, 16


@dataclass(frozen=True)
class Site:
    """A `layer`, a table that is looked up, or the `WEIGHTLESS` products."""

    name: str
    calls: tuple[Var, ...]
    weights: Expr = None
    layer: Layer | None = None

    @property
    def is_table(self) -> bool:
        return self.weights is not None and self.layer is None


Sites = Mapping[Hashable, Site]


def find_sites(graph: Graph, has_ranges: bool) -> Sites:
    """Return them by keys that are the same at all sizes. A matrix that has no name may not be."""
    sites: dict[Hashable, Site] = {}
    seen, weightless = Counter[Hashable](), []
    for var, call in graph.bindings.items():
        if not op_name(call) or ((layer := Layer.of(call)) is None and not _is_table(call)):
            if op_name(call) == "matmul" and not any(map(is_constant, call.args)):
                weightless += [var] * (dtype_of(call) == "float32")
            continue
        weights = call.args[1 if layer else 0]
        names = graph.provenance.get(weights, Provenance()).names
        if dtype_of(call) == "float32" and (names or not has_ranges):
            seen[kind := (names, shape_of(weights), layer is None)] += 1
            name = next(iter(names), f"{op_name(call)} {len(sites)}")
            sites[kind, seen[kind]] = Site(name, (var,), weights, layer)
    return sites | ({WEIGHTLESS: Site(WEIGHTLESS, tuple(weightless))} if weightless else {})


def _is_table(call: Call) -> bool:
    if op_name(call) != "take" or not is_constant(call.args[0]) or call.attrs.axis != 0:
        return False
    *rows, width = shape_of(call.args[0])
    return len(rows) == 1 and width >= _SHORTEST_ROW and rows[0] * width >= _SMALLEST_TABLE


def siblings(sites: Sites) -> list[list[Hashable]]:
    """Group the layers of one kind by their input. Each other site is alone."""
    groups: dict[Hashable, list[Hashable]] = defaultdict(list)
    for key, site in sites.items():
        layer = site.layer
        groups[(layer.call.args[0], layer.family.takes_images) if layer else key].append(key)
    return list(groups.values())
