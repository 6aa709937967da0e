"""Makes of a part's steps the graph that its module is built from, and that module's reference."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from fusetune.core.errors import summarize
from fusetune.frontends.torch.converters.operators import converter_of, is_complex
from fusetune.frontends.torch.graphs import AtenGraph
from fusetune.frontends.torch.translate import RefusedNodes
from fusetune.integrations.torch_compile.borders import Borders
from fusetune.integrations.torch_compile.forms import CPU, Form
from fusetune.integrations.torch_compile.functional import FunctionalGraph
from fusetune.integrations.torch_compile.steps import Step, Value, Values


class Refused(Exception):
    """No module can take these steps. A reason of None is not worth a warning."""

    def __init__(self, reasons: dict[Step, str | None]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


@dataclass(frozen=True)
class Lowered:
    """`source` computes `results` from `inputs`, all packed. `steps` has each node's."""

    source: AtenGraph
    inputs: Sequence[Value]
    results: Sequence[Value]
    steps: Mapping[fx.Node, Step]

    def refusal(self, error: RefusedNodes) -> Refused:
        cause = re.sub(r"^cannot import .*?: ", "", str(error))
        return Refused({self.steps[node]: _lack(node) or cause for node in error.nodes})

    def missing(self) -> dict[Step, str | None]:
        """Return the steps with an operator that has no converter."""
        calls = (node for node in self.source.graph.nodes if node.op == "call_function")
        return {self.steps[node]: reason for node in calls if (reason := _lack(node))}


def _lack(node: fx.Node) -> str | None:
    if converter_of(node) or node.target is getitem:
        return None
    name = getattr(node.target, "overloadpacket", node.target)
    return f"fusetune lacks {name}{' on complex numbers' * is_complex(node)}"


def lower(borders: Borders, values: Values, weights: Values) -> Lowered:
    """`weights` are on the CPU, and become constants. The other sources are taken from `values`."""
    fixed = {each: each.form.blank(CPU) for each in borders.sources if each.form.is_empty}
    fixed |= weights
    results = [each for each in borders.results if not each.form.is_empty]
    reasons = _refused_at_the_borders(borders, fixed.keys())
    tracer, steps = FunctionalGraph(), dict[fx.Node, Step]()

    @contextmanager
    def working_for(step: Step) -> Iterator[None]:
        cause = borders.causes.get(step, step)
        try:
            yield
        except Exception as error:
            reasons.setdefault(cause, str(error) if type(error) is ValueError else summarize(error))
        for node in reversed(tracer.graph.nodes):
            if node in steps:
                break
            steps[node] = cause

    fakes, placeholders, outputs = Values(), dict[Value, fx.Node](), []
    makers = {value: step for step in borders.steps for value in step.made}
    with tracing():
        for step in borders.steps:
            with working_for(step):
                for value in step.operands:
                    if value not in fakes:
                        fakes[value] = value.form.blank(CPU)
                        placeholders[value] = enter(tracer, fakes[value], value, value in fixed)
                if step not in reasons:
                    _trace(tracer, step, fakes)
            # The later steps are still tried, so that all refusals are known at once.
            for value in step.made:
                if value not in fakes:
                    fakes[value] = value.form.blank(CPU)
                    tracer.placeholder(fakes[value])
        for value in results:
            with working_for(makers[value]), tracer:
                outputs.append(tracer.node(value.form.packed(fakes[value])))
    if reasons:
        raise Refused(reasons)
    tracer.graph.output(outputs)
    tracer.graph.eliminate_dead_code()

    inputs = [each for each, node in placeholders.items() if node.users and each not in fixed]
    inputs += [
        each for each, node in placeholders.items() if node in outputs and each not in inputs
    ]
    inputs.sort(key=lambda each: each.position or 0)
    unread = {v: values[v] for v in placeholders if v not in fixed and v not in inputs}

    def reference(tensors: Sequence[torch.Tensor], constants: Mapping[fx.Node, Any]) -> list[Any]:
        given = {v: v.form.unpacked(each) for v, each in zip(inputs, tensors, strict=True)}
        own = {value: _laid_out(each, value.form) for value, each in (unread | given).items()}
        own |= {value: constants[placeholders[value]] for value in fixed}
        _run_on_the_cpu(borders.steps, own)
        return [each.form.packed(own[each].resolve_conj().resolve_neg()) for each in results]

    constants = tracer.literals | {placeholders[value]: each for value, each in fixed.items()}
    nodes = [placeholders[each] for each in inputs]
    source = AtenGraph(tracer.graph, constants, nodes, outputs, reference, tracer.literals)
    return Lowered(source, inputs, results, steps)


