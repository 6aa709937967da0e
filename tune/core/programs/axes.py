"""Splits, merges and orders a stage's axes, so that one computation has one spelling.

Here every buffer is still flat. A reshape is then nothing at all, and a transpose only other
strides. `with_coordinates` gives the temporaries their indices at the very end.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import permutations

from fusetune.core.programs.arithmetic import TRUE, apply, linear, load, number, store
from fusetune.core.programs.stages import Stage, Stages, is_affine, temporaries_of, writers
from fusetune.core.programs.values import AXIS_KINDS, SPATIAL, Value, Whole, axis, in_order
from fusetune.core.size import exact_quotient, least, magnitude

_DIVISIONS = ("floor_divide", "floor_mod")
_MOST_SPLITS = 64


def _split(stage: Stage, old: Value, factor: Whole) -> Stage:
    """The new inner axis has `factor` steps."""
    free = 1 + max(each.detail[0] for each in stage.axes)
    outer = axis(old.op, free, exact_quotient(old.extent, factor))
    inner = axis(old.op, free + 1, factor)
    axes = [new for each in stage.axes for new in ((outer, inner) if each is old else (each,))]
    return stage.over(axes, {old: linear([(outer, factor), (inner, 1)])})


def _is_proper_factor(factor: Whole | None, whole: Whole) -> bool:
    return factor not in (None, 1) and exact_quotient(whole, factor) not in (None, 1)


def _wanted_split(values: Iterable[Value]) -> tuple[Value, Whole] | None:
    """Find an axis that is divided, and would not be if it were two."""
    for value in values:
        if value.op in _DIVISIONS and value.args[1].op == "number":
            for term, step in value.args[0].linear[0].items():
                factor = exact_quotient(value.args[1].detail, step if least(step) > 0 else -step)
                if term.op in AXIS_KINDS and _is_proper_factor(factor, term.extent):
                    return (term, factor) if least(factor) > 0 else None
    return None


def _strides(stage: Stage) -> list[dict[Value, Whole]]:
    """Return each way in which the axes are used. One that stands alone has the stride 1."""
    found = []
    for value in (*stage.stores, *stage.values):
        for each in () if value.op == "linear" else value.args:
            if each.op == "linear" or each.op in AXIS_KINDS:
                found.append(each.linear[0])
    return found


def _merged(stage: Stage) -> Stage:
    uses = _strides(stage)
    for outer, inner in permutations(stage.axes, 2):
        is_next = stage.axes.index(inner) == stage.axes.index(outer) + 1
        if outer.op != inner.op or (stage.has_order and outer.op != SPATIAL and not is_next):
            continue
        if all(each.get(outer, 0) == each.get(inner, 0) * inner.extent for each in uses):
            both = axis(inner.op, inner.detail[0], outer.extent * inner.extent)
            axes = [both if each is inner else each for each in stage.axes if each is not outer]
            return _merged(stage.over(axes, {outer: number(0), inner: both}))
    return stage


def ordered(stage: Stage) -> Stage:
    """Number the axes from the longest stride to the shortest, the spatial ones first."""
    uses = _strides(stage)

    def place(each: Value) -> tuple[bool, list[int]]:
        is_free = each.op == SPATIAL or not stage.has_order
        return each.op != SPATIAL, [-magnitude(use.get(each, 0)) for use in uses if is_free]

    old = sorted(stage.axes, key=place)
    new = [axis(each.op, position, each.extent) for position, each in enumerate(old)]
    if old == new:
        return Stage(tuple(new), stage.stores)
    return stage.over(new, dict(zip(old, new, strict=True)))


@lru_cache(4096)
def tidied(stage: Stage, *, merging: bool = True) -> Stage:
    """Drop the axes of one step, and have as few of the others as need no division."""
    # A reduction or a scan keeps an axis, which says what it runs over.
    needed = [max(stage.inner, key=lambda each: each.extent != 1)] if stage.inner else []
    if units := {each: number(0) for each in stage.axes if each.extent == 1}:
        stage = stage.over([a for a in stage.axes if a not in units or a in needed], units)
    for _ in range(_MOST_SPLITS):
        if not (wanted := _wanted_split(stage.values)):
            break
        stage = _split(stage, *wanted)
    return ordered(_merged(stage) if merging else stage)


def layout_of(stage: Stage, buffer: int) -> list[tuple[Value, Whole]] | None:
    """Return its axes with their strides, outermost first, if it fills `buffer` with no gaps."""
    own = [each for each in stage.stores if each.detail == buffer]
    if len(own) != 1 or own[0].condition is not TRUE or not is_affine(own[0].indices[0]):
        return None
    (strides, start), covered = own[0].indices[0].linear, 1
    layout: list[tuple[Value, Whole]] = []
    pending = [each for each in stage.kept if each.extent != 1]
    while found := [each for each in pending if strides.get(each) == covered]:
        layout.insert(0, (found[0], covered))
        pending.remove(found[0])
        covered *= found[0].extent
    return None if pending or start else layout


def coordinates(writer: Stage, read: Value) -> dict[Value, Value]:
    """Return the point of `writer` that stored what the load `read` gives."""
    found, rest = dict.fromkeys(writer.kept, number(0)), read.indices[0]
    for each, stride in layout_of(writer, read.detail) or ():
        found[each], rest = (apply(op, rest, stride) for op in _DIVISIONS)
    return found


def _new_divisions(writer: Stage, read: Value) -> list[Value]:
    old = set(in_order(read.indices))
    new = in_order(coordinates(writer, read).values())
    return [each for each in new if each.op in _DIVISIONS and each not in old]


def reading_plainly(reader: Stage, writer: Stage) -> Stage | None:
    """Split the reader's axes until it reads the writer's points with no division, if it can."""
    for _ in range(_MOST_SPLITS):
        reads = [each for each in reader.loads if each.detail in writer.written]
        if not (divisions := [d for each in reads for d in _new_divisions(writer, each)]):
            return reader
        if not (wanted := _wanted_split(divisions)):
            break
        reader = _split(reader, *wanted)
    return None


def _as_fine_as(writer: Stage, readers: Sequence[Stage]) -> Stage:
    """Split the writer's axes where readers have several for one, so that it can be tiled too."""
    reads = [each for reader in readers for each in reader.loads if each.detail in writer.written]
    for read in reads:
        for old, index in coordinates(writer, read).items():
            for step in index.linear[0].values():
                if least(step) > 0 and _is_proper_factor(step, old.extent):
                    finer = _split(writer, old, step)
                    if not any(_new_divisions(finer, each) for each in reads):
                        return _as_fine_as(finer, readers)
    return writer


