"""Max and average pooling, global pooling included."""

from collections.abc import Sequence
from functools import cached_property
from math import inf

from fusetune.core import families
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.window import Window
from fusetune.schedules.elementwise import maximum
from fusetune.schedules.statements import Buffer, Expr, Index
from fusetune.schedules.windows import average_divisor


class Pool(Window):
    """Window's nest, with a maximum or a sum."""

    name = "cpu.pool"
    revision = 2
    computes = (families.Pool,)

    @cached_property
    def _is_max(self) -> bool:
        return self.workload.attributes(families.Pool).is_max

    @property
    def identity(self) -> float:
        return -inf if self._is_max else 0.0

    def combine(
        self, total: Expr, value: Expr, weights: Sequence[Buffer], at: Sequence[Index], lanes: int
    ) -> Expr:
        return maximum(total, value) if self._is_max else total + value

    def finish(self, total: Expr, pixel: Sequence[Index], lanes: int) -> Expr:
        if self._is_max:
            return total
        return total / loops.splat(average_divisor(self.workload, pixel), lanes)
