"""Puts independent kernels of one kind into one launch, whatever their shapes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from fusetune.core.families import FAMILIES
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.fusion.ir.fused import Access, FusedFunction, FusedGraph, KernelCall, Refusal, Unfused
from fusetune.fusion.kernels.levels import by_level, merged

MOST_ARGUMENTS = 128
"""A CUDA kernel can take 512 pointers. Long before that, its code takes too long to compile."""
_MOST_PARTS = 32
_LARGE_FLOPS = 1 << 28
"""From here on, a matmul fills a device alone, and gains more from a schedule of its own."""


def group_kernels(graph: FusedGraph) -> FusedGraph:
    refusals, merges = list(graph.refusals), []
    for calls in by_level(graph):
        willing = [call for call in calls if _can_group(call.workload)]
        precisions = dict.fromkeys(call.workload.precision for call in willing)
        for kind in product(FAMILIES, precisions):
            peers = [c for c in willing if (type(c.workload.family), c.workload.precision) == kind]
            for batch in _batches(peers, refusals) if len(peers) > 1 else ():
                merges += [(batch, *_grouped(graph, batch))] if len(batch) > 1 else []
    return replace(merged(graph, merges), refusals=tuple(refusals))


def _can_group(workload: Workload) -> bool:
    return workload.family.can_group(workload.operands) and 0 not in workload.output.shape


def _batches(calls: Sequence[KernelCall], refusals: list[Refusal]) -> list[list[KernelCall]]:
    batches: list[list[KernelCall]] = [[]]
    arguments = 0
    for call in calls:
        if call.workload.family.is_product and call.workload.flops >= _LARGE_FLOPS:
            reason = "it is large enough to fill the device alone, with a schedule of its own"
            refusals.append(Refusal("grouping", call.ops, reason))
            continue
        needed = len(call.inputs) + len(call.outputs)
        if arguments + needed > MOST_ARGUMENTS or len(batches[-1]) == _MOST_PARTS:
            reason = f"a launch takes up to {_MOST_PARTS} parts and {MOST_ARGUMENTS} arguments"
            refusals.append(Refusal("grouping", call.ops, reason))
            batches.append([])
            arguments = 0
        batches[-1].append(call)
        arguments += needed
    return batches


def _grouped(graph: FusedGraph, calls: Sequence[KernelCall]) -> tuple[FusedFunction, KernelCall]:
    workload = Workload.group([call.workload for call in calls])
    inputs: list[int] = []
    outputs: list[int] = []
    unfused: list[Unfused] = []
    for call in calls:
        read, write = partial(_after, len(inputs)), partial(_after, len(outputs))
        unfused += [part.moved(read, write) for part in graph.functions[call.workload].unfused]
        inputs += call.inputs
        outputs += call.outputs
    ops = tuple(op for call in calls for op in call.ops)
    grouped = KernelCall(workload, ops, tuple(inputs), tuple(outputs))
    return FusedFunction(workload, tuple(unfused)), grouped


def _after(earlier: int, number: int, view: View) -> Access:
    return earlier + number, view
