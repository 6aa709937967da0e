"""Steps that run together: as one module, which is built when it is first needed, or in torch."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fusetune.core.errors import FusetuneError, summarize
from fusetune.frontends.torch.translate import RefusedNodes
from fusetune.integrations.torch_compile.borders import Borders, find_borders
from fusetune.integrations.torch_compile.forms import CPU, borrowed
from fusetune.integrations.torch_compile.lowering import Lowered, Refused, lower
from fusetune.integrations.torch_compile.session import BUILDING, Order, Session, SettingError
from fusetune.integrations.torch_compile.steps import Step, Value, Values, run_steps
from fusetune.integrations.torch_compile.weights import Builds, Snapshot
from fusetune.runtime.module import Module

_MOST_NAMES = 4


@dataclass(frozen=True)
class Setting:
    """`weights` are the positions of the arguments that a module may hold, unless `written`.

    One that keeps changing is taken out, for all shapes. `share` is of a search's budget: a
    segment's, or in a plan that of one operator.
    """

    session: Session
    frame: object
    share: float
    weights: set[int]
    written: Collection[int | None] = ()


def call_module(
    module: Module, packed: Sequence[torch.Tensor], gpu: torch.device | None
) -> Sequence[torch.Tensor]:
    """The tensors go to `gpu` only if the module was built for one."""
    if gpu and gpu.type == module._manifest.device.kind:
        outputs = module(*[each.detach().to(gpu) for each in packed])
    else:
        outputs = module(*[borrowed(each.cpu()) for each in packed])
    return outputs if isinstance(outputs, tuple) else [outputs]


class _Built:
    """A module, with what it takes to call it on a plan's values."""

    def __init__(
        self, module: Module, lowered: Lowered, borders: Borders, kept: Collection[Value], gpu: Any
    ) -> None:
        self._module, self._epilogue = module, borders.epilogue
        self._inputs, self._results = lowered.inputs, lowered.results
        self._empty = [each for each in borders.results if each.form.is_empty]
        views = (each for step in borders.epilogue for each in step.made)
        present = {*borders.sources, *borders.results, *views}
        self._spent = [each for each in present if each.position is None and each not in kept]
        self._gpu = gpu

    def compute(self, values: Values) -> Sequence[torch.Tensor]:
        packed = [each.form.packed(values[each]) for each in self._inputs]
        return call_module(self._module, packed, self._gpu)

    def finish(self, outputs: Sequence[torch.Tensor], values: Values) -> None:
        for value, output in zip(self._results, outputs, strict=True):
            values[value] = value.form.restored(output)
        for value in self._empty:
            values[value] = value.form.blank(value.form.device)
        if self._epilogue:
            run_steps(self._epilogue, values)
        for value in self._spent:
            del values[value]


class Part:
    """`kept` are the values that are read after it."""

    def __init__(
        self, steps: Sequence[Step], kept: Collection[Value], setting: Setting, is_torchs: bool
    ) -> None:
        self.steps, self.kept = steps, kept
        self._setting, self._is_torchs = setting, is_torchs
        devices = (each.form.device for step in steps for each in (*step.operands, *step.made))
        self._gpu = next((each for each in devices if each.type == "cuda"), None)
        self._is_searched = False

    @cached_property
    def _borders(self) -> Borders:
        return find_borders(self.steps, self.kept)

    @cached_property
    def _builds(self) -> Builds[_Built]:
        setting, sources = self._setting, [v for v in self._borders.sources if not v.form.is_empty]
        held = [
            each
            for each in sources
            if each.position not in setting.written and not each.form.is_lazy
        ]
        weights = [each for each in held if each.position in setting.weights]
        # A module needs an input.
        return Builds(
            [] if weights == sources else weights, setting.weights, setting.session.freeze
        )

    def run(self, values: Values) -> None:
        """Raise Refused, with nothing done, if some of the steps must be taken out."""

        def compute(built: _Built | None) -> tuple[_Built | None, Sequence[torch.Tensor]]:
            return built, built.compute(values) if built else ()

        try:
            known = compute(None) if self._is_torchs else self._builds.use(values, compute)
            built, outputs = known or compute(self._build(values))
        except (SettingError, Refused, Warning):
            raise
        except Exception as error:
            failure = str(error) if isinstance(error, FusetuneError) else summarize(error)
        else:
            return built.finish(outputs, values) if built else self._run_in_torch(values)
        # If the values are at fault, as with a bad index, this raises eager's error.
        self._run_in_torch(values)
        self._is_torchs = True
        names = list(dict.fromkeys(str(s.op.overloadpacket) for s in self.steps if not s.is_view))
        listed = ", ".join(names[:_MOST_NAMES]) + " and others" * (len(names) > _MOST_NAMES)
        return self._setting.session.note(f"the part with {listed}", failure)

    def _run_in_torch(self, values: Values) -> None:
        for step, last_read in self._lifetimes:
            run_steps([step], values)
            for each in last_read:
                del values[each]

    @cached_property
    def _lifetimes(self) -> list[tuple[Step, list[Value]]]:
        last = {each: step for step in self.steps for each in (*step.operands, *step.made)}
        ends: dict[Step, list[Value]] = {step: [] for step in self.steps}
        for value, step in last.items():
            if value.position is None and value not in self.kept:
                ends[step].append(value)
        return list(ends.items())

    def _build(self, values: Values) -> _Built | None:
        """Return None if there is nothing for a module to do."""
        with BUILDING, torch.inference_mode(False), torch.no_grad():
            if self._is_torchs:
                return None
            built = self._builds.find(values)
            if built is None and any(not each.form.is_empty for each in self._borders.results):
                built = self._builds.add(values, lambda held: self._build_with(held, values))
            self._is_torchs = built is None
            return built

    def _build_with(self, snapshot: Snapshot, values: Values) -> _Built | None:
        lowered = lower(self._borders, values, snapshot.tensors())
        if not lowered.inputs:
            return None
        operators = sum(not step.is_view for step in self.steps)
        order = Order(
            lowered.source,
            tuple(v.form.packed(values[v].detach()).to(CPU, copy=True) for v in lowered.inputs),
            place=(self._setting.frame, self.steps[0].origin),
            gpu=self._gpu,
            operators=operators,
            convolves=any(step.convolves for step in self.steps),
            share=self._setting.share * operators,
            is_searched=self._is_searched,
        )
        try:
            module = self._setting.session.build(order)
        except RefusedNodes as error:
            if error.nodes:
                raise lowered.refusal(error) from error
            raise
        self._is_searched = True
        return _Built(module, lowered, self._borders, self.kept, self._gpu)
