"""Gives each operator that is not elementwise, a view or a concat to one anchor."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fusetune.fusion.grouping.heads import Head, head_of_call
from fusetune.fusion.grouping.recognize_attention import recognize_attention
from fusetune.fusion.grouping.recognize_averages import recognize_average
from fusetune.fusion.grouping.recognize_normed_products import recognize_normed_product
from fusetune.fusion.grouping.recognize_norms import recognize_norm
from fusetune.fusion.grouping.recognize_patterns import recognize_pattern
from fusetune.fusion.ir.concats import is_concat
from fusetune.fusion.ir.epilogues import is_elementwise
from fusetune.fusion.ir.fused import Refusal
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.ir.reasons import Cause
from fusetune.fusion.options import FusionOptions
from fusetune.operators.calls import Var, op_name
from fusetune.operators.views import is_view

Recognizer = Callable[[Graph, Var], Head | Refusal | None]


def find_heads(graph: Graph, options: FusionOptions, refusals: list[Refusal]) -> list[Head]:
    """Return the heads in order. Where recognitions overlap, the earlier kind has its way."""
    recognizers: list[tuple[str, Recognizer]] = [
        *(("patterns", partial(recognize_pattern, each)) for each in options.patterns),
        ("attention", recognize_attention),
        ("norms", recognize_normed_product),
        ("norms", recognize_norm),
        ("integers", recognize_average),
    ]
    heads: dict[Var, Head] = {}
    taken: set[Var] = set()
    for fusion, recognizer in recognizers:
        for var in graph.bindings if options.allows(fusion) else ():
            found = recognizer(graph, var)
            if isinstance(found, Refusal):
                refusals.append(found)
            elif (
                found is not None
                and type(found.anchor.family) in options.families
                and taken.isdisjoint(found.members)
            ):
                heads[var] = found
                taken.update(found.members)
    labels = {label for head in heads.values() for label in head.label}
    for pattern in options.patterns if options.allows("patterns") else ():
        if pattern.name not in labels:
            refusals.append(
                Refusal(
                    "patterns",
                    (pattern.name,),
                    Cause.UNUSED_PATTERN(f"the pattern {pattern.name} fused nothing"),
                )
            )
    for var, call in graph.bindings.items():
        is_anchor = op_name(call) and not (is_view(call) or is_concat(call) or is_elementwise(call))
        if is_anchor and var not in taken:
            heads[var] = head_of_call(graph, var, options.families)
    return [heads[var] for var in graph.bindings if var in heads]
