"""What `--quantize` asks for, and weights as integers with their scales."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.errors import FusetuneError

SCHEMES = ("int8", "int8-per-tensor")
INT8_PEAK = 127
"""The range is symmetric, so -128 is not used."""


@dataclass(frozen=True)
class Quantization:
    per_channel: bool
    biases: bool


class NothingToQuantizeError(FusetuneError):
    """The model has no layer whose weights could be stored as integers."""


@dataclass(frozen=True, eq=False)
class Quantized:
    """Weights that are `integers` × `scales`. The scales vary along one axis at most."""

    integers: Array
    scales: Array

    @staticmethod
    def of(weights: Array, channels: int | None) -> Quantized:
        """Each index of the axis `channels` has a scale of its own. With None, all share one."""
        others = tuple(axis for axis in range(weights.ndim) if axis != channels)
        scales = np.abs(weights).max(others, keepdims=True) / np.float32(INT8_PEAK)
        steps = np.rint(weights / np.where(scales, scales, 1))
        # A scale that is subnormal has lost the bits that kept the largest weight in range.
        return Quantized(steps.clip(-INT8_PEAK, INT8_PEAK).astype(np.int8), scales)

    @property
    def values(self) -> Array:
        return np.asarray(self.integers * self.scales, np.float32)

    def scaled(self, factors: Array) -> Quantized:
        """Multiply each channel. `factors` broadcasts to the weights."""
        return Quantized(self.integers, np.asarray(self.scales * factors, np.float32))

    @staticmethod
    def side_by_side(matrices: Sequence[Quantized]) -> Quantized:
        """Join matrices whose channels are their columns."""
        scales = [np.broadcast_to(each.scales, (1, each.integers.shape[1])) for each in matrices]
        return Quantized(np.hstack([each.integers for each in matrices]), np.hstack(scales))
