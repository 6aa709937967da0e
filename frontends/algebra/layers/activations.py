"""Activations, spelled without comparisons so that each fits into one epilogue."""

from __future__ import annotations

import math

import numpy as np
from tvm import relax

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.tensor import Tensor, combine, emit


def relu(x: Tensor) -> Tensor:
    return combine(lambda a: np.maximum(a, 0), relax.op.nn.relu, x)


def leaky_relu(x: Tensor, slope: Tensor | float) -> Tensor:
    if isinstance(slope, Tensor) or x.table is not None:
        return relu(x) + el.minimum(x, 0) * slope
    return emit(relax.op.nn.leakyrelu(x.expr, float(slope)))


def elu(x: Tensor, alpha: float, input_scale: float = 1) -> Tensor:
    negative = el.minimum(x, 0)
    if input_scale < 0:
        return relu(x) + el.expm1(negative * input_scale) * alpha
    # This is exp(x) - 1 without the subtraction, which would cancel near 0.
    half = el.tanh(negative * (input_scale / 2))
    return relu(x) + half * (2 * alpha) / (x.like(1) - half)


def hard_sigmoid(x: Tensor, alpha: float, beta: float) -> Tensor:
    return el.clip(x * alpha + beta, 0, 1)


def softplus(x: Tensor) -> Tensor:
    small = el.exp(-el.absolute(x))
    rounded = small + 1
    # The last term restores what rounding took from `small`, which is all of it for x < -17.
    return relu(x) + el.log(rounded) + (small - (rounded - 1)) / rounded


def silu(x: Tensor) -> Tensor:
    return combine(lambda a: a / (1 + np.exp(-a)), relax.op.nn.silu, x)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate={approximate!r} is not supported")
    if x.table is None:
        return emit((relax.op.nn.gelu if approximate == "none" else relax.op.nn.gelu_tanh)(x.expr))
    if approximate == "none":
        return x * (el.erf(x * math.sqrt(0.5)) + 1) * 0.5
    return x * el.sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))
