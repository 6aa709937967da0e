"""A Relax function as a dataflow graph, and the driver of the rewrites on it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import tvm
from tvm import relax

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError
from fusetune.core.matrix import Matrix
from fusetune.core.provenance import Provenance, joined_names
from fusetune.core.quantization import Quantized
from fusetune.core.region import current
from fusetune.fusion.ir.fused import Refusal
from fusetune.fusion.ir.names import Named
from fusetune.fusion.ir.reasons import Cause
from fusetune.operators.calls import (
    Expr,
    Var,
    constant,
    function_of,
    is_constant,
    is_scalar,
    is_tensor,
    op_name,
    operands,
    shape_of,
    substitute,
)
from fusetune.operators.family_references import stated_family
from fusetune.operators.loops import Loop
from fusetune.operators.named_attention import NamedAttention
from fusetune.tir.sizes import plain_type


@dataclass(frozen=True)
class Graph:
    """Relax bindings in dependency order, with no aliases, bound tuples or dead values.

    `sources` names the model's operators that each binding stands for. `functions` holds the TIR
    that `call_tir` bindings call. `provenance` says where constants came from, and which are
    quantised. `refusals` are those of the rewrites so far. `taps` has the results of the source's
    quantisers by name. `bodies` has those of its loops by name.
    """

    params: tuple[Var, ...]
    bindings: Mapping[Var, Expr]
    outputs: tuple[Expr, ...]
    sources: Mapping[Var, tuple[str, ...]]
    functions: Mapping[tvm.ir.GlobalVar, tvm.tirx.PrimFunc]
    provenance: Mapping[Expr, Provenance]
    refusals: tuple[Refusal, ...] = ()
    taps: Mapping[str, Var] = field(default_factory=dict)
    bodies: Mapping[str, Graph] = field(default_factory=dict)

    @staticmethod
    def from_module(
        module: tvm.IRModule,
        provenance: Mapping[Expr, Provenance] = {},
        taps: Mapping[str, Var] = {},
        layers: Mapping[Var, str] = {},
        function: str = "main",
    ) -> Graph:
        main = module[function]
        bindings = {b.var: b.value for block in main.body.blocks for b in block.bindings}
        sources = {
            var: tuple(Named.of(op, layers.get(var, "")) for op in _source_names(value))
            for var, value in bindings.items()
        }
        functions = {
            name: f for name, f in module.functions.items() if isinstance(f, tvm.tirx.PrimFunc)
        }
        raw = Graph(tuple(main.params), bindings, (main.body.body,), sources, functions, provenance)
        graph = rewrite(replace(raw, taps=taps), lambda *_: None)
        if not all(map(is_tensor, graph.outputs)):
            raise FusetuneError("the model has an output that is not a tensor; remove that output")
        names = (loop.body for loop in graph.loops.values())
        bodies = {name: Graph.from_module(module, provenance, {}, layers, name) for name in names}
        return replace(graph, bodies=bodies) if bodies else graph

    @cached_property
    def loops(self) -> Mapping[Var, Loop]:
        return {var: loop for var, call in self.bindings.items() if (loop := Loop.of(call))}

    def within(self) -> Iterator[Graph]:
        """Give itself, and the bodies of its loops to any depth."""
        yield self
        for loop in self.loops.values():
            yield from self.bodies[loop.body].within()

    @cached_property
    def reads(self) -> Mapping[Var, tuple[Expr, ...]]:
        """Each binding's operands."""
        return {var: tuple(operands(value)) for var, value in self.bindings.items()}

    @cached_property
    def consumers(self) -> Mapping[Var, Sequence[Var | None]]:
        """Who reads each value, once for each operand position. None stands for a graph output."""
        consumers: dict[Var, list[Var | None]] = defaultdict(list)
        for var, read in self.reads.items():
            for operand in read:
                consumers[operand].append(var)
        for output in self.outputs:
            consumers[output].append(None)
        return consumers

    @cached_property
    def positions(self) -> Mapping[Var, int]:
        return {var: position for position, var in enumerate(self.bindings)}

    def producer(self, value: Expr) -> Expr:
        """Return the call that computes `value`, or None for an input or a constant."""
        return self.bindings.get(value)

    def matrix(self, value: Expr) -> Matrix | None:
        return self.provenance.get(value, Provenance()).matrix

    def is_number(self, value: Expr) -> bool:
        """Tell whether `value` may be written into a kernel, and so into its records."""
        return is_scalar(value) and not self.provenance.get(value, Provenance()).is_weight

    def is_weights(self, value: Expr) -> bool:
        """Tell whether `value` is one constant matrix, with its values or deferred."""
        return bool(is_constant(value) or self.matrix(value)) and len(shape_of(value)) == 2

    def sole_consumer(self, value: Expr) -> Var | None:
        """Return the one binding that reads `value`, if it does so once and nothing else does."""
        readers = self.consumers.get(value, ())
        return readers[0] if len(readers) == 1 else None

    def in_order(self, members: Iterable[Var]) -> tuple[Var, ...]:
        return tuple(sorted(set(members), key=self.positions.__getitem__))

    def ops(self, members: Iterable[Var]) -> tuple[str, ...]:
        return tuple(op for var in members for op in self.sources[var])

    def escape(self, values: Iterable[Var], members: Container[Var]) -> str | None:
        """Say what outside `members` needs one of `values`, if anything does."""
        for var in values:
            for reader in self.consumers[var]:
                if reader is None or reader not in members:
                    name = op_name(self.bindings[var])
                    if reader is None:
                        return Cause.IS_OUTPUT(
                            f"the result of {name} is also an output of the model"
                        )
                    return Cause.OTHER_READER(
                        f"the result of {name} is also read by {op_name(self.bindings[reader])}"
                    )
        return None

    def to_module(self) -> tvm.IRModule:
        """Undo `from_module`. The variables and the constants stay the same objects."""
        module = tvm.IRModule(dict(self.functions))
        module["main"] = function_of("main", self.params, self.bindings, self.outputs)
        self._add_bodies(module, self.bindings.values())
        return module

    def _add_bodies(self, module: tvm.IRModule, calls: Iterable[Expr]) -> None:
        for loop in filter(None, map(Loop.of, calls)):
            body = self.bodies[loop.body]
            module[loop.body] = function_of(loop.body, body.params, body.bindings, body.outputs)
            for call in (each for each in body.bindings.values() if op_name(each) == "call_tir"):
                module[call.args[0]] = body.functions[call.args[0]]
            body._add_bodies(module, body.bindings.values())

    def script(self) -> str:
        """Return the graph as TVMScript, without the values of its constants."""
        module = self.extract(self.params, self.bindings.items(), self.outputs, runnable=False)
        return str(module.script())

    def extract(
        self,
        params: Sequence[Var],
        steps: Iterable[tuple[Var, Expr]],
        outputs: Sequence[Expr] = (),
        *,
        runnable: bool = True,
    ) -> tvm.IRModule:
        """Return a module whose `main` runs `steps`, and returns `outputs`.

        By default it returns the last step, or with none, a parameter. To be `runnable`, it has a
        named attention spelled out.
        """
        builder, steps = relax.BlockBuilder(), list(steps)
        renamed: dict[Var, Var] = {}
        with builder.function("main", list(params)):
            result = params[0] if params else None
            with builder.dataflow():
                for var, value in steps:
                    call = substitute(value, renamed)
                    if op_name(call) == "call_tir":
                        callee = builder.add_func(self.functions[call.args[0]], "callee")
                        call = tvm.ir.Call(call.op, [callee, *call.args[1:]], None, call.ty_args)
                    if runnable and (attention := NamedAttention.of(call)):
                        call = attention.spell_out(lambda each, _: builder.emit(each))
                    result = renamed[var] = _emitted(builder, call, var)
                if outputs:
                    result = relax.Tuple([substitute(each, renamed) for each in outputs])
                result = builder.emit_output(result)
            builder.emit_func_output(result)
        self._add_bodies(module := builder.get(), (call for _, call in steps))
        return module


