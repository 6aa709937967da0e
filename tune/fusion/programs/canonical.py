"""The workload of a program. Its key depends on no name, and on no order of loops or operands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusetune.core.families.program import Program
from fusetune.core.operand import Operand
from fusetune.core.programs.coding import encode
from fusetune.core.programs.stages import Stage, Stages, is_sink, temporaries_of, writers
from fusetune.core.programs.values import Value, in_order
from fusetune.core.view import View, coalesce
from fusetune.core.workload import Workload


def _by_use(stages: Stages) -> list[Stage]:
    """Put each stage before its first reader. A scatter stays after the copy that it changes."""
    temporaries, sources = temporaries_of(stages), writers(stages)
    found: dict[Stage, None] = {}

    def visit(stage: Stage) -> None:
        for each in stage.loads:
            if each.detail in temporaries and sources[each.detail] not in found:
                visit(sources[each.detail])
        found[stage] = None

    for sink in (each for each in stages if is_sink(each, temporaries)):
        visit(sink)
    return list(found)


def _written(store: Value, stage: Stage, operand: Operand) -> Operand:
    strides, offset = store.indices[0].linear
    axes = (coalesce([(each.extent, strides.get(each, 0))]) for each in stage.kept)
    return replace(operand, view=View(tuple(axes), offset))


def as_workload(
    stages: Stages, operands: Mapping[int, Operand]
) -> tuple[Workload, Sequence[int], Sequence[int]]:
    """`stages` have coordinates. Return also the buffers that it then takes, and that it writes."""
    ordered, temporaries = _by_use(stages), temporaries_of(stages)
    sources = writers(ordered)
    values = (value for stage in ordered for value in in_order(stage.stores))
    used = dict.fromkeys(each.detail for each in values if each.op in ("load", "store"))
    inputs = [each for each in used if each not in sources]
    outputs = [each for each in used if each in sources and each not in temporaries]
    numbers = [*inputs, *outputs, *(each for each in used if each in temporaries)]
    positions = {buffer: position for position, buffer in enumerate(numbers)}
    family = Program(encode(tuple(each.renumbered(positions) for each in ordered)))
    flat = (replace(operands[n], view=View.dense([operands[n].size])) for n in inputs)
    stores = {store.detail: (store, s) for s in reversed(ordered) for store in s.stores}
    results = (_written(*stores[each], operands[each]) for each in outputs)
    return Workload(family, tuple(flat), tuple(results)), inputs, outputs
