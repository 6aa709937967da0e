"""Keeps a number that changes from call to call out of the modules, which would hold it fixed.

Where it is an operand of arithmetic, it becomes a tensor. Any other operator that takes it runs in
torch.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from fusetune.integrations.torch_compile.cuts import Cuts, example, fakes
from fusetune.integrations.torch_compile.programs import target_name

_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow"}
_TAKES_TENSORS = {
    *(spelled for name in _ARITHMETIC for spelled in (name, f"{name}_", f"i{name}")),
    *("lt", "le", "gt", "ge", "eq", "ne", "masked_fill", "masked_fill_"),
    *("clamp", "clamp_", "clip", "clamp_min", "clamp_max"),
}
_MOST_INTEGERS = 3
"""An integer often decides a shape, which does need a build. So it may take a few values first."""


class Numbers:
    """Watches the arguments of a graph that are numbers, other than the sizes of its tensors.

    Dynamo wraps a float in a tensor. This changes the graph so that it takes the float itself.
    """

    def __init__(self, graph: fx.Graph) -> None:
        arguments = graph.find_nodes(op="placeholder", sort=False)
        sizes = free_symbols([each for node in arguments for each in fakes(node)])
        # Unless dynamic=True was asked for, Dynamo passes only a float that it has seen change.
        most_floats = int(not torch._dynamo.config.assume_static_by_default)
        self._wrapped: list[int] = []
        self._watched: list[tuple[int, int, set[str]]] = []
        for position, node in enumerate(arguments):
            if _is_wrapped(node):
                self._wrapped.append(position)
                _unwrap(node)
            value = example(node)
            if isinstance(value, torch.SymInt | torch.SymFloat) and free_symbols(value) - sizes:
                most = _MOST_INTEGERS if isinstance(value, torch.SymInt) else most_floats
                self._watched.append((position, most, set()))

    def unwrap(self, args: list[Any]) -> tuple[int, ...]:
        """Put each float in the place of its tensor, and return where the changing numbers are."""
        for position in self._wrapped:
            args[position] = args[position].item()
        for position, most, seen in self._watched:
            if len(seen) <= most:
                seen.add(repr(args[position]))
        return tuple([position for position, most, seen in self._watched if len(seen) > most])


def _is_wrapped(node: fx.Node) -> bool:
    argument = node.meta.get("grapharg")
    is_number = argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor
    return is_number and all(user.target == "item" for user in node.users)


def _unwrap(node: fx.Node) -> None:
    node.meta["example_value"] = None
    for item in list(node.users):
        node.meta["example_value"] = example(item)
        item.replace_all_uses_with(node)
        node.graph.erase_node(item)


def loosen(graph: fx.Graph, arguments: Collection[fx.Node], cuts: Cuts) -> Cuts:
    """Change `graph` so that only the cuts, and those returned, read a number that changes.

    Those are the `arguments`, and what the `cuts` take from the values of tensors.
    """
    changing = {*arguments, *(node for node in cuts if _is_unknown_number(node))}
    early, found = _Prologue(graph), Cuts()
    for node in list(graph.nodes):
        if node in cuts or node.op == "output" or changing.isdisjoint(node.all_input_nodes):
            continue
        if not any(map(fakes, (node, *node.all_input_nodes))):
            changing.add(node)
            found[early.moved(node)] = None
        elif (tensors := _take_tensors(node)) is not None:
            found.update((early.moved(each), None) for each in tensors)
        else:
            is_wrapping = node.target is torch.scalar_tensor
            found[node] = None if is_wrapping else "it takes a number that keeps changing"
            changing.update([node] if _is_unknown_number(node) else [])
    return found


def _is_unknown_number(node: fx.Node) -> bool:
    value = example(node)
    return isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and (
        node.target == "item" or not value.node.has_hint()
    )


class _Prologue:
    """Arithmetic on the arguments alone goes to the front, where it cuts no module in two."""

    def __init__(self, graph: fx.Graph) -> None:
        self._nodes = set(graph.find_nodes(op="placeholder"))
        self._last = graph.find_nodes(op="placeholder")[-1] if self._nodes else None

    def moved(self, node: fx.Node) -> fx.Node:
        if self._last and self._nodes.issuperset(node.all_input_nodes):
            self._last.append(node)
            self._nodes.add(node)
            self._last = node
        return node


def _take_tensors(node: fx.Node) -> list[fx.Node] | None:
    """Make the numbers that `node` takes tensors, if that leaves its result the same."""
    operands = [example(each) for each in (*node.args, *node.kwargs.values())]
    tensors = [each for each in operands if isinstance(each, torch.Tensor)]
    name, home = target_name(node), getattr(node.target, "__module__", None)
    if (
        not (node.op == "call_method" or home in ("torch", "_operator"))
        or name not in _TAKES_TENSORS
        or node.kwargs.keys() - {"min", "max"}
        or len(tensors) != 1 + name.startswith("masked_fill")
        or (name.startswith("i") and operands[0] is not tensors[0])
    ):
        return None
    made = []

    def as_tensor(argument: Any) -> Any:
        value = example(argument)
        if value is None or isinstance(value, torch.Tensor):
            return argument
        dtype = _dtype_beside(tensors[0], isinstance(value, float | torch.SymFloat))
        with node.graph.inserting_before(node):
            made.append(node.graph.call_function(_scalar, (argument, dtype, tensors[0].device)))
        return made[-1]

    node.args = tuple(map(as_tensor, node.args))
    node.kwargs = {key: as_tensor(each) for key, each in node.kwargs.items()}
    return made


def _dtype_beside(tensor: torch.Tensor, is_float: bool) -> torch.dtype:
    """Return the type in which a scalar tensor promotes as the number would.

    Beside a tensor that has axes it can be the wider one, and keep more of its digits.
    """
    if tensor.is_floating_point() or tensor.is_complex():
        return torch.promote_types(tensor.dtype, torch.float32) if tensor.dim() else tensor.dtype
    if is_float:
        return torch.get_default_dtype()
    return torch.int64 if tensor.dim() or tensor.dtype == torch.bool else tensor.dtype


def _scalar(number: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    exact = torch.float64 if isinstance(number, float) else torch.int64
    return torch.scalar_tensor(number, dtype=exact, device="cpu").to(device, dtype)
