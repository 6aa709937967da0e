"""The canonical description of a fused function, under which its records are kept."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

from fusetune.core.view import Shape, View

ANCHOR = "y"
"""The name by which an epilogue reads its anchor's result."""

_CHEAP_STEPS = 4
_TRANSCENDENTAL = {"power", "exp", "log", "erf", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh"}


def is_cheap_epilogue(ops: Sequence[str]) -> bool:
    """Tell whether these steps are only a few instructions for each element."""
    return len(ops) <= _CHEAP_STEPS and _TRANSCENDENTAL.isdisjoint(ops)


@dataclass(frozen=True)
class Operand:
    """A buffer of `size` elements, and the map through which a kernel reads or writes it."""

    dtype: str
    size: int
    view: View
    constant: bool = False

    @property
    def shape(self) -> Shape:
        return self.view.shape

    def to_json(self) -> dict[str, Any]:
        return {
            "dtype": self.dtype,
            "size": self.size,
            "axes": self.view.axes,
            "offset": self.view.offset,
            "constant": self.constant,
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Operand:
        axes = tuple(tuple((int(e), int(s)) for e, s in axis) for axis in data["axes"])
        view = View(axes, int(data["offset"]))
        return Operand(str(data["dtype"]), int(data["size"]), view, bool(data["constant"]))


@dataclass(frozen=True)
class Step:
    """One elementwise operator of an epilogue.

    An argument is `y` (the anchor's result), `xN` (extra operand N), `tN` (the result of step N)
    or a number.
    """

    op: str
    args: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Workload:
    """What a kernel computes, free of names, of its frontend and of TVM's hashes.

    The anchor of `family` reads `operands`. Each element of its result goes through `epilogue`,
    which may read `extras` at the same position, and is written to the output.
    docs/records.md lists each family's `params`.
    """

    family: str
    params: Mapping[str, Any]
    operands: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    extras: tuple[Operand, ...] = ()
    epilogue: tuple[Step, ...] = ()

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return self.operands + self.extras

    @property
    def output(self) -> Operand:
        return self.outputs[0]

    @cached_property
    def key(self) -> str:
        return json.dumps(self.to_json(), sort_keys=True, separators=(",", ":"))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Workload) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @cached_property
    def flops(self) -> int:
        """Floating-point operations by the textbook algorithm; 0 where they are not counted."""
        elements = prod(self.output.shape)
        if self.family == "matmul":
            return 2 * elements * self.operands[0].shape[-1]
        if self.family == "conv":
            return 2 * elements * prod(self.operands[1].shape[1:])
        if self.family == "pool":
            return elements * int(prod(self.params["window"]))
        return elements * len(self.epilogue)

    @property
    def has_cheap_epilogue(self) -> bool:
        return is_cheap_epilogue([step.op for step in self.epilogue])

    def skeleton(self) -> Workload:
        """Return what decides the best schedule: equal skeletons are searched only once."""
        if self.family not in ("matmul", "conv") or not self.has_cheap_epilogue:
            return self

        def rebased(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
            return tuple(replace(each, view=View(each.view.axes)) for each in operands)

        return Workload(self.family, self.params, rebased(self.operands), rebased(self.outputs))

    def to_json(self) -> dict[str, Any]:
        return {
            "family": self.family,
            "params": dict(self.params),
            "operands": [operand.to_json() for operand in self.operands],
            "extras": [operand.to_json() for operand in self.extras],
            "epilogue": [" ".join((step.op, *step.args)) for step in self.epilogue],
            "outputs": [operand.to_json() for operand in self.outputs],
        }

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Workload:
        steps = (str(step).split(" ") for step in data["epilogue"])
        return Workload(
            family=str(data["family"]),
            params=dict(data["params"]),
            operands=tuple(map(Operand.from_json, data["operands"])),
            outputs=tuple(map(Operand.from_json, data["outputs"])),
            extras=tuple(map(Operand.from_json, data["extras"])),
            epilogue=tuple(Step(op, tuple(args)) for op, *args in steps),
        )
