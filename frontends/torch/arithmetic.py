"""ATen's elementwise operators, products and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tvm import relax

from fusetune.frontends.algebra import activations as act
from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra import reductions
from fusetune.frontends.algebra.converters import Converter, convert
from fusetune.frontends.algebra.ordering import top_k
from fusetune.frontends.algebra.products import linear, matmul, scaled
from fusetune.frontends.algebra.reductions import reduce
from fusetune.frontends.algebra.scans import scan
from fusetune.frontends.algebra.tensor import Tensor, combine
from fusetune.frontends.algebra.trace import CURRENT, Requirement
from fusetune.frontends.torch.node import Node, as_tensor, computed_in, with_an_axis

Axes = Sequence[int] | int | None


def _promoting(function: Converter, count: int = 1) -> Converter:
    """Convert the first `count` operands to the result's type."""

    def converter(*operands: Any, node: Node, **attributes: Any) -> Any:
        promoted = [None if each is None else node.promoted(each) for each in operands[:count]]
        return convert(function, [*promoted, *operands[count:]], attributes)

    return converter


def _comparison(compare: Callable[[Tensor, Tensor], Tensor], a: Any, b: Any, *, node: Node) -> Any:
    dtype = computed_in(torch.result_type(*node.operands))
    return compare(as_tensor(a, dtype), as_tensor(b, dtype))


def _logical(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return function(*(each.astype("bool") for each in operands))


def _add(a: Tensor, b: Tensor, alpha: float = 1) -> Tensor:
    return el.either(a, el.both(b, bool(alpha))) if a.dtype == "bool" else a + scaled(b, alpha)


def _divide(a: Tensor, b: Tensor, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return el.floor_divide(a, b)
    return el.trunc(el.divide(a, b)) if rounding_mode else a / b


def _round(x: Tensor, *, decimals: int = 0) -> Tensor:
    if decimals < 0:
        return el.round_to_even(x / 10.0**-decimals) * 10.0**-decimals
    return (
        el.round_to_even(x * 10.0**decimals) / 10.0**decimals if decimals else el.round_to_even(x)
    )


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    smooth = scaled(act.softplus(scaled(x, beta)), 1 / beta)
    # From 17 on, float32 cannot tell the two sides apart.
    is_seamless = threshold >= 17 and x.dtype == "float32"
    return smooth if is_seamless else el.where(el.greater(x * beta, threshold), x, smooth)


def _added(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = scaled(matmul(a, b), alpha)
    return product + scaled(bias, beta) if beta else product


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


def _norm(x: Tensor, order: float = 2, dim: Axes = None, keepdim: bool = False) -> Tensor:
    if math.isinf(order):
        return _reduction("max" if order > 0 else "min", el.absolute(x), dim, keepdim)
    if order == 0:
        return _reduction("sum", el.not_equal(x, 0).astype(x.dtype), dim, keepdim)
    if order == 2:
        return el.sqrt(_reduction("sum", el.square(x), dim, keepdim))
    return el.power(_reduction("sum", el.power(el.absolute(x), order), dim, keepdim), 1 / order)


def _arg_extremum(
    largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False, *, node: Node
) -> Tensor:
    rows = x.reshape([-1]) if dim is None else with_an_axis(x)
    return reductions.arg_extremum(rows, dim or 0, keepdim, largest=largest).reshape(node.shape)


def _extremum(op: str, x: Tensor, dim: int, keepdim: bool = False, *, node: Node) -> list[Tensor]:
    return [_reduction(op, x, dim, keepdim), _arg_extremum(op == "max", x, dim, node=node)]


def _top_k(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True, *, node: Node
) -> list[Tensor]:
    """Where no order is asked for, a sorted one serves."""
    results = top_k(with_an_axis(x), k, dim, largest=largest)
    return [each.reshape(node.shape) for each in results]


def _sort(
    x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None, node: Node
) -> list[Tensor]:
    return _top_k(x, with_an_axis(x).shape[dim], dim, descending, node=node)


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
    "neg": lambda x: -x,
    "sign": lambda x: x if x.dtype == "bool" else el.where(el.is_nan(x), x.like(0), el.sign(x)),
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
    "linalg_vector_norm": _norm,
    "cumsum": partial(_scan, "cumsum"),
    "cumprod": partial(_scan, "cumprod"),
    "_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
}
_BINARY: dict[str, Converter] = {
    "add": _add,
    "sub": lambda a, b, alpha=1: a - scaled(b, alpha),
    "mul": lambda a, b: el.both(a, b) if a.dtype == "bool" else a * b,
    "div": _divide,
    "fmod": el.fmod,
    "remainder": el.remainder,
    "pow": el.power,
    "atan2": lambda a, b: combine(np.arctan2, relax.op.atan2, a, b),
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
    **{name: _promoting(each) for name, each in _UNARY.items()},
    **{name: _promoting(each, 2) for name, each in _BINARY.items()},
    **{name: partial(_comparison, each) for name, each in _COMPARISONS.items()},
    "clamp": _promoting(el.clip, 3),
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
    "any": lambda *operands, node: _any(*operands).astype(node.dtype),
    "argmax": partial(_arg_extremum, True),
    "argmin": partial(_arg_extremum, False),
    "max.dim": partial(_extremum, "max"),
    "min.dim": partial(_extremum, "min"),
    "topk": _top_k,
    "sort": _sort,
    "_assert_async": _assert,
}
