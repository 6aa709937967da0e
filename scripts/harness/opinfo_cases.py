"""Makes a model of some of torch's own samples for an operator. See opinfo_sweep.py."""

from __future__ import annotations

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

FIXED = "Fixed shapes, and no randomness"
VARYING = "A shape depends on the values"
RANDOM = "Random, or uninitialised"
NOT_DENSE = "Takes a sparse tensor, or returns no dense one"
NOT_EAGER = "Fails in eager torch on a CPU"
KINDS = (FIXED, VARYING, RANDOM, NOT_DENSE, NOT_EAGER)


@cache
def operators() -> dict[str, Any]:
    """Return each OpInfo that takes float32 on a CPU."""
    from torch.testing._internal import common_methods_invocations as catalogue

    # This wrapper seeds the generator around a call, which is no part of the operator.
    catalogue.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)  # type: ignore[attr-defined]
    # Otherwise each full collection would go through the whole catalogue.
    gc.freeze()
    return {each.full_name: each for each in catalogue.op_db if torch.float32 in each.dtypes}


@dataclass(frozen=True)
class Sample:
    """One call. Each tensor among its `leaves` is an input of the model."""

    function: Callable[..., Any]
    leaves: list[Any]
    structure: Any

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [each for each in self.leaves if isinstance(each, torch.Tensor)]

    def call(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        given = list(reversed(tensors))
        leaves = [given.pop() if isinstance(each, torch.Tensor) else each for each in self.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        return pytree.tree_leaves(self.function(*args, **kwargs))


class Calls(torch.nn.Module):
    """Returns the results of all its samples. A complex one is given as pairs."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.samples = list(samples)
        self.counts = [len(each.tensors) for each in samples]
        self.eval()

    def examples(self) -> tuple[torch.Tensor, ...]:
        """A module needs an input, even if its operator takes none."""
        tensors = [each for sample in self.samples for each in sample.tensors]
        return tuple(map(_copy, tensors)) or (torch.ones(1),)

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        results, start = [], 0
        for sample, count in zip(self.samples, self.counts, strict=True):
            results += sample.call(tensors[start : start + count])
            start += count
        return [_as_pairs(each) for each in results if each is not None]


def _as_pairs(value: Any) -> Any:
    is_complex = isinstance(value, torch.Tensor) and value.is_complex()
    return torch.view_as_real(value.resolve_conj()) if is_complex else value


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone()
    return copy.contiguous() if _is_dense(copy) else copy


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


class _Draws(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Notes whether a call uses the generator. Dropout, for one, does so only in training."""

    has_drawn = False

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        state = torch.get_rng_state()
        result = op(*args, **(kwargs or {}))
        self.has_drawn |= not torch.equal(state, torch.get_rng_state())
        return result


def _has_varying_shape(model: Calls) -> bool:
    """Ask torch, which can tell the shapes of its results without their values or else says so."""
    examples, mode = model.examples(), FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    try:
        with mode:
            results = model(*map(mode.from_tensor, examples))
    except Exception as error:
        return isinstance(error, DynamicOutputShapeException)
    return any(free_unbacked_symbols(each.shape) for each in results)


def _kind(info: Any, sample: Sample) -> str:
    model = Calls([sample])
    try:
        examples = model.examples()
        with _Draws() as draws:  # type: ignore[no-untyped-call]
            results = model(*examples)
    except Exception:
        return NOT_EAGER
    if draws.has_drawn or info.has_nondeterministic_output:
        return RANDOM
    if not results or not all(map(_is_dense, [*sample.tensors, *results])):
        return NOT_DENSE
    return VARYING if _has_varying_shape(model) else FIXED


def choose_samples(name: str, count: int) -> tuple[str, list[Sample]]:
    """Take `count` samples, evenly spread, and keep those of the earliest of the KINDS."""
    info, samples = operators()[name], []
    torch.manual_seed(0)
    for each in info.sample_inputs("cpu", torch.float32):
        samples.append(
            Sample(info.op, *pytree.tree_flatten(((each.input, *each.args), each.kwargs)))
        )
    # The middle of each stretch, since the first and last samples tend to be scalars or empty.
    places = np.unique((np.arange(count) + 0.5) * len(samples) // count).astype(int)
    chosen = [(_kind(info, samples[i]), samples[i]) for i in places if samples]
    first = min((kind for kind, _ in chosen), key=KINDS.index, default=NOT_EAGER)
    return first, [sample for kind, sample in chosen if kind == first]
