"""The patches of Winograd's convolution: their sizes, their pixels and their transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu import register_tile as rt
from fusetune.schedules.cpu.cook_toom import Matrix, Transforms
from fusetune.schedules.cpu.loops import LINE, Tensor
from fusetune.schedules.windows import WindowAxis
from fusetune.schedules.words import like
from fusetune.tir.statements import Expr, Index, ceil_div, let, registers, serial, unravel
from fusetune.tir.vectors import scalar_type

Write = Callable[[Index, Index, Index, Expr], None]
"""Writes a vector at an output's (y, x) in the patch, and at a first filter in the panel."""


@dataclass(frozen=True)
class Plan:
    """The sizes that follow from the knobs. A patch is the input of m×m output pixels."""

    m: int
    side: int
    extents: tuple[int, ...]
    """The output's height and width."""
    grid: tuple[int, ...]
    patches: int
    bundles: int
    """The convolution's own groups. Each has its share of the `channels`, and so many `filters`."""
    channels: int
    filters: int
    height: int
    width: int
    tiles: int
    panels: int
    blocks: rt.Blocks
    groups: int
    unroll: int
    matrices: Transforms
    step: int
    """The channels in a word of the transformed patches and filters."""

    @property
    def points(self) -> int:
        return self.side**2

    @property
    def depth(self) -> int:
        return self.channels // self.bundles

    @property
    def bundle_panels(self) -> int:
        return self.panels // self.bundles

    @property
    def block_patches(self) -> int:
        most = self.blocks.longest * self.height
        return min(self.patches, most) if isinstance(most, int) else most

    # Each point has a plane of its own. An odd number of lines between them spreads one patch's
    # points over the cache's sets.
    @property
    def input_plane(self) -> int:
        return (ceil_div(self.block_patches * self.channels // self.step, LINE) | 1) * LINE

    @property
    def product_plane(self) -> int:
        return (ceil_div(self.block_patches * self.width, LINE) | 1) * LINE

    @property
    def transformed_size(self) -> int:
        """The words of all the panels."""
        return self.panels * self.points * self.depth // self.step * self.width

    def patch_word(self, point: Index, slot: Index, channel: Index) -> Index:
        return point * self.input_plane + slot * (self.channels // self.step) + channel // self.step

    def filter_word(self, panel: Index, point: Index, channel: Index) -> Index:
        """Return where a panel's first filter has it."""
        steps = self.depth // self.step
        return ((panel * self.points + point) * steps + channel // self.step) * self.width


@dataclass(frozen=True)
class Patch:
    """The input of one patch, in an `image` with its channels last.

    A volume's slices count as images, and the slices under the window as more channels.
    """

    image: Tensor
    axes: Sequence[WindowAxis]
    number: Sequence[Index]
    """Of its image, and of its slice of the result."""
    origin: Sequence[Index]
    """Its first output pixel."""

    def pixel(self, y: Index, x: Index) -> list[Index]:
        return list(map(WindowAxis.point, self.axes[-2:], self.origin, (y, x)))

    def holds(self, pixel: Sequence[Index]) -> Expr:
        return loops.within(pixel, self.image.view.shape[-1 - len(pixel) : -1])

    def read(self, pixel: Sequence[Index], channel: Index, lanes: int, outside: Expr = 0) -> Expr:
        if len(self.axes) == 3:
            tap, channel = unravel(channel, [self.axes[0].taps, self.image.view.shape[-1]])
            pixel = [self.axes[0].point(self.number[1], tap), *pixel]
        value = self.image.load([self.number[0], *pixel, channel], lanes)
        return let(loops.either(self.holds(pixel), value, outside, lanes))

    def output(self, y: Index, x: Index) -> list[Index]:
        return [*self.number, self.origin[0] + y, self.origin[1] + x]


def transform(
    matrix: Matrix, column: Callable[[Index], Sequence[Expr]], lanes: int, dtype: str = "float32"
) -> Iterator[tuple[Index, int, Expr]]:
    """Give each (row, column, value) of matrix @ block @ matrix.T, given the block by columns."""
    outputs, side = matrix.shape
    halfway = registers(outputs * side * lanes, dtype)
    with serial(side) as x:
        for y, value in enumerate(combine(matrix, column(x))):
            loops.store(halfway, (y * side + x) * lanes, value, lanes)
    with serial(outputs) as row:
        values = [loops.load(halfway, (row * side + x) * lanes, lanes) for x in range(side)]
        for x, value in enumerate(combine(matrix, values)):
            yield row, x, value


def combine(matrix: Matrix, values: Sequence[Expr]) -> list[Expr]:
    """Return matrix @ values. Terms of weight ±1 go first, so that the rest are multiply-adds."""
    results = []
    for weights in matrix.tolist():
        terms = [(weight, value) for weight, value in zip(weights, values, strict=True) if weight]
        (weight, total), *rest = sorted(terms, key=lambda term: (term[0] != 1, term[0] != -1))
        total = _times(total, weight)
        for weight, value in rest:
            total = total - value if weight == -1 else total + _times(value, weight)
        results.append(let(total))
    return results


def _times(value: Expr, weight: float) -> Expr:
    """Integers are unsigned here, and wrap around."""
    if scalar_type(value) == "float32":
        return value * weight
    return value * like(round(weight) % 2**value.ty.dtype.bits, value)
