"""Lets torch be the reference for a reduction whose terms would not fit in memory.

`(x[:, None] - y).square().sum(-1)` has gigabytes of differences, which our kernel never stores.
Here the elementwise operators wait, and a reduction then runs them on one slice after another.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_MOST_ELEMENTS, _SLICE_ELEMENTS = 1 << 26, 1 << 20


def in_slices(graph: fx.Graph) -> AbstractContextManager[object]:
    """Watch torch's operators only if the graph may have a use for it."""
    return _Deferring() if any(map(_may_be_huge, graph.nodes)) else nullcontext()  # type: ignore[no-untyped-call]


def _may_be_huge(node: fx.Node) -> bool:
    if not isinstance(result := node.meta.get("val"), torch.Tensor):
        return False
    if isinstance(count := result.numel(), int):
        return count > _MOST_ELEMENTS
    shapes = [str(getattr(each.meta.get("val"), "shape", "")) for each in node.all_input_nodes]
    return _is_elementwise(node.target) and str(result.shape) not in shapes


def _is_elementwise(operator: Any) -> bool:
    is_cast = operator is torch.ops.aten._to_copy.default
    return is_cast or torch.Tag.pointwise in getattr(operator, "tags", ())


@dataclass(frozen=True, eq=False)
class _Recipe:
    """An elementwise call. Its operands are tensors, numbers and other recipes."""

    operator: Any
    arguments: Any

    def sliced(self, axis: int, start: int, count: int) -> Any:
        """Compute a part of the result. `axis` is negative, as operands may have fewer axes."""
        known: dict[_Recipe, Any] = {}

        def part(value: Any) -> Any:
            if isinstance(value, _Recipe):
                if value not in known:
                    args, kwargs = pytree.tree_map(part, value.arguments)
                    # Another recipe may still need what an operator in place overwrites.
                    first = args[0].clone() if value.operator._schema.is_mutable else args[0]
                    known[value] = value.operator(first, *args[1:], **kwargs)
                return known[value]
            if isinstance(value, torch.Tensor) and value.dim() >= -axis and value.shape[axis] > 1:
                return value.narrow(axis, start, min(count, value.shape[axis] - start))
            return value

        result = part(self)
        # `part` refers to itself, so only the garbage collector would free these.
        known.clear()
        return result


class _Deferred(torch.Tensor):
    """Its `content` is a recipe, until an operator needs all its values at once."""

    content: _Recipe | torch.Tensor

    @staticmethod
    def of(recipe: _Recipe, shape: Sequence[int]) -> _Deferred:
        dtype = recipe.sliced(_longest(shape, range(len(shape))) - len(shape), 0, 1).dtype
        deferred: _Deferred = torch.Tensor._make_wrapper_subclass(_Deferred, shape, dtype=dtype)
        deferred.content = recipe
        return deferred

    def whole(self) -> torch.Tensor:
        if isinstance(self.content, _Recipe):
            self.content = self.content.sliced(-1, 0, self.shape[-1]).contiguous()
        return self.content

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.tree_map_only(_Deferred, _Deferred.whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def _waits(value: Any) -> bool:
    return isinstance(value, _Deferred) and isinstance(value.content, _Recipe)


def _longest(shape: Sequence[int], axes: Sequence[int]) -> int:
    return max(axes, key=shape.__getitem__)


class _Deferring(TorchDispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, None
        if _is_elementwise(func) and "out" not in kwargs:
            result = _deferred(func, args, kwargs)
        elif torch.Tag.reduction in func.tags and _waits(args[0]) and not func._schema.is_mutable:
            result = _reduced(func, args, kwargs)
        return func(*args, **kwargs) if result is None else result


def _deferred(operator: Any, args: Any, kwargs: Any) -> _Deferred | None:
    """Operands are copied, since the model may change them before the recipe runs."""
    schema, leaves = operator._schema, pytree.tree_leaves((args, kwargs))
    if [str(each.type) for each in schema.returns] != ["Tensor"]:
        return None
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))  # type: ignore[no-untyped-call]
    largest = max((each.numel() for each in tensors if not _waits(each)), default=0)
    if prod(shape) <= max(_MOST_ELEMENTS, largest):
        return None

    def held(tensor: Any) -> Any:
        return tensor.content if _waits(tensor) else tensor.clone()

    recipe = _Recipe(operator, pytree.tree_map_only(torch.Tensor, held, (args, kwargs)))
    if not schema.is_mutable:
        return _Deferred.of(recipe, shape)
    changed: _Deferred = args[0]
    changed.content = recipe
    return changed


def _reduced(operator: Any, args: Any, kwargs: Any) -> Any:
    """Slice the longest axis that the reduction keeps. Give None if it keeps none."""
    terms, *others = args
    names = (each.name for each in operator._schema.arguments)
    named, shape = dict(zip(names, args, strict=False)) | kwargs, terms.shape
    gone = {each % len(shape) for each in pytree.tree_leaves(named.get("dim")) if each is not None}
    kept = [each for each in range(len(shape)) if each not in gone]
    if not gone or not kept:
        return None
    axis = _longest(shape, kept)
    step = max(1, _SLICE_ELEMENTS * shape[axis] // terms.numel())
    along = axis if named.get("keepdim") else kept.index(axis)

    def room_for(part: torch.Tensor) -> torch.Tensor:
        return part.new_empty((*part.shape[:along], shape[axis], *part.shape[along + 1 :]))

    # Small parts that were kept for one concatenation would pin the slices' memory in the heap.
    results = None
    for start in range(0, shape[axis], step):
        parts = operator(terms.content.sliced(axis - len(shape), start, step), *others, **kwargs)
        results = pytree.tree_map(room_for, parts) if results is None else results
        for result, part in zip(*map(pytree.tree_leaves, (results, parts)), strict=True):
            result.narrow(along, start, part.shape[along]).copy_(part)
    return results
