"""Elementwise regions, and copies from one layout to another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from fusetune.core.families.family import Family, Operands
from fusetune.core.operand import Operand
from fusetune.core.programs.nests import Nests, Tensor
from fusetune.core.size import most
from fusetune.core.view import Shape


@dataclass(frozen=True)
class Elementwise(Family):
    """It has one operand, which the epilogue reads as the anchor's result."""

    name = "elementwise"
    reads_across = False

    def as_stages(self, nests: Nests, operands: Sequence[Tensor], result: Shape) -> Tensor:
        return operands[0]

    def gpu_gain(self, operands: Operands, extras: Operands, output: Operand) -> float:
        """Only a program can turn tiles round in shared memory."""
        whole = (x.view for x in (*operands, *extras) if most(x.size) >= most(prod(output.shape)))
        return 0.5 if any(each.order[-1:] != output.view.order[-1:] for each in whole) else 1

    def can_group(self, operands: Operands) -> bool:
        return True

    def can_batch(self, operands: Operands) -> bool:
        return True
