"""The TIR of Relax's operators: TVM's own, mended where that differs from the frameworks."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax, tirx

Expr = Any


def _stock(builder: relax.BlockBuilder, call: Expr) -> Expr:
    return call.op.get_attr("FLegalize")(builder, call)


def _mapped(kind: type, change: Callable[[Expr], Expr], builder: Any, call: Expr) -> Expr:
    """Change each node of this kind in TVM's definition."""
    defined = _stock(builder, call)
    function = builder.get()[defined.args[0]]
    builder.update_func(defined.args[0], tvm_ffi.structural_map(function, (kind, change)))
    return defined


def _infinite(number: Expr) -> Expr:
    """TVM starts a maximum from the least finite number, and pads with it."""
    if abs(number.value) != tirx.max_value(str(number.ty.dtype)).value:
        return number
    return tirx.FloatImm(number.ty.dtype, math.copysign(math.inf, number.value))


def _least_for_nan(bound: Expr) -> Expr:
    """A quantiser's result is an integer, so its clamp must not keep a NaN."""
    return tirx.Select(bound.a > bound.b, bound.a, bound.b)


def _unsigned(define: Callable[[Expr, str], Expr], builder: Any, call: Expr) -> Expr:
    """TVM's definition holds a -1, which it cannot make of such a type."""
    dtype = str(call.ty.dtype)
    return define(call.args[0], dtype) if dtype.startswith("uint") else _stock(builder, call)


def _norm(builder: Any, call: Expr, *, centres: bool) -> Expr:
    """TVM's own computes only in float32."""
    if str(call.ty.dtype) != "float64":
        return _stock(builder, call)
    (x, scale, *shift), op, shape = call.args, relax.op, list(call.ty.shape)
    axes = [int(axis) % len(shape) for axis in call.attrs.axes]
    row = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    x = builder.emit(x - op.mean(x, axes, True)) if centres else x
    spread = op.sqrt(op.mean(op.square(x), axes, True) + _number(call.attrs.epsilon, "float64"))
    scaled = x / spread * op.reshape(scale, row)
    return scaled + op.reshape(shift[0], row) if shift else scaled


def _number(value: float, dtype: str) -> Expr:
    return relax.const(tvm.runtime.tensor(np.array(value, dtype)))


_EXTREMES = ("max", "min", "nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d")
_MENDED = {
    **dict.fromkeys(_EXTREMES, partial(_mapped, tirx.FloatImm, _infinite)),
    "quantize": partial(_mapped, tirx.Max, _least_for_nan),
    "nn.layer_norm": partial(_norm, centres=True),
    "nn.rms_norm": partial(_norm, centres=False),
    "negative": partial(_unsigned, lambda x, dtype: relax.op.subtract(_number(0, dtype), x)),
    "sign": partial(_unsigned, lambda x, dtype: relax.op.minimum(x, _number(1, dtype))),
}


def define_operators(module: tvm.IRModule) -> tvm.IRModule:
    """Replace each Relax operator by a call of TIR."""
    with tvm.target.Target("llvm"):
        return relax.transform.LegalizeOps({f"relax.{n}": f for n, f in _MENDED.items()})(module)
