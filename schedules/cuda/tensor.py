"""Reading and writing global memory through maps, in the widest accesses that they allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.core.operand import Operand
from fusetune.core.precision import NARROW
from fusetune.core.size import gcd
from fusetune.core.view import View
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.instructions import WIDEST_BYTES, move
from fusetune.schedules.elementwise import LIBRARY, apply_steps, apply_to_pairs
from fusetune.schedules.writing import Writing
from fusetune.tir.statements import Buffer, Expr, Index, parameter, registers, unrolled

Run = Callable[[Index], Expr]
"""Consecutive values that a thread holds, by their number."""


def item_bytes(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def run_length(view: View, axis: int, dtype: str) -> int:
    """Return how many elements along `axis` one aligned access can move."""
    extent, stride = (view.axes[axis] or ((1, 0),))[-1]
    strides = [each for factors in view.axes for _, each in factors]
    if stride != 1:
        return 1
    strides.remove(1)
    return gcd(WIDEST_BYTES // item_bytes(dtype), extent, view.offset, *strides)


@dataclass(frozen=True)
class Tensor:
    """A buffer seen through a view. A run goes along the last axis, from a multiple of its size.

    A `shift` moves the view by what only the kernel knows, and must keep its runs aligned.
    """

    buffer: Buffer
    view: View
    shift: Index = 0

    @staticmethod
    def declare(operand: Operand, arrange: Callable[[View], View]) -> Tensor:
        return Tensor(parameter(operand.size, operand.dtype), arrange(operand.view))

    @property
    def dtype(self) -> str:
        return str(self.buffer.ty.dtype)

    def _transfer(
        self, indices: Sequence[Index], count: int, copy: Callable[[Index, Index, int], None]
    ) -> None:
        width = gcd(count, run_length(self.view, -1, self.dtype))
        with unrolled(count // width) as number:
            position = self.view.locate([*indices[:-1], indices[-1] + number * width])
            copy(number * width, position + self.shift, width)

    def load(self, indices: Sequence[Index], count: int, conditions: Sequence[Expr] = ()) -> Run:
        """Read a run, or give zeros unless `conditions` hold."""
        held = registers(count, self.dtype)
        self._transfer(
            indices, count, lambda at, far, n: move((held, at), (self.buffer, far), n, conditions)
        )
        return lambda lane: threads.widened(held[lane])

    def store(self, indices: Sequence[Index], count: int, values: Run) -> None:
        held = registers(count, self.dtype)
        with unrolled(count) as lane:
            threads.store(held, lane, values(lane))
        self._transfer(indices, count, lambda at, far, n: move((self.buffer, far), (held, at), n))


class Writer(Writing[Tensor]):
    """The end of every kernel: the epilogue, then the store through the write map."""

    tensor = Tensor

    def write(self, indices: Sequence[Index], count: int, values: Run) -> None:
        self.store(indices, count, self.finish(indices, count, values))

    def results(self, count: int) -> int:
        """Return how many results a run of so many values gives."""
        return count // 2 * self._sides(self.outputs[0]) if self.pairs else count

    def finish(self, indices: Sequence[Index], count: int, values: Run) -> Run:
        """Read the extras, and return the epilogue's results."""
        extras = [each.load(*self._run(each, indices, count)) for each in self.extras]
        if self.pairs:
            return self._finish_pairs(count, values, extras)
        dtype = (
            "float32" if self.epilogue or self.outputs[0].dtype in NARROW else self.outputs[0].dtype
        )
        results = registers(count, dtype)
        with unrolled(count) as lane:
            operands = [extra(lane) for extra in extras]
            result = apply_steps(self.epilogue, values(lane), operands, threads.keep, LIBRARY)
            threads.store(results, lane, result)
        return lambda lane: results[lane]

    def store(self, indices: Sequence[Index], count: int, results: Run) -> None:
        for output in self.outputs:
            output.store(*self._run(output, indices, count), results)

    def _finish_pairs(self, count: int, values: Run, extras: Sequence[Run]) -> Run:
        sources = [(values, 2), *zip(extras, map(self._sides, self.extras), strict=True)]
        results = registers(self.results(count))
        with unrolled(count // 2) as pair:
            anchor, *others = ([read(pair * n + side) for side in range(n)] for read, n in sources)
            result = apply_to_pairs(self.epilogue, anchor, others, threads.keep, LIBRARY)
            for side, value in enumerate(result):
                threads.store(results, pair * len(result) + side, value)
        return lambda lane: results[lane]

    def _sides(self, tensor: Tensor) -> int:
        """Return its columns for each pair."""
        return tensor.view.shape[-1] // self.pairs

    def _run(
        self, tensor: Tensor, indices: Sequence[Index], count: int
    ) -> tuple[Sequence[Index], int]:
        if self.pairs and self._sides(tensor) == 1:
            return [*indices[:-1], indices[-1] // 2], count // 2
        return indices, count
