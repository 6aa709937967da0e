"""Joins the stages of a program, wherever that computes less than it saves in loads and stores.

| stage | goes |
| --- | --- |
| A map | Into all of its readers, unless they would compute it too often |
| A reduction of a few terms | Into a map, which spells them out |
| Another reduction | Into its one reader, which becomes its epilogue |
| One with the same loops as another | Beside that, if they read the same data or have one reader |
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import reduce
from itertools import combinations, product

from fusetune.core.programs.arithmetic import TRUE, linear, number, substituted
from fusetune.core.programs.axes import coordinates, reading_plainly, tidied
from fusetune.core.programs.combiners import COMBINERS
from fusetune.core.programs.stages import (
    Stage,
    Stages,
    computed,
    cost,
    is_sink,
    most_points,
    points,
    temporaries_of,
)
from fusetune.core.programs.values import REDUCED, SCANNED, SPATIAL, Value, axis, in_order
from fusetune.core.size import most

_LOAD, _STORE = 1, 3
"""In instructions. A store also pays for its stage's loops."""
_FEW_TERMS, _MOST_SPELLED = 9, 100
_MOST_VALUES = 300


def simplified(stages: Sequence[Stage], outputs: Set[int]) -> Stages:
    current = _needed(list(map(_spelled_out, stages)), outputs)
    while better := _one_inlined(current) or _two_merged(current):
        current = _needed(better, outputs)
    return current


def _needed(stages: Sequence[Stage], outputs: Set[int]) -> Stages:
    kept, wanted = list[Stage](), set(outputs)
    for stage in reversed(stages):
        if stores := tuple(each for each in stage.stores if each.detail in wanted):
            stage = stage if stores == stage.stores else Stage(stage.axes, stores)
            kept.insert(0, _without_idle_loops(stage))
            wanted |= stage.read
    return tuple(kept)


def _without_idle_loops(stage: Stage) -> Stage:
    is_idle = stage.of_kind(REDUCED) and not stage.reductions
    return Stage(tuple(stage.kept), stage.stores) if is_idle else stage


def _spelled_out(stage: Stage) -> Stage:
    steps = points(stage.inner)
    is_small = isinstance(steps, int) and steps <= _FEW_TERMS
    if not (stage.inner and is_small) or steps * len(stage.repeated) > _MOST_SPELLED:
        return stage
    if stage.is_ordered or any(len(each.args) > 1 for each in stage.reductions):
        return stage
    places = product(*(map(number, range(each.extent)) for each in stage.inner))
    steps = [dict(zip(stage.inner, place, strict=True)) for place in places]

    def total(each: Value) -> Value:
        terms: list[Sequence[Value]] = [substituted(each.args, step) for step in steps]
        return reduce(COMBINERS[each.op].extend, terms)[0]

    return tidied(stage.over(stage.kept, {each: total(each) for each in stage.reductions}))


def _one_inlined(stages: Stages) -> Stages | None:
    temporaries = temporaries_of(stages)
    for writer in reversed(stages):
        readers = [each for each in stages if each.read & writer.written]
        if is_sink(writer, temporaries) or not _pays(writer, readers):
            continue
        joined = {each: inlined(writer, each, stages) for each in readers}
        if all(each and len(each.values) <= _MOST_VALUES for each in joined.values()):
            return tuple(joined.get(each) or each for each in stages if each is not writer)
    return None


def _reads(reader: Stage, writer: Stage) -> dict[Value, list[Value]]:
    """Return the reader's loads of what the writer stores, by their address."""
    found: dict[Value, list[Value]] = {}
    for each in reader.loads:
        if each.detail in writer.written:
            found.setdefault(each.indices[0], []).append(each)
    return found


def _pays(writer: Stage, readers: Sequence[Stage]) -> bool:
    reads = [(reader, each) for reader in readers for each in _reads(reader, writer).values()]
    if any(load.condition is not TRUE for _, loads in reads for load in loads):
        return False
    if writer.inner:
        (reader, loads), *others = reads
        return not others and _can_follow(writer, reader, loads)
    stored = {each.detail: each.args[1] for each in writer.stores}

    def work(values: Sequence[Value]) -> float:
        return sum(_LOAD if each.op == "load" else cost(each) for each in values)

    apart = most_points(writer.axes) * (work(list(computed(writer))) + _STORE * len(stored))
    together = 0.0
    for reader, loads in reads:
        runs = most(reader.runs(loads[0]))
        apart += runs * _LOAD * len(loads)
        together += runs * work(in_order(stored[each.detail] for each in loads))
    return together <= apart


