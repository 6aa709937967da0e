"""Where the windows of a convolution or a pool lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fusetune.core.region import are_fixed, maximum, minimum
from fusetune.core.size import Size
from fusetune.frontends.algebra.tensor import Tensor, iota


@dataclass(frozen=True)
class Window:
    """One spatial axis of `length` elements, with padding `before` and `after` them."""

    length: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def __post_init__(self) -> None:
        if any(n < 1 for n in (self.taps, self.stride, self.dilation)):
            raise ValueError("its window sizes, strides and dilations must be at least 1")

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_fixed(self) -> bool:
        return are_fixed(*vars(self).values())

    def count(self, ceil: bool = False) -> int:
        """With `ceil`, a last window may overhang, unless it would start in the padding."""
        if ceil and not self.is_fixed:
            return self.rounding_up().count()
        room = self.before + self.length + self.after - self.span
        count = (room + ceil * (self.stride - 1)) // self.stride + 1
        if ceil and (count - 1) * self.stride >= self.before + self.length:
            count -= 1
        if count < 1:
            raise ValueError(f"its window of {self.span} is larger than its padded input")
        return count

    def covering(self, count: int) -> Window:
        """Return the same axis with as much more padding after it as `count` windows need."""
        needed = (count - 1) * self.stride + self.span - self.before - self.length
        is_same = self.before + self.length + self.after >= self.span and self.count() == count
        return self if is_same else replace(self, after=max(needed, 0))

    def rounding_up(self) -> Window:
        """Return the axis whose plain count is this one's with `ceil`, at every length."""
        most = maximum(self.span - 1, self.after)
        return replace(self, after=minimum(self.after + self.stride - 1, most))

    def same(self, *, upper: bool) -> Window:
        """Pad so that each stride of the input gives one result. An odd element goes `upper`."""
        total = maximum((self.length - 1) // self.stride * self.stride + self.span - self.length, 0)
        before = (total + (not upper)) // 2
        return replace(self, before=before, after=total - before)

    def places(self, count: int) -> Tensor:
        """Return the index that each tap of each window reads. Padding lies outside the axis."""
        starts = iota(count).reshape([count, 1]) * self.stride - self.before
        return starts + iota(self.taps) * self.dilation


def make_windows(
    lengths: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> list[Window]:
    """One number serves every axis. `pads` are for both sides, or all the fronts, then all ends."""
    if not (rank := len(lengths)):
        raise ValueError("it has no spatial axes")

    def each(values: Sequence[int] | None, default: int, count: int) -> list[int]:
        values = [n if isinstance(n, Size) else int(n) for n in values or [default]]
        if len(values) not in (1, rank, count):
            raise ValueError(f"{values} does not fit {rank} spatial axes")
        return values * (count // len(values))

    sides = each(pads, 0, 2 * rank)
    columns = (each(values, 1, rank) for values in (taps, strides, dilations))
    return list(map(Window, lengths, *columns, sides[:rank], sides[rank:]))


def geometry(windows: Sequence[Window]) -> tuple[list[int], list[int], list[int]]:
    """Return the strides, padding and dilations as Relax takes them."""
    if len(windows) > 3:
        raise ValueError(f"it has {len(windows)} spatial axes, and 1 to 3 are supported")
    padding = [w.before for w in windows] + [w.after for w in windows]
    strides, dilations = [w.stride for w in windows], [w.dilation for w in windows]
    return list(map(int, strides)), list(map(int, padding)), list(map(int, dilations))