def _emitted(builder: relax.BlockBuilder, call: Expr, like: Var) -> Var:
    """Over ranges it keeps the type that it had, whose lengths are plain variables."""
    if not current().box:
        return builder.emit(call)
    var = relax.DataflowVar(like.name, like.ty)
    builder.emit_normalized(relax.VarBinding(var, builder.normalize(call)))
    return var


class Rewriter:
    """The graph under construction, as a rule sees it."""

    def __init__(self, original: Graph) -> None:
        self.original = original
        self.bindings: dict[Var, Expr] = {}
        self.sources: dict[Var, tuple[str, ...]] = {}
        self.replaced: dict[Var, Expr] = {}
        self.provenance = dict(original.provenance)
        self.refusals = list(original.refusals)
        self.bodies = dict(original.bodies)
        self.readers = Counter({var: len(each) for var, each in original.consumers.items()})
        self.layer = ""
        """That of the binding which a rule is given. New names of operators are in it."""
        self._builder = relax.BlockBuilder()

    def producer(self, value: Expr) -> Expr:
        return self.bindings.get(value)

    def sole_producer(self, value: Expr) -> Expr:
        """Return the call that computes `value`, or None if something else reads it too."""
        return self.bindings.get(value) if self.readers[value] <= 1 else None

    def refuse(self, fusion: str, ops: Sequence[str], reason: str) -> None:
        self.refusals.append(Refusal(fusion, self._named(ops), reason))

    def _named(self, ops: Sequence[str]) -> tuple[str, ...]:
        return tuple(op if isinstance(op, Named) else Named.of(op, self.layer) for op in ops)

    def emit(self, call: Expr, sources: Sequence[str] = ()) -> Var:
        """Bind a new call, which stands for the operators `sources`."""
        typed = self._builder.normalize(call)
        var = relax.DataflowVar("value", plain_type(typed.ty))
        self.bindings[var], self.sources[var] = typed, self._named(sources)
        return var

    def derive(
        self, array: Array, sources: Iterable[Expr], quantized: Quantized | None = None
    ) -> Expr:
        """Make a constant that was computed from the constants `sources`."""
        made, sources = constant(array), list(sources)
        known = [self.provenance.get(each, Provenance()) for each in sources]
        precisions = (each.precision for each in known if each.precision)
        self.provenance[made] = Provenance(
            self._names(sources),
            quantized,
            is_weight=any(each.is_weight for each in known),
            precision=min(precisions, key=lambda each: each.model_tolerance, default=None),
        )
        return made

    def weight(self, array: Array, sources: Iterable[Expr] = ()) -> Expr:
        """Like `derive`, for what also holds a weight that is no constant, such as a `Levels`."""
        made = self.derive(array, sources)
        self.provenance[made] = replace(self.provenance[made], is_weight=True)
        return made

    def defer(self, matrix: Matrix, sources: Iterable[Expr], shape: Sequence[int] = ()) -> Var:
        """Like `derive`, for weights that have no values yet. Their panels have another `shape`."""
        made = relax.Var("weights", relax.TensorType(list(shape or matrix.shape), "float32"))
        self.provenance[made] = Provenance(self._names(sources), matrix=matrix)
        return made

    def _names(self, sources: Iterable[Expr]) -> tuple[str, ...]:
        return joined_names(self.provenance[s].names for s in sources if s in self.provenance)

    def matrix(self, value: Expr) -> Matrix | None:
        return self.provenance.get(value, Provenance()).matrix

    def quantized(self, value: Expr, channels: int | None = None) -> Quantized | None:
        """With the axis of `channels`, return only weights whose scales vary along no other."""
        stated = self.provenance.get(value, Provenance()).quantized
        return (
            stated if stated and (channels is None or stated.varies_only_along(channels)) else None
        )

    def current(self, expr: Expr) -> Expr:
        """Return `expr` of the original graph, in terms of the new one."""
        return substitute(expr, self.replaced)


