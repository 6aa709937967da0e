"""Walks an exported program, node by node.

TVM's importer is not used: it drops arguments, such as attention's scale, without a word. Whatever
has no converter here is decomposed by torch, and what depends on no input is computed by torch.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind, TensorArgument

from fusetune.core.errors import FusetuneError, data_dependent, summarize, unsupported_operators
from fusetune.core.view import Shape
from fusetune.frontends.algebra.converters import Converter, convert
from fusetune.frontends.algebra.elementwise import widened
from fusetune.frontends.algebra.halves import read_by_a_jump, stored_as
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.algebra.trace import CURRENT, translating
from fusetune.frontends.torch import arithmetic, layers, layout
from fusetune.frontends.torch.jumps import can_jump, with_rounded_numbers
from fusetune.frontends.torch.node import Node, computed_in, constant, dtype_name

CONVERTERS = arithmetic.CONVERTERS | layers.CONVERTERS | layout.CONVERTERS
"""By the name of an operator, or of one overload."""

WRAPPED = "wrapped"
"""The attribute under which a wrapper holds the user's module. Messages leave it out."""

# These say where a result is stored, and `dtype` is read from the result.
_NOT_ABOUT_VALUES = {"device", "layout", "memory_format", "non_blocking", "pin_memory"}


class RefusedNodes(FusetuneError):
    """A refusal that tells which `nodes` of the graph caused it."""

    def __init__(self, reason: FusetuneError, nodes: Iterable[fx.Node] = ()) -> None:
        super().__init__(str(reason))
        self.nodes = tuple(nodes)


def _converter(target: Any) -> Converter | None:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten":
        return None
    return CONVERTERS.get(target.__name__) or CONVERTERS.get(target.__name__.partition(".")[0])


@cache
def decompositions() -> Mapping[Any, Any]:
    """Return torch's rules for the operators that have no converter of their own."""
    table: Any = torch.export.default_decompositions()
    return {op: rule for op, rule in table.materialize().items() if not _is_kept_whole(op)}


def decompose(program: ExportedProgram, input_names: Sequence[str]) -> ExportedProgram:
    """Refuse a program with side effects. `input_names` are the user's, for the message."""
    try:
        # torch warns here about its own use of what it has deprecated.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            program = program.run_decompositions(dict(decompositions()))
    except Exception as error:
        raise FusetuneError(f"torch could not decompose the module: {summarize(error)}") from error
    changed = program.graph_signature.buffers_to_mutate.values()
    if names := [name.removeprefix(f"{WRAPPED}.") for name in changed]:
        raise FusetuneError(
            f"the module changes its buffers {names} when it runs, and a built module keeps no "
            "state; export it in eval mode, or pass them as inputs and return their new values"
        )
    written = set(program.graph_signature.user_inputs_to_mutate.values())
    pairs = zip(input_names, input_nodes(program), strict=True)
    if names := [name for name, node in pairs if node.name in written]:
        raise FusetuneError(
            f"the module writes into its inputs {names}, and a built module only reads them; "
            "write into a clone and return that, or use torch.compile(backend='fusetune')"
        )
    return program


def _is_kept_whole(op: Any) -> bool:
    name = op.__name__
    return (name.endswith(".vec") and name in CONVERTERS) or name.partition(".")[0] in _KEPT_WHOLE


_KEPT_WHOLE = {
    *("linear", "matmul", "scaled_dot_product_attention", "silu", "softplus", "_prelu_kernel"),
    *("select_scatter", "linalg_vector_norm", "grid_sampler_2d", "native_layer_norm"),
}


