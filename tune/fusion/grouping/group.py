"""Groups anchors with the elementwise operators and reorderings around them.

    a = conv2d(x, w)     the head: an anchor
    b = add(a, bias)     its tail: the epilogue
    c = relu(b)
    m = exp(z)           a region that only the group reads, so it joins the tail
    d = multiply(c, m)
    e = softmax(d)       another anchor, so the head of the next group

gives the groups {d: a | b, c, m, d} and {e: e}. Had b also been an output of the model, the first
would end there, and {d: c, m, d} would be a group with no head.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from fusetune.core.families.elementwise import Elementwise
from fusetune.core.families.family import Family
from fusetune.core.scalars import is_cheap_epilogue
from fusetune.core.view import Shape, View
from fusetune.core.workload import HALVES
from fusetune.fusion.grouping.find_heads import find_heads
from fusetune.fusion.grouping.heads import Head, with_prologue
from fusetune.fusion.ir.epilogues import compares, is_elementwise
from fusetune.fusion.ir.fused import Refusal
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.pairs import is_interleaving, is_read_in_pairs
from fusetune.fusion.ir.reasons import Cause
from fusetune.fusion.options import FusionOptions
from fusetune.operators import calls
from fusetune.operators.calls import Call, Var, op_name, shape_of
from fusetune.operators.views import is_reordering, pull_back

_LONGEST_TAIL = 48
"""This bounds a kernel's code, its arguments, and the time that a group takes to grow."""


