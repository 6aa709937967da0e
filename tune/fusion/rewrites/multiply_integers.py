"""Computes a product of quantised operands in integers.

    conv(dequantize(q, s, z), W)   →   dequantize(integer_conv(q, w, z), s) × scales

where W = w × scales. Weights with zero points of their own need one more product, by ones, which
gives the sums of q - z that those zero points multiply.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from tvm import relax

from fusetune.core.arrays import BYTES, Array
from fusetune.core.families.integer import in_integers
from fusetune.core.quantization import in_bytes
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.layers import Layer
from fusetune.fusion.ir.reasons import Cause
from fusetune.operators import calls
from fusetune.operators.calls import Call, Expr, Var, dtype_of, is_constant, op_name, shape_of
from fusetune.operators.family_references import stating
from fusetune.tir.sizes import tensor_type


@dataclass(frozen=True)
class _Left:
    """(integers - zero) × scale × factor + offset. The last two are the same throughout a sum."""

    integers: Expr
    zero: Expr
    scale: Expr = None
    factor: Expr = None
    offset: Expr = None


def multiply_integers(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, var: Var, call: Call) -> Expr | None:
    if (layer := Layer.of(call)) is None:
        return None
    graph = rewriter.original
    if dtype_of(call) == "int32":
        left, found = _centred(rewriter, call.args[0]), in_bytes(layer.weights, layer.axis)
        readers = [graph.producer(each) for each in graph.consumers[var]]
        in_floats = all(op_name(r) == "astype" and dtype_of(r) == "float32" for r in readers)
        return left and found and _emit(rewriter, var, layer, left, found, in_floats)
    left, stated = _dequantized(rewriter, layer), rewriter.quantized(call.args[1], layer.axis)
    found = in_bytes(stated.integers, layer.axis) if stated else None
    if left is None or stated is None or found is None:
        if left:
            reason = Cause.WIDE_WEIGHTS(
                "its weights are not integers of 8 bits, with one scale for each channel"
            )
            rewriter.refuse("integers", graph.sources[var], reason)
        return None
    result, scales = _emit(rewriter, var, layer, left, found, True), stated.scales
    if is_constant(left.scale):
        scales = scales * calls.value_of(left.scale)
    factors = rewriter.weight(layer.along_channels(scales).astype(np.float32), call.args[1:])
    for each in (factors, None if is_constant(left.scale) else left.scale, left.factor):
        result = result if each is None else rewriter.emit(relax.op.multiply(result, each))
    if left.offset is None:
        return result
    totals = rewriter.weight(layer.weights.sum(0, float).astype(np.float32), call.args[1:])
    return rewriter.emit(
        relax.op.add(result, rewriter.emit(relax.op.multiply(left.offset, totals)))
    )


def _dequantized(rewriter: Rewriter, layer: Layer) -> _Left | None:
    def peeled(op: str, x: Expr) -> tuple[Expr, Expr]:
        if op_name(call := rewriter.producer(x)) != op or shape_of(call.args[0]) != shape_of(x):
            return x, None
        shape = (1,) * len(shape_of(x)) + shape_of(call.args[1])
        is_even = all(shape[axis - len(shape_of(x))] == 1 for axis in layer.summed_axes)
        return tuple(call.args) if is_even else (x, None)

    # A convolution's padding has no offset.
    x, offset = (
        (layer.call.args[0], None)
        if layer.family.takes_images
        else peeled("add", layer.call.args[0])
    )
    x, factor = peeled("multiply", x)
    if op_name(call := rewriter.producer(x)) != "dequantize" or dtype_of(call.args[0]) not in BYTES:
        return None
    return _Left(call.args[0], call.args[2], call.args[1], factor, offset)


def _centred(rewriter: Rewriter, x: Expr) -> _Left | None:
    """Match bytes that were widened to int32, less a zero point of their type."""

    def narrow(value: Expr) -> Expr:
        call = rewriter.producer(value)
        is_widened = op_name(call) == "astype" and dtype_of(call.args[0]) in BYTES
        return call.args[0] if is_widened else None

    call = rewriter.producer(x)
    x, wide = call.args if op_name(call) == "subtract" else (x, calls.constant(np.array(0)))
    if (integers := narrow(x)) is None or shape_of(wide):
        return None
    zero, dtype = narrow(wide), dtype_of(integers)
    if is_constant(wide) and calls.value_of(wide).astype(dtype) == calls.value_of(wide):
        zero = calls.constant(calls.value_of(wide).astype(dtype))
    return _Left(integers, zero) if zero is not None and dtype_of(zero) == dtype else None


def _emit(
    rewriter: Rewriter,
    var: Var,
    layer: Layer,
    left: _Left,
    weights: tuple[Array, Array],
    in_floats: bool,
) -> Var:
    """Return the sums of products, as int32 or `in_floats`."""
    (integers, zeros), source = weights, layer.call.args[1:]

    def product(right: Array, sources: tuple[str, ...]) -> Var:
        family = in_integers(layer.family, right)
        shape = list(shape_of(var))
        shape[1 if family.takes_images else -1] = right.shape[layer.axis]
        operands = left.integers, rewriter.derive(right, source), left.zero
        sums = rewriter.emit(stating(family, operands, tensor_type(shape, "int32")), sources)
        return rewriter.emit(relax.op.astype(sums, "float32")) if in_floats else sums

    result = product(integers, rewriter.original.sources[var])
    if not zeros.any():
        return result
    # Unless there are groups, every channel sums the same elements.
    is_whole = not layer.family.takes_images or shape_of(left.integers)[1] == integers.shape[1]
    ones = np.ones_like(integers.take([0], layer.axis) if is_whole else integers)
    offsets = layer.along_channels(-zeros.astype(dtype_of(result)))
    correction = relax.op.multiply(product(ones, ("sum",)), rewriter.weight(offsets, source))
    return rewriter.emit(relax.op.add(result, rewriter.emit(correction)))
