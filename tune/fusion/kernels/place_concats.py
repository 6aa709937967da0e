"""Lays each concat out in one buffer, and has the kernels before it write their parts of that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from fusetune.core.view import View
from fusetune.fusion.grouping.group import Group
from fusetune.fusion.ir.concats import concat_axis, is_concat, pieces_of
from fusetune.fusion.ir.fused import Refusal
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.reasons import Cause
from fusetune.fusion.kernels.storage import Place, Storage
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, shape_of
from fusetune.operators.views import is_reordering, pull_back, undo_reordering

_MOST_OUTPUTS = 4
"""How many places a kernel writes its one result to."""


class ConcatPlan:
    """`homes` holds where each concat lies, and where else than usual a group's result must go.

    `copies` holds, for each concat, the inputs that no kernel writes there, and their places.
    """

    def __init__(
        self,
        graph: Graph,
        groups: Mapping[Var, Group],
        storage: Storage,
        refusals: list[Refusal],
        *,
        in_place: bool,
    ) -> None:
        self._graph, self._groups, self._storage = graph, groups, storage
        self.homes: dict[Var, list[Place]] = defaultdict(list)
        self.copies: dict[Var, list[tuple[Expr, Place]]] = defaultdict(list)
        self._grouped = {var for each in groups.values() for var in each.members}
        self._images = self._find_images()
        # Backwards, so that a concat inside another already has its place there.
        for var, call in reversed(list(graph.bindings.items())):
            if not is_concat(call) or var in self._grouped:
                continue
            if not self.homes[var]:
                self.homes[var].append(storage.allocate(calls.dtype_of(var), self._layout(var)))
            home = self.homes[var][0]
            for value, kept in pieces_of(call):
                view = home.view.slice(concat_axis(call), *kept)
                assert view is not None, "a concat takes only a place that it can divide"
                place = home.seen_as(view, graph.sources[var])
                if reason := self._claim(value, place) if in_place else "off":
                    self.copies[var].append((value, place))
                    if in_place:
                        refusals.append(Refusal("concat", graph.sources[var], reason))

    def _find_images(self) -> set[Var]:
        """Return the values that would lie channels last, if there were no concats."""
        images: set[Var] = set()
        for var, call in self._graph.bindings.items():
            each = self._groups.get(var)
            members = each.members if each else [var]
            read = [v for m in members for v in self._graph.reads[m]]
            if each and each.family.takes_images:
                images.update(read[:1] + [var] * (not each.reorderings(self._graph)))
            elif (
                calls.is_tensor(var)
                and not is_reordering(call)
                and not (each and each.family.is_row_major)
            ):
                rank = len(shape_of(var))
                if any(v in images and len(shape_of(v)) == rank for v in read):
                    images.add(var)
        return images

    def _layout(self, concat: Var) -> View:
        """Lie so that a model's output needs no copy, or else as images do."""
        graph, shape, var = self._graph, shape_of(concat), concat
        reorderings: list[Call] = []
        while None not in graph.consumers[var]:
            reader = graph.sole_consumer(var)
            if reader is None or not is_reordering(graph.bindings[reader]):
                is_image = concat in self._images and len(shape) > 2
                return View.dense(shape, (0, *range(2, len(shape)), 1) if is_image else None)
            reorderings.append(graph.bindings[var := reader])
        view = pull_back(reorderings, View.dense(shape_of(var)))
        return view if view and _divides(graph.bindings[concat], view) else View.dense(shape)

    def _claim(self, value: Expr, place: Place) -> str | None:
        """Have `value` written straight to `place`, or else say why it has to be copied."""
        graph, view = self._graph, place.view
        unmappable = Cause.NO_MAP("no strided map leads from one of its inputs to its place")
        while value not in self._grouped and is_reordering(graph.producer(value)):
            if (undone := undo_reordering(graph.bindings[value], view)) is None:
                return unmappable
            place = place.seen_as(undone, (*graph.sources[value], *place.ops))
            value, view = graph.bindings[value].args[0], undone
        writers = len(self.homes.get(value, ())) + (None in graph.consumers[value])
        if (each := self._groups.get(value)) is not None:
            if writers >= (1 if each.family.needs_body else _MOST_OUTPUTS):
                return "the kernel of one of its inputs already writes to as many places as it can"
            if each.written(graph, view) is None:
                return unmappable
        elif is_concat(graph.producer(value)):
            if writers:
                return "one of its inputs is a concat that already lies elsewhere"
            if not _divides(graph.bindings[value], view):
                return unmappable
        elif value in graph.bindings:
            return "one of its inputs is only a part of what some kernel writes"
        else:
            return Cause.UNWRITABLE_INPUT(
                "one of its inputs is a constant or the caller's own, which is never written to"
            )
        self.homes[value].append(place)
        return None


def _divides(call: Call, view: View) -> bool:
    return all(view.slice(concat_axis(call), *kept) is not None for _, kept in pieces_of(call))
