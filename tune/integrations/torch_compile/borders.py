"""Divides a part's work between its module, which only computes new tensors, and torch.

After the module has run, torch takes the views that are needed later, and does the writes into
tensors from outside. So aliases are real ones, and a module that fails has changed nothing.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusetune.integrations.torch_compile.steps import Step, Value, read_from_outside

_aten = torch.ops.aten
_MOVES = ("copy_", "fill_", "zero_", "index_", "_index_put", "scatter", "put_")
"""How the writes begin that torch does itself, since they may touch little of a large tensor."""


@dataclass(frozen=True)
class Borders:
    """`steps` compute the `results` from the `sources`, and `epilogue` is what torch then does.

    `steps` has copies among the part's own. `causes` has the step for which each was added.
    """

    sources: Sequence[Value]
    steps: Sequence[Step]
    results: Sequence[Value]
    epilogue: Sequence[Step]
    causes: dict[Step, Step]


def find_borders(steps: Sequence[Step], kept: Collection[Value]) -> Borders:
    """`kept` are the values that are read after the steps."""
    makers = {value: step for step in steps for value in step.made}
    computed, writes, copies, causes = list[Step](), list[Step](), list[Value](), {}

    def copied(value: Value, cause: Step) -> Value:
        """Have the module return `value` as it is now, whatever is written into it later."""
        copies.append(Value(value.form.contiguous()))
        computed.append(Step(_aten.clone.default, (value,), {}, (copies[-1],), cause.origin))
        causes[computed[-1]] = cause
        return copies[-1]

    for step in steps:
        outside = [each for each in step.writes if each.root not in makers]
        if outside and step.op.__name__.startswith(_MOVES):

            def given(item: Any, step: Step = step) -> Any:
                is_inside = isinstance(item, Value) and item.root in makers
                return copied(item, step) if is_inside else item

            args, kwargs = step.arguments(given)
            writes.append(replace(step, args=args, kwargs=kwargs))
            outside = []
        computed.append(step)
        for target in outside:
            operands = target, copied(target, step)
            writes.append(Step(_aten.copy_.default, operands, {}, (None,), step.origin, (target,)))

    needed = {*kept, *(each for step in writes for each in step.operands)}
    views = []
    for step in reversed(steps):
        if step.is_view and not needed.isdisjoint(step.made):
            views.append(step)
            needed.update(step.operands)
    results = [value for value, step in makers.items() if value in needed and not step.is_view]
    epilogue = [*reversed(views), *writes]
    return Borders(read_from_outside(steps), computed, [*results, *copies], epilogue, causes)
