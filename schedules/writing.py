"""What ends a kernel on any device: the epilogue's own operands, its steps, and the outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from fusetune.core.operand import Operand
from fusetune.core.view import View
from fusetune.core.workload import Step, Workload
from fusetune.tir.statements import parameter

T = TypeVar("T")


@dataclass(frozen=True)
class Writing(Generic[T]):
    """Each device's `Writer` adds a `write`, for its own kind of `tensor`."""

    extras: tuple[T, ...]
    outputs: tuple[T, ...]
    epilogue: tuple[Step, ...]
    pairs: int = 0
    """Those of a row, if the epilogue takes columns in pairs. `write` then needs whole pairs."""

    tensor: ClassVar[type[Any]]

    @classmethod
    def _declare(cls, operand: Operand, view: View, *details: int) -> Any:
        return cls.tensor(parameter(operand.size, operand.dtype), view, *details)

    @classmethod
    def declare(cls, workload: Workload, arrange: Callable[[View], View], *details: int) -> Self:
        """Declare the extras and the outputs as the function's next arguments.

        `arrange` regroups the output's axes into those that the template loops over. `details` are
        the further fields of each tensor: on a CPU, its grain.
        """
        extras, outputs = (
            tuple(cls._declare(o, arrange(o.view), *details) for o in side)
            for side in (workload.extras, workload.outputs)
        )
        return cls(extras, outputs, workload.epilogue, workload.pairs)
