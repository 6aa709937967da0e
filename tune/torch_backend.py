"""`torch.compile(model, backend="fusetune")`.

Weights are built into a module, so one is built again when they, or the shapes, have changed.
"""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from fusetune import api
from fusetune.core.errors import FusetuneError, UsageError

_MOST_MODULES = 8
_SAMPLES = 4
_ABOUT_THE_MODEL = {"model", "example_inputs", "input", "dim", "weights", "random_weights"}


def compile_graph(
    graph: torch.fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., list[Any]]:
    """`options` are keywords of `fusetune.tune`. `budget`, `trials` or `rpc` starts a search."""
    options = dict(options or {})
    known = inspect.signature(api.tune).parameters.keys() - _ABOUT_THE_MODEL
    if unknown := sorted(options.keys() - known):
        raise UsageError(f"there is no option {unknown[0]!r}; use {', '.join(sorted(known))}")
    make = api.tune if options.keys() & {"budget", "trials", "rpc"} else api.build
    is_weight = [
        isinstance(e, torch.nn.Parameter) or hasattr(e, "_dynamo_static_input_type")
        for e in examples
    ]
    modules: OrderedDict[object, _Compiled] = OrderedDict()

    def run(*args: Any) -> list[Any]:
        key = tuple(map(_signature, args, is_weight))
        if key not in modules:
            gpus = [each.device for each in args if getattr(each, "is_cuda", False)]
            chosen: dict[str, Any] = (
                {"target": str(gpus[0])} if gpus and "rpc" not in options else {}
            )
            modules[key] = _Compiled(graph, args, is_weight, partial(make, **chosen | options))
            if len(modules) > _MOST_MODULES:
                modules.popitem(last=False)
        return modules[key](args)

    return run


def _signature(value: Any, is_weight: bool) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    if not is_weight:
        return value.shape, value.dtype, value.device
    version = 0 if value.is_inference() else value._version
    # A change through `.data` leaves the version as it was, so a few values are looked at too.
    flat = value.detach().view(-1) if value.is_contiguous() and value.is_cpu else torch.empty(0)
    return value.data_ptr(), version, str(flat[:: len(flat) // _SAMPLES + 1].tolist())


class _Frozen(torch.nn.Module):
    """The graph as a function of its variable tensors. It returns the tensors among its results."""

    def __init__(
        self, graph: torch.fx.GraphModule, args: Sequence[Any], variable: Sequence[int]
    ) -> None:
        super().__init__()
        self._forward, self._variable = graph.forward, variable
        self._fixed = [
            each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in args
        ]
        self.eval()

    def results(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        given = dict(zip(self._variable, tensors, strict=True))
        return list(self._forward(*(given.get(i, each) for i, each in enumerate(self._fixed))))

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return [each for each in self.results(tensors) if isinstance(each, torch.Tensor)]


class _Compiled:
    def __init__(
        self,
        graph: torch.fx.GraphModule,
        args: Sequence[Any],
        is_weight: Sequence[bool],
        make: Callable[..., Any],
    ) -> None:
        tensors = [i for i, each in enumerate(args) if isinstance(each, torch.Tensor)]
        self._variable = [i for i in tensors if not is_weight[i]] or tensors[:1]
        # Holding the weights keeps their addresses from coming to mean other tensors.
        self._weights = [args[i] for i in tensors if is_weight[i]]
        with torch.inference_mode(False), torch.no_grad():
            copies = [each.cpu().clone() if i in tensors else each for i, each in enumerate(args)]
            versions = [copies[i]._version for i in tensors]
            frozen = _Frozen(graph, copies, self._variable)
            examples = [copies[i] for i in self._variable]
            results = frozen.results(examples)
            if versions != [copies[i]._version for i in tensors]:
                raise FusetuneError(
                    "the function changes an input or a buffer in place, which a module cannot; "
                    "call model.eval(), or work on a clone"
                )
            self._results = [torch.Tensor if isinstance(e, torch.Tensor) else e for e in results]
            self._module = make(frozen, tuple(examples))

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        inputs = [args[i] for i in self._variable]
        outputs = iter(_Inference.apply(self._module, *inputs, *self._weights))  # type: ignore[no-untyped-call]
        return [next(outputs) if each is torch.Tensor else each for each in self._results]


class _Inference(torch.autograd.Function):
    """Makes a backward pass an error, where it would otherwise give no gradients without a word."""

    @staticmethod
    def forward(context: Any, module: Any, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = zip(module.inputs, tensors, strict=False)
        return tuple(module.run({spec.name: each for spec, each in inputs}).values())

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise FusetuneError("fusetune compiles for inference, and computes no gradients")
