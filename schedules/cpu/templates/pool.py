"""Max and average pooling, global pooling included."""

from collections.abc import Sequence
from functools import cached_property
from math import inf

import numpy as np
from tvm import tirx

from fusetune.core import families
from fusetune.core.arrays import BYTES
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.window import Window
from fusetune.schedules.elementwise import maximum
from fusetune.schedules.windows import average_divisor
from fusetune.tir.statements import Buffer, Expr, Index


class Pool(Window):
    """Window's nest, with a maximum or a sum. A maximum of bytes stays in bytes."""

    name = "cpu.pool"
    revision = 2
    computes = (families.Pool,)

    @cached_property
    def _is_max(self) -> bool:
        return self.workload.attributes(families.Pool).is_max

    @property
    def _is_of_bytes(self) -> bool:
        return self._is_max and self.workload.operands[0].dtype in BYTES

    @property
    def sums_dtype(self) -> str:
        return self.workload.operands[0].dtype if self._is_of_bytes else "float32"

    @property
    def identity(self) -> float:
        if self._is_of_bytes:
            return int(np.iinfo(self.sums_dtype).min)
        return -inf if self._is_max else 0.0

    def combine(
        self, total: Expr, value: Expr, weights: Sequence[Buffer], at: Sequence[Index], lanes: int
    ) -> Expr:
        if self._is_of_bytes:
            return tirx.max(total, value)
        return maximum(total, value) if self._is_max else total + value

    def finish(self, total: Expr, pixel: Sequence[Index], lanes: int) -> Expr:
        if self._is_max:
            return total
        return total / loops.splat(average_divisor(self.workload, pixel), lanes)
