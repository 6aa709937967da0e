"""What eager torch did in one call, as a list of ATen operators with their aliases and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fusetune.integrations.torch_compile.forms import Form


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. A view has as its `base` the tensor that first had its memory.

    An input has its `position` among the arguments, and counts as having memory of its own.
    """

    form: Form
    base: Value | None = None
    position: int | None = None

    @property
    def root(self) -> Value:
        return self.base or self


Values = dict[Value, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Step:
    """One operator, with a Value for each tensor in `args` and `kwargs`, other than a literal.

    `results` has None for whatever is not a new tensor. `origin` names the node of Dynamo's graph.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Value | None, ...]
    origin: str
    writes: tuple[Value, ...] = ()
    is_random: bool = False

    @cached_property
    def operands(self) -> list[Value]:
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        return [each for each in leaves if isinstance(each, Value)]

    @cached_property
    def made(self) -> list[Value]:
        return [each for each in self.results if each]

    @cached_property
    def is_view(self) -> bool:
        return bool(self.made) and not self.writes and all(each.base for each in self.made)

    @property
    def convolves(self) -> bool:
        return "conv" in str(self.op) and "convert" not in str(self.op)

    def arguments(self, given: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `args` and `kwargs`, with `given` applied to each item."""

        def mapped(item: Any) -> Any:
            return list(map(given, item)) if isinstance(item, list | tuple) else given(item)

        return tuple(map(mapped, self.args)), {k: mapped(v) for k, v in self.kwargs.items()}

    def named(self, result: Any) -> Iterator[tuple[Value, torch.Tensor]]:
        """Pair each new tensor of the operator's `result` with its Value."""
        tensors = [result] if isinstance(result, torch.Tensor) else pytree.tree_leaves(result)
        return ((value, each) for value, each in zip(self.results, tensors, strict=True) if value)


def run_steps(steps: Iterable[Step], values: Values) -> None:
    """Run the steps in torch, and add their results to `values`."""

    def given(item: Any) -> Any:
        return values[item] if type(item) is Value else item

    for step in steps:
        args, kwargs = step.arguments(given)
        values.update(step.named(step.op(*args, **kwargs)))


def read_from_outside(steps: Iterable[Step]) -> list[Value]:
    made: set[Value] = set()
    read: dict[Value, None] = {}
    for step in steps:
        read.update((each, None) for each in step.operands if each not in made)
        made.update(step.made)
    return list(read)
