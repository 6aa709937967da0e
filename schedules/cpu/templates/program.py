"""Any program: its stages in tiles, and each stage in register tiles."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.arrays import stored_dtype
from fusetune.core.device import Cpu
from fusetune.core.programs.stages import float_operations
from fusetune.schedules.cpu import costs, loops
from fusetune.schedules.cpu.programs.costs import tally
from fusetune.schedules.cpu.programs.features import features
from fusetune.schedules.cpu.programs.launch import Launcher, task_count
from fusetune.schedules.cpu.programs.plan import Plan, make_plans
from fusetune.schedules.cpu.programs.space import Schedules, code_penalty
from fusetune.schedules.template import Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import define, parameter

_CALL_CYCLES, _WORTH_THREADS, _SPARE_TASKS = 1500, 200_000, 4


class Program(Template[Cpu]):
    """`cpu/programs/space.py` lists the knobs.

    parallel for tile:
        for tile of a swept reduction, if there is one:
            for stage, unless the last tile has left its box behind:
                for register tile of the box: for step of its reduction: vectors × rows of its DAG
    join the sweep's parts, if threads have shared it

    A packed operand is one more stage, which copies its box.
    """

    name = "cpu.program"
    revision = 1
    computes = (families.Program,)

    @cached_property
    def _schedules(self) -> Schedules:
        stages, inputs = self.workload.family.program(), len(self.workload.inputs)
        return Schedules(stages, inputs, self.device, lambda knobs: self.estimate(knobs).seconds)

    def _plans(self, knobs: Knobs) -> Sequence[Plan]:
        stages, inputs = self.workload.family.program(), len(self.workload.inputs)
        return make_plans(stages, inputs, knobs, self.device.lanes)

    def define_space(self) -> Space:
        return self._schedules.space()

    def fits_ranges(self, knobs: Knobs) -> bool:
        return self._schedules.can_tile(knobs)

    @cached_property
    def _estimates(self) -> dict[frozenset[tuple[str, int]], Estimate]:
        return {}

    def estimate(self, knobs: Knobs) -> Estimate:
        if (key := frozenset(knobs.items())) not in self._estimates:
            self._estimates[key] = self._estimate(knobs)
        return self._estimates[key]

    def _estimate(self, knobs: Knobs) -> Estimate:
        plans = self._plans(knobs)
        own = tally(plans, self.device)
        cycles = (own.cycles + _CALL_CYCLES) * code_penalty(own.code)
        # A module may be loaded with more threads than it was built for.
        if cycles > _WORTH_THREADS and task_count(plans[0], self.device.threads) < _SPARE_TASKS:
            cycles *= 1.02
        return Estimate(cycles * costs.SECONDS_PER_CYCLE, features(plans[0], own, self.device))

    def peak_flops(self, knobs: Knobs) -> float:
        return self._peak_share * super().peak_flops(knobs)

    @cached_property
    def _peak_share(self) -> float:
        """Some processors have two units that only add, beside the two that multiply and add.

        The peak is four operations a cycle. So this counts cycles, with two vectors for float64.
        """
        counted = float_operations(self.workload.family.program())
        wide = [(value.op, count * (1 + (value.dtype == "float64"))) for value, count in counted]
        products = sum(count for op, count in wide if op == "multiply")
        cycles = max(products / 2, sum(count for _, count in wide) / 6)
        return sum(count for _, count in counted) / (4 * cycles) if cycles else 1

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [Launch((task_count(each, self.device.threads),)) for each in self._plans(knobs)]

    def emit(self, knobs: Knobs) -> PrimFunc:
        plans, tensors = self._plans(knobs), (*self.workload.inputs, *self.workload.outputs)

        def body() -> None:
            buffers = dict(enumerate(parameter(x.size, stored_dtype(x.dtype)) for x in tensors))
            for number, (dtype, size) in plans[0].shared.items():
                buffers[number] = parameter(plans[0].parts * size, dtype)
            for plan in plans:
                Launcher(plan, buffers, self.device.threads).write()

        return define(body).with_attr(loops.IS_FINAL, True)
