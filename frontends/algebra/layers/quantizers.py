"""Between floats and the integers that stand for them: x = (integer - zero) × scale.

Scales and zero points broadcast to the tensor. Relax's two operators are only ever given one of
each, as scalars, which is the form that fusion knows. They were measured on the model's data, so
they are weights however the source spells them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tvm import relax

from fusetune.core.arrays import BYTES, CODES, Array
from fusetune.core.quantization import Quantized
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.layers.codes import decoded, holder, nearest_float
from fusetune.frontends.algebra.tensor import Tensor, arrays_of, derived, emit

_TYPES = (*BYTES, "int16", "uint16")
_NARROWER = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}


def _as_scalar(values: Tensor) -> Tensor | None:
    if values.array is not None and values.size and (values.array == values.array.flat[0]).all():
        return derived(np.asarray(values.array.flat[0]), [values])
    return values.reshape([]) if values.size == 1 else None


def quantize(
    x: Tensor, scale: Tensor, zero: Tensor | None, dtype: str, limits: Sequence[int] | None = None
) -> Tensor:
    """Round ties to even, and saturate at the ends of `dtype`, or at the narrower `limits`."""
    scale, zero = scale.as_weight(), zero and decoded(zero).as_weight()
    if dtype in CODES and "float" in dtype:
        # As in ONNX, a float of 8 bits has a zero point only to tell its type.
        return nearest_float(x / scale + zero if zero and "float4" in dtype else x / scale, dtype)
    dtype, limits = holder(dtype), _NARROWER.get(dtype, limits)
    if dtype not in _TYPES:
        raise ValueError(f"quantising to {dtype} is not supported")
    whole = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = limits or whole
    x, scale = x.astype("float32"), scale.astype("float32")
    zero = (zero or Tensor(0)).astype(dtype)
    one_scale, one_zero = _as_scalar(scale), _as_scalar(zero)
    if x.array is not None or one_zero is None:
        steps = el.round_to_even(x / scale) + zero.astype("float32")
        if steps.array is not None:
            return el.clip(steps, low, high).astype(dtype)
        x, one_scale, one_zero = steps, x.like(1), zero.like(0)
    if one_scale is None:
        x, one_scale = x / scale, x.like(1)
    if (low, high) != whole:
        ends = (x.like(end) - one_zero.astype("float32") for end in (low, high))
        x = el.clip(x, *(each * one_scale for each in ends))
    return emit(relax.op.quantize(x.expr, one_scale.expr, one_zero.expr, -1, dtype))


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Constant weights remember their integers."""
    zero = decoded(zero).as_weight() if zero else decoded(x.like(0))
    x, scale = decoded(x), scale.astype("float32").as_weight()
    if arrays := arrays_of([x, scale, zero]):
        return _constant(*arrays).named(*x.names)
    one_scale, one_zero = _as_scalar(scale), _as_scalar(zero)
    if x.dtype not in _TYPES or x.array is not None or one_zero is None:
        return (x.astype("float32") - zero.astype("float32")) * scale
    factor, own_zero = one_scale or scale.like(1), one_zero.astype(x.dtype)
    result = emit(relax.op.dequantize(x.expr, factor.expr, own_zero.expr, -1, "float32"))
    return result if one_scale else result * scale


def _constant(x: Array, scale: Array, zero: Array) -> Tensor:
    steps = x.astype(np.float32) - zero.astype(np.float32)
    result = Tensor(steps * scale).as_weight()
    if "int" in x.dtype.name and x.itemsize == 1 and x.ndim > 1:
        result.quantized = Quantized.stated(steps.astype(np.int16), scale)
    return result
