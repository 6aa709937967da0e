"""The rules for shapes that NumPy and Python have, for lengths that may be formulas."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from fusetune.core.region import Whole, are_equal, are_fixed, current, maximum, minimum
from fusetune.core.view import Shape


def broadcast_shapes(*shapes: Sequence[Whole]) -> Shape:
    result = []
    for lengths in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = dict.fromkeys(n for n in map(current().canonical, lengths) if n != 1) or [
            1
        ]
        for other in others:
            if _can_differ(first, other):
                raise ValueError(
                    f"the shapes {' and '.join(map(str, map(tuple, shapes)))} do not broadcast"
                )
            # No one operator serves both where a length is 1 and where it is the other's.
            are_equal(first, 1), are_equal(other, 1)
        result.append(first)
    return tuple(reversed(result))


def _can_differ(a: Whole, b: Whole) -> bool:
    return bool(current().table(lambda x, y: (x != y) & (x != 1) & (y != 1), a, b).any())


def kept_by_slice(length: Whole, start: Whole, stop: Whole, step: int) -> tuple[Whole, Whole]:
    """Return the first index of `[start:stop:step]`, and how many it has."""
    step = int(step)
    if are_fixed(length, start, stop):
        kept = range(length)[start:stop:step]
        return kept.start, len(kept)
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: Whole, default: Whole) -> Whole:
        if bound is None:
            return default
        return maximum(bound + length, low) if bound < 0 else minimum(bound, high)

    first = clamped(start, low if step > 0 else high)
    span = (clamped(stop, high if step > 0 else low) - first) * (1 if step > 0 else -1)
    return first, current().length(maximum((span + abs(step) - 1) // abs(step), 0))
