"""Group norms and instance norms of images whose channels lie last."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from tvm import tirx
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.device import Cpu
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.long_sums import VectorSums, in_registers
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.cpu.templates.rows import read_elements
from fusetune.schedules.cpu.writer import Writer
from fusetune.schedules.long_sums import ROW_CHAIN, Cell
from fusetune.schedules.row_operators import affine
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import (
    Buffer,
    Expr,
    Index,
    ceil_div,
    define,
    integer,
    let,
    parallel,
    parameter,
    serial,
)

_VECTOR_CYCLES = 5
"""For all three passes."""
_CHAIN = 4 * ROW_CHAIN
"""Its sums are in memory, where a carry costs as much as several steps."""


def _roles(workload: Workload) -> list[list[int]]:
    """Return the axes of images, pixels, groups and a group's channels, if they lie so."""
    view, reduced = workload.operands[0].view, workload.attributes(families.Rows).axes
    roles, role = [list[int]() for _ in range(4)], 0
    for axis in (each for each in view.order if not view.axes[each]):
        roles[axis in reduced].append(axis)
    for axis in (each for each in view.order if view.axes[each]):
        role += (axis in reduced) != role % 2
        if role == len(roles):
            return []
        roles[role].append(axis)
    return roles if roles[2] else []


class GroupNorm(Template[Cpu]):
    """A group is a few channels of every pixel, so vectors run along the channels of all groups:

    parallel for image, slab of pixels that stays in the cache:
        keep each channel's mean over the slab, and then its squared distances from that
    parallel for image, part of the pixels:
        join those into each group's mean and variance
        for pixel, vector of channels: write the result through the epilogue
    """

    name = "cpu.group_norm"
    revision = 1
    computes = (families.Rows,)

    @classmethod
    def accepts(cls, workload: Workload, device: Cpu) -> bool:
        return workload.attributes(families.Rows).op == "layer_norm" and bool(_roles(workload))

    def _arrange(self, view: View) -> View:
        """Return it as [image, pixel, channel]."""
        images, pixels, groups, own = _roles(self.tuned.workload)
        ordered = view.permute([*images, *pixels, *groups, *own])
        return ordered.merge(len(images), len(pixels), len(groups) + len(own))

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        return self._arrange(self.workload.operands[0].view).shape

    @property
    def _groups(self) -> int:
        view, roles = self.workload.operands[0].view, _roles(self.tuned.workload)
        return View(tuple(view.axes[axis] for axis in roles[2])).merge(len(roles[2])).shape[0]

    def define_space(self) -> Space:
        return Space({"slab_kib": [16, 32, 64, 128]})

    def fits_ranges(self, knobs: Knobs) -> bool:
        return isinstance(self._shape[2], int)

    def _slab_pixels(self, knobs: Knobs) -> int:
        return max(16, knobs["slab_kib"] * 256 // self._shape[2])

    def _slabs(self, knobs: Knobs) -> int:
        return ceil_div(self._shape[1], self._slab_pixels(knobs))

    def launches(self, knobs: Knobs) -> list[Launch]:
        images = self._shape[0]
        return [Launch((images, self._slabs(knobs))), Launch((images, self.device.threads))]

    def estimate(self, knobs: Knobs) -> Estimate:
        (images, pixels, channels), slabs = self._shape, self._slabs(knobs)
        vectors = images * ceil_div(channels, self.device.lanes)
        cycles = vectors * _VECTOR_CYCLES * (pixels + slabs * self.device.threads)
        balance = costs.imbalance(images * slabs, self.device.threads)
        seconds = costs.seconds(cycles * balance, self.device, 2 * costs.LAUNCH_CYCLES)
        return Estimate(seconds, {"pixels": pixels, "channels": channels, "slabs": slabs})

    def _vectors(self, abreast: int = 1) -> Iterator[tuple[Index, int]]:
        return loops.wide_tiles(self._shape[2], self.device.lanes, abreast)

    def emit(self, knobs: Knobs) -> PrimFunc:
        (images, pixels, channels), lanes, slabs = (
            self._shape,
            self.device.lanes,
            self._slabs(knobs),
        )

        def body() -> None:
            operands = [
                Tensor(parameter(each.size, each.dtype), self._arrange(each.view), lanes)
                for each in self.workload.operands
            ]
            writer = Writer.declare(self.workload, self._arrange, lanes)
            moments = parameter(images * slabs * 2 * channels)
            with parallel(images, slabs) as (image, slab):
                first, end = loops.share(slab, slabs, pixels)
                start, inverse = let((image * slabs + slab) * 2 * channels), _inverse(end - first)

                def element(pixel: Index, channel: Index, count: int) -> Expr:
                    return read_elements(self.workload, operands, [image, pixel, channel], count)[0]

                def squared(pixel: Index, channel: Index, count: int) -> Expr:
                    mean = loops.load(moments, start + channel, count)
                    distance = loops.keep(element(pixel, channel, count) - mean)
                    return distance * distance

                steps = first, end, self._slab_pixels(knobs)
                self._sum(moments, start, steps, element, inverse)
                self._sum(moments, start + channels, steps, squared, 1.0)
            with parallel(images, self.device.threads) as (image, part):
                means, factors = self._join(moments, let(image * slabs * 2 * channels), slabs)
                with serial(*loops.share(part, self.device.threads, pixels)) as pixel:
                    for channel, count in self._vectors(writer.abreast):
                        at = [image, pixel, channel]
                        x, *weights = read_elements(self.workload, operands, at, count)
                        centred = x - loops.load(means, channel, count)
                        writer.write(
                            at,
                            affine(centred * loops.load(factors, channel, count), *weights),
                            count,
                        )

        return define(body)

    def _sum(
        self,
        target: Buffer,
        start: Index,
        steps: Sequence[Index],
        term: Callable[[Index, Index, int], Expr],
        factor: Expr,
    ) -> None:
        """Store each channel's sum of term(step, channel, lanes), times the factor.

        `steps` has the first, the end, and the most that there can be.
        """
        first, end, longest = steps

        def cells() -> Iterator[Cell]:
            return (Cell(target, start + at, at, count) for at, count in self._vectors())

        for channel, count in self._vectors():
            loops.store(target, start + channel, loops.splat(0.0, count), count)
        with VectorSums(cells, self._shape[2], longest, _CHAIN) as summing:
            with summing.loop(end - first, longest=longest) as step:
                for channel, count in self._vectors():
                    new = term(first + step, channel, count)
                    so_far = loops.load(target, start + channel, count)
                    loops.store(target, start + channel, new + so_far, count)
        for channel, count in self._vectors():
            loops.store(
                target, start + channel, loops.load(target, start + channel, count) * factor, count
            )

    def _join(self, moments: Buffer, start: Index, slabs: Index) -> tuple[Buffer, Buffer]:
        """Return its group's mean for each channel, and the inverse of its standard deviation."""
        (_, pixels, channels), epsilon = (
            self._shape,
            self.workload.attributes(families.Rows).epsilon,
        )
        means, factors = loops.workspace(channels), loops.workspace(channels)

        def moment(number: int, slab: Index, channel: Index, count: int) -> Expr:
            return loops.load(moments, start + (2 * slab + number) * channels + channel, count)

        def length(slab: Index) -> Expr:
            first, end = loops.share(slab, slabs, pixels)
            return (end - first).astype("float32")

        def squares(slab: Index, channel: Index, count: int) -> Expr:
            apart = loops.keep(moment(0, slab, channel, count) - loops.load(means, channel, count))
            return moment(1, slab, channel, count) + apart * apart * length(slab)

        inverse, steps = _inverse(pixels * (channels // self._groups)), (0, slabs, slabs)
        self._sum(means, 0, steps, lambda slab, *at: moment(0, slab, *at) * length(slab), inverse)
        self._over_groups(means, lambda total: total)
        self._sum(factors, 0, steps, squares, inverse)
        self._over_groups(factors, lambda total: 1.0 / tirx.sqrt(total + epsilon))
        return means, factors

    def _over_groups(self, values: Buffer, result: Callable[[Expr], Expr]) -> None:
        """Replace each channel's value by the `result` of its group's total."""
        size = self._shape[2] // self._groups
        with serial(self._groups) as group:
            total = loops.filled(0.0, 1)
            with in_registers(total, 1, size, ROW_CHAIN) as summing, summing.loop(size) as channel:
                new = loops.load(values, group * size + channel)
                loops.store(total, 0, loops.load(total, 0) + new)
            own = loops.keep(result(loops.load(total, 0)))
            with serial(group * size, (group + 1) * size) as channel:
                loops.store(values, channel, own)


def _inverse(count: Index) -> Expr:
    return loops.keep(1.0 / integer(count).astype("float32"))
