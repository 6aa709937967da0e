"""Keeps a NaN, an infinity or a very loud pixel out of the outputs whose window does not hold it.

Winograd's transforms mix a whole patch, so each output's error is in proportion to the loudest
pixel there. Loudness is measured as energy: the sum of squares, with each channel weighted by its
filters. An output whose window has too small a share of its patch's energy is computed directly.

for patch:                                  # while it is transformed
    compare its energy with that of a few pixels, one of which lies in every window
    if that leaves a doubt: find each window's energy, and mark the outputs
for panel, patch with marks, row with marks:
    recover the filters from the panel, and convolve; a window of zeros needs neither
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from math import inf, nan

import numpy as np
from tvm import tirx

from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.register_tile import RegisterTile
from fusetune.schedules.cpu.winograd_patches import Patch, Plan, Write, combine
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    branches,
    ceil_div,
    integer,
    let,
    registers,
    serial,
    when,
)
from fusetune.tir.vectors import lanes_of

Filters = Callable[[Index, Index, Index, Index], Expr]
"""Reads a vector of transformed filters in floats, at a panel, point, channel and first filter."""

_LEAST_SHARE = {2: 0.0, 3: 2.0**-12, 4: 2.0**-10, 5: 2.0**-10, 6: 2.0**-10}
"""For each m. With this share, a window's error stays under about 1e-3 of its usual output. F(2×2)
never mixes windows, and only turns an infinity into NaN. A ResNet's least shares are about 2⁻⁵."""
_FAINT = 1e-30
"""An energy near which squares underflow. Nothing this quiet counts as loud."""

_ROW = 8
"""A set of a patch's outputs is 64 bits, with so many for each row."""
_BY_TRANSFORM, _REST, _DIRECT = _SETS = range(3)
"""The direct outputs are those of the rest whose windows are not all zero."""


def _has(outputs: Expr, y: Index, x: Index) -> Expr:
    return (outputs >> integer(y * _ROW + x)) & integer(1) > 0


def _lowest_bits(count: Index) -> Expr:
    return (integer(1) << integer(count)) - 1


