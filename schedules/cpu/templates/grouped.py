"""Independent matmuls, row operators or elementwise regions, under one parallel loop."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from tvm import tirx

from fusetune.core.device import Cpu
from fusetune.schedules.cpu import costs
from fusetune.schedules.cpu.templates.elementwise import Elementwise
from fusetune.schedules.cpu.templates.matmul import Matmul
from fusetune.schedules.cpu.templates.rows import Rows
from fusetune.schedules.grouped import Grouped
from fusetune.schedules.template import Launch
from fusetune.tir.statements import integer

_TASKS_TO_SHARE = 8
"""A part with this many tasks for each thread is shared out evenly."""

_TIME_UNITS = 4096
"""The parts' estimates become whole shares of this, so that the code divides only integers."""


class _CpuGrouped(Grouped[Cpu]):
    """parallel for thread:
        for part: for task of this thread's share of the part: ...

    Where every part has many tasks, each thread takes the same fraction of each, and so the same
    rows of a concat. Otherwise the parts lie end to end, and are cut into runs of equal time.
    """

    revision = 2
    launch_seconds = costs.LAUNCH_CYCLES * costs.SECONDS_PER_CYCLE

    def joined_launch(self, parts: Sequence[Launch]) -> Launch:
        return Launch((self.device.threads,))

    def join(self, parts: Sequence[Launch], bodies: Sequence[Any], seconds: Sequence[float]) -> Any:
        """Turn each part's parallel loop into a serial one, over this thread's run of its tasks."""
        count, thread = self.device.threads, tirx.Var("thread", "int64")
        is_even = all(part.blocks >= _TASKS_TO_SHARE * count for part in parts)
        weights = [max(1, round(_TIME_UNITS * each / sum(seconds))) for each in seconds]
        starts, shares = list(accumulate(weights, initial=0)), []
        for part, loop, start, weight in zip(parts, bodies, starts, weights, strict=False):
            assert loop.kind == tirx.ForKind.PARALLEL
            tasks, bounds = part.blocks, []
            for number in (thread, thread + 1):
                done = tirx.min(tirx.max(number * starts[-1] // count - start, 0), weight)
                bounds.append(
                    number * tasks // count if is_even else (done * tasks + weight // 2) // weight
                )
            low, high = bounds
            shares.append(tirx.For(loop.loop_var, low, high - low, tirx.ForKind.SERIAL, loop.body))
        return tirx.For(
            thread, integer(0), integer(count), tirx.ForKind.PARALLEL, tirx.SeqStmt(shares)
        )


class GroupedMatmul(_CpuGrouped):
    name, member = "cpu.grouped_matmul", Matmul


class GroupedRows(_CpuGrouped):
    name, member = "cpu.grouped_rows", Rows


class GroupedElementwise(_CpuGrouped):
    name, member = "cpu.grouped_elementwise", Elementwise
