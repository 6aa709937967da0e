"""A Relax function as a dataflow graph, and the driver of the rewrites on it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import tvm
from tvm import relax

from fusetune.core.errors import FusetuneError
from fusetune.fusion.calls import Expr, Var, is_tensor, op_name, operands, substitute


@dataclass(frozen=True)
class Graph:
    """Relax bindings in dependency order, with no aliases, bound tuples or dead values.

    `sources` names the model's operators that each binding stands for. `functions` holds the TIR
    that `call_tir` bindings call.
    """

    params: tuple[Var, ...]
    bindings: Mapping[Var, Expr]
    outputs: tuple[Expr, ...]
    sources: Mapping[Var, tuple[str, ...]]
    functions: Mapping[tvm.ir.GlobalVar, tvm.tirx.PrimFunc]

    @staticmethod
    def from_module(module: tvm.IRModule) -> Graph:
        main = module["main"]
        bindings = {b.var: b.value for block in main.body.blocks for b in block.bindings}
        sources = {var: _source_names(value) for var, value in bindings.items()}
        functions = {
            name: f for name, f in module.functions.items() if isinstance(f, tvm.tirx.PrimFunc)
        }
        raw = Graph(tuple(main.params), bindings, (main.body.body,), sources, functions)
        graph = rewrite(raw, lambda *_: None)
        if not all(map(is_tensor, graph.outputs)):
            raise FusetuneError("the model has an output that is not a tensor; remove that output")
        return graph

    @cached_property
    def consumers(self) -> Mapping[Var, Sequence[Var | None]]:
        """Who reads each value, once for each operand position. None stands for a graph output."""
        consumers: dict[Var, list[Var | None]] = defaultdict(list)
        for var, value in self.bindings.items():
            for operand in operands(value):
                consumers[operand].append(var)
        for output in self.outputs:
            consumers[output].append(None)
        return consumers

    def extract(self, params: Sequence[Var], steps: Iterable[tuple[Var, Expr]]) -> tvm.IRModule:
        """Return a module whose `main` runs `steps`, and returns the last (with none, a param)."""
        builder = relax.BlockBuilder()
        renamed: dict[Var, Var] = {}
        with builder.function("main", list(params)):
            result = params[0] if params else None
            with builder.dataflow():
                for var, value in steps:
                    call = substitute(value, renamed)
                    if op_name(call) == "call_tir":
                        callee = builder.add_func(self.functions[call.args[0]], "callee")
                        call = tvm.ir.Call(call.op, [callee, *call.args[1:]], None, call.ty_args)
                    result = renamed[var] = builder.emit(call)
                result = builder.emit_output(result)
            builder.emit_func_output(result)
        return builder.get()


class Rewriter:
    """The graph under construction, as a rule sees it."""

    def __init__(self, original: Graph) -> None:
        self.original = original
        self.bindings: dict[Var, Expr] = {}
        self.sources: dict[Var, tuple[str, ...]] = {}
        self.replaced: dict[Var, Expr] = {}
        self._builder = relax.BlockBuilder()

    def emit(self, call: Expr, sources: Sequence[str] = ()) -> Var:
        """Bind a new call, which stands for the operators `sources`."""
        typed = self._builder.normalize(call)
        var = relax.DataflowVar("value", typed.ty)
        self.bindings[var], self.sources[var] = typed, tuple(sources)
        return var

    def current(self, expr: Expr) -> Expr:
        """Return `expr` of the original graph, in terms of the new one."""
        return substitute(expr, self.replaced)


Rule = Callable[[Rewriter, Var, Expr], Expr | None]
"""Given a binding, with its operands already rewritten: what replaces its value, or None."""


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Offer each binding to `rule` once, in order, and then drop what no output needs."""
    rewriter = Rewriter(graph)
    for var, original in graph.bindings.items():
        value = rewriter.current(original)
        if isinstance(value, tvm.ir.Call | tvm.ir.TupleGetItem | relax.If):
            replacement = rule(rewriter, var, value)
            value = value if replacement is None else replacement
        if isinstance(value, tvm.ir.Call | tvm.ir.TupleGetItem | relax.If):
            rewriter.bindings[var], rewriter.sources[var] = value, graph.sources[var]
        else:
            rewriter.replaced[var] = value

    outputs = tuple(leaf for each in graph.outputs for leaf in _leaves(rewriter.current(each)))
    needed = set(outputs)
    for var, value in reversed(rewriter.bindings.items()):
        if var in needed:
            needed.update(operands(value))
    bindings = {var: value for var, value in rewriter.bindings.items() if var in needed}
    sources = {var: rewriter.sources[var] for var in bindings}
    return Graph(graph.params, bindings, outputs, sources, graph.functions)


def _leaves(expr: Expr) -> list[Expr]:
    if isinstance(expr, tvm.ir.Tuple):
        return [leaf for field in expr.fields for leaf in _leaves(field)]
    return [expr]


def _source_names(value: Expr) -> tuple[str, ...]:
    name = op_name(value)
    if name == "call_tir":
        return (str(value.args[0].name_hint).rstrip("0123456789"),)
    return (name,) if name else ()
