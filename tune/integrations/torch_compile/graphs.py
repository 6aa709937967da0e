"""A graph from Dynamo, ready to be called."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter, getitem
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fusetune.integrations.torch_compile.cuts import cut, fakes, find_cuts, label
from fusetune.integrations.torch_compile.encoders import zero_padding
from fusetune.integrations.torch_compile.gradients import WithoutGradients
from fusetune.integrations.torch_compile.numbers import Numbers, loosen
from fusetune.integrations.torch_compile.programs import Program, target_name
from fusetune.integrations.torch_compile.segments import Source
from fusetune.integrations.torch_compile.session import BUILDING, Session

_WRAPPERS = {"tag_activation_checkpoint", "autograd_function_apply"}
"""Without gradients, these higher-order operators only call their first operand."""


class CompiledGraph:
    """`frame` is the same for the graphs of one function. `seen` are the objects Dynamo has met."""

    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        session: Session,
        frame: object,
        seen: Iterable[object],
    ) -> None:
        self._session, self._frame = session, frame
        self._graph = graph = _copy(module.graph)
        arguments = graph.find_nodes(op="placeholder", sort=False)
        self._weights = {
            position
            for position, (node, value) in enumerate(zip(arguments, examples, strict=True))
            if _is_weight(value) and fakes(node) and not free_symbols(fakes(node))
        }
        zero_padding(graph, dict(zip(arguments, examples, strict=True)), seen)
        _inline_wrappers(graph)
        # A module has its own kernels for attention.
        for node in reversed(_calls(graph)):
            if target_name(node) in ("_sdpa_kernel", "_backend_from_string"):
                graph.erase_node(node)
        self._numbers = Numbers(graph)
        attributes = graph.find_nodes(op="get_attr")
        self._attributes = [attrgetter(str(each.target))(module) for each in attributes]
        self._results = graph.output_node().args[0]
        self._outputs = graph.output_node().all_input_nodes
        self._gradients = WithoutGradients(graph, self._outputs)
        self._programs: dict[tuple[int, ...], Program] = {}

    def __call__(self, *args: Any) -> Any:
        values = [*args, *self._attributes]
        changing = self._numbers.unwrap(values)
        program = self._programs.get(changing) or self._make_program(changing)
        outputs = dict(zip(self._outputs, self._gradients.run(program.run, values), strict=True))
        self._session.warn()
        return fx.map_arg(self._results, outputs.__getitem__)

    def _make_program(self, changing: tuple[int, ...]) -> Program:
        with BUILDING:
            graph = _copy(self._graph)
            arguments = graph.find_nodes(op="placeholder", sort=False)
            cuts = find_cuts(_calls(graph))
            cuts |= loosen(graph, [arguments[position] for position in changing], cuts)
            for node, reason in cuts.items():
                if reason:
                    self._session.note(label(node), reason)
            nodes, attributes = _calls(graph), graph.find_nodes(op="get_attr")
            weights = {arguments[position] for position in self._weights}
            source = Source(self._session, self._frame, weights, len(nodes) - len(cuts))
            outputs = graph.output_node().all_input_nodes
            program = cut([*arguments, *attributes], nodes, outputs, cuts, source.segment)
            return self._programs.setdefault(changing, program)


def _is_weight(value: Any) -> bool:
    """Dynamo marks a module's buffers, and the other tensors among its attributes."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def _copy(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph(graph.owning_module)
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _calls(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op.startswith("call")]


def _inline_wrappers(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if target_name(node) not in _WRAPPERS or node.op != "call_function":
            continue
        first: Any = node.args[0]
        body = attrgetter(first.target)(graph.owning_module).graph
        parameters = body.find_nodes(op="placeholder", sort=False)
        operands = node.args[1 + (target_name(node) == "autograd_function_apply") :]
        is_simple = len(parameters) == len(operands) and not body.find_nodes(op="get_attr")
        if not is_simple or any(user.target is not getitem for user in node.users):
            continue
        with graph.inserting_before(node):
            results: Any = graph.graph_copy(body, dict(zip(parameters, operands, strict=True)))
        if target_name(node) == "autograd_function_apply":
            # The rest is what it saves for the backward pass.
            results = results[0]
        for user in list(node.users):
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(node)
