"""ATen's elementwise operators, products and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import indexing, reductions, shapes
from fusetune.frontends.algebra.algorithms.scans import scan
from fusetune.frontends.algebra.converters import Converter
from fusetune.frontends.algebra.layers import activations as act
from fusetune.frontends.algebra.products import arranged, contract, linear, matmul, scaled
from fusetune.frontends.algebra.reductions import reduce
from fusetune.frontends.algebra.tensor import Requirement, Tensor
from fusetune.frontends.algebra.trace import CURRENT
from fusetune.frontends.torch.converters.node import (
    Node,
    as_tensor,
    computed_in,
    dtype_name,
    promoting,
    with_an_axis,
)

Axes = Sequence[int] | int | None


def _comparison(compare: Callable[[Tensor, Tensor], Tensor], a: Any, b: Any, *, node: Node) -> Any:
    """An operand of another type is rounded to the common one, even where that is a half."""
    common = torch.result_type(*node.operands)
    operands = [as_tensor(each, computed_in(common)) for each in (a, b)]
    for i, fake in enumerate(node.operands):
        if getattr(fake, "dtype", None) != common:
            operands[i] = el.cast(operands[i], dtype_name(common))
    return compare(*operands)


def _logical(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return function(*(each.astype("bool") for each in operands))


def _add(a: Tensor, b: Tensor, alpha: float = 1) -> Tensor:
    return el.either(a, el.both(b, bool(alpha))) if a.dtype == "bool" else a + scaled(b, alpha)


def _divide(a: Any, b: Any, *, rounding_mode: str | None = None, node: Node) -> Tensor:
    a, b = node.promoted(a), node.promoted(b)
    if rounding_mode == "floor":
        return el.floor_divide(a, b)
    if rounding_mode and a.is_float and getattr(node.operands[1], "ndim", 0):
        # Of two tensors in half precision, torch rounds the quotient before it truncates it.
        return el.trunc(el.cast(a / b, dtype_name(torch.result_type(*node.operands))))
    return el.trunc(el.divide(a, b)) if rounding_mode else a / b


def _round(x: Tensor, *, decimals: int = 0) -> Tensor:
    if decimals < 0:
        return el.round_to_even(x / 10.0**-decimals) * 10.0**-decimals
    return (
        el.round_to_even(x * 10.0**decimals) / 10.0**decimals if decimals else el.round_to_even(x)
    )


def _sign(x: Tensor) -> Tensor:
    return x if x.dtype == "bool" else el.where(el.is_nan(x), x.like(0), el.sign(x))


def _randomised_relu(
    x: Tensor, noise: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False
) -> list[Tensor]:
    if training:
        raise ValueError("it draws its slopes at random; pass training=False")
    return [act.leaky_relu(x, (low + high) / 2), noise]


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    smooth = scaled(act.softplus(scaled(x, beta)), 1 / beta)
    # From 17 on, float32 cannot tell the two sides apart.
    is_seamless = threshold >= 17 and x.dtype == "float32"
    return smooth if is_seamless else el.where(el.greater(x * beta, threshold), x, smooth)


def _added(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = scaled(matmul(a, b), alpha)
    return product + scaled(bias, beta) if beta else product


def _added_batches(
    bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    rows, columns = arranged((a, "bik"), "i", "bk"), arranged((b, "bkj"), "bk", "j")
    return _added(bias, rows, columns, beta=beta, alpha=alpha)


def _trilinear(*arguments: Any, node: Node) -> Tensor:
    """Three tensors, the axes that each lacks, and the axes to sum over. Any more is a hint."""
    tensors, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    rank = tensors[0].rank + len(lacking[0])
    a, b, c = (
        (x, [axis for axis in range(rank) if axis not in {each % rank for each in absent}])
        for x, absent in zip(tensors, lacking, strict=True)
    )
    kept = [axis for axis in range(rank) if axis not in {each % rank for each in summed}]
    product = contract(contract(a, b, {*kept, *c[1]}), c, kept)
    return arranged(product, *([axis] for axis in kept))


def _axes(x: Tensor, dim: Axes) -> list[int] | None:
    """No axes mean all of them, and a scalar answers to axis 0."""
    axes = [dim] if isinstance(dim, int) else list(dim or ())
    return axes if axes and x.rank else None


def _reduction(op: str, x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    return reduce(op, x, _axes(x, dim), keepdim)


def _any(x: Tensor, dim: Axes = None, keepdim: bool = False) -> Tensor:
    truths = x.astype("bool")
    return truths if dim == [] else _reduction("max", truths, dim, keepdim)


def _variance(
    x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    return reductions.variance(x, _axes(x, dim), keepdim, 1 if correction is None else correction)


def _variance_and_mean(
    x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> list[Tensor]:
    variances = _variance(x, dim, correction=correction, keepdim=keepdim)
    return [variances, _reduction("mean", x, dim, keepdim)]


def _norm(x: Tensor, order: float = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    if math.isinf(order):
        return _reduction("max" if order > 0 else "min", el.absolute(x), dim, keepdim)
    if order == 0:
        return _reduction("sum", el.not_equal(x, 0).astype(x.dtype), dim, keepdim)
    if order == 2:
        return el.sqrt(_reduction("sum", el.square(x), dim, keepdim))
    return el.power(_reduction("sum", el.power(el.absolute(x), order), dim, keepdim), 1 / order)


def _distances(a: Tensor, b: Tensor, order: float, compute_mode: int | None = None) -> Tensor:
    """`compute_mode` only allows a faster way that is less exact."""
    return _norm(shapes.unsqueeze(a, [-2]) - shapes.unsqueeze(b, [-3]), order, -1)


def _pair_distances(x: Tensor, order: float = 2) -> Tensor:
    first, second = (indexing.take(x, Tensor(i), 0) for i in np.triu_indices(x.shape[0], 1))
    return _norm(first - second, order, -1)


def _arg_extremum(
    largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False, *, node: Node
) -> Tensor:
    rows = x.reshape([-1]) if dim is None else with_an_axis(x)
    return reductions.arg_extremum(rows, dim or 0, keepdim, largest=largest).reshape(node.shape)


def _extremum(op: str, x: Tensor, dim: int, keepdim: bool = False, *, node: Node) -> list[Tensor]:
    return [_reduction(op, x, dim, keepdim), _arg_extremum(op == "max", x, dim, node=node)]


def _scan(op: str, x: Tensor, dim: int) -> Tensor:
    return scan(op, with_an_axis(x), dim).reshape(x.shape)


def _softmax(log: bool, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    return reductions.softmax(x, dim, log=log)


def _assert(condition: Tensor, message: str = "") -> tuple[()]:
    trace = CURRENT.get()
    if condition.array is None:
        subject = f"the truth values of {trace.label}, which asserts {message!r},"
        trace.requirements.append(
            Requirement(condition.astype("bool").astype("int32"), 1, 2, subject)
        )
    elif not condition.array.all():
        raise ValueError(f"its assertion fails: {message}")
    return ()


_UNARY: dict[str, Converter] = {
    **el.FUNCTIONS,
    **dict.fromkeys(["neg", "_neg_view"], lambda x: -x),
    **dict.fromkeys(["sign", "sgn"], _sign),
    "angle": lambda x: el.where(el.is_nan(x), x, el.less(x, 0).astype(x.dtype) * math.pi),
    "reciprocal": lambda x: x.like(1) / x,
    "rsqrt": el.rsqrt,
    "log2": lambda x: el.log(x) / math.log(2),
    "log10": lambda x: el.log(x) / math.log(10),
    "exp2": lambda x: el.power(x.like(2), x),
    "trunc": el.trunc,
    "round": _round,
    "bitwise_not": el.invert,
    "relu": act.relu,
    "leaky_relu": lambda x, slope=0.01: act.leaky_relu(x, slope),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: scaled(act.elu(x, alpha, input_scale), scale),
    "gelu": act.gelu,
    "silu": act.silu,
    "softplus": _softplus,
    "hardtanh": lambda x, low=-1, high=1: el.clip(x, low, high),
    "sum": partial(_reduction, "sum"),
    "mean": partial(_reduction, "mean"),
    "prod": partial(_reduction, "prod"),
    **dict.fromkeys(["amax", "max.default"], partial(_reduction, "max")),
    **dict.fromkeys(["amin", "min.default"], partial(_reduction, "min")),
    "var.correction": _variance,
    "var_mean.correction": _variance_and_mean,
    "linalg_vector_norm": _norm,
    "_pdist_forward": _pair_distances,
    "cumsum": partial(_scan, "cumsum"),
    "cumprod": partial(_scan, "cumprod"),
    "_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
}
_BINARY: dict[str, Converter] = {
    "add": _add,
    "sub": lambda a, b, alpha=1: a - scaled(b, alpha),
    "mul": lambda a, b: el.both(a, b) if a.dtype == "bool" else a * b,
    "fmod": el.fmod,
    "remainder": el.remainder,
    "pow": el.power,
    "atan2": el.atan2,
    "hypot": el.hypot,
    "fmax": lambda a, b: el.where(el.either(el.is_nan(b), el.greater(a, b)), a, b),
    "fmin": lambda a, b: el.where(el.either(el.is_nan(b), el.less(a, b)), a, b),
    "maximum": el.maximum,
    "minimum": el.minimum,
    "bitwise_and": el.both,
    "bitwise_or": el.either,
    "bitwise_xor": el.exclusive,
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], lambda a, b: el.shift(a, b, left=True)),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], lambda a, b: el.shift(a, b, left=False)),
    "_prelu_kernel": act.leaky_relu,
}
_COMPARISONS: dict[str, Converter] = {
    "eq": el.equal,
    "ne": el.not_equal,
    "lt": el.less,
    "le": el.less_equal,
    "gt": el.greater,
    "ge": el.greater_equal,
}

CONVERTERS: dict[str, Converter] = {
    **{name: promoting(each) for name, each in _UNARY.items()},
    **{name: promoting(each, 2) for name, each in _BINARY.items()},
    **{name: partial(_comparison, each) for name, each in _COMPARISONS.items()},
    "div": _divide,
    "clamp": promoting(el.clip, 3),
    "where.self": lambda c, a, b, *, node: el.where(c, node.promoted(a), node.promoted(b)),
    "isnan": el.is_nan,
    "isinf": el.is_infinite,
    "logical_and": partial(_logical, el.both),
    "logical_or": partial(_logical, el.either),
    "logical_xor": partial(_logical, el.exclusive),
    "logical_not": partial(_logical, el.invert),
    **dict.fromkeys(["matmul", "mm", "bmm"], matmul),
    "linear": linear,
    "addmm": _added,
    "addbmm": _added_batches,
    "_trilinear": _trilinear,
    "_cdist_forward": _distances,
    "rrelu_with_noise_functional": _randomised_relu,
    "any": lambda *operands, node: _any(*operands).astype(node.dtype),
    "argmax": partial(_arg_extremum, True),
    "argmin": partial(_arg_extremum, False),
    "max.dim": partial(_extremum, "max"),
    "min.dim": partial(_extremum, "min"),
    "_assert_async": _assert,
}
