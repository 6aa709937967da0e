"""A kernel while programs are fused: one call as it came, or the program of several."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count

from fusetune.core.programs.axes import aligned, with_coordinates
from fusetune.core.programs.stages import Stage, Stages, temporaries_of, writers
from fusetune.fusion.ir.fused import KernelCall
from fusetune.fusion.programs.chain import chained
from fusetune.fusion.programs.costs import cycles
from fusetune.fusion.programs.factor import factored
from fusetune.fusion.programs.inline import simplified

Part = tuple[Stages, tuple[int, ...]]
"""Some stages, and what their first buffers are called outside. Their others are temporaries."""


@dataclass(frozen=True, eq=False)
class Unit:
    """`stages` are flat, and their buffer n is `buffers[n]` of the graph."""

    calls: tuple[KernelCall, ...]
    stages: Stages
    buffers: tuple[int, ...]

    @cached_property
    def outputs(self) -> list[int]:
        own = writers(self.stages).keys() - temporaries_of(self.stages)
        return [self.buffers[each] for each in sorted(own)]

    @cached_property
    def inputs(self) -> list[int]:
        own = {each for stage in self.stages for each in stage.read} - writers(self.stages).keys()
        return [self.buffers[each] for each in sorted(own)]

    @property
    def program(self) -> Stages | None:
        """Its stages with coordinates, unless one reads another through divisions."""
        return _with_coordinates(self.stages)

    @property
    def cycles(self) -> float:
        return cycles(self.program) if self.program else float("inf")


def joined(calls: Sequence[KernelCall], *parts: Part) -> Unit:
    """Run the parts in turn. What one writes and another reads becomes a temporary."""
    buffers = tuple(dict.fromkeys(each for _, own in parts for each in own))
    local = tuple((stages, tuple(map(buffers.index, own))) for stages, own in parts)
    return Unit(tuple(calls), _joined(local, len(buffers)), buffers)


@lru_cache(1024)
def _joined(parts: tuple[Part, ...], free: int) -> Stages:
    """Numbered like this, each of a model's equal layers asks the same question."""
    stages, outputs = list[Stage](), set[int]()
    for own, names in parts:
        private = sorted({n for n in writers(own) if n >= len(names)} | temporaries_of(own))
        numbers = dict(enumerate(names)) | {old: free + n for n, old in enumerate(private)}
        stages += [each.renumbered(numbers) for each in own]
        outputs -= {numbers[each] for stage in own for each in stage.read}
        outputs |= {numbers[each] for each in writers(own) if each not in private}
        free += len(private)
    unused = count(free)
    return tuple(new for each in simplified(stages, outputs) for new in factored(each, unused))


@lru_cache(1024)
def _with_coordinates(stages: Stages) -> Stages | None:
    forms = (aligned(each) for each in (stages, chained(stages)) if each)
    programs = [with_coordinates(each) for each in forms if each]
    return min(programs, key=cycles) if programs[1:] else next(iter(programs), None)
