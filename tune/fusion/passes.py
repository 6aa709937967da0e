"""The order of the passes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import tvm

from fusetune.core.errors import unsupported_operators
from fusetune.core.families.group import Group
from fusetune.core.families.program import Program
from fusetune.core.precision import FULL
from fusetune.core.provenance import Provenance
from fusetune.core.region import current
from fusetune.core.state import State
from fusetune.frontends.algebra.graph import Traced
from fusetune.fusion.grouping.group import group
from fusetune.fusion.grouping.recognize_patterns import check_pattern
from fusetune.fusion.ir.fused import FusedGraph
from fusetune.fusion.ir.graph import Graph
from fusetune.fusion.kernels.batch_kernels import batch_kernels
from fusetune.fusion.kernels.check_accesses import check_accesses
from fusetune.fusion.kernels.expand_loops import Body, expand_loops
from fusetune.fusion.kernels.form_kernels import form_kernels
from fusetune.fusion.kernels.group_kernels import group_kernels
from fusetune.fusion.kernels.lower_precision import lower_precision, narrow_caches
from fusetune.fusion.kernels.narrow_tensors import narrow_tensors
from fusetune.fusion.kernels.store_int8 import store_int8
from fusetune.fusion.kernels.update_state import update_inputs, update_state
from fusetune.fusion.loops.move_products import move_products, split_joined_products
from fusetune.fusion.loops.prune_loops import prune_loops
from fusetune.fusion.loops.recognize_cells import recognize_cells
from fusetune.fusion.loops.roll_loops import roll_loops
from fusetune.fusion.options import IN_PROGRAMS, FusionOptions
from fusetune.fusion.programs.fuse_programs import as_programs, fuse_programs
from fusetune.fusion.programs.keep_journals import keep_journals
from fusetune.fusion.rewrites.defer_weights import defer_weights
from fusetune.fusion.rewrites.fold_batch_norm import fold_batch_norm
from fusetune.fusion.rewrites.fold_constants import fold_constants
from fusetune.fusion.rewrites.fold_padding import fold_padding
from fusetune.fusion.rewrites.fold_scales import fold_scales
from fusetune.fusion.rewrites.keep_integers import keep_integers
from fusetune.fusion.rewrites.merge_matmuls import merge_matmuls
from fusetune.fusion.rewrites.multiply_integers import multiply_integers
from fusetune.fusion.rewrites.pack_weights import pack_weights
from fusetune.fusion.rewrites.pair_gates import pair_gates
from fusetune.fusion.rewrites.pair_rotations import pair_rotations
from fusetune.fusion.rewrites.recognize_activations import recognize_activations
from fusetune.fusion.rewrites.share_concats import share_concats
from fusetune.fusion.rewrites.simplify import simplify
from fusetune.fusion.rewrites.sink_scales import sink_scales
from fusetune.fusion.rewrites.spell_out_attention import spell_out_attention
from fusetune.fusion.rewrites.split_extremes import split_extremes
from fusetune.fusion.rewrites.split_masks import split_masks
from fusetune.fusion.rewrites.split_regions import split_regions
from fusetune.fusion.rewrites.strip_casts import Borders, strip_casts
from fusetune.fusion.rewrites.tie_weights import tie_weights
from fusetune.fusion.rewrites.view_resizes import view_resizes
from fusetune.operators.calls import Expr, Var, dtype_of
from fusetune.system.files import replacing
from fusetune.tir.sizes import deciding, has_known_shape

IR = TypeVar("IR", Graph, FusedGraph)

# These only settle how the model is spelled. Folding gives the simplifier more constants to see.
_NORMALISATIONS = (simplify, fold_constants, simplify)
# Each with the name that turns it off.
_REWRITES = (
    ("integers", keep_integers),
    ("padding", fold_padding),
    ("activations", recognize_activations),
    ("resize", view_resizes),
    ("attention", sink_scales),
    ("attention", split_masks),
    ("horizontal", merge_matmuls),
    ("gates", pair_gates),
    ("rotary", pair_rotations),
    ("concat", share_concats),
    ("concat-regions", split_regions),
    ("integers", multiply_integers),
    ("integers", fold_scales),
    ("integers", split_extremes),
)


def fuse(
    module: tvm.IRModule,
    options: FusionOptions = FusionOptions(),  # noqa: B008
    provenance: Mapping[Expr, Provenance] = {},
    taps: Mapping[str, Var] = {},
    layers: Mapping[Var, str] = {},
    state: Mapping[int, State] = {},
    replaced: Mapping[int, int] = {},
) -> FusedGraph:
    """`state` is by the positions of its parameters. `replaced` is as in `update_inputs`."""
    for pattern in options.patterns:
        check_pattern(pattern)
    dump = _Dump(options)
    graph = _normalised(
        defer_weights(Graph.from_module(module, provenance, taps, layers)), options, dump
    )
    operators = sum(len(each.ops(each.bindings)) for each in graph.within())
    if options.allows("tying") and (tied := tie_weights(graph, options)) is not graph:
        graph = dump("tie_weights", tied)
    graph = _with_loops(graph, options, dump)
    bodies = {name: body for each in graph.within() for name, body in each.bodies.items()}

    def fuse_body(name: str) -> Body:
        fused = _fused(bodies[name], replace(options, narrow_types=(), weightless=None), dump)
        return fused, list(map(dtype_of, bodies[name].params))

    state, caches = narrow_caches(state, len(graph.outputs), options.precision)
    fused = update_state(update_inputs(_fused(graph, options, dump, caches), replaced), state)
    fused = replace(keep_journals(fused), operators=operators)
    return dump("expand_loops", expand_loops(fused, fuse_body)) if graph.loops else fused


def _with_loops(graph: Graph, options: FusionOptions, dump: _Dump) -> Graph:
    """Find its loops, and leave in each only what has to be there. Inner ones go first."""
    if options.allows("loops") and (rolled := roll_loops(graph)) is not graph:
        graph = dump("roll_loops", rolled)
    if not graph.loops:
        return graph
    graph = dump("prune_loops", prune_loops(graph))
    names = (loop.body for loop in graph.loops.values())
    graph = replace(graph, bodies={n: _with_loops(graph.bodies[n], options, dump) for n in names})
    if options.allows("hoisting"):
        graph = dump("split_joined_products", split_joined_products(graph))
    if options.allows("cells"):
        graph = dump("recognize_cells", recognize_cells(graph, options))
    if options.allows("hoisting"):
        graph = dump("move_products", move_products(graph))
    return _simplified(graph, dump)


def _fused(
    graph: Graph, options: FusionOptions, dump: _Dump, caches: Borders | None = None
) -> FusedGraph:
    """Each loop is still one call."""
    graph, borders = strip_casts(graph, options.narrow_types if options.allows("casts") else ())
    if borders:
        dump("strip_casts", graph)
    if caches:
        borders = Borders(
            {**borders.inputs, **caches.inputs}, {**borders.outputs, **caches.outputs}
        )
    for fusion, rewrite in _REWRITES:
        if options.allows(fusion):
            graph = dump(rewrite.__name__, rewrite(graph))
    if any(each.matrix for each in graph.provenance.values()):
        graph = dump("pack_weights", pack_weights(graph))

    refusals = list(graph.refusals)
    fused = form_kernels(graph, group(graph, options, refusals), options, refusals)
    fused = dump("form_kernels", fused)
    asked = options.quantization
    asked = asked if asked and asked.stored == "int8" else None
    if asked or any(each.quantized for each in fused.provenance.values()):
        fused = dump("store_int8", store_int8(fused, asked))
    is_mixed = options.weightless or any(each.precision for each in fused.provenance.values())
    if options.precision != FULL or is_mixed or borders:
        fused = dump("lower_precision", lower_precision(fused, options, borders))
    if options.allows("batching"):
        fused = dump("batch_kernels", batch_kernels(fused))
    if current().box:
        check_accesses(fused)
    if Program in options.families and all(map(options.allows, IN_PROGRAMS)):
        fused = dump("fuse_programs", fuse_programs(fused, options))
    if options.allows("grouping") and Group in options.families:
        fused = dump("group_kernels", group_kernels(fused))
    if Program in options.families:
        fused = dump("as_programs", as_programs(fused, options))
    if options.rounding is not None and any(c.workload.precision.is_narrow for c in fused.calls):
        fused = dump("narrow_tensors", narrow_tensors(fused))
    return fused


def fuse_traced(traced: Traced, options: FusionOptions) -> FusedGraph:
    """Over ranges, the result has formulas, and holds at every point of the region."""
    with deciding(traced.region):
        state = dict(enumerate(traced.state, len(traced.inputs)))
        forms = enumerate(traced.forms)
        replaced = {n: each.replaces for n, each in forms if each.replaces is not None}
        about = traced.provenance, traced.taps, traced.layer_names
        return fuse(
            traced.module, replace(options, weightless=traced.weightless), *about, state, replaced
        )


def normalised(traced: Traced, options: FusionOptions) -> Graph:
    """Return the graph with its constants and batch norms folded, and with nothing fused yet."""
    graph = Graph.from_module(traced.module, traced.provenance, traced.taps)
    with deciding(traced.region):
        return _normalised(graph, options, _Dump(replace(options, dump_folder=None)))


def _simplified(graph: Graph, dump: _Dump) -> Graph:
    for rewrite in _NORMALISATIONS:
        graph = dump(rewrite.__name__, rewrite(graph))
    return graph


def _normalised(graph: Graph, options: FusionOptions, dump: _Dump) -> Graph:
    graph = spell_out_attention(dump("import", graph), options)
    graph = _simplified(graph, dump)
    graph = fold_batch_norm(graph, into_weights=options.allows("batch-norm"))
    _require_known_shapes(dump("fold_batch_norm", graph))
    names = (loop.body for loop in graph.loops.values())
    bodies = {name: _normalised(defer_weights(graph.bodies[name]), options, dump) for name in names}
    return replace(graph, bodies=bodies) if bodies else graph


class _Dump:
    """Writes the IR after each pass: a graph as TVMScript, and kernels as JSON Lines."""

    def __init__(self, options: FusionOptions) -> None:
        self._folder, self._count = options.dump_folder, 0

    def __call__(self, name: str, ir: IR) -> IR:
        if self._folder is None:
            return ir
        if isinstance(ir, Graph):
            suffix, text = "txt", ir.script()
        else:
            calls = ({**vars(call), "workload": call.workload.to_json()} for call in ir.calls)
            suffix, text = "jsonl", "\n".join(json.dumps(each, default=repr) for each in calls)
        with replacing(self._folder / f"{self._count:02}_{name}.{suffix}") as file:
            file.write(f"{text}\n".encode())
        self._count += 1
        return ir


def _require_known_shapes(graph: Graph) -> None:
    dynamic = [
        (
            f"{'/'.join(graph.sources[var]) or 'a value'} with a shape known only at run time",
            var.name,
        )
        for var, value in graph.bindings.items()
        if not has_known_shape(var.ty) or not isinstance(value, tvm.ir.Call | tvm.ir.TupleGetItem)
    ]
    if dynamic:
        raise unsupported_operators(dynamic)
