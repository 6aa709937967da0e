"""Max and average pooling, global pooling included."""

from collections.abc import Sequence
from functools import cached_property
from math import inf, prod

from fusetune.core.workload import Workload
from fusetune.schedules.cpu import loops
from fusetune.schedules.cpu.loops import Buffer, Expr, Index
from fusetune.schedules.cpu.window import Window
from fusetune.schedules.elementwise import maximum


class Pool(Window):
    """Window's nest, with a maximum or a sum."""

    name = "cpu.pool"
    revision = 1

    @staticmethod
    def accepts(workload: Workload) -> bool:
        return workload.family == "pool"

    @cached_property
    def _is_max(self) -> bool:
        return bool(self.workload.params["mode"] == "max")

    @property
    def identity(self) -> float:
        return -inf if self._is_max else 0.0

    @property
    def taps(self) -> Sequence[int]:
        return list(self.workload.params["window"])

    def combine(
        self, total: Expr, value: Expr, weights: Sequence[Buffer], at: Sequence[Index], lanes: int
    ) -> Expr:
        return maximum(total, value) if self._is_max else total + value

    def finish(self, total: Expr, pixel: Sequence[Index], lanes: int) -> Expr:
        if self._is_max:
            return total
        params, counts = self.workload.params, []
        for axis, length in enumerate(self.workload.operands[0].shape[2:]):
            # Taps beyond the padding, which ceil mode can give, never count.
            before, after = params["padding"][axis] if params["count_padding"] else (0, 0)
            low, high = self.tap_range(axis, pixel[axis], -before, length + after)
            counts.append(high - low)
        return total / loops.splat(loops.integer(prod(counts)).astype("float32"), lanes)
