"""How a tensor lies in memory, and how it is carried into and out of a module.

A module's arrays are real and contiguous. So a tensor crosses with its axes in the order of its
strides, which needs no copy, and a complex one crosses as pairs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch

from fusetune.core.arrays import DTYPES
from fusetune.frontends.torch.converters.node import dtype_name

CPU = torch.device("cpu")

_LARGEST_COPIED_BYTES = 1 << 20
"""A result that stays in a module's memory cannot grow by `resize_`, so small ones are copied."""


@dataclass(frozen=True)
class Form:
    """`is_lazy` tells that a conjugation or a negation is still to be applied to the memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_lazy: bool = False

    @staticmethod
    def of(tensor: torch.Tensor) -> Form:
        is_lazy = tensor.is_conj() or tensor.is_neg()
        return Form(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, is_lazy)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def can_cross(self) -> bool:
        return dtype_name(self.dtype.to_real()) in DTYPES

    @cached_property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return 0 if self.is_empty else (last + 1) * self.dtype.itemsize

    @cached_property
    def may_overlap(self) -> bool:
        """Whether two of its elements may have one address."""
        reach = 1
        for stride, n in sorted(zip(self.strides, self.shape, strict=True)):
            if n > 1 and stride < reach:
                return not self.is_empty
            reach += (n - 1) * stride
        return False

    @cached_property
    def is_dense(self) -> bool:
        return not self.may_overlap and self.span == prod(self.shape) * self.dtype.itemsize

    @cached_property
    def order(self) -> list[int] | None:
        """Its axes from the outermost in memory, or None if they cross in the order they have."""
        long = [axis for axis, n in enumerate(self.shape) if n > 1]
        by_stride = sorted(long, key=lambda axis: -self.strides[axis])
        if by_stride == long or not self.is_dense:
            return None
        moved = dict(zip(long, by_stride, strict=True))
        return [moved.get(axis, axis) for axis in range(len(self.shape))]

    def contiguous(self) -> Form:
        strides = tuple(prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return Form(self.shape, strides, self.dtype, self.device)

    def resized(self, shape: Sequence[int]) -> Form:
        """Return the dense form of that shape whose axes lie in the same order."""
        order = self.order or range(len(shape))
        strides = {axis: prod(shape[a] for a in order[i + 1 :]) for i, axis in enumerate(order)}
        return Form(
            tuple(shape), tuple(map(strides.__getitem__, sorted(order))), self.dtype, self.device
        )

    def blank(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def packed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor of this form as a module has it."""
        if self.order:
            tensor = tensor.permute(self.order)
        if self.is_lazy:
            tensor = tensor.resolve_conj().resolve_neg()
        return torch.view_as_real(tensor) if self.dtype.is_complex else tensor

    def unpacked(self, tensor: torch.Tensor) -> torch.Tensor:
        """Undo `packed`, as far as the values go."""
        if self.dtype.is_complex:
            tensor = torch.view_as_complex(tensor)
        if order := self.order:
            tensor = tensor.permute([order.index(axis) for axis in range(len(order))])
        return tensor

    def restored(self, result: torch.Tensor) -> torch.Tensor:
        """Return a module's result in this form, as a tensor that is no view of another."""
        if self._can_be_lent and result.device == self.device:
            return result.as_strided_(self.shape, self.strides)
        return self.blank(self.device).copy_(self.unpacked(result))

    @cached_property
    def _can_be_lent(self) -> bool:
        is_worth_it = self.device != CPU or self.span > _LARGEST_COPIED_BYTES
        return is_worth_it and self.is_dense and not self.dtype.is_complex


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """Return the same memory under another storage: one that NumPy has seen can never grow."""
    return torch.utils.dlpack.from_dlpack(torch._C._to_dlpack(tensor))
