"""What the summary tells a user about how their model was imported, fused and scheduled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from fusetune.backends.backend import Backend
from fusetune.core.device import Device
from fusetune.core.errors import UsageError
from fusetune.core.precision import FULL, NARROW, Precision
from fusetune.frontends.model import Model
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.pipeline.setting import in_precision
from fusetune.records.index import RecordIndex
from fusetune.records.record import Record
from fusetune.schedules.template import Template
from fusetune.search.choose import Choice

_LEAST_SHARE, _LEAST_GAIN = 0.02, 0.05
_MOST_REASONS = 4


def model_notes(
    model: Model, graph: FusedGraph, precision: Precision, backend: Backend[Any]
) -> Iterator[str]:
    yield from model.notes
    yield from dict.fromkeys(each.reason for each in graph.refusals if each.fusion == "patterns")
    if left := sum(each.fusion == "quantize" for each in graph.refusals):
        yield f"{left} layer(s) keep float32 weights; `fusetune explain` says why"
    parts = (part for workload in graph.functions for part in workload.parts or [workload])
    if (
        precision.is_narrow
        or not backend.is_gpu
        or not any(each.family.is_product for each in parts)
    ):
        return
    for dtype in sorted(model.traced.widened)[:1]:
        with suppress(UsageError):
            in_precision(NARROW[dtype], backend)
            yield (
                f"the model is in {dtype}, but the module multiplies in float32; --precision "
                f"{NARROW[dtype].name} would use the tensor cores, and store weights in {dtype}"
            )


def records_summary(index: RecordIndex, choices: Sequence[Choice], device: Device) -> str:
    """Say how many records apply and why the others do not, and what came of that."""
    revisions = {c.task.workload: c.task.revisions for c in choices}

    def standing(record: Record) -> str:
        if record.device != device:
            return f"are from {record.device}"
        if record.workload not in revisions:
            return "are of other kernels"
        is_current = revisions[record.workload].get(record.template) == record.revision
        return "" if is_current else "are of another revision of their template"

    counts = Counter(standing(each) for group in index.groups.values() for each in group)
    if not counts:
        return ""
    origins, total = Counter(choice.origin for choice in choices), counts.total()
    clauses = [f"{counts.pop('', 0)} of {total} apply"]
    clauses += [f"{count} {why}" for why, count in counts.most_common(_MOST_REASONS)]
    return (
        f"{'; '.join(clauses)}. Of {len(choices)} distinct kernels, {origins['measured']} are "
        f"measured and {origins['transferred']} transferred"
    )


def rounding_note(choices: Sequence[Choice]) -> str:
    def rounds(template: Template[Any]) -> bool:
        return template.rounds_operands or template.workload.family.roughest_precision() != FULL

    flops = [(c.task.calls * c.task.workload.flops, c.schedule.template) for c in choices]
    rounded = sum(count for count, template in flops if rounds(template))
    return (
        f"{rounded / max(sum(count for count, _ in flops), 1):.0%} of the arithmetic is in "
        "16 bits; the rest is faster in float32, or has no such kernel"
    )


def schedule_notes(choices: Sequence[Choice], backend: Backend[Any]) -> Iterator[str]:
    """Say so if the estimates expect much of a less portable module."""
    if (offer := backend.less_portable()) is None:
        return
    (device, clause), saved = offer, 0.0
    total = sum(choice.task.calls * choice.seconds for choice in choices)
    for choice in choices:
        share, own = choice.task.calls * choice.seconds / total, choice.schedule.template
        if share >= _LEAST_SHARE and own.workload.precision.is_narrow:
            templates = own, type(own)(own.workload, device, own.body)
            now, then = (min(t.estimate(knobs).seconds for knobs in t.space) for t in templates)
            saved += share * (1 - then / now)
    if saved >= _LEAST_GAIN:
        yield f"{clause} has more shared memory, for an estimated {saved:.0%} less time"
