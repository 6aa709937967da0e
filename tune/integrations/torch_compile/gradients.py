"""Makes a backward pass an error, where it would otherwise give wrong gradients without a word."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fusetune.core.errors import FusetuneError
from fusetune.integrations.torch_compile.cuts import example
from fusetune.integrations.torch_compile.programs import target_name

_DIFFERENTIATES = {
    *("_grad_increment_nesting", "_jvp_increment_nesting", "enter_dual_level", "_enter_dual_level"),
    *("grad", "backward", "requires_grad_"),
}


def differentiates(graph: fx.Graph) -> fx.Node | None:
    """Return a node by which the graph itself computes gradients, if it has one."""
    calls = (node for node in graph.nodes if node.op.startswith("call"))
    return next((node for node in calls if target_name(node) in _DIFFERENTIATES), None)


def _has_history(node: Any) -> bool:
    return getattr(example(node), "grad_fn", None) is not None


class WithoutGradients:
    """Runs a graph under no_grad. This takes the graph's own switches of that mode out of it."""

    def __init__(self, graph: fx.Graph, outputs: Sequence[fx.Node]) -> None:
        self._mode_afterwards: Any = None
        for node in graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled):
            self._mode_afterwards = node.args[0]
            graph.erase_node(node)
        arguments = graph.find_nodes(op="placeholder", sort=False)
        self._tracked_inputs = [i for i, node in enumerate(arguments) if _has_history(node)]
        self._tracked_outputs = list(map(_has_history, outputs))
        self._tracks = any(self._tracked_outputs) or bool(self._tracked_inputs)

    def run(self, function: Callable[[list[Any]], list[Any]], args: list[Any]) -> list[Any]:
        if self._tracks or torch.is_grad_enabled():
            results = self._run_tracked(function, args)
        else:
            results = function(args)
        if self._mode_afterwards is not None:
            torch._C._set_grad_enabled(self._mode_afterwards)
        return results

    def _run_tracked(
        self, function: Callable[[list[Any]], list[Any]], args: list[Any]
    ) -> list[Any]:
        watched = [args[i] for i in self._tracked_inputs if not args[i].is_inference()]
        versions = [each._version for each in watched]
        with torch.no_grad():
            results = function(args)
        sources = [each for each in args if getattr(each, "requires_grad", False)]
        # An input that is returned stays itself. A view that was taken under no_grad could not be
        # written later, and an alias that is no view can.
        aliases = {id(each): each for each in args}
        with torch.enable_grad():
            for tensor, version in zip(watched, versions, strict=True):
                if tensor._version != version:
                    _Written.apply(tensor, *sources)  # type: ignore[no-untyped-call]
            for result, is_tracked in zip(results, self._tracked_outputs, strict=True):
                if isinstance(result, torch.Tensor) and id(result) not in aliases:
                    alias = result.detach() if result._is_view() or is_tracked else result
                    aliases[id(result)] = _Made.apply([alias], *sources) if is_tracked else alias  # type: ignore[no-untyped-call]
        return [aliases.get(id(each), each) for each in results]


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise FusetuneError("fusetune compiles for inference, and computes no gradients")


class _Made(_NoBackward):
    @staticmethod
    def forward(context: Any, box: list[torch.Tensor], *sources: torch.Tensor) -> torch.Tensor:
        """Autograd would return a tensor that it saw among the arguments as a read-only view."""
        return box[0]


class _Written(_NoBackward):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor
