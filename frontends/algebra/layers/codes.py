"""Integers and floats of fewer bits than kernels compute with, at a model's inputs and outputs.

To Relax such a tensor is uint8. Inside the model, its values are held in a wider type.
"""

from __future__ import annotations

import ml_dtypes
import numpy as np

from fusetune.core.arrays import CODES, numpy_dtype
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.indexing import look_up
from fusetune.frontends.algebra.reductions import arg_extremum
from fusetune.frontends.algebra.tensor import Tensor


def holder(dtype: str) -> str:
    """Return the type that holds the values of one of `CODES`, or any other type itself."""
    if dtype not in CODES:
        return dtype
    return "float32" if "float" in dtype else "uint8" if "uint" in dtype else "int8"


def _values(dtype: str) -> Tensor:
    """Return the value of each byte."""
    return Tensor(np.arange(256, dtype=np.uint8).view(numpy_dtype(dtype))).astype(holder(dtype))


def decoded(x: Tensor) -> Tensor:
    if x.dtype not in CODES or x.array is not None:
        return x.astype(holder(x.dtype))
    return look_up(_values(x.dtype), Tensor(x.expr), 0, "clip")


def encoded(x: Tensor, dtype: str) -> Tensor:
    """Each element must be a value of `dtype`, and gets the first byte that stands for it."""
    if x.array is not None or x.dtype == dtype:
        return x.astype(dtype)
    column, values = x.astype("float32").reshape([*x.shape, 1]), _values(dtype).astype("float32")
    is_it = el.either(el.equal(column, values), el.both(el.is_nan(column), el.is_nan(values)))
    result = arg_extremum(is_it.astype("float32"), -1, False, largest=True).astype("uint8")
    result.dtype = dtype
    return result


def nearest_float(x: Tensor, dtype: str) -> Tensor:
    """Round to the values of a small float, with ties to the even one, and saturate."""
    info = ml_dtypes.finfo(numpy_dtype(dtype))  # type: ignore[no-untyped-call]
    x = el.clip(x, -float(info.max), float(info.max))
    exponent_bits = el.both(el.reinterpret(x, "int32"), 0x7F800000)
    power = el.maximum(el.reinterpret(exponent_bits, "float32"), float(info.smallest_normal))
    step = power * float(info.eps)
    return el.round_to_even(x / step) * step
