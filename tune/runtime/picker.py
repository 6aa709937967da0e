"""Finds the variant that takes a call's inputs, and the call's size in each of its ranges."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from fusetune.core.entries import CALL
from fusetune.core.errors import FusetuneError
from fusetune.core.signature import TensorSpec
from fusetune.core.size import at, is_inside, spelled_ranges
from fusetune.core.view import Shape
from fusetune.formats.manifest import Variant, Whole
from fusetune.runtime.inputs import shape_of

_REMEMBERED_SHAPES = 1024

Picked = tuple[int, Variant]
"""A variant's number, and the variant at the sizes of a call."""


class VariantPicker:
    def __init__(self, variants: Sequence[Variant]) -> None:
        self._lone = (0, variants[0]) if len(variants) == 1 and not variants[0].ranges else None
        self._pick = lru_cache(_REMEMBERED_SHAPES)(partial(_pick, variants))
        self.inputs = {v.entry: first_of(variants, v.entry).inputs for v in variants}
        """Those of each entry point."""

    def pick(self, values: Sequence[Any], entry: str = CALL) -> Picked:
        """A lone variant of fixed sizes checks the inputs by itself."""
        return self._lone or self._pick(tuple(map(shape_of, values)), entry)

    def entry_for(self, names: Container[str]) -> str:
        """Return the first of the entry points that take the most of these inputs, and no other."""
        served = (e for e, specs in self.inputs.items() if all(s.name in names for s in specs))
        return max(served, key=lambda each: len(self.inputs[each]), default=CALL)

    def variant_for(self, inputs: Mapping[str, Any]) -> Variant:
        entry = self.entry_for(inputs)
        return self.pick([inputs[spec.name] for spec in self.inputs[entry]], entry)[1]


def first_of(variants: Sequence[Variant], entry: str) -> Variant:
    return next(each for each in variants if each.entry == entry)


def specs_at(variants: Sequence[Variant], sizes: Mapping[str, int]) -> tuple[TensorSpec, ...]:
    """Return the inputs of a call that has these sizes, and otherwise the first variant's."""
    inputs = at(variants[0].whole.inputs, {**variants[0].sizes, **sizes})
    return _pick(variants, tuple(spec.shape for spec in inputs))[1].inputs


def _pick(variants: Sequence[Variant], shapes: tuple[Shape, ...], entry: str = CALL) -> Picked:
    first = first_of(variants, entry).whole
    numbered = {number: each for number, each in enumerate(variants) if each.entry == entry}
    if list(map(len, shapes)) == [len(spec.shape) for spec in first.inputs]:
        for number, variant in numbered.items():
            sizes = _sizes(variant.whole, shapes)
            if is_inside(sizes, variant.region):
                sized = variant.at(sizes)
                if tuple(spec.shape for spec in sized.inputs) == shapes:
                    return number, sized

    def listed(own: Iterable[Shape]) -> str:
        return " and ".join(f"{s.name!r} of {n}" for s, n in zip(first.inputs, own, strict=True))

    built = dict.fromkeys(
        listed(spec.shape for spec in each.whole.inputs) for each in numbered.values()
    )
    rest = (
        f", with {spelled_ranges(first.ranges)}"
        if first.ranges
        else "; pad the inputs to one of those, or rebuild with more sizes in --dim"
    )
    raise FusetuneError(
        f"got {listed(shapes)}, but this module was built for: {'; '.join(built)}{rest}"
    )


def _sizes(whole: Whole, shapes: Sequence[Shape]) -> dict[str, int]:
    sizes = {}
    for each in whole.ranges:
        position, axis = whole.axis_of(each.name)
        sizes[each.name] = size = int(shapes[position][axis])
        if size not in each.sizes:
            is_between = each.low < size < each.high
            remedy = "pad it to the next step" if is_between else "rebuild with a wider --dim"
            raise FusetuneError(
                f"input {whole.inputs[position].name!r} has shape {shapes[position]}, so "
                f"{each.name} is {size}, but this module was built for {each}; {remedy}"
            )
    return sizes
