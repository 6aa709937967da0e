"""Read and write maps: where each element of a logical tensor lies in a flat buffer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusetune.core.size import exact_quotient, least, magnitude

Shape = tuple[int, ...]
Axis = tuple[tuple[int, int], ...]
"""The (extent, stride) factors of one axis, outermost first. An axis of length 1 has none."""


def coalesce(factors: Iterable[tuple[int, int]]) -> Axis:
    """Return the shortest spelling of an axis, so that equal maps compare equal."""
    merged: list[tuple[int, int]] = []
    for extent, stride in factors:
        if extent == 1:
            continue
        if merged and merged[-1][1] == extent * stride:
            merged[-1] = (merged[-1][0] * extent, stride)
        else:
            merged.append((extent, stride))
    return tuple(merged)


def axis_length(axis: Axis) -> int:
    return prod(extent for extent, _ in axis)


def axis_offset(axis: Axis, index: Any) -> Any:
    """Return the offset of `index`, which is an integer, an array or a TIR expression."""
    offset = 0
    for extent, stride in reversed(axis[1:]):
        offset = offset + index % extent * stride
        index = index // extent
    return offset + index * axis[0][1] if axis else offset


@dataclass(frozen=True)
class View:
    """A strided map whose axes may each have several factors.

    The factors let any axes merge, such as the heads of a transposed tensor, where plain strides
    would need a copy. A method that returns None found that only a copy can give its result.
    """

    axes: tuple[Axis, ...]
    offset: int = 0

    @staticmethod
    def dense(shape: Sequence[int], order: Sequence[int] | None = None) -> View:
        """Return a gapless map whose axes lie in `order`, outermost first (row-major if None)."""
        axes: list[Axis] = [()] * len(shape)
        stride = 1
        for axis in reversed(range(len(shape)) if order is None else order):
            axes[axis] = coalesce([(shape[axis], stride)])
            stride *= shape[axis]
        return View(tuple(axes))

    @cached_property
    def shape(self) -> Shape:
        return tuple(axis_length(axis) for axis in self.axes)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the outermost in memory to the innermost; unit and broadcast ones first."""

        def depth(axis: int) -> float:
            stride = self.axes[axis][-1][1] if self.axes[axis] else 0
            return -magnitude(stride) if stride else -np.inf

        return tuple(sorted(range(len(self.axes)), key=depth))

    @property
    def is_broadcast(self) -> bool:
        return not all(stride for axis in self.axes for _, stride in axis)

    def locate(self, indices: Sequence[Any]) -> Any:
        """Return the buffer position of the element at `indices`."""
        offsets = (axis_offset(axis, i) for axis, i in zip(self.axes, indices, strict=True))
        return sum(offsets, self.offset)

    def gather(self, buffer: NDArray[Any]) -> NDArray[Any]:
        """Return the logical tensor that this view shows of `buffer`."""
        flat = buffer.reshape(-1)
        factors = [factor for axis in self.axes for factor in axis]
        window = np.lib.stride_tricks.as_strided(
            flat[self.offset :],
            [extent for extent, _ in factors],
            [stride * flat.itemsize for _, stride in factors],
            writeable=False,
        )
        return window.reshape(self.shape)

    def shifted(self, distance: int) -> View:
        return View(self.axes, self.offset + distance)

    def permute(self, order: Sequence[int]) -> View:
        return View(tuple(self.axes[axis] for axis in order), self.offset)

    def merge(self, *counts: int) -> View:
        """Join runs of neighbouring axes: `counts` gives the number of axes in each run."""
        rest = iter(self.axes)
        runs = ([next(rest) for _ in range(count)] for count in counts)
        return View(tuple(coalesce(f for axis in run for f in axis) for run in runs), self.offset)

    def reshape(self, shape: Sequence[int]) -> View | None:
        if 0 in shape:
            return View.dense(shape)
        pending = list(reversed(self.merge(len(self.axes)).axes[0]))
        if len(pending) == 1:
            dense, ((_, unit),) = View.dense(shape).axes, pending
            return View(tuple(tuple((e, s * unit) for e, s in axis) for axis in dense), self.offset)
        axes = []
        for length in shape:
            factors = []
            while length != 1:
                if not pending:
                    return None
                extent, stride = pending.pop()
                if (rest := exact_quotient(length, extent)) is not None:
                    factors.append((extent, stride))
                    length = rest
                elif (rest := exact_quotient(extent, length)) is not None:
                    factors.append((length, stride * rest))
                    pending.append((rest, stride))
                    length = 1
                else:
                    return None
            axes.append(coalesce(factors))
        return View(tuple(axes), self.offset)

    def broadcast(self, shape: Sequence[int]) -> View:
        """Repeat the unit axes, and add leading ones, as NumPy does."""
        own = ((),) * (len(shape) - len(self.axes)) + self.axes
        axes = (axis or coalesce([(length, 0)]) for axis, length in zip(own, shape, strict=True))
        return View(tuple(axes), self.offset)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> View | None:
        """Keep `count` indices, which all lie inside the axis."""
        factors, offset = self.axes[axis], 0
        if start == 0 and count == axis_length(factors):
            return self
        if len(factors) < 2 or count == 0:
            stride = factors[-1][1] if factors else 0
            sliced, offset = coalesce([(count, stride * step)]), start * stride if count else 0
        elif step == 1 and (runs := _whole_runs(start, count, axis_length(factors[1:]))):
            sliced, offset = (
                coalesce([(runs[1], factors[0][1]), *factors[1:]]),
                runs[0] * factors[0][1],
            )
        elif _in_one_run(factors, start, start + (count - 1) * step):
            sliced, offset = coalesce([(count, factors[-1][1] * step)]), axis_offset(factors, start)
        else:
            return None
        return View((*self.axes[:axis], sliced, *self.axes[axis + 1 :]), self.offset + offset)


def _whole_runs(start: int, count: int, unit: int) -> tuple[int, int] | None:
    runs = exact_quotient(start, unit), exact_quotient(count, unit)
    return None if None in runs else runs


def _in_one_run(factors: Axis, first: int, last: int) -> bool:
    """A length that only a call knows can be divided only into what lies before its end."""
    if all(isinstance(extent, int) for extent, _ in factors[1:]):
        return first // factors[-1][0] == last // factors[-1][0]
    return all(least(factors[-1][0] - each) > 0 for each in (first, last))
