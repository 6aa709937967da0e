"""The products that can be computed in integers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.families import recognize
from fusetune.core.families.family import Family
from fusetune.core.families.integer import DEEPEST_SUM
from fusetune.operators import calls
from fusetune.operators.calls import Call, is_constant, op_name, shape_of
from fusetune.operators.plain_calls import as_operator

_PRODUCTS = ("matmul", "conv1d", "conv2d", "conv3d")


@dataclass(frozen=True)
class Layer:
    """A product by constant weights. `axis` is that of its output channels in them."""

    call: Call
    family: Family
    axis: int

    @staticmethod
    def of(call: Call) -> Layer | None:
        if op_name(call) not in _PRODUCTS or not is_constant(call.args[1]) or 0 in shape_of(call):
            return None
        anchor, shape = recognize(as_operator(call, {})), shape_of(call.args[1])
        if anchor is None or 0 in shape or not (anchor.family.takes_images or len(shape) == 2):
            return None
        layer = Layer(call, anchor.family, 0 if anchor.family.takes_images else 1)
        return layer if layer.depth <= DEEPEST_SUM else None

    @property
    def weights(self) -> Array:
        return calls.value_of(self.call.args[1])

    @property
    def depth(self) -> int:
        return int(self.weights.size // self.weights.shape[self.axis])

    @property
    def is_depthwise(self) -> bool:
        return (
            self.family.takes_images and self.weights.shape[1] == 1 < shape_of(self.call.args[0])[1]
        )

    @property
    def summed_axes(self) -> tuple[int, ...]:
        """Those of its first operand that one sum may reach along."""
        rank = len(shape_of(self.call.args[0]))
        return tuple(range(1, rank)) if self.family.takes_images else (rank - 1,)

    def along_channels(self, values: Array) -> Array:
        """Shape a value for each output channel so that it broadcasts to the result."""
        after = self.weights.ndim - 2 if self.family.takes_images else 0
        return np.resize(values, self.weights.shape[self.axis]).reshape(-1, *[1] * after)
