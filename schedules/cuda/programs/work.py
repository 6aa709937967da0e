"""What one thread does in a step: its instructions, its registers, and its waits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable
from functools import lru_cache

from fusetune.core.device import Gpu
from fusetune.core.programs.stages import Stage, computed, cost
from fusetune.core.programs.tiles import distinct_accesses, itemsize
from fusetune.core.programs.values import INDEX, SCANNED, Value
from fusetune.core.size import most
from fusetune.schedules.cuda.occupancy import MEMORY_CYCLES
from fusetune.schedules.cuda.programs.steps import Step
from fusetune.schedules.cuda.programs.warps import is_gathered
from fusetune.schedules.cuda.team import CYCLES_PER_INSTRUCTION
from fusetune.schedules.programs.totals import totals_of
from fusetune.tir.statements import ceil_div

_SHARED_CYCLES = 30
_CELL, _AXIS, _RAGGED, _ACCESS = 3, 4, 2, 2
"""The instructions to loop over cells; to find a cell's place along one more axis; to keep a run
inside; and to address and make an access."""
_LONGEST_FUNCTION, _LONGEST_INDEXING = 40, 4
"""A GPU has units for functions, and divides an index by a constant with a product."""
_FULL_DOUBLES = (80, 90, 100)
"""These compute in float64 at half the rate of float32. The others have a 64th of it."""
_OTHER_REGISTERS, _AHEAD = 24, 24


def is_in_steps(stage: Stage, access: Value) -> bool:
    """Tell whether each step of the inner axes makes it."""
    return access in stage.repeated and (access.op == "load" or bool(stage.of_kind(SCANNED)))


def moves(step: Step, access: Value) -> int:
    return step.points(access.axes) // step.width(access)


@lru_cache(1024)
def _arithmetic(stage: Stage, double: int) -> Counter[tuple[frozenset[Value], bool]]:
    """Count instructions by the axes along which they vary, and by whether each step has them."""
    counts: Counter[tuple[frozenset[Value], bool]] = Counter()
    for value in computed(stage):
        own = min(
            int(cost(value)), _LONGEST_INDEXING if value.dtype == INDEX else _LONGEST_FUNCTION
        )
        own -= value.op == "sum" and value.args[0].op == "multiply"
        is_double = any(each.dtype == "float64" for each in (value, *value.args[:1]))
        axes = frozenset(stage.axes) if value in stage.reductions else value.axes
        counts[axes, value in stage.repeated] += own * (double if is_double else 1)
    return counts


def _words(value: Value) -> int:
    return ceil_div(itemsize(value), 4)


def _total_registers(step: Step) -> int:
    olds = (old for each in totals_of(step.stage) for old in each.olds)
    return step.points(step.spatial) * sum(map(_words, olds))


def instructions(step: Step, gpu: Gpu) -> tuple[float, float]:
    """Return those for a cell, and those for each cell of its inner axes."""
    stage, double = step.stage, 2 if gpu.capability in _FULL_DOUBLES else 64
    counts = {False: float(_CELL), True: _CELL / step.unrolled}
    for (axes, is_repeated), count in _arithmetic(stage, double).items():
        counts[is_repeated] += count * step.points(axes)
    for access in step.addresses:
        counts[is_in_steps(stage, access)] += _ACCESS * moves(step, access)
    for is_repeated, own in ((False, step.spatial), (True, stage.inner)):
        walked = sum(most(each) > 1 for each in step.grid(own))
        ragged = sum(step.strips[each].repeats for each in own if step.is_ragged(each))
        counts[is_repeated] += _AXIS * max(walked - 1, 0) + _RAGGED * ragged
    totals = _total_registers(step)
    masking = totals * step.points(stage.inner) * any(map(step.is_ragged, stage.inner))
    joining = totals * step.teams.reduction_cycles / CYCLES_PER_INSTRUCTION
    return counts[False] + joining, (counts[True] + masking) * bool(stage.inner)


def registers(step: Step) -> int:
    """The compiler loads ahead for the unrolled steps, but not without end."""
    held = (x for x in distinct_accesses(step.stage) if x.op == "load" or not step.stage.inner)
    loaded = sum(step.points(x.axes) * _words(x) for x in held)
    ahead = min(loaded * (step.unrolled - 1), max(loaded, _AHEAD)) * bool(step.stage.inner)
    return _OTHER_REGISTERS + _total_registers(step) + loaded + ahead


def latency(step: Step, loads: Iterable[Value], in_shared: Container[int]) -> int:
    """Return the cycles until these have come, if they start together."""

    def cycles(load: Value) -> int:
        own = _SHARED_CYCLES if load.detail in in_shared else MEMORY_CYCLES
        return own + MEMORY_CYCLES * is_gathered(step.addresses[load])

    return max(map(cycles, loads), default=0)
