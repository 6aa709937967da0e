"""The end of every CPU kernel: the epilogue, then the store through the write map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import gcd

import numpy as np
from tvm import tirx

from fusetune.core.operand import Operand
from fusetune.core.scalars import is_cheap_epilogue
from fusetune.core.size import most
from fusetune.core.view import View
from fusetune.schedules.cpu import functions, loops
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.elementwise import Functions, Sides, apply_steps, apply_to_pairs
from fusetune.schedules.writing import Writing
from fusetune.tir.statements import Expr, Index
from fusetune.tir.vectors import converted


def _round(x: Expr) -> Expr:
    """Unlike `nearbyint`, LLVM joins this with a conversion to an integer."""
    return tirx.call_llvm_pure_intrin(x.ty.dtype, "llvm.rint", x)


_FORMULAS = ("exp", "erf", "tanh", "normal_cdf", "log", "power")
FUNCTIONS = Functions(round=_round, **{name: functions.FUNCTIONS[name] for name in _FORMULAS})
IN_SOFTMAX = replace(FUNCTIONS, exp=functions.FUNCTIONS["decay"])


class Writer(Writing[Tensor]):
    @classmethod
    def _declare(cls, operand: Operand, view: View, *details: int) -> Tensor:
        return loops.declare(operand, view, *details)

    def turned(self, lanes: int, *, in_runs: bool = False) -> Writer | None:
        """Return the writer with its last two axes swapped, if only then its vectors are plain.

        `in_runs` promises that none will cross a multiple of its tensors' grain, as an image's end.
        """
        if self.pairs:
            return None
        rank = len(self.outputs[0].view.axes)
        order = [*range(rank - 2), rank - 1, rank - 2]
        rows = (each.view.axes[-2] for each in (*self.extras, *self.outputs))
        runs = [axis[-1][0] for axis in rows if len(axis) > 1]
        run = gcd(*runs) if all(isinstance(each, int) for each in runs) else 0
        grain = run if in_runs and run > lanes and run % lanes else lanes
        extras, outputs = (
            tuple(replace(each, view=each.view.permute(order), grain=grain) for each in tensors)
            for tensors in (self.extras, self.outputs)
        )
        is_better = outputs[0].has_plain_vectors and not self.outputs[0].has_plain_vectors
        is_long = most(outputs[0].view.shape[-1]) >= lanes
        return Writer(extras, outputs, self.epilogue) if is_better and is_long else None

    @property
    def _is_plain(self) -> bool:
        return all(self._grained(each).has_plain_vectors for each in (*self.extras, *self.outputs))

    def _is_half(self, tensor: Tensor) -> bool:
        """Tell whether `tensor` has one column for each pair of the anchor's."""
        return self.pairs != 0 and tensor.view.shape[-1] == self.pairs

    def _grained(self, tensor: Tensor) -> Tensor:
        return replace(tensor, grain=tensor.grain // 2) if self._is_half(tensor) else tensor

    def _place(self, tensor: Tensor, indices: Sequence[Index]) -> Sequence[Index]:
        return [*indices[:-1], indices[-1] // 2] if self._is_half(tensor) else indices

    @property
    def abreast(self) -> int:
        """How many vectors `write` should be given as one."""
        return loops.ABREAST if self._is_plain and self.is_bulky else 1

    @property
    def is_bulky(self) -> bool:
        """Whether `write` is so much code that a copy for each register would compile slowly."""
        is_cheap = is_cheap_epilogue([step.op for step in self.epilogue]) and not self.pairs
        return not (self._is_plain and is_cheap)

    def write(self, indices: Sequence[Index], value: Expr, lanes: int) -> None:
        if self.pairs:
            self._write_pairs(indices, value, lanes // 2)
            return
        extras = [extra.load(indices, lanes) for extra in self.extras]
        result = apply_steps(self.epilogue, value, extras, loops.keep, FUNCTIONS)
        for output in self.outputs:
            output.store(indices, result, lanes)

    def _write_pairs(self, indices: Sequence[Index], value: Expr, pairs: int) -> None:
        """Two vectors are shuffled into one of even and one of odd columns, so no lane is idle."""

        def apart(vector: Expr) -> Sides:
            kept = loops.keep(converted(vector, "float32"))
            return [loops.every_other(kept, side) for side in range(2)]

        def read(extra: Tensor) -> Sides:
            if self._is_half(extra):
                return [self._grained(extra).load(self._place(extra, indices), pairs)]
            return apart(extra.load(indices, 2 * pairs))

        extras = list(map(read, self.extras))
        sides = apply_to_pairs(self.epilogue, apart(value), extras, loops.keep, FUNCTIONS)
        for output in self.outputs:
            place = self._place(output, indices)
            self._grained(output).store(place, loops.interleaved(sides), pairs * len(sides))

    @property
    def columns_in_a_line(self) -> int:
        """Of the widest type among those that `prefetch` asks for."""
        tensors = (each for each in (*self.extras, *self.outputs) if not each.view.is_broadcast)
        return (
            4 * loops.LINE // max(np.dtype(str(each.buffer.ty.dtype)).itemsize for each in tensors)
        )

    def prefetch(self, indices: Sequence[Index]) -> None:
        """Ask for the lines that `write` will touch, except those of broadcast extras."""
        for tensor in (*self.extras, *self.outputs):
            if not tensor.view.is_broadcast:
                loops.prefetch(tensor.buffer, tensor.view.locate(self._place(tensor, indices)))
