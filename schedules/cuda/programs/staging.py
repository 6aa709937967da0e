"""The operands of a stage that gain by passing through shared memory, and the copies of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from fusetune.core.programs.arithmetic import TRUE, apply, linear, load, store, substituted
from fusetune.core.programs.bounds import bounds
from fusetune.core.programs.stages import Stage, is_affine
from fusetune.core.programs.values import SPATIAL, Value, axis
from fusetune.core.size import most
from fusetune.schedules.cuda.programs.shapes import Shape, is_contiguous
from fusetune.schedules.cuda.programs.steps import Box
from fusetune.schedules.programs.rewrites import packed

_WIDEST_HALO = 16

Offsets = Mapping[Value, int]


class Copy(NamedTuple):
    """Each axis of its stage follows one of the reader's, and has a halo of so many steps more."""

    stage: Stage
    twins: Mapping[Value, tuple[Value, int]]


def staged(
    stage: Stage, shape: Shape, box: Box, in_shared: Container[int], first_buffer: int
) -> tuple[Stage, list[Copy]]:
    """Return the stage as it reads the copies. Those are of a stencil's neighbourhoods, of what
    several threads of a reduction would repeat, and of what lies crosswise to the threads.
    """
    spatial = [each for each in stage.of_kind(SPATIAL) if most(box[each].length) > 1]

    def may_pass(own: Value) -> bool:
        is_global = own.detail not in in_shared and own.detail not in stage.written
        is_in_loop = not stage.inner or (own in stage.repeated and own not in stage.after)
        return is_global and is_in_loop and own.condition is TRUE and is_affine(own.indices[0])

    def gains(own: Value) -> bool:
        if stage.inner and not own.axes.issuperset(spatial):
            return True
        along, index = stage.axes[shape.along], own.indices[0]
        is_walked = any(is_contiguous(each, index) for each in own.axes)
        return along in own.axes and is_walked and not is_contiguous(along, index)

    loads = tuple(filter(may_pass, stage.loads)) if spatial else ()
    return _staged(stage, loads, tuple(filter(gains, loads)), first_buffer)


@lru_cache(256)
def _staged(
    stage: Stage, loads: tuple[Value, ...], gaining: tuple[Value, ...], first_buffer: int
) -> tuple[Stage, list[Copy]]:
    numbers, copies, replaced = count(first_buffer), list[Copy](), dict[Value, Value]()
    for taps in () if stage.inner else _stencils(loads):
        copy, reads = _with_halo(stage, taps, next(numbers))
        copies.append(copy)
        replaced |= reads
    others = [each for each in gaining if each not in replaced]
    *plain, reader = packed(stage.over(stage.axes, replaced), others, numbers)
    by_detail = {each.detail: each for each in stage.axes}
    return reader, copies + [Copy(s, {a: (by_detail[a.detail], 0) for a in s.axes}) for s in plain]


def _offsets(index: Value, origin: Value) -> Offsets | None:
    """Say by how many steps of each axis `index` is ahead, if those are few."""
    strides, rest, offsets = index.linear[0], index.linear[1] - origin.linear[1], {}
    if not all(isinstance(each, int) for each in (rest, *strides.values())):
        return None
    for each, stride in strides.items():
        offsets[each] = round(rest / stride)
        rest -= offsets[each] * stride
    return None if rest or any(abs(n) > _WIDEST_HALO for n in offsets.values()) else offsets


def _stencils(loads: Sequence[Value]) -> Iterator[dict[Value, Offsets]]:
    alike = defaultdict(list)
    for each in loads:
        alike[each.detail, *each.indices[0].linear[0].items()].append(each)
    for own in alike.values():
        taps = {x: found for x in own if (found := _offsets(x.indices[0], own[0].indices[0]))}
        if len(taps) > 1:
            yield taps


def _with_halo(
    stage: Stage, taps: Mapping[Value, Offsets], buffer: int
) -> tuple[Copy, dict[Value, Value]]:
    """A corner that no tap reads may lie outside the operand, so the copy leaves it out."""
    first = next(iter(taps))
    axes = [each for each in stage.axes if each in first.axes]
    lows = {a: min(own[a] for own in taps.values()) for a in axes}
    halos = {a: max(own[a] for own in taps.values()) - lows[a] for a in axes}
    wider = {a: axis(SPATIAL, a.detail[0], a.extent + halos[a]) for a in axes}
    (index,) = substituted(first.indices, {a: linear([(wider[a], 1)], lows[a]) for a in axes})
    by_place = sorted(taps, key=lambda tap: most(tap.indices[0].linear[1]))
    low, high = bounds(by_place[0].indices[0])[0], bounds(by_place[-1].indices[0])[1]
    inside = apply("and", apply("less_equal", low, index), apply("less_equal", index, high))
    own = (*wider.values(),)
    copy = Stage(own, (store(buffer, load(first.detail, first.dtype, [index], inside), own),))
    reads = {
        tap: load(buffer, tap.dtype, [linear([(a, 1)], offsets[a] - lows[a]) for a in axes])
        for tap, offsets in taps.items()
    }
    return Copy(copy, {wider[a]: (a, halos[a]) for a in axes}), reads
