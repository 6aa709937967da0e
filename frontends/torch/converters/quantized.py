"""The operators that PT2E's `convert_pt2e` leaves in a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fusetune.frontends.algebra import elementwise as el
from fusetune.frontends.algebra.converters import Converter, integer
from fusetune.frontends.algebra.layers import quantizers
from fusetune.frontends.algebra.reductions import reduce
from fusetune.frontends.algebra.shapes import along, repeat
from fusetune.frontends.algebra.tensor import Tensor
from fusetune.frontends.torch.converters.node import as_tensor, dtype_name

NAMESPACE = "quantized_decomposed::"

Spread = Callable[[Tensor, Tensor, Sequence[Any]], Tensor]
"""Makes scales or zero points broadcast to a tensor, given the arguments that follow them."""

_SPREADS: dict[str, Spread] = {
    "per_tensor": lambda values, x, rest: values.reshape([]),
    "per_channel": lambda values, x, rest: along(values, x.axis(rest[0]), x.rank),
    "per_token": lambda values, x, rest: values.reshape([*x.shape[:-1], 1]),
    "per_channel_group": lambda values, x, rest: repeat(
        values.reshape([x.shape[0], -1]), min(rest[3], x.shape[1]), 1
    ),
}


def parameters(
    kind: str, x: Tensor, scale: Any, zero: Any, rest: Sequence[Any]
) -> tuple[Tensor, Tensor, list[int], str]:
    """Return the scale and the zero point as they broadcast, the limits, and the integers' type."""
    low, high, dtype = rest[kind == "per_channel" :][:3]
    own_scale = _SPREADS[kind](as_tensor(scale, "float32"), x, rest)
    own_zero = Tensor(0) if zero is None else _SPREADS[kind](as_tensor(zero, "int32"), x, rest)
    return own_scale, own_zero, [integer(each, "limit") for each in (low, high)], dtype_name(dtype)


def _quantizer(kind: str) -> Converter:
    def converter(x: Tensor, scale: Any, zero: Any, *rest: Any) -> Tensor:
        own_scale, own_zero, limits, dtype = parameters(kind, x, scale, zero, rest)
        return quantizers.quantize(x, own_scale, own_zero, dtype, limits)

    return converter


def _dequantizer(kind: str) -> Converter:
    def converter(x: Tensor, scale: Any, zero: Any, *rest: Any, out_dtype: Any = None) -> Tensor:
        return quantizers.dequantize(x, *parameters(kind, x, scale, zero, rest)[:2])

    return converter


def _range(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    least, most = (reduce(op, x, axes, len(axes) < x.rank) for op in ("min", "max"))
    return el.minimum(least, 0), el.maximum(most, 0)


def _choose(x: Tensor, low: int, high: int, epsilon: float, dtype: Any) -> Sequence[Tensor]:
    least, most = _range(x, range(x.rank))
    scale = el.maximum((most - least) / (high - low), epsilon)
    zero = el.clip(x.like(low) - el.round_to_even(least / scale), low, high)
    return scale.reshape([1]).astype("float64"), zero.reshape([1]).astype("int64")


def _choose_per_token(x: Tensor, dtype: Any) -> Sequence[Tensor]:
    """torch takes the range of int8, whatever the type."""
    least, most = _range(x.reshape([1, *x.shape]), [-1])
    scale = el.maximum((most - least) / 255, float(np.finfo(np.float32).eps))
    below, above = least / scale, most / scale
    is_above = el.greater((below - 128) + (above + 127), 0)
    zero = el.round_to_even(el.clip(el.where(is_above, -below - 128, -above + 127), -128, 127))
    shape = [*x.shape[:-1], 1]
    return scale.reshape(shape).astype("float64"), zero.reshape(shape).astype("int64")


def kind_of(target: Any, verb: str) -> str | None:
    """Return `per_tensor` or the like, if `target` is to `quantize` or to `dequantize`."""
    name = target._schema.name if isinstance(target, torch._ops.OpOverload) else ""
    return next((kind for kind in _SPREADS if name == f"{NAMESPACE}{verb}_{kind}"), None)


CONVERTERS: dict[str, Converter] = {
    **{f"{NAMESPACE}quantize_{kind}": _quantizer(kind) for kind in _SPREADS},
    **{f"{NAMESPACE}dequantize_{kind}": _dequantizer(kind) for kind in _SPREADS},
    f"{NAMESPACE}choose_qparams.tensor": _choose,
    f"{NAMESPACE}choose_qparams_per_token_asymmetric": _choose_per_token,
}