Rule = Callable[[Rewriter, Var, Expr], Expr | None]
"""Given a binding, with its operands already rewritten: what replaces its value, or None."""


def rewrite(graph: Graph, rule: Rule, replaced: Mapping[Var, Expr] = {}) -> Graph:
    """Offer each binding to `rule` once, in order, and then drop what no output needs.

    `replaced` has what takes the place of some values from the start.
    """
    rewriter = Rewriter(graph)
    rewriter.replaced |= replaced
    for var, original in graph.bindings.items():
        for op in graph.sources[var][:1]:
            rewriter.layer = getattr(op, "layer", "")
        is_stale = any(each in rewriter.replaced for each in graph.reads[var])
        value = rewriter.current(original) if is_stale else original
        if isinstance(value, tvm.ir.Call | tvm.ir.TupleGetItem | relax.If):
            replacement = rule(rewriter, var, value)
            value = value if replacement is None else replacement
        if isinstance(value, tvm.ir.Call | tvm.ir.TupleGetItem | relax.If):
            rewriter.bindings[var], rewriter.sources[var] = value, graph.sources[var]
        else:
            rewriter.replaced[var] = value
            # An older value loses this reader, and gains those of this result.
            rewriter.readers[value] = max(rewriter.readers[value] - 1, 0) + rewriter.readers[var]

    outputs = tuple(leaf for each in graph.outputs for leaf in _leaves(rewriter.current(each)))
    needed = set(outputs)
    for var, value in reversed(rewriter.bindings.items()):
        if var in needed:
            is_same = value is graph.bindings.get(var)
            needed.update(graph.reads[var] if is_same else operands(value))
    bindings = {var: value for var, value in rewriter.bindings.items() if var in needed}
    is_unchanged = not rewriter.replaced and len(rewriter.refusals) == len(graph.refusals)
    if is_unchanged and all(map(is_tensor, graph.outputs)) and _same(bindings, graph.bindings):
        return graph
    sources = {var: rewriter.sources[var] for var in bindings}
    provenance = {value: each for value, each in rewriter.provenance.items() if value in needed}
    taps = {name: rewriter.replaced.get(var, var) for name, var in graph.taps.items()}
    return Graph(
        graph.params,
        bindings,
        outputs,
        sources,
        graph.functions,
        provenance,
        tuple(rewriter.refusals),
        {name: var for name, var in taps.items() if var in bindings},
        rewriter.bodies,
    )


def _same(new: Mapping[Var, Expr], old: Mapping[Var, Expr]) -> bool:
    return len(new) == len(old) and all(value is old.get(var) for var, value in new.items())


def _leaves(expr: Expr) -> list[Expr]:
    if isinstance(expr, tvm.ir.Tuple):
        return [leaf for field in expr.fields for leaf in _leaves(field)]
    return [expr]


def _source_names(value: Expr) -> tuple[str, ...]:
    if attention := NamedAttention.of(value):
        return attention.sources
    if Loop.of(value):
        return ("loop",)
    name = op_name(value)
    if name and (family := stated_family(value)):
        return (family.name,)
    if name == "call_tir":
        return (str(value.args[0].name_hint).rstrip("0123456789"),)
    return (name,) if name else ()
