"""Tells the numbers that a model's author wrote from its weights, in files that store both alike.

A literal is compiled into its kernel, and so is in that kernel's records. A weight never is. The
24 bits that training leaves in a float32 are a round number only by a very rare chance.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from fusetune.core.arrays import Array
from fusetune.frontends.algebra.tensor import Tensor, arrays_of

_LARGEST_ROOTED = 1024
_POWERS = (-1, 2, -2, 4, -4)
"""As in 1/255, in attention's 1/√depth, and in the root of that, by which exporters scale twice."""
_WELL_KNOWN = (
    *(0.044715, math.sqrt(2 / math.pi), 1.702, 127.5, 1 / 127.5),
    *(math.pi, 2 * math.pi, math.log(2), math.log(10), 1 / math.log(2), 1 / math.log(10)),
    *(float(np.finfo(np.float32).eps), float(np.finfo(np.float32).tiny)),
)
_ROUNDING = 2**-23


def is_round(number: float) -> bool:
    """Tell whether it is whole, has two digits, is a simple fraction or root, or is well known."""
    size = abs(number)
    if not math.isfinite(size) or size.is_integer():
        return True
    near = [float(f"{size:.1e}"), *_WELL_KNOWN]
    if 1 / _LARGEST_ROOTED <= size <= _LARGEST_ROOTED:
        wholes = ((round(size**power), power) for power in _POWERS)
        near += [whole ** (1 / power) for whole, power in wholes if 0 < whole <= _LARGEST_ROOTED]
    # Half precision holds so few numbers that only one digit tells anything.
    if size <= _LARGEST_ROOTED:
        near += [float(half(float(f"{size:.0e}"))) for half in (np.float16, ml_dtypes.bfloat16)]
    return any(math.isclose(size, each, rel_tol=_ROUNDING) for each in near)


def holds_weights(array: Array) -> bool:
    """Floats do, unless they are all one round number."""
    if "float" not in array.dtype.name or not array.size:
        return False
    first = float(array.flat[0])
    return not is_round(first) or bool((array != first).any())


def judged(constant: Tensor) -> Tensor:
    """Mark a new constant as a weight if its values say so."""
    assert constant.array is not None
    constant.is_weight = holds_weights(constant.array)
    return constant


def literals_of(tensors: Sequence[Tensor]) -> list[float] | None:
    """Return their values, if all are scalars that may become an operator's attributes."""
    if (arrays := arrays_of(tensors)) is None or any(x.rank or x.is_weight for x in tensors):
        return None
    return list(map(float, arrays))
