"""What torch has worked out about a node, for its converter."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fusetune.core.arrays import from_torch
from fusetune.core.view import Shape
from fusetune.frontends.algebra.converters import Converter, convert
from fusetune.frontends.algebra.elementwise import widened
from fusetune.frontends.algebra.tensor import Tensor


@dataclass(frozen=True)
class Complex:
    """The two parts of a complex tensor, which have one shape and one type."""

    real: Tensor
    imag: Tensor


@dataclass(frozen=True)
class Node:
    """`shape` and `dtype` are the first result's. `operands` are torch's stand-ins for them.

    `used` are the positions of the results that something reads, where it has several. For a
    complex result, `dtype` is that of its parts.
    """

    shape: Shape
    dtype: str
    operands: tuple[Any, ...]
    used: Container[Any]
    number: Callable[[Any], Any]
    """Gives the int or the Size that one of a stand-in's strides is."""

    def promoted(self, value: Any) -> Tensor:
        """Convert a tensor or a number to the result's type, as torch's arithmetic does."""
        return as_tensor(value, self.dtype)


def promoting(function: Converter, count: int = 1) -> Converter:
    """Convert the first `count` operands to the result's type."""

    def converter(*operands: Any, node: Node, **attributes: Any) -> Any:
        promoted = [None if each is None else node.promoted(each) for each in operands[:count]]
        return convert(function, [*promoted, *operands[count:]], attributes)

    return converter


def as_tensor(value: Any, dtype: str) -> Tensor:
    return (value if isinstance(value, Tensor) else Tensor(np.asarray(value))).astype(dtype)


def with_an_axis(x: Tensor) -> Tensor:
    """torch lets a scalar answer to axis 0."""
    return x if x.rank else x.reshape([1])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def computed_in(dtype: torch.dtype) -> str:
    dtype = dtype.to_real()
    return "float32" if dtype in (torch.float16, torch.bfloat16) else dtype_name(dtype)


def constant(value: torch.Tensor) -> Tensor | Complex:
    value = value.detach().cpu()
    value = value if value.layout == torch.strided else value.to_dense()
    if value.is_complex():
        return Complex(_real_constant(value.real), _real_constant(value.imag))
    return _real_constant(value)


def _real_constant(value: torch.Tensor) -> Tensor:
    return widened(Tensor(from_torch(value.resolve_neg())))
