"""Making and drawing the NumPy arrays that cross fusetune's edges."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fusetune.core.signature import TensorSpec

Array = NDArray[Any]

FLOATS = ("float32", "float64", "float16", "bfloat16")
DTYPES = (*FLOATS, "int64", "int32", "int16", "uint16", "int8", "uint8", "bool")
CODES = (
    *("int4", "uint4", "int2", "uint2", "float4_e2m1fn"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
"""What ONNX's quantisers may also take and give. As in ml_dtypes, each element has a byte."""
_STORED = {"bfloat16": "uint16", **dict.fromkeys(CODES, "uint8")}
"""Kernels, and NumPy's DLPack, know these types only as their bits."""
BYTES = ("int8", "uint8")

ALIGNMENT = 64
"""TVM's kernels assume that every buffer starts at a multiple of this many bytes."""

FLOAT_RANGES = (None, (0.1, 0.9), (1.1, 2.0))
"""Where to draw floats from, in turn, until a function is defined on them. None is N(0, 1)."""


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Teach NumPy the type, if need be. That import can take a second, so it waits until now."""
    if name in _STORED:
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def bfloat16() -> np.dtype[Any]:
    return numpy_dtype("bfloat16")


def _is_bfloat16(array: Array) -> bool:
    return array.dtype.kind == "V" and array.dtype.name == "bfloat16"


def stored_dtype(dtype: str) -> str:
    return _STORED.get(dtype, dtype)


def as_stored(array: Array) -> Array:
    is_foreign = array.dtype.isbuiltin != 1 and array.dtype.name in _STORED
    return array.view(_STORED[array.dtype.name]) if is_foreign else array


def from_stored(array: Array, dtype: str) -> Array:
    return array.view(numpy_dtype(dtype)) if dtype in _STORED else array


def from_saved(array: Array) -> Array:
    """NumPy saves bfloat16 as two bytes of no type."""
    return array.view(bfloat16()) if array.dtype == "V2" else array


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" or _is_bfloat16(array)


def from_torch(tensor: Any) -> Array:
    """Return a tensor on the CPU as NumPy's, with no copy."""
    tensor, torch = tensor.detach(), sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(bfloat16()))
    return np.asarray(tensor.numpy())


def to_torch(array: Array) -> Any:
    """Undo `from_torch`."""
    torch = sys.modules["torch"]
    if _is_bfloat16(array):
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def aligned_empty(shape: Sequence[int], dtype: DTypeLike) -> Array:
    size = prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def is_aligned(array: Array) -> bool:
    """Tell whether a kernel can read `array` in place. DLPack lends only those that can change."""
    flags = array.flags
    return flags.c_contiguous and flags.writeable and array.ctypes.data % ALIGNMENT == 0


def aligned(array: Array) -> Array:
    if is_aligned(array):
        return array
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def random_array(
    spec: TensorSpec, rng: np.random.Generator, floats: tuple[float, float] | None = None
) -> Array:
    """Draw values for `spec`. Integers that index nothing are taken for masks, mostly of ones."""
    if spec.dtype in FLOATS:
        if floats is None:
            values = rng.standard_normal(spec.shape, np.float32)
        else:
            values = rng.uniform(*floats, spec.shape).astype(np.float32)
        return np.asarray(values, spec.dtype)
    if spec.dtype in CODES:
        return np.asarray(rng.uniform(-6, 6, spec.shape)).astype(numpy_dtype(spec.dtype))
    if spec.example_range is not None:
        limits = np.iinfo(spec.dtype)
        low, high = np.clip(spec.example_range, limits.min, limits.max)
        return np.asarray(rng.integers(low, max(high, low + 1), spec.shape), spec.dtype)
    if spec.dtype in ("uint8", "uint16"):
        return np.asarray(rng.integers(0, np.iinfo(spec.dtype).max + 1, spec.shape), spec.dtype)
    return np.asarray(rng.random(spec.shape) < 0.8, spec.dtype)
