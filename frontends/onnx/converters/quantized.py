"""ONNX's operators that quantise and dequantise, and its products of integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusetune.core.arrays import Array
from fusetune.core.matrix import Matrix, Rounded
from fusetune.core.words import FORMS, SPAN, encode_spans
from fusetune.frontends.algebra.converters import Converter, convert, known
from fusetune.frontends.algebra.indexing import take
from fusetune.frontends.algebra.layers.codes import decoded
from fusetune.frontends.algebra.layers.quantizers import dequantize, quantize
from fusetune.frontends.algebra.products import matmul
from fusetune.frontends.algebra.shapes import along, repeat
from fusetune.frontends.algebra.tensor import Tensor, derived
from fusetune.frontends.onnx.converters import images
from fusetune.frontends.onnx.converters.node import dtype_name
from fusetune.frontends.onnx.precision import declared, source_dtype


def spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Make a quantisation's scales or zero points broadcast to the elements that they are for."""
    if block_size:
        return repeat(values, block_size, axis).slice(axis, 0, x.shape[axis])
    return values.reshape([]) if values.size == 1 else along(values, x.axis(axis), x.rank)


def _quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """It divides in float32, whatever the `precision`."""
    dtype = zero.dtype if zero else dtype_name(output_dtype) if output_dtype else "uint8"
    if not saturate and dtype.startswith("float8"):
        raise ValueError("saturate=0 is not supported")
    own_zero = zero and spread(decoded(zero), x, axis, block_size)
    return quantize(x, spread(scale, x, axis, block_size), own_zero, dtype)


def _dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    own_zero = zero and spread(decoded(zero), x, axis, block_size)
    result = dequantize(x, spread(scale, x, axis, block_size), own_zero)
    return declared(result, dtype_name(output_dtype) if output_dtype else source_dtype(scale))


def _centred(x: Tensor, zero: Tensor | None, axis: int) -> Tensor:
    """A vector of zero points runs along `axis`."""
    wide = x.astype("int32")
    if zero is None:
        return wide
    return wide - (spread(zero, x, axis, 0) if zero.rank < 2 else zero).astype("int32")


def _matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(_centred(a, a_zero, -2), _centred(b, b_zero, -1))


def _conv_integer(
    x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **own: Any
) -> Any:
    return convert(images.CONVERTERS["Conv"], [_centred(x, x_zero, 1), _centred(w, w_zero, 0)], own)


def _unpacked(packed: Array, bits: int) -> Array:
    """Each byte of the last axis holds several numbers, the lowest bits first."""
    if bits not in (2, 4, 8):
        raise ValueError(f"numbers of {bits} bits are not supported")
    parts = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
    return np.asarray(parts.reshape(*packed.shape[:-1], -1))


def _matmul_n_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Tensor:
    """The weights are [N, K], with a scale and a zero point for each block of a row.

    `accuracy_level` only allows rounding the input, which is never done.
    """
    levels = _unpacked(known(packed, "weights").reshape(N, -1), bits)[:, :K]
    blocks = known(groups, "g_idx")[:K] if groups else np.arange(K) // block_size
    points = known(zeros, "zero points").reshape(N, -1) if zeros else None
    if points is None:
        points = np.full((N, -(-K // block_size)), 1 << bits - 1)
    elif points.dtype == np.uint8:
        points = _unpacked(points, bits)
    factors = known(scales, "scales").reshape(N, -1)
    steps = (levels.astype(np.float32) - points[:, blocks].astype(np.float32)) * factors[:, blocks]
    weights = derived(steps.T, [packed]).as_weight()
    has_spans = groups is None and block_size % SPAN == 0 and points.dtype.kind in "iu"
    if has_spans and bits <= 4 and np.isfinite(factors).all():
        words = encode_spans(levels, *(each[:, blocks[::SPAN]] for each in (factors, points)))
        name = next(iter(packed.names), "the weights")
        weights.matrix = Matrix.of(Rounded(name, steps, FORMS["uint4"], given=words))
    product = matmul(x, weights)
    return product if bias is None else product + bias


def _gather_blocks(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    if table.dtype == "uint8":
        table = derived(_unpacked(known(table, "table"), bits), [table])
        points = _unpacked(known(zeros, "zero points"), bits) if zeros else None
        zeros = Tensor(np.full(scales.shape, 1 << bits - 1) if points is None else points)
    values = _dequantize(table, scales, zeros, axis=quantize_axis, block_size=block_size)
    return take(values, indices, gather_axis)


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(["QuantizeLinear", "com.microsoft.QuantizeLinear"], _quantize),
    **dict.fromkeys(["DequantizeLinear", "com.microsoft.DequantizeLinear"], _dequantize),
    "MatMulInteger": _matmul_integer,
    "ConvInteger": _conv_integer,
    "com.microsoft.MatMulNBits": _matmul_n_bits,
    "com.microsoft.GatherBlockQuantized": _gather_blocks,
}
