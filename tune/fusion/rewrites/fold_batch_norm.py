"""Folds an inference batch norm into the weights before it, or else into a scale and a shift."""

from __future__ import annotations

from functools import partial

import numpy as np
import tvm
from tvm import relax

from fusetune.core.arrays import Array
from fusetune.fusion.ir.graph import Graph, Rewriter, rewrite
from fusetune.fusion.ir.reasons import Cause
from fusetune.operators.calls import (
    Expr,
    Var,
    dtype_of,
    is_constant,
    op_name,
    shape_of,
    value_of,
)


def fold_batch_norm(graph: Graph, *, into_weights: bool = True) -> Graph:
    return rewrite(graph, partial(_rule, into_weights))


def _rule(into_weights: bool, rewriter: Rewriter, var: Var, item: Expr) -> Expr | None:
    if not isinstance(item, tvm.ir.TupleGetItem) or item.index != 0:
        return None
    norm = rewriter.bindings[item.tuple_value]
    if op_name(norm) != "batch_norm" or norm.attrs.training or dtype_of(var) != "float32":
        return None
    if not all(map(is_constant, norm.args[1:])):
        return None

    rank = len(shape_of(var))
    axis = norm.attrs.axis % rank
    gamma, beta, mean, variance = (
        value_of(arg).astype(np.float64).reshape(-1, *[1] * (rank - 1 - axis))
        for arg in norm.args[1:]
    )
    with np.errstate(all="ignore"):
        scale = (gamma if norm.attrs.scale else 1) / np.sqrt(variance + norm.attrs.epsilon)
    shift = (beta if norm.attrs.center else 0) - mean * scale

    x = source = norm.args[0]
    bias: Array = np.zeros(())
    absorbed: tuple[str, ...] = ()
    add = rewriter.sole_producer(x)
    if op_name(add) == "add" and is_constant(add.args[1]) and shape_of(add.args[0]) == shape_of(x):
        source, bias, absorbed = add.args[0], value_of(add.args[1]), rewriter.sources[x]
    layer = rewriter.sole_producer(source)
    weights = _scaled_weights(rewriter, layer, norm, scale.reshape(-1)) if into_weights else None
    shifted_by = list(norm.args[1:])
    if weights is None:
        if into_weights:
            reason = Cause.LATE_NORM(
                "a norm folds only into constant weights right before it, whose result nothing "
                "else reads; folded into the layer after it, its shift would miss the padding"
            )
            rewriter.refuse("batch-norm", ["batch_norm"], reason)
        factors = rewriter.derive(scale.astype(np.float32), _scaled_by(norm))
        scaled = rewriter.emit(relax.op.multiply(x, factors))
    else:
        # The weights are a new constant, since another layer may share the old one.
        call = tvm.ir.Call(layer.op, [layer.args[0], weights], layer.attrs)
        scaled = rewriter.emit(call, rewriter.sources[source] + absorbed)
        shift = shift + bias * scale
        shifted_by += [add.args[1]] if source is not x else []
    shifts = rewriter.derive(shift.astype(np.float32), shifted_by)
    return rewriter.emit(relax.op.add(scaled, shifts), ["batch_norm"])


def _scaled_by(norm: Expr) -> list[Expr]:
    _, gamma, _, _, variance = norm.args
    return [gamma, variance]


def _scaled_weights(rewriter: Rewriter, layer: Expr, norm: Expr, scale: Array) -> Expr | None:
    """Quantised weights keep their integers: the norm goes into their scales."""
    name, axis = op_name(layer), norm.attrs.axis % len(shape_of(norm.args[0]))
    if name not in ("conv1d", "conv2d", "conv3d", "matmul") or not is_constant(layer.args[1]):
        return None
    weights = value_of(layer.args[1])
    if name == "matmul":
        if weights.ndim < 2 or axis != len(shape_of(layer)) - 1:
            return None
    elif layer.attrs.out_layout[axis] == "C" and layer.attrs.kernel_layout[0] == "O":
        scale = scale.reshape(-1, *[1] * (weights.ndim - 1))
    else:
        return None
    quantized = rewriter.quantized(layer.args[1]) if np.isfinite(scale).all() else None
    return rewriter.derive(
        np.asarray(weights * scale, weights.dtype),
        [layer.args[1], *_scaled_by(norm)],
        quantized and quantized.scaled(scale),
    )
