"""The sizes that Dynamo has made dynamic in a stretch of its graph, and what follows from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils import _pytree as pytree

from fusetune.frontends.torch.size_expressions import SYMBOLIC, expression
from fusetune.integrations.torch_compile.cuts import example


class Symbols:
    """`places` has, for each symbol's name, an input and the axis whose length it is."""

    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self._symbols: dict[str, Any] = {}
        self.places: dict[str, tuple[int, int]] = {}
        self.bounds: dict[str, tuple[int, float]] = {}
        self.shapes: dict[int, tuple[int | str | None, ...]] = {}
        """Of the inputs that are tensors. None is a length that is computed from symbols."""
        for position, fake in enumerate(map(example, inputs)):
            if isinstance(fake, torch.Tensor):
                lengths = enumerate(fake.shape)
                self.shapes[position] = tuple(self._named(n, position, axis) for axis, n in lengths)

    def _named(self, length: Any, position: int, axis: int) -> int | str | None:
        if not free_symbols(length):
            return int(length.node.expr if isinstance(length, torch.SymInt) else length)
        if not (symbol := length.node.expr).is_Symbol:
            return None
        known = length.node.shape_env.var_to_range[symbol]
        self._symbols[symbol.name] = symbol
        self.places.setdefault(symbol.name, (position, axis))
        self.bounds[symbol.name] = max(int(known.lower), 1), float(known.upper)
        return str(symbol.name)

    @property
    def are_ranges(self) -> bool:
        return bool(self.places) and not any(None in shape for shape in self.shapes.values())

    def sizes(self, args: Any) -> dict[str, int]:
        """`args` has the tensors by their positions."""
        return {name: args[position].shape[axis] for name, (position, axis) in self.places.items()}

    def decide(self, node: fx.Node) -> bool:
        """Tell whether its value is no tensor, but one or more numbers that the sizes give."""
        leaves = pytree.tree_leaves(example(node))
        symbolic = [each for each in leaves if isinstance(each, SYMBOLIC)]
        return (
            all(isinstance(each, (int, float, *SYMBOLIC)) for each in leaves)
            and bool(symbolic)
            and all(each.node.expr.free_symbols <= {*self._symbols.values()} for each in symbolic)
        )

    def value(self, node: fx.Node, sizes: Mapping[str, Any]) -> Any:
        """Return that of a node which they `decide`. The sizes may be another trace's symbols."""
        known = {self._symbols[name]: expression(size) for name, size in sizes.items()}
        symbolic = [each for each in sizes.values() if isinstance(each, torch.SymInt)]

        def number(each: Any) -> Any:
            if isinstance(each, list | tuple):
                return type(each)(list(map(number, each)))
            if not isinstance(each, SYMBOLIC):
                return each
            if not (expr := each.node.expr.subs(known, simultaneous=True)).free_symbols:
                return each.node.pytype(expr)
            hint = each.node.pytype(expr.subs({n.node.expr: n.node.hint for n in symbolic}))
            return type(each)(SymNode(expr, symbolic[0].node.shape_env, each.node.pytype, hint))

        return number(example(node))
