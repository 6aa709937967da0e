"""The end of every CPU kernel: the epilogue, then the store through the write map."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusetune.core.view import View
from fusetune.core.workload import Step, Workload, is_cheap_epilogue
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.loops import Expr, Index, Tensor
from fusetune.schedules.elementwise import apply_epilogue


@dataclass(frozen=True)
class Writer:
    extras: tuple[Tensor, ...]
    output: Tensor
    epilogue: tuple[Step, ...]

    @staticmethod
    def declare(workload: Workload, arrange: Callable[[View], View], grain: int) -> Writer:
        """Declare the extras and the output as the function's next arguments.

        `arrange` regroups the output's axes into those that the template loops over.
        """
        *extras, output = (
            Tensor(loops.parameter(operand.size, operand.dtype), arrange(operand.view), grain)
            for operand in (*workload.extras, workload.output)
        )
        return Writer(tuple(extras), output, workload.epilogue)

    @property
    def is_bulky(self) -> bool:
        """Whether `write` is so much code that a copy for each register would compile slowly."""
        plain = all(tensor.has_plain_vectors for tensor in (*self.extras, self.output))
        return not (plain and is_cheap_epilogue([step.op for step in self.epilogue]))

    def write(self, indices: Sequence[Index], value: Expr, lanes: int) -> None:
        extras = [extra.load(indices, lanes) for extra in self.extras]
        self.output.store(indices, apply_epilogue(self.epilogue, value, extras, loops.keep), lanes)

    def prefetch(self, indices: Sequence[Index]) -> None:
        """Ask for the lines that `write` will touch, except those of broadcast extras."""
        for tensor in (*self.extras, self.output):
            if all(stride for axis in tensor.view.axes for _, stride in axis):
                loops.prefetch(tensor.buffer, tensor.view.locate(indices))


def channels_last(view: View) -> View:
    return view.permute([0, *range(2, len(view.axes)), 1])
