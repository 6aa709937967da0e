"""The products that can be computed in integers."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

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
    def groups(self) -> int:
        is_image = self.family.takes_images
        return shape_of(self.call.args[0])[1] // self.weights.shape[1] if is_image else 1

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

    @property
    def matrices(self) -> Array:
        """Its weights as [group, term, output channel], with an input channel's terms together."""
        if not self.family.takes_images:
            return self.weights[None]
        return self.weights.reshape(self.groups, -1, self.depth).swapaxes(1, 2)

    def as_weights(self, matrices: Array) -> Array:
        """Undo `matrices`."""
        own = matrices.swapaxes(1, 2) if self.family.takes_images else matrices
        return own.reshape(self.weights.shape)

    def by_input_channel(self, matrices: Array) -> Array:
        """Return them as [input channel, its terms, output channel of its group]."""
        return matrices.reshape(-1, prod(self.weights.shape[2:]), matrices.shape[2])

    def along_terms(self, values: Array) -> Array:
        """Shape a value for each input channel so that it broadcasts to the `matrices`."""
        return np.repeat(values, prod(self.weights.shape[2:])).reshape(self.groups, -1, 1)

    def along_inputs(self, values: Array) -> Array:
        """Shape a value for each input channel so that it broadcasts to the input."""
        return values.reshape(-1, *[1] * (self.weights.ndim - 2))

    def along_channels(self, values: Array) -> Array:
        """Shape a value for each output channel so that it broadcasts to the result."""
        after = self.weights.ndim - 2 if self.family.takes_images else 0
        return np.resize(values, self.weights.shape[self.axis]).reshape(-1, *[1] * after)
