"""The end of every CPU kernel: the epilogue, then the store through the write map."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fusetune.core.workload import is_cheap_epilogue
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.loops import Tensor
from fusetune.schedules.elementwise import Functions, apply_steps
from fusetune.schedules.statements import Expr, Index
from fusetune.schedules.transcendental import erf, exp, normal_cdf, tanh
from fusetune.schedules.writing import Writing

FUNCTIONS = Functions(*(partial(each, let=loops.keep) for each in (exp, erf, tanh, normal_cdf)))


class Writer(Writing[Tensor]):
    tensor = Tensor

    def turned(self, lanes: int) -> Writer | None:
        """Return the writer with its last two axes swapped, if only then its vectors are plain."""
        rank = len(self.outputs[0].view.axes)
        order = [*range(rank - 2), rank - 1, rank - 2]
        extras, outputs = (
            tuple(Tensor(each.buffer, each.view.permute(order), lanes) for each in tensors)
            for tensors in (self.extras, self.outputs)
        )
        is_better = outputs[0].has_plain_vectors and not self.outputs[0].has_plain_vectors
        is_long = outputs[0].view.shape[-1] >= lanes
        return Writer(extras, outputs, self.epilogue) if is_better and is_long else None

    @property
    def _is_plain(self) -> bool:
        return all(tensor.has_plain_vectors for tensor in (*self.extras, *self.outputs))

    @property
    def abreast(self) -> int:
        """How many vectors `write` should be given as one."""
        return loops.ABREAST if self._is_plain and self.is_bulky else 1

    @property
    def is_bulky(self) -> bool:
        """Whether `write` is so much code that a copy for each register would compile slowly."""
        return not (self._is_plain and is_cheap_epilogue([step.op for step in self.epilogue]))

    def write(self, indices: Sequence[Index], value: Expr, lanes: int) -> None:
        extras = [extra.load(indices, lanes) for extra in self.extras]
        result = apply_steps(self.epilogue, value, extras, loops.keep, FUNCTIONS)
        for output in self.outputs:
            output.store(indices, result, lanes)

    def prefetch(self, indices: Sequence[Index]) -> None:
        """Ask for the lines that `write` will touch, except those of broadcast extras."""
        for tensor in (*self.extras, *self.outputs):
            if not tensor.view.is_broadcast:
                loops.prefetch(tensor.buffer, tensor.view.locate(indices))
