"""Templates that prepare some operands in launches of their own, and leave the rest to another."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar

from tvm import tirx
from tvm.tirx import PrimFunc
from tvm.tirx.script import builder as tir

from fusetune.core.operand import Operand
from fusetune.core.workload import Workload
from fusetune.schedules.template import D, Estimate, Knobs, Launch, Space, Template
from fusetune.tir.statements import Buffer, define, parameter


class Composed(Template[D]):
    """Its knobs are those of `member`."""

    member: ClassVar[type[Template[Any]]]

    @abstractmethod
    def usual_work(self) -> Workload:
        """Return what `member` is estimated on. It has no formulas."""

    def work(self) -> Workload:
        """Return what `member` computes."""
        return self.usual_work()

    @abstractmethod
    def own_launches(self) -> list[Launch]: ...

    @abstractmethod
    def own_seconds(self) -> float: ...

    @cached_property
    def _usual(self) -> Template[Any]:
        return self.member(self.usual_work(), self.device)

    @cached_property
    def inner(self) -> Template[Any]:
        usual: Template[Any] = self.tuned._usual
        work = self.work()
        return usual if work == usual.workload else usual.over_ranges(work)

    def define_space(self) -> Space:
        space = self._usual.space
        return Space(space.choices, lambda knobs: space.rule(knobs) and self.fits_ranges(knobs))

    def fits_ranges(self, knobs: Knobs) -> bool:
        return self.inner.fits_ranges(knobs)

    def estimate(self, knobs: Knobs) -> Estimate:
        own = self._usual.estimate(knobs)
        return Estimate(own.seconds + self.own_seconds(), own.features)

    def peak_flops(self, knobs: Knobs) -> float:
        return self._usual.peak_flops(knobs)

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [*self.own_launches(), *self._usual.launches(knobs)]


def buffers_for(operands: Sequence[Operand]) -> list[Buffer]:
    """Return arguments that belong to no function yet."""

    def declare() -> None:
        for each in operands:
            parameter(each.size, each.dtype)
        tir.evaluate(0)

    return list(define(declare).params)


def in_turn(
    params: Sequence[Buffer], steps: Sequence[Callable[[], None]], last: PrimFunc
) -> PrimFunc:
    """Return a function that does what `steps` write, and then what `last` does."""
    bodies = [*(define(each).body for each in steps), last.body]
    return PrimFunc(list(params), tirx.SeqStmt(bodies), attrs=last.attrs)
