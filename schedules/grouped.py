"""What the templates for a group of independent workloads share, on any device."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from numpy.typing import NDArray
from tvm.tirx import PrimFunc

from fusetune.core import families
from fusetune.core.workload import Workload
from fusetune.schedules.template import D, Estimate, Knobs, Launch, Schedule, Space, Template


class Grouped(Template[D]):
    """One launch runs the code that the template `member` writes for each part.

    The knobs are those of the largest part. Another part takes them too where they are valid for
    it, and otherwise the best estimated of its own that can share a launch with them.
    """

    computes = (families.Group,)
    member: ClassVar[type[Template[Any]]]
    launch_seconds: ClassVar[float]
    """What each part's own estimate counts for starting it."""

    @classmethod
    def accepts(cls, workload: Workload, device: D) -> bool:
        return all(cls.member.applies(part, device) for part in workload.parts)

    @abstractmethod
    def joined_launch(self, parts: Sequence[Launch]) -> Launch:
        """Describe the launch that does the work of these."""

    @abstractmethod
    def join(self, parts: Sequence[Launch], bodies: Sequence[Any], seconds: Sequence[float]) -> Any:
        """Return that launch's statement, from each part's own. `seconds` are their estimates."""

    @cached_property
    def _members(self) -> list[Template[Any]]:
        distinct = {part: self.member(part, self.device) for part in self.workload.parts}
        return [distinct[part] for part in self.workload.parts]

    @cached_property
    def _leader(self) -> Template[Any]:
        return max(self._members, key=lambda m: (m.workload.flops, m.workload.touched_bytes))

    @cached_property
    def _defaults(self) -> dict[Template[Any], dict[int | None, Knobs]]:
        """For each of the other parts, its best knobs by the size of their blocks."""
        return {
            member: {
                _block_size(member, knobs): knobs
                for knobs in sorted(member.space, key=lambda k: -member.estimate(k).seconds)
            }
            for member in set(self._members) - {self._leader}
        }

    def _schedules(self, knobs: Knobs) -> list[Schedule]:
        threads = _block_size(self._leader, knobs)
        own = {
            m: knobs if knobs in m.space else best[threads] for m, best in self._defaults.items()
        }
        return [Schedule(member, own.get(member, knobs)) for member in self._members]

    def define_space(self) -> Space:
        space = self._leader.space

        def rule(knobs: Knobs) -> bool:
            threads = _block_size(self._leader, knobs) if space.rule(knobs) else None
            return threads is not None and all(threads in each for each in self._defaults.values())

        return Space(space.choices, rule)

    def _seconds(self, schedules: Sequence[Schedule]) -> list[float]:
        return [
            s.template.estimate(s.knobs).seconds - 0.99 * self.launch_seconds for s in schedules
        ]

    def estimate(self, knobs: Knobs) -> Estimate:
        seconds = self.launch_seconds + sum(self._seconds(self._schedules(knobs)))
        features = self._leader.estimate(knobs).features
        return Estimate(seconds, {**features, "parts": len(self._members)})

    def pack(self, knobs: Knobs, position: int, buffer: NDArray[Any]) -> NDArray[Any]:
        for schedule in self._schedules(knobs):
            if position < (count := len(schedule.template.workload.inputs)):
                break
            position -= count
        return schedule.template.pack(schedule.knobs, position, buffer)

    def _part_launches(self, knobs: Knobs) -> list[Launch]:
        return [each.template.launches(each.knobs)[0] for each in self._schedules(knobs)]

    def launches(self, knobs: Knobs) -> list[Launch]:
        return [self.joined_launch(self._part_launches(knobs))]

    def emit(self, knobs: Knobs) -> PrimFunc:
        schedules = self._schedules(knobs)
        functions = [each.function for each in schedules]
        inputs, outputs = [], []
        for function, part in zip(functions, self.workload.parts, strict=True):
            inputs += list(function.params)[: len(part.inputs)]
            outputs += list(function.params)[len(part.inputs) :]
        bodies = [function.body for function in functions]
        body = self.join(self._part_launches(knobs), bodies, self._seconds(schedules))
        return PrimFunc(inputs + outputs, body, attrs=functions[0].attrs)


def _block_size(member: Template[Any], knobs: Knobs) -> int | None:
    """Schedules can share a launch if each has only one, and their blocks have the same threads."""
    launches = member.launches(knobs)
    return launches[0].threads if len(launches) == 1 else None
