"""`--precision`: products take their operands in a narrower type, and sum in float32.

On a GPU, a tensor between kernels is stored in that type where some product reads it, and so would
round it anyway. Scores before a softmax and sums before a norm, which overflow first, stay wide.
The model's own inputs and outputs of half precision are stored so, whatever the precision.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod

from fusetune.core.arrays import stored_dtype
from fusetune.core.operand import Operand
from fusetune.core.precision import Precision
from fusetune.core.state import State
from fusetune.core.view import View
from fusetune.core.workload import Workload
from fusetune.fusion.ir.fused import FusedGraph, KernelCall, Refusal
from fusetune.fusion.kernels.copies import copying
from fusetune.fusion.options import FusionOptions
from fusetune.fusion.rewrites.strip_casts import Borders


def lower_precision(graph: FusedGraph, options: FusionOptions, borders: Borders) -> FusedGraph:
    graph = _changed(graph, lambda call: _in_precision(graph, call, options))
    # A generic anchor with several results writes them itself, in its own type.
    writers = (c for c in graph.calls if not c.workload.family.needs_body or len(c.outputs) == 1)
    convertible = {buffer for call in writers for buffer in call.outputs}
    read = {buffer for call in graph.calls for buffer in call.inputs}
    multiplied = _multiplied(graph) if options.rounding is None else {}
    rounded = {buffer: dtype for buffer, dtype in multiplied.items() if buffer in convertible}

    for position, dtype in borders.outputs.items():
        buffer = (result := graph.results[position]).buffer
        is_needed_wide = buffer in read and rounded.get(buffer) != dtype
        if prod(result.shape) and (is_needed_wide or buffer not in convertible):
            graph = _with_own_copy(graph, position)
    given = {
        each.buffer: borders.outputs.get(n, each.dtype) for n, each in enumerate(graph.results)
    }
    dtypes = {**rounded, **borders.inputs, **given}
    stored = (replace(each, dtype=stored_dtype(dtypes[each.buffer])) for each in graph.results)
    return replace(stored_as(graph, dtypes), results=tuple(stored))


def narrow_caches(
    state: Mapping[int, State], results: int, precision: Precision
) -> tuple[dict[int, State], Borders]:
    """Return the state with its caches in a narrow precision's type, and those as borders.

    The last of a graph's so many `results` are the state's new values.
    """
    is_narrow, dtype = precision.is_narrow, precision.dtype
    caches = {n: dtype for n, each in state.items() if is_narrow and each.initial is None}
    updated = [n for n, each in state.items() if each.is_updated]
    outputs = {at: dtype for at, n in enumerate(updated, results - len(updated)) if n in caches}
    narrowed = {n: replace(state[n], spec=replace(state[n].spec, dtype=dtype)) for n in caches}
    return {**state, **narrowed}, Borders(caches, outputs)


def stored_as(graph: FusedGraph, dtypes: Mapping[int, str]) -> FusedGraph:
    """Give these buffers other types, in every kernel that uses them."""

    def stored(operands: Sequence[Operand], buffers: Sequence[int]) -> tuple[Operand, ...]:
        pairs = zip(operands, buffers, strict=True)
        return tuple(replace(each, dtype=dtypes.get(b, each.dtype)) for each, b in pairs)

    def retyped(call: KernelCall) -> Workload:
        old, count = call.workload, len(call.workload.operands)
        return replace(
            old,
            operands=stored(old.operands, call.inputs[:count]),
            extras=stored(old.extras, call.inputs[count:]),
            outputs=stored(old.outputs, call.outputs),
        )

    return _changed(graph, retyped)


def _in_precision(graph: FusedGraph, call: KernelCall, options: FusionOptions) -> Workload:
    """A layer's weights may have a precision of their own."""
    workload, family = call.workload, call.workload.family
    if not family.is_product or not (options.rounding is None or type(family) in options.rounding):
        return workload
    weights = graph.provenance.get(call.inputs[1])
    own = weights.precision if weights else options.weightless
    return replace(workload, precision=(own or options.precision).of(family.name))


def _multiplied(graph: FusedGraph) -> dict[int, str]:
    """Return the type of each buffer whose products all round it to the same one."""
    wanted: dict[int, set[str]] = defaultdict(set)
    for call in graph.calls:
        if call.workload.family.is_product and not call.workload.family.converts_operands:
            for buffer in call.inputs[: call.workload.anchor_operands]:
                wanted[buffer].add(call.workload.precision.dtype)
    return {buffer: own.pop() for buffer, own in wanted.items() if len(own) == 1}


def _with_own_copy(graph: FusedGraph, position: int) -> FusedGraph:
    """Add a kernel that copies a result, and so can convert it."""
    result = graph.results[position]
    size, results = prod(result.shape), list(graph.results)
    copy = graph.unused_buffer
    results[position] = replace(result, buffer=copy)
    function = copying(Operand(result.dtype, size, View.dense([size])))
    call = KernelCall(function.workload, ("astype",), (result.buffer,), (copy,))
    reason = "another kernel reads this output in float32, or its own cannot convert it"
    return replace(
        graph,
        functions={function.workload: function, **graph.functions},
        calls=(*graph.calls, call),
        results=tuple(results),
        refusals=(*graph.refusals, Refusal("casts", ("astype",), reason)),
    )


def _changed(graph: FusedGraph, change: Callable[[KernelCall], Workload]) -> FusedGraph:
    calls, functions = [], {}
    for call in graph.calls:
        calls.append(replace(call, workload=(new := change(call))))
        functions[new] = replace(graph.functions[call.workload], workload=new)
    return replace(graph, functions=functions, calls=tuple(calls))
