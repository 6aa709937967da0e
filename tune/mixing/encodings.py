"""The ways in which a layer's input becomes bytes, each as graph and as NumPy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from tvm import relax

from fusetune.core.arrays import Array
from fusetune.core.quantization import INT8_PEAK
from fusetune.fusion.ir.graph import Rewriter
from fusetune.fusion.ir.quantizers import Levels
from fusetune.operators.calls import Expr, Var, number, shape_of

_STEPS = 255
_LEAST_RANGE = 1e-30
"""Equal values are scaled as if they lay this far apart."""

Read = Callable[[], Expr]
"""Gives the input. Each reader asks anew, so that any steps before it can join its kernel."""


class Encoding(Protocol):
    def rounded(self, x: Array) -> Array:
        """Return the floats that the bytes would stand for."""

    def emit(self, rewriter: Rewriter, read: Read) -> tuple[Var, Var]:
        """Return the bytes, and those floats."""


@dataclass(frozen=True)
class Static:
    levels: Levels

    @staticmethod
    def covering(low: float, high: float) -> Static:
        """The range includes 0, which a convolution pads with."""
        scale = float(np.float32(max(high - low, _LEAST_RANGE) / _STEPS))
        return Static(Levels(scale, round(-low / scale) if np.isfinite(scale) else 0, "uint8"))

    def rounded(self, x: Array) -> Array:
        scale = np.float32(self.levels.scale)
        return np.asarray(np.rint(x.clip(*self.levels.ends) / scale) * scale)

    def emit(self, rewriter: Rewriter, read: Read) -> tuple[Var, Var]:
        integers = rewriter.emit(self.levels.quantize(read()))
        return integers, rewriter.emit(self.levels.dequantize(integers))


@dataclass(frozen=True)
class ByRow:
    """Each row's own least and greatest become 0 and 255."""

    def rounded(self, x: Array) -> Array:
        low = x.min(-1, keepdims=True)
        scale = np.maximum(x.max(-1, keepdims=True) - low, _LEAST_RANGE) / _STEPS
        return np.asarray(np.rint((x - low) / scale) * scale + low)

    def emit(self, rewriter: Rewriter, read: Read) -> tuple[Var, Var]:
        emit, op = rewriter.emit, relax.op
        low = emit(op.min(read(), [-1], True))
        span = emit(op.subtract(emit(op.max(read(), [-1], True)), low))
        integers, floats = _scaled(rewriter, emit(op.subtract(read(), low)), span, _STEPS, 0)
        return integers, emit(op.add(floats, low))


@dataclass(frozen=True)
class ByImage:
    """Each image's largest magnitude becomes the last step. With a sign, that is half as far."""

    is_signed: bool

    @property
    def _steps(self) -> int:
        return INT8_PEAK if self.is_signed else _STEPS

    def rounded(self, x: Array) -> Array:
        peaks = np.abs(x).max(tuple(range(1, x.ndim)), keepdims=True, initial=_LEAST_RANGE)
        return np.asarray(np.rint(x / (peaks / self._steps)) * (peaks / self._steps))

    def emit(self, rewriter: Rewriter, read: Read) -> tuple[Var, Var]:
        peak = rewriter.emit(relax.op.abs(read())) if self.is_signed else read()
        axes = list(range(1, len(shape_of(peak))))
        # An image's lines go first, so that there are rows for all the threads.
        for part in ([axes[0], axes[-1]], axes) if len(axes) > 2 else (axes,):
            peak = rewriter.emit(relax.op.max(peak, part, True))
        return _scaled(rewriter, read(), peak, self._steps, 128 * self.is_signed)


def _scaled(rewriter: Rewriter, x: Expr, span: Expr, steps: int, zero: int) -> tuple[Var, Var]:
    """Only each scale is divided, and not each element."""
    emit, op = rewriter.emit, relax.op
    scale = emit(op.multiply(emit(op.maximum(span, number(_LEAST_RANGE))), number(1 / steps)))
    scaled = emit(op.multiply(x, emit(op.divide(number(1), scale))))
    integers, centred = Static(Levels(1, zero, "uint8")).emit(rewriter, lambda: scaled)
    return integers, emit(op.multiply(centred, scale))
