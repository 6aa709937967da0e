"""ONNX's elementwise operators, products and reductions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from functools import reduce as fold
from typing import Any

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import reductions
from fusetune.frontends.algebra.algorithms.linear_systems import lu_factor
from fusetune.frontends.algebra.algorithms.scans import scan
from fusetune.frontends.algebra.converters import Converter, integer, integers
from fusetune.frontends.algebra.indexing import positions
from fusetune.frontends.algebra.layers import activations as act
from fusetune.frontends.algebra.products import einsum, matmul, scaled
from fusetune.frontends.algebra.reductions import reduce
from fusetune.frontends.algebra.shapes import flip
from fusetune.frontends.algebra.tensor import Tensor, iota, zeros
from fusetune.frontends.onnx.converters.node import Node, dtype_name
from fusetune.frontends.onnx.precision import cast, source_dtype

_SELU_ALPHA, _SELU_GAMMA = 1.6732631921768188, 1.0507010221481323


def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The last two attributes concern only 8-bit floats, which are refused."""
    if "float8" in (dtype := dtype_name(to)) or dtype == "object":
        raise ValueError(f"tensors of {dtype} are not supported")
    return cast(x, dtype)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return el.clip(x, *(b.reshape([]) if isinstance(b, Tensor) else b for b in (min, max)))


def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if bool(detect_negative) != bool(detect_positive):
        return el.equal(x, math.inf if detect_positive else -math.inf)
    return el.is_infinite(x) if detect_positive else zeros(x.shape, bool)


def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.rank != 2:
        raise ValueError(f"its second operand has the shape {b.shape}, and is not a matrix")
    if not a.is_float and (alpha % 1 or beta % 1):
        raise ValueError("a fractional alpha or beta is not supported for integers")
    product = matmul(a.move(-1, -2) if transA and a.rank > 1 else a, b.move(0, 1) if transB else b)
    product = scaled(product, alpha)
    return product if c is None or beta == 0 else product + scaled(c, beta)


def _reduction(
    compute: Callable[[Tensor, list[int] | None, bool], Tensor],
    x: Tensor,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen = [] if axes is None else integers(axes, "axes")
    return compute(x, chosen if chosen or noop_with_empty_axes else None, bool(keepdims))


def _in_floats(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x if x.is_float else x.astype("float64")).astype(x.dtype)


_REDUCTIONS: dict[str, Callable[[Tensor, list[int] | None, bool], Tensor]] = {
    **{op.title(): partial(reduce, op) for op in ("sum", "mean", "prod", "max", "min")},
    "L1": lambda x, *how: reduce("sum", el.absolute(x), *how),
    "L2": lambda x, *how: _in_floats(el.sqrt, reduce("sum", el.square(x), *how)),
    "SumSquare": lambda x, *how: reduce("sum", el.square(x), *how),
    "LogSum": lambda x, *how: _in_floats(el.log, reduce("sum", x, *how)),
    "LogSumExp": reductions.log_sum_exp,
}


def _arg_extremum(
    largest: bool, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    last = bool(select_last_index)
    return reductions.arg_extremum(x, axis, bool(keepdims), largest=largest, last=last)


def _over_rows(
    compute: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int | None = None, node: Node
) -> Tensor:
    """Before opset 13, a row is all the axes from `axis` on."""
    if node.opset >= 13:
        return compute(x, -1 if axis is None else axis)
    first = x.axis(1 if axis is None else axis)
    return compute(x.reshape([*x.shape[:first], math.prod(x.shape[first:])]), -1).reshape(x.shape)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    winners = reductions.arg_extremum(x, axis, True, largest=True)
    return el.equal(winners, positions(x.shape)[axis]).astype(x.dtype)


def _scan(op: str, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    number = integer(axis, "axis")
    flipped = [number] if reverse else []
    return flip(scan(op, flip(x, flipped), number, exclusive=bool(exclusive)), flipped)


def _det(x: Tensor) -> Tensor:
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"a tensor of shape {x.shape} is not of square matrices")
    factors, pivots = lu_factor(x)
    swaps = el.not_equal(pivots, iota(x.shape[-1]).astype(pivots.dtype))
    diagonal = einsum("...ii->...i", [factors])
    return reduce("prod", el.where(swaps, -diagonal, diagonal), [-1], False).astype(x.dtype)


CONVERTERS: dict[str, Converter] = {
    **{name.capitalize(): function for name, function in el.FUNCTIONS.items()},
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": el.divide,
    "Neg": operator.neg,
    "Pow": el.power,
    "Mod": lambda a, b, *, fmod=0: (el.fmod if fmod else el.remainder)(a, b),
    "Reciprocal": lambda x: x.like(1) / x,
    "Round": el.round_to_even,
    "Sum": lambda *xs: fold(operator.add, xs),
    "Mean": lambda *xs: fold(operator.add, xs) / len(xs),
    "Max": lambda *xs: fold(el.maximum, xs),
    "Min": lambda *xs: fold(el.minimum, xs),
    "Clip": _clip,
    "Equal": el.equal,
    "Less": el.less,
    "LessOrEqual": el.less_equal,
    "Greater": el.greater,
    "GreaterOrEqual": el.greater_equal,
    "IsNaN": el.is_nan,
    "IsInf": _is_inf,
    "Where": el.where,
    **dict.fromkeys(["And", "BitwiseAnd"], el.both),
    **dict.fromkeys(["Or", "BitwiseOr"], el.either),
    **dict.fromkeys(["Xor", "BitwiseXor"], el.exclusive),
    **dict.fromkeys(["Not", "BitwiseNot"], el.invert),
    "BitShift": lambda a, b, *, direction: el.shift(a, b, left=direction == "LEFT"),
    "Cast": _cast,
    "CastLike": lambda x, other, *, saturate=1, round_mode="up": cast(x, source_dtype(other)),
    "Relu": act.relu,
    "LeakyRelu": lambda x, *, alpha=0.01: act.leaky_relu(x, alpha),
    "PRelu": act.leaky_relu,
    "Elu": lambda x, *, alpha=1.0: act.elu(x, alpha),
    "Celu": lambda x, *, alpha=1.0: act.elu(x, alpha, 1 / alpha),
    "Selu": lambda x, *, alpha=_SELU_ALPHA, gamma=_SELU_GAMMA: act.elu(x, alpha) * gamma,
    "Gelu": act.gelu,
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: act.hard_sigmoid(x, alpha, beta),
    "HardSwish": lambda x: x * act.hard_sigmoid(x, 1 / 6, 0.5),
    "Softplus": act.softplus,
    "Softsign": lambda x: x / (el.absolute(x) + 1),
    "ThresholdedRelu": lambda x, *, alpha=1.0: el.where(el.greater(x, alpha), x, 0),
    "Shrink": lambda x, *, bias=0.0, lambd=0.5: el.where(
        el.greater(el.absolute(x), lambd), x - el.sign(x) * bias, 0
    ),
    "MatMul": matmul,
    "Gemm": _gemm,
    "Einsum": lambda *xs, equation: einsum(equation, xs),
    **{f"Reduce{name}": partial(_reduction, each) for name, each in _REDUCTIONS.items()},
    "ArgMax": partial(_arg_extremum, True),
    "ArgMin": partial(_arg_extremum, False),
    "Softmax": partial(_over_rows, reductions.softmax),
    "LogSoftmax": partial(_over_rows, partial(reductions.softmax, log=True)),
    "Hardmax": partial(_over_rows, _hardmax),
    "CumSum": partial(_scan, "cumsum"),
    "CumProd": partial(_scan, "cumprod"),
    "Det": _det,
}
