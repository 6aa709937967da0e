"""The ways to compute a site. Each says in NumPy how it rounds its operands."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fusetune.core.arrays import Array, numpy_dtype
from fusetune.core.precision import FULL, INTEGERS, Precision
from fusetune.core.quantization import Quantized
from fusetune.core.shorts import FAINT, ROW_LENGTH, column_scales, gains_of
from fusetune.fusion.ir.layers import Layer
from fusetune.mixing.encodings import Encoding

_WINOGRAD_GAIN = 5
"""About how much its transforms amplify a rounding."""
_UNUSED_BY_TF32 = 13


class Way(Protocol):
    @property
    def label(self) -> str: ...

    def rounded(self, position: int, operand: Array) -> Array:
        """Return the floats that it would compute with."""


Plan = Mapping[Hashable, Way]
"""By the keys of sites. Any other is exact."""


@dataclass(frozen=True, eq=False)
class Floats:
    precision: Precision
    layer: Layer | None = None

    @property
    def label(self) -> str:
        return self.precision.name

    def rounded(self, position: int, operand: Array) -> Array:
        precision = self.precision
        if precision.is_narrow:
            return operand.astype(numpy_dtype(precision.dtype)).astype(np.float32)
        if precision.families:
            bits = np.ascontiguousarray(operand).view(np.uint32) + (1 << _UNUSED_BY_TF32 - 1)
            return np.asarray(bits >> _UNUSED_BY_TF32 << _UNUSED_BY_TF32).view(np.float32)
        if precision.allows_shorts and self.layer and self.layer.groups == 1:
            return _in_shorts(self.layer, position, operand)
        if precision.allows_shorts and not self.layer and operand.ndim > 1:
            return _in_steps(operand, _row_steps(operand, -1 - position))
        return operand


EXACT = Floats(FULL)


@dataclass(frozen=True, eq=False)
class StoredBytes:
    """Only the `weights` are rounded, which are the operand at `position`."""

    weights: Quantized
    position: int
    label: str = "int8 weights"

    def rounded(self, position: int, operand: Array) -> Array:
        return self.weights.values if position == self.position else operand


@dataclass(frozen=True, eq=False)
class Integers:
    """With `factors`, each channel of the input is multiplied by one before it is encoded, and the
    weights have been divided by it. `loss` is the layer's own error, over its result's spread.
    """

    weights: Quantized
    encoding: Encoding
    factors: Array | None = None
    loss: float = 0
    label: str = INTEGERS.name

    def rounded(self, position: int, operand: Array) -> Array:
        if position:
            return self.weights.values
        return self.encoding.rounded(operand if self.factors is None else operand * self.factors)


def _in_shorts(layer: Layer, position: int, operand: Array) -> Array:
    """A 3×3 convolution may run by Winograd's method, so its steps are taken to be that coarse."""
    by_channel = layer.by_input_channel(layer.matrices)
    loudness = np.sqrt(gains_of(by_channel.swapaxes(0, 1)[None]))
    if position:
        scales = column_scales((by_channel / loudness[:, None, None]).swapaxes(0, 1)).max(0)
        steps = layer.as_weights(scales * layer.along_terms(loudness))
    else:
        loudness = layer.along_inputs(loudness)
        steps = _row_steps(operand * loudness, -loudness.ndim) / loudness
    steps *= _WINOGRAD_GAIN if layer.weights.shape[2:][-2:] == (3, 3) else 1
    return _in_steps(operand, steps)


def _row_steps(rows: Array, axis: int) -> Array:
    return np.asarray(np.sqrt(np.square(rows).sum(axis, keepdims=True) + FAINT) / ROW_LENGTH)


def _in_steps(operand: Array, steps: Array) -> Array:
    return np.asarray(np.rint(operand / steps) * steps, np.float32)
