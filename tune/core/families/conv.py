"""Convolutions of one to three spatial axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fusetune.core.arrays import Array
from fusetune.core.families.family import Anchor, Operands, Operator
from fusetune.core.families.matmul import multiply
from fusetune.core.families.windowed import Windowed, geometry, has_channels_first
from fusetune.core.view import Shape

_MOST_PATCH_ELEMENTS = 1 << 22
"""The reference spells out this much of the patch matrix at a time."""


@dataclass(frozen=True)
class Conv(Windowed):
    """[N, C, spatial...] with the weights [O, C / groups, taps...]. The padding holds zeros."""

    groups: int

    name = "conv"
    operators: ClassVar[tuple[str, ...]] = ("conv1d", "conv2d", "conv3d")
    is_product = has_weights = True

    @classmethod
    def recognize(cls, operator: Operator) -> Anchor | None:
        attributes = operator.attributes
        if not has_channels_first(attributes):
            return None
        conv = cls(groups=attributes["groups"], **geometry(attributes))
        return conv.anchor(operator.result, len(operator.result))

    def taps(self, operands: Operands) -> Shape:
        return operands[1].shape[2:]

    def flops(self, operands: Operands, result: Shape) -> int:
        return 2 * prod(result) * prod(operands[1].shape[1:])

    def sizes(self, operands: Operands, result: Shape) -> list[int]:
        """The images and their pixels count as one size."""
        weights = operands[1].shape
        return [prod(result) // weights[0], *weights]

    def channel_axes(self, operands: Operands, result: Shape) -> tuple[int, int]:
        return 0, 1

    def reference(self) -> Callable[..., Array]:
        return self._convolve

    def some_terms(self, x: Array, weights: Shape, rng: np.random.Generator, count: int) -> Array:
        windows = np.moveaxis(self._windows(x, weights[2:]), 1, len(weights) - 1)
        pixels = windows.shape[: len(weights) - 1]
        taken = windows[np.unravel_index(rng.permutation(prod(pixels))[:count], pixels)]
        return np.asarray(taken.reshape(len(taken), self.groups, -1).transpose(1, 2, 0))

    def _windows(self, x: Array, taps: Shape) -> Any:
        """Return them as [image, channel, position..., tap...]."""
        x = np.pad(x, [(0, 0), (0, 0), *self.padding])
        spans = [(count - 1) * step + 1 for count, step in zip(taps, self.dilation, strict=True)]
        windows: Any = sliding_window_view(x, spans, tuple(range(2, x.ndim)))
        return windows[(..., *(slice(None, None, n) for n in (*self.strides, *self.dilation)))]

    def _convolve(self, x: Array, weights: Array) -> Array:
        """Multiply each group's weights by its patches, a band of an image's rows at a time."""
        rank, groups, windows = len(self.strides), self.groups, self._windows(x, weights.shape[2:])
        result = np.empty((len(x), len(weights), *windows.shape[2 : 2 + rank]), x.dtype)
        matrices = weights.reshape(groups, len(weights) // groups, -1)
        band = max(1, _MOST_PATCH_ELEMENTS // windows[0, :, 0].size)
        for image, start in product(range(len(x)), range(0, result.shape[2], band)):
            part = windows[image, :, start : start + band]
            patches = np.moveaxis(part, range(-rank, 0), range(1, 1 + rank))
            target = result[image, :, start : start + band]
            products = multiply(matrices, patches.reshape(groups, matrices.shape[2], -1))
            target[...] = products.reshape(target.shape)
        return result
