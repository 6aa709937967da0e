"""Reading and making `quantize` and `dequantize`, whose scale and zero point are scalars."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

import numpy as np
from tvm import relax

from fusetune.fusion.ir.graph import Graph
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, dtype_of, is_constant, op_name

QUANTIZERS = ("quantize", "dequantize")


@dataclass(frozen=True)
class Levels:
    """Integers of `dtype` that stand for (integer - zero) × scale. The scale is above 0."""

    scale: float
    zero: int
    dtype: str

    @staticmethod
    def of(call: Call) -> Levels | None:
        """Return those of a quantiser, if they are known at build time."""
        if op_name(call) not in QUANTIZERS or not all(map(is_constant, call.args[1:])):
            return None
        scale, zero = map(calls.scalar_value, call.args[1:])
        dtype = dtype_of(call if op_name(call) == "quantize" else call.args[0])
        return Levels(scale, int(zero), dtype) if np.finfo(np.float32).tiny <= scale < inf else None

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest number that they can stand for."""
        whole = np.iinfo(self.dtype)
        return (whole.min - self.zero) * self.scale, (whole.max - self.zero) * self.scale

    def _operands(self) -> tuple[Expr, Expr]:
        scale, zero = np.array(self.scale, np.float32), np.array(self.zero, self.dtype)
        return calls.constant(scale), calls.constant(zero)

    def quantize(self, x: Expr) -> Call:
        return relax.op.quantize(x, *self._operands(), -1, self.dtype)

    def dequantize(self, integers: Expr) -> Call:
        return relax.op.dequantize(integers, *self._operands(), -1, "float32")


def is_in_code(graph: Graph, call: Call, operand: Expr) -> bool:
    """Tell whether an elementwise call has `operand` written into its code.

    Each layer has a scale of its own. Read from a buffer, it lets equal layers share one kernel.
    """
    if not calls.is_scalar(operand) or op_name(call) not in QUANTIZERS:
        return graph.is_number(operand)
    changes_nothing = 1 if dtype_of(operand) == "float32" else 0
    return calls.scalar_value(operand) == changes_nothing or operand.same_as(call.args[0])