@dataclass(frozen=True)
class Group:
    """A head, if any, and then its tail in order. Only the last value is read outside the group."""

    head: Head | None
    tail: tuple[Var, ...]
    pairing: tuple[Var, ...] = ()
    """Those of the tail that take the even and the odd columns, and that interleave them again."""

    @property
    def members(self) -> tuple[Var, ...]:
        return (*self.head.members, *self.tail) if self.head else self.tail

    @property
    def family(self) -> Family:
        family = self.head.anchor.family if self.head else Elementwise()
        return (self.pairing and family.in_pairs()) or family

    @property
    def shape(self) -> Shape:
        """The shape that the kernel ends in."""
        return self.shape_after(self.tail)

    def shape_after(self, steps: Container[Var]) -> Shape:
        """Return the shape that the kernel computes in, once it has taken these of its tail."""
        shape = self.head.anchor.shape if self.head else shape_of(self.tail[0])
        is_halved = 0 < sum(var in steps for var in self.pairing) <= len(HALVES)
        return (*shape[:-1], shape[-1] // 2) if is_halved else shape

    def reorderings(self, graph: Graph) -> list[Call]:
        return [call for var in self.tail if is_reordering(call := graph.bindings[var])]

    def written(self, graph: Graph, view: View) -> View | None:
        """From a map of where the group's result is to lie, return the kernel's write map."""
        pulled = pull_back(self.reorderings(graph), view)
        return pulled and pulled.reshape(self.shape)


def group(graph: Graph, options: FusionOptions, refusals: list[Refusal]) -> dict[Var, Group]:
    """Return the groups by their results. A binding in none is a view, a concat or a tuple's item.

    Anchors choose first, since an operator in an epilogue needs no kernel at all.
    """
    grouping = _Grouping(graph, options)
    heads = find_heads(graph, options, refusals)
    # An interleaving is a kernel of its own only if no epilogue takes it.
    spare = {head.result for head in heads if is_interleaving(graph.bindings[head.result])}
    grouping.owners = {v: h.result for h in heads for v in h.members if v not in spare}
    for head in heads:
        if head.result not in spare or head.result not in grouping.owners:
            grouping.start(head, head.result)
    for var, call in graph.bindings.items():
        if var not in grouping.owners and is_elementwise(call):
            grouping.start(None, var)
    for var in graph.bindings:
        if var in grouping.groups:
            grouping.join_reader(var)
    refusals += grouping.refusals()
    return grouping.groups


class _Grouping:
    def __init__(self, graph: Graph, options: FusionOptions) -> None:
        self._graph, self._options = graph, options
        self.groups: dict[Var, Group] = {}
        self.owners: dict[Var, Var] = {}
        """The result of the group that each binding is in."""
        self._reasons: dict[Var, tuple[str, str]] = {}

    def start(self, head: Head | None, first: Var) -> None:
        is_float = calls.is_tensor(first) and calls.dtype_of(first) == "float32"
        tail = (
            self._grow(head, first) if not head or is_float or head.anchor.family.is_integer else ()
        )
        found = Group(head, tail if head else (first, *tail))
        self._keep((head and self._in_pairs(head, found)) or found)

    def _in_pairs(self, head: Head, found: Group) -> Group | None:
        """Go on through the even and the odd columns of a group's result, if they meet again."""
        graph, last = self._graph, found.members[-1]
        if not self._options.allows("epilogues") or not head.anchor.family.in_pairs():
            return None
        if not is_read_in_pairs(graph, last) or found.reorderings(graph):
            return None
        if shape_of(last)[-1] != found.shape[-1] or not (more := self._grow(head, last, True)):
            return None
        joins = [var for var in more if is_interleaving(graph.bindings[var])]
        if not joins and not self._options.allows("gates"):
            return None
        return Group(head, found.tail + more, graph.in_order([*graph.consumers[last], *joins]))

    def _keep(self, group: Group) -> None:
        self.groups[group.members[-1]] = group
        self.owners.update(dict.fromkeys(group.members, group.members[-1]))

    def _grow(self, head: Head | None, first: Var, in_pairs: bool = False) -> tuple[Var, ...]:
        """Take consumers in dependency order, and keep the longest run that has a single way out.

        With one way out, no value that is fused away is needed elsewhere, and no cycle can form.
        """
        graph, fusion = self._graph, "epilogues" if head else "regions"
        members, last, kept, unread = {first: None}, first, 1, 0
        reorderings: list[Call] = []
        waiting: dict[int, Var] = {}
        while True:
            unread += len(graph.consumers[last])
            waiting |= {graph.positions[r]: r for r in graph.consumers[last] if r is not None}
            if not waiting or (var := waiting.pop(min(waiting))) in self.owners:
                break
            call = graph.bindings[var]
            inside = [operand for operand in calls.operands(call) if operand in members]
            is_joining = is_interleaving(call) and unread == len(inside) == 2 and not reorderings
            if in_pairs and (first in inside or (is_joining and kept == 1)):
                reason = None
            elif is_reordering(call) and unread == 1 and 0 not in shape_of(last):
                if not self._options.allows("write-maps") or not inside[0].same_as(last):
                    break
                reorderings.append(call)
                reason = self._unmappable(reorderings, [View.dense(shape_of(var))])
            # An operator with no name of its own is only the first half of the next one.
            elif is_elementwise(call) and (self._options.allows(fusion) or not graph.sources[last]):
                reason = self._objection(head, [*members, var], reorderings)
            else:
                break
            if len(members) == _LONGEST_TAIL:
                reason = f"a kernel takes up to {_LONGEST_TAIL} steps"
            if reason:
                self._reasons[last] = fusion, reason
                break
            members[var], last = None, var
            unread -= len(inside)
            # A last reordering is left to its consumers' read maps, unless it is an output.
            if unread == 0 and (not is_reordering(call) or None in graph.consumers[var]):
                kept = len(members) if self._ends_well(members, var) else kept
        return tuple(members)[1:kept]

    def _rounds(self, members: Iterable[Var]) -> bool:
        return any(op_name(self._graph.bindings[each]) == "quantize" for each in members)

    def _ends_well(self, members: Iterable[Var], last: Var) -> bool:
        """A kernel that quantises stores integers. They are small, and verification sees them."""
        return "int" in calls.dtype_of(last) or not self._rounds(members)

    def _objection(
        self, head: Head | None, members: Sequence[Var], reorderings: Sequence[Call]
    ) -> str | None:
        """Say why the last of `members`, an elementwise operator, cannot follow the others."""
        graph, (*before, var) = self._graph, members
        call, shape = graph.bindings[var], shape_of(var)
        if shape != shape_of(before[-1]):
            return (
                f"it broadcasts {list(shape_of(before[-1]))} to {list(shape)}, so each element "
                "would be computed again for every read"
            )
        if compares(call, before):
            return "a comparison takes only stored values, or rounding could flip its result"
        # The generic template writes its epilogue as one expression, which grows exponentially.
        steps = [str(op_name(graph.bindings[each])) for each in members[1:]]
        if head and head.anchor.family.needs_body and not is_cheap_epilogue(steps):
            return "an operator with no template of its own takes only a few cheap steps"
        views = [View.dense(shape_of(each)).broadcast(shape) for each in calls.operands(call)]
        return self._unmappable(reorderings, views)

    @staticmethod
    def _unmappable(reorderings: Sequence[Call], views: Sequence[View]) -> str | None:
        if all(pull_back(reorderings, view) is not None for view in views):
            return None
        return Cause.NO_MAP(
            "no strided map leads back through the reshapes and transposes before it"
        )

    def join_reader(self, result: Var) -> None:
        """Move an elementwise region into the one group that reads it, if that can compute it."""
        graph, region, readers = self._graph, self.groups[result], self._graph.consumers[result]
        owners = {self.owners.get(reader) for reader in readers}
        if region.head or region.reorderings(graph) or len(owners) > 1 or None in owners:
            return
        if self._rounds(region.tail):
            return
        target = self.groups[self.owners[readers[0]]]
        if len(region.tail) + len(target.tail) > _LONGEST_TAIL:
            return
        if all(reader in target.tail for reader in readers):
            joined = self._into_tail(region.tail, target, readers)
        else:
            joined = self._into_head(region.tail, target, readers)
        if joined is not None:
            del self.groups[result]
            self._keep(joined)

    def _into_tail(
        self, region: tuple[Var, ...], target: Group, readers: Sequence[Var | None]
    ) -> Group | None:
        graph, places = self._graph, [target.tail.index(reader) for reader in readers]
        earlier, later = (Group(None, target.tail[:end]) for end in (min(places), max(places)))
        reorderings = earlier.reorderings(graph)
        if not self._options.allows("regions") or target.family.needs_body:
            return None
        if len(reorderings) != len(later.reorderings(graph)):
            return None
        if any(self._objection(None, [*region, reader], reorderings) for reader in readers):
            return None
        read = (each for var in region for each in graph.reads[var])
        views = [View.dense(shape_of(each)).broadcast(shape_of(region[0])) for each in read]
        if self._unmappable(reorderings, views):
            return None
        return replace(target, tail=(*earlier.tail, *region, *target.tail[min(places) :]))

    def _into_head(
        self, region: tuple[Var, ...], target: Group, readers: Sequence[Var | None]
    ) -> Group | None:
        graph, head, passes = self._graph, target.head, target.family.prologue_passes()
        if not self._options.allows("prologues") or head is None or not passes:
            return None
        if not head.inputs[0].value.same_as(region[-1]) or len(head.inputs[0].uses) != len(readers):
            return None
        steps = [str(op_name(graph.bindings[var])) for var in region]
        if passes > 1 and not is_cheap_epilogue(steps):
            reason = "computing them again in each pass over a row would cost more than storing"
            self._reasons[region[-1]] = "prologues", reason
            return None
        joined = with_prologue(graph, head, region)
        return None if joined is None else replace(target, head=joined)

    def refusals(self) -> list[Refusal]:
        """Explain each boundary between a group and a step that might have followed it."""
        graph, found = self._graph, []
        for result, each in self.groups.items():
            fusion = "epilogues" if each.head else "regions"
            readers = [r for r in dict.fromkeys(graph.consumers[result]) if r is not None]
            steps = [r for r in readers if is_elementwise(graph.bindings[r])]
            if result in self._reasons:
                (fusion, reason), after = self._reasons[result], (steps or readers)[:1]
            elif steps and self._options.allows(fusion):
                after, others = steps[:1], self.groups[self.owners[steps[0]]].members
                reason = graph.escape([result], others) or ""
            else:
                continue
            if reason:
                found.append(Refusal(fusion, graph.ops([*each.members, *after]), reason))
        return found