def _label(node: fx.Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    path = paths[-1].removeprefix(WRAPPED).lstrip(".") if paths else ""
    return f"{path}/{node.name}" if path else node.name


def _results(program: ExportedProgram) -> list[fx.Node]:
    results: Any = program.graph.output_node().args[0]
    pairs = zip(results, program.graph_signature.output_specs, strict=True)
    return [n for n, spec in pairs if spec.kind is OutputKind.USER_OUTPUT and n is not None]


def _needed(graph: fx.Graph, results: Sequence[fx.Node]) -> list[fx.Node]:
    needed = set(results)
    for node in reversed(graph.nodes):
        if node in needed or _converter(node.target) is CONVERTERS["_assert_async"]:
            needed.update([node, *node.all_input_nodes])
    return [node for node in graph.nodes if node in needed and node.op == "call_function"]


def _check_operators(calls: Sequence[fx.Node], inputs: Sequence[fx.Node]) -> None:
    variable, missing = set(inputs), {}
    for node in calls:
        if isinstance(node.target, torch._ops.HigherOrderOperator) or node.meta.get(
            "unbacked_bindings"
        ):
            raise RefusedNodes(data_dependent(f"{node.target} at node {_label(node)!r}"), [node])
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_random or not variable.isdisjoint(node.all_input_nodes):
            if not _converter(node.target) and node.target is not operator.getitem:
                missing[node] = f"{node.target}{', which is random' * is_random}", _label(node)
            if not isinstance(node.meta.get("val"), torch.SymInt):
                variable.add(node)
    if missing:
        raise RefusedNodes(unsupported_operators(missing.values()), missing)


def input_nodes(program: ExportedProgram) -> list[fx.Node]:
    """Return the placeholders of the tensors that a caller passes."""
    pairs = zip(program.graph.nodes, program.graph_signature.input_specs, strict=False)
    return [
        node
        for node, spec in pairs
        if spec.kind is InputKind.USER_INPUT and isinstance(spec.arg, TensorArgument)
    ]


def translate(program: ExportedProgram, inputs: Sequence[Tensor]) -> list[Tensor]:
    """`program` is decomposed. Its sizes may be symbols, which `inputs` then fix."""
    for name, weight in program.state_dict.items():
        if weight.dtype == torch.float32 and weight.is_cpu and weight.layout == torch.strided:
            CURRENT.get().weights[name] = weight.detach().numpy()
    weights = {**program.state_dict, **program.constants}
    pairs = zip(program.graph.nodes, program.graph_signature.input_specs, strict=False)
    fixed = {n: weights[s.target] if s.target else getattr(s.arg, "value", None) for n, s in pairs}
    given = dict(zip(input_nodes(program), inputs, strict=True))
    return translate_graph(program.graph, fixed, given, _results(program))


def translate_graph(
    graph: fx.Graph,
    fixed: Mapping[fx.Node, Any],
    inputs: Mapping[fx.Node, Tensor],
    results: Sequence[fx.Node],
) -> list[Tensor]:
    """Translate a functional graph of ATen operators, whose nodes have their `meta["val"]`.

    `fixed` has the weights and the plain values of the placeholders that are not `inputs`.
    """
    calls = _needed(graph, results)
    _check_operators(calls, list(inputs))
    walk = _Walk(fixed, inputs)
    for node in calls:
        try:
            with translating(f"{node.target} at node {_label(node)!r}"):
                walk.run(node)
        except FusetuneError as error:
            raise RefusedNodes(error, [node]) from error
    with translating("the outputs"):
        return [walk.lifted(n).astype(dtype_name(n.meta["val"].dtype)) for n in results]


class _Walk:
    """A node's value is a `Tensor` if it depends on an input, and otherwise torch's own."""

    def __init__(self, fixed: Mapping[fx.Node, Any], inputs: Mapping[fx.Node, Tensor]) -> None:
        self._values = dict(fixed)
        self._values |= {node: widened(tensor) for node, tensor in inputs.items()}
        self._variable = set(inputs)
        self._constants: dict[int, tuple[torch.Tensor, Tensor]] = {}
        self._symbols = {
            size.node.expr: length
            for node, tensor in inputs.items()
            for size, length in zip(node.meta["val"].shape, tensor.shape, strict=True)
            if isinstance(size, torch.SymInt)
        }

    def lifted(self, node: fx.Node) -> Any:
        value = self._values[node]
        if not isinstance(value, torch.Tensor):
            return value
        # Tied weights are one tensor under two names.
        if id(value) not in self._constants:
            self._constants[id(value)] = value, constant(value)
        return self._constants[id(value)][1]

    def run(self, node: fx.Node) -> None:
        if not self._variable.isdisjoint(node.all_input_nodes):
            self._values[node] = self._convert(node)
            if not isinstance(self._values[node], int):
                self._variable.add(node)
            return
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        with torch.no_grad():
            value = node.target(*args, **kwargs)  # type: ignore[operator]
        is_blank = getattr(node.target, "__name__", "").startswith("empty")
        self._values[node] = value.zero_() if is_blank else value

    def _shape(self, fake: torch.Tensor) -> Shape:
        sizes = (
            n.node.expr.subs(self._symbols) if isinstance(n, torch.SymInt) else n
            for n in fake.shape
        )
        return tuple(map(int, sizes))

    def _convert(self, node: fx.Node) -> Any:
        lifted: Any = fx.map_arg((node.args, node.kwargs), self.lifted)
        args, kwargs = lifted
        if can_jump(node):
            read_by_a_jump(args)
            args = with_rounded_numbers(node, args)
        expected, converter = node.meta.get("val"), _converter(node.target)
        if converter is None:
            results, position = args
            if position >= len(results):
                raise ValueError(
                    f"result {position} of {node.all_input_nodes[0].target} is not supported"
                )
            result = results[position]
        else:
            is_cast = converter is CONVERTERS["_to_copy"]
            ignored = _NOT_ABOUT_VALUES | (set() if is_cast else {"dtype"})
            attributes = {name: each for name, each in kwargs.items() if name not in ignored}
            result = convert(converter, args, attributes, self._facts(node))
        if isinstance(expected, torch.Tensor):
            wanted = computed_in(expected.dtype), self._shape(expected)
            if (result.dtype, result.shape) != wanted:
                raise ValueError(
                    f"it gives {result.dtype}{list(result.shape)} where torch gives "
                    f"{wanted[0]}{list(wanted[1])}; please report it"
                )
            return stored_as(result, dtype_name(expected.dtype))
        return result

    def _facts(self, node: fx.Node) -> Node | None:
        first = node.meta.get("val")
        first = first[0] if isinstance(first, list | tuple) and first else first
        if not isinstance(first, torch.Tensor):
            return None
        operands = fx.map_arg(node.args, lambda each: each.meta.get("val"))
        used = {
            user.args[1] for user in node.users if user.target is operator.getitem and user.users
        }
        return Node(self._shape(first), computed_in(first.dtype), tuple(operands), used)
