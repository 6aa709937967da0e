"""The sizes at which the kernels of a range are tuned."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import isqrt, log

from fusetune.core.size import Range

Sizes = Mapping[str, int]

_TUNED = (0.25, 0.55, 0.85)
"""How far along each range, on a logarithmic scale, the small, middle and large sizes lie."""
_NEAR = 64


def tuned_sizes(ranges: Sequence[Range]) -> list[Sizes]:
    """A schedule may make use of a size of 1, or of sizes that divide each other, which would
    hold only there. So these are different primes where the ranges allow.
    """
    return [_point(ranges, share) for share in _TUNED]


def typical_sizes(ranges: Sequence[Range]) -> Sizes:
    return tuned_sizes(ranges)[len(_TUNED) // 2]


def _point(ranges: Sequence[Range], share: float) -> Sizes:
    sizes: dict[str, int] = {}
    taken: list[int] = []
    for each in ranges:
        sizes[each.name] = _size(each, each.low ** (1 - share) * each.high**share, taken)
        taken.append(sizes[each.name] // each.step)
    return sizes


def _size(within: Range, wanted: float, taken: Sequence[int]) -> int:
    """Return a size near `wanted`: at best a prime number of steps."""

    def distance(size: int) -> float:
        count = size // within.step
        is_plain = _is_prime(count) and count not in taken
        return abs(log(size / wanted)) + (0 if is_plain else log(2))

    middle = (round(wanted) - within.low) // within.step
    near = within.sizes[max(0, middle - _NEAR) : middle + _NEAR]
    return min((size for size in near if size // within.step > 1), key=distance)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % each for each in range(2, isqrt(number) + 1))
