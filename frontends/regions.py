"""Imports a model once for each region of its ranges, in which its source is one computation."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import product

from fusetune.core.errors import FusetuneError
from fusetune.core.region import MOST_REGIONS, Box, Region, Split, Unproved, refusal, too_many
from fusetune.core.size import spelled_ranges
from fusetune.frontends.model import Model, Reference
from fusetune.frontends.sizes import Sizing
from fusetune.frontends.steps import with_allowed_steps

_FEWEST_SIZES = 3
"""Fewer are built one by one, as a list is."""

Import = Callable[[Sizing], Model]


def over_regions(
    sizings: Sequence[Sizing],
    model: Import,
    reference: Reference | None = None,
    *,
    has_steps: bool = True,
) -> list[Model]:
    """Return one for each sizing, and then those for their further regions.

    A C program names a set of listed sizes by its number, which regions must not shift. The
    `reference` takes any sizes, and saves an import at the lowest. Unless it `has_steps` to find, a
    model is known to take every size.
    """

    def regions(sizing: Sizing) -> list[Model]:
        if not sizing.ranges:
            return [model(sizing)]
        whole = with_allowed_steps(sizing, model, reference) if has_steps else sizing.ranges
        return _regions(sizing, model, whole)

    groups = list(map(regions, sizings))
    models = [*(own[0] for own in groups), *(each for own in groups for each in own[1:])]
    return [replace(each, resized=model) for each in models]


def _regions(sizing: Sizing, model: Import, whole: Box) -> list[Model]:
    """Return them from the one with the most sizes down."""
    boxes, done = [whole], list[Model]()
    try:
        while boxes:
            try:
                done.append(model(_within(sizing, box := boxes.pop(), whole)))
            except Split as split:
                boxes += (part for each in split.boxes for part in _with_short_ranges_listed(each))
                if len(done) + len(boxes) > MOST_REGIONS:
                    raise too_many(split.cause) from None
    except Unproved as error:
        raise refusal(whole, error) from error
    except FusetuneError as error:
        if box == whole:
            raise
        raise FusetuneError(f"for {spelled_ranges(box)}, {error}") from error
    return sorted(done, key=lambda each: -Region(each.sizing.box).count)


def _with_short_ranges_listed(box: Box) -> Iterator[Box]:
    return product(
        *(
            [each]
            if len(each.sizes) >= _FEWEST_SIZES
            else [replace(each, low=size, high=size, step=1) for size in each.sizes]
            for each in box
        )
    )


def _within(sizing: Sizing, box: Box, whole: Box) -> Sizing:
    largest = sizing.at({each.name: each.high for each in box})
    ranges = tuple(each for each in box if each.low < each.high)
    return replace(largest, ranges=ranges, whole=whole * (box != whole))