def aligned(stages: Sequence[Stage]) -> Stages | None:
    """Split axes until each read of a temporary is plain. Return None if one cannot be."""
    stages, temporaries = list(stages), temporaries_of(stages)
    pairs = [
        (early, late)
        for late, reader in reversed(list(enumerate(stages)))
        for early, writer in enumerate(stages[:late])
        if reader.read & writer.written & temporaries
    ]
    for round_ in range(_MOST_SPLITS):
        before = list(stages)
        for early, late in pairs:
            if (reader := reading_plainly(stages[late], stages[early])) is None:
                return None
            stages[late] = reader
            readers = [b for a, b in pairs if a == early]
            if round_ == 0 and late == min(readers):
                stages[early] = _as_fine_as(stages[early], [stages[each] for each in readers])
        if stages == before:
            return tuple(map(ordered, stages))
    return None


def with_coordinates(stages: Stages) -> Stages:
    """Index each temporary of `aligned` stages by its writer's axes."""
    temporaries, sources = temporaries_of(stages), writers(stages)

    def change(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op not in ("load", "store") or value.detail not in temporaries:
            return None
        writer = sources[value.detail]
        if value.op == "store":
            return store(value.detail, args[1], writer.kept)
        point = coordinates(writer, Value.of("load", value.dtype, args, value.detail))
        return load(value.detail, value.dtype, list(point.values()), args[0])

    return tuple(each.rewritten(change) for each in stages)