def _can_follow(writer: Stage, reader: Stage, loads: Sequence[Value]) -> bool:
    """Tell whether the reader can be the epilogue of the writer's reduction or scan."""
    if points(reader.kept) != points(writer.kept) or reader.of_kind(SCANNED):
        return False
    if not reader.inner:
        return True
    is_after = set(in_order(reader.reductions)).isdisjoint(loads)
    is_alike = [each.extent for each in reader.inner] == [each.extent for each in writer.inner]
    return is_after and is_alike and not reader.is_ordered and not writer.is_ordered


def inlined(writer: Stage, reader: Stage, stages: Stages = ()) -> Stage | None:
    """A scatter among the `stages` needs the axes of whatever else writes its buffer."""
    plain = reading_plainly(reader, writer)
    if plain is None or (writer.inner and not (plain := _with_inner_axes(plain, writer))):
        return None
    if writer.inner and len(plain.inner) != len(writer.inner):
        return None
    shared = dict(zip(writer.of_kind(REDUCED), plain.of_kind(REDUCED), strict=False))
    stored = {each.detail: each.args[1] for each in writer.stores}

    def change(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op != "load" or value.detail not in stored:
            return None
        point = coordinates(writer, Value.of("load", value.dtype, args, value.detail))
        return substituted([stored[value.detail]], point | shared)[0]

    is_scattered = any(each.scatters and each.written & reader.written for each in stages)
    return tidied(plain.rewritten(change), merging=not is_scattered)


def _with_inner_axes(reader: Stage, writer: Stage) -> Stage | None:
    """Give the reader the loops of the writer's reduction, or make its axes those of the scan."""
    if reader.inner:
        return reader
    if not writer.of_kind(SCANNED):
        free = 1 + max((each.detail[0] for each in reader.axes), default=0)
        more = (axis(REDUCED, free + n, each.extent) for n, each in enumerate(writer.inner))
        return Stage((*reader.axes, *more), reader.stores)
    (loads,) = _reads(reader, writer).values()
    point, steps, old = coordinates(writer, loads[0]), list[Value](), dict[Value, Value]()
    for scanned in writer.inner:
        terms, start = point[scanned].linear
        others = {each for key, index in point.items() if key is not scanned for each in index.axes}
        own = [each for each in terms if each.op == SPATIAL and each.extent == scanned.extent]
        if len(own) != 1 or len(terms) > 1 or own[0] in others or terms[own[0]] not in (1, -1):
            return None
        steps.append(axis(SCANNED, *own[0].detail))
        old[own[0]] = linear([(steps[-1], terms[own[0]])], -start * terms[own[0]])
    return reader.over([*(each for each in reader.axes if each not in old), *steps], old)


def _two_merged(stages: Stages) -> Stages | None:
    temporaries = temporaries_of(stages)
    for (early, a), (late, b) in combinations(enumerate(stages), 2):
        if a.axes != b.axes or a.is_ordered or b.is_ordered:
            continue
        if is_sink(a, temporaries) != is_sink(b, temporaries):
            continue
        merged = Stage(a.axes, a.stores + b.stores)
        is_read_together = any(s.read & a.written and s.read & b.written for s in stages)
        shares = any(each.axes == set(a.axes) for each in set(a.loads) & set(b.loads))
        if (shares or is_read_together) and len(merged.values) <= _MOST_VALUES:
            # Whatever lies between them and depends on the first moves behind both.
            waiting, needed = [], set(a.written)
            for each in stages[early + 1 : late]:
                if each.read & needed or each.written & needed:
                    waiting.append(each)
                    needed |= each.written
            if needed.isdisjoint(b.read):
                before = [each for each in stages[:late] if each is not a and each not in waiting]
                return (*before, merged, *waiting, *stages[late + 1 :])
    return None
