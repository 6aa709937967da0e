"""Cuts a model's ranges into regions, in each of which its source is one computation."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, product

from fusetune.core.errors import FusetuneError
from fusetune.core.region import MOST_REGIONS, Box, Region, Split, Unproved, too_many
from fusetune.core.size import Range, quotients_in
from fusetune.frontends.model import Model
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.ranges.formulas import Unlike
from fusetune.ranges.ranged_model import fuse_over_ranges
from fusetune.ranges.steps import with_allowed_steps

_FEWEST_SIZES, _MOST_LISTED = 3, 8
"""Fewer are always built one by one, as a list is. So are up to 8, if they have no one graph."""

Fused = tuple[Model, FusedGraph]


@dataclass(frozen=True)
class Part:
    """A model at the largest sizes of a region. With no ranges, that region has no axes."""

    model: Model
    region: Region


def regions_of(model: Model) -> list[Part]:
    """Return those that its source asks for, from the one with the most sizes down."""
    if not model.sizing.ranges:
        return [Part(model, Region(()))]
    whole = tuple(with_allowed_steps(model))
    try:
        return _parts(model, [whole], whole, MOST_REGIONS)[::-1]
    except Unproved as error:
        raise _refusal(whole, error) from error


def fuse_regions(parts: Sequence[Part], fuse: Callable[[Model], FusedGraph]) -> list[Fused]:
    """Return each with its graph, in the same order. Fusion may cut them further.

    Over ranges, a model that is returned has typical sizes.
    """
    whole = parts[0].model.sizing.whole or parts[0].region.box
    waiting, done = list(reversed(parts)), list[tuple[int, Fused]]()
    try:
        while waiting:
            part = waiting.pop()
            try:
                done.append((part.region.count, _fused(part.model, part.region, fuse)))
            except Split as split:
                room = MOST_REGIONS - len(done) - len(waiting)
                waiting += _parts(part.model, _listed(split, room), whole, room)
    except Unproved as error:
        raise _refusal(whole, error) from error
    return [fused for _, fused in sorted(done, key=lambda each: -each[0])]


def _parts(model: Model, boxes: list[Box], whole: Box, room: int) -> list[Part]:
    regions = _followed(boxes, model.follow_sizes or (lambda region: None), room)
    return [Part(_within(model, each.box, whole), each) for each in regions]


def _followed(boxes: list[Box], follow: Callable[[Region], None], room: int) -> list[Region]:
    """Return at most `room` regions, from the smallest up."""
    done = list[Region]()
    while boxes:
        try:
            if (region := Region(boxes.pop())).count > 1:
                follow(region)
            done.append(region)
        except Split as split:
            boxes += _listed(split, room - len(done) - len(boxes))
    return sorted(done, key=lambda region: region.count)


def _listed(split: Split, room: int) -> list[Box]:
    boxes = [part for box in split.boxes for part in _with_short_ranges_listed(box)]
    if len(boxes) > room:
        raise too_many(split.cause)
    return boxes


def _fused(model: Model, region: Region, fuse: Callable[[Model], FusedGraph]) -> Fused:
    if not model.sizing.ranges:
        return model, fuse(model)
    try:
        return fuse_over_ranges(model, list(region.numbers), fuse)
    except Unlike as error:
        region.cause = f"{error}, which"
        _cut_further(region)
        raise _refusal(error.blamed or model.sizing.ranges, error) from error


def _cut_further(region: Region) -> None:
    """Fusion drops a product by 1, or a padding of 0, so a graph may change where the source does
    not. Split where a number is that small, or else by how it is rounded, or else at every size.
    """
    quotients = dict.fromkeys(each for number in region.numbers for each in quotients_in(number))
    tables = chain(
        (
            region.table(operator.gt, each, 1)
            for each in region.numbers
            if each not in region.sizes.values()
        ),
        (region.table(operator.eq, q.dividend % q.divisor, 0) for q in quotients),
    )
    splits = []
    for truths in tables:
        try:
            with suppress(Unproved):
                region.decided(truths)
        except Split as split:
            splits.append(split)
    if splits:
        raise min(splits, key=lambda split: len(split.boxes))
    for each in sorted(region.box, key=lambda each: len(each.sizes)):
        if 1 < len(each.sizes) <= _MOST_LISTED and region.count <= _MOST_LISTED**2:
            others = (
                [replace(r, low=n, high=n) for n in r.sizes] if r is each else [r]
                for r in region.box
            )
            raise Split(list(product(*others)), region.cause)


def _with_short_ranges_listed(box: Box) -> Iterator[Box]:
    return product(
        *(
            [each]
            if len(each.sizes) >= _FEWEST_SIZES
            else [replace(each, low=size, high=size, step=1) for size in each.sizes]
            for each in box
        )
    )


def _within(model: Model, box: Box, whole: Box) -> Model:
    sized = model.at({each.name: each.high for each in box})
    ranges = tuple(each for each in box if each.low < each.high)
    return replace(sized, sizing=replace(sized.sizing, ranges=ranges, whole=whole * (box != whole)))


def _refusal(ranges: Sequence[Range], cause: Exception) -> FusetuneError:
    first = ranges[0]
    return FusetuneError(
        f"the model cannot take {' and '.join(map(str, ranges))} as a range, since {cause}. Give a "
        f"list, as in --dim {first.name}={first.low},{first.high}; or if it is the same "
        f"computation at some of the sizes, only those, as in --dim {first.name}=LOW..HIGH:STEP"
    )