class UnevenPatches:
    """The marks of one block's patches. `gains` has each channel's weight in an energy."""

    def __init__(self, plan: Plan, gains: Tensor, filters: Filters, lanes: int) -> None:
        self._plan, self._gains, self._filters, self._lanes = plan, gains, filters, lanes
        self._marks = loops.workspace(plan.block_patches * len(_SETS), "int64")
        self._pixels = loops.workspace(plan.points * plan.depth)

    def add_energy(self, energy: Buffer, values: Sequence[Expr], channel: Index) -> None:
        """Add that of some pixels' vectors of channels, lane by lane."""
        lanes, squares = lanes_of(values[0]), reduce(operator.add, (x * x for x in values))
        gains = self._gains.load([channel], lanes)
        loops.store(energy, 0, squares * gains + loops.load(energy, 0, lanes), lanes)

    def judge(self, patch: Patch, slot: Index, energy: Buffer) -> None:
        """Mark a patch's outputs, given its `energy`. No comparison holds for a NaN."""
        least = loops.keep(loops.load(energy, 0, self._lanes) * _LEAST_SHARE[self._plan.m])
        margins = [self._energy(patch, each) - least for each in self._probes(patch)]
        totals = loops.keep(loops.lane_totals(margins))
        is_even = (loops.part(totals, number, 1) >= -_FAINT for number in range(len(margins)))
        existing = self._existing(patch)
        for passes in branches(tirx.all(*is_even)):
            rest, direct = (
                existing & each for each in ((0, 0) if passes else self._spoiled(patch))
            )
            for number, outputs in zip(_SETS, (existing ^ rest, rest, direct), strict=True):
                loops.store(self._marks, slot * len(_SETS) + number, outputs)

    def by_transform(self, slot: Index) -> Callable[[Index, Index], Expr]:
        """Return what tells whether the output at (y, x) exists, and the transform has it right."""
        return partial(_has, self._marked(slot, _BY_TRANSFORM))

    def write_rest(self, patch: Patch, slot: Index, panel: Index, size: int, write: Write) -> None:
        """Write the other outputs, for the first `size` filters of a panel."""
        plan, (rest, direct) = self._plan, (self._marked(slot, n) for n in (_REST, _DIRECT))
        with when(rest > 0):
            results, first = loops.stack(plan.m * plan.width)
            with when(direct > 0):
                self._copy(patch, let(panel // plan.bundle_panels))
            with serial(plan.m) as y:
                with when(direct >> y * _ROW & _lowest_bits(_ROW) > 0):
                    with serial(ceil_div(size, self._lanes)) as vector:
                        sums = self._convolve(y, panel, vector * self._lanes)
                        for x, _ in sums.cells():
                            at = first + x * plan.width + vector * self._lanes
                            loops.store(results, at, sums.get(x, 0), self._lanes)
                with serial(plan.m) as x, when(_has(rest, y, x)):
                    for start, lanes in loops.tiles(size, self._lanes):
                        value = loops.load(results, first + x * plan.width + start, lanes)
                        write(y, x, start, let(loops.either(_has(direct, y, x), value, 0, lanes)))

    def _marked(self, slot: Index, number: int) -> Expr:
        return let(loops.load(self._marks, slot * len(_SETS) + number))

    def _existing(self, patch: Patch) -> Expr:
        pairs = zip(self._plan.extents, patch.origin, strict=True)
        rows, columns = (loops.smaller(extent - first, self._plan.m) for extent, first in pairs)
        each_row = integer(sum(1 << y * _ROW for y in range(self._plan.m)))
        return let(_lowest_bits(columns) * each_row & _lowest_bits(rows * _ROW))

    def _probes(self, patch: Patch) -> list[list[Index]]:
        """One in the padding moves to the image's edge, unless a window could miss the image."""
        places = [2, self._plan.m - 1] if self._plan.m > 3 else [2]
        pixels = [patch.pixel(y, x) for y, x in product(places, places)]
        if any(max(each.before, each.after) > 2 for each in patch.axes[-2:]):
            return pixels
        lengths = patch.image.view.shape[-3:-1]
        return [
            [loops.smaller(index, length - 1) for index, length in zip(each, lengths, strict=True)]
            for each in pixels
        ]

    def _energy(self, patch: Patch, pixel: Sequence[Index]) -> Expr:
        energy = loops.filled(0.0, self._lanes)
        with when(patch.holds(pixel)):
            for channel, lanes in loops.tiles(self._plan.channels, self._lanes):
                self.add_energy(energy, [patch.read(pixel, channel, lanes)], channel)
        return loops.load(energy, 0, self._lanes)

    def _spoiled(self, patch: Patch) -> tuple[Expr, Expr]:
        """Return the rest and the direct outputs.

        A window with a NaN gives NaN either way, unless that lies in another bundle's channels.
        """
        plan, energies = self._plan, loops.filled(0.0, (self._plan.side + 1) * _ROW)
        with serial(plan.side) as y:
            row = loops.filled(0.0, _ROW * self._lanes)
            with serial(plan.side) as x:
                own = self._energy(patch, patch.pixel(y, x))
                loops.store(row, x * self._lanes, own, self._lanes)
            vectors = [loops.load(row, x * self._lanes, self._lanes) for x in range(_ROW)]
            loops.store(energies, y * _ROW, loops.lane_totals(vectors), _ROW)

        def total(starts: Sequence[Index]) -> Expr:
            rows = (loops.load(energies, start, _ROW) for start in starts)
            return loops.keep(reduce(operator.add, rows))

        whole = loops.folded(total(range(0, plan.side * _ROW, _ROW)), operator.add)
        least = tirx.Select(whole < inf, whole * _LEAST_SHARE[plan.m] - _FAINT, loops.splat(nan, 1))
        least, found = loops.keep(loops.splat(least, _ROW)), registers(2 * _ROW, "int64")
        none = loops.splat(integer(0), _ROW)
        loops.store(found, 0, loops.splat(integer(0), 2 * _ROW), 2 * _ROW)
        with serial(plan.m) as y:
            windows = total(
                [(y + down) * _ROW + across for down in range(3) for across in range(3)]
            )
            bits = loops.splat(integer(1), _ROW) << tirx.Ramp(y * _ROW, integer(1), _ROW)
            is_right = tirx.any(windows >= least, *[tirx.isnan(windows)] * (plan.bundles == 1))
            rest = let(tirx.Select(is_right, none, bits))
            direct = tirx.Select(windows <= loops.splat(0.0, _ROW), none, rest)
            for at, outputs in ((0, rest), (_ROW, direct)):
                loops.store(found, at, loops.load(found, at, _ROW) | outputs, _ROW)
        rest, direct = (loops.folded(loops.load(found, at, _ROW), operator.or_) for at in (0, _ROW))
        return rest, direct

    def _copy(self, patch: Patch, bundle: Index) -> None:
        plan = self._plan
        with serial(plan.side) as y, serial(plan.side) as x:
            for channel, lanes in loops.tiles(plan.depth, self._lanes):
                value = patch.read(patch.pixel(y, x), bundle * plan.depth + channel, lanes)
                loops.store(self._pixels, (y * plan.side + x) * plan.depth + channel, value, lanes)

    def _convolve(self, y: Index, panel: Index, start: Index) -> RegisterTile:
        """Return one row of outputs, for the vector of filters from `start`."""
        plan, lanes = self._plan, self._lanes
        sums = RegisterTile(plan.m, 1, lanes)
        with sums.long_sums(9 * plan.depth) as summing, summing.loop(plan.depth, 9) as channel:
            for (down, across), tap in self._taps(panel, channel, start).items():
                for x, _ in sums.cells():
                    at = ((y + down) * plan.side + x + across) * plan.depth + channel
                    sums.put(
                        x,
                        0,
                        loops.splat(loops.load(self._pixels, at), lanes) * tap + sums.get(x, 0),
                    )
        return sums

    def _taps(self, panel: Index, channel: Index, start: Index) -> dict[tuple[int, int], Expr]:
        """Three of a filter's points on each axis determine it, so no second copy is stored."""
        plan, points = self._plan, [0, 1, self._plan.side - 1]
        inverse = np.linalg.inv(plan.matrices[1][points]).round(12).astype(np.float64)

        def read(y: int, x: int) -> Expr:
            return self._filters(panel, y * plan.side + x, channel, start)

        columns = [combine(inverse, [read(y, x) for y in points]) for x in points]
        rows = [combine(inverse, row) for row in zip(*columns, strict=True)]
        return {(y, x): tap for y, row in enumerate(rows) for x, tap in enumerate(row)}