def _without_vendor_kernels() -> ExitStack:
    """Or a layer such as an LSTM would decompose into an operator of one of these libraries."""
    restoring = ExitStack()
    libraries: list[Any] = [torch.backends.mkldnn, torch.backends.nnpack, torch.backends.cudnn]
    for each in libraries:
        restoring.callback(each.set_flags, *each.set_flags(False))
    return restoring


@contextmanager
def tracing(*, with_symbols: bool = False) -> Iterator[FakeTensorMode]:
    # A fake kernel logs its failure, which here becomes the reason in a warning.
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        mode = FakeTensorMode(shape_env=ShapeEnv() if with_symbols else None, static_shapes=True)
        with torch.inference_mode(), _without_vendor_kernels(), mode:
            yield mode
    finally:
        log.disabled = was_disabled


def symbol(mode: FakeTensorMode, size: int) -> Any:
    """Return a new one, which has that size in this trace."""
    with unset_fake_temporarily():
        like = torch.empty(size, device="meta")
    context: Any = StatelessSymbolicContext([DimDynamic.DYNAMIC])
    return mode.from_tensor(like, static_shapes=False, symbolic_context=context).shape[0]


def _refused_at_the_borders(borders: Borders, fixed: Collection[Value]) -> dict[Step, str | None]:
    reasons: dict[Step, str | None] = {}
    crossing = {*borders.sources, *borders.results}.difference(fixed)
    aliases = Counter(each.root for each in borders.sources)
    gpu = None
    for own in borders.steps:
        step = borders.causes.get(own, own)
        if any(aliases[each.root] > 1 for each in own.writes):
            # The module would take two views of that memory for two tensors.
            reasons[step] = None
        for value in (*own.operands, *own.made):
            form = value.form
            if form.device.type == "cuda":
                # A module is on one GPU, so it ends where the work moves to another.
                reasons |= {step: None} if gpu not in (None, form.device) else {}
                gpu = form.device
            if form.device.type not in ("cpu", "cuda"):
                reasons[step] = f"its tensor is on {form.device}"
            elif value in crossing and not form.can_cross:
                reasons[step] = f"a module cannot take or return {form.dtype}"
        if not own.is_view and any(each.base or each.form.may_overlap for each in own.made):
            reasons[step] = "its results share memory"
        if own.op.__name__.startswith("as_strided") and own.operands[0].root in aliases:
            has_offset = len(own.args) > 3 and own.args[3] is not None
            if has_offset or not own.is_view:
                reasons[step] = "it depends on where its operand starts in memory"
    return reasons


def enter(tracer: FunctionalGraph, fake: torch.Tensor, value: Value, is_fixed: bool) -> fx.Node:
    """Return the placeholder from which `fake` gets its value."""
    if is_fixed:
        return tracer.placeholder(fake)
    like = value.form.packed(fake)
    packed = torch.empty(like.shape, dtype=like.dtype, device=CPU)
    node = tracer.placeholder(packed)
    with tracer:
        tracer.define(fake, tracer.node(value.form.unpacked(packed)))
    return node


def _trace(tracer: FunctionalGraph, step: Step, fakes: Values) -> None:
    """Each result gets eager's strides, on which it depends whether a later step is a view."""
    args, kwargs = step.arguments(lambda item: fakes[item] if type(item) is Value else item)
    for value, fake in step.named(tracer.call(step.op, args, kwargs)):
        if (tuple(fake.shape), fake.dtype) != (value.form.shape, value.form.dtype):
            raise ValueError("torch's decomposition of it gives another shape or type")
        if value.base:
            if not any(tracer.shares_memory(fake, fakes[each]) for each in step.operands):
                raise ValueError("torch's decomposition of it is not a view")
            fakes[value] = fake
        else:
            node = tracer.node(fake)
            fakes[value] = value.form.blank(CPU)
            tracer.define(fakes[value], node)


def _laid_out(tensor: torch.Tensor, form: Form) -> torch.Tensor:
    copy = (form.contiguous() if form.may_overlap else form).blank(CPU)
    return copy.copy_(tensor)


def _run_on_the_cpu(steps: Sequence[Step], values: Values) -> None:
    def given(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return item.to(CPU)
        return values[item] if type(item) is Value else CPU if type(item) is torch.device else item

    for step in steps:
        args, kwargs = step.arguments(given)
        for value, result in step.named(step.op(*args, **kwargs)):
            # A move from one device to another is a copy, and on the CPU alone is none.
            is_a_move = not value.base and any(result is each for each in args)
            values[value] = result.clone() if is_a_move else result
            if "empty" in step.op.__name__:
                result.zero_()
