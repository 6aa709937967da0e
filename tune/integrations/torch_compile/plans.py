"""Runs a recording: its parts as modules, and in torch the steps that no module can take."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fusetune.integrations.torch_compile.lowering import Refused
from fusetune.integrations.torch_compile.parts import Part, Setting
from fusetune.integrations.torch_compile.recording import Recording
from fusetune.integrations.torch_compile.steps import Step, Value, Values

_Reasons = dict[Step, str | None]


class Plan:
    """It starts as one part. A part that refuses some steps is replaced by those around them."""

    def __init__(self, recording: Recording, setting: Setting) -> None:
        inputs, steps = recording.inputs, recording.steps
        self._inputs, self._positions = inputs, [each.position or 0 for each in inputs]
        self._outputs = recording.outputs
        written = {each.root for step in steps for each in step.writes}
        self._spans = [(each.form.span, each in written) for each in inputs]
        self._writes_inputs = not written.isdisjoint(inputs)
        operators = sum(not step.is_view for step in steps)
        self._setting = replace(
            setting,
            share=setting.share / max(operators, 1),
            written={each.position for each in written},
        )
        kept = {each for each in pytree.tree_leaves(self._outputs) if isinstance(each, Value)}
        random = _Reasons({step: "it is random" for step in steps if step.is_random})
        self._pieces: dict[Part, list[Part]] = {}
        self._parts = self._divided(steps, kept, random, may_reorder=True)
        # Where inputs share memory, a write into one must be seen through the others.
        writes = [s for s in steps if any(each.root.position is not None for each in s.writes)]
        reasons = _Reasons(dict.fromkeys(writes)) | random
        self._parts_if_shared = self._divided(steps, kept, reasons, may_reorder=False)

    def run(self, args: Sequence[Any]) -> list[Any]:
        tensors = list(map(args.__getitem__, self._positions))
        values: Values = dict(zip(self._inputs, tensors, strict=True))
        is_shared = self._writes_inputs and self._shares_written_memory(tensors)
        pending = (self._parts_if_shared if is_shared else self._parts)[::-1]
        # The casts are among the steps already.
        with torch._C._DisableAutocast():
            while pending:
                part = pending.pop()
                if part not in self._pieces:
                    try:
                        part.run(values)
                        continue
                    except Refused as refused:
                        pieces = self._divided(part.steps, part.kept, refused.reasons, True)
                        self._pieces.setdefault(part, pieces)
                pending += reversed(self._pieces[part])
        return [
            values[each] if type(each) is Value else _filled_in(each, values)
            for each in self._outputs
        ]

    def _shares_written_memory(self, tensors: Sequence[torch.Tensor]) -> bool:
        reached = reached_by_writes = 0
        starts = map(torch.Tensor.data_ptr, tensors)
        for start, (span, is_written) in sorted(zip(starts, self._spans, strict=True)):
            if span and start < (reached if is_written else reached_by_writes):
                return True
            reached = max(reached, start + span)
            if is_written:
                reached_by_writes = max(reached_by_writes, start + span)
        return False

    def _divided(
        self, steps: Sequence[Step], kept: Collection[Value], in_torch: _Reasons, may_reorder: bool
    ) -> list[Part]:
        parts, needed = [], set(kept)
        for run in reversed(_runs(steps, in_torch, may_reorder)):
            is_torchs = run[0] in in_torch
            parts.append(Part(run, frozenset(needed), self._setting, is_torchs))
            needed.update(each for step in run for each in step.operands)
        for step, reason in in_torch.items():
            if reason:
                self._setting.session.note(str(step.op.overloadpacket), reason)
        return parts[::-1]


def _filled_in(output: Any, values: Values) -> Any:
    has_tensors = any(isinstance(each, Value) for each in pytree.tree_leaves(output))
    return pytree.tree_map_only(Value, values.__getitem__, output) if has_tensors else output


class _Run:
    """Steps in order, with the memory that they read and write. The generators count as memory."""

    def __init__(self, steps: Sequence[Step] = ()) -> None:
        self.steps: list[Step] = []
        self._touched: set[object] = set()
        self._changed: set[object] = set()
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self._changed.update(step.made, (each.root for each in step.writes))
        if torch.Tag.nondeterministic_seeded in step.op.tags:
            self._changed.add(torch.Generator)
        self._touched.update(step.operands, (each.root for each in step.operands))

    def commutes_with(self, step: Step) -> bool:
        other = _Run([step])
        return (
            self._changed.isdisjoint(other._touched)
            and self._changed.isdisjoint(other._changed)
            and self._touched.isdisjoint(other._changed)
        )


def _runs(steps: Sequence[Step], in_torch: Collection[Step], may_reorder: bool) -> list[list[Step]]:
    """Group the steps into runs of one kind. Where their order is free, into fewer and longer ones.

    A step for torch goes before the open run of the others if it can, and else after it.
    """
    runs: list[_Run] = []
    before, inside, after = _Run(), _Run(), _Run()
    for step in steps:
        if step in in_torch:
            is_free = may_reorder and inside.commutes_with(step) and after.commutes_with(step)
            (before if is_free else after).add(step)
            continue
        # A view or a constant stays with its readers, so that they can fold it.
        may_move = may_reorder and step.operands and not step.is_view
        if after.steps and not (may_move and after.commutes_with(step)):
            runs += before, inside, after
            before, inside, after = _Run(), _Run(), _Run()
        inside.add(step)
    return [each.steps for each in (*runs, before, inside, after) if each.steps]
