"""Writes a plan's launch: its steps, with barriers between them, and the loop of a sweep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tvm import tirx

from fusetune.core.programs.values import Value
from fusetune.schedules.cuda import threads
from fusetune.schedules.cuda.programs.nest import Nest
from fusetune.schedules.cuda.programs.plan import Plan
from fusetune.schedules.cuda.programs.steps import Step
from fusetune.tir.statements import Buffer, Expr, integer, let


def write_launch(plan: Plan, arguments: Mapping[int, Buffer]) -> None:
    """`arguments` are the buffers in global memory, by their numbers."""
    with threads.launch(plan.launch) as (place, thread):
        shared = threads.shared_arrays(*plan.shared) if plan.shared else []
        buffers = {**arguments, **dict(zip(plan.arrays, shared, strict=False))}
        exchanges = dict(zip(plan.exchanges, shared[len(plan.arrays) :], strict=True))
        block = dict(zip(plan.counters, map(integer, place), strict=False))

        def run(steps: Sequence[Step], counters: Mapping[Value, Expr]) -> None:
            for step in steps:
                Nest(buffers, exchanges, thread).write(step, counters)
                if plan.sweep or not step.stage.written.isdisjoint(plan.arrays):
                    threads.barrier()

        run(plan.first, block)
        if plan.sweep:
            first, count = integer(0), integer(plan.sweep.extent)
            if plan.share:
                first = let(place[0] * plan.share)
                count = let(tirx.min(count - first, plan.share))
            with threads.rolled(count) as tile:
                run(plan.each, {**block, plan.sweep: let(first + tile)})
        run(plan.last, block)
