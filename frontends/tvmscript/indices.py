"""Where one axis of a buffer is read or written, in all the iterations of a nest at once.

A loop is known by its position in the nest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tvm
from tvm import tirx

from fusetune.core.arrays import Array
from fusetune.core.region import Whole, is_within
from fusetune.core.size import magnitude
from fusetune.frontends.algebra.indexing import look_up
from fusetune.frontends.algebra.layers.strides import strided
from fusetune.frontends.algebra.shapes import flip
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.tvmscript.statements import Expr, OpaqueError
from fusetune.tir.sizes import formula, is_of_sizes


@dataclass(frozen=True)
class Listed:
    """Any index of fixed loops. `places` has an axis for each loop, of size 1 if it has no say."""

    places: Array

    @property
    def loops(self) -> list[int]:
        """Those that it depends on, the one with the longest step first."""
        loops = [loop for loop, size in enumerate(self.places.shape) if size > 1]
        return sorted(loops, key=lambda loop: -abs(int(np.diff(self.places, axis=loop).flat[0])))

    @property
    def ends(self) -> tuple[Whole, Whole]:
        return int(self.places.min()), int(self.places.max())

    def step(self, loop: int) -> Whole | None:
        steps = np.unique(np.diff(self.places, axis=loop))
        return int(steps[0]) if len(steps) == 1 else None

    def shifted(self, distance: Whole) -> Listed:
        return Listed(self.places + int(distance))

    def enumerates(self, length: Whole) -> bool:
        """Tell whether its `loops` go through a whole axis in order."""
        return self._in_order.size == length and np.array_equal(
            self._in_order.ravel(), range(length)
        )

    def gather(self, x: Tensor, axis: int) -> Tensor:
        """Replace `axis` by one for each of its `loops`."""
        return look_up(x, Tensor(self._in_order), axis, "clip")

    @property
    def _in_order(self) -> Array:
        moved = np.moveaxis(self.places, self.loops, range(len(self.loops)))
        return moved.reshape(moved.shape[: len(self.loops)])


@dataclass(frozen=True)
class Affine:
    """`offset` plus each loop times its step. Any of those, and of the `extents`, may be a Size."""

    extents: Sequence[Whole]
    steps: Mapping[int, Whole]
    offset: Whole = 0

    @staticmethod
    def of(expr: Expr, loops: Mapping[Expr, Whole]) -> Affine:
        def parts(own: Expr) -> dict[int | None, Whole]:
            if is_of_sizes(own):
                return {None: formula(own)}
            if isinstance(own, tvm.ir.Var) and own in loops:
                return {list(loops).index(own): 1}
            if isinstance(own, tirx.Cast) and str(own.ty.dtype) in ("int32", "int64"):
                return parts(own.value)
            if isinstance(own, tirx.Add | tirx.Sub):
                a, b, sign = parts(own.a), parts(own.b), 1 if isinstance(own, tirx.Add) else -1
                return {key: a.get(key, 0) + sign * b.get(key, 0) for key in a | b}
            if isinstance(own, tirx.Mul) and any(map(is_of_sizes, (own.a, own.b))):
                term, factor = sorted((own.a, own.b), key=is_of_sizes)
                return {key: each * formula(factor) for key, each in parts(term).items()}
            raise OpaqueError

        found, extents = parts(expr), list(loops.values())
        steps = {n: step for n, step in found.items() if n is not None and step and extents[n] != 1}
        return Affine(extents, steps, found.get(None, 0))

    @property
    def loops(self) -> list[int]:
        return sorted(self.steps, key=lambda loop: -magnitude(self.steps[loop]))

    @property
    def ends(self) -> tuple[Whole, Whole]:
        reaches = [(step > 0, step * (self.extents[n] - 1)) for n, step in self.steps.items()]
        low, high = (sum(reach for up, reach in reaches if up == side) for side in (False, True))
        return self.offset + low, self.offset + high

    def step(self, loop: int) -> Whole | None:
        return self.steps[loop]

    def shifted(self, distance: Whole) -> Affine:
        return replace(self, offset=self.offset + distance)

    def enumerates(self, length: Whole) -> bool:
        gaps, covered = [self.offset], 1
        for loop in reversed(self.loops):
            gaps.append(self.steps[loop] - covered)
            covered *= self.extents[loop]
        return all(is_within(each, 0, 1) for each in (*gaps, length - covered))

    def gather(self, x: Tensor, axis: int) -> Tensor:
        steps, sizes = ([own[n] for n in self.loops] for own in (self.steps, self.extents))
        rising = strided(x, axis, sizes, [n if n > 0 else -n for n in steps], self.ends[0])
        return flip(rising, [axis + i for i, step in enumerate(steps) if step < 0])


Index = Listed | Affine
